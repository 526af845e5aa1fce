//! What a queue pair needs from the device that it is part of.

use mad_core::Address;
use mad_core::driver::{CompletionStatus, ReceiveInfo};
use mad_core::qp::Access;
use mad_core::verbs::{AsyncEvent, Operation, Qp, RemoteAddress, WorkKind};

use super::Resource;

/// The queues and the memory of one queue pair.
///
/// Sends are numbered from the oldest that has not been completed. Each send and receive is
/// completed once, in its queue's order, signaled or not.
pub trait Host {
    /// The send at an index; `None` past the last that is posted.
    fn send(&mut self, index: usize) -> Option<Request>;

    /// Where the oldest send of a datagram QP goes.
    fn destination(&mut self) -> Option<Address>;

    /// Copies bytes from an offset of a send's gather list.
    ///
    /// # Errors
    ///
    /// The status with which the send is to fail.
    fn gather(
        &mut self,
        index: usize,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), CompletionStatus>;

    /// Copies what the oldest send, a read or an atomic, has fetched to an offset of its list.
    ///
    /// # Errors
    ///
    /// The status with which the send is to fail.
    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus>;

    /// Ends the oldest send.
    fn complete_send(&mut self, status: CompletionStatus);

    /// Whether the QP has a receive. If it has none it takes one from its shared queue, and keeps
    /// that until it is completed.
    fn take_receive(&mut self) -> bool;

    /// Copies bytes to an offset of the oldest receive's scatter list.
    ///
    /// # Errors
    ///
    /// The status with which the receive is to fail. Nothing is written if they do not fit.
    fn fill(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus>;

    /// Ends the oldest receive, and says whether there was one. It takes none from a shared queue.
    fn complete_receive(&mut self, outcome: Result<&Received, CompletionStatus>) -> bool;

    /// Whether the key opens these bytes to the QP's peer in this way.
    fn permits(&mut self, at: RemoteAddress, len: u32, need: Access) -> bool;

    /// Reads memory that is permitted. `false` means that the bus failed.
    fn read(&mut self, at: RemoteAddress, into: &mut [u8]) -> bool;

    /// Writes memory that is permitted. `false` means that the bus failed.
    fn write(&mut self, at: RemoteAddress, from: &[u8]) -> bool;

    /// The byte order of the numbers that atomics read and write; by default this CPU's.
    fn is_big_endian(&self) -> bool {
        cfg!(target_endian = "big")
    }

    /// The QP's responder resources: at least `count`, which keep their contents between calls.
    fn resources(&mut self, count: usize) -> &mut [Resource];

    /// Reports what has happened outside any work request.
    fn raise(&mut self, event: Event);
}

/// Turns an atomic's number from the wire's byte order to the host's, or back.
pub(super) fn reorder(host: &dyn Host, number: u64) -> u64 {
    if host.is_big_endian() { number } else { number.swap_bytes() }
}

/// What a send does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Sends a message or a datagram.
    Send,
    /// Writes to the peer's memory.
    Write(RemoteAddress),
    /// Reads the peer's memory.
    Read(RemoteAddress),
    /// Replaces 8 bytes of the peer's if they are as expected.
    CompareSwap {
        /// Where they are.
        target: RemoteAddress,
        /// What they must be.
        expected: u64,
        /// What they become.
        new: u64,
    },
    /// Adds to 8 bytes of the peer's.
    FetchAdd {
        /// Where they are.
        target: RemoteAddress,
        /// What is added.
        addend: u64,
    },
    /// Fails with this status in its turn, as a request that cannot be decoded must.
    Fail(CompletionStatus),
}

impl Action {
    /// What its completion says that it was.
    pub const fn kind(&self) -> WorkKind {
        match self {
            Self::Send | Self::Fail(_) => WorkKind::Send,
            Self::Write(_) => WorkKind::Write,
            Self::Read(_) => WorkKind::Read,
            Self::CompareSwap { .. } => WorkKind::CompareSwap,
            Self::FetchAdd { .. } => WorkKind::FetchAdd,
        }
    }

    /// Whether the peer answers it with data.
    pub const fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::CompareSwap { .. } | Self::FetchAdd { .. })
    }

    /// That of a work request of verbs.
    pub const fn of(operation: Operation) -> Self {
        match operation {
            Operation::Send => Self::Send,
            Operation::Write(to) => Self::Write(to),
            Operation::Read(from) => Self::Read(from),
            Operation::CompareSwap { target, expected, new, .. } => {
                Self::CompareSwap { target, expected, new }
            }
            Operation::FetchAdd { target, addend, .. } => Self::FetchAdd { target, addend },
            _ => Self::Fail(CompletionStatus::LOCAL_QP_OPERATION_ERROR),
        }
    }
}

/// A posted send, without its gather list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// What it does.
    pub action: Action,
    /// The bytes of its list. One of more than 2 GiB fails.
    pub len: u32,
    /// The number that goes with a send or a write.
    pub immediate: Option<u32>,
    /// Whether it asks the receiver for an event.
    pub is_solicited: bool,
    /// Whether it waits for earlier reads and atomics.
    pub is_fenced: bool,
}

impl Request {
    /// A request with no options.
    pub const fn new(action: Action, len: u32) -> Self {
        Self { action, len, immediate: None, is_solicited: false, is_fenced: false }
    }
}

/// What a receive has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// A message, or a write with immediate data.
    pub kind: WorkKind,
    /// Its length and its source.
    pub info: ReceiveInfo,
    /// The number that came with it.
    pub immediate: Option<u32>,
    /// Whether it asks for an event.
    pub is_solicited: bool,
    /// That of its last packet.
    pub opcode: u8,
}

/// What happens to a QP outside any work request. Each is the [`AsyncEvent`] of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, clippy::exhaustive_enums, reason = "a device must report each")]
pub enum Event {
    Established,
    PathMigrated,
    MigrationFailed,
    /// It is raised whether or not the application asked for it.
    SendQueueDrained,
    InvalidRequest,
    AccessError,
    /// It is raised on entering ERR, whether or not the QP has a shared receive queue.
    LastReceive,
}

impl Event {
    /// The event as verbs have it.
    pub const fn of(self, qp: Qp) -> AsyncEvent {
        match self {
            Self::Established => AsyncEvent::Established(qp),
            Self::PathMigrated => AsyncEvent::PathMigrated(qp),
            Self::MigrationFailed => AsyncEvent::MigrationFailed(qp),
            Self::SendQueueDrained => AsyncEvent::SendQueueDrained(qp),
            Self::InvalidRequest => AsyncEvent::InvalidRequest(qp),
            Self::AccessError => AsyncEvent::AccessError(qp),
            Self::LastReceive => AsyncEvent::LastReceive(qp),
        }
    }
}
