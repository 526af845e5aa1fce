//! The send and receive doorbells: walking a chain of WQEs and handing it to the engine.

use mad_core::Route;
use mad_core::driver::{CompletionStatus, Interface};
use mad_core::qp::QpState;
use mad_core::wire::Qpn;

use super::breach::{Breach, Rule};
use super::bytes::{bits, word};
use super::doorbell::check_page;
use super::path::{self, PATH_LEN};
use super::qp::{QueuePair, WorkQueue};
use super::query::MAX_WQE_LEN;
use super::table::unknown;
use super::wqe::{self, LINK_LEN, Link, Tag};
use super::{Bus, Card};
use crate::device::transport::{Action, Queue, Receive, Send, Service};

/// The WQEs that a receive doorbell with this second word is for.
pub(super) fn receive_count(second: u32) -> u32 {
    match bits(second, 7, 0) {
        0 => 256,
        count => count,
    }
}

impl Card {
    fn read_wqe(
        &self,
        bus: &mut dyn Bus,
        qp: &QueuePair,
        address: u32,
        into: &mut [u8],
    ) -> Result<(), Breach> {
        let address = u64::from(qp.wqe_base) << 32 | u64::from(address);
        self.memory.fetch(bus, qp.pd, qp.wqe_key, address, into)
    }

    /// Whether the WQE at `address` leads to `next`, as a driver that follows its link will find.
    pub(super) fn is_linked(
        &self,
        bus: &mut dyn Bus,
        qp: &QueuePair,
        address: u32,
        next: Link,
    ) -> bool {
        let mut header = [0; LINK_LEN];
        self.read_wqe(bus, qp, address, &mut header).is_ok() && Link::in_header(&header) == next
    }

