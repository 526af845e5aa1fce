//! A value for each port, found without hashing.

use std::ops::{Index, IndexMut};

use super::PortId;

/// Indexed by ports that are known to exist.
#[derive(Clone, Debug, Default)]
pub(super) struct PortTable<T> {
    /// Where each node's port 0 is in `values`.
    starts: Vec<usize>,
    values: Vec<T>,
}

impl<T: Clone + Default> PortTable<T> {
    pub(super) fn add_node(&mut self, port_count: u8) {
        self.starts.push(self.values.len());
        self.values.resize(self.values.len() + usize::from(port_count) + 1, T::default());
    }
}

impl<T> Index<PortId> for PortTable<T> {
    type Output = T;

    fn index(&self, port: PortId) -> &T {
        &self.values[self.starts[port.node()] + usize::from(port.number())]
    }
}

impl<T> IndexMut<PortId> for PortTable<T> {
    fn index_mut(&mut self, port: PortId) -> &mut T {
        &mut self.values[self.starts[port.node()] + usize::from(port.number())]
    }
}
