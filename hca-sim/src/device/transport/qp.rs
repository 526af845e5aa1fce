//! One queue pair: its state, its two queues, and what all services share.

use std::collections::VecDeque;

use mad_core::Instant;
use mad_core::driver::{CompletionStatus, ReceiveInfo};
use mad_core::qp::{MigrationState, Psn, QpState};
use mad_core::verbs::{QpStatus, WorkKind};
use mad_core::wire::{Bth, Opcode, PKey, Qpn};

use super::frame::{self, Frame, Sequence};
use super::requester::Requester;
use super::responder::Responder;
use super::work::ReceiveQueue;
use super::{Done, Env, QpEvent, Queue, Send, Service};
use crate::deadline::earliest;
use crate::device::chip::Arrival;
use crate::packet::Packet;

pub(super) struct Qp {
    pub(super) number: Qpn,
    pub(super) service: Service,
    pub(super) attributes: QpStatus,
    /// Posted and not begun.
    pub(super) sends: VecDeque<Send>,
    pub(super) receives: ReceiveQueue,
    /// The SRQ from which `receives` is filled, one receive for each message.
    pub(super) shared_queue: Option<u32>,
    /// When it may go on sending, if pacing has stopped it.
    pub(super) resume_at: Option<Instant>,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
}

impl Qp {
    pub(super) fn new(number: Qpn, service: Service) -> Self {
        Self {
            number,
            service,
            attributes: QpStatus::new(QpState::Reset),
            // A `VecDeque` would first grow to four entries, and an idle node needs one.
            sends: VecDeque::with_capacity(1),
            receives: ReceiveQueue::default(),
            shared_queue: None,
            resume_at: None,
            requester: Requester::default(),
            responder: Responder::default(),
        }
    }

    pub(super) fn state(&self) -> QpState {
        self.attributes.state()
    }

    pub(super) fn port(&self) -> u8 {
        match self.service {
            Service::Management(port, _) => port,
            _ => self.attributes.port(),
        }
    }

