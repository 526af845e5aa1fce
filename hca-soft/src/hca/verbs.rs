//! The HCA's data queue pairs, as an application sees them.

use core::ops::DerefMut;

use mad_core::driver::{DriverError, WorkId};
use mad_core::qp::{Access, QpAttributes, QpState};
use mad_core::verbs::provider::{Backing, Holds, post_each, require};
use mad_core::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Notify, Payload, Pd, Qp, QpConfig, QpStatus,
    ReceiveWork, Region, RegisterError, SendWork, Srq, SrqConfig, Verbs, WorkCompletion,
};
use mad_core::wire::{Gid, Lid, Qpn};
use mad_core::{LinkLayer, Route};

use super::data::{DataPath, find, index_of, number_of};
use super::objects::{total_len, wakes};
use super::storage::{Attachment, CompletionQueue, Context, Memory, SharedQueue};
use super::work::{List, MAX_INLINE, Send, Work};
use super::{Hca, Storage, memory};
use crate::Link;
use crate::packet::copy;
use crate::transport::{self, Action, Request};

type Result<T = ()> = core::result::Result<T, DriverError>;

const NO_MIGRATION: &str = "path migration on this device";
const STALE_REGION: DriverError = DriverError::Stale("region");

fn check_route(link: &impl Link, port: u8, route: &Route) -> Result {
    require(route.link_layer() == link.layer(), "the route is for another link layer")?;
    link.check_route(port, route)
}

/// It is inlined, so that the code behind a feature that is not offered is not linked.
#[inline(always)]
fn offer(is_offered: bool, feature: &'static str) -> Result {
    if is_offered { Ok(()) } else { Err(DriverError::Unsupported(feature)) }
}

fn check_room(posted: usize, depth: usize, queue: &'static str) -> Result {
    if posted < depth.max(1) { Ok(()) } else { Err(DriverError::Exhausted(queue)) }
}

/// The slots that a QP sets aside. One is for a probe.
fn slots_for(config: &QpConfig) -> usize {
    let receives = config.srq().map_or(config.receive_depth().max(1), |_| 0);
    config.send_depth().max(1).saturating_add(receives).saturating_add(1)
}

#[inline]
fn create_region(
    data: &mut DataPath<'_>,
    (pd, len, access, backing): (Pd, usize, Access, Backing),
    memory: impl FnOnce() -> Result<Memory>,
) -> Result<Region> {
    require(u32::try_from(len).is_ok(), "a region is shorter than 4 GiB")?;
    let make = |handle| Ok((memory::start_of(handle), memory()?));
    data.objects.tables.create_region(pd, len, access, backing, make)
}

fn part_of<'a>(
    data: &'a mut DataPath<'_>,
    region: Region,
    offset: usize,
    len: usize,
) -> Result<&'a mut [u8]> {
    let region = data.objects.tables.regions.get(region)?;
    region.check_bounds(offset, len)?;
    region.device.part(data.objects.bytes, offset, len).ok_or(STALE_REGION)
}

fn post_send(data: &mut DataPath<'_>, qp: Qp, work: &SendWork<'_>) -> Result {
    let (object, Context { queues, .. }) = find(&mut data.objects, data.contexts, qp)?;
    check_room(queues.posted_sends, object.config().send_depth(), "the send queue")?;
    let (len, inline) = match work.payload() {
        Payload::Segments(segments) => (total_len(segments), None),
        Payload::Inline(bytes) => {
            let mut inline = [0; MAX_INLINE];
            copy(&mut inline, bytes);
            (bytes.len() as u32, Some(inline))
        }
        _ => return Err(DriverError::Unsupported("this kind of payload")),
    };
    let holds = data.objects.tables.hold_send(qp, work)?;
    let mut request = Request::new(Action::of(work.operation()), len);
    (request.immediate, request.is_solicited) = (work.immediate(), work.is_solicited());
    request.is_fenced = work.is_fenced();
    let (destination, is_signaled) = (work.destination(), work.is_signaled());
    let send = Send { request, destination, inline, is_signaled, earlier: List::EMPTY };
    let index = data.objects.fill(work.id(), Work::Send(send), holds, len)?;
    queues.sends.push(data.objects.work, index);
    queues.posted_sends += 1;
    data.wake(qp.handle().index() as u16);
    Ok(())
}

