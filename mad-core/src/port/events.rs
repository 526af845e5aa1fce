//! What a port tells an agent.

use core::fmt;

use super::SendId;
use crate::driver::{CompletionStatus, Incoming, PortEvent};
use crate::wire::Mad;
use crate::{Address, Errno};

/// One entry of an agent's queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "there is no heap to box a MAD in")]
pub enum Event {
    /// A request that the agent has claimed, or the response to one of its own. A response comes
    /// before the [`SendDone`] of its request.
    Received(Received),
    /// The end of a send. Every accepted send gets exactly one, not always in the order of sending.
    SendDone(SendDone),
    /// The port changed. [`Port::attributes`](crate::Port::attributes) already shows it.
    Port(PortEvent),
    /// The agent's QP failed or came back.
    Qp(QpEvent),
    /// The last event of an unregistered agent. Its id is now stale.
    Closed,
}

/// A change to a QP that an ordinary send error does not explain. Those are mended in silence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpEvent {
    /// It is being rebuilt. What was in the hardware is flushed, new sends wait, and MADs that
    /// arrive meanwhile are lost.
    Failed,
    /// It works again.
    Rebuilt,
    /// It has been given up. Sends fail until [`Port::rebuild`](crate::Port::rebuild) succeeds.
    Lost,
}

/// A MAD for an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    pub(super) incoming: Incoming,
    pub(super) request: Option<(SendId, u64)>,
}

impl Received {
    /// The MAD.
    pub const fn mad(&self) -> &Mad {
        self.incoming.mad()
    }

    /// Who sent it, which is also where a reply goes.
    pub const fn source(&self) -> Address {
        self.incoming.source()
    }

    /// The physical port at which it arrived.
    pub const fn arrival_port(&self) -> u8 {
        self.incoming.arrival_port()
    }

    /// The send that it answers; `None` if it is a request.
    pub fn request(&self) -> Option<SendId> {
        self.request.map(|(id, _)| id)
    }

    /// The [context](crate::SendOptions::context) of the send that it answers.
    pub fn context(&self) -> Option<u64> {
        self.request.map(|(_, context)| context)
    }
}

/// The end of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendDone {
    pub(super) id: SendId,
    pub(super) context: u64,
    pub(super) tid: u64,
    pub(super) retries: u32,
    pub(super) result: Result<(), SendFailure>,
}

impl SendDone {
    /// What [`Port::send`](crate::Port::send) returned.
    pub const fn id(&self) -> SendId {
        self.id
    }

    /// Its [context](crate::SendOptions::context).
    pub const fn context(&self) -> u64 {
        self.context
    }

    /// The TID that it carried.
    pub const fn tid(&self) -> u64 {
        self.tid
    }

    /// The retries that it spent.
    pub const fn retries(&self) -> u32 {
        self.retries
    }

    /// `Ok` if it was answered or, with nothing awaited, if it left.
    ///
    /// # Errors
    ///
    /// Why not.
    pub const fn result(&self) -> Result<(), SendFailure> {
        self.result
    }
}

/// Why a send failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendFailure {
    /// No response came to any transmission.
    TimedOut,
    /// It was cancelled, its agent was unregistered, or its port was closed.
    Cancelled,
    /// The hardware failed it.
    #[non_exhaustive]
    Hardware {
        /// The completion's status.
        status: CompletionStatus,
        /// The device's own code.
        vendor_code: u32,
    },
    /// The driver refused to post it.
    Refused,
    /// It was in the hardware when its QP failed, and may or may not have left.
    Flushed,
    /// Its QP has been given up.
    QpLost,
}

impl SendFailure {
    /// The status with which Linux's MAD layer reports the same end.
    pub const fn status(&self) -> CompletionStatus {
        match self {
            Self::TimedOut => CompletionStatus::RESPONSE_TIMEOUT,
            Self::Cancelled | Self::Flushed | Self::QpLost => CompletionStatus::FLUSHED,
            Self::Hardware { status, .. } => *status,
            Self::Refused => CompletionStatus::LOCAL_QP_OPERATION_ERROR,
        }
    }

    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::TimedOut => Errno::ETIMEDOUT,
            Self::Cancelled => Errno::ECANCELED,
            Self::Hardware { .. } | Self::Refused | Self::Flushed => Errno::EIO,
            Self::QpLost => Errno::ENETDOWN,
        }
    }
}

impl fmt::Display for SendFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("no response came before the last timeout"),
            Self::Cancelled => f.write_str("the send was cancelled"),
            Self::Hardware { status, vendor_code } => {
                write!(f, "the hardware failed the send: {status}, vendor code {vendor_code:#x}")
            }
            Self::Refused => {
                f.write_str("the driver refused the send; see Port::last_driver_error")
            }
            Self::Flushed => f.write_str("the send was flushed when its QP failed"),
            Self::QpLost => f.write_str("the QP failed and could not be rebuilt"),
        }
    }
}

impl core::error::Error for SendFailure {}
