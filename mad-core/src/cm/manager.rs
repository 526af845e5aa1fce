//! Carries out what the handlers and the failover policy want, and keeps the CM's tables in step.

use core::mem;

use super::actions::{Actions, Moves};
use super::event_queue::EventQueue;
use super::exchange::Input;
use super::failover::{Failover, PathCache};
use super::io::Attachment;
use super::outbox::Outbox;
use super::path::{Ports, millis};
use super::queue_pair::{self, Failure};
use super::receive::receive;
use super::sidr::Sidr;
use super::table::{Backlog, Key, Table, at, owned};
use super::{
    CmError, CmEvent, CmEventKind, CmId, CmSlot, Connection, ConnectionState, handshake, teardown,
};
use crate::Instant;
use crate::driver::{Driver, DriverError};
use crate::hash::scramble;
use crate::slots::{List, PORTS, Timers};
use crate::time::earliest;
use crate::wire::{Gid, Mad};

#[repr(C)] // The small fields first, where the instructions that reach them are shortest.
pub(super) struct State {
    pub now: Instant,
    /// The slots whose work can go on.
    pub ready: List<1>,
    pub failover: Option<&'static dyn Failover>,
    /// From the first call that needs it.
    pub sidr: Option<&'static dyn Sidr>,
    pub events: EventQueue,
    pub timers: Timers,
    pub table: Table,
    pub ports: Ports,
    pub outbox: Outbox,
    pub paths: PathCache,
    pub attachments: [Option<Attachment>; PORTS],
}

impl State {
    #[inline(never)]
    pub(super) fn start<'a>(
        place: &'a mut Option<Self>,
        slots: &mut [CmSlot],
        seed: u64,
        failover: Option<&'static dyn Failover>,
    ) -> &'a mut Self {
        let seed = scramble(!seed);
        let state = place.insert(Self {
            now: Instant::ZERO,
            ports: [None; PORTS],
            attachments: [None; PORTS],
            table: Table::new(seed),
            outbox: Outbox::new(seed),
            failover,
            sidr: None,
            paths: PathCache::new(seed),
            events: EventQueue::EMPTY,
            timers: Timers::EMPTY,
            ready: List::EMPTY,
        });
        state.table.format(slots);
        state.events.format(slots);
        state
    }
}

/// A [`Cm`](super::Cm), whatever holds its slots.
pub(super) struct Manager<'a> {
    pub state: &'a mut State,
    pub slots: &'a mut [CmSlot],
}

