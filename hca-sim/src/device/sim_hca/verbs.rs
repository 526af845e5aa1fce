//! The simulated HCA's data queue pairs.

use std::ops::Range;
use std::rc::Rc;

use mad_core::Route;
use mad_core::driver::DriverError;
use mad_core::qp::{Access, QpAttributes, QpState, QpType};
use mad_core::verbs::provider::{Backing, Objects, post_each, require};
use mad_core::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Handle, Notify, Pd, Qp, QpConfig, QpStatus,
    ReceiveWork, Region, RegisterError, RemoteAddress, SendWork, Srq, SrqConfig, Verbs,
    WorkCompletion,
};
use mad_core::wire::{Gid, Lid, Qpn};

use super::SimHca;
use super::host::wakes;
use super::objects::{CompletionQueue, ForeignMemory, Memory, QueuePair, SharedQueue, Tables};
use super::posting::report;
use super::transition::check_route;
use crate::arena::zeros;
use crate::device::transport::Service;

type Result<T = ()> = std::result::Result<T, DriverError>;

const MAX_REGION_LEN: usize = 1 << 31;

impl SimHca {
    fn objects(&mut self) -> Objects<'_, Tables> {
        self.data().resources.tables.objects()
    }

    fn create_region(
        &mut self,
        (pd, len, access, backing): (Pd, usize, Access, Backing),
        memory: impl FnOnce() -> Result<Memory>,
    ) -> Result<Region> {
        require(len <= MAX_REGION_LEN, "a region has at most 2 GiB")?;
        let make = |handle| Ok((Memory::start(handle), memory()?));
        self.data().resources.tables.with_room().create_region(pd, len, access, backing, make)
    }

    /// A region that peers know by these addresses. [`Verbs::free_region`] releases it.
    pub(crate) fn register_foreign(
        &mut self,
        pd: Pd,
        addresses: Range<u64>,
        access: Access,
        memory: Rc<dyn ForeignMemory>,
    ) -> Result<Region> {
        let len = usize::try_from(addresses.end.saturating_sub(addresses.start)).unwrap_or(0);
        let make = |handle: Handle| {
            let key = Memory::start(handle).key();
            let has_key = Memory::index_of(key) == handle.index();
            let made = (RemoteAddress::new(addresses.start, key), Memory::Foreign(memory));
            has_key.then_some(made).ok_or(DriverError::Exhausted("the table of keys"))
        };
        self.data().resources.tables.with_room().create_region(
            pd,
            len,
            access,
            Backing::Allocated,
            make,
        )
    }

    fn copy(
        &mut self,
        (region, offset, len): (Region, usize, usize),
        copy: impl FnOnce(&mut Memory) -> bool,
    ) -> Result {
        let mut objects = self.objects();
        let region = objects.regions.get(region)?;
        region.check_bounds(offset, len)?;
        require(copy(&mut region.device), "the region's memory has gone")
    }

    /// Has a QP give up a receive that it is filling from its SRQ, which a reset would lose.
    fn leave_srq(&mut self, qp: Qp) -> Result {
        let mut objects = self.objects();
        let object = objects.qps.get(qp)?;
        if object.config().srq().is_some()
            && !matches!(object.state(), QpState::Reset | QpState::Init)
        {
            let qpn = object.id().number();
            self.with_engine(|engine, env| engine.fail(env, qpn));
        }
        Ok(())
    }
}

impl Verbs for SimHca {
    fn limits(&self) -> DeviceLimits {
        super::host::limits(self.chip.node.port_count())
    }

    fn alloc_pd(&mut self) -> Result<Pd> {
        self.data().resources.tables.with_room().alloc_pd()
    }

    fn dealloc_pd(&mut self, pd: Pd) -> Result {
        self.objects().dealloc_pd(pd)
    }

    fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region> {
        self.create_region((pd, len, access, Backing::Allocated), || {
            zeros(len).map(Memory::Allocated).ok_or(DriverError::Exhausted("the process's memory"))
        })
    }

    fn free_region(&mut self, region: Region) -> Result {
        self.objects().destroy_region(region, Backing::Allocated).map(drop)
    }

    fn register_memory(
        &mut self,
        pd: Pd,
        mut bytes: &'static mut [u8],
        access: Access,
    ) -> std::result::Result<Region, RegisterError> {
        self.create_region((pd, bytes.len(), access, Backing::Registered), || {
            Ok(Memory::Registered(std::mem::take(&mut bytes)))
        })
        .map_err(|error| RegisterError::new(error, bytes))
    }

