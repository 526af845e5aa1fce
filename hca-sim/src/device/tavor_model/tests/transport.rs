//! Data between the card's two ports, and what a failure does to a queue.

use super::host::{CQ, HCR, Host, KEY, OUTBOX, words};
use super::queues::{RC, SEND, SIGNALED, UC, UD, data, mailbox, send_at, wqe};
use crate::device::tavor_model::bytes::word;

#[test]
fn rc_moves_data_through_scattered_pages() {
    let mut host = Host::probed();
    let (mut near, mut far) = (host.qp(0x404, RC, 1, 0x405), host.qp(0x405, RC, 2, 0x404));
    host.region(0x2_0031, 0x7c00, 0x7000_0ff0, 0x1000, &[0x9000, 0x8000]);
    let message: Vec<u8> = (0..3000).map(|at| (at % 251) as u8).collect();
    host.poke(0x1_0000, &message);
    host.post_receives(&mut far, &[data(0x2_0000, 64)]);
    let target = [0, 0x7000_0ff0, 0x2_0031, 0];
    host.post_sends(
        &mut near,
        &[
            wqe(0x08, 0, &[target, data(0x1_0000, 3000)]),
            wqe(0x10, SIGNALED, &[target, data(0x3_0000, 3000)]),
            wqe(0x0b, 0, &[[1 << 31 | 5, 0x6865_6c6c, 0x6f00_0000, 0]]),
            wqe(0x11, 0, &[[0, 0x7000_1fe0, 0x2_0031, 0], [0, 7, 0, 0], data(0x4_0000, 8)]),
            wqe(0x12, SIGNALED, &[[0, 0x7000_1fe0, 0x2_0031, 0], [0, 2, 0, 0], data(0x4_0000, 8)]),
        ],
    );
    host.pump();
    assert_eq!([host.peek::<16>(0x9ff0), host.peek(0x8000)].concat(), message[..32]);
    assert_eq!(host.peek::<3000>(0x3_0000)[..], message);
    assert_eq!(&host.peek(0x2_0000), b"hello");
    assert_eq!([host.peek(0x4_0000), host.peek(0x8fe0)].map(u64::from_le_bytes), [7, 9]);
    let mut cqes: Vec<_> =
        host.cqes(CQ).iter().map(|cqe| [0, 28, 16, 20].map(|at| word(cqe, at))).collect();
    cqes.sort_unstable();
    let expected = [
        [0x404, 0x1080_0000, 0, 3000],
        [0x404, 0x1280_0000, 0, 8],
        [0x405, 0x0500_0000, 0xfeed_f00d, 5],
    ];
    assert_eq!((cqes, host.breaches()), (expected.into(), vec![]));
}

#[test]
fn a_link_with_its_own_doorbell_is_not_followed() {
    let mut host = Host::probed();
    let qp = host.qp(0x404, UC, 1, 9);
    host.poke(qp.base + 0x800, &words(&[0x880 | SEND, 0x81]));
    host.doorbell(0x10, 0x800 | SEND, 0x404 << 8 | 1);
    host.doorbell(0x10, 0x880 | SEND, 0x404 << 8 | 1);
    assert_eq!((host.pump().len(), host.breaches()), (2, vec![]));
}

#[test]
fn one_error_cqe_stands_for_the_chains_behind_it() {
    let mut host = Host::probed();
    let mut qp = host.qp(0x404, UC, 1, 9);
    let (good, bad) = (|| wqe(SEND, 0, &[]), wqe(SEND, 0, &[[4, 0xbad, 0, 0]]));
    host.post_sends(&mut qp, &[good(), bad, good()]);
    host.post_sends(&mut qp, &[good(), good()]);
    host.pump();
    // This one is linked by the time that the driver polls, but is not the first CQE's.
    host.post_sends(&mut qp, &[good()]);
    host.pump();
    let cqes = host.cqes(CQ);
    assert_eq!(cqes.iter().map(|cqe| cqe[19]).collect::<Vec<_>>(), [1, 0]);
    let expected = [(1, 4), (2, 5), (3, 5), (4, 5), (5, 5)];
    assert_eq!(host.expand(&qp, &cqes), expected.map(|(index, code)| (send_at(index), code)));

    assert_eq!(host.state(0x404), 4);
    host.must(0x1d, 0x404, &[]);
    host.post_sends(&mut qp, &[good()]);
    assert_eq!((host.pump().len(), host.breaches()), (1, vec!["bad-key"]));
}

#[test]
fn receives_are_flushed_in_err_and_discarded_by_a_reset() {
    let mut host = Host::probed();
    let mut qp = host.qp(0x404, RC, 1, 9);
    host.post_receives(&mut qp, &[data(0, 8); 3]);
    host.must(0x1e, 0x404, &[]);
    host.post_receives(&mut qp, &[data(0, 8)]);
    host.pump();
    assert_eq!(host.completions(&qp), [(0, 5), (0x40, 5), (0x80, 5), (0xc0, 5)]);
    host.post_receives(&mut qp, &[data(0, 8)]);
    host.must(0x3021, 0x404, &[]);
    host.pump();
    assert_eq!((host.completions(&qp), host.state(0x404), host.breaches()), (vec![], 0, vec![]));
}