impl Manager<'_> {
    #[inline(never)]
    pub(super) fn find(&mut self, key: &Key) -> Option<u32> {
        self.state.table.find(self.slots, key)
    }

    /// Allocates a slot and fills it in, or gives it back.
    pub(super) fn create(
        &mut self,
        fill: impl FnOnce(&mut CmSlot, &Ports) -> Result<Actions, CmError>,
    ) -> Result<CmId, CmError> {
        let index = self.state.table.allocate(self.slots).ok_or(CmError::Full)?;
        let slot = at(self.slots, index).ok_or(CmError::Full)?;
        let (id, filled) = (slot.id(index), fill(slot, &self.state.ports));
        slot.connection.is_orphan = filled.is_err();
        self.act(index, filled.unwrap_or(Actions::NONE), None);
        filled.map(|_| id)
    }

    /// Runs the handler of a user's call.
    pub(super) fn call(
        &mut self,
        id: CmId,
        handler: impl FnOnce(&mut Connection) -> Result<Actions, CmError>,
    ) -> Result<(), CmError> {
        let actions = handler(&mut owned(self.slots, id)?.connection)?;
        self.act(id.index, actions, None);
        Ok(())
    }

    /// Adds a handler's actions to a slot's work, and files the slot wherever it then belongs.
    #[inline(never)]
    pub(super) fn act(&mut self, index: u32, actions: Actions, cause: Option<&Mad>) -> Option<()> {
        at(self.slots, index).filter(|slot| !slot.is_free)?;
        self.state.failover.and_then(|it| it.observe(self, index, actions.change));
        let (now, state) = (self.state.now, &mut *self.state);
        if actions.event.is_some() {
            state.events.set_message(self.slots, index, cause);
        }
        let slot = at(self.slots, index)?;
        let CmSlot { connection: c, policy, work, .. } = slot;
        work.actions = work.actions.and(actions);
        if c.qp.is_none() {
            work.actions.moves = Moves::empty();
        }
        if c.is_orphan {
            (work.actions.event, work.has_data, work.changed) = (None, false, None);
        }
        if work.actions.moves.is_empty() {
            work.retry.reset();
            c.exchange.release(&work.actions);
            work.actions = Actions::NONE.telling(work.actions.event);
        }

        // These timers start once the last reply has left, as only a poll knows the time.
        let is_quiet =
            !work.is_pending() && c.exchange.held.is_none() && !c.exchange.is_reply_queued;
        if is_quiet && c.state == ConnectionState::Timewait && c.exchange.deadline.is_none() {
            c.exchange.wait(now, millis(c.paths.current.timeout));
        }
        let policy = policy.due.filter(|_| is_quiet && c.is_established());
        let (is_ready, deadline) = match work.is_pending() || c.exchange.held.is_some() {
            false => (false, earliest(c.exchange.deadline, policy)),
            true if work.retry.has_failed() && work.retry.due() > now => {
                (false, Some(work.retry.due()))
            }
            true => (true, None),
        };
        let is_done = is_quiet && c.is_orphan && c.state == ConnectionState::Idle;
        let is_unanswered =
            matches!(c.state, ConnectionState::ReqReceived | ConnectionState::SidrReqReceived);
        let was_ready = mem::replace(&mut slot.is_ready, is_ready);

        if let (Backlog::In(listener), false) = (slot.backlog, is_unanswered) {
            slot.backlog = Backlog::None;
            if let Ok(CmSlot { backlog: Backlog::Of(_, room), .. }) = owned(self.slots, listener) {
                *room = room.wrapping_add(1);
            }
        }
        match (was_ready, is_ready) {
            (false, true) => state.ready.push_back(self.slots, index),
            (true, false) => state.ready.remove(self.slots, index),
            _ => {}
        }
        state.timers.set(self.slots, index, deadline);
        state.table.update(self.slots, index);
        state.outbox.update(self.slots, index);
        state.events.drop_unused_message(self.slots, index);
        if is_done { state.table.release(self.slots, index) } else { Some(()) }
    }

    /// Does the next piece of a ready slot's work. There must be room for an event.
    #[inline(never)]
    pub(super) fn advance(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let CmSlot { connection: c, work, .. } = at(self.slots, index)?;
        let failover = self.state.failover;
        let actions = if let Some(step) = work.actions.moves.first() {
            let result = match failover.filter(|_| Moves::OF_FAILOVER.contains(step)) {
                Some(failover) => failover.make(step, c, driver),
                None => queue_pair::make(step, c, driver),
            };
            if matches!(result, Err(Failure::Driver(DriverError::Again)))
                && work.retry.again(self.state.now)
            {
                return self.act(index, Actions::NONE, None);
            }
            work.retry.reset();
            work.actions.moves.remove(step);
            result.unwrap_or_else(|failure| {
                work.changed =
                    work.changed.or(c.qp.filter(|_| matches!(failure, Failure::Migrated)));
                let kept = failover.and_then(|it| it.keep_path(step, failure, c));
                let Some(instead) = kept.or_else(|| queue_pair::give_up(failure, c)) else {
                    return Actions::NONE;
                };
                (work.actions.moves, work.actions.event) = (Moves::empty(), None);
                instead
            })
        } else if let Some(kind) = work.actions.event.take() {
            self.tell(index, kind);
            Actions::NONE
        } else if mem::take(&mut work.has_data) {
            handshake::take_rtu(c)
        } else if let Some(qp) = work.changed.take() {
            queue_pair::inspect(c, qp, driver, |c| failover?.migrated(c))
        } else {
            self.take_held(index, driver);
            Actions::NONE
        };
        self.act(index, actions, None)
    }

    #[inline(never)]
    fn take_held(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let exchange = &mut at(self.slots, index)?.connection.exchange;
        let ((port, lid, source), mad) = (exchange.held.take()?, exchange.request);
        // A refusal is sent when the message is repeated.
        receive(self, &Input { port, lid, source, mad: &mad }, driver).ok()
    }

    #[inline(never)]
    fn tell(&mut self, index: u32, kind: CmEventKind) -> Option<()> {
        let slot = at(self.slots, index)?;
        let is_request = matches!(kind, CmEventKind::Request | CmEventKind::SidrRequest);
        let (id, c) = (slot.id(index), &slot.connection);
        let (is_last, has_ip_header) = (c.state == ConnectionState::Idle, c.has_ip_header);
        let &Connection { service, context, qp, .. } = c;
        let event = self.state.events.push(self.slots, index)?;
        (event.id, event.kind, event.service, event.context) = (id, kind, service, context);
        (event.qp, event.is_last, event.has_ip_header) = (qp, is_last, has_ip_header && is_request);
        Some(())
    }

    pub(super) fn next_event(&mut self) -> Option<CmEvent> {
        loop {
            let entry = self.state.events.pop(self.slots)?;
            let CmEvent { id, is_last, .. } = at(self.slots, entry)?.entry.event;
            let Ok(slot) = owned(self.slots, id) else { continue };
            if is_last {
                teardown::orphan(&mut slot.connection);
                self.act(id.index, Actions::NONE, None);
            }
            return Some(at(self.slots, entry)?.entry.event.clone());
        }
    }

    /// A slot whose work can go on, and has room for the event that it may raise.
    pub(super) fn next_ready(&mut self) -> Option<u32> {
        let index = self.state.ready.first()?;
        (!self.state.events.is_full() || at(self.slots, index)?.work.entry.is_some())
            .then_some(index)
    }

    /// A slot's timer has run out.
    pub(super) fn expire(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let slot = at(self.slots, index)?;
        let actions = match slot.connection.exchange.deadline {
            _ if slot.work.is_pending() => Actions::NONE,
            Some(deadline) if deadline <= self.state.now => {
                let (actions, c) = (teardown::expire(&mut slot.connection), &mut slot.connection);
                let failover = self.state.failover.filter(|_| c.state == ConnectionState::ReqSent);
                failover.inspect(|it| it.try_other_path(c));
                actions
            }
            _ => self
                .state
                .failover
                .and_then(|it| it.decide(self, index, driver))
                .unwrap_or(Actions::NONE),
        };
        self.act(index, actions, None)
    }

    /// Has the SA asked again about the paths to and from a port, or about all.
    pub(super) fn check_paths(&mut self, gid: Option<Gid>) -> Option<()> {
        self.state.failover?.check_paths(self, gid)
    }

    /// A driver without verbs keeps its QPs to itself, so its user must know.
    pub(super) fn can_migrate(&self, driver: &mut dyn Driver) -> bool {
        self.state.failover.is_some()
            && driver.verbs().is_none_or(|verbs| verbs.limits().has_path_migration())
    }
}
