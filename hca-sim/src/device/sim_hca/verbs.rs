//! The simulated HCA's data queue pairs.

use std::collections::VecDeque;

use mad_core::Route;
use mad_core::driver::{CompletionStatus, DriverError, Users};
use mad_core::qp::{Access, QpAttributes, QpState, QpType};
use mad_core::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Notify, Pd, Qp, QpConfig, QpStatus, ReceiveWork,
    Region, RemoteAddress, SendWork, Verbs, WorkCompletion, WorkKind,
};
use mad_core::wire::{Gid, Lid, Mtu, Qpn};

use super::SimHca;
use super::host::{FIRST_DATA_QPN, wakes};
use super::mad::VENDOR_CODE;
use super::objects::{AhRecord, CqRecord, PdRecord, QpRecord, RegionRecord};
use super::posting::post_each;
use super::transition::{MAX_READ_DEPTH, require};
use crate::arena::zeros;
use crate::device::chip::PKEY_TABLE_LEN;
use crate::device::transport::{Done, Queue, Service};

const MAX_REGION_LEN: usize = 1 << 31;

impl SimHca {
    /// Forgets a QP's posted work and unpolled completions.
    fn clean(&mut self, qp: Qp) -> Result<(), DriverError> {
        self.retire(qp, Queue::Send, u64::MAX)?;
        self.retire(qp, Queue::Receive, u64::MAX)?;
        for cq in self.resources.qps.get(qp.handle())?.cqs() {
            self.resources
                .cqs
                .get(cq.handle())?
                .entries
                .retain(|(of, _)| of.handle() != qp.handle());
        }
        Ok(())
    }

    fn unused_qpn(&mut self) -> Qpn {
        let numbers = (self.resources.last_qpn + 1..Qpn::MULTICAST.get()).chain(FIRST_DATA_QPN..);
        let unused = numbers.map(Qpn::new).find(|qpn| !self.resources.numbers.contains_key(qpn));
        let qpn = unused.unwrap_or_default();
        self.resources.last_qpn = qpn.get();
        qpn
    }

    fn report(&mut self, qp: Qp, done: &Done) -> Result<WorkCompletion, DriverError> {
        let id = self.retire(qp, done.queue, done.tag)?;
        if done.status != CompletionStatus::SUCCESS {
            let vendor_code =
                if done.status == CompletionStatus::FLUSHED { 0 } else { VENDOR_CODE };
            return Ok(WorkCompletion::failed(id, qp.number(), done.status, vendor_code));
        }
        let completion = WorkCompletion::succeeded(id, qp.number(), done.kind);
        if matches!(done.kind, WorkKind::Send | WorkKind::Write) {
            return Ok(completion);
        }
        let is_datagram = self.resources.qps.get(qp.handle())?.config.qp_type() == QpType::Ud;
        let source = done.source.filter(|_| is_datagram).map(|(info, _)| info);
        Ok(completion.with_length(done.length).with_immediate(done.immediate).with_source(source))
    }

    fn membership(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<(Gid, Qpn), DriverError> {
        let record = self.resources.qps.get(qp.handle())?;
        require(record.config.qp_type() == QpType::Ud, "only a UD QP can be in a multicast group")?;
        require(
            group.octets()[0] == 0xff && lid.is_multicast(),
            "the GID or the LID is not a multicast one",
        )?;
        Ok((group, record.qp.number()))
    }
}

impl Verbs for SimHca {
    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(self.chip.node.port_count())
            .with_max_mtu(Mtu::BYTES_4096)
            .with_max_queue_depth(1 << 16)
            .with_max_cq_entries(1 << 20)
            .with_max_segments(16)
            .with_max_inline(512)
            .with_max_initiator_depth(MAX_READ_DEPTH)
            .with_max_responder_resources(MAX_READ_DEPTH)
            .with_pkey_table_len(PKEY_TABLE_LEN)
            .with_ack_delay(8)
            .with_atomics(true)
            .with_path_migration(true)
    }

    fn alloc_pd(&mut self) -> Result<Pd, DriverError> {
        let make = |handle| PdRecord { handle, qps: 0, regions: 0, address_handles: 0 };
        Ok(Pd::new(self.resources.pds.insert_with(make).handle))
    }

