//! What the connection manager tells its user.

use core::fmt;
use core::net::SocketAddr;

use super::ip;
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

described! {
    /// What has happened. Those marked *messages only* never come for a managed connection, which
    /// answers for itself.
    pub enum CmEventKind {
        /// A REQ has come to a listener. The id is new: accept, reject or destroy it.
        Request => "a peer asks to connect";
        /// A REP has come; answer with an RTU. *Messages only.*
        Reply => "the peer accepts";
        /// The RTU or the first data has come, or a managed active side has had its REP. A managed
        /// QP is in RTS.
        Established => "established";
        /// An MRA has come, and the wait for the answer is longer.
        Delayed => "the peer asks for more time";
        /// A REJ has come, a REP has been rejected as stale, or the peer of a protected connection
        /// keeps answering LAPs that it has no such connection.
        Rejected(reason: RejectReason) => "rejected: {reason}";
        /// A REQ, REP, DREQ or SIDR_REQ was never answered.
        TimedOut => "the peer did not answer";
        /// A DREQ has come; answer with a DREP. *Messages only.*
        DisconnectRequest => "the peer asks to disconnect";
        /// A DREP has come, or a managed connection has answered a DREQ. A managed QP is in ERR.
        Disconnected => "disconnected";
        /// No packet of the connection can still be on its way, so its QP can be used again.
        TimewaitEnded => "TIMEWAIT is over";
        /// A LAP has come with a [proposed path](super::Connection::proposed_path); answer with an
        /// APR. *Messages only.*
        AlternateProposed => "the peer proposes an alternate path";
        /// Both sides have a new alternate path. A managed QP has loaded it.
        AlternateLoaded => "an alternate path is loaded";
        /// A managed QP is ARMED, and so survives the loss of its path. It comes only with
        /// [`Parameters::report_armed`](super::Parameters::report_armed).
        Armed => "the QP is armed";
        /// The peer refused the LAP. The connection goes on.
        AlternateRefused(status: AprStatus) => "the alternate path was refused: {status}";
        /// The LAP was never answered. The connection goes on.
        AlternateTimedOut => "the peer did not answer the LAP";
        /// The driver could not load a path or migrate. The connection goes on as it was.
        AlternateFailed(error: DriverError) => "the QP did not take the path: {error}";
        /// The QP has moved to another path, and has no alternate now.
        Migrated => "migrated to another path";
        /// The driver could not move a managed QP, so the connection is being ended.
        Failed(error: DriverError) => "the QP could not be moved: {error}";
        /// A managed QP has gone to ERR by itself, so the connection is being ended. Unless it was
        /// the CM's probe that went unanswered, a completion or an asynchronous event has the
        /// cause.
        QpError => "the QP has gone to ERR";
        /// A protected connection's path has other LIDs, and it cannot follow: its QP was not
        /// armed, or its peer takes no LAP. The connection is being ended.
        PathLost => "the path has other LIDs, and the connection cannot follow";
        /// A SIDR_REQ has come to a listener. The id is new: answer or destroy it.
        SidrRequest => "a peer asks for a service's QP";
        /// A SIDR_REP has come, with the service's queue pair and key, or a refusal.
        SidrReply(answer: Result<(Qpn, QKey), SidrStatus>) =>
            "the service is {}{}", if answer.is_ok() { "at QP " } else { "refused: " },
             answer.as_ref().map_or_else(|why| why as &dyn fmt::Display, |(qpn, _)| qpn);
    }
}

properties! {
    /// One event of one id.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct CmEvent {
        /// Whose it is.
        pub(super) id: CmId;
        /// What has happened.
        pub(super) kind: CmEventKind;
        /// The service that was asked for, which tells a request's listener.
        pub(super) service: ServiceId;
        /// The connection's [context](super::Parameters::context). Until it has one of its own, a
        /// request has its [listener's](super::Listen::context).
        pub(super) context: u64;
        /// A managed connection's queue pair.
        pub(super) qp: Option<Qp>;
        /// Whether the id has ended with this. Its QP is then the user's to free or use again. Each
        /// id has exactly one such event, unless the user ends it first.
        pub(super) is_last: bool;
        ..
        pub(super) has_ip_header: bool;
        pub(super) message: Option<Mad>;
    }
}

impl CmEvent {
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
