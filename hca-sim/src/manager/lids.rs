//! Gives each end port its LIDs.

use std::collections::BTreeMap;
use std::ops::Range;

use mad_core::wire::{Guid, Lid};

use crate::discovery::survey::Survey;
use crate::topology::PortId;

const UNICAST_END: usize = Lid::LAST_UNICAST.get() as usize + 1;

/// A base LID and an LMC.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LidRange {
    pub(super) base: Lid,
    pub(super) lmc: u8,
}

impl LidRange {
    pub(super) fn numbers(self) -> Range<usize> {
        let base = usize::from(self.base.get());
        base..base + (1 << self.lmc)
    }
}

/// The LIDs that have been given out. A port that is away keeps its own for when it comes back.
#[derive(Default)]
pub(super) struct LidBook {
    by_guid: BTreeMap<Guid, LidRange>,
}

impl LidBook {
    /// Changes the base LID that a port gets at the next sweep.
    pub(super) fn reassign(&mut self, guid: Guid, base: Lid) -> Result<(), String> {
        let old = self.by_guid.get(&guid).ok_or("the subnet manager has never seen that port")?;
        let new = LidRange { base, ..*old };
        let lids = new.numbers();
        if !base.is_unicast() || !lids.start.is_multiple_of(lids.len()) {
            return Err(format!("{base} is not a unicast base LID for an LMC of {}", new.lmc));
        }
        let overlaps =
            |other: &LidRange| other.numbers().start < lids.end && lids.start < other.numbers().end;
        match self.by_guid.iter().find(|(owner, range)| **owner != guid && overlaps(range)) {
            Some((owner, _)) => return Err(format!("LID {base} belongs to port {owner}")),
            None => self.by_guid.insert(guid, new),
        };
        Ok(())
    }

    /// The LIDs of every end port that the survey reached.
    ///
    /// A port that is new to the book keeps the LIDs that it has, if they are valid and free.
    pub(super) fn assign(&mut self, survey: &Survey) -> Result<Vec<(PortId, LidRange)>, String> {
        let end_ports: Vec<_> =
            survey.ports().filter_map(|(id, port)| Some((id, port.guid()?, port.info?))).collect();
        let mut is_taken = vec![false; UNICAST_END];
        is_taken[0] = true;
        self.by_guid.values().for_each(|range| is_taken[range.numbers()].fill(true));

        for (_, guid, info) in &end_ports {
            let range = LidRange { base: info.lid(), lmc: info.lmc() };
            // A misaligned base would own LIDs below itself, so it keeps only itself.
            let is_aligned = range.numbers().start.is_multiple_of(range.numbers().len());
            let range = if is_aligned { range } else { LidRange { lmc: 0, ..range } };
            if let Some(lids) = is_taken.get_mut(range.numbers())
                && !lids.contains(&true)
                && !self.by_guid.contains_key(guid)
            {
                lids.fill(true);
                self.by_guid.insert(*guid, range);
            }
        }

        let mut free = (0..UNICAST_END).filter(|&lid| !is_taken[lid]);
        let mut assigned = Vec::with_capacity(end_ports.len());
        for &(id, guid, _) in &end_ports {
            let range = match self.by_guid.get(&guid) {
                Some(&range) => range,
                None => {
                    let lid = free.next().ok_or_else(|| {
                        format!(
                            "the subnet has {} end ports, and its 49,151 LIDs have run out",
                            end_ports.len()
                        )
                    })?;
                    LidRange { base: Lid::new(lid as u16), lmc: 0 }
                }
            };
            self.by_guid.insert(guid, range);
            assigned.push((id, range));
        }
        Ok(assigned)
    }
}
