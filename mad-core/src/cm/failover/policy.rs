//! The policy that keeps a managed connection armed, and a protected one on a working path.
//!
//! It only decides. It uses standard LAPs and migration, so the peer needs no policy of its own.
//!
//! | Current path | Other path | Decision |
//! |---|---|---|
//! | Works | Works, and is not loaded | A LAP |
//! | Works | None works, and none is loaded | A LAP for the current path, so that the QP is armed when LIDs change |
//! | Gone, or has new LIDs | A working one is loaded | Migrate |
//! | Gone, or has new LIDs | A working one is not loaded | A LAP along that one |
//! | Has new LIDs | The QP is not armed | End the connection |
//!
//! It also ends a connection whose LAPs the peer keeps refusing as unknown, as after a reboot.

use core::mem;

use super::path_cache::{PathStatus, Watch};
use crate::Instant;
use crate::cm::Connection;
use crate::cm::actions::Change;
use crate::cm::alternate::{LapState, Paths, Purpose};
use crate::cm::path::{Link, Path};
use crate::qp::{MigrationState, QpType};
use crate::time::earliest;

/// The pause between looks at a QP in REARM doubles from this, so often (policy).
const ARMING_PAUSE_NANOS: u64 = 125_000;
const ARMING_ROUNDS: u8 = 16;
/// The pause after a failed LAP doubles from this, and its response timeout from 256 ms (policy).
const LAP_PAUSE_NANOS: u64 = 50_000_000;
const LAP_TIMEOUT: u8 = 16;
/// After so many failures, a peer is no longer asked to load the current path (policy).
const MAX_FAILURES: u8 = 5;
/// After so many, a peer is taken to be unable to follow to new LIDs (policy).
const MAX_SWITCH_FAILURES: u8 = 2;
/// A LAP may reach a stranger that has been given the peer's LID. The SA shows that within a
/// check, so "unknown id" is believed only after so many intervals (policy).
const UNKNOWN_ID_INTERVALS: u64 = 2;

pub(super) enum Decision {
    Wait,
    Probe,
    /// A probe, and then [`Policy::probed`].
    Confirm,
    /// The user is to be told so.
    Armed,
    Migrate,
    /// With its response timeout.
    Lap(Path, Purpose, u8),
    AbandonLap,
    /// The peer is at the end of this path, which the QP cannot take.
    Disconnect(Path),
    /// The peer no longer has the connection.
    Stale,
}

#[derive(Clone, Copy)]
pub(in crate::cm) struct Policy {
    /// Between checks, in nanoseconds; 0 if the connection is not protected.
    pub interval: u64,
    reports_armed: bool,
    /// The connection's two paths, and which of them is current.
    pub(super) watches: [Option<Watch>; 2],
    is_second_current: bool,
    /// Whether the policy's open LAP is for the second; `None` if it has none open.
    proposes_second: Option<bool>,
    /// The current path has been found broken.
    is_leaving: bool,
    failures: u8,
    next_lap: Instant,
    /// While every LAP is refused as unknown, when the first was, and whether that is believed.
    unknown: Option<(Instant, bool)>,
    /// When to look whether the QP is armed, and how often that has been done.
    arming: Option<(Instant, u8)>,
    has_reported: bool,
    /// After a migration, the probes that the device has yet to take before the next LAP, and how
    /// often it has been asked.
    confirming: (u8, u8),
    /// When to decide again.
    pub due: Option<Instant>,
}

impl Policy {
    pub(in crate::cm) const fn new(interval: u64, reports_armed: bool) -> Self {
        Self {
            interval,
            reports_armed,
            watches: [None; 2],
            is_second_current: false,
            proposes_second: None,
            is_leaving: false,
            failures: 0,
            next_lap: Instant::ZERO,
            unknown: None,
            arming: None,
            has_reported: false,
            confirming: (0, 0),
            due: None,
        }
    }

    fn watch(&mut self, is_second: bool) -> &mut Option<Watch> {
        let [first, second] = &mut self.watches;
        if is_second { second } else { first }
    }

    /// Something has changed in the subnet, so earlier failures say nothing.
    pub(super) fn restart(&mut self, now: Instant) {
        (self.failures, self.unknown, self.next_lap, self.due) = (0, None, now, Some(now));
    }

