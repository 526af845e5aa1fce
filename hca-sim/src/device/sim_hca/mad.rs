//! The simulated HCA's QP0 and QP1.

use std::collections::VecDeque;
use std::rc::Rc;

use mad_core::driver::{
    Completion, CompletionStatus, Completions, DeviceEvent, Driver, DriverError, Interface, MadQp,
    Management, OpenedPort, PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::Verbs;
use mad_core::verbs::provider::{check_receiving, check_sending};
use mad_core::wire::{Capabilities, Qpn};

use super::host::Resources;
use super::{SimHca, posting};
use crate::device::chip::Chip;
use crate::device::transport::{Action, Destination, Done, Piece, Queue, Receive, Send, Service};
use crate::fault::Site;

const INTERFACES: [Interface; 2] = [Interface::Smi, Interface::Gsi];
/// The engine's number for port 0's QP0. The others follow.
const FIRST_QPN: u32 = 2;
/// The vendor code of every failure but a flush.
pub(super) const VENDOR_CODE: u32 = 0x51;

fn engine_qpn(qp: MadQp) -> Qpn {
    Qpn::new(FIRST_QPN + 2 * u32::from(qp.port()) + qp.interface() as u32)
}

/// The management QP that has this number in the engine, if any.
pub(super) fn mad_qp(qpn: Qpn) -> Option<MadQp> {
    let offset = qpn.get().checked_sub(FIRST_QPN)?;
    Some(MadQp::new(u8::try_from(offset / 2).ok()?, INTERFACES[offset as usize % 2]))
}

pub(super) struct MadPort {
    pub(super) number: u8,
    depths: QueueDepths,
    qps: [Record; 2],
    entries: VecDeque<Entry>,
    /// The entries that have had their chance to overrun the queue.
    published: usize,
    has_overrun: bool,
}

struct Record {
    state: QpState,
    /// Posted, with the completion not yet polled.
    sends: usize,
    receives: usize,
}

struct Entry {
    interface: Interface,
    queue: Queue,
    completion: Completion,
    /// Only for a receive that succeeded.
    buffer: Option<Vec<u8>>,
}

impl MadPort {
    pub(super) fn complete(&mut self, interface: Interface, done: &Done, buffer: Option<Vec<u8>>) {
        let id = WorkId::new(done.tag);
        let completion = match (done.status, done.source) {
            (CompletionStatus::SUCCESS, Some((info, _))) => Completion::received(id, info),
            (CompletionStatus::SUCCESS, None) => Completion::sent(id),
            (CompletionStatus::FLUSHED, _) => Completion::failed(id, done.status, 0),
            (status, _) => Completion::failed(id, status, VENDOR_CODE),
        };
        self.entries.push_back(Entry { interface, queue: done.queue, completion, buffer });
    }

    pub(super) fn has_pending_events(&self) -> bool {
        !self.entries.is_empty() || self.has_overrun
    }

    /// The queue has room for all that can be posted, so only a fault makes it overrun.
    pub(super) fn publish(&mut self, chip: &mut Chip) {
        if chip.faults.is_empty() && !self.has_overrun {
            self.published = self.entries.len();
            return;
        }
        while self.published < self.entries.len() && !self.has_overrun {
            self.has_overrun = chip.strike(self.number, Site::Completion, None).is_some();
            self.published += usize::from(!self.has_overrun);
        }
        self.entries.truncate(self.published);
    }
}

#[cold]
fn not_open(chip: &Chip, port: u8) -> DriverError {
    match chip.end_ports().contains(&port) {
        true => DriverError::Invalid("the port is not open"),
        false => DriverError::NoSuchPort(port),
    }
}

impl SimHca {
    fn require_end_port(&self, port: u8) -> Result<(), DriverError> {
        self.chip.end_ports().contains(&port).then_some(()).ok_or(DriverError::NoSuchPort(port))
    }

    fn mad_port(&mut self, port: u8) -> Result<&mut MadPort, DriverError> {
        self.resources.mad_port(port).ok_or_else(|| not_open(&self.chip, port))
    }
}

impl Driver for SimHca {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.require_end_port(port)?;
        if self.resources.mad_port(port).is_some() {
            return Err(DriverError::Invalid("the port is already open"));
        }
        for interface in INTERFACES {
            self.engine.create(
                engine_qpn(MadQp::new(port, interface)),
                Service::Management(port, interface),
            );
        }
        self.resources.mad_ports.reserve_exact(1);
        self.resources.mad_ports.push(MadPort {
            number: port,
            depths,
            qps: INTERFACES.map(|_| Record { state: QpState::Reset, sends: 0, receives: 0 }),
            entries: VecDeque::with_capacity(1),
            published: 0,
            has_overrun: false,
        });
        let switch_ports = self.chip.is_switch().then(|| self.chip.node.port_count());
        Ok(OpenedPort::new(depths).with_switch_ports(switch_ports))
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.require_end_port(port)?;
        Ok((&self.chip.port(port).info).into())
    }

    fn close_port(&mut self, port: u8) {
        self.resources.mad_ports.retain(|open| open.number != port);
        for interface in INTERFACES {
            self.engine.destroy(engine_qpn(MadQp::new(port, interface)));
        }
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        let interface = qp.interface();
        let recorded = self.mad_port(qp.port())?.qps[interface as usize].state;
        let transition = attributes.check(interface.qp_type(), recorded)?;
        self.carry_out(engine_qpn(qp), &transition)?;

        let port = self.mad_port(qp.port())?;
        let record = &mut port.qps[interface as usize];
        record.state = transition.to();
        if transition.to() == QpState::Reset {
            (record.sends, record.receives) = (0, 0);
            port.entries.retain(|entry| entry.interface != interface);
            port.published = port.entries.len();
        }
        Ok(())
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        let port = self.mad_port(qp.port())?;
        let record = &mut port.qps[qp.interface() as usize];
        check_sending(record.state)?;
        let taken = posting::room(port.depths.send(), record.sends, sends.len(), "the send queue")?;
        record.sends += taken;
        for send in &sends[..taken] {
            let address = send.address();
            let destination = Destination {
                route: address.route(),
                qpn: address.qpn(),
                qkey: address.qkey(),
                pkey_index: Some(address.pkey_index()),
                exit_port: send.exit_port(),
            };
            let pieces = [Piece::Inline(send.payload().to_vec())];
            self.engine.post_send(
                engine_qpn(qp),
                Send::new(send.id().get(), Action::Datagram(destination), pieces),
            );
        }
        Ok(taken)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        let port = self.mad_port(qp.port())?;
        let record = &mut port.qps[qp.interface() as usize];
        check_receiving(record.state)?;
        let taken =
            posting::room(port.depths.receive(), record.receives, ids.len(), "the receive queue")?;
        record.receives += taken;
        for id in &ids[..taken] {
            let spans = Rc::clone(&self.resources.inbox_spans);
            self.engine.post_receive(engine_qpn(qp), Receive { tag: id.get(), spans });
        }
        Ok(taken)
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        let Resources { mad_ports, inbox, .. } = &mut self.resources;
        let open = mad_ports.iter_mut().find(|open| open.number == port);
        let port = open.ok_or_else(|| not_open(&self.chip, port))?;
        while let Some(entry) = port.entries.front_mut() {
            let Some(into) = batch.push(entry.completion) else { return Ok(()) };
            if let Some(buffer) = entry.buffer.take() {
                into[..buffer.len()].copy_from_slice(&buffer);
                *inbox = buffer;
            }
            let record = &mut port.qps[entry.interface as usize];
            match entry.queue {
                Queue::Send => record.sends -= 1,
                Queue::Receive => record.receives -= 1,
            }
            port.entries.pop_front();
            port.published -= 1;
        }
        match port.has_overrun {
            true => Err(DriverError::Device("the completion queue overran")),
            false => Ok(()),
        }
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.require_end_port(port).ok()?;
        self.chip.port_mut(port).events.take().map(DeviceEvent::Port)
    }

    fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        self.require_end_port(port)?;
        self.chip.modify_capabilities(port, set, clear);
        Ok(())
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        Some(&mut self.chip)
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        if self.chip.is_switch() { None } else { Some(self) }
    }
}
