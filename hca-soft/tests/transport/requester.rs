//! Windows, waits and retries, and answers that are wrong.

use std::time::Duration;

use syndrome::{ACK, NOT_READY, SEQUENCE_ERROR};

use crate::rig::*;

/// The code of 1.28 ms.
const RNR_WAIT: u8 = 14;

fn asking(packets: &[(Headers, Vec<u8>)]) -> Vec<u32> {
    let asks = packets.iter().filter(|(headers, _)| headers.bth.ack_request());
    asks.map(|(headers, _)| headers.bth.psn()).collect()
}

#[test]
fn it_keeps_to_the_window_and_asks_for_acks_along_it_and_at_its_end() {
    let mut rig = Rig::rc();
    rig.wire.window = 20;
    rig.post(Action::Send, 30 * MTU);
    let packets = rig.after(Duration::ZERO);
    assert_eq!((packets.len(), asking(&packets)), (20, vec![0, 16, 19]));
    rig.acknowledge(19, ACK);
    assert_eq!(asking(&rig.after(Duration::ZERO)), [29]);
}

#[test]
fn a_loss_halves_the_window_once_a_round_trip_to_no_less_than_16_and_it_grows_by_one() {
    let mut rig = Rig::rc();
    rig.post(Action::Send, 1000 * MTU);
    assert_eq!(rig.psns().len(), 64);
    for _ in 0..2 {
        assert_eq!(rig.psns_after(TIMEOUT).len(), 32);
    }
    let mut last = 63;
    for (is_lossy, window) in [(false, 32), (false, 33), (true, 17), (true, 16)] {
        rig.acknowledge(last, ACK);
        let mut psns = rig.psns();
        last = *psns.last().unwrap();
        if is_lossy {
            rig.acknowledge(psns[0], SEQUENCE_ERROR);
            psns = rig.psns();
        }
        assert!(window - psns.len() <= usize::from(window == 17), "{} for {window}", psns.len());
    }
}

#[test]
fn an_ack_that_overtakes_a_retry_spares_what_it_covers() {
    let mut rig = Rig::rc();
    rig.post(Action::Send, 4 * MTU);
    rig.psns();
    rig.wire.room = 1;
    assert_eq!(rig.psns_after(TIMEOUT), [0]);
    rig.acknowledge(2, ACK);
    rig.wire.room = usize::MAX;
    assert_eq!(rig.psns(), [3]);
}

#[test]
fn an_ack_of_nothing_sent_or_with_a_reserved_code_is_ignored() {
    let mut rig = Rig::rc();
    rig.post(Action::Send, 4);
    rig.psns();
    for (psn, code) in [(1, ACK), (0xff_ffff, syndrome::ACCESS_ERROR), (0, 0x40), (0, 0x64)] {
        rig.acknowledge(psn, code);
        assert_eq!((rig.psns(), &rig.host.sent[..]), (vec![], &[][..]), "{psn} {code:#x}");
    }
}

#[test]
fn it_waits_as_long_and_as_often_as_receiver_not_ready_allows() {
    let mut rig = Rig::new(QpType::Rc, |it| it.with_rnr_retry_count(RnrRetryCount::new(2)));
    rig.post(Action::Send, 4);
    rig.psns();
    for _ in 0..2 {
        // A copy of the answer spends no retry.
        (0..2).for_each(|_| rig.acknowledge(0, NOT_READY | RNR_WAIT));
        assert_eq!(rig.psns_after(Duration::from_micros(1279)), []);
        assert_eq!(rig.psns_after(Duration::from_micros(1)), [0]);
    }
    rig.acknowledge(0, NOT_READY | RNR_WAIT);
    assert_eq!(rig.host.sent, [Status::RNR_RETRIES_EXCEEDED]);
}

#[test]
fn only_reads_and_atomics_wait_for_the_initiator_depth() {
    let mut rig = Rig::rc();
    for action in [Action::Read(TARGET), Action::Read(TARGET), Action::Send, Action::Read(TARGET)] {
        rig.post(action, 4);
    }
    assert_eq!(rig.psns(), [0, 1, 2]);
}

#[test]
fn a_response_of_the_wrong_length_fails_its_read() {
    for len in [4, 12] {
        let mut rig = Rig::rc();
        rig.post(Action::Read(TARGET), 8);
        rig.psns();
        rig.take(packet(READ_RESPONSE_ONLY, 0, 0), len);
        assert_eq!(rig.host.sent, [Status::BAD_RESPONSE]);
    }
}

#[test]
fn a_request_that_cannot_be_sent_fails_in_its_turn() {
    let add = Action::FetchAdd { target: TARGET, addend: 1 };
    for (action, len) in [(Action::Send, (1 << 31) + 1), (add, 4)] {
        let mut rig = Rig::rc();
        rig.post(Action::Send, 4);
        rig.post(action, len);
        assert_eq!((rig.psns(), &rig.host.sent[..]), (vec![0], &[][..]));
        rig.acknowledge(0, ACK);
        assert_eq!(rig.psns(), []);
        assert_eq!(rig.host.sent, [Status::SUCCESS, Status::LOCAL_LENGTH_ERROR]);
    }
    let mut rig = Rig::new(QpType::Uc, |status| status);
    rig.post(Action::Read(TARGET), 4);
    rig.post(Action::Send, 4);
    assert_eq!((rig.psns(), rig.qp.state()), (vec![], QpState::Sqe));
    assert_eq!(rig.host.sent, [Status::LOCAL_QP_OPERATION_ERROR, Status::FLUSHED]);
}

#[test]
fn sqd_finishes_the_message_that_has_begun_and_starts_no_other() {
    for qp_type in [QpType::Rc, QpType::Uc] {
        let mut rig = Rig::new(qp_type, |status| status);
        (0..2).for_each(|_| rig.post(Action::Send, 2 * MTU));
        rig.wire.room = 1;
        assert_eq!(rig.psns(), [0]);
        if qp_type == QpType::Rc {
            rig.acknowledge(0, ACK);
        }
        rig.enter(QpState::Sqd);
        assert!(rig.qp.status().is_draining());
        let resume = QpAttributes::new().state(QpState::Rts);
        let resume = resume.check(qp_type, QpState::Sqd).unwrap();
        assert!(apply(&mut rig.qp.status(), &resume).is_err());

        rig.wire.room = usize::MAX;
        assert_eq!(rig.psns(), [1]);
        if qp_type == QpType::Rc {
            rig.acknowledge(1, ACK);
        }
        rig.enter(QpState::Sqd);
        assert_eq!((rig.psns(), &rig.host.events[..]), (vec![], &[Event::SendQueueDrained][..]));
    }
}

#[test]
fn datagrams_are_numbered_and_only_rc_asks_for_acks() {
    for qp_type in [QpType::Uc, QpType::Ud] {
        let mut rig = Rig::new(qp_type, |status| status);
        let mut request = Request::new(Action::Send, 4);
        request.is_solicited = true;
        rig.host.sends.extend([request; 2]);
        let bth = |(it, _): &(Headers, _)| (it.bth.psn(), it.bth.solicited(), it.bth.ack_request());
        let sent: Vec<_> = rig.after(Duration::ZERO).iter().map(bth).collect();
        assert_eq!(sent, [(0, true, false), (1, true, false)]);
    }
}
