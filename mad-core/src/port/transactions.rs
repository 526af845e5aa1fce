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
//! Any phase can lead to Done, but Posted only once the hardware has let go. A detached send is in
//! no queue and has no timer.

use super::agents::Agents;
use super::counters::Counts;
use super::queue_pair::QueuePair;
use super::slot::{Phase, Progress, QUEUE, SendFlags, Slot, Slots};
use super::tids::Tids;
use super::{Counter, PortConfig};
use crate::directed::Hop;
use crate::driver::{Incoming, Interface, MadQp};
use crate::service::UNLIMITED_RETRIES;
use crate::slots::{Link, List, NIL, Timed, Timer, Timers};
use crate::time::earliest;
use crate::wire::{Class, Lid, Mad, Method};
use crate::{Address, Error, Instant, SendFailure, SendId, retry};

/// The part of [`Transactions`] that is not in the arena.
pub(super) struct State {
    /// The latest time that the caller has given.
    pub now: Instant,
    pub seed: u64,
    pub timers: Timers,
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
            timers: Timers::EMPTY,
            qps: [qp(Interface::Smi), qp(Interface::Gsi)],
            local: List::EMPTY,
            local_has_waited: false,
            reply_limit: config.limits().replies,
        }
    }

    #[inline]
    pub(super) fn qp(&mut self, interface: Interface) -> &mut QueuePair {
        let [smi, gsi] = &mut self.qps;
        if interface == Interface::Smi { smi } else { gsi }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let own = if self.local.is_empty() { self.timers.next_deadline() } else { Some(self.now) };
        self.qps.iter().fold(own, |deadline, qp| earliest(deadline, qp.next_deadline()))
    }
}

struct Heap<'a> {
    timers: &'a mut [Timer],
    slots: &'a mut Slots,
}

impl Timed for Heap<'_> {
    #[inline]
    fn timer(&mut self, position: u32) -> Option<&mut Timer> {
        self.timers.get_mut(position as usize)
    }

    #[inline]
    fn timer_position(&mut self, slot: u32) -> Option<&mut Link> {
        Some(&mut self.slots.get(slot)?.timer_position)
    }
}

pub(super) struct Transactions<'a> {
    pub state: &'a mut State,
    pub counts: &'a mut Counts,
    pub agents: &'a mut Agents,
    pub slots: &'a mut Slots,
    pub timers: &'a mut [Timer],
    pub buckets: &'a mut [Link],
}

