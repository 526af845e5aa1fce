//! Cuts the caller's bytes into tables.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::Limits;
use super::agents::{Agent, Agents};
use super::blocks::Block;
use super::counters::Counts;
use super::rmpp::Transfer;
use super::slot::{Slot, Slots};
use crate::driver::{Completions, ReceiveBuffer};
use crate::slots::{Link, Timer};

record! {
    /// The timer heap and the TID index share a table, which saves cutting another.
    pub(super) struct Entry {
        pub timer: Timer,
        pub bucket: Link,
    }
}

/// How many records each table has, in the order in which they lie. The counters follow the entries.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    agents: u32,
    slots: u32,
    entries: u32,
    /// One for each slot, or none.
    transfers: u32,
    blocks: u32,
    buffers: u32,
    /// Where the buffers begin.
    inbox: usize,
}

pub(super) struct Tables<'a> {
    pub counts: &'a mut Counts,
    pub agents: &'a mut Agents,
    pub slots: &'a mut Slots,
    pub entries: &'a mut [Entry],
    /// RMPP's tables, which it cuts when it needs them.
    pub rest: &'a mut [u8],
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

const fn bytes_for<T>(count: u32) -> u64 {
    (count as u64).wrapping_mul(size_of::<T>() as u64)
}

impl Layout {
    pub(super) const fn of(limits: Limits) -> Self {
        // No limit is above 2^24, so nothing wraps.
        let timers = limits.sends.wrapping_add(limits.transfer_places());
        // One more is kept for the reply to a local SMP.
        let slots =
            timers.wrapping_add(limits.receives).wrapping_add(limits.replies).wrapping_add(1);
        // A small port gives up batching to stay small.
        let batch = if slots < 32 { 1 } else { Completions::MAX };
        let mut layout = Self {
            agents: limits.agents,
            slots,
            entries: timers.wrapping_mul(if timers < 1024 { 2 } else { 4 }),
            buffers: batch as u32,
            transfers: if limits.blocks == 0 { 0 } else { slots },
            blocks: limits.blocks,
            inbox: 0,
        };
        let len = bytes_for::<Counts>(1)
            .wrapping_add((Agents::HEADER_LEN + Slots::HEADER_LEN) as u64)
            .wrapping_add(bytes_for::<Agent>(layout.agents))
            .wrapping_add(bytes_for::<Slot>(layout.slots))
            .wrapping_add(bytes_for::<Entry>(layout.entries))
            .wrapping_add(bytes_for::<Transfer>(layout.transfers))
            .wrapping_add(bytes_for::<Block>(layout.blocks));
        layout.inbox = if len > usize::MAX as u64 { usize::MAX } else { len as usize };
        layout
    }

    pub(super) const fn len(self) -> usize {
        self.inbox.saturating_add(bytes_for::<ReceiveBuffer>(self.buffers) as usize)
    }

    /// The bytes of the tables, and the buffers into which the driver puts one batch of MADs.
    #[inline]
    pub(super) fn cut_inbox<'a>(
        &self,
        bytes: &'a mut [u8],
    ) -> Option<(&'a mut [u8], &'a mut [ReceiveBuffer])> {
        let (tables, mut rest) = bytes.split_at_mut_checked(self.inbox)?;
        Some((tables, take(&mut rest, self.buffers)?))
    }

    #[inline]
    pub(super) fn cut<'a>(&self, bytes: &'a mut [u8]) -> Option<Tables<'a>> {
        let (agents, mut rest) = self.cut_agents(bytes)?;
        let (slots, entries) = (take(&mut rest, self.slots)?, take(&mut rest, self.entries)?);
        let (counts, rest) = Counts::mut_from_prefix(rest).ok()?;
        Some(Tables { counts, agents, slots, entries, rest })
    }

    /// The agents, and the bytes that begin with the slots.
    #[inline]
    pub(super) fn cut_agents<'a>(
        &self,
        mut bytes: &'a mut [u8],
    ) -> Option<(&'a mut Agents, &'a mut [u8])> {
        Some((take(&mut bytes, self.agents)?, bytes))
    }

    #[inline]
    pub(super) fn cut_slots<'a>(&self, mut rest: &'a mut [u8]) -> Option<&'a mut Slots> {
        take(&mut rest, self.slots)
    }

    pub(super) fn cut_rest<'a>(
        limits: &Limits,
        mut rest: &'a mut [u8],
    ) -> Option<(&'a mut [Transfer], &'a mut [Block])> {
        let layout = Self::of(*limits);
        Some((take(&mut rest, layout.transfers)?, take(&mut rest, layout.blocks)?))
    }

    /// For calls that change nothing.
    pub(super) fn view<'a>(&self, bytes: &'a [u8]) -> Option<(&'a Counts, &'a Agents, &'a Slots)> {
        let (agents, rest) =
            Agents::ref_from_prefix_with_elems(bytes, self.agents as usize).ok()?;
        let (slots, rest) = Slots::ref_from_prefix_with_elems(rest, self.slots as usize).ok()?;
        let (_, rest) = <[Entry]>::ref_from_prefix_with_elems(rest, self.entries as usize).ok()?;
        let (counts, _) = Counts::ref_from_prefix(rest).ok()?;
        Some((counts, agents, slots))
    }
}
