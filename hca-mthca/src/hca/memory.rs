//! Owns the DMA memory of queues and regions, and opens it to the card through the MTT and the MPT.

#![expect(unsafe_code, reason = "tells the card of memory, and frees it")]

use core::ops::Range;
use core::ptr::NonNull;

use mad_core::driver::DriverError;
use mad_core::qp::Access;

use super::bus::Bus;
use super::dma::Dma;
use super::firmware::Firmware;
use crate::hw::command;
use crate::hw::context::{MTT_ENTRY_LEN, Mpt, PAGE_PRESENT, SEGMENT_LEN, SEGMENT_PAGES};
use crate::placement::Numbering;
use crate::runs::{Run, Runs};
use crate::{PAGE_LEN, Result};

/// The inbox of WRITE_MTT: an address, a reserved word, and the entries.
const MTT_HEADER_LEN: u32 = 16;
const ENTRIES_PER_WRITE: u32 = (PAGE_LEN as u32 - MTT_HEADER_LEN) / MTT_ENTRY_LEN;

const PAGE_MASK: u64 = PAGE_LEN as u64 - 1;
const FULL: DriverError = DriverError::Exhausted("the profile's region or queue pages");

/// Memory that the card reaches by one key. It is single pages, or one block.
#[derive(Default)]
pub(crate) struct Buffer {
    blocks: Run,
    segments: Run,
    mpt: Run,
    key: u32,
    /// It reaches nothing once a reset has begun another epoch.
    epoch: u32,
}

impl Buffer {
    pub(crate) fn key(&self) -> u32 {
        self.key
    }
}

/// The part of the tables that is kept for one user, so that no other can leave it short.
#[derive(Clone)]
pub(crate) struct Zone {
    pub blocks: Range<u32>,
    pub first_segment: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Protection {
    /// The card's number for the domain.
    pub pd: u32,
    pub access: Access,
}

#[derive(Default)]
pub(crate) struct MemoryState {
    pub(super) mpts: Numbering,
    /// The address of the driver's first MTT segment.
    pub(super) mtt: u64,
    epoch: u32,
    generation: u32,
}

/// The blocks, and which of them and of the card's MTT segments and MPT entries are taken.
pub(crate) struct MemoryTables<'a> {
    pub blocks: &'a mut [Option<Dma>],
    pub taken_blocks: Runs<'a>,
    pub taken_segments: Runs<'a>,
    pub taken_mpts: Runs<'a>,
}

/// # Invariants
///
/// Every page that a key opens to the card belongs to a block in the tables.
pub(crate) struct Memory<'a> {
    pub(super) state: &'a mut MemoryState,
    tables: MemoryTables<'a>,
}

impl<'a> Memory<'a> {
    /// # Safety
    ///
    /// The tables are as the last `Memory` with this state left them, or empty at first.
    pub(crate) unsafe fn new(state: &'a mut MemoryState, tables: MemoryTables<'a>) -> Self {
        Self { state, tables }
    }

    /// A number that has not been given lately, for the upper bits of a key, a QPN or a CQN.
    pub(crate) fn next_generation(&mut self) -> u32 {
        self.state.generation = self.state.generation.wrapping_add(1);
        self.state.generation
    }

    /// Allocates `len` bytes a page at a time, and maps them at address 0.
    pub(super) fn alloc_pages(
        &mut self,
        firmware: &mut Firmware<'_>,
        zone: &Zone,
        len: u32,
        protection: Protection,
    ) -> Result<Buffer> {
        let pages = len.div_ceil(PAGE_LEN as u32);
        let buffer = self.reserve(&firmware.bus, zone, pages)?;
        let allocated = self.blocks(&buffer).iter_mut().try_for_each(|page| {
            Dma::alloc(firmware.bus.platform, PAGE_LEN).map(|new| *page = Some(new))
        });
        let bytes = 0..u64::from(pages).wrapping_mul(PAGE_LEN as u64);
        // SAFETY: it lists no pages.
        unsafe { self.map(firmware, (buffer, allocated), zone, bytes, protection, None) }
    }

