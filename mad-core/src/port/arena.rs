//! Cuts the caller's bytes into tables.

use core::ops::{Index, IndexMut};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Limits;
use super::counters::Counts;
use super::records::{Agent, Bucket, Slot, Timer};
use super::rmpp::Transfer;
use super::rmpp::blocks::Block;
use crate::driver::Completions;

/// The most completions taken from the driver in one call.
pub(super) const POLL_BATCH: usize = 8;

/// Records by index. Indexing cannot panic: each table has one spare record, which takes any
/// access out of range. Only a bug makes one, and a debug build stops at it.
pub(super) struct Table<'a, T> {
    spare: &'a mut T,
    records: &'a mut [T],
}

impl<'a, T: FromBytes + IntoBytes + KnownLayout + Immutable> Table<'a, T> {
    #[inline(always)]
    fn cut(bytes: &'a mut [u8], count: u32) -> Option<(Self, &'a mut [u8])> {
        let (spare, rest) = T::mut_from_prefix(bytes).ok()?;
        let (records, rest) = <[T]>::mut_from_prefix_with_elems(rest, count as usize).ok()?;
        Some((Self { spare, records }, rest))
    }

    const fn bytes_for(count: u32) -> usize {
        (count as usize).saturating_add(1).saturating_mul(size_of::<T>())
    }
}

impl<T: Copy> Table<'_, T> {
    pub(super) fn len(&self) -> u32 {
        self.records.len() as u32
    }

    /// For an index that comes from outside.
    pub(super) fn lookup(&self, index: u32) -> Option<&T> {
        self.records.get(index as usize)
    }

    pub(super) fn iter(&self) -> core::slice::Iter<'_, T> {
        self.records.iter()
    }

    pub(super) fn iter_mut(&mut self) -> core::slice::IterMut<'_, T> {
        self.records.iter_mut()
    }

    pub(super) fn copy_from(&mut self, other: &Table<'_, T>, count: u32) {
        for (new, old) in self.iter_mut().zip(other.iter()).take(count as usize) {
            *new = *old;
        }
    }
}

impl<T> Index<u32> for Table<'_, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        debug_assert!((index as usize) < self.records.len());
        self.records.get(index as usize).unwrap_or(self.spare)
    }
}

impl<T> IndexMut<u32> for Table<'_, T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        debug_assert!((index as usize) < self.records.len());
        self.records.get_mut(index as usize).unwrap_or(self.spare)
    }
}

/// How many records each table has, in the order in which they lie after the counters.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    agents: u32,
    timers: u32,
    buckets: u32,
    inbox: u32,
    slots: u32,
    /// One for each slot, or none.
    transfers: u32,
    blocks: u32,
}

pub(super) struct Tables<'a> {
    pub counts: &'a mut Counts,
    pub agents: Table<'a, Agent>,
    pub timers: Table<'a, Timer>,
    pub buckets: Table<'a, Bucket>,
    /// Where the driver puts one batch of received MADs.
    pub inbox: &'a mut [u8],
    pub slots: Table<'a, Slot>,
    pub transfers: Table<'a, Transfer>,
    pub blocks: Table<'a, Block>,
}

impl Layout {
    pub(super) const fn of(limits: Limits) -> Self {
        let timed = limits.sends.saturating_add(limits.transfer_places());
        // One more is kept for the reply to a local SMP.
        let replies = limits.replies.saturating_add(1);
        let slots = timed.saturating_add(limits.receives).saturating_add(replies);
        // A small port gives up batching to stay small.
        let batch = if slots < 32 { 1 } else { POLL_BATCH };
        Self {
            agents: limits.agents,
            timers: timed,
            buckets: timed.next_power_of_two(),
            inbox: batch.saturating_mul(Completions::BUFFER_LEN) as u32,
            slots,
            transfers: if limits.blocks == 0 { 0 } else { slots },
            blocks: limits.blocks,
        }
    }

    pub(super) const fn len(self) -> usize {
        size_of::<Counts>()
            .saturating_add(Table::<Agent>::bytes_for(self.agents))
            .saturating_add(Table::<Timer>::bytes_for(self.timers))
            .saturating_add(Table::<Bucket>::bytes_for(self.buckets))
            .saturating_add(self.inbox as usize)
            .saturating_add(Table::<Slot>::bytes_for(self.slots))
            .saturating_add(Table::<Transfer>::bytes_for(self.transfers))
            .saturating_add(Table::<Block>::bytes_for(self.blocks))
    }

    #[inline(always)]
    pub(super) fn cut(self, bytes: &mut [u8]) -> Option<Tables<'_>> {
        let (counts, rest) = Counts::mut_from_prefix(bytes).ok()?;
        let (agents, rest) = Table::cut(rest, self.agents)?;
        let (timers, rest) = Table::cut(rest, self.timers)?;
        let (buckets, rest) = Table::cut(rest, self.buckets)?;
        let (inbox, rest) = rest.split_at_mut_checked(self.inbox as usize)?;
        let (slots, rest) = Table::cut(rest, self.slots)?;
        let (transfers, rest) = Table::cut(rest, self.transfers)?;
        let (blocks, _) = Table::cut(rest, self.blocks)?;
        Some(Tables { counts, agents, timers, buckets, inbox, slots, transfers, blocks })
    }

    /// The counters and the agents, for calls that change nothing.
    pub(super) fn view(self, bytes: &[u8]) -> Option<(&Counts, &[Agent])> {
        let (counts, rest) = Counts::ref_from_prefix(bytes).ok()?;
        let (_spare, rest) = Agent::ref_from_prefix(rest).ok()?;
        let (agents, _) = <[Agent]>::ref_from_prefix_with_elems(rest, self.agents as usize).ok()?;
        Some((counts, agents))
    }
}
