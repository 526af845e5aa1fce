//! Gives a node another device, and stops and starts a node's device.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;

use mad_core::wire::{Lid, NodeType};

use super::Fabric;
use super::node::MakeDevice;
use crate::card::{Bus, CardConfig, PciCard, Tavor};
use crate::device::chip::{Chip, LinkChange};
use crate::device::tavor_pci::SharedBus;
use crate::device::{Device, PlugError};
use crate::topology::PortId;

impl Fabric {
    /// Gives the node that has this port a [`Device`] of your own, in place of the one that it has.
    /// `make` builds it on the node's [`Chip`], now and at each power-on. The links train afresh.
    ///
    /// If the device has a driver, the fabric runs a [`Stack`](mad_core::Stack) on the ports that
    /// the driver has, and calls such as [`port_info`](Self::port_info) show the driver's registers.
    /// If not, the fabric carries its packets and knows only whether its links are up, and calls
    /// that need a MAD layer, such as [`port`](Self::port), panic.
    ///
    /// # Errors
    ///
    /// The subnet needs the node, or the stack did not open. In that case the device stays, with
    /// no stack.
    #[track_caller]
    pub fn plug<D: Device>(
        &mut self,
        port: PortId,
        mut make: impl FnMut(Chip) -> D + 'static,
    ) -> Result<(), PlugError> {
        let make = move |mut chip: Chip| {
            chip.raw = Some(Box::default());
            Box::new(make(chip)) as _
        };
        self.replace_device(port, Box::new(make))
    }

    /// Makes the host that has this port a Tavor card on `bus`, fresh from power-on. Its links go
    /// down until a driver opens the ports, and then take a second to train.
    ///
    /// The node loses its MAD layer and its agents, so calls that need those, such as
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
        let info = self.chip_with(port).node;
        if info.node_type() != NodeType::CHANNEL_ADAPTER {
            return Err(PlugError::NotAHost);
        }
        if info.port_count() > 2 {
            return Err(PlugError::TooManyPorts);
        }
        let bus: SharedBus = Rc::new(RefCell::new(bus));
        self.replace_device(
            port,
            Box::new(move |chip| Box::new(PciCard::new(chip, config, bus.clone()))),
        )
    }

    /// The device of the node that has this port, if it has been started and is a `D`.
    #[track_caller]
    pub fn device<D: Device>(&self, port: PortId) -> Option<&D> {
        self.chip_with(port);
        (self.nodes[port.node()].device()? as &dyn Any).downcast_ref()
    }

    /// [`device`](Self::device), to change. It runs before time next moves.
    #[track_caller]
    pub fn device_mut<D: Device>(&mut self, port: PortId) -> Option<&mut D> {
        self.device::<D>(port)?;
        // Its driver may be about to read the counters.
        self.count_traffic_at(port);
        self.note_touch(port.node());
        let device = self.nodes[port.node()].device_mut()?;
        device.set_time(self.now);
        (device as &mut dyn Any).downcast_mut()
    }

    /// Whether the fabric runs a MAD layer on the node that has this port.
    #[track_caller]
    pub fn has_stack(&self, port: PortId) -> bool {
        self.chip_with(port);
        self.nodes[port.node()].has_stack()
    }

    /// The card of the host that has this port, if its driver is
    /// [`DriverKind::Mthca`](crate::DriverKind::Mthca).
    #[track_caller]
    pub fn tavor(&mut self, port: PortId) -> Option<&mut Tavor> {
        self.has_stack(port).then(|| self.touch(port))?;
        self.device_mut(port)
    }

    /// The card that has this port, if [`plug_card`](Self::plug_card) made one.
    #[track_caller]
    pub fn card(&self, port: PortId) -> Option<&PciCard> {
        self.device(port)
    }

    /// [`card`](Self::card), to make accesses to.
    #[track_caller]
    pub fn card_mut(&mut self, port: PortId) -> Option<&mut PciCard> {
        self.device_mut(port)
    }

    #[track_caller]
    fn replace_device(&mut self, port: PortId, make: MakeDevice) -> Result<(), PlugError> {
        self.chip_with(port);
        let node = port.node();
        if self.manager.as_ref().is_some_and(|manager| manager.borrow().home().node() == node) {
            return Err(PlugError::HasManager);
        }
        self.stop_device(node);
        self.nodes[node].custom.get_or_insert_default().make_device = Some(make);
        self.start_device(node).map_err(PlugError::Stack)
    }

    /// Takes the node's links down, and drops its device, its stack and its firmware. It is left
    /// with a chip that has forgotten all but its cables and faults.
    pub(super) fn stop_device(&mut self, node: usize) {
        self.set_links_powered(node, false);
        self.update_links(node);
        let mut chip = Chip::new(&self.topology.nodes()[node], self.seed);
        chip.take_cables(self.nodes[node].chip_mut());
        for number in chip.end_ports() {
            chip.port_mut(number).info.set_lid(Lid::UNASSIGNED).set_lmc(0);
        }
        self.nodes[node].stop(chip);
        self.nodes[node].generation += 1;
        self.note_activity(node);
    }

    /// Starts what [`stop_device`](Self::stop_device) stopped. The links that the device enables
    /// train at once, so that the next sweep finds them.
    pub(super) fn start_device(&mut self, node: usize) -> Result<(), mad_core::Error> {
        self.set_links_powered(node, true);
        let outcome = self.nodes[node].boot(self.now, self.seed);
        self.note_touch(node);
        for port in self.external_ports(node) {
            self.limit_mtu(port, self.port_info(port).mtu_capability());
        }
        self.update_links(node);
        self.start_firmware(node);
        outcome
    }

    pub(super) fn external_ports(&self, node: usize) -> impl Iterator<Item = PortId> + use<> {
        (1..=self.nodes[node].chip().node.port_count()).map(move |number| PortId::new(node, number))
    }

    fn set_links_powered(&mut self, node: usize, is_powered: bool) {
        for port in self.external_ports(node) {
            self.nodes[node].chip_mut().port_mut(port.number()).is_powered = is_powered;
        }
    }

    fn update_links(&mut self, node: usize) {
        self.external_ports(node).for_each(|port| self.change_link(port, LinkChange::Update));
    }

    /// Has the far ends count what the node's device has sent that was no packet, or has not taken.
    pub(super) fn count_far_errors(&mut self, node: usize) {
        let raw = self.nodes[node].chip_mut().raw.as_mut();
        for (number, loss) in raw.map(|raw| std::mem::take(&mut raw.far_errors)).unwrap_or_default()
        {
            if let Some(far) = self.nodes[node].chip().port(number).peer {
                self.nodes[far.node()].chip_mut().lose_arrivals(far.number(), loss, 1);
                self.wake(far.node(), self.now);
            }
        }
    }
}
