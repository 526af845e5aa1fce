//! Work requests for data queue pairs.

use super::{AddressHandle, RemoteAddress, Segment};
use crate::driver::WorkId;
use crate::wire::{QKey, Qpn};

/// What a send queue's work request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Sends a message, which takes one of the peer's receives.
    Send,
    /// Writes to the peer's memory. RC and UC.
    Write(RemoteAddress),
    /// Reads the peer's memory. RC.
    Read(RemoteAddress),
    /// Replaces 8 aligned bytes of the peer's if they are as expected. RC.
    #[non_exhaustive]
    CompareSwap {
        /// Where they are.
        target: RemoteAddress,
        /// What they must be.
        expected: u64,
        /// What they become.
        new: u64,
    },
    /// Adds to 8 aligned bytes of the peer's. RC.
    #[non_exhaustive]
    FetchAdd {
        /// Where they are.
        target: RemoteAddress,
        /// What is added.
        addend: u64,
    },
}

/// The local bytes of a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Payload<'a> {
    /// In regions, which the device reads or writes until the request completes.
    Segments(&'a [Segment]),
    /// Copied into the work request when it is posted.
    Inline(&'a [u8]),
}

impl<'a> From<&'a [Segment]> for Payload<'a> {
    fn from(segments: &'a [Segment]) -> Self {
        Self::Segments(segments)
    }
}

impl<'a, const N: usize> From<&'a [Segment; N]> for Payload<'a> {
    fn from(segments: &'a [Segment; N]) -> Self {
        Self::Segments(segments)
    }
}

properties! {
    /// The destination of a UD send.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Datagram {
        /// The port.
        address_handle: AddressHandle;
        /// The queue pair.
        qpn: Qpn;
        /// The Q_Key.
        qkey: QKey;
    }
}

impl Datagram {
    /// That QP at that port. A Q_Key with bit 31 set selects the sending QP's own.
    pub const fn new(handle: AddressHandle, qpn: Qpn, qkey: QKey) -> Self {
        Self { address_handle: handle, qpn, qkey }
    }
}

properties! {
    /// A work request for a send queue. It gives a completion unless told otherwise.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias("WR", "ibv_send_wr"))]
    pub struct SendWork<'a> {
        /// What its completion gives back.
        id: WorkId;
        /// What it does.
        operation: Operation;
        /// Its local bytes.
        payload: Payload<'a>;
        /// The number that goes with a send or a write, if any.
        immediate: Option<u32>;
        /// Where a UD send goes.
        destination: Option<Datagram>;
        /// Whether success gives a completion; a failure always does. One that is not signaled
        /// keeps its place in the queue until a later one's completion is polled.
        is_signaled, with_signaled: bool;
        /// Whether it wakes a receiver that is armed with
        /// [`Notify::Solicited`](super::Notify::Solicited).
        is_solicited, with_solicited: bool;
        /// Whether it waits for earlier reads and atomics to complete.
        is_fenced, with_fenced: bool;
    }
}

impl<'a> SendWork<'a> {
    const fn new(id: WorkId, operation: Operation, payload: Payload<'a>) -> Self {
        Self {
            id,
            operation,
            payload,
            immediate: None,
            destination: None,
            is_signaled: true,
            is_solicited: false,
            is_fenced: false,
        }
    }

    /// [`Operation::Send`] of a gather list or a [`Payload::Inline`].
    pub fn send(id: WorkId, payload: impl Into<Payload<'a>>) -> Self {
        Self::new(id, Operation::Send, payload.into())
    }

    /// [`Operation::Write`] of a gather list or a [`Payload::Inline`].
    pub fn write(id: WorkId, payload: impl Into<Payload<'a>>, to: RemoteAddress) -> Self {
        Self::new(id, Operation::Write(to), payload.into())
    }

    /// [`Operation::Read`] into a scatter list.
    pub const fn read(id: WorkId, into: &'a [Segment], from: RemoteAddress) -> Self {
        Self::new(id, Operation::Read(from), Payload::Segments(into))
    }

    /// [`Operation::CompareSwap`]. The 8 bytes of `old` get what was there. Each end has such a
    /// number in its own byte order.
    pub const fn compare_swap(
        id: WorkId,
        old: &'a Segment,
        target: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> Self {
        let payload = Payload::Segments(core::slice::from_ref(old));
        Self::new(id, Operation::CompareSwap { target, expected, new }, payload)
    }

    /// [`Operation::FetchAdd`]. The 8 bytes of `old` get what was there.
    pub const fn fetch_add(
        id: WorkId,
        old: &'a Segment,
        target: RemoteAddress,
        addend: u64,
    ) -> Self {
        let payload = Payload::Segments(core::slice::from_ref(old));
        Self::new(id, Operation::FetchAdd { target, addend }, payload)
    }

    setters! {
        /// Adds a number that the peer gets in its completion. A write then takes a receive too.
        with_immediate(immediate: u32) => immediate = Some(immediate);
        /// Says where it goes, as a UD QP requires and a connected one forbids.
        to(destination: Datagram) => destination = Some(destination);
    }
}

properties! {
    /// A work request for a receive queue.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias("WR", "ibv_recv_wr"))]
    pub struct ReceiveWork<'a> {
        /// What its completion gives back.
        id: WorkId;
        /// Its scatter list.
        segments: &'a [Segment];
    }
}

impl<'a> ReceiveWork<'a> {
    /// Receives one message into regions that allow local writes.
    pub const fn new(id: WorkId, segments: &'a [Segment]) -> Self {
        Self { id, segments }
    }
}
