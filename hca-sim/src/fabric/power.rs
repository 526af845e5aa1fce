//! Powers nodes off and on, and gives them other GUIDs.

use mad_core::wire::Guid;

use super::Fabric;
use crate::device::PlugError;
use crate::topology::{PortId, TopologyError};

impl Fabric {
    /// Cuts the power of the node that has this port. Its links go down, and it loses its LIDs,
    /// tables, counters, agents and connections. Its peers are told nothing else.
    ///
    /// Until it is on again it has no MAD layer, and calls such as [`port`](Self::port) panic. The
    /// ids and handles that it gave out must not be used again.
    #[track_caller]
    pub fn power_off(&mut self, port: PortId) {
        if self.is_powered(port) {
            self.stop_device(port.node());
        }
    }

    /// Starts a node that is off: a new device, then its [firmware](Self::run_firmware), and the
    /// built-in subnet manager if that ran there. Its links train, and wait for a subnet manager.
    ///
    /// # Errors
    ///
    /// The stack did not open on a [plugged](Self::plug) device.
    #[track_caller]
    pub fn power_on(&mut self, port: PortId) -> Result<(), PlugError> {
        if !self.is_powered(port) {
            self.start_device(port.node()).map_err(PlugError::Stack)?;
            self.restart_manager(port.node()).map_err(PlugError::Stack)?;
        }
        Ok(())
    }

    /// [`power_off`](Self::power_off) and [`power_on`](Self::power_on), with no time between them.
    ///
    /// # Errors
    ///
    /// As the second.
    #[track_caller]
    pub fn reboot(&mut self, port: PortId) -> Result<(), PlugError> {
        self.power_off(port);
        self.power_on(port)
    }

    /// Whether the node that has this port is on.
    #[track_caller]
    pub fn is_powered(&self, port: PortId) -> bool {
        self.chip_with(port);
        !self.nodes[port.node()].is_off
    }

    /// Powers the node off and puts another of its kind in its place, which is off too. It has this
    /// GUID, and its ports those that follow. The description, the cables and their faults stay.
    ///
    /// # Errors
    ///
    /// One of the GUIDs is taken. Then nothing changes.
    #[track_caller]
    pub fn replace(&mut self, port: PortId, guid: Guid) -> Result<(), TopologyError> {
        self.chip_with(port);
        self.topology.replace(port.node(), guid)?;
        self.stop_device(port.node());
        Ok(())
    }

    /// Changes a node's own GUID, and nothing else. No subnet manager is told.
    ///
    /// # Errors
    ///
    /// It is taken.
    #[track_caller]
    pub fn set_node_guid(&mut self, port: PortId, guid: Guid) -> Result<(), TopologyError> {
        self.chip_with(port);
        self.topology.set_node_guid(port.node(), guid)?;
        self.nodes[port.node()].chip_mut().node.set_node_guid(guid);
        Ok(())
    }

    /// [`set_node_guid`](Self::set_node_guid) for an end port's GUID.
    ///
    /// # Errors
    ///
    /// It is taken.
    #[track_caller]
    pub fn set_port_guid(&mut self, port: PortId, guid: Guid) -> Result<(), TopologyError> {
        let port = port.with_number(self.chip_with(port).end_port(port.number()));
        self.topology.set_port_guid(port, guid)?;
        self.chip_port_mut(port).guid = guid;
        Ok(())
    }
}
