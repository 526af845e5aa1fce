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
           do Baselid "bravo"[1] 0x40
           do Error "bravo"[1] 100
           do PerformanceSet "edge"[1] PortVLXmitWaitCounters.PortVLXmitWaitCounters3=7
           do PerformanceSet "edge"[1] PortCountersExtended.PortMultiCastRcvPkts = 7
           do PerformanceSet "edge"[1] PortCounters.PortXmitWait=7
           do Start"#,
    );
    let server = rig.serve("--sm none");
    assert!(server.output().starts_with("ready"), "{}", server.output());
    assert_eq!(
        [1, 2].map(|port| rig.port_state("alpha", port)),
        [PortState::INITIALIZE, PortState::DOWN]
    );
    let lid = "cd /sys/class/infiniband/hcasim0/ports/1; cat lid lid_mask_count";
    assert_eq!(rig.on("bravo", lid).succeed(), "0x40\n2\n");
    rig.client("trips 1 1 1").succeed();
    rig.client("trips 1 1 1 3").exit_with(1);
}

#[test]
fn cables_guids_and_files_of_commands_are_applied() {
    let rig = with(
        r#"do Unl "bravo"
           do Link "bravo"[1] "edge"[6]
           do Guid "bravo" 0x500
           do !more"#,
    );
    std::fs::write(rig.path("inner"), "Guid \"bravo\"[1] 0x777").unwrap();
    let more = "!inner\r\n# Comment\r\nPerformanceSet \"edge\" PortRcvErrorDetails.PortMalformedPacketErrors=1\r\n";
    std::fs::write(rig.path("more"), more).unwrap();
    let found = rig.start("discover fabric").succeed();
    assert!(
        found.contains("[6]\t\"H-0000000000000500\"[1](777)") && !found.contains("warning"),
        "{found}"
    );
}

#[test]
fn names_are_those_of_the_module_and_an_alias_is_its_port() {
    let rig = with(
        r#"module="rack"
           Switch 4 "top" # "the top"
           @[3] "uplink"
           do Link "@uplink" "edge"[6]
           do Guid "top" 0x500"#,
    );
    let found = rig.start("discover fabric").succeed();
    assert!(found.contains("[6]\t\"S-0000000000000500\"[3]"), "{found}");
}

#[test]
fn quit_ends_the_server_and_an_unknown_word_is_warned_of() {
    let rig = with("do Frobnicate\ndo X 3\ndo Quit\ndo Unlink \"nobody\"");
    let output = rig.start("serve fabric").succeed();
    assert!(output.contains("line 10: `do Frobnicate` is no command"), "{output}");
    assert_eq!(output.matches("warning").count(), 1, "{output}");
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
