//! A card that writes what cannot be true.

use mad_core::driver::WorkId;
use mad_core::qp::{Access, QpType};
use mad_core::verbs::{ReceiveWork, SendWork, Verbs};
use proptest::prelude::*;

use super::mock::{BUNDLED, Mock, hex};
use super::rig::*;

/// An RC QP with three sends from address 0x100, and two receives of 64 bytes from address 0.
fn busy_qp(hca: &mut Hca) -> (mad_core::verbs::Cq, mad_core::verbs::Qp, mad_core::verbs::Region) {
    let (pd, cq, qp) = ready_qp(hca, QpType::Rc).unwrap();
    let region = hca.alloc_region(pd, 64, Access::LOCAL_WRITE).unwrap();
    let all = [region.all()];
    hca.post_send(qp, &[0, 1, 2].map(|id| SendWork::send(WorkId::new(id), &all))).unwrap();
    hca.post_recv(qp, &[3, 4].map(|id| ReceiveWork::new(WorkId::new(id), &all))).unwrap();
    (cq, qp, region)
}

#[test]
fn an_impossible_cqe_stops_the_card() {
    for (case, qpn_error, words) in [
        ("another generation's QP", 0x800, [0, 0, 0x100, SENT]),
        ("a QP that does not exist", 1, [0, 0, 0x100, SENT]),
        ("an entry that is not posted", 0, [0, 0, 0x1c0, SENT]),
        ("an entry past the ring", 0, [0, 0, 0x200, SENT]),
        ("a send in the receive ring", 0, [0, 0, 0, SENT]),
        ("a signaled send passed over", 0, [0, 0, 0x140, SENT]),
        ("a receive passed over", 0, [0, 0, 0x40, RECEIVED]),
        ("more bytes than the buffer has", 0, [0, 65, 0, RECEIVED]),
        ("a receive by an acknowledgement", 0, [0, 0, 0, 0x11 << 24]),
    ] {
        let mut hca = started();
        let (cq, qp, region) = busy_qp(&mut hca);
        let (qpn, [w4, w5, w6, w7]) = (qp.number().get(), words);
        let cqn = cqn_of(&hca, qpn);
        mock(&mut hca).produce(cqn, entry([qpn ^ qpn_error, 0, 0, 0, w4, w5, w6, w7]));
        assert_eq!(Some(poll_data(&mut hca, cq).expect_err(case)), hca.fault(), "{case}");
        assert!(!hca.platform().is_bus_master());
        assert_eq!([hca.destroy_qp(qp), hca.free_region(region), hca.restart()], [Ok(()); 3]);
    }
}

#[test]
fn a_fatal_eqe_stops_the_card() {
    for kind in [0x08, 0x0f] {
        let mut hca = opened();
        raise(&mut hca, kind, 0);
        assert_eq!(Some(poll_one(&mut hca).unwrap_err()), hca.fault(), "type {kind}");
    }
}

#[test]
fn every_other_eqe_is_survived() {
    let mut hca = opened();
    // No object has the number 1, and no port the number 0.
    for kind in (0..=0xff).filter(|kind| ![0x08, 0x0f].contains(kind)) {
        raise(&mut hca, kind, 1);
        assert_eq!(poll_one(&mut hca), Ok(None), "type {kind}");
    }
    assert_eq!((hca.ecc_errors(), hca.ignored_events()), (1, 253));
}

#[test]
fn a_count_that_is_too_large_flushes_only_what_is_posted() {
    let mut hca = started();
    let (cq, qp, _) = busy_qp(&mut hca);
    complete(&mut hca, qp.number().get(), [0x0400_ffff, 0, 0x100, SEND_FAILED]);
    let ended = poll_data(&mut hca, cq).unwrap();
    assert_eq!(hca.fault(), None);
    assert!(ended.iter().map(|done| (done.id().get(), done.status().get())).eq([
        (0, 4),
        (1, 5),
        (2, 5)
    ]));
}

#[test]
fn a_qp_is_not_believed_to_have_reset_itself() {
    let mut hca = started();
    let (_, qp, _) = busy_qp(&mut hca);
    mock(&mut hca).answers.insert(0x22, std::vec![]);
    assert_eq!(Some(hca.query_qp(qp).unwrap_err()), hca.fault());
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_cqes_end_a_request_twice(
        cqes in prop::collection::vec(
            (any::<u32>(), 0..80u32, prop::sample::select(&[0, 0x40, 0x100, 0x140, 0x180, !0][..]),
             prop::sample::select(&[SENT, SEND_FAILED, RECEIVED, 0xfe << 24, 0x0b << 24][..])),
            1..8,
        ),
    ) {
        let mut hca = started();
        let (cq, qp, region) = busy_qp(&mut hca);
        for words in cqes {
            complete(&mut hca, qp.number().get(), words.into());
        }
        let mut ids = std::collections::BTreeSet::new();
        for done in poll_data(&mut hca, cq).unwrap_or_default() {
            prop_assert!(done.id().get() < 5 && ids.insert(done.id().get()));
        }
        prop_assert_eq!([hca.destroy_qp(qp), hca.free_region(region)], [Ok(()); 2]);
    }

    #[test]
    fn no_answers_to_the_queries_cause_a_panic_or_a_leak(
        damage in prop::collection::vec((0..4usize, 0..0x90usize, any::<u8>()), 1..24),
    ) {
        let names = ["QUERY_DEV_LIM", "QUERY_FW", "QUERY_DDR", "QUERY_ADAPTER"];
        let mut answers = names.map(|name| hex(&BUNDLED["commands"]["answers"][name]));
        for (answer, at, byte) in damage {
            answers[answer].resize(256, 0);
            answers[answer][at] = byte;
        }
        let mut board = Mock::new();
        board.answers = (3..).zip(answers).collect();
        let outstanding = board.outstanding.clone();
        if let Ok(mut hca) = start(board, PROFILE) {
            let _ = (open(&mut hca, 1), ready_qp(&mut hca, QpType::Rc), hca.check_health());
        }
        prop_assert_eq!(outstanding.get(), 0);
    }
}
