//! Moves a managed connection's QP, with only the moves that every device allows.

use super::actions::{Actions, Change, Moves};
use super::{CmError, CmEventKind, Connection, ConnectionState as State, alternate, teardown};
use crate::Route;
use crate::driver::{Driver, DriverError};
use crate::qp::{MigrationState, QpAttributes, QpState};
use crate::verbs::{Qp, Verbs};

/// Why a move was not made.
#[derive(Clone, Copy)]
pub(super) enum Failure {
    Driver(DriverError),
    /// The QP is in ERR.
    Dead,
    /// It has migrated, and its event has not been read yet.
    Migrated,
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<Failure> for CmError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Driver(error) => Self::Driver(error),
            Failure::Dead => Self::QpError,
            Failure::Migrated => Self::NotArmed,
        }
    }
}

fn verbs_of(driver: &mut dyn Driver) -> Result<&mut dyn Verbs, DriverError> {
    driver.verbs().ok_or(DriverError::Unsupported("data queue pairs"))
}

#[inline(never)]
pub(super) fn migration_state(driver: &mut dyn Driver, qp: Qp) -> Result<MigrationState, Failure> {
    let status = verbs_of(driver)?.query_qp(qp)?;
    if status.state() == QpState::Error { Err(Failure::Dead) } else { Ok(status.migration_state()) }
}

/// Takes a QP to INIT.
#[inline(never)]
pub(super) fn initialize(
    driver: &mut dyn Driver,
    qp: Qp,
    init: &QpAttributes,
) -> Result<(), CmError> {
    let verbs = verbs_of(driver)?;
    match verbs.query_qp(qp)?.state() {
        QpState::Reset | QpState::Init => {}
        QpState::Error => verbs.modify_qp(qp, &QpAttributes::new().state(QpState::Reset))?,
        _ => return Err(CmError::QpInUse),
    }
    Ok(verbs.modify_qp(qp, init)?)
}

/// Moves a QP to another state.
#[inline(never)]
pub(super) fn make(
    step: Moves,
    c: &mut Connection,
    driver: &mut dyn Driver,
) -> Result<Actions, Failure> {
    let Some(qp) = c.qp else { return Ok(Actions::NONE) };
    let (current, loaded) = (&c.paths.current, c.paths.loaded());
    let attributes = match step {
        Moves::INIT => c.terms.init(current),
        Moves::RTR => c.terms.rtr(current, loaded),
        Moves::RTS => c.terms.rts(current, loaded),
        _ => QpAttributes::new().state(QpState::Error),
    };
    verbs_of(driver)?.modify_qp(qp, &attributes)?;
    Ok(Actions::NONE)
}

/// Makes one of the moves of failover, and gives what follows from it.
#[inline(never)]
pub(super) fn change_path(
    step: Moves,
    c: &mut Connection,
    driver: &mut dyn Driver,
) -> Result<Actions, Failure> {
    let Some(qp) = c.qp.filter(|_| c.is_established()) else { return Ok(Actions::NONE) };
    match step {
        Moves::LOAD => load(c, qp, driver),
        Moves::MIGRATE => {
            if migration_state(driver, qp)? != MigrationState::Migrated {
                let migrated = QpAttributes::new().migration_state(MigrationState::Migrated);
                verbs_of(driver)?.modify_qp(qp, &migrated)?;
            }
            // An idle peer follows only a packet.
            Ok(alternate::migrated(c).unwrap_or(Actions::NONE).moving(Moves::PROBE))
        }
        _ => {
            // It may be refused while other work is under way, whose packets do as well.
            let _ = verbs_of(driver)?.probe(qp);
            Ok(Actions::NONE)
        }
    }
}

/// The device can go from REARM to ARMED at any time, so REARM is named only in MIGRATED.
fn load(c: &mut Connection, qp: Qp, driver: &mut dyn Driver) -> Result<Actions, Failure> {
    let Some(path) = &c.paths.proposal else { return Ok(Actions::NONE) };
    let mut attributes = QpAttributes::new().alternate_path(path.for_qp());
    match (migration_state(driver, qp)?, c.paths.loaded()) {
        (MigrationState::Migrated, Some(_)) => return Err(Failure::Migrated),
        (MigrationState::Migrated, None) => {
            attributes = attributes.migration_state(MigrationState::Rearm);
        }
        _ => {}
    }
    let verbs = verbs_of(driver)?;
    verbs.modify_qp(qp, &attributes)?;
    // An armed QP may have moved to its old alternate just before it was given the new one.
    let status = verbs.query_qp(qp)?;
    let name = |port, route: Route| (port, route.lid(), route.path_bits(), route.service_level());
    let is_on_new = name(status.port(), status.route()) == name(path.port, path.route());
    if status.migration_state() == MigrationState::Migrated && !is_on_new {
        return Err(Failure::Migrated);
    }
    Ok(alternate::loaded(c))
}

/// What is to be done in place of a failed load or migration, and all that was to follow it; `None`
/// if the connection cannot go on.
pub(super) fn keep_path(step: Moves, failure: Failure, c: &mut Connection) -> Option<Actions> {
    Some(match (step, failure) {
        (_, Failure::Migrated) => alternate::not_loaded(c),
        (Moves::MIGRATE, Failure::Driver(error)) if c.is_active => {
            Actions::NONE.telling(CmEventKind::AlternateFailed(error)).noting(Change::Unchanged)
        }
        (Moves::LOAD | Moves::MIGRATE, Failure::Driver(error)) => {
            alternate::not_loaded(c).telling(CmEventKind::AlternateFailed(error))
        }
        _ => return None,
    })
}

/// Ends a connection whose move has failed; `None` if it is ending anyway. Its user may then have
/// freed the QP.
pub(super) fn give_up(failure: Failure, c: &mut Connection) -> Option<Actions> {
    matches!(c.state, State::RepSent | State::Established).then(|| match failure {
        Failure::Driver(error) => teardown::setup_failed(c, error),
        _ => teardown::abort(c, CmEventKind::QpError),
    })
}

/// Brings a connection up to date with its QP, of which the device has had news.
pub(super) fn inspect(
    c: &mut Connection,
    qp: Qp,
    driver: &mut dyn Driver,
    migrated: impl FnOnce(&mut Connection) -> Option<Actions>,
) -> Actions {
    match migration_state(driver, qp) {
        Err(Failure::Dead) if c.qp.is_some() => teardown::abort(c, CmEventKind::QpError),
        // The event of a migration that the CM made can come after the next rearm.
        Ok(MigrationState::Migrated) if c.is_established() => migrated(c).unwrap_or(Actions::NONE),
        _ => Actions::NONE,
    }
}
