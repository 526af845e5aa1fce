//! The machine's DMA memory. As behind an IOMMU, the card reaches only blocks that are allocated.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ptr::{self, NonNull};

use hca_mthca::{DmaBlock, PAGE_LEN};

use crate::device::tavor_model::Bus;

/// A block's place in the table is the upper half of its bus address.
const PLACE_SHIFT: u32 = 32;
/// A freed place is not used again until so many others wait, so that late DMA finds nothing.
const QUARANTINE: usize = 64;
/// Fresh memory is not zero, so a driver that assumes so fails.
const POISON: u8 = 0xa5;

/// A block that is never freed is leaked, as a driver does on purpose with a card it cannot stop.
#[derive(Default)]
pub(super) struct DmaMemory {
    places: Vec<Option<DmaBlock>>,
    vacant: VecDeque<usize>,
    /// For tests: refuses the allocation that comes after this many.
    pub(super) allocations_until_failure: Option<usize>,
}

fn layout_of(size: usize) -> Option<Layout> {
    Layout::from_size_align(size, PAGE_LEN)
        .ok()
        .filter(|_| size != 0 && u32::try_from(size).is_ok())
}

fn place_of(bus_address: u64) -> usize {
    ((bus_address >> PLACE_SHIFT) as usize).wrapping_sub(1)
}

impl DmaMemory {
    pub(super) fn allocate(&mut self, size: usize) -> Option<DmaBlock> {
        let left = self.allocations_until_failure;
        self.allocations_until_failure = left.and_then(|left| left.checked_sub(1));
        let layout = layout_of(size).filter(|_| left != Some(0))?;
        // SAFETY: the layout is not empty.
        let pointer = NonNull::new(unsafe { alloc::alloc(layout) })?;
        // SAFETY: the allocation has `size` bytes.
        unsafe { pointer.write_bytes(POISON, size) };

        Some(self.insert(pointer, size))
    }

    /// # Safety
    ///
    /// The bytes are valid until they are unmapped.
    pub(super) unsafe fn map(&mut self, bytes: NonNull<[u8]>) -> Option<u64> {
        u32::try_from(bytes.len() + PAGE_LEN).ok()?;
        Some(self.insert(bytes.cast(), bytes.len()).bus_address())
    }

    fn insert(&mut self, pointer: NonNull<u8>, size: usize) -> DmaBlock {
        let reused = (self.vacant.len() > QUARANTINE).then(|| self.vacant.pop_front()).flatten();
        let place = reused.unwrap_or_else(|| {
            self.places.push(None);
            self.places.len() - 1
        });
        let address = (place as u64 + 1) << PLACE_SHIFT | (pointer.addr().get() % PAGE_LEN) as u64;
        *self.places[place].insert(DmaBlock::new(pointer, address, size))
    }

    pub(super) fn unmap(&mut self, block: DmaBlock) {
        let place = place_of(block.bus_address());
        let known =
            self.places.get_mut(place).and_then(|known| known.take_if(|known| *known == block));
        known.expect("the driver gives back only what it was given, and only once");
        self.vacant.push_back(place);
    }

    /// # Safety
    ///
    /// It came from [`allocate`](Self::allocate), and nobody uses it again.
    pub(super) unsafe fn free(&mut self, block: DmaBlock) {
        self.unmap(block);
        let layout = layout_of(block.size()).expect("it was allocated with this size");
        // SAFETY: `allocate` made it with this layout.
        unsafe { alloc::dealloc(block.pointer().as_ptr(), layout) };
    }

    #[cfg(test)]
    pub(super) fn blocks_in_use(&self) -> usize {
        self.places.iter().flatten().count()
    }

    /// Where the CPU has these bytes, if one block holds them all.
    fn locate(&self, address: u64, len: usize) -> Option<*mut u8> {
        let block = (*self.places.get(place_of(address))?)?;
        let offset = address.checked_sub(block.bus_address())? as usize;
        (offset.checked_add(len)? <= block.size())
            .then(|| block.pointer().as_ptr().wrapping_add(offset))
    }
}

impl Bus for DmaMemory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        let Some(source) = self.locate(address, into.len()) else { return false };
        // SAFETY: the bytes are in a live block. The driver lends out a region's bytes only while
        // it is borrowed itself, and so while the card cannot run.
        unsafe { ptr::copy(source, into.as_mut_ptr(), into.len()) };
        true
    }

    fn write(&mut self, address: u64, from: &[u8]) -> bool {
        let Some(target) = self.locate(address, from.len()) else { return false };
        // SAFETY: as in `read`.
        unsafe { ptr::copy(from.as_ptr(), target, from.len()) };
        true
    }
}
