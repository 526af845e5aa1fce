use mad_core::driver::CompletionStatus;
use mad_core::wire::{Lid, Status};

use super::Seen::*;
use super::*;
use crate::mock::Mock;

/// A transfer whose first segment has left, and that segment.
fn started(method: Method, len: usize, options: SendOptions) -> (Rig, AgentId, Mad) {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    rig.port.send_long(agent, &message(SA, method, len), options).unwrap();
    rig.run();
    let first = rig.last_sent();
    assert_eq!(rig.seen(), [Data(1)]);
    (rig, agent, first)
}

fn ack(rig: &mut Rig, first: &Mad, segment: u32, window: u32) -> Vec<Seen> {
    rig.arrive(&control(first, RmppType::ACK, 0, segment, window));
    rig.seen()
}

fn data_from(numbers: std::ops::RangeInclusive<u32>) -> Vec<Seen> {
    numbers.map(Data).collect()
}

#[test]
fn a_message_is_split_with_the_lengths_that_the_protocol_counts() {
    for (len, lengths) in [(500, &[560, 0, 120][..]), (400, &[440, 220]), (0, &[20])] {
        let (mut rig, _, first) = started(GET_TABLE.response(), len, to_peer());
        rig.arrive(&control(&first, RmppType::ACK, 0, 1, 9));
        rig.run();
        let sent: Vec<Mad> =
            [first].into_iter().chain(rig.mock.wire.iter().map(|sent| sent.mad)).collect();
        assert_eq!(
            sent.iter().map(|mad| mad.rmpp().unwrap().length_or_window()).collect::<Vec<_>>(),
            lengths
        );
        assert_eq!(sent, segments(GET_TABLE.response(), TID, len));
    }
    assert_eq!(segments(GET_TABLE, TID, 0)[0].as_bytes()[26], 0x7);
}

#[test]
fn each_class_has_its_own_share_of_data() {
    for (class, per_segment) in
        [(0x03, 200), (0x30, 216), (0x4f, 216), (0x06, 192), (0x10, 192), (0x12, 192)]
    {
        let mut rig = Rig::new();
        let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
        rig.port
            .send_long(agent, &message(Class::new(class), Method::SET, per_segment + 1), to_peer())
            .unwrap();
        rig.run();
        assert_eq!(
            rig.last_sent().rmpp().unwrap().length_or_window() as usize,
            440 - (per_segment - 1)
        );
        assert_eq!(rig.last_sent().as_bytes()[256 - per_segment..], data(per_segment));
    }
}

#[test]
fn the_sender_keeps_to_the_window_and_ends_with_the_last_ack() {
    let (mut rig, agent, first) = started(GET_TABLE.response(), 200 * 200, to_peer());
    for (segment, window) in [(1, 65), (65, 129), (129, 193), (193, 257)] {
        assert_eq!(
            ack(&mut rig, &first, segment, window),
            data_from(segment + 1..=window.min(200))
        );
    }
    assert_eq!(rig.events(agent), []);
    assert_eq!(ack(&mut rig, &first, 200, 257), []);
    assert_eq!((rig.ends(agent), rig.port.next_deadline()), (vec![(0, Ok(()))], None));
}

#[test]
fn a_silent_receiver_gets_one_segment_for_each_timeout_and_is_given_eight_seconds() {
    for timeout in [0, 10, 60_000] {
        let (mut rig, agent, first) =
            started(GET_TABLE.response(), 2000, to_peer().timeout(ms(timeout)));
        assert_eq!(rig.port.next_deadline(), Some(rig.now + ms(16)));
        // The round trip is 10 ms, and the next wait is four of them.
        rig.run_for(ms(10));
        assert_eq!(ack(&mut rig, &first, 1, 6), data_from(2..=6));
        for wait in [40, 80, 160, 320, 640, 1000, 1000, 1000, 1000, 1000, 1000] {
            rig.run_for(ms(wait - 1));
            assert_eq!(rig.seen(), []);
            rig.run_for(ms(1));
            assert_eq!(rig.seen(), [Data(1)], "{wait}");
        }
        // Old ACKs neither open the window nor put off the end.
        rig.run_for(ms(759));
        for (segment, window) in [(0, 9), (2, 5)] {
            assert_eq!(ack(&mut rig, &first, segment, window), []);
        }
        rig.run_for(ms(1));
        assert_eq!(rig.seen(), [Abort(126)]);
        assert_eq!(rig.ends(agent), [(0, Err(SendFailure::TimedOut))]);
    }
}

