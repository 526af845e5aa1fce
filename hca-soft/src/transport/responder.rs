//! The receiving side of a connected QP: order, reassembly, access checks and, for RC, answers.

use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::verbs::{QpStatus, RemoteAddress, WorkKind};

use super::host::reorder;
use super::output::{Output, Stop};
use super::sequence::{MAX_MESSAGE_LEN, PathMtu, Sequence};
use super::{Arrival, Event, Host};
use crate::packet::opcode::*;
use crate::packet::{Headers, syndrome};

/// The place of one read or atomic of the peer's, until it has been answered and can no longer be
/// asked for again.
#[derive(Clone, Copy, Debug)]
pub struct Resource {
    psn: Sequence,
    msn: u32,
    /// What a read reads. An atomic keeps in the address what was there.
    source: RemoteAddress,
    len: u32,
    /// The packets of its answer that have gone.
    sent: u32,
    is_atomic: bool,
    is_repeat: bool,
}

impl Resource {
    /// What storage starts as.
    pub const EMPTY: Self = Self {
        psn: Sequence(0),
        msn: 0,
        source: RemoteAddress::new(0, 0),
        len: 0,
        sent: 0,
        is_atomic: false,
        is_repeat: false,
    };

    fn is_unanswered(&self, mtu: PathMtu) -> bool {
        self.sent < mtu.packets(self.len)
    }
}

/// The message of which some packets have come.
#[derive(Clone, Copy, Debug)]
struct Message {
    received: u32,
    /// For a write, its target and length.
    write: Option<(RemoteAddress, u32)>,
}

/// Why a request is not carried out.
#[derive(Clone, Copy)]
enum Refusal {
    NotReady,
    Invalid,
    Access,
    /// The host's bus failed.
    Bus,
    /// The receive that it was to fill has failed.
    Receive(CompletionStatus),
}

fn moved(succeeded: bool) -> Result<(), Refusal> {
    if succeeded { Ok(()) } else { Err(Refusal::Bus) }
}

/// An acknowledgement that waits for the link, and for the answers to earlier reads and atomics.
#[derive(Clone, Copy, Debug)]
struct Answer {
    psn: Sequence,
    syndrome: u8,
}

#[derive(Clone, Debug)]
pub(super) struct Responder {
    expected: Sequence,
    /// The MSN: the messages completed, which every acknowledgement reports.
    msn: u32,
    message: Option<Message>,
    answer: Option<Answer>,
    /// How many of the host's resources are in use. The newest is first.
    resources: u8,
    /// Whether one of them may be unanswered.
    has_responses: bool,
    /// It has sent a NAK for `expected`, and drops later packets silently until that one comes.
    has_complained: bool,
    /// It takes no more requests, and the QP enters ERR once the answers have gone.
    has_failed: bool,
    failure_event: Option<Event>,
}

impl Responder {
    pub(super) const fn new(expected: Sequence) -> Self {
        Self {
            expected,
            msn: 0,
            message: None,
            answer: None,
            resources: 0,
            has_responses: false,
            has_complained: false,
            has_failed: false,
            failure_event: None,
        }
    }

    pub(super) fn expected(&self) -> Sequence {
        self.expected
    }

    pub(super) fn has_output(&self) -> bool {
        self.answer.is_some() || self.has_responses || self.has_failed
    }

    pub(super) fn receive(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
    ) {
        let bth = &arrival.headers.bth;
        let (psn, is_reliable) = (Sequence(bth.psn()), bth.opcode().get() & TRANSPORT == RC);
        if self.has_failed {
            return;
        }
        if psn != self.expected {
            if !is_reliable {
                // UC loses the message that had the gap, and starts again with the next.
                self.message = None;
            } else if psn.is_before(self.expected) {
                return self.repeat(status, host, &arrival.headers);
            } else {
                if !core::mem::replace(&mut self.has_complained, true) {
                    let syndrome = syndrome::SEQUENCE_ERROR;
                    self.answer = Some(Answer { psn: self.expected, syndrome });
                }
                return;
            }
        }
        let is_message = bth.opcode().get() & !TRANSPORT < READ_REQUEST;
        let outcome = match is_message {
            true => self.take_message(status, host, arrival, is_reliable).map(|()| 1),
            false => self.take_fetch(status, host, &arrival.headers),
        };
        match outcome {
            Ok(psns) => {
                (self.expected, self.has_complained) = (psn.plus(psns), false);
                // An answer that still waits is out of date. That to a fetch stands for an ACK.
                let asks = is_reliable && (bth.ack_request() || self.answer.is_some());
                let ack = Answer { psn, syndrome: syndrome::ACK };
                self.answer = (asks && is_message).then_some(ack);
            }
            Err(refusal) => self.refuse(status, host, psn, refusal, is_reliable),
        }
    }

