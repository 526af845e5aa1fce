//! Moves a managed connection's QP, and hears what the device does to any connection's.
//!
//! A handler changes the connection as if its QP had already moved, and plans the steps. Its
//! message and its events wait for those, and are replaced if one fails.

use super::attributes::load;
use super::engine::Engine;
use super::index::Key;
use super::offer::LocalQp;
use super::{CmError, CmEventKind, Connection, ConnectionState as State};
use crate::driver::{Driver, DriverError};
use crate::qp::{MigrationState, QpAttributes, QpState};
use crate::verbs::{AsyncEvent, Qp, Verbs};
use crate::wire::connection::{AprStatus, RejectReason, Subject};

/// The pause before a command that answered "again" is repeated (policy).
const STALL_NANOS: u64 = 1_000_000;
/// All else waits for it, so after ten seconds it counts as failed, as the port's commands do.
const MAX_STALLS: u16 = 10_000;

/// What is still to be done to a QP, lowest bit first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Steps(u8);

impl Steps {
    pub(super) const NONE: Self = Self(0);
    pub(super) const RTR: Self = Self(1);
    pub(super) const RTS: Self = Self(1 << 1);
    /// Loads the connection's current path as the QP's alternate, armed.
    pub(super) const ARM: Self = Self(1 << 2);
    pub(super) const MIGRATE: Self = Self(1 << 3);
    pub(super) const REARM: Self = Self(1 << 4);
    /// Tells of a migration that the user asked for. A call has no room kept for an event.
    const ANNOUNCE: Self = Self(1 << 5);
    pub(super) const HALT: Self = Self(1 << 6);

    pub(super) fn is_empty(self) -> bool {
        self == Self::NONE
    }

    fn first(self) -> Self {
        Self(self.0 & self.0.wrapping_neg())
    }
}

impl core::ops::BitOr for Steps {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

fn verbs_of(driver: &mut dyn Driver) -> Result<&mut dyn Verbs, DriverError> {
    driver.verbs().ok_or(DriverError::Unsupported("data queue pairs"))
}

#[inline(never)]
fn state_of(verbs: &mut dyn Verbs, qp: Qp) -> Result<(QpState, MigrationState), DriverError> {
    verbs.query_qp(qp).map(|status| (status.state(), status.migration_state()))
}

#[inline(never)]
fn enter(verbs: &mut dyn Verbs, qp: Qp, state: QpState) -> Result<(), DriverError> {
    verbs.modify_qp(qp, &QpAttributes::new().state(state))
}

#[inline(never)]
fn migrate(verbs: &mut dyn Verbs, qp: Qp) -> Result<(), DriverError> {
    verbs.modify_qp(qp, &QpAttributes::new().migration_state(MigrationState::Migrated))
}

/// Claims a QP's connection events, and takes it to INIT if it is managed.
#[inline(never)]
pub(super) fn initialize(
    driver: &mut dyn Driver,
    local: LocalQp,
    connection: &Connection,
    responder_resources: u8,
) -> Result<(), CmError> {
    let Some(qp) = local.managed else {
        driver.verbs().into_iter().for_each(|verbs| verbs.claim_connection(local.number));
        return Ok(());
    };
    let verbs = verbs_of(driver)?;
    match state_of(verbs, qp)?.0 {
        QpState::Reset | QpState::Init => {}
        QpState::Error => enter(verbs, qp, QpState::Reset)?,
        _ => return Err(CmError::QpInUse),
    }
    verbs.modify_qp(qp, &connection.to_init(responder_resources))?;
    verbs.claim_connection(local.number);
    Ok(())
}

impl Connection {
    pub(super) fn plan(&mut self, steps: Steps) {
        if self.qp.is_some() {
            self.steps = self.steps | steps;
        }
    }

    pub(super) fn migration_state(
        &self,
        driver: &mut dyn Driver,
    ) -> Result<MigrationState, CmError> {
        Ok(state_of(verbs_of(driver)?, self.qp.ok_or(CmError::NotManaged)?)?.1)
    }

    pub(super) fn migrate_on_request(&mut self, driver: &mut dyn Driver) -> Result<(), CmError> {
        let qp = self.qp.ok_or(CmError::NotManaged)?;
        self.require(
            self.state == State::Established,
            "only an established connection can migrate",
        )?;
        self.loaded_alternate().ok_or(CmError::NoAlternatePath)?;
        if !self.steps.is_empty() || self.migration_state(driver)? != MigrationState::Armed {
            return Err(CmError::NotArmed);
        }
        migrate(verbs_of(driver)?, qp)?;
        self.plan(Steps::ANNOUNCE);
        self.note_migration()
    }

