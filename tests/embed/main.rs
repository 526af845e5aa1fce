//! The example embeddings in QEMU, each with the card model as its card, under OpenSM.

mod bare_metal;
mod checks;
mod linux_module;

use hca_sim::Fabric;
use stack_tests::rig::{Lab, Process};

/// OpenSM and the tools run on `admin`.
const FABRIC: &str = r#"
Hca 1 "admin"
[1] "edge"[1]

Hca 2 "linux"
[1] "edge"[2]
[2] "edge"[3]

Hca 2 "metal"
[1] "edge"[4]
[2] "edge"[5]

Hca 1 "peer"
[1] "edge"[6]

Switch 8 "edge"
"#;

fn lab() -> Lab {
    Lab::serve(Fabric::new(FABRIC.parse().unwrap(), 1))
}

/// Each sweep is a whole one. OpenSM ignores a switch's traps after ten, and a light sweep misses a
/// port that came up during the sweep before it. A port that goes away holds a sweep up for
/// several timeouts.
fn start_opensm(lab: &Lab) -> Process {
    lab.start_opensm_with("admin", "force_heavy_sweep TRUE\ntransaction_timeout 1000\n")
}

/// Where Make has put what it built.
fn built(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("the Make targets set {variable}"))
}