impl Transactions<'_> {
    #[inline]
    pub(super) fn tids(&mut self) -> Tids<'_> {
        Tids { buckets: self.buckets, slots: self.slots, seed: self.state.seed }
    }

    /// Puts a detached slot into a phase in which its timer runs.
    #[inline]
    pub(super) fn wait(&mut self, index: u32, phase: Phase, nanos: u64) -> Option<()> {
        self.slots.get(index)?.phase = phase.into();
        let (heap, deadline) = (
            &mut Heap { timers: self.timers, slots: self.slots },
            self.state.now.plus_nanos(nanos),
        );
        self.state.timers.start(heap, index, deadline);
        Some(())
    }

    #[inline]
    pub(super) fn stop_timer(&mut self, index: u32) {
        self.state.timers.stop(&mut Heap { timers: self.timers, slots: self.slots }, index);
    }

    /// A slot whose deadline has passed, with its timer stopped.
    pub(super) fn take_expired(&mut self) -> Option<u32> {
        let heap = &mut Heap { timers: self.timers, slots: self.slots };
        let index = self.state.timers.expired(heap, self.state.now)?;
        self.stop_timer(index);
        Some(index)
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
        let qp = self.state.qp(slot.interface());
        qp.needs_service = true;
        qp.sends.push(self.slots, index, Phase::Queued)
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
    #[inline]
    pub(super) fn detach(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        let (agent, interface) = (slot.agent, slot.interface());
        match slot.phase.get() {
            Phase::Waiting => self.stop_timer(index),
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
    #[inline]
    pub(super) fn transmitted(
        &mut self,
        index: u32,
        result: Result<(), SendFailure>,
    ) -> Option<()> {
        let slot = self.slots.get(index)?;
        let timeout = slot.timeout;
        if slot.progress.contains(Progress::SETTLED) {
            return self.finish(index);
        }
        if slot.flags.contains(SendFlags::SUSPENDED) {
            slot.phase = Phase::Suspended.into();
            return Some(());
        }
        let wait = match result {
            Ok(()) if timeout == 0 => return self.end(index, result),
            Ok(()) => timeout,
            Err(_) if slot.flags.contains(SendFlags::ACKNOWLEDGED) => timeout,
            Err(SendFailure::QpLost) => return self.end(index, result),
            Err(_) if !slot.flags.contains(SendFlags::RETRY_ON_ERROR) => {
                return self.end(index, result);
            }
            // With no limit on retries, a lasting fault would keep the port spinning.
            Err(_) if slot.retries_allowed == UNLIMITED_RETRIES => {
                timeout.max(retry::INTERVAL_NANOS)
            }
            Err(failure) => return self.retry(index, failure),
        };
        self.wait(index, Phase::Waiting, wait)
    }

    /// Sends a detached send again, or ends it with this failure if it may not be.
    pub(super) fn retry(&mut self, index: u32, failure: SendFailure) -> Option<()> {
        let slot = self.slots.get(index)?;
        // The peer remembers a long message that it has, so sending that again is no use.
        let is_delivered = slot.flags.contains(SendFlags::ACKNOWLEDGED);
        if is_delivered && slot.mad().method() == Method::SEND && failure == SendFailure::TimedOut {
            // A Send needs no response.
            return self.end(index, Ok(()));
        }
        if is_delivered || slot.retries_used >= slot.retries_allowed {
            if failure == SendFailure::TimedOut {
                self.counts.bump(Counter::Timeouts);
            }
            return self.end(index, Err(failure));
        }
        slot.retries_used = slot.retries_used.wrapping_add(1).min(UNLIMITED_RETRIES - 1);
        self.counts.bump(Counter::Retries);
        // It goes behind the backlog, or requests to a dead port would hold up all the others.
        self.yield_place(index);
        self.schedule(index)
    }

    /// Decides the result of a send in any phase. It ends now, or when the hardware lets go.
    #[inline]
    pub(super) fn conclude(&mut self, index: u32, result: Result<(), SendFailure>) -> Option<()> {
        if self.slots.get(index)?.phase == Phase::Posted {
            return self.settle(index, result);
        }
        self.detach(index);
        self.end(index, result)
    }

    /// Ends a detached send.
    #[inline]
    pub(super) fn end(&mut self, index: u32, result: Result<(), SendFailure>) -> Option<()> {
        self.settle(index, result);
        self.finish(index)
    }

    #[inline]
    fn settle(&mut self, index: u32, result: Result<(), SendFailure>) -> Option<()> {
        let slot = self.slots.get(index)?;
        let Some(agent) = self.agents.get(slot.agent) else {
            return result.err().map(|_| self.counts.bump(Counter::DroppedReplies));
        };
        slot.set_result(result);
        slot.progress.insert(Progress::SETTLED);
        let progress = slot.progress;
        agent.unsettled.remove(self.slots, index);
        if progress.contains(Progress::HAS_RESPONSE) {
            agent.events.push_back(self.slots, index);
        }
        self.tids().forget(index);
        if progress.contains(Progress::COUNTED) {
            self.yield_place(index);
        }
        Some(())
    }

    /// Hands a detached, settled send to its agent.
    #[inline]
    fn finish(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        let Some(agent) = self.agents.get(slot.agent) else {
            self.slots.replies = self.slots.replies.wrapping_sub(1);
            return self.slots.free(index).map(drop);
        };
        slot.phase = Phase::Done.into();
        agent.unfinished = agent.unfinished.wrapping_sub(1);
        if !slot.progress.contains(Progress::HAS_RESPONSE) {
            agent.events.push_back(self.slots, index);
        }
        self.counts.bump(Counter::SendsEnded);
        Some(())
    }

    /// The request that this response completes.
    ///
    /// The responder's LID is not compared: a port may answer from any of its LIDs, and a
    /// redirected request is answered by another port. But the response must come to the LID or the
    /// GID from which the request left.
    #[inline]
    pub(super) fn match_response(&mut self, response: &Incoming, lmc: u8) -> Option<u32> {
        let class = response.mad.class();
        self.tids().lookup(response.mad.tid(), class, |request| {
            request.flags.contains(SendFlags::AWAITS_RESPONSE)
                && request.progress.contains(Progress::TRANSMITTED)
                && (class == Class::SUBNET_DIRECTED_ROUTE
                    || request.peer().has_local_end_of(&response.source, lmc))
        })
    }

    #[inline]
    pub(super) fn deliver_response(&mut self, index: u32, response: &Incoming) -> Option<()> {
        let slot = self.slots.get(index)?;
        slot.packet = *response;
        slot.progress.insert(Progress::HAS_RESPONSE);
        self.counts.bump(Counter::ResponsesMatched);
        self.conclude(index, Ok(()))
    }

    /// Queues a MAD that answers no request as `Received` or `Refused`, and gives its slot if there
    /// was room.
    pub(super) fn deliver(&mut self, agent: u32, mad: &Incoming, phase: Phase) -> Option<u32> {
        let index = self.agents.get(agent)?.queue(self.slots, mad, phase);
        self.counts.bump(index.map_or(Counter::DroppedOverQuota, |_| Counter::RequestsDelivered));
        index
    }

    /// The slot of an agent's send whose result is still open.
    pub(super) fn unsettled(&mut self, id: SendId) -> Result<&mut Slot, Error> {
        let is_open = |slot: &&mut Slot| {
            use Phase::{Backlog, Flushed, Local, Posted, Queued, Suspended, Waiting};
            slot.generation == id.generation
                && matches!(
                    slot.phase.get(),
                    Backlog | Local | Queued | Posted | Flushed | Waiting | Suspended
                )
                && !slot.progress.contains(Progress::SETTLED)
                && slot.agent != NIL
        };
        self.slots.get_used(id.index).filter(is_open).ok_or(Error::SendEnded)
    }

    pub(super) fn set_timeout(&mut self, id: SendId, timeout: u64) -> Result<(), Error> {
        let slot = self.unsettled(id)?;
        if slot.timeout == 0 {
            return Err(Error::NoTimeout);
        }
        slot.timeout = timeout.max(1);
        if slot.phase == Phase::Waiting && !slot.flags.contains(SendFlags::SEGMENTED) {
            self.stop_timer(id.index);
            self.wait(id.index, Phase::Waiting, timeout);
        }
        Ok(())
    }

    /// A detached slot that holds the MAD as one transmission with no owner.
    #[inline]
    pub(super) fn take_slot(&mut self, mad: &Mad, address: &Address) -> Option<(u32, &mut Slot)> {
        let (index, slot) = self.slots.take()?;
        (slot.packet.mad, slot.packet.source, slot.packet.arrival_port) = (*mad, *address, 0);
        (slot.agent, slot.timeout, slot.retries_allowed, slot.retries_used) = (NIL, 0, 0, 0);
        slot.flags.set(SendFlags::SMI, mad.class().is_subnet_management());
        Some((index, slot))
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
        let (index, slot) = self.take_slot(mad, to)?;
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

impl Slot {
    /// Has a directed SMP's next hop override its address.
    pub(super) fn aim(&mut self, hop: Option<Hop>) {
        match hop {
            Some(Hop::Local) => self.flags.insert(SendFlags::LOCAL),
            Some(Hop::Out(port)) => {
                self.packet.source.set_lid(Lid::PERMISSIVE);
                self.packet.arrival_port = port;
            }
            Some(Hop::ToLid(lid)) => self.packet.source.set_lid(lid),
            None => {}
        }
    }
}
