//! A device's tables together, and the rules that span them.

use super::checks::{self, require};
use super::events;
use super::holds::{FreeList, HoldSlot, HoldTable, Holds};
use super::kinds::{QpInfo, RegionInfo};
use super::table::{Index, Kind, Lists, Owner, Slot, Table};
use crate::driver::{DriverError, Users};
use crate::qp::{Access, QpAttributes, QpState, QpType, Transition};
use crate::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Handle, Pd, Qp, QpConfig, ReceiveWork, Region,
    RemoteAddress, Segment, SendWork, Srq, SrqConfig,
};
use crate::wire::{Gid, Lid, Qpn};

type Result<T = ()> = core::result::Result<T, DriverError>;

/// A segment must be shorter, since cards take the top bit of its length for a flag.
const MAX_MESSAGE_LEN: u32 = 1 << 31;

/// Names what a driver keeps for each kind of object.
pub trait Provider {
    /// Its memory and its key.
    type Region;
    /// Its route, in the hardware's terms.
    type AddressHandle;
    /// Its ring.
    type Cq;
    /// Its ring.
    type Srq;
    /// Its rings.
    type Qp;
}

/// Whose memory a region has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// It is for `free_region` to release.
    Allocated,
    /// It is for `deregister_memory` to give back.
    Registered,
}

/// What [`Objects`] keeps apart from its slots.
#[derive(Debug)]
pub struct State {
    limits: DeviceLimits,
    tables: [Lists; 6],
    holds: FreeList,
}

impl State {
    /// The state for slots that are all empty. Devices with different seeds take each other's
    /// handles for stale.
    pub const fn new(limits: DeviceLimits, seed: u32) -> Self {
        Self { limits, tables: [Lists::new(seed); 6], holds: FreeList::NEW }
    }

    /// What arguments are checked against.
    pub const fn limits(&self) -> DeviceLimits {
        self.limits
    }

    /// Whether the connection manager may have an event to take.
    pub fn has_connection_event(&self) -> bool {
        let [.., qps] = &self.tables;
        qps.has_cm_event()
    }

    /// The most segments that have been posted at once, for storage that grows.
    pub const fn peak_holds(&self) -> usize {
        self.holds.unused as usize
    }
}

/// A driver's storage. Each slice is the same at every call, or has grown.
#[expect(missing_docs, missing_debug_implementations, clippy::exhaustive_structs)]
pub struct Slots<'a, P: Provider> {
    pub pds: &'a mut [Slot<Pd, ()>],
    pub regions: &'a mut [Slot<Region, P::Region>],
    pub address_handles: &'a mut [Slot<AddressHandle, P::AddressHandle>],
    pub cqs: &'a mut [Slot<Cq, P::Cq>],
    pub srqs: &'a mut [Slot<Srq, P::Srq>],
    pub qps: &'a mut [Slot<Qp, P::Qp>],
    /// One for each segment of each posted work request.
    pub holds: &'a mut [HoldSlot],
}

/// A device's objects, for one call.
#[expect(missing_docs, reason = "each table is named for what it holds")]
pub struct Objects<'a, P: Provider> {
    pds: Table<'a, Pd, ()>,
    pub regions: Table<'a, Region, P::Region>,
    pub address_handles: Table<'a, AddressHandle, P::AddressHandle>,
    pub cqs: Table<'a, Cq, P::Cq>,
    pub srqs: Table<'a, Srq, P::Srq>,
    pub qps: Table<'a, Qp, P::Qp>,
    holds: HoldTable<'a>,
    limits: &'a DeviceLimits,
}

/// Adds one to, or takes one from, one of an object's counts of users.
fn count<K: Kind, T>(table: &mut Table<'_, K, T>, id: K, of: fn(&mut Users) -> &mut u32, by: i32) {
    if let Ok(object) = table.get(id) {
        let users = of(&mut object.users);
        *users = users.wrapping_add_signed(by);
    }
}

