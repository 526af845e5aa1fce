use mad_core::wire::{Lid, Qpn};

use super::Seen::*;
use super::*;
use crate::mock::Mock;

fn serving(registration: impl FnOnce(Registration) -> Registration) -> (Rig, AgentId) {
    let mut rig = Rig::new();
    let agent = rig.port.register(registration(server(SA, &[GET_TABLE]).rmpp(1))).unwrap();
    (rig, agent)
}

/// An agent whose GetTable is open, and the segments of a response to it.
fn asking(registration: Registration, len: usize) -> (Rig, AgentId, Vec<Mad>) {
    let mut rig = Rig::new();
    let agent = rig.port.register(registration).unwrap();
    rig.port.send(agent, &mad(SA, GET_TABLE), to_peer().timeout(ms(60_000))).unwrap();
    rig.run();
    let response = segments(GET_TABLE.response(), rig.last_sent().tid(), len);
    (rig, agent, response)
}

/// Has the segments with these numbers arrive, and gives what they drew.
fn feed(rig: &mut Rig, all: &[Mad], numbers: impl IntoIterator<Item = usize>) -> Vec<Seen> {
    numbers.into_iter().for_each(|number| rig.arrive(&all[number - 1]));
    rig.seen()
}

#[test]
fn a_message_is_rejoined_to_its_exact_length() {
    for len in [0, 1, 199, 200, 201, 400, 500] {
        let (mut rig, agent) = serving(|registration| registration);
        let all = segments(GET_TABLE, TID, len);
        feed(&mut rig, &all, 1..=all.len());
        assert_eq!(rig.messages(agent), [data(len)]);
    }
}

#[test]
fn the_window_grows_by_an_eighth_of_the_receive_depth() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 200 * 200);
    rig.arrive(&all[0]);
    rig.run();
    assert_eq!(
        (rig.last_sent().method(), &rig.last_sent().as_bytes()[36..56]),
        (GET_TABLE, &all[0].as_bytes()[36..56])
    );
    assert_eq!(
        feed(&mut rig, &all, 2..=200),
        [Ack(1, 65), Ack(65, 129), Ack(129, 193), Ack(193, 257), Ack(200, 257)]
    );
    assert_eq!(rig.messages(agent), [data(200 * 200)]);
}

#[test]
fn early_segments_are_kept_and_repeats_and_strays_are_not() {
    let (mut rig, agent) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 67 * 200);
    assert_eq!(feed(&mut rig, &all, [2]), []);
    assert_eq!(feed(&mut rig, &all, [1, 66, 3, 3, 2, 2, 1]), [Ack(1, 65), Ack(3, 65)]);
    assert_eq!(feed(&mut rig, &all, (5..=65).rev().chain([40, 4])), [Ack(65, 129)]);
    // 66 came beyond the window, so the Last segment is not enough.
    assert_eq!((feed(&mut rig, &all, [67]), rig.events(agent)), (vec![], vec![]));
    assert_eq!(feed(&mut rig, &all, [66]), [Ack(67, 129)]);
    assert_eq!(rig.messages(agent), [data(67 * 200)]);
}

#[test]
fn a_transfer_is_known_by_its_source_version_and_method_too() {
    let mut rig = Rig::new();
    let other_method = Method::new(0x14);
    let agents = [1, 2].map(|version| {
        rig.port
            .register(server(SA, &[GET_TABLE, other_method]).class(SA, version).rmpp(1))
            .unwrap()
    });
    let peer = from_peer(Gsi);
    let senders = [
        (peer, GET_TABLE, 1),
        (peer.with_source_lid(Lid::new(77)), GET_TABLE, 1),
        (peer.with_source_qp(Qpn::new(5)), GET_TABLE, 1),
        (peer, other_method, 1),
        (peer, GET_TABLE, 2),
    ];
    for number in 0..2 {
        for (len, (info, method, version)) in (301..).zip(senders) {
            rig.mock.receive(
                Gsi,
                info,
                None,
                segments(method, TID, len)[number].set_class_version(version),
            );
        }
    }
    rig.run();
    assert_eq!(
        [rig.messages(agents[0]), rig.messages(agents[1])].concat(),
        (301..306).map(data).collect::<Vec<_>>()
    );
}

