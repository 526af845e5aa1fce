//! The topology itself.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::error::{Location, Warning};
use super::index::Index;
use super::node::{Link, Node, PortId};
use super::state::NodeState;

/// An ibsim console command from a `do` line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    pub(super) text: String,
    pub(super) location: Location,
}

impl Command {
    /// What follows the `do`, with a module's names and aliases spelt out. It may hold terminal codes.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Its file and line, for a message.
    pub fn location(&self) -> impl std::fmt::Display {
        &self.location
    }
}

/// Nodes and the links between them. No two nodes share a GUID, and every link has two ends.
///
/// Two topologies are equal when they have the same nodes in the same order, LIDs and links
/// included. Warnings, the origin, the state, ibsim's names and `do` lines do not count.
/// See also [`Topology::differences`].
///
/// ```
/// use hca_sim::topology::{Format, Topology};
///
/// let tree = Topology::fat_tree(40)?;
/// let mut dump = Vec::new();
/// tree.write(Format::Ibnetdiscover, &mut dump)?;
/// assert_eq!(Topology::read(&dump[..], "the dump")?, tree);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Topology {
    pub(super) nodes: Vec<Node>,
    pub(crate) origin: Option<PortId>,
    /// Whether the rates are those that a running fabric's links had, and not a design's.
    pub(crate) is_measured: bool,
    /// By node.
    pub(crate) state: BTreeMap<usize, NodeState>,
    /// The names that an ibsim file gave, each with the index of its node.
    pub(super) names: Vec<(Vec<u8>, usize)>,
    pub(super) commands: Vec<Command>,
    pub(super) files: Vec<PathBuf>,
    pub(super) warnings: Vec<Warning>,
    /// Made by the first search.
    pub(super) index: OnceLock<Index>,
}

impl Topology {
    /// The nodes, in the order in which they were read or added.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The end port from which it was discovered, if that is known.
    pub fn origin(&self) -> Option<PortId> {
        self.origin
    }

    /// Whether it has the tables and counters of a running fabric, with which a
    /// [`Fabric`](crate::Fabric) then starts. Only JSON keeps them.
    pub fn has_state(&self) -> bool {
        !self.state.is_empty()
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

    /// The files that it was read from, includes too.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The `do` lines, in the order in which they were read. The `hca-sim` program applies them; a
    /// [`Fabric`](crate::Fabric) does not.
    pub fn commands(&self) -> &[Command] {
        &self.commands
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        self.nodes == other.nodes
    }
}

impl Eq for Topology {}
