//! The switches' multicast tables: for each group, a tree of shortest ways to one member's switch.

use std::collections::{BTreeMap, BTreeSet};

use mad_core::wire::{Guid, Lid, MulticastForwardingTable};

use super::directory::Directory;
use crate::discovery::requests::Requests;
use crate::discovery::survey::Purpose;
use crate::topology::PortId;

pub(super) const FIRST_MLID: u16 = Lid::LAST_UNICAST.get() + 1;
const ENTRIES: usize = MulticastForwardingTable::ENTRIES;

pub(super) struct Member {
    pub(super) port: Guid,
    pub(super) receives: bool,
}

/// Blocks of masks, by the GUID of their switch's port 0 and the modifier that names them.
type Blocks = BTreeMap<(Guid, u32), [u16; ENTRIES]>;

#[derive(Default)]
pub(super) struct MulticastTables {
    written: Blocks,
    /// Those of `written` that a switch may have lost, or never got.
    doubted: BTreeSet<(Guid, u32)>,
}

impl MulticastTables {
    /// Has every block written again.
    pub(super) fn doubt(&mut self) {
        self.doubted = self.written.keys().copied().collect();
    }

    /// Queues the next Sets, and says whether there were any. Call it again when they have ended.
    ///
    /// Old branches go before new ones come, since parts of two trees can make a loop.
    pub(super) fn write(
        &mut self,
        directory: &Directory,
        groups: impl Iterator<Item = (Lid, Vec<Member>)>,
        requests: &mut Requests<Purpose>,
    ) -> bool {
        let mut wanted = Blocks::new();
        groups.for_each(|(mlid, members)| add_tree(directory, mlid, &members, &mut wanted));
        let (mut pruned, mut grown) = (Vec::new(), Vec::new());
        for &key in self.written.keys().chain(wanted.keys()).collect::<BTreeSet<_>>() {
            let switch = directory.with_guid(key.0);
            let Some(path) = switch.and_then(|port| directory.survey.path(port.id)) else {
                continue;
            };
            let (old, new) =
                (self.written.get(&key), wanted.get(&key).copied().unwrap_or_default());
            let shared = old.map(|old| std::array::from_fn(|entry| old[entry] & new[entry]));
            match shared {
                Some(shared) if Some(&shared) != old => pruned.push((key, path, shared)),
                _ if old != Some(&new) || self.doubted.contains(&key) => {
                    grown.push((key, path, new));
                }
                _ => {}
            }
        }
        let sets = if pruned.is_empty() { grown } else { pruned };
        for &(key, path, masks) in &sets {
            let block = MulticastForwardingTable::from_iter(masks);
            requests.set(path, key.1, &block, Purpose::Configure);
            self.written.insert(key, masks);
            self.doubted.remove(&key);
        }
        !sets.is_empty()
    }
}

fn add_tree(directory: &Directory, mlid: Lid, members: &[Member], blocks: &mut Blocks) {
    let (survey, offset) = (&directory.survey, usize::from(mlid.get() - FIRST_MLID));
    let (mut root, mut switches, mut exits) = (None, BTreeSet::new(), Vec::<PortId>::new());
    for member in members {
        let port = directory.with_guid(member.port);
        let Some(last_hop) = port.and_then(|port| survey.last_hop(port.id)) else { continue };
        exits.extend(member.receives.then_some(last_hop));
        let (root, mut switch) = (*root.get_or_insert(last_hop.node()), last_hop.node());
        while switches.insert(switch)
            && let Some(near) = directory.routes.trunk_towards(switch, root)
            && let Some(far) = survey.port(near).peer
        {
            exits.extend([near, far]);
            switch = far.node();
        }
    }
    // A block has the masks of 16 ports. All of a switch's are written, over an earlier manager's.
    let key = |switch: usize, position: u8| {
        let modifier = u32::from(position) << 28 | (offset / ENTRIES) as u32;
        (survey.nodes[switch].info.port_guid(), modifier)
    };
    for switch in switches {
        for position in 0..=survey.nodes[switch].info.port_count() / 16 {
            blocks.entry(key(switch, position)).or_default();
        }
    }
    for exit in exits {
        let masks = blocks.entry(key(exit.node(), exit.number() / 16)).or_default();
        masks[offset % ENTRIES] |= 1 << (exit.number() % 16);
    }
}
