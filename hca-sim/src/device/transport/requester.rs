//! The sending side of a connected QP: segmentation and, for RC, acknowledgements and retries.

use std::collections::VecDeque;
use std::time::Duration;

use mad_core::Instant;
use mad_core::driver::CompletionStatus;
use mad_core::qp::QpState;
use mad_core::wire::Bth;

use super::frame::{Frame, Position, Sequence, Syndrome, packets_for, rnr_wait};
use super::memory::{gather, reorder, scatter};
use super::pacing;
use super::qp::Qp;
use super::{Action, Env, Piece, Queue, Send, Service, Span};

/// The packets that may be unacknowledged, and how often an acknowledgement is asked for (policy).
const WINDOW: u32 = pacing::BURST;
const ACK_EVERY: u32 = 16;
const MAX_MESSAGE_LEN: u64 = 1 << 31;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// A request that has its PSNs.
struct InFlight {
    send: Send,
    first: Sequence,
    count: u32,
}

#[derive(Default)]
pub(super) struct Requester {
    in_flight: VecDeque<InFlight>,
    /// The oldest PSN that is not acknowledged.
    pub(super) unacknowledged: Sequence,
    /// The next PSN to send, which a retry moves back.
    cursor: Sequence,
    /// The first PSN that no request has.
    pub(super) next_new: Sequence,
    /// On UC, the packets that have gone of the oldest posted request.
    unreliable_sent: u32,
    timer: Option<Timer>,
    retries_spent: u8,
    rnr_retries_spent: u8,
    /// A retransmission has had no ACK yet, so further sequence errors are of the earlier loss.
    has_gone_back: bool,
}

#[derive(Clone, Copy)]
enum Timer {
    Acknowledgement(Instant),
    ReceiverNotReady(Instant),
}

impl Requester {
    pub(super) fn start_at(&mut self, psn: Sequence) {
        (self.unacknowledged, self.cursor, self.next_new) = (psn, psn, psn);
    }

    /// Sends all that is unacknowledged again, with every retry restored.
    pub(super) fn resend_all(&mut self) {
        if !self.is_idle() {
            (self.cursor, self.timer, self.has_gone_back) = (self.unacknowledged, None, true);
        }
        self.retries_spent = 0;
    }

    pub(super) fn take_psns(&mut self, count: u32) -> Sequence {
        let first = self.next_new;
        self.next_new = first.plus(count);
        first
    }

    pub(super) fn begun(&self) -> impl Iterator<Item = &Send> {
        self.in_flight.iter().map(|in_flight| &in_flight.send)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.unreliable_sent == 0
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timer.map(|(Timer::Acknowledgement(at) | Timer::ReceiverNotReady(at))| at)
    }

    /// Removes the requests in flight, oldest first.
    pub(super) fn abandon(&mut self) -> impl Iterator<Item = Send> {
        (self.timer, self.unreliable_sent) = (None, 0);
        self.in_flight.drain(..).map(|in_flight| in_flight.send)
    }
}

impl Qp {
    fn packet_count(&self, send: &Send) -> u32 {
        packets_for(send.len().min(MAX_MESSAGE_LEN), self.mtu())
    }

