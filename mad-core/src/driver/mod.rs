//! What a driver gives the dispatcher.
//!
//! A driver for MADs alone implements the seven required methods of [`Driver`]. It owns the rings
//! and copies MADs into and out of them; the [`Port`](crate::Port) decides what is posted and
//! when. A device whose firmware has no SMA also implements [`Management`].

mod completion;
mod error;
mod events;
mod lookup;
mod management;
mod port;
mod work;

pub use completion::{Completion, CompletionStatus, Completions, ReceiveBuffer, ReceiveInfo};
pub use error::{DriverError, Users};
pub use events::{DeviceEvent, PortEvent, PortEvents};
pub(crate) use lookup::has_gid;
pub use lookup::{PortTables, find_pkey};
pub use management::{Block, InvalidField, Management, PortCounter};
pub use port::{OpenedPort, PortAttributes, QueueDepths};
pub use work::{Incoming, Interface, MadOutcome, MadQp, SendRequest, WorkId};

use crate::qp::QpAttributes;
use crate::verbs::Verbs;
use crate::wire::{Capabilities, Gid, Guid, Mad, PKey};

const NO_TABLES: DriverError = DriverError::Unsupported("reading GUIDs and P_Keys");

/// A device with ports that carry MADs.
///
/// Ports are numbered from 1; a switch has only port 0. No method may panic or wait without
/// bound, whatever the device does.
///
/// ```
/// use mad_core::driver::*;
/// use mad_core::qp::{QpAttributes, QpState};
/// use mad_core::wire::PortState;
///
/// /// A device with no cable: each send leaves at once, and nothing arrives.
/// struct Unplugged {
///     states: [QpState; 2],
///     sent: Option<WorkId>,
/// }
///
/// impl Driver for Unplugged {
///     fn open_port(&mut self, _: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
///         *self = Self { states: [QpState::Reset; 2], sent: None };
///         Ok(OpenedPort::new(depths))
///     }
///
///     fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
///         Ok(PortAttributes::new(PortState::DOWN))
///     }
///
///     fn close_port(&mut self, _: u8) {}
///
///     fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
///         let state = &mut self.states[usize::from(qp.interface() == Interface::Gsi)];
///         *state = attributes.check(qp.interface().qp_type(), *state)?.to();
///         Ok(())
///     }
///
///     fn post_send(&mut self, _: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
///         if self.sent.is_some() {
///             return Err(DriverError::Again);
///         }
///         self.sent = sends.first().map(SendRequest::id);
///         Ok(sends.len().min(1))
///     }
///
///     fn post_recv(&mut self, _: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
///         Ok(ids.len())
///     }
///
///     fn poll_cq(&mut self, _: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
///         self.sent.take_if(|id| batch.push(Completion::sent(*id)).is_some());
///         Ok(())
///     }
/// }
/// # use mad_core::*;
/// # let driver = &mut Unplugged { states: [QpState::Reset; 2], sent: None };
/// # Port::open(Instant::ZERO, driver, PortConfig::new(1, Limits::SMALL), [0; Limits::SMALL.arena_len()]).unwrap();
/// ```
pub trait Driver {
    /// Creates the port's QP0 and QP1, in RESET, and one completion queue for both with room for
    /// [`QueueDepths::completion_entries`].
    ///
    /// # Errors
    ///
    /// Any but [`DriverError::Again`]. Nothing is left allocated.
    fn open_port(&mut self, port: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError>;

    /// The port's state and addresses now.
    ///
    /// # Errors
    ///
    /// Any; the caller keeps what it knew and asks again later.
    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError>;

    /// Stops and frees all that [`open_port`](Self::open_port) made, whatever state it is in.
    /// Posted work and unfinished commands are forgotten.
    fn close_port(&mut self, port: u8);

    /// Checks the attributes with [`QpAttributes::check`] and carries out the transition.
    ///
    /// Entering RESET discards the QP's posted work and its unpolled completions.
    ///
    /// # Errors
    ///
    /// [`DriverError::Again`] if the command is still running: the caller repeats the same call
    /// until it gets another answer. After any other error the caller takes the transition as
    /// not made. A driver that needs several commands for it may have made part.
    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError>;

    /// Copies sends into the ring, in order, and says how many it took. Each one taken gets
    /// exactly one completion, in order: a flush if the QP is in SQE or ERR.
    ///
    /// # Errors
    ///
    /// The first send is refused and none was taken. If a later one would be refused, stop before
    /// it. [`DriverError::Again`] refuses nothing and asks for a later try.
    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError>;

    /// Gives the device one of the driver's buffers for each id, and says how many it took.
    ///
    /// # Errors
    ///
    /// None was taken.
    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError>;

    /// Moves the port's oldest completions into the batch, until that is full or none is left.
    ///
    /// # Errors
    ///
    /// The queue has overrun or the device is broken. The caller closes the port and opens it
    /// again. What is in the batch is still good. With nothing to report, succeed: every error
    /// counts, [`DriverError::Again`] too.
    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError>;

    /// Offers the device's firmware a MAD before any agent sees it. By default it passes.
    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        let _ = (port, incoming, reply);
        MadOutcome::Pass
    }

    /// The port's oldest unreported event. By default there are none.
    ///
    /// A [`PortEvent`] waits through a close and an open, by which the caller recovers a port.
    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        let _ = port;
        None
    }

    /// Asks for one interrupt when the port has a completion, at once if it has one already. An
    /// embedder that sleeps calls it after each poll; one that only polls never does.
    ///
    /// # Errors
    ///
    /// By default, [`DriverError::Unsupported`].
    fn arm(&mut self, port: u8) -> Result<(), DriverError> {
        let _ = port;
        Err(DriverError::Unsupported("interrupts"))
    }

    /// Changes what the port advertises, such as [`Capabilities::IS_SM`].
    ///
    /// # Errors
    ///
    /// By default, [`DriverError::Unsupported`].
    fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        let _ = (port, set, clear);
        Err(DriverError::Unsupported("changing the capability mask"))
    }

    /// The node's GUID. It, [`gid`](Self::gid) and [`pkey`](Self::pkey) serve the SA client and
    /// the connection manager, and by default come from [`management`](Self::management).
    ///
    /// # Errors
    ///
    /// [`DriverError::Unsupported`] if the driver has neither that nor its own version of this.
    fn node_guid(&mut self, port: u8) -> Result<Guid, DriverError> {
        Ok(self.management().ok_or(NO_TABLES)?.node_info(port).node_guid())
    }

    /// An entry of the port's GID table: zeros if it is empty, and `None` past the end. Entry 0
    /// has the port's own GUID. It is called often, so answer from a copy.
    ///
    /// # Errors
    ///
    /// As [`node_guid`](Self::node_guid).
    fn gid(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        Ok(management::gid(self.management().ok_or(NO_TABLES)?, port, index))
    }

    /// An entry of the port's P_Key table; `None` past the end. Answer from a copy.
    ///
    /// # Errors
    ///
    /// As [`node_guid`](Self::node_guid).
    fn pkey(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        Ok(management::pkey(self.management().ok_or(NO_TABLES)?, port, index))
    }

    /// The device's registers and tables, if it needs the software SMA and PMA. By default it
    /// does not.
    fn management(&mut self) -> Option<&mut dyn Management> {
        None
    }

    /// The device's data queue pairs. By default it has none.
    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        None
    }
}

static_assertions::assert_obj_safe!(Driver, Management);
