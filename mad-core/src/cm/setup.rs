//! Making a connection: REQ, MRA, REP and RTU.

use super::connection::{LapState, Progress};
use super::engine::Engine;
use super::error::check_len;
use super::index::Key;
use super::path::{Path, millis, reverse};
use super::queue_pair::{Steps, initialize};
use super::receive::{Input, Refusal};
use super::{
    CmError, CmEventKind, CmId, Connection, ConnectionState as State, Parameters, PathError,
    Request,
};
use crate::Instant;
use crate::driver::{Driver, DriverError};
use crate::hash::scramble;
use crate::qp::{Psn, QpType, RetryCount, RnrRetryCount};
use crate::verbs::Qp;
use crate::wire::connection::{
    Failover, Mra, RejectReason, Rep, Req, ReqPath, Rtu, Subject, Transport,
};
use crate::wire::{AttributeId, Guid, Lid, Mad, PathRecord, Qpn};

#[derive(Clone, Copy)]
pub(super) struct LocalQp {
    pub number: Qpn,
    pub qp_type: QpType,
    pub managed: Option<Qp>,
}

impl LocalQp {
    pub(super) fn managed(qp: Qp) -> Self {
        Self { number: qp.number(), qp_type: qp.qp_type(), managed: Some(qp) }
    }
}

/// What this side can give, once the user's wishes have been held against the device.
#[derive(Clone, Copy)]
struct Offer {
    node: Guid,
    ack_delay: u8,
    responder_resources: u8,
    initiator_depth: u8,
}

/// For a driver that has no [`Verbs`](crate::verbs::Verbs) to ask: about 134 ms (policy).
const UNKNOWN_ACK_DELAY: u8 = 15;

/// A driver without verbs keeps its QPs to itself, so its user must know.
pub(super) fn can_migrate(driver: &mut dyn Driver) -> bool {
    driver.verbs().is_none_or(|verbs| verbs.limits().has_path_migration())
}

#[inline(never)]
fn offer(
    driver: &mut dyn Driver,
    port: u8,
    qp: LocalQp,
    wishes: &Parameters<'_>,
) -> Result<Offer, CmError> {
    let limits = driver.verbs().map(|verbs| verbs.limits());
    let depth = |wish: Option<u8>, limit: Option<u8>| match (wish, limit) {
        _ if qp.qp_type != QpType::Rc => Ok(0),
        (Some(wish), Some(limit)) if wish > limit => Err(CmError::TooDeep(limit)),
        _ => Ok(wish.or(limit).unwrap_or(0)),
    };
    Ok(Offer {
        node: driver.node_guid(port)?,
        ack_delay: limits.map_or(UNKNOWN_ACK_DELAY, |limits| limits.ack_delay()),
        responder_resources: depth(
            wishes.responder_resources,
            limits.map(|limits| limits.max_responder_resources()),
        )?,
        initiator_depth: depth(
            wishes.initiator_depth,
            limits.map(|limits| limits.max_initiator_depth()),
        )?,
    })
}

