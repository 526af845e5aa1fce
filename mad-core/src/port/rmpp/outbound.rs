//! Sends a long message: one segment at a time, as far as the receiver's window allows.

use zerocopy::FromZeros;

use super::blocks::Chain;
use super::{Geometry, PAYLOAD_LEN, Transfer, opposite};
use crate::Address;
use crate::driver::Incoming;
use crate::port::options::UNLIMITED_RETRIES;
use crate::port::records::{Phase, RmppMode, Traits};
use crate::port::{AgentId, Counter, Dispatcher, Error, SendFailure, SendId, SendOptions};
use crate::wire::field::copy_prefix;
use crate::wire::{Mad, Method, RmppStatus, RmppType};

/// The longest wait for an ACK, as in Linux.
const ACK_TIMEOUT_NANOS: u64 = 2_000_000_000;

impl Transfer {
    fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.segments
    }

    fn may_send_more(&self) -> bool {
        self.segment.max(self.acknowledged) < self.window.min(self.segments)
    }
}

/// Without any, one lost segment would end a transfer (policy).
const DEFAULT_RETRIES: u32 = 3;

impl Dispatcher<'_> {
    #[inline(never)]
    pub(in crate::port) fn send_long(
        &mut self,
        agent: AgentId,
        message: &[u8],
        options: &SendOptions,
    ) -> Result<SendId, Error> {
        let agent = self.open_agent(agent)?;
        let mut mad = Mad::default();
        copy_prefix(mad.as_bytes_mut(), message);
        let geometry = Geometry::of(mad.class()).ok_or(Error::ClassHasNoRmpp(mad.class()))?;
        if self.tables.agents[agent].rmpp != RmppMode::BY_PORT {
            return Err(Error::AgentHasNoRmpp);
        }
        let data = message
            .get(geometry.header_len..)
            .ok_or(Error::MessageTooShort(geometry.header_len))?;
        let segment_len = (geometry.data_len() as usize).max(1);
        let segments = data.len().div_ceil(segment_len).max(1);
        let free = self.free_block_count() as usize;
        if segments > free {
            return Err(Error::NoRoomForMessage {
                needed: data.len(),
                free: free.saturating_mul(segment_len),
            });
        }
        // The acknowledgements of two such transfers could not be told apart.
        if mad.is_response() && self.transfer_to(&mad, mad.method(), options.address).is_some() {
            return Err(Error::DuplicateTid(mad.tid()));
        }
        let id = self.admit(agent, &mad, options, Traits::LONG)?;
        if !options.has_retries {
            self.tables.slots[id.index].retries_allowed = DEFAULT_RETRIES;
        }

        let mut chain = Chain::EMPTY;
        let pieces = data.chunks(segment_len).chain(data.is_empty().then_some(data));
        for (segment, piece) in (1..=u32::MAX).zip(pieces) {
            let last = chain.last;
            self.insert_block(&mut chain, last, segment, piece);
        }
        self.tables.transfers[id.index] = Transfer {
            chain,
            data_len: data.len() as u32,
            segments: chain.len,
            window: self.first_window(&mad, options.address),
            resume_block: chain.first,
            ..Transfer::new_zeroed()
        };
        self.rewind(id.index);
        self.enqueue(id.index);
        Ok(id)
    }

    /// The unfinished outgoing transfer with this MAD's TID and class, to that port.
    fn transfer_to(&self, mad: &Mad, method: Method, peer: Address) -> Option<u32> {
        self.find(mad.tid(), mad.class(), |slot| {
            slot.traits.contains(Traits::LONG)
                && slot.method() == method
                && Address(slot.address).lid() == peer.lid()
        })
    }

    /// The transfer that this packet comes back against.
    pub(super) fn find_outbound(&self, incoming: &Incoming) -> Option<u32> {
        self.transfer_to(&incoming.mad, opposite(incoming.mad.method()), incoming.source)
    }

    /// Loads the first segment that has not been acknowledged.
    pub(super) fn rewind(&mut self, index: u32) {
        let block = self.tables.transfers[index].resume_block;
        self.load_segment(index, block);
    }

    fn load_segment(&mut self, index: u32, block: u32) {
        let mut mad = self.tables.slots[index].load();
        let Some(geometry) = Geometry::of(mad.class()) else { return };
        let (transfer, source) = (&mut self.tables.transfers[index], &self.tables.blocks[block]);
        (transfer.segment, transfer.block) = (source.segment, block);

        let (is_first, is_last) = (transfer.segment == 1, transfer.segment == transfer.segments);
        let padding =
            transfer.segments.wrapping_mul(geometry.data_len()).wrapping_sub(transfer.data_len);
        let length = match (is_first, is_last) {
            (true, _) => transfer.segments.wrapping_mul(PAYLOAD_LEN).wrapping_sub(padding),
            (_, true) => PAYLOAD_LEN.wrapping_sub(padding),
            _ => 0,
        };
        if let Some(mut header) = mad.rmpp_mut() {
            header
                .set_version(Mad::RMPP_VERSION)
                .set_packet_type(RmppType::DATA)
                .set_status(RmppStatus::NORMAL);
            header.set_active(true).set_first(is_first).set_last(is_last);
            header.set_segment(transfer.segment).set_length_or_window(length);
        }
        copy_prefix(
            mad.as_bytes_mut().get_mut(geometry.header_len..).unwrap_or_default(),
            &source.data,
        );
        self.tables.slots[index].store(&mad);
    }

    /// A segment of a loose slot has left, or has failed to.
    pub(super) fn segment_ended(&mut self, index: u32, result: Result<(), SendFailure>) {
        let (slot, transfer) = (&self.tables.slots[index], &mut self.tables.transfers[index]);
        if result.is_ok() || transfer.is_acknowledged() {
            transfer.errors = 0;
            return self.carry_on(index);
        }
        // Each segment has the full allowance. Shared over a window, it would soon be gone.
        transfer.errors = transfer.errors.saturating_add(1);
        let may_retry = slot.traits.contains(Traits::RETRY_ON_ERROR)
            && transfer.errors <= slot.retries_allowed
            && result != Err(SendFailure::QpLost);
        if may_retry && slot.retries_allowed == UNLIMITED_RETRIES {
            // As with a short send, a lasting fault must not keep the port spinning.
            self.start_wait(index, self.wait_of(index));
        } else if may_retry {
            self.count(Counter::Retries);
            self.enqueue(index);
        } else {
            self.end(index, result);
        }
    }

    /// Sends a loose slot's next segment, or starts its wait.
    fn carry_on(&mut self, index: u32) {
        let transfer = self.tables.transfers[index];
        if !transfer.may_send_more() {
            return self.start_wait(index, self.wait_of(index));
        }
        match transfer.segment <= transfer.acknowledged {
            true => self.rewind(index),
            false => self.load_segment(index, self.tables.blocks[transfer.block].next),
        }
        self.enqueue(index);
    }

    /// How long a transfer waits: for its response once it is acknowledged, and before that for an
    /// ACK.
    pub(in crate::port) fn wait_of(&self, index: u32) -> u64 {
        let timeout = self.tables.slots[index].timeout;
        match timeout {
            _ if self.is_acknowledged(index) => timeout,
            0 => ACK_TIMEOUT_NANOS,
            _ => timeout.min(ACK_TIMEOUT_NANOS),
        }
    }

    pub(in crate::port) fn is_acknowledged(&self, index: u32) -> bool {
        self.tables.transfers[index].is_acknowledged()
    }

    /// Frees an outgoing transfer's data, once its outcome is settled.
    pub(in crate::port) fn release_outbound(&mut self, index: u32) {
        self.tables.slots[index].traits.remove(Traits::LONG);
        self.free_chain(self.tables.transfers[index].chain);
    }

    pub(super) fn take_acknowledgement(
        &mut self,
        outbound: Option<u32>,
        inbound: Option<u32>,
        ack: &Incoming,
    ) -> Result<(), RmppStatus> {
        let Some((segment, window)) = ack.mad.rmpp().map(|h| (h.segment(), h.length_or_window()))
        else {
            return Ok(());
        };
        if window < segment {
            return Err(RmppStatus::WINDOW_TOO_SMALL);
        }
        let Some(index) = outbound else {
            if let Some(index) = inbound.filter(|_| segment == 0) {
                self.tables.transfers[index].reply_window = window;
            }
            return Ok(());
        };
        let before = self.tables.transfers[index];
        if before.is_acknowledged() {
            // Answering any other ACK could start an exchange of them that never ends.
            if segment == before.segments {
                self.turn_around(ack);
            }
            return Ok(());
        }
        if segment > before.segments.min(before.window) {
            return Err(RmppStatus::SEGMENT_TOO_BIG);
        }
        if segment < before.acknowledged || window < before.window {
            return Ok(());
        }

        let transfer = &mut self.tables.transfers[index];
        for _ in before.acknowledged..segment {
            transfer.resume_block = self.tables.blocks[transfer.resume_block].next;
        }
        (transfer.acknowledged, transfer.window) = (segment, window);
        let (is_acknowledged, may_send_more) =
            (transfer.is_acknowledged(), transfer.may_send_more());
        let slot = &mut self.tables.slots[index];
        let has_progressed = segment > before.acknowledged;
        if has_progressed {
            slot.retries_used = 0;
        }
        let phase = slot.phase;
        if is_acknowledged && !slot.traits.contains(Traits::AWAITS) {
            self.conclude(index, Ok(()));
            return Ok(());
        }
        if is_acknowledged {
            self.turn_around(ack);
        }
        // An ACK that brings nothing must not restart the wait, or a peer could hold it for ever.
        if phase == Phase::WAITING && (has_progressed || may_send_more) {
            self.detach(index);
            self.carry_on(index);
        }
        Ok(())
    }

    /// Tells the responder that it has all of the request, and may send the response's first segment.
    fn turn_around(&mut self, final_ack: &Incoming) {
        self.send_control(final_ack, RmppType::ACK, RmppStatus::NORMAL, (0, 1));
    }
}
