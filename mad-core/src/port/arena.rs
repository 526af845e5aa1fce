//! Cuts the caller's bytes into tables.

use core::ops::{Index, IndexMut};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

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
///
/// With `USES_SPARE`, the spare also serves as the last record.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(super) struct Table<T: Unaligned, const USES_SPARE: bool = false> {
    spare: T,
    records: [T],
}

/// A slot is too large for a small port to waste one.
pub(super) type Slots = Table<Slot, true>;

impl<T: Unaligned, const USES_SPARE: bool> Table<T, USES_SPARE> {
    /// `count` leaves out the spare.
    const fn bytes_for(count: u32) -> u64 {
        (count as u64).wrapping_add(1).wrapping_mul(size_of::<T>() as u64)
    }

    pub(super) fn len(&self) -> u32 {
        (self.records.len() as u32).wrapping_add(USES_SPARE.into())
    }

    pub(super) fn copy_from(&mut self, other: &Self, count: u32)
    where
        T: Copy,
    {
        (0..count).for_each(|index| self[index] = other[index]);
    }
}

impl<T: Unaligned> Table<T> {
    /// For an index that comes from outside.
    #[inline]
    pub(super) fn lookup(&self, index: u32) -> Option<&T> {
        self.records.get(index as usize)
    }

    pub(super) fn iter(&self) -> core::slice::Iter<'_, T> {
        self.records.iter()
    }

    pub(super) fn iter_mut(&mut self) -> core::slice::IterMut<'_, T> {
        self.records.iter_mut()
    }
}

impl<T: Unaligned, const USES_SPARE: bool> Index<u32> for Table<T, USES_SPARE> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        debug_assert!(index < self.len());
        self.records.get(index as usize).unwrap_or(&self.spare)
    }
}

impl<T: Unaligned, const USES_SPARE: bool> IndexMut<u32> for Table<T, USES_SPARE> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        debug_assert!(index < self.len());
        self.records.get_mut(index as usize).unwrap_or(&mut self.spare)
    }
}

/// Takes a table from the front of some bytes.
#[inline]
fn take<'a, T>(rest: &mut &'a mut [u8], count: u32) -> Option<&'a mut T>
where
    T: FromBytes + IntoBytes + KnownLayout<PointerMetadata = usize> + ?Sized,
{
    let (table, after) =
        T::mut_from_prefix_with_elems(core::mem::take(rest), count as usize).ok()?;
    *rest = after;
    Some(table)
}

/// How many records each table has besides its spare, in the order in which they lie after the counters.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    agents: u32,
    timers: u32,
    buckets: u32,
    slots: u32,
    /// One for each slot, or none.
    transfers: u32,
    blocks: u32,
}

pub(super) struct Tables<'a> {
    pub counts: &'a mut Counts,
    pub agents: &'a mut Table<Agent>,
    pub timers: &'a mut Table<Timer>,
    pub buckets: &'a mut Table<Bucket>,
    pub slots: &'a mut Slots,
    pub transfers: &'a mut Table<Transfer>,
    pub blocks: &'a mut Table<Block>,
    /// Where the driver puts one batch of received MADs: all that is left.
    pub inbox: &'a mut [u8],
}

impl Layout {
    pub(super) const fn of(limits: Limits) -> Self {
        // No limit is above 2^24, so nothing wraps.
        let timed = limits.sends.wrapping_add(limits.transfer_places());
        // With the spare there is one more, which is kept for the reply to a local SMP.
        let slots = timed.wrapping_add(limits.receives).wrapping_add(limits.replies);
        Self {
            agents: limits.agents,
            timers: timed,
            buckets: timed.next_power_of_two(),
            slots,
            transfers: if limits.blocks == 0 { 0 } else { slots.wrapping_add(1) },
            blocks: limits.blocks,
        }
    }

    pub(super) const fn len(self) -> usize {
        // A small port gives up batching to stay small.
        let batch = if self.slots < 31 { 1 } else { POLL_BATCH };
        let len = (size_of::<Counts>() as u64)
            .wrapping_add(Table::<Agent>::bytes_for(self.agents))
            .wrapping_add(Table::<Timer>::bytes_for(self.timers))
            .wrapping_add(Table::<Bucket>::bytes_for(self.buckets))
            .wrapping_add(Slots::bytes_for(self.slots))
            .wrapping_add(Table::<Transfer>::bytes_for(self.transfers))
            .wrapping_add(Table::<Block>::bytes_for(self.blocks))
            .wrapping_add(batch.wrapping_mul(Completions::BUFFER_LEN) as u64);
        if len > usize::MAX as u64 { usize::MAX } else { len as usize }
    }

    #[inline]
    pub(super) fn cut<'a>(&self, bytes: &'a mut [u8]) -> Option<Tables<'a>> {
        let (counts, mut rest) = Counts::mut_from_prefix(bytes).ok()?;
        Some(Tables {
            counts,
            agents: take(&mut rest, self.agents)?,
            timers: take(&mut rest, self.timers)?,
            buckets: take(&mut rest, self.buckets)?,
            slots: take(&mut rest, self.slots)?,
            transfers: take(&mut rest, self.transfers)?,
            blocks: take(&mut rest, self.blocks)?,
            inbox: rest,
        })
    }

    /// The counters and the agents, for calls that change nothing.
    #[inline]
    pub(super) fn view<'a>(&self, bytes: &'a [u8]) -> Option<(&'a Counts, &'a Table<Agent>)> {
        let (counts, rest) = Counts::ref_from_prefix(bytes).ok()?;
        let (agents, _) = Table::ref_from_prefix_with_elems(rest, self.agents as usize).ok()?;
        Some((counts, agents))
    }
}
