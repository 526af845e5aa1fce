//! The sizes of a port, and the budget of a poll.

use mad_core::driver::{DeviceEvent, PortEvent, QueueDepths};
use mad_core::wire::{AttributeId, Class, DirectedPath, Mad, Method};
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

#[test]
fn each_limit_is_what_was_asked_within_its_bounds() {
    let counts = |count: usize| {
        let limits = Limits::SMALL.with_agents(count).with_sends(count + 1);
        let limits = limits.with_receives(count + 2).with_replies(count).with_transfers(count + 3);
        [limits.agents(), limits.sends(), limits.receives(), limits.replies(), limits.transfers()]
    };
    assert_eq!(counts(10), [10, 11, 12, 10, 13]);
    assert_eq!(counts(0), [0, 1, 2, 1, 3]);
    assert_eq!(counts(usize::MAX - 3), [Limits::MAX; 5]);

    let long_bytes = |bytes| Limits::SMALL.with_long_bytes(bytes).long_bytes();
    assert_eq!([0, 192, 193, usize::MAX].map(long_bytes), [0, 192, 384, 3 << 30]);
}

#[test]
fn a_port_of_a_hosts_size_takes_completions_eight_at_a_time() {
    for (limits, calls) in [(Limits::SMALL, 21), (Limits::DEFAULT, 3)] {
        let mut rig = Rig::with(Mock::default(), PortConfig::new(1, limits));
        (0..20)
            .for_each(|_| rig.mock.receive(Gsi, from_peer(Gsi), None, &mad(VENDOR, Method::SEND)));
        assert_eq!(rig.port.poll(rig.now, &mut rig.mock, 64), 20);
        assert_eq!(rig.mock.cq_polls, calls);
    }
}

#[test]
fn the_budget_holds_for_device_events_and_local_smps() {
    let polls = |rig: &mut Rig| {
        [(); 3].map(|()| {
            (rig.port.poll(rig.now, &mut rig.mock, 10), rig.port.next_deadline().is_some())
        })
    };
    let mut rig = Rig::new();
    rig.mock.events.extend([DeviceEvent::Port(PortEvent::LidChanged); 25]);
    assert_eq!(polls(&mut rig), [(10, true), (10, true), (5, false)]);

    let agent = rig.port.register(Registration::smi()).unwrap();
    let trap = Mad::directed_smp(Method::TRAP, AttributeId::NOTICE, 0, &DirectedPath::local());
    (0..25).for_each(|_| _ = rig.port.send(agent, &trap, Address::DIRECTED).unwrap());
    assert_eq!(polls(&mut rig), [(10, true), (10, true), (5, false)]);
}

#[test]
fn a_deep_receive_queue_opens_more_requests_on_qp1_but_not_on_qp0() {
    for (registration, class, to, open) in [
        (Registration::smi(), Class::SUBNET_LID_ROUTED, Address::smi(PEER), 128),
        (Registration::gsi(), Class::SUBNET_ADMINISTRATION, Address::gsi(PEER), 256),
    ] {
        let config = PortConfig::new(1, Limits::DEFAULT.with_sends(300));
        let mut rig = Rig::with(Mock::default(), config.with_depths(QueueDepths::new(128, 1024)));
        let (agent, options) = (rig.port.register(registration).unwrap(), SendOptions::to(to));
        for _ in 0..300 {
            rig.port.send(agent, &mad(class, Method::GET), options.timeout(ms(10))).unwrap();
        }
        rig.run();
        assert_eq!(rig.mock.wire.len(), open);
    }
}
