//! A managed connection that keeps a working path and a working alternate.
//!
//! A check asks the SA about the current path's pair of GIDs and then about the alternate's:
//!
//! | Current path | Alternate | Action |
//! |---|---|---|
//! | As it was | Loaded and as it was, or not to be had | None |
//! | As it was | New, or with other LIDs | A LAP |
//! | Gone, or with other LIDs | Loaded, as it was, and an RC QP is armed | Migrate |
//! | Gone, or with other LIDs | Otherwise | A rescue: a LAP sent along a working path, to which both sides move at once |
//!
//! After a LAP that was not answered, nobody knows which paths the peer has. So checks end with a
//! rescue, to the current path if that is well, until one is answered.

use core::time::Duration;

use super::alternate::RESCUE;
use super::connection::{LapState, Progress};
use super::engine::Engine;
use super::path::Path;
use super::queue_pair::Steps;
use super::{CmEventKind, Connection, ConnectionState as State};
use crate::driver::{Driver, PortAttributes};
use crate::qp::{MigrationState, QpType};
use crate::sa::{self, Query};
use crate::wire::{Lid, Mad, Method, PathRecord, PortState, Status};
use crate::{Instant, SendOptions};

/// The wait for the SA's answer, and the retries of a question and of a check's LAP. They are
/// few, as the next check starts from newer facts (policy).
const ANSWER_MILLIS: u32 = 500;
const RETRIES: u8 = 2;
/// While there is no alternate, the pause between checks doubles from this (policy).
const FIRST_PAUSE_NANOS: u64 = 100_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Resting,
    AskingAboutCurrent,
    AskingAboutAlternate(PathStatus),
    Rescuing,
}

/// What has become of the current path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PathStatus {
    /// Also when the SA does not say.
    Alive,
    /// Its ports have other LIDs now, which are in the connection's proposal.
    Moved,
    Gone,
}

#[derive(Clone, Copy)]
enum Answer<'a> {
    Path(&'a Path),
    NoPath,
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) struct Protection {
    /// In nanoseconds; 0 if it is off.
    pub interval: u64,
    /// The checks since the last change.
    checks: u8,
    phase: Phase,
    /// Something has changed since the last check began.
    is_due: bool,
    /// The port of the open question is down, which answers it.
    is_port_down: bool,
    /// The peer may be on another path, or have another alternate.
    pub is_in_doubt: bool,
}

impl Protection {
    pub(super) const OFF: Self = Self {
        interval: 0,
        checks: 0,
        phase: Phase::Resting,
        is_due: false,
        is_port_down: false,
        is_in_doubt: false,
    };

    pub(super) fn stop(&mut self) {
        *self = Self::OFF;
    }

    pub(super) fn is_asking(&self) -> bool {
        matches!(self.phase, Phase::AskingAboutCurrent | Phase::AskingAboutAlternate(_))
    }

    pub(super) fn abandon_check(&mut self) {
        self.is_due |= self.is_asking();
        self.phase = Phase::Resting;
    }
}

impl Engine<'_> {
    pub(super) fn check_all_paths(&mut self) {
        for index in 0..self.slots.len() {
            if self.slots.connection(index).is_some_and(Connection::check_paths_soon) {
                self.sync(index);
            }
        }
    }

    #[inline(never)]
    pub(super) fn take_sa_answer(
        &mut self,
        context: u64,
        mad: &Mad,
        driver: &mut dyn Driver,
    ) -> Option<()> {
        let index = self.find_local((context >> 32) as u32)?;
        let connection = self.slots.connection(index)?;
        if !connection.protection.is_asking() || context != connection.own_tid() {
            return None;
        }
        let path = refresh(connection.request_path(), &mad.attribute())
            .and_then(|record| Path::resolve(&record, self.state, driver).ok());
        let answer = match (mad.status(), &path) {
            (Status::OK, Some(path)) => Answer::Path(path),
            (Status::SA_NO_RECORDS | Status::SA_INVALID_GID, _) => Answer::NoPath,
            _ => Answer::Unknown,
        };
        if let Some(kind) = connection.hear(answer, driver) {
            self.raise(index, kind, None);
        }
        self.sync(index)
    }
}

/// The SA's path between an old one's ports, made fit to take its place.
fn refresh(old: &Path, fresh: &PathRecord) -> Option<PathRecord> {
    // The SA gives base LIDs. Where the LMC gives a choice, the user's stands.
    let low_bits = !u16::MAX.unbounded_shl(old.lmc.into());
    let like = |old: Lid, lid: Lid| Lid::new(lid.get() & !low_bits | old.get() & low_bits);
    let mut record = *fresh;
    record
        .set_source_lid(like(old.record.source_lid(), fresh.source_lid()))
        .set_destination_lid(like(old.record.destination_lid(), fresh.destination_lid()))
        .set_mtu(old.record.mtu());
    let is_between_them = (fresh.source_gid(), fresh.destination_gid())
        == (old.record.source_gid(), old.record.destination_gid());
    (is_between_them && fresh.mtu() >= old.record.mtu()).then_some(record)
}

impl Connection {
    /// Has the next check start as soon as an open one is over, and says whether there is one.
    fn check_paths_soon(&mut self) -> bool {
        if self.protection.interval == 0 {
            return false;
        }
        (self.protection.is_due, self.protection.checks) = (true, 0);
        if self.is_between_laps() && !self.protection.is_asking() {
            self.stop_waiting();
        }
        true
    }

