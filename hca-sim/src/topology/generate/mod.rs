//! Generates regular topologies. GUIDs are the same on every run, and no LIDs are set.

mod dragonfly;
mod fat_tree;
mod torus;

use mad_core::wire::{Guid, Lid, NodeDescription, NodeType};

pub use self::dragonfly::Dragonfly;
pub use self::fat_tree::FatTree;
pub use self::torus::Torus;
use super::error::Result;
use super::limits::MAX_PORT_NUMBER;
use super::support::{GENERATIONS, MELLANOX};
use super::{Builder, LinkRate, LinkSpeed, LinkWidth, Node, PortId, Topology, TopologyError};

const DEFAULT_RATE: LinkRate = LinkRate::new(LinkWidth::X4, LinkSpeed::Edr);
const LIDS: usize = Lid::LAST_UNICAST.get() as usize;
/// That of hosts; switches have higher ones.
const HOST_LEVEL: u64 = 0;

fn guid(level: u64, index: usize) -> Guid {
    Guid::new(u64::from(MELLANOX) << 40 | level << 32 | (index as u64 + 1) << 8)
}

fn ensure(holds: bool, cause: impl Into<String>) -> Result<()> {
    holds.then_some(()).ok_or_else(|| TopologyError::new(cause))
}

/// A topology in which all links have one rate, and the nodes are of the generation that has it.
struct Generator {
    builder: Builder,
    rate: LinkRate,
}

impl Generator {
    fn new(rate: LinkRate) -> Self {
        Self { builder: Builder::default(), rate }
    }

    fn node(&self, kind: NodeType, guid: Guid, port_count: u8, name: &str) -> Node {
        let generation = GENERATIONS.iter().find(|it| it.0 == self.rate.speed());
        let ids = generation.map(|it| if kind == NodeType::SWITCH { it.2 } else { it.1 });
        Node::new(kind, guid, port_count)
            .with_description(NodeDescription::new(name).unwrap_or_default())
            .with_vendor_id(MELLANOX)
            .with_device_id(ids.map_or(0, |ids| ids[0]))
    }

    fn add_switches(
        &mut self,
        level: u64,
        port_count: u8,
        names: impl Iterator<Item = String>,
    ) -> Result<Vec<usize>> {
        let add = |(index, name): (_, String)| {
            self.builder.add(self.node(NodeType::SWITCH, guid(level, index), port_count, &name))
        };
        names.enumerate().map(add).collect()
    }

    /// Adds the switches of a direct network, with hosts at their first ports and `trunks` more.
    fn add_edge_switches(
        &mut self,
        (count, hosts, trunks): (usize, u8, usize),
        name: impl Fn(usize) -> String,
    ) -> Result<Vec<usize>> {
        ensure(count != 0 && hosts != 0, "there must be a switch, and a host on each")?;
        let (nodes, ports) = (count * (usize::from(hosts) + 1), usize::from(hosts) + trunks);
        ensure(nodes <= LIDS, format!("its {nodes} nodes need more than a subnet's {LIDS} LIDs"))?;
        ensure(
            ports <= MAX_PORT_NUMBER.into(),
            format!("a switch would need {ports} ports, and has at most {MAX_PORT_NUMBER}"),
        )?;
        let switches = self.add_switches(1, ports as u8, (0..count).map(name))?;
        let places =
            switches.iter().flat_map(|&it| (1..=hosts).map(move |number| PortId::new(it, number)));
        for (index, place) in places.enumerate() {
            let host = self.node(
                NodeType::CHANNEL_ADAPTER,
                guid(HOST_LEVEL, index),
                1,
                &format!("host{}", index + 1),
            );
            self.add_host(host, place)?;
        }
        Ok(switches)
    }

    fn add_host(&mut self, host: Node, place: PortId) -> Result<()> {
        let host = self.builder.add(host)?;
        self.link(place, PortId::new(host, 1))
    }

    fn link(&mut self, a: PortId, b: PortId) -> Result<()> {
        self.builder.link(a, b, self.rate)
    }

    fn build(self) -> Result<Topology> {
        self.builder.build()
    }
}