    /// Maps the first `len` bytes of the block that `make` gives. It gives the address of the first
    /// too, which is its offset in its page.
    pub(crate) fn adopt(
        &mut self,
        firmware: &mut Firmware<'_>,
        zone: &Zone,
        (len, protection): (usize, Protection),
        make: impl FnOnce(&mut Bus<'_>) -> Result<Dma>,
    ) -> Result<(u64, Buffer)> {
        let (buffer, mut bytes) = (self.reserve(&firmware.bus, zone, 1)?, 0..0);
        let made = make(&mut firmware.bus).map(|block| {
            let start = block.bus_address().unwrap_or(0) & PAGE_MASK;
            bytes = start..start.wrapping_add(len.min(block.len()) as u64);
            self.put(&buffer, block);
        });
        let start = bytes.start;
        // SAFETY: it lists no pages.
        Ok((start, unsafe { self.map(firmware, (buffer, made), zone, bytes, protection, None) }?))
    }

    /// [`adopt`](Self::adopt), for bytes that their owner has made reachable at these pages.
    ///
    /// # Safety
    ///
    /// As for [`Mthca::register_region`](crate::Mthca::register_region).
    pub(crate) unsafe fn adopt_pages(
        &mut self,
        firmware: &mut Firmware<'_>,
        zone: &Zone,
        (bytes, protection): (NonNull<[u8]>, Protection),
        pages: &[u64],
    ) -> Result<(u64, Buffer)> {
        let buffer = self.reserve(&firmware.bus, zone, 1)?;
        let start = (bytes.cast::<u8>().addr().get() % PAGE_LEN) as u64;
        let range = start..start.wrapping_add(bytes.len() as u64);
        // SAFETY: the caller keeps the bytes, at those pages, for as long as the buffer has them.
        unsafe {
            self.put(&buffer, Dma::borrowed(bytes));
            Ok((start, self.map(firmware, (buffer, Ok(())), zone, range, protection, Some(pages))?))
        }
    }

    fn reserve(&mut self, bus: &Bus<'_>, zone: &Zone, blocks: u32) -> Result<Buffer> {
        bus.ensure_running()?;
        let blocks = self.tables.taken_blocks.take(zone.blocks.clone(), blocks).ok_or(FULL)?;
        Ok(Buffer { blocks, epoch: self.state.epoch, ..Buffer::default() })
    }

    fn put(&mut self, buffer: &Buffer, block: Dma) {
        if let Some(place) = self.blocks(buffer).first_mut() {
            *place = Some(block);
        }
    }

    /// Gives a key to a buffer that has been filled. After any failure the buffer is freed.
    ///
    /// # Safety
    ///
    /// `listed`, if given, has the bus addresses of the buffer's own pages.
    unsafe fn map(
        &mut self,
        firmware: &mut Firmware<'_>,
        (mut buffer, filled): (Buffer, Result),
        zone: &Zone,
        bytes: Range<u64>,
        Protection { pd, access }: Protection,
        listed: Option<&[u64]>,
    ) -> Result<Buffer> {
        let mapped = filled.and_then(|()| {
            let pages = u32::try_from(bytes.end.div_ceil(PAGE_LEN as u64)).map_err(|_| FULL)?;
            let (among, count) = (zone.first_segment..u32::MAX, pages.div_ceil(SEGMENT_PAGES));
            buffer.segments = self.tables.taken_segments.take(among, count).ok_or(FULL)?;
            buffer.mpt = self.tables.taken_mpts.take(0..u32::MAX, 1).ok_or(FULL)?;
            let mpts = self.state.mpts;
            buffer.key = mpts.number(buffer.mpt.start(), self.next_generation());
            let offset = u64::from(buffer.segments.start()).wrapping_mul(SEGMENT_LEN.into());
            let mtt = self.state.mtt.wrapping_add(offset);
            let blocks = &*self.blocks(&buffer);
            let address = |page: u32| match (listed, blocks) {
                (Some(listed), _) => listed.get(page as usize).copied(),
                (None, [Some(block)]) => {
                    let first = block.bus_address()? & !PAGE_MASK;
                    first.checked_add(u64::from(page).wrapping_mul(PAGE_LEN as u64))
                }
                (None, _) => blocks.get(page as usize)?.as_ref()?.bus_address(),
            };
            let mut entry = Mpt::ZERO;
            entry
                .set(Mpt::FLAGS, Mpt::flags(access))
                .set(Mpt::KEY, buffer.key)
                .set(Mpt::PD, pd)
                .set(Mpt::START, bytes.start)
                .set(Mpt::LENGTH, bytes.end.wrapping_sub(bytes.start))
                .set(Mpt::MTT_ADDRESS, mtt);
            // SAFETY: the segments are this buffer's alone and get its own pages, which stay in the
            // tables until `free` has revoked the key.
            unsafe {
                write_mtt(firmware, mtt, pages, &address)?;
                firmware.fill_inbox(&entry.0)?;
                firmware.run_unchecked(command::SW2HW_MPT.on(mpts.entry(buffer.key)), 0)
            }
        });
        match mapped {
            Ok(()) => Ok(buffer),
            // SAFETY: the card has refused the key, has never heard of it, or has a fault.
            Err(error) => unsafe { self.discard(&mut firmware.bus, buffer) }.and(Err(error)),
        }
    }

    /// Revokes the key and frees the memory. It fails if the card can still reach that.
    pub(crate) fn free(&mut self, firmware: &mut Firmware<'_>, buffer: Buffer) -> Result {
        if self.blocks(&buffer).is_empty() {
            return Ok(());
        }
        firmware.reclaim(command::HW2SW_MPT.on(self.state.mpts.entry(buffer.key)));
        // SAFETY: the key is revoked, or the card has a fault.
        unsafe { self.discard(&mut firmware.bus, buffer) }
    }

    /// The blocks of a card that cannot be stopped stay in the tables, until a reset.
    ///
    /// # Safety
    ///
    /// The card does not have the buffer's key, or has a fault.
    unsafe fn discard(&mut self, bus: &mut Bus<'_>, buffer: Buffer) -> Result {
        bus.ensure_stoppable()?;
        for block in self.blocks(&buffer).iter_mut().filter_map(Option::take) {
            // SAFETY: no key opens it, or the card is off the bus.
            unsafe { block.free(bus.platform) };
        }
        self.tables.taken_blocks.give_back(buffer.blocks);
        self.tables.taken_segments.give_back(buffer.segments);
        self.tables.taken_mpts.give_back(buffer.mpt);
        Ok(())
    }

    /// Takes the card off the bus and frees every buffer. It says `false` if the card stays on.
    pub(super) fn free_all(&mut self, bus: &mut Bus<'_>) -> bool {
        if !bus.stop_dma() {
            return false;
        }
        let MemoryTables { blocks, taken_blocks, taken_segments, taken_mpts } = &mut self.tables;
        for block in blocks.iter_mut().filter_map(Option::take) {
            // SAFETY: the card is off the bus, and only a reset lets it back on.
            unsafe { block.free(bus.platform) };
        }
        [taken_blocks, taken_segments, taken_mpts].into_iter().for_each(Runs::clear);
        self.state.epoch = self.state.epoch.wrapping_add(1);
        true
    }

    fn blocks(&mut self, buffer: &Buffer) -> &mut [Option<Dma>] {
        if buffer.epoch == self.state.epoch {
            buffer.blocks.of(self.tables.blocks)
        } else {
            &mut []
        }
    }

    /// Whether it has outlasted the last reset.
    pub(crate) fn has(&mut self, buffer: &Buffer) -> bool {
        !self.blocks(buffer).is_empty()
    }

    /// Where the CPU has some bytes of a buffer that is one block.
    pub(crate) fn span(&mut self, buffer: &Buffer, offset: usize, len: usize) -> Option<*mut u8> {
        self.blocks(buffer).first()?.as_ref()?.span(offset, len)
    }

    /// Visits each block that a range touches, with the offset in it and its part of the range.
    #[inline]
    fn for_each_block(
        &mut self,
        buffer: &Buffer,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&mut Dma, usize, Range<usize>),
    ) {
        let blocks = self.blocks(buffer);
        let (first, mut within) =
            if blocks.len() == 1 { (0, offset) } else { (offset / PAGE_LEN, offset % PAGE_LEN) };
        let mut done = 0usize;
        for block in blocks.iter_mut().skip(first).flatten() {
            let end = len.min(done.saturating_add(block.len().saturating_sub(within)));
            visit(block, within, done..end);
            if end == len {
                return;
            }
            (within, done) = (0, end);
        }
    }

