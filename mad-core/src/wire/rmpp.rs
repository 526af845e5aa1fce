//! The header of the reliable multi-packet protocol.

use core::borrow::{Borrow, BorrowMut};

use super::{Class, Mad};

code! {
    /// What an RMPP packet is.
    pub struct RmppType(u8) {
        DATA = 1, "DATA";
        ACK = 2, "ACK";
        STOP = 3, "STOP";
        ABORT = 4, "ABORT";
    }
}

code! {
    /// Why a transfer was stopped or aborted.
    pub struct RmppStatus(u8) {
        NORMAL = 0, "normal";
        RESOURCES_EXHAUSTED = 1, "the receiver has no room";
        TOTAL_TIME_TOO_LONG = 118, "the transfer took too long";
        INCONSISTENT_LAST = 119, "the Last flag disagrees with the length";
        INCONSISTENT_FIRST = 120, "the First flag disagrees with the segment number";
        BAD_TYPE = 121, "unknown packet type";
        WINDOW_TOO_SMALL = 122, "the window is below the acknowledged segment";
        SEGMENT_TOO_BIG = 123, "a segment was acknowledged that was never sent";
        BAD_STATUS = 124, "illegal status";
        UNSUPPORTED_VERSION = 125, "unsupported version";
        TOO_MANY_RETRIES = 126, "too many retries";
        UNSPECIFIED = 127, "unspecified";
    }
}

impl Class {
    /// The bytes of headers that each RMPP segment of this class repeats before its data; `None`
    /// if the class has no RMPP.
    pub const fn rmpp_header_len(self) -> Option<usize> {
        match self.get() {
            0x03 => Some(56),
            0x06 | 0x10 | 0x12 => Some(64),
            0x30..=0x4f => Some(40),
            _ => None,
        }
    }
}

impl Mad {
    /// The only version of RMPP.
    pub const RMPP_VERSION: u8 = 1;

    /// The RMPP header; `None` in a class that has none.
    #[inline]
    pub fn rmpp(&self) -> Option<Rmpp<&Self>> {
        self.class().rmpp_header_len().map(|_| Rmpp(self))
    }

    /// [`Mad::rmpp`], to change in place.
    pub fn rmpp_mut(&mut self) -> Option<Rmpp<&mut Self>> {
        self.class().rmpp_header_len().map(|_| Rmpp(self))
    }

    /// Whether it is a packet of an RMPP transfer.
    #[inline]
    pub(crate) fn is_rmpp(&self) -> bool {
        Rmpp(self).is_active() && self.rmpp().is_some()
    }
}

view! {
    /// A view of a MAD's RMPP header, from [`Mad::rmpp`].
    Rmpp
}

wire_fields! {
    read [impl<M: Borrow<Mad>> Rmpp<M>] write [impl<M: BorrowMut<Mad>> Rmpp<M>] bits 192..288;
    /// The version, [`Mad::RMPP_VERSION`].
    192 + 8 => version, set_version: u8;
    /// What the packet is.
    200 + 8 => packet_type, set_packet_type: RmppType;
    /// The sender answers in 4.096 µs times two to this power.
    208 + 5 => response_time, set_response_time: u8;
    /// Whether this is the last segment.
    213 + 1 => is_last, set_last: bool;
    /// Whether this is the first segment.
    214 + 1 => is_first, set_first: bool;
    /// Whether RMPP is in use. If not, the other fields mean nothing.
    215 + 1 => is_active, set_active: bool;
    /// The reason for a STOP or an ABORT.
    216 + 8 => status, set_status: RmppStatus;
    /// The number of a segment, from 1; in an ACK, the last that has come in order.
    224 + 32 => segment, set_segment: u32;
    /// In the first segment the length of all payloads, class headers included, or 0 if unknown;
    /// in the last, of its own. In an ACK, the last segment that may be sent.
    256 + 32 => length_or_window, set_length_or_window: u32;
}
