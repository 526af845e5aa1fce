//! However much a driver posts, the model's memory stays bounded.

use std::time::Duration;

use super::host::{CQ, Host, KEY, words};
use super::queues::{RC, SEND, SIGNALED, UC, data, send_at, wqe};
use crate::device::tavor_model::bytes::word;

const READ: u32 = 0x10;
const REMOTE_KEY: u32 = 0x31;

impl Host {
    /// Lets time pass until the card is idle, and gives the most packets that it made at once.
    fn pump_through_time(&mut self) -> usize {
        let mut most = self.pump().len();
        while let Some(deadline) = self.card.next_deadline() {
            self.card.set_time(deadline);
            most = most.max(self.pump().len());
        }
        most
    }

    fn open_all_memory(&mut self) {
        self.must(0xd, REMOTE_KEY, &words(&[0xf002_7f00, 0, REMOTE_KEY, 1, 0, 0, !0, !0]));
    }
}

#[test]
fn a_long_uc_send_and_a_long_read_go_in_bursts_and_arrive_whole() {
    const LEN: usize = 600_000;
    let mut host = Host::probed();
    host.open_all_memory();
    let message: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8).collect();
    host.poke(0x10_0000, &message);

    let (mut near, mut far) = (host.qp(0x404, UC, 1, 0x405), host.qp(0x405, UC, 2, 0x404));
    host.post_receives(&mut far, &[data(0x20_0000, LEN as u32)]);
    host.post_sends(&mut near, &[wqe(SEND, SIGNALED, &[data(0x10_0000, LEN as u32)])]);
    assert_eq!(host.pump_through_time(), 64);
    assert_eq!(host.completions(&near), [(send_at(0), 0)]);

    let (mut near, mut far) = (host.qp(0x406, RC, 1, 0x407), host.qp(0x407, RC, 2, 0x406));
    host.post_receives(&mut far, &[data(0x8000, 8)]);
    let read = wqe(READ, SIGNALED, &[[0, 0x10_0000, REMOTE_KEY, 0], data(0x30_0000, LEN as u32)]);
    // The answer to the send must not overtake the read's: the QP has no retries.
    host.post_sends(&mut near, &[read, wqe(SEND, SIGNALED, &[])]);
    assert!(host.pump_through_time() < 140);
    assert_eq!(host.completions(&near), [(send_at(0), 0), (send_at(1), 0)]);

    for address in [0x20_0000, 0x30_0000] {
        let mut arrived = vec![0; LEN];
        host.ram.0.read(address, &mut arrived);
        assert!(arrived == message);
    }
    assert_eq!((host.breaches(), host.card.firmware.hca.work.load), (vec![], 0));
}

#[test]
fn a_qp_waits_for_its_cable() {
    let mut host = Host::probed();
    let mut qp = host.qp(0x404, UC, 1, 9);
    let free_at = mad_core::Instant::ZERO + Duration::from_secs(1);
    host.card.chip_mut().port_mut(1).busy_until = free_at;
    host.post_sends(&mut qp, &[wqe(SEND, 0, &[])]);
    assert_eq!(host.pump().len(), 0);
    assert!(free_at.since(host.card.next_deadline().unwrap()) < Duration::from_millis(1));
    assert_eq!(host.pump_through_time(), 1);
}

#[test]
fn revoking_a_key_ends_a_read_that_is_under_way() {
    let mut host = Host::probed();
    host.open_all_memory();
    let mut near = host.qp(0x404, RC, 1, 0x405);
    host.qp(0x405, RC, 2, 0x404);
    host.post_sends(&mut near, &[wqe(READ, 0, &[[1, 0, REMOTE_KEY, 0], [1 << 30, KEY, 2, 0]])]);
    assert_eq!(host.pump().len(), 1 + 64);
    host.must(0x100f, REMOTE_KEY, &[]);
    assert_eq!(host.pump_through_time(), 1);
    assert_eq!(host.completions(&near), [(send_at(0), 0x13)]);
}

#[test]
fn many_qps_with_2_gib_each_make_few_packets_at_once() {
    let mut host = Host::probed();
    let ring = host.qp(0x404, UC, 1, 9);
    host.poke(ring.base, &words(&[0, 0, 0, 0, 0, KEY, 1, 0]));
    let mut context = host.query(0x404);
    for number in 0x500..0x600 {
        context[9] = (number & 1) as u8;
        host.must(0x19, number, &context);
        host.connect(number, 1, 9);
        host.doorbell(0x10, SEND, number << 8 | 2);
    }
    assert_eq!((host.pump().len(), host.breaches()), (4096, vec![]));
}

#[test]
fn qps_that_share_one_ring_cannot_post_without_end() {
    let mut host = Host::probed();
    let ring = host.qp(0x404, RC, 1, 9);
    host.poke(ring.base, &words(&[1, 0x80 | 63]));
    let context = host.query(0x404);
    host.must(0x19, 0x405, &context);
    for number in [0x404, 0x405] {
        for _ in 0..256 {
            if host.breaches().is_empty() {
                host.doorbell(0x18, 63, number << 8);
            }
        }
    }
    assert_eq!(host.breaches()[0], "work-queue-overflow");
    assert_eq!([host.state(0x404), host.state(0x405)], [3, 6]);
    assert_eq!(word(&host.cqes(CQ)[0], 0), 0x405);
    host.must(0x3021, 0x404, &[]);
    assert_eq!(host.card.firmware.hca.work.load, 0);
}
