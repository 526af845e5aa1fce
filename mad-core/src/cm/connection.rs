//! One connection's record, and what a user can read of it.

use super::CmError;
use super::alternate::{LapState, Paths, Purpose};
use super::exchange::{Exchange, Stage};
use super::path::Path;
use super::terms::Terms;
use crate::qp::{MigrationState, QpAttributes, QpType};
use crate::verbs::Qp;
use crate::wire::{PathRecord, Qpn, ServiceId};

named! {
    /// Where a connection stands.
    pub enum ConnectionState {
        /// It has ended, and its last event waits to be taken.
        Idle = "IDLE",
        /// It is a listener.
        Listening = "LISTEN",
        /// Its REQ awaits an answer.
        ReqSent = "REQ_SENT",
        /// The peer's REQ awaits an answer.
        ReqReceived = "REQ_RCVD",
        /// Its REP awaits the RTU.
        RepSent = "REP_SENT",
        /// The peer's REP awaits the RTU.
        RepReceived = "REP_RCVD",
        /// It carries data.
        Established = "ESTABLISHED",
        /// Its DREQ awaits an answer.
        DreqSent = "DREQ_SENT",
        /// The peer's DREQ awaits an answer.
        DreqReceived = "DREQ_RCVD",
        /// It is over, but its packets may still be on their way.
        Timewait = "TIMEWAIT",
        /// Its SIDR_REQ awaits an answer.
        SidrReqSent = "SIDR_REQ_SENT",
        /// The peer's SIDR_REQ awaits an answer.
        SidrReqReceived = "SIDR_REQ_RCVD",
    }
}

/// A connection, a listener or a SIDR exchange, from [`Cm::connection`](super::Cm::connection).
#[derive(Clone)]
pub struct Connection {
    pub(super) state: ConnectionState,
    pub(super) is_active: bool,
    /// Its id has ended, and it stays only to finish with its peer.
    pub(super) is_orphan: bool,
    pub(super) service: ServiceId,
    /// The private data of its REQ or SIDR_REQ starts with IP addresses.
    pub(super) has_ip_header: bool,
    pub(super) context: u64,
    /// The QP, if the CM moves it.
    pub(super) qp: Option<Qp>,
    pub(super) terms: Terms,
    pub(super) paths: Paths,
    pub(super) exchange: Exchange,
}

impl Connection {
    /// Not a constant, which would be kept in flash with its two empty MADs.
    #[inline(always)]
    pub(super) const fn idle() -> Self {
        Self {
            state: ConnectionState::Idle,
            is_active: false,
            is_orphan: false,
            service: ServiceId::new(0),
            has_ip_header: false,
            context: 0,
            qp: None,
            terms: Terms::new(QpType::Rc),
            paths: Paths::new(Path::NONE, None),
            exchange: Exchange::idle(),
        }
    }

    /// Where it stands.
    pub const fn state(&self) -> ConnectionState {
        self.state
    }

    /// Whether this side sent the REQ.
    pub const fn is_active_side(&self) -> bool {
        self.is_active
    }

    /// The service that was asked for, or is listened on.
    pub const fn service(&self) -> ServiceId {
        self.service
    }

    /// The type of both QPs.
    pub const fn qp_type(&self) -> QpType {
        self.terms.qp_type
    }

    /// The peer's QP, once it has said.
    pub const fn remote_qpn(&self) -> Option<Qpn> {
        self.terms.remote_qpn
    }

    /// The local port of the current path.
    pub const fn port(&self) -> u8 {
        self.paths.current.port
    }

    /// The current path, from this end. It is zeros for a listener and a received SIDR_REQ.
    pub const fn path(&self) -> &PathRecord {
        &self.paths.current.record
    }

    /// The other path that both sides have agreed to fail over to.
    pub fn alternate_path(&self) -> Option<&PathRecord> {
        self.paths
            .loaded()
            .filter(|path| !path.is_same(&self.paths.current))
            .map(|path| &path.record)
    }

