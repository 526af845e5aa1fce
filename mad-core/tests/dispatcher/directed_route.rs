use mad_core::directed::{self, Hop, RouteError, Station};
use mad_core::driver::MadOutcome;
use mad_core::wire::*;
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

fn smp(ports: &[u8], pointer: u8) -> Mad {
    let mut mad = Mad::directed_smp(
        Method::GET,
        AttributeId::NODE_INFO,
        0,
        &DirectedPath::from_ports(ports).unwrap(),
    );
    mad.directed_mut().unwrap().set_hop_pointer(pointer);
    mad
}

fn edited(mut mad: Mad, edit: impl FnOnce(&mut DirectedSmp<&mut Mad>)) -> Mad {
    edit(&mut mad.directed_mut().unwrap());
    mad
}

fn pointer(mad: &Mad) -> u8 {
    mad.directed().unwrap().hop_pointer()
}

fn awaited() -> SendOptions {
    SendOptions::to(Address::DIRECTED).timeout(ms(10)).retries(1)
}

fn on_port(number: u8, switch_ports: Option<u8>) -> (Rig, AgentId) {
    let mut rig = Rig::with(
        Mock { switch_ports, ..Mock::default() },
        PortConfig::new(number, Limits::DEFAULT),
    );
    let agent = rig.port.register(server(Class::SUBNET_DIRECTED_ROUTE, &[Method::GET])).unwrap();
    (rig, agent)
}

#[test]
fn a_local_smp_is_answered_by_the_firmware_after_the_call_and_off_the_wire() {
    let (mut rig, agent) = on_port(1, None);
    rig.mock.firmware = Some(Box::new(|incoming, reply| {
        if incoming.mad().is_response() {
            return MadOutcome::Pass;
        }
        // As some firmware does, it leaves the direction bit alone.
        *reply = *incoming.mad().clone().set_method(Method::GET_RESPONSE);
        MadOutcome::Reply
    }));
    // More at once than there is room for replies.
    (0..128).for_each(|_| _ = rig.port.send(agent, &smp(&[], 0), awaited()).unwrap());
    assert_eq!((rig.events(agent), rig.mock.offered_to_firmware), (vec![], 0));
    rig.run();
    let events = rig.events(agent);
    assert_eq!((events.len(), rig.wire()), (256, vec![]));
    for pair in events.chunks(2) {
        let [Event::Received(response), Event::SendDone(done)] = pair else { panic!("{pair:?}") };
        assert_eq!(
            (response.mad().raw_status(), pointer(response.mad()), done.result()),
            (0x8000, 0, Ok(()))
        );
    }
}

#[test]
fn a_local_smp_that_the_firmware_passes_goes_to_its_agent_and_back() {
    let (mut rig, owner) = on_port(1, None);
    let client = rig.port.register(Registration::smi()).unwrap();
    rig.port.send(client, &smp(&[], 0), awaited()).unwrap();
    rig.run();
    let [request] = &rig.received(owner)[..] else { panic!("the owner gets it") };
    rig.port.send(owner, &request.mad().response(Status::OK), request.source()).unwrap();
    rig.run();
    assert!(matches!(rig.events(client)[..], [Event::Received(_), Event::SendDone(_)]));
    assert_eq!((rig.ends(owner), rig.wire()), (vec![(0, Ok(()))], vec![]));
}

#[test]
fn a_local_smp_that_nobody_takes_is_answered_as_unsupported() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL.with_replies(1)));
    let agent = rig.port.register(Registration::smi()).unwrap();
    (0..4).for_each(|_| _ = rig.port.send(agent, &smp(&[], 0), awaited()).unwrap());
    rig.run();
    assert_eq!(
        rig.received(agent).iter().map(|r| r.mad().raw_status()).collect::<Vec<_>>(),
        [0x800c; 4]
    );
}

#[test]
fn an_smp_leaves_with_pointer_one_and_so_does_its_retry() {
    let (mut rig, agent) = on_port(2, None);
    rig.port.send(agent, &smp(&[2, 7], 0), awaited()).unwrap();
    rig.run_for(ms(10));
    let sent: Vec<_> =
        rig.mock.wire.iter().map(|sent| (pointer(&sent.mad), sent.address.lid())).collect();
    assert_eq!(sent, [(1, Lid::PERMISSIVE); 2]);
}

