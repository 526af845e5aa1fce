//! What a port tells an agent.

use super::SendId;
use crate::driver::{CompletionStatus, Incoming, PortEvent};
use crate::wire::{Mad, RmppStatus};
use crate::{Address, Errno};

/// One entry of an agent's queue.
///
/// ```
/// # use mad_core::{wire::Status, *};
/// fn serve(port: &mut Port<impl Storage>, agent: AgentId) -> Result<(), Error> {
///     while let Some(event) = port.next_event(agent) {
///         match event {
///             Event::Received(request) if request.request().is_none() => {
///                 port.send(agent, &request.mad().response(Status::OK), request.source())?;
///             }
///             Event::SendDone(done) => done.result().unwrap_or_else(|why| println!("{why}")),
///             _ => {}
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A request that the agent has claimed, or the response to one of its own. A response comes
    /// before the [`SendDone`] of its request.
    Received(Received),
    /// The end of a send. Every accepted send gets exactly one, not always in the order of sending.
    SendDone(SendDone),
    /// A request came as an RMPP transfer that did not fit, or to an agent without RMPP. Its sender
    /// was told to stop.
    Refused(Refusal),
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

properties! {
    /// A MAD for an agent.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Received {
        /// Who sent it, which is also where a reply goes.
        pub(crate) source: Address;
        /// The physical port at which it arrived.
        pub(crate) arrival_port: u8;
        ..
        // Not an `Incoming`: a MAD and an address are quicker to copy than the two as one.
        pub(crate) mad: Mad;
        pub(crate) request: Option<(SendId, u64)>;
        pub(crate) message: Option<(u64, u32)>;
    }
}

impl Received {
    /// For an implementation of [`MadService`](crate::MadService): a request of one MAD.
    pub const fn new(incoming: Incoming) -> Self {
        let Incoming { mad, source, arrival_port } = incoming;
        Self { mad, source, arrival_port, request: None, message: None }
    }

    setters! {
        /// Makes it the response to the send with this id and context.
        answering(request: SendId, context: u64) => request = Some((request, context));
        /// Makes it the start of a long message of `len` bytes, which its service knows by `id`.
        with_message(id: u64, len: u32) => message = Some((id, len));
    }

    /// The id that [`with_message`](Self::with_message) gave.
    pub fn message_id(&self) -> Option<u64> {
        self.message.map(|(id, _)| id)
    }

    /// The MAD; of a long message, its first segment.
    pub const fn mad(&self) -> &Mad {
        &self.mad
    }

    /// The bytes that [`Port::read_message`](crate::Port::read_message) has: of a long message its
    /// headers once and all its data, and otherwise those of the MAD.
    pub fn message_len(&self) -> usize {
        self.message.map_or(Mad::LEN, |(_, len)| len as usize)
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

/// An RMPP transfer that could not be taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub(crate) Incoming);

impl Refusal {
    /// The segment at which it was stopped. It has the message's headers.
    pub const fn segment(&self) -> &Mad {
        self.0.mad()
    }

    /// Who sent it.
    pub const fn source(&self) -> Address {
        self.0.source()
    }
}

properties! {
    /// The end of a send.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SendDone {
        /// What [`Port::send`](crate::Port::send) returned.
        pub(crate) id: SendId;
        /// Its [context](crate::SendOptions::context).
        pub(crate) context: u64;
        /// The TID that it carried.
        pub(crate) tid: u64;
        /// The retries that it spent. Segments that were sent again do not count.
        pub(crate) retries: u32;
        /// `Ok` if it was answered or, with nothing awaited, if it left. A long message with the
        /// method Send is `Ok` once it has been delivered, answered or not.
        ///
        /// # Errors
        ///
        /// Why not.
        pub(crate) result: Result<(), SendFailure>;
    }
}

impl SendDone {
    /// For an implementation of [`MadService`](crate::MadService).
    pub const fn new(
        id: SendId,
        context: u64,
        tid: u64,
        retries: u32,
        result: Result<(), SendFailure>,
    ) -> Self {
        Self { id, context, tid, retries, result }
    }
}

errors! {
    /// Why a send failed.
    pub enum SendFailure {
        TimedOut => "no response came before the last timeout";
        /// It was cancelled, its agent was unregistered, or its port was closed.
        Cancelled => "the send was cancelled";
        #[non_exhaustive]
        Hardware {
            /// The completion's status.
            status: CompletionStatus,
            /// The device's own code.
            vendor_code: u32,
        } => "the hardware failed the send: {status}, vendor code {vendor_code:#x}";
        Refused => "the driver refused the send; see Port::last_driver_error";
        /// It was in the hardware when its QP failed, and may or may not have left.
        Flushed => "the send was flushed when its QP failed";
        QpLost => "the QP failed and could not be rebuilt";
        /// Its RMPP transfer was stopped or aborted, by the peer or for what the peer sent.
        Aborted(status: RmppStatus) => "the RMPP transfer was ended: {status}";
        /// Its response was an RMPP transfer that did not fit, and the responder was told to stop.
        ResponseTooLong =>
            "there was no room for the response; raise Limits::long_bytes, Limits::transfers or the \
             agent's reassembly limit";
        ResponseNeedsRmpp =>
            "the response is longer than one MAD; register the agent with Registration::rmpp";
    }
}

impl SendFailure {
    /// The status with which Linux's MAD layer reports the same end.
    pub const fn status(&self) -> CompletionStatus {
        match self {
            Self::TimedOut => CompletionStatus::RESPONSE_TIMEOUT,
            Self::Cancelled | Self::Flushed | Self::QpLost => CompletionStatus::FLUSHED,
            Self::Hardware { status, .. } => *status,
            Self::Refused => CompletionStatus::LOCAL_QP_OPERATION_ERROR,
            Self::Aborted(_) => CompletionStatus::REMOTE_ABORT,
            Self::ResponseTooLong | Self::ResponseNeedsRmpp => CompletionStatus::LOCAL_LENGTH_ERROR,
        }
    }

    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::TimedOut => Errno::ETIMEDOUT,
            Self::Cancelled => Errno::ECANCELED,
            Self::Hardware { .. } | Self::Refused | Self::Flushed | Self::Aborted(_) => Errno::EIO,
            Self::ResponseTooLong | Self::ResponseNeedsRmpp => Errno::EMSGSIZE,
            Self::QpLost => Errno::ENETDOWN,
        }
    }
}