impl<'a, P: Provider> Objects<'a, P> {
    /// Joins the state to its slots.
    #[inline]
    #[expect(clippy::needless_pass_by_value, reason = "it keeps the slices")]
    pub fn new(state: &'a mut State, slots: Slots<'a, P>) -> Self {
        let [pds, regions, address_handles, cqs, srqs, qps] = &mut state.tables;
        Self {
            pds: Table { lists: pds, slots: slots.pds },
            regions: Table { lists: regions, slots: slots.regions },
            address_handles: Table { lists: address_handles, slots: slots.address_handles },
            cqs: Table { lists: cqs, slots: slots.cqs },
            srqs: Table { lists: srqs, slots: slots.srqs },
            qps: Table { lists: qps, slots: slots.qps },
            holds: HoldTable { list: &mut state.holds, slots: slots.holds },
            limits: &state.limits,
        }
    }

    /// Forgets all objects and holds, after a reset of the device. Registered regions stay, in no
    /// domain, so that their bytes can still be given back.
    pub fn clear(&mut self) {
        self.pds.clear(|()| false);
        self.regions.clear(|region| region.is_registered);
        self.address_handles.clear(|_| false);
        self.cqs.clear(|()| false);
        self.srqs.clear(|_| false);
        self.qps.clear(|_| false);
        *self.holds.list = FreeList::NEW;
    }

    /// Makes a protection domain.
    pub fn alloc_pd(&mut self) -> Result<Pd> {
        self.pds.insert((), |handle| Ok((Pd::new(handle), ())))
    }

    /// Releases a protection domain.
    pub fn dealloc_pd(&mut self, pd: Pd) -> Result {
        self.pds.remove(pd)
    }

    /// Makes a region. `make` gives the address and the key of its first byte too.
    pub fn create_region(
        &mut self,
        pd: Pd,
        len: usize,
        access: Access,
        backing: Backing,
        make: impl FnOnce(Handle) -> Result<(RemoteAddress, P::Region)>,
    ) -> Result<Region> {
        self.pds.get(pd)?;
        checks::check_region(len, access)?;
        let info = RegionInfo { pd, access, is_registered: backing == Backing::Registered };
        let region = self.regions.insert(info, |handle| {
            make(handle).map(|(remote, device)| (Region::new(handle, len, remote), device))
        })?;
        count(&mut self.pds, pd, |users| &mut users.regions, 1);
        Ok(region)
    }

    /// Releases a region, if it has that backing.
    pub fn destroy_region(&mut self, region: Region, backing: Backing) -> Result<P::Region> {
        let wants_bytes = backing == Backing::Registered;
        let RegionInfo { pd, is_registered, .. } = self.regions.get(region)?.info;
        match is_registered {
            true => require(wants_bytes, "the bytes are the caller's; use deregister_memory")?,
            false => require(!wants_bytes, "the bytes are not the caller's; use free_region")?,
        }
        let device = self.regions.remove(region)?;
        count(&mut self.pds, pd, |users| &mut users.regions, -1);
        Ok(device)
    }

