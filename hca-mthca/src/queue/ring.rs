//! The accounting of a send or receive queue.

use mad_core::driver::WorkId;

use crate::hca::Buffer;

/// The driver's copy of one posted WQE.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    pub id: WorkId,
    /// The bytes in its data segments.
    pub len: u32,
    /// In units of 16 bytes.
    pub size: u8,
    pub opcode: u8,
    pub purpose: Purpose,
    /// The link to it says that it has a doorbell of its own.
    pub has_own_doorbell: bool,
}

/// Who hears of a WQE's end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Signaled,
    Unsignaled,
    /// The driver posted it for the firmware, so no caller does.
    Trap,
    /// It is a caller's MAD that stood behind a trap that failed.
    Displaced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// The card knows no ring, only links, so the number of entries can be anything.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    /// The address of entry 0 in the QP's buffer.
    pub start: u32,
    pub log_stride: u8,
    pub entries: u32,
    pub(super) oldest: u32,
    pub posted: u32,
}

impl Ring {
    pub(super) const fn new(start: u32, log_stride: u8, entries: u32) -> Self {
        Self { start, log_stride, entries, oldest: 0, posted: 0 }
    }

    /// The entry this far after another, at most once around.
    pub(super) fn after(&self, entry: u32, distance: u32) -> u32 {
        let sum = entry.wrapping_add(distance);
        sum.checked_sub(self.entries).unwrap_or(sum)
    }

    pub(super) fn before(&self, entry: u32) -> u32 {
        self.after(entry, self.entries.wrapping_sub(1))
    }

    /// The entry that the next post takes.
    pub(crate) fn next(&self) -> u32 {
        self.after(self.oldest, self.posted)
    }

    /// The entries of the oldest `count` WQEs.
    pub(crate) fn oldest(self, count: u32) -> impl Iterator<Item = usize> {
        (0..count).map(move |position| self.after(self.oldest, position) as usize)
    }

    pub(crate) const fn address(&self, entry: u32) -> u32 {
        self.start.wrapping_add(entry.wrapping_shl(self.log_stride as u32))
    }

    /// How many posted WQEs are older than the one at an address that the card gave; `None` if no
    /// posted one is there.
    pub(super) fn position_of(&self, address: u32) -> Option<u32> {
        let entry = address.checked_sub(self.start)?.wrapping_shr(self.log_stride.into());
        if entry >= self.entries || self.address(entry) != address {
            return None;
        }
        let position = self.after(entry, self.entries.wrapping_sub(self.oldest));
        (position < self.posted).then_some(position)
    }

    pub(crate) fn retire(&mut self, count: u32) {
        self.oldest = self.after(self.oldest, count);
        self.posted = self.posted.wrapping_sub(count);
    }
}

/// One of a QP's queues, with a slot for each of its entries.
pub(crate) struct WorkQueue<'a> {
    pub ring: &'a mut Ring,
    pub slots: &'a mut [Slot],
    pub(super) buffer: &'a Buffer,
    pub(super) qpn: u32,
}