    /// Reads the WQE that `link` names, as the next of its queue.
    fn take_wqe<'a>(
        &mut self,
        bus: &mut dyn Bus,
        qp: &QueuePair,
        queue: &mut WorkQueue,
        link: Link,
        buffer: &'a mut [u8; MAX_WQE_LEN],
    ) -> Result<&'a [u8], Breach> {
        Rule::WqeNotReady.unless(link.size > 0, "a WQE's size is 0")?;
        let wqe = &mut buffer[..link.len()];
        self.read_wqe(bus, qp, link.address, wqe)?;
        queue.take(link, &mut self.hca.load)?;
        Ok(wqe)
    }

    /// The QP that a doorbell is for. Its first WQE must be linked from one that is still
    /// outstanding; the slot of one that has completed may already hold something else.
    fn answer_doorbell(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        qpn: Qpn,
        queue: Queue,
        first: Link,
    ) -> Result<QueuePair, Breach> {
        let mut qp = *self.hca.qps.get(qpn.get()).ok_or_else(|| unknown("QP", qpn.get()))?;
        check_page(page, qp.uar_page)?;
        let WorkQueue { outstanding, newest, .. } = *qp.queue(queue);
        if outstanding > 0 && first.size > 0 && !self.is_linked(bus, &qp, newest, first) {
            self.breaches.record(Rule::WqeNotLinked.broken(format!(
                "QP {qpn}: the link in the WQE at {newest:#x} is not what the doorbell says of {:#x}",
                first.address
            )));
        }
        Ok(qp)
    }

    /// Keeps the queue's new state. If the card has lost its way in the queue, the QP fails.
    fn finish_doorbell(
        &mut self,
        bus: &mut dyn Bus,
        qpn: Qpn,
        (queue, state): (Queue, WorkQueue),
        walked: Result<(), Breach>,
    ) -> Result<(), Breach> {
        if let Some(qp) = self.hca.qps.get_mut(qpn.get()) {
            *qp.queue(queue) = state;
        }
        walked.inspect_err(|_| self.fail_qp(bus, qpn))
    }

    pub(super) fn ring_send(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        words: [u32; 2],
    ) -> Result<(), Breach> {
        let (qpn, first) = (Qpn::new(words[1] >> 8), Link::in_send_doorbell(words));
        let qp = self.answer_doorbell(bus, page, qpn, Queue::Send, first)?;
        let Some(status) = self.hca.engine.status(qpn) else { return Ok(()) };
        if let state @ (QpState::Init | QpState::Rtr) = status.state() {
            let particulars = format!("a send was posted to QP {qpn} in {state}");
            self.breaches.record(Rule::WrongQpState.broken(particulars));
        }
        let mut queue = qp.send;
        let walked = self.post_sends(bus, (qpn, &qp, status.port()), &mut queue, first);
        self.finish_doorbell(bus, qpn, (Queue::Send, queue), walked)
    }

    fn post_sends(
        &mut self,
        bus: &mut dyn Bus,
        (qpn, qp, port): (Qpn, &QueuePair, u8),
        queue: &mut WorkQueue,
        mut link: Link,
    ) -> Result<(), Breach> {
        let mut buffer = [0; MAX_WQE_LEN];
        // The landmark moves up at each power of two, so a circle of any length comes back to it.
        let mut landmark = link.address;
        for count in 1u32.. {
            let wqe = self.take_wqe(bus, qp, queue, link, &mut buffer)?;
            let tag = Tag::new(link, wqe, queue.signals_all);
            let send = self.decode_send(bus, qp, port, wqe, tag).unwrap_or_else(|breach| {
                let status = match breach.rule {
                    Rule::WqeNotReady | Rule::WrongLane | Rule::BadAddressVector => {
                        CompletionStatus::LOCAL_QP_OPERATION_ERROR
                    }
                    _ => CompletionStatus::LOCAL_PROTECTION_ERROR,
                };
                let at = link.address;
                self.breaches
                    .record(breach.during(format_args!("QP {qpn}: the send WQE at {at:#x}")));
                Send::new(tag.pack(), Action::Invalid(status), Vec::new())
            });
            self.hca.engine.post_send(qpn, send);
            if count.is_power_of_two() {
                landmark = link.address;
            }
            link = Link::in_header(wqe);
            if link.size == 0 || link.has_doorbell {
                break;
            }
            Rule::WqeLoop.unless(link.address != landmark, "the chain comes back on itself")?;
        }
        Ok(())
    }

    fn decode_send(
        &self,
        bus: &mut dyn Bus,
        qp: &QueuePair,
        port: u8,
        wqe: &[u8],
        tag: Tag,
    ) -> Result<Send, Breach> {
        let look_up = |key, address| self.read_address_vector(bus, qp, port, key, address);
        let send = wqe::decode_send(wqe, tag, qp.service, look_up)?;
        if let (Action::Raw { management_lane, .. }, Service::Management(_, interface)) =
            (send.action, qp.service)
        {
            let is_right = management_lane == (interface == Interface::Smi);
            Rule::WrongLane.unless(is_right, "QP0, and only QP0, sends on VL15")?;
        }
        Ok(send)
    }

    fn read_address_vector(
        &self,
        bus: &mut dyn Bus,
        qp: &QueuePair,
        port: u8,
        key: u32,
        address: u64,
    ) -> Result<Route, Breach> {
        let mut vector = [0; PATH_LEN];
        self.memory.fetch(bus, qp.pd, key, address, &mut vector)?;
        let is_same_pd = bits(word(&vector, 0), 23, 0) == qp.pd;
        Rule::BadAddressVector.unless(is_same_pd, "it is of another PD")?;
        let is_same_port = path::port(&vector) == port || !self.hca.checks_vector_port;
        Rule::BadAddressVector.unless(is_same_port, "it is for another port")?;
        Ok(path::route(&vector, &self.chip, port))
    }

    pub(super) fn ring_receive(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        words: [u32; 2],
    ) -> Result<(), Breach> {
        let (qpn, mut link) = (Qpn::new(words[1] >> 8), Link::in_receive_doorbell(words[0]));
        let qp = self.answer_doorbell(bus, page, qpn, Queue::Receive, link)?;
        Rule::UnknownObject.unless(qp.srqn.is_none(), "the QP has an SRQ for a receive queue")?;
        let (mut queue, mut buffer) = (qp.receive, [0; MAX_WQE_LEN]);
        let walked = (0..receive_count(words[1])).try_for_each(|_| {
            let wqe = self.take_wqe(bus, &qp, &mut queue, link, &mut buffer)?;
            // Each receive ends a chain of its own, whatever its link says.
            let tag = Tag::new(Link { has_doorbell: true, ..link }, wqe, queue.signals_all);
            self.hca
                .engine
                .post_receive(qpn, Receive { tag: tag.pack(), spans: wqe::scatter_list(wqe) });
            link = Link::in_header(wqe);
            if link.opcode & 1 == 0 || (link.size > 0 && !link.has_doorbell) {
                self.breaches.record(Rule::WqeNotLinked.broken(format!(
                    "QP {qpn}: the receive WQE at {:#x} lacks DBD, or bit 0 of its first word",
                    queue.newest
                )));
            }
            Ok(())
        });
        self.finish_doorbell(bus, qpn, (Queue::Receive, queue), walked)
    }
}
