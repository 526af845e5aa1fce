//! The simulated subnet, and the calls with which a test drives it.

mod cables;
mod clock;
mod devices;
mod faults;
mod firmware;
mod links;
mod long_bytes;
mod loops;
mod mad_layer;
mod node;
mod observation;
mod ports;
mod power;
mod registers;
mod schedule;
mod services;
mod subnet;
mod traffic;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use mad_core::Instant;
use mad_core::wire::{Lid, Mtu, NodeType};

pub use self::firmware::NodeStack;
use self::links::Flap;
use self::loops::Loops;
use self::node::{Node, Running};
use self::observation::Observer;
use self::schedule::Schedule;
use self::traffic::Load;
use crate::capture::Capture;
use crate::device::chip::Chip;
use crate::manager::SubnetManager;
use crate::packet::Packet;
use crate::topology::text::printable;
use crate::topology::{FindError, LinkRate, PortId, Topology};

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
/// Nothing happens until time is let pass. Within one release, the same topology, seed and calls give
/// the same run, packet for packet. A method that takes a [`PortId`] panics if the topology has no
/// such port.
///
/// ```
/// use std::time::Duration;
/// use hca_sim::mad_core::wire::PortState;
/// use hca_sim::{Fabric, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(4)?, 1);
/// let host = fabric.find("host3")?;
/// fabric.bring_up()?;
/// assert!(fabric.lid(host).is_unicast());
///
/// fabric.link_down(host);
/// fabric.run_for(Duration::from_secs(1));
/// fabric.link_up(host);
/// let is_active = |fabric: &mut Fabric| fabric.port_info(host).state() == PortState::ACTIVE;
/// assert!(fabric.run_until(Duration::from_secs(10), is_active));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Fabric {
    topology: Topology,
    seed: u64,
    now: Instant,
    nodes: Vec<Node>,
    schedule: Schedule,
    /// The nodes that the caller may have changed since they last ran.
    touched: Vec<usize>,
    /// For [`take_active_nodes`](Self::take_active_nodes).
    active: Vec<usize>,
    /// The packets that [`Fault::Reorder`](crate::Fault::Reorder) holds back.
    held: BTreeMap<PortId, Packet>,
    /// By the lower end of their cables, as is the next.
    flaps: BTreeMap<PortId, Flap>,
    /// The rates at which degraded links are to come up.
    next_rates: BTreeMap<PortId, LinkRate>,
    /// By the port that sends.
    loads: BTreeMap<PortId, Load>,
    loops: Loops,
    manager: Option<Rc<RefCell<SubnetManager>>>,
    /// Asked during a sweep.
    is_interrupted: fn() -> bool,
    capture: Option<Capture>,
    observers: Vec<Observer>,
    packets_sent: u64,
    packets_dropped: u64,
}

impl Fabric {
    /// The fabric after power-on: links are in Initialize and there is no subnet manager, so only
    /// directed-route SMPs get anywhere until [`bring_up`](Self::bring_up). If the topology
    /// [has a state](Topology::has_state), it starts as its original was.
    ///
    /// The seed decides the faults that have a rate, and the TIDs.
    pub fn new(mut topology: Topology, seed: u64) -> Self {
        let mut states = std::mem::take(&mut topology.state);
        let start = |(index, node)| {
            let mut chip = Chip::new(node, seed);
            topology.supported_rates(node).for_each(|(number, rate)| chip.support(number, rate));
            for number in 1..=node.port_count() {
                chip.port_mut(number).info.set_operational_vls(topology.shared_vls(node, number));
            }
            states.remove(&index).into_iter().for_each(|state| chip.restore(state));
            Node::new(chip)
        };
        Self {
            nodes: topology.nodes().iter().enumerate().map(start).collect(),
            topology,
            seed,
            now: Instant::ZERO,
            schedule: Schedule::default(),
            touched: Vec::new(),
            active: Vec::new(),
            held: BTreeMap::new(),
            flaps: BTreeMap::new(),
            next_rates: BTreeMap::new(),
            loads: BTreeMap::new(),
            loops: Loops::default(),
            manager: None,
            is_interrupted: || false,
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
        (0..self.nodes.len())
            .fold(self, |fabric, node| fabric.with_driver_on(PortId::new(node, 1), driver))
    }

    /// [`with_driver`](Self::with_driver) for the one host that has this port.
    ///
    /// # Panics
    ///
    /// If it has already been started.
    #[must_use]
    #[track_caller]
    pub fn with_driver_on(mut self, port: PortId, driver: DriverKind) -> Self {
        let (node, info) = (port.node(), self.chip_with(port).node);
        let is_started = self.nodes[node].device().is_some();
        assert!(!is_started, "choose a node's driver before the fabric is used");
        if info.node_type() == NodeType::CHANNEL_ADAPTER
            && info.port_count() <= 2
            && std::mem::replace(&mut self.nodes[node].driver, driver) != driver
        {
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

    /// Sizes the driver of each [`DriverKind::Mthca`] host that has not been started. By default it
    /// has room for 64 QPs.
    #[must_use]
    pub fn with_tavor_profile(mut self, profile: hca_mthca::Profile) -> Self {
        self.nodes.iter_mut().for_each(|node| node.setup.profile = profile);
        self
    }

    /// What it was built from, with the cables and GUIDs that have been changed since.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The end port of the node with this description, id or GUID: port 0 of a switch, or a
    /// host's first port that has a cable. Failing those, the port that has this LID now.
    ///
    /// # Errors
    ///
    /// As [`Topology::find`].
    pub fn find(&self, name: &str) -> Result<PortId, FindError> {
        let found = self.topology.find(name).map(|node| self.end_port_of(node));
        let lid = name.strip_prefix("0x").map_or(name.parse(), |it| u16::from_str_radix(it, 16));
        let (Err(error), Ok(lid)) = (&found, lid.map(Lid::new)) else { return found };
        match self.ports_with(lid).collect::<Vec<_>>()[..] {
            [port] => Ok(port),
            [] => Err(FindError::new(format!("no port has LID {lid}, and {error}"))),
            [first, second, ..] => Err(FindError::new(format!(
                "LID {lid} is that of {} and of {}; use a name",
                self.name(first),
                self.name(second)
            ))),
        }
    }

    fn ports_with(&self, lid: Lid) -> impl Iterator<Item = PortId> + use<'_> {
        let ports = self.nodes.iter().enumerate().flat_map(|(index, node)| {
            node.chip().end_ports().map(move |number| PortId::new(index, number))
        });
        ports.filter(move |&port| self.chip_port(port).owns(lid))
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

    #[cfg(test)]
    pub(crate) fn set_tavor_setup(&mut self, setup: crate::device::tavor_mthca::Setup) {
        self.nodes.iter_mut().for_each(|node| node.setup = setup);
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
            printable(self.topology.nodes()[port.node()].description().text())
        )
    }

    /// The port's node, which will be run before time next moves.
    #[track_caller]
    pub(crate) fn touch(&mut self, port: PortId) -> &mut Running {
        self.chip_with(port);
        self.note_touch(port.node());
        self.nodes[port.node()].start(self.now, self.seed)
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
