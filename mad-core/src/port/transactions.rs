//! A send from its acceptance to its one end.
//!
//! ```text
//!            +-> Local ---------------------+
//! Backlog ---+                              +--> Waiting --> (retry: back to the start)
//!            +-> Queued --> Posted ---------+
//!                            ^  |
//!                            Flushed
//! ```
//!
//! Any phase can lead to Done, but Posted only once the hardware has let go.

use super::agents::Agents;
use super::arena::Entry;
use super::counters::Counts;
use super::queue_pair::QueuePair;
use super::slot::{Phase, Progress, QUEUE, SendFlags, Slot, Slots};
use super::tids::Tids;
use super::timeouts::Timeouts;
use super::{Counter, PortConfig, SHORTCUTS};
use crate::directed::Hop;
use crate::driver::{Incoming, Interface, MadQp};
use crate::service::UNLIMITED_RETRIES;
use crate::slots::{List, NIL};
use crate::time::Earliest;
use crate::wire::{Class, Mad, Method};
use crate::{Address, Error, Instant, SendFailure, SendId, retry};

/// The part of [`Transactions`] that is not in the arena.
pub(super) struct State {
    /// The latest time that the caller has given.
    pub now: Instant,
    pub seed: u64,
    pub timeouts: Timeouts,
    /// QP0 and QP1.
    pub qps: [QueuePair; 2],
    /// The SMPs for this node.
    pub local: List<QUEUE>,
    /// The first of them has been held back once already.
    pub local_has_waited: bool,
    pub reply_limit: u32,
}

impl State {
    pub(super) fn new(config: &PortConfig, now: Instant, seed: u64) -> Self {
        let qp = |interface| {
            QueuePair::closed(MadQp::new(config.number(), interface), config.rebuild_attempts())
        };
        Self {
            now,
            seed,
            timeouts: Timeouts::EMPTY,
            qps: [qp(Interface::Smi), qp(Interface::Gsi)],
            local: List::EMPTY,
            local_has_waited: false,
            reply_limit: config.limits().replies,
        }
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "there is one for each interface")]
    pub(super) fn qp(&mut self, interface: Interface) -> &mut QueuePair {
        &mut self.qps[interface as usize]
    }

    /// Whether a poll has nothing to do for it but post.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.local.is_empty()
            && !self.timeouts.may_be_due(self.now)
            && !self.qps.iter().any(|qp| qp.needs_care)
    }

    pub(super) fn add_deadlines(&self, to: &mut Earliest) {
        to.add_if(!self.local.is_empty(), self.now);
        self.timeouts.add_deadlines(to);
        self.qps.iter().for_each(|qp| qp.add_deadlines(to));
    }
}

pub(super) struct Transactions<'a> {
    pub state: &'a mut State,
    pub counts: &'a mut Counts,
    pub agents: &'a mut Agents,
    pub slots: &'a mut Slots,
    pub entries: &'a mut [Entry],
}