#[test]
fn a_receiver_that_answers_and_never_moves_is_given_up_too() {
    let (mut rig, agent, first) = started(GET_TABLE.response(), 2000, to_peer());
    for _ in 0..7999 {
        ack(&mut rig, &first, 1, 6);
        rig.run_for(ms(1));
    }
    assert_eq!(rig.events(agent), []);
    rig.run_for(ms(1));
    assert_eq!(rig.ends(agent), [(0, Err(SendFailure::TimedOut))]);
}

#[test]
fn a_request_that_nobody_acknowledges_ends_when_a_short_one_would() {
    let (mut rig, agent, _) = started(GET_TABLE, 1000, to_peer().timeout(ms(100)).retries(3));
    rig.run_for(ms(399));
    assert_eq!((rig.seen(), rig.events(agent)), (vec![Data(1); 4], vec![]));
    rig.run_for(ms(1));
    assert_eq!((rig.seen(), rig.ends(agent)), (vec![], vec![(0, Err(SendFailure::TimedOut))]));
}

#[test]
fn an_ack_that_shows_a_gap_has_that_segment_sent_again_once() {
    let (mut rig, _, first) = started(GET_TABLE.response(), 2000, to_peer());
    assert_eq!(ack(&mut rig, &first, 1, 9), data_from(2..=9));
    assert_eq!(ack(&mut rig, &first, 3, 9), [Data(4)]);
    assert_eq!(ack(&mut rig, &first, 3, 9), []);
    assert_eq!(ack(&mut rig, &first, 6, 9), [Data(7)]);
    // A receiver that slides its window shows no gap by that.
    assert_eq!(ack(&mut rig, &first, 7, 10), [Data(10)]);
}

/// Linux says nothing of a gap, and answers only a segment that it has acknowledged.
#[test]
fn after_a_timeout_sending_resumes_where_the_receiver_says_that_it_stands() {
    let (mut rig, agent, first) = started(GET_TABLE.response(), 2000, to_peer());
    assert_eq!(ack(&mut rig, &first, 1, 6), data_from(2..=6));
    // Each progress gives it all its time again.
    for (probe, stands_at) in [(1, 1), (1, 3), (3, 4), (4, 5)] {
        rig.run_for(ms(3900));
        assert!(rig.seen().iter().all(|&seen| seen == Data(probe)));
        assert_eq!(ack(&mut rig, &first, stands_at, 6), data_from(stands_at + 1..=6));
    }
    assert_eq!((ack(&mut rig, &first, 6, 10), rig.events(agent)), (data_from(7..=10), vec![]));
}

#[test]
fn a_cancelled_transfer_is_aborted_if_its_receiver_has_begun() {
    for acknowledged in [false, true] {
        let mut rig = Rig::new();
        let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
        let send = rig.port.send_long(agent, &message(SA, GET_TABLE, 1000), to_peer()).unwrap();
        rig.run();
        let first = rig.last_sent();
        ack(&mut rig, &first, acknowledged.into(), 1);
        rig.port.cancel(send).unwrap();
        assert_eq!(rig.seen(), Vec::from_iter(acknowledged.then_some(Abort(127))));
        assert_eq!(rig.port.long_bytes_in_use(), 0);
    }
}