    /// The user's LAP has taken the place of the policy's.
    pub(in crate::cm) fn yield_to_user(&mut self) {
        self.proposes_second = None;
    }

    /// A peer that is given a new alternate before it has followed a migration no longer can. The
    /// device takes a second probe only when the first has been acknowledged, which shows that it has.
    pub(super) fn probed(&mut self, is_taken: bool, now: Instant) {
        let (left, round) = &mut self.confirming;
        *left = if *round < ARMING_ROUNDS { left.saturating_sub(is_taken.into()) } else { 0 };
        if *left != 0 {
            self.next_lap = now.plus_nanos(ARMING_PAUSE_NANOS << (*round).min(ARMING_ROUNDS));
            *round = round.saturating_add(1);
        }
    }

    pub(super) fn observe(&mut self, change: Change, paths: &Paths, now: Instant) {
        let proposed = self.proposes_second.take();
        self.due = Some(now);
        match (change, paths.loaded()) {
            (Change::Established, None) if paths.proposal.is_some() => self.interval = 0,
            (Change::Established, loaded) => {
                self.watches = [Some(&paths.current), loaded].map(|it| Some(Watch::new(it?, now)));
            }
            (Change::Loaded, Some(path)) => {
                let other = (!path.is_same(&paths.current)).then_some(!self.is_second_current);
                if let Some(watch) = proposed.or(other).map(|which| self.watch(which))
                    && !watch.is_some_and(|watch| watch.path.is_same(path))
                {
                    *watch = Some(Watch::new(path, now));
                }
                self.confirming = (0, 0);
                self.restart(now);
            }
            (Change::Migrated, _) => {
                let old = self.is_second_current;
                (self.is_leaving, self.confirming) = (false, (2, 0));
                let is_current = |watch: &Watch| watch.path.is_same(&paths.current);
                if let Some(watch) = self.watch(old).as_mut().filter(|watch| !is_current(watch)) {
                    watch.suspect(now);
                    self.is_second_current = !old;
                }
                self.restart(now);
            }
            _ if proposed.is_some() => {
                let pause = LAP_PAUSE_NANOS << self.failures.min(20);
                self.next_lap = now.plus_nanos(pause.min(self.interval));
                self.failures = self.failures.saturating_add(1);
                let first = self.unknown.map_or(now, |(first, _)| first);
                let wait = self.interval.saturating_mul(UNKNOWN_ID_INTERVALS);
                self.unknown =
                    (change == Change::UnknownId).then(|| (first, now >= first.plus_nanos(wait)));
            }
            _ => {}
        }
        if !matches!(change, Change::Unchanged | Change::UnknownId) {
            (self.arming, self.has_reported) = (paths.loaded().map(|_| (now, 0)), false);
        }
    }

    /// `statuses` are those of the watches, and hold until `expiry`.
    pub(super) fn decide(
        &mut self,
        c: &Connection,
        migration: MigrationState,
        (mut statuses, expiry): ([PathStatus; 2], Option<Instant>),
        now: Instant,
    ) -> Decision {
        if self.is_second_current {
            statuses.reverse();
        }
        let [current, other] = &statuses;
        let is_broken = matches!(current, PathStatus::Down)
            || current.path().is_some_and(|path| !path.is_same(&c.paths.current));
        if !mem::replace(&mut self.is_leaving, is_broken) && is_broken {
            // Whatever broke it may have changed the other path too, and a migration is final.
            self.watch(!self.is_second_current).iter_mut().for_each(|watch| watch.suspect(now));
            (self.failures, self.unknown, self.due) = (0, None, Some(now));
            return Decision::Wait;
        }
        let mut decision = match is_broken {
            _ if self.interval == 0 => Decision::Wait,
            _ if matches!(self.unknown, Some((_, true))) => Decision::Stale,
            true => self.leave(&c.paths, migration, current, other, now),
            false => self.protect(&c.paths, other, now),
        };
        // A probe on a dead path would end an idle connection that may yet get its path back.
        if matches!(decision, Decision::Wait) && !is_broken {
            decision = self.arm(c, migration, now);
        }
        let arming = self.arming.filter(|_| !is_broken).map(|(due, _)| due);
        self.due = match decision {
            Decision::Wait => {
                earliest(earliest(expiry, arming), (self.next_lap > now).then_some(self.next_lap))
            }
            _ => Some(now),
        };
        decision
    }

