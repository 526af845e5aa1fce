//! What an operator's tools show of a fabric that is not well.

use crate::lab::{Lab, field};
use crate::process::wait_for;
use crate::{DRIVERS, SMALL, small_subnet};

const DEGRADED: &str = include_str!("cases/degraded.topo");

#[track_caller]
fn count(lab: &Lab, query: &str, name: &str) -> u64 {
    field(&lab.run("", &format!("perfquery {query}")), name).parse().unwrap()
}

/// Sends so many packets from `alpha` to `delta`, whether or not they arrive.
fn ping_delta(lab: &Lab, packets: u32) {
    lab.attempt("alpha", &format!("ibping --flood -t 5 -c {packets} {}", lab.lid("delta")));
}

#[test]
fn lost_packets_are_found_by_ibqueryerrors() {
    for driver in DRIVERS {
        let (lab, _opensm) = small_subnet(driver);
        for (fault, found) in
            [("errors delta 1", "[PortRcvErrors == "), ("drop leaf2 3", "[PortXmitDiscards == ")]
        {
            lab.ctl(&format!("{fault} 1"));
            ping_delta(&lab, 2);
            lab.ctl(&format!("{fault} 0"));
            let report = lab.attempt("", "ibqueryerrors --details --clear-errors");
            assert!(report.contains(found) && report.contains(" 1 bad nodes found"), "{report}");
            assert!(!report.contains("fail"), "{report}");
        }
        assert!(lab.run("", "ibqueryerrors --details").contains(" 0 bad nodes found"));
    }
}

#[test]
fn thresholds_send_their_traps_to_opensm() {
    let (lab, mut opensm) = small_subnet("");
    let leaf = lab.lid("leaf1");
    for (kind, trap, counter) in [
        ("physical", "num:129", "LocalLinkIntegrityErrors"),
        ("overrun", "num:130", "ExcessiveBufferOverrunErrors"),
        ("flow-control", "num:131", "LinkErrorRecoveryCounter"),
    ] {
        lab.ctl(&format!("errors leaf1 2 1 --kind {kind}"));
        lab.attempt("bravo", &format!("ibping --flood -t 5 -c 9 {leaf}"));
        lab.ctl("clear");
        opensm.await_log(trap);
        assert_ne!(count(&lab, &format!("{leaf} 2"), counter), 0);
    }
    assert!(opensm.log().contains(&format!("from LID:{leaf} Port 2")), "{}", opensm.log());
}

#[test]
fn ibsims_error_counts_receive_errors_or_hides_one_attribute() {
    let lines = "do Error \"leaf2\"[3] 100\ndo Error \"charlie\"[1] 100 16\n";
    let lab = Lab::serve_file(&format!("{SMALL}{lines}"), "");
    assert_ne!(count(&lab, &format!("{} 3", lab.lid("leaf2")), "PortRcvErrors"), 0);
    let ask = |what| lab.start("", &format!("smpquery -t 50 -D {what} 0,1,7,2,1")).wait().success();
    assert!(ask("nodeinfo") && !ask("nodedesc"));
}

#[test]
fn perfquery_has_every_attribute_and_they_follow_the_traffic() {
    for driver in DRIVERS {
        let (lab, _opensm) = small_subnet(driver);
        let port = format!("{} 3", lab.lid("leaf2"));
        let rows = [
            ("-X", "XmtDataSL0", 720),
            ("-S", "RcvDataSL0", 720),
            ("--oprcvcounters", "PortOpRcvPkts", 10),
            ("--flowctlcounters", "PortXmitFlowPkts", 5),
            ("--vloppackets", "PortVLOpPackets0", 5),
            ("--vlopdata", "PortVLOpData15", 360),
            ("--vlxmitflowctlerrors", "PortVLXmitFlowCtlUpdateErrors7", 0),
            ("--vlxmitcounters", "PortVLXmitWait3", 0),
            ("-E", "PortLoopingErrors", 0),
            ("-D", "PortNeighborMTUDiscards", 0),
            ("-x", "PortXmitWait", 0),
            ("-x", "PortRcvErrors", 0),
        ];
        rows.iter()
            .for_each(|(option, ..)| _ = lab.run("", &format!("perfquery -R {option} {port}")));
        // Five MADs each way on lane 0, and five on lane 15.
        for _ in 0..5 {
            lab.run("", &format!("smpdump {} 0x10", lab.lid("delta")));
        }
        ping_delta(&lab, 5);
        for (option, name, traffic) in rows {
            lab.ctl(&format!("counter leaf2 3 {name} +1"));
            lab.ctl(&format!("counter leaf2 3 {name} +2"));
            assert_eq!(count(&lab, &format!("{option} {port}"), name), traffic + 3, "{name}");
        }

        // The wide counter goes on where the narrow one has stopped, and a host has it too.
        lab.ctl("counter delta 1 SymbolErrorCounter 70000");
        let symbols =
            |option| count(&lab, &format!("{option} {}", lab.lid("delta")), "SymbolErrorCounter");
        assert_eq!(
            [symbols(""), symbols("-x"), symbols("-x -r"), symbols("")],
            [65_535, 70_000, 70_000, 0]
        );
        let extended = lab.run("", &format!("smpquery pie {} 1", lab.lid("charlie")));
        assert_eq!(
            (field(&extended, "CapMask"), field(&extended, "FECModeActive")),
            ("0x00000001", "2")
        );
    }
}

