//! The simulated subnet, and the calls with which a test drives it.

mod cables;
mod cards;
mod clock;
mod node;
mod observation;
mod registers;
mod schedule;
mod services;
mod subnet;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use mad_core::driver::Driver;
use mad_core::verbs::Verbs;
use mad_core::wire::{Lid, Mtu, NodeType};
use mad_core::{AgentId, Handler, Instant, Limits, Port};

pub use self::cards::PlugError;
pub use self::node::Arena;
use self::node::{Node, Running};
pub(crate) use self::node::{Resident, arena_for};
use self::observation::Observer;
use self::schedule::Schedule;
use crate::capture::Capture;
use crate::chip::Chip;
use crate::manager::SubnetManager;
use crate::topology::{FindError, PortId, Topology};
use crate::{Aim, Fault, Packet, Tavor};

/// The driver and the device of a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverKind {
    /// The simulated HCA, with the software SMA and PMA.
    #[default]
    Sim,
    /// `hca-mthca` on the register-level model of a Tavor card. A router, and a host with more
    /// ports than the card's two, gets the simulated HCA instead.
    Mthca,
}

/// A subnet in virtual time, with the real MAD layer on every end port.
///
/// Nothing happens until time is let pass. The same topology, seed and calls give the same run,
/// packet for packet. A method that takes a [`PortId`] panics if the topology has no such port.
pub struct Fabric {
    topology: Topology,
    seed: u64,
    now: Instant,
    nodes: Vec<Node>,
    schedule: Schedule,
    /// The nodes that the caller has had in hand since they last ran.
    touched: BTreeSet<usize>,
    /// Packets that wait to be overtaken.
    held: BTreeMap<PortId, Packet>,
    manager: Option<Rc<RefCell<SubnetManager>>>,
    capture: Option<Capture>,
    observers: Vec<Observer>,
    packets_sent: u64,
    packets_dropped: u64,
}

impl Fabric {
    /// The fabric after power-on: links are in Initialize and there is no subnet manager, so only
    /// directed-route SMPs get anywhere until [`bring_up`](Self::bring_up).
    ///
    /// The seed decides the faults that have a rate, and the TIDs.
    pub fn new(topology: Topology, seed: u64) -> Self {
        Self {
            nodes: topology.nodes().iter().map(|node| Node::new(Chip::new(node, seed))).collect(),
            topology,
            seed,
            now: Instant::ZERO,
            schedule: Schedule::default(),
            touched: BTreeSet::new(),
            held: BTreeMap::new(),
            manager: None,
            capture: None,
            observers: Vec::new(),
            packets_sent: 0,
            packets_dropped: 0,
        }
    }

    /// Gives every host this driver and its device. Switches always have the simulated one.
    ///
    /// # Panics
    ///
    /// If a host has already been started, by a packet or by a call that needs its device.
    #[must_use]
    #[track_caller]
    pub fn with_driver(self, driver: DriverKind) -> Self {
        (0..self.nodes.len()).fold(self, |fabric, node| fabric.with_driver_on(node, driver))
    }

    /// [`with_driver`](Self::with_driver) for the one node with this index in the topology.
    ///
    /// # Panics
    ///
    /// If it has already been started.
    #[must_use]
    #[track_caller]
    pub fn with_driver_on(mut self, node: usize, driver: DriverKind) -> Self {
        let is_started = self.nodes[node].running().is_some();
        assert!(!is_started, "choose a node's driver before the fabric is used");
        let info = self.nodes[node].chip().node;
        if info.node_type() == NodeType::CHANNEL_ADAPTER && info.port_count() <= 2 {
            self.nodes[node].driver = driver;
            // A card starts at its first packet, but the switch beside it is read before that.
            let mtu = match driver {
                DriverKind::Sim => Mtu::BYTES_4096,
                DriverKind::Mthca => Mtu::BYTES_2048,
            };
            (1..=info.port_count())
                .for_each(|number| self.limit_mtu(PortId::new(node, number), mtu));
        }
        self
    }

    /// What it was built from.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The end port of the node with this description, id or GUID: port 0 of a switch, or a
    /// host's first port that has a cable.
    ///
    /// # Errors
    ///
    /// As [`Topology::find`].
    pub fn find(&self, name: &str) -> Result<PortId, FindError> {
        self.topology.find(name).map(|node| self.end_port_of(node))
    }

    fn end_port_of(&self, node: usize) -> PortId {
        let chip = self.nodes[node].chip();
        let cabled = chip.end_ports().find(|&number| chip.port(number).peer.is_some());
        PortId::new(node, cabled.unwrap_or(*chip.end_ports().start()))
    }

    /// The LID of an end port, or of the switch that has this port.
    #[track_caller]
    pub fn lid(&self, port: PortId) -> Lid {
        let chip = self.chip_with(port);
        chip.port(if chip.is_switch() { 0 } else { port.number() }).info.lid()
    }

