//! The send and receive doorbells: walking a chain of WQEs and handing it to the engine.

use mad_core::Route;
use mad_core::driver::{CompletionStatus, Interface};
use mad_core::qp::QpState;
use mad_core::wire::Qpn;

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bits, word};
use super::context::QueuePair;
use super::path::{self, PATH_LEN};
use super::query::MAX_WQE_LEN;
use super::work_queue::{Work, WorkQueue};
use super::wqe::{self, Link, Tag};
use crate::device::transport::{Action, Destination, Queue, Receive, Send, Service};

/// The QP that a doorbell is for. After an error its chain cannot be followed, and it must fail.
pub(super) struct Poster<'a> {
    pub(super) qpn: Qpn,
    pub(super) qp: &'a mut QueuePair,
    pub(super) work: &'a mut Work,
    pub(super) checks_vector_port: bool,
}

impl Poster<'_> {
    /// A doorbell's first WQE must be linked from one that is still outstanding; the slot of one
    /// that has completed may already hold something else.
    fn check_link(&mut self, io: &mut Io<'_>, queue: Queue, first: Link) {
        let WorkQueue { outstanding, newest, .. } = *self.qp.queue(queue);
        if outstanding > 0 && first.size > 0 && !self.qp.is_linked(io, newest, first) {
            io.breaches.record(Rule::WqeNotLinked.broken(format!(
                "QP {}: the link in the WQE at {newest:#x} is not what the doorbell says of {:#x}",
                self.qpn, first.address
            )));
        }
    }

    /// Reads the WQE that `link` names, as the next of its queue.
    fn take_wqe<'a>(
        &mut self,
        io: &mut Io<'_>,
        queue: Queue,
        link: Link,
        buffer: &'a mut [u8; MAX_WQE_LEN],
    ) -> Result<&'a [u8], Breach> {
        Rule::WqeNotReady.unless(link.size > 0, "a WQE's size is 0")?;
        let wqe = &mut buffer[..link.len()];
        self.qp.read_wqe(io, link.address, wqe)?;
        self.qp.queue(queue).take(link, &mut self.work.load)?;
        Ok(wqe)
    }

    pub(super) fn post_sends(&mut self, io: &mut Io<'_>, mut link: Link) -> Result<(), Breach> {
        self.check_link(io, Queue::Send, link);
        let Some(status) = self.work.engine.status(self.qpn) else { return Ok(()) };
        let (qpn, port) = (self.qpn, status.port());
        if let state @ (QpState::Init | QpState::Rtr) = status.state() {
            let particulars = format!("a send was posted to QP {qpn} in {state}");
            io.breaches.record(Rule::WrongQpState.broken(particulars));
        }
        let mut buffer = [0; MAX_WQE_LEN];
        // Brent's cycle detection: the landmark moves up at each power of two.
        let mut landmark = link.address;
        for count in 1u32.. {
            let wqe = self.take_wqe(io, Queue::Send, link, &mut buffer)?;
            let tag = Tag::new(link, wqe, self.qp.send.signals_all);
            let send = self.decode_send(io, port, wqe, tag).unwrap_or_else(|breach| {
                let status = match breach.rule {
                    Rule::WqeNotReady | Rule::WrongLane | Rule::BadAddressVector => {
                        CompletionStatus::LOCAL_QP_OPERATION_ERROR
                    }
                    _ => CompletionStatus::LOCAL_PROTECTION_ERROR,
                };
                let at = link.address;
                io.breaches
                    .record(breach.during(format_args!("QP {qpn}: the send WQE at {at:#x}")));
                Send::new(tag.pack(), Action::Fail(status), Vec::new())
            });
            self.work.engine.post_send(qpn, send);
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

    fn decode_send(&self, io: &mut Io<'_>, port: u8, wqe: &[u8], tag: Tag) -> Result<Send, Breach> {
        let look_up = |key, address| self.read_address_vector(io, port, key, address);
        let send = wqe::decode_send(wqe, tag, self.qp.service, look_up)?;
        if let (Destination::Raw { management_lane, .. }, Service::Management(_, interface)) =
            (send.destination, self.qp.service)
        {
            let is_right = management_lane == (interface == Interface::Smi);
            Rule::WrongLane.unless(is_right, "QP0, and only QP0, sends on VL15")?;
        }
        Ok(send)
    }

    fn read_address_vector(
        &self,
        io: &mut Io<'_>,
        port: u8,
        key: u32,
        address: u64,
    ) -> Result<Route, Breach> {
        let mut vector = [0; PATH_LEN];
        io.fetch(self.qp.pd, key, address, &mut vector)?;
        let is_same_pd = bits(word(&vector, 0), 23, 0) == self.qp.pd;
        Rule::BadAddressVector.unless(is_same_pd, "it is of another PD")?;
        let is_same_port = path::port(&vector) == port || !self.checks_vector_port;
        Rule::BadAddressVector.unless(is_same_port, "it is for another port")?;
        Ok(path::route(&vector, io.chip, port))
    }

    pub(super) fn post_receives(
        &mut self,
        io: &mut Io<'_>,
        mut link: Link,
        count: u32,
    ) -> Result<(), Breach> {
        self.check_link(io, Queue::Receive, link);
        let mut buffer = [0; MAX_WQE_LEN];
        for _ in 0..count {
            let wqe = self.take_wqe(io, Queue::Receive, link, &mut buffer)?;
            // Each receive ends a chain of its own, whatever its link says.
            let tag =
                Tag::new(Link { has_doorbell: true, ..link }, wqe, self.qp.receive.signals_all);
            let receive = Receive { tag: tag.pack(), spans: wqe::scatter_list(wqe) };
            self.work.engine.post_receive(self.qpn, receive);
            link = Link::in_header(wqe);
            if link.opcode & 1 == 0 || (link.size > 0 && !link.has_doorbell) {
                io.breaches.record(Rule::WqeNotLinked.broken(format!(
                    "QP {}: the receive WQE at {:#x} lacks DBD, or bit 0 of its first word",
                    self.qpn, self.qp.receive.newest
                )));
            }
        }
        Ok(())
    }
}
