//! A port's QP0 and QP1, and the completion queue that they share.

use mad_core::Address;
use mad_core::driver::{
    Completion, CompletionStatus, Completions, DriverError, Interface, MadQp, OpenedPort,
    PortEvents, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, management};
use mad_core::verbs::Notify;
use mad_core::wire::Mad;

use super::{Card, post_each, require};
use crate::arena::Share;
use crate::hw::PORTS;
use crate::hw::entries::ErrorCqe;
use crate::hw::wqe::DataSegment;
use crate::queue::{Finished, MadGeometry, Poster, Slot, TRAP_SLOTS};
use crate::records::QpRecord;
use crate::{Interrupts, Result};

/// Policy: the most released CQEs that wait for one doorbell.
const MAX_UNREPORTED: u32 = 64;

impl Card<'_> {
    /// The place in the QP table of a port's QP0 or QP1. The port's CQ has the port's own index.
    pub(super) fn special_qp(port_index: u32, interface: Interface) -> u32 {
        port_index.wrapping_add(if interface == Interface::Smi { 0 } else { PORTS })
    }

    pub(super) fn open_port_index(&self, port: u8) -> Result<u32> {
        let index = self.port_index(port)?;
        require(self.tables.cqs.is_live(index), "the port is not open").map(|()| index)
    }

    fn running_qp(&self, qp: MadQp) -> Result<u32> {
        self.ensure_running()?;
        Ok(Self::special_qp(self.open_port_index(qp.port())?, qp.interface()))
    }

    pub(crate) fn open_port(&mut self, port: u8, wanted: QueueDepths) -> Result<OpenedPort> {
        let index = self.port_index(port)?;
        self.drain_events()?;
        require(!self.tables.cqs.is_live(index), "the port is open already")?;
        // All four queues must fit one CQ.
        let (limits, room) = (self.state.limits, self.state.profile.mad_depths());
        let most =
            limits.queue_depth.min(limits.cq_entries / 4).saturating_sub(TRAP_SLOTS) as usize;
        let depths = QueueDepths::new(
            wanted.send().min(room.send()).min(most) as u16,
            wanted.receive().min(room.receive()).min(most) as u16,
        );
        let (geometry, share) =
            (MadGeometry::new(depths), Share::of_port(&self.state.profile, index));
        self.add_cq(index, geometry.cq_entries, share)?;
        for interface in [Interface::Smi, Interface::Gsi] {
            let blank = QpRecord::new(interface.qp_type(), geometry.queues);
            let mut qp = QpRecord { port, send_cq: index, receive_cq: index, ..blank };
            self.add_qp(Self::special_qp(index, interface), &mut qp, geometry.len, share)
                .or_else(|error| self.close_port(port).and(Err(error)))?;
        }
        let record = self.port(port)?;
        (record.cq_slack, record.events) =
            (geometry.cq_slack.min(MAX_UNREPORTED), PortEvents::new());
        Ok(OpenedPort::new(depths))
    }

    pub(crate) fn close_port(&mut self, port: u8) -> Result {
        let index = self.open_port_index(port)?;
        self.remove_qp(Self::special_qp(index, Interface::Gsi))?;
        self.remove_qp(Self::special_qp(index, Interface::Smi))?;
        // A port can be closed on a card that has failed.
        let _ = self.stop_link(port);
        self.remove_cq(index)
    }

    pub(crate) fn modify_mad_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result {
        self.modify(self.running_qp(qp)?, attributes)
    }

    pub(crate) fn arm_port(&mut self, port: u8) -> Result {
        self.ensure_running()?;
        let index = self.open_port_index(port)?;
        if self.state.interrupts == Some(Interrupts::Polled) {
            return Err(DriverError::Unsupported("interrupts on this platform"));
        }
        self.arm(index, Notify::Any)
    }

    pub(crate) fn send_mads(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize> {
        let index = self.running_qp(qp)?;
        self.tables.qps.get(index)?.require_sendable()?;
        let mut poster = Poster::default();
        let taken = post_each(sends, |send| {
            let QpRecord { queues, traps, .. } = self.tables.qps.get(index)?;
            let callers = queues.send.posted.wrapping_sub((*traps).into());
            if callers >= queues.send.entries.wrapping_sub(TRAP_SLOTS) {
                return Err(DriverError::Exhausted("the send queue"));
            }
            self.add_mad(&mut poster, index, send.id(), send.payload(), &send.address())
        });
        poster.finish(&mut self.bus);
        taken
    }

    /// Sends one of the firmware's traps, from the room that is kept for them.
    pub(super) fn send_trap(&mut self, qp: MadQp, trap: &Mad, to: &Address) -> Result {
        let index = self.running_qp(qp)?;
        let record = self.tables.qps.get(index)?;
        record.require_sendable()?;
        if u32::from(record.traps) >= TRAP_SLOTS {
            return Err(DriverError::Exhausted("the send queue"));
        }
        let (slot, mut poster) =
            (record.queues.send.slot(record.queues.send.next()), Poster::default());
        self.add_mad(&mut poster, index, WorkId::default(), trap.as_bytes(), to)?;
        self.tables.slots.at(slot)?.flags |= Slot::TRAP;
        let record = self.tables.qps.at(index)?;
        record.traps = record.traps.wrapping_add(1);
        poster.finish(&mut self.bus);
        Ok(())
    }

    /// The caller has seen that the ring has room.
    fn add_mad(
        &mut self,
        poster: &mut Poster,
        index: u32,
        id: WorkId,
        mad: &[u8],
        to: &Address,
    ) -> Result {
        require(mad.len() == Mad::LEN, "a MAD is 256 bytes")?;
        let qp = self.tables.qps.at(index)?;
        let tables = self.tables.fixed.ports.get(usize::from(qp.port.wrapping_sub(1)));
        let pkeys = tables.and_then(|tables| tables.pkeys.get(..self.state.limits.pkeys.into()));
        let headers = qp.next_headers(to, pkeys.unwrap_or_default())?;

        let queues = &mut qp.queues;
        let (entry, buffer) = (queues.send.next(), queues.buffer);
        let (headers_at, mad_at) = (queues.headers_address(entry), queues.sent_mad_address(entry));
        headers.parts().into_iter().fold(headers_at, |at, part| {
            self.bus.write(buffer, at, part);
            at.wrapping_add(part.len() as u32)
        });
        self.bus.write(buffer, mad_at, mad);
        let data = [(headers_at, headers.len()), (mad_at, Mad::LEN as u32)]
            .map(|(at, len)| DataSegment::new(buffer.translation.key, at.into(), len));
        let target = (&mut self.bus, &mut self.tables.slots, queues);
        poster.packet(target, id, &headers, &mut data.into_iter())
    }

    pub(crate) fn receive_mads(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize> {
        let qp = self.tables.qps.at(self.running_qp(qp)?)?;
        qp.require_receivable()?;
        let (queues, mut poster) = (&mut qp.queues, Poster::default());
        let taken = post_each(ids, |&id| {
            let (key, at) =
                (queues.buffer.translation.key, queues.received_mad_address(queues.receive.next()));
            let data = DataSegment::new(key, at.into(), Completions::BUFFER_LEN as u32);
            let target = (&mut self.bus, &mut self.tables.slots, &mut *queues);
            poster.receive(target, id, &mut core::iter::once(data))
        });
        poster.finish(&mut self.bus);
        taken
    }

    pub(crate) fn poll_port(&mut self, port: u8, batch: &mut Completions<'_>) -> Result {
        self.drain_events()?;
        let (index, mut was_idle) = (self.open_port_index(port)?, true);
        while batch.room() != 0
            && let Some((qp, finished)) = self.next_finished(index)?
        {
            was_idle = false;
            // The doorbell can wait while the CQ has room for all that both QPs could add.
            let slack = self.port(port)?.cq_slack;
            let queue = &mut self.tables.cqs.at(index)?.queue;
            if queue.unreported > slack {
                queue.report(&mut self.bus);
            }
            if finished.slot.is(Slot::TRAP) {
                self.end_trap(qp, &finished)?;
            } else {
                self.deliver(qp, &finished, batch)?;
            }
        }
        self.note_poll(was_idle)
    }

    fn deliver(&mut self, index: u32, finished: &Finished, batch: &mut Completions<'_>) -> Result {
        let (qp, id) = (self.tables.qps.get(index)?, finished.id());
        if let Some(error) = finished.cqe.error() {
            batch.push(match error.status() {
                CompletionStatus::FLUSHED if finished.slot.is(Slot::DISPLACED) => {
                    Completion::displaced(id)
                }
                status => Completion::failed(id, status, error.get(ErrorCqe::VENDOR_CODE).into()),
            });
        } else if finished.cqe.is_send() {
            batch.push(Completion::sent(id));
        } else if let Some(into) =
            batch.push(Completion::received(id, finished.sender(&qp.facts())))
        {
            self.bus.read(qp.queues.buffer, qp.queues.received_mad_address(finished.entry), into);
        }
        Ok(())
    }

    /// The caller never hears of a trap's error, so it is the driver that must bring the QP out of
    /// SQE. The caller's sends behind the trap end as displaced.
    #[cold]
    fn end_trap(&mut self, index: u32, finished: &Finished) -> Result {
        let qp = self.tables.qps.at(index)?;
        qp.traps = qp.traps.wrapping_sub(1);
        let has_failed =
            finished.cqe.error().is_some_and(|e| e.status() != CompletionStatus::FLUSHED);
        if !has_failed {
            return Ok(());
        }
        let ring = qp.queues.send;
        if self.modify(index, &management::SqeToRts::new().into()).is_ok() {
            for position in 0..ring.posted {
                let slot = ring.slot(ring.after(ring.oldest, position));
                self.tables.slots.at(slot)?.flags |= Slot::DISPLACED;
            }
        } else {
            self.tables.qps.at(index)?.events = u8::MAX;
        }
        self.ensure_running()
    }
}
