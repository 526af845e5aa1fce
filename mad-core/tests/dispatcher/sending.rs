use mad_core::driver::{CompletionStatus, DriverError, PortAttributes};
use mad_core::wire::{Class, Gid, Grh, Guid, Lid, Method, PortState, Status};
use mad_core::*;

use crate::mock::{BROKEN, Mock};
use crate::rig::*;

#[test]
fn a_response_that_overtakes_its_send_completion_comes_first() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let id = rig.send(agent, 1, to_peer().timeout(ms(10)).retries(3));
    rig.poll();
    let request = rig.mock.qp(Gsi).sends[0].mad;
    rig.answer(&request);
    let [Event::Received(response)] = &rig.events(agent)[..] else {
        panic!("only the response is due")
    };
    assert_eq!((response.request(), response.context()), (Some(id), Some(1)));
    assert_eq!(*response.mad(), request.response(Status::OK));

    rig.run();
    assert_eq!(rig.ends(agent), [(1, Ok(()))]);
    assert_eq!((rig.port.next_deadline(), rig.wire()), (None, vec![1]));
}

#[test]
fn an_unread_response_still_comes_before_the_end_of_its_send() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 1, to_peer().timeout(ms(10)));
    rig.poll();
    let request = rig.mock.qp(Gsi).sends[0].mad;
    rig.answer(&request);
    rig.run();
    assert!(matches!(rig.events(agent)[..], [Event::Received(_), Event::SendDone(_)]));
}

#[test]
fn each_timeout_starts_when_the_hardware_has_sent() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 1, to_peer().timeout(ms(100)).retries(3));
    assert_eq!(rig.port.next_deadline(), Some(rig.now));
    rig.poll();
    assert_eq!(rig.port.next_deadline(), None);

    rig.now += ms(5000);
    rig.run_for(ms(399));
    assert_eq!((rig.mock.wire.len(), rig.events(agent)), (4, vec![]));
    assert!(rig.mock.wire.iter().all(|sent| sent.mad == rig.last_sent()));
    rig.run_for(ms(1));
    let [done] = rig.dones(agent)[..] else { panic!("it ends once") };
    assert_eq!(
        (done.result(), done.retries(), done.tid()),
        (Err(SendFailure::TimedOut), 3, rig.last_sent().tid())
    );
    assert_eq!(SendFailure::TimedOut.status().get(), 20);
    assert_eq!(
        [Counter::Retries, Counter::Timeouts].map(|counter| rig.port.counter(counter)),
        [3, 1]
    );
}

#[test]
fn sends_end_in_the_order_of_their_deadlines() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let ids = [1000, 10, 0]
        .map(|timeout| rig.send(agent, timeout, to_peer().timeout(ms(timeout.into()))));
    rig.run();
    assert_eq!(rig.port.next_deadline(), Some(rig.now + ms(10)));
    rig.run_for(ms(1000));
    let dones: Vec<_> = rig.dones(agent).iter().map(|done| (done.id(), done.result())).collect();
    let timed_out = Err(SendFailure::TimedOut);
    assert_eq!(dones, [(ids[2], Ok(())), (ids[1], timed_out), (ids[0], timed_out)]);
}

#[test]
fn many_timers_fire_each_at_its_own_time_whatever_is_cancelled() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let timeouts = (0..500).map(|index| index * 7919 % 500 + 1);
    let ids: Vec<_> = timeouts
        .map(|timeout| (timeout, rig.send(agent, timeout, to_peer().timeout(ms(timeout.into())))))
        .collect();
    rig.run();
    for (_, id) in ids.iter().filter(|(timeout, _)| timeout % 3 == 0) {
        rig.port.cancel(*id).unwrap();
    }
    rig.events(agent);
    for millisecond in 1..=500 {
        rig.run_for(ms(1));
        let due = (millisecond % 3 != 0).then_some((millisecond, Err(SendFailure::TimedOut)));
        assert_eq!(rig.ends(agent), Vec::from_iter(due));
    }
}

