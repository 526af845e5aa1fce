//! The suite for `MadService`, on `Port`.

#[path = "../umad/suite.rs"]
mod suite;

use std::time::Duration;

use hca_sim::{DriverKind, Fabric, PortId, Topology};
use mad_core::{Instant, MadService, wire::Gid};

struct Ports(Fabric, [PortId; 2]);

impl suite::Pair for Ports {
    fn port(&mut self, side: usize) -> &mut dyn MadService {
        self.0.port(self.1[side])
    }

    fn gid(&mut self, side: usize) -> Gid {
        self.0.gid(self.1[side], 0).unwrap()
    }

    fn now(&self) -> Instant {
        self.0.now()
    }

    fn turn(&mut self) {
        self.0.run_for(Duration::from_millis(1));
    }
}

stack_tests::on_both_drivers!(the_suite_passes);

fn the_suite_passes(driver: DriverKind) {
    let mut fabric = Fabric::new(Topology::fat_tree(3).unwrap(), 1).with_driver(driver);
    fabric.bring_up().unwrap();
    let ports = ["host2", "host3"].map(|name| fabric.find(name).unwrap());
    suite::run(&mut Ports(fabric, ports), |case| println!("{case}"));
}
