//! The Tavor driver's view of the board.

use core::ptr::NonNull;
use core::time::Duration;

use hca_mthca::{Bar, DmaBlock, Function, Platform};

use crate::board::{self, Clock, DmaPool, pci};

pub struct BoardPlatform {
    card: pci::Device,
    dma: DmaPool,
    clock: Clock,
}

impl BoardPlatform {
    pub fn new(card: pci::Device, dma: DmaPool, clock: Clock) -> Self {
        Self { card, dma, clock }
    }

    pub fn dma_pages_taken(&self) -> usize {
        self.dma.pages_taken()
    }

    fn register<T>(&self, bar: Bar, offset: u32) -> *mut T {
        match bar {
            Bar::Registers => self.card.register(0, offset),
            Bar::Doorbells => self.card.register(2, offset),
        }
    }
}

// SAFETY: it owns the card and the pool. Uncached accesses keep their order on x86, and DMA is
// coherent. The pool is static and in whole pages, and `mfence` orders everything.
unsafe impl Platform for BoardPlatform {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        // SAFETY: `register` gives a mapped and aligned address.
        u32::from_be(unsafe { self.register::<u32>(bar, offset).read_volatile() })
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        // SAFETY: as in `read32`, and the caller vouches for the effect.
        unsafe { self.register::<u32>(bar, offset).write_volatile(value.to_be()) };
    }

    // This board shows no bridge above the card. With no `write64`, doorbells go in two halves.

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        match function {
            Function::Hca => self.card.read_config(offset),
            Function::Bridge => u32::MAX,
        }
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if function == Function::Hca {
            // SAFETY: the caller promises the same.
            unsafe { self.card.write_config(offset, value) };
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        let pointer = self.dma.take(size)?;
        Some(DmaBlock::new(pointer, pointer.as_ptr().expose_provenance() as u64, size))
    }

    unsafe fn free_dma(&mut self, block: DmaBlock) {
        // SAFETY: the caller promises that it came from `alloc_dma`, and is no longer used.
        unsafe { self.dma.give_back(block.pointer(), block.size()) };
    }

    unsafe fn map_dma(&mut self, bytes: NonNull<[u8]>) -> Option<u64> {
        Some(bytes.cast::<u8>().as_ptr().expose_provenance() as u64)
    }

    fn read_barrier(&mut self) {
        board::barrier();
    }

    fn write_barrier(&mut self) {
        board::barrier();
    }

    fn delay(&mut self, duration: Duration) {
        self.clock.sleep(duration);
    }
}
