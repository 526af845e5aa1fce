//! QP0 and QP1. The hardware has no queue pairs, so they are kept here.

use hca_soft::Phy;
use heapless::Deque;
use mad_core::driver::{
    Completion, CompletionStatus, Completions, DeviceEvent, Driver, DriverError, Interface, MadQp,
    Management, OpenedPort, PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::wire::Grh;

use crate::Device;
use crate::packets::Arrival;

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

impl<P: Phy> Driver for Device<P> {
    fn open_port(&mut self, port: u8, _: QueueDepths) -> Result<OpenedPort, DriverError> {
        require_port_1(port)?;
        if self.qps.is_some() {
            return Err(DriverError::Invalid("the port is already open"));
        }
        // What came while it was closed is stale.
        (0..PACKETS_PER_POLL).map_while(|_| self.registers.receive()).for_each(drop);
        self.qps = Some([Qp::RESET; 2]);
        Ok(OpenedPort::new(QueueDepths::new(DEPTH, DEPTH)))
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        require_port_1(port)?;
        self.registers.follow_link();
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
        for (index, send) in sends[..taken].iter().enumerate() {
            let completion = if record.state != QpState::Rts {
                flushed(send.id())
            } else {
                match self.registers.transmit(qp.interface(), send) {
                    Ok(true) => Completion::sent(send.id()),
                    Ok(false) => {
                        // The port brings it back to RTS, and posts again what was flushed.
                        record.state = QpState::Sqe;
                        Completion::failed(send.id(), CompletionStatus::LOCAL_QP_OPERATION_ERROR, 0)
                    }
                    // The hardware has no room, and the port offers the rest again.
                    Err(_) => return Ok(index),
                }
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
            let next = if batch.room() == 0 { None } else { self.registers.receive() };
            let Some(arrival) = next else { break };
            let Some(arrival) = arrival else { continue };
            let record = find(&mut self.qps, MadQp::new(port, arrival.interface))?;
            if matches!(record.state, QpState::Rtr | QpState::Rts | QpState::Sqe)
                && let Some(id) = record.receives.pop_front()
            {
                deliver(&arrival, id, batch);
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

fn deliver(arrival: &Arrival, id: WorkId, batch: &mut Completions<'_>) {
    if let Some(buffer) = batch.push(Completion::received(id, arrival.info)) {
        let (grh, mad) = buffer.split_at_mut(Grh::LEN);
        grh.copy_from_slice(arrival.grh.as_bytes());
        mad.copy_from_slice(arrival.mad.as_bytes());
    }
}