    pub(crate) fn read(&mut self, buffer: &Buffer, offset: usize, into: &mut [u8]) {
        self.for_each_block(buffer, offset, into.len(), |block, within, part| {
            block.read(within, into.get_mut(part).unwrap_or_default());
        });
    }

    pub(crate) fn write(&mut self, buffer: &Buffer, offset: usize, from: &[u8]) {
        self.for_each_block(buffer, offset, from.len(), |block, within, part| {
            block.write(within, from.get(part).unwrap_or_default());
        });
    }

    pub(crate) fn write_word(&mut self, buffer: &Buffer, offset: u32, word: u32) {
        self.write(buffer, offset as usize, &word.to_be_bytes());
    }
}

/// # Safety
///
/// As for [`Firmware::run_unchecked`], of the pages that `address` gives.
unsafe fn write_mtt(
    firmware: &mut Firmware<'_>,
    mtt: u64,
    pages: u32,
    address: &dyn Fn(u32) -> Option<u64>,
) -> Result {
    for first in (0..pages).step_by(ENTRIES_PER_WRITE as usize) {
        let offset = u64::from(first).wrapping_mul(MTT_ENTRY_LEN.into());
        firmware.fill_inbox(&mtt.wrapping_add(offset).to_be_bytes())?;
        // The firmware wants an even number. Segments are even, so the extra entry is ours.
        let entries = pages.wrapping_sub(first).min(ENTRIES_PER_WRITE).wrapping_add(1) & !1;
        let places = (MTT_HEADER_LEN as usize..PAGE_LEN).step_by(MTT_ENTRY_LEN as usize);
        for (page, place) in (first..first.wrapping_add(entries)).zip(places) {
            let entry = address(page).filter(|_| page < pages).map_or(0, |at| at | PAGE_PRESENT);
            firmware.write_inbox(place, &entry.to_be_bytes());
        }
        // SAFETY: the caller vouches for the pages.
        unsafe { firmware.run_unchecked(command::WRITE_MTT.on(entries), 0) }?;
    }
    Ok(())
}
