//! A connection's messages: its open request with the retries, and its last reply.

use super::actions::Actions;
use super::path::millis;
use crate::wire::connection::Rtu;
use crate::wire::{AttributeId, Lid, Mad};
use crate::{Address, Instant};

/// A message that has come.
pub(super) struct Input<'a> {
    pub port: u8,
    /// The one of that port's LIDs to which it was sent.
    pub lid: Lid,
    /// The sender's CM.
    pub source: Address,
    pub mad: &'a Mad,
}

/// How far a REQ, DREQ, LAP or SIDR_REQ has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    /// It waits for the QP to move.
    Written,
    Queued,
    Sent,
    /// An MRA has come.
    Acknowledged,
}

#[derive(Clone, Copy)]
pub(super) struct Retries {
    /// The wait for each answer, in milliseconds.
    pub wait: u32,
    pub count: u8,
}

#[derive(Clone)]
pub(super) struct Exchange {
    pub local_id: u32,
    pub remote_id: u32,
    /// As the REQ set them.
    pub agreed: Retries,
    pub response_timeout: u8,
    /// What the message that awaits an answer has left.
    pub left: Retries,
    pub has_had_mra: bool,
    pub deadline: Option<Instant>,

    /// Counts requests. It is the low half of their TIDs, so that a late LAP can be told.
    serial: u32,
    pub stage: Stage,
    pub request: Mad,
    /// The origin of a message that waits for the QP. It lies in `request`, while none is open.
    pub held: Option<(u8, Lid, Address)>,

    /// The TID and the source of the message that is being answered.
    pub remote_tid: u64,
    pub reply_port: u8,
    pub reply_to: Address,
    pub is_reply_queued: bool,
    pub is_reply_sent: bool,
    /// It is kept, as a repeated message draws it again.
    pub reply: Mad,
}

impl Exchange {
    #[inline(always)]
    pub(super) const fn idle() -> Self {
        Self {
            local_id: 0,
            remote_id: 0,
            agreed: Retries { wait: 0, count: 0 },
            response_timeout: 0,
            left: Retries { wait: 0, count: 0 },
            has_had_mra: false,
            deadline: None,
            serial: 0,
            stage: Stage::Idle,
            request: Mad::ZERO,
            held: None,
            remote_tid: 0,
            reply_port: 0,
            reply_to: Address::DIRECTED,
            is_reply_queued: false,
            is_reply_sent: false,
            reply: Mad::ZERO,
        }
    }

    /// The active side waits for the way there and back, too.
    pub(super) fn set_timeouts(&mut self, packet_life: u8, response_timeout: u8, count: u8) {
        let wait = millis(packet_life).saturating_mul(2).saturating_add(millis(response_timeout));
        (self.agreed, self.response_timeout) = (Retries { wait, count }, response_timeout);
    }

    pub(super) fn tid(&self) -> u64 {
        u64::from(self.local_id) << 32 | u64::from(self.serial)
    }

    /// Starts a request in place of the open one. `write` is a message's `write`.
    pub(super) fn new_request<'a, M>(&'a mut self, write: fn(&'a mut Mad, u64) -> M) -> M {
        self.expect_answer();
        self.held = None;
        (self.serial, self.stage) = (self.serial.wrapping_add(1), Stage::Written);
        let tid = self.tid();
        write(&mut self.request, tid)
    }

    /// [`Self::new_request`] for a reply.
    pub(super) fn new_reply<'a, M>(&'a mut self, write: fn(&'a mut Mad, u64) -> M) -> M {
        (self.is_reply_queued, self.is_reply_sent) = (false, false);
        write(&mut self.reply, self.remote_tid)
    }

    /// Writes the two ids, with which every reply but a SIDR_REP starts.
    pub(super) fn finish_reply(&mut self) -> Actions {
        Rtu(&mut self.reply).set_local_id(self.local_id).set_remote_id(self.remote_id);
        Actions::REPLY
    }

    /// The same for a DREQ or a LAP.
    pub(super) fn finish_request(&mut self) -> Actions {
        Rtu(&mut self.request).set_local_id(self.local_id).set_remote_id(self.remote_id);
        Actions::REQUEST
    }

    /// Lets the messages go that were waiting for the QP.
    pub(super) fn release(&mut self, actions: &Actions) {
        self.is_reply_queued |= actions.sends_reply;
        if actions.sends_request && self.stage == Stage::Written {
            self.stage = Stage::Queued;
        }
    }

    /// Keeps the latest message, unless an earlier one ends the connection. A DREQ of our own makes
    /// any needless.
    pub(super) fn hold(&mut self, input: &Input<'_>) {
        let ends =
            [AttributeId::CM_REJ, AttributeId::CM_DREQ].contains(&self.request.attribute_id());
        if self.stage == Stage::Idle && !(ends && self.held.is_some()) {
            (self.request, self.held) = (*input.mad, Some((input.port, input.lid, input.source)));
        }
    }

    pub(super) fn answer_to(&mut self, input: &Input<'_>) {
        (self.remote_tid, self.reply_port, self.reply_to) =
            (input.mad.tid(), input.port, input.source);
    }

    /// Answers a repeated message with the last reply, if that is of this kind.
    pub(super) fn repeat(&mut self, kind: AttributeId, input: &Input<'_>) -> Actions {
        if self.reply.attribute_id() != kind {
            return Actions::NONE;
        }
        self.answer_to(input);
        self.reply.set_tid(input.mad.tid());
        Actions::REPLY
    }

    pub(super) fn expect_answer(&mut self) {
        self.stop_waiting();
        (self.left, self.has_had_mra) = (self.agreed, false);
    }

    pub(super) fn stop_waiting(&mut self) {
        (self.stage, self.deadline) = (Stage::Idle, None);
    }

    /// Has the open request time out at once, and its answer ignored.
    pub(super) fn abandon(&mut self) {
        (self.stage, self.deadline, self.left.count) = (Stage::Idle, Some(Instant::ZERO), 0);
        self.serial = self.serial.wrapping_add(1);
    }

    pub(super) fn wait(&mut self, now: Instant, milliseconds: u32) {
        self.deadline = Some(now.plus_nanos(u64::from(milliseconds).saturating_mul(1_000_000)));
    }

    /// Spends a retry, if one is left.
    pub(super) fn retry(&mut self) -> bool {
        self.stop_waiting();
        self.left.count.checked_sub(1).map(|count| self.left.count = count).is_some()
    }
}
