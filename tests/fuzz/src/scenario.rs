//! Any text is refused or read as commands of ctl or of ibsim, and a fabric runs on after each.

use std::time::Duration;

use hca_sim::{DriverKind, Fabric, Topology};
use hca_sim_cli::__private::{Scenario, apply_do_lines};

use crate::topology::assert_is_text;

const FABRIC: &str = r#"
Hca 2 "host1"
Hca 1 "host2"
Hca 1 "host3"
Switch 9 "leaf1"
[1] "host1"[1] 4xEDR
[2] "host2"[1] 4xEDR
[3] "host3"[1] 4xEDR
[4] "host1"[2] 4xEDR
@[5] "spare"
"#;

pub(crate) fn run(input: &[u8]) {
    let Ok(scenario) = Scenario::read(input, "input".into()) else { return };
    let fabric = Fabric::new(FABRIC.parse().unwrap(), 1);
    let tavor = fabric.find("host3").unwrap();
    let mut fabric = fabric.with_driver_on(tavor, DriverKind::Mthca);
    fabric.bring_up().unwrap();
    let _ = scenario.try_on(&mut fabric, |fabric| fabric.run_for(Duration::from_millis(50)));
    fabric.run_for(Duration::from_millis(1500));
}

pub(crate) fn run_do_lines(input: &[u8]) {
    // `!` would have the fuzzer read any file of the machine.
    let lines = String::from_utf8_lossy(input).replace('!', "");
    let lines: String = lines.split(['\n', '\r']).map(|line| format!("do {line}\n")).collect();
    let Ok(topology) = format!("{FABRIC}{lines}").parse::<Topology>() else { return };
    let mut fabric = Fabric::new(topology, 1);
    match apply_do_lines(&mut fabric, assert_is_text) {
        Ok(_) => drop(fabric.bring_up()),
        Err(refusal) => assert_is_text(&format!("{refusal:#}")),
    }
}