#[test]
fn each_gap_is_reported_once() {
    let (mut rig, _) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 20 * 200);
    assert_eq!(feed(&mut rig, &all, [1, 2, 3, 5, 6, 8, 9]), [Ack(1, 65), Ack(3, 65)]);
    assert_eq!(feed(&mut rig, &all, [4, 10]), [Ack(6, 65)]);
    assert_eq!(feed(&mut rig, &all, [7, 11]), []);
}

#[test]
fn a_transfer_is_aborted_once_it_has_stood_still_for_forty_seconds() {
    let (mut rig, agent) =
        serving(|registration| registration.reassembly_limit(600).receive_quota(1));
    let all = segments(GET_TABLE, TID, 600);
    feed(&mut rig, &all, [1]);
    rig.run_for(ms(39_999));
    assert_eq!(feed(&mut rig, &all, [2]), []);
    rig.run_for(ms(39_999));
    assert_eq!(feed(&mut rig, &all, [2]), []);
    rig.run_for(ms(1));
    assert_eq!(
        (rig.seen(), feed(&mut rig, &all, [3]), rig.port.next_deadline()),
        (vec![Abort(118)], vec![], None)
    );
    feed(&mut rig, &all, 1..=3);
    assert_eq!(rig.messages(agent), [data(600)]);
}

#[test]
fn a_finished_response_is_remembered_for_ten_seconds() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 300);
    feed(&mut rig, &all, [1, 2]);
    assert_eq!(rig.messages(agent).len(), 1);
    rig.run_for(ms(9999));
    assert_eq!(feed(&mut rig, &all, [2, 1]), [Ack(2, 65); 2]);
    // After that it matches no open request, and so starts nothing.
    rig.run_for(ms(1));
    assert_eq!(
        (feed(&mut rig, &all, [1, 2]), rig.events(agent), rig.port.next_deadline()),
        (vec![], vec![], None)
    );
}

#[test]
fn a_response_must_pass_the_same_checks_as_a_short_one() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 10);
    rig.mock.receive(Gsi, from_peer(Gsi), Some(Default::default()), &all[0]);
    assert_eq!((rig.seen(), rig.events(agent)), (vec![], vec![]));
}

#[test]
fn a_response_holds_its_requests_timer_until_it_has_stood_still_for_ten_seconds() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    rig.port.send(agent, &mad(SA, GET_TABLE), to_peer().timeout(ms(10)).retries(1)).unwrap();
    for retries in 0..2 {
        rig.run();
        let all = segments(GET_TABLE.response(), rig.last_sent().tid(), 900);
        for number in 1..=4 {
            feed(&mut rig, &all, [number]);
            rig.run_for(ms(9999));
        }
        assert_eq!((rig.events(agent), rig.port.counter(Counter::Retries)), (vec![], retries));
        rig.run_for(ms(1));
        let kinds = rig.mock.wire.iter().map(|sent| sent.mad.rmpp().unwrap().status().get());
        assert_eq!(kinds.collect::<Vec<_>>(), [118, 0][..2 - retries as usize]);
    }
    assert_eq!(rig.ends(agent), [(0, Err(SendFailure::TimedOut))]);
    assert_eq!((rig.port.next_deadline(), rig.port.long_bytes_in_use()), (None, 0));
}

#[test]
fn a_response_that_its_sender_aborts_ends_its_request_with_the_reason() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 900);
    feed(&mut rig, &all, [1, 2]);
    let status = RmppStatus::TOO_MANY_RETRIES;
    rig.arrive(&edited(all[1], |header| {
        _ = header.set_packet_type(RmppType::ABORT).set_status(status);
    }));
    assert_eq!(rig.ends(agent), [(0, Err(SendFailure::Aborted(status)))]);
    assert_eq!((rig.seen(), rig.port.next_deadline()), (vec![], None));
}

