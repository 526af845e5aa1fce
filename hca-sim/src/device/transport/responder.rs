//! The receiving side of a connected QP: order, reassembly, access checks and, for RC, answers.

use std::collections::VecDeque;

use mad_core::driver::{CompletionStatus, ReceiveInfo};
use mad_core::qp::{Access, QpState};
use mad_core::verbs::{RemoteAddress, WorkKind};
use mad_core::wire::Bth;

use super::frame::{Frame, Position, Sequence, Syndrome};
use super::memory::{reorder, scatter};
use super::qp::Qp;
use super::reading::ReadResponse;
use super::{Env, QpEvent, Queue, Service, Span};
use crate::device::chip::Arrival;

#[derive(Default)]
pub(super) struct Responder {
    pub(super) expected: Sequence,
    /// The MSN: the messages completed, which every ACK reports.
    pub(super) msn: u32,
    pub(super) reading: Option<ReadResponse>,
    message: Option<Message>,
    /// It has sent a NAK for `expected`, and drops later packets silently until that one comes.
    has_complained: bool,
    is_established: bool,
    /// The latest atomics' results, as a repeated request must not be carried out again.
    atomic_results: VecDeque<(Sequence, u64)>,
}

impl Responder {
    pub(super) fn is_filling_receive(&self) -> bool {
        self.message.is_some_and(|message| message.write.is_none())
    }
}

/// The message of which some packets have come.
#[derive(Clone, Copy)]
struct Message {
    received: u32,
    /// For a write, its target and length.
    write: Option<(RemoteAddress, u32)>,
}

/// Why a request is not carried out.
pub(super) enum Refusal {
    NotReady,
    Invalid,
    Access,
    /// The host's bus failed.
    Bus,
    /// The receive that it was to fill has failed.
    Receive(CompletionStatus),
}

pub(super) fn moved(succeeded: bool) -> Result<(), Refusal> {
    if succeeded { Ok(()) } else { Err(Refusal::Bus) }
}

impl Qp {
    fn answer(&self, env: &mut Env<'_>, psn: Sequence, syndrome: Syndrome) {
        if self.service == Service::Rc {
            self.emit(env, psn, &Frame::Ack { syndrome, msn: self.responder.msn }, Bth::default());
        }
    }

    pub(super) fn take_request(&mut self, env: &mut Env<'_>, arrival: &Arrival, frame: &Frame<'_>) {
        if self.state() == QpState::Rtr
            && !std::mem::replace(&mut self.responder.is_established, true)
        {
            env.host.raise(self.number, QpEvent::Established);
        }
        let bth = arrival.packet.bth();
        let (psn, expected) = (Sequence(bth.psn()), self.responder.expected);
        let rereads = psn.is_before(expected) && matches!(frame, Frame::ReadRequest { .. });
        if !(self.finish_read(env) || rereads) || !self.takes_packets() {
            return;
        }
        let result = match self.service {
            Service::Rc if psn.is_before(expected) => self.repeat(env, psn, frame),
            Service::Rc if psn != expected => {
                if !std::mem::replace(&mut self.responder.has_complained, true) {
                    self.answer(env, expected, Syndrome::SequenceError);
                }
                Ok(())
            }
            _ => {
                if psn != expected {
                    // UC loses the message that had the gap, and starts again with the next.
                    self.responder.message = None;
                }
                self.carry_out(env, arrival, psn, frame).map(|psns| {
                    (self.responder.expected, self.responder.has_complained) =
                        (psn.plus(psns), false);
                    if bth.ack_request()
                        && matches!(frame, Frame::Send { .. } | Frame::Write { .. })
                    {
                        self.answer(env, psn, Syndrome::Ack);
                    }
                })
            }
        };
        if let Err(refusal) = result {
            self.refuse(env, psn, &refusal);
        }
    }

    pub(super) fn refuse(&mut self, env: &mut Env<'_>, psn: Sequence, refusal: &Refusal) {
        let syndrome = match *refusal {
            Refusal::Receive(status) => {
                self.end_receive(env, status);
                match status {
                    CompletionStatus::LOCAL_LENGTH_ERROR => Syndrome::InvalidRequest,
                    _ => Syndrome::OperationError,
                }
            }
            Refusal::Bus => Syndrome::OperationError,
            _ if self.service == Service::Uc => return self.responder.message = None,
            Refusal::NotReady => {
                self.responder.has_complained = true;
                let wait = self.attributes.min_rnr_timer().get();
                return self.answer(env, psn, Syndrome::ReceiverNotReady(wait));
            }
            Refusal::Invalid => {
                env.host.raise(self.number, QpEvent::InvalidRequest);
                Syndrome::InvalidRequest
            }
            Refusal::Access => {
                env.host.raise(self.number, QpEvent::AccessError);
                Syndrome::AccessError
            }
        };
        self.answer(env, psn, syndrome);
        self.enter_error(env);
    }

    /// Answers a request that has been carried out before.
    fn repeat(
        &mut self,
        env: &mut Env<'_>,
        psn: Sequence,
        frame: &Frame<'_>,
    ) -> Result<(), Refusal> {
        match *frame {
            Frame::ReadRequest { source, len } => {
                self.serve_read(env, psn, source, len).map(drop)?;
            }
            Frame::Atomic { .. } => {
                if let Some(&(_, old)) =
                    self.responder.atomic_results.iter().find(|(at, _)| *at == psn)
                {
                    self.emit(
                        env,
                        psn,
                        &Frame::AtomicAck { msn: self.responder.msn, old },
                        Bth::default(),
                    );
                }
            }
            _ => self.answer(env, self.responder.expected.previous(), Syndrome::Ack),
        }
        Ok(())
    }

