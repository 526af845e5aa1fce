//! Alternate paths: LAP, APR, and what a migration changes.

use super::connection::LapState;
use super::engine::Engine;
use super::error::check_len;
use super::path::{Path, path_of_lap, reverse, write_lap_path};
use super::queue_pair::Steps;
use super::receive::{Input, Refusal};
use super::setup::can_migrate;
use super::{CmError, CmEventKind, CmId, Connection, ConnectionState as State, PathError};
use crate::driver::{Driver, DriverError};
use crate::wire::cm::{Apr, AprStatus, Lap};
use crate::wire::{AttributeId, Mad, PathRecord};

/// A LAP whose TID is below the last one's by less than this is a late one (policy).
const LATE_WINDOW: u64 = 1 << 16;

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
        let (has_migrated, is_loaded) = connection.load_for_peer(input, &path);
        if has_migrated {
            self.raise(index, CmEventKind::Migrated, None);
        }
        Ok(is_loaded.then_some(CmEventKind::AlternateLoaded))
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

    /// Accepts a LAP for a managed QP. It says whether the QP migrates, and whether it is rearmed.
    ///
    /// A LAP travels on the path that the active side uses. So one that comes by another path than
    /// ours tells of a migration that no data has shown yet, or, if it comes by the path that it
    /// proposes, that the current one is dead and there is no time to arm.
    fn load_for_peer(&mut self, input: &Input<'_>, proposed: &Path) -> (bool, bool) {
        let carried = |path: &Path| input.came_along(path);
        let is_elsewhere = !carried(&self.path);
        let is_rescue = is_elsewhere && carried(proposed);
        let taken = if is_rescue { Some(*proposed) } else { self.alternate.filter(carried) };
        let taken = taken.filter(|_| is_elsewhere);
        if let Some(path) = &taken {
            self.switch_to(path);
        }
        self.write_apr(AprStatus::LOADED, &[]);
        if !is_rescue {
            self.adopt_proposal();
            self.plan(Steps::REARM);
        }
        (taken.is_some(), !is_rescue)
    }

    pub(super) fn adopt_proposal(&mut self) {
        if self.proposal.is_some() {
            (self.alternate, self.is_alternate_loaded) = (self.proposal, true);
        }
    }

    /// Has a managed QP move to a path at once, whatever its state of migration.
    fn switch_to(&mut self, path: &Path) {
        if !path.has_same_gids(&self.path) {
            self.alternate = Some(self.path);
        }
        (self.path, self.is_alternate_loaded) = (*path, false);
        self.plan(Steps::ARM | Steps::MIGRATE);
        self.check_paths_soon();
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

    /// Ends our LAP, and says whether it was a rescue.
    pub(super) fn close_lap(&mut self) -> bool {
        self.stop_waiting();
        self.lap = LapState::Idle;
        self.protection.end_rescue()
    }

    pub(super) fn take_apr(&mut self, tid: u64, apr: &Apr<&Mad>) -> Option<CmEventKind> {
        if self.lap != LapState::Sent || tid != self.own_tid() {
            return None;
        }
        let is_rescue = self.close_lap();
        if apr.status() != AprStatus::LOADED {
            return Some(CmEventKind::AlternateRefused(apr.status()));
        }
        if is_rescue {
            self.switch_to(&self.proposal?);
            return Some(CmEventKind::Migrated);
        }
        self.adopt_proposal();
        self.plan(Steps::REARM);
        Some(CmEventKind::AlternateLoaded)
    }

    /// Makes the alternate path current, and keeps the old one's ports as the place to look for
    /// the next.
    pub(super) fn note_migration(&mut self) -> Result<(), CmError> {
        let is_loaded = core::mem::take(&mut self.is_alternate_loaded);
        let alternate = self.alternate.as_mut().filter(|_| is_loaded);
        core::mem::swap(&mut self.path, alternate.ok_or(CmError::NoAlternatePath)?);
        self.check_paths_soon();
        Ok(())
    }
}