#[test]
fn a_response_whose_request_is_cancelled_is_aborted() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    let request = rig.port.send(agent, &mad(SA, GET_TABLE), to_peer().timeout(ms(10))).unwrap();
    rig.run();
    let all = segments(GET_TABLE.response(), rig.last_sent().tid(), 900);
    feed(&mut rig, &all, [1, 2]);
    rig.port.cancel(request).unwrap();
    assert_eq!((feed(&mut rig, &all, [3, 4]), rig.port.next_deadline()), (vec![Abort(127)], None));
}

#[test]
fn a_segment_that_breaks_the_rules_is_aborted() {
    let all = segments(GET_TABLE, TID, 600);
    for (bad, code) in [
        (edited(all[1], |header| _ = header.set_first(true)), 120),
        (edited(all[0], |header| _ = header.set_first(false)), 120),
        (edited(all[1], |header| _ = header.set_packet_type(RmppType::new(0))), 121),
        (edited(all[1], |header| _ = header.set_status(RmppStatus::new(1))), 124),
        (edited(all[1], |header| _ = header.set_version(2)), 125),
        (edited(all[2], |header| _ = header.set_last(false)), 119),
    ] {
        let (mut rig, agent) = serving(|registration| registration);
        feed(&mut rig, &all, [1, 2]);
        rig.arrive(&bad);
        assert_eq!((rig.seen(), rig.port.next_deadline()), (vec![Abort(code)], None));
        assert_eq!((feed(&mut rig, &all, [3]), rig.events(agent)), (vec![], vec![]));
    }
}

#[test]
fn a_last_segment_before_others_is_aborted() {
    let (mut rig, _) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 1000);
    feed(&mut rig, &all, [1, 4]);
    rig.arrive(&edited(all[1], |header| _ = header.set_last(true)));
    assert_eq!(rig.seen(), [Abort(119)]);
}

#[test]
fn a_request_that_does_not_fit_is_stopped_and_reported() {
    let (mut rig, agent) = serving(|registration| registration.reassembly_limit(3 * 192));
    let mut all = segments(GET_TABLE, TID, 601);
    assert_eq!(feed(&mut rig, &all, 1..=4), [Stop(1)]);
    // With no length announced, it is stopped where the room ends.
    all[0].rmpp_mut().unwrap().set_length_or_window(0);
    assert_eq!(feed(&mut rig, &all, 1..=4), [Ack(1, 65), Stop(1)]);
    let events = rig.events(agent);
    assert!(
        matches!(&events[..], [Event::Refused(a), Event::Refused(b)] if a.source().lid() == PEER && b.segment().tid() == TID)
    );

    // An unread message counts against the limit, and a read one does not.
    let fitting = |tid| segments(GET_TABLE, tid, 600);
    feed(&mut rig, &fitting(1), 1..=3);
    assert_eq!(feed(&mut rig, &fitting(2), [1]), [Stop(1)]);
    assert_eq!(rig.messages(agent).len(), 1);
    feed(&mut rig, &fitting(2), 1..=3);
    assert_eq!(rig.messages(agent).len(), 1);
}

#[test]
fn a_response_that_does_not_fit_ends_its_request() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1).reassembly_limit(1000), 5000);
    assert_eq!(feed(&mut rig, &all, [1]), [Stop(1)]);
    assert!(
        matches!(rig.events(agent)[..], [Event::SendDone(done)] if done.result() == Err(SendFailure::ResponseTooLong))
    );
}

#[test]
fn finished_transfers_make_way_for_new_ones_and_unfinished_ones_do_not() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::DEFAULT.with_transfers(2)));
    let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
    for tid in 0..10 {
        feed(&mut rig, &segments(GET_TABLE, tid, 1), [1]);
    }
    assert_eq!(rig.messages(agent).len(), 10);
    let answers = (10..13).flat_map(|tid| feed(&mut rig, &segments(GET_TABLE, tid, 300), [1]));
    assert_eq!(answers.collect::<Vec<_>>(), [Ack(1, 65), Ack(1, 65), Stop(1)]);
}