    fn deregister_memory(&mut self, region: Region) -> Result<&'static mut [u8]> {
        match self.objects().destroy_region(region, Backing::Registered)? {
            Memory::Registered(bytes) => Ok(bytes),
            _ => unreachable!("the table has checked its backing"),
        }
    }

    fn region_part(&mut self, region: Region, offset: usize, len: usize) -> Result<&mut [u8]> {
        let bytes = self.objects().idle_part(region, offset, len)?.bytes();
        Ok(&mut bytes.ok_or(DriverError::Invalid("the bytes are another process's"))?[offset..]
            [..len])
    }

    fn read_region(&mut self, region: Region, offset: usize, into: &mut [u8]) -> Result {
        self.copy((region, offset, into.len()), |memory| memory.read(offset, into))
    }

    fn write_region(&mut self, region: Region, offset: usize, from: &[u8]) -> Result {
        self.copy((region, offset, from.len()), |memory| memory.write(offset, from))
    }

    fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle> {
        let (data, chip) = self.data_and_chip();
        let make = || check_route(chip, port, route).map(|()| *route);
        data.resources.tables.with_room().create_ah(pd, port, make)
    }

    fn destroy_ah(&mut self, handle: AddressHandle) -> Result {
        self.objects().destroy_ah(handle).map(drop)
    }

    fn create_cq(&mut self, entries: usize) -> Result<Cq> {
        let queue = CompletionQueue { capacity: entries.max(1), ..Default::default() };
        self.data().resources.tables.with_room().create_cq(entries, |_| Ok(queue))
    }

    fn destroy_cq(&mut self, cq: Cq) -> Result {
        self.objects().destroy_cq(cq).map(drop)
    }

    fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result {
        let mut objects = self.objects();
        let queue = &mut objects.cqs.get(cq)?.device;
        // Asking for less does not undo an earlier request for any completion.
        let notify = queue.armed.take().filter(|&armed| armed == Notify::Any).unwrap_or(notify);
        if queue.entries.iter().any(|(_, done)| wakes(notify, done)) {
            objects.raise(AsyncEvent::Completion(cq));
        } else {
            queue.armed = Some(notify);
        }
        Ok(())
    }

    fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize> {
        let mut objects = self.objects();
        for (polled, place) in into.iter_mut().enumerate() {
            let queue = &mut objects.cqs.get(cq)?.device;
            match queue.entries.pop_front() {
                Some((qp, done)) => *place = report(&mut objects, qp, &done)?,
                None if queue.has_overrun && polled == 0 => {
                    return Err(DriverError::Device("the completion queue overran"));
                }
                None => return Ok(polled),
            }
        }
        Ok(into.len())
    }

    fn create_srq(&mut self, config: &SrqConfig) -> Result<Srq> {
        let queue = SharedQueue { depth: config.depth(), ..Default::default() };
        self.data().resources.tables.with_room().create_srq(config, |_| Ok(queue))
    }

    fn destroy_srq(&mut self, srq: Srq) -> Result {
        for (posted, _) in self.objects().destroy_srq(srq)?.posted.into_values() {
            self.objects().release(posted.holds);
        }
        self.data().engine.destroy_shared(srq.handle().index());
        Ok(())
    }

    fn post_srq_recv(&mut self, srq: Srq, work: &[ReceiveWork<'_>]) -> Result<usize> {
        post_each(work, |request| self.post_one_shared(srq, request))
    }

    fn arm_srq(&mut self, srq: Srq, limit: usize) -> Result {
        self.objects().srq_to_arm(srq, limit).map(|queue| queue.limit = limit)
    }

    fn create_qp(&mut self, config: &QpConfig) -> Result<Qp> {
        let qpn = self.data().resources.unused_qpn();
        let make = |_| Ok((qpn, QueuePair::default()));
        let qp = self.data().resources.tables.with_room().create_qp(config, make)?;
        self.data().resources.numbers.insert(qpn, qp);
        let service = match config.qp_type() {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            _ => Service::Ud,
        };
        self.data().engine.create(qpn, service);
        Ok(qp)
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result {
        self.objects().check_destroy_qp(qp)?;
        self.leave_srq(qp)?;
        self.discard_work(qp)?;
        let qpn = self.objects().qps.get(qp)?.id().number();
        self.data().engine.destroy(qpn);
        self.data().resources.numbers.remove(&qpn);
        self.objects().destroy_qp(qp).map(drop)
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result {
        let mut objects = self.objects();
        let (change, object) = (objects.check_modify(qp, attributes)?, objects.qps.get(qp)?);
        if (change.from(), change.to()) == (QpState::Rts, QpState::Sqd) {
            object.device.notify_when_drained = change.notify_when_drained().unwrap_or(false);
        }
        let (qpn, srq) = (object.id().number(), object.config().srq());
        if matches!(change.to(), QpState::Reset | QpState::Error) {
            self.leave_srq(qp)?;
        }
        self.carry_out(qpn, &change)?;
        self.objects().qps.get(qp)?.set_state(change.to());
        if let Some(srq) = srq {
            self.data().engine.share_receives(qpn, srq.handle().index());
        }
        if change.to() == QpState::Reset { self.discard_work(qp) } else { Ok(()) }
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpStatus> {
        let data = self.data();
        let mut objects = data.resources.tables.objects();
        let object = objects.qps.get(qp)?;
        let status = data.engine.status(object.id().number()).ok_or(DriverError::Stale("QP"))?;
        object.set_state(status.state());
        Ok(status)
    }

    fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize> {
        post_each(work, |request| self.post_one_send(qp, request))
    }

    fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize> {
        post_each(work, |request| self.post_one_receive(qp, request))
    }

    fn probe(&mut self, qp: Qp) -> Result {
        self.post_probe(qp)
    }

    fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        let membership = (group, self.objects().check_multicast(qp, group, lid)?.number());
        if !self.data().resources.groups.contains(&membership) {
            self.objects().count_group(qp, 1)?;
            self.data().resources.groups.insert(membership);
        }
        Ok(())
    }

    fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        let membership = (group, self.objects().check_multicast(qp, group, lid)?.number());
        require(
            self.data().resources.groups.remove(&membership),
            "the QP is not attached to that group",
        )?;
        self.objects().count_group(qp, -1)
    }

    fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.objects().poll_event()
    }

    fn claim_connection(&mut self, qpn: Qpn) {
        if let Some(&qp) = self.data().resources.numbers.get(&qpn)
            && let Ok(object) = self.objects().qps.get(qp)
        {
            object.claim_connection();
        }
    }

    fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        self.objects().poll_connection_event()
    }
}
