//! Arming, overrun, resizing and interrupts.

use super::host::{CQ, Host, INBOX, pages_of, words};
use super::queues::{Qp, SEND, SIGNALED, UC, send_at, wqe};
use crate::device::tavor_model::bytes::word;

const SMALL_CQ: u32 = 0x5_0090;

fn ring_context(host: &mut Host, number: u32, key: u32, log_len: u32) -> [u32; 13] {
    host.region(key, 0xc00, 0, 4096, &[pages_of(key)]);
    host.adopt_ring(number, pages_of(key), 1 << log_len);
    [1 << 18, 0, 0, log_len << 24 | 2, 2, 1, 1, key, 0, 0, 0, 0, number]
}

/// A QP on a CQ of four entries.
fn small_cq() -> (Host, Qp) {
    let mut host = Host::probed();
    let context = ring_context(&mut host, SMALL_CQ, 0x30, 2);
    host.must(0x16, SMALL_CQ, &words(&context));
    let qp = host.qp_in_init(0x404, UC, 1, SMALL_CQ);
    host.connect(0x404, 1, 9);
    (host, qp)
}

fn complete_one(host: &mut Host, qp: &mut Qp) {
    host.post_sends(qp, &[wqe(SEND, SIGNALED, &[])]);
    host.pump();
}

#[test]
fn arming_a_cq_that_has_entries_fires_once_it_has_been_disarmed() {
    let (mut host, mut qp) = small_cq();
    complete_one(&mut host, &mut qp);
    host.doorbell(0x20, 3 << 24 | SMALL_CQ, !0);
    assert_eq!(host.events(1), []);
    host.doorbell(0x20, 2 << 24 | SMALL_CQ, !0);
    assert_eq!(host.events(1), [(0, SMALL_CQ)]);
    host.doorbell(0x20, 2 << 24 | SMALL_CQ, !0);
    assert_eq!(host.events(1), []);
    host.doorbell(0x28, 3 << 24 | 1, SMALL_CQ);
    assert_eq!((host.events(1), host.breaches()), (vec![(0, SMALL_CQ)], vec![]));
}

#[test]
fn overrun_goes_by_doorbells_and_not_by_owner_bits() {
    let (mut host, mut qp) = small_cq();
    for _ in 0..6 {
        complete_one(&mut host, &mut qp);
        assert_eq!(host.cqes(SMALL_CQ).len(), 1);
    }
    for fits in [true, true, true, false] {
        complete_one(&mut host, &mut qp);
        assert_eq!(host.take_entry(SMALL_CQ).is_some(), fits);
    }
    assert_eq!(host.events(2), [(0x04, SMALL_CQ), (0x05, 0x404)]);
    assert_eq!((host.state(0x404), host.breaches()), (6, vec!["cq-overrun"]));
}

#[test]
fn a_resized_cq_goes_on_at_the_same_index() {
    let (mut host, mut qp) = small_cq();
    (0..3).for_each(|_| complete_one(&mut host, &mut qp));
    let tiny = ring_context(&mut host, 0x91, 0x31, 1);
    assert_eq!(host.command(0x102c, SMALL_CQ, &words(&tiny)), 0x40);
    let larger = ring_context(&mut host, 0x92, 0x32, 3);
    host.must(0x102c, SMALL_CQ, &words(&larger));
    complete_one(&mut host, &mut qp);
    assert_eq!(word(&host.peek::<32>(pages_of(0x32) + 3 * 32), 24), send_at(3) | 1);
    assert_eq!(host.card.breaches(), []);
}

#[test]
fn the_pin_follows_linuxs_handler() {
    let mut host = Host::probed();
    let mut context = ring_context(&mut host, 4, 0x30, 4);
    (context[0], context[4], context[5]) = (1 << 18 | 1 << 8, 1, 63);
    host.must(0x13, 4, &words(&context));
    host.post(0x12, 0x400, 4);
    host.write(0x8_070c, !0);
    host.post(1 << 22 | 0x31, INBOX, 0);
    assert!(host.card.intx());
    host.write(0xf_00d8, 1 << 31);
    assert_eq!((host.card.intx(), host.read(0x8_0704)), (false, 1 << 4));
    host.write(0x8_070c, 1 << 4);
    assert_eq!(host.events(4).len(), 1);

    // An event between draining and arming must not be lost.
    host.post(1 << 22 | 0x31, INBOX, 0);
    assert_eq!((host.card.intx(), host.read(0x8_0704)), (false, 0));
    host.doorbell(0x28, 2 << 24 | 4, 0);
    assert_eq!((host.card.intx(), host.card.counts().interrupts()), (true, 2));
}

#[test]
fn a_masked_vector_waits() {
    let mut host = Host::probed();
    host.card.config_write(0x42, 2, 0x8000);
    host.doorbell(0x28, 2 << 24 | 3, 0);
    host.post(1 << 22 | 0x31, INBOX, 0);
    assert_eq!((host.card.take_msix(), host.read(0x8_2200).swap_bytes()), (None, 1 << 2));
    for (at, value) in (0x8_2020..).step_by(4).zip([0xfee0_0000u32, 1, 0x41, 0]) {
        host.write(at, value.swap_bytes());
    }
    assert_eq!([host.card.take_msix(), host.card.take_msix()], [Some((0x1_fee0_0000, 0x41)), None]);
    assert!(!host.card.intx());
}

#[test]
fn doorbells_come_in_halves_for_each_page() {
    let mut host = Host::probed();
    let mut half = |offset, value: u32| {
        host.card.mmio_write(&mut host.ram, 2, offset, &value.to_be_bytes());
    };
    half(0x2020, 1 << 24 | CQ);
    half(0x3020, 2 << 24 | CQ);
    half(0x2024, 0);
    half(0x3024, !0);
    half(0x2024, 0);
    assert_eq!(host.breaches(), ["consumer-past-producer", "wrong-uar-page", "torn-doorbell"]);
}