impl Transactions<'_> {
    /// For a rare call, so that the usual path can keep these in registers.
    #[inline(always)]
    pub(super) fn apart<T>(&mut self, call: impl FnOnce(&mut Transactions<'_>) -> T) -> T {
        if !SHORTCUTS {
            return call(self);
        }
        let Self { state, counts, agents, slots, entries } = self;
        call(&mut Transactions { state, counts, agents, slots, entries })
    }

    #[inline]
    pub(super) fn tids(&mut self) -> Tids<'_> {
        Tids { entries: self.entries, slots: self.slots, seed: self.state.seed }
    }

    /// [`Tids::lookup`] where speed does not matter.
    #[inline(never)]
    pub(super) fn find(
        &mut self,
        tid: u64,
        class: Class,
        is_wanted: &dyn Fn(&Slot) -> bool,
    ) -> Option<u32> {
        self.tids().lookup(tid, class, is_wanted)
    }

    pub(super) fn index(&mut self, index: u32) {
        self.tids().add(index);
    }

    pub(super) fn unindex(&mut self, index: u32) {
        self.tids().forget(index);
    }

    /// Has a detached send wait this long.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn begin_wait(&mut self, index: u32, nanos: u64) -> Option<()> {
        self.slots.get(index)?.phase = Phase::Waiting.into();
        let deadline = self.state.now.plus_nanos(nanos);
        self.state.timeouts.start_wait(self.entries, self.slots, index, deadline);
        Some(())
    }

    /// [`Self::begin_wait`] where speed does not matter.
    pub(super) fn wait(&mut self, index: u32, nanos: u64) -> Option<()> {
        self.begin_wait(index, nanos)
    }

    /// Starts, moves or stops the timer of an incoming transfer.
    pub(super) fn set_timer(&mut self, index: u32, nanos: Option<u64>) {
        let deadline = nanos.map(|nanos| self.state.now.plus_nanos(nanos));
        self.state.timeouts.set(self.entries, self.slots, index, deadline);
    }

    /// A slot whose deadline has passed. If it is a send, it has been detached.
    pub(super) fn take_expired(&mut self) -> Option<(u32, &mut Slot)> {
        let index = self.state.timeouts.take_expired(self.entries, self.slots, self.state.now)?;
        let slot = self.slots.get(index)?;
        if slot.phase == Phase::Waiting {
            slot.phase = Phase::Detached.into();
        }
        Some((index, slot))
    }

    /// Starts a transmission of a detached send, unless its agent has too many requests open.
    #[inline]
    pub(super) fn schedule(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        if slot.flags.contains(SendFlags::LIMITED) {
            let agent = self.agents.get(slot.agent)?;
            if agent.open_requests >= agent.open_limit {
                slot.phase = Phase::Backlog.into();
                agent.backlog.push_back(self.slots, index);
                self.counts.bump(Counter::Backlogged);
                return Some(());
            }
            agent.open_requests = agent.open_requests.wrapping_add(1);
            slot.progress.insert(Progress::COUNTED);
        }
        self.enqueue(index)
    }

    #[inline]
    pub(super) fn enqueue(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        if slot.flags.contains(SendFlags::LOCAL) {
            slot.phase = Phase::Local.into();
            self.state.local.push_back(self.slots, index);
            return Some(());
        }
        self.state.qp(slot.interface()).sends.push(self.slots, index)
    }

    /// Gives up a send's place among its agent's open requests, to the oldest in the backlog.
    fn yield_place(&mut self, index: u32) -> Option<()> {
        let slot =
            self.slots.get(index).filter(|slot| slot.progress.contains(Progress::COUNTED))?;
        slot.progress.remove(Progress::COUNTED);
        let agent = self.agents.get(slot.agent)?;
        agent.open_requests = agent.open_requests.wrapping_sub(1);
        let next = agent.backlog.first()?;
        agent.backlog.remove(self.slots, next);
        self.schedule(next)
    }

    /// For a send that is not posted.
    pub(super) fn detach(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        let (agent, interface) = (slot.agent, slot.interface());
        match core::mem::replace(&mut slot.phase, Phase::Detached.into()).get() {
            Phase::Waiting => self.state.timeouts.stop_wait(self.entries, self.slots, index),
            Phase::Queued | Phase::Flushed => {
                self.state.qp(interface).sends.remove(self.slots, index)?;
            }
            Phase::Local => self.state.local.remove(self.slots, index),
            Phase::Backlog => self.agents.get(agent)?.backlog.remove(self.slots, index),
            _ => {}
        }
        Some(())
    }

    /// One transmission of a detached send is over: it ends, or its wait begins.
    pub(super) fn transmitted(
        &mut self,
        index: u32,
        result: Result<(), SendFailure>,
    ) -> Option<()> {
        let slot = self.slots.get(index)?;
        let (flags, mut wait) = (slot.flags, slot.timeout);
        match result {
            _ if slot.progress.contains(Progress::SETTLED) => return self.conclude(index, result),
            _ if flags.contains(SendFlags::SUSPENDED) => {
                slot.phase = Phase::Suspended.into();
                return Some(());
            }
            Ok(()) if wait == 0 => return self.conclude(index, result),
            Ok(()) => {}
            Err(_) if flags.contains(SendFlags::ACKNOWLEDGED) => {}
            Err(SendFailure::QpLost) => return self.conclude(index, result),
            Err(_) if !flags.contains(SendFlags::RETRY_ON_ERROR) => {
                return self.conclude(index, result);
            }
            // With no limit on retries, a lasting fault would keep the port spinning.
            Err(_) if slot.retries_allowed == UNLIMITED_RETRIES => {
                wait = wait.max(retry::INTERVAL_NANOS);
            }
            Err(failure) => return self.retry(index, failure),
        }
        self.wait(index, wait)
    }

    /// Sends a detached send again, or ends it with this failure if it may not be.
    pub(super) fn retry(&mut self, index: u32, failure: SendFailure) -> Option<()> {
        let slot = self.slots.get(index)?;
        // The peer remembers a long message that it has, so sending that again is no use.
        let is_delivered = slot.flags.contains(SendFlags::ACKNOWLEDGED);
        let is_timeout = matches!(failure, SendFailure::TimedOut);
        if is_delivered && is_timeout && slot.mad().method() == Method::SEND {
            // A Send needs no response.
            return self.conclude(index, Ok(()));
        }
        if is_delivered || slot.retries_used >= slot.retries_allowed {
            if is_timeout {
                self.counts.bump(Counter::Timeouts);
            }
            return self.conclude(index, Err(failure));
        }
        slot.retries_used = slot.retries_used.wrapping_add(1).min(UNLIMITED_RETRIES - 1);
        self.counts.bump(Counter::Retries);
        // It goes behind the backlog, or requests to a dead port would hold up all the others.
        self.yield_place(index);
        self.schedule(index)
    }

    /// Decides the result of a send in any phase, unless that is settled. It ends now, or when the
    /// hardware lets go.
    pub(super) fn conclude(&mut self, index: u32, result: Result<(), SendFailure>) -> Option<()> {
        let slot = self.slots.get(index)?;
        let (is_over, progress) = (slot.phase != Phase::Posted, slot.progress);
        let (owner, is_new) = (slot.agent, !progress.contains(Progress::SETTLED));
        if owner == NIL {
            return self.end_own(index, result);
        }
        slot.progress.insert(Progress::SETTLED);
        if let (Err(failure), true) = (result, is_new) {
            slot.set_failure(failure);
        }
        self.unindex(index);
        if is_over {
            self.detach(index);
            self.slots.get(index)?.phase = Phase::Done.into();
            self.counts.bump(Counter::SendsEnded);
        }
        let agent = self.agents.get(owner)?;
        agent.unfinished = agent.unfinished.wrapping_sub(is_over.into());
        // A response and the end share one place in the agent's queue.
        let is_announced = if progress.contains(Progress::HAS_RESPONSE) { is_new } else { is_over };
        if is_announced {
            agent.events.push_back(self.slots, index);
        }
        self.yield_place(index);
        Some(())
    }

    /// Ends a detached send of the port's own.
    fn end_own(&mut self, index: u32, result: Result<(), SendFailure>) -> Option<()> {
        if result.is_err() {
            self.counts.bump(Counter::DroppedReplies);
        }
        self.slots.replies = self.slots.replies.wrapping_sub(1);
        self.slots.free(index).map(drop)
    }

    /// The request that this response completes.
    ///
    /// The responder's LID is not compared: a port may answer from any of its LIDs, and a
    /// redirected request is answered by another port. But the response must come to the LID or the
    /// GID from which the request left.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn match_response(&mut self, response: &Incoming, lmc: u8) -> Option<u32> {
        let class = response.mad.class();
        let is_answered = |request: &Slot| {
            request.flags.contains(SendFlags::AWAITS_RESPONSE)
                && request.progress.contains(Progress::TRANSMITTED)
                && (class == Class::SUBNET_DIRECTED_ROUTE
                    || request.peer().has_local_end_of(&response.source, lmc))
        };
        match SHORTCUTS {
            true => self.tids().lookup(response.mad.tid(), class, is_answered),
            false => self.find(response.mad.tid(), class, &is_answered),
        }
    }

    pub(super) fn deliver_response(&mut self, index: u32, response: &Incoming) -> Option<()> {
        self.slots.get(index)?.take_response(response);
        self.counts.bump(Counter::ResponsesMatched);
        self.conclude(index, Ok(()))
    }

    /// [`Self::deliver_response`] for the usual request, which is only waiting. `None` for any
    /// other, and then nothing has changed.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn complete_wait(&mut self, response: &Incoming, lmc: u8) -> Option<()> {
        let (tid, index) = (response.mad.tid(), self.match_response(response, lmc)?);
        self.slots
            .get(index)
            .filter(|it| it.phase == Phase::Waiting && !it.flags.contains(SendFlags::SEGMENTED))?;
        self.tids().forget_under(index, tid);
        self.state.timeouts.stop_wait(self.entries, self.slots, index);
        let slot = self.slots.get(index)?;
        slot.phase = Phase::Done.into();
        slot.progress.insert(Progress::SETTLED);
        let agent = self.agents.get(slot.agent)?;
        agent.unfinished = agent.unfinished.wrapping_sub(1);
        agent.events.push_back(self.slots, index);
        self.counts.bump(Counter::ResponsesMatched);
        self.counts.bump(Counter::SendsEnded);
        let slot = self.slots.get(index)?;
        slot.take_response(response);
        if slot.progress.contains(Progress::COUNTED) {
            self.yield_place(index);
        }
        Some(())
    }

    /// Queues a MAD that answers no request as `Received` or `Refused`, and gives its slot if there
    /// was room.
    pub(super) fn deliver(&mut self, agent: u32, mad: &Incoming, phase: Phase) -> Option<u32> {
        let index = self.agents.get(agent)?.queue(self.slots, mad, phase);
        self.counts.bump(index.map_or(Counter::DroppedOverQuota, |_| Counter::RequestsDelivered));
        index
    }

    pub(super) fn unsettled(&mut self, id: SendId) -> Option<&mut Slot> {
        let is_open = |slot: &&mut Slot| slot.generation == id.generation && slot.is_unsettled();
        self.slots.get_used(id.index).filter(is_open)
    }

    pub(super) fn set_timeout(&mut self, id: SendId, timeout: u64) -> Result<(), Error> {
        let slot = self.unsettled(id).ok_or(Error::SendEnded)?;
        if slot.timeout == 0 {
            return Err(Error::NoTimeout);
        }
        slot.timeout = timeout.max(1);
        if slot.phase == Phase::Waiting && !slot.flags.contains(SendFlags::SEGMENTED) {
            self.detach(id.index);
            self.wait(id.index, timeout);
        }
        Ok(())
    }

    /// Sends a MAD of the port's own: once, with its TID as it is, and with nobody told the end.
    pub(super) fn send_own(
        &mut self,
        mad: &Mad,
        to: &Address,
        hop: Option<Hop>,
    ) -> Option<&mut Slot> {
        let is_local = hop == Some(Hop::Local);
        // A local reply may take one slot over the limit, so that no traffic can crowd it out.
        if self.slots.replies >= self.state.reply_limit.wrapping_add(is_local.into()) {
            self.counts.bump(Counter::DroppedReplies);
            return None;
        }
        let (index, slot) = self.slots.take()?;
        slot.load(mad, to);
        slot.flags.set(SendFlags::SMI, mad.class().is_subnet_management());
        (slot.agent, slot.timeout, slot.retries_allowed) = (NIL, 0, 0);
        slot.aim(hop);
        if is_local {
            // Ahead of other local requests, each of which will need this slot for its own reply.
            slot.phase = Phase::Local.into();
            self.state.local.push_front(self.slots, index);
        } else {
            self.enqueue(index);
        }
        self.slots.replies = self.slots.replies.wrapping_add(1);
        self.slots.get(index)
    }
}
