//! The life of a request, from its submission to its last event and its withdrawal. It does no I/O.

use super::port_notices::PortNotices;
use super::query::QueryOptions;
use super::slot::{Kind, Phase, SaSlot, Standing, User};
use super::{SaError, SaEvent, SaEventKind, SaFailure, SaId};
use crate::Instant;
use crate::driver::{PortEvent, PortTables};
use crate::slots::{Hooks, List, MAX_SLOTS, PORTS, Timers};
use crate::wire::{Mad, ServiceRecord, TrapNumber};

/// The pause after a busy answer starts at the timeout and doubles this often (policy).
pub(super) const MAX_DOUBLINGS: u16 = 3;

/// What one port is to send.
#[derive(Clone, Copy)]
pub(super) struct Outbox {
    pub queue: List,
    pub notices: PortNotices,
    pub knows_manager: bool,
    /// A request has stopped waiting for a send that still takes credit.
    pub has_abandoned_send: bool,
}

pub(super) struct State {
    pub outboxes: [Outbox; PORTS],
    pub timers: Timers,
    pub now: Instant,
    pub in_use: u32,
    /// The request whose table or notice has not been taken. Reading on would lose it.
    pub holder: Option<u32>,
    /// Slots from here on have not been used by this client, and may hold anything.
    touched: u32,
    free: List,
    pub ready: List<1>,
    last_tid: u32,
}

impl State {
    pub(super) const NEW: Self = Self {
        outboxes: [Outbox {
            queue: List::EMPTY,
            notices: PortNotices::NEW,
            knows_manager: false,
            has_abandoned_send: false,
        }; PORTS],
        timers: Timers::EMPTY,
        now: Instant::ZERO,
        in_use: 0,
        holder: None,
        touched: 0,
        free: List::EMPTY,
        ready: List::EMPTY,
        last_tid: 0,
    };
}

/// A client's requests, whatever holds their slots.
pub(super) struct Requests<'a> {
    pub state: &'a mut State,
    pub slots: &'a mut [SaSlot],
}

