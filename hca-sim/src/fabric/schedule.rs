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

/// The heap moves its entries about, so they only point to the happenings.
struct Entry {
    /// The time above a sequence number, so that things at one instant happen in the order in which
    /// they were scheduled. As one number they compare without a branch.
    order: u128,
    place: usize,
}

impl Entry {
    fn time(&self) -> Instant {
        Instant::from_nanos((self.order >> u64::BITS) as u64)
    }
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

    /// The one comparison that the heap makes.
    fn le(&self, other: &Self) -> bool {
        other.order <= self.order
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
    places: Vec<Option<Happening>>,
    free_places: Vec<usize>,
    sequence: u64,
}

impl Schedule {
    #[inline]
    pub(super) fn add(&mut self, at: Instant, happening: Happening) {
        let place = self.free_places.pop().unwrap_or_else(|| {
            self.places.push(None);
            self.places.len() - 1
        });
        self.places[place] = Some(happening);
        self.sequence += 1;
        let order = u128::from(at.as_nanos()) << u64::BITS | u128::from(self.sequence);
        self.entries.push(Entry { order, place });
    }

    pub(super) fn next_time(&self) -> Option<Instant> {
        self.entries.peek().map(Entry::time)
    }

    /// The next happening, if it is no later than `limit`.
    #[inline]
    pub(super) fn take(&mut self, limit: Instant) -> Option<(Instant, Happening)> {
        self.entries.peek().filter(|entry| entry.time() <= limit)?;
        let entry = self.entries.pop()?;
        self.free_places.push(entry.place);
        Some((entry.time(), self.places[entry.place].take()?))
    }
}