fn post_receive(data: &mut DataPath<'_>, qp: Qp, work: &ReceiveWork<'_>) -> Result {
    let (object, context) = find(&mut data.objects, data.contexts, qp)?;
    check_room(
        context.queues.posted_receives,
        object.config().receive_depth(),
        "the receive queue",
    )?;
    let holds = data.objects.tables.hold_receive(qp, work)?;
    let index = data.objects.fill(work.id(), Work::Receive, holds, total_len(work.segments()))?;
    context.queues.receives.push(data.objects.work, index);
    context.queues.posted_receives += 1;
    if context.transport.state() == QpState::Error {
        data.wake(qp.handle().index() as u16);
    }
    Ok(())
}

fn post_shared(data: &mut DataPath<'_>, srq: Srq, work: &ReceiveWork<'_>) -> Result {
    let objects = &mut data.objects;
    let queue = &objects.tables.srqs.get(srq)?.device;
    check_room(queue.posted, queue.depth, "the shared receive queue")?;
    let holds = objects.tables.hold_srq_receive(srq, work)?;
    let index = objects.fill(work.id(), Work::Receive, holds, total_len(work.segments()))?;
    let queue = &mut objects.tables.srqs.get(srq)?.device;
    queue.waiting.push(objects.work, index);
    queue.posted += 1;
    Ok(())
}

/// Returns a QP to RESET, without its work, and says how many slots it has set aside.
fn reset(data: &mut DataPath<'_>, qp: Qp) -> Result<usize> {
    let (object, context) = find(&mut data.objects, data.contexts, qp)?;
    let (qp, config) = (object.id(), *object.config());
    data.objects.discard_work(qp, &config, &context.queues);
    context.reset(qp.number(), qp.qp_type());
    Ok(slots_for(&config))
}

fn attachment(data: &mut DataPath<'_>, qp: Qp, group: Gid, lid: Lid) -> Result<Option<Attachment>> {
    Ok(Some((group, index_of(data.objects.tables.check_multicast(qp, group, lid)?.number()))))
}

impl<L: Link, S: DerefMut<Target: Storage>, B: AsMut<[u8]>> Verbs for Hca<L, S, B> {
    fn limits(&self) -> DeviceLimits {
        self.state.objects.limits()
    }

    fn alloc_pd(&mut self) -> Result<Pd> {
        self.state.data().objects.tables.alloc_pd()
    }

    fn dealloc_pd(&mut self, pd: Pd) -> Result {
        self.state.data().objects.tables.dealloc_pd(pd)
    }

    fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region> {
        offer(size_of::<B>() != 0, "alloc_region with no bytes")?;
        let data = &mut self.state.data();
        let start = memory::allocate(&mut data.objects.tables, data.objects.bytes, len);
        create_region(data, (pd, len, access, Backing::Allocated), || start.map(Memory::Allocated))
    }

    fn free_region(&mut self, region: Region) -> Result {
        self.state.data().objects.tables.destroy_region(region, Backing::Allocated).map(drop)
    }

    fn register_memory(
        &mut self,
        pd: Pd,
        mut bytes: &'static mut [u8],
        access: Access,
    ) -> core::result::Result<Region, RegisterError> {
        let kind = (pd, bytes.len(), access, Backing::Registered);
        let memory = || Ok(Memory::Registered(core::mem::take(&mut bytes)));
        create_region(&mut self.state.data(), kind, memory)
            .map_err(|error| RegisterError::new(error, bytes))
    }

