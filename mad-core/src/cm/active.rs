//! Making a connection on the active side: the REQ out, the REP in, and the RTU.

use super::engine::Engine;
use super::error::check_len;
use super::index::Key;
use super::offer::{LocalQp, can_migrate, offer};
use super::path::Path;
use super::queue_pair::{Steps, initialize};
use super::receive::Input;
use super::{CmError, CmEventKind, CmId, Connection, ConnectionState as State, Request};
use crate::driver::{Driver, DriverError};
use crate::qp::{Psn, QpType, RnrRetryCount};
use crate::wire::connection::{Failover, RejectReason, Rep, Req, Rtu, Subject, Transport};
use crate::wire::{AttributeId, Lid, Mad};

impl Engine<'_> {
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
            initialize(driver, qp, connection, offer.responder_resources)?;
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
}

impl Connection {
    pub(super) fn repeat(&mut self, kind: AttributeId, input: &Input<'_>) -> Option<CmEventKind> {
        self.repeat_reply(kind, input);
        None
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
}
