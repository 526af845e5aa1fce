use mad_core::driver::{DriverError, MadOutcome, QueueDepths};
use mad_core::wire::*;
use mad_core::*;

use crate::mock::{BROKEN, Mock};
use crate::rig::*;

fn local_get() -> Mad {
    Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &DirectedPath::local())
}

#[test]
fn the_mad_starts_at_byte_40_and_must_be_whole() {
    let mut rig = Rig::new();
    let agent = rig.port.register(server(VENDOR, &[Method::GET])).unwrap();
    for length in [0, 39, 40, 256, 295, 297, u32::MAX] {
        rig.mock.receive(Gsi, from_peer(Gsi).with_length(length), None, &get());
    }
    rig.mock.receive(Gsi, from_peer(Gsi), None, &get());
    rig.mock.receive(Gsi, from_peer(Gsi), Some(Grh::default()), &get());
    rig.run();
    let received: Vec<_> = rig
        .received(agent)
        .iter()
        .map(|r| (*r.mad(), r.source().route().global().is_some()))
        .collect();
    assert_eq!(received, [(get(), false), (get(), true)]);
    assert_eq!(rig.port.counter(Counter::DroppedMalformed), 7);
}

#[test]
fn invalid_mads_are_dropped_before_the_driver_sees_them() {
    let mut rig = Rig::new();
    for (interface, invalid) in [
        (Gsi, *get().set_base_version(2)),
        (Gsi, mad(Class::SUBNET_LID_ROUTED, Method::GET)),
        (Gsi, local_get()),
        (Smi, get()),
        (Gsi, mad(Class::CONNECTION_MANAGEMENT, Method::GET)),
    ] {
        rig.mock.receive(interface, from_peer(interface), None, &invalid);
    }
    rig.run();
    assert_eq!((rig.mock.offered_to_firmware, rig.wire()), (0, vec![]));

    rig.arrive(
        mad(Class::CONNECTION_MANAGEMENT, Method::GET)
            .set_attribute_id(AttributeId::CLASS_PORT_INFO),
    );
    assert_eq!(rig.mock.offered_to_firmware, 1);
}

#[test]
fn an_unwanted_get_or_set_is_echoed_as_unsupported_and_all_else_gets_silence() {
    let mut rig = Rig::new();
    for method in (0..0x80).map(Method::new) {
        let mut request = mad(VENDOR, method);
        request.set_tid(0x1122_3344_5566_7788).payload_mut().fill(0x5a);
        rig.arrive(&request);
        rig.run();
        let reply = rig.mock.wire.pop().map(|sent| sent.mad);
        let is_answered = matches!(method, Method::GET | Method::SET);
        assert_eq!(
            reply,
            is_answered.then(|| *request.set_method(Method::new(0x81)).set_raw_status(0x000c))
        );
    }
    let mut directed = Mad::directed_smp(
        Method::SET,
        AttributeId::NODE_INFO,
        0,
        &DirectedPath::from_ports(&[3]).unwrap(),
    );
    directed.directed_mut().unwrap().set_hop_pointer(1);
    rig.arrive(&directed);
    rig.run();
    assert_eq!(rig.last_sent().raw_status(), 0x800c);
}

#[test]
fn the_drivers_outcome_means_the_same_on_the_wire_and_locally() {
    // For each outcome: whether the agent gets the request, and the status of the reply.
    for (outcome, has_agent, to_agent, reply) in [
        (MadOutcome::Pass, true, 1, None),
        (MadOutcome::Pass, false, 0, Some(Status::UNSUPPORTED_ATTRIBUTE)),
        (MadOutcome::Reply, true, 0, Some(Status::BUSY)),
        (MadOutcome::Consumed, true, 0, None),
        (MadOutcome::Failed, true, 0, None),
        (MadOutcome::Failed, false, 0, None),
    ] {
        let mut rig = Rig::new();
        rig.mock.firmware = Some(Box::new(move |incoming, reply| {
            *reply = incoming.mad().response(Status::BUSY);
            if incoming.mad().is_response() { MadOutcome::Pass } else { outcome }
        }));
        let methods: &[_] = if has_agent { &[Method::GET] } else { &[] };
        let agents = [VENDOR, Class::SUBNET_DIRECTED_ROUTE]
            .map(|class| rig.port.register(server(class, methods)).unwrap());
        let client = rig.port.register(Registration::smi()).unwrap();

        rig.arrive(&get());
        rig.port
            .send(client, &local_get(), SendOptions::to(Address::DIRECTED).timeout(ms(10)))
            .unwrap();
        rig.run();
        assert_eq!(agents.map(|agent| rig.received(agent).len()), [to_agent; 2], "{outcome:?}");
        assert_eq!(rig.mock.wire.first().map(|sent| sent.mad.status()), reply, "{outcome:?}");
        assert_eq!(
            rig.received(client).first().map(|local| local.mad().status()),
            reply,
            "{outcome:?}"
        );
    }
}

