//! The ports that programs see, and their IP addresses. Those are the loopback network's, so that the
//! programs' TCP connections work too.

use std::net::{IpAddr, Ipv4Addr};

use hca_sim::Fabric;
use hca_sim::topology::{PortId, Topology};
use mad_core::wire::{NodeType, PortState};

/// libibumad fails on a device that has more.
pub(crate) const MAX_PORTS: u8 = 9;
/// The upper half of 127/8, since systems use addresses in the lower.
const NETWORK: u32 = Ipv4Addr::new(127, 128, 0, 0).to_bits();
/// The node, counted from 1, has the bits below the port's.
const NODE_BITS: u32 = 19;

/// A node's end ports, as far as programs see them.
pub(crate) fn ports_of(topology: &Topology, node: usize) -> Vec<PortId> {
    let numbers = match &topology.nodes()[node] {
        switch if switch.kind() == NodeType::SWITCH => 0..=0,
        other => 1..=other.port_count().min(MAX_PORTS),
    };
    numbers.map(|number| PortId::new(node, number)).collect()
}

pub(crate) fn address_of(port: PortId) -> Ipv4Addr {
    let number = u32::from(port.number().saturating_sub(1));
    Ipv4Addr::from_bits(NETWORK | number << NODE_BITS | (port.node() as u32 + 1))
}

/// The port that would have this address. It may not exist.
pub(crate) fn port_at(address: IpAddr) -> Option<PortId> {
    let IpAddr::V4(address) = address else { return None };
    let bits = address.to_bits().checked_sub(NETWORK).filter(|_| address.is_loopback())?;
    let node = (bits % (1 << NODE_BITS)).checked_sub(1)?;
    Some(PortId::new(node as usize, (bits >> NODE_BITS) as u8 + 1))
}

/// The port whose address is the node's: the first that has a cable.
pub(crate) fn main_port(fabric: &Fabric, node: usize) -> PortId {
    let ports = ports_of(fabric.topology(), node);
    let has_cable = |it: &&PortId| {
        fabric.topology().nodes()[node].port(it.number()).is_some_and(|it| it.peer().is_some())
    };
    *ports.iter().find(has_cable).unwrap_or(&ports[0])
}

/// The port by which a node reaches others: the first that is Active.
pub(crate) fn best_port(fabric: &Fabric, node: usize) -> PortId {
    let is_active = |&port: &PortId| fabric.port_info(port).state() == PortState::ACTIVE;
    ports_of(fabric.topology(), node)
        .into_iter()
        .find(is_active)
        .unwrap_or_else(|| main_port(fabric, node))
}