    /// The alternate path of a REQ or a LAP that has not been answered.
    pub fn proposed_path(&self) -> Option<&PathRecord> {
        let is_open = self.paths.lap != LapState::Idle
            || matches!(self.state, ConnectionState::ReqSent | ConnectionState::ReqReceived);
        self.paths.proposal.as_ref().filter(|_| is_open).map(|path| &path.record)
    }

    /// For RESET to INIT, as soon as the connection exists. The peer may write, and with responder
    /// resources also read and use atomics; each region still has its own rights.
    ///
    /// # Errors
    ///
    /// It is not a connection, or has ended.
    pub fn init_attributes(&self) -> Result<QpAttributes, CmError> {
        let is_new = matches!(self.state, ConnectionState::ReqSent | ConnectionState::ReqReceived);
        self.require(is_new || self.has_rep(), "INIT is for a connection that is being made")?;
        Ok(self.terms.init(&self.paths.current))
    }

    /// For INIT to RTR, from the REP on: sent or received. It loads an alternate path.
    ///
    /// # Errors
    ///
    /// There has been no REP, or the connection has ended.
    pub fn rtr_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.has_rep(), NEEDS_REP)?;
        Ok(self.terms.rtr(&self.paths.current, self.paths.loaded()))
    }

    /// For RTR to RTS, from the REP on. It asks for REARM if there is an alternate path.
    ///
    /// # Errors
    ///
    /// As [`rtr_attributes`](Self::rtr_attributes).
    pub fn rts_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.has_rep(), NEEDS_REP)?;
        Ok(self.terms.rts(&self.paths.current, self.paths.loaded()))
    }

    /// For a QP in RTS and MIGRATED, at both ends, once an APR has loaded a path: that path, and
    /// REARM.
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`], or the connection is not established.
    pub fn rearm_attributes(&self) -> Result<QpAttributes, CmError> {
        Ok(self.reload_attributes()?.migration_state(MigrationState::Rearm))
    }

    /// The same for a QP in REARM or ARMED, which takes the path alone.
    ///
    /// # Errors
    ///
    /// As [`rearm_attributes`](Self::rearm_attributes).
    pub fn reload_attributes(&self) -> Result<QpAttributes, CmError> {
        self.require(self.is_established(), "a rearm needs an established connection")?;
        let path = self.paths.loaded().ok_or(CmError::NoAlternatePath)?;
        Ok(QpAttributes::new().alternate_path(path.for_qp()))
    }

    fn has_rep(&self) -> bool {
        use ConnectionState::{Established, RepReceived, RepSent};
        matches!(self.state, RepSent | RepReceived | Established)
    }

    pub(super) fn is_established(&self) -> bool {
        self.state == ConnectionState::Established
    }

    pub(super) fn require(&self, holds: bool, need: &'static str) -> Result<(), CmError> {
        if holds { Ok(()) } else { Err(CmError::WrongState { state: self.state, need }) }
    }

    /// The path that the open request takes; `None` if it is neither queued nor sent.
    pub(super) fn request_path(&self) -> Option<&Path> {
        let Exchange { stage, agreed, left, .. } = &self.exchange;
        let other = match (self.state, self.paths.lap) {
            // The peer may have migrated with no packet to say so, so a DREQ tries both in turn.
            (ConnectionState::DreqSent, _) if (agreed.count ^ left.count) & 1 != 0 => {
                self.paths.alternate.as_ref()
            }
            (_, LapState::Sent(Purpose::Switch)) => self.paths.proposal.as_ref(),
            _ => None,
        };
        matches!(stage, Stage::Queued | Stage::Sent).then(|| other.unwrap_or(&self.paths.current))
    }
}

const NEEDS_REP: &str = "the QP's attributes are known once the REP has been sent or received";

debug_with!(Connection, |it| state: it.state, is_active: it.is_active, service: it.service);