/// The active side.
impl Engine<'_> {
    fn require_unused(&mut self, qp: LocalQp) -> Result<(), CmError> {
        self.find(Key::LocalQp(qp.number)).map_or(Ok(()), |_| Err(CmError::QpInUse))
    }

    #[inline(never)]
    pub(super) fn send_req(
        &mut self,
        driver: &mut dyn Driver,
        qp: LocalQp,
        request: &Request<'_>,
    ) -> Result<CmId, CmError> {
        check_len(request.parameters.private_data, Req::PRIVATE_DATA_LEN)?;
        if !matches!(qp.qp_type, QpType::Rc | QpType::Uc) {
            return Err(CmError::WrongQpType(qp.qp_type));
        }
        if request.check_interval != 0 && qp.managed.is_none() {
            return Err(CmError::NotManaged);
        }
        if (request.alternate.is_some() || request.check_interval != 0) && !can_migrate(driver) {
            return Err(DriverError::Unsupported("path migration").into());
        }
        self.require_unused(qp)?;
        let path = Path::resolve(request.path, self.state, driver).map_err(CmError::Path)?;
        let alternate =
            request.alternate.map(|record| path.resolve_alternate(record, self.state, driver));
        let alternate = alternate.transpose().map_err(CmError::AlternatePath)?;
        let (offer, seed) = (offer(driver, path.port, qp, &request.parameters)?, self.state.seed);
        self.create(|connection| {
            (connection.path, connection.proposal) = (path, alternate);
            initialize(driver, qp.managed, connection, offer.responder_resources)?;
            connection.adopt(qp, &request.parameters, offer, seed);
            connection.write_req(request);
            Ok(())
        })
    }

    pub(super) fn take_rep(
        &mut self,
        index: u32,
        input: &Input<'_>,
        rep: &Rep<&Mad>,
    ) -> Option<CmEventKind> {
        let connection = self.slots.connection(index)?;
        match connection.state {
            State::ReqSent => connection.answer_to(input),
            State::RepReceived => return connection.repeat(AttributeId::CM_MRA, input),
            State::Established => return connection.repeat(AttributeId::CM_RTU, input),
            _ => return None,
        }
        let is_stale = self.find(Key::RemoteId(rep.node_guid(), rep.local_id())).is_some()
            || self.end_stale(rep.node_guid(), rep.qpn());
        let connection = self.slots.connection(index)?;
        connection.remote_id = rep.local_id();
        if is_stale {
            connection.write_rej(Subject::REP, RejectReason::STALE_CONNECTION, &[]);
            connection.enter_timewait();
            return Some(CmEventKind::Rejected(RejectReason::STALE_CONNECTION));
        }
        connection.agree(rep);
        if connection.qp.is_none() {
            return Some(CmEventKind::Reply);
        }
        connection.steps = Steps::RTR | Steps::RTS;
        connection.send_rtu(&[]).ok().map(|()| CmEventKind::Established)
    }

    /// Whether we have a connection to this QP. Its peer has forgotten that, so it is ended.
    fn end_stale(&mut self, node: Guid, qpn: Qpn) -> bool {
        let Some(old) = self.find(Key::RemoteQp(node, qpn)) else { return false };
        if self.slots.connection(old).is_some_and(|old| old.send_dreq(&[]).is_ok()) {
            self.sync(old);
        }
        true
    }
}

