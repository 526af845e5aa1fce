//! Carries out what the handlers and the failover policy want, and keeps the CM's tables in step.

use core::mem;

use super::actions::{Actions, Change, Moves};
use super::alternate::{self, LapState};
use super::event::EventQueue;
use super::failover::Decision;
use super::io::Attachment;
use super::outbox::Outbox;
use super::path::{Ports, millis};
use super::path_cache::{PathCache, PathStatus};
use super::queue_pair::{self, Failure};
use super::table::{Backlog, Key, Table, at, owned};
use super::{
    CmError, CmEvent, CmEventKind, CmId, CmSlot, Connection, ConnectionState, handshake, teardown,
};
use crate::Instant;
use crate::driver::{Driver, DriverError};
use crate::hash::scramble;
use crate::qp::MigrationState;
use crate::slots::{List, PORTS, Timers};
use crate::time::earliest;
use crate::wire::{Gid, Mad};

pub(super) struct State {
    pub now: Instant,
    pub ports: Ports,
    pub attachments: [Option<Attachment>; PORTS],
    /// Whether an SA client passes notices on.
    pub hears_notices: bool,
    pub table: Table,
    pub outbox: Outbox,
    pub paths: PathCache,
    pub events: EventQueue,
    pub timers: Timers,
    /// The slots whose work can go on.
    pub ready: List<1>,
}

impl State {
    pub(super) const fn new(seed: u64) -> Self {
        let seed = scramble(!seed);
        Self {
            now: Instant::ZERO,
            ports: [None; PORTS],
            attachments: [None; PORTS],
            hears_notices: false,
            table: Table::new(seed),
            outbox: Outbox::new(seed),
            paths: PathCache::new(seed),
            events: EventQueue::EMPTY,
            timers: Timers::EMPTY,
            ready: List::EMPTY,
        }
    }
}

/// A [`Cm`](super::Cm), whatever holds its slots.
pub(super) struct Manager<'a> {
    pub state: &'a mut State,
    pub slots: &'a mut [CmSlot],
}

