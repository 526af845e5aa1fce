//! The adapters that a program on a node sees, and their device files.

use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::{Node, PortId};
use mad_core::wire::NodeType;

use crate::address::ports_of;

/// The name of the node that was asked for.
const OWN_NAME: &str = "hcasim0";
/// libibumad looks at no more.
const MAX_ADAPTERS: usize = 32;

pub(super) struct Adapter {
    pub(super) name: String,
    pub(super) node: usize,
    pub(super) ports: Vec<PortId>,
    pub(super) has_verbs: bool,
}

/// The node comes first. If its description names a machine, all of that machine's adapters follow.
pub(super) struct Machine(pub(super) Vec<Adapter>);

/// The machine and the device of a description as Linux sets it, such as `head mlx5_3` or `head HCA-1`.
fn split(node: &Node) -> Option<(&str, String)> {
    let text = str::from_utf8(node.description().text()).ok()?;
    let (machine, device) =
        text.split_once(' ').filter(|_| node.kind() == NodeType::CHANNEL_ADAPTER)?;
    if let Some(number) = device.strip_prefix("HCA-") {
        return Some((machine, format!("hca{}", number.parse::<u8>().ok()?)));
    }
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let is_name = device.starts_with(|c: char| c.is_ascii_lowercase())
        && device.ends_with(|c: char| c.is_ascii_digit())
        && device.chars().all(is_plain)
        && device.len() < 20;
    (is_name && device != OWN_NAME).then(|| (machine, device.into()))
}

impl Machine {
    pub(super) fn of(fabric: &Fabric, node: usize) -> Self {
        let (topology, mut named) = (fabric.topology(), Vec::new());
        if let Some((machine, device)) = split(&topology.nodes()[node]) {
            let nodes = topology.nodes().iter().map(split).enumerate();
            named.extend(
                nodes.filter_map(|(node, it)| Some((it.filter(|it| it.0 == machine)?.1, node))),
            );
            named.sort();
            // Many machines are called `localhost`.
            if named.len() >= MAX_ADAPTERS || named.windows(2).any(|pair| pair[0].0 == pair[1].0) {
                named = vec![(device, node)];
            }
        }
        let all = [(OWN_NAME.into(), node)].into_iter().chain(named);
        let adapter = |(name, node)| {
            let ports = ports_of(topology, node);
            Adapter { name, node, has_verbs: fabric.takes_foreign_memory(ports[0]), ports }
        };
        Self(all.map(adapter).collect())
    }

    /// The first port of each node that has verbs, once.
    pub(super) fn cm_ports(&self) -> Rc<[PortId]> {
        let others = self.0[1..].iter().filter(|adapter| adapter.node != self.0[0].node);
        self.0[..1].iter().chain(others).filter(|it| it.has_verbs).map(|it| it.ports[0]).collect()
    }

    /// By the number of `umadN` and `issmN`.
    pub(super) fn ports(&self) -> impl Iterator<Item = (&Adapter, PortId)> {
        self.0.iter().flat_map(|adapter| adapter.ports.iter().map(move |&port| (adapter, port)))
    }
}
