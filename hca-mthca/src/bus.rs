//! The way to the card: its registers, its doorbells and the pages of its queues.

#![expect(unsafe_code, reason = "a write to the card can start DMA")]

use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::dma::Memory;
use crate::hw::Doorbell;
use crate::{Bar, Function, PAGE_LEN, Platform};

/// A run of the page table, which the card sees as one range from address 0.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct Buffer {
    pub first_page: u32,
    pub pages: u32,
    pub translation: Translation,
}

impl Buffer {
    pub(crate) const NONE: Self = Self { pages: 0, ..Self::page(0) };

    /// One page that the card reaches by its bus address.
    pub(crate) const fn page(first_page: u32) -> Self {
        Self {
            first_page,
            pages: 1,
            translation: Translation { key: 0, first_segment: 0, segments: 0 },
        }
    }
}

/// What makes memory reachable: an MPT entry's key and a run of MTT segments.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct Translation {
    pub key: u32,
    pub first_segment: u32,
    pub segments: u32,
}

/// Invariant: the driver names to the card only memory that its tables hold, and takes it out of
/// them only when the card has let go. Every write below rests on that.
pub(crate) struct Bus<'a> {
    pub platform: &'a mut dyn Platform,
    pub pages: &'a mut [Memory],
    /// The offset of the driver's UAR page in its BAR.
    pub doorbells: u32,
}

impl Bus<'_> {
    pub(crate) fn read_register(&mut self, offset: u32) -> u32 {
        self.platform.read32(Bar::Registers, offset)
    }

    pub(crate) fn write_register(&mut self, offset: u32, value: u32) {
        // SAFETY: the type's invariant.
        unsafe { self.platform.write32(Bar::Registers, offset, value) };
    }

    pub(crate) fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        // SAFETY: the driver writes back only windows that it read, and turns bus mastering on
        // only after a reset has made the card forget all memory.
        unsafe { self.platform.write_config(function, offset, value) };
    }

    /// Rings a doorbell, after all that has been written to memory. The borrow keeps any other
    /// doorbell from coming between two halves.
    pub(crate) fn ring(&mut self, doorbell: Doorbell, [first, second]: [u32; 2]) {
        let offset = self.doorbells | doorbell as u32;
        self.platform.write_barrier();
        if self.platform.has_write64() {
            let value = u64::from(first) << 32 | u64::from(second);
            // SAFETY: the type's invariant.
            unsafe { self.platform.write64(Bar::Doorbells, offset, value) };
        } else {
            // SAFETY: the type's invariant.
            unsafe {
                self.platform.write32(Bar::Doorbells, offset, first);
                self.platform.write32(Bar::Doorbells, offset | 4, second);
            }
        }
    }

    /// Visits each page that a range touches, with the offset in it and its part of the range.
    #[inline]
    fn for_each_page(
        &mut self,
        buffer: Buffer,
        offset: u32,
        len: usize,
        mut visit: impl FnMut(&mut Memory, usize, Range<usize>),
    ) {
        let pages = self.pages.iter_mut().skip(buffer.first_page as usize);
        let (mut within, mut done) = (offset as usize % PAGE_LEN, 0usize);
        for page in pages.take(buffer.pages as usize).skip(offset as usize / PAGE_LEN) {
            let end = len.min(done.wrapping_add(PAGE_LEN.wrapping_sub(within)));
            visit(page, within, done..end);
            if end == len {
                return;
            }
            (within, done) = (0, end);
        }
    }

    pub(crate) fn read(&mut self, buffer: Buffer, offset: u32, into: &mut [u8]) {
        self.for_each_page(buffer, offset, into.len(), |page, within, part| {
            page.read(within, into.get_mut(part).unwrap_or_default());
        });
    }

    pub(crate) fn write(&mut self, buffer: Buffer, offset: u32, from: &[u8]) {
        self.for_each_page(buffer, offset, from.len(), |page, within, part| {
            page.write(within, from.get(part).unwrap_or_default());
        });
    }

    pub(crate) fn write_word(&mut self, buffer: Buffer, offset: u32, word: u32) {
        self.write(buffer, offset, &word.to_be_bytes());
    }

    pub(crate) fn page_address(&self, page: u32) -> u64 {
        self.pages.get(page as usize).map_or(0, Memory::bus_address)
    }
}
