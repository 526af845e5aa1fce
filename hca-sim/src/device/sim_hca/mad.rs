//! The simulated HCA as a driver of MADs.

use mad_core::driver::{
    Completions, DeviceEvent, Driver, DriverError, Incoming, MadOutcome, MadQp, Management,
    OpenedPort, PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::QpAttributes;
use mad_core::verbs::Verbs;
use mad_core::wire::{Capabilities, Mad};

use super::SimHca;
use super::mad_port::MadPort;
use crate::device::chip::Chip;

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

    #[inline(always)]
    pub(super) fn mad_port(&mut self, port: u8) -> Result<(&mut MadPort, &mut Chip), DriverError> {
        match self.mad_ports.iter_mut().find(|open| open.number == port) {
            Some(open) => Ok((open, &mut self.chip)),
            None => Err(not_open(&self.chip, port)),
        }
    }
}

impl Driver for SimHca {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.require_end_port(port)?;
        if self.mad_port(port).is_ok() {
            return Err(DriverError::Invalid("the port is already open"));
        }
        self.mad_ports.reserve_exact(1);
        self.mad_ports.push(MadPort::new(port, depths));
        let switch_ports = self.chip.is_switch().then(|| self.chip.node.port_count());
        Ok(OpenedPort::new(depths).with_switch_ports(switch_ports))
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.require_end_port(port)?;
        Ok((&self.chip.port(port).info).into())
    }

    fn close_port(&mut self, port: u8) {
        self.mad_ports.retain(|open| open.number != port);
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        let (port, chip) = self.mad_port(qp.port())?;
        port.modify(chip, qp.interface(), attributes)
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        let (port, chip) = self.mad_port(qp.port())?;
        port.post_sends(chip, qp.interface(), sends)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        let (port, chip) = self.mad_port(qp.port())?;
        port.post_receives(chip, qp.interface(), ids)
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        self.mad_port(port)?.0.poll(batch)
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

    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.chip.process_mad(port, incoming, reply)
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        Some(&mut self.chip)
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        if self.chip.is_switch() { None } else { Some(self) }
    }
}
