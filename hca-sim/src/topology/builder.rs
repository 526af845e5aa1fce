//! Assembles a topology, and refuses whatever contradicts what it already holds.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use mad_core::wire::{Guid, Lid, NodeType};

use super::error::{Location, Result, Warnings};
use super::limits::{MAX_LMC, MAX_NODES, MAX_PORT_NUMBER, MAX_PORTS};
use super::node::Cable;
use super::port_table::PortTable;
use super::state::NodeState;
use super::text::excerpt;
use super::{LinkRate, Node, NodePort, PortId, Topology, TopologyError};

/// Where derived port GUIDs come from when the usual one is taken: locally administered EUI-64s.
const SPARE_GUIDS: u64 = 0x0200_0000_0000_0000;

/// Assembles a [`Topology`]. A call that fails changes nothing.
///
/// ```
/// use hca_sim::topology::{Node, PortId, Topology};
/// use hca_sim::mad_core::wire::{Guid, NodeType};
///
/// let mut builder = Topology::builder();
/// let switch = builder.add(Node::new(NodeType::SWITCH, Guid::new(0x100), 8))?;
/// let host = builder.add(Node::new(NodeType::CHANNEL_ADAPTER, Guid::new(0x200), 1))?;
/// builder.link(PortId::new(host, 1), PortId::new(switch, 3), "4xHDR".parse()?)?;
/// assert_eq!(builder.build()?.links().count(), 1);
/// # Ok::<(), hca_sim::topology::TopologyError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Builder {
    pub(super) nodes: Vec<Node>,
    pub(super) warnings: Warnings,
    pub(crate) origin: Option<PortId>,
    pub(crate) is_measured: bool,
    state: BTreeMap<usize, NodeState>,
    port_total: usize,
    /// The node that each node GUID and each stated port GUID belongs to.
    owners: HashMap<Guid, usize>,
    /// Whether each end port's GUID was stated.
    stated: PortTable<bool>,
}

impl Topology {
    /// Starts an empty topology.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Adds a node and returns its index. One cloned from a topology loses its ports' settings.
    ///
    /// # Errors
    ///
    /// If its GUID is taken, its kind is unknown, it has no ports or more than 254, or the
    /// topology is full.
    pub fn add(&mut self, mut node: Node) -> Result<usize> {
        let known = [NodeType::CHANNEL_ADAPTER, NodeType::SWITCH, NodeType::ROUTER];
        if !known.contains(&node.kind()) {
            return Err(TopologyError::new(format!(
                "node {} has type {}; expected a channel adapter, a switch or a router",
                node.guid(),
                node.kind()
            )));
        }
        if !(1..=MAX_PORT_NUMBER).contains(&node.port_count()) {
            return Err(TopologyError::new(format!(
                "{} has {} ports; a node has 1 to {MAX_PORT_NUMBER}",
                node.label(),
                node.port_count()
            )));
        }
        if self.nodes.len() == MAX_NODES {
            return Err(TopologyError::new(format!("more than the limit of {MAX_NODES} nodes")));
        }
        let port_total = self.port_total + usize::from(node.port_count());
        if port_total > MAX_PORTS {
            return Err(TopologyError::new(format!("more than the limit of {MAX_PORTS} ports")));
        }
        if let Some(&owner) = self.owners.get(&node.guid()) {
            return Err(duplicate(node.guid(), &node.label(), &self.nodes[owner].label()));
        }

        let index = self.nodes.len();
        node.reset_ports();
        self.owners.insert(node.guid(), index);
        self.stated.add_node(node.port_count());
        self.nodes.push(node);
        self.port_total = port_total;
        Ok(index)
    }

    /// States a port's GUID, base LID and LMC. Any port of a switch stands for its port 0.
    /// A later call may change the LID and the LMC.
    ///
    /// # Errors
    ///
    /// If there is no such port, `lmc` is above 7, the port was given another GUID before, or the
    /// GUID belongs to another port or another node.
    pub fn set_port(&mut self, port: PortId, guid: Guid, lid: Lid, lmc: u8) -> Result<()> {
        if lmc > MAX_LMC {
            return Err(TopologyError::new(format!("LMC {lmc} is above the highest, {MAX_LMC}")));
        }
        self.set_port_guid(port, guid)?;
        self.set_port_lid(port, lid, lmc);
        Ok(())
    }