    /// Sends the packet at `index` of a request, and says how many PSNs that covers.
    fn send_packet(
        &self,
        env: &mut Env<'_>,
        send: &Send,
        psn: Sequence,
        index: u32,
    ) -> Result<u32, CompletionStatus> {
        let (count, offset) = (self.packet_count(send), u64::from(index) * self.mtu() as u64);
        let (position, immediate) = (Position::of(index, count), send.immediate);
        let is_atomic = send.fetches() && !matches!(send.action, Action::Read(_));
        if send.len() > MAX_MESSAGE_LEN || (is_atomic && send.len() != 8) {
            return Err(CompletionStatus::LOCAL_LENGTH_ERROR);
        }
        let left = send.len() - offset;
        let data = &match send.action {
            Action::Send | Action::Write(_) => {
                gather(env.host, self.number, &send.pieces, offset, self.mtu().min(left as usize))?
            }
            _ => Vec::new(),
        };
        let frame = match send.action {
            Action::Send => Frame::Send { position, immediate, data },
            Action::Write(to) => {
                Frame::Write { position, target: Some((to, send.len() as u32)), immediate, data }
            }
            // A read that is retried asks only for what is still missing.
            Action::Read(from) => {
                Frame::ReadRequest { source: from.plus(offset), len: left as u32 }
            }
            Action::CompareSwap { target, expected, new } => {
                Frame::Atomic { target, operand: new, expected: Some(expected) }
            }
            Action::FetchAdd { target, addend } => {
                Frame::Atomic { target, operand: addend, expected: None }
            }
            Action::Invalid(status) => return Err(status),
            Action::Datagram(_) | Action::Raw { .. } => {
                return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR);
            }
        };
        let mut bth = Bth::default();
        bth.set_solicited(send.solicited && position.last).set_ack_request(
            self.service == Service::Rc && (position.last || psn.0.is_multiple_of(ACK_EVERY)),
        );
        self.emit(env, psn, &frame, bth);
        Ok(if send.fetches() { count - index } else { 1 })
    }

    /// Sends the next packet of a request on UC, and says whether that was its last.
    pub(super) fn send_unreliable(
        &mut self,
        env: &mut Env<'_>,
        send: &Send,
    ) -> Result<bool, CompletionStatus> {
        if send.fetches() {
            return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR);
        }
        let index = std::mem::take(&mut self.requester.unreliable_sent);
        let psn = self.requester.take_psns(1);
        self.send_packet(env, send, psn, index)?;
        self.requester.unreliable_sent = (index + 1) % self.packet_count(send);
        Ok(self.requester.is_idle())
    }

    /// Gives the next posted request its PSNs, unless it must wait.
    fn begin_next(&mut self) -> bool {
        let fetches_open =
            self.requester.in_flight.iter().filter(|in_flight| in_flight.send.fetches()).count();
        let depth = usize::from(self.attributes.initiator_depth().max(1));
        let is_allowed = self.state() == QpState::Rts;
        let can_begin = self.sends.front().is_some_and(|send| {
            is_allowed
                && !(send.fenced && fetches_open > 0)
                && !(send.fetches() && fetches_open >= depth)
        });
        let Some(send) = can_begin.then(|| self.sends.pop_front()).flatten() else {
            return false;
        };
        let count = self.packet_count(&send);
        let first = self.requester.take_psns(count);
        self.requester.in_flight.push_back(InFlight { send, first, count });
        true
    }

    pub(super) fn advance_reliable(&mut self, env: &mut Env<'_>) {
        match self.requester.timer {
            Some(Timer::ReceiverNotReady(at)) if at > env.now => return,
            Some(Timer::ReceiverNotReady(_)) => self.requester.timer = None,
            Some(Timer::Acknowledgement(at)) if at <= env.now => self.retry_from_oldest(env),
            _ => {}
        }
        while self.state() != QpState::Error
            && self.requester.cursor.since(self.requester.unacknowledged) < WINDOW
            && (self.requester.cursor != self.requester.next_new || self.begin_next())
        {
            if pacing::room(env) == 0 {
                return self.pause(env);
            }
            let psn = self.requester.cursor;
            let is_in = |in_flight: &&InFlight| psn.since(in_flight.first) < in_flight.count;
            let Some(in_flight) = self.requester.in_flight.iter().rev().find(is_in) else { break };
            match self.send_packet(env, &in_flight.send, psn, psn.since(in_flight.first)) {
                Ok(covered) => self.requester.cursor = psn.plus(covered),
                // It fails in its turn, when all before it have been acknowledged.
                Err(_)
                    if self.requester.unacknowledged.since(in_flight.first) >= in_flight.count =>
                {
                    break;
                }
                Err(status) => return self.fail_oldest(env, status),
            }
        }
        if let exponent @ 1.. = self.attributes.timeout().get()
            && !self.requester.is_idle()
        {
            let deadline = env.now + Duration::from_nanos(4096 << exponent);
            self.requester.timer.get_or_insert(Timer::Acknowledgement(deadline));
        }
    }

    /// Spends a retry on sending again from the oldest unacknowledged packet. With none left, an
    /// armed QP migrates.
    fn retry_from_oldest(&mut self, env: &mut Env<'_>) {
        if self.requester.retries_spent >= self.attributes.retry_count().get() {
            if !(self.is_armed() && self.migrate(env)) {
                self.fail_oldest(env, CompletionStatus::RETRIES_EXCEEDED);
            }
            return;
        }
        let requester = &mut self.requester;
        requester.retries_spent += 1;
        (requester.cursor, requester.timer) = (requester.unacknowledged, None);
        requester.has_gone_back = true;
    }

    fn notice_loss(&mut self, env: &mut Env<'_>) {
        if !self.requester.has_gone_back {
            self.retry_from_oldest(env);
        }
    }

    fn fail_oldest(&mut self, env: &mut Env<'_>, status: CompletionStatus) {
        if let Some(in_flight) = self.requester.in_flight.pop_front() {
            env.host.complete(self.number, in_flight.send.done(status));
        }
        self.enter_error(env);
    }

    /// Counts `count` more packets of the oldest request as done, and completes it with its last.
    fn retire(&mut self, env: &mut Env<'_>, count: u32) {
        let requester = &mut self.requester;
        let done = requester.unacknowledged.plus(count);
        if requester.cursor.since(requester.unacknowledged) < count {
            requester.cursor = done;
        }
        requester.unacknowledged = done;
        (requester.timer, requester.has_gone_back) = (None, false);
        (requester.retries_spent, requester.rnr_retries_spent) = (0, 0);
        if requester
            .in_flight
            .front()
            .is_some_and(|in_flight| in_flight.first.plus(in_flight.count) == done)
            && let Some(in_flight) = requester.in_flight.pop_front()
        {
            env.host.complete(self.number, in_flight.send.done(CompletionStatus::SUCCESS));
        }
    }

    /// Takes all before `end` as received. It stops at a read or an atomic, which only its own
    /// response completes, and then says `false`: that response has been lost.
    fn acknowledge_before(&mut self, env: &mut Env<'_>, end: Sequence) -> bool {
        while let wanted @ 1.. = end.since(self.requester.unacknowledged) {
            let Some(oldest) =
                self.requester.in_flight.front().filter(|in_flight| !in_flight.send.fetches())
            else {
                return false;
            };
            let left = oldest.first.plus(oldest.count).since(self.requester.unacknowledged);
            self.retire(env, wanted.min(left));
        }
        true
    }

    pub(super) fn take_response(&mut self, env: &mut Env<'_>, psn: Sequence, frame: &Frame<'_>) {
        let oldest = self.requester.unacknowledged;
        if psn.since(oldest) >= self.requester.next_new.since(oldest) {
            return;
        }
        let is_ack = matches!(frame, Frame::Ack { syndrome: Syndrome::Ack, .. });
        if !self.acknowledge_before(env, psn.plus(is_ack.into())) {
            return self.notice_loss(env);
        }
        let failure = match *frame {
            Frame::Ack { syndrome: Syndrome::SequenceError, .. } => return self.notice_loss(env),
            Frame::Ack { syndrome: Syndrome::ReceiverNotReady(code), .. } => {
                self.wait_for_receiver(env, code)
            }
            Frame::Ack { syndrome: Syndrome::InvalidRequest, .. } => {
                Err(CompletionStatus::REMOTE_INVALID_REQUEST)
            }
            Frame::Ack { syndrome: Syndrome::AccessError, .. } => {
                Err(CompletionStatus::REMOTE_ACCESS_ERROR)
            }
            Frame::Ack { syndrome: Syndrome::OperationError, .. } => {
                Err(CompletionStatus::REMOTE_OPERATION_ERROR)
            }
            Frame::ReadResponse { data, .. } => self.take_fetched(env, psn, data, true),
            Frame::AtomicAck { old, .. } => {
                let old = reorder(env.host, old.to_be_bytes());
                self.take_fetched(env, psn, &old, false)
            }
            _ => Ok(()),
        };
        if let Err(status) = failure {
            self.fail_oldest(env, status);
        }
    }

    fn wait_for_receiver(&mut self, env: &Env<'_>, code: u8) -> Result<(), CompletionStatus> {
        let (requester, allowed) = (&mut self.requester, self.attributes.rnr_retry_count().get());
        if matches!(requester.timer, Some(Timer::ReceiverNotReady(_))) {
            return Ok(());
        }
        if allowed != RNR_RETRY_FOR_EVER {
            if requester.rnr_retries_spent >= allowed {
                return Err(CompletionStatus::RNR_RETRIES_EXCEEDED);
            }
            requester.rnr_retries_spent += 1;
        }
        // The peer is there, so earlier timeouts say nothing about the path.
        (requester.cursor, requester.retries_spent) = (requester.unacknowledged, 0);
        requester.timer = Some(Timer::ReceiverNotReady(env.now + rnr_wait(code)));
        Ok(())
    }

    /// Scatters one response packet of the oldest read or atomic.
    fn take_fetched(
        &mut self,
        env: &mut Env<'_>,
        psn: Sequence,
        data: &[u8],
        is_read: bool,
    ) -> Result<(), CompletionStatus> {
        let Some(InFlight { send, first, .. }) = self.requester.in_flight.front() else {
            return Ok(());
        };
        let offset = u64::from(psn.since(*first)) * self.mtu() as u64;
        let is_expected = send.fetches()
            && is_read == matches!(send.action, Action::Read(_))
            && data.len() as u64 == (send.len() - offset).min(self.mtu() as u64);
        if !is_expected {
            return Err(CompletionStatus::BAD_RESPONSE);
        }
        let span_of = |piece: &Piece| match piece {
            Piece::Memory(span) => Some(*span),
            Piece::Inline(_) => None,
        };
        let spans: Option<Vec<Span>> = send.pieces.iter().map(span_of).collect();
        let spans = spans.ok_or(CompletionStatus::LOCAL_QP_OPERATION_ERROR)?;
        scatter(env.host, (self.number, Queue::Send), &spans, offset, data)?;
        self.retire(env, 1);
        Ok(())
    }
}
