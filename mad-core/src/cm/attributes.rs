//! The attributes with which a connection's QP makes each of its moves.

use super::path::Path;
use super::{CmError, Connection, ConnectionState as State};
use crate::qp::{Access, AckTimeout, MigrationState, QpAttributes, QpState, QpType};

impl Connection {
    /// For RESET to INIT, as soon as the connection exists. The peer may write, and with responder
    /// resources also read and use atomics; each region still has its own rights.
    ///
    /// # Errors
    ///
    /// It is not a connection, or has ended.
    pub fn init_attributes(&self) -> Result<QpAttributes, CmError> {
        let exists = matches!(self.state, State::ReqSent | State::ReqReceived) || self.is_agreed();
        self.require(exists, "INIT is for a connection that is being made")?;
        Ok(self.to_init(self.terms.responder_resources))
    }

    /// For INIT to RTR, from the REP on: sent or received. It loads an alternate path.
    ///
    /// # Errors
    ///
    /// There has been no REP, or the connection has ended.
    pub fn rtr_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.is_agreed(), NEEDS_REP)?;
        Ok(self.to_rtr())
    }

    /// For RTR to RTS, from the REP on. It asks for REARM if there is an alternate path.
    ///
    /// # Errors
    ///
    /// As [`rtr_attributes`](Self::rtr_attributes).
    pub fn rts_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.is_agreed(), NEEDS_REP)?;
        Ok(self.to_rts())
    }

    /// For a QP in RTS, at both ends, once an APR has loaded a path: that path, and REARM.
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`], or the connection is not established.
    pub fn rearm_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.state == State::Established, "a rearm needs an established connection")?;
        let path = self.loaded_alternate().ok_or(CmError::NoAlternatePath)?;
        Ok(load(path, MigrationState::Rearm))
    }

    fn is_agreed(&self) -> bool {
        matches!(self.state, State::RepSent | State::RepReceived | State::Established)
    }

    pub(super) fn to_init(&self, responder_resources: u8) -> QpAttributes {
        let fetches = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        QpAttributes::new()
            .state(QpState::Init)
            .port(self.path.port)
            .pkey_index(self.path.pkey_index)
            .access(
                Access::REMOTE_WRITE
                    | if responder_resources == 0 { Access::NONE } else { fetches },
            )
    }

    #[inline(never)]
    pub(super) fn to_rtr(&self) -> QpAttributes {
        let terms = &self.terms;
        let mut attributes = QpAttributes::new()
            .state(QpState::Rtr)
            .route(self.path.route())
            .path_mtu(self.path.record.mtu())
            .destination_qp(terms.remote_qpn.unwrap_or_default())
            .receive_psn(terms.receive_psn);
        if terms.qp_type == QpType::Rc {
            attributes = attributes
                .responder_resources(terms.responder_resources)
                .min_rnr_timer(terms.min_rnr_timer);
        }
        match self.loaded_alternate() {
            Some(path) => attributes.alternate_path(path.for_qp()),
            None => attributes,
        }
    }

    #[inline(never)]
    pub(super) fn to_rts(&self) -> QpAttributes {
        let terms = &self.terms;
        let mut attributes = QpAttributes::new().state(QpState::Rts).send_psn(terms.send_psn);
        if terms.qp_type == QpType::Rc {
            attributes = attributes
                .timeout(AckTimeout::new(self.path.timeout))
                .retry_count(terms.retry_count)
                .rnr_retry_count(terms.rnr_retry_count)
                .initiator_depth(terms.initiator_depth);
        }
        match self.loaded_alternate() {
            Some(_) => attributes.migration_state(MigrationState::Rearm),
            None => attributes,
        }
    }
}

const NEEDS_REP: &str = "the QP's attributes are known once the REP has been sent or received";

#[inline(never)]
pub(super) fn load(path: &Path, state: MigrationState) -> QpAttributes {
    QpAttributes::new().alternate_path(path.for_qp()).migration_state(state)
}
