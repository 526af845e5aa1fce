//! All that a CM does for alternate paths: it answers LAPs, asks the SA, and carries out what the
//! policy decides.

mod path_cache;
mod policy;

use self::path_cache::PathStatus;
pub(super) use self::path_cache::{CachedPath, PathCache, Watcher};
use self::policy::Decision;
pub(super) use self::policy::Policy;
use super::actions::{Actions, Change, Moves};
use super::alternate::{self, LapState, Paths};
use super::exchange::Input;
use super::io::{MadPort, is_taken};
use super::manager::{Manager, State};
use super::path::{Path, Ports, path_of_lap, reverse};
use super::queue_pair::{self, Failure, migration_state};
use super::table::at;
use super::{CmEventKind, CmSlot, Connection, PathError, handshake, teardown};
use crate::driver::{Driver, DriverError};
use crate::qp::MigrationState;
use crate::time::earliest;
use crate::wire::connection::{Apr, AprStatus, Lap, RejectReason};
use crate::wire::{Gid, Mad, PathRecord, PortState};
use crate::{AgentId, SendOptions, sa};

/// The wait for the SA's answer (policy).
const SA_TIMEOUT_NANOS: u64 = 500_000_000;

pub(super) struct Enabled;

impl Failover for Enabled {}

/// The rest of the CM calls these through a table, so a program that never names [`Enabled`] links
/// none of them.
pub(super) trait Failover: Sync {
    /// Follows a change to a slot.
    fn observe(&self, cm: &mut Manager<'_>, index: u32, change: Option<Change>) -> Option<()> {
        let CmSlot { connection: c, policy, .. } = at(cm.slots, index)?;
        if let Some(change) = change.filter(|_| c.qp.is_some()) {
            policy.observe(change, &c.paths, cm.state.now);
            // Its APR would rearm a QP that the peer's may not have followed.
            if change == Change::Migrated && policy.interval != 0 && c.paths.lap != LapState::Idle {
                c.exchange.abandon();
            }
        }
        cm.state.paths.update(cm.slots, index, cm.state.now)
    }

    /// Runs a slot's policy.
    fn decide(&self, cm: &mut Manager<'_>, index: u32, driver: &mut dyn Driver) -> Option<Actions> {
        let State { paths, ports, now, .. } = cm.state;
        let [(first, one), (second, other)] = [0, 1].map(|which| {
            let found = paths.look_up(cm.slots, (index, which), ports, *now);
            found.unwrap_or((PathStatus::Unknown, None))
        });
        let CmSlot { connection: c, policy, .. } = at(cm.slots, index)?;
        policy.due = None;
        let migration = match migration_state(driver, c.qp?) {
            Err(Failure::Driver(error)) => {
                return Some(teardown::abort(c, CmEventKind::Failed(error)));
            }
            Err(_) => return Some(teardown::abort(c, CmEventKind::QpError)),
            Ok(MigrationState::Migrated) if c.paths.loaded().is_some() => {
                return alternate::migrated(c).ok();
            }
            Ok(migration) => migration,
        };
        Some(match policy.decide(c, migration, ([first, second], earliest(one, other)), *now) {
            Decision::Wait => Actions::NONE,
            Decision::Probe => Actions::NONE.moving(Moves::PROBE),
            Decision::Confirm => {
                let taken = driver.verbs()?.probe(c.qp?);
                policy.probed(!matches!(taken, Err(DriverError::Exhausted(_))), *now);
                Actions::NONE
            }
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
            Decision::Stale => teardown::abort(c, CmEventKind::Rejected(RejectReason::INVALID_ID)),
        })
    }

    fn make(
        &self,
        step: Moves,
        c: &mut Connection,
        driver: &mut dyn Driver,
    ) -> Result<Actions, Failure> {
        queue_pair::change_path(step, c, driver)
    }

    fn keep_path(&self, step: Moves, failure: Failure, c: &mut Connection) -> Option<Actions> {
        queue_pair::keep_path(step, failure, c)
    }

    fn migrated(&self, c: &mut Connection) -> Option<Actions> {
        alternate::migrated(c).ok()
    }

