//! Requests that are malformed, forbidden, repeated or one too many.

use std::time::Duration;

use syndrome::{ACCESS_ERROR, ACK, INVALID_REQUEST, OPERATION_ERROR};

use crate::rig::*;

const WRITE_MIDDLE: u8 = WRITE_FIRST + SEND_MIDDLE;
const WRITE_LAST: u8 = WRITE_FIRST + SEND_LAST;

#[test]
fn a_malformed_request_fails_the_qp_and_writes_nothing() {
    // Each packet's opcode, DMA length and payload. The last is the bad one.
    let cases: [&[(u8, usize, usize)]; 12] = [
        &[(SEND_MIDDLE, 0, MTU)],
        &[(SEND_FIRST, 0, MTU - 4)],
        &[(SEND_ONLY, 0, MTU + 4)],
        &[(SEND_FIRST, 0, MTU), (SEND_FIRST, 0, MTU)],
        &[(SEND_FIRST, 0, MTU), (WRITE_LAST, 0, 4)],
        &[(SEND_FIRST, 0, MTU), (READ_REQUEST, 4, 0)],
        &[(WRITE_FIRST, 2 * MTU, MTU), (SEND_LAST, 0, MTU)],
        &[(WRITE_FIRST, MTU - 4, MTU)],
        &[(WRITE_FIRST, MTU + 4, MTU), (WRITE_MIDDLE, 0, MTU)],
        &[(WRITE_ONLY, 4, 8)],
        &[(WRITE_ONLY, 8, 4)],
        &[(READ_REQUEST, (1 << 31) + 1, 0)],
    ];
    for case in cases {
        let (mut rig, mut before) = (Rig::rc(), Vec::new());
        for (psn, &(opcode, dma_len, len)) in (0..).zip(case) {
            before.clone_from(&rig.host.memory);
            rig.take(packet(opcode, psn, dma_len), len);
        }
        // Nor is a sound one taken in its place.
        let psn = case.len() as u32 - 1;
        rig.take(packet(WRITE_ONLY, psn, MTU), MTU);
        assert_eq!(rig.answers(), [(psn, INVALID_REQUEST)], "{case:?}");
        assert_eq!((rig.qp.state(), rig.host.events[0]), (QpState::Error, Event::InvalidRequest));
        assert!(rig.host.memory == before, "{case:?}");
    }
}

#[test]
fn each_operation_needs_its_own_right_and_the_key() {
    let operations = [
        (WRITE_ONLY, 8, Access::REMOTE_WRITE),
        (READ_REQUEST, 0, Access::REMOTE_READ),
        (FETCH_ADD, 0, Access::REMOTE_ATOMIC),
        (COMPARE_SWAP, 0, Access::REMOTE_ATOMIC),
    ];
    for (opcode, len, right) in operations {
        let wrong_key = RemoteAddress::new(0, 8);
        for (access, remote) in [(Access::all() - right, TARGET), (Access::all(), wrong_key)] {
            let mut rig = Rig::new(QpType::Rc, |status| status.with_access(access));
            let mut headers = packet(opcode, 0, 8);
            headers.remote = remote;
            rig.take(headers, len);
            assert_eq!(rig.answers(), [(0, ACCESS_ERROR)], "{opcode:#x}");
            assert_eq!(rig.host.memory[..8], [0; 8]);
        }
        let mut rig = Rig::new(QpType::Rc, |status| status.with_access(right));
        let mut headers = packet(opcode, 0, 8);
        headers.bth.set_ack_request(true);
        rig.take(headers, len);
        assert_eq!(rig.answers(), [(0, ACK)], "{opcode:#x}");
    }
}

#[test]
fn a_failure_of_the_bus_is_an_operation_error() {
    for (opcode, len) in [(WRITE_ONLY, 8), (READ_REQUEST, 0), (FETCH_ADD, 0)] {
        let mut rig = Rig::rc();
        rig.host.is_broken = true;
        rig.take(packet(opcode, 0, 8), len);
        assert_eq!((rig.answers(), rig.qp.state()), (vec![(0, OPERATION_ERROR)], QpState::Error));
    }
}

#[test]
fn a_read_beyond_the_responder_resources_is_refused_only_while_they_are_owed() {
    for is_answered in [false, true] {
        let mut rig = Rig::rc();
        (0..2).for_each(|psn| rig.take(packet(READ_REQUEST, psn, 8), 0));
        if is_answered {
            rig.answers();
            // A late copy of the oldest takes no resource.
            rig.take(packet(READ_REQUEST, 0, 8), 0);
        }
        rig.take(packet(READ_REQUEST, 2, 8), 0);
        let expected = if is_answered { ACK } else { INVALID_REQUEST };
        assert_eq!(rig.answers().last(), Some(&(2, expected)));
    }
}

