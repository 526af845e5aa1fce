//! A send from its acceptance to its one end.
//!
//! ```text
//!            +-> LOCAL ---------------------+
//! BACKLOG ---+                              +--> WAITING --> (retry: back to the start)
//!            +-> QUEUED --> POSTED ---------+
//!                            ^  |
//!                            FLUSHED
//! ```
//!
//! Any phase can lead to DONE, but POSTED only once the hardware has let go. A function here that
//! takes a "loose" slot needs it to be in no queue and to have no timer.

use super::options::UNLIMITED_RETRIES;
use super::queue::AGAIN_INTERVAL_NANOS;
use super::records::{Life, NIL, Phase, Progress, Slot, Traits};
use super::rmpp::Engine;
use super::{Counter, Dispatcher, Error, SendFailure, SendId};

impl Dispatcher<'_> {
    /// Starts a transmission of a loose slot, unless its agent has too many requests open.
    #[inline]
    pub(super) fn schedule(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        if slot.traits.contains(Traits::LIMITED) {
            let agent = &mut self.tables.agents[slot.agent];
            if agent.open_requests >= agent.open_limit {
                slot.phase = Phase::BACKLOG;
                agent.backlog.push_back(self.tables.slots, index);
                return self.count(Counter::Backlogged);
            }
            agent.open_requests = agent.open_requests.wrapping_add(1);
            slot.progress.insert(Progress::COUNTED);
        }
        self.enqueue(index);
    }

    #[inline]
    pub(super) fn enqueue(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        let (phase, list) = match slot.traits.contains(Traits::LOCAL) {
            true => (Phase::LOCAL, &mut self.state.local),
            false => (Phase::QUEUED, &mut self.state.queue_mut(slot.interface()).overflow),
        };
        slot.phase = phase;
        list.push_back(self.tables.slots, index);
    }

    /// Gives up the slot's place among its agent's open requests, to the oldest in the backlog.
    #[inline]
    fn yield_place(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        if !slot.progress.contains(Progress::COUNTED) {
            return;
        }
        slot.progress.remove(Progress::COUNTED);
        let agent = &mut self.tables.agents[slot.agent];
        agent.open_requests = agent.open_requests.wrapping_sub(1);
        if let Some(next) = agent.backlog.first() {
            agent.backlog.remove(self.tables.slots, next);
            self.schedule(next);
        }
    }

    /// Makes a slot loose, whatever its phase.
    #[inline]
    pub(super) fn detach(&mut self, index: u32) {
        let slot = &self.tables.slots[index];
        let (phase, agent) = (slot.phase, slot.agent);
        let queue = self.state.queue_mut(slot.interface());
        let slots = &mut *self.tables.slots;
        match phase {
            Phase::POSTED => {
                queue.posted.remove(slots, index);
                queue.in_hardware = queue.in_hardware.wrapping_sub(1);
                slots[index].posting = slots[index].posting.wrapping_add(1);
                slots[index].progress.remove(Progress::MARKED);
            }
            Phase::QUEUED => queue.overflow.remove(slots, index),
            Phase::FLUSHED => queue.reposts.remove(slots, index),
            Phase::WAITING => self.stop_timer(index),
            Phase::LOCAL => self.state.local.remove(slots, index),
            Phase::BACKLOG => self.tables.agents[agent].backlog.remove(slots, index),
            _ => {}
        }
    }

    /// RMPP, if the slot is an outgoing transfer.
    #[inline]
    fn engine_of(&self, slot: &Slot) -> Option<&'static Engine> {
        self.state.rmpp.filter(|_| slot.traits.contains(Traits::LONG))
    }

    /// One transmission of a loose slot is over: it ends, or its wait begins.
    #[inline]
    pub(super) fn transmission_ended(&mut self, index: u32, result: Result<(), SendFailure>) {
        let slot = &self.tables.slots[index];
        if slot.progress.contains(Progress::SETTLED) {
            return self.finish(index);
        }
        if let Some(rmpp) = self.engine_of(slot) {
            return (rmpp.segment_ended)(self, index, result);
        }
        let may_retry = slot.traits.contains(Traits::RETRY_ON_ERROR)
            && slot.retries_used < slot.retries_allowed
            && result != Err(SendFailure::QpLost);
        let wait = match (result, slot.timeout) {
            (Ok(()), 0) => return self.end(index, result),
            (Ok(()), timeout) => timeout,
            (Err(_), _) if !may_retry => return self.end(index, result),
            (Err(_), _) if slot.retries_allowed != UNLIMITED_RETRIES => return self.retry(index),
            // With no limit on retries, a lasting fault would keep the port spinning.
            (Err(_), timeout) => timeout.max(AGAIN_INTERVAL_NANOS),
        };
        self.start_wait(index, wait);
    }

    #[inline]
    pub(super) fn start_wait(&mut self, index: u32, nanos: u64) {
        self.tables.slots[index].phase = Phase::WAITING;
        self.start_timer(index, self.state.now.plus_nanos(nanos));
    }

    /// Handles up to `budget` timeouts, and says how many.
    #[inline(never)]
    pub(super) fn expire_timers(&mut self, budget: usize) -> usize {
        let mut done = 0;
        while done < budget
            && let Some(index) = self.expired_timer()
        {
            match self.state.rmpp.filter(|_| self.tables.slots[index].phase != Phase::WAITING) {
                Some(rmpp) => (rmpp.expire_transfer)(self, index),
                None => self.expire_send(index),
            }
            done = done.wrapping_add(1);
        }
        done
    }

    fn expire_send(&mut self, index: u32) {
        self.stop_timer(index);
        let slot = &self.tables.slots[index];
        let is_long = slot.traits.contains(Traits::LONG);
        // The responder is known to have all of such a request, so sending it again is no use.
        if slot.retries_used >= slot.retries_allowed || (is_long && self.is_acknowledged(index)) {
            self.count(Counter::Timeouts);
            return self.end(index, Err(SendFailure::TimedOut));
        }
        if let Some(rmpp) = self.engine_of(slot) {
            (rmpp.rewind)(self, index);
        }
        self.retry(index);
    }

    fn retry(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        slot.retries_used = slot.retries_used.wrapping_add(1).min(UNLIMITED_RETRIES - 1);
        self.count(Counter::Retries);
        // It goes behind the backlog, or requests to a dead port would hold up all the others.
        self.yield_place(index);
        self.schedule(index);
    }

    /// Settles the outcome of a send in any phase. It ends now, or when the hardware lets go.
    #[inline]
    pub(super) fn conclude(&mut self, index: u32, result: Result<(), SendFailure>) {
        if self.tables.slots[index].phase == Phase::POSTED {
            self.settle(index, result);
        } else {
            self.detach(index);
            self.end(index, result);
        }
    }

    /// Ends a send early, unless its outcome is already settled.
    pub(super) fn cancel(&mut self, index: u32) {
        if !self.tables.slots[index].progress.contains(Progress::SETTLED) {
            self.count(Counter::Cancelled);
            self.conclude(index, Err(SendFailure::Cancelled));
        }
    }

    #[inline]
    fn settle(&mut self, index: u32, result: Result<(), SendFailure>) {
        let slot = &mut self.tables.slots[index];
        slot.progress.insert(Progress::SETTLED);
        slot.set_result(result);
        if slot.traits.contains(Traits::LONG) {
            self.release_outbound(index);
        }
        self.unhash(index);
        self.yield_place(index);
    }

    #[inline]
    pub(super) fn end(&mut self, index: u32, result: Result<(), SendFailure>) {
        if result.is_err() && self.tables.slots[index].agent == NIL {
            self.count(Counter::DroppedReplies);
        }
        self.settle(index, result);
        self.finish(index);
    }

    /// Hands a loose, settled slot to its agent.
    #[inline]
    fn finish(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        if slot.agent == NIL {
            self.state.replies_in_use = self.state.replies_in_use.wrapping_sub(1);
            return self.free_slot(index);
        }
        slot.phase = Phase::DONE;
        let is_queued = slot.progress.contains(Progress::HAS_RESPONSE);
        let agent = &mut self.tables.agents[slot.agent];
        debug_assert!(agent.life != Life::FREE);
        agent.sends.remove(self.tables.slots, index);
        if !is_queued {
            agent.events.push_back(self.tables.slots, index);
        }
        self.count(Counter::SendsEnded);
    }

    /// The slot of a send whose outcome is still open.
    pub(super) fn open_send(&self, id: SendId) -> Result<u32, Error> {
        let is_open = self.used_slot(id.index).is_some_and(|slot| {
            slot.generation == id.generation
                && !matches!(
                    slot.phase,
                    Phase::FREE | Phase::RECEIVED | Phase::REASSEMBLING | Phase::REMEMBERED
                )
                && !slot.progress.contains(Progress::SETTLED)
                && slot.agent != NIL
        });
        if is_open { Ok(id.index) } else { Err(Error::SendEnded) }
    }

    pub(super) fn set_timeout(&mut self, id: SendId, timeout: u64) -> Result<(), Error> {
        let index = self.open_send(id)?;
        let slot = &mut self.tables.slots[index];
        if slot.timeout == 0 {
            return Err(Error::NoTimeout);
        }
        slot.timeout = timeout.max(1);
        if slot.phase == Phase::WAITING {
            let wait =
                if slot.traits.contains(Traits::LONG) { self.wait_of(index) } else { timeout };
            self.stop_timer(index);
            self.start_wait(index, wait);
        }
        Ok(())
    }
}