    /// A region of which the device cannot touch these bytes until the next post.
    pub fn idle_part(self, region: Region, offset: usize, len: usize) -> Result<&'a mut P::Region> {
        let object = self.regions.into_object(region.handle())?;
        object.check_bounds(offset, len)?;
        require(
            object.info.access.difference(Access::LOCAL_WRITE).is_empty(),
            "a peer may reach the region at any time; use read_region and write_region",
        )?;
        let bytes = offset..offset.wrapping_add(len);
        if object.users != Users::NONE && self.holds.overlaps(region.handle().index(), &bytes) {
            return Err(DriverError::InUse(Region::NAME, object.users));
        }
        Ok(&mut object.device)
    }

    /// Makes an address handle.
    pub fn create_ah(
        &mut self,
        pd: Pd,
        port: u8,
        make: impl FnOnce() -> Result<P::AddressHandle>,
    ) -> Result<AddressHandle> {
        self.pds.get(pd)?;
        checks::check_port(self.limits, port)?;
        let made = self.address_handles.insert(pd, |at| Ok((AddressHandle::new(at), make()?)))?;
        count(&mut self.pds, pd, |users| &mut users.address_handles, 1);
        Ok(made)
    }

    /// Releases an address handle.
    pub fn destroy_ah(&mut self, handle: AddressHandle) -> Result<P::AddressHandle> {
        let pd = self.address_handles.get(handle)?.info;
        let device = self.address_handles.remove(handle)?;
        count(&mut self.pds, pd, |users| &mut users.address_handles, -1);
        Ok(device)
    }

    /// Makes a completion queue.
    pub fn create_cq(
        &mut self,
        entries: usize,
        make: impl FnOnce(Handle) -> Result<P::Cq>,
    ) -> Result<Cq> {
        let fits = entries <= self.limits.max_cq_entries();
        require(fits, "the CQ has more entries than DeviceLimits::max_cq_entries")?;
        self.cqs.insert((), |handle| Ok((Cq::new(handle), make(handle)?)))
    }

    /// Releases a completion queue.
    pub fn destroy_cq(&mut self, cq: Cq) -> Result<P::Cq> {
        self.cqs.remove(cq)
    }

    /// Makes a shared receive queue.
    pub fn create_srq(
        &mut self,
        config: &SrqConfig,
        make: impl FnOnce(Handle) -> Result<P::Srq>,
    ) -> Result<Srq> {
        checks::check_srq(self.limits, config)?;
        let srqs = self.pds.get(config.pd())?.users.srqs.checked_add(1);
        let srqs = srqs.ok_or(DriverError::Exhausted("the domain, which takes 65,535 SRQs"))?;
        let srq = self.srqs.insert(*config, |handle| Ok((Srq::new(handle), make(handle)?)))?;
        self.pds.get(config.pd())?.users.srqs = srqs;
        Ok(srq)
    }

    /// Releases a shared receive queue. The holds of its receives are the driver's to release.
    pub fn destroy_srq(&mut self, srq: Srq) -> Result<P::Srq> {
        let pd = self.srqs.get(srq)?.info.pd();
        let device = self.srqs.remove(srq)?;
        let users = &mut self.pds.get(pd)?.users;
        users.srqs = users.srqs.wrapping_sub(1);
        Ok(device)
    }

    /// A shared receive queue that can have this limit.
    pub fn srq_to_arm(&mut self, srq: Srq, limit: usize) -> Result<&mut P::Srq> {
        let srq = self.srqs.get(srq)?;
        require(limit <= srq.info.depth(), "the limit is above the SRQ's depth")?;
        Ok(&mut srq.device)
    }

    /// The domain of the regions that a QP receives into, which is its SRQ's if it has one.
    pub fn receive_pd(&mut self, qp: Qp) -> Result<Pd> {
        let config = self.qps.get(qp)?.config();
        config.srq().map_or(Ok(config.pd()), |srq| Ok(self.srqs.get(srq)?.info.pd()))
    }

    /// Makes a queue pair. `make` gives its number too.
    pub fn create_qp(
        &mut self,
        config: &QpConfig,
        make: impl FnOnce(Handle) -> Result<(Qpn, P::Qp)>,
    ) -> Result<Qp> {
        self.pds.get(config.pd())?;
        self.cqs.get(config.send_cq())?;
        self.cqs.get(config.receive_cq())?;
        config.srq().map(|srq| self.srqs.get(srq)).transpose()?;
        checks::check_qp(self.limits, config)?;
        let info = QpInfo { config: *config, state: QpState::Reset, is_claimed: false };
        let qp = self.qps.insert(info, |handle| {
            make(handle).map(|(qpn, device)| (Qp::new(handle, qpn, config.qp_type()), device))
        })?;
        self.count_qp(config, 1);
        Ok(qp)
    }

    /// `Ok` if [`destroy_qp`](Self::destroy_qp) would succeed, so that the QP may be stopped.
    pub fn check_destroy_qp(&mut self, qp: Qp) -> Result {
        self.qps.get(qp)?.users.require_none(Qp::NAME)
    }

    /// Releases a queue pair. The holds of its work requests are the driver's to release.
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<P::Qp> {
        let config = *self.qps.get(qp)?.config();
        let device = self.qps.remove(qp)?;
        self.count_qp(&config, -1);
        Ok(device)
    }

    fn count_qp(&mut self, config: &QpConfig, by: i32) {
        let qps: fn(&mut Users) -> &mut u32 = |users| &mut users.qps;
        count(&mut self.pds, config.pd(), qps, by);
        count(&mut self.cqs, config.send_cq(), qps, by);
        if config.receive_cq() != config.send_cq() {
            count(&mut self.cqs, config.receive_cq(), qps, by);
        }
        if let Some(srq) = config.srq() {
            count(&mut self.srqs, srq, qps, by);
        }
    }

    /// Checks a transition against the state table and the device's limits.
    pub fn check_modify<'t>(
        &mut self,
        qp: Qp,
        attributes: &'t QpAttributes,
    ) -> Result<Transition<'t>> {
        let qp = self.qps.get(qp)?;
        let change = attributes.check(qp.config().qp_type(), qp.state())?;
        checks::check_values(self.limits, &change).map(|()| change)
    }

    /// Checks the arguments of an attachment or a detachment, and gives the QP as it was made.
    pub fn check_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<Qp> {
        let qp = self.qps.get(qp)?.id;
        require(qp.qp_type() == QpType::Ud, "only a UD QP can be in a multicast group")?;
        require(matches!(group.octets(), [0xff, ..]), "the GID is not a multicast one")?;
        require(lid.is_multicast(), "the LID is not a multicast one").map(|()| qp)
    }

    /// Records that a QP is in one group more, or one less.
    pub fn count_group(&mut self, qp: Qp, by: i16) -> Result {
        let groups = &mut self.qps.get(qp)?.users.multicast_groups;
        let too_many = DriverError::Exhausted("the QP, which joins up to 65,535 groups");
        *groups = groups.checked_add_signed(by).ok_or(too_many)?;
        Ok(())
    }

    /// Checks a send in all but the room in its queue, and holds what it names.
    pub fn hold_send(&mut self, qp: Qp, work: &SendWork<'_>) -> Result<Holds> {
        let QpInfo { config, state, .. } = &self.qps.get(qp)?.info;
        checks::check_sending(*state)?;
        let (segments, access) = checks::check_send(self.limits, config, work)?;
        let (pd, most) = (config.pd(), config.max_segments());
        let handle = work.destination().map(|to| to.address_handle());
        if let Some(handle) = handle {
            let is_own = self.address_handles.get(handle)?.info == pd;
            require(is_own, "the address handle is in another protection domain")?;
        }
        let mut holds = self.hold(pd, most, segments, access)?;
        if let Some(handle) = handle {
            count(&mut self.address_handles, handle, |users| &mut users.work_requests, 1);
            holds.address_handle = Index::new(handle.handle().index());
        }
        Ok(holds)
    }

    /// As [`hold_send`](Self::hold_send), for a receive.
    pub fn hold_receive(&mut self, qp: Qp, work: &ReceiveWork<'_>) -> Result<Holds> {
        let QpInfo { config, state, .. } = self.qps.get(qp)?.info;
        require(config.srq().is_none(), "the QP has an SRQ; use post_srq_recv")?;
        checks::check_receiving(state)?;
        self.hold(config.pd(), config.max_segments(), work.segments(), Access::LOCAL_WRITE)
    }

    /// As [`hold_send`](Self::hold_send), for a receive of a shared queue.
    pub fn hold_srq_receive(&mut self, srq: Srq, work: &ReceiveWork<'_>) -> Result<Holds> {
        let config = self.srqs.get(srq)?.info;
        self.hold(config.pd(), config.max_segments(), work.segments(), Access::LOCAL_WRITE)
    }

    fn hold(&mut self, pd: Pd, most: usize, segments: &[Segment], need: Access) -> Result<Holds> {
        let fits = segments.len() <= most.max(1);
        require(fits, "the request has more segments than its queue's max_segments")?;
        let (mut holds, mut total) = (Holds::default(), 0u32);
        // The last first, which leaves the list in the request's order.
        let held = segments.iter().enumerate().rev().try_for_each(|(position, &segment)| {
            let region = self.regions.find(segment.region())?;
            require(region.info.pd == pd, "the region is in another protection domain")?;
            let is_allowed = region.info.access.contains(need);
            require(is_allowed, "the device must write the region, which lacks LOCAL_WRITE")?;
            region.check_bounds(segment.offset(), segment.size() as usize)?;
            total = total.saturating_add(segment.size());
            require(segment.size() < MAX_MESSAGE_LEN, "a segment is 2 GiB or longer")?;
            require(total <= MAX_MESSAGE_LEN, "the message is longer than 2 GiB")?;
            let is_first = segments.iter().take(position).all(|s| s.region() != segment.region());
            self.holds.push(&mut holds, segment, is_first)?;
            region.users.work_requests = region.users.work_requests.wrapping_add(is_first.into());
            Ok(())
        });
        match held {
            Ok(()) => Ok(holds),
            Err(error) => {
                self.release(holds);
                Err(error)
            }
        }
    }

    /// For a device that keeps no copy of a request's list: the index of the region that has the
    /// byte at this offset of the message, and the bytes there from that one to its segment's end.
    pub fn locate(&self, holds: &Holds, offset: u32) -> Option<(u32, core::ops::Range<usize>)> {
        self.holds.locate(holds, offset)
    }

    /// Lets go of what a work request held, once the device has finished with it.
    pub fn release(&mut self, mut holds: Holds) {
        while let Some((index, was_counted)) = self.holds.pop(&mut holds) {
            if let Some(users) = self.regions.at(index).map(|region| &mut region.users) {
                users.work_requests = users.work_requests.wrapping_sub(was_counted.into());
            }
        }
        if let Some(handle) = holds.address_handle.and_then(|at| self.address_handles.at(at.get()))
        {
            handle.users.work_requests = handle.users.work_requests.wrapping_sub(1);
        }
    }

    /// Keeps an event for its object's owner. It merges with one that has not been taken.
    pub fn raise(&mut self, event: AsyncEvent) {
        use AsyncEvent as E;
        let user = Owner::Application;
        match event {
            E::Completion(cq) | E::CqFailed(cq) => events::keep(&mut self.cqs, cq, user, event),
            E::SrqLimitReached(srq) | E::SrqFailed(srq) => {
                events::keep(&mut self.srqs, srq, user, event);
            }
            E::Established(qp) | E::PathMigrated(qp) => {
                let is_claimed = self.qps.get(qp).is_ok_and(|qp| qp.info.is_claimed);
                events::keep(&mut self.qps, qp, if is_claimed { Owner::Cm } else { user }, event);
            }
            E::InvalidRequest(qp) | E::AccessError(qp) | E::QpFailed(qp) => {
                self.note_failure(qp);
                events::keep(&mut self.qps, qp, user, event);
            }
            E::MigrationFailed(qp) | E::SendQueueDrained(qp) | E::LastReceive(qp) => {
                events::keep(&mut self.qps, qp, user, event);
            }
        }
    }

    /// Tells the CM, if it owns the QP's connection, that the QP may be in ERR. Call it for each
    /// failed completion.
    pub fn note_failure(&mut self, qp: Qp) {
        if self.qps.get(qp).is_ok_and(|qp| qp.info.is_claimed) {
            events::keep(&mut self.qps, qp, Owner::Cm, AsyncEvent::QpFailed(qp));
        }
    }

    /// Checks that a QP can take a [probe](crate::verbs::Verbs::probe).
    pub fn check_probe(&mut self, qp: Qp) -> Result<()> {
        let QpInfo { config, state, .. } = &self.qps.get(qp)?.info;
        let is_connected = config.qp_type() != crate::qp::QpType::Ud && *state == QpState::Rts;
        require(is_connected, "a probe needs an RC or UC QP in RTS")
    }

    /// The application's next event.
    pub fn poll_event(&mut self) -> Option<AsyncEvent> {
        events::take(&mut self.cqs, Owner::Application)
            .or_else(|| events::take(&mut self.qps, Owner::Application))
            .or_else(|| events::take(&mut self.srqs, Owner::Application))
    }

    /// The connection manager's next event.
    pub fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        events::take(&mut self.qps, Owner::Cm)
    }
}

debug_with!([P: Provider] Objects<'_, P>, |it| limits: it.limits);