#[test]
fn overflow_enters_the_hardware_in_order_one_for_each_completion() {
    let mut rig = Rig::new();
    let agent = rig.client();
    (0..200).for_each(|number| _ = rig.send(agent, number, to_peer()));
    rig.poll();
    assert_eq!(rig.mock.qp(Gsi).sends.len(), 128);
    rig.mock.transmit(Gsi);
    rig.poll();
    assert_eq!(rig.mock.qp(Gsi).sends.back().map(|sent| sent.mad.modifier()), Some(128));

    rig.mock.post_script.push_back(Some(BROKEN));
    rig.mock.transmit(Gsi);
    rig.poll();
    assert_eq!(rig.ends(agent), [(0, Ok(())), (1, Ok(())), (129, Err(SendFailure::Refused))]);
    assert_eq!(SendFailure::Refused.status(), CompletionStatus::LOCAL_QP_OPERATION_ERROR);
    assert_eq!(rig.port.last_driver_error(), Some(BROKEN));
    rig.run();
    assert_eq!(rig.wire(), (0..200).filter(|&number| number != 129).collect::<Vec<_>>());
}

#[test]
fn a_busy_driver_is_asked_again_later_and_nothing_fails() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.mock.post_script.extend([Some(DriverError::Again); 3]);
    rig.send(agent, 1, to_peer());
    rig.run_for(ms(2));
    assert_eq!(rig.wire(), []);
    rig.run_for(ms(1));
    assert_eq!(rig.ends(agent), [(1, Ok(()))]);
}

#[test]
fn a_send_that_is_refused_at_once_has_no_completion() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL.with_sends(2)));
    let agent = rig.client();
    let smp = mad(Class::SUBNET_LID_ROUTED, Method::GET);
    assert_eq!(rig.port.send(agent, &smp, to_peer()), Err(Error::WrongInterface(smp.class())));
    let own_tid = to_peer().tid(TidPolicy::Keep).timeout(ms(1));
    rig.port.send(agent, get().set_tid(5), own_tid).unwrap();
    assert_eq!(rig.port.send(agent, get().set_tid(5), own_tid), Err(Error::DuplicateTid(5)));
    rig.send(agent, 2, to_peer());
    assert_eq!(rig.port.send(agent, &get(), to_peer()), Err(Error::TooManySends));
    rig.run_for(ms(10));
    assert_eq!(rig.dones(agent).len(), 2);
    assert_eq!(rig.port.open_sends(), 0);
}

#[test]
fn cancel_ends_a_send_once_and_only_when_the_hardware_lets_go() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let id = rig.send(agent, 1, to_peer().timeout(ms(10)).retries(5));
    rig.poll();
    rig.port.cancel(id).unwrap();
    assert_eq!(rig.port.cancel(id).map_err(|error| error.errno()), Err(Errno::EINVAL));
    let request = rig.mock.qp(Gsi).sends[0].mad;
    rig.answer(&request);
    assert_eq!(rig.events(agent), []);

    rig.run_for(ms(100));
    let [Event::SendDone(done)] = rig.events(agent)[..] else {
        panic!("it ends once, with no response")
    };
    assert_eq!(done.result().map_err(|failure| failure.status()), Err(CompletionStatus::FLUSHED));
    // The next send takes the same place, and the old handle must not reach it.
    rig.send(agent, 2, to_peer());
    assert_eq!(rig.port.cancel(id), Err(Error::SendEnded));
}

#[test]
fn a_send_cancelled_in_the_overflow_list_is_never_transmitted() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let ids: Vec<_> = (0..130).map(|number| rig.send(agent, number, to_peer())).collect();
    rig.poll();
    rig.port.cancel(ids[128]).unwrap();
    rig.run();
    assert_eq!(rig.wire()[127..], [127, 129]);
}

#[test]
fn a_new_timeout_counts_from_now_and_governs_the_retries() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let id = rig.send(agent, 1, to_peer().timeout(ms(10)).retries(2));
    rig.run_for(ms(15));
    rig.port.set_timeout(rig.now, id, ms(100)).unwrap();
    rig.run_for(ms(99));
    assert_eq!(rig.wire().len(), 2);
    rig.run_for(ms(100));
    assert_eq!((rig.wire().len(), rig.events(agent)), (3, vec![]));
    rig.run_for(ms(1));
    assert_eq!(rig.dones(agent).iter().map(SendDone::retries).collect::<Vec<_>>(), [2]);

    let awaits_nothing = rig.send(agent, 2, to_peer());
    assert_eq!(rig.port.set_timeout(rig.now, awaits_nothing, ms(1)), Err(Error::NoTimeout));
}

