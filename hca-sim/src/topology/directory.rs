//! Which nodes have a name, a description or a GUID, without a walk over all of them.

use mad_core::wire::Guid;

use super::Topology;

/// Sorted lists of indices, which cost far less memory than maps of the keys would.
#[derive(Clone, Debug)]
pub(super) struct Directory {
    /// Into the topology's names.
    by_name: Vec<usize>,
    /// Into its nodes.
    by_description: Vec<usize>,
    /// Node and port GUIDs. No two nodes share one.
    by_guid: Vec<(Guid, usize)>,
}

fn sorted_by<'a>(count: usize, key: impl Fn(usize) -> &'a [u8]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..count).collect();
    indices.sort_by_key(|&index| key(index));
    indices
}

fn matches<'a, 'b>(
    sorted: &'a [usize],
    wanted: &[u8],
    key: impl Fn(usize) -> &'b [u8],
) -> &'a [usize] {
    let rest = &sorted[sorted.partition_point(|&index| key(index) < wanted)..];
    &rest[..rest.partition_point(|&index| key(index) == wanted)]
}

impl Topology {
    fn directory(&self) -> &Directory {
        self.directory.get_or_init(|| {
            let mut by_guid = Vec::new();
            for (index, node) in self.nodes.iter().enumerate() {
                by_guid.push((node.guid(), index));
                by_guid.extend(node.end_ports().map(|(_, port)| (port.guid(), index)));
            }
            by_guid.sort_unstable();
            Directory {
                by_name: sorted_by(self.names.len(), |index| &self.names[index].0),
                by_description: sorted_by(self.nodes.len(), |index| self.description_of(index)),
                by_guid,
            }
        })
    }

    fn description_of(&self, node: usize) -> &[u8] {
        self.nodes[node].description().text()
    }

    /// The node that an ibsim file gave this name.
    pub(super) fn named(&self, name: &[u8]) -> Option<usize> {
        let found = matches(&self.directory().by_name, name, |index| &self.names[index].0);
        found.first().map(|&index| self.names[index].1)
    }

    /// In the order of the nodes.
    pub(super) fn described_as(&self, text: &[u8]) -> &[usize] {
        matches(&self.directory().by_description, text, |index| self.description_of(index))
    }

    pub(super) fn owner_of(&self, guid: Guid) -> Option<usize> {
        let by_guid = &self.directory().by_guid;
        by_guid.binary_search_by_key(&guid, |&(known, _)| known).ok().map(|at| by_guid[at].1)
    }
}
