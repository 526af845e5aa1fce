//! The conformance suite on a loopback plug, and a subnet manager's steps over a cable.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::conformance::{self, Rig};
use mad_core::driver::Driver;
use mad_core::wire::*;
use mad_core::*;
use minimal_driver::{Device, Link, Packet};

type Wire = Rc<RefCell<VecDeque<Packet>>>;

#[derive(Clone, Default)]
struct Plug {
    outgoing: Wire,
    incoming: Wire,
    is_off: Rc<Cell<bool>>,
    fails_next_send: Rc<Cell<bool>>,
}

impl Link for Plug {
    fn is_up(&self) -> bool {
        !self.is_off.get()
    }

    fn restart(&mut self, is_enabled: bool) {
        self.is_off.set(!is_enabled);
    }

    fn transmit(&mut self, packet: &Packet) -> bool {
        let works = !self.fails_next_send.take();
        self.outgoing.borrow_mut().extend(works.then_some(*packet));
        works
    }

    fn receive(&mut self) -> Option<Packet> {
        self.incoming.borrow_mut().pop_front()
    }
}

struct Loopback(Device<Plug>, Plug);

impl Rig for Loopback {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut self.0
    }

    fn activate(&mut self) -> Gid {
        let device = self.0.management().unwrap();
        let mut info = device.port_info(1);
        device.set_port_info(1, info.set_lid(Lid::new(7)).set_state(PortState::ACTIVE));
        Gid::new(info.gid_prefix(), device.node_info(1).port_guid())
    }

    fn settle(&mut self) {}

    fn fail_next_send(&mut self) {
        self.1.fails_next_send.set(true);
    }
}

#[test]
fn it_passes_the_conformance_suite() {
    let report = conformance::run(|| {
        let wire = Wire::default();
        let plug = Plug { outgoing: wire.clone(), incoming: wire, ..Plug::default() };
        Loopback(Device::new(plug.clone(), Guid::new(1)), plug)
    });
    assert!(report.passed(), "{report}");
}

struct Node {
    device: Device<Plug>,
    stack: Stack<Vec<u8>, [StackPort<Vec<u8>>; 1]>,
}

/// Two nodes back to back. The first plays the subnet manager.
struct Pair {
    nodes: [Node; 2],
    far_plug: Plug,
    agents: [AgentId; 2],
    now: Instant,
}

impl Pair {
    fn new() -> Self {
        let near = Plug::default();
        let (outgoing, incoming) = (near.incoming.clone(), near.outgoing.clone());
        let far_plug = Plug { outgoing, incoming, is_off: near.is_off.clone(), ..Plug::default() };
        let mut nodes = [(near, 1), (far_plug.clone(), 2)].map(|(plug, guid)| {
            let mut device = Device::new(plug, Guid::new(guid));
            let arena = vec![0; Limits::SMALL.arena_len()];
            let mut stack = Stack::new([StackPort::new(PortConfig::new(1, Limits::SMALL), arena)]);
            stack.open(Instant::ZERO, &mut device).unwrap();
            Node { device, stack }
        });
        let port = nodes[0].stack.port(1).unwrap();
        let agents = [Registration::smi(), Registration::gsi()].map(|r| port.register(r).unwrap());
        Self { nodes, far_plug, agents, now: Instant::ZERO }
    }

    fn ask(&mut self, request: &Mad, to: Address) -> Option<Mad> {
        let agent = self.agents[usize::from(!request.class().is_subnet_management())];
        let options = SendOptions::to(to).timeout(Duration::from_millis(10)).retries(1);
        self.nodes[0].stack.port(1).unwrap().send(agent, request, options).unwrap();
        let mut answer = None;
        loop {
            self.now += Duration::from_millis(1);
            for node in &mut self.nodes {
                node.stack.poll(self.now, &mut node.device, 16);
            }
            match self.nodes[0].stack.port(1).unwrap().next_event(agent) {
                Some(Event::Received(received)) => answer = Some(*received.mad()),
                Some(Event::SendDone(_)) => return answer,
                _ => {}
            }
        }
    }

    fn set_port(&mut self, hops: &[u8], change: impl FnOnce(&mut PortInfo) -> &mut PortInfo) {
        let path = DirectedPath::from_ports(hops).unwrap();
        let smp = |method| Mad::directed_smp(method, AttributeId::PORT_INFO, 0, &path);
        let mut info: PortInfo =
            self.ask(&smp(Method::GET), Address::DIRECTED).unwrap().attribute();
        change(info.set_physical_state(PhysicalState::NO_CHANGE).set_state(PortState::NO_CHANGE));
        let answer = self.ask(smp(Method::SET).set_attribute(&info), Address::DIRECTED);
        assert_eq!(answer.unwrap().status(), Status::OK);
    }

    fn activate(&mut self) {
        for state in [PortState::ARMED, PortState::ACTIVE] {
            self.set_port(&[], |info| info.set_lid(Lid::new(1)).set_state(state));
            self.set_port(&[1], |info| info.set_lid(Lid::new(2)).set_state(state));
        }
    }

    fn far_port(&mut self) -> &mut Port<Vec<u8>> {
        self.nodes[1].stack.port(1).unwrap()
    }
}

#[test]
fn the_software_agents_bring_it_up_and_answer() {
    let (mut pair, far) = (Pair::new(), Lid::new(2));
    pair.activate();
    assert_eq!(pair.far_port().attributes().state(), PortState::ACTIVE);

    pair.far_plug.fails_next_send.set(true);
    let get = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0);
    let node: NodeInfo = pair.ask(&get, Address::smi(far)).unwrap().attribute();
    assert_eq!((node.node_guid(), node.local_port()), (Guid::new(2), 1));
    assert_eq!(pair.far_port().counter(Counter::SqeRecoveries), 1);

    let mut get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    get.set_attribute(PortCounters::default().set_port_select(1));
    assert_eq!(pair.ask(&get, Address::gsi(far)).unwrap().status(), Status::OK);
    assert_eq!(pair.ask(&get, Address::gsi(Lid::new(3))), None);
}

#[test]
fn the_port_follows_its_link() {
    let mut pair = Pair::new();
    pair.activate();
    pair.set_port(&[], |info| info.set_physical_state(PhysicalState::DISABLED));
    assert_eq!(pair.far_port().attributes().state(), PortState::DOWN);
    pair.set_port(&[], |info| info.set_physical_state(PhysicalState::POLLING));
    pair.activate();
    assert_eq!(pair.far_port().attributes().state(), PortState::ACTIVE);
}