    /// Cables two ports together. If the link is there already with another rate, it gets the
    /// slower of the two and the topology gets a warning.
    ///
    /// # Errors
    ///
    /// If either port does not exist, is a switch's port 0 or is linked elsewhere, or if both are
    /// the same port.
    pub fn link(&mut self, a: PortId, b: PortId, mut rate: LinkRate) -> Result<()> {
        self.check_free(a, b)?;
        self.check_free(b, a)?;
        if a == b {
            return Err(TopologyError::new(format!("{} is linked to itself", self.label(a))));
        }
        if let Some(earlier) = self.port(a)?.rate().filter(|&earlier| earlier != rate) {
            let slower = rate.slower(earlier);
            self.warn_of_rates([(a, rate), (b, earlier)], slower, None);
            rate = slower;
        }
        for (near, peer) in [(a, b), (b, a)] {
            if let Some(port) = self.nodes[near.node()].port_mut(near.number()) {
                port.cable = Some(Cable { peer, rate });
            }
        }
        Ok(())
    }

    /// States a port's [`vl_capability`](NodePort::vl_capability).
    ///
    /// # Errors
    ///
    /// If there is no such port, or the code is not from 1 to 5.
    pub fn set_vl_capability(&mut self, port: PortId, code: u8) -> Result<()> {
        self.port(port)?;
        if !(1..=5).contains(&code) {
            let cause = "1 is one data lane, 2 two, 3 four, 4 eight and 5 fifteen";
            return Err(TopologyError::new(format!("{code} is not a VLCap: {cause}")));
        }
        if let Some(port) = self.nodes[port.node()].port_mut(port.number()) {
            port.vl_capability = code;
        }
        Ok(())
    }

    /// Finishes the topology, and derives the port GUIDs that were not stated.
    ///
    /// # Errors
    ///
    /// If it has no nodes.
    pub fn build(mut self) -> Result<Topology> {
        if self.nodes.is_empty() {
            return Err(TopologyError::new("the topology has no nodes"));
        }
        self.derive_port_guids();
        Ok(Topology {
            nodes: self.nodes,
            origin: self.origin,
            is_measured: self.is_measured,
            state: self.state,
            names: Vec::new(),
            commands: Vec::new(),
            files: Vec::new(),
            warnings: self.warnings.finish(),
            index: OnceLock::new(),
        })
    }

    /// A port supports at least what its link runs at.
    pub(super) fn set_supported(&mut self, port: PortId, rate: LinkRate) -> Result<()> {
        let own = self.port(port)?.rate().unwrap_or(rate);
        if let Some(port) = self.nodes[port.node()].port_mut(port.number()) {
            let (width, speed) = (rate.width().max(own.width()), rate.speed().max(own.speed()));
            port.supported = Some(LinkRate::new(width, speed));
        }
        Ok(())
    }

    /// Call it once the node's links are there.
    pub(crate) fn set_state(&mut self, node: usize, state: NodeState) -> Result<()> {
        state.check(&self.nodes[node]).map_err(|cause| {
            TopologyError::new(format!(
                "the state of {}: {}",
                self.nodes[node].label(),
                excerpt(cause.as_bytes())
            ))
        })?;
        for port in &state.ports {
            if let Some(rate) = port.supported.as_ref().filter(|_| port.number != 0) {
                self.set_supported(PortId::new(node, port.number), rate.parse()?)?;
            }
        }
        self.state.insert(node, state);
        Ok(())
    }

