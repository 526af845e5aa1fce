//! The handlers of service id resolution: which UD queue pair gives a service.

use super::actions::Actions;
use super::error::check_len;
use super::exchange::Input;
use super::teardown::{close, orphan};
use super::{CmError, CmEventKind, Connection, ConnectionState as State, Request};
use crate::qp::QpType;
use crate::wire::connection::{SidrRep, SidrReq, SidrStatus};
use crate::wire::{Mad, QKey, Qpn};

pub(super) struct Enabled;

impl Sidr for Enabled {}

/// The rest of the CM calls these through a table, so a program that never listens or asks for a UD
/// service links none of them.
pub(super) trait Sidr: Sync {
    fn take_req(&self, c: &mut Connection, input: &Input<'_>) -> Actions {
        take_req(c, input)
    }

    fn take_rep(&self, c: &mut Connection, rep: &Mad) -> Actions {
        take_rep(c, &SidrRep(rep))
    }

    fn reject(&self, c: &mut Connection) -> Result<Actions, CmError> {
        send_rep(c, Err(SidrStatus::REJECTED), &[])
    }
}

/// The connection has its path.
pub(super) fn send_req(c: &mut Connection, request: &Request<'_>, data: &[u8]) -> Actions {
    (c.state, c.is_active, c.terms.qp_type) = (State::SidrReqSent, true, QpType::Ud);
    (c.service, c.context) =
        (request.target.service(true), request.parameters.context.unwrap_or(0));
    let (exchange, path) = (&mut c.exchange, request.path);
    exchange.set_timeouts(path.packet_life(), request.response_timeout, request.max_retries);
    let local_id = exchange.local_id;
    exchange
        .new_request(SidrReq::write)
        .set_request_id(local_id)
        .set_pkey(path.pkey())
        .set_service(c.service)
        .set_private_data(data);
    Actions::REQUEST
}

pub(super) fn take_req(c: &mut Connection, input: &Input<'_>) -> Actions {
    (c.state, c.terms.qp_type) = (State::SidrReqReceived, QpType::Ud);
    (c.exchange.remote_id, c.paths.current.port) = (SidrReq(input.mad).request_id(), input.port);
    c.exchange.answer_to(input);
    Actions::NONE.telling(CmEventKind::SidrRequest)
}

pub(super) fn send_rep(
    c: &mut Connection,
    answer: Result<(Qpn, QKey), SidrStatus>,
    data: &[u8],
) -> Result<Actions, CmError> {
    c.require(c.state == State::SidrReqReceived, "a SIDR_REP answers a SIDR_REQ")?;
    check_len(data, SidrRep::PRIVATE_DATA_LEN)?;
    let ((qpn, qkey), remote_id) = (answer.unwrap_or_default(), c.exchange.remote_id);
    let status = match answer {
        Ok(_) => SidrStatus::OK,
        Err(SidrStatus::OK) => SidrStatus::REJECTED,
        Err(status) => status,
    };
    c.exchange
        .new_reply(SidrRep::write)
        .set_request_id(remote_id)
        .set_status(status)
        .set_qpn(qpn)
        .set_service(c.service)
        .set_qkey(qkey)
        .set_private_data(data);
    orphan(c);
    Ok(close(c, State::Idle).and(Actions::REPLY))
}

pub(super) fn take_rep(c: &mut Connection, rep: &SidrRep<&Mad>) -> Actions {
    if c.state != State::SidrReqSent {
        return Actions::NONE;
    }
    close(c, State::Idle).telling(CmEventKind::SidrReply(match rep.status() {
        SidrStatus::OK => Ok((rep.qpn(), rep.qkey())),
        refusal => Err(refusal),
    }))
}
