//! The simulation's event queue.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};

use mad_core::Instant;

use crate::device::chip::LinkChange;
use crate::packet::Packet;
use crate::topology::PortId;

/// Longer than a MAD takes across an idle cable, and shorter than any timer (policy).
const SOON_NANOS: u64 = 2000;
/// Where sums of time saturate.
const NEVER: Instant = Instant::from_nanos(u64::MAX);

pub(super) enum SimEvent {
    /// A packet reaches the end of a cable, unless the link has gone down since `link_epoch`.
    Arrival {
        at: PortId,
        link_epoch: u32,
        packet: Packet,
    },
    /// A packet that a port has accepted, or has sent to itself, reaches the node's device.
    Delivery {
        at: PortId,
        packet: Packet,
    },
    /// A packet that was held back for reordering has waited long enough.
    Release(PortId),
    Link(PortId, LinkChange),
    Flap(PortId),
    /// The background traffic that this port sends is to be counted.
    Traffic(PortId),
    Wake(usize),
}

struct Entry {
    at: Instant,
    /// Events of one instant are handled in the order in which they were scheduled.
    sequence: u64,
    event: SimEvent,
}

impl Entry {
    /// As one number, entries compare without a branch.
    fn order(&self) -> u128 {
        u128::from(self.at.as_nanos()) << u64::BITS | u128::from(self.sequence)
    }
}

/// The earliest is the greatest, which a heap gives first.
impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order().cmp(&self.order())
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }

    /// The one comparison that the heap makes.
    fn le(&self, other: &Self) -> bool {
        other.order() <= self.order()
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.order() == other.order()
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub(super) struct Schedule {
    /// What is due soon and came in order, as most hops do. It needs no sorting.
    fifo: VecDeque<Entry>,
    heap: BinaryHeap<Entry>,
    /// The time of the last event that was taken.
    present: Instant,
    sequence: u64,
}

impl Schedule {
    #[inline(always)]
    pub(super) fn add(&mut self, at: Instant, event: SimEvent) {
        self.sequence += 1;
        let entry = Entry { at, sequence: self.sequence, event };
        // A distant event at the back of the FIFO would send all later ones to the heap.
        let is_soon = at.as_nanos().saturating_sub(self.present.as_nanos()) <= SOON_NANOS;
        if is_soon && self.fifo.back().is_none_or(|last| last.at <= at) {
            self.fifo.push_back(entry);
        } else if at != NEVER {
            self.heap.push(entry);
        }
    }

    #[inline]
    pub(super) fn next_time(&self) -> Option<Instant> {
        match (self.fifo.front(), self.heap.peek()) {
            (Some(first), Some(other)) => Some(first.at.min(other.at)),
            (first, other) => Some(first.or(other)?.at),
        }
    }

    /// The next event, if it is no later than `limit`.
    #[inline]
    pub(super) fn take(&mut self, limit: Instant) -> Option<(Instant, SimEvent)> {
        let entry = match (self.fifo.front(), self.heap.peek()) {
            (Some(first), other)
                if first.at <= limit && other.is_none_or(|other| other <= first) =>
            {
                self.fifo.pop_front()?
            }
            (_, Some(other)) if other.at <= limit => self.heap.pop()?,
            _ => return None,
        };
        self.present = entry.at;
        Some((entry.at, entry.event))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand_xoshiro::SplitMix64;
    use rand_xoshiro::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn things_happen_by_time_and_then_in_the_order_of_their_scheduling() {
        let mut random = SplitMix64::seed_from_u64(1);
        // Coarse, so that many times are equal.
        let mut after = |now: Instant| {
            Instant::from_nanos(now.as_nanos() + random.next_u64() % 8 * SOON_NANOS / 4)
        };
        let (mut schedule, mut sorted) = (Schedule::default(), BTreeSet::new());
        let mut now = Instant::ZERO;
        for number in 0..10_000 {
            let at = after(now);
            schedule.add(at, SimEvent::Wake(number));
            sorted.insert((at, number));
            if number % 4 != 0 {
                continue;
            }
            now = after(now);
            while let Some((at, SimEvent::Wake(taken))) = schedule.take(now) {
                assert!(at <= now);
                assert_eq!(Some((at, taken)), sorted.pop_first());
            }
            assert_eq!(schedule.next_time(), sorted.first().map(|&(at, _)| at));
            assert!(schedule.next_time().is_none_or(|next| next > now));
        }
    }
}
