//! The sending side of a QP: segmentation and, for RC, acknowledgements and retries.

use mad_core::Instant;
use mad_core::driver::CompletionStatus as Status;
use mad_core::qp::{QpState, QpType};
use mad_core::verbs::QpStatus;
use mad_core::wire::Opcode;

use super::congestion::Window;
use super::host::reorder;
use super::output::{Output, Stop};
use super::sequence::{MAX_MESSAGE_LEN, PathMtu, Sequence};
use super::{Action, Arrival, Envelope, Host, Request};
use crate::packet::opcode::*;
use crate::packet::{Headers, syndrome};

/// How often a long message asks for an acknowledgement (policy).
const ACK_EVERY: u32 = 16;
/// A loss leaves this much of the window, since only a later packet can show up the next loss
/// before a timeout does (policy).
const WINDOW_AFTER_LOSS: u16 = 16;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// A packet of a posted send.
#[derive(Clone, Copy, Debug)]
struct Place {
    psn: Sequence,
    send: usize,
    packet: u32,
}

#[derive(Clone, Copy, Debug)]
enum Timer {
    Off,
    Acknowledgement(Instant),
    ReceiverNotReady(Instant),
}

#[derive(Clone, Debug)]
pub(super) struct Requester {
    /// The oldest packet that is not acknowledged. It is of send 0.
    oldest: Place,
    /// The next to send, which a retry moves back.
    next: Place,
    /// The first PSN that has never been sent.
    unsent: Sequence,
    /// The reads and atomics that are under way.
    fetches: u8,
    timer: Timer,
    retries_spent: u8,
    rnr_retries_spent: u8,
    /// A retransmission has had no ACK yet, so further signs of a loss are of the earlier one.
    has_gone_back: bool,
    window: Window,
}

impl Requester {
    pub(super) const fn new(psn: Sequence) -> Self {
        let start = Place { psn, send: 0, packet: 0 };
        Self {
            oldest: start,
            next: start,
            unsent: psn,
            fetches: 0,
            timer: Timer::Off,
            retries_spent: 0,
            rnr_retries_spent: 0,
            has_gone_back: false,
            window: Window::OPEN,
        }
    }

    pub(super) fn unsent(&self) -> Sequence {
        self.unsent
    }

    pub(super) fn unacknowledged(&self) -> Sequence {
        self.oldest.psn
    }

    fn in_flight(&self) -> u32 {
        self.unsent.since(self.oldest.psn)
    }

    /// Whether no send has begun and not ended.
    pub(super) fn is_idle(&self) -> bool {
        self.in_flight() == 0 && self.oldest.packet == 0
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.timer {
            Timer::Off => None,
            Timer::Acknowledgement(at) | Timer::ReceiverNotReady(at) => Some(at),
        }
    }

    /// Forgets the sends that have begun, which are about to be flushed.
    pub(super) fn abandon(&mut self) {
        let psn = self.oldest.psn;
        (self.oldest.packet, self.fetches, self.timer) = (0, 0, Timer::Off);
        (self.next, self.unsent) = (self.oldest, psn);
    }

    /// Sends all that is unacknowledged again, with every retry restored.
    pub(super) fn start_over(&mut self) {
        if self.in_flight() != 0 {
            self.go_back();
        }
        self.retries_spent = 0;
    }

    pub(super) fn slow_down(&mut self) {
        self.window.halve(self.in_flight(), 1);
    }

    fn go_back(&mut self) {
        (self.next, self.timer, self.has_gone_back) = (self.oldest, Timer::Off, true);
    }

    fn retry(&mut self, status: &QpStatus) -> Result<(), Status> {
        if self.retries_spent >= status.retry_count().get() {
            return Err(Status::RETRIES_EXCEEDED);
        }
        self.retries_spent += 1;
        self.window.halve(self.in_flight(), WINDOW_AFTER_LOSS);
        self.go_back();
        Ok(())
    }