    #[inline(never)]
    fn take_step(&self, step: Steps, driver: &mut dyn Driver) -> Result<(), DriverError> {
        let (Some(qp), verbs) = (self.qp, verbs_of(driver)?) else { return Ok(()) };
        let attributes = match (step, &self.alternate) {
            (Steps::RTR, _) => self.to_rtr(),
            (Steps::RTS, _) => self.to_rts(),
            (Steps::ARM, _) => load(&self.path, MigrationState::Armed),
            (Steps::REARM, Some(alternate)) => load(alternate, MigrationState::Rearm),
            (Steps::MIGRATE, _) => return migrate(verbs, qp),
            (Steps::HALT, _) => return enter(verbs, qp, QpState::Error),
            _ => return Ok(()),
        };
        verbs.modify_qp(qp, &attributes)
    }

    /// Makes the best of a step that has failed, and says what to tell in place of its events.
    fn recover(&mut self, step: Steps, error: DriverError) -> Option<CmEventKind> {
        let is_unanswered = self.owes_reply;
        match self.state {
            State::RepSent | State::Established => self.steps = Steps::NONE,
            // The connection is ending anyway, and the user may have freed the QP.
            _ => return None,
        }
        match (step, self.state, self.is_active) {
            (Steps::REARM, ..) => {
                (self.is_alternate_loaded, self.protection.is_in_doubt) = (false, true);
                if !self.is_active {
                    self.write_apr(AprStatus::REJECTED, &[]);
                }
                return Some(CmEventKind::AlternateFailed(error));
            }
            (_, State::RepSent, _) | (Steps::RTR | Steps::RTS, _, true) if is_unanswered => {
                let subject = if self.is_active { Subject::REP } else { Subject::REQ };
                self.write_rej(subject, RejectReason::NO_QP, &[]);
                self.become_idle();
            }
            _ => _ = self.send_dreq(&[]),
        }
        Some(CmEventKind::Failed(error))
    }
}

impl Engine<'_> {
    /// Takes a connection's next step, and says `false` if the driver is not ready for it.
    pub(super) fn run_steps(&mut self, index: u32, driver: &mut dyn Driver) -> bool {
        let Some(connection) = self.slots.connection(index) else { return false };
        let step = connection.steps.first();
        let result = connection.take_step(step, driver);
        if result == Err(DriverError::Again) && self.state.stalls < MAX_STALLS {
            if self.state.stalled_until <= self.state.now {
                self.state.stalls = self.state.stalls.wrapping_add(1);
                self.state.stalled_until = self.state.now.plus_nanos(STALL_NANOS);
            }
            return false;
        }
        self.state.stalls = 0;
        connection.steps.0 &= !step.0;
        let failure = result.err().and_then(|error| connection.recover(step, error));
        let is_done = connection.steps.is_empty();
        if let Some(kind) = failure {
            self.retract_events(index);
            self.raise(index, kind, None);
        } else if step == Steps::ANNOUNCE {
            self.raise(index, CmEventKind::Migrated, None);
        }
        if is_done {
            self.publish_events();
        }
        self.sync(index);
        true
    }

    /// `None` if the device has no event.
    #[inline(never)]
    pub(super) fn take_device_event(&mut self, driver: &mut dyn Driver) -> Option<()> {
        let event = driver.verbs()?.poll_connection_event()?;
        self.follow_device(event, driver);
        Some(())
    }

    fn follow_device(&mut self, event: AsyncEvent, driver: &mut dyn Driver) -> Option<()> {
        let (AsyncEvent::Established(qp) | AsyncEvent::PathMigrated(qp)) = event else {
            return None;
        };
        let index = self.find(Key::LocalQp(qp.number()))?;
        let connection = self.slots.connection(index)?;
        let kind = if event == AsyncEvent::Established(qp) {
            connection.establish().ok().map(|()| CmEventKind::Established)?
        } else {
            // The event of a migration that we made ourselves can come after the next rearm.
            let (_, migration) = state_of(driver.verbs()?, qp).ok()?;
            (migration == MigrationState::Migrated).then_some(())?;
            connection.note_migration().ok().map(|()| CmEventKind::Migrated)?
        };
        self.raise(index, kind, None);
        self.sync(index)
    }
}
