//! Cuts the caller's bytes into tables.

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use super::Limits;
use super::agents::{Agent, Agents};
use super::blocks::Block;
use super::counters::Counts;
use super::rmpp::Transfer;
use super::slot::{Slot, Slots};
use crate::driver::Completions;
use crate::slots::{Link, Timer};

pub(super) type Buffer = [u8; Completions::BUFFER_LEN];

/// How many records each table has, in the order in which they lie after the counters.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    agents: u32,
    slots: u32,
    timers: u32,
    buckets: u32,
    buffers: u32,
    /// One for each slot, or none.
    transfers: u32,
    blocks: u32,
}

pub(super) struct Tables<'a> {
    pub counts: &'a mut Counts,
    pub agents: &'a mut Agents,
    pub slots: &'a mut Slots,
    pub timers: &'a mut [Timer],
    pub buckets: &'a mut [Link],
    /// Where the driver puts one batch of received MADs.
    pub inbox: &'a mut [Buffer],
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
        Self {
            agents: limits.agents,
            slots,
            timers,
            buckets: timers.wrapping_mul(2),
            buffers: batch as u32,
            transfers: if limits.blocks == 0 { 0 } else { slots },
            blocks: limits.blocks,
        }
    }

    pub(super) const fn len(self) -> usize {
        let len = ((size_of::<Counts>() + Agents::HEADER_LEN + Slots::HEADER_LEN) as u64)
            .wrapping_add(bytes_for::<Agent>(self.agents))
            .wrapping_add(bytes_for::<Slot>(self.slots))
            .wrapping_add(bytes_for::<Timer>(self.timers))
            .wrapping_add(bytes_for::<Link>(self.buckets))
            .wrapping_add(bytes_for::<Buffer>(self.buffers))
            .wrapping_add(bytes_for::<Transfer>(self.transfers))
            .wrapping_add(bytes_for::<Block>(self.blocks));
        if len > usize::MAX as u64 { usize::MAX } else { len as usize }
    }

    #[inline]
    pub(super) fn cut<'a>(&self, bytes: &'a mut [u8]) -> Option<Tables<'a>> {
        let (counts, mut rest) = Counts::mut_from_prefix(bytes).ok()?;
        Some(Tables {
            counts,
            agents: take(&mut rest, self.agents)?,
            slots: take(&mut rest, self.slots)?,
            timers: take(&mut rest, self.timers)?,
            buckets: take(&mut rest, self.buckets)?,
            inbox: take(&mut rest, self.buffers)?,
            rest,
        })
    }

    /// All that taking an event needs.
    #[inline]
    pub(super) fn cut_front<'a>(
        &self,
        bytes: &'a mut [u8],
    ) -> Option<(&'a mut Agents, &'a mut Slots)> {
        let mut rest = bytes.get_mut(size_of::<Counts>()..)?;
        Some((take(&mut rest, self.agents)?, take(&mut rest, self.slots)?))
    }

    pub(super) fn cut_rest<'a>(
        &self,
        mut rest: &'a mut [u8],
    ) -> Option<(&'a mut [Transfer], &'a mut [Block])> {
        Some((take(&mut rest, self.transfers)?, take(&mut rest, self.blocks)?))
    }

    /// For calls that change nothing.
    pub(super) fn view<'a>(&self, bytes: &'a [u8]) -> Option<(&'a Counts, &'a Agents, &'a Slots)> {
        let (counts, rest) = Counts::ref_from_prefix(bytes).ok()?;
        let (agents, rest) = Agents::ref_from_prefix_with_elems(rest, self.agents as usize).ok()?;
        let (slots, _) = Slots::ref_from_prefix_with_elems(rest, self.slots as usize).ok()?;
        Some((counts, agents, slots))
    }
}