#[test]
fn room_for_long_messages_can_be_given_back_while_none_is_held() {
    let (mut rig, agent) = serving(|registration| registration);
    let small = rig.port.limits().with_long_bytes(2 * 192);
    feed(&mut rig, &segments(GET_TABLE, 1, 1000), 1..=5);
    assert_eq!(rig.port.long_bytes_in_use(), 5 * 192);
    assert_eq!(rig.port.grow(small, arena(small)).unwrap_err().error(), Error::CannotShrink);

    while rig.port.next_event(agent).is_some() {}
    assert_eq!(rig.port.long_bytes_in_use(), 0);
    assert!(rig.port.grow(small.with_long_bytes(0), arena(small)).is_err());
    rig.port.grow(small, arena(small)).unwrap();
    feed(&mut rig, &segments(GET_TABLE, 2, 400), 1..=2);
    let Some(Event::Received(received)) = rig.port.next_event(agent) else { panic!("it is whole") };
    let mut message = [0; 400];
    rig.port.read_message(&received, 56, &mut message).unwrap();
    assert_eq!(message[..], data(400));
}

#[test]
fn a_message_can_be_read_in_any_pieces_until_the_next_event() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 1000);
    feed(&mut rig, &all, 1..=5);
    let Some(Event::Received(received)) = rig.port.next_event(agent) else { panic!("it is whole") };
    let limits = rig.port.limits().with_long_bytes(2 << 20);
    rig.port.grow(limits, arena(limits)).unwrap();
    let whole = [&all[0].as_bytes()[..56], &data(1000)].concat();
    for (offset, len) in
        [(0, 10), (50, 300), (900, 500), (255, 2), (256, 200), (1056, 5), (usize::MAX, 5)]
    {
        let mut piece = vec![0; len];
        let count = rig.port.read_message(&received, offset, &mut piece).unwrap();
        assert_eq!(piece[..count], whole[offset.min(1056)..offset.saturating_add(len).min(1056)]);
    }
    rig.port.next_event(agent);
    assert_eq!(rig.port.read_message(&received, 0, &mut [0]), Err(Error::MessageGone));
}

#[test]
fn unregistering_discards_transfers_and_their_timers() {
    let limits = Limits::DEFAULT.with_long_bytes(4 * 192);
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, limits));
    for _ in 0..2 {
        let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
        assert_eq!(feed(&mut rig, &segments(GET_TABLE, 1, 400), 1..=2), [Ack(1, 65), Ack(2, 65)]);
        assert_eq!(feed(&mut rig, &segments(GET_TABLE, 2, 400), [1]), [Ack(1, 65)]);
        rig.port.unregister(agent).unwrap();
        assert_eq!(rig.seen(), [Abort(127)]);
        assert_eq!((rig.events(agent), rig.port.next_deadline()), (vec![Event::Closed], None));
    }
}

#[test]
fn an_agent_that_runs_rmpp_itself_gets_every_packet_untouched() {
    let (mut rig, agent, all) = asking(Registration::gsi().own_rmpp(), 600);
    assert_eq!(feed(&mut rig, &all, 1..=3), []);
    rig.arrive(&edited(all[2], |header| _ = header.set_active(false)));
    assert_eq!(rig.received(agent).iter().map(|received| *received.mad()).collect::<Vec<_>>(), all);

    let options = to_peer().tid(TidPolicy::Keep).timeout(ms(10));
    for segment in segments(GET_TABLE, TID, 600) {
        rig.port.send(agent, &segment, options).unwrap();
    }
    assert_eq!(rig.seen(), [Data(1), Data(2), Data(3)]);
}

#[test]
fn a_message_shorter_than_announced_is_aborted() {
    let (mut rig, agent) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 1000);
    feed(&mut rig, &all, [1]);
    rig.arrive(&edited(all[1], |header| _ = header.set_last(true)));
    assert_eq!((rig.seen(), rig.events(agent)), (vec![Abort(119)], vec![]));
}

#[test]
fn a_tid_that_is_used_again_gets_a_fresh_transfer() {
    let mut rig = Rig::new();
    let [first, second] = [(); 2]
        .map(|()| rig.port.register(Registration::gsi().rmpp(1).reassembly_limit(384)).unwrap());
    let all = segments(GET_TABLE.response(), TID, 400);
    let ask = |rig: &mut Rig, agent| {
        let options = to_peer().tid(TidPolicy::Keep).timeout(ms(100));
        let id = rig.port.send(agent, mad(SA, GET_TABLE).set_tid(TID), options).unwrap();
        rig.run();
        id
    };
    let abandoned = ask(&mut rig, first);
    feed(&mut rig, &all, [1]);
    rig.port.cancel(abandoned).unwrap();
    for agent in [second, second, first] {
        ask(&mut rig, agent);
        feed(&mut rig, &all, [2, 1, 2]);
        assert_eq!(rig.messages(agent), [data(400)]);
    }
}

