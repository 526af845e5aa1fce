//! One connection's record.
//!
//! Its methods, which are spread over the other files by subject, do no I/O. They leave in it
//! what is to be sent, done to the QP or waited for, and the engine acts on that.

use core::fmt;

use super::CmError;
use super::path::{Path, millis};
use super::protection::Protection;
use super::queue_pair::Steps;
use crate::qp::{Psn, QpType, RetryCount, RnrRetryCount, RnrTimer};
use crate::verbs::Qp;
use crate::wire::{Guid, Mad, PathRecord, Qpn, ServiceId};
use crate::{Address, Instant};

/// Where a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnectionState {
    /// It has ended, and its last event waits to be taken.
    Idle,
    /// It is a listener.
    Listening,
    /// Its REQ awaits an answer.
    ReqSent,
    /// The peer's REQ awaits an answer.
    ReqReceived,
    /// Its REP awaits the RTU.
    RepSent,
    /// The peer's REP awaits the RTU.
    RepReceived,
    /// It carries data.
    Established,
    /// Its DREQ awaits an answer.
    DreqSent,
    /// The peer's DREQ awaits an answer.
    DreqReceived,
    /// It is over, but its packets may still be on their way.
    Timewait,
    /// Its SIDR_REQ awaits an answer.
    SidrReqSent,
    /// The peer's SIDR_REQ awaits an answer.
    SidrReqReceived,
}

impl fmt::Display for ConnectionState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Idle => "IDLE",
            Self::Listening => "LISTEN",
            Self::ReqSent => "REQ_SENT",
            Self::ReqReceived => "REQ_RCVD",
            Self::RepSent => "REP_SENT",
            Self::RepReceived => "REP_RCVD",
            Self::Established => "ESTABLISHED",
            Self::DreqSent => "DREQ_SENT",
            Self::DreqReceived => "DREQ_RCVD",
            Self::Timewait => "TIMEWAIT",
            Self::SidrReqSent => "SIDR_REQ_SENT",
            Self::SidrReqReceived => "SIDR_REQ_RCVD",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LapState {
    Idle,
    Sent,
    Received,
}

/// How far a request has come: a REQ, DREQ, LAP or SIDR_REQ, or a question to the SA.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    None,
    Queued,
    /// It counts against its port's limit.
    Sent,
    /// An MRA has come, so the peer has it.
    Acknowledged,
}

/// What the two sides have agreed for this end's QP.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub qp_type: QpType,
    pub local_qpn: Option<Qpn>,
    pub remote_qpn: Option<Qpn>,
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub initiator_depth: u8,
    pub responder_resources: u8,
    pub retry_count: RetryCount,
    pub rnr_retry_count: RnrRetryCount,
    pub min_rnr_timer: RnrTimer,
    pub own_ack_delay: u8,
    pub peer_ack_delay: u8,
}

/// A connection, a listener or a SIDR exchange, from [`Cm::connection`](super::Cm::connection).
#[derive(Clone)]
pub struct Connection {
    pub(super) state: ConnectionState,
    pub(super) is_active: bool,
    /// Its user has let go of it, and it stays only to finish with its peer.
    pub(super) is_orphan: bool,
    pub(super) service: ServiceId,
    pub(super) context: u64,
    pub(super) local_id: u32,
    pub(super) remote_id: u32,
    pub(super) own_node: Guid,
    pub(super) remote_node: Guid,
    pub(super) terms: Terms,
    pub(super) qp: Option<Qp>,
    pub(super) steps: Steps,

    pub(super) path: Path,
    /// Until it is loaded, only the ports between which to look for one.
    pub(super) alternate: Option<Path>,
    pub(super) is_alternate_loaded: bool,
    /// The path of an open LAP, or the alternate of an unanswered REQ.
    pub(super) proposal: Option<Path>,
    pub(super) lap: LapState,
    pub(super) protection: Protection,

    /// The wait for an answer, in milliseconds, and the retries, as the REQ set them.
    pub(super) timeout: u32,
    pub(super) response_timeout: u8,
    pub(super) max_retries: u8,
    /// The same for the message that is open.
    pub(super) wait: u32,
    pub(super) retries_left: u8,
    pub(super) has_had_mra: bool,
    pub(super) deadline: Option<Instant>,

