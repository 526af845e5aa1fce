//! Agents that come and go, and echo each other's MADs and long messages.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use hca_sim::topology::PortId;
use mad_core::wire::{AttributeId, Class, DirectedPath, Mad, Method, Status};
use mad_core::{
    Address, AgentId, Error, Event, Received, Registration, SendDone, SendFailure, SendId,
    SendOptions,
};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::world::{World, ms};

const ECHO: Class = Class::new(0x33);
const OUI: u32 = 0x00_1405;
const HEADER_LEN: usize = 40;
const SENDS_A_STEP: usize = 64;

static NOISE: LazyLock<[u8; 1 << 14]> = LazyLock::new(|| {
    let mut random = SplitMix64::seed_from_u64(0);
    std::array::from_fn(|_| random.next_u32() as u8)
});

/// The message that a number stands for: its length and every byte follow from it.
fn message(number: u32) -> Vec<u8> {
    let is_long = number.is_multiple_of(8);
    let len = if is_long { HEADER_LEN + number as usize / 8 * 997 % 9000 } else { Mad::LEN };
    let mut head = Mad::new(ECHO, 1, Method::GET, AttributeId::new(0xff01));
    head.set_modifier(number).set_oui(OUI).rmpp_mut().unwrap().set_active(is_long);
    let data = &NOISE[number as usize % 7001..][HEADER_LEN..len];
    [&head.as_bytes()[..HEADER_LEN], data].concat()
}

#[derive(Default)]
struct Agent {
    is_server: bool,
    is_smi: bool,
    is_leaving: bool,
    /// Each open send: the number of its request if it is one, and whether that was answered.
    open: BTreeMap<SendId, (Option<u32>, bool)>,
}

#[derive(Default)]
pub(crate) struct Agents {
    all: BTreeMap<(PortId, AgentId), Agent>,
    last_number: u32,
    /// From this number on, every request must be answered.
    first_certain: Option<u32>,
}

impl Agents {
    fn register(&mut self, world: &mut World, port: PortId, agent: Agent) -> Option<AgentId> {
        let registration = match agent {
            Agent { is_smi: true, .. } => Registration::smi(),
            Agent { is_server: false, .. } => Registration::gsi().rmpp(1),
            _ => Registration::gsi().class(ECHO, 1).oui(OUI).methods([Method::GET]).rmpp(1),
        };
        // The method may be taken, or every place.
        let id = world.fabric.port(port).register(registration).ok()?;
        assert!(self.all.insert((port, id), agent).is_none(), "an agent's id came again");
        world.count("agents");
        Some(id)
    }

    fn unregister(&mut self, world: &mut World, key @ (port, id): (PortId, AgentId)) {
        if !std::mem::replace(&mut self.all.get_mut(&key).unwrap().is_leaving, true) {
            world.fabric.port(port).unregister(id).unwrap();
        }
    }

