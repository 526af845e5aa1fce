//! The driver as a node's device, with the simulator's port as its hardware.

use hca_sim::{Chip, SimPhy};
use mad_core::driver::Driver;
use mad_core::wire::Guid;

pub(crate) const GUID: Guid = Guid::new(0x0200_0000_0000_0001);

pub(crate) struct Node(minimal_driver::Device<SimPhy>);

impl Node {
    pub(crate) fn new(chip: Chip) -> Self {
        Self(minimal_driver::Device::new(SimPhy::new(chip), GUID))
    }
}

impl hca_sim::Device for Node {
    fn chip(&self) -> &Chip {
        self.0.phy().chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.0.phy_mut().chip_mut()
    }

    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(&mut self.0)
    }
}