#[test]
fn a_bad_or_final_word_from_the_peer_ends_the_send() {
    let (ack, stop, abort) = (RmppType::ACK, RmppType::STOP, RmppType::ABORT);
    for (kind, status, segment, window, code, is_answered) in [
        (ack, 0, 1, 0, 122, true),
        (ack, 0, 2, 9, 123, true),
        (ack, 0, 6, 9, 123, true),
        (ack, 1, 1, 9, 124, true),
        (RmppType::new(5), 0, 0, 0, 121, true),
        (stop, 1, 0, 0, 1, false),
        (stop, 118, 0, 0, 124, true),
        (abort, 118, 0, 0, 118, false),
        (abort, 127, 0, 0, 127, false),
        (abort, 117, 0, 0, 124, true),
        (abort, 128, 0, 0, 124, true),
    ] {
        let (mut rig, agent, first) = started(GET_TABLE.response(), 1000, to_peer());
        rig.arrive(&control(&first, kind, status, segment, window));
        assert_eq!(
            rig.seen(),
            Vec::from_iter(is_answered.then_some(Abort(code))),
            "{kind} {status}"
        );
        let failure = SendFailure::Aborted(RmppStatus::new(code));
        assert_eq!(
            (rig.ends(agent), failure.status()),
            (vec![(0, Err(failure))], CompletionStatus::REMOTE_ABORT)
        );
    }
}

#[test]
fn an_ack_past_the_end_is_refused_even_within_the_window() {
    let (mut rig, _, first) = started(GET_TABLE.response(), 1000, to_peer());
    ack(&mut rig, &first, 1, 65);
    assert_eq!(ack(&mut rig, &first, 6, 65), [Abort(123)]);
}

#[test]
fn two_peers_with_one_tid_have_transfers_of_their_own() {
    let (mut rig, agent, first) = started(GET_TABLE.response(), 100, to_peer().context(1));
    let (response, other) = (message(SA, GET_TABLE.response(), 100), Lid::new(77));
    assert_eq!(rig.port.send_long(agent, &response, to_peer()), Err(Error::DuplicateTid(TID)));
    rig.port.send_long(agent, &response, SendOptions::to(Address::gsi(other)).context(2)).unwrap();
    rig.run();
    rig.mock.receive(
        Gsi,
        from_peer(Gsi).with_source_lid(other),
        None,
        &control(&first, RmppType::ACK, 0, 1, 1),
    );
    rig.run();
    assert_eq!(rig.ends(agent), [(2, Ok(()))]);
}

#[test]
fn a_long_request_turns_the_transfer_around_and_is_not_sent_again() {
    let (mut rig, agent, first) = started(GET_TABLE, 300, to_peer().timeout(ms(5000)).retries(3));
    ack(&mut rig, &first, 1, 65);
    for _ in 0..2 {
        rig.arrive(&control(&first, RmppType::ACK, 0, 2, 65));
        rig.run();
        assert_eq!((rig.last_sent().method(), rig.seen()), (GET_TABLE, vec![Ack(0, 1)]));
    }
    rig.run_for(ms(4999));
    assert_eq!(rig.events(agent), []);
    rig.run_for(ms(1));
    assert_eq!((rig.seen(), rig.ends(agent)), (vec![], vec![(0, Err(SendFailure::TimedOut))]));
}

#[test]
fn a_long_request_gets_a_long_response() {
    let (mut rig, agent, first) = started(GET_TABLE, 10, to_peer().timeout(ms(100)));
    ack(&mut rig, &first, 1, 1);
    segments(GET_TABLE.response(), first.tid(), 700).iter().for_each(|segment| rig.arrive(segment));
    assert_eq!((rig.messages(agent), rig.port.open_sends()), (vec![data(700)], 0));
}

#[test]
fn a_response_starts_with_the_window_that_the_requester_gave() {
    for window in [None, Some(4)] {
        let mut rig = Rig::new();
        let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
        let request = segments(GET_TABLE, TID, 10)[0];
        rig.arrive(&request);
        if let Some(window) = window {
            rig.arrive(&control(&request.response(Status::OK), RmppType::ACK, 0, 0, window));
        }
        assert_eq!((rig.seen(), rig.messages(agent).len()), (vec![Ack(1, 1)], 1));
        rig.port.send_long(agent, &message(SA, GET_TABLE.response(), 2000), to_peer()).unwrap();
        assert_eq!(rig.seen(), data_from(1..=window.unwrap_or(1)));
    }
}