    fn ask(&mut self, world: &mut World, key @ (port, id): (PortId, AgentId), to: PortId) {
        self.last_number += 1;
        let (number, lid) = (self.last_number, world.fabric.lid(to));
        let agent = self.all.get_mut(&key).unwrap();
        let patient = |address| {
            SendOptions::to(address)
                .timeout(ms(5 << (number % 4)))
                .retries((number % 5) as u16)
                .context(number.into())
        };
        let options = |address| match number % 3 {
            0 => patient(address),
            _ => patient(address).retry_on_send_error(),
        };
        let layer = world.fabric.port(port);
        let sent = if !agent.is_smi {
            send(layer, id, &message(number), options(Address::gsi(lid)))
        } else if number.is_multiple_of(2) {
            layer.send(
                id,
                &Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0),
                options(Address::smi(lid)),
            )
        } else {
            let path = DirectedPath::from_ports(&[port.number(), 7, 2][..number as usize / 2 % 4])
                .unwrap();
            layer.send(
                id,
                &Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path),
                options(Address::DIRECTED),
            )
        };
        match sent {
            Ok(send) => assert!(agent.open.insert(send, (Some(number), false)).is_none()),
            Err(error) => check_refusal(world, error),
        }
    }

    pub(crate) fn act(&mut self, world: &mut World) {
        if world.one_in(if self.all.len() < 24 { 1 } else { 20 }) {
            let (port, kind) = (world.any_port(), world.below(4));
            if self.all.keys().filter(|(other, _)| *other == port).count() < 5 {
                self.register(
                    world,
                    port,
                    Agent { is_server: kind < 2, is_smi: kind == 2, ..Agent::default() },
                );
            }
        }
        for _ in 0..SENDS_A_STEP {
            let Some((&key, agent)) = world.pick(self.all.iter()) else { return };
            let (send, choice) = (world.pick(agent.open.keys().copied()), world.below(600));
            let (now, to) = (world.fabric.now(), world.any_port());
            match (choice, send) {
                _ if agent.is_leaving => {}
                (0, _) => self.unregister(world, key),
                (1..30, Some(send)) => _ = world.fabric.port(key.0).cancel(send),
                (30..40, Some(send)) => _ = world.fabric.port(key.0).set_timeout(now, send, ms(2)),
                _ if agent.open.len() < 16 && world.fabric.lid(to).is_unicast() => {
                    self.ask(world, key, to);
                }
                _ => {}
            }
        }
    }

    pub(crate) fn take_events(&mut self, world: &mut World) {
        let first_certain = self.first_certain;
        self.all.retain(|&(port, id), agent| {
            while let Some(event) = world.fabric.port(port).next_event(id) {
                match event {
                    Event::Received(received) => agent.receive(world, port, id, &received),
                    Event::SendDone(done) => agent.end(&done, first_certain),
                    Event::Closed => {
                        assert!(agent.is_leaving && agent.open.is_empty(), "a send never ended");
                        return false;
                    }
                    _ => {}
                }
            }
            true
        });
    }

    /// Has each port ask each other for short and long echoes, and for its node.
    pub(crate) fn start_final_round(&mut self, world: &mut World) {
        assert!(self.all.values().all(|agent| agent.open.is_empty()), "a send never ended");
        self.first_certain = Some(self.last_number + 1);
        for port in world.ports() {
            self.register(world, port, Agent { is_server: true, ..Agent::default() });
        }
        for (port, is_smi) in
            world.ports().into_iter().flat_map(|port| [(port, false), (port, true)])
        {
            let id = self.register(world, port, Agent { is_smi, ..Agent::default() }).unwrap();
            world.ports().into_iter().for_each(|to| self.ask(world, (port, id), to));
        }
        // The servers answer only when they are given their events.
        for _ in 0..10 {
            world.fabric.run_for(std::time::Duration::from_micros(200));
            self.take_events(world);
        }
    }

    pub(crate) fn forget(&mut self, host: PortId) {
        self.all.retain(|(port, _), _| port.node() != host.node());
    }

    pub(crate) fn leave(&mut self, world: &mut World) {
        self.all
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| self.unregister(world, key));
    }

    pub(crate) fn assert_gone(&self) {
        assert!(self.all.is_empty(), "an agent was never closed");
    }
}

fn send(
    port: &mut mad_core::Port<hca_sim::Arena>,
    agent: AgentId,
    message: &[u8],
    options: SendOptions,
) -> Result<SendId, Error> {
    match Mad::from_prefix(message).filter(|mad| !mad.rmpp().unwrap().is_active()) {
        Some(mad) => port.send(agent, &mad, options),
        None => port.send_long(agent, message, options),
    }
}

/// A send may be refused only in a storm, and only for lack of room or of a QP.
fn check_refusal(world: &World, error: Error) {
    let is_passing =
        matches!(error, Error::TooManySends | Error::NoRoomForMessage { .. } | Error::QpLost(_));
    assert!(is_passing && !world.faults_cleared, "{error}");
}

impl Agent {
    fn receive(&mut self, world: &mut World, port: PortId, id: AgentId, received: &Received) {
        let (layer, mad) = (world.fabric.port(port), received.mad());
        let mut bytes = vec![0; received.message_len()];
        assert_eq!(layer.read_message(received, 0, &mut bytes), Ok(bytes.len()));
        // A port with no server says so.
        if mad.class() == ECHO && mad.status() == Status::OK {
            assert!(
                bytes[HEADER_LEN..] == message(mad.modifier())[HEADER_LEN..],
                "{mad:?} is not whole"
            );
        }
        if let Some(request) = received.request() {
            let (number, is_answered) = self.open.get_mut(&request).expect("its request is open");
            assert!(!std::mem::replace(is_answered, true), "a request was answered twice");
            assert_eq!(received.context(), number.map(u64::from));
            assert!(self.is_smi || *number == Some(mad.modifier()), "it got another's answer");
        } else {
            assert!(self.is_server && !self.is_leaving);
            bytes[..HEADER_LEN].copy_from_slice(&mad.response(Status::OK).as_bytes()[..HEADER_LEN]);
            let options = SendOptions::to(received.source()).retries(1).retry_on_send_error();
            match send(layer, id, &bytes, options) {
                Ok(reply) => assert!(self.open.insert(reply, (None, false)).is_none()),
                Err(error) => check_refusal(world, error),
            }
        }
    }

    fn end(&mut self, done: &SendDone, first_certain: Option<u32>) {
        let (number, is_answered) = self.open.remove(&done.id()).expect("a send ends only once");
        if number.is_some() {
            assert_eq!(done.result().is_ok(), is_answered, "{done:?}");
        }
        if first_certain.is_some() && number >= first_certain {
            assert_eq!(done.result(), Ok::<_, SendFailure>(()), "request {number:?}, in the calm");
        }
    }
}
