//! A static pool of pages for devices.

use core::ptr::NonNull;

use crate::config::DMA_PAGES;

const PAGE_LEN: usize = 4096;

#[repr(C, align(4096))]
struct Pages([u8; DMA_PAGES * PAGE_LEN]);

/// Only raw pointers to it are ever made, since a device may write it at any time.
static mut PAGES: Pages = Pages([0; DMA_PAGES * PAGE_LEN]);

pub struct DmaPool {
    is_taken: [bool; DMA_PAGES],
}

impl DmaPool {
    /// # Safety
    ///
    /// It is called once.
    pub(super) unsafe fn new() -> Self {
        Self { is_taken: [false; DMA_PAGES] }
    }

    /// The first run of free pages that holds `size` bytes.
    pub fn take(&mut self, size: usize) -> Option<NonNull<u8>> {
        let count = size.div_ceil(PAGE_LEN).max(1);
        let first = self.is_taken.windows(count).position(|run| !run.contains(&true))?;
        self.is_taken[first..][..count].fill(true);
        NonNull::new((&raw mut PAGES).cast::<u8>().wrapping_add(first * PAGE_LEN))
    }

    /// # Safety
    ///
    /// [`take`](Self::take) gave this block, and nothing uses it again.
    pub unsafe fn give_back(&mut self, block: NonNull<u8>, size: usize) {
        let first = (block.addr().get() - (&raw const PAGES).addr()) / PAGE_LEN;
        self.is_taken[first..][..size.div_ceil(PAGE_LEN).max(1)].fill(false);
    }

    pub fn pages_taken(&self) -> usize {
        self.is_taken.iter().filter(|&&is_taken| is_taken).count()
    }
}
