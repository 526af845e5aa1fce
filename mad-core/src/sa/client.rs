//! The life of a request, from its submission to its last event.

use super::query::QueryOptions;
use super::request::{Kind, Phase, SaSlot, Standing, Table};
use super::{SaError, SaEvent, SaEventKind, SaFailure, SaId};
use crate::slots::{Hooks, PORTS, Queue, Timers};
use crate::time::earliest;
use crate::wire::{Lid, Mad};
use crate::{AgentId, Instant};

/// The client's part of one port.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub agent: Option<AgentId>,
    pub has_rmpp: bool,
    pub knows_manager: bool,
    /// How many more requests the port may be given.
    pub credit: u32,
    pub outbox: Queue,
    /// The port had no room for a send, so the outbox waits until then.
    pub blocked_until: Instant,
    /// The port may have events that were left while a table or a notice was held.
    pub is_behind: bool,
    /// A request has stopped waiting for a send that still takes credit.
    pub has_abandoned_send: bool,
    /// The sender and the TID of the last report, which comes again if its answer is lost.
    pub last_report: Option<(Lid, u64)>,
}

pub(super) struct State {
    pub ports: [Share; PORTS],
    pub timers: Timers,
    pub now: Instant,
    pub in_use: u32,
    /// The request whose table or notice has not been taken. Reading on would lose it.
    pub holder: Option<u32>,
    free: Queue,
    ready: Queue,
    last_tid: u32,
}

impl State {
    pub(super) const NEW: Self = Self {
        ports: [Share {
            agent: None,
            has_rmpp: false,
            knows_manager: false,
            credit: 0,
            outbox: Queue::EMPTY,
            blocked_until: Instant::ZERO,
            is_behind: false,
            has_abandoned_send: false,
            last_report: None,
        }; PORTS],
        timers: Timers::EMPTY,
        now: Instant::ZERO,
        in_use: 0,
        holder: None,
        free: Queue::EMPTY,
        ready: Queue::EMPTY_SECOND_CHAIN,
        last_tid: 0,
    };

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.ports.iter().fold(self.timers.next_deadline(), |deadline, share| {
            let sending = share.outbox.first().filter(|_| share.credit != 0);
            let reading = (share.is_behind && self.holder.is_none() || share.has_abandoned_send)
                .then_some(self.now);
            let due = earliest(reading, sending.map(|_| share.blocked_until.max(self.now)));
            earliest(deadline, due)
        })
    }
}

pub(super) struct Client<'a> {
    pub state: &'a mut State,
    pub slots: Table<'a>,
}