    fn refuse(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        psn: Sequence,
        refusal: Refusal,
        is_reliable: bool,
    ) {
        let (syndrome, event) = match refusal {
            Refusal::Receive(status) => {
                host.complete_receive(Err(status));
                match status {
                    CompletionStatus::LOCAL_LENGTH_ERROR => (syndrome::INVALID_REQUEST, None),
                    _ => (syndrome::OPERATION_ERROR, None),
                }
            }
            Refusal::Bus => (syndrome::OPERATION_ERROR, None),
            _ if !is_reliable => return self.message = None,
            Refusal::NotReady => (syndrome::NOT_READY | status.min_rnr_timer().get(), None),
            Refusal::Invalid => (syndrome::INVALID_REQUEST, Some(Event::InvalidRequest)),
            Refusal::Access => (syndrome::ACCESS_ERROR, Some(Event::AccessError)),
        };
        self.answer = is_reliable.then_some(Answer { psn, syndrome });
        (self.has_complained, self.failure_event) = (true, event);
        self.has_failed = !matches!(refusal, Refusal::NotReady);
    }

    /// Answers a request that has been carried out before.
    fn repeat(&mut self, status: &QpStatus, host: &mut dyn Host, headers: &Headers) {
        let (psn, operation) = (Sequence(headers.bth.psn()), headers.bth.opcode().get());
        if operation < READ_REQUEST {
            let ack = Answer { psn: self.expected.previous(), syndrome: syndrome::ACK };
            self.answer.get_or_insert(ack);
            return;
        }
        let (mtu, is_atomic) = (PathMtu::of(status), operation != READ_REQUEST);
        let packets = if is_atomic { 1 } else { mtu.packets(headers.dma_len) };
        // One that is no longer kept has been answered, or the peer could not have made later ones.
        let is_original = |kept: &&mut Resource| {
            kept.is_atomic == is_atomic && psn.since(kept.psn) + packets <= mtu.packets(kept.len)
        };
        if let Some(kept) = self.kept(host).iter_mut().find(is_original) {
            if !is_atomic {
                (kept.psn, kept.source, kept.len) = (psn, headers.remote, headers.dma_len);
            }
            (kept.sent, kept.is_repeat, self.has_responses) = (0, true, true);
        }
    }

    fn kept<'a>(&self, host: &'a mut dyn Host) -> &'a mut [Resource] {
        let count = self.resources.into();
        host.resources(count).get_mut(..count).unwrap_or_default()
    }

    /// Carries out a packet of a send or a write.
    fn take_message(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
        is_reliable: bool,
    ) -> Result<(), Refusal> {
        let (headers, data) = (&arrival.headers, arrival.payload);
        let operation = headers.bth.opcode().get() & !TRANSPORT;
        let (is_write, position) = (operation >= WRITE_FIRST, operation % WRITE_FIRST);
        let is_first = matches!(position, SEND_FIRST | SEND_ONLY | SEND_ONLY_WITH_IMMEDIATE);
        let is_last = position >= SEND_LAST;
        let Message { received, write } = match self.message {
            open if is_first && (open.is_none() || !is_reliable) => Message {
                received: 0,
                write: is_write.then_some((headers.remote, headers.dma_len)),
            },
            Some(open) if !is_first && open.write.is_some() == is_write => open,
            _ => return Err(Refusal::Invalid),
        };
        let mtu = PathMtu::of(status).bytes() as usize;
        let end = received.saturating_add(data.len() as u32);
        if data.len() > mtu || (!is_last && data.len() != mtu) || end > MAX_MESSAGE_LEN {
            return Err(Refusal::Invalid);
        }
        if let Some((target, len)) = write {
            if end > len || (is_last && end != len) {
                return Err(Refusal::Invalid);
            }
            // The whole target is checked each time, as its key can be revoked between packets.
            open(status, host, target, len, Access::REMOTE_WRITE)?;
        }
        let takes_receive = !is_write || headers.carried_immediate().is_some();
        if takes_receive && !host.take_receive() {
            return Err(Refusal::NotReady);
        }
        match write {
            Some((at, _)) => moved(data.is_empty() || host.write(at.plus(received.into()), data))?,
            None => host.fill(received, data).map_err(Refusal::Receive)?,
        }
        self.message = (!is_last).then_some(Message { received: end, write });
        self.msn = self.msn.wrapping_add(is_last.into());
        if is_last && takes_receive {
            let kind = if is_write { WorkKind::ReceiveWrite } else { WorkKind::Receive };
            let info = arrival.source.with_grh(false).with_source_qp(status.destination_qp());
            host.complete_receive(Ok(&arrival.received(kind, info.with_length(end))));
        }
        Ok(())
    }

    /// Carries out an atomic or begins a read, and says how many PSNs it covers.
    fn take_fetch(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        headers: &Headers,
    ) -> Result<u32, Refusal> {
        let (mtu, depth) = (PathMtu::of(status), status.responder_resources());
        let is_owed = |oldest: &Resource| oldest.is_unanswered(mtu) && !oldest.is_repeat;
        let is_full = self.resources >= depth && self.kept(host).last().is_none_or(is_owed);
        if self.message.is_some() || is_full || headers.dma_len > MAX_MESSAGE_LEN {
            return Err(Refusal::Invalid);
        }
        let (mut source, mut len) = (headers.remote, headers.dma_len);
        let is_atomic = match headers.bth.opcode().get() {
            READ_REQUEST => open(status, host, source, len, Access::REMOTE_READ).map(|()| false)?,
            COMPARE_SWAP | FETCH_ADD => {
                (source, len) =
                    (RemoteAddress::new(change_atomically(status, host, headers)?, 0), 8);
                true
            }
            _ => return Err(Refusal::Invalid),
        };
        self.msn = self.msn.wrapping_add(1);
        (self.resources, self.has_responses) = (self.resources.saturating_add(1).min(depth), true);
        let (psn, msn) = (self.expected, self.msn);
        let mut newer = Resource { psn, msn, source, len, is_atomic, ..Resource::EMPTY };
        for resource in self.kept(host) {
            newer = core::mem::replace(resource, newer);
        }
        Ok(mtu.packets(len))
    }

    /// Sends the answers that wait, in order. A failure puts the QP in ERR.
    pub(super) fn send(
        &mut self,
        status: &QpStatus,
        host: &mut dyn Host,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        let mtu = PathMtu::of(status);
        while self.has_responses {
            let mut kept = self.kept(host).iter().enumerate();
            let Some((index, &oldest)) = kept.rfind(|(_, it)| it.is_unanswered(mtu)) else {
                self.has_responses = false;
                break;
            };
            match respond(status, host, out, &oldest)? {
                Ok(()) => {
                    if let Some(resource) = self.kept(host).get_mut(index) {
                        resource.sent += 1;
                    }
                }
                Err(refusal) => {
                    self.has_responses = false;
                    self.refuse(status, host, oldest.psn.plus(oldest.sent), refusal, true);
                }
            }
        }
        if let Some(Answer { psn, syndrome }) = self.answer {
            let mut headers = Headers::new(RC | ACKNOWLEDGE);
            (headers.syndrome, headers.msn) = (syndrome, self.msn);
            match out.send_to_peer(status, &mut headers, psn, 0, &mut |_| Ok(())) {
                // The peer will ask again for one that the hardware has lost.
                Ok(()) | Err(Stop::Failed(_)) => self.answer = None,
                Err(stop) => return Err(stop),
            }
        }
        if let Some(event) = self.failure_event.take() {
            host.raise(event);
        }
        if self.has_failed { Err(CompletionStatus::FLUSHED.into()) } else { Ok(()) }
    }
}

