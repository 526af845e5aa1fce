//! How one MAD is to be sent.

use core::time::Duration;

use crate::Address;

/// Who writes the transaction id of a request. A response always keeps its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TidPolicy {
    /// The port writes all of it, and it is unique.
    #[default]
    Assign,
    /// The MAD's low 32 bits stay and the port puts the agent's id above them, as libibumad does.
    KeepLowHalf,
    /// The MAD's TID stays whole, as the connection manager needs.
    Keep,
}

/// The destination of a send, and what to do if no answer comes.
///
/// An [`Address`] converts to the options of a send that awaits nothing, such as a reply.
///
/// ```
/// use core::time::Duration;
/// use mad_core::{Address, SendOptions};
///
/// let options = SendOptions::to(Address::DIRECTED)
///     .timeout(Duration::from_millis(100))
///     .retries(3)
///     .retry_on_send_error();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendOptions {
    pub(super) address: Address,
    pub(super) timeout: u64,
    pub(crate) context: u64,
    pub(super) retries: u32,
    pub(super) has_retries: bool,
    pub(super) tid: TidPolicy,
    pub(super) retry_on_send_error: bool,
}

/// The retry count that is never used up.
pub(super) const UNLIMITED_RETRIES: u32 = u32::MAX;

impl SendOptions {
    /// One transmission to this address, with nothing awaited.
    pub const fn to(address: Address) -> Self {
        Self {
            address,
            timeout: 0,
            context: 0,
            retries: 0,
            has_retries: false,
            tid: TidPolicy::Assign,
            retry_on_send_error: false,
        }
    }

    /// Awaits a response for this long after each transmission has left the hardware, so time in
    /// a queue does not count. Zero awaits nothing, and a response is then dropped.
    ///
    /// A MAD that has no response, such as a CM message, is repeated in the same way until it is
    /// [cancelled](crate::Port::cancel) or its retries run out.
    #[must_use]
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = crate::time::nanos(timeout);
        self
    }

    /// [`Self::timeout`] without the 64-bit division that making a `Duration` takes.
    pub(crate) const fn timeout_nanos(mut self, nanos: u64) -> Self {
        self.timeout = nanos;
        self
    }

    /// Sends the same bytes again, up to this many times, when the timeout passes. By default a
    /// MAD has no retries, and a [long message](crate::Port::send_long) has 3.
    #[must_use]
    pub const fn retries(mut self, retries: u16) -> Self {
        (self.retries, self.has_retries) = (retries as u32, true);
        self
    }

    /// Sends again after every timeout, until it is answered or cancelled.
    #[must_use]
    pub const fn retry_until_cancelled(mut self) -> Self {
        (self.retries, self.has_retries) = (UNLIMITED_RETRIES, true);
        self
    }

    /// Spends a retry when the hardware fails, flushes or refuses this send. Without this the send
    /// ends at once, whatever retries it has.
    ///
    /// The retry is made at once, or after the timeout if retries are unlimited.
    #[must_use]
    pub const fn retry_on_send_error(mut self) -> Self {
        self.retry_on_send_error = true;
        self
    }

    /// Who writes the TID.
    #[must_use]
    pub const fn tid(mut self, policy: TidPolicy) -> Self {
        self.tid = policy;
        self
    }

    /// A number of the caller's, given back with the response and with the end of the send.
    #[must_use]
    pub const fn context(mut self, context: u64) -> Self {
        self.context = context;
        self
    }
}

impl From<Address> for SendOptions {
    fn from(address: Address) -> Self {
        Self::to(address)
    }
}
