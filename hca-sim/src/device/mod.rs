//! The devices that a node can have, and what the fabric needs of them.
//!
//! | Module | Is | Driven by |
//! |---|---|---|
//! | [`sim_hca`] | The simulated HCA, which is also a switch's port 0 | Itself: it is a `Driver` |
//! | [`tavor_mthca`] | The Tavor model in a machine of its own | `hca-mthca` |
//! | [`tavor_pci`] | The Tavor model in a machine outside the simulation | A guest or a test |
//!
//! They are built from [`tavor_model`], the card at the level of its registers; [`transport`], the
//! RC, UC and UD protocols; and [`chip`], the ports, links, tables and counters of any node.

pub(crate) mod chip;
pub(crate) mod sim_hca;
pub(crate) mod tavor_model;
pub(crate) mod tavor_mthca;
pub(crate) mod tavor_pci;
mod transport;

use std::any::Any;

use mad_core::Instant;
use mad_core::driver::{
    Completions, DeviceEvent, Driver, DriverError, Incoming, MadOutcome, MadQp, Management,
    OpenedPort, PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::QpAttributes;
use mad_core::verbs::Verbs;
use mad_core::wire::{Capabilities, Gid, Guid, Mad, PKey};

use self::chip::{Arrival, Chip};
use crate::fault::{Fault, Site};

/// A driver together with the simulated hardware under it.
pub(crate) trait Device: Any {
    fn driver(&mut self) -> &mut dyn Driver;
    fn chip(&self) -> &Chip;
    fn chip_mut(&mut self) -> &mut Chip;

    /// Tells the hardware the time, before the driver or a packet reaches it.
    fn set_time(&mut self, now: Instant);

    fn receive(&mut self, arrival: Arrival);

    /// Lets the hardware do the work that has been posted or is due, and says whether there was any.
    fn run(&mut self) -> bool;

    /// Whether a poll might find something, which is when a card would interrupt.
    fn has_pending_events(&self) -> bool {
        true
    }

    /// When the hardware next has work of its own.
    fn next_deadline(&self) -> Option<Instant>;
}

/// A device's driver, with its posts and commands open to faults.
pub(crate) struct FaultyDriver {
    pub(crate) device: Box<dyn Device>,
    now: Instant,
    /// The `modify_qp` calls that [`Fault::SlowModify`] delays, and when each ends.
    slow: Vec<(MadQp, Instant)>,
}

impl FaultyDriver {
    pub(crate) fn new(device: Box<dyn Device>) -> Self {
        Self { device, now: Instant::ZERO, slow: Vec::new() }
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = now;
        self.device.set_time(now);
    }

    /// Itself, or the device's own driver while there is no fault to strike.
    pub(crate) fn for_poll(&mut self) -> &mut dyn Driver {
        let is_sound = self.slow.is_empty() && self.device.chip().faults.is_empty();
        if is_sound { self.device.driver() } else { self }
    }

    fn strike(&mut self, port: u8, site: Site) -> Option<Fault> {
        let chip = self.device.chip_mut();
        chip.has_port(port).then(|| chip.strike(port, site, None))?
    }
}

impl Driver for FaultyDriver {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.device.driver().open_port(port, depths)
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.device.driver().query_port(port)
    }

    fn close_port(&mut self, port: u8) {
        self.slow.retain(|(qp, _)| qp.port() != port);
        self.device.driver().close_port(port);
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        if !self.slow.iter().any(|(slow, _)| *slow == qp) {
            match self.strike(qp.port(), Site::Modify) {
                Some(Fault::SlowModify(delay)) => self.slow.push((qp, self.now + delay)),
                Some(_) => return Err(DriverError::Device("an injected fault failed modify_qp")),
                None => {}
            }
        }
        if self.slow.iter().any(|&(slow, end)| slow == qp && end > self.now) {
            return Err(DriverError::Again);
        }
        let result = self.device.driver().modify_qp(qp, attributes);
        if result != Err(DriverError::Again) {
            self.slow.retain(|(slow, _)| *slow != qp);
        }
        result
    }

    fn post_send(
        &mut self,
        qp: MadQp,
        mut sends: &[SendRequest<'_>],
    ) -> Result<usize, DriverError> {
        if !sends.is_empty() && self.device.chip().faults.waits_at(qp.port(), Site::Post) {
            // One at a time, so that a fault can refuse any one of them.
            sends = &sends[..1];
            if self.strike(qp.port(), Site::Post).is_some() {
                return Err(DriverError::Device("an injected fault refused the send"));
            }
        }
        self.device.driver().post_send(qp, sends)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.device.driver().post_recv(qp, ids)
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        self.device.driver().poll_cq(port, batch)
    }

    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.device.driver().process_mad(port, incoming, reply)
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.device.driver().poll_event(port)
    }

    fn arm(&mut self, port: u8) -> Result<(), DriverError> {
        self.device.driver().arm(port)
    }

    fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        self.device.driver().modify_capabilities(port, set, clear)
    }

    fn node_guid(&mut self, port: u8) -> Result<Guid, DriverError> {
        self.device.driver().node_guid(port)
    }

    fn gid(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        self.device.driver().gid(port, index)
    }

    fn pkey(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        self.device.driver().pkey(port, index)
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        self.device.driver().management()
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        self.device.driver().verbs()
    }
}
