//! `Verbs`, and the adapter's way to its data objects.

use core::ptr::NonNull;
use core::time::Duration;

use mad_core::driver::DriverError;
use mad_core::qp::{Access, QpAttributes, QpState, ToError};
use mad_core::verbs::provider::{self, Backing, Objects, Slots};
use mad_core::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Notify, Pd, Qp, QpConfig, QpStatus, ReceiveWork,
    Region, RegisterError, SendWork, Srq, SrqConfig, Verbs, WorkCompletion,
};
use mad_core::wire::{Gid, Lid, Mtu, Qpn};
use mad_core::{Route, Storage};

use crate::adapter::{Adapter, DataHooks};
use crate::data::{Data, Groups, MemoryRegion, NewRegion, Requests, port_of};
use crate::hca::{Hca, Protection, Setup, Zone};
use crate::hw::address::AddressVector;
use crate::hw::wqe::{DataSegment, MAX_SRQ_SEGMENTS, UNIT};
use crate::hw::{command, power_of_two};
use crate::queue::Shape;
use crate::runs::Runs;
use crate::{Mthca, PAGE_LEN, Platform, Profile, Result, layout};

/// Policy: how long a QP in ERR may take to give up its SRQ's receive, in pauses of 1 ms.
const FLUSH_PAUSES: usize = 1000;

pub(crate) static HOOKS: DataHooks = DataHooks {
    on_event: |adapter, subject, kind| {
        let (hca, mut data) = data_of(adapter).ok()?;
        data.on_event(hca, subject, kind)
    },
    destroy_all: |adapter| data_of(adapter).and_then(|(hca, mut data)| data.destroy_all(hca)),
    clear: |adapter| {
        if adapter.hca.setup.limits.ports != 0 {
            data_of(adapter).iter_mut().for_each(|(_, data)| data.clear());
        }
    },
};

fn limits_of(Setup { limits: card, resources, .. }: &Setup, profile: &Profile) -> DeviceLimits {
    let room = card.wqe_len.saturating_sub(Shape::MAX_OVERHEAD);
    let segments = profile.max_segments().min(room / UNIT).min(card.gather_entries.into());
    // An SRQ's WQEs are all of one size, a power of two.
    let srq_units = power_of_two(card.wqe_len.checked_ilog2().unwrap_or(0) as u8) / UNIT;
    DeviceLimits::new(card.ports)
        .with_max_mtu(Mtu::new(card.mtu))
        .with_max_queue_depth(card.queue_depth as usize)
        .with_max_cq_entries(card.cq_entries as usize)
        .with_max_segments(segments as usize)
        .with_max_inline(room.saturating_sub(DataSegment::INLINE_HEADER_LEN) as usize)
        .with_max_srq_depth(if resources.has_srqs { card.srq_depth as usize } else { 0 })
        .with_max_srq_segments(
            segments.min(srq_units.saturating_sub(1)).min(MAX_SRQ_SEGMENTS) as usize
        )
        .with_max_initiator_depth(card.initiator_depth)
        .with_max_responder_resources(power_of_two(resources.log_responder_resources) as u8)
        .with_pkey_table_len(card.pkeys.into())
        .with_ack_delay(card.ack_delay)
        .with_atomics(card.has_atomics)
        .with_path_migration(card.has_path_migration)
}