    /// The requests begun, which numbers their TIDs.
    pub(super) serial: u32,
    pub(super) progress: Progress,
    pub(super) request: Mad,
    /// The TID of the peer's message that is being answered, and where that came from.
    pub(super) their_tid: u64,
    pub(super) reply_port: u8,
    pub(super) reply_to: Address,
    pub(super) owes_reply: bool,
    /// It is kept, as a repeated message draws it again.
    pub(super) reply: Mad,
}

impl Connection {
    pub(super) const IDLE: Self = Self {
        state: ConnectionState::Idle,
        is_active: false,
        is_orphan: false,
        service: ServiceId::new(0),
        context: 0,
        local_id: 0,
        remote_id: 0,
        own_node: Guid::new(0),
        remote_node: Guid::new(0),
        terms: Terms {
            qp_type: QpType::Rc,
            local_qpn: None,
            remote_qpn: None,
            send_psn: Psn::new(0),
            receive_psn: Psn::new(0),
            initiator_depth: 0,
            responder_resources: 0,
            retry_count: RetryCount::new(0),
            rnr_retry_count: RnrRetryCount::new(0),
            min_rnr_timer: RnrTimer::new(0),
            own_ack_delay: 0,
            peer_ack_delay: 0,
        },
        qp: None,
        steps: Steps::NONE,
        path: Path::NONE,
        alternate: None,
        is_alternate_loaded: false,
        proposal: None,
        lap: LapState::Idle,
        protection: Protection::OFF,
        timeout: 0,
        response_timeout: 0,
        max_retries: 0,
        wait: 0,
        retries_left: 0,
        has_had_mra: false,
        deadline: None,
        serial: 0,
        progress: Progress::None,
        request: Mad::ZERO,
        their_tid: 0,
        reply_port: 0,
        reply_to: Address::DIRECTED,
        owes_reply: false,
        reply: Mad::ZERO,
    };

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
        self.path.port
    }

    /// The current path, from this end. It is zeros for a listener and a received SIDR_REQ.
    pub const fn path(&self) -> &PathRecord {
        &self.path.record
    }

    /// The path that both sides have agreed to fail over to.
    pub fn alternate_path(&self) -> Option<&PathRecord> {
        self.loaded_alternate().map(|path| &path.record)
    }

    /// The alternate path of a REQ or a LAP that has not been answered.
    pub fn proposed_path(&self) -> Option<&PathRecord> {
        let is_open = self.lap != LapState::Idle
            || matches!(self.state, ConnectionState::ReqSent | ConnectionState::ReqReceived);
        self.proposal.as_ref().filter(|_| is_open).map(|path| &path.record)
    }

    pub(super) fn loaded_alternate(&self) -> Option<&Path> {
        self.alternate.as_ref().filter(|_| self.is_alternate_loaded)
    }

    pub(super) fn require(&self, holds: bool, need: &'static str) -> Result<(), CmError> {
        if holds { Ok(()) } else { Err(CmError::WrongState { state: self.state, need }) }
    }

    /// The TID of a new request. Each is higher than the last, so a late LAP can be told.
    pub(super) fn next_tid(&mut self) -> u64 {
        self.serial = self.serial.wrapping_add(1);
        self.own_tid()
    }

    pub(super) fn own_tid(&self) -> u64 {
        u64::from(self.local_id) << 32 | u64::from(self.serial)
    }

    /// Starts afresh the wait for the answer to a message that is about to be sent.
    pub(super) fn expect_answer(&mut self) {
        self.stop_waiting();
        (self.wait, self.retries_left, self.has_had_mra) = (self.timeout, self.max_retries, false);
    }

    /// Has what is in [`Self::request`] sent until it is answered.
    pub(super) fn begin_request(&mut self) {
        self.expect_answer();
        self.progress = Progress::Queued;
    }

    pub(super) fn stop_waiting(&mut self) {
        (self.progress, self.deadline) = (Progress::None, None);
    }

    pub(super) fn wait_from(&mut self, now: Instant, milliseconds: u32) {
        self.deadline = Some(now.plus_nanos(u64::from(milliseconds).saturating_mul(1_000_000)));
    }

    /// Takes the times of the active side from its request.
    pub(super) fn set_patience(&mut self, response_timeout: u8, max_retries: u8) {
        let there_and_back = millis(self.path.record.packet_life()).saturating_mul(2);
        self.timeout = there_and_back.saturating_add(millis(response_timeout));
        (self.response_timeout, self.max_retries) = (response_timeout, max_retries);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("state", &self.state)
            .field("is_active", &self.is_active)
            .field("service", &self.service)
            .finish_non_exhaustive()
    }
}