    /// Acts on the timer, if it is due. An error is the oldest send's.
    pub(super) fn expire(&mut self, now: Instant, status: &QpStatus) -> Result<(), Status> {
        match self.timer {
            Timer::ReceiverNotReady(at) if at <= now => self.timer = Timer::Off,
            Timer::Acknowledgement(at) if at <= now => self.retry(status)?,
            _ => {}
        }
        Ok(())
    }

    /// Sends what the window allows on RC. A failure is the oldest send's.
    pub(super) fn send_reliable(
        &mut self,
        now: Instant,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        if matches!(self.timer, Timer::ReceiverNotReady(_)) {
            return Ok(());
        }
        let outcome = self.fill_window(status, host, out);
        if let (Timer::Off, 1.., exponent @ 1..) =
            (self.timer, self.in_flight(), status.timeout().get())
        {
            self.timer = Timer::Acknowledgement(after(now, 4096 << (exponent & 31)));
        }
        outcome
    }

    fn fill_window(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        let window = self.window.size(out.link.window());
        while let ahead = self.next.psn.since(self.oldest.psn)
            && ahead < window
            && let Some(request) = host.send(self.next.send)
        {
            let (is_new, fetches) = (self.next.psn == self.unsent, request.action.fetches());
            let must_wait = status.state() != QpState::Rts
                || (request.is_fenced && self.fetches != 0)
                || (fetches && self.fetches >= status.initiator_depth().max(1));
            if is_new && self.next.packet == 0 && must_wait {
                break;
            }
            let asks = ahead + 1 == window || self.next.psn.0.is_multiple_of(ACK_EVERY);
            match self.send_packet(status, host, out, &request, RC, asks) {
                // It fails in its turn, when all before it have been acknowledged.
                Err(Stop::Failed(_)) if self.next.send != 0 => break,
                outcome => outcome?,
            }
            if is_new {
                self.unsent = self.next.psn;
                self.fetches = self.fetches.saturating_add(fetches.into());
            }
        }
        Ok(())
    }

    /// Sends the next packet, and moves on by the PSNs that it covers.
    fn send_packet(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
        request: &Request,
        transport: u8,
        asks_for_ack: bool,
    ) -> Result<(), Stop> {
        let (Place { psn, send, packet }, mtu) = (self.next, PathMtu::of(status));
        let (offset, left) = (mtu.offset(packet), mtu.packets(request.len).saturating_sub(packet));
        let (covered, len) = match request.action.fetches() {
            true => (left, 0),
            false => (1, mtu.payload(request.len, packet)),
        };
        let is_last = covered >= left;
        let position = match (packet == 0, is_last) {
            (true, false) => SEND_FIRST,
            (false, false) => SEND_MIDDLE,
            (false, true) => SEND_LAST + u8::from(request.immediate.is_some()),
            (true, true) => SEND_ONLY + u8::from(request.immediate.is_some()),
        };
        let mut headers = Headers::new(0);
        let operation;
        (operation, headers.remote) = match request.action {
            Action::Fail(status) => return Err(status.into()),
            _ if request.len > MAX_MESSAGE_LEN => return Err(Status::LOCAL_LENGTH_ERROR.into()),
            Action::Send => (position, headers.remote),
            Action::Write(to) => (WRITE_FIRST + position, to),
            _ if transport != RC => return Err(Status::LOCAL_QP_OPERATION_ERROR.into()),
            // A read that is retried asks only for what is still missing.
            Action::Read(from) => (READ_REQUEST, from.plus(offset.into())),
            _ if request.len != 8 => return Err(Status::LOCAL_LENGTH_ERROR.into()),
            Action::CompareSwap { target, expected, new } => {
                (headers.operand, headers.compare) = (new, expected);
                (COMPARE_SWAP, target)
            }
            Action::FetchAdd { target, addend } => {
                headers.operand = addend;
                (FETCH_ADD, target)
            }
        };
        headers.dma_len = request.len.saturating_sub(offset);
        headers.immediate = request.immediate.unwrap_or(0);
        headers
            .bth
            .set_opcode(Opcode::new(transport | operation))
            .set_solicited(request.is_solicited && is_last)
            .set_ack_request(transport == RC && (is_last || asks_for_ack));
        let fill = &mut |into: &mut [u8]| host.gather(send, offset, into);
        out.send_to_peer(status, &mut headers, psn, len, fill)?;

        let (send, packet) = if is_last { (send + 1, 0) } else { (send, packet + 1) };
        self.next = Place { psn: psn.plus(covered), send, packet };
        Ok(())
    }

