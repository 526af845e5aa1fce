//! QP0 and QP1. The hardware has no queue pairs, so they are kept here.

use heapless::Deque;
use mad_core::GlobalRoute;
use mad_core::driver::{
    Completion, CompletionStatus, Completions, DeviceEvent, Driver, DriverError, Interface, MadQp,
    Management, OpenedPort, PortAttributes, QueueDepths, ReceiveInfo, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::wire::{Bth, Deth, Grh, Lid, Mad, PortState, Qpn};

use crate::management::Registers;
use crate::{Device, Link, Packet};

const DEPTH: u16 = 16;
/// Policy: a flood of packets that are dropped must not keep a poll from returning.
const PACKETS_PER_POLL: usize = 64;

#[derive(Debug)]
pub(crate) struct Qp {
    state: QpState,
    /// A send is over when it is posted, and waits here to be polled.
    sends: Deque<Completion, { DEPTH as usize }>,
    receives: Deque<WorkId, { DEPTH as usize }>,
}

impl Qp {
    const RESET: Self = Self { state: QpState::Reset, sends: Deque::new(), receives: Deque::new() };

    /// The next completion that is not a received MAD.
    fn take_completion(&mut self) -> Option<Completion> {
        match self.sends.pop_front() {
            None if self.state == QpState::Error => self.receives.pop_front().map(flushed),
            send => send,
        }
    }
}

fn flushed(id: WorkId) -> Completion {
    Completion::failed(id, CompletionStatus::FLUSHED, 0)
}

fn require_port_1(port: u8) -> Result<(), DriverError> {
    if port == 1 { Ok(()) } else { Err(DriverError::NoSuchPort(port)) }
}

fn find(qps: &mut Option<[Qp; 2]>, qp: MadQp) -> Result<&mut Qp, DriverError> {
    require_port_1(qp.port())?;
    let [smi, gsi] = qps.as_mut().ok_or(DriverError::Invalid("the port is not open"))?;
    Ok(if qp.interface() == Interface::Smi { smi } else { gsi })
}

impl<L: Link> Driver for Device<L> {
    fn open_port(&mut self, port: u8, _: QueueDepths) -> Result<OpenedPort, DriverError> {
        require_port_1(port)?;
        if self.qps.is_some() {
            return Err(DriverError::Invalid("the port is already open"));
        }
        // What came while it was closed is stale.
        (0..PACKETS_PER_POLL).map_while(|_| self.registers.link.receive()).for_each(drop);
        self.qps = Some([Qp::RESET; 2]);
        Ok(OpenedPort::new(QueueDepths::new(DEPTH, DEPTH)))
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        require_port_1(port)?;
        Ok((&self.registers.info).into())
    }

    fn close_port(&mut self, port: u8) {
        self.qps.take_if(|_| port == 1);
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        let record = find(&mut self.qps, qp)?;
        match attributes.check(qp.interface().qp_type(), record.state)?.to() {
            QpState::Reset => *record = Qp::RESET,
            state => record.state = state,
        }
        Ok(())
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        let record = find(&mut self.qps, qp)?;
        if !matches!(record.state, QpState::Rts | QpState::Sqe | QpState::Error) {
            return Err(DriverError::Invalid("the QP is not ready to send"));
        }
        let taken = sends.len().min(usize::from(DEPTH) - record.sends.len());
        for send in &sends[..taken] {
            let completion = if record.state != QpState::Rts {
                flushed(send.id())
            } else if self.registers.transmit(qp.interface(), send) {
                Completion::sent(send.id())
            } else {
                // The port brings it back to RTS, and posts again what was flushed.
                record.state = QpState::Sqe;
                Completion::failed(send.id(), CompletionStatus::LOCAL_QP_OPERATION_ERROR, 0)
            };
            // `taken` counts only those that fit.
            let _ = record.sends.push_back(completion);
        }
        Ok(taken)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        let record = find(&mut self.qps, qp)?;
        if record.state == QpState::Reset {
            return Err(DriverError::Invalid("the QP is not ready to receive"));
        }
        Ok(ids.iter().take_while(|&&id| record.receives.push_back(id).is_ok()).count())
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        for interface in [Interface::Smi, Interface::Gsi] {
            let record = find(&mut self.qps, MadQp::new(port, interface))?;
            while batch.room() != 0
                && let Some(completion) = record.take_completion()
            {
                batch.push(completion);
            }
        }
        self.registers.follow_link();
        for _ in 0..PACKETS_PER_POLL {
            let link = &mut self.registers.link;
            let Some(packet) = (batch.room() != 0).then(|| link.receive()).flatten() else { break };
            let Some(interface) = self.registers.admit(&packet) else { continue };
            let record = find(&mut self.qps, MadQp::new(port, interface))?;
            if matches!(record.state, QpState::Rtr | QpState::Rts | QpState::Sqe)
                && let Some(id) = record.receives.pop_front()
            {
                deliver(&packet, id, batch);
            }
        }
        Ok(())
    }

    fn poll_event(&mut self, _: u8) -> Option<DeviceEvent> {
        self.registers.follow_link();
        self.registers.events.take().map(DeviceEvent::Port)
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        Some(&mut self.registers)
    }
}

impl<L: Link> Registers<L> {
    /// `false` if the hardware failed. A packet that the port's state forbids is dropped in silence.
    fn transmit(&mut self, interface: Interface, send: &SendRequest<'_>) -> bool {
        let (to, is_smp) = (send.address(), interface == Interface::Smi);
        let Some(mad) = Mad::from_prefix(send.payload()) else { return false };
        let packet = Packet {
            source: if is_smp && to.lid() == Lid::PERMISSIVE { to.lid() } else { self.info.lid() },
            destination: to.lid(),
            service_level: to.route().service_level(),
            grh: to.route().global().map(|route| grh_along(&route)),
            pkey: self.pkey,
            source_qp: interface.qpn(),
            destination_qp: to.qpn(),
            qkey: to.qkey().or_own(interface.qkey()),
            mad,
        };
        let is_allowed = is_smp || self.info.state() == PortState::ACTIVE;
        !is_allowed || self.link.transmit(&packet)
    }

    /// The QP that may have a packet, if any.
    fn admit(&self, packet: &Packet) -> Option<Interface> {
        let is_own = packet.destination == self.info.lid();
        let has_keys = packet.qkey == Interface::Gsi.qkey() && self.pkey.admits(packet.pkey);
        let is_up = self.info.state() >= PortState::ARMED;
        match packet.destination_qp {
            Qpn::SMI if is_own || packet.destination == Lid::PERMISSIVE => Some(Interface::Smi),
            Qpn::GSI if is_own && has_keys && is_up => Some(Interface::Gsi),
            _ => None,
        }
    }
}

fn deliver(packet: &Packet, id: WorkId, batch: &mut Completions<'_>) {
    let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, packet.source, packet.source_qp)
        .with_service_level(packet.service_level)
        .with_grh(packet.grh.is_some());
    if let Some(buffer) = batch.push(Completion::received(id, info)) {
        let (grh, mad) = buffer.split_at_mut(Grh::LEN);
        grh.copy_from_slice(packet.grh.unwrap_or_default().as_bytes());
        mad.copy_from_slice(packet.mad.as_bytes());
    }
}

fn grh_along(route: &GlobalRoute) -> Grh {
    const ICRC_LEN: usize = 4;
    *Grh::default()
        .set_version(Grh::VERSION)
        .set_traffic_class(route.traffic_class())
        .set_flow_label(route.flow_label())
        .set_payload_len((Bth::LEN + Deth::LEN + Mad::LEN + ICRC_LEN) as u16)
        .set_next_header(Grh::NEXT_HEADER_BTH)
        .set_hop_limit(route.hop_limit())
        .set_source(route.local())
        .set_destination(route.remote())
}