/// The passive side.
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
            initialize(driver, qp.managed, connection, offer.responder_resources)?;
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
    fn repeat(&mut self, kind: AttributeId, input: &Input<'_>) -> Option<CmEventKind> {
        self.repeat_reply(kind, input);
        None
    }

    /// Takes this side's QP and terms.
    fn adopt(&mut self, qp: LocalQp, parameters: &Parameters<'_>, offer: Offer, seed: u64) {
        (self.qp, self.context, self.own_node) = (qp.managed, parameters.context, offer.node);
        let drawn = Psn::new(scramble(seed ^ u64::from(self.local_id)) as u32);
        let terms = &mut self.terms;
        (terms.qp_type, terms.local_qpn) = (qp.qp_type, Some(qp.number));
        terms.receive_psn = parameters.receive_psn.unwrap_or(drawn);
        terms.responder_resources = offer.responder_resources;
        terms.initiator_depth = offer.initiator_depth;
        terms.min_rnr_timer = parameters.min_rnr_timer;
        terms.own_ack_delay = offer.ack_delay;
    }

    #[inline(never)]
    fn write_req(&mut self, request: &Request<'_>) {
        (self.state, self.is_active, self.service) = (State::ReqSent, true, request.service);
        self.terms.retry_count = request.retry_count;
        self.protection.interval = request.check_interval;
        self.set_patience(request.response_timeout, request.max_retries);
        (self.reply_port, self.reply_to) = (self.path.port, self.path.address());
        self.their_tid = self.next_tid();

        let (terms, is_reliable) = (&self.terms, self.terms.qp_type == QpType::Rc);
        let for_req = |path: &Path| {
            let mut path = path.on_the_wire(terms.own_ack_delay);
            if !path.is_subnet_local() {
                path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
            }
            path
        };
        let mut req = Req::write(&mut self.request, self.their_tid);
        req.set_local_id(self.local_id)
            .set_service(self.service)
            .set_node_guid(self.own_node)
            .set_qpn(terms.local_qpn.unwrap_or_default())
            .set_responder_resources(terms.responder_resources)
            .set_initiator_depth(terms.initiator_depth)
            .set_remote_response_timeout(self.response_timeout)
            .set_local_response_timeout(self.response_timeout)
            .set_transport(if is_reliable { Transport::RC } else { Transport::UC })
            .set_starting_psn(terms.receive_psn.get())
            .set_retry_count(terms.retry_count.get())
            .set_rnr_retry_count(request.parameters.rnr_retry_count.get())
            .set_pkey(self.path.record.pkey())
            .set_mtu(self.path.record.mtu())
            .set_max_retries(self.max_retries)
            .set_primary(for_req(&self.path))
            .set_private_data(request.parameters.private_data);
        if let Some(alternate) = &self.proposal {
            req.set_alternate(for_req(alternate));
        }
        self.begin_request();
    }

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

    /// Takes the passive side's terms, which are the last word.
    fn agree(&mut self, rep: &Rep<&Mad>) {
        self.stop_waiting();
        (self.state, self.remote_node) = (State::RepReceived, rep.node_guid());
        let terms = &mut self.terms;
        terms.remote_qpn = Some(rep.qpn());
        terms.send_psn = Psn::new(rep.starting_psn());
        terms.responder_resources = rep.initiator_depth();
        terms.initiator_depth = terms.initiator_depth.min(rep.responder_resources());
        terms.rnr_retry_count = RnrRetryCount::new(rep.rnr_retry_count());
        terms.peer_ack_delay = rep.ack_delay();
        self.path.allow_for(rep.ack_delay());
        match &mut self.proposal {
            Some(alternate) if rep.failover() == Failover::ACCEPTED => {
                alternate.allow_for(rep.ack_delay());
                self.adopt_proposal();
            }
            Some(_) => self.protection.interval = 0,
            None => {}
        }
    }

    pub(super) fn send_rtu(&mut self, data: &[u8]) -> Result<(), CmError> {
        self.require(self.state == State::RepReceived, "an RTU answers a REP")?;
        check_len(data, Rtu::PRIVATE_DATA_LEN)?;
        Rtu::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_private_data(data);
        (self.state, self.owes_reply) = (State::Established, true);
        Ok(())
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

    pub(super) fn send_mra(&mut self, service_timeout: u8, data: &[u8]) -> Result<(), CmError> {
        let subject = match (self.state, self.lap) {
            (State::ReqReceived, _) => Subject::REQ,
            (State::RepReceived, _) => Subject::REP,
            (State::Established, LapState::Received) => Subject::OTHER,
            _ => return self.require(false, "an MRA is for an unanswered REQ, REP or LAP"),
        };
        check_len(data, Mra::PRIVATE_DATA_LEN)?;
        Mra::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_subject(subject)
            .set_service_timeout(service_timeout.min(31))
            .set_private_data(data);
        self.owes_reply = true;
        Ok(())
    }

    pub(super) fn take_mra(&mut self, mra: &Mra<&Mad>, now: Instant) -> Option<CmEventKind> {
        let awaited = match (self.state, self.lap) {
            (State::ReqSent, _) => Subject::REQ,
            (State::RepSent, _) => Subject::REP,
            (State::Established, LapState::Sent) => Subject::OTHER,
            _ => return None,
        };
        if mra.subject() != awaited || core::mem::replace(&mut self.has_had_mra, true) {
            return None;
        }
        match self.state {
            State::RepSent => self.owes_reply = false,
            _ => self.progress = Progress::Acknowledged,
        }
        self.wait = millis(mra.service_timeout()).saturating_add(millis(self.path.timeout));
        self.wait_from(now, self.wait);
        Some(CmEventKind::Delayed)
    }
}