    fn lap(&mut self, path: &Path, is_other: bool, purpose: Purpose) -> Decision {
        if purpose == Purpose::Load && self.confirming.0 != 0 {
            return Decision::Confirm;
        }
        self.proposes_second = Some(self.is_second_current ^ is_other);
        Decision::Lap(*path, purpose, LAP_TIMEOUT.wrapping_add(self.failures.min(4)))
    }

    /// The current path works, as far as is known.
    fn protect(&mut self, paths: &Paths, other: &PathStatus, now: Instant) -> Decision {
        let has_lids = matches!(paths.current.link, Link::InfiniBand { .. });
        let may_ask = self.failures < MAX_FAILURES || self.unknown.is_some();
        match (other.path(), paths.loaded()) {
            _ if paths.lap != LapState::Idle || now < self.next_lap => Decision::Wait,
            _ if paths.needs_resync => self.lap(&paths.current, false, Purpose::Resync),
            (Some(path), _) if paths.is_in_doubt || !paths.has_loaded(path) => {
                self.lap(path, true, Purpose::Load)
            }
            (None, Some(path)) if paths.is_in_doubt && may_ask => {
                self.lap(path, !path.is_same(&paths.current), Purpose::Load)
            }
            (None, None) if has_lids && may_ask => self.lap(&paths.current, false, Purpose::Load),
            _ => Decision::Wait,
        }
    }

    /// The current path is gone, or has other LIDs.
    fn leave(
        &mut self,
        paths: &Paths,
        migration: MigrationState,
        current: &PathStatus,
        other: &PathStatus,
        now: Instant,
    ) -> Decision {
        let is_armed = migration == MigrationState::Armed;
        match current {
            // A cable may come back, but the old LIDs will not.
            PathStatus::Up { path, is_confirmed: true }
                if !is_armed || self.failures >= MAX_SWITCH_FAILURES =>
            {
                return Decision::Disconnect(*path);
            }
            _ if !is_armed => return Decision::Wait,
            _ => {}
        }
        let (path, is_other) = match (current.path(), other.path()) {
            (Some(path), _) if paths.has_loaded(path) => (path, false),
            (_, Some(path)) => (path, true),
            (Some(path), None) if !matches!(other, PathStatus::Pending) => (path, false),
            _ => return Decision::Wait,
        };
        match paths.lap {
            LapState::Idle if now < self.next_lap => Decision::Wait,
            LapState::Idle if paths.has_loaded(path) && !paths.is_in_doubt => {
                self.proposes_second = Some(self.is_second_current ^ is_other);
                Decision::Migrate
            }
            LapState::Idle => self.lap(path, is_other, Purpose::Switch),
            LapState::Sent(Purpose::Switch) => Decision::Wait,
            _ => {
                self.proposes_second = None;
                Decision::AbandonLap
            }
        }
    }

    /// A QP in REARM is armed by a packet from a peer that has a path loaded too. On RC the
    /// active side's probe and its ACK do that. UC has no ACKs, so the passive side probes back.
    fn arm(&mut self, c: &Connection, migration: MigrationState, now: Instant) -> Decision {
        let Some((_, round)) = self.arming.filter(|(due, _)| *due <= now) else {
            return Decision::Wait;
        };
        let is_armed = migration == MigrationState::Armed;
        if is_armed && self.reports_armed && !self.has_reported && c.alternate_path().is_some() {
            self.has_reported = true;
            return Decision::Armed;
        }
        let probes = if c.is_active { !is_armed } else { is_armed && c.qp_type() == QpType::Uc };
        let pause = match round {
            _ if is_armed && !probes => None,
            ..ARMING_ROUNDS => Some(ARMING_PAUSE_NANOS << round),
            _ => Some(self.interval).filter(|&interval| interval != 0),
        };
        self.arming = pause.map(|pause| (now.plus_nanos(pause), round.saturating_add(1)));
        if probes { Decision::Probe } else { Decision::Wait }
    }
}
