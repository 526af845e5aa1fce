//! The rig of the simulator's own drivers.

use std::time::Duration;

use mad_core::driver::Driver;
use mad_core::wire::{Gid, Lid, PortState};

use super::Rig;
use crate::fabric::{DriverKind, Fabric};
use crate::fault::{Aim, Fault};
use crate::topology::{PortId, Topology};

/// One simulated host with no MAD layer on it, so that its bare driver can be used.
#[derive(Debug)]
pub struct SimRig {
    pub(crate) fabric: Fabric,
    pub(crate) port: PortId,
}

impl SimRig {
    /// A host with this driver, on a switch.
    pub fn new(driver: DriverKind) -> Self {
        let topology = Topology::fat_tree(1).expect("a tree can have one host");
        Self::on(Fabric::new(topology, 0).with_driver(driver))
    }

    pub(crate) fn on(mut fabric: Fabric) -> Self {
        let port = fabric.first_host();
        let host = fabric.touch(port);
        host.stack.close(&mut host.driver, |_, _, _| {});
        Self { fabric, port }
    }
}

impl Rig for SimRig {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut self.fabric.touch(self.port).driver
    }

    fn activate(&mut self) -> Gid {
        self.settle();
        let port =
            self.fabric.touch(self.port).driver.device.chip_mut().port_mut(self.port.number());
        port.info.set_lid(Lid::new(7)).set_state(PortState::ACTIVE);
        Gid::new(port.info.gid_prefix(), port.guid)
    }

    fn settle(&mut self) {
        self.fabric.run_for(Duration::from_millis(10));
    }

    fn fail_next_send(&mut self) {
        self.fabric.inject(self.port, Fault::SendError, Aim::next());
    }
}
