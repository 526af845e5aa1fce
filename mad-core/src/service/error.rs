//! Why a port refuses a call.

use core::fmt;

use super::RegistrationError;
use crate::directed::RouteError;
use crate::driver::{DriverError, Interface};
use crate::wire::Class;
use crate::{Errno, LinkLayer};

errors! {
    /// A refused call. Nothing has changed, and no event follows.
    pub enum Error {
        #[non_exhaustive]
        ArenaTooSmall {
            /// The bytes needed.
            needed: usize,
            /// The bytes given.
            given: usize,
        } =>
            "the arena has {given} bytes and these limits need {needed}; size it with \
             Limits::arena_len";
        /// [`Port::grow`](crate::Port::grow) was asked to lower a limit.
        CannotShrink => "a running port's limits cannot be lowered; combine them with Limits::max";
        /// The driver refused.
        Driver(error: DriverError) => "{error}";
        /// The registration is malformed, or clashes with another.
        Registration(error: RegistrationError) => "{error}";
        StaleAgent => "the agent has been unregistered, or belongs to another port";
        SendEnded => "the send has already ended, been answered or been cancelled";
        TooManySends =>
            "every place for a send is in use; take finished sends with next_event, or raise \
             Limits::sends";
        /// The MAD's class travels on the other QP than its agent's.
        WrongInterface(class: Class) =>
            "class {class} travels on {}; send it through an agent registered there",
             Interface::of(class);
        DuplicateTid(tid: u64) =>
            "a send of this class with TID {tid:#x} is still open; use another TID, or leave it to \
             the port";
        /// The send awaits nothing, so it has no timeout to change.
        NoTimeout => "the send was made without a timeout, so awaits nothing";
        RetriesWithoutTimeout =>
            "retries need SendOptions::timeout; without it no response is awaited";
        BadAddress =>
            "the address has LID 0, as before the subnet is up, or the wrong QP; SMPs go to \
             Address::smi and other MADs to Address::gsi";
        /// The address is not of the port's link layer, which is this one.
        WrongLinkLayer(layer: LinkLayer) =>
            "the port is on {layer:?}; use Route::{}",
             if layer == LinkLayer::Ethernet { "ethernet" } else { "to" };
        /// The directed route cannot start here.
        Route(error: RouteError) => "{error}";
        QpLost(interface: Interface) =>
            "{interface} failed and could not be rebuilt; see Port::last_driver_error, and try \
             again with Port::rebuild";
        AgentHasNoRmpp => "a long message needs an agent registered with Registration::rmpp";
        /// The message's class has no RMPP.
        ClassHasNoRmpp(class: Class) =>
            "{}; a long message starts with its MAD header",
             RegistrationError::ClassHasNoRmpp(class);
        MessageTooShort(len: usize) =>
            "a long message of this class starts with {len} bytes of headers";
        #[non_exhaustive]
        NoRoomForMessage {
            /// The message's bytes of data.
            needed: usize,
            /// The bytes that would fit now.
            free: usize,
        } =>
            "the message has {needed} bytes of data and there is room for {free}; wait for other \
             transfers to end, or raise Limits::long_bytes";
        MessageGone => "a long message can be read only until its agent's next call of next_event";
    }
    from Driver(DriverError), Registration(RegistrationError)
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
