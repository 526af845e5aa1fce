//! Finds nodes by name, description or GUID without a walk over all of them.

use std::collections::HashMap;

use mad_core::wire::Guid;

use super::node::Node;

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    /// The names that an ibsim file gave.
    pub(super) by_name: HashMap<Vec<u8>, usize>,
    pub(super) by_description: HashMap<Vec<u8>, Vec<usize>>,
    /// Node and port GUIDs. No two nodes share one.
    pub(super) by_guid: HashMap<Guid, usize>,
}

impl Index {
    pub(super) fn new(nodes: &[Node], names: &[(Vec<u8>, usize)]) -> Self {
        let mut new = Self { by_name: names.iter().cloned().collect(), ..Self::default() };
        for (index, node) in nodes.iter().enumerate() {
            new.by_description.entry(node.description().text().into()).or_default().push(index);
            new.by_guid.extend(node.guids().map(|guid| (guid, index)));
        }
        new
    }
}