#[test]
fn a_long_reply_is_gathered_from_slices_of_any_length() {
    let mut rig = Rig::new();
    let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
    let request = segments(GET_TABLE, TID, 10)[0];
    rig.arrive(&request);
    rig.arrive(&control(&request.response(Status::OK), RmppType::ACK, 0, 0, 9));
    assert_eq!(rig.seen(), [Ack(1, 1)]);
    let Some(Event::Received(received)) = rig.port.next_event(agent) else { panic!() };

    let whole = data(901);
    let slices = [&whole[..1], &[], &whole[1..200], &whole[200..650], &whole[650..], &[]];
    rig.port.reply_long(agent, &received, &slices).unwrap();
    rig.run();
    let sent: Vec<_> = rig.mock.wire.iter().map(|sent| sent.mad).collect();
    let expected = segments(GET_TABLE.response(), TID, whole.len());
    assert_eq!(sent.len(), expected.len());
    for (sent, expected) in sent.iter().zip(&expected) {
        assert_eq!((sent.method(), sent.tid()), (expected.method(), TID));
        assert_eq!(sent.as_bytes()[28..], expected.as_bytes()[28..]);
    }
}

#[test]
fn a_segment_that_fails_to_leave_is_sent_again_seven_times() {
    for errors in [7, 8] {
        let (mut rig, agent, first) = started(GET_TABLE.response(), 1000, to_peer());
        rig.arrive(&control(&first, RmppType::ACK, 0, 1, 9));
        for _ in 2..=5 {
            for _ in 0..errors {
                rig.mock.send_error(Gsi);
                rig.poll();
            }
            rig.mock.transmit(Gsi);
            rig.poll();
        }
        match errors {
            7 => assert_eq!((rig.seen(), rig.events(agent)), (data_from(2..=5), vec![])),
            _ => assert!(matches!(rig.ends(agent)[..], [(0, Err(SendFailure::Hardware { .. }))])),
        }
    }
}

#[test]
fn a_message_that_cannot_be_sent_is_refused_with_the_reason() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL));
    let no_room = Error::Registration(RegistrationError::NoRoomForRmpp);
    assert_eq!(rig.port.register(Registration::gsi().rmpp(1)), Err(no_room));
    let limits = Limits::SMALL.with_long_bytes(5 * 192);
    rig.port.grow(limits, arena(limits)).unwrap();
    let (plain, agent) = (rig.client(), rig.port.register(Registration::gsi().rmpp(1)).unwrap());
    let long = message(SA, GET_TABLE, 1001);
    assert_eq!(rig.port.send_long(plain, &long, to_peer()), Err(Error::AgentHasNoRmpp));
    assert_eq!(
        rig.port.send_long(agent, get().as_bytes(), to_peer()),
        Err(Error::ClassHasNoRmpp(VENDOR))
    );
    assert_eq!(rig.port.send_long(agent, &long[..55], to_peer()), Err(Error::MessageTooShort(56)));
    assert!(matches!(
        rig.port.send_long(agent, &long, to_peer()),
        Err(Error::NoRoomForMessage { needed: 1001, free: 1000, .. })
    ));
    for _ in 0..2 {
        let id = rig.port.send_long(agent, &long[..1056], to_peer()).unwrap();
        rig.port.cancel(id).unwrap();
    }
}

#[test]
fn transfers_do_not_count_as_open_requests() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1).open_request_limit(1)).unwrap();
    (0..5).for_each(|_| {
        _ = rig.port.send(agent, &segments(GET_TABLE, 0, 1)[0], to_peer().timeout(ms(10))).unwrap();
    });
    assert_eq!(rig.seen(), [Data(1); 5]);
}

#[test]
fn a_response_to_a_transfer_that_awaits_none_starts_nothing() {
    let (mut rig, agent, first) = started(GET_TABLE, 1000, to_peer());
    rig.arrive(&segments(GET_TABLE.response(), first.tid(), 1000)[0]);
    assert_eq!((rig.seen(), rig.events(agent)), (vec![], vec![]));
}

