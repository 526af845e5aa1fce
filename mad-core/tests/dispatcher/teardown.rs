use mad_core::driver::{DeviceEvent, DriverError, PortEvent, QueueDepths};
use mad_core::wire::{Lid, Method};
use mad_core::*;

use crate::mock::{BROKEN, Mock};
use crate::rig::*;

const CANCELLED: Result<(), SendFailure> = Err(SendFailure::Cancelled);

#[test]
fn opening_takes_both_qps_to_rts_and_fills_their_receive_queues() {
    let mut rig = Rig::new();
    let masks: Vec<_> =
        rig.mock.transitions.iter().map(|transition| (transition.0, transition.1)).collect();
    assert_eq!(masks, [Smi, Gsi].map(|qp| [(qp, 0x51), (qp, 0x1), (qp, 0x10001)]).concat());
    assert_eq!(rig.mock.depths.completion_entries(), 1280);
    assert_eq!([Smi, Gsi].map(|qp| rig.mock.qp(qp).receives.len()), [512; 2]);
    assert_eq!((rig.port.attributes().lid(), rig.port.next_deadline()), (Lid::new(4), None));
}

#[test]
fn a_failure_at_any_step_of_opening_releases_every_port() {
    let port = |number| {
        StackPort::new(
            PortConfig::new(number, Limits::SMALL).with_depths(QueueDepths::new(4, 40)),
            arena(Limits::SMALL),
        )
    };
    let mut stack = Stack::new([port(1), port(2)]);
    let mut mock = Mock::default();
    let steps = (0..).take_while(|&step| {
        mock.calls_until_failure = Some(step);
        let Err(error) = stack.open(Instant::ZERO, &mut mock) else { return false };
        assert_eq!(
            (error, mock.open_ports.len(), stack.ports().count()),
            (Error::Driver(BROKEN), 0, 0)
        );
        true
    });
    // For each port: open, three transitions and two batches of receives for each QP, and a query.
    assert_eq!(steps.count(), 24);
    assert_eq!(mock.open_ports, [1, 2]);
    stack.close(&mut mock, |_, _, event| panic!("there was no agent to get {event:?}"));
    assert_eq!(mock.open_ports, []);
}

#[test]
fn too_little_storage_is_refused_before_the_driver_is_touched() {
    let (mut mock, needed) = (Mock::default(), Limits::SMALL.arena_len());
    let refusal = Port::open(
        Instant::ZERO,
        &mut mock,
        PortConfig::new(1, Limits::SMALL),
        vec![0; needed - 1],
    )
    .unwrap_err();
    assert!(
        refusal.to_string().contains(&format!("need {needed}; size it with Limits::arena_len"))
    );
    assert_eq!((refusal.into_storage().len(), mock.open_ports), (needed - 1, vec![]));
}

#[test]
fn slow_commands_let_the_port_open_and_sends_wait() {
    let mock = Mock { modify_script: [Some(DriverError::Again); 4].into(), ..Mock::default() };
    let mut rig = Rig::with(mock, PortConfig::new(1, Limits::SMALL));
    let agent = rig.client();
    rig.send(agent, 1, to_peer());
    rig.run_for(ms(10));
    assert!(matches!(rig.events(agent)[..], [Event::SendDone(done)] if done.result().is_ok()));
    assert_eq!([Smi, Gsi].map(|qp| rig.mock.qp(qp).receives.len()), [512; 2]);
}

#[test]
fn agents_hear_of_a_port_event_only_when_the_attributes_show_it() {
    let mut rig = Rig::new();
    let agents = [rig.client(), rig.port.register(Registration::smi()).unwrap()];
    rig.mock.attributes = rig.mock.attributes.with_lid(Lid::new(50));
    rig.mock.events.push_back(DeviceEvent::Port(PortEvent::LidChanged));
    rig.mock.query_script.push_back(Some(DriverError::Again));
    rig.poll();
    assert_eq!(rig.events(agents[0]), []);
    rig.run_for(ms(1));
    assert_eq!(rig.port.attributes().lid(), Lid::new(50));
    assert!(agents.iter().all(|&agent| rig.events(agent) == [Event::Port(PortEvent::LidChanged)]));
}

#[test]
fn port_events_merge_and_the_last_one_is_true() {
    use PortEvent::{Active, Down};
    let mut rig = Rig::new();
    let agent = rig.client();
    for (raised, heard) in [
        (&[Active, Down, Active, Down][..], &[Down][..]),
        (&[Down, Active, Down, Active], &[Down, Active]),
    ] {
        for &event in raised {
            rig.mock.events.push_back(DeviceEvent::Port(event));
            rig.poll();
        }
        assert_eq!(rig.events(agent), heard.iter().copied().map(Event::Port).collect::<Vec<_>>());
    }
}

