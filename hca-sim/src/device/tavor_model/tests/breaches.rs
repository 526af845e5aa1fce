//! The breaches that no other test meets on its way.

use super::host::{Host, INBOX, KEY, words};
use super::queues::{Qp, RC, SEND, UC, UD, wqe};

#[track_caller]
fn assert_named(name: &str, breach: impl FnOnce(&mut Host)) {
    let mut host = Host::probed();
    breach(&mut host);
    host.pump();
    assert_eq!(host.breaches(), [name]);
}

#[test]
fn wrong_accesses_are_named() {
    assert_named("bad-access", |host| host.card.mmio_read(0, 0x8_0680, &mut [0; 2]));
    assert_named("unknown-register", |host| host.write(0x100, 1));
    assert_named("unknown-doorbell", |host| host.doorbell(0x30, 0, 0));
    assert_named("bus-master-disabled", |host| {
        host.card.config_write(4, 2, 2);
        assert_eq!(host.command(4, 0, &[]), 1);
    });
}

#[test]
fn lost_events_are_named() {
    assert_named("command-event-unmapped", |host| {
        host.post(0x12, 0x400, 1 << 31 | 3);
        host.post(1 << 22 | 0x31, INBOX, 0);
    });
    assert_named("eq-overrun", |host| (0..256).for_each(|_| host.post(1 << 22 | 0x31, INBOX, 0)));
}

#[test]
fn wrong_work_is_named() {
    assert_named("wrong-lane", |host| {
        host.post_sends(&mut Qp::existing(0x400, 0x17), &[wqe(SEND, 0, &[])]);
    });
    assert_named("bad-address-vector", |host| {
        let mut qp = host.qp(0x404, UD, 1, 0);
        host.poke(0x5000, &words(&[2 << 24 | 1, 2]));
        host.post_sends(&mut qp, &[wqe(SEND, 0, &[[0, KEY, 0, 0x5000], [0; 4], [0; 4]])]);
    });
    assert_named("page-not-present", |host| {
        let mut qp = host.qp(0x404, UC, 1, 9);
        host.region(0x31, 0x400, 0, 0x2000, &[0x8000]);
        host.post_sends(&mut qp, &[wqe(SEND, 0, &[[8, 0x31, 0, 0xffc]])]);
    });
    assert_named("work-queue-overflow", |host| {
        let qp = host.qp(0x404, RC, 1, 9);
        host.poke(qp.base, &words(&[1, 0x81]));
        (0..257).for_each(|_| host.doorbell(0x18, 1, 0x404 << 8));
    });
}
