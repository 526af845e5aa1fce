//! What the connection manager tells its user.

use core::fmt;
use core::net::SocketAddr;

use super::{CmSlot, ip};
use crate::driver::DriverError;
use crate::verbs::Qp;
use crate::wire::connection::{self, AprStatus, RejectReason, SidrStatus};
use crate::wire::{Mad, QKey, Qpn, ServiceId};

/// Names a connection, a listener or a SIDR exchange. Once that has ended it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CmId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

/// What has happened. Those marked *messages only* never come for a managed connection, which
/// answers for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmEventKind {
    /// A REQ has come to a listener. The id is new: accept, reject or destroy it.
    Request,
    /// A REP has come; answer with an RTU. *Messages only.*
    Reply,
    /// The RTU or the first data has come, or a managed active side has had its REP. A managed QP
    /// is in RTS.
    Established,
    /// An MRA has come, and the wait for the answer is longer.
    Delayed,
    /// A REJ has come, or a REP has been rejected as stale.
    Rejected(RejectReason),
    /// A REQ, REP, DREQ or SIDR_REQ was never answered.
    TimedOut,
    /// A DREQ has come; answer with a DREP. *Messages only.*
    DisconnectRequest,
    /// A DREP has come, or a managed connection has answered a DREQ. A managed QP is in ERR.
    Disconnected,
    /// No packet of the connection can still be on its way, so its QP can be used again.
    TimewaitEnded,
    /// A LAP has come with a [proposed path](super::Connection::proposed_path); answer with an
    /// APR. *Messages only.*
    AlternateProposed,
    /// Both sides have a new alternate path. A managed QP has loaded it.
    AlternateLoaded,
    /// A managed QP is ARMED, and so survives the loss of its path. It comes only with
    /// [`Parameters::report_armed`](super::Parameters::report_armed).
    Armed,
    /// The peer refused the LAP. The connection goes on.
    AlternateRefused(AprStatus),
    /// The LAP was never answered. The connection goes on.
    AlternateTimedOut,
    /// The driver could not load a path or migrate. The connection goes on as it was.
    AlternateFailed(DriverError),
    /// The QP has moved to another path, and has no alternate now.
    Migrated,
    /// The driver could not move a managed QP, so the connection is being ended.
    Failed(DriverError),
    /// A managed QP has gone to ERR by itself, so the connection is being ended. Unless it was
    /// the CM's probe that went unanswered, a completion or an asynchronous event has the cause.
    QpError,
    /// A protected connection's path has other LIDs, and its QP was not armed and so cannot follow.
    /// The connection is being ended.
    PathLost,
    /// A SIDR_REQ has come to a listener. The id is new: answer or destroy it.
    SidrRequest,
    /// A SIDR_REP has come, with the service's queue pair and key, or a refusal.
    SidrReply(Result<(Qpn, QKey), SidrStatus>),
}

/// One event of one id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmEvent {
    pub(super) id: CmId,
    pub(super) kind: CmEventKind,
    pub(super) service: ServiceId,
    pub(super) context: u64,
    pub(super) qp: Option<Qp>,
    pub(super) is_last: bool,
    pub(super) has_ip_header: bool,
    pub(super) message: Option<Mad>,
}

impl CmEvent {
    /// Whose it is.
    pub const fn id(&self) -> CmId {
        self.id
    }

    /// What has happened.
    pub const fn kind(&self) -> CmEventKind {
        self.kind
    }

    /// The service that was asked for, which tells a request's listener.
    pub const fn service(&self) -> ServiceId {
        self.service
    }

    /// The connection's [context](super::Parameters::context). Until it has one of its own, a
    /// request has its [listener's](super::Listen::context).
    pub const fn context(&self) -> u64 {
        self.context
    }

    /// A managed connection's queue pair.
    pub const fn qp(&self) -> Option<Qp> {
        self.qp
    }

    /// Whether the id has ended with this. Its QP is then the user's to free or use again. Each id
    /// has exactly one such event, unless the user ends it first.
    pub const fn is_last(&self) -> bool {
        self.is_last
    }

    /// The message that caused it, for the views of [`wire::connection`](crate::wire::connection).
    pub const fn message(&self) -> Option<&Mad> {
        self.message.as_ref()
    }

    /// That message's private data, at its full length; empty if there was no message. For a
    /// request to an [IP listener](super::Listen::ip), it is what follows the addresses.
    pub fn private_data(&self) -> &[u8] {
        let data = self.message.as_ref().map(connection::private_data).unwrap_or_default();
        data.get(if self.has_ip_header { ip::HEADER_LEN } else { 0 }..).unwrap_or_default()
    }

    /// For a request to an [IP listener](super::Listen::ip), the peer's address and then the one
    /// that it asked for.
    pub fn ip_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let message = self.message.as_ref().filter(|_| self.has_ip_header)?;
        ip::read_header(connection::private_data(message), self.service)
    }
}

/// The events that wait, oldest first. Each slot lends the ring one entry.
pub(super) struct EventQueue {
    first: u32,
    len: u32,
    pub capacity: u32,
}

impl EventQueue {
    pub(super) const EMPTY: Self = Self { first: 0, len: 0, capacity: 0 };

    pub(super) fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    /// Adds an entry, for the caller to fill.
    pub(super) fn push<'a>(&mut self, slots: &'a mut [CmSlot]) -> Option<&'a mut Option<CmEvent>> {
        (!self.is_full()).then_some(())?;
        let position = self.first.wrapping_add(self.len).checked_rem(self.capacity)?;
        self.len = self.len.wrapping_add(1);
        Some(&mut slots.get_mut(position as usize)?.event)
    }

    /// Removes the oldest entry, and gives the slot that still holds it.
    pub(super) fn pop(&mut self) -> Option<u32> {
        let position = self.first;
        self.len = self.len.checked_sub(1)?;
        self.first = position.wrapping_add(1).checked_rem(self.capacity)?;
        Some(position)
    }
}

impl fmt::Display for CmEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Request => "a peer asks to connect",
            Self::Reply => "the peer accepts",
            Self::Established => "established",
            Self::Delayed => "the peer asks for more time",
            Self::Rejected(reason) => return write!(f, "rejected: {reason}"),
            Self::TimedOut => "the peer did not answer",
            Self::DisconnectRequest => "the peer asks to disconnect",
            Self::Disconnected => "disconnected",
            Self::TimewaitEnded => "TIMEWAIT is over",
            Self::AlternateProposed => "the peer proposes an alternate path",
            Self::AlternateLoaded => "an alternate path is loaded",
            Self::AlternateRefused(status) => {
                return write!(f, "the alternate path was refused: {status}");
            }
            Self::AlternateTimedOut => "the peer did not answer the LAP",
            Self::AlternateFailed(error) => {
                return write!(f, "the QP did not take the path: {error}");
            }
            Self::Armed => "the QP is armed",
            Self::QpError => "the QP has gone to ERR",
            Self::PathLost => "the path has other LIDs, and the QP was not armed to follow",
            Self::Migrated => "migrated to another path",
            Self::Failed(error) => return write!(f, "the QP could not be moved: {error}"),
            Self::SidrRequest => "a peer asks for a service's QP",
            Self::SidrReply(Ok((qpn, _))) => return write!(f, "the service is at QP {qpn}"),
            Self::SidrReply(Err(status)) => return write!(f, "the service is refused: {status}"),
        })
    }
}