    /// Gives a new connection its alternate path, and says whether only that one's port is up.
    fn add_alternate(
        &self,
        c: &mut Connection,
        record: &PathRecord,
        ports: &Ports,
        driver: &mut dyn Driver,
    ) -> Result<bool, PathError> {
        let other =
            c.paths.proposal.insert(c.paths.current.resolve_alternate(record, ports, driver)?);
        let is_up = |path: &Path| {
            let port = ports.get(usize::from(path.port)).copied().flatten();
            port.is_some_and(|port| port.state() == PortState::ACTIVE)
        };
        Ok(!is_up(&c.paths.current) && is_up(other))
    }

    fn try_other_path(&self, c: &mut Connection) {
        handshake::try_other_path(c);
    }

    fn settle_alternate(&self, paths: &mut Paths, rep: &Input<'_>) {
        handshake::settle_alternate(paths, rep);
    }

    fn take_lap(
        &self,
        cm: &mut Manager<'_>,
        index: u32,
        input: &Input<'_>,
        driver: &mut dyn Driver,
    ) -> Result<Actions, AprStatus> {
        let can_migrate = cm.can_migrate(driver);
        let c = &mut at(cm.slots, index).ok_or(AprStatus::INVALID_ID)?.connection;
        let (lap, mut record) = (Lap(input.mad), c.paths.current.record);
        reverse(&path_of_lap(&lap), &mut record);
        match c.paths.current.resolve_alternate(&record, &cm.state.ports, driver) {
            _ if c.is_active => Err(AprStatus::REJECTED),
            _ if c.terms.local_qpn != Some(lap.remote_qpn()) => Err(AprStatus::INVALID_QPN),
            _ if !can_migrate => Err(AprStatus::UNSUPPORTED),
            Err(PathError::WrongLid) => Err(AprStatus::INVALID_LID),
            Err(_) => Err(AprStatus::INVALID_GID),
            Ok(path) => {
                let state = c.qp.and_then(|qp| migration_state(driver, qp).ok());
                Ok(alternate::take_lap(c, input, &path, state == Some(MigrationState::Armed)))
            }
        }
    }

    fn take_apr(&self, c: &mut Connection, apr: &Mad) -> Actions {
        alternate::take_apr(c, &Apr(apr))
    }

    fn check_paths(&self, cm: &mut Manager<'_>, gid: Option<Gid>) -> Option<()> {
        (cm.state.paths.invalidate(cm.slots, gid) || gid.is_none()).then_some(())?;
        for index in 0..cm.slots.len() as u32 {
            let slot = at(cm.slots, index)?;
            if !slot.is_free && slot.policy.interval != 0 && slot.connection.is_established() {
                slot.policy.restart(cm.state.now);
                cm.act(index, Actions::NONE, None);
            }
        }
        Some(())
    }

    /// Sends the port's next query; `None` if there is none, or it must wait.
    fn ask_sa(
        &self,
        cm: &mut Manager<'_>,
        port: &mut dyn MadPort,
        agent: AgentId,
        mut driver: &mut dyn Driver,
    ) -> Option<()> {
        let (number, now, mut mad) = (port.number(), cm.state.now, Mad::ZERO);
        let cell = cm.state.paths.next(number)?;
        let context = cm.state.paths.write_query(cm.slots, cell, &mut mad)?;
        let is_sent = match sa::locate(&mut driver, number, &port.attributes()) {
            Ok(Some(sa)) => {
                let options = SendOptions::to(sa).timeout_nanos(SA_TIMEOUT_NANOS).context(context);
                is_taken(cm.state, number, port.send(agent, &mad, options))?
            }
            _ => false,
        };
        cm.state.paths.sent(cm.slots, context, now)?;
        cm.state.paths.add_credit(number, -1);
        if !is_sent {
            self.take_answer(cm, context, None, port);
        }
        Some(())
    }

    /// Takes the answer to a query, or with `None` the end of its send.
    fn take_answer(
        &self,
        cm: &mut Manager<'_>,
        context: u64,
        mad: Option<&Mad>,
        port: &dyn MadPort,
    ) {
        let now = cm.state.now;
        cm.state.paths.add_credit(port.number(), mad.is_none().into());
        let mut next = cm.state.paths.answer(cm.slots, (context, mad), &port.attributes(), now);
        while let Some(watcher) = next {
            let index;
            (index, next) = path_cache::follow(cm.slots, watcher);
            if let Some(slot) = at(cm.slots, index) {
                slot.policy.due = Some(now);
            }
            cm.act(index, Actions::NONE, None);
        }
    }
}