#[inline(never)]
fn data_of<'s, 'a>(adapter: &'s mut Adapter<'a>) -> Result<(&'s mut Hca<'a>, Data<'s>)> {
    const NO_DATA: DriverError = DriverError::Exhausted("the profile, which is for MADs only");
    let Adapter { hca, data, profile, node_guid, ports, .. } = adapter;
    let tables = data.tables().ok_or(NO_DATA)?;
    let (state, zones) = tables.state.first_mut().ok_or(NO_DATA)?.get_or_insert_with(|| {
        // Two cards differ in their handles, so one's are stale on the other.
        let seed = (node_guid.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        (provider::State::new(limits_of(hca.setup, profile), seed), layout::data_zones(profile))
    });
    let (pds, regions, address_handles) = (tables.pds, tables.regions, tables.address_handles);
    let (cqs, srqs, qps, holds) = (tables.cqs, tables.srqs, tables.qps, tables.holds);
    let objects =
        Objects::new(state, Slots { pds, regions, address_handles, cqs, srqs, qps, holds });
    let (slots, requests, taken) = (tables.slots, tables.requests, Runs(tables.taken_slots));
    let (requests, groups) = (Requests { slots, requests, taken }, Groups(tables.attachments));
    Ok((hca, Data { objects, requests, groups, zones, ports }))
}

/// Has a QP give up a receive that it is filling from its SRQ, which a reset would lose.
fn leave_srq(adapter: &mut Adapter<'_>, qp: Qp) -> Result {
    for pause in 0..FLUSH_PAUSES {
        adapter.take_events()?;
        let (hca, mut data) = data_of(adapter)?;
        let object = data.objects.qps.get(qp)?;
        let is_early = matches!(object.state(), QpState::Reset | QpState::Init);
        if object.config().srq().is_none() || is_early || object.device.has_left_srq {
            break;
        }
        match pause {
            0 => data.modify_qp(hca, qp, &ToError::new().into())?,
            _ => hca.bus().platform.delay(Duration::from_millis(1)),
        }
    }
    Ok(())
}

impl<P: Platform, S: Storage> Mthca<P, S> {
    fn with_data<T>(&mut self, act: impl FnOnce(&mut Hca<'_>, Data<'_>) -> Result<T>) -> Result<T> {
        self.with(|adapter| data_of(adapter).and_then(|(hca, data)| act(hca, data)))
    }

    /// [`with_data`](Self::with_data), once the events that have come have been passed on.
    fn after_events<T>(
        &mut self,
        act: impl FnOnce(&mut Hca<'_>, Data<'_>) -> Result<T>,
    ) -> Result<T> {
        self.with(|adapter| {
            adapter.take_events()?;
            data_of(adapter).and_then(|(hca, data)| act(hca, data))
        })
    }

    fn create_region(
        &mut self,
        (pd, len, access, backing): (Pd, usize, Access, Backing),
        make: &mut dyn FnMut(&mut Hca<'_>, &Zone, Protection) -> Result<NewRegion>,
    ) -> Result<Region> {
        let most_pages = self.profile().region_pages() as usize;
        self.with_data(|hca, Data { mut objects, zones, .. }| {
            objects.create_region(pd, len, access, backing, |_| {
                // A size that can never be mapped must not reach the platform.
                if len.div_ceil(PAGE_LEN) > most_pages {
                    return Err(DriverError::Exhausted("the profile's region pages"));
                }
                let protection = Protection { pd: hca.setup.resources.pd_number(pd), access };
                make(hca, &zones.regions, protection)
            })
        })
    }

    fn destroy_region(&mut self, region: Region, backing: Backing) -> Result<&'static mut [u8]> {
        self.with_data(|hca, mut data| {
            hca.bus().ensure_stoppable()?;
            data.objects.destroy_region(region, backing)?.destroy(hca)
        })
    }

    /// Makes a region of the caller's own scattered pages, which
    /// [`free_region`](Verbs::free_region) leaves to the caller. For static bytes that the platform
    /// can map, [`register_memory`](Verbs::register_memory) is safe.
    ///
    /// `pages` has the bus address of each [page](crate::PAGE_LEN) that `bytes` touches.
    ///
    /// # Errors
    ///
    /// Those of [`alloc_region`](Verbs::alloc_region), or the pages are not aligned or not as many
    /// as the bytes touch.
    ///
    /// # Safety
    ///
    /// The bytes are initialised and writable, and the card reaches them coherently at those
    /// addresses. They stay so, and are used only through the region, until `free_region`,
    /// [`restart`](Self::restart) or [`shutdown`](Self::shutdown) has succeeded. If one of those
    /// or this call fails with a [`fault`](Self::fault), they stay so until the card is off the
    /// bus.
    #[expect(unsafe_code, reason = "takes the caller's word for its pages")]
    pub unsafe fn register_region(
        &mut self,
        pd: Pd,
        bytes: NonNull<[u8]>,
        pages: &[u64],
        access: Access,
    ) -> core::result::Result<Region, DriverError> {
        self.create_region((pd, bytes.len(), access, Backing::Allocated), &mut |hca, zone, keys| {
            // SAFETY: the caller promises the same.
            unsafe { MemoryRegion::register_pages(hca, zone, keys, (bytes, pages)) }
        })
    }
}

impl<P: Platform, S: Storage> Verbs for Mthca<P, S> {
    fn limits(&self) -> DeviceLimits {
        limits_of(self.setup(), self.profile())
    }

    fn alloc_pd(&mut self) -> Result<Pd> {
        self.after_events(|_, mut data| data.objects.alloc_pd())
    }

    fn dealloc_pd(&mut self, pd: Pd) -> Result {
        self.with_data(|_, mut data| data.objects.dealloc_pd(pd))
    }

    fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region> {
        self.create_region((pd, len, access, Backing::Allocated), &mut |hca, zone, protection| {
            MemoryRegion::alloc(hca, zone, protection, len)
        })
    }

    fn free_region(&mut self, region: Region) -> Result {
        self.destroy_region(region, Backing::Allocated).map(drop)
    }

    fn register_memory(
        &mut self,
        pd: Pd,
        mut bytes: &'static mut [u8],
        access: Access,
    ) -> core::result::Result<Region, RegisterError> {
        self.create_region(
            (pd, bytes.len(), access, Backing::Registered),
            &mut |hca, zone, keys| MemoryRegion::register(hca, zone, keys, &mut bytes),
        )
        .map_err(|error| RegisterError::new(error, bytes))
    }

    fn deregister_memory(&mut self, region: Region) -> Result<&'static mut [u8]> {
        self.destroy_region(region, Backing::Registered)
    }

    #[expect(unsafe_code, reason = "lends DMA memory")]
    fn region_part(&mut self, region: Region, offset: usize, len: usize) -> Result<&mut [u8]> {
        let start = self.with_data(|hca, data| {
            let buffer = &data.objects.idle_part(region, offset, len)?.buffer;
            hca.bus().ensure_stoppable()?;
            hca.bus().platform.read_barrier();
            hca.memory.span(buffer, offset, len).ok_or(DriverError::Stale("region"))
        })?;
        // SAFETY: the bytes are in a block that the driver owns. No work request has them and no
        // peer may reach them, and none of that can change while `self` is borrowed.
        Ok(unsafe { core::slice::from_raw_parts_mut(start, len) })
    }

    fn read_region(&mut self, region: Region, offset: usize, into: &mut [u8]) -> Result {
        self.with_data(|hca, mut data| {
            let region = data.objects.regions.get(region)?;
            region.check_bounds(offset, into.len())?;
            hca.bus().platform.read_barrier();
            region.device.live_buffer(hca).map(|buffer| hca.memory.read(buffer, offset, into))
        })
    }

    fn write_region(&mut self, region: Region, offset: usize, from: &[u8]) -> Result {
        self.with_data(|hca, mut data| {
            let region = data.objects.regions.get(region)?;
            region.check_bounds(offset, from.len())?;
            region.device.live_buffer(hca).map(|buffer| hca.memory.write(buffer, offset, from))?;
            hca.bus().platform.write_barrier();
            Ok(())
        })
    }

    fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle> {
        self.after_events(|hca, Data { mut objects, ports, .. }| {
            objects.create_ah(pd, port, || {
                let local = port_of(ports, port)?.cache.local_route(route)?;
                let (pd, guids) = (hca.setup.resources.pd_number(pd), hca.setup.limits.guids);
                Ok(AddressVector::for_datagrams(local, port, pd, guids))
            })
        })
    }

    fn destroy_ah(&mut self, handle: AddressHandle) -> Result {
        self.with_data(|_, mut data| data.objects.destroy_ah(handle).map(drop))
    }

    fn create_cq(&mut self, entries: usize) -> Result<Cq> {
        // Events of released objects must not pile up in the queue.
        self.after_events(|hca, mut data| data.create_cq(hca, entries))
    }

    fn destroy_cq(&mut self, cq: Cq) -> Result {
        self.with_data(|hca, mut data| data.objects.destroy_cq(cq).map(|cq| cq.destroy(hca)))
    }

    fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result {
        // The event of an earlier arming may be waiting.
        self.after_events(|hca, mut data| {
            let cq = &mut data.objects.cqs.get(cq)?.device;
            cq.is_awaited = true;
            cq.arm(hca, notify);
            Ok(())
        })
    }

    fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize> {
        self.after_events(|hca, mut data| data.poll_cq(hca, cq, into))
    }

    fn create_srq(&mut self, config: &SrqConfig) -> Result<Srq> {
        self.after_events(|hca, mut data| data.create_srq(hca, config))
    }

    fn destroy_srq(&mut self, srq: Srq) -> Result {
        self.with_data(|hca, mut data| data.destroy_srq(hca, srq))
    }

    fn post_srq_recv(&mut self, srq: Srq, work: &[ReceiveWork<'_>]) -> Result<usize> {
        self.with_data(|hca, mut data| data.post_srq_recv(hca, srq, work))
    }

    fn arm_srq(&mut self, srq: Srq, limit: usize) -> Result {
        self.after_events(|hca, mut data| {
            let srqn = data.objects.srq_to_arm(srq, limit)?.srqn;
            hca.firmware.run_with_value(command::ARM_SRQ.on(srqn), limit as u64)
        })
    }

    fn create_qp(&mut self, config: &QpConfig) -> Result<Qp> {
        self.after_events(|hca, mut data| data.create_qp(hca, config))
    }

    fn destroy_qp(&mut self, qp: Qp) -> Result {
        self.with_data(|_, mut data| data.objects.check_destroy_qp(qp))?;
        // A QP can be released on a card that has failed too.
        let _ = self.with(|adapter| leave_srq(adapter, qp));
        self.with_data(|hca, mut data| data.destroy_qp(hca, qp))
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result {
        if self.with_data(|_, mut data| data.objects.check_modify(qp, attributes))?.to()
            == QpState::Reset
        {
            self.with(|adapter| leave_srq(adapter, qp))?;
        }
        // A migration changes the port whose GIDs a new route is checked against.
        self.after_events(|hca, mut data| data.modify_qp(hca, qp, attributes))
    }

    fn query_qp(&mut self, qp: Qp) -> Result<QpStatus> {
        self.with_data(|hca, Data { mut objects, ports, .. }| {
            let qp = objects.qps.get(qp)?;
            if qp.state() == QpState::Reset {
                return Ok(QpStatus::new(QpState::Reset));
            }
            qp.device.query(hca, ports).inspect(|status| qp.set_state(status.state()))
        })
    }

    fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize> {
        self.with_data(|hca, mut data| data.post_send(hca, qp, work))
    }

    fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize> {
        self.with_data(|hca, mut data| data.post_recv(hca, qp, work))
    }

    fn probe(&mut self, qp: Qp) -> Result {
        self.with_data(|hca, mut data| data.probe(hca, qp))
    }

    fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        self.with_data(|hca, mut data| {
            let qp = data.objects.check_multicast(qp, group, lid)?;
            if data.groups.find(qp, group).is_some() {
                return Ok(());
            }
            data.groups.attach(hca, qp, group).and_then(|()| data.objects.count_group(qp, 1))
        })
    }

    fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        self.with_data(|hca, mut data| {
            data.objects.check_multicast(qp, group, lid)?;
            data.detach_multicast(hca, qp, group)
        })
    }

    fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.after_events(|_, mut data| Ok(data.objects.poll_event())).ok()?
    }

    fn claim_connection(&mut self, qpn: Qpn) {
        // A number that is no QP's has no events.
        let _ = self.after_events(|hca, mut data| Ok(data.claim_connection(hca, qpn)));
    }

    fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        self.after_events(|_, mut data| Ok(data.objects.poll_connection_event())).ok()?
    }
}
