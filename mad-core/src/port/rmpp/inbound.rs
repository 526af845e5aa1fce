//! Rejoins the segments of a long message.

use zerocopy::FromZeros;

use super::blocks::Chain;
use super::{Geometry, PAYLOAD_LEN, Transfer};
use crate::Address;
use crate::driver::Incoming;
use crate::port::list::{List, QUEUE};
use crate::port::records::{NIL, Phase, Progress, Slot, Traits};
use crate::port::{Counter, Dispatcher, SendFailure};
use crate::wire::{Mad, RmppStatus, RmppType};

/// How long a transfer may take, and how long a finished one is remembered, as in Linux.
const TOTAL_TIME_NANOS: u64 = 40_000_000_000;
const MEMORY_NANOS: u64 = 10_000_000_000;

impl Slot {
    fn is_from(&self, peer: Address) -> bool {
        let source = Address(self.address);
        matches!(self.phase, Phase::REASSEMBLING | Phase::REMEMBERED)
            && (source.lid(), source.qpn()) == (peer.lid(), peer.qpn())
    }
}

impl Dispatcher<'_> {
    pub(super) fn find_inbound(&self, incoming: &Incoming) -> Option<u32> {
        let mad = &incoming.mad;
        self.find(mad.tid(), mad.class(), |slot| {
            slot.is_from(incoming.source)
                && (slot.method(), slot.class_version()) == (mad.method(), mad.class_version())
        })
    }

    /// The window with which a message starts: 1, unless it answers a transfer that gave more.
    pub(super) fn first_window(&self, mad: &Mad, peer: Address) -> u32 {
        let request = self.find(mad.tid(), mad.class(), |slot| slot.is_from(peer));
        request
            .filter(|_| mad.is_response())
            .map_or(1, |index| self.tables.transfers[index].reply_window.max(1))
    }

    fn acknowledge(&mut self, index: u32, to: &Incoming) {
        let transfer = &mut self.tables.transfers[index];
        transfer.acknowledged = transfer.segment;
        let numbers = (transfer.segment, transfer.window);
        self.send_control(to, RmppType::ACK, RmppStatus::NORMAL, numbers);
    }

    /// Whether the agent's limit and the pool both allow this many more blocks.
    fn has_room_for_blocks(&self, agent: u32, count: u32) -> bool {
        let agent = &self.tables.agents[agent];
        count <= self.free_block_count().min(agent.block_limit.saturating_sub(agent.blocks_held))
    }

    /// `request` is the open request that the segment answers, if any.
    pub(super) fn take_segment(
        &mut self,
        agent: u32,
        known: Option<u32>,
        request: Option<u32>,
        incoming: &Incoming,
    ) -> Result<(), RmppStatus> {
        let Some((header, geometry)) = incoming.mad.rmpp().zip(Geometry::of(incoming.mad.class()))
        else {
            return Ok(());
        };
        let number = header.segment();
        if header.is_first() != (number == 1) {
            return Err(RmppStatus::INCONSISTENT_FIRST);
        }

        let index = match known {
            Some(index) => index,
            None if number != 1 => {
                self.count(Counter::DroppedSegments);
                return Ok(());
            }
            None => match self.begin_reassembly(agent, header.length_or_window(), incoming) {
                Some(index) => index,
                None => {
                    self.refuse(agent, request, incoming);
                    return Ok(());
                }
            },
        };
        let transfer = self.tables.transfers[index];
        if self.tables.slots[index].phase == Phase::REMEMBERED || number <= transfer.acknowledged {
            self.acknowledge(index, incoming);
            return Ok(());
        }
        if incoming.mad.is_response() && request.is_none() {
            // Its request has ended, so there is nobody to give it to.
            self.abandon_reassembly(index);
            self.send_control(incoming, RmppType::STOP, RmppStatus::RESOURCES_EXHAUSTED, (0, 0));
            return Ok(());
        }
        let Some(previous) = self.place_for(&transfer, number) else {
            self.count(Counter::DroppedSegments);
            return Ok(());
        };
        let is_as_announced =
            transfer.announced == 0 || number == transfer.announced.div_ceil(PAYLOAD_LEN);
        if header.is_last() && (previous != transfer.chain.last || !is_as_announced) {
            return Err(RmppStatus::INCONSISTENT_LAST);
        }
        if !self.has_room_for_blocks(agent, 1) {
            self.abandon_reassembly(index);
            self.refuse(agent, request, incoming);
            return Ok(());
        }
        self.store_segment(index, previous, number, geometry.data(&incoming.mad));
        if header.is_last() {
            let padding = PAYLOAD_LEN.saturating_sub(header.length_or_window());
            let transfer = &mut self.tables.transfers[index];
            (transfer.segments, transfer.data_len) =
                (number, geometry.data_len().saturating_sub(padding));
        }
        self.judge_progress(index, request, geometry, incoming)
    }

    /// The block after which a segment belongs; `None` for a repeat, or one beyond the window or
    /// the end. Only the segments beyond a gap are searched, and the window bounds those.
    fn place_for(&self, transfer: &Transfer, number: u32) -> Option<u32> {
        let is_beyond =
            number > transfer.window || (transfer.segments != 0 && number > transfer.segments);
        if is_beyond || number <= transfer.segment {
            return None;
        }
        if transfer.chain.len == 0 || self.tables.blocks[transfer.chain.last].segment < number {
            return Some(transfer.chain.last);
        }
        let mut previous = transfer.block;
        while let Some(next) = self.tables.blocks.lookup(self.tables.blocks[previous].next)
            && next.segment <= number
        {
            previous = self.tables.blocks[previous].next;
        }
        (self.tables.blocks[previous].segment != number).then_some(previous)
    }

    fn store_segment(&mut self, index: u32, previous: u32, number: u32, data: &[u8]) {
        let mut transfer = self.tables.transfers[index];
        let mut next = self.insert_block(&mut transfer.chain, previous, number, data);
        while let Some(block) = self.tables.blocks.lookup(next)
            && block.segment == transfer.segment.wrapping_add(1)
        {
            (transfer.segment, transfer.block, next) = (block.segment, next, block.next);
        }
        self.tables.transfers[index] = transfer;
        let agent = &mut self.tables.agents[self.tables.slots[index].agent];
        agent.blocks_held = agent.blocks_held.wrapping_add(1);
    }

    /// Delivers the message if it is whole, and opens the window if that has been used up.
    fn judge_progress(
        &mut self,
        index: u32,
        request: Option<u32>,
        geometry: Geometry,
        latest: &Incoming,
    ) -> Result<(), RmppStatus> {
        let growth = (self.state.opened.depths().receive() as u32 / 8).max(1);
        let transfer = &mut self.tables.transfers[index];
        if transfer.segment == transfer.segments {
            self.acknowledge(index, latest);
            self.deliver_message(index, request, geometry);
        } else if transfer.announced != 0
            && transfer.segment >= transfer.announced.div_ceil(PAYLOAD_LEN)
        {
            return Err(RmppStatus::INCONSISTENT_LAST);
        } else if transfer.segment == transfer.window {
            transfer.window = transfer.window.saturating_add(growth);
            self.acknowledge(index, latest);
        }
        Ok(())
    }

    /// A slot for a new transfer; `None` if there is no room for it or for what it announces.
    fn begin_reassembly(&mut self, agent: u32, announced: u32, first: &Incoming) -> Option<u32> {
        let is_request = !first.mad.is_response();
        let is_single = first.mad.rmpp().is_some_and(|header| header.is_last());
        let blocks = if is_single { 1 } else { announced.div_ceil(PAYLOAD_LEN).max(1) };
        if !self.has_room_for_blocks(agent, blocks)
            || (is_request && !self.has_room_for_request(agent))
        {
            return None;
        }
        if self.state.transfers_in_use >= self.state.config.limits().transfer_places() {
            self.forget_transfer(self.state.remembered.first()?);
        }
        let index = self.take_slot()?;
        self.state.transfers_in_use = self.state.transfers_in_use.wrapping_add(1);
        // A request's place in its agent's queue is taken now, so that it is there at the end.
        let record = &mut self.tables.agents[agent];
        record.receives_queued = record.receives_queued.wrapping_add(is_request.into());

        let slot = &mut self.tables.slots[index];
        slot.store_incoming(first);
        (slot.agent, slot.phase, slot.traits) = (agent, Phase::REASSEMBLING, Traits::empty());
        self.tables.transfers[index] = Transfer {
            chain: Chain::EMPTY,
            block: NIL,
            window: 1,
            announced,
            ..Transfer::new_zeroed()
        };
        self.state.reassembling.push_back(self.tables.slots, index);
        self.hash(index);
        self.start_timer(index, self.state.now.plus_nanos(TOTAL_TIME_NANOS));
        Some(index)
    }

    /// Stops the sender of a message that does not fit, and tells the agent.
    #[cold]
    fn refuse(&mut self, agent: u32, request: Option<u32>, segment: &Incoming) {
        self.count(Counter::TransfersRefused);
        self.send_control(segment, RmppType::STOP, RmppStatus::RESOURCES_EXHAUSTED, (0, 0));
        if let Some(request) = request {
            self.conclude(request, Err(SendFailure::ResponseTooLong));
        } else if let Some(index) = self.deliver_request(agent, segment) {
            self.tables.slots[index].progress.insert(Progress::REFUSED);
        }
    }

    /// Takes a transfer out of reassembly, and gives its blocks.
    fn stop_reassembling(&mut self, index: u32) -> Chain {
        let slot = &self.tables.slots[index];
        let is_request = !slot.load().is_response();
        let agent = &mut self.tables.agents[slot.agent];
        agent.receives_queued = agent.receives_queued.wrapping_sub(is_request.into());
        self.state.reassembling.remove(self.tables.slots, index);
        self.state.remembered.push_back(self.tables.slots, index);
        self.tables.slots[index].phase = Phase::REMEMBERED;
        self.tables.transfers[index].chain
    }

    #[inline(never)]
    fn deliver_message(&mut self, index: u32, request: Option<u32>, geometry: Geometry) {
        let chain = self.stop_reassembling(index);
        self.stop_timer(index);
        self.start_timer(index, self.state.now.plus_nanos(MEMORY_NANOS));
        self.count(Counter::TransfersReceived);

        let (first, agent) = (self.tables.slots[index].incoming(), self.tables.slots[index].agent);
        let holder = match request {
            Some(request) => {
                self.deliver_response(request, &first);
                Some(request)
            }
            None => self.deliver_request(agent, &first),
        };
        let Some(holder) = holder else { return self.free_received(agent, chain) };
        let whole_segments = chain.len.wrapping_sub(1).wrapping_mul(geometry.data_len());
        let data_len = whole_segments.wrapping_add(self.tables.transfers[index].data_len);
        self.tables.transfers[holder] = Transfer { chain, data_len, ..Transfer::new_zeroed() };
        self.tables.slots[holder].progress.insert(Progress::HAS_MESSAGE);
    }

    /// Discards a transfer that is not finished. One that is stays remembered.
    pub(super) fn abandon_reassembly(&mut self, index: u32) {
        if self.tables.slots[index].phase == Phase::REASSEMBLING {
            self.count(Counter::TransfersAborted);
            let chain = self.stop_reassembling(index);
            self.free_received(self.tables.slots[index].agent, chain);
            self.forget_transfer(index);
        }
    }

    fn forget_transfer(&mut self, index: u32) {
        self.state.remembered.remove(self.tables.slots, index);
        self.stop_timer(index);
        self.unhash(index);
        self.free_slot(index);
        self.state.transfers_in_use = self.state.transfers_in_use.wrapping_sub(1);
    }

    /// An incoming transfer's time is up.
    pub(super) fn expire_transfer(&mut self, index: u32) {
        if self.tables.slots[index].phase == Phase::REMEMBERED {
            return self.forget_transfer(index);
        }
        let first = self.tables.slots[index].incoming();
        self.send_control(&first, RmppType::ABORT, RmppStatus::TOTAL_TIME_TOO_LONG, (0, 0));
        self.abandon_reassembly(index);
    }

    pub(super) fn discard_transfer(&mut self, index: u32) {
        match self.tables.slots[index].phase {
            Phase::REMEMBERED => self.forget_transfer(index),
            _ => self.abandon_reassembly(index),
        }
    }

    /// Discards the incoming transfers of an agent that is leaving.
    pub(super) fn discard_transfers(&mut self, agent: u32) {
        for mut next in [self.state.remembered.first(), self.state.reassembling.first()] {
            while let Some(index) = next {
                let slot = &self.tables.slots[index];
                next = List::<QUEUE>::after(slot);
                if slot.agent == agent {
                    self.discard_transfer(index);
                }
            }
        }
    }
}
