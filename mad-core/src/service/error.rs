//! Why a port refuses a call.

use core::fmt;

use super::RegistrationError;
use crate::directed::RouteError;
use crate::driver::{DriverError, Interface};
use crate::wire::Class;
use crate::{Errno, LinkLayer};

/// A refused call. Nothing has changed, and no event follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The storage is shorter than [`Limits::arena_len`](crate::Limits::arena_len).
    #[non_exhaustive]
    ArenaTooSmall {
        /// The bytes needed.
        needed: usize,
        /// The bytes given.
        given: usize,
    },
    /// [`Port::grow`](crate::Port::grow) was asked to lower a limit.
    CannotShrink,
    /// The driver refused.
    Driver(DriverError),
    /// The registration is malformed, or clashes with another.
    Registration(RegistrationError),
    /// The agent has been unregistered, or belongs to another port.
    StaleAgent,
    /// The send has ended, or has been answered or cancelled.
    SendEnded,
    /// Every place for a send is in use.
    TooManySends,
    /// The MAD's class travels on the other QP than its agent's.
    WrongInterface(Class),
    /// A request or an RMPP transfer with this TID and class is still open.
    DuplicateTid(u64),
    /// The send awaits nothing, so it has no timeout to change.
    NoTimeout,
    /// The send has retries, and nothing that could ever spend one.
    RetriesWithoutTimeout,
    /// No port could receive a request at this address: it has LID 0, or the other interface's QP.
    BadAddress,
    /// The address is not of the port's link layer, which is this one.
    WrongLinkLayer(LinkLayer),
    /// The directed route cannot start here.
    Route(RouteError),
    /// The QP failed and has been given up.
    QpLost(Interface),
    /// The agent was not registered for the port to run RMPP.
    AgentHasNoRmpp,
    /// The message's class has no RMPP.
    ClassHasNoRmpp(Class),
    /// The message is shorter than its class's headers, which take this many bytes.
    MessageTooShort(usize),
    /// Too little of [`Limits::long_bytes`](crate::Limits::long_bytes) is free.
    #[non_exhaustive]
    NoRoomForMessage {
        /// The message's bytes of data.
        needed: usize,
        /// The bytes that would fit now.
        free: usize,
    },
    /// The long message has been freed, because its agent has taken another event.
    MessageGone,
}

impl Error {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::ArenaTooSmall { .. } => Errno::ENOMEM,
            Self::Driver(error) => error.errno(),
            Self::Registration(error) => error.errno(),
            Self::TooManySends | Self::NoRoomForMessage { .. } => Errno::ENOBUFS,
            Self::QpLost(_) => Errno::ENETDOWN,
            _ => Errno::EINVAL,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ArenaTooSmall { needed, given } => write!(
                f,
                "the arena has {given} bytes and these limits need {needed}; size it with \
                 Limits::arena_len"
            ),
            Self::CannotShrink => f.write_str(
                "a running port's limits cannot be lowered; combine them with Limits::max",
            ),
            Self::Driver(error) => error.fmt(f),
            Self::Registration(error) => error.fmt(f),
            Self::StaleAgent => {
                f.write_str("the agent has been unregistered, or belongs to another port")
            }
            Self::SendEnded => {
                f.write_str("the send has already ended, been answered or been cancelled")
            }
            Self::TooManySends => f.write_str(
                "every place for a send is in use; take finished sends with next_event, or raise \
                 Limits::sends",
            ),
            Self::WrongInterface(class) => write!(
                f,
                "class {class} travels on {}; send it through an agent registered there",
                Interface::of(*class)
            ),
            Self::DuplicateTid(tid) => write!(
                f,
                "a send of this class with TID {tid:#x} is still open; use another TID, or \
                 leave it to the port"
            ),
            Self::NoTimeout => {
                f.write_str("the send was made without a timeout, so awaits nothing")
            }
            Self::RetriesWithoutTimeout => {
                f.write_str("retries need SendOptions::timeout; without it no response is awaited")
            }
            Self::BadAddress => f.write_str(
                "the address has LID 0, as before the subnet is up, or the wrong QP; SMPs go to \
                 Address::smi and other MADs to Address::gsi",
            ),
            Self::WrongLinkLayer(LinkLayer::Ethernet) => {
                f.write_str("the port is on Ethernet; use Route::ethernet")
            }
            Self::WrongLinkLayer(_) => f.write_str("the port is on InfiniBand; use Route::to"),
            Self::Route(error) => error.fmt(f),
            Self::AgentHasNoRmpp => {
                f.write_str("a long message needs an agent registered with Registration::rmpp")
            }
            Self::ClassHasNoRmpp(class) => {
                let cause = RegistrationError::ClassHasNoRmpp(*class);
                write!(f, "{cause}; a long message starts with its MAD header")
            }
            Self::MessageTooShort(len) => {
                write!(f, "a long message of this class starts with {len} bytes of headers")
            }
            Self::NoRoomForMessage { needed, free } => write!(
                f,
                "the message has {needed} bytes of data and there is room for {free}; wait for other \
                 transfers to end, or raise Limits::long_bytes"
            ),
            Self::MessageGone => f.write_str(
                "a long message can be read only until its agent's next call of next_event",
            ),
            Self::QpLost(interface) => write!(
                f,
                "{interface} failed and could not be rebuilt; see Port::last_driver_error, and try \
                 again with Port::rebuild"
            ),
        }
    }
}

impl core::error::Error for Error {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<RegistrationError> for Error {
    fn from(error: RegistrationError) -> Self {
        Self::Registration(error)
    }
}

/// An [`Error`] from a call that took storage, with the storage given back.
pub struct StorageError<S> {
    pub(crate) error: Error,
    pub(crate) storage: S,
}

impl<S> StorageError<S> {
    /// What went wrong.
    pub const fn error(&self) -> Error {
        self.error
    }

    /// The storage, to use again.
    pub fn into_storage(self) -> S {
        self.storage
    }
}

impl<S> fmt::Debug for StorageError<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<S> fmt::Display for StorageError<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<S> core::error::Error for StorageError<S> {}

impl<S> From<StorageError<S>> for Error {
    fn from(error: StorageError<S>) -> Self {
        error.error
    }
}