impl Client<'_> {
    pub(super) fn format(&mut self) {
        for index in self.slots.indices() {
            if let Some(slot) = self.slots.at(index) {
                (slot.hooks, slot.phase, slot.is_ready) = (Hooks::NONE, Phase::Free, false);
                slot.generation = slot.generation.wrapping_add(1);
            }
            self.state.free.push(&mut self.slots, index);
        }
    }

    pub(super) fn share(&mut self, port: u8) -> Option<&mut Share> {
        self.state.ports.get_mut(usize::from(port))
    }

    pub(super) fn submit(
        &mut self,
        port: u8,
        kind: Kind,
        options: QueryOptions,
        write: &dyn Fn(&mut Mad),
    ) -> Result<SaId, SaError> {
        let share = self.share(port).filter(|share| share.agent.is_some());
        let share = share.ok_or(SaError::NotAttached(port))?;
        if kind == Kind::Table && !share.has_rmpp {
            return Err(SaError::NoRoomForTables);
        }
        if !share.knows_manager {
            return Err(SaError::NoSubnetManager(port));
        }
        let index = self.state.free.first().ok_or(SaError::Full)?;
        let slot = self.slots.at(index).ok_or(SaError::Full)?;
        (slot.kind, slot.port, slot.options, slot.standing) = (kind, port, options, Standing::NEW);
        (slot.has_untold_confirmation, slot.has_untold_notice, slot.answer) = (false, false, None);
        write(&mut slot.request);
        let id = SaId { index, generation: slot.generation };
        if kind.is_standing() && self.is_overlapped(index, false) {
            return Err(SaError::AlreadyHeld);
        }
        self.state.free.remove(&mut self.slots, index);
        self.state.in_use = self.state.in_use.wrapping_add(1);
        self.begin(index);
        Ok(id)
    }

    /// Moves a request into a phase, and so into or out of its outbox. Its timer stops.
    pub(super) fn enter(&mut self, index: u32, phase: Phase) -> Option<()> {
        let slot = self.slots.at(index)?;
        let (was_queued, port) = (slot.phase == Phase::Queued, usize::from(slot.port));
        slot.phase = phase;
        let share = self.state.ports.get_mut(port)?;
        share.has_abandoned_send |= phase != Phase::Sent && slot.send.is_some();
        let outbox = &mut share.outbox;
        match (was_queued, phase == Phase::Queued) {
            (false, true) => outbox.push(&mut self.slots, index),
            (true, false) => outbox.remove(&mut self.slots, index),
            _ => {}
        }
        self.state.timers.set(&mut self.slots, index, None);
        Some(())
    }

    /// Has a request queued again after this many nanoseconds.
    pub(super) fn rest(&mut self, index: u32, pause: Option<u64>) {
        self.enter(index, Phase::Resting);
        let deadline = pause.map(|pause| self.state.now.plus_nanos(pause));
        self.state.timers.set(&mut self.slots, index, deadline);
    }

    /// Gives a request a new TID, so that no answer to what it sent before counts.
    pub(super) fn renumber(&mut self, index: u32) -> Option<&mut SaSlot> {
        self.state.last_tid = self.state.last_tid.wrapping_add(1).max(1);
        let slot = self.slots.at(index)?;
        slot.tid = self.state.last_tid;
        Some(slot)
    }

    /// Starts a new exchange with the SA.
    pub(super) fn begin(&mut self, index: u32) -> Option<()> {
        self.renumber(index)?.retries_used = 0;
        self.enter(index, Phase::Queued)
    }

    pub(super) fn end(&mut self, index: u32, last: SaEventKind) {
        self.pass_turn(index);
        self.enter(index, Phase::Ended(last));
        self.make_ready(index);
    }

    pub(super) fn fail(&mut self, index: u32, failure: SaFailure) {
        self.end(index, SaEventKind::Failed(failure));
    }

    pub(super) fn make_ready(&mut self, index: u32) {
        if self.slots.at(index).is_some_and(|slot| !core::mem::replace(&mut slot.is_ready, true)) {
            self.state.ready.push(&mut self.slots, index);
        }
    }

    pub(super) fn cancel(&mut self, id: SaId) -> Result<(), SaError> {
        let is_live = |slot: &&mut SaSlot| {
            slot.generation == id.generation && slot.is_open() && !slot.standing.is_withdrawing
        };
        let slot = self.slots.at(id.index).filter(is_live).ok_or(SaError::Ended)?;
        if !slot.kind.is_standing() {
            self.fail(id.index, SaFailure::Cancelled);
        } else if slot.standing.may_be_held {
            slot.standing.is_withdrawing = true;
            slot.standing.has_turn |= slot.kind != Kind::Membership;
            if !slot.awaits_group() {
                self.begin(id.index);
            }
        } else {
            self.end(id.index, SaEventKind::Withdrawn);
        }
        Ok(())
    }

    /// Whether another request for the same thing is open: being withdrawn, or not.
    pub(super) fn is_overlapped(&self, index: u32, is_withdrawing: bool) -> bool {
        let slots = &*self.slots.0;
        slots.get(index as usize).is_some_and(|own| {
            let mut others =
                slots.iter().filter(|other| other.is_open() && !core::ptr::eq(*other, own));
            others
                .any(|other| other.standing.is_withdrawing == is_withdrawing && other.overlaps(own))
        })
    }

    pub(super) fn next_event(&mut self) -> Option<SaEvent> {
        let index = self.state.ready.first()?;
        let slot = self.slots.at(index)?;
        let (request, port) = (SaId { index, generation: slot.generation }, slot.port);
        let kind = match slot.phase {
            _ if core::mem::take(&mut slot.has_untold_confirmation) => SaEventKind::InForce,
            _ if core::mem::take(&mut slot.has_untold_notice) => SaEventKind::Notice,
            Phase::Ended(last) => {
                (slot.phase, slot.generation) = (Phase::Free, slot.generation.wrapping_add(1));
                last
            }
            _ => return None,
        };
        let has_answer = match kind {
            SaEventKind::InForce => slot.kind != Kind::Subscription,
            other => matches!(other, SaEventKind::Answered | SaEventKind::Notice),
        };
        let phase = slot.phase;
        if !slot.has_untold_notice && !matches!(phase, Phase::Ended(_)) {
            slot.is_ready = false;
            self.state.ready.remove(&mut self.slots, index);
        }
        if matches!(kind, SaEventKind::Answered | SaEventKind::Notice) {
            self.state.holder.take_if(|holder| *holder == index);
        }
        if phase == Phase::Free {
            self.state.free.push(&mut self.slots, index);
            self.state.in_use = self.state.in_use.wrapping_sub(1);
        }
        let received = self.slots.at(index)?.answer.as_ref().filter(|_| has_answer).cloned();
        Some(SaEvent { request, port, kind, received })
    }
}
