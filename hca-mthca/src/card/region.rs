//! Memory regions.

use mad_core::driver::{DriverError, Users};
use mad_core::qp::Access;
use mad_core::verbs::{Handle, Pd, Region, RemoteAddress};

use super::translation::{Mapping, Owner, Pages};
use super::{Card, require};
use crate::arena::Share;
use crate::dma::Memory;
use crate::records::RegionRecord;
use crate::table::Object;
use crate::{PAGE_LEN, Result};

const REMOTE_CHANGES: Access = Access::REMOTE_WRITE.union(Access::REMOTE_ATOMIC);
const REMOTE: Access = REMOTE_CHANGES.union(Access::REMOTE_READ);

impl RegionRecord {
    pub(super) fn require_inside(&self, offset: usize, len: usize) -> Result {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        require(is_inside, "the bytes reach past the end of the region")
    }

    fn require_idle(&self) -> Result {
        Users::NONE.with_work_requests(self.work_requests).require_none(Self::KIND)
    }
}

impl<'a> Card<'a> {
    /// Checks a request for a region, and gives the indices of its domain and of a free record.
    fn plan_region(&self, pd: Pd, len: usize, access: Access) -> Result<(u32, u32)> {
        let pd = self.tables.pds.index_of(pd.handle())?;
        self.ensure_running()?;
        require(len != 0, "a region has at least one byte")?;
        require(
            access.contains(Access::LOCAL_WRITE) || access.difference(REMOTE_CHANGES) == access,
            "remote write and atomic access need LOCAL_WRITE too",
        )?;
        Ok((pd, self.tables.regions.vacancy()?))
    }

    pub(crate) fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region> {
        let place = self.plan_region(pd, len, access)?;
        // A size that can never be mapped must not reach the platform's allocator.
        if len.div_ceil(PAGE_LEN) > self.state.profile.region_pages() as usize {
            return Err(DriverError::Exhausted("the profile's region pages"));
        }
        let memory = Memory::alloc(self.bus.platform, len)?;
        let pages = Pages::Contiguous(memory.bus_address());
        self.add_region(place, memory, (0, len), pages, access)
    }

    pub(crate) fn register_region(
        &mut self,
        pd: Pd,
        memory: Memory,
        (address, len): (usize, usize),
        pages: &[u64],
        access: Access,
    ) -> Result<Region> {
        let (place, start) = (self.plan_region(pd, len, access)?, address % PAGE_LEN);
        require(
            pages.len() == start.saturating_add(len).div_ceil(PAGE_LEN),
            "the pages are not as many as the bytes touch",
        )?;
        require(
            pages.iter().all(|page| page.is_multiple_of(PAGE_LEN as u64)),
            "a page's bus address is not a multiple of PAGE_LEN",
        )?;
        self.add_region(place, memory, (start as u64, len), Pages::Listed(pages), access)
    }

    fn add_region(
        &mut self,
        (pd, index): (u32, u32),
        memory: Memory,
        (start, len): (u64, usize),
        pages: Pages<'_>,
        access: Access,
    ) -> Result<Region> {
        // The memory is in the table before the card hears of it, so a reset always finds it.
        *self.tables.regions.at(index)? =
            RegionRecord { pd, memory, start, len, access: access.bits(), ..Default::default() };
        let (owner, number) = (Owner::Region(index), self.state.resources.pd_number(pd));
        let mapping = Mapping { owner, pd: number, access, start, len: len as u64, pages };
        let translation = match self.map(&mapping, Share::of_data(&self.state.profile)) {
            Ok(translation) => translation,
            Err(error) => return self.free_memory_of(index).and(Err(error)),
        };
        let (record, generation) = (self.tables.regions.at(index)?, self.state.next_generation());
        (record.generation, record.translation) = (generation, translation);
        let pd = self.tables.pds.at(pd)?;
        pd.regions = pd.regions.wrapping_add(1);
        let remote = RemoteAddress::new(start, translation.key);
        Ok(Region::new(Handle::new(index, generation), len, remote))
    }

    fn free_memory_of(&mut self, index: u32) -> Result {
        self.ensure_memory_is_safe()?;
        core::mem::take(self.tables.regions.at(index)?).memory.free(self.bus.platform);
        Ok(())
    }

    pub(crate) fn free_region(&mut self, region: Region) -> Result {
        self.tables.regions.find(region.handle())?.require_idle()?;
        self.remove_region(region.handle().index())
    }

    /// Frees the region at an index, if there is one.
    pub(super) fn remove_region(&mut self, index: u32) -> Result {
        let &RegionRecord { generation, pd, translation, .. } = self.tables.regions.get(index)?;
        if generation == 0 {
            return Ok(());
        }
        self.unmap(translation);
        self.free_memory_of(index)?;
        let pd = self.tables.pds.at(pd)?;
        pd.regions = pd.regions.wrapping_sub(1);
        Ok(())
    }

    /// The memory and the length of a region that the card cannot touch.
    pub(crate) fn idle_region(self, region: Region) -> Result<(&'a mut Memory, usize)> {
        let record = self.tables.regions.find(region.handle())?;
        let access = Access::from_bits_retain(record.access);
        record.require_idle()?;
        require(
            access.difference(REMOTE) == access,
            "a peer may reach the region at any time; use read_region and write_region",
        )?;
        self.ensure_memory_is_safe()?;
        let record = self.tables.regions.into_record(region.handle().index())?;
        Ok((&mut record.memory, record.len))
    }

    pub(crate) fn read_region(&mut self, region: Region, offset: usize, into: &mut [u8]) -> Result {
        let record = self.tables.regions.find(region.handle())?;
        record.require_inside(offset, into.len())?;
        self.bus.platform.read_barrier();
        record.memory.read(offset, into);
        Ok(())
    }

    pub(crate) fn write_region(&mut self, region: Region, offset: usize, from: &[u8]) -> Result {
        self.tables.regions.find(region.handle())?.require_inside(offset, from.len())?;
        self.tables.regions.at(region.handle().index())?.memory.write(offset, from);
        self.bus.platform.write_barrier();
        Ok(())
    }
}
