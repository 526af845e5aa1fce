//! The accounting of a send or receive queue.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bus::{Buffer, Bus};
use crate::hw::wqe::link;

/// The driver's copy of one posted WQE.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct Slot {
    pub id: u64,
    /// The bytes in its data segments.
    pub len: u32,
    /// In units of 16 bytes.
    pub size: u8,
    pub opcode: u8,
    pub flags: u8,
    /// How many regions it holds.
    pub regions: u8,
    /// One more than the index of the address handle that it holds; 0 for none.
    pub address_handle: u32,
}

impl Slot {
    pub(crate) const SIGNALED: u8 = 1;
    /// The link to it says that it has a doorbell of its own.
    pub(crate) const OWN_DOORBELL: u8 = 1 << 1;
    /// The driver posted it for the firmware, so no caller hears of its end.
    pub(crate) const TRAP: u8 = 1 << 2;
    /// It stood behind a trap that failed.
    pub(crate) const DISPLACED: u8 = 1 << 3;

    pub(crate) fn is(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// The card knows no ring, only links, so the number of entries can be anything from 1.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct Ring {
    /// The address of entry 0 in the QP's buffer.
    pub start: u32,
    pub log_stride: u8,
    pub entries: u32,
    /// The slot of entry 0.
    pub first_slot: u32,
    pub oldest: u32,
    pub posted: u32,
}

impl Ring {
    pub(super) const fn new(start: u32, log_stride: u8, entries: u32) -> Self {
        Self { start, log_stride, entries, first_slot: 0, oldest: 0, posted: 0 }
    }

    /// The entry this far after another, at most once around.
    pub(crate) fn after(&self, entry: u32, distance: u32) -> u32 {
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

    pub(crate) fn is_full(&self) -> bool {
        self.posted >= self.entries
    }

    pub(crate) fn slot(&self, entry: u32) -> u32 {
        self.first_slot.wrapping_add(entry)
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

    pub(super) fn retire(&mut self, count: u32) {
        self.oldest = self.after(self.oldest, count);
        self.posted = self.posted.wrapping_sub(count);
    }

    pub(crate) fn rewind(&mut self) {
        (self.oldest, self.posted) = (0, 0);
    }
}

/// A QP's two rings, which share one buffer: the receives first.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct WorkQueues {
    pub qpn: u32,
    pub buffer: Buffer,
    pub receive: Ring,
    pub send: Ring,
}

impl WorkQueues {
    pub(crate) const fn slots(&self) -> u32 {
        self.send.entries.wrapping_add(self.receive.entries)
    }

    /// The end of the rings. What the WQEs point to may follow in the same buffer.
    pub(crate) const fn end(&self) -> u32 {
        self.send.address(self.send.entries)
    }

    /// Takes its memory, and links the receives in a circle, for good.
    pub(crate) fn install(&mut self, bus: &mut Bus<'_>, qpn: u32, buffer: Buffer, first_slot: u32) {
        (self.qpn, self.buffer) = (qpn, buffer);
        self.receive.first_slot = first_slot;
        self.send.first_slot = first_slot.wrapping_add(self.receive.entries);
        let ring = &self.receive;
        for entry in 0..ring.entries {
            let next = ring.address(ring.after(entry, 1));
            bus.write_word(buffer, ring.address(entry), next | link::RECEIVE_MARK);
        }
    }
}
