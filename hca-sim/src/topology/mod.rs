//! What a fabric is made of: its nodes, their ports and the cables between them.
//!
//! A [`Topology`] is generated, or assembled with a [`Builder`].

mod builder;
mod compare;
mod error;
mod fat_tree;
mod find;
mod limits;
mod node;
mod rate;
mod text;

pub use builder::Builder;
pub use error::{TopologyError, Warning};
pub use find::FindError;
pub use node::{Link, Node, NodePort, PortId};
pub use rate::{LinkRate, LinkSpeed, LinkWidth};

/// Nodes and the links between them. No two nodes share a GUID, and every link has two ends.
///
/// Two topologies are equal when they have the same nodes in the same order, LIDs and links
/// included. Warnings and ibsim's names do not count. See also [`Topology::differences`].
#[derive(Clone, Debug)]
pub struct Topology {
    nodes: Vec<Node>,
    /// The names that an ibsim file gave, each with the index of its node.
    names: Vec<(Vec<u8>, usize)>,
    warnings: Vec<Warning>,
}

impl Topology {
    /// Starts an empty topology.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The nodes, in the order in which they were read or added.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Every link once, ordered by its lower end.
    pub fn links(&self) -> impl Iterator<Item = Link> {
        self.nodes.iter().enumerate().flat_map(|(index, node)| {
            node.cables().filter_map(move |(number, cable)| {
                let near = PortId::new(index, number);
                (near < cable.peer).then_some(Link { ends: [near, cable.peer], rate: cable.rate })
            })
        })
    }

    /// What was doubtful in the input, but did not stop it from loading.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        self.nodes == other.nodes
    }
}

impl Eq for Topology {}
