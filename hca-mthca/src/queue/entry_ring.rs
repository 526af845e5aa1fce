//! A ring that the card fills: what completion queues and the event queue have in common.

use mad_core::qp::Access;

use crate::Result;
use crate::hca::{Buffer, Hca, Protection, Zone};
use crate::hw::entries::{CARD_OWNS, ENTRY_LEN, OWNER_OFFSET};

/// The bytes of so many entries.
pub(crate) const fn ring_len(entries: u32) -> u32 {
    entries.wrapping_mul(ENTRY_LEN as u32)
}

/// Positions count from the oldest entry that the driver has not released.
pub(crate) struct EntryRing {
    pub buffer: Buffer,
    /// One less than the number of entries, which is a power of two; also the most in use.
    pub(super) mask: u32,
    pub(super) consumer: u32,
    /// The entries that have been released but that the card still counts as in use.
    pub(super) unreported: u32,
}

impl EntryRing {
    /// A ring in the driver's own domain, with every entry given to the card.
    pub(crate) fn new(hca: &mut Hca<'_>, zone: &Zone, entries: u32) -> Result<Self> {
        let (pd, access) = (hca.setup.resources.own_pd.into(), Access::LOCAL_WRITE);
        let buffer = hca.alloc(zone, ring_len(entries), Protection { pd, access })?;
        let mut ring = Self { buffer, mask: entries.wrapping_sub(1), consumer: 0, unreported: 0 };
        (0..entries).for_each(|_| ring.release(hca));
        ring.unreported = 0;
        Ok(ring)
    }

    fn offset(&self, position: u32) -> usize {
        ring_len(self.consumer.wrapping_add(position) & self.mask) as usize
    }

    /// A copy of an entry, if the card has written it. Checks are made on the copy.
    #[inline]
    pub(super) fn peek(&self, hca: &mut Hca<'_>, position: u32) -> Option<[u8; ENTRY_LEN]> {
        let (offset, mut owner) = (self.offset(position), [CARD_OWNS]);
        hca.memory.read(&self.buffer, offset | OWNER_OFFSET, &mut owner);
        if u8::from_be_bytes(owner) & CARD_OWNS != 0 {
            return None;
        }
        hca.bus().platform.read_barrier();
        let mut entry = [0; ENTRY_LEN];
        hca.memory.read(&self.buffer, offset, &mut entry);
        Some(entry)
    }

    pub(super) fn overwrite(&self, hca: &mut Hca<'_>, position: u32, entry: &[u8; ENTRY_LEN]) {
        hca.memory.write(&self.buffer, self.offset(position), entry);
    }

    /// Hands the oldest entry back. The card reuses it only after a doorbell.
    pub(super) fn release(&mut self, hca: &mut Hca<'_>) {
        hca.memory.write(&self.buffer, self.offset(0) | OWNER_OFFSET, &[CARD_OWNS]);
        self.consumer = self.consumer.wrapping_add(1) & self.mask;
        self.unreported = self.unreported.wrapping_add(1);
    }
}
