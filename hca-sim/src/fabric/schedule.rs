//! The one queue of things that are going to happen.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use mad_core::Instant;

use crate::Packet;
use crate::chip::LinkChange;
use crate::topology::PortId;

pub(super) enum Happening {
    /// A packet reaches the end of a cable, unless the link has gone down since `link_epoch`.
    Arrival {
        at: PortId,
        link_epoch: u32,
        packet: Packet,
    },
    /// A packet comes back into the end port that sent it.
    Loopback {
        at: PortId,
        packet: Packet,
    },
    /// A packet that was held back for reordering has waited long enough.
    Release(PortId),
    Link(PortId, LinkChange),
    Wake(usize),
}

struct Entry {
    /// Things at one instant happen in the order in which they were scheduled.
    order: (Instant, u64),
    happening: Happening,
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order.cmp(&self.order)
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub(super) struct Schedule {
    entries: BinaryHeap<Entry>,
    sequence: u64,
}

impl Schedule {
    pub(super) fn add(&mut self, at: Instant, happening: Happening) {
        self.sequence += 1;
        self.entries.push(Entry { order: (at, self.sequence), happening });
    }

    pub(super) fn next_time(&self) -> Option<Instant> {
        self.entries.peek().map(|entry| entry.order.0)
    }

    /// The next happening, if it is no later than `limit`.
    pub(super) fn take(&mut self, limit: Instant) -> Option<(Instant, Happening)> {
        self.entries.peek().filter(|entry| entry.order.0 <= limit)?;
        self.entries.pop().map(|entry| (entry.order.0, entry.happening))
    }
}