#[test]
fn an_echo_of_the_turn_around_draws_no_other() {
    let (mut rig, _, first) = started(GET_TABLE, 10, to_peer().timeout(ms(100)));
    assert_eq!(ack(&mut rig, &first, 1, 1), [Ack(0, 1)]);
    assert_eq!(ack(&mut rig, &first, 0, 1), []);
}

#[test]
fn a_request_with_the_tid_of_an_open_response_goes_to_its_own_agent() {
    let (mut rig, ..) = started(GET_TABLE.response(), 1000, to_peer());
    let owner = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
    rig.arrive(&segments(GET_TABLE, TID, 10)[0]);
    assert_eq!(rig.messages(owner), [data(10)]);
}

#[test]
fn unlimited_retries_of_a_segment_are_paced() {
    let options = to_peer().retry_until_cancelled().retry_on_send_error();
    let (mut rig, _, first) = started(GET_TABLE.response(), 400, options);
    rig.mock.post_script.extend([Some(crate::mock::BROKEN); 10]);
    assert_eq!((ack(&mut rig, &first, 1, 9), rig.mock.post_script.len()), (vec![], 2));
    rig.run_for(ms(20_000));
    assert!(rig.seen().len() < 30);
    assert_eq!(ack(&mut rig, &first, 1, 9), [Data(2)]);
}

#[test]
fn a_mad_with_rmpp_active_is_a_transfer_only_if_the_port_runs_rmpp_for_its_agent() {
    let mut rig = Rig::new();
    let by_port = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    let by_itself = rig.port.register(Registration::gsi().own_rmpp()).unwrap();
    for agent in [by_port, by_itself] {
        rig.port.send(agent, &segments(GET_TABLE, TID, 1)[0], to_peer()).unwrap();
    }
    rig.run();
    assert_eq!((rig.ends(by_port), rig.ends(by_itself)), (vec![], vec![(0, Ok(()))]));
    let first = rig.mock.wire[0].mad;
    ack(&mut rig, &first, 1, 1);
    assert_eq!(rig.ends(by_port), [(0, Ok(()))]);
}

#[test]
fn an_ack_that_only_opens_the_window_lets_more_segments_go() {
    let (mut rig, _, first) = started(GET_TABLE.response(), 1000, to_peer());
    assert_eq!(ack(&mut rig, &first, 1, 1), []);
    assert_eq!(ack(&mut rig, &first, 1, 3), data_from(2..=3));
}

#[test]
fn the_data_is_freed_however_a_transfer_ends() {
    let endings: [fn(&mut Rig, &Mad); 5] = [
        |rig, first| _ = ack(rig, first, 1, 1),
        |rig, first| rig.arrive(&control(first, RmppType::ABORT, 118, 0, 0)),
        |rig, first| rig.arrive(&control(first, RmppType::STOP, 1, 0, 0)),
        // Its response is too long for the port.
        |rig, first| {
            let segment = segments(GET_TABLE.response(), first.tid(), 300)[0];
            rig.arrive(&edited(segment, |header| _ = header.set_length_or_window(1 << 30)));
        },
        |_, _| {},
    ];
    for method in [GET_TABLE, GET_TABLE.response()] {
        for (number, end) in endings.iter().enumerate() {
            let options = if method == GET_TABLE { to_peer().timeout(ms(100)) } else { to_peer() };
            let (mut rig, agent, first) = started(method, 10, options);
            assert_ne!(rig.port.long_bytes_in_use(), 0);
            end(&mut rig, &first);
            rig.run_for(ms(20_000));
            assert_eq!((rig.ends(agent).len(), rig.port.long_bytes_in_use()), (1, 0), "{number}");
        }
    }
}

