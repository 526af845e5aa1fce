//! What agents, the SA client and the CM need of a MAD layer.

mod error;
mod events;
mod options;
mod registration;

pub use error::{Error, StorageError};
pub use events::{Event, QpEvent, Received, Refusal, SendDone, SendFailure};
pub(crate) use options::UNLIMITED_RETRIES;
pub use options::{SendOptions, TidPolicy};
pub(crate) use registration::{MAX_OUIS, MethodMask, Service};
pub use registration::{Registration, RegistrationError, RmppMode};

use crate::Address;
use crate::driver::PortAttributes;
use crate::wire::field::copy_prefix;
use crate::wire::{Mad, Status};

macro_rules! id {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            pub(crate) index: u32,
            pub(crate) generation: u32,
        }

        impl $name {
            /// For an implementation of [`MadService`], which gives the number its meaning.
            pub const fn new(id: u64) -> Self {
                Self { index: id as u32, generation: (id >> 32) as u32 }
            }

            /// The number.
            pub const fn get(self) -> u64 {
                (self.generation as u64) << 32 | self.index as u64
            }
        }
    };
}

id! {
    /// Names a registered agent. After its [`Event::Closed`] it names nothing, for good.
    AgentId
}

id! {
    /// Names an accepted send. After its [`SendDone`] it names nothing, for good.
    SendId
}

/// The MAD layer of one port: a [`Port`](crate::Port), or another that does the same work, such as
/// an operating system's.
///
/// The layer matches responses to requests, runs timeouts, retries and RMPP, and moves the hop
/// pointer of a directed route. It may replace the upper half of a request's TID, so an agent finds
/// its requests by [`Received::context`]. Whoever owns the layer polls it; no call here waits.
///
/// ```
/// use mad_core::{AgentId, Event, MadService, wire::Status};
///
/// /// Runs on any layer.
/// fn echo(port: &mut dyn MadService, agent: AgentId) {
///     while let Some(event) = port.next_event(agent) {
///         if let Event::Received(request) = event {
///             port.send_unsignaled(agent, &request.mad().response(Status::OK), request.source());
///         }
///     }
/// }
/// ```
pub trait MadService {
    /// The port's number.
    fn number(&self) -> u8;

    /// Its state and addresses, as of the last [`Event::Port`].
    fn attributes(&self) -> PortAttributes;

    /// What the layer has room for, of which a service takes a part.
    fn capacity(&self) -> Capacity {
        Capacity::DEFAULT
    }

    /// Adds an agent.
    ///
    /// # Errors
    ///
    /// [`Error::Registration`]. A refused agent holds nothing, not even its other methods.
    fn register(&mut self, registration: Registration) -> Result<AgentId, Error>;

    /// Removes an agent without waiting. Its methods are free at once, its sends are cancelled
    /// and the requests that wait for it are dropped.
    ///
    /// Go on taking its events until [`Event::Closed`], which comes when the hardware has let go
    /// of its last send and which frees its place.
    ///
    /// # Errors
    ///
    /// [`Error::StaleAgent`].
    fn unregister(&mut self, agent: AgentId) -> Result<(), Error>;

    /// Sends a copy of a MAD. It ends with exactly one [`Event::SendDone`].
    ///
    /// To reply, send [`Mad::response`] to [`Received::source`]. A MAD of a vendor's class that has
    /// no OUI gets its agent's. If the layer runs RMPP for the agent, a MAD with RMPP active is a
    /// [long message](Self::send_long) of one segment.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error>;

    /// Sends a copy of a long message as an RMPP transfer.
    ///
    /// The message has the MAD, RMPP and class headers once, as [`Mad::headers`] gives them, and
    /// then all the data. The layer fills in the RMPP header, and sends lost segments again. With a
    /// timeout, a request then awaits its response; any other message ends with its last ACK.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    fn send_long(
        &mut self,
        agent: AgentId,
        message: &[u8],
        options: SendOptions,
    ) -> Result<SendId, Error> {
        let mut headers = Mad::ZERO;
        copy_prefix(headers.as_bytes_mut(), message);
        let len = headers.class().rmpp_header_len().unwrap_or(0);
        let data = message.get(len..).ok_or(Error::MessageTooShort(len))?;
        self.send_vectored(agent, &headers, &[data], options)
    }

    /// [`send_long`](Self::send_long) for a message in parts: the [headers](Mad::headers) of this
    /// MAD, and then each slice.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    fn send_vectored(
        &mut self,
        agent: AgentId,
        headers: &Mad,
        data: &[&[u8]],
        options: SendOptions,
    ) -> Result<SendId, Error>;

    /// Answers a request with a long message: the request's headers with status 0, and then each
    /// slice. They are copied once, into the layer's own room.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    fn reply_long(
        &mut self,
        agent: AgentId,
        request: &Received,
        data: &[&[u8]],
    ) -> Result<SendId, Error> {
        self.send_vectored(
            agent,
            &request.mad().response(Status::OK),
            data,
            request.source().into(),
        )
    }

    /// Sends a reply once, with no event to follow. It takes none of the room for agents' sends; if
    /// it cannot be sent, it is lost as on the wire.
    fn send_unsignaled(&mut self, agent: AgentId, reply: &Mad, to: Address);

    /// Ends a send with [`SendFailure::Cancelled`], once the hardware has let go of it. One that
    /// is still queued is never transmitted, and a later response is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::SendEnded`].
    fn cancel(&mut self, send: SendId) -> Result<(), Error>;

    /// The agent's oldest event; `None` if it has none or its id is stale. Port and QP events go
    /// ahead of MADs.
    fn next_event(&mut self, agent: AgentId) -> Option<Event>;

    /// Copies from `offset` of a received message, long or not, and says how many bytes.
    ///
    /// A long message lasts until its agent's next call of [`next_event`](Self::next_event). It
    /// can be read in pieces at no extra cost, if they are in order.
    ///
    /// # Errors
    ///
    /// [`Error::MessageGone`].
    fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error>;
}

static_assertions::assert_obj_safe!(MadService);

properties! {
    /// What a [`MadService`] has room for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capacity {
        /// The sends that can be open at once.
        sends, with_sends: usize = 256;
        /// The received requests that can wait for their agents.
        receives, with_receives: usize = 512;
        /// The MADs that can arrive between two polls.
        receive_depth, with_receive_depth: usize = 512;
    }
}

impl Capacity {
    /// 256 sends, and 512 of each of the others.
    pub const DEFAULT: Self = Self::initial();
}
