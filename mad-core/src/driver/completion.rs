//! What a driver reports about finished work.

use zerocopy::{FromZeros, IntoBytes};

use super::{Incoming, WorkId};
use crate::wire::{Grh, Lid, Mad, Qpn};

code! {
    /// How a work request ended, with the numbers of verbs' `wc_status`.
    pub struct CompletionStatus(u8) {
        SUCCESS = 0, "success";
        LOCAL_LENGTH_ERROR = 1, "local length error";
        LOCAL_QP_OPERATION_ERROR = 2, "local QP operation error";
        LOCAL_PROTECTION_ERROR = 4, "local protection error";
        FLUSHED = 5, "flushed";
        BAD_RESPONSE = 7, "bad response";
        LOCAL_ACCESS_ERROR = 8, "local access error";
        REMOTE_INVALID_REQUEST = 9, "remote invalid request";
        REMOTE_ACCESS_ERROR = 10, "remote access error";
        REMOTE_OPERATION_ERROR = 11, "remote operation error";
        RETRIES_EXCEEDED = 12, "retries exceeded";
        RNR_RETRIES_EXCEEDED = 13, "RNR retries exceeded";
        REMOTE_ABORT = 16, "remote abort";
        RESPONSE_TIMEOUT = 20, "response timeout";
        GENERAL_ERROR = 21, "general error";
    }
}

properties! {
    /// What the headers of a received datagram said.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct ReceiveInfo {
        /// The sending queue pair.
        source_qp, with_source_qp: Qpn;
        /// The length, with the 40 bytes kept for a GRH.
        length, with_length: u32;
        /// The SLID.
        source_lid, with_source_lid: Lid;
        /// The entry of this port's table that matched the packet's P_Key.
        pkey_index, with_pkey_index: u16;
        /// The service level.
        service_level, with_service_level: u8;
        /// The low bits of the DLID.
        path_bits, with_path_bits: u8;
        /// Whether the first 40 bytes of the buffer hold a GRH. On Ethernet they always do, with
        /// the IP addresses as its GIDs.
        has_grh, with_grh: bool;
        /// On a switch, the port at which it arrived. An adapter need not say.
        arrival_port, with_arrival_port: u8;
        /// On Ethernet, the frame's VLAN.
        vlan, with_vlan: Option<u16>;
    }
}

impl ReceiveInfo {
    /// A datagram of `length` bytes from that LID and QP. As in verbs, the length includes the 40
    /// bytes kept for a GRH, whether or not one came.
    pub fn new(length: u32, source_lid: Lid, source_qp: Qpn) -> Self {
        Self { length, source_lid, source_qp, ..Self::default() }
    }
}

properties! {
    /// The end of one work request.
    ///
    /// A failed one does not say whether it was a send or a receive, because hardware does not: the
    /// id tells.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Completion {
        /// The id with which it was posted.
        id: WorkId;
        /// How it ended.
        status: CompletionStatus;
        /// Whether it is a [displaced](Self::displaced) send.
        is_displaced: bool;
        /// The device's own code for a failure.
        vendor_code: u32;
        ..
        receive: Option<ReceiveInfo>;
    }
}

impl Completion {
    /// A send that has left.
    pub const fn sent(id: WorkId) -> Self {
        Self::failed(id, CompletionStatus::SUCCESS, 0)
    }

    /// A receive that has been filled.
    pub const fn received(id: WorkId, info: ReceiveInfo) -> Self {
        Self { receive: Some(info), ..Self::sent(id) }
    }

    /// A send or a receive that failed or was flushed.
    pub const fn failed(id: WorkId, status: CompletionStatus, vendor_code: u32) -> Self {
        Self { id, status, is_displaced: false, vendor_code, receive: None }
    }

    /// A send that was flushed by the error of one of the driver's own, such as a forwarded trap.
    /// The driver has brought the QP out of SQE, and the port posts the send again at no cost.
    pub const fn displaced(id: WorkId) -> Self {
        Self { is_displaced: true, ..Self::failed(id, CompletionStatus::FLUSHED, 0) }
    }

    /// The headers, if it is a successful receive.
    pub const fn receive(&self) -> Option<&ReceiveInfo> {
        self.receive.as_ref()
    }
}

record! {
    /// The memory for one entry of [`Completions`].
    #[derive(Debug)]
    pub struct ReceiveBuffer {
        pub(crate) grh: [u8; Grh::LEN],
        /// The driver writes its MAD, and the port the rest.
        pub(crate) incoming: Incoming,
    }
}

impl Default for ReceiveBuffer {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// The batch that [`poll_cq`](super::Driver::poll_cq) fills: completions, and a buffer for each.
#[derive(Debug)]
pub struct Completions<'a> {
    entries: heapless::Vec<Completion, { Completions::MAX }>,
    buffers: &'a mut [ReceiveBuffer],
}

impl<'a> Completions<'a> {
    /// The bytes of a receive buffer: 40 for a GRH, and then always the MAD.
    pub const BUFFER_LEN: usize = Grh::LEN + Mad::LEN;
    /// The most completions in a batch.
    pub const MAX: usize = 8;

    /// An empty batch with room for `most` completions, or for as many as there are buffers.
    #[inline]
    pub fn new(buffers: &'a mut [ReceiveBuffer], most: usize) -> Self {
        Self::over(buffers, most.min(Self::MAX))
    }

    /// For at most [`Self::MAX`] buffers.
    #[inline]
    pub(crate) fn over(buffers: &'a mut [ReceiveBuffer], most: usize) -> Self {
        let room = buffers.len().min(most);
        Self { entries: heapless::Vec::new(), buffers: buffers.get_mut(..room).unwrap_or_default() }
    }

    /// How many more completions fit.
    #[inline]
    pub fn room(&self) -> usize {
        self.buffers.len().saturating_sub(self.entries.len())
    }

    /// Adds a completion and gives its buffer, into which a successful receive is to be copied.
    /// `None` if there is no [`room`](Self::room).
    #[inline]
    pub fn push(&mut self, completion: Completion) -> Option<&mut [u8]> {
        let buffer = self.buffers.get_mut(self.entries.len())?;
        self.entries.push(completion).ok()?;
        buffer.as_mut_bytes().get_mut(..Self::BUFFER_LEN)
    }

    /// The completions so far, oldest first, each with its buffer.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Completion, &[u8])> {
        self.entries.iter().zip(
            self.buffers
                .iter()
                .map(|buffer| buffer.as_bytes().get(..Self::BUFFER_LEN).unwrap_or_default()),
        )
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (&Completion, &mut ReceiveBuffer)> {
        self.entries.iter().zip(self.buffers.iter_mut())
    }
}
