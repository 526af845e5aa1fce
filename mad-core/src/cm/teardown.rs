//! The handlers that end a connection: REJ, DREQ, DREP, timeouts, and a QP that fails.

use super::actions::{Actions, Moves};
use super::alternate::{self, LapState};
use super::error::check_len;
use super::exchange::{Input, Stage};
use super::receive::Refusal;
use super::{CmError, CmEventKind, Connection, ConnectionState as State};
use crate::driver::DriverError;
use crate::wire::connection::{Drep, Dreq, Rej, RejectReason, Subject};
use crate::wire::{AttributeId, Mad};

/// Gives up whatever is open, and has a managed QP flushed.
pub(super) fn close(c: &mut Connection, state: State) -> Actions {
    // Its user may have moved a QP that was flushed before.
    let is_flushed = matches!(c.state, State::DreqSent | State::Timewait | State::Idle);
    c.exchange.stop_waiting();
    (c.state, c.paths.lap) = (state, LapState::Idle);
    if is_flushed { Actions::NONE } else { Actions::NONE.moving(Moves::ERR) }
}

/// Ends the id: no event follows, and the QP is not touched again.
pub(super) fn orphan(c: &mut Connection) {
    (c.is_orphan, c.qp) = (true, None);
}

pub(super) fn destroy(c: &mut Connection) -> Result<Actions, CmError> {
    let actions = match c.state {
        State::ReqSent => end_with_rej(c, Subject::OTHER, RejectReason::TIMEOUT, State::Idle),
        State::ReqReceived | State::RepSent | State::RepReceived => {
            reject(c, RejectReason::CONSUMER, &[])?
        }
        State::Established => write_dreq(c, &[]),
        State::DreqReceived => write_drep(c, &[]),
        State::Listening | State::SidrReqSent | State::SidrReqReceived => close(c, State::Idle),
        State::Idle | State::DreqSent | State::Timewait => Actions::NONE,
    };
    orphan(c);
    Ok(actions)
}

#[cfg(feature = "async")]
pub(super) fn ignore(c: &mut Connection) -> Actions {
    let actions = close(c, State::Idle);
    orphan(c);
    actions
}

pub(super) fn reject(
    c: &mut Connection,
    reason: RejectReason,
    data: &[u8],
) -> Result<Actions, CmError> {
    let is_open = matches!(c.state, State::ReqReceived | State::RepSent | State::RepReceived);
    c.require(is_open, "only a peer's unconfirmed REQ or REP can be rejected")?;
    check_len(data, Rej::PRIVATE_DATA_LEN)?;
    let (subject, state) = match c.state {
        State::RepSent if c.exchange.is_reply_sent => (Subject::OTHER, State::Timewait),
        State::RepReceived => (Subject::REP, State::Idle),
        _ => (Subject::REQ, State::Idle),
    };
    let mut actions = end_with_rej(c, subject, reason, state);
    Rej(&mut c.exchange.reply).set_private_data(data);
    // The peer may think itself connected, and nothing acknowledges a REJ.
    if state == State::Timewait {
        actions = actions.and(write_dreq(c, &[]));
    }
    orphan(c);
    Ok(actions)
}

fn end_with_rej(c: &mut Connection, subject: Subject, reason: RejectReason, to: State) -> Actions {
    let mut rej = c.exchange.new_reply(Rej::write);
    rej.set_subject(subject).set_reason(reason);
    if reason == RejectReason::TIMEOUT {
        rej.set_information_len(8).set_node_guid(c.terms.local_node);
    }
    c.exchange.finish_reply().and(close(c, to))
}

/// A REP names a QP or an id to which we are connected already.
pub(super) fn reject_stale_rep(c: &mut Connection, input: &Input<'_>, id: u32) -> Actions {
    c.exchange.answer_to(input);
    c.exchange.remote_id = id;
    end_with_rej(c, Subject::REP, RejectReason::STALE_CONNECTION, State::Timewait)
        .telling(CmEventKind::Rejected(RejectReason::STALE_CONNECTION))
}

pub(super) fn take_rej(c: &mut Connection, rej: &Rej<&Mad>) -> Actions {
    let is_stale = rej.reason() == RejectReason::STALE_CONNECTION;
    let state = match c.state {
        State::ReqSent | State::ReqReceived | State::RepSent if !is_stale => State::Idle,
        State::ReqSent | State::ReqReceived | State::RepSent => State::Timewait,
        // A REJ of a REQ answers a late repeat, not the connection that came of the first.
        State::RepReceived | State::Established | State::DreqSent
            if rej.subject() != Subject::REQ =>
        {
            State::Timewait
        }
        _ => return Actions::NONE,
    };
    c.exchange.is_reply_queued = false;
    close(c, state).telling(CmEventKind::Rejected(rej.reason()))
}

