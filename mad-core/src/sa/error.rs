//! Why a request is not accepted, and why one fails.

use core::fmt;

use crate::driver::DriverError;
use crate::wire::Status;
use crate::{Errno, SendFailure};

errors! {
    /// A refused call. Nothing has changed, and no event follows.
    pub enum SaError {
        NotAttached(port: u8) =>
            "the SA client is not on port {port}; an adapter's ports count from 1, and a Stack \
             needs with_sa and open";
        NoSubnetManager(port: u8) =>
            "port {port} has no subnet manager yet; ask again once it is Active";
        Full => "every SaSlot is in use; take finished requests with next_event, or give more";
        /// The port had no room for RMPP when the client was attached.
        NoRoomForTables => "a table needs RMPP; raise the port's Limits::long_bytes";
        NoJoinState => "a join needs a JoinState, such as FULL_MEMBER";
        /// The port already has that service, or a subscription that covers some of the same
        /// notices.
        AlreadyHeld => "the port already has that service, or a subscription to that notice";
        Ended => "the request has already ended or been cancelled";
        NotThatTable => "the event is not a table of that kind of record";
        TableGone => "a table can be read only from its own port, and until the client's next poll";
    }
}

impl SaError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::NotAttached(_) => Errno::ENODEV,
            Self::NoSubnetManager(_) => Errno::EAGAIN,
            Self::Full | Self::NoRoomForTables => Errno::ENOMEM,
            Self::AlreadyHeld => Errno::EBUSY,
            Self::NoJoinState | Self::Ended | Self::NotThatTable | Self::TableGone => Errno::EINVAL,
        }
    }
}

/// Why a request ended badly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SaFailure {
    /// The SA answered with this status. It is [`Status::BUSY`] only if it was so to the last.
    Refused(Status),
    /// No transmission was answered.
    TimedOut,
    /// It was cancelled, or its port was closed.
    Cancelled,
    /// The port had no subnet manager at the last attempt.
    NoSubnetManager,
    /// The send failed, or the table did not fit.
    Send(SendFailure),
    /// The port's GID or P_Key table could not be read.
    Driver(DriverError),
    /// Another member on the port has joined the group, whose values differ from those asked for.
    Conflict,
    /// A change to the port has ended the membership.
    Reset,
}

impl SaFailure {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::Refused(Status::BUSY) => Errno::EBUSY,
            Self::Refused(Status::SA_NO_RESOURCES) => Errno::ENOMEM,
            Self::Refused(Status::SA_NO_RECORDS) => Errno::ENOENT,
            Self::Refused(_) | Self::Conflict => Errno::EINVAL,
            Self::TimedOut => Errno::ETIMEDOUT,
            Self::Cancelled => Errno::EINTR,
            Self::NoSubnetManager => Errno::EAGAIN,
            Self::Send(failure) => failure.errno(),
            Self::Driver(error) => error.errno(),
            Self::Reset => Errno::ENETRESET,
        }
    }
}

impl fmt::Display for SaFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Refused(Status::SA_NO_RESOURCES) => "the SA is short of resources",
            Self::Refused(Status::SA_INVALID_REQUEST) => "the SA finds the request invalid",
            Self::Refused(Status::SA_NO_RECORDS) => "the SA has no such record",
            Self::Refused(Status::SA_TOO_MANY_RECORDS) => "several records match; ask for a table",
            Self::Refused(Status::SA_INVALID_GID) => "the SA does not know a GID of the request",
            Self::Refused(Status::SA_INSUFFICIENT_COMPONENTS) => {
                "the request gives too few fields; to create a group, give Query::keys"
            }
            Self::Refused(Status::SA_DENIED) => "the SA denies this port the request",
            Self::Refused(status) => return write!(f, "the SA answered: {status}"),
            Self::TimedOut => "the SA did not answer",
            Self::Cancelled => "the request was cancelled",
            Self::NoSubnetManager => "the port has no subnet manager",
            Self::Send(failure) => return failure.fmt(f),
            Self::Driver(error) => return error.fmt(f),
            Self::Conflict => "the port is in the group, whose values differ from those asked for",
            Self::Reset => "a change to the port has ended the membership; join again",
        })
    }
}

impl core::error::Error for SaFailure {}
