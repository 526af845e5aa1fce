//! The engine: a node's queue pairs, each on `hca-soft`'s transport, with their timers and faults.
//!
//! It is the part of an HCA behind the doorbells. A front end, the simulated HCA or a card model,
//! hands it decoded work requests and is the [`Host`] that gives it memory and takes its results.
//! It checks no transition: the front end does.

mod link;
mod memory;
mod qp;
mod queues;
mod work;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use hca_soft::transport::{Action, Event as QpEvent};
use mad_core::Instant;
use mad_core::driver::Interface;
use mad_core::qp::Psn;
use mad_core::qp::{Access, QpState};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Gid, Qpn};

use self::qp::Qp;
use self::queues::SharedQueues;
pub(crate) use self::work::{
    Destination, Done, Piece, Pieces, Queue, Receive, Send, Service, Span,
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
    shared: SharedQueues,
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
        self.qps.get(&qpn).map(|qp| qp.transport.status())
    }

    /// The PSN before the oldest that an RC QP has not had acknowledged.
    pub(crate) fn last_acknowledged(&self, qpn: Qpn) -> Psn {
        self.qps.get(&qpn).map(|qp| qp.transport.last_acknowledged()).unwrap_or_default()
    }

    /// Whether the QP has a send with this tag that has not ended.
    pub(crate) fn has_send(&self, qpn: Qpn, tag: u64) -> bool {
        let qp = self.qps.get(&qpn);
        qp.is_some_and(|qp| qp.queues.sends.iter().any(|send| send.tag == tag))
    }

    /// Gives the QP a changed copy of its [`status`](Self::status). The receive PSN counts only on
    /// entering RTR and the send PSN only on going from RTR to RTS. RESET discards posted work,
    /// and ERR flushes it. MIGRATED moves an armed QP to its alternate path.
    pub(crate) fn modify(&mut self, env: &mut Env<'_>, qpn: Qpn, status: &QpStatus) {
        self.with_qp(qpn, |qp, shared| qp.modify(env, shared, status));
    }

    /// Puts the QP in ERR for a reason of the front end's.
    pub(crate) fn fail(&mut self, env: &mut Env<'_>, qpn: Qpn) {
        self.with_qp(qpn, |qp, shared| qp.fail(env, shared));
    }

    /// Queues a send for the next [`run`](Self::run).
    pub(crate) fn post_send(&mut self, qpn: Qpn, send: Send) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.queues.sends.push_back(send);
            self.ring(qpn);
        }
    }

    pub(crate) fn post_receive(&mut self, qpn: Qpn, receive: Receive) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        qp.queues.receives.push_back(receive);
        if qp.transport.state() == QpState::Error {
            self.ring(qpn);
        }
    }

    /// Has a QP take its receives from the shared queue with this number.
    pub(crate) fn share_receives(&mut self, qpn: Qpn, queue: u32) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.queues.shared_queue = Some(queue);
        }
    }

    pub(crate) fn post_shared(&mut self, queue: u32, receive: Receive) {
        self.shared.entry(queue).or_default().push_back(receive);
    }

    /// The receives that no message has taken.
    pub(crate) fn shared_len(&self, queue: u32) -> usize {
        self.shared.get(&queue).map_or(0, |receives| receives.len())
    }

    /// Discards its receives without completions.
    pub(crate) fn destroy_shared(&mut self, queue: u32) {
        self.shared.remove(&queue);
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
            self.with_qp(qpn, |qp, shared| qp.advance(env, shared));
        }
        self.rung = rung;
        was_busy
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Gives a packet to the QPs that it is for.
    pub(crate) fn receive(&mut self, env: &mut Env<'_>, arrival: &Arrival) {
        let (Some(number), grh) = (env.chip.destination(arrival), arrival.packet.grh()) else {
            return;
        };
        if let (Qpn::MULTICAST, Some(grh)) = (number, &grh) {
            for member in env.host.members(grh.destination()) {
                self.with_qp(member, |qp, shared| qp.receive_multicast(env, shared, arrival, grh));
            }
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
        self.with_qp(qpn, |qp, shared| qp.receive(env, shared, arrival, grh.as_ref()));
    }

    /// Acts on a QP, and keeps the timers in step with it.
    fn with_qp(&mut self, qpn: Qpn, action: impl FnOnce(&mut Qp, &mut SharedQueues)) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        let before = qp.deadline();
        action(qp, &mut self.shared);
        if qp.deadline() != before {
            if let Some(deadline) = before {
                self.timers.remove(&(deadline, qpn));
            }
            self.timers.extend(qp.deadline().map(|deadline| (deadline, qpn)));
        }
    }
}