pub(super) fn disconnect(c: &mut Connection) -> Result<Actions, CmError> {
    c.qp.ok_or(CmError::NotManaged)?;
    match c.state {
        State::DreqSent | State::Timewait | State::Idle => Ok(Actions::NONE),
        _ => send_dreq(c, &[]),
    }
}

pub(super) fn send_dreq(c: &mut Connection, data: &[u8]) -> Result<Actions, CmError> {
    c.require(c.is_established(), "only an established connection can disconnect")?;
    check_len(data, Dreq::PRIVATE_DATA_LEN)?;
    Ok(write_dreq(c, data))
}

fn write_dreq(c: &mut Connection, data: &[u8]) -> Actions {
    let closing = close(c, State::DreqSent);
    let qpn = c.terms.remote_qpn.unwrap_or_default();
    c.exchange.new_request(Dreq::write).set_remote_qpn(qpn).set_private_data(data);
    closing.and(c.exchange.finish_request())
}

/// Ends an established connection that cannot go on, and says why.
pub(super) fn abort(c: &mut Connection, why: CmEventKind) -> Actions {
    send_dreq(c, &[]).map_or(Actions::NONE, |actions| actions.telling(why))
}

/// The driver has refused a move to INIT, RTR or RTS.
pub(super) fn setup_failed(c: &mut Connection, error: DriverError) -> Actions {
    let subject = match (c.state, c.is_active) {
        (State::RepSent, _) => Subject::REQ,
        // The RTU has been waiting for this move.
        (_, true) => Subject::REP,
        _ => return abort(c, CmEventKind::Failed(error)),
    };
    end_with_rej(c, subject, RejectReason::NO_QP, State::Idle).telling(CmEventKind::Failed(error))
}

pub(super) fn take_dreq(c: &mut Connection, input: &Input<'_>) -> Result<Actions, Refusal> {
    match c.state {
        State::Idle => return Err(Refusal::Drep),
        _ if c.terms.local_qpn != Some(Dreq(input.mad).remote_qpn()) => return Ok(Actions::NONE),
        State::RepSent | State::Established | State::DreqSent => {}
        State::Timewait if c.exchange.reply.attribute_id() == AttributeId::CM_DREP => {
            return Ok(c.exchange.repeat(AttributeId::CM_DREP, input));
        }
        State::Timewait => return Err(Refusal::Drep),
        _ => return Ok(Actions::NONE),
    }
    c.exchange.answer_to(input);
    c.exchange.is_reply_queued = false;
    if c.qp.is_none() && !c.is_orphan {
        return Ok(close(c, State::DreqReceived).telling(CmEventKind::DisconnectRequest));
    }
    Ok(write_drep(c, &[]).telling(CmEventKind::Disconnected))
}

pub(super) fn send_drep(c: &mut Connection, data: &[u8]) -> Result<Actions, CmError> {
    c.require(c.state == State::DreqReceived, "a DREP answers a DREQ")?;
    check_len(data, Drep::PRIVATE_DATA_LEN)?;
    Ok(write_drep(c, data))
}

fn write_drep(c: &mut Connection, data: &[u8]) -> Actions {
    c.exchange.new_reply(Drep::write).set_private_data(data);
    c.exchange.finish_reply().and(close(c, State::Timewait))
}

pub(super) fn take_drep(c: &mut Connection) -> Actions {
    match c.state {
        State::DreqSent => close(c, State::Timewait).telling(CmEventKind::Disconnected),
        _ => Actions::NONE,
    }
}

/// TIMEWAIT is over, or no answer has come.
pub(super) fn expire(c: &mut Connection) -> Actions {
    if c.state == State::Timewait {
        return close(c, State::Idle).telling(CmEventKind::TimewaitEnded);
    }
    match (c.exchange.retry(), c.state) {
        (true, State::RepSent) => Actions::REPLY,
        (true, _) => {
            c.exchange.stage = Stage::Written;
            Actions::REQUEST
        }
        (false, State::Established) => alternate::lap_timed_out(c),
        (false, State::DreqSent) => close(c, State::Timewait).telling(CmEventKind::TimedOut),
        (false, _) => close(c, State::Idle).telling(CmEventKind::TimedOut),
    }
}
