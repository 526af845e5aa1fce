//! Memory that the card may be using. No other code reads or writes it.

#![expect(unsafe_code, reason = "DMA memory is reached through raw pointers")]

use core::ptr::NonNull;

use mad_core::driver::DriverError;

use crate::{DmaBlock, PAGE_LEN, Platform, Result};

/// The owner of a block. Dropping it leaks the block, which is right if the card cannot be stopped.
///
/// # Invariants
///
/// The block's bytes are initialised and valid for reads and writes, and the CPU has no other way
/// to them.
pub(crate) struct Dma {
    block: DmaBlock,
    origin: Origin,
}

#[derive(PartialEq)]
enum Origin {
    Allocated,
    Mapped,
    /// The caller has mapped it, page by page, so the block has no bus address.
    Borrowed,
}

// SAFETY: it is the one owner of plain bytes, and `Platform` lets any thread use them.
unsafe impl Send for Dma {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Dma {}

impl Dma {
    /// Zeroed pages that hold at least `len` bytes.
    pub(crate) fn alloc(platform: &mut dyn Platform, len: usize) -> Result<Self> {
        const NO_MEMORY: DriverError = DriverError::Exhausted("the platform's DMA memory");
        let len = len.checked_next_multiple_of(PAGE_LEN).ok_or(NO_MEMORY)?;
        let block = platform.alloc_dma(len).ok_or(NO_MEMORY)?;
        // SAFETY: the platform promises `len` bytes, and the card has not been told of them.
        unsafe { block.pointer().write_bytes(0, len) };
        Ok(Self { block, origin: Origin::Allocated })
    }

    /// Has the platform make someone else's bytes reachable.
    ///
    /// # Safety
    ///
    /// They meet the type's invariant until this is freed.
    pub(crate) unsafe fn map(platform: &mut dyn Platform, bytes: NonNull<[u8]>) -> Result<Self> {
        // SAFETY: the bytes outlast the mapping, which ends in `free`.
        let bus_address = unsafe { platform.map_dma(bytes) };
        let bus_address = bus_address.ok_or(DriverError::Unsupported("DMA to those bytes"))?;
        let block = DmaBlock::new(bytes.cast(), bus_address, bytes.len());
        Ok(Self { block, origin: Origin::Mapped })
    }

    /// # Safety
    ///
    /// As for [`map`](Self::map).
    pub(super) unsafe fn borrowed(bytes: NonNull<[u8]>) -> Self {
        Self { block: DmaBlock::new(bytes.cast(), 0, bytes.len()), origin: Origin::Borrowed }
    }

    /// # Safety
    ///
    /// It came from this platform, and the card cannot reach it.
    pub(super) unsafe fn free(self, platform: &mut dyn Platform) {
        match self.origin {
            // SAFETY: the caller vouches for the card, and `self` was the CPU's only way to it.
            Origin::Allocated => unsafe { platform.free_dma(self.block) },
            // SAFETY: the same.
            Origin::Mapped => unsafe { platform.unmap_dma(self.block) },
            Origin::Borrowed => {}
        }
    }

    pub(super) fn bus_address(&self) -> Option<u64> {
        (self.origin != Origin::Borrowed).then_some(self.block.bus_address())
    }

    pub(super) fn len(&self) -> usize {
        self.block.size()
    }

    /// The start of a range, if all of it is inside.
    pub(super) fn span(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let is_inside = offset.checked_add(len)? <= self.len();
        is_inside.then(|| self.block.pointer().as_ptr().wrapping_add(offset))
    }

    /// Copies bytes out; nothing if they are not all inside.
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) {
        let Some(mut from) = self.span(offset, into.len()) else { return };
        let (words, bytes) = if from.cast::<u32>().is_aligned() {
            into.as_chunks_mut()
        } else {
            (&mut [][..], into)
        };
        for word in words {
            // SAFETY: `span` checked the range, and the pointer is aligned.
            *word = unsafe { from.cast::<u32>().read_volatile() }.to_ne_bytes();
            from = from.wrapping_add(4);
        }
        for byte in bytes {
            // SAFETY: `span` checked the range.
            *byte = unsafe { from.read_volatile() };
            from = from.wrapping_add(1);
        }
    }

    /// Copies bytes in; nothing if they are not all inside. An aligned word is one store, so the
    /// card never sees half a link.
    pub(super) fn write(&mut self, offset: usize, from: &[u8]) {
        let Some(mut into) = self.span(offset, from.len()) else { return };
        let (words, bytes) =
            if into.cast::<u32>().is_aligned() { from.as_chunks() } else { (&[][..], from) };
        for word in words {
            // SAFETY: `span` checked the range, and the pointer is aligned.
            unsafe { into.cast::<u32>().write_volatile(u32::from_ne_bytes(*word)) };
            into = into.wrapping_add(4);
        }
        for byte in bytes {
            // SAFETY: `span` checked the range.
            unsafe { into.write_volatile(*byte) };
            into = into.wrapping_add(1);
        }
    }
}
