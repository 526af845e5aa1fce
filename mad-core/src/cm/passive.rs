//! Making a connection on the passive side: the REQ in, the REP out, and the RTU.

use super::engine::Engine;
use super::error::check_len;
use super::index::Key;
use super::offer::{LocalQp, can_migrate, offer};
use super::path::{Path, millis, reverse};
use super::queue_pair::{Steps, initialize};
use super::receive::{Input, Refusal};
use super::{
    CmError, CmEventKind, CmId, Connection, ConnectionState as State, Parameters, PathError,
};
use crate::driver::Driver;
use crate::qp::{Psn, QpType, RetryCount, RnrRetryCount};
use crate::wire::connection::{Failover, RejectReason, Rep, Req, ReqPath, Transport};
use crate::wire::{AttributeId, Lid, Mad, PathRecord};

impl Engine<'_> {
    #[inline(never)]
    pub(super) fn take_req(
        &mut self,
        input: &Input<'_>,
        req: &Req<&Mad>,
        driver: &mut dyn Driver,
    ) -> Result<(), Refusal> {
        if let Some(index) = self.find(Key::RemoteId(req.node_guid(), req.local_id())) {
            match self.slots.connection(index) {
                Some(known) if known.state == State::Timewait => {
                    return Err(Refusal::Rej(RejectReason::STALE_CONNECTION));
                }
                Some(known) if known.state == State::ReqReceived => {
                    known.repeat_reply(AttributeId::CM_MRA, input);
                }
                _ => {}
            }
            self.sync(index);
            return Ok(());
        }
        if self.end_stale(req.node_guid(), req.qpn()) {
            return Err(Refusal::Rej(RejectReason::STALE_CONNECTION));
        }
        self.find(Key::Listener(req.service(), false))
            .ok_or(Refusal::Rej(RejectReason::INVALID_SERVICE))?;
        let qp_type = match (req.transport(), req.extended_transport()) {
            (Transport::RC, 0) => QpType::Rc,
            (Transport::UC, 0) => QpType::Uc,
            _ => return Err(Refusal::Rej(RejectReason::INVALID_TRANSPORT)),
        };
        let path = self.path_back(input, req, false, driver)?;
        let alternate = match req.alternate().local_lid() {
            Lid::UNASSIGNED => None,
            _ => Some(self.path_back(input, req, true, driver)?),
        };
        let created = self.create(|connection| {
            (connection.path, connection.proposal) = (path, alternate);
            connection.terms.qp_type = qp_type;
            connection.answer_to(input);
            connection.read_req(req);
            Ok(())
        });
        let id = created.map_err(|_| Refusal::Rej(RejectReason::NO_RESOURCES))?;
        self.raise(id.index, CmEventKind::Request, Some(input.mad));
        Ok(())
    }

    #[inline(never)]
    fn path_back(
        &mut self,
        input: &Input<'_>,
        req: &Req<&Mad>,
        is_alternate: bool,
        driver: &mut dyn Driver,
    ) -> Result<Path, Refusal> {
        let mut theirs = if is_alternate { req.alternate() } else { req.primary() };
        fill_in_router(&mut theirs, input);
        let mut record = PathRecord::ZERO;
        reverse(&theirs, record.set_service(req.service()).set_pkey(req.pkey()).set_mtu(req.mtu()));
        Path::resolve(&record, self.state, driver).map_err(|error| {
            Refusal::Rej(match (error, is_alternate) {
                (PathError::InvalidMtu, _) => RejectReason::INVALID_MTU,
                (PathError::WrongLid, false) => RejectReason::INVALID_LID,
                (PathError::WrongLid, true) => RejectReason::INVALID_ALTERNATE_LID,
                (_, false) => RejectReason::INVALID_GID,
                (_, true) => RejectReason::INVALID_ALTERNATE_GID,
            })
        })
    }

    #[inline(never)]
    pub(super) fn send_rep(
        &mut self,
        driver: &mut dyn Driver,
        id: CmId,
        qp: LocalQp,
        parameters: &Parameters<'_>,
    ) -> Result<(), CmError> {
        let (is_unused, seed) = (self.require_unused(qp), self.state.seed);
        self.change(id, |connection| {
            connection
                .require(connection.state == State::ReqReceived, "only a REQ can be accepted")?;
            check_len(parameters.private_data, Rep::PRIVATE_DATA_LEN)?;
            if qp.qp_type != connection.terms.qp_type {
                return Err(CmError::WrongQpType(qp.qp_type));
            }
            is_unused?;
            let mut offer = offer(driver, connection.path.port, qp, parameters)?;
            let asked = &connection.terms;
            offer.responder_resources = offer.responder_resources.min(asked.responder_resources);
            offer.initiator_depth = offer.initiator_depth.min(asked.initiator_depth);
            initialize(driver, qp, connection, offer.responder_resources)?;
            connection.adopt(qp, parameters, offer, seed);
            let failover = match connection.proposal {
                Some(_) if !can_migrate(driver) => Failover::UNSUPPORTED,
                Some(_) if parameters.refuses_alternate => Failover::REJECTED,
                _ => Failover::ACCEPTED,
            };
            connection.write_rep(parameters, failover);
            Ok(())
        })
    }
}