impl Requests<'_> {
    pub(super) fn at(&mut self, index: u32) -> Option<&mut SaSlot> {
        self.slots.get_mut(index as usize).filter(|_| index < self.state.touched)
    }

    fn used(&self) -> &[SaSlot] {
        self.slots.get(..self.state.touched as usize).unwrap_or_default()
    }

    pub(super) fn used_mut(&mut self) -> &mut [SaSlot] {
        self.slots.get_mut(..self.state.touched as usize).unwrap_or_default()
    }

    pub(super) fn outbox(&mut self, port: u8) -> Option<&mut Outbox> {
        self.state.outboxes.get_mut(usize::from(port))
    }

    fn first_free(&mut self) -> Option<u32> {
        let index = self.state.touched;
        if self.state.free.is_empty() && (index as usize) < MAX_SLOTS {
            let slot = self.slots.get_mut(index as usize)?;
            (slot.hooks, slot.phase, slot.is_ready, slot.send) =
                (Hooks::NONE, Phase::Free, false, None);
            slot.generation = slot.generation.wrapping_add(1);
            self.state.touched = index.wrapping_add(1);
            self.state.free.push_back(self.slots, index);
        }
        self.state.free.first()
    }

    pub(super) fn submit(
        &mut self,
        port: u8,
        kind: Kind,
        options: QueryOptions,
        write: &dyn Fn(&mut Mad),
    ) -> Result<SaId, SaError> {
        if !self.outbox(port).is_some_and(|outbox| outbox.knows_manager) {
            return Err(SaError::NoSubnetManager(port));
        }
        let index = self.first_free().ok_or(SaError::Full)?;
        let slot = self.at(index).ok_or(SaError::Full)?;
        (slot.kind, slot.port, slot.options, slot.standing) = (kind, port, options, Standing::NEW);
        (slot.has_untold_confirmation, slot.has_untold_notice, slot.answer) = (false, false, None);
        slot.user = User::Waiting;
        write(&mut slot.request);
        let id = SaId { index, generation: slot.generation };
        if self.overlapping(index, &|other, _| !other.standing.is_withdrawing).is_some() {
            return Err(SaError::AlreadyHeld);
        }
        if self
            .at(index)
            .is_some_and(|it| kind == Kind::Subscription && it.notice() == TrapNumber::ANY)
            && let Some(Outbox { notices, .. }) = self.outbox(port)
        {
            notices.any = Some(index);
            notices.renew();
        }
        self.state.free.remove(self.slots, index);
        self.state.in_use = self.state.in_use.wrapping_add(1);
        self.begin(index);
        Ok(id)
    }

    /// Another open request for the same service or notices, which `is_wanted` accepts beside this.
    pub(super) fn overlapping(
        &self,
        index: u32,
        is_wanted: &dyn Fn(&SaSlot, &SaSlot) -> bool,
    ) -> Option<u32> {
        let own = self.used().get(index as usize)?;
        matches!(own.kind, Kind::Registration | Kind::Subscription).then_some(())?;
        let mut others =
            (0..u32::MAX).zip(self.used()).filter(|(at, it)| *at != index && it.is_open());
        others.find(|(_, other)| other.overlaps(own) && is_wanted(other, own)).map(|(at, _)| at)
    }

    /// Moves a request into a phase, and so into or out of its outbox. Its timer stops.
    pub(super) fn enter(&mut self, index: u32, phase: Phase) -> Option<()> {
        let slot = self.slots.get_mut(index as usize)?;
        let was_queued = core::mem::replace(&mut slot.phase, phase) == Phase::Queued;
        let port = self.state.outboxes.get_mut(usize::from(slot.port))?;
        port.has_abandoned_send |= phase != Phase::Sent && slot.send.is_some();
        match (was_queued, phase == Phase::Queued) {
            (false, true) => port.queue.push_back(self.slots, index),
            (true, false) => port.queue.remove(self.slots, index),
            _ => {}
        }
        self.state.timers.stop(self.slots, index);
        Some(())
    }

    /// Has a request queued again after this many nanoseconds.
    fn rest(&mut self, index: u32, pause: Option<u64>) {
        self.enter(index, Phase::Resting);
        let deadline = pause.map(|pause| self.state.now.plus_nanos(pause));
        self.state.timers.set(self.slots, index, deadline);
    }

    /// Gives a request a new TID, so that no answer to what it sent before counts.
    fn renumber(&mut self, index: u32) -> Option<&mut SaSlot> {
        let tid = self.state.last_tid.wrapping_add(1).max(1);
        self.state.last_tid = tid;
        let slot = self.at(index)?;
        slot.tid = tid;
        Some(slot)
    }

    /// Starts a new exchange with the SA.
    pub(super) fn begin(&mut self, index: u32) -> Option<()> {
        self.renumber(index)?.retries_used = 0;
        self.enter(index, Phase::Queued)
    }

    /// Gives a request's user its last event, unless it has had one.
    fn tell(&mut self, index: u32, last: SaEventKind) -> Option<()> {
        self.at(index).filter(|slot| slot.user == User::Waiting)?.user = User::ToBeTold(last);
        self.make_ready(index);
        Some(())
    }

    /// Notes that the SA holds a standing request.
    pub(super) fn confirm(&mut self, index: u32, tables: &mut dyn PortTables) -> Option<()> {
        let slot = self.renumber(index)?;
        let is_news = !slot.standing.is_renewing;
        let lease = (slot.kind == Kind::Registration)
            .then(|| slot.request.attribute::<ServiceRecord>().lease())
            .filter(|&seconds| seconds != u32::MAX && seconds != 0);
        slot.standing.is_renewing = lease.is_some();
        slot.standing.has_been_in_force = true;
        slot.retries_used = 0;
        slot.has_untold_confirmation |= is_news;
        slot.note_partition(tables);
        let port = slot.port;
        let notices = &mut self.outbox(port)?.notices;
        if notices.any == Some(index) {
            notices.changed = Some(None);
        }
        if is_news {
            self.make_ready(index);
        }
        self.pass_turn(index);
        self.rest(index, lease.map(|seconds| u64::from(seconds).saturating_mul(500_000_000)));
        Some(())
    }

    /// Spends a retry, or ends the request with this failure. What has been in force never runs
    /// out of retries, as a new subnet manager may take any time to start.
    pub(super) fn retry(&mut self, index: u32, failure: SaFailure, pause: u64) -> Option<()> {
        let slot = self.at(index)?;
        let is_persistent = slot.standing.has_been_in_force && !slot.standing.is_withdrawing;
        if slot.retries_used >= slot.options.retries && !is_persistent || slot.is_orphan() {
            self.fail(index, failure);
        } else {
            slot.retries_used = slot.retries_used.saturating_add(1);
            if slot.kind == Kind::Table {
                // With one TID, segments of the next answer would continue what came of the last.
                self.renumber(index);
            }
            self.rest(index, Some(pause));
        }
        Some(())
    }

    /// Tells a subnet manager that may be new what the old one held, or ends it.
    pub(super) fn follow(
        &mut self,
        port: u8,
        change: PortEvent,
        tables: &mut dyn PortTables,
    ) -> Option<()> {
        if change != PortEvent::PKeyChanged {
            self.outbox(port)?.notices.renew();
        }
        for index in 0..self.state.touched {
            let slot = self.at(index)?;
            let standing = slot.standing;
            if !slot.is_open() || slot.port != port || !standing.may_be_held() {
                continue;
            }
            match (slot.kind, change) {
                _ if slot.is_orphan() && slot.phase == Phase::Resting => {
                    _ = self.abandon(index, SaFailure::Reset);
                }
                (Kind::Membership, _) if !slot.is_membership_ended_by(change, tables) => {}
                // No other member may count on what it had.
                _ if standing.is_withdrawing => {
                    (slot.standing.has_been_in_force, slot.standing.unrefused) = (false, 1);
                }
                (Kind::Membership, _) if standing.has_been_in_force => {
                    self.abandon(index, SaFailure::Reset);
                }
                // A join goes on to start again, as its answer may be waiting to be read.
                (kind, PortEvent::Down | PortEvent::PKeyChanged) if kind != Kind::Membership => {}
                _ => {
                    slot.standing.is_renewing = false;
                    self.begin(index);
                }
            }
        }
        Some(())
    }

    /// Ends the requests of a port that is being closed.
    pub(super) fn close_port(&mut self, port: u8) -> Option<()> {
        let outbox = self.outbox(port)?;
        (outbox.knows_manager, outbox.has_abandoned_send) = (false, false);
        outbox.notices.detach();
        for index in 0..self.state.touched {
            let slot = self.at(index)?;
            slot.send.take_if(|(sent_by, _)| *sent_by == port);
            // No turn is passed on, as that would queue a request again.
            slot.standing.has_turn &= slot.port != port;
            match slot.kind {
                _ if !slot.is_open() || slot.port != port => None,
                Kind::Membership => self.abandon(index, SaFailure::Reset),
                _ => self.abandon(index, SaFailure::Cancelled),
            };
        }
        Some(())
    }

    /// Lets the members that waited for this one try again.
    pub(super) fn pass_turn(&mut self, index: u32) -> Option<()> {
        if core::mem::take(&mut self.at(index)?.standing.has_turn) {
            for other in 0..self.state.touched {
                if self.at(other)?.phase == Phase::AwaitingTurn {
                    self.enter(other, Phase::Queued);
                }
            }
        }
        Some(())
    }

    /// Ends a request of which the SA holds nothing.
    pub(super) fn end(&mut self, index: u32, last: SaEventKind) -> Option<()> {
        let &mut SaSlot { kind, port, .. } = self.at(index)?;
        if kind == Kind::Subscription {
            // It may have shared a record with the CM's, or have stood in for it.
            let notices = &mut self.outbox(port)?.notices;
            notices.any.take_if(|any| *any == index);
            notices.renew();
        }
        self.tell(index, last);
        self.pass_turn(index);
        self.enter(index, Phase::Finished);
        self.free_if_done(index)
    }

    fn free_if_done(&mut self, index: u32) -> Option<()> {
        let slot =
            self.at(index).filter(|it| it.phase == Phase::Finished && it.user == User::Gone)?;
        slot.phase = Phase::Free;
        self.state.free.push_back(self.slots, index);
        self.state.in_use = self.state.in_use.wrapping_sub(1);
        Some(())
    }

    /// Ends a request badly, but first withdraws what the SA may hold of it.
    pub(super) fn fail(&mut self, index: u32, failure: SaFailure) -> Option<()> {
        let standing = &mut self.at(index)?.standing;
        if standing.is_withdrawing {
            let first = standing.failure.unwrap_or(failure);
            return self.abandon(index, first);
        }
        standing.failure = Some(failure);
        self.withdraw(index)
    }

    /// Ends a request for its user at once. What the SA may hold is withdrawn later, for as long as
    /// that takes; a new request for the same thing has the time to go first.
    fn abandon(&mut self, index: u32, failure: SaFailure) -> Option<()> {
        let slot = self.renumber(index)?;
        if !slot.standing.may_be_held() {
            return self.end(index, SaEventKind::Failed(failure));
        }
        let standing = &mut slot.standing;
        (standing.is_withdrawing, standing.has_been_in_force, standing.unrefused) =
            (true, false, 1);
        let pause = slot.timeout().saturating_mul(1 << MAX_DOUBLINGS);
        let port = slot.port;
        // With no SA to tell, it waits for a change to the port.
        let can_send = self.outbox(port)?.knows_manager;
        self.tell(index, SaEventKind::Failed(failure));
        self.pass_turn(index);
        self.rest(index, can_send.then_some(pause));
        Some(())
    }

    fn withdraw(&mut self, index: u32) -> Option<()> {
        let slot = self.at(index)?;
        if !slot.standing.may_be_held() {
            return self.end_withdrawal(index);
        }
        slot.standing.is_withdrawing = true;
        slot.standing.has_turn |= slot.kind != Kind::Membership;
        self.begin(index)
    }

    pub(super) fn end_withdrawal(&mut self, index: u32) -> Option<()> {
        let failure = self.at(index)?.standing.failure;
        self.end(index, failure.map_or(SaEventKind::Withdrawn, SaEventKind::Failed))
    }

    pub(super) fn make_ready(&mut self, index: u32) {
        if self.at(index).is_some_and(|slot| !core::mem::replace(&mut slot.is_ready, true)) {
            self.state.ready.push_back(self.slots, index);
        }
    }

    pub(super) fn set_context(&mut self, id: SaId, context: u64) -> Result<(), SaError> {
        let slot = self.at(id.index).filter(|slot| slot.generation == id.generation);
        slot.ok_or(SaError::Ended)?.options.context = context;
        Ok(())
    }

    pub(super) fn cancel(&mut self, id: SaId) -> Result<(), SaError> {
        let is_live = |slot: &&mut SaSlot| {
            slot.generation == id.generation && slot.is_open() && !slot.standing.is_withdrawing
        };
        match self.at(id.index).filter(is_live).ok_or(SaError::Ended)?.kind.is_standing() {
            true => self.withdraw(id.index),
            false => self.fail(id.index, SaFailure::Cancelled),
        };
        Ok(())
    }

    pub(super) fn next_event(&mut self) -> Option<SaEvent> {
        let index = self.state.ready.first()?;
        let slot = self.at(index)?;
        let (request, port) = (SaId { index, generation: slot.generation }, slot.port);
        let context = slot.options.context;
        let kind = match slot.user {
            _ if core::mem::take(&mut slot.has_untold_confirmation) => SaEventKind::InForce,
            _ if core::mem::take(&mut slot.has_untold_notice) => SaEventKind::Notice,
            User::ToBeTold(last) => {
                (slot.user, slot.generation) = (User::Gone, slot.generation.wrapping_add(1));
                last
            }
            _ => return None,
        };
        let has_answer = match kind {
            SaEventKind::InForce => slot.kind != Kind::Subscription,
            other => matches!(other, SaEventKind::Answered | SaEventKind::Notice),
        };
        if !slot.has_untold_notice && !matches!(slot.user, User::ToBeTold(_)) {
            slot.is_ready = false;
            self.state.ready.remove(self.slots, index);
        }
        if matches!(kind, SaEventKind::Answered | SaEventKind::Notice) {
            self.state.holder.take_if(|holder| *holder == index);
        }
        self.free_if_done(index);
        let received = self.at(index)?.answer.as_ref().filter(|_| has_answer).cloned();
        Some(SaEvent { id: request, port, context, kind, received })
    }
}
