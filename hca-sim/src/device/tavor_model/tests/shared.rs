//! Shared receive queues.

use super::host::{CQ, Host, INBOX, OUTBOX, pages_of, words};
use super::queues::{Qp, RC, SEND, UC, data, wqe};
use crate::device::tavor_model::bytes::word;

const SRQ: u32 = 0x40;
const SRQ_KEY: u32 = 0x38;
const END: [u32; 4] = [0, 0x100, 0, 0];

impl Host {
    /// An SRQ with WQEs of 64 bytes.
    pub(super) fn srq(&mut self, pd: u32) -> Qp {
        self.physical_region(SRQ_KEY, pd);
        let base = pages_of(SRQ_KEY);
        self.must(0x35, SRQ, &words(&[(base >> 32) as u32, 4, pd, SRQ_KEY, 2]));
        let mut srq = Qp::existing(SRQ, SRQ_KEY);
        srq.base = base >> 32 << 32;
        srq
    }

    fn physical_region(&mut self, key: u32, pd: u32) {
        self.must(0xd, key, &words(&[0xf002_0f00, 0, key, pd, 0, 0, !0, !0]));
    }

    /// A QP in RTS that uses the SRQ.
    pub(super) fn sharer(&mut self, number: u32, service: u32, port: u32, peer: u32) -> Qp {
        let qp = self.qp_in_init_with(number, service, port, [CQ, 1 << 24 | SRQ]);
        self.connect(number, port, peer);
        qp
    }

    /// Posts a WQE in each of these slots. Its buffer is `len` bytes at 64 KiB times the slot.
    fn post_shared(&mut self, srq: &Qp, slots: &[u32], len: u32) {
        for (index, slot) in slots.iter().enumerate() {
            let next = slots.get(index + 1).map_or(0, |next| next << 6 | 1);
            // What an earlier, longer list left behind follows the end.
            let wqe = [[next, 0, 0, 0], [len, SRQ_KEY, 0, slot << 16], END, data(0x7_0000, 4096)];
            self.poke(srq.base + u64::from(slot << 6), &words(wqe.as_flattened()));
        }
        self.doorbell(0x18, slots[0] << 6, SRQ << 8 | slots.len() as u32);
    }

    /// The QP, the slot and the syndrome of each receive's CQE.
    fn received(&mut self) -> Vec<(u32, u32, u8)> {
        let cqes = self.cqes(CQ).into_iter().filter(|cqe| cqe[29] & 0x80 == 0 && cqe[28] != 0xff);
        cqes.map(|cqe| {
            (word(&cqe, 0), word(&cqe, 24) >> 6, if cqe[28] == 0xfe { cqe[16] } else { 0 })
        })
        .collect()
    }

    fn srq_limit_and_count(&mut self) -> u32 {
        self.must(0x37, SRQ, &[]);
        word(&self.peek::<32>(OUTBOX), 0x14)
    }
}

#[test]
fn messages_take_wqes_in_the_order_of_their_links_and_in_the_srqs_domain() {
    let mut host = Host::probed();
    let srq = host.srq(7);
    let (mut rc, mut uc) = (host.qp(0x404, RC, 1, 0x405), host.qp(0x406, UC, 1, 0x407));
    host.sharer(0x405, RC, 2, 0x404);
    host.sharer(0x407, UC, 2, 0x406);
    host.post_shared(&srq, &[3, 1, 2], 3000);
    host.poke(0x8000, b"firstsecond");
    // A write passes a lent WQE back unused.
    host.post_sends(&mut rc, &[wqe(0x08, 0, &[[0; 4]]), wqe(SEND, 0, &[data(0x8000, 3000)])]);
    host.post_sends(&mut uc, &[wqe(SEND, 0, &[data(0x8005, 6)])]);
    host.pump();
    assert_eq!(host.received(), [(0x405, 3, 0), (0x407, 1, 0)]);
    assert_eq!((&host.peek(0x3_0000), &host.peek(0x1_0000)), (b"first", b"second"));
    assert_eq!((host.srq_limit_and_count(), host.breaches()), (1, vec![]));
}

#[test]
fn a_failed_qp_takes_only_its_own_wqe_and_says_that_it_was_the_last() {
    let mut host = Host::probed();
    let srq = host.srq(1);
    host.post(0x12, 0b11 << 0x13, 2);
    let mut near = host.qp(0x404, UC, 1, 0x405);
    host.sharer(0x405, UC, 2, 0x404);
    host.post_shared(&srq, &[1, 2, 3], 8);
    // Too long, since the list ends at its marker.
    host.post_sends(&mut near, &[wqe(SEND, 0, &[data(0x8000, 9)]), wqe(SEND, 0, &[])]);
    host.pump();
    host.must(0x1e, 0x405, &[]);
    assert_eq!(host.received(), [(0x405, 1, 1)]);
    let of_srqs = host.events(2).into_iter().filter(|&(kind, _)| kind > 0x11);
    assert_eq!(of_srqs.collect::<Vec<_>>(), [(0x13, 0x405)]);
    assert_eq!(host.srq_limit_and_count(), 2);

    assert_eq!(host.command(0x36, SRQ, &[]), 9);
    host.must(0x3021, 0x405, &[]);
    host.must(0x36, SRQ, &[]);
    assert_eq!((host.breaches(), host.card.firmware.hca.work.load), (vec!["srq-in-use"], 0));
}

#[test]
fn the_limit_fires_once_when_fewer_are_left() {
    let mut host = Host::probed();
    let srq = host.srq(1);
    host.post(0x12, 1 << 0x14, 2);
    let mut near = host.qp(0x404, UC, 1, 0x405);
    host.sharer(0x405, UC, 2, 0x404);
    host.post_shared(&srq, &[1, 2, 3], 8);
    host.post(0x40, 2, SRQ);
    host.pump();
    host.events(2);
    for (limit_and_count, events) in [(2 << 16 | 2, vec![]), (1, vec![(0x14, SRQ)]), (0, vec![])] {
        host.post_sends(&mut near, &[wqe(SEND, 0, &[])]);
        host.pump();
        assert_eq!((host.srq_limit_and_count(), host.events(2)), (limit_and_count, events));
    }
    host.post(0x40, INBOX << 16, SRQ);
    assert_eq!(host.breaches(), ["bad-parameter"]);
}