#[test]
fn a_route_that_cannot_start_here_is_refused_with_the_reason() {
    let (mut rig, agent) = on_port(2, None);
    let error = rig.port.send(agent, &smp(&[1, 7], 0), awaited()).unwrap_err();
    assert_eq!(error.errno(), Errno::EINVAL);
    assert!(
        error.to_string().starts_with("the directed route leaves by port 1 but is sent on port 2")
    );
    let too_long = edited(smp(&[2], 0), |smp| _ = smp.set_hop_count(64));
    assert_eq!(
        rig.port.send(agent, &too_long, awaited()),
        Err(Error::Route(RouteError::TooManyHops(64)))
    );
    rig.port.send(agent, &smp(&[2; 63], 0), awaited()).unwrap();
    assert_eq!(DirectedPath::from_ports(&[2; 64]), None);
}

#[test]
fn the_target_records_the_arrival_port_and_replies_by_it() {
    let (mut rig, agent) = on_port(2, None);
    rig.arrive(&smp(&[1, 5, 9], 3));
    let [request] = &rig.received(agent)[..] else { panic!("it has arrived") };
    assert_eq!(
        (pointer(request.mad()), request.mad().directed().unwrap().return_path()[3]),
        (4, 2)
    );

    rig.port.send(agent, &request.mad().response(Status::OK), request.source()).unwrap();
    rig.run();
    let reply = rig.last_sent();
    assert_eq!((pointer(&reply), reply.raw_status(), reply.status()), (3, 0x8000, Status::OK));
}

#[test]
fn back_at_the_origin_pointer_one_becomes_zero() {
    let (mut rig, agent) = on_port(1, None);
    rig.port.send(agent, &smp(&[1, 5], 0), awaited()).unwrap();
    rig.run();
    rig.answer(&rig.last_sent());
    assert_eq!(rig.received(agent).iter().map(|r| pointer(r.mad())).collect::<Vec<_>>(), [0]);
}

#[test]
fn an_adapter_drops_what_is_not_at_its_end() {
    let (mut rig, agent) = on_port(1, None);
    let returning = |pointer| smp(&[1, 2, 3], pointer).response(Status::OK);
    let mut strays = vec![
        edited(smp(&[1, 2, 3], 3), |smp| _ = smp.set_destination(Lid::new(5))),
        edited(returning(1), |smp| _ = smp.set_source(Lid::new(5))),
    ];
    strays.extend([0, 1, 2].into_iter().chain(5..=255).map(|pointer| smp(&[1, 2, 3], pointer)));
    strays.extend([2, 3].into_iter().chain(5..=255).map(returning));
    strays.extend(
        (64..=255).map(|count| edited(smp(&[], count), |smp| _ = smp.set_hop_count(count))),
    );
    strays.iter().for_each(|stray| rig.arrive(stray));
    rig.run();
    assert_eq!((rig.events(agent), rig.wire(), rig.mock.offered_to_firmware), (vec![], vec![], 0));
    assert_eq!(rig.port.counter(Counter::DroppedBadRoute), strays.len() as u64);
}

#[test]
fn a_switch_passes_an_smp_on_in_both_directions_unseen_by_its_sma() {
    let (mut rig, agent) = on_port(0, Some(8));
    let mut pass = |mad: &Mad, arrival| {
        rig.mock.receive(Smi, from_peer(Smi).with_arrival_port(arrival), None, mad);
        rig.run();
        rig.mock.wire.pop()
    };
    let out = pass(&smp(&[1, 6, 8, 2], 2), 5).unwrap();
    assert_eq!(
        (out.exit_port, pointer(&out.mad), out.address.lid()),
        (Some(8), 3, Lid::PERMISSIVE)
    );
    assert_eq!(out.mad.directed().unwrap().return_path()[2], 5);

    let back = pass(&out.mad.response(Status::OK), 8).unwrap();
    assert_eq!((back.exit_port, pointer(&back.mad)), (Some(5), 2));
    assert!(pass(&smp(&[1, 6, 9, 2], 2), 5).is_none());
    assert!(pass(&smp(&[1, 6, 0, 2], 2), 5).is_none());
    // A pointer that was never advanced, or is past the end, is not followed even to a real port.
    assert!(pass(&smp(&[1, 6, 8, 2], 0), 5).is_none());
    assert!(pass(&edited(smp(&[1, 6, 8, 2, 3], 4), |smp| _ = smp.set_hop_count(2)), 5).is_none());
    assert_eq!((rig.events(agent), rig.mock.offered_to_firmware), (vec![], 0));
}

