//! Checks the work requests of data QPs, posts them, and keeps count of what they hold.

use mad_core::driver::DriverError;
use mad_core::qp::{Access, QpState, QpType};
use mad_core::verbs::{Operation, Payload, Qp, ReceiveWork, Segment, SendWork};

use super::{Card, post_each, require};
use crate::Result;
use crate::hw::wqe::{DataSegment, MAX_MESSAGE_LEN};
use crate::queue::{Poster, Ring};
use crate::records::{QpRecord, RegionRecord};
use crate::table::Table;

const ATOMIC_LEN: u32 = 8;

/// Segments that have been checked, in the card's terms.
fn resolve<'a>(
    regions: &'a Table<'_, RegionRecord>,
    segments: &'a [Segment],
) -> impl Iterator<Item = DataSegment> {
    segments.iter().filter_map(|segment| {
        let region = regions.find(segment.region()).ok()?;
        let address = region.start.wrapping_add(segment.offset() as u64);
        Some(DataSegment::new(region.translation.key, address, segment.size()))
    })
}

impl QpRecord {
    /// A QP in SQE or ERR takes work, and flushes it.
    pub(super) fn require_sendable(&self) -> Result {
        let is_early = matches!(self.state(), QpState::Reset | QpState::Init | QpState::Rtr);
        require(!is_early, "a QP takes no sends before it reaches RTS")
    }

    pub(super) fn require_receivable(&self) -> Result {
        require(self.state() != QpState::Reset, "a QP in RESET takes no receives")
    }
}