#[test]
fn a_segment_beyond_the_last_is_no_part_of_the_message() {
    let (mut rig, agent) = serving(|registration| registration);
    let (all, longer) = (segments(GET_TABLE, TID, 500), segments(GET_TABLE, TID, 1000));
    feed(&mut rig, &all, [1, 3]);
    rig.arrive(&longer[3]);
    assert_eq!(feed(&mut rig, &all, [2]), [Ack(3, 65)]);
    assert_eq!(rig.messages(agent), [data(500)]);
}

#[test]
fn a_repeat_of_a_responses_first_segment_keeps_what_has_come() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 600);
    assert_eq!(feed(&mut rig, &all, [1, 2, 1, 3]), [Ack(1, 65), Ack(2, 65), Ack(3, 65)]);
    assert_eq!(rig.messages(agent), [data(600)]);
}

#[test]
fn a_transfer_that_is_forgotten_gives_its_place_back() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::DEFAULT.with_transfers(2)));
    let agent = rig.port.register(server(SA, &[GET_TABLE]).rmpp(1)).unwrap();
    for tid in 0..5 {
        feed(&mut rig, &segments(GET_TABLE, tid, 300), [1, 2]);
        rig.run_for(ms(10_000));
        assert_eq!(rig.messages(agent), [data(300)]);
    }
}

#[test]
fn a_long_request_counts_against_its_agents_quota() {
    let (mut rig, _) = serving(|registration| registration.receive_quota(1));
    let answers = [1, 2].map(|tid| feed(&mut rig, &segments(GET_TABLE, tid, 300), [1]));
    assert_eq!(answers, [[Ack(1, 65)], [Stop(1)]]);
    assert_eq!(rig.port.counter(Counter::TransfersRefused), 1);
}

#[test]
fn an_agent_that_leaves_spares_the_transfers_of_others() {
    let (mut rig, agent) = serving(|registration| registration);
    let other = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    let all = segments(GET_TABLE, TID, 300);
    feed(&mut rig, &all, [1]);
    rig.port.unregister(other).unwrap();
    assert_eq!(
        (feed(&mut rig, &all, [2]), rig.messages(agent)),
        (vec![Ack(2, 65)], vec![data(300)])
    );
}

#[test]
fn a_second_responder_cannot_start_on_a_request_that_is_being_answered() {
    let (mut rig, agent, all) = asking(Registration::gsi().rmpp(1), 300);
    feed(&mut rig, &all, [1]);
    let mut other = all[0];
    rig.arrive(other.set_class_version(all[0].class_version() + 1));
    assert_eq!(
        (feed(&mut rig, &all, [2]), rig.messages(agent)),
        (vec![Ack(2, 65)], vec![data(300)])
    );
}

#[test]
fn strays_and_aborted_transfers_are_counted() {
    let (mut rig, _) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 70 * 200);
    feed(&mut rig, &all, [2, 1, 2, 2, 66]);
    rig.run_for(ms(40_000));
    let counts = [Counter::DroppedSegments, Counter::TransfersAborted];
    assert_eq!(counts.map(|counter| rig.port.counter(counter)), [3, 1]);
}

#[test]
fn a_lone_segment_needs_room_for_itself_alone() {
    let (mut rig, agent) = serving(|registration| registration);
    let lone = segments(GET_TABLE, TID, 200)[0];
    rig.arrive(&edited(lone, |header| _ = header.set_length_or_window(1 << 30)));
    assert_eq!((rig.seen(), rig.events(agent)), (vec![Abort(119)], vec![]));
}

