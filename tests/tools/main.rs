//! Unmodified OpenSM and infiniband-diags on the `hca-sim` program that `HCA_SIM` names.

mod administration;
mod changes;
mod clients;
mod diags;
mod lab;
mod opensm;
mod process;
mod rehearsal;
mod shapes;
mod sickness;
mod wire;

use hca_sim::topology::Topology;

use crate::lab::{Lab, OpenSm};

/// Two leaves and two spines. `bravo` has a port on each leaf, and the links differ in rate.
const SMALL: &str = r#"
Hca 1 "alpha"
[1] "leaf1"[1] 4xEDR

Hca 2 "bravo"
[1] "leaf1"[2] 4xQDR
[2] "leaf2"[2] 4xFDR

Hca 1 "charlie"
[1] "leaf2"[1] 2xHDR

Hca 1 "delta"
[1] "leaf2"[3] 4xQDR

Switch 8 "leaf1"
[7] "spine1"[1] 4xEDR
[8] "spine2"[1] 4xEDR

Switch 8 "leaf2"
[7] "spine1"[2] 4xEDR
[8] "spine2"[2] 4xEDR

Switch 8 "spine1"

Switch 8 "spine2"
"#;

const DRIVERS: [&str; 2] = ["--driver sim", "--driver mthca"];

fn fat_tree(hosts: usize, options: &str) -> Lab {
    Lab::serve(Topology::fat_tree(hosts).unwrap(), options)
}

/// [`SMALL`], with OpenSM on `alpha`. Only a trap makes it sweep again.
fn small_subnet(options: &str) -> (Lab, OpenSm) {
    let lab = Lab::serve(SMALL.parse().unwrap(), options);
    let opensm = lab.bring_up("sweep_interval 3600", "");
    (lab, opensm)
}
