//! A shared receive queue.
//!
//! Its WQEs complete in any order, so the free ones are a list, which the card follows too. The
//! last stays free, to be linked from.

use mad_core::driver::{DriverError, WorkId};
use mad_core::qp::Access;
use mad_core::verbs::provider::Holds;

use super::requests::{Request, Requests};
use crate::Result;
use crate::hca::{Buffer, Hca, Protection, Zone};
use crate::hw::command;
use crate::hw::context::SrqContext;
use crate::hw::wqe::{DataSegment, MAX_SRQ_SEGMENTS, UNIT, link, log_stride};
use crate::queue::{Gather, Poster, Slot};
use crate::runs::Run;

pub(crate) struct SharedQueue {
    pub srqn: u32,
    pub(super) run: Run,
    buffer: Buffer,
    log_stride: u8,
    first_free: u32,
    last_free: u32,
}

impl SharedQueue {
    /// Makes the SRQ at an index of the card's table.
    pub(super) fn new(
        hca: &mut Hca<'_>,
        requests: &mut Requests<'_>,
        (zone, index, pd): (&Zone, u32, u32),
        (depth, segments): (u32, u32),
    ) -> Result<Self> {
        let (entries, log_stride) = (depth.wrapping_add(1), log_stride(segments.wrapping_add(1)));
        let srqn = hca.setup.resources.srqs.number(index, 0);
        let (run, buffer) = requests.take_for(entries, || {
            let len = entries.wrapping_shl(log_stride.into());
            let buffer = hca.alloc(zone, len, Protection { pd, access: Access::NONE })?;
            let mut context = SrqContext::ZERO;
            context
                .set(SrqContext::WQE_SIZE, 1u32.wrapping_shl(log_stride.into()) / UNIT)
                .set(SrqContext::PD, pd)
                .set(SrqContext::KEY, buffer.key())
                .set(SrqContext::UAR, hca.setup.resources.uar.into());
            match hca.firmware.run_with(command::SW2HW_SRQ.on(srqn), &context.0) {
                Ok(()) => Ok(buffer),
                Err(error) => {
                    hca.free(buffer);
                    Err(error)
                }
            }
        })?;
        let mut queue = Self { srqn, run, buffer, log_stride, first_free: 0, last_free: 0 };
        (0..entries).for_each(|entry| _ = queue.free(hca, requests, entry));
        Ok(queue)
    }

    /// Takes it from the card, and gives its run.
    pub(super) fn destroy(self, hca: &mut Hca<'_>) -> Run {
        hca.firmware.reclaim(command::HW2SW_SRQ.on(self.srqn));
        hca.free(self.buffer);
        self.run
    }

    fn address(&self, entry: u32) -> u32 {
        entry.wrapping_shl(self.log_stride.into())
    }

    fn request<'r>(&self, requests: &'r mut Requests<'_>, entry: u32) -> Option<&'r mut Request> {
        self.run.of(requests.requests).get_mut(entry as usize)
    }

    pub(super) fn ensure_room(&self) -> Result {
        let is_full = self.first_free == self.last_free;
        if is_full { Err(DriverError::Exhausted("the shared receive queue")) } else { Ok(()) }
    }

    /// Adds a receive to a queue that has room.
    pub(super) fn post(
        &mut self,
        hca: &mut Hca<'_>,
        (requests, poster): (&mut Requests<'_>, &mut Poster),
        (id, holds): (WorkId, Holds),
        data: Gather<'_>,
    ) -> Option<()> {
        let entry = self.first_free;
        let posted = Request { holds, next_free: None };
        self.first_free = core::mem::replace(self.request(requests, entry)?, posted).next_free?;
        let place = self.address(entry)..self.address(entry.wrapping_add(1));
        *self.run.of(requests.slots).get_mut(entry as usize)? =
            poster.shared_receive(hca, (&self.buffer, self.srqn), place, id, data);
        Some(())
    }

    /// The entry and the slot of the posted WQE at an address that the card gave.
    pub(super) fn posted_at(
        &self,
        requests: &mut Requests<'_>,
        address: u32,
    ) -> Option<(u32, Slot)> {
        let entry = address.wrapping_shr(self.log_stride.into());
        let is_posted = self.request(requests, entry)?.next_free.is_none();
        let slot = *self.run.of(requests.slots).get(entry as usize)?;
        (is_posted && self.address(entry) == address).then_some((entry, slot))
    }

    /// Puts an entry at the end of the free list, and gives what it held.
    pub(super) fn free(
        &mut self,
        hca: &mut Hca<'_>,
        requests: &mut Requests<'_>,
        entry: u32,
    ) -> Option<Holds> {
        let last = core::mem::replace(&mut self.last_free, entry);
        let to_entry = self.address(entry) | link::RECEIVE_MARK;
        hca.memory.write_word(&self.buffer, self.address(last), to_entry);
        self.request(requests, last)?.next_free = Some(entry);
        let freed = Request { holds: Holds::default(), next_free: Some(entry) };
        Some(core::mem::replace(self.request(requests, entry)?, freed).holds)
    }

    /// Posts again the receive at an address, whose completion its owner will never see.
    #[inline(never)]
    pub(super) fn repost(
        &mut self,
        hca: &mut Hca<'_>,
        requests: &mut Requests<'_>,
        address: u32,
    ) -> Option<()> {
        let (entry, slot) = self.posted_at(requests, address)?;
        // The card cannot write this buffer, so the scatter list is still the driver's own.
        let mut list = [DataSegment::ZERO.0; MAX_SRQ_SEGMENTS as usize];
        let list = list.get_mut(..usize::from(slot.size.wrapping_sub(1)))?;
        hca.memory.read(&self.buffer, address.wrapping_add(UNIT) as usize, list.as_flattened_mut());
        let (holds, mut poster) = (self.free(hca, requests, entry)?, Poster::default());
        let mut data = list.iter().copied().map(DataSegment);
        self.post(hca, (requests, &mut poster), (slot.id, holds), &mut data);
        poster.finish(hca);
        Some(())
    }
}