impl Manager<'_> {
    pub(super) fn find(&mut self, key: Key) -> Option<u32> {
        self.state.table.find(self.slots, key)
    }

    /// Allocates a slot and fills it in, or gives it back.
    pub(super) fn create(
        &mut self,
        fill: impl FnOnce(&mut CmSlot) -> Result<Actions, CmError>,
    ) -> Result<CmId, CmError> {
        let index = self.state.table.allocate(self.slots).ok_or(CmError::Full)?;
        let slot = at(self.slots, index).ok_or(CmError::Full)?;
        let (id, filled) = (slot.id(index), fill(slot));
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
        let (now, state) = (self.state.now, &mut *self.state);
        let slot = at(self.slots, index).filter(|slot| !slot.is_free)?;
        let CmSlot { connection: c, failover, work, .. } = slot;
        if let Some(change) = actions.change.filter(|_| c.qp.is_some()) {
            failover.observe(change, &c.paths, now);
            // Its APR would rearm a QP that the peer's may not have followed.
            if change == Change::Migrated && failover.interval != 0 && c.paths.lap != LapState::Idle
            {
                c.exchange.abandon();
            }
        }
        if actions.event.is_some() {
            work.cause = cause.copied();
        }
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
        let is_quiet = !work.is_pending() && !c.exchange.is_reply_queued;
        if is_quiet && c.state == ConnectionState::Timewait && c.exchange.deadline.is_none() {
            c.exchange.wait(now, millis(c.paths.current.timeout));
        }
        let policy = failover.due.filter(|_| is_quiet && c.is_established());
        let (is_ready, deadline) = match work.is_pending() {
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
            if let Ok(CmSlot { backlog: Backlog::Of(_, waiting), .. }) = owned(self.slots, listener)
            {
                *waiting = waiting.wrapping_sub(1);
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
        state.paths.update(self.slots, index, now);
        if is_done { state.table.release(self.slots, index) } else { Some(()) }
    }

    /// Does the next piece of a ready slot's work. There must be room for an event.
    #[inline(never)]
    pub(super) fn advance(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let CmSlot { connection: c, work, .. } = at(self.slots, index)?;
        let actions = if let Some(step) = work.actions.moves.iter().next() {
            let result = queue_pair::make(step, c, driver);
            if result == Err(Failure::Driver(DriverError::Again))
                && work.retry.again(self.state.now)
            {
                return self.act(index, Actions::NONE, None);
            }
            work.retry.reset();
            work.actions.moves.remove(step);
            result.unwrap_or_else(|failure| {
                work.changed = work.changed.or(c.qp.filter(|_| failure == Failure::Migrated));
                let Some(instead) = queue_pair::recover(step, failure, c) else {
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
        } else {
            work.changed.take().map_or(Actions::NONE, |qp| queue_pair::inspect(c, qp, driver))
        };
        self.act(index, actions, None)
    }

    #[inline(never)]
    fn tell(&mut self, index: u32, kind: CmEventKind) -> Option<()> {
        let slot = at(self.slots, index)?;
        let is_request = matches!(kind, CmEventKind::Request | CmEventKind::SidrRequest);
        let (id, c) = (slot.id(index), &slot.connection);
        let event = CmEvent {
            id,
            kind,
            service: c.service,
            context: c.context,
            qp: c.qp,
            is_last: c.state == ConnectionState::Idle,
            has_ip_header: c.has_ip_header && is_request,
            message: slot.work.cause.take(),
        };
        *self.state.events.push(self.slots)? = Some(event);
        Some(())
    }

    pub(super) fn next_event(&mut self) -> Option<CmEvent> {
        loop {
            let position = self.state.events.pop()?;
            let &CmEvent { id, is_last, .. } = at(self.slots, position)?.event.as_ref()?;
            let Ok(slot) = owned(self.slots, id) else { continue };
            if is_last {
                teardown::orphan(&mut slot.connection);
                self.act(id.index, Actions::NONE, None);
            }
            return at(self.slots, position)?.event.take();
        }
    }

    /// A slot's timer has run out.
    pub(super) fn expire(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let slot = at(self.slots, index)?;
        let actions = match slot.connection.exchange.deadline {
            _ if slot.work.is_pending() => Actions::NONE,
            Some(deadline) if deadline <= self.state.now => teardown::expire(&mut slot.connection),
            _ => self.run_policy(index, driver).unwrap_or(Actions::NONE),
        };
        self.act(index, actions, None)
    }

    #[inline(never)]
    fn run_policy(&mut self, index: u32, driver: &mut dyn Driver) -> Option<Actions> {
        let State { paths, ports, now, .. } = self.state;
        let [(first, one), (second, other)] = [0, 1].map(|which| {
            let found = paths.look_up(self.slots, (index, which), ports, *now);
            found.unwrap_or((PathStatus::Unknown, None))
        });
        let CmSlot { connection: c, failover, .. } = at(self.slots, index)?;
        failover.due = None;
        let migration = match queue_pair::migration_state(driver, c.qp?) {
            Err(Failure::Driver(error)) => {
                return Some(teardown::abort(c, CmEventKind::Failed(error)));
            }
            Err(_) => return Some(teardown::abort(c, CmEventKind::QpError)),
            Ok(MigrationState::Migrated) if c.paths.loaded().is_some() => {
                return alternate::migrated(c).ok();
            }
            Ok(migration) => migration,
        };
        Some(match failover.decide(c, migration, ([first, second], earliest(one, other)), *now) {
            Decision::Wait => Actions::NONE,
            Decision::Probe => Actions::NONE.moving(Moves::PROBE),
            Decision::Armed => Actions::NONE.telling(CmEventKind::Armed),
            Decision::Migrate => Actions::NONE.moving(Moves::MIGRATE),
            Decision::Lap(path, purpose, timeout) => {
                alternate::send_lap(c, &path, (purpose, Some(timeout)), &[])
            }
            Decision::AbandonLap => {
                c.exchange.abandon();
                Actions::NONE
            }
            Decision::Disconnect(path) => {
                c.paths.current = path;
                teardown::abort(c, CmEventKind::PathLost)
            }
        })
    }

    /// Has the SA asked again about the paths to and from a port, or about all.
    pub(super) fn check_paths(&mut self, gid: Option<Gid>) -> Option<()> {
        (self.state.paths.invalidate(self.slots, gid) || gid.is_none()).then_some(())?;
        for index in 0..self.slots.len() as u32 {
            let slot = at(self.slots, index)?;
            if slot.failover.interval != 0 && slot.connection.is_established() {
                slot.failover.restart(self.state.now);
                self.act(index, Actions::NONE, None);
            }
        }
        Some(())
    }
}