    /// The same when the paths have changed places, which leaves an open question no meaning.
    pub(super) fn start_checking_afresh(&mut self) {
        if self.is_between_laps() {
            self.protection.abandon_check();
        }
        self.check_paths_soon();
    }

    fn is_between_laps(&self) -> bool {
        self.state == State::Established && self.lap == LapState::Idle
    }

    pub(super) fn next_check(&self, now: Instant) -> Option<Instant> {
        let Protection { interval, checks, is_due, .. } = self.protection;
        let is_exposed =
            self.protection.is_in_doubt || self.alternate.is_some() && !self.is_alternate_loaded;
        let pause = match (is_due, is_exposed) {
            (true, _) => 0,
            (false, true) => (FIRST_PAUSE_NANOS << checks.saturating_sub(1).min(20)).min(interval),
            (false, false) => interval,
        };
        (interval != 0).then(|| now.plus_nanos(pause))
    }

    /// The path that the open question is about or the open LAP takes, if not the current one.
    pub(super) fn protection_path(&self) -> Option<&Path> {
        match self.protection.phase {
            Phase::AskingAboutAlternate(_) => self.alternate.as_ref(),
            Phase::Rescuing => self.proposal.as_ref(),
            _ => None,
        }
    }

    /// The timer has run out: a check is due, or the SA has not answered.
    pub(super) fn advance_check(&mut self, driver: &mut dyn Driver) -> Option<CmEventKind> {
        if !self.protection.is_asking() {
            self.protection.is_due = false;
            self.protection.checks = self.protection.checks.saturating_add(1);
            self.ask(Phase::AskingAboutCurrent);
        } else if self.protection.is_port_down {
            return self.hear(Answer::NoPath, driver);
        } else if let Some(left) = self.retries_left.checked_sub(1) {
            (self.retries_left, self.progress) = (left, Progress::Queued);
        } else {
            return self.hear(Answer::Unknown, driver);
        }
        None
    }

    #[inline(never)]
    fn ask(&mut self, phase: Phase) {
        (self.protection.phase, self.protection.is_port_down) = (phase, false);
        let record = &self.request_path().record;
        let query = Query::path_to_gid(record.destination_gid())
            .source(record.source_gid())
            .pkey(record.pkey());
        let query = if record.service().get() == 0 { query } else { query.service(self.service) };
        query.write(Method::GET, &mut self.request);
        self.next_tid();
        self.begin_request();
        (self.wait, self.retries_left) = (ANSWER_MILLIS, RETRIES);
    }

    /// How to send the open question from its port; `None` if that has no SA to ask.
    pub(super) fn address_question(
        &self,
        driver: &mut dyn Driver,
        number: u8,
        port: &PortAttributes,
    ) -> Option<SendOptions> {
        let options = SendOptions::to(sa::locate(&mut { driver }, number, port).ok()??);
        Some(options.timeout(Duration::from_millis(ANSWER_MILLIS.into())).context(self.own_tid()))
    }

    /// Has the question's timer run out at once, with no retries left.
    pub(super) fn give_up_question(&mut self, port: &PortAttributes) {
        self.stop_waiting();
        (self.retries_left, self.deadline) = (0, Some(Instant::ZERO));
        self.protection.is_port_down = port.state() != PortState::ACTIVE;
    }

    #[inline(never)]
    fn hear(&mut self, answer: Answer<'_>, driver: &mut dyn Driver) -> Option<CmEventKind> {
        self.stop_waiting();
        if let Phase::AskingAboutAlternate(status) = self.protection.phase {
            return self.decide(status, answer, driver);
        }
        let status = match answer {
            Answer::Path(path) if !path.has_same_lids(&self.path) => {
                self.proposal = Some(*path);
                PathStatus::Moved
            }
            Answer::NoPath => PathStatus::Gone,
            _ => PathStatus::Alive,
        };
        if self.alternate.is_none() {
            return self.decide(status, Answer::NoPath, driver);
        }
        self.ask(Phase::AskingAboutAlternate(status));
        None
    }

    fn decide(
        &mut self,
        status: PathStatus,
        other: Answer<'_>,
        driver: &mut dyn Driver,
    ) -> Option<CmEventKind> {
        self.protection.phase = Phase::Resting;
        let other = match other {
            Answer::Path(path) => Some(path),
            _ => None,
        };
        let is_ready = other.zip(self.loaded_alternate()).is_some_and(|(a, b)| a.has_same_lids(b));
        // A UC peer that only sends has no retries by which to find the new path.
        let peer_will_follow = self.terms.qp_type == QpType::Rc && !self.protection.is_in_doubt;
        let is_rescue = status != PathStatus::Alive || self.protection.is_in_doubt;
        let path = match (status, other) {
            (PathStatus::Alive, _) if is_rescue => self.path,
            (PathStatus::Alive, Some(path)) if !is_ready => *path,
            (PathStatus::Alive, _) | (PathStatus::Gone, None) => return None,
            _ if is_ready
                && peer_will_follow
                && self.migration_state(driver) == Ok(MigrationState::Armed) =>
            {
                self.note_migration().ok()?;
                self.plan(Steps::MIGRATE);
                return Some(CmEventKind::Migrated);
            }
            (_, Some(path)) => *path,
            (PathStatus::Moved, None) => self.proposal?,
        };
        self.propose(&path, if is_rescue { RESCUE } else { &[] });
        self.retries_left = self.retries_left.min(RETRIES);
        if is_rescue {
            self.protection.phase = Phase::Rescuing;
        }
        None
    }
}
