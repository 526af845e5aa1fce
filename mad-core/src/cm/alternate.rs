//! A connection's paths, and the handlers that change them: LAP, APR and migration.

use core::mem;

use super::actions::{Actions, Change, Moves};
use super::error::check_len;
use super::exchange::{Input, Retries};
use super::path::{Path, millis, write_lap_path};
use super::{CmError, CmEventKind, Connection, ConnectionState as State};
use crate::wire::connection::{Apr, AprStatus, Lap};
use crate::wire::{AttributeId, Mad};

/// A LAP whose TID is below the last one's by less than this is a late one (policy).
const LATE_WINDOW: u64 = 1 << 16;
/// The retries of a LAP that the CM sends by itself. The next starts from newer facts (policy).
const OWN_RETRIES: u8 = 2;

/// Why a LAP is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    User,
    Load,
    /// The current path is dead, so the LAP travels on the one that it proposes.
    Switch,
    /// It proposes the path to which only our QP has migrated, so that the peer's can follow.
    Resync,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LapState {
    Idle,
    Sent(Purpose),
    Received,
}

#[derive(Clone, Copy)]
pub(super) struct Paths {
    pub current: Path,
    /// If it is not loaded, it is the path before the last migration.
    pub alternate: Option<Path>,
    is_loaded: bool,
    /// The path of the last LAP, or the REQ's alternate.
    pub proposal: Option<Path>,
    pub lap: LapState,
    /// The REQ has been sent with its paths in both orders.
    pub has_swapped: bool,
    /// The peer may have loaded another alternate path than we have.
    pub is_in_doubt: bool,
    /// Our QP migrated while that was so, and the peer's may be unable to follow.
    pub needs_resync: bool,
}

impl Paths {
    pub(super) const fn new(current: Path, proposal: Option<Path>) -> Self {
        Self {
            current,
            alternate: None,
            is_loaded: false,
            proposal,
            lap: LapState::Idle,
            has_swapped: false,
            is_in_doubt: false,
            needs_resync: false,
        }
    }

    pub(super) fn loaded(&self) -> Option<&Path> {
        self.alternate.as_ref().filter(|_| self.is_loaded)
    }

    pub(super) fn has_loaded(&self, path: &Path) -> bool {
        self.loaded().is_some_and(|loaded| loaded.is_same(path))
    }

    pub(super) fn load_proposal(&mut self) {
        if self.proposal.is_some() {
            (self.alternate, self.is_loaded) = (self.proposal, true);
            (self.is_in_doubt, self.needs_resync) = (false, false);
        }
    }

    /// An event about the open LAP, unless the CM only keeps its QP armed by it.
    fn news(&self, event: CmEventKind) -> Option<CmEventKind> {
        let is_other = self.proposal.is_some_and(|path| !path.is_same(&self.current));
        (is_other || self.lap == LapState::Sent(Purpose::User)).then_some(event)
    }
}

pub(super) fn check_lap(c: &Connection, data: &[u8]) -> Result<(), CmError> {
    if !c.is_active && c.state != State::Listening {
        return Err(CmError::PassiveSide);
    }
    c.require(c.is_established(), "a LAP needs an established connection")?;
    // The user's LAP takes the place of one by which the CM would load a path.
    if !matches!(c.paths.lap, LapState::Idle | LapState::Sent(Purpose::Load)) {
        return Err(CmError::LapOpen);
    }
    check_len(data, Lap::PRIVATE_DATA_LEN)
}

/// `timeout` is the response timeout of a LAP that the CM sends by itself.
#[inline(never)]
pub(super) fn send_lap(
    c: &mut Connection,
    path: &Path,
    (purpose, timeout): (Purpose, Option<u8>),
    data: &[u8],
) -> Actions {
    let (paths, exchange) = (&mut c.paths, &mut c.exchange);
    paths.proposal.insert(*path).allow_for(c.terms.remote_ack_delay);
    paths.is_in_doubt |= mem::replace(&mut paths.lap, LapState::Sent(purpose)) != LapState::Idle;
    let response_timeout = timeout.unwrap_or(exchange.response_timeout);
    let mut lap = exchange.new_request(Lap::write);
    lap.set_remote_qpn(c.terms.remote_qpn.unwrap_or_default())
        .set_remote_response_timeout(response_timeout)
        .set_private_data(data);
    write_lap_path(&mut lap, &path.on_the_wire(c.terms.local_ack_delay));
    if timeout.is_some() {
        exchange.left = Retries { wait: millis(response_timeout), count: OWN_RETRIES };
    }
    exchange.finish_request()
}