impl Card<'_> {
    pub(crate) fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize> {
        self.tables.qps.find(qp.handle())?.require_sendable()?;
        self.ensure_running()?;
        let mut poster = Poster::default();
        let taken = post_each(work, |work| self.add_send(&mut poster, qp.handle().index(), work));
        poster.finish(&mut self.bus);
        taken
    }

    pub(crate) fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize> {
        self.tables.qps.find(qp.handle())?.require_receivable()?;
        self.ensure_running()?;
        let mut poster = Poster::default();
        let taken =
            post_each(work, |work| self.add_receive(&mut poster, qp.handle().index(), work));
        poster.finish(&mut self.bus);
        taken
    }

    fn add_send(&mut self, poster: &mut Poster, index: u32, work: &SendWork<'_>) -> Result {
        let segments = self.check_send(self.tables.qps.get(index)?, work)?;
        let qp = self.tables.qps.at(index)?;
        let (entry, buffer) = (qp.queues.send.next(), qp.queues.buffer);
        let (slot, vector_address) = (qp.queues.send.slot(entry), qp.queues.vector_address(entry));
        let vector = (buffer.translation.key, vector_address.into());
        let target = (&mut self.bus, &mut self.tables.slots, &mut qp.queues);
        poster.send(target, work, vector, &mut resolve(&self.tables.regions, segments))?;
        // Only now is the entry known to be free, and the card waits for the doorbell.
        if let Some(destination) = work.destination() {
            let index = destination.address_handle().handle().index();
            let handle = self.tables.address_handles.at(index)?;
            self.bus.write(buffer, vector_address, &handle.vector);
            handle.work_requests = handle.work_requests.wrapping_add(1);
            self.tables.slots.at(slot)?.address_handle = index.wrapping_add(1);
        }
        self.hold_regions(slot, segments)
    }

    fn add_receive(&mut self, poster: &mut Poster, index: u32, work: &ReceiveWork<'_>) -> Result {
        self.check_segments(self.tables.qps.get(index)?, work.segments(), Access::LOCAL_WRITE)?;
        let queues = &mut self.tables.qps.at(index)?.queues;
        let slot = queues.receive.slot(queues.receive.next());
        let target = (&mut self.bus, &mut self.tables.slots, queues);
        poster.receive(target, work.id(), &mut resolve(&self.tables.regions, work.segments()))?;
        self.hold_regions(slot, work.segments())
    }

    /// Gives the segments of a send that fits the QP and its WQE.
    fn check_send<'w>(&self, qp: &QpRecord, work: &SendWork<'w>) -> Result<&'w [Segment]> {
        let qp_type = qp.qp_type();
        let (is_fetch, is_atomic) = match work.operation() {
            Operation::Send => (false, false),
            Operation::Write(_) => {
                require(qp_type != QpType::Ud, "a write needs an RC or UC QP")?;
                (false, false)
            }
            Operation::Read(_) => (true, false),
            Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => (true, true),
            _ => return Err(DriverError::Unsupported("this operation")),
        };
        if is_fetch {
            require(qp_type == QpType::Rc, "a read or an atomic needs an RC QP")?;
            require(work.immediate().is_none(), "only a send or a write carries immediate data")?;
        }
        if let Some(destination) = work.destination() {
            require(qp_type == QpType::Ud, "a send on a connected QP takes no destination")?;
            let handle = self.tables.address_handles.find(destination.address_handle().handle())?;
            require(handle.pd == qp.pd, "the address handle is in another protection domain")?;
        } else {
            require(qp_type != QpType::Ud, "a send on a UD QP needs a destination")?;
        }
        let segments = match work.payload() {
            Payload::Segments(segments) => segments,
            Payload::Inline(bytes) => {
                let fits = bytes.len() <= usize::from(qp.max_inline);
                return require(fits, "the payload is longer than the QP's max_inline")
                    .map(|()| &[][..]);
            }
            _ => return Err(DriverError::Unsupported("this kind of payload")),
        };
        let access = if is_fetch { Access::LOCAL_WRITE } else { Access::NONE };
        let len = self.check_segments(qp, segments, access)?;
        if is_atomic {
            if !self.state.limits.has_atomics {
                return Err(DriverError::Unsupported("atomics on this card"));
            }
            require(len == ATOMIC_LEN, "an atomic's result takes exactly 8 bytes")?;
        }
        Ok(segments)
    }

    /// Gives their total length.
    fn check_segments(&self, qp: &QpRecord, segments: &[Segment], access: Access) -> Result<u32> {
        let fits = segments.len() <= usize::from(qp.max_segments);
        require(fits, "the request has more segments than the QP's max_segments")?;
        segments.iter().try_fold(0u32, |total, segment| {
            let region = self.tables.regions.find(segment.region())?;
            require(region.pd == qp.pd, "the region is in another protection domain")?;
            let is_allowed = Access::from_bits_retain(region.access).contains(access);
            require(is_allowed, "the device must write the region, which lacks LOCAL_WRITE")?;
            region.require_inside(segment.offset(), segment.size() as usize)?;
            let total = total.saturating_add(segment.size());
            require(segment.size() < MAX_MESSAGE_LEN, "a segment is 2 GiB or longer")?;
            require(total <= MAX_MESSAGE_LEN, "the message is longer than 2 GiB")?;
            Ok(total)
        })
    }

    fn hold_index(&self, slot: u32, position: u8) -> u32 {
        let slot = slot.wrapping_sub(self.state.layout.mad_slots);
        slot.wrapping_mul(self.state.profile.max_segments()).wrapping_add(position.into())
    }

    /// A request holds each of its regions once, however many segments it has there.
    fn hold_regions(&mut self, slot: u32, segments: &[Segment]) -> Result {
        let mut held = 0u8;
        for (position, segment) in segments.iter().enumerate() {
            if segments.iter().take(position).all(|earlier| earlier.region() != segment.region()) {
                let (hold, index) = (self.hold_index(slot, held), segment.region().index());
                *self.tables.holds.at(hold)? = index.to_ne_bytes();
                let region = self.tables.regions.at(index)?;
                region.work_requests = region.work_requests.wrapping_add(1);
                held = held.wrapping_add(1);
            }
        }
        self.tables.slots.at(slot)?.regions = held;
        Ok(())
    }

    /// Lets go of all that a ring's oldest `count` requests hold.
    pub(super) fn release_holds(&mut self, ring: &Ring, count: u32) -> Result {
        for position in 0..count {
            let index = ring.slot(ring.after(ring.oldest, position));
            let slot = *self.tables.slots.get(index)?;
            for held in 0..slot.regions {
                let region =
                    u32::from_ne_bytes(*self.tables.holds.get(self.hold_index(index, held))?);
                let region = self.tables.regions.at(region)?;
                region.work_requests = region.work_requests.wrapping_sub(1);
            }
            if let Some(handle) = slot.address_handle.checked_sub(1) {
                let handle = self.tables.address_handles.at(handle)?;
                handle.work_requests = handle.work_requests.wrapping_sub(1);
            }
        }
        Ok(())
    }
}