/// Checks the QP's rights and the key's. A length of 0 needs no key.
fn open(
    status: &QpStatus,
    host: &mut dyn Host,
    at: RemoteAddress,
    len: u32,
    need: Access,
) -> Result<(), Refusal> {
    let is_open = status.access().contains(need) && (len == 0 || host.permits(at, len, need));
    if is_open { Ok(()) } else { Err(Refusal::Access) }
}

/// Gives what was there.
fn change_atomically(
    status: &QpStatus,
    host: &mut dyn Host,
    headers: &Headers,
) -> Result<u64, Refusal> {
    let (target, mut bytes) = (headers.remote, [0; 8]);
    if !target.address().is_multiple_of(8) {
        return Err(Refusal::Invalid);
    }
    open(status, host, target, 8, Access::REMOTE_ATOMIC)?;
    moved(host.read(target, &mut bytes))?;
    let old = reorder(host, u64::from_be_bytes(bytes));
    let new = match headers.bth.opcode().get() {
        FETCH_ADD => old.wrapping_add(headers.operand),
        _ if headers.compare == old => headers.operand,
        _ => return Ok(old),
    };
    moved(host.write(target, &reorder(host, new).to_be_bytes())).map(|()| old)
}

/// Sends the next packet of the answer to a read or an atomic.
fn respond(
    status: &QpStatus,
    host: &mut dyn Host,
    out: &mut Output<'_>,
    to: &Resource,
) -> Result<Result<(), Refusal>, Stop> {
    let mtu = PathMtu::of(status);
    let mut headers = Headers::new(match (to.sent == 0, to.sent + 1 == mtu.packets(to.len)) {
        _ if to.is_atomic => ATOMIC_ACKNOWLEDGE,
        (true, false) => READ_RESPONSE_FIRST,
        (false, false) => READ_RESPONSE_MIDDLE,
        (false, true) => READ_RESPONSE_LAST,
        (true, true) => READ_RESPONSE_ONLY,
    });
    (headers.syndrome, headers.msn, headers.operand) = (syndrome::ACK, to.msn, to.source.address());
    let at = to.source.plus(mtu.offset(to.sent).into());
    let len = if to.is_atomic { 0 } else { mtu.payload(to.len, to.sent) };
    // Its key can be revoked between packets.
    if !to.is_atomic
        && let refused @ Err(_) = open(status, host, at, len as u32, Access::REMOTE_READ)
    {
        return Ok(refused);
    }
    let fill = &mut |into: &mut [u8]| match into.is_empty() || host.read(at, into) {
        true => Ok(()),
        false => Err(CompletionStatus::LOCAL_PROTECTION_ERROR),
    };
    match out.send_to_peer(status, &mut headers, to.psn.plus(to.sent), len, fill) {
        Err(Stop::Failed(_)) => Ok(Err(Refusal::Bus)),
        sent => sent.map(Ok),
    }
}
