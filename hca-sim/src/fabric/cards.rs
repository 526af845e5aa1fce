//! Hosts whose device is the card model.

use std::any::Any;

use mad_core::wire::{Mtu, NodeType};

use super::Fabric;
use crate::card::{Bus, CardConfig, PciCard, PlugError, Tavor};
use crate::device::chip::Chip;
use crate::topology::PortId;

impl Fabric {
    /// The card of the host that has this port, if its driver is
    /// [`DriverKind::Mthca`](crate::DriverKind::Mthca).
    #[track_caller]
    pub fn tavor(&mut self, port: PortId) -> Option<&mut Tavor> {
        if self.card(port).is_some() {
            return None;
        }
        let device: &mut dyn Any = &mut *self.touch(port).driver.device;
        device.downcast_mut()
    }

    /// Makes the host that has this port a Tavor card on `bus`, fresh from power-on. Its links go
    /// down until a driver opens the ports, and then take a second to train.
    ///
    /// The node loses its MAD layer and its agents for good, so calls that need those, such as
    /// [`port`](Self::port) and [`verbs`](Self::verbs), then panic. A card that was there is replaced.
    ///
    /// # Errors
    ///
    /// The node cannot be a Tavor, or the subnet needs it.
    #[track_caller]
    pub fn plug_card(
        &mut self,
        port: PortId,
        config: CardConfig,
        bus: impl Bus + 'static,
    ) -> Result<(), PlugError> {
        let (node, info) = (port.node(), self.chip_with(port).node);
        if info.node_type() != NodeType::CHANNEL_ADAPTER {
            return Err(PlugError::NotAHost);
        }
        if info.port_count() > 2 {
            return Err(PlugError::TooManyPorts);
        }
        if self.manager.as_ref().is_some_and(|manager| manager.borrow().home().node() == node) {
            return Err(PlugError::HasManager);
        }
        let fresh = Chip::new(&self.topology.nodes()[node], self.seed);
        self.nodes[node].become_card(fresh, config, Box::new(bus));
        for number in 1..=info.port_count() {
            self.limit_mtu(PortId::new(node, number), Mtu::BYTES_2048);
        }
        self.touched.insert(node);
        Ok(())
    }

    /// The card that has this port, if [`plug_card`](Self::plug_card) made one.
    #[track_caller]
    pub fn card(&self, port: PortId) -> Option<&PciCard> {
        self.chip_with(port);
        self.nodes[port.node()].card()
    }

    /// [`card`](Self::card), to make accesses to.
    #[track_caller]
    pub fn card_mut(&mut self, port: PortId) -> Option<&mut PciCard> {
        self.card(port)?;
        self.touched.insert(port.node());
        self.nodes[port.node()].card_at(self.now)
    }
}