/// An agent with send 0 awaiting its answer, 1 in the hardware, 2 in overflow and a request unread.
fn busy_agent() -> (Rig, AgentId) {
    let mut rig = Rig::with(
        Mock::default(),
        PortConfig::new(1, Limits::SMALL).with_depths(QueueDepths::new(1, 8)),
    );
    let agent = rig.port.register(server(VENDOR, &[Method::GET]).receive_quota(6)).unwrap();
    (0..3).for_each(|number| _ = rig.send(agent, number, to_peer().timeout(ms(10)).retries(9)));
    rig.poll();
    rig.mock.transmit(Gsi);
    rig.arrive(&get());
    (rig, agent)
}

#[test]
fn unregistering_ends_each_send_once_and_closes_when_the_hardware_lets_go() {
    let (mut rig, agent) = busy_agent();
    rig.port.unregister(agent).unwrap();
    assert_eq!(rig.port.unregister(agent), Err(Error::StaleAgent));
    assert_eq!(rig.port.send(agent, &get(), to_peer()), Err(Error::StaleAgent));
    let successor = rig.port.register(server(VENDOR, &[Method::GET]).receive_quota(6)).unwrap();
    let early = rig.events(agent);
    assert!(matches!(early[..], [Event::SendDone(a), Event::SendDone(b)]
        if [a, b].map(|done| (done.context(), done.result())) == [(0, CANCELLED), (2, CANCELLED)]));

    rig.run();
    assert!(
        matches!(rig.events(agent)[..], [Event::SendDone(done), Event::Closed] if done.result() == CANCELLED)
    );
    assert_eq!(
        (rig.port.next_deadline(), rig.port.open_sends(), rig.wire()),
        (None, 0, vec![0, 1])
    );
    rig.arrive(&get());
    assert_eq!((rig.events(agent), rig.received(successor).len()), (vec![], 1));
}

#[test]
fn closing_ends_every_send_and_looks_at_no_receive() {
    let (mut rig, agent) = busy_agent();
    rig.mock.receive(Gsi, from_peer(Gsi), None, &mad(VENDOR, Method::SET));
    let offered = rig.mock.offered_to_firmware;
    let mut last_events = Vec::new();
    let storage = rig.port.close(&mut rig.mock, |owner, event| {
        assert_eq!(owner, agent);
        last_events.push(match event {
            Event::SendDone(done) => Some((done.context(), done.result())),
            Event::Closed => None,
            other => panic!("{other:?} after closing"),
        });
    });
    assert_eq!(
        last_events,
        [Some((0, CANCELLED)), Some((2, CANCELLED)), Some((1, CANCELLED)), None]
    );
    assert_eq!(
        (rig.mock.offered_to_firmware, rig.mock.cq.len(), rig.mock.wire.len()),
        (offered, 1, 1)
    );
    assert_eq!((rig.mock.open_ports, storage.len()), (vec![], Limits::SMALL.arena_len()));
}

#[test]
fn a_handle_means_nothing_to_another_port_or_to_a_later_life() {
    let (mut first, mut second) =
        (Rig::new(), Rig::with(Mock::default(), PortConfig::new(2, Limits::SMALL)));
    let (agent, other) = (first.client(), second.client());
    let send = first.send(agent, 1, to_peer());
    second.send(other, 1, to_peer());
    assert_eq!(
        (second.port.cancel(send), second.port.unregister(agent)),
        (Err(Error::SendEnded), Err(Error::StaleAgent))
    );

    let storage = first.port.close(&mut first.mock, |_, _| {});
    let mut later =
        Port::open(first.now + ms(1), &mut first.mock, PortConfig::new(1, Limits::SMALL), storage)
            .unwrap();
    later.register(Registration::gsi()).unwrap();
    assert_eq!(later.unregister(agent), Err(Error::StaleAgent));
}

#[test]
fn a_send_that_an_earlier_port_left_in_the_storage_is_not_open() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL));
    let agent = rig.client();
    let send = rig.send(agent, 1, to_peer());
    let old = rig.port.grow(Limits::DEFAULT, arena(Limits::DEFAULT)).unwrap();
    let config = PortConfig::new(2, Limits::SMALL);
    let mut other = Port::open(rig.now, &mut Mock::default(), config, old).unwrap();
    assert_eq!(other.cancel(send), Err(Error::SendEnded));
}
