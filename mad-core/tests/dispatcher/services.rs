//! What the port does for the software SMA and PMA.

use mad_core::wire::*;
use mad_core::*;

use crate::mock::{Blank, Mock};
use crate::rig::*;

const SMP: Class = Class::SUBNET_LID_ROUTED;

fn with_services(limits: Limits) -> (Rig, Sma, Pma) {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, limits));
    let (sma, pma) = (Sma::attach(&mut rig.port).unwrap(), Pma::attach(&mut rig.port).unwrap());
    (rig, sma, pma)
}

#[test]
fn the_services_come_before_a_manager_but_leave_it_sm_info_and_vendors_attributes() {
    let (mut rig, mut sma, mut pma) = with_services(Limits::DEFAULT);
    let owners = [SMP, Class::PERFORMANCE, VENDOR]
        .map(|class| rig.port.register(server(class, &[Method::GET, Method::TRAP])).unwrap());
    // Who takes it: the SMA, the PMA, or the agent that registered for it.
    for (class, method, attribute, takers) in [
        (SMP, Method::GET, AttributeId::NODE_INFO, [1, 0, 0]),
        (SMP, Method::GET, AttributeId::MLNX_EXT_PORT_INFO, [1, 0, 0]),
        (SMP, Method::GET, AttributeId::SM_INFO, [0, 0, 1]),
        (SMP, Method::GET, AttributeId::new(0xff00), [0, 0, 1]),
        (SMP, Method::TRAP, AttributeId::NOTICE, [0, 0, 1]),
        (Class::PERFORMANCE, Method::GET, AttributeId::CLASS_PORT_INFO, [0, 1, 0]),
        (VENDOR, Method::GET, AttributeId::NODE_INFO, [0, 0, 1]),
    ] {
        rig.arrive(&Mad::new(class, 1, method, attribute));
        let taken = [
            sma.poll(rig.now, &mut rig.port, &mut Blank),
            pma.poll(&mut rig.port, &mut Blank),
            owners.iter().map(|&owner| rig.received(owner).len()).sum(),
        ];
        rig.run();
        let replies = rig.mock.wire.drain(..).count();
        assert_eq!((taken, replies), (takers, 1 - takers[2]), "{class} {method} {attribute:?}");
    }
}

#[test]
fn a_port_has_one_of_each_service_and_each_holds_its_share_of_the_receives() {
    let (mut rig, sma, pma) = with_services(Limits::DEFAULT.with_receives(32));
    assert_eq!(Sma::attach(&mut rig.port).unwrap_err().errno(), Errno::EBUSY);
    assert_eq!(Pma::attach(&mut rig.port).unwrap_err().errno(), Errno::EBUSY);
    for (class, agent, share) in [(SMP, sma.agent(), 16), (Class::PERFORMANCE, pma.agent(), 4)] {
        (0..20).for_each(|_| rig.arrive(&mad(class, Method::GET)));
        assert_eq!(rig.port.dropped_requests(agent), Ok(20 - share));
    }

    rig.port.unregister(sma.agent()).unwrap();
    Sma::attach(&mut rig.port).unwrap();
}

#[test]
fn a_service_leaves_requests_waiting_while_it_has_no_room_to_reply() {
    let (mut rig, mut sma, _) = with_services(Limits::DEFAULT.with_replies(2));
    let served = [(); 2].map(|()| {
        (0..2).for_each(|_| rig.arrive(&mad(SMP, Method::GET)));
        sma.poll(rig.now, &mut rig.port, &mut Blank)
    });
    assert_eq!(served, [2, 0]);
    rig.run();
    assert_eq!(sma.poll(rig.now, &mut rig.port, &mut Blank), 2);
    rig.run();
    assert_eq!((rig.mock.wire.len(), rig.port.counter(Counter::DroppedReplies)), (4, 0));
}

#[test]
fn a_stack_posts_the_services_replies_in_the_poll_that_takes_their_requests() {
    let mut mock = Mock { management: Some(Blank), ..Mock::default() };
    let port = StackPort::new(PortConfig::new(1, Limits::DEFAULT), arena(Limits::DEFAULT));
    let mut stack = Stack::new([port]);
    stack.open(Instant::ZERO, &mut mock).unwrap();
    for (qp, class) in [(Smi, SMP), (Gsi, Class::PERFORMANCE)] {
        mock.receive(qp, from_peer(qp), None, &mad(class, Method::GET));
    }
    stack.poll(Instant::ZERO, &mut mock, 16);
    assert_eq!([Smi, Gsi].map(|qp| mock.qp(qp).sends.len()), [1, 1]);
}

#[test]
fn an_ethernet_stack_port_refuses_a_driver_that_needs_an_sma() {
    let mut mock = Mock { management: Some(Blank), ..Mock::default() };
    let port = StackPort::ethernet(PortConfig::new(1, Limits::SMALL), arena(Limits::SMALL));
    let mut stack = Stack::new([port]);
    let error = stack.open(Instant::ZERO, &mut mock).unwrap_err();
    assert!(error.to_string().contains("use StackPort::new") && stack.port(1).is_none());
}
