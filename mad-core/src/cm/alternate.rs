//! Alternate paths: LAP, APR, and what a migration changes.

use super::connection::LapState;
use super::engine::Engine;
use super::error::check_len;
use super::offer::can_migrate;
use super::path::{Path, path_of_lap, reverse, write_lap_path};
use super::queue_pair::Steps;
use super::receive::{Input, Refusal};
use super::{CmError, CmEventKind, CmId, Connection, ConnectionState as State, PathError};
use crate::driver::{Driver, DriverError};
use crate::wire::connection::{Apr, AprStatus, Lap};
use crate::wire::{AttributeId, Mad, PathRecord};

/// A LAP whose TID is below the last one's by less than this is a late one (policy).
const LATE_WINDOW: u64 = 1 << 16;

/// Starts the private data of a rescue: a LAP whose path both sides are to use at once, as there
/// is no working one on which to arm. An APR that starts with it too says that the passive side has.
pub(super) const RESCUE: &[u8] = b"MOVE NOW";

impl Engine<'_> {
    #[inline(never)]
    pub(super) fn send_lap(
        &mut self,
        driver: &mut dyn Driver,
        id: CmId,
        record: &PathRecord,
        data: &[u8],
    ) -> Result<(), CmError> {
        let connection = self.owned(id)?;
        let is_established = connection.state == State::Established;
        if !connection.is_active && connection.state != State::Listening {
            return Err(CmError::PassiveSide);
        }
        connection.require(is_established, "a LAP needs an established connection")?;
        if connection.lap != LapState::Idle {
            return Err(CmError::LapOpen);
        }
        check_len(data, Lap::PRIVATE_DATA_LEN)?;
        if !can_migrate(driver) {
            return Err(DriverError::Unsupported("path migration").into());
        }
        let current = connection.path;
        let path = current.resolve_alternate(record, self.state, driver);
        self.change(id, |connection| {
            let path = path.map_err(CmError::AlternatePath)?;
            connection.protection.abandon_check();
            connection.propose(&path, data);
            Ok(())
        })
    }

    #[inline(never)]
    pub(super) fn take_lap(
        &mut self,
        index: u32,
        input: &Input<'_>,
        lap: &Lap<&Mad>,
        driver: &mut dyn Driver,
    ) -> Result<Option<CmEventKind>, Refusal> {
        let Some(connection) = self.slots.connection(index) else { return Ok(None) };
        // One that has overtaken the RTU is dropped, and its retry will succeed.
        if connection.state != State::Established {
            return Ok(None);
        }
        if connection.is_active {
            return Err(Refusal::Apr(AprStatus::REJECTED));
        }
        if connection.terms.local_qpn != Some(lap.remote_qpn()) {
            return Err(Refusal::Apr(AprStatus::INVALID_QPN));
        }
        if !can_migrate(driver) {
            return Err(Refusal::Apr(AprStatus::UNSUPPORTED));
        }
        let mut record = connection.path.record;
        reverse(&path_of_lap(lap), &mut record);
        let path = Path::resolve(&record, self.state, driver).map_err(|error| match error {
            PathError::WrongLid => Refusal::Apr(AprStatus::INVALID_LID),
            _ => Refusal::Apr(AprStatus::INVALID_GID),
        })?;
        if connection.has_seen_lap(input, &path) {
            return Ok(None);
        }
        connection.answer_to(input);
        (connection.proposal, connection.lap) = (Some(path), LapState::Received);
        // An answer to an earlier message must not be taken for this one's.
        connection.reply.set_attribute_id(AttributeId::CM_LAP);
        connection.owes_reply = false;
        if connection.qp.is_none() {
            return Ok(Some(CmEventKind::AlternateProposed));
        }
        if lap.private_data().starts_with(RESCUE) {
            connection.write_apr(AprStatus::LOADED, RESCUE);
            return Ok(connection.switch_to(&path));
        }
        // A LAP travels on the path that the active side uses, which no data may have shown yet.
        let other = connection
            .alternate
            .filter(|other| input.came_along(other) && !input.came_along(&connection.path));
        if other.is_some() && !connection.is_alternate_loaded {
            // It is late, or only we have migrated. Loading would disarm a peer that must follow.
            connection.write_apr(AprStatus::REJECTED, &[]);
            return Ok(None);
        }
        let migration = other.and_then(|other| connection.switch_to(&other));
        connection.write_apr(AprStatus::LOADED, &[]);
        connection.adopt_proposal();
        connection.plan(Steps::REARM);
        if let Some(kind) = migration {
            self.raise(index, kind, None);
        }
        Ok(Some(CmEventKind::AlternateLoaded))
    }
}