    /// Carries out the next request in order, and says how many PSNs it covers.
    fn carry_out(
        &mut self,
        env: &mut Env<'_>,
        arrival: &Arrival,
        psn: Sequence,
        frame: &Frame<'_>,
    ) -> Result<u32, Refusal> {
        let (position, target, immediate, data) = match *frame {
            Frame::Send { position, immediate, data } => (position, None, immediate, data),
            Frame::Write { position, target, immediate, data } => {
                (position, target, immediate, data)
            }
            _ if self.responder.message.is_some() || self.attributes.responder_resources() == 0 => {
                return Err(Refusal::Invalid);
            }
            Frame::ReadRequest { source, len } => {
                self.responder.msn = self.responder.msn.wrapping_add(1);
                return self.serve_read(env, psn, source, len);
            }
            Frame::Atomic { target, operand, expected } => {
                return self.serve_atomic(env, psn, target, operand, expected).map(|()| 1);
            }
            _ => return Err(Refusal::Invalid),
        };
        let is_write = matches!(frame, Frame::Write { .. });
        let mut message = match (self.responder.message, position.first) {
            (None, true) => Message { received: 0, write: target },
            (Some(_), true) if self.service == Service::Uc => {
                Message { received: 0, write: target }
            }
            (Some(message), false) if message.write.is_some() == is_write => message,
            _ => return Err(Refusal::Invalid),
        };
        let takes_receive = !is_write || immediate.is_some();
        if takes_receive && self.receives.front().is_none() {
            return Err(Refusal::NotReady);
        }
        self.store(env, &message, position, data)?;
        message.received =
            message.received.checked_add(data.len() as u32).ok_or(Refusal::Invalid)?;
        self.responder.message = Some(message).filter(|_| !position.last);
        if position.last {
            self.responder.msn = self.responder.msn.wrapping_add(1);
            if takes_receive {
                let kind = if is_write { WorkKind::ReceiveWrite } else { WorkKind::Receive };
                let (lid, qpn) = (arrival.packet.lrh().source(), self.attributes.destination_qp());
                self.complete_receive(
                    env,
                    arrival,
                    kind,
                    ReceiveInfo::new(message.received, lid, qpn),
                    immediate,
                );
            }
        }
        Ok(1)
    }

    fn store(
        &self,
        env: &mut Env<'_>,
        message: &Message,
        position: Position,
        data: &[u8],
    ) -> Result<(), Refusal> {
        if data.len() > self.mtu() || (!position.last && data.len() != self.mtu()) {
            return Err(Refusal::Invalid);
        }
        let offset = u64::from(message.received);
        let Some((target, len)) = message.write else {
            let receive = self.receives.front().ok_or(Refusal::NotReady)?;
            return scatter(env.host, (self.number, Queue::Receive), &receive.spans, offset, data)
                .map_err(Refusal::Receive);
        };
        let end = offset + data.len() as u64;
        if end > u64::from(len) || (position.last && end != u64::from(len)) {
            return Err(Refusal::Invalid);
        }
        // The whole target is checked each time, as its key can be revoked between packets.
        self.open(env, target, len, Access::REMOTE_WRITE)?;
        moved(data.is_empty() || env.host.write(target.key(), target.plus(offset).address(), data))
    }

    /// Checks the QP's rights and the key's. A length of 0 needs no key.
    pub(super) fn open(
        &self,
        env: &mut Env<'_>,
        at: RemoteAddress,
        len: u32,
        need: Access,
    ) -> Result<(), Refusal> {
        let span = Span { key: at.key(), address: at.address(), len };
        let is_open = self.attributes.access().contains(need)
            && (len == 0 || env.host.permits(self.number, span, need));
        if is_open { Ok(()) } else { Err(Refusal::Access) }
    }

    fn serve_read(
        &mut self,
        env: &mut Env<'_>,
        psn: Sequence,
        source: RemoteAddress,
        len: u32,
    ) -> Result<u32, Refusal> {
        self.open(env, source, len, Access::REMOTE_READ)?;
        Ok(self.begin_read(psn, source, len))
    }

    fn serve_atomic(
        &mut self,
        env: &mut Env<'_>,
        psn: Sequence,
        target: RemoteAddress,
        operand: u64,
        expected: Option<u64>,
    ) -> Result<(), Refusal> {
        if !target.address().is_multiple_of(8) {
            return Err(Refusal::Invalid);
        }
        self.open(env, target, 8, Access::REMOTE_ATOMIC)?;
        let mut bytes = [0; 8];
        moved(env.host.read(target.key(), target.address(), &mut bytes))?;
        let old = u64::from_be_bytes(reorder(env.host, bytes));
        let new = match expected {
            Some(expected) if expected == old => operand,
            Some(_) => old,
            None => old.wrapping_add(operand),
        };
        let new = reorder(env.host, new.to_be_bytes());
        moved(env.host.write(target.key(), target.address(), &new))?;

        let responder = &mut self.responder;
        responder.msn = responder.msn.wrapping_add(1);
        responder.atomic_results.push_front((psn, old));
        responder.atomic_results.truncate(self.attributes.responder_resources().into());
        self.emit(env, psn, &Frame::AtomicAck { msn: self.responder.msn, old }, Bth::default());
        Ok(())
    }
}