    fn deregister_memory(&mut self, region: Region) -> Result<&'static mut [u8]> {
        match self.state.data().objects.tables.destroy_region(region, Backing::Registered)? {
            Memory::Registered(bytes) => Ok(bytes),
            Memory::Allocated(_) => Err(STALE_REGION),
        }
    }

    fn region_part(&mut self, region: Region, offset: usize, len: usize) -> Result<&mut [u8]> {
        let objects = self.state.data().objects;
        let memory = objects.tables.idle_part(region, offset, len)?;
        memory.part(objects.bytes, offset, len).ok_or(STALE_REGION)
    }

    fn read_region(&mut self, region: Region, offset: usize, into: &mut [u8]) -> Result {
        part_of(&mut self.state.data(), region, offset, into.len()).map(|part| copy(into, part))
    }

    fn write_region(&mut self, region: Region, offset: usize, from: &[u8]) -> Result {
        part_of(&mut self.state.data(), region, offset, from.len()).map(|part| copy(part, from))
    }

    fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle> {
        offer(S::Target::HAS_ADDRESS_HANDLES, "address handles in these Tables")?;
        let make = || check_route(&self.link, port, route).map(|()| *route);
        self.state.data().objects.tables.create_ah(pd, port, make)
    }

    fn destroy_ah(&mut self, handle: AddressHandle) -> Result {
        offer(S::Target::HAS_ADDRESS_HANDLES, "address handles in these Tables")?;
        self.state.data().objects.tables.destroy_ah(handle).map(drop)
    }

    fn create_cq(&mut self, entries: usize) -> Result<Cq> {
        let capacity = entries.max(1);
        let queue =
            CompletionQueue { entries: List::EMPTY, capacity, armed: None, has_overrun: false };
        self.state.data().objects.tables.create_cq(entries, |_| Ok(queue))
    }

    fn destroy_cq(&mut self, cq: Cq) -> Result {
        self.state.data().objects.tables.destroy_cq(cq).map(drop)
    }

    fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result {
        let objects = &mut self.state.data().objects;
        let queue = &mut objects.tables.cqs.get(cq)?.device;
        // Asking for less does not undo an earlier request for any completion.
        let notify = queue.armed.take().filter(|&armed| armed == Notify::Any).unwrap_or(notify);
        if queue.entries.iter(objects.work).any(|ended| wakes(notify, ended)) {
            objects.tables.raise(AsyncEvent::Completion(cq));
        } else {
            queue.armed = Some(notify);
        }
        Ok(())
    }

    fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize> {
        let DataPath { objects, contexts, .. } = &mut self.state.data();
        for (polled, place) in into.iter_mut().enumerate() {
            let queue = &mut objects.tables.cqs.get(cq)?.device;
            let Some((index, slot)) = queue.entries.pop(objects.work) else {
                let overrun = Err(DriverError::Device("the completion queue overran"));
                return if queue.has_overrun && polled == 0 { overrun } else { Ok(polled) };
            };
            let owner =
                objects.tables.qps.at(slot.qp.into()).zip(contexts.get_mut(usize::from(slot.qp)));
            let retired =
                owner.map(|(qp, context)| (qp.id(), qp.config().srq(), &mut context.queues));
            *place = retired
                .and_then(|(qp, srq, queues)| objects.retire(index, qp, srq, queues))
                .unwrap_or_default();
        }
        Ok(into.len())
    }

    fn create_srq(&mut self, config: &SrqConfig) -> Result<Srq> {
        offer(S::Target::HAS_SRQS, "SRQs in these Tables")?;
        let (objects, depth) = (&mut self.state.data().objects, config.depth());
        let queue = SharedQueue { waiting: List::EMPTY, posted: 0, depth, limit: 0 };
        objects.tables.create_srq(config, |_| objects.pool.reserve(depth).map(|()| queue))
    }

    fn destroy_srq(&mut self, srq: Srq) -> Result {
        offer(S::Target::HAS_SRQS, "SRQs in these Tables")?;
        let objects = &mut self.state.data().objects;
        let mut queue = objects.tables.destroy_srq(srq)?;
        while let Some((index, _)) = queue.waiting.pop(objects.work) {
            objects.free(index);
        }
        objects.pool.unreserved += queue.depth;
        Ok(())
    }

    fn post_srq_recv(&mut self, srq: Srq, work: &[ReceiveWork<'_>]) -> Result<usize> {
        offer(S::Target::HAS_SRQS, "SRQs in these Tables")?;
        let data = &mut self.state.data();
        post_each(work, |request| post_shared(data, srq, request))
    }

    fn arm_srq(&mut self, srq: Srq, limit: usize) -> Result {
        offer(S::Target::HAS_SRQS, "SRQs in these Tables")?;
        self.state.data().objects.tables.srq_to_arm(srq, limit).map(|queue| queue.limit = limit)
    }

    fn create_qp(&mut self, config: &QpConfig) -> Result<Qp> {
        let DataPath { objects, contexts, .. } = &mut self.state.data();
        let make =
            |handle| objects.pool.reserve(slots_for(config)).map(|()| (number_of(handle), ()));
        let qp = objects.tables.create_qp(config, make)?;
        if let Some(context) = contexts.get_mut(qp.handle().index() as usize) {
            context.reset(qp.number(), qp.qp_type());
        }
        Ok(qp)
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result {
        let data = &mut self.state.data();
        data.objects.tables.check_destroy_qp(qp)?;
        data.objects.pool.unreserved += reset(data, qp)?;
        data.objects.tables.destroy_qp(qp)
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result {
        let data = &mut self.state.data();
        let change = data.objects.tables.check_modify(qp, attributes)?;
        let (object, context) = find(&mut data.objects, data.contexts, qp)?;
        let mut status = context.transport.status();
        let can_migrate = self.link.layer() == LinkLayer::InfiniBand;
        if let Some(named) = change.migration_state() {
            offer(can_migrate, NO_MIGRATION)?;
            transport::check_migration_state(status.migration_state(), named, change.to())?;
        }
        transport::apply(&mut status, &change)?;
        if let Some(route) = change.route() {
            check_route(&self.link, status.port(), &route)?;
        }
        if let Some(path) = change.alternate_path().filter(|_| can_migrate) {
            check_route(&self.link, path.port(), &path.route())?;
        }
        if (change.from(), change.to()) == (QpState::Rts, QpState::Sqd) {
            context.queues.notify_when_drained = change.notify_when_drained().unwrap_or(false);
        }
        object.set_state(change.to());
        if change.to() == QpState::Reset {
            return reset(data, qp).map(drop);
        }
        let index = qp.handle().index() as u16;
        data.run(index, &mut |transport, host| transport.modify(host, &status));
        data.wake(index);
        Ok(())
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpStatus> {
        let data = &mut self.state.data();
        let (object, context) = find(&mut data.objects, data.contexts, qp)?;
        let status = context.transport.status();
        object.set_state(status.state());
        Ok(status)
    }

    fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize> {
        let data = &mut self.state.data();
        post_each(work, |request| post_send(data, qp, request))
    }

    fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize> {
        let data = &mut self.state.data();
        post_each(work, |request| post_receive(data, qp, request))
    }

    fn probe(&mut self, qp: Qp) -> Result {
        offer(self.link.layer() == LinkLayer::InfiniBand, NO_MIGRATION)?;
        let data = &mut self.state.data();
        data.objects.tables.check_probe(qp)?;
        let queues = &mut find(&mut data.objects, data.contexts, qp)?.1.queues;
        check_room(queues.has_probe.into(), 1, "the room for a probe")?;
        let index = data.objects.fill(WorkId::new(0), Work::Probe, Holds::NONE, 0)?;
        queues.sends.push(data.objects.work, index);
        queues.has_probe = true;
        data.wake(qp.handle().index() as u16);
        Ok(())
    }

    fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        offer(self.link.layer() == LinkLayer::InfiniBand, "multicast on Ethernet")?;
        let data = &mut self.state.data();
        let wanted = attachment(data, qp, group, lid)?;
        if !data.groups.contains(&wanted) {
            let free = data.groups.iter_mut().find(|place| place.is_none());
            let free = free.ok_or(DriverError::Exhausted("the table of multicast attachments"))?;
            data.objects.tables.count_group(qp, 1)?;
            *free = wanted;
        }
        Ok(())
    }

    fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        offer(self.link.layer() == LinkLayer::InfiniBand, "multicast on Ethernet")?;
        let data = &mut self.state.data();
        let wanted = attachment(data, qp, group, lid)?;
        let place = data.groups.iter_mut().find(|place| **place == wanted);
        require(place.and_then(Option::take).is_some(), "the QP is not attached to that group")?;
        data.objects.tables.count_group(qp, -1)
    }

    fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.state.data().objects.tables.poll_event()
    }

    fn claim_connection(&mut self, qpn: Qpn) {
        if let Some(qp) = self.state.data().objects.tables.qps.at(index_of(qpn).into())
            && qp.id().number() == qpn
        {
            qp.claim_connection();
        }
    }

    fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        self.state.data().objects.tables.poll_connection_event()
    }
}