#[test]
fn an_ack_that_fails_to_leave_is_sent_again_three_times() {
    for (errors, seen) in [(3, Some(Ack(1, 1))), (4, None)] {
        let (mut rig, _) = serving(|registration| registration);
        rig.arrive(&segments(GET_TABLE, TID, 10)[0]);
        for _ in 0..errors {
            rig.mock.send_error(Gsi);
            rig.poll();
        }
        let flags = rig.mock.qp(Gsi).sends.front().map(|sent| sent.mad.as_bytes()[26] & 7);
        assert_eq!((rig.seen(), flags), (Vec::from_iter(seen), seen.map(|_| 1)));
    }
}

#[test]
fn a_transfer_goes_on_when_its_port_grows() {
    let (mut rig, agent) = serving(|registration| registration);
    let all = segments(GET_TABLE, TID, 900);
    feed(&mut rig, &all, [1, 2, 4]);
    let limits = rig.port.limits().with_sends(3000);
    rig.port.grow(limits, arena(limits)).unwrap();
    feed(&mut rig, &all, [3, 5]);
    assert_eq!(rig.messages(agent), [data(900)]);
}

#[test]
fn an_agent_that_leaves_frees_its_unread_messages_and_no_others() {
    let (mut rig, agent) = serving(|registration| registration);
    let other = rig.port.register(server(SA, &[Method::new(0x14)]).rmpp(1)).unwrap();
    feed(&mut rig, &segments(Method::new(0x14), TID, 500), 1..=3);
    let held = rig.port.long_bytes_in_use();
    rig.arrive(&mad(SA, GET_TABLE));
    feed(&mut rig, &segments(GET_TABLE, TID, 500), 1..=3);
    rig.port.unregister(agent).unwrap();
    assert_eq!((rig.port.long_bytes_in_use(), rig.messages(other)), (held, vec![data(500)]));
}

#[test]
fn a_response_that_ends_before_its_request_has_left_is_waited_for_again() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    rig.port.send(agent, &mad(SA, GET_TABLE), to_peer().timeout(ms(100)).retries(1)).unwrap();
    rig.poll();
    let response = segments(GET_TABLE.response(), rig.mock.qp(Gsi).sends[0].mad.tid(), 500);
    rig.arrive(&response[0]);
    rig.arrive(&edited(response[1], |header| _ = header.set_last(true)));
    rig.run();
    assert_eq!((rig.events(agent), rig.port.counter(Counter::Retries)), (vec![], 0));
    feed(&mut rig, &response, 1..=3);
    assert_eq!((rig.messages(agent), rig.port.open_sends()), (vec![data(500)], 0));
}

#[test]
fn an_agent_that_leaves_frees_a_transfer_that_began_among_finished_ones() {
    let (mut rig, agent) = serving(|registration| registration);
    let [first, open, last] = [1, 2, 3].map(|tid| segments(GET_TABLE, tid, 300));
    feed(&mut rig, &first, [1]);
    feed(&mut rig, &open, [1]);
    feed(&mut rig, &first, [2]);
    feed(&mut rig, &last, [1, 2]);
    rig.port.unregister(agent).unwrap();
    assert_eq!((rig.seen(), rig.port.long_bytes_in_use()), (vec![Abort(127)], 0));
}

#[test]
fn room_that_has_been_lowered_can_all_be_used() {
    let (mut rig, agent) = serving(|registration| registration);
    (1..=2).for_each(|tid| _ = feed(&mut rig, &segments(GET_TABLE, tid, 1000), 1..=5));
    assert_eq!(rig.messages(agent).len(), 2);
    let limits = rig.port.limits().with_long_bytes(5 * 192);
    rig.port.grow(limits, arena(limits)).unwrap();
    feed(&mut rig, &segments(GET_TABLE, 3, 1000), 1..=5);
    assert_eq!(rig.messages(agent), [data(1000)]);
}

#[test]
fn a_last_segment_below_another_is_aborted_though_no_length_was_announced() {
    let (mut rig, _) = serving(|registration| registration);
    let mut all = segments(GET_TABLE, TID, 1000);
    all[0] = edited(all[0], |header| _ = header.set_length_or_window(0));
    all[2] = edited(all[2], |header| _ = header.set_last(true));
    assert_eq!(feed(&mut rig, &all, [1, 4, 3]), [Ack(1, 65), Abort(119)]);
}
