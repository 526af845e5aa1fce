//! A context's protection domains, with their regions and address handles.
//!
//! libibverbs lets a program release what posted work still names, and post work with a wrong key.
//! The adapter's verbs allow neither. So a release may be put off, and each domain has a region and
//! an address that stand in for wrong ones, and fail when the work's turn comes.

use std::collections::BTreeMap;
use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::Route;
use mad_core::qp::Access;
use mad_core::verbs::{AddressHandle, Pd, Region, Segment, Verbs};
use mad_core::wire::Lid;
use rustix::io::{Errno, Result};

use super::abi::{RegisterMemory, Sge};
use super::memory::{Process, Registered};
use crate::server::host::abi::errno;

/// Binding windows, huge pages, and the range of flags that a device may ignore.
const HARMLESS_ACCESS: u32 = 1 << 4 | 1 << 7 | 0x3ff0_0000;
/// Zero-based addresses and paging on demand.
const UNSUPPORTED_ACCESS: u32 = 1 << 5 | 1 << 6;

#[derive(Clone, Copy)]
pub(super) struct Domain {
    pub(super) pd: Pd,
    absent: Region,
    pub(super) nowhere: AddressHandle,
}

impl Domain {
    /// Bytes that cannot be reached.
    pub(super) fn absent(&self, len: u32) -> Segment {
        self.absent.segment(0, len.min(i32::MAX as u32))
    }
}

struct Mr {
    region: Region,
    pd: Pd,
    is_writable: bool,
    memory: Rc<Registered>,
}

#[derive(Default)]
pub(super) struct Domains {
    pds: BTreeMap<u32, Domain>,
    /// By key.
    regions: BTreeMap<u32, Mr>,
    handles: BTreeMap<u32, (AddressHandle, Pd)>,
    /// Released by the program, and held by posted work.
    held_regions: Vec<Region>,
    held_handles: Vec<AddressHandle>,
}

impl Domains {
    pub(super) fn get(&self, handle: u32) -> Result<Domain> {
        self.pds.get(&handle).copied().ok_or(Errno::INVAL)
    }

    pub(super) fn allocate(&mut self, fabric: &mut Fabric, port: PortId) -> Result<u32> {
        let pd = fabric.verbs(port).alloc_pd().map_err(errno)?;
        let memory = Rc::new(Registered::new(None, 0, 0));
        let absent = fabric.register_foreign(port, pd, 0..1 << 31, Access::LOCAL_WRITE, memory);
        let verbs = fabric.verbs(port);
        let absent = absent.inspect_err(|_| _ = verbs.dealloc_pd(pd)).map_err(errno)?;
        let nowhere = verbs.create_ah(pd, 1, &Route::to(Lid::new(1))).map_err(errno)?;
        self.pds.insert(pd.handle().index(), Domain { pd, absent, nowhere });
        Ok(pd.handle().index())
    }

    /// The domain must have no queues.
    pub(super) fn deallocate(&mut self, verbs: &mut dyn Verbs, handle: u32) -> Result<()> {
        let Domain { pd, absent, nowhere } = self.get(handle)?;
        if self.regions.values().any(|mr| mr.pd == pd) || self.handles.values().any(|ah| ah.1 == pd)
        {
            return Err(Errno::BUSY);
        }
        self.pds.remove(&handle);
        self.held_regions.push(absent);
        self.held_handles.push(nowhere);
        self.release(verbs);
        verbs.dealloc_pd(pd).map_err(errno)
    }

    /// Gives the key, which is also the handle.
    pub(super) fn register(
        &mut self,
        (fabric, port): (&mut Fabric, PortId),
        command: &RegisterMemory,
        process: Rc<Process>,
    ) -> Result<u32> {
        if command.access & UNSUPPORTED_ACCESS != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let access = Access::from_bits_retain(command.access & !HARMLESS_ACCESS);
        let end = command.iova.checked_add(command.len).filter(|_| access.bits() < 1 << 4);
        let end =
            end.filter(|_| command.start.checked_add(command.len).is_some_and(|end| end < 1 << 63));
        let (pd, addresses) = (self.get(command.pd)?.pd, command.iova..end.ok_or(Errno::INVAL)?);
        let memory = Rc::new(Registered::new(Some(process), command.start, command.len));
        let region =
            fabric.register_foreign(port, pd, addresses, access, memory.clone()).map_err(errno)?;
        let is_writable = access.contains(Access::LOCAL_WRITE);
        self.regions.insert(region.remote().key(), Mr { region, pd, is_writable, memory });
        Ok(region.remote().key())
    }

    pub(super) fn deregister(&mut self, verbs: &mut dyn Verbs, key: u32) -> Result<()> {
        let mr = self.regions.remove(&key).ok_or(Errno::INVAL)?;
        mr.memory.revoke();
        self.held_regions.push(mr.region);
        self.release(verbs);
        Ok(())
    }

    /// The provider takes a handle of 0 for an Ethernet address.
    pub(super) fn create_ah(
        &mut self,
        verbs: &mut dyn Verbs,
        pd: u32,
        port: u8,
        route: &Route,
    ) -> Result<u32> {
        let pd = self.get(pd)?.pd;
        let handle = verbs.create_ah(pd, port, route).map_err(errno)?;
        self.handles.insert(handle.handle().index() + 1, (handle, pd));
        Ok(handle.handle().index() + 1)
    }

    pub(super) fn destroy_ah(&mut self, verbs: &mut dyn Verbs, handle: u32) -> Result<()> {
        self.held_handles.push(self.handles.remove(&handle).ok_or(Errno::INVAL)?.0);
        self.release(verbs);
        Ok(())
    }

    pub(super) fn address_handle(&self, handle: u32) -> Option<AddressHandle> {
        self.handles.get(&handle).map(|it| it.0)
    }

    /// The bytes that a work request of this domain names, or as many that cannot be reached.
    pub(super) fn segment(&self, domain: &Domain, sge: &Sge, writes: bool) -> Segment {
        let mr = self
            .regions
            .get(&sge.key)
            .filter(|mr| mr.pd == domain.pd && (mr.is_writable || !writes));
        let segment = mr.and_then(|mr| {
            let offset =
                usize::try_from(sge.address.checked_sub(mr.region.remote().address())?).ok()?;
            let fits = offset.checked_add(sge.len as usize)? <= mr.region.size();
            fits.then(|| mr.region.segment(offset, sge.len))
        });
        segment.unwrap_or(domain.absent(sge.len))
    }

    /// Frees what no work holds any more.
    pub(super) fn release(&mut self, verbs: &mut dyn Verbs) {
        self.held_regions.retain(|&region| verbs.free_region(region).is_err());
        self.held_handles.retain(|&handle| verbs.destroy_ah(handle).is_err());
    }

    /// The queues must have gone.
    pub(super) fn close(mut self, verbs: &mut dyn Verbs) {
        self.held_regions
            .extend(std::mem::take(&mut self.regions).into_values().map(|mr| mr.region));
        self.held_handles.extend(std::mem::take(&mut self.handles).into_values().map(|ah| ah.0));
        while let Some((&handle, _)) = self.pds.first_key_value() {
            let _ = self.deallocate(verbs, handle);
        }
    }
}