#[test]
fn a_repeated_read_is_answered_from_where_it_asks() {
    let mut rig = Rig::rc();
    rig.host.memory[2 * MTU] = 9;
    rig.take(packet(READ_REQUEST, 0, 3 * MTU), 0);
    assert_eq!(rig.psns(), [0, 1, 2]);
    let mut rest = packet(READ_REQUEST, 2, MTU);
    rest.remote = TARGET.plus(2 * MTU as u64);
    rig.take(rest, 0);
    let [(headers, data)] = &rig.after(Duration::ZERO)[..] else { panic!("one packet is missing") };
    assert_eq!(
        (headers.bth.psn(), headers.bth.opcode().get(), data[0]),
        (2, READ_RESPONSE_ONLY, 9)
    );
}

#[test]
fn a_repeated_atomic_gives_its_first_result_and_a_read_cannot_take_that() {
    let mut rig = Rig::rc();
    rig.host.memory[..8].copy_from_slice(&5u64.to_ne_bytes());
    for _ in 0..2 {
        rig.take(packet(FETCH_ADD, 0, 0), 0);
        assert_eq!(rig.after(Duration::ZERO)[0].0.operand, 5);
        rig.take(packet(READ_REQUEST, 0, 8), 0);
        assert_eq!(rig.psns(), []);
    }
    assert_eq!(rig.host.memory[..8], 6u64.to_ne_bytes());
}

#[test]
fn only_a_packet_that_asks_is_acknowledged_and_one_answer_serves_those_after_it() {
    let mut rig = Rig::rc();
    rig.take(packet(SEND_FIRST, 0, 0), MTU);
    assert_eq!(rig.answers(), []);
    let mut asking = packet(SEND_MIDDLE, 1, 0);
    asking.bth.set_ack_request(true);
    rig.take(asking, MTU);
    rig.take(packet(SEND_MIDDLE, 2, 0), MTU);
    assert_eq!(rig.answers(), [(2, ACK)]);
}

#[test]
fn uc_never_answers_and_starts_again_at_a_first_packet() {
    let mut rig = Rig::new(QpType::Uc, |status| status);
    rig.take(packet(UC | SEND_FIRST, 0, 0), MTU);
    let mut asking = packet(UC | SEND_ONLY, 1, 0);
    asking.bth.set_ack_request(true);
    rig.take(asking, 4);
    assert_eq!((rig.psns(), &rig.host.received[..]), (vec![], &[Ok(4)][..]));
    for opcode in [RC | SEND_ONLY, UC | READ_REQUEST, UD | SEND_ONLY] {
        assert_eq!(rig.receive(&arrival(packet(opcode, 2, 8), 0)), Err(Discard::NoQp));
    }
}

#[test]
fn a_receive_that_fails_fails_its_qp_whatever_the_transport() {
    for (qp_type, transport) in [(QpType::Rc, RC), (QpType::Uc, UC), (QpType::Ud, UD)] {
        let mut rig = Rig::new(qp_type, |status| status);
        rig.host.is_broken = true;
        rig.take(packet(transport | SEND_ONLY, 0, 0), 4);
        rig.psns();
        assert_eq!(rig.qp.state(), QpState::Error);
        assert_eq!(rig.host.received[..2], [Err(Status::LOCAL_LENGTH_ERROR), Err(Status::FLUSHED)]);
    }
}

#[test]
fn marks_draw_one_blank_notification_in_50_microseconds_which_waits_for_room() {
    let (mut rig, mut psn) = (Rig::rc(), 0);
    let mut mark = |rig: &mut Rig| {
        let mut marked = arrival(packet(WRITE_ONLY, psn, 0), 0);
        (marked.is_marked, psn) = (true, psn + 1);
        rig.receive(&marked).unwrap();
    };
    rig.wire.room = 0;
    mark(&mut rig);
    assert_eq!(rig.psns(), []);
    rig.wire.room = usize::MAX;
    let [(headers, data)] = &rig.after(Duration::from_micros(49))[..] else { panic!("not one") };
    assert_eq!(headers.bth.opcode().get(), CONGESTION_NOTIFICATION);
    assert!(headers.bth.backward_congestion() && data == &[0; 16]);
    mark(&mut rig);
    assert_eq!(rig.psns_after(Duration::from_micros(1)), []);
    mark(&mut rig);
    assert_eq!(rig.psns(), [0]);
}
