//! A ring that the card fills: what completion queues and the event queue have in common.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bus::{Buffer, Bus};
use crate::hw::entries::{CARD_OWNS, ENTRY_LEN, OWNER_OFFSET};

/// Positions count from the oldest entry that the driver has not released.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct EntryRing {
    pub buffer: Buffer,
    /// One less than the number of entries, which is a power of two; also the most in use.
    pub mask: u32,
    pub consumer: u32,
}

impl EntryRing {
    pub(crate) const fn bytes_for(entries: u32) -> u32 {
        entries.wrapping_mul(ENTRY_LEN as u32)
    }

    /// Gives every entry to the card.
    pub(crate) fn new(bus: &mut Bus<'_>, buffer: Buffer, entries: u32) -> Self {
        let mut ring = Self { buffer, mask: entries.wrapping_sub(1), consumer: 0 };
        (0..entries).for_each(|_| ring.release(bus));
        ring
    }

    fn address(&self, position: u32) -> u32 {
        Self::bytes_for(self.consumer.wrapping_add(position) & self.mask)
    }

    /// A copy of an entry, if the card has written it. Checks are made on the copy.
    #[inline]
    pub(crate) fn peek(&self, bus: &mut Bus<'_>, position: u32) -> Option<[u8; ENTRY_LEN]> {
        let (address, mut owner) = (self.address(position), [CARD_OWNS]);
        bus.read(self.buffer, address | OWNER_OFFSET, &mut owner);
        if u8::from_be_bytes(owner) & CARD_OWNS != 0 {
            return None;
        }
        bus.platform.read_barrier();
        let mut entry = [0; ENTRY_LEN];
        bus.read(self.buffer, address, &mut entry);
        Some(entry)
    }

    pub(super) fn overwrite(&self, bus: &mut Bus<'_>, position: u32, entry: &[u8; ENTRY_LEN]) {
        bus.write(self.buffer, self.address(position), entry);
    }

    /// Hands the oldest entry back. The card reuses it only after a doorbell.
    pub(crate) fn release(&mut self, bus: &mut Bus<'_>) {
        bus.write(self.buffer, self.address(0) | OWNER_OFFSET, &[CARD_OWNS]);
        self.consumer = self.consumer.wrapping_add(1) & self.mask;
    }
}