#[test]
fn a_response_needs_the_whole_tid_the_class_and_our_path_bits() {
    let attributes = PortAttributes::new(PortState::ACTIVE).with_lmc(2);
    let mut rig =
        Rig::with(Mock { attributes, ..Mock::default() }, PortConfig::new(1, Limits::DEFAULT));
    let agent = rig.client();
    rig.send(
        agent,
        1,
        SendOptions::to(Address::gsi(Route::to(PEER).with_path_bits(1))).timeout(ms(10)),
    );
    rig.run();
    let response = rig.last_sent().response(Status::OK);
    let to_us = from_peer(Gsi).with_path_bits(1);
    let (mut other_agent, mut other_request, mut other_class) = (response, response, response);
    other_agent.set_tid(response.tid() ^ 1 << 32);
    other_request.set_tid(response.tid() ^ 1);
    other_class.set_class(Class::PERFORMANCE);
    for (info, grh, stray) in [
        (to_us, None, other_agent),
        (to_us, None, other_request),
        (to_us, None, other_class),
        (to_us.with_path_bits(3), None, response),
        (to_us, Some(Grh::default()), response),
    ] {
        rig.mock.receive(Gsi, info, grh, &stray);
    }
    rig.run();
    assert_eq!((rig.events(agent), rig.mock.wire.len()), (vec![], 1));

    // Bits above the LMC, and the responder's LID, do not count. The repeat finds nothing.
    for _ in 0..2 {
        rig.mock.receive(
            Gsi,
            to_us.with_path_bits(5).with_source_lid(Lid::new(77)),
            None,
            &response,
        );
    }
    rig.run();
    assert_eq!(rig.received(agent).len(), 1);
    assert_eq!(rig.port.counter(Counter::DroppedUnmatched), 6);
}

#[test]
fn a_global_response_must_come_to_the_gid_that_asked() {
    let mut rig = Rig::new();
    let agent = rig.client();
    let [own, alias, peer] = [1, 2, 3].map(|guid| Gid::new(Gid::DEFAULT_PREFIX, Guid::new(guid)));
    let route = Route::to(PEER).with_global(GlobalRoute::new(own, peer));
    rig.send(agent, 1, SendOptions::to(Address::gsi(route)).timeout(ms(10)));
    rig.run();
    let response = rig.last_sent().response(Status::OK);
    for (destination, matches) in [(None, 0), (Some(alias), 0), (Some(own), 1)] {
        let grh = destination.map(|gid| *Grh::default().set_source(peer).set_destination(gid));
        rig.mock.receive(Gsi, from_peer(Gsi), grh, &response);
        rig.poll();
        assert_eq!(rig.received(agent).len(), matches);
    }
}

#[test]
fn a_response_after_the_timeout_is_dropped() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 1, to_peer().timeout(ms(10)));
    rig.run_for(ms(10));
    rig.answer(&rig.last_sent());
    assert!(matches!(rig.events(agent)[..], [Event::SendDone(_)]));
}

#[test]
fn a_response_that_waits_in_the_cq_beats_its_timeout() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.send(agent, 1, to_peer().timeout(ms(10)));
    rig.run();
    rig.now += ms(50);
    rig.answer(&rig.last_sent());
    assert_eq!(rig.ends(agent), [(1, Ok(()))]);
}

#[test]
fn open_requests_are_a_fraction_of_the_receive_depth() {
    let (sa, cm, smp) =
        (Class::SUBNET_ADMINISTRATION, Class::CONNECTION_MANAGEMENT, Class::SUBNET_LID_ROUTED);
    for (registration, class, timeout, expected) in [
        (Registration::gsi(), sa, 10, 128),
        (server(cm, &[Method::SEND]), cm, 10, 128),
        (server(sa, &[Method::GET]), sa, 10, 16),
        (Registration::smi(), smp, 10, 128),
        (Registration::gsi().open_request_limit(300), sa, 10, 300),
        (Registration::gsi(), sa, 0, 1000),
        (Registration::gsi(), Class::PERFORMANCE, 10, 1000),
    ] {
        let mut rig = Rig::new();
        let agent = rig.port.register(registration).unwrap();
        let address = if class == smp { Address::smi(PEER) } else { Address::gsi(PEER) };
        let options = SendOptions::to(address).timeout(ms(timeout));
        for _ in 0..1000 {
            rig.port.send(agent, &mad(class, Method::SEND), options).unwrap();
        }
        rig.run();
        assert_eq!(rig.mock.wire.len(), expected, "{registration:?} sending {class}");
    }
}