/// A peer in another subnet does not know the LIDs in ours, so they are the packet's own.
fn fill_in_router(path: &mut ReqPath, input: &Input<'_>) {
    let taken = input.source.route();
    if !path.is_subnet_local() && path.local_lid() == Lid::PERMISSIVE {
        path.set_local_lid(taken.lid()).set_service_level(taken.service_level());
    }
    if !path.is_subnet_local() && path.remote_lid() == Lid::PERMISSIVE {
        path.set_remote_lid(input.lid);
    }
}

impl Connection {
    fn read_req(&mut self, req: &Req<&Mad>) {
        (self.state, self.service) = (State::ReqReceived, req.service());
        (self.remote_id, self.remote_node) = (req.local_id(), req.node_guid());
        (self.timeout, self.max_retries) =
            (millis(req.local_response_timeout()), req.max_retries());
        let terms = &mut self.terms;
        terms.remote_qpn = Some(req.qpn());
        terms.send_psn = Psn::new(req.starting_psn());
        terms.responder_resources = req.initiator_depth();
        terms.initiator_depth = req.responder_resources();
        terms.retry_count = RetryCount::new(req.retry_count());
        terms.rnr_retry_count = RnrRetryCount::new(req.rnr_retry_count());
    }

    #[inline(never)]
    fn write_rep(&mut self, parameters: &Parameters<'_>, failover: Failover) {
        let terms = &self.terms;
        Rep::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_qpn(terms.local_qpn.unwrap_or_default())
            .set_starting_psn(terms.receive_psn.get())
            .set_responder_resources(terms.responder_resources)
            .set_initiator_depth(terms.initiator_depth)
            .set_ack_delay(terms.own_ack_delay)
            .set_failover(failover)
            .set_rnr_retry_count(parameters.rnr_retry_count.get())
            .set_node_guid(self.own_node)
            .set_private_data(parameters.private_data);
        if failover == Failover::ACCEPTED {
            self.adopt_proposal();
        }
        (self.state, self.owes_reply) = (State::RepSent, true);
        self.expect_answer();
        self.plan(Steps::RTR);
    }

    /// The RTU has come, or data that proves that it was sent.
    pub(super) fn establish(&mut self) -> Result<(), CmError> {
        if self.state == State::Established {
            return Err(CmError::AlreadyEstablished);
        }
        self.require(self.state == State::RepSent, "only a sent REP can be confirmed")?;
        self.stop_waiting();
        (self.state, self.owes_reply) = (State::Established, false);
        self.plan(Steps::RTS);
        Ok(())
    }
}
