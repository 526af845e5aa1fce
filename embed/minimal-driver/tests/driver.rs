//! The driver on the simulator: the conformance suite, and a subnet with a manager.

mod node;

use std::time::Duration;

use hca_sim::conformance::{self, SimRig};
use hca_sim::{Aim, Fabric, Fault, PortId, Topology};
use mad_core::Counter;
use mad_core::wire::PortState;

use crate::node::{GUID, Node};

#[test]
fn it_passes_the_conformance_suite() {
    let report = conformance::run(|| SimRig::plug(Node::new));
    assert!(report.passed(), "{report}");
}

fn subnet() -> (Fabric, PortId) {
    let mut fabric = Fabric::new(Topology::fat_tree(4).unwrap(), 1);
    let host = fabric.find("host2").unwrap();
    fabric.plug(host, Node::new).unwrap();
    (fabric, host)
}

#[test]
fn it_goes_active_and_can_ask_the_sa() {
    let (mut fabric, host) = subnet();
    fabric.inject(host, Fault::SendError, Aim::next());
    fabric.bring_up().unwrap();
    assert_eq!(fabric.port(host).attributes().state(), PortState::ACTIVE);
    assert_eq!(fabric.port(host).counter(Counter::SqeRecoveries), 1);

    let path = fabric.path(host, fabric.find("host3").unwrap()).unwrap();
    assert_eq!((path.source_lid(), path.source_gid().guid()), (fabric.lid(host), GUID));
}

#[test]
fn it_comes_back_after_its_cable_does() {
    let (mut fabric, host) = subnet();
    fabric.bring_up().unwrap();
    fabric.link_down(host);
    fabric.run_for(Duration::from_secs(1));
    assert_eq!(fabric.port_info(host).state(), PortState::DOWN);
    fabric.link_up(host);
    fabric.run_for(Duration::from_secs(5));
    assert_eq!(fabric.port_info(host).state(), PortState::ACTIVE);
}
