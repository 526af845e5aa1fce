//! The transport engine: queue pairs that turn work requests into packets, and packets into
//! completions.
//!
//! It is the part of an HCA behind the doorbells. A front end, the simulated HCA or a card model,
//! hands it decoded work requests and is the [`Host`] that gives it memory and takes its results.
//! It checks no transition: the front end does.

mod datagram;
mod frame;
mod memory;
mod migration;
mod pacing;
mod qp;
mod reading;
mod requester;
mod responder;
mod shared;
mod work;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mad_core::Instant;
use mad_core::driver::Interface;
use mad_core::qp::Psn;
use mad_core::qp::{Access, QpState};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Gid, Qpn};

pub(crate) use self::migration::check_migration_state;
use self::qp::Qp;
pub(crate) use self::work::{
    Action, Destination, Done, Piece, Pieces, QpEvent, Queue, Receive, Send, Service, Span,
};
use crate::device::chip::{Arrival, Chip};

/// What a front end gives the engine.
pub(crate) trait Host {
    /// Whether this QP may use this memory in this way. [`Access::NONE`] is a local read.
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool;

    /// Whether a message for this QP may be put in this memory.
    fn permits_receive(&mut self, qpn: Qpn, span: Span) -> bool {
        self.permits(qpn, span, Access::LOCAL_WRITE)
    }

    /// Reads memory that is permitted. `false` means that the bus failed.
    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) -> bool;

    /// Writes memory that is permitted. `false` means that the bus failed.
    fn write(&mut self, key: u32, address: u64, from: &[u8]) -> bool;

    /// The byte order of the numbers that atomics read and write.
    fn is_big_endian(&self) -> bool;

    /// Takes the end of a work request. Each gets one, in its queue's order, signaled or not.
    fn complete(&mut self, qpn: Qpn, done: Done);

    fn raise(&mut self, qpn: Qpn, event: QpEvent);

    /// The QPs that are attached to a multicast group.
    fn members(&mut self, group: Gid) -> Vec<Qpn>;
}

/// What the engine is lent for one call.
pub(crate) struct Env<'a> {
    pub(crate) now: Instant,
    pub(crate) chip: &'a mut Chip,
    pub(crate) host: &'a mut dyn Host,
}

/// Calls for a QP that does not exist do nothing.
#[derive(Default)]
pub(crate) struct Engine {
    /// Boxed, as a tree node has room for eleven and most nodes have two.
    qps: BTreeMap<Qpn, Box<Qp>>,
    /// The QPs that stand for a port's QP0 and QP1.
    management: Vec<(u8, Interface, Qpn)>,
    shared: BTreeMap<u32, VecDeque<Receive>>,
    /// QPs with posted work that has not been looked at.
    rung: Vec<Qpn>,
    timers: BTreeSet<(Instant, Qpn)>,
}

impl Engine {
    /// Adds a QP in RESET, in place of any with that number.
    pub(crate) fn create(&mut self, qpn: Qpn, service: Service) {
        self.destroy(qpn);
        if let Service::Management(port, interface) = service {
            self.management.push((port, interface, qpn));
        }
        self.qps.insert(qpn, Box::new(Qp::new(qpn, service)));
    }

    /// Removes a QP, and its work without completions.
    pub(crate) fn destroy(&mut self, qpn: Qpn) {
        self.management.retain(|&(_, _, other)| other != qpn);
        if let Some(deadline) = self.qps.remove(&qpn).and_then(|qp| qp.deadline()) {
            self.timers.remove(&(deadline, qpn));
        }
    }

    /// The QP's state and attributes now.
    pub(crate) fn status(&self, qpn: Qpn) -> Option<QpStatus> {
        self.qps.get(&qpn).map(|qp| qp.status())
    }

    /// The PSN before the oldest that an RC QP has not had acknowledged.
    pub(crate) fn last_acknowledged(&self, qpn: Qpn) -> Psn {
        Psn::new(self.qps.get(&qpn).map_or(0, |qp| qp.requester.unacknowledged.0.wrapping_sub(1)))
    }

