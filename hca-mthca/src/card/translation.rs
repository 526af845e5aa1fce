//! Gives memory to the card through the MTT and the MPT, and takes it back.

use mad_core::driver::DriverError;
use mad_core::qp::Access;

use super::Card;
use crate::arena::Share;
use crate::bus::{Buffer, Translation};
use crate::dma::Memory;
use crate::hw::command;
use crate::hw::context::{MTT_ENTRY_LEN, Mpt, PAGE_PRESENT, SEGMENT_LEN, SEGMENT_PAGES};
use crate::queue::pages_for;
use crate::{PAGE_LEN, Result};

/// The inbox of WRITE_MTT: an address, a reserved word, and the entries.
const MTT_HEADER_LEN: u32 = 16;
const ENTRIES_PER_WRITE: u32 = (PAGE_LEN as u32 - MTT_HEADER_LEN) / MTT_ENTRY_LEN;

/// Whose memory it is. Each owner has its own entry of the MPT.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    EventQueue,
    Cq(u32),
    Qp(u32),
    Region(u32),
}

/// Where the bus addresses of some memory's pages are to be had.
#[derive(Clone, Copy)]
pub(super) enum Pages<'a> {
    /// In the page table, from this index.
    Table(u32),
    /// They follow one another from this address.
    Contiguous(u64),
    Listed(&'a [u64]),
}

/// Memory as the card is to see it.
pub(super) struct Mapping<'a> {
    pub owner: Owner,
    /// The card's number for the domain.
    pub pd: u32,
    pub access: Access,
    /// The address of the first byte, which is also its offset in the first page.
    pub start: u64,
    pub len: u64,
    pub pages: Pages<'a>,
}

impl Card<'_> {
    pub(super) fn map(&mut self, mapping: &Mapping<'_>, share: Share) -> Result<Translation> {
        const FULL: DriverError = DriverError::Exhausted("the profile's region or queue pages");
        let pages = mapping.start.saturating_add(mapping.len).div_ceil(PAGE_LEN as u64);
        let pages = u32::try_from(pages).map_err(|_| FULL)?;
        let segments = pages.div_ceil(SEGMENT_PAGES);
        let first_segment = self.tables.segment_runs.take(share.segments, segments).ok_or(FULL)?;

        let (cqs, qps) = (self.state.layout.cqs, self.state.layout.qps);
        let index = match mapping.owner {
            Owner::EventQueue => 0,
            Owner::Cq(index) => index.wrapping_add(1),
            Owner::Qp(index) => index.wrapping_add(1).wrapping_add(cqs),
            Owner::Region(index) => index.wrapping_add(1).wrapping_add(cqs).wrapping_add(qps),
        };
        let mpts = self.state.resources.mpts;
        let key = mpts.number(index, self.state.next_generation());
        let offset = u64::from(first_segment).wrapping_mul(SEGMENT_LEN.into());
        let mtt = self.state.resources.mtt.wrapping_add(offset);
        let mut entry = Mpt::ZERO;
        entry
            .set(Mpt::FLAGS, Mpt::flags(mapping.access))
            .set(Mpt::KEY, key)
            .set(Mpt::PD, mapping.pd)
            .set(Mpt::START, mapping.start)
            .set(Mpt::LENGTH, mapping.len)
            .set(Mpt::MTT_ADDRESS, mtt);
        self.write_mtt(mtt, mapping.pages, pages)
            .and_then(|()| self.run_with(command::SW2HW_MPT.on(mpts.entry(key)), &entry.0))
            .inspect_err(|_| self.tables.segment_runs.give_back(first_segment, segments))?;
        Ok(Translation { key, first_segment, segments })
    }

    fn write_mtt(&mut self, mtt: u64, pages: Pages<'_>, count: u32) -> Result {
        for first in (0..count).step_by(ENTRIES_PER_WRITE as usize) {
            let offset = u64::from(first).wrapping_mul(MTT_ENTRY_LEN.into());
            self.fill_inbox(&mtt.wrapping_add(offset).to_be_bytes())?;
            // The firmware wants an even number. Segments are even, so the extra entry is ours.
            let entries = count.wrapping_sub(first).min(ENTRIES_PER_WRITE).wrapping_add(1) & !1;
            let places = (MTT_HEADER_LEN..PAGE_LEN as u32).step_by(MTT_ENTRY_LEN as usize);
            for (page, place) in (first..first.wrapping_add(entries)).zip(places) {
                let entry =
                    if page < count { self.address_of(pages, page) | PAGE_PRESENT } else { 0 };
                self.write_inbox(place, &entry.to_be_bytes());
            }
            self.run_with_inbox(command::WRITE_MTT.on(entries))?;
        }
        Ok(())
    }

    fn address_of(&self, pages: Pages<'_>, page: u32) -> u64 {
        match pages {
            Pages::Table(first) => self.bus.page_address(first.wrapping_add(page)),
            Pages::Contiguous(first) => {
                first.wrapping_add(u64::from(page).wrapping_mul(PAGE_LEN as u64))
            }
            Pages::Listed(list) => list.get(page as usize).copied().unwrap_or(0),
        }
    }

    pub(super) fn unmap(&mut self, translation: Translation) {
        self.reclaim(command::HW2SW_MPT.on(self.state.resources.mpts.entry(translation.key)));
        self.tables.segment_runs.give_back(translation.first_segment, translation.segments);
    }

    /// Allocates a queue's memory, a page at a time, and maps it at address 0.
    pub(super) fn alloc_buffer(
        &mut self,
        (owner, share): (Owner, Share),
        len: u32,
        pd: u32,
        access: Access,
    ) -> Result<Buffer> {
        self.ensure_running()?;
        let pages = pages_for(len);
        let first_page = self.tables.page_runs.take(share.pages, pages);
        let first_page = first_page.ok_or(DriverError::Exhausted("the profile's queue pages"))?;
        let mut buffer = Buffer { first_page, pages, ..Buffer::default() };
        let len = u64::from(pages).wrapping_mul(PAGE_LEN as u64);
        let mapping = Mapping { owner, pd, access, start: 0, len, pages: Pages::Table(first_page) };
        let mut own_pages =
            self.bus.pages.iter_mut().skip(first_page as usize).take(pages as usize);
        buffer.translation = own_pages
            .try_for_each(|page| Memory::alloc(self.bus.platform, PAGE_LEN).map(|new| *page = new))
            .and_then(|()| self.map(&mapping, share))
            .inspect_err(|_| self.free_pages(buffer))?;
        Ok(buffer)
    }

    pub(super) fn free_buffer(&mut self, buffer: Buffer) {
        self.unmap(buffer.translation);
        self.free_pages(buffer);
    }

    /// Pages that the card could still reach stay in the table until a reset.
    fn free_pages(&mut self, Buffer { first_page, pages, .. }: Buffer) {
        if self.ensure_memory_is_safe().is_ok() {
            for page in self.bus.pages.iter_mut().skip(first_page as usize).take(pages as usize) {
                page.free(self.bus.platform);
            }
            self.tables.page_runs.give_back(first_page, pages);
        }
    }
}