#[test]
fn the_backlog_waits_in_order_with_no_timer_and_a_retry_joins_its_back() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().open_request_limit(1)).unwrap();
    let ids = [0, 1, 2, 3].map(|number| {
        let options = to_peer().timeout(ms(10)).retries(1).context(number.into());
        rig.port
            .send(
                agent,
                mad(Class::SUBNET_ADMINISTRATION, Method::GET).set_modifier(number),
                options,
            )
            .unwrap()
    });
    rig.port.cancel(ids[2]).unwrap();
    rig.run_for(ms(25));
    assert_eq!(rig.wire(), [0, 1, 3]);

    // 0 and 1 have timed out and wait behind 3. An answer still completes 1 there.
    rig.answer(&rig.mock.wire[1].mad.clone());
    assert_eq!(rig.ends(agent), [(2, Err(SendFailure::Cancelled)), (1, Ok(()))]);
    rig.run_for(ms(100));
    assert_eq!(rig.wire(), [0, 1, 3, 0, 3]);
}

#[test]
fn a_request_that_has_never_been_sent_matches_no_response() {
    let mut rig = Rig::new();
    let agent = rig.port.register(Registration::gsi().open_request_limit(1)).unwrap();
    let mut request = mad(Class::SUBNET_ADMINISTRATION, Method::GET);
    for tid in [1, 2] {
        rig.port
            .send(agent, request.set_tid(tid), to_peer().tid(TidPolicy::Keep).timeout(ms(10)))
            .unwrap();
    }
    rig.answer(&request);
    assert_eq!(rig.events(agent), []);
}

#[test]
fn fifty_thousand_timeouts_end_once_each_within_the_budget() {
    const COUNT: u32 = 50_000;
    struct Meddler {
        ids: Vec<SendId>,
        ends: Vec<u32>,
    }
    impl<S: Storage> Handler<S> for Meddler {
        fn on_receive(&mut self, _: &mut Port<S>, _: AgentId, _: &Received) {}

        fn on_send_done(&mut self, port: &mut Port<S>, agent: AgentId, done: &SendDone) {
            let number = done.context() as usize;
            self.ends[number] += 1;
            if number < 1000 {
                let _ = port.cancel(self.ids[COUNT as usize / 2 + number]);
                port.send(agent, &get(), to_peer().context(u64::from(COUNT) + done.context()))
                    .unwrap();
            }
        }
    }

    let mut rig =
        Rig::with(Mock::default(), PortConfig::new(1, Limits::DEFAULT.with_sends(COUNT as usize)));
    let agent = rig.client();
    let ids = (0..COUNT).map(|number| rig.send(agent, number, to_peer().timeout(ms(10)))).collect();
    rig.run();
    let mut meddler = Meddler { ids, ends: vec![0; COUNT as usize + 1000] };
    rig.now += ms(10);
    while rig.port.open_sends() > 0 {
        let before = rig.port.counter(Counter::Timeouts);
        rig.port.poll(rig.now, &mut rig.mock, 100);
        assert!(rig.port.counter(Counter::Timeouts) - before <= 100);
        rig.port.dispatch(agent, &mut meddler, usize::MAX);
        rig.mock.transmit_all();
    }
    assert!(meddler.ends.iter().all(|&ends| ends == 1));
    assert!(rig.port.counter(Counter::Cancelled) > 0);
}

#[test]
fn a_busy_moment_long_ago_does_not_count_against_the_driver() {
    let mut rig = Rig::new();
    let agent = rig.client();
    for _ in 0..2 {
        rig.mock.post_script.push_back(Some(DriverError::Again));
        let id = rig.send(agent, 1, to_peer());
        rig.poll();
        rig.port.cancel(id).unwrap();
        rig.run_for(ms(11_000));
        assert!(matches!(rig.events(agent)[..], [Event::SendDone(_)]));
    }
}

#[test]
fn each_of_many_waits_ends_at_its_own_deadline() {
    let mut rig = Rig::new();
    let agent = rig.client();
    // The soonest is answered, and the rest are more than one poll sorts.
    rig.send(agent, 0, to_peer().timeout(ms(1)));
    rig.run();
    let answered = rig.last_sent();
    for number in (2..=200).rev() {
        rig.send(agent, number, to_peer().timeout(ms(number.into())));
    }
    rig.run();
    rig.answer(&answered);
    rig.run_for(ms(1));
    assert_eq!(rig.ends(agent), [(0, Ok(()))]);
    for number in 2..=200 {
        rig.run_for(ms(1));
        assert_eq!(rig.ends(agent), [(number, Err(SendFailure::TimedOut))]);
    }
    assert_eq!(rig.port.next_deadline(), None);
}
