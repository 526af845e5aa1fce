//! The devices that a node can have, and the interface that they share with a user's.
//!
//! | Module | Is | Driven by |
//! |---|---|---|
//! | [`sim_hca`] | The simulated HCA, which is also a switch's port 0 | Itself: it is a `Driver` |
//! | [`soft_hca`] | `hca-soft`, as firmware would have it | Itself |
//! | [`tavor_mthca`] | The Tavor model in a machine of its own | `hca-mthca` |
//! | [`tavor_pci`] | The Tavor model in a machine outside the simulation | A guest or a test |
//!
//! They are built from [`tavor_model`], the card at the level of its registers; [`transport`], the
//! queue pairs of both; and [`chip`], the ports, links, tables and counters of any node.

pub(crate) mod chip;
pub(crate) mod phy;
pub(crate) mod sim_hca;
pub(crate) mod soft_hca;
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

use self::chip::Chip;
use crate::fault::{Fault, Site};
use crate::packet::Packet;

/// What a node has at the ends of its cables: a driver with its hardware, or a model of the
/// hardware alone. [`Fabric::plug`](crate::Fabric::plug) gives a node one.
///
/// The fabric runs it after each packet, each change of a link and each deadline.
///
/// ```
/// use std::time::Duration;
/// use hca_sim::{Chip, Device, Fabric, Topology};
///
/// /// Counts packets, and answers none.
/// struct Sink(Chip, usize);
///
/// impl Device for Sink {
///     fn chip(&self) -> &Chip { &self.0 }
///     fn chip_mut(&mut self) -> &mut Chip { &mut self.0 }
///
///     fn run(&mut self) -> bool {
///         self.0.receive(1).inspect(|_| self.1 += 1).is_some()
///     }
/// }
///
/// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
/// let host = fabric.find("host2")?;
/// fabric.plug(host, |chip| Sink(chip, 0))?;
/// assert!(fabric.bring_up().is_err());
/// assert!(fabric.device::<Sink>(host).unwrap().1 > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Device: Any {
    /// The chip that it was built on.
    fn chip(&self) -> &Chip;

    /// The same chip.
    fn chip_mut(&mut self) -> &mut Chip;

    /// The driver, if the fabric is to run a stack on it. It gives one always or never; by
    /// default never.
    fn driver(&mut self) -> Option<&mut dyn Driver> {
        None
    }

    /// Tells the hardware the time, before the driver or a packet reaches it.
    fn set_time(&mut self, now: Instant) {
        let _ = now;
    }

    /// A packet has come to a port. By default it waits for [`Chip::receive`].
    fn receive(&mut self, port: u8, packet: Packet) {
        self.chip_mut().keep(port, packet);
    }

    /// Lets the hardware do the work that has been posted or is due, and says whether there was
    /// any. If so, the stack, the firmware and this are run again at the same instant.
    fn run(&mut self) -> bool {
        false
    }

    /// Whether a poll might find something, which is when a card would interrupt. Saying `false`
    /// only spares a poll.
    fn has_pending_events(&self) -> bool {
        true
    }

    /// When the hardware next has work of its own.
    fn next_deadline(&self) -> Option<Instant> {
        None
    }
}

/// Why a node cannot have a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlugError {
    /// It is a switch or a router, and the device is a card.
    #[error("the node is not a host")]
    NotAHost,
    /// It has more than two ports, and the device is a Tavor.
    #[error("the node has more than a Tavor's two ports")]
    TooManyPorts,
    /// The built-in subnet manager lives there.
    #[error("the built-in subnet manager runs on the node")]
    HasManager,
    /// The stack did not open on the device's driver.
    #[error("the stack did not open on the device's driver: {0}")]
    Stack(mad_core::Error),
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
        if self.is_sound() { self.inner() } else { self }
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.slow.is_empty() && self.device.chip().faults.is_empty()
    }

    fn inner(&mut self) -> &mut dyn Driver {
        self.device.driver().expect("a device gives its driver always or never")
    }

    fn strike(&mut self, port: u8, site: Site) -> Option<Fault> {
        let chip = self.device.chip_mut();
        chip.has_port(port).then(|| chip.strike(port, site, None))?
    }
}

impl Driver for FaultyDriver {
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        self.inner().open_port(port, depths)
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.inner().query_port(port)
    }

    fn close_port(&mut self, port: u8) {
        self.slow.retain(|(qp, _)| qp.port() != port);
        self.inner().close_port(port);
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
        let result = self.inner().modify_qp(qp, attributes);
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
        self.inner().post_send(qp, sends)
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.inner().post_recv(qp, ids)
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        self.inner().poll_cq(port, batch)
    }

    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.inner().process_mad(port, incoming, reply)
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.inner().poll_event(port)
    }

    fn arm(&mut self, port: u8) -> Result<(), DriverError> {
        self.inner().arm(port)
    }

    fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        self.inner().modify_capabilities(port, set, clear)
    }

    fn node_guid(&mut self, port: u8) -> Result<Guid, DriverError> {
        self.inner().node_guid(port)
    }

    fn gid(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        self.inner().gid(port, index)
    }

    fn pkey(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        self.inner().pkey(port, index)
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        self.inner().management()
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        self.inner().verbs()
    }
}
