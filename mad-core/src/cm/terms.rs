//! What the two sides agree for their QPs, and the attributes that follow from it.

use super::path::Path;
use super::{CmError, Parameters};
use crate::driver::Driver;
use crate::qp::{
    Access, AckTimeout, MigrationState, Psn, QpAttributes, QpState, QpType, RetryCount,
    RnrRetryCount, RnrTimer,
};
use crate::wire::connection::{Rep, Req};
use crate::wire::{Guid, Mad, Qpn};

/// For a driver that has no [`Verbs`](crate::verbs::Verbs) to ask: about 134 ms (policy).
const UNKNOWN_ACK_DELAY: u8 = 15;

#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub qp_type: QpType,
    pub local_node: Guid,
    pub remote_node: Guid,
    pub local_qpn: Option<Qpn>,
    pub remote_qpn: Option<Qpn>,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub initiator_depth: u8,
    pub responder_resources: u8,
    pub retry_count: RetryCount,
    pub rnr_retry_count: RnrRetryCount,
    pub min_rnr_timer: RnrTimer,
    pub local_ack_delay: u8,
    pub remote_ack_delay: u8,
}

impl Terms {
    pub(super) const fn new(qp_type: QpType) -> Self {
        Self {
            qp_type,
            local_node: Guid::new(0),
            remote_node: Guid::new(0),
            local_qpn: None,
            remote_qpn: None,
            send_psn: Psn::new(0),
            receive_psn: Psn::new(0),
            initiator_depth: u8::MAX,
            responder_resources: u8::MAX,
            retry_count: RetryCount::new(0),
            rnr_retry_count: RnrRetryCount::new(0),
            min_rnr_timer: RnrTimer::new(0),
            local_ack_delay: 0,
            remote_ack_delay: 0,
        }
    }

    /// Adds this side's QP and parameters, within what the device has and the peer has asked for.
    #[inline(never)]
    pub(super) fn with_local(
        self,
        driver: &mut dyn Driver,
        port: u8,
        (qpn, default_psn): (Qpn, Psn),
        parameters: &Parameters<'_>,
    ) -> Result<Self, CmError> {
        let limits = driver.verbs().map(|verbs| verbs.limits());
        let depth = |wish: Option<u8>, limit: Option<u8>, asked: u8| match (wish, limit) {
            _ if self.qp_type != QpType::Rc => Ok(0),
            (Some(wish), Some(limit)) if wish > limit => Err(CmError::TooDeep(limit)),
            _ => Ok(wish.or(limit).unwrap_or(0).min(asked)),
        };
        Ok(Self {
            local_node: driver.node_guid(port)?,
            local_qpn: Some(qpn),
            receive_psn: parameters.receive_psn.unwrap_or(default_psn),
            responder_resources: depth(
                parameters.responder_resources,
                limits.map(|limits| limits.max_responder_resources()),
                self.responder_resources,
            )?,
            initiator_depth: depth(
                parameters.initiator_depth,
                limits.map(|limits| limits.max_initiator_depth()),
                self.initiator_depth,
            )?,
            min_rnr_timer: parameters.min_rnr_timer,
            local_ack_delay: limits.map_or(UNKNOWN_ACK_DELAY, |limits| limits.ack_delay()),
            ..self
        })
    }

    pub(super) fn read_req(&mut self, req: &Req<&Mad>) {
        (self.remote_node, self.remote_qpn) = (req.node_guid(), Some(req.qpn()));
        self.send_psn = Psn::new(req.starting_psn());
        self.responder_resources = req.initiator_depth();
        self.initiator_depth = req.responder_resources();
        self.retry_count = RetryCount::new(req.retry_count());
        self.rnr_retry_count = RnrRetryCount::new(req.rnr_retry_count());
    }

    /// The REP has the last word.
    pub(super) fn read_rep(&mut self, rep: &Rep<&Mad>) {
        (self.remote_node, self.remote_qpn) = (rep.node_guid(), Some(rep.qpn()));
        self.send_psn = Psn::new(rep.starting_psn());
        self.responder_resources = rep.initiator_depth();
        self.initiator_depth = self.initiator_depth.min(rep.responder_resources());
        self.rnr_retry_count = RnrRetryCount::new(rep.rnr_retry_count());
        self.remote_ack_delay = rep.ack_delay();
    }

    pub(super) fn init(&self, path: &Path) -> QpAttributes {
        let mut access = Access::REMOTE_WRITE;
        access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, self.responder_resources != 0);
        QpAttributes::new()
            .state(QpState::Init)
            .port(path.port)
            .pkey_index(path.pkey_index)
            .access(access)
    }

    #[inline(never)]
    pub(super) fn rtr(&self, path: &Path, alternate: Option<&Path>) -> QpAttributes {
        let mut attributes = QpAttributes::new()
            .state(QpState::Rtr)
            .route(path.route())
            .path_mtu(path.record.mtu())
            .destination_qp(self.remote_qpn.unwrap_or_default())
            .receive_psn(self.receive_psn);
        if self.qp_type == QpType::Rc {
            attributes = attributes
                .responder_resources(self.responder_resources)
                .min_rnr_timer(self.min_rnr_timer);
        }
        match alternate {
            Some(path) => attributes.alternate_path(path.for_qp()),
            None => attributes,
        }
    }

    #[inline(never)]
    pub(super) fn rts(&self, path: &Path, alternate: Option<&Path>) -> QpAttributes {
        let mut attributes = QpAttributes::new().state(QpState::Rts).send_psn(self.send_psn);
        if self.qp_type == QpType::Rc {
            attributes = attributes
                .timeout(AckTimeout::new(path.timeout))
                .retry_count(self.retry_count)
                .rnr_retry_count(self.rnr_retry_count)
                .initiator_depth(self.initiator_depth);
        }
        match alternate {
            Some(_) => attributes.migration_state(MigrationState::Rearm),
            None => attributes,
        }
    }
}
