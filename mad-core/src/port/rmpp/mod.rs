//! The reliable multi-packet protocol, which carries messages longer than one MAD.
//!
//! An outgoing transfer is a send whose slot is loaded with one segment after another. An incoming
//! one has a slot of its own, which is remembered for a while after its message is delivered. The
//! data of both is a [`blocks::Chain`].

pub(super) mod blocks;
mod engine;
mod inbound;
mod outbound;
mod reading;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use self::blocks::Chain;
pub(super) use self::engine::{ENGINE, Engine};
pub(super) use self::reading::{Cursor, Loan};
use super::records::{Phase, RmppMode, Traits, record};
use super::{Counter, Dispatcher};
use crate::driver::Incoming;
use crate::wire::field::copy_prefix;
use crate::wire::{Class, Mad, Method, RmppStatus, RmppType};

/// The bytes of a segment that follow the RMPP header: the class's header, and data.
const PAYLOAD_LEN: u32 = 220;
/// Losing an ACK costs the sender a timeout, so one that fails to leave is tried again (policy).
const CONTROL_RETRIES: u32 = 3;

record! {
    /// What a slot with a long message has besides. It is in a table of its own, with the same
    /// index, so that a port without RMPP pays nothing for it.
    pub(super) struct Transfer {
        pub chain: Chain,
        /// The bytes of data. While a message comes in, those of its last segment.
        pub data_len: u32,
        /// The segments of the message; 0 while that is unknown.
        pub segments: u32,
        /// The last segment acknowledged, and the last that may be sent.
        pub acknowledged: u32,
        pub window: u32,
        /// Going out, the segment in the slot. Coming in, the last that has come in order.
        pub segment: u32,
        /// The block of `segment`.
        pub block: u32,
        /// Going out, the block of the first segment that is not acknowledged.
        pub resume_block: u32,
        /// Going out, the send errors in a row.
        pub errors: u32,
        /// Coming in, the payload length that the first segment announced.
        pub announced: u32,
        /// Coming in, the window with which the requester lets the response start.
        pub reply_window: u32,
    }
}

/// How a class divides a segment.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    header_len: usize,
}

impl Geometry {
    pub(super) fn of(class: Class) -> Option<Self> {
        class.rmpp_header_len().map(|header_len| Self { header_len })
    }

    fn data_len(self) -> u32 {
        Mad::LEN.wrapping_sub(self.header_len) as u32
    }

    fn data(self, mad: &Mad) -> &[u8] {
        mad.as_bytes().get(self.header_len..).unwrap_or_default()
    }
}

/// What goes against the direction of the data has the opposite response bit.
fn opposite(method: Method) -> Method {
    Method::new(method.get() ^ Method::RESPONSE_BIT)
}

impl Dispatcher<'_> {
    /// Handles a packet with RMPP active, and says whether it was the port's to handle.
    fn take_rmpp(&mut self, incoming: &Incoming) -> bool {
        let mad = &incoming.mad;
        let Some(header) = mad.rmpp() else { return false };
        let is_data = header.packet_type() == RmppType::DATA;
        let outbound = if is_data { None } else { self.find_outbound(incoming) };
        let request = if mad.is_response() { self.match_response(incoming) } else { None };
        let mut inbound = self.find_inbound(incoming);
        if let Some((old, request)) = inbound.zip(request).filter(|_| is_data) {
            // An earlier request's transfer makes way when its TID is used again.
            let (old_slot, asker) = (&self.tables.slots[old], self.tables.slots[request].agent);
            if old_slot.agent != asker || (old_slot.phase == Phase::REMEMBERED && header.is_first())
            {
                self.discard_transfer(old);
                inbound = None;
            }
        }
        let agent = match outbound.or(inbound).or(request) {
            Some(index) => Some(self.tables.slots[index].agent),
            None => self.recipient_of(mad),
        };
        let Some(agent) = agent.filter(|&at| self.tables.agents[at].rmpp == RmppMode::BY_PORT)
        else {
            return false;
        };

        let status = header.status();
        let verdict = match header.packet_type() {
            _ if header.version() != Mad::RMPP_VERSION => Err(RmppStatus::UNSUPPORTED_VERSION),
            RmppType::DATA | RmppType::ACK if status != RmppStatus::NORMAL => {
                Err(RmppStatus::BAD_STATUS)
            }
            RmppType::DATA => self.take_segment(agent, inbound, request, incoming),
            RmppType::ACK => self.take_acknowledgement(outbound, inbound, incoming),
            RmppType::STOP if status != RmppStatus::RESOURCES_EXHAUSTED => {
                Err(RmppStatus::BAD_STATUS)
            }
            RmppType::ABORT if !(118..=127).contains(&status.get()) => Err(RmppStatus::BAD_STATUS),
            RmppType::STOP | RmppType::ABORT => {
                self.end_transfers(outbound, inbound, status);
                Ok(())
            }
            _ => Err(RmppStatus::BAD_TYPE),
        };
        if let Err(status) = verdict {
            self.send_control(incoming, RmppType::ABORT, status, (0, 0));
            self.end_transfers(outbound, self.find_inbound(incoming), status);
        }
        true
    }

    fn end_transfers(&mut self, outbound: Option<u32>, inbound: Option<u32>, status: RmppStatus) {
        if let Some(index) = outbound {
            self.count(Counter::TransfersAborted);
            self.conclude(index, Err(super::SendFailure::Aborted(status)));
        }
        if let Some(index) = inbound {
            self.abandon_reassembly(index);
        }
    }

    /// Sends an ACK, a STOP or an ABORT back to where this packet came from.
    #[inline(never)]
    fn send_control(
        &mut self,
        to: &Incoming,
        kind: RmppType,
        status: RmppStatus,
        (segment, window): (u32, u32),
    ) {
        let mut control = Mad::default();
        let header_len = to.mad.class().rmpp_header_len().unwrap_or_default();
        copy_prefix(
            control.as_bytes_mut(),
            to.mad.as_bytes().get(..header_len).unwrap_or_default(),
        );
        control.set_method(opposite(to.mad.method()));
        if let Some(mut header) = control.rmpp_mut() {
            header.set_version(Mad::RMPP_VERSION).set_packet_type(kind).set_status(status);
            header.set_active(true).set_first(false).set_last(false);
            header.set_segment(segment).set_length_or_window(window);
        }
        if let Some(index) = self.send_routed(&control, to.source, None) {
            let slot = &mut self.tables.slots[index];
            slot.traits.insert(Traits::RETRY_ON_ERROR);
            slot.retries_allowed = CONTROL_RETRIES;
        }
    }
}