    /// Sends on a QP that gets no acknowledgements. A failure is the oldest send's.
    pub(super) fn send_unreliable(
        &mut self,
        qp_type: QpType,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        // SQD lets a message that has begun finish.
        while (status.state() == QpState::Rts || !self.is_idle())
            && let Some(request) = host.send(0)
        {
            match qp_type {
                QpType::Uc => self.send_packet(status, host, out, &request, UC, false)?,
                _ => self.send_datagram(status, host, out, &request)?,
            }
            self.next.send = 0;
            (self.oldest, self.unsent) = (self.next, self.next.psn);
            if self.next.packet == 0 {
                host.complete_send(Status::SUCCESS);
            }
        }
        Ok(())
    }

    fn send_datagram(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
        request: &Request,
    ) -> Result<(), Stop> {
        let to = match (request.action, host.destination()) {
            (Action::Send, Some(destination)) => destination,
            (Action::Fail(status), _) => return Err(status.into()),
            _ => return Err(Status::LOCAL_QP_OPERATION_ERROR.into()),
        };
        let (port, len) = (status.port(), request.len as usize);
        if len > out.link.mtu(port).bytes().unwrap_or(256) {
            return Err(Status::LOCAL_LENGTH_ERROR.into());
        }
        let pkey = out.link.pkey(port, status.pkey_index());
        let pkey = pkey.ok_or(Status::LOCAL_QP_OPERATION_ERROR)?;
        let qkey = to.qkey().or_own(status.qkey());
        let mut headers = Headers::datagram(out.number, to.qpn(), pkey, qkey);
        headers.bth.set_solicited(request.is_solicited).set_psn(self.next.psn.0);
        if let Some(immediate) = request.immediate {
            headers.bth.set_opcode(Opcode::UD_SEND_ONLY_WITH_IMMEDIATE);
            headers.immediate = immediate;
        }
        let envelope = Envelope::new(port, out.number, to.route());
        out.send(&envelope, &headers, len, &mut |into| host.gather(0, 0, into))?;
        self.next.psn = self.next.psn.plus(1);
        Ok(())
    }

    /// Counts up to `most` more packets of the oldest send as done, and completes it with its last.
    fn retire(&mut self, host: &mut dyn Host, request: &Request, mtu: PathMtu, most: u32) {
        let left = mtu.packets(request.len).saturating_sub(self.oldest.packet);
        let count = most.min(left);
        let overtakes = self.next.psn.since(self.oldest.psn) < count;
        self.oldest.psn = self.oldest.psn.plus(count);
        self.oldest.packet += count;
        if count == left {
            (self.oldest.packet, self.next.send) = (0, self.next.send.saturating_sub(1));
            self.fetches = self.fetches.saturating_sub(request.action.fetches().into());
            host.complete_send(Status::SUCCESS);
        }
        if overtakes {
            self.next = self.oldest;
        }
        self.window.acknowledge(count);
        (self.timer, self.has_gone_back) = (Timer::Off, false);
        (self.retries_spent, self.rnr_retries_spent) = (0, 0);
    }

