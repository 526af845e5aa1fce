//! Completion queues.

use mad_core::driver::{DriverError, Users};
use mad_core::qp::Access;
use mad_core::verbs::{Cq, Notify, WorkCompletion};

use super::translation::Owner;
use super::{Card, require};
use crate::Result;
use crate::arena::Share;
use crate::hw::context::{CqContext, TRANSLATED};
use crate::hw::{NUMBER_MASK, command, log2_ceil};
use crate::queue::{CompletionQueue, EntryRing, Finished, arm_command};
use crate::records::CqRecord;
use crate::table::Object;

impl Card<'_> {
    /// Makes the CQ at a free index, with a power of two of entries.
    pub(super) fn add_cq(&mut self, index: u32, entries: u32, share: Share) -> Result {
        let resources = self.state.resources;
        let (place, pd) = ((Owner::Cq(index), share), resources.own_pd.into());
        let buffer =
            self.alloc_buffer(place, EntryRing::bytes_for(entries), pd, Access::LOCAL_WRITE)?;
        let ring = EntryRing::new(&mut self.bus, buffer, entries);
        let generation = self.state.next_generation();
        let cqn = resources.cqs.number(index, generation) & NUMBER_MASK;
        let mut context = CqContext::ZERO;
        context
            .set(CqContext::FLAGS, TRANSLATED)
            .set(CqContext::LOG_ENTRIES, log2_ceil(entries))
            .set(CqContext::UAR, resources.uar)
            .set(CqContext::ERROR_EQ, resources.eq.into())
            .set(CqContext::COMPLETION_EQ, resources.eq.into())
            .set(CqContext::PD, pd)
            .set(CqContext::KEY, buffer.translation.key)
            .set(CqContext::NUMBER, cqn);
        self.run_with(command::SW2HW_CQ.on(cqn), &context.0)
            .inspect_err(|_| self.free_buffer(buffer))?;
        let queue = CompletionQueue { cqn, ring, unreported: 0 };
        *self.tables.cqs.at(index)? = CqRecord { generation, queue, ..CqRecord::default() };
        Ok(())
    }

    /// Frees the CQ at an index, if there is one.
    pub(super) fn remove_cq(&mut self, index: u32) -> Result {
        let cq = core::mem::take(self.tables.cqs.at(index)?);
        if cq.generation != 0 {
            self.reclaim(command::HW2SW_CQ.on(cq.queue.cqn));
            self.free_buffer(cq.queue.ring.buffer);
            // Events of released objects must not pile up in the queue. An error here is the fault.
            let _ = self.drain_events();
        }
        Ok(())
    }

    pub(crate) fn create_cq(&mut self, entries: usize) -> Result<Cq> {
        let most = self.state.limits.cq_entries as usize;
        require(entries <= most, "the CQ has more entries than DeviceLimits::max_cq_entries")?;
        let index = self.tables.cqs.vacancy()?;
        // One entry always stays empty.
        let entries = (entries as u32).max(1).wrapping_add(1).next_power_of_two();
        self.add_cq(index, entries, Share::of_data(&self.state.profile))?;
        Ok(self.tables.cqs.get(index)?.handle(index))
    }

    pub(crate) fn destroy_cq(&mut self, cq: Cq) -> Result {
        Users::NONE
            .with_qps(self.tables.cqs.find(cq.handle())?.qps)
            .require_none(CqRecord::KIND)?;
        self.remove_cq(cq.handle().index())
    }

    pub(crate) fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result {
        // The event of an earlier arming may be waiting.
        self.drain_events()?;
        self.arm(self.tables.cqs.index_of(cq.handle())?, notify)
    }

    pub(super) fn arm(&mut self, index: u32, notify: Notify) -> Result {
        let cq = self.tables.cqs.at(index)?;
        if cq.armed != arm_command(notify) && cq.armed != arm_command(Notify::Any) {
            cq.armed = arm_command(notify);
            cq.queue.arm(&mut self.bus, notify);
        }
        Ok(())
    }

    /// The next work request that has ended, and the index of its QP.
    #[inline]
    pub(super) fn next_finished(&mut self, index: u32) -> Result<Option<(u32, Finished)>> {
        let cq = self.tables.cqs.at(index)?;
        let Some(cqe) = cq.queue.peek(&mut self.bus) else {
            const FAILED: &str = "the completion queue overran or could not be written";
            return if cq.has_failed == 0 { Ok(None) } else { Err(DriverError::Device(FAILED)) };
        };
        let qp_index = self.state.resources.qps.index(cqe.qpn());
        let qp = self.tables.qps.at(qp_index).ok().filter(|qp| {
            let its_cq = if cqe.is_send() { qp.send_cq } else { qp.receive_cq };
            qp.generation != 0 && qp.queues.qpn == cqe.qpn() && its_cq == index
        });
        const STRANGER: &str = "the card completed work of a QP that is not on that CQ; restart it";
        qp.ok_or(DriverError::Device(STRANGER))
            .and_then(|qp| cq.queue.take((&mut self.bus, &self.tables.slots, &mut qp.queues), cqe))
            .map(|finished| Some((qp_index, finished)))
            .map_err(|cause| self.fail(cause))
    }

    pub(crate) fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize> {
        let index = self.tables.cqs.index_of(cq.handle())?;
        self.drain_events()?;
        let mut count = 0usize;
        for completion in into {
            let (qp, finished) = match self.next_finished(index) {
                Ok(Some(next)) => next,
                // Every error lasts, so the next poll reports it.
                Err(error) if count == 0 => return Err(error),
                Ok(None) | Err(_) => break,
            };
            self.release_holds(&finished.ring, finished.retired)?;
            *completion = finished.work_completion(&self.tables.qps.get(qp)?.facts());
            count = count.wrapping_add(1);
        }
        if self.state.fault.is_none() {
            self.tables.cqs.at(index)?.queue.report(&mut self.bus);
        }
        self.note_poll(count == 0)?;
        Ok(count)
    }
}