impl Connection {
    /// Sends a LAP for a path that has been checked.
    #[inline(never)]
    pub(super) fn propose(&mut self, path: &Path, data: &[u8]) {
        self.proposal.insert(*path).allow_for(self.terms.peer_ack_delay);
        let tid = self.next_tid();
        let mut lap = Lap::write(&mut self.request, tid);
        lap.set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_remote_qpn(self.terms.remote_qpn.unwrap_or_default())
            .set_remote_response_timeout(self.response_timeout)
            .set_private_data(data);
        write_lap_path(&mut lap, &path.on_the_wire(self.terms.own_ack_delay));
        self.lap = LapState::Sent;
        self.begin_request();
    }

    /// Whether a LAP is a repeat or a late one. A repeat draws again what the first did.
    fn has_seen_lap(&mut self, input: &Input<'_>, path: &Path) -> bool {
        let behind = self.their_tid.wrapping_sub(input.mad.tid());
        if self.lap == LapState::Received {
            if behind == 0 {
                self.repeat_reply(AttributeId::CM_MRA, input);
            }
            return true;
        }
        if self.reply.attribute_id() != AttributeId::CM_APR {
            return false;
        }
        // Some peers give every LAP of a connection the same TID.
        if behind == 0 && self.proposal.is_some_and(|last| last.record == path.record) {
            self.repeat_reply(AttributeId::CM_APR, input);
            return true;
        }
        (1..LATE_WINDOW).contains(&behind)
    }

    pub(super) fn adopt_proposal(&mut self) {
        if self.proposal.is_some() {
            (self.alternate, self.is_alternate_loaded) = (self.proposal, true);
        }
    }

    /// Has a managed QP move to a path at once, whatever its state of migration, and drop its
    /// alternate. That is an event unless it was on the path already.
    fn switch_to(&mut self, path: &Path) -> Option<CmEventKind> {
        let is_new = !path.has_same_lids(&self.path);
        let is_alternate = self.alternate.is_some_and(|other| other.has_same_lids(path));
        if !path.has_same_gids(&self.path) || (is_new && is_alternate) {
            self.alternate = Some(self.path);
        }
        (self.path, self.is_alternate_loaded) = (*path, false);
        self.plan(Steps::ARM | Steps::MIGRATE);
        self.start_checking_afresh();
        is_new.then_some(CmEventKind::Migrated)
    }

    pub(super) fn write_apr(&mut self, status: AprStatus, data: &[u8]) {
        Apr::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_status(status)
            .set_private_data(data);
        (self.lap, self.owes_reply) = (LapState::Idle, true);
    }

    pub(super) fn send_apr(&mut self, status: AprStatus, data: &[u8]) -> Result<(), CmError> {
        self.require(
            self.lap == LapState::Received,
            "an APR answers a LAP, of which none is open",
        )?;
        check_len(data, Apr::PRIVATE_DATA_LEN)?;
        self.write_apr(status, data);
        if status == AprStatus::LOADED {
            self.adopt_proposal();
        }
        Ok(())
    }

    pub(super) fn close_lap(&mut self) {
        self.stop_waiting();
        self.lap = LapState::Idle;
        self.protection.abandon_check();
    }

    pub(super) fn take_apr(&mut self, tid: u64, apr: &Apr<&Mad>) -> Option<CmEventKind> {
        if self.lap != LapState::Sent || tid != self.own_tid() {
            return None;
        }
        self.close_lap();
        let (status, path) = (apr.status(), self.proposal?);
        let is_rescue = self.qp.is_some() && Lap(&self.request).private_data().starts_with(RESCUE);
        let doubt = &mut self.protection.is_in_doubt;
        match status {
            AprStatus::LOADED | AprStatus::IS_CURRENT => *doubt &= !is_rescue,
            _ => *doubt |= status == AprStatus::REJECTED,
        }
        if status != AprStatus::LOADED {
            return Some(CmEventKind::AlternateRefused(status));
        }
        if is_rescue && apr.private_data().starts_with(RESCUE) {
            return self.switch_to(&path);
        }
        if is_rescue && path.has_same_gids(&self.path) {
            // A peer that knows no rescue has put this in place of its alternate.
            self.is_alternate_loaded = false;
            return None;
        }
        self.adopt_proposal();
        self.plan(Steps::REARM);
        Some(CmEventKind::AlternateLoaded)
    }

    /// Makes the alternate path current, and keeps the old one's ports as the place to look for
    /// the next.
    pub(super) fn note_migration(&mut self) -> Result<(), CmError> {
        self.require(
            matches!(self.state, State::RepSent | State::Established),
            "only a connection can migrate",
        )?;
        let is_loaded = core::mem::take(&mut self.is_alternate_loaded);
        let alternate = self.alternate.as_mut().filter(|_| is_loaded);
        core::mem::swap(&mut self.path, alternate.ok_or(CmError::NoAlternatePath)?);
        // The peer may have loaded the open LAP's path in place of the one that we now use.
        self.protection.is_in_doubt |= self.lap == LapState::Sent;
        self.start_checking_afresh();
        Ok(())
    }
}