    /// The MAD layer of an end port, with at least [`Limits::DEFAULT`]. The fabric polls it, so
    /// all that is left to do is to register, send and take events.
    ///
    /// # Panics
    ///
    /// If it is not an end port: a switch has only port 0.
    #[track_caller]
    pub fn port(&mut self, port: PortId) -> &mut Port<Arena> {
        self.port_with(port, Limits::DEFAULT)
    }

    /// [`port`](Self::port), grown to at least these limits.
    ///
    /// # Panics
    ///
    /// If it is not an end port.
    #[track_caller]
    pub fn port_with(&mut self, port: PortId, limits: Limits) -> &mut Port<Arena> {
        self.touch(port);
        let port = self.open_port(port);
        let limits = limits.max(port.limits());
        if limits != port.limits() {
            port.grow(limits, arena_for(limits)).expect("the arena is made for these limits");
        }
        port
    }

    /// The data queue pairs of the host that has this port.
    ///
    /// # Panics
    ///
    /// If it is a switch.
    #[track_caller]
    pub fn verbs(&mut self, port: PortId) -> &mut dyn Verbs {
        self.touch(port).driver.verbs().expect("a switch has no data queue pairs")
    }

    /// The card of the host that has this port, if its driver is [`DriverKind::Mthca`].
    #[track_caller]
    pub fn tavor(&mut self, port: PortId) -> Option<&mut Tavor> {
        self.card(port).is_none().then(|| self.touch(port).driver.device.tavor())?
    }

    #[cfg(test)]
    pub(crate) fn set_tavor_setup(&mut self, setup: crate::mthca::Setup) {
        self.nodes.iter_mut().for_each(|node| node.setup = setup);
    }

    /// Has the fabric give the agent's events to a handler as they come, so that it can answer
    /// while time passes.
    ///
    /// # Panics
    ///
    /// As [`port`](Self::port).
    #[track_caller]
    pub fn attach(&mut self, port: PortId, agent: AgentId, handler: impl Handler<Arena> + 'static) {
        self.port(port);
        self.house(port, Rc::new(RefCell::new(Attached { agent, handler })));
    }

    /// Makes something go wrong at a port.
    ///
    /// # Panics
    ///
    /// If the fault could never strike there: a link's fault at a port with no cable, a device's
    /// at a switch's external port, or [`Aim::matching`] for a fault that has no packet.
    #[track_caller]
    pub fn inject(&mut self, port: PortId, fault: Fault, aim: Aim) {
        let chip = self.chip_with(port);
        if fault.is_of_link() {
            assert!(
                chip.port(port.number()).peer.is_some(),
                "{} has no cable for {fault:?}",
                self.name(port)
            );
        } else {
            assert!(
                chip.end_ports().contains(&port.number()),
                "a switch has its {fault:?} at port 0"
            );
        }
        self.nodes[port.node()].chip_mut().faults.add(Some(port.number()), fault, aim);
    }

    /// Makes something go wrong everywhere, at this fraction of all chances; 0 turns it off. A
    /// packet has one chance, as it leaves its source, however far it goes.
    ///
    /// # Panics
    ///
    /// If the rate is not from 0 to 1.
    #[track_caller]
    pub fn inject_everywhere(&mut self, fault: Fault, rate: f64) {
        for node in &mut self.nodes {
            node.chip_mut().faults.add(None, fault, Aim::rate(rate));
        }
    }

    /// Withdraws every fault that has not struck yet. Pulled cables stay out.
    pub fn clear_faults(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.chip_mut().faults.clear());
    }

    #[track_caller]
    fn chip_with(&self, port: PortId) -> &Chip {
        match self.nodes.get(port.node()).map(Node::chip) {
            Some(chip) if chip.has_port(port.number()) => chip,
            _ => panic!("the topology has no port {} on node {}", port.number(), port.node()),
        }
    }

    fn name(&self, port: PortId) -> String {
        format!(
            "port {} of \"{}\"",
            port.number(),
            self.topology.nodes()[port.node()].description()
        )
    }

    /// The port's node, which will be run before time next moves.
    #[track_caller]
    pub(crate) fn touch(&mut self, port: PortId) -> &mut Running {
        self.chip_with(port);
        self.touched.insert(port.node());
        self.nodes[port.node()].start(self.now, self.seed)
    }

    #[track_caller]
    fn open_port(&mut self, port: PortId) -> &mut Port<Arena> {
        let running = self.nodes[port.node()].start(self.now, self.seed);
        running
            .stack
            .port(port.number())
            .expect("this is not an end port; a switch has only port 0")
    }

    fn house(&mut self, port: PortId, resident: Rc<RefCell<dyn Resident>>) {
        self.touch(port).residents.push((port.number(), resident));
    }
}

struct Attached<H> {
    agent: AgentId,
    handler: H,
}

impl<H: Handler<Arena>> Resident for Attached<H> {
    fn poll(&mut self, _: Instant, port: &mut Port<Arena>) -> usize {
        port.dispatch(self.agent, &mut self.handler, 64)
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric")
            .field("nodes", &self.nodes.len())
            .field("seed", &self.seed)
            .field("now", &self.now)
            .finish_non_exhaustive()
    }
}