    /// Whether the QP has a send with this tag that has not ended.
    pub(crate) fn has_send(&self, qpn: Qpn, tag: u64) -> bool {
        let qp = self.qps.get(&qpn);
        qp.is_some_and(|qp| qp.requester.begun().chain(&qp.sends).any(|send| send.tag == tag))
    }

    /// Gives the QP a changed copy of its [`status`](Self::status). The receive PSN counts only on
    /// entering RTR and the send PSN only on going from RTR to RTS. RESET discards posted work,
    /// and ERR flushes it. MIGRATED moves an armed QP to its alternate path.
    pub(crate) fn modify(&mut self, env: &mut Env<'_>, qpn: Qpn, status: &QpStatus) {
        self.with_qp(qpn, |qp| {
            // Work that was posted in SQE or ERR is flushed, not carried into the next state.
            if matches!(qp.state(), QpState::Sqe | QpState::Error) {
                qp.advance(env);
            }
            qp.modify(env, status);
            qp.advance(env);
        });
    }

    /// Puts the QP in ERR for a reason of the front end's.
    pub(crate) fn fail(&mut self, env: &mut Env<'_>, qpn: Qpn) {
        self.with_qp(qpn, |qp| qp.enter_error(env));
    }

    /// Queues a send for the next [`run`](Self::run).
    pub(crate) fn post_send(&mut self, qpn: Qpn, send: Send) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.sends.push_back(send);
            self.ring(qpn);
        }
    }

    pub(crate) fn post_receive(&mut self, qpn: Qpn, receive: Receive) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        qp.receives.push(receive);
        if qp.state() == QpState::Error {
            self.ring(qpn);
        }
    }

    fn ring(&mut self, qpn: Qpn) {
        if self.rung.last() != Some(&qpn) {
            self.rung.push(qpn);
        }
    }

    /// Whether [`run`](Self::run) would do anything.
    pub(crate) fn has_work(&self, now: Instant) -> bool {
        !self.rung.is_empty() || self.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    /// Starts posted work and handles timers that are due. It says whether there was any.
    pub(crate) fn run(&mut self, env: &mut Env<'_>) -> bool {
        let due = self.timers.iter().take_while(|(deadline, _)| *deadline <= env.now);
        self.rung.extend(due.map(|&(_, qpn)| qpn));
        let mut rung = std::mem::take(&mut self.rung);
        let was_busy = !rung.is_empty();
        for qpn in rung.drain(..) {
            self.with_qp(qpn, |qp| qp.advance(env));
        }
        self.rung = rung;
        was_busy
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Gives a packet to the QPs that it is for.
    pub(crate) fn receive(&mut self, env: &mut Env<'_>, arrival: &mut Arrival) {
        let packet = &arrival.packet;
        let (number, group) =
            (packet.bth().destination_qp(), packet.grh().map(|grh| grh.destination()));
        if packet.is_management() != (number == Qpn::SMI) {
            return;
        }
        if packet.lrh().destination().is_multicast() {
            let group = group.filter(|_| number == Qpn::MULTICAST);
            for member in group.map(|group| env.host.members(group)).unwrap_or_default() {
                self.with_receiver(member, |qp| qp.receive_multicast(env, arrival));
            }
            return;
        }
        if group.is_some_and(|gid| env.chip.gid_index(arrival.end_port, gid).is_none()) {
            return;
        }
        let stands_in = |&&(port, interface, own): &&(u8, Interface, Qpn)| {
            own == number || (port, interface.qpn()) == (arrival.end_port, number)
        };
        let qpn = match self.management.iter().find(stands_in) {
            // A management QP's own number means nothing on the wire.
            Some(&(_, _, own)) if own == number => return,
            Some(&(_, _, own)) => own,
            None => number,
        };
        self.with_receiver(qpn, |qp| qp.receive(env, arrival));
    }

    /// Acts on a QP, and keeps the timers in step with it.
    fn with_qp(&mut self, qpn: Qpn, action: impl FnOnce(&mut Qp)) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        let before = qp.deadline();
        action(qp);
        if qp.deadline() != before {
            if let Some(deadline) = before {
                self.timers.remove(&(deadline, qpn));
            }
            self.timers.extend(qp.deadline().map(|deadline| (deadline, qpn)));
        }
    }
}
