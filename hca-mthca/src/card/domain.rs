//! Protection domains and address handles, which exist only in the driver's tables.

use mad_core::Route;
use mad_core::driver::Users;
use mad_core::verbs::{AddressHandle, Handle, Pd};

use super::{Card, require};
use crate::Result;
use crate::hw::address::AddressVector;
use crate::records::{AhRecord, PdRecord};
use crate::table::Object;

impl Card<'_> {
    pub(crate) fn alloc_pd(&mut self) -> Result<Pd> {
        self.ensure_running()?;
        let (index, generation) = (self.tables.pds.vacancy()?, self.state.next_generation());
        *self.tables.pds.at(index)? = PdRecord { generation, ..PdRecord::default() };
        Ok(Pd::new(Handle::new(index, generation)))
    }

    pub(crate) fn dealloc_pd(&mut self, pd: Pd) -> Result {
        let record = self.tables.pds.find(pd.handle())?;
        Users::NONE
            .with_qps(record.qps)
            .with_regions(record.regions)
            .with_address_handles(record.address_handles)
            .require_none(PdRecord::KIND)?;
        self.tables.pds.at(pd.handle().index())?.generation = 0;
        Ok(())
    }

    /// Each send copies the vector into its QP's buffer, so a handle takes no DMA memory.
    pub(crate) fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle> {
        let pd = self.tables.pds.index_of(pd.handle())?;
        self.ensure_running()?;
        require(self.port_index(port).is_ok(), "the port is not one of the card's")?;
        let (number, guids) = (self.state.resources.pd_number(pd), self.state.limits.guids);
        let vector =
            AddressVector::for_datagrams(self.local_route(port, route)?, port, number, guids);
        let (index, generation) =
            (self.tables.address_handles.vacancy()?, self.state.next_generation());
        *self.tables.address_handles.at(index)? =
            AhRecord { generation, pd, vector: vector.0, work_requests: 0 };
        let pd = self.tables.pds.at(pd)?;
        pd.address_handles = pd.address_handles.wrapping_add(1);
        Ok(AddressHandle::new(Handle::new(index, generation)))
    }

    pub(crate) fn destroy_ah(&mut self, handle: AddressHandle) -> Result {
        let record = self.tables.address_handles.find(handle.handle())?;
        Users::NONE.with_work_requests(record.work_requests).require_none(AhRecord::KIND)?;
        let pd = self.tables.pds.at(record.pd)?;
        pd.address_handles = pd.address_handles.wrapping_sub(1);
        self.tables.address_handles.at(handle.handle().index())?.generation = 0;
        Ok(())
    }
}
