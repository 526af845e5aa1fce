//! What an HCA needs from its link layer.

use mad_core::driver::{DriverError, Management, PortAttributes, PortEvent};
use mad_core::wire::{Capabilities, Gid, Guid, Mtu};
use mad_core::{Instant, LinkLayer, Route};

use crate::transport::{Arrival, Discard, PKeys, Transmit};

/// Gives a packet, with its port's P_Key table, to the queue pairs that it is for.
pub type Deliver<'a> = dyn FnMut(&Arrival<'_>, &PKeys<'_>) -> Result<(), Discard> + 'a;

/// The ports under an [`Hca`](crate::Hca): their addresses and states, and the frames around the
/// transport's packets. A method is given only ports from 1 to [`port_count`](Self::port_count).
pub trait Link: Transmit {
    /// What its ports are plugged into.
    fn layer(&self) -> LinkLayer;

    /// One or two.
    fn port_count(&self) -> u8;

    /// The node's GUID.
    fn node_guid(&self) -> Guid;

    /// The largest MTU that a port can have.
    fn max_mtu(&self) -> Mtu;

    /// A port's state and addresses.
    fn attributes(&self, port: u8) -> PortAttributes;

    /// An entry of a port's GID table: zeros if it is empty, and `None` past the end.
    fn gid(&self, port: u8, index: u8) -> Option<Gid>;

    /// `Ok` if a port can send along a route that is for its layer.
    ///
    /// # Errors
    ///
    /// It cannot, as when the route's local GID is not the port's.
    fn check_route(&self, port: u8, route: &Route) -> Result<(), DriverError>;

    /// Takes the time, and follows the state of the hardware.
    fn poll(&mut self, now: Instant);

    /// When it is to be polled though no frame comes. By default never.
    fn next_deadline(&self) -> Option<Instant> {
        None
    }

    /// Takes one frame, and says whether there was one. A good one for this node is delivered.
    fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool;

    /// Whether [`receive`](Self::receive) would give a packet that the node has sent to itself.
    fn has_looped_packet(&self) -> bool {
        false
    }

    /// A port's oldest unreported event.
    fn poll_event(&mut self, port: u8) -> Option<PortEvent>;

    /// Changes what a port advertises. By default it advertises nothing.
    fn modify_capabilities(&mut self, port: u8, set: Capabilities, clear: Capabilities) {
        let _ = (port, set, clear);
    }

    /// Its registers, if it needs an SMA and a PMA. By default it does not.
    fn management(&mut self) -> Option<&mut dyn Management> {
        None
    }
}
