//! The only code that reads or writes DMA memory.

#![expect(unsafe_code, reason = "DMA memory is reached through raw pointers")]

use core::ptr::{self, NonNull};

use mad_core::driver::DriverError;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{DmaBlock, PAGE_LEN, Platform, Result};

/// Memory that the card may be using, in a form that the arena can hold.
///
/// Invariant: all fields are zero, or `address` is the exposed address of `len` bytes that are
/// valid for reads and writes. The arena starts as zeros and keeps what is put in it.
#[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct Memory {
    address: usize,
    len: usize,
    bus_address: u64,
    is_owned: u8,
}

impl Memory {
    /// Zeroed pages that hold at least `len` bytes.
    pub(crate) fn alloc(platform: &mut dyn Platform, len: usize) -> Result<Self> {
        const NO_MEMORY: DriverError = DriverError::Exhausted("the platform's DMA memory");
        let len = len.checked_next_multiple_of(PAGE_LEN).ok_or(NO_MEMORY)?;
        let block = platform.alloc_dma(len).ok_or(NO_MEMORY)?;
        // SAFETY: the platform promises `len` bytes, and the card has not been told of them.
        unsafe { block.pointer().write_bytes(0, len) };
        let address = block.pointer().as_ptr().expose_provenance();
        Ok(Self { address, len, bus_address: block.bus_address(), is_owned: 1 })
    }

    /// Someone else's memory, which [`free`](Self::free) only forgets.
    ///
    /// # Safety
    ///
    /// The bytes stay valid, and otherwise unused, until then.
    pub(crate) unsafe fn borrowed(bytes: NonNull<[u8]>) -> Self {
        let address = bytes.cast::<u8>().as_ptr().expose_provenance();
        Self { address, len: bytes.len(), bus_address: 0, is_owned: 0 }
    }

    /// Gives the memory back, if there is any. The card must have let go of it.
    pub(crate) fn free(&mut self, platform: &mut dyn Platform) {
        let Self { address, len, bus_address, is_owned } = core::mem::take(self);
        if let Some(pointer) = NonNull::new(ptr::with_exposed_provenance_mut(address))
            && is_owned != 0
        {
            // SAFETY: `alloc` got this block from the platform, and its one record is now empty.
            // Callers free only what the card was never given, has handed back, or cannot reach.
            unsafe { platform.free_dma(DmaBlock::new(pointer, bus_address, len)) };
        }
    }

    pub(crate) fn is_present(&self) -> bool {
        self.len != 0
    }

    pub(crate) fn bus_address(&self) -> u64 {
        self.bus_address
    }

    /// The start of a range, if all of it is inside.
    fn span(&self, offset: usize, len: usize) -> Option<*mut u8> {
        let is_inside = offset.checked_add(len)? <= self.len;
        is_inside.then(|| ptr::with_exposed_provenance_mut(self.address.wrapping_add(offset)))
    }

    /// Copies bytes out; nothing if they are not all inside.
    pub(crate) fn read(&self, offset: usize, into: &mut [u8]) {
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
    pub(crate) fn write(&mut self, offset: usize, from: &[u8]) {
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

    /// The first `len` bytes.
    ///
    /// # Safety
    ///
    /// The card does not touch them while they are borrowed.
    pub(crate) unsafe fn as_mut_slice(&mut self, len: usize) -> &mut [u8] {
        match self.span(0, len).filter(|start| !start.is_null()) {
            // SAFETY: the bytes are valid and initialised, and `self` is the CPU's only way to them.
            Some(start) => unsafe { core::slice::from_raw_parts_mut(start, len) },
            None => &mut [],
        }
    }
}
