//! The handlers that make a connection: REQ, REP, RTU and MRA.

use core::mem;

use super::actions::{Actions, Change, Moves};
use super::alternate::{LapState, Paths};
use super::error::check_len;
use super::exchange::{Input, Retries, Stage};
use super::path::millis;
use super::{CmError, CmEventKind, Connection, ConnectionState as State, Parameters, Request};
use crate::Instant;
use crate::qp::QpType;
use crate::wire::connection::{Failover, Mra, Rep, Req, Rtu, Subject, Transport};
use crate::wire::{AttributeId, Mad};

/// The connection has its terms and its paths.
#[inline(never)]
pub(super) fn send_req(c: &mut Connection, request: &Request<'_>, data: &[u8]) -> Actions {
    (c.state, c.is_active, c.service) = (State::ReqSent, true, request.target.service(false));
    let (terms, path, exchange) = (&mut c.terms, &c.paths.current, &mut c.exchange);
    terms.retry_count = request.retry_count;
    exchange.set_timeouts(path.record.packet_life(), request.response_timeout, request.max_retries);
    let local_id = exchange.local_id;
    exchange
        .new_request(Req::write)
        .set_local_id(local_id)
        .set_service(c.service)
        .set_node_guid(terms.local_node)
        .set_qpn(terms.local_qpn.unwrap_or_default())
        .set_responder_resources(terms.responder_resources)
        .set_initiator_depth(terms.initiator_depth)
        .set_remote_response_timeout(request.response_timeout)
        .set_local_response_timeout(request.response_timeout)
        .set_transport(if terms.qp_type == QpType::Rc { Transport::RC } else { Transport::UC })
        .set_starting_psn(terms.receive_psn.get())
        .set_retry_count(terms.retry_count.get())
        .set_rnr_retry_count(request.parameters.rnr_retry_count.get())
        .set_pkey(path.record.pkey())
        .set_mtu(path.record.mtu())
        .set_max_retries(request.max_retries)
        .set_private_data(data);
    exchange.remote_tid = exchange.tid();
    write_paths(c);
    Actions::REQUEST
}

fn write_paths(c: &mut Connection) {
    let (exchange, path, ack_delay) = (&mut c.exchange, &c.paths.current, c.terms.local_ack_delay);
    // A REJ that withdraws the REQ goes the same way.
    (exchange.reply_port, exchange.reply_to) = (path.port, path.address());
    let mut req = Req(&mut exchange.request);
    req.set_primary(path.for_req(ack_delay));
    if let Some(alternate) = &c.paths.proposal {
        req.set_alternate(alternate.for_req(ack_delay));
    }
}

/// Makes an unanswered REQ's alternate path its primary. The peer keeps the order of the first
/// copy that reaches it, and shows which that was by the path of its REP.
pub(super) fn try_other_path(c: &mut Connection) {
    let (paths, is_free) = (&mut c.paths, c.qp.is_some() && !c.exchange.has_had_mra);
    let (port, address) = (paths.current.port, paths.current.address());
    let current = Input {
        port,
        lid: paths.current.record.source_lid(),
        source: address,
        mad: &c.exchange.request,
    };
    if let Some(other) = paths.proposal.as_mut().filter(|it| is_free && !it.carried(&current)) {
        mem::swap(&mut paths.current, other);
        paths.has_swapped = true;
        write_paths(c);
    }
}

/// The connection has its paths and its type.
pub(super) fn take_req(c: &mut Connection, input: &Input<'_>) -> Actions {
    let req = Req(input.mad);
    (c.state, c.exchange.remote_id) = (State::ReqReceived, req.local_id());
    c.exchange.agreed =
        Retries { wait: millis(req.local_response_timeout()), count: req.max_retries() };
    c.exchange.answer_to(input);
    c.terms.read_req(&req);
    Actions::NONE.telling(CmEventKind::Request)
}

/// The answer goes where the first copy came from, as the REP must.
pub(super) fn take_repeated_req(c: &Connection) -> Actions {
    match (c.state, c.exchange.reply.attribute_id()) {
        (State::ReqReceived, AttributeId::CM_MRA) | (State::DreqSent, AttributeId::CM_REJ) => {
            Actions::REPLY
        }
        _ => Actions::NONE,
    }
}

/// The connection has its terms.
#[inline(never)]
pub(super) fn send_rep(c: &mut Connection, own: &Parameters<'_>, can_migrate: bool) -> Actions {
    let failover = match c.paths.proposal {
        Some(_) if !can_migrate => Failover::UNSUPPORTED,
        Some(_) if own.refuses_alternate => Failover::REJECTED,
        _ => Failover::ACCEPTED,
    };
    let terms = &c.terms;
    c.exchange
        .new_reply(Rep::write)
        .set_qpn(terms.local_qpn.unwrap_or_default())
        .set_starting_psn(terms.receive_psn.get())
        .set_responder_resources(terms.responder_resources)
        .set_initiator_depth(terms.initiator_depth)
        .set_ack_delay(terms.local_ack_delay)
        .set_failover(failover)
        .set_rnr_retry_count(own.rnr_retry_count.get())
        .set_node_guid(terms.local_node)
        .set_private_data(own.private_data);
    if failover == Failover::ACCEPTED {
        c.paths.load_proposal();
    }
    c.state = State::RepSent;
    c.exchange.expect_answer();
    c.exchange.finish_reply().moving(Moves::RTR)
}

