//! Finds the node that a person means.

use std::fmt;

use mad_core::wire::Guid;

use super::index::Index;
use super::node::parse_id;
use super::text::{excerpt, hexadecimal};
use super::{Node, Topology};

/// Policy: how many candidates an error lists.
const CANDIDATES: usize = 5;

/// A name that fits no node, or several. It prints with a few candidates.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct FindError {
    message: String,
}

/// The message, since that is what `unwrap` and `?` show in a test.
impl fmt::Debug for FindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FindError {
    pub(crate) fn new(message: String) -> Self {
        Self { message }
    }
}

impl Topology {
    pub(super) fn index(&self) -> &Index {
        self.index.get_or_init(|| Index::new(&self.nodes, &self.names))
    }

    /// The index of the node with this id (`H-0002c9...`), ibsim name, description, or node or
    /// port GUID. They are tried in that order, and a GUID may lack its `0x` and leading zeros.
    ///
    /// # Errors
    ///
    /// If no node fits, or several have that description.
    pub fn find(&self, name: &str) -> Result<usize, FindError> {
        let bytes = name.as_bytes();
        let index = self.index();
        let owner_of = |guid| index.by_guid.get(&guid).copied();
        let with_id = parse_id(bytes).and_then(|(kind, guid)| {
            let is_it = |node: &Node| (node.kind(), node.guid()) == (kind, guid);
            owner_of(guid).filter(|&index| is_it(&self.nodes[index]))
        });
        let found = index.by_description.get(bytes).map_or(&[][..], Vec::as_slice);
        let only = with_id.or_else(|| index.by_name.get(bytes).copied()).or_else(|| match *found {
            [] => owner_of(parse_guid(name)?),
            [index] => Some(index),
            _ => None,
        });
        if let Some(index) = only {
            return Ok(index);
        }

        let shown = excerpt(bytes);
        let message = match found {
            [] => format!("no node is called \"{shown}\"; try {}", self.list(&self.nearest(name))),
            _ => format!(
                "{} nodes are called \"{shown}\"; use an id: {}",
                found.len(),
                self.list(found)
            ),
        };
        Err(FindError { message })
    }

    /// The nodes whose id or description holds the longest start of the name; all, if none does.
    fn nearest(&self, name: &str) -> Vec<usize> {
        let name = name.to_lowercase();
        let name = name.strip_prefix("0x").unwrap_or(&name).as_bytes();
        let similarity = |node: &Node| {
            let label = node.label().to_lowercase().into_bytes();
            let shared = |at: usize| label[at..].iter().zip(name).take_while(|(a, b)| a == b);
            (0..label.len()).map(|at| shared(at).count()).max()
        };
        let scores: Vec<_> = self.nodes.iter().map(similarity).collect();
        let best = scores.iter().max();
        (0..scores.len()).filter(|&index| Some(&scores[index]) == best).collect()
    }

    fn list(&self, indices: &[usize]) -> String {
        let labels: Vec<_> =
            indices.iter().take(CANDIDATES).map(|&index| self.nodes[index].label()).collect();
        match indices.len() - labels.len() {
            0 => labels.join(", "),
            more => format!("{} or one of {more} more", labels.join(", ")),
        }
    }
}

fn parse_guid(name: &str) -> Option<Guid> {
    let digits = name.strip_prefix("0x").or_else(|| name.strip_prefix("0X")).unwrap_or(name);
    // sysfs and ibv_devinfo group the digits with colons.
    hexadecimal(digits.replace(':', "").as_bytes()).map(Guid::new)
}