#[test]
fn a_reply_goes_back_the_way_that_the_request_came() {
    let mut rig = Rig::new();
    let [own, peer] = [1, 2].map(|guid| Gid::new(Gid::DEFAULT_PREFIX, Guid::new(guid)));
    let mut grh = Grh::default();
    grh.set_source(peer)
        .set_destination(own)
        .set_flow_label(0x54321)
        .set_traffic_class(6)
        .set_hop_limit(1);
    let info = from_peer(Gsi)
        .with_source_qp(Qpn::new(0x4321))
        .with_service_level(7)
        .with_pkey_index(3)
        .with_path_bits(2);
    rig.mock.receive(Gsi, info, Some(grh), &get());
    rig.arrive(&mad(Class::SUBNET_LID_ROUTED, Method::GET));
    rig.run();

    let global = GlobalRoute::new(own, peer)
        .with_flow_label(0x54321)
        .with_traffic_class(6)
        .with_hop_limit(255);
    let route = Route::to(PEER).with_service_level(7).with_path_bits(2).with_global(global);
    let addresses: Vec<_> = rig.mock.wire.iter().map(|sent| sent.address).collect();
    assert_eq!(
        addresses,
        [
            Address::new(Route::to(PEER), Qpn::new(0), QKey::new(0)),
            Address::new(route, Qpn::new(0x4321), QKey::new(0x8001_0000)).with_pkey_index(3),
        ]
    );
    assert_eq!(QKey::new(0x8000_0001).or_own(QKey::new(5)), QKey::new(5));
    assert_eq!(QKey::new(0x7000_0001).or_own(QKey::new(5)), QKey::new(0x7000_0001));
}

#[test]
fn a_stalled_agent_loses_only_its_own_mads_and_every_receive_is_replaced() {
    let mut rig = Rig::new();
    let stalled = rig.port.register(server(VENDOR, &[Method::GET]).receive_quota(10)).unwrap();
    let lively = rig.port.register(server(VENDOR, &[Method::SET])).unwrap();
    rig.send(stalled, 1, to_peer().timeout(ms(10)));
    rig.send(stalled, 2, to_peer().timeout(ms(10)));
    rig.run();
    for number in 0..2000 {
        rig.arrive(get().set_modifier(number));
        rig.arrive(get().set_base_version(9));
        rig.arrive(&mad(VENDOR, Method::SET));
        assert_eq!(rig.received(lively).len(), 1);
        assert!(rig.mock.qp(Gsi).receives.len() >= 496);
    }
    assert_eq!([stalled, lively].map(|agent| rig.port.dropped_requests(agent)), [Ok(1990), Ok(0)]);

    // Its response and its timeout need no room, and it kept the oldest requests.
    rig.answer(&rig.last_sent());
    rig.run_for(ms(10));
    let events = rig.events(stalled);
    assert!(matches!(&events[9], Event::Received(last) if last.mad().modifier() == 9));
    assert!(matches!(events[10..], [Event::Received(_), Event::SendDone(_), Event::SendDone(_)]));
}

#[test]
fn agents_cannot_use_up_the_room_for_replies_nor_replies_theirs() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL));
    let agent = rig.client();
    (0..10).for_each(|_| rig.arrive(&get()));
    assert_eq!((rig.mock.qp(Gsi).sends.len(), rig.port.counter(Counter::DroppedReplies)), (4, 6));
    (0..4).for_each(|number| _ = rig.send(agent, number, to_peer().timeout(ms(10))));
    rig.run();
    rig.arrive(&get());
    rig.run();
    assert_eq!(rig.mock.wire.len(), 9);
}

#[test]
fn receives_are_replaced_when_more_than_a_thirty_second_are_missing() {
    for (depth, slack) in [(512, 16), (32, 1), (31, 0), (1, 0)] {
        let config = PortConfig::new(1, Limits::DEFAULT).with_depths(QueueDepths::new(4, depth));
        let mut rig = Rig::with(Mock::default(), config);
        for missing in (1..=slack).chain([0]) {
            rig.arrive(&mad(VENDOR, Method::SEND));
            assert_eq!(rig.mock.qp(Gsi).receives.len(), usize::from(depth - missing));
            assert_eq!(rig.port.next_deadline(), None);
        }
    }
}

#[test]
fn refused_receives_are_posted_again_later() {
    let mut rig = Rig::new();
    rig.mock.recv_script.extend([Some(BROKEN), Some(DriverError::Again)]);
    (0..17).for_each(|_| rig.arrive(&mad(VENDOR, Method::SEND)));
    assert_eq!(rig.mock.qp(Gsi).receives.len(), 495);
    rig.run_for(ms(2));
    assert_eq!(rig.mock.qp(Gsi).receives.len(), 512);
}

#[test]
fn a_poll_keeps_to_its_budget_and_says_that_more_is_due() {
    let mut rig = Rig::new();
    (0..25).for_each(|_| rig.mock.receive(Gsi, from_peer(Gsi), None, &mad(VENDOR, Method::SEND)));
    for (work, is_due) in [(10, true), (10, true), (5, false)] {
        assert_eq!(rig.port.poll(rig.now, &mut rig.mock, 10), work);
        assert_eq!(rig.port.next_deadline().is_some(), is_due);
    }
}
