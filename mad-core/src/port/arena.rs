//! Cuts the caller's bytes into tables.

use zerocopy::FromBytes;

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

/// How many records each table has, in the order in which they lie. The counters come first.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    agents: u32,
    slots: u32,
    entries: u32,
    /// Into which the driver puts one batch of MADs.
    buffers: u32,
    /// One for each slot, or none.
    transfers: u32,
    blocks: u32,
}

type Front<'a> = (&'a mut Counts, &'a mut Agents, &'a mut Slots);

pub(super) struct Tables<'a> {
    pub counts: &'a mut Counts,
    pub agents: &'a mut Agents,
    pub slots: &'a mut Slots,
    pub entries: &'a mut [Entry],
    pub inbox: &'a mut [ReceiveBuffer],
    /// RMPP's tables, which it cuts when it needs them.
    pub rest: &'a mut [u8],
}

/// A table from the front of some bytes, and the rest.
macro_rules! take {
    ($bytes:expr, $record:ty, $count:expr) => {{
        let len = size_of::<$record>().wrapping_mul($count as usize);
        let (table, rest) = $bytes.split_at_mut_checked(len)?;
        let records = table.as_chunks_mut::<{ size_of::<$record>() }>().0;
        let records: &mut [$record] = zerocopy::transmute_mut!(records);
        (records, rest)
    }};
}

const FIRST_AGENT: usize = size_of::<Counts>() + Agents::HEADER_LEN;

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
            entries: timers.wrapping_mul(if timers < 1024 { 2 } else { 4 }),
            buffers: batch as u32,
            transfers: if limits.blocks == 0 { 0 } else { slots },
            blocks: limits.blocks,
        }
    }

    pub(super) const fn len(&self) -> usize {
        let len = bytes_for::<Counts>(1)
            .wrapping_add((Agents::HEADER_LEN + Slots::HEADER_LEN) as u64)
            .wrapping_add(bytes_for::<Agent>(self.agents))
            .wrapping_add(bytes_for::<Slot>(self.slots))
            .wrapping_add(bytes_for::<Entry>(self.entries))
            .wrapping_add(bytes_for::<ReceiveBuffer>(self.buffers))
            .wrapping_add(bytes_for::<Transfer>(self.transfers))
            .wrapping_add(bytes_for::<Block>(self.blocks));
        if len > usize::MAX as u64 { usize::MAX } else { len as usize }
    }

    /// The first tables, which are all that most events need, and the rest.
    #[inline(always)]
    pub(super) fn cut_front<'a>(&self, bytes: &'a mut [u8]) -> Option<(Front<'a>, &'a mut [u8])> {
        let (counts, rest) = Counts::mut_from_prefix(bytes).ok()?;
        let (agents, rest) = Agents::mut_from_prefix_with_elems(rest, self.agents as usize).ok()?;
        let (slots, rest) = Slots::mut_from_prefix_with_elems(rest, self.slots as usize).ok()?;
        Some(((counts, agents, slots), rest))
    }

    #[inline(always)]
    pub(super) fn cut<'a>(&self, bytes: &'a mut [u8]) -> Option<Tables<'a>> {
        let ((counts, agents, slots), rest) = self.cut_front(bytes)?;
        let (entries, rest) = take!(rest, Entry, self.entries);
        let (inbox, rest) = take!(rest, ReceiveBuffer, self.buffers);
        Some(Tables { counts, agents, slots, entries, inbox, rest })
    }

    /// [`Self::cut`] where speed does not matter.
    #[inline(never)]
    pub(super) fn cut_apart<'a>(&self, bytes: &'a mut [u8]) -> Option<Tables<'a>> {
        self.cut(bytes)
    }

    pub(super) fn cut_rest<'a>(
        &self,
        rest: &'a mut [u8],
    ) -> Option<(&'a mut [Transfer], &'a mut [Block])> {
        let (transfers, rest) = take!(rest, Transfer, self.transfers);
        Some((transfers, take!(rest, Block, self.blocks).0))
    }

    /// For calls that change nothing.
    pub(super) fn counts(bytes: &[u8]) -> Option<&Counts> {
        Some(Counts::ref_from_prefix(bytes).ok()?.0)
    }

    pub(super) fn open_sends(&self, bytes: &[u8]) -> Option<u32> {
        let agents = size_of::<Agent>().wrapping_mul(self.agents as usize);
        let slots = bytes.get(agents.wrapping_add(FIRST_AGENT)..)?;
        slots.first_chunk().map(|&count| u32::from_ne_bytes(count))
    }

    pub(super) fn agent<'a>(&self, bytes: &'a [u8], index: u32) -> Option<&'a Agent> {
        let table = bytes.get(FIRST_AGENT..)?;
        let record = table.as_chunks::<{ size_of::<Agent>() }>().0.get(index as usize);
        record.filter(|_| index < self.agents).map(|record| zerocopy::transmute_ref!(record))
    }
}
