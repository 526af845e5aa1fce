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
    pub(crate) address: Address,
    pub(crate) timeout: u64,
    pub(crate) context: u64,
    pub(crate) retries: u32,
    pub(crate) tid: TidPolicy,
    pub(crate) retry_on_send_error: bool,
}

/// The retry count that is never used up.
pub(crate) const UNLIMITED_RETRIES: u32 = u32::MAX;

impl SendOptions {
    /// One transmission to this address, with nothing awaited.
    pub const fn to(address: Address) -> Self {
        Self {
            address,
            timeout: 0,
            context: 0,
            retries: 0,
            tid: TidPolicy::Assign,
            retry_on_send_error: false,
        }
    }

    setters! {
        /// Awaits a response for this long after each transmission has left the hardware, so time
        /// in a queue does not count. Zero awaits nothing, and a response is then dropped. A long
        /// response need only begin in this time.
        ///
        /// A MAD that has no response, such as a CM message, is repeated in the same way until it
        /// is [cancelled](crate::Port::cancel) or its retries run out.
        timeout(timeout: Duration) => timeout = crate::time::nanos(timeout);
        /// Sends the same bytes again, up to this many times, when the timeout passes. By default
        /// there are none. The segments of a [long message](crate::Port::send_long) need none.
        retries(retries: u16) => retries = retries as u32;
        /// Sends again after every timeout, until it is answered or cancelled.
        retry_until_cancelled() => retries = UNLIMITED_RETRIES;
        /// Spends a retry when the hardware fails, flushes or refuses this send. Without this the
        /// send ends at once, whatever retries it has.
        ///
        /// The retry is made at once, or after the timeout if retries are unlimited.
        retry_on_send_error() => retry_on_send_error = true;
        /// Who writes the TID.
        tid(policy: TidPolicy) => tid = policy;
        /// A number of the caller's, given back with the response and with the end of the send.
        context(context: u64) => context = context;
    }

    /// [`Self::timeout`] without the 64-bit division that making a `Duration` takes.
    pub(crate) const fn timeout_nanos(mut self, nanos: u64) -> Self {
        self.timeout = nanos;
        self
    }
}

/// For an implementation of [`MadService`](crate::MadService).
impl SendOptions {
    /// The destination.
    pub const fn get_address(&self) -> Address {
        self.address
    }

    /// The [timeout](Self::timeout).
    pub const fn get_timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout)
    }

    /// The [retries](Self::retries); `u32::MAX` if they are unlimited.
    pub const fn get_retries(&self) -> u32 {
        self.retries
    }

    /// Whether it is to [retry on a send error](Self::retry_on_send_error).
    pub const fn get_retry_on_send_error(&self) -> bool {
        self.retry_on_send_error
    }

    /// [Who writes the TID](Self::tid).
    pub const fn get_tid(&self) -> TidPolicy {
        self.tid
    }

    /// The [context](Self::context).
    pub const fn get_context(&self) -> u64 {
        self.context
    }
}

impl From<Address> for SendOptions {
    fn from(address: Address) -> Self {
        Self::to(address)
    }
}