#[test]
fn a_bad_wqe_fails_and_is_named() {
    for (request, syndrome, name) in [
        (wqe(0x10, 0, &[[0; 4]]), 2, "wqe-not-ready"),
        (wqe(0x08, 0, &[]), 2, "wqe-not-ready"),
        (wqe(SEND, 0, &[[8, 0x44, 0, 4090]]), 4, "dma-outside-region"),
        (wqe(SEND, 0, &[[0, 0x44, 0, 0]]), 4, "dma-outside-region"),
        (wqe(SEND, 0, &[[8, 0x19, 0, 0]]), 4, "access-denied"),
        (wqe(SEND, 0, &[[8, 0x2_0000 | KEY, 0, 0]]), 4, "bad-key"),
        (wqe(SEND, 0, &[[0, KEY, 1 << 20, 0]]), 4, "dma-outside-memory"),
    ] {
        let mut host = Host::probed();
        let mut qp = host.qp(0x404, UC, 1, 9);
        host.post_sends(&mut qp, &[request]);
        host.pump();
        assert_eq!((host.completions(&qp), host.breaches()), (vec![(0x800, syndrome)], vec![name]));
    }
}

#[test]
fn a_chain_that_cannot_be_walked_is_fatal() {
    for (address, size, name) in
        [(0x800, 0, "wqe-not-ready"), (0x1000, 1, "dma-outside-region"), (0x800, 1, "wqe-loop")]
    {
        let mut host = Host::probed();
        let qp = host.qp(0x404, UC, 1, 9);
        for (from, to) in [(0x800, 0x840), (0x840, 0x880), (0x880, 0x8c0), (0x8c0, 0x840)] {
            host.poke(qp.base + from, &words(&[to | SEND, 1]));
        }
        host.doorbell(0x10, address | SEND, 0x404 << 8 | size);
        assert_eq!((host.events(2), host.breaches()), (vec![(0x05, 0x404)], vec![name]));
    }
}

#[test]
fn a_wqe_without_its_link_gets_its_own_flush() {
    let mut host = Host::probed();
    let qp = host.qp(0x404, RC, 1, 9);
    host.doorbell(0x10, 0x800 | SEND, 0x404 << 8 | 1);
    host.doorbell(0x10, 0x880 | SEND, 0x404 << 8 | 1);
    host.must(0x1e, 0x404, &[]);
    assert_eq!(host.completions(&qp), [(0x800, 5), (0x880, 5)]);
    assert_eq!(host.breaches(), ["wqe-not-linked"]);
}

#[test]
fn draining_is_reported_only_on_request() {
    let mut host = Host::probed();
    host.qp(0x404, RC, 1, 9);
    host.must(0x1f, 0x404, &[]);
    host.must(0x38, 0x404, &mailbox(&[]));
    host.must(0x20, 0x404, &mailbox(&[]));
    host.must(0x1f, 1 << 31 | 0x404, &[]);
    assert_eq!((host.state(0x404), host.events(2)), (5, vec![(0x03, 0x404)]));
}

#[test]
fn a_multicast_follows_the_groups_hash_chain() {
    let mut host = Host::probed();
    let (mut sender, mut member) = (host.qp(0x404, UD, 1, 0), host.qp(0x405, UD, 2, 0));
    let group = [0xff12_401b, 0, 0, 0x1234];
    host.must(0x27, 0, &words(&group));
    let hash = host.read(HCR + 16);
    host.must(0x25, hash, &[]);
    assert!(hash < 4096 && host.peek(OUTBOX) == [0; 256]);
    host.must(0x26, hash, &words(&[5000 << 6, 0, 0, 0, 0xff00_0000]));
    host.must(0x26, 5000, &words([[0; 4], group, [1 << 31 | 0x405, 0, 0, 0]].as_flattened()));

    // The address vector is in DDR, as Linux has it.
    let vector = words([[1 << 24 | 1, 1 << 23 | 0xc001, 0x3000, 3 << 28], group].as_flattened());
    host.card.mmio_write(&mut host.ram, 4, 0x20_0000, &vector);
    host.post_receives(&mut member, &[data(0x2_0000, 100)]);
    let address = [[0, KEY, 0, 0xf020_0000], [0; 4], [0xff_ffff, 1 << 31, 0, 0], data(0, 9)];
    host.post_sends(&mut sender, &[wqe(SEND, 0, &address)]);
    host.pump();
    let cqes: Vec<_> =
        host.cqes(CQ).iter().map(|cqe| [0, 8, 12, 20].map(|at| word(cqe, at))).collect();
    assert_eq!((cqes, host.breaches()), (vec![[0x405, 0x404, 0x3080_0001, 49]], vec![]));
    assert_eq!(host.peek::<16>(0x2_0018)[..], words(&group));
}