    pub(super) fn mtu(&self) -> usize {
        self.attributes.path_mtu().bytes().unwrap_or(256)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.requester.deadline(), self.resume_at)
    }

    pub(super) fn status(&self) -> QpStatus {
        self.attributes
            .with_send_psn(Psn::new(self.requester.next_new.0))
            .with_receive_psn(Psn::new(self.responder.expected.0))
    }

    pub(super) fn modify(&mut self, env: &mut Env<'_>, wanted: &QpStatus) {
        let (from, was_armed) = (self.state(), self.is_armed());
        let is_draining = self.attributes.is_draining() || from == QpState::Rts;
        self.attributes = wanted.with_draining(wanted.state() == QpState::Sqd && is_draining);
        match (from, wanted.state()) {
            (_, QpState::Reset) => *self = Self::new(self.number, self.service),
            (QpState::Init, QpState::Rtr) => {
                self.responder.expected = Sequence(wanted.receive_psn().get());
            }
            (QpState::Rtr, QpState::Rts) => {
                self.requester.start_at(Sequence(wanted.send_psn().get()));
            }
            _ => {}
        }
        if was_armed && self.attributes.migration_state() == MigrationState::Migrated {
            self.migrate(env);
        }
    }

    /// Does all that the state and the time allow.
    pub(super) fn advance(&mut self, env: &mut Env<'_>) {
        self.resume_at = None;
        if self.responder.reading.is_some() && self.takes_packets() {
            self.continue_read(env, self.allowance(env));
        }
        match (self.state(), self.service) {
            (QpState::Rts | QpState::Sqd, Service::Rc) => self.advance_reliable(env),
            (QpState::Rts | QpState::Sqd, _) => self.advance_unreliable(env),
            _ => {}
        }
        match self.state() {
            QpState::Sqe => self.flush_sends(env),
            QpState::Error => self.enter_error(env),
            QpState::Sqd if self.attributes.is_draining() && self.requester.is_idle() => {
                self.attributes = self.attributes.with_draining(false);
                env.host.raise(self.number, QpEvent::SendQueueDrained);
            }
            _ => {}
        }
    }

    fn advance_unreliable(&mut self, env: &mut Env<'_>) {
        let mut allowance = 0..self.allowance(env);
        // SQD lets a message that has begun finish.
        while (self.state() == QpState::Rts || !self.requester.is_idle())
            && let Some(send) = self.sends.pop_front()
        {
            if allowance.next().is_none() {
                self.sends.push_front(send);
                return self.pause(env);
            }
            let is_sent = match self.service {
                Service::Uc => self.send_unreliable(env, &send),
                _ => self.send_datagram(env, &send).map(|()| true),
            };
            if is_sent == Ok(false) {
                self.sends.push_front(send);
                continue;
            }
            env.host.complete(self.number, send.done(is_sent.err().unwrap_or_default()));
            if is_sent.is_err() {
                self.attributes = self.attributes.with_state(QpState::Sqe);
            }
        }
    }

    fn flush_sends(&mut self, env: &mut Env<'_>) {
        for send in self.requester.abandon().chain(self.sends.drain(..)) {
            env.host.complete(self.number, send.done(CompletionStatus::FLUSHED));
        }
    }

    pub(super) fn enter_error(&mut self, env: &mut Env<'_>) {
        let is_news = self.state() != QpState::Error;
        self.attributes = self.attributes.with_state(QpState::Error).with_draining(false);
        self.responder.reading = None;
        self.flush_sends(env);
        while self.receives.front().is_some() {
            self.end_receive(env, CompletionStatus::FLUSHED);
        }
        if is_news && self.shared_queue.is_some() {
            env.host.raise(self.number, QpEvent::LastReceive);
        }
    }

    /// Ends the oldest receive with a failure.
    pub(super) fn end_receive(&mut self, env: &mut Env<'_>, status: CompletionStatus) {
        if let Some(tag) = self.receives.pop() {
            env.host
                .complete(self.number, Done::new(tag, Queue::Receive, WorkKind::Receive, status));
        }
    }

    /// Ends the oldest receive, whose last packet this is.
    pub(super) fn complete_receive(
        &mut self,
        env: &mut Env<'_>,
        arrival: &Arrival,
        kind: WorkKind,
        info: ReceiveInfo,
        immediate: Option<u32>,
    ) {
        let Some(tag) = self.receives.pop() else { return };
        let (lrh, bth) = (arrival.packet.lrh(), arrival.packet.bth());
        let info = info
            .with_service_level(lrh.service_level())
            .with_path_bits(env.chip.port(arrival.end_port).path_bits(lrh.destination()))
            .with_arrival_port(arrival.physical_port);
        let done = Done {
            solicited: bth.solicited(),
            length: info.length(),
            immediate,
            source: Some((info, bth.opcode().get())),
            ..Done::new(tag, Queue::Receive, kind, CompletionStatus::SUCCESS)
        };
        env.host.complete(self.number, done);
    }

    pub(super) fn takes_packets(&self) -> bool {
        matches!(self.state(), QpState::Rtr | QpState::Rts | QpState::Sqd | QpState::Sqe)
    }

    /// A connected QP looks at its alternate port too, where the peer may ask it to migrate.
    pub(super) fn is_receiving(&self, arrival: &Arrival) -> bool {
        self.takes_packets()
            && (self.port() == arrival.end_port
                || matches!(self.service, Service::Rc | Service::Uc))
    }

    /// Whether the packet is of this QP's partition. One that is not is counted.
    pub(super) fn shares_partition(&self, env: &mut Env<'_>, packet: &Packet) -> bool {
        let own = env.chip.pkey(self.port(), self.attributes.pkey_index());
        let admitted = own.is_some_and(|own| own.admits(packet.bth().pkey()));
        if !admitted {
            self.count_pkey_violation(env);
        }
        admitted
    }

    pub(super) fn count_pkey_violation(&self, env: &mut Env<'_>) {
        let info = &mut env.chip.port_mut(self.port()).info;
        info.set_pkey_violations(info.pkey_violations().saturating_add(1));
    }

    pub(super) fn receive(&mut self, env: &mut Env<'_>, arrival: &mut Arrival) {
        if !self.is_receiving(arrival) {
            return;
        }
        let transport = match self.service {
            Service::Rc => frame::RC,
            Service::Uc => frame::UC,
            Service::Ud | Service::Management(..) => return self.receive_datagram(env, arrival),
        };
        let packet = &arrival.packet;
        let bth = packet.bth();
        let Some(frame) = Frame::decode(transport, bth.opcode().get(), packet.body()) else {
            return;
        };
        if !self.shares_partition(env, packet) || !self.follow_peer(env, arrival) {
            return;
        }
        match frame {
            Frame::Ack { .. } | Frame::AtomicAck { .. } | Frame::ReadResponse { .. } => {
                self.take_response(env, Sequence(bth.psn()), &frame);
            }
            _ => self.take_request(env, arrival, &frame),
        }
        self.advance(env);
    }

    /// Sends one packet to a connected QP's peer.
    pub(super) fn emit(&self, env: &mut Env<'_>, psn: Sequence, frame: &Frame<'_>, mut bth: Bth) {
        let (port, route) = (self.port(), self.attributes.route());
        if !env.chip.has_port(port) {
            return;
        }
        let (operation, headers, data) = frame.encode();
        let transport = if self.service == Service::Uc { frame::UC } else { frame::RC };
        bth.set_opcode(Opcode::new(transport | operation))
            .set_migrated(self.attributes.migration_state() == MigrationState::Migrated)
            .set_pkey(env.chip.pkey(port, self.attributes.pkey_index()).unwrap_or(PKey::new(0)))
            .set_destination_qp(self.attributes.destination_qp())
            .set_psn(psn.0);
        let source = env.chip.port(port).source_lid(route.path_bits());
        env.chip.send(port, Packet::assemble(source, &route, bth, &[&headers, data]), None);
    }
}