/// What a REP means for the REQ's alternate path.
pub(super) fn settle_alternate(paths: &mut Paths, input: &Input<'_>) {
    let rep = Rep(input.mad);
    if let Some(other) = &mut paths.proposal {
        other.allow_for(rep.ack_delay());
        if paths.has_swapped && other.carried(input) {
            mem::swap(&mut paths.current, other);
        }
    }
    if rep.failover() == Failover::ACCEPTED {
        paths.load_proposal();
    }
}

pub(super) fn take_rep(
    c: &mut Connection,
    input: &Input<'_>,
    settle_alternate: impl FnOnce(&mut Paths),
) -> Actions {
    let (rep, paths) = (Rep(input.mad), &mut c.paths);
    match c.state {
        State::ReqSent => c.exchange.answer_to(input),
        State::RepReceived => return c.exchange.repeat(AttributeId::CM_MRA, input),
        State::Established => return c.exchange.repeat(AttributeId::CM_RTU, input),
        _ => return Actions::NONE,
    }
    c.exchange.stop_waiting();
    (c.state, c.exchange.remote_id) = (State::RepReceived, rep.local_id());
    c.terms.read_rep(&rep);
    paths.current.allow_for(rep.ack_delay());
    settle_alternate(paths);
    if c.qp.is_none() {
        return Actions::NONE.telling(CmEventKind::Reply);
    }
    let mut moves = Moves::RTR | Moves::RTS;
    moves.set(Moves::INIT, paths.has_swapped);
    write_rtu(c, &[]).moving(moves).telling(CmEventKind::Established)
}

pub(super) fn send_rtu(c: &mut Connection, data: &[u8]) -> Result<Actions, CmError> {
    c.require(c.state == State::RepReceived, "an RTU answers a REP")?;
    check_len(data, Rtu::PRIVATE_DATA_LEN)?;
    Ok(write_rtu(c, data))
}

fn write_rtu(c: &mut Connection, data: &[u8]) -> Actions {
    c.state = State::Established;
    c.exchange.new_reply(Rtu::write).set_private_data(data);
    c.exchange.finish_reply().noting(Change::Established)
}

/// The RTU has come, or data that proves that it was sent.
pub(super) fn establish(c: &mut Connection) -> Result<Actions, CmError> {
    if c.is_established() {
        return Err(CmError::AlreadyEstablished);
    }
    c.require(c.state == State::RepSent, "only a sent REP can be confirmed")?;
    c.exchange.stop_waiting();
    (c.state, c.exchange.is_reply_queued) = (State::Established, false);
    Ok(Actions::NONE.moving(Moves::RTS).noting(Change::Established))
}

pub(super) fn take_rtu(c: &mut Connection) -> Actions {
    establish(c).map_or(Actions::NONE, |actions| actions.telling(CmEventKind::Established))
}

pub(super) fn send_mra(c: &mut Connection, timeout: u8, data: &[u8]) -> Result<Actions, CmError> {
    let subject = match (c.state, c.paths.lap) {
        (State::ReqReceived, _) => Some(Subject::REQ),
        (State::RepReceived, _) => Some(Subject::REP),
        (State::Established, LapState::Received) => Some(Subject::OTHER),
        _ => None,
    };
    c.require(subject.is_some(), "an MRA is for an unanswered REQ, REP or LAP")?;
    check_len(data, Mra::PRIVATE_DATA_LEN)?;
    c.exchange
        .new_reply(Mra::write)
        .set_subject(subject.unwrap_or(Subject::OTHER))
        .set_service_timeout(timeout.min(31))
        .set_private_data(data);
    Ok(c.exchange.finish_reply())
}

pub(super) fn take_mra(c: &mut Connection, mra: &Mra<&Mad>, now: Instant) -> Actions {
    let awaited = match (c.state, c.paths.lap) {
        (State::ReqSent, _) => Subject::REQ,
        (State::RepSent, _) => Subject::REP,
        (State::Established, LapState::Sent(_)) => Subject::OTHER,
        _ => return Actions::NONE,
    };
    let exchange = &mut c.exchange;
    if mra.subject() != awaited || mem::replace(&mut exchange.has_had_mra, true) {
        return Actions::NONE;
    }
    match c.state {
        State::RepSent => exchange.is_reply_queued = false,
        _ => exchange.stage = Stage::Acknowledged,
    }
    let wait = millis(mra.service_timeout()).saturating_add(millis(c.paths.current.timeout));
    exchange.left.wait = wait;
    exchange.wait(now, wait);
    Actions::NONE.telling(CmEventKind::Delayed)
}