#[test]
fn repeats_timeouts_and_aborts_are_counted() {
    let (mut rig, _, first) = started(GET_TABLE.response(), 400, to_peer());
    rig.arrive(&control(&first, RmppType::ACK, 0, 1, 9));
    rig.mock.send_error(Gsi);
    rig.run_for(ms(10_000));
    let repeats = rig.seen().iter().filter(|&&seen| seen == Data(1)).count() as u64;
    let counts = [Counter::Retries, Counter::Timeouts, Counter::TransfersAborted];
    assert_eq!(counts.map(|counter| rig.port.counter(counter)), [repeats + 1, 1, 1]);

    let (mut rig, _, first) = started(GET_TABLE.response(), 400, to_peer());
    rig.arrive(&control(&first, RmppType::ABORT, 118, 0, 0));
    assert_eq!(rig.port.counter(Counter::TransfersAborted), 1);
}

#[test]
fn a_request_whose_receiver_has_begun_outlasts_its_timeout() {
    let (mut rig, agent, first) = started(GET_TABLE, 1000, to_peer().timeout(ms(100)));
    ack(&mut rig, &first, 1, 2);
    rig.run_for(ms(7000));
    assert_eq!(rig.events(agent), []);
}

#[test]
fn only_a_short_repeat_to_the_responder_is_dropped_while_its_response_is_under_way() {
    let mut rig = Rig::new();
    let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
    let (other, request) =
        (rig.port.register(Registration::gsi().rmpp(1)).unwrap(), *mad(SA, GET_TABLE).set_tid(TID));
    for (responder, requests, dropped) in [(other, 2, 0), (agent, 0, 2)] {
        let response = message(SA, GET_TABLE.response(), 1000);
        let id = rig.port.send_long(responder, &response, to_peer()).unwrap();
        (0..2).for_each(|_| rig.arrive(&request));
        assert_eq!(rig.received(agent).len(), requests);
        assert_eq!(rig.port.counter(Counter::DroppedRepeats), dropped);
        rig.arrive(&segments(GET_TABLE, TID, 10)[0]);
        assert_eq!(rig.messages(agent), [data(10)]);
        rig.port.cancel(id).unwrap();
        rig.run_for(ms(10_000));
    }
}

#[test]
fn an_ack_that_comes_while_a_segment_is_leaving_sends_none_twice() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    rig.port.send_long(agent, &message(SA, GET_TABLE, 400), to_peer().timeout(ms(100))).unwrap();
    rig.poll();
    let first = rig.mock.qp(Gsi).sends[0].mad;
    rig.arrive(&control(&first, RmppType::ACK, 0, 1, 9));
    rig.mock.transmit(Gsi);
    rig.poll();
    assert_eq!(ack(&mut rig, &first, 2, 9), [Data(1), Data(2), Ack(0, 1)]);
    rig.run_for(ms(100));
    assert_eq!(
        (rig.ends(agent), rig.port.open_sends()),
        (vec![(0, Err(SendFailure::TimedOut))], 0)
    );
}

#[test]
fn an_ack_that_answers_a_repeat_measures_no_round_trip() {
    let (mut rig, _, first) = started(GET_TABLE.response(), 2000, to_peer());
    rig.run_for(ms(40));
    rig.seen();
    assert_eq!(ack(&mut rig, &first, 1, 2), [Data(2)]);
    assert_eq!(rig.port.next_deadline(), Some(rig.now + ms(32)));
}

#[test]
fn a_message_with_no_data_needs_room_too() {
    let limits = Limits::SMALL.with_long_bytes(192);
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, limits));
    let (agent, empty) =
        (rig.port.register(Registration::gsi().rmpp(1)).unwrap(), message(SA, GET_TABLE, 0));
    rig.port.send_long(agent, &empty, to_peer()).unwrap();
    let refused = rig.port.send_long(agent, &empty, to_peer());
    assert!(matches!(refused, Err(Error::NoRoomForMessage { .. })), "{refused:?}");
}

#[test]
fn a_last_ack_that_the_response_has_overtaken_is_still_turned_around() {
    let (mut rig, _, first) = started(GET_TABLE, 10, to_peer().timeout(ms(100)));
    rig.arrive(&segments(GET_TABLE.response(), first.tid(), 700)[0]);
    assert_eq!(ack(&mut rig, &first, 1, 1), [Ack(1, 65), Ack(0, 1)]);
}