#[test]
fn a_switch_sends_and_replies_by_the_port_that_the_path_names() {
    let (mut rig, agent) = on_port(0, Some(8));
    rig.port.send(agent, &smp(&[7], 0), awaited()).unwrap();
    rig.mock.receive(
        Smi,
        from_peer(Smi).with_arrival_port(3),
        None,
        smp(&[1], 1).set_method(Method::SET),
    );
    rig.run();
    assert_eq!(
        rig.mock.wire.iter().map(|sent| sent.exit_port).collect::<Vec<_>>(),
        [Some(7), Some(3)]
    );
    assert!(matches!(
        rig.port.send(agent, &smp(&[9], 0), awaited()),
        Err(Error::Route(RouteError::NoSuchPort { .. }))
    ));
}

#[test]
fn an_agent_is_told_the_port_at_which_an_smp_arrived() {
    for (number, switch_ports, arrival) in [(2, None, 2), (0, Some(8), 3)] {
        let (mut rig, agent) = on_port(number, switch_ports);
        rig.mock.receive(Smi, from_peer(Smi).with_arrival_port(3), None, &smp(&[1], 1));
        rig.poll();
        assert_eq!(rig.received(agent)[0].arrival_port(), arrival);
    }
}

#[test]
fn a_combined_route_changes_over_at_the_switches() {
    let (requester, target) = (Lid::new(4), Lid::new(20));
    let mut mad = edited(smp(&[3], 0), |smp| _ = smp.set_source(requester).set_destination(target));
    let arrive =
        |mad: &mut Mad, at, port| directed::arrive(&mut mad.directed_mut().unwrap(), at, port);
    assert_eq!(arrive(&mut mad, Station::switch(8), 1), Ok(Hop::Out(3)));
    assert_eq!(arrive(&mut mad, Station::switch(8), 6), Ok(Hop::ToLid(target)));
    assert_eq!(arrive(&mut mad, Station::adapter(1), 1), Ok(Hop::Local));
    mad = mad.response(Status::OK);
    assert_eq!(arrive(&mut mad, Station::switch(8), 2), Ok(Hop::Out(6)));
    assert_eq!(arrive(&mut mad, Station::switch(8), 3), Ok(Hop::ToLid(requester)));
    assert_eq!(arrive(&mut mad, Station::adapter(1), 1), Ok(Hop::Local));
}

#[test]
fn traffic_from_the_wire_cannot_crowd_out_a_local_smp_or_its_reply() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL));
    let owner = rig
        .port
        .register(server(Class::SUBNET_DIRECTED_ROUTE, &[Method::SET]).receive_quota(1))
        .unwrap();
    let client = rig.port.register(Registration::smi()).unwrap();
    (0..10).for_each(|_| rig.mock.receive(Gsi, from_peer(Gsi), None, &get()));
    rig.port.send(client, &smp(&[], 0), awaited()).unwrap();
    rig.poll();
    assert_eq!(rig.ends(client), [(0, Ok(()))]);

    rig.mock.receive(Smi, from_peer(Smi), None, smp(&[1], 1).set_method(Method::SET));
    rig.port.send(client, smp(&[], 0).set_method(Method::SET), awaited()).unwrap();
    for _ in 0..2 {
        rig.port.poll(rig.now, &mut rig.mock, 64);
        assert_eq!(rig.received(owner).len(), 1);
    }
}