/// The passive side of an established connection has a LAP with a sound path.
pub(super) fn take_lap(
    c: &mut Connection,
    input: &Input<'_>,
    path: &Path,
    is_armed: bool,
) -> Actions {
    let (paths, exchange) = (&mut c.paths, &mut c.exchange);
    let behind = exchange.remote_tid.wrapping_sub(input.mad.tid());
    let has_answered = exchange.reply.attribute_id() == AttributeId::CM_APR;
    // Some peers give every LAP of a connection the same TID.
    let is_same = paths.proposal.is_some_and(|last| last.record == path.record);
    match (paths.lap, behind) {
        (LapState::Received, 0) => return exchange.repeat(AttributeId::CM_MRA, input),
        (LapState::Received, _) => return Actions::NONE,
        (_, 0) if has_answered && is_same => return exchange.repeat(AttributeId::CM_APR, input),
        (_, 1..LATE_WINDOW) if has_answered => return Actions::NONE,
        _ => {}
    }
    let came_by_other =
        !paths.current.carried(input) && paths.alternate.is_some_and(|other| other.carried(input));
    if came_by_other && is_armed && !paths.has_loaded(path) {
        // The peer may have migrated with no packet to say so, and a new alternate would strand
        // us. If it has not, it follows our probe. Either way its next copy of the LAP is answered.
        return Actions::NONE.moving(Moves::MIGRATE);
    }
    exchange.answer_to(input);
    (paths.proposal, paths.lap) = (Some(*path), LapState::Received);
    if c.qp.is_none() {
        // An answer to an earlier message must not be taken for this one's.
        exchange.new_reply(Lap::write);
        return Actions::NONE.telling(CmEventKind::AlternateProposed);
    }
    if came_by_other && is_armed {
        // The peer may not know that we have loaded this path, and needs the answer to follow.
        return write_apr(c, AprStatus::IS_CURRENT, &[]).moving(Moves::MIGRATE);
    }
    if came_by_other && !paths.is_loaded {
        // The peer has yet to follow our migration, which it cannot once we are in REARM.
        return write_apr(c, AprStatus::REJECTED, &[]);
    }
    let event = paths.news(CmEventKind::AlternateLoaded);
    write_apr(c, AprStatus::LOADED, &[]).moving(Moves::LOAD).telling(event)
}

fn write_apr(c: &mut Connection, status: AprStatus, data: &[u8]) -> Actions {
    c.paths.lap = LapState::Idle;
    c.exchange.new_reply(Apr::write).set_status(status).set_private_data(data);
    c.exchange.finish_reply()
}

pub(super) fn send_apr(
    c: &mut Connection,
    status: AprStatus,
    data: &[u8],
) -> Result<Actions, CmError> {
    c.require(c.paths.lap == LapState::Received, "an APR answers a LAP, of which none is open")?;
    check_len(data, Apr::PRIVATE_DATA_LEN)?;
    if status == AprStatus::LOADED {
        c.paths.load_proposal();
    }
    Ok(write_apr(c, status, data))
}

fn close_lap(c: &mut Connection, event: CmEventKind) -> Actions {
    let event = c.paths.news(event);
    c.exchange.stop_waiting();
    c.paths.lap = LapState::Idle;
    Actions::NONE.telling(event)
}

pub(super) fn take_apr(c: &mut Connection, apr: &Apr<&Mad>) -> Actions {
    let LapState::Sent(purpose) = c.paths.lap else { return Actions::NONE };
    match apr.status() {
        _ if apr.0.tid() != c.exchange.tid() => Actions::NONE,
        // Our QP stays MIGRATED, as only then do its packets make the peer's follow.
        status if purpose == Purpose::Resync => {
            c.paths.needs_resync = false;
            let closing = close_lap(c, CmEventKind::AlternateRefused(status));
            closing.moving(Moves::PROBE).noting(Change::Unchanged)
        }
        AprStatus::IS_CURRENT if purpose == Purpose::Switch => {
            close_lap(c, CmEventKind::AlternateLoaded).moving(Moves::LOAD)
        }
        AprStatus::LOADED if c.qp.is_some() => {
            close_lap(c, CmEventKind::AlternateLoaded).moving(Moves::LOAD)
        }
        AprStatus::LOADED => close_lap(c, CmEventKind::AlternateLoaded).and(loaded(c)),
        status @ AprStatus::INVALID_ID => {
            close_lap(c, CmEventKind::AlternateRefused(status)).noting(Change::UnknownId)
        }
        status => close_lap(c, CmEventKind::AlternateRefused(status)).noting(Change::Unchanged),
    }
}

pub(super) fn lap_timed_out(c: &mut Connection) -> Actions {
    c.paths.is_in_doubt = true;
    close_lap(c, CmEventKind::AlternateTimedOut).noting(Change::Unchanged)
}

/// The QP has taken the proposed path.
pub(super) fn loaded(c: &mut Connection) -> Actions {
    c.paths.load_proposal();
    Actions::NONE.noting(Change::Loaded)
}

/// It has not, and keeps the alternate that it had.
pub(super) fn not_loaded(c: &mut Connection) -> Actions {
    if !c.is_active {
        return write_apr(c, AprStatus::REJECTED, &[]);
    }
    c.paths.is_in_doubt = true;
    Actions::NONE.noting(Change::Unchanged)
}

/// The QP has moved to its alternate path.
pub(super) fn migrated(c: &mut Connection) -> Result<Actions, CmError> {
    let is_connected = matches!(c.state, State::RepSent | State::Established);
    c.require(is_connected, "only a connection can migrate")?;
    let paths = &mut c.paths;
    let is_loaded = mem::take(&mut paths.is_loaded);
    let other = paths.alternate.as_mut().filter(|_| is_loaded).ok_or(CmError::NoAlternatePath)?;
    mem::swap(&mut paths.current, other);
    paths.needs_resync = paths.is_in_doubt || matches!(paths.lap, LapState::Sent(_));
    // A QP's path has no SLID. So if only ours is new, it is now on the path that was proposed.
    if let Some(proposal) = paths.proposal.as_ref().filter(|_| paths.needs_resync)
        && (proposal.port, proposal.route()) == (paths.current.port, paths.current.route())
    {
        paths.current = *proposal;
    }
    let event = (!other.is_same(&paths.current)).then_some(CmEventKind::Migrated);
    Ok(Actions::NONE.telling(event).noting(Change::Migrated))
}