    pub(super) fn set_port_guid(&mut self, port: PortId, guid: Guid) -> Result<()> {
        let current = self.port(port)?.guid;
        let node = &self.nodes[port.node()];
        let port = if node.is_switch() { PortId::new(port.node(), 0) } else { port };
        if self.stated[port] {
            if current == guid {
                return Ok(());
            }
            let label = self.label(port);
            return Err(TopologyError::new(format!("{label} has two GUIDs, {current} and {guid}")));
        }
        match self.owners.get(&guid) {
            Some(&owner) if owner != port.node() => {
                return Err(duplicate(guid, &self.label(port), &self.nodes[owner].label()));
            }
            // One port may have its own node's GUID, but two may not.
            Some(_) => {
                let twin = node
                    .end_ports()
                    .filter(|(_, other)| other.guid == guid)
                    .map(|(number, _)| PortId::new(port.node(), number))
                    .find(|&other| self.stated[other]);
                if let Some(twin) = twin {
                    return Err(duplicate(guid, &self.label(port), &self.label(twin)));
                }
            }
            None => {}
        }
        self.owners.insert(guid, port.node());
        self.stated[port] = true;
        self.update_end_port(port, |port| port.guid = guid);
        Ok(())
    }

    pub(super) fn set_port_lid(&mut self, port: PortId, lid: Lid, lmc: u8) {
        self.update_end_port(port, |port| (port.lid, port.lmc) = (lid, lmc));
    }

    pub(super) fn warn_of_rates(
        &mut self,
        [(a, at_a), (b, at_b)]: [(PortId, LinkRate); 2],
        used: LinkRate,
        location: Option<&Location>,
    ) {
        self.warnings.add(location, || {
            let (a, b) = (port_label(&self.nodes, a), port_label(&self.nodes, b));
            format!("the ends of a link differ: {a} states {at_a}, {b} states {at_b}; using {used}")
        });
    }

    pub(super) fn port(&self, port: PortId) -> Result<&NodePort> {
        let node = self.nodes.get(port.node()).ok_or_else(|| {
            TopologyError::new(format!("there is no node with index {}", port.node()))
        })?;
        node.port(port.number()).ok_or_else(|| {
            TopologyError::new(format!(
                "{} has no port {}; its ports are 1 to {}",
                node.label(),
                port.number(),
                node.port_count()
            ))
        })
    }

    /// How messages name a port of a node that exists.
    pub(super) fn label(&self, port: PortId) -> String {
        port_label(&self.nodes, port)
    }

    fn check_free(&self, near: PortId, far: PortId) -> Result<()> {
        let peer = self.port(near)?.peer();
        self.port(far)?;
        if near.number() == 0 {
            let label = self.label(near);
            return Err(TopologyError::new(format!("{label} is internal and takes no cable")));
        }
        match peer {
            Some(peer) if peer != far => Err(TopologyError::new(format!(
                "{} is linked both to {} and to {}",
                self.label(near),
                self.label(peer),
                self.label(far)
            ))),
            _ => Ok(()),
        }
    }

    fn update_end_port(&mut self, port: PortId, update: impl Fn(&mut NodePort)) {
        let node = &mut self.nodes[port.node()];
        if node.is_switch() {
            node.ports.iter_mut().for_each(update);
        } else if let Some(port) = node.port_mut(port.number()) {
            update(port);
        }
    }

    fn derive_port_guids(&mut self) {
        let mut unstated = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let ports = node.end_ports().map(|(number, _)| PortId::new(index, number));
            unstated.extend(ports.filter(|&port| !self.stated[port]));
        }
        // In GUID order, so that the order of the nodes does not change the result.
        unstated.sort_by_key(|port| self.nodes[port.node()].guid());

        let mut spare = SPARE_GUIDS;
        for port in unstated {
            let node = &self.nodes[port.node()];
            if node.is_switch() {
                continue;
            }
            let mut guid = node.usual_port_guid(port.number());
            while guid.get() == 0 || self.owners.contains_key(&guid) {
                spare += 1;
                guid = Guid::new(spare);
            }
            self.owners.insert(guid, port.node());
            self.update_end_port(port, |port| port.guid = guid);
        }
    }
}

fn port_label(nodes: &[Node], port: PortId) -> String {
    format!("port {} of {}", port.number(), nodes[port.node()].label())
}

fn duplicate(guid: Guid, second: &str, owner: &str) -> TopologyError {
    TopologyError::new(format!("duplicate GUID {guid}: {second} has it, and so has {owner}"))
}