/// The line of a port of the switch in `cases/degraded.topo`.
fn link(lab: &Lab, port: u8) -> String {
    let links = lab.attempt("", "iblinkinfo");
    let mut lines = links.lines().filter(|line| line.contains(&format!(" 9 {port:4}[  ] ==")));
    lines.next().unwrap_or_default().to_owned()
}

#[track_caller]
fn await_link(lab: &Lab, port: u8, parts: &[&str]) {
    wait_for(&format!("{parts:?}"), || {
        let line = link(lab, port);
        parts.iter().all(|part| line.contains(part)).then_some(())
    });
}

#[test]
fn a_degraded_link_could_be_better_and_a_reset_heals_it() {
    let lab = Lab::serve_file(DEGRADED, "--sm none");
    let _opensm = lab.bring_up("", "");
    let healthy = ["4X", "25.78125 Gbps Active", "( )"];
    await_link(&lab, 1, &["1X", "Could be 4X"]);
    await_link(&lab, 2, &["2.5 Gbps", "Could be 25.78125 Gbps"]);
    await_link(&lab, 3, &healthy);
    for port in [1, 2] {
        lab.run("", &format!("ibportstate 9 {port} reset"));
        await_link(&lab, port, &healthy);
    }
    lab.ctl("degrade 2 1 2xFDR");
    await_link(&lab, 2, &["2X", "14.0625 Gbps Active", "Could be 4X", "Could be 25.78125"]);
    assert!(lab.ctl("faults").contains(r#""best_rate":"4xEDR""#));
    lab.ctl("clear");
    await_link(&lab, 2, &healthy);
}

#[test]
fn fdr10_can_be_turned_off() {
    let fabric = "vendid=0x2c9\ndevid=0x1003\nHca 1 \"a\"\nvendid=0x2c9\ndevid=0xc738\nSwitch 2 \"s\"\n[1] \"a\"[1] 4xFDR10\n";
    let lab = Lab::serve_file(fabric, "--sm none");
    for (enabled, speed) in [(0, "10.0 Gbps Init"), (1, "(FDR10) Init")] {
        lab.run("s", &format!("ibportstate -D 0 1 fdr10 {enabled}"));
        lab.run("s", "ibportstate -D 0 1 reset");
        wait_for(speed, || lab.attempt("", "iblinkinfo").contains(speed).then_some(()));
    }
}

#[test]
fn a_dump_keeps_its_lanes_and_its_origin() {
    let lab = Lab::serve_file(DEGRADED, "--sm none");
    assert_eq!(field(&lab.run("", "smpquery -D nodedesc 0"), "Node Description"), "head mlx5_3");
    let info = lab.run("", "smpquery -D portinfo 0,1 2");
    assert_eq!((field(&info, "VLCap"), field(&info, "OperVLs")), ("VL0", "VL0"));

    // A ring needs two lanes to be free of deadlock.
    for (lanes, verdict) in [
        ("v=1", "Lane requirements (2) exceed available lanes (1)"),
        ("v=3", "lash tables configured"),
    ] {
        let node = |at: usize| {
            format!(
                "Hca 1 \"h{at}\"\nSwitch 4 \"s{at}\"\n[1] \"h{at}\"[1]\n[2] \"s{}\"[3] {lanes}\n",
                (at + 1) % 6
            )
        };
        let lab = Lab::serve((0..6).map(node).collect::<String>().parse().unwrap(), "");
        lab.start_opensm("", "", "-R lash").await_log(verdict);
    }
}

#[test]
fn switches_enforce_partitions() {
    let lab = Lab::serve(SMALL.parse().unwrap(), "");
    lab.write("partitions", "Default=0x7fff : ALL=limited, SELF=full;\n");
    let mut opensm = lab.bring_up("sweep_interval 3600", "-Z both");
    opensm.assert_no_errors();
    let (leaf, delta) = (lab.lid("leaf2"), lab.lid("delta"));
    assert!(lab.run("", &format!("smpquery pkeys {leaf} 3")).contains("0x7fff 0x0000"));
    let asks = |node| lab.start(node, &format!("perfquery -t 50 {delta}")).wait().success();

    // Two limited members cannot talk, and the packet does not leave the switch.
    assert!(asks("alpha") && !asks("charlie"));
    assert_ne!(count(&lab, &format!("{leaf} 3"), "PortXmitConstraintErrors"), 0);
    assert_eq!(field(&lab.run("", &format!("smpquery portinfo {delta}")), "PkeyViolations"), "0");
    opensm.await_log("num:259");

    // A host that makes itself a full member gets no further than its own switch port.
    let charlie = lab.lid("charlie");
    let program = lab.build("set_pkey.c");
    lab.run("charlie", &format!("{} ffff", program.display()));
    assert!(lab.run("", &format!("smpquery pkeys {charlie}")).contains("0xffff"));
    assert!(!asks("charlie"));
    assert_ne!(count(&lab, &format!("{leaf} 1"), "PortRcvConstraintErrors"), 0);
}

#[test]
fn a_forwarding_loop_ends_its_packets_and_is_named_once() {
    let lab = Lab::serve_file(include_str!("cases/loop.net"), "--sm none");
    lab.write("lfts", include_str!("cases/loop.lfts"));
    let _opensm = lab.bring_up("", "-R file -U lfts");
    // libibmad's wait and its send's timeout are equal, so a run may end with no retry.
    let query = format!("smpquery -t 50 nodedesc {}", lab.lid("b"));
    (0..2).for_each(|_| assert!(!lab.start("a", &query).wait().success()));
    let (looped, output) = (lab.statistic("packets_looped"), lab.server.output());
    assert!(looped > 1);
    assert_eq!(output.matches("loop: port 3 of \"s1\", port 4 of \"s2\"").count(), 1, "{output}");
    let discards = |(switch, port)| {
        count(&lab, &format!("-D {} {port}", lab.lid(switch)), "PortSwLifetimeLimitDiscards")
    };
    assert!([("s1", 3), ("s2", 4)].map(discards).iter().sum::<u64>() >= looped);
}

#[test]
fn opensm_brings_back_what_has_rebooted() {
    for driver in DRIVERS {
        let lab = Lab::serve(SMALL.parse().unwrap(), driver);
        let _opensm = lab.bring_up("", "--sweep 1");
        let (links, lid) = (lab.topology.links().count(), lab.lid("delta"));
        lab.ctl("counter delta 1 SymbolErrorCounter 5");
        let mut server = lab.start("delta", "ibping -S");
        wait_for("ibping", || {
            lab.attempt("", &format!("ibping -c 1 {lid}")).contains(" 1 received").then_some(())
        });
        lab.ctl("power-off delta");
        lab.await_active(links - 1, "");
        server.wait();
        assert!(lab.attempt("delta", "ibstat").contains("is off"));
        for command in ["power-on delta", "reboot leaf2", "reboot spine1", "reboot leaf1"] {
            lab.ctl(command);
            lab.await_active(links, "");
            assert_eq!(count(&lab, &format!("{lid} 1"), "SymbolErrorCounter"), 0, "{command}");
        }
        lab.ctl("replace delta 0xabc0");
        lab.ctl("link delta 1 leaf1 4");
        lab.await_active(links, "");
        let trace = lab.run("", &format!("ibtracert {} {}", lab.lid("alpha"), lab.lid("delta")));
        assert!(trace.contains("0x000000000000abc0") && !trace.contains("spine"), "{trace}");
    }
}
