//! ibsim's console commands, in the files that it reads.

use mad_core::wire::PortState;

use crate::rig::{FABRIC, Rig};

fn with(lines: &str) -> Rig {
    Rig::with(&format!("{FABRIC}{lines}\n"))
}

#[test]
fn links_lids_and_losses_are_applied_in_order() {
    let rig = with(
        r#"do Unlink "alpha"
           do ReLink "alpha"[1]
           do Baselid "bravo"[1] 0x40 2
           do Error "edge"[3] 100
           do PerformanceSet "edge"[1] PortCounters.PortXmitWait=7
           do Start"#,
    );
    let server = rig.serve("--sm none");
    assert!(server.output().starts_with("ready"), "{}", server.output());
    assert_eq!(
        [1, 2].map(|port| rig.port_state("alpha", port)),
        [PortState::INITIALIZE, PortState::DOWN]
    );
    assert_eq!([0, 1].map(|index| rig.port_field("bravo", 1, index)), [64, 2]);
    rig.client("trips 1 1 1").succeed();
    rig.client("trips 1 1 1 3").exit_with(1);
}

#[test]
fn what_has_no_counterpart_is_warned_of() {
    for line in [
        "Guid \"alpha\" 0x5",
        "Error \"edge\"[3] 50 17",
        "PerformanceSet \"edge\"[1] PortRcvErrorDetails.PortLoopingErrors=1",
    ] {
        let output = with(&format!("do {line}")).start("run fabric -- true").succeed();
        assert!(output.contains(&format!("line 10: `do {line}` has no counterpart")), "{output}");
    }
}

#[test]
fn a_wrong_line_is_refused_with_its_place() {
    for (line, cause) in [
        ("Unlink alpha", "double quotes"),
        ("Unlink \"alfa\"", "no node is called"),
        ("Unlink \"edge\"[7]", "has no cable"),
        ("Error \"edge\"[1] 200", "from 0 to 100"),
        ("Baselid \"bravo\"[1] 0", "from 1 to 49151"),
        ("PerformanceSet \"edge\"[1] 7", "ATTRIBUTE.FIELD=NUMBER"),
    ] {
        let output = with(&format!("do {line}")).start("run fabric -- true").exit_with(1);
        assert!(output.contains("fabric: line 10") && output.contains(cause), "{output}");
    }
}