    /// Acts on an acknowledgement or a read response. An error is the oldest send's.
    pub(super) fn receive(
        &mut self,
        now: Instant,
        status: &QpStatus,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
    ) -> Result<(), Status> {
        let (headers, mtu) = (&arrival.headers, PathMtu::of(status));
        let (psn, operation) = (Sequence(headers.bth.psn()), headers.bth.opcode().get());
        let verdict = (operation == ACKNOWLEDGE).then_some(headers.syndrome);
        let is_reserved = matches!(verdict, Some(0x40..syndrome::SEQUENCE_ERROR | 0x64..));
        if psn.since(self.oldest.psn) >= self.in_flight() || is_reserved {
            return Ok(());
        }
        // Any response acknowledges all before it, but only its own completes a read or an atomic.
        let end = psn.plus(matches!(verdict, Some(..=syndrome::ACK)).into());
        while let wanted @ 1.. = end.since(self.oldest.psn) {
            match host.send(0).filter(|oldest| !oldest.action.fetches()) {
                Some(oldest) => self.retire(host, &oldest, mtu, wanted),
                None => return self.notice_loss(status),
            }
        }
        match verdict {
            None => self.take_fetched(host, mtu, arrival),
            Some(..=syndrome::ACK) => Ok(()),
            Some(syndrome::SEQUENCE_ERROR) => self.notice_loss(status),
            Some(syndrome::INVALID_REQUEST) => Err(Status::REMOTE_INVALID_REQUEST),
            Some(syndrome::ACCESS_ERROR) => Err(Status::REMOTE_ACCESS_ERROR),
            Some(syndrome::OPERATION_ERROR) => Err(Status::REMOTE_OPERATION_ERROR),
            Some(not_ready) => self.wait_for_receiver(now, status, not_ready & 0x1f),
        }
    }

    fn notice_loss(&mut self, status: &QpStatus) -> Result<(), Status> {
        if self.has_gone_back { Ok(()) } else { self.retry(status) }
    }

    fn wait_for_receiver(
        &mut self,
        now: Instant,
        status: &QpStatus,
        code: u8,
    ) -> Result<(), Status> {
        if matches!(self.timer, Timer::ReceiverNotReady(_)) {
            return Ok(());
        }
        if let allowed @ ..RNR_RETRY_FOR_EVER = status.rnr_retry_count().get() {
            if self.rnr_retries_spent >= allowed {
                return Err(Status::RNR_RETRIES_EXCEEDED);
            }
            self.rnr_retries_spent += 1;
        }
        // From code 2 on, every second one doubles.
        let micros: u32 = match code {
            0 => 655_360,
            1 => 10,
            _ => (10 + 5 * u32::from(code % 2)) << (code / 2),
        };
        // The peer is there, so earlier timeouts say nothing about the path. Soft-RoCE goes on to
        // report a sequence error, which must not cut the wait short.
        self.start_over();
        self.timer = Timer::ReceiverNotReady(after(now, u64::from(micros) * 1000));
        Ok(())
    }

    /// Stores one response packet of the oldest read or atomic.
    fn take_fetched(
        &mut self,
        host: &mut dyn Host,
        mtu: PathMtu,
        arrival: &Arrival<'_>,
    ) -> Result<(), Status> {
        let request = host.send(0).ok_or(Status::BAD_RESPONSE)?;
        let old = reorder(host, arrival.headers.operand).to_be_bytes();
        let data = match (request.action, arrival.headers.bth.opcode().get()) {
            (Action::Read(_), READ_RESPONSE_FIRST..=READ_RESPONSE_ONLY) => arrival.payload,
            (Action::CompareSwap { .. } | Action::FetchAdd { .. }, ATOMIC_ACKNOWLEDGE) => &old,
            _ => return Err(Status::BAD_RESPONSE),
        };
        if data.len() != mtu.payload(request.len, self.oldest.packet) {
            return Err(Status::BAD_RESPONSE);
        }
        host.scatter(mtu.offset(self.oldest.packet), data)?;
        self.retire(host, &request, mtu, 1);
        Ok(())
    }
}

fn after(now: Instant, nanos: u64) -> Instant {
    Instant::from_nanos(now.as_nanos().saturating_add(nanos))
}