    fn dealloc_pd(&mut self, pd: Pd) -> Result<(), DriverError> {
        let users = |pd: &PdRecord| {
            Users::NONE
                .with_qps(pd.qps)
                .with_regions(pd.regions)
                .with_address_handles(pd.address_handles)
        };
        self.resources.pds.release(pd.handle(), users).map(drop)
    }

    fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region, DriverError> {
        require((1..=MAX_REGION_LEN).contains(&len), "a region has from 1 byte to 2 GiB")?;
        let is_changed_remotely =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        require(
            !is_changed_remotely || access.contains(Access::LOCAL_WRITE),
            "remote write and atomic access need LOCAL_WRITE too",
        )?;
        let bytes = zeros(len).ok_or(DriverError::Exhausted("the process's memory"))?;
        self.resources.pds.get(pd.handle())?.regions += 1;
        let make = |handle| RegionRecord { handle, pd: pd.handle(), access, bytes, holders: 0 };
        let region = self.resources.regions.insert_with(make);
        Ok(Region::new(region.handle, len, RemoteAddress::new(region.address(), region.key())))
    }

    fn free_region(&mut self, region: Region) -> Result<(), DriverError> {
        let users = |region: &RegionRecord| Users::NONE.with_work_requests(region.holders);
        let freed = self.resources.regions.release(region.handle(), users)?;
        self.resources.pds.get(freed.pd)?.regions -= 1;
        Ok(())
    }

    fn region_bytes(&mut self, region: Region) -> Result<&mut [u8], DriverError> {
        let region = self.resources.regions.get(region.handle())?;
        require(
            region.access.difference(Access::LOCAL_WRITE).is_empty(),
            "a peer may use this region at any time; copy with read_region and write_region",
        )?;
        Users::NONE.with_work_requests(region.holders).require_none("region")?;
        Ok(&mut region.bytes)
    }

    fn read_region(
        &mut self,
        region: Region,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), DriverError> {
        into.copy_from_slice(
            self.resources.regions.get(region.handle())?.range(offset, into.len())?,
        );
        Ok(())
    }

    fn write_region(
        &mut self,
        region: Region,
        offset: usize,
        from: &[u8],
    ) -> Result<(), DriverError> {
        self.resources
            .regions
            .get(region.handle())?
            .range(offset, from.len())?
            .copy_from_slice(from);
        Ok(())
    }

    fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle, DriverError> {
        self.check_path(port, Some(*route))?;
        self.resources.pds.get(pd.handle())?.address_handles += 1;
        let make = |handle| AhRecord { handle, pd: pd.handle(), route: *route, holders: 0 };
        Ok(AddressHandle::new(self.resources.address_handles.insert_with(make).handle))
    }

    fn destroy_ah(&mut self, handle: AddressHandle) -> Result<(), DriverError> {
        let users = |handle: &AhRecord| Users::NONE.with_work_requests(handle.holders);
        let destroyed = self.resources.address_handles.release(handle.handle(), users)?;
        self.resources.pds.get(destroyed.pd)?.address_handles -= 1;
        Ok(())
    }

    fn create_cq(&mut self, entries: usize) -> Result<Cq, DriverError> {
        require(
            entries <= self.limits().max_cq_entries(),
            "the device has no completion queue so large",
        )?;
        let make = |handle| CqRecord {
            cq: Cq::new(handle),
            capacity: entries.max(1),
            entries: VecDeque::new(),
            armed: None,
            has_overrun: false,
            qps: 0,
        };
        Ok(self.resources.cqs.insert_with(make).cq)
    }

    fn destroy_cq(&mut self, cq: Cq) -> Result<(), DriverError> {
        self.resources.cqs.release(cq.handle(), |cq| Users::NONE.with_qps(cq.qps)).map(drop)
    }

    fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result<(), DriverError> {
        let queue = self.resources.cqs.get(cq.handle())?;
        // Asking for less does not undo an earlier request for any completion.
        let notify = queue.armed.take().filter(|&armed| armed == Notify::Any).unwrap_or(notify);
        if queue.entries.iter().any(|(_, done)| wakes(notify, done)) {
            self.resources.announce(AsyncEvent::Completion(cq));
        } else {
            queue.armed = Some(notify);
        }
        Ok(())
    }

    fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize, DriverError> {
        for (polled, place) in into.iter_mut().enumerate() {
            let queue = self.resources.cqs.get(cq.handle())?;
            match queue.entries.pop_front() {
                Some((qp, done)) => *place = self.report(qp, &done)?,
                None if queue.has_overrun && polled == 0 => {
                    return Err(DriverError::Device("the completion queue overran"));
                }
                None => return Ok(polled),
            }
        }
        Ok(into.len())
    }

    fn create_qp(&mut self, config: &QpConfig) -> Result<Qp, DriverError> {
        let service = match config.qp_type() {
            QpType::Rc => Service::Rc,
            QpType::Uc => Service::Uc,
            QpType::Ud => Service::Ud,
            _ => return Err(DriverError::Invalid("QP0 and QP1 are made by open_port")),
        };
        let limits = self.limits();
        require(
            config.send_depth().max(config.receive_depth()) <= limits.max_queue_depth()
                && config.max_segments() <= limits.max_segments()
                && config.max_inline() <= limits.max_inline(),
            "the QP's depths, segments or inline size are above the device's limits",
        )?;
        self.resources.cqs.get(config.send_cq().handle())?;
        self.resources.cqs.get(config.receive_cq().handle())?;
        self.resources.pds.get(config.pd().handle())?.qps += 1;

        let qpn = self.unused_qpn();
        let record = self.resources.qps.insert_with(|handle| QpRecord {
            qp: Qp::new(handle, qpn, config.qp_type()),
            config: *config,
            state: QpState::Reset,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            next_tag: 0,
            notify_when_drained: false,
        });
        for cq in record.cqs() {
            self.resources.cqs.get(cq.handle())?.qps += 1;
        }
        self.resources.numbers.insert(qpn, record.qp.handle());
        self.engine.create(qpn, service);
        Ok(record.qp)
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result<(), DriverError> {
        let qpn = self.resources.qps.get(qp.handle())?.qp.number();
        let groups = self.resources.groups.iter().filter(|(_, member)| *member == qpn).count();
        Users::NONE.with_multicast_groups(groups as u32).require_none("QP")?;
        self.engine.destroy(qpn);
        self.clean(qp)?;
        let record = self.resources.qps.release(qp.handle(), |_| Users::NONE)?;
        self.resources.numbers.remove(&qpn);
        self.resources.pds.get(record.config.pd().handle())?.qps -= 1;
        for cq in record.cqs() {
            self.resources.cqs.get(cq.handle())?.qps -= 1;
        }
        Ok(())
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result<(), DriverError> {
        let record = self.resources.qps.get(qp.handle())?;
        let transition = attributes.check(record.config.qp_type(), record.state)?;
        if (transition.from(), transition.to()) == (QpState::Rts, QpState::Sqd) {
            record.notify_when_drained = transition.notify_when_drained().unwrap_or(false);
        }
        let qpn = record.qp.number();
        self.carry_out(qpn, &transition)?;
        self.resources.qps.get(qp.handle())?.state = transition.to();
        if transition.to() == QpState::Reset { self.clean(qp) } else { Ok(()) }
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpStatus, DriverError> {
        let record = self.resources.qps.get(qp.handle())?;
        let status = self.engine.status(record.qp.number()).ok_or(DriverError::Stale("QP"))?;
        record.state = status.state();
        Ok(status)
    }

    fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize, DriverError> {
        post_each(work, |request| self.post_one_send(qp, request))
    }

    fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize, DriverError> {
        post_each(work, |request| self.post_one_receive(qp, request))
    }

    fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<(), DriverError> {
        let membership = self.membership(qp, group, lid)?;
        self.resources.groups.insert(membership);
        Ok(())
    }

    fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<(), DriverError> {
        let membership = self.membership(qp, group, lid)?;
        require(self.resources.groups.remove(&membership), "the QP is not attached to that group")
    }

    fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.resources.take_event(|resources| &mut resources.events)
    }

    fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        self.resources.take_event(|resources| &mut resources.connection_events)
    }
}
