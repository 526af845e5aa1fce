//! The tools on dumps of real clusters, from `topologies/` in the folder that `SAMPLES` names.

#![expect(dead_code, reason = "the tools tests use the rest of the two modules")]

mod lab;
mod process;

use std::path::Path;

use hca_sim::topology::Topology;

use crate::lab::Lab;

fn check(name: &str, driver: &str) -> usize {
    let samples =
        std::env::var_os("SAMPLES").expect("set SAMPLES to the folder that holds topologies/");
    let topology = Topology::load(Path::new(&samples).join("topologies").join(name)).unwrap();
    let lab = Lab::serve(topology, &format!("--driver {driver}"));
    let opensm = lab.bring_up("", "");
    opensm.assert_no_errors();
    lab.assert_discovered();
    assert_eq!(lab.run("", "saquery NR").matches("NodeRecord dump").count(), lab.end_port_count());
    lab.topology.nodes().len()
}

#[test]
fn opensm_brings_up_the_622_node_dump() {
    assert_eq!(check("topograph-ndr-2025.topo", "sim"), 622);
}

#[test]
fn opensm_brings_up_the_622_node_dump_on_mthca() {
    assert_eq!(check("topograph-ndr-2025.topo", "mthca"), 622);
}
