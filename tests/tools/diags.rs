//! The values that infiniband-diags print.

use std::io::Write;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::lab::{Lab, field};
use crate::process::{Process, hca_sim, tool, wait_for};
use crate::{DRIVERS, SMALL, small_subnet};

fn on_both_drivers(check: impl Fn(&Lab)) {
    for driver in DRIVERS {
        let (lab, _opensm) = small_subnet(driver);
        check(&lab);
    }
}

fn port_guid(lab: &Lab, node: &str, number: u8) -> u64 {
    lab.topology.nodes()[lab.topology.find(node).unwrap()].port(number).unwrap().guid().get()
}

#[test]
fn ibstat_shows_both_ports_of_a_host() {
    on_both_drivers(|lab| {
        assert_eq!(field(&lab.run("bravo", "ibstat"), "Number of ports"), "2");
        for (number, rate) in [(1, "40"), (2, "56")] {
            let port = lab.run("bravo", &format!("ibstat hcasim0 {number}"));
            let guid = format!("{:#018x}", port_guid(lab, "bravo", number));
            let shown =
                ["State", "Physical state", "Rate", "Port GUID"].map(|name| field(&port, name));
            assert_eq!(shown, ["Active", "LinkUp", rate, &guid]);
            assert_eq!(field(&port, "SM lid"), lab.lid("alpha").to_string());
            let seen = lab.run("delta", &format!("smpquery nodeinfo {}", field(&port, "Base lid")));
            assert_eq!(field(&seen, "PortGuid"), guid);
        }
    });
}

#[test]
fn ibnetdiscover_finds_the_topology() {
    on_both_drivers(Lab::assert_discovered);
}

#[test]
fn iblinkinfo_shows_each_rate() {
    on_both_drivers(|lab| {
        let links = lab.run("", "iblinkinfo --line");
        for (host, width, speed, peer) in [
            ("alpha", "4X", "25.78125", "leaf1"),
            ("charlie", "2X", "53.125", "leaf2"),
            ("delta", "4X", "10.0", "leaf2"),
        ] {
            let line = links.lines().find(|line| line.contains(&format!(" {host}\""))).unwrap();
            assert!([width, speed, peer].iter().all(|part| line.contains(part)), "{line}");
        }
        assert_eq!(links.matches("Down/ Polling").count(), 4 + 3 + 6 + 6);
    });
}

#[test]
fn ibroute_shows_the_port_for_each_lid() {
    on_both_drivers(|lab| {
        let table = lab.run("", &format!("ibroute {}", lab.lid("leaf2")));
        for (node, port) in
            [("leaf2", 0), ("charlie", 1), ("delta", 3), ("spine1", 7), ("spine2", 8)]
        {
            assert!(
                table.contains(&format!("{:#06x} {port:03} :", lab.lid(node))),
                "{node}: {table}"
            );
        }
        assert!(table.contains(&format!("{} valid lids", lab.end_port_count())), "{table}");
    });
}

#[test]
fn ibtracert_follows_the_tables() {
    on_both_drivers(|lab| {
        let trace =
            lab.run("bravo", &format!("ibtracert {} {}", lab.lid("alpha"), lab.lid("delta")));
        let names: Vec<_> = trace.lines().filter_map(|line| line.split('"').nth(1)).collect();
        assert!(
            matches!(names[..], ["alpha", "leaf1", "spine1" | "spine2", "leaf2", "delta", "delta"]),
            "{trace}"
        );
    });
}

#[test]
fn smpquery_reaches_a_node_by_every_kind_of_route() {
    on_both_drivers(|lab| {
        let (delta, leaf2, spine1) = (lab.lid("delta"), lab.lid("leaf2"), lab.lid("spine1"));
        for route in [
            format!("nodedesc {delta}"),
            "-D nodedesc 0,1,7,2,3".into(),
            format!("-c nodedesc {spine1} 0,2,3"),
            format!("-G nodedesc {:#x}", port_guid(lab, "delta", 1)),
        ] {
            assert_eq!(
                field(&lab.run("alpha", &format!("smpquery {route}")), "Node Description"),
                "delta"
            );
        }
        let node = lab.run("alpha", &format!("smpquery nodeinfo {leaf2}"));
        assert_eq!((field(&node, "NodeType"), field(&node, "NumPorts")), ("Switch", "8"));
        let switch = lab.run("alpha", &format!("smpquery switchinfo {leaf2}"));
        assert_eq!(field(&switch, "LinearFdbTop"), lab.end_port_count().to_string());
        let guids = lab.run("alpha", &format!("smpquery guidinfo {delta}"));
        assert!(guids.contains(&format!("{:#018x}", port_guid(lab, "delta", 1))), "{guids}");
    });
}

#[test]
fn smpdump_shows_the_bytes_and_the_status() {
    on_both_drivers(|lab| {
        assert!(
            lab.run("", &format!("smpdump {} 0x10", lab.lid("delta")))
                .starts_with("6465 6c74 6100 0000")
        );
        assert!(lab.run("", "smpdump -D 0,1 0x77").contains("SMP status: 0x800c"));
        assert!(lab.run("", "smpdump -D 0,1 0x15 9").contains("SMP status: 0x801c"));
    });
}

#[test]
fn sminfo_names_the_master() {
    on_both_drivers(|lab| {
        let master =
            format!("sm lid {} sm guid {:#x},", lab.lid("alpha"), port_guid(lab, "alpha", 1));
        for node in ["alpha", "delta", "spine2"] {
            let info = lab.run(node, "sminfo");
            assert!(info.contains(&master) && info.contains("SMINFO_MASTER"), "{info}");
        }
    });
}

#[test]
fn perfquery_counts_packets_and_resets() {
    on_both_drivers(|lab| {
        let (delta, leaf2) = (lab.lid("delta"), lab.lid("leaf2"));
        lab.run("", &format!("perfquery -x -R {leaf2} 3"));
        for _ in 0..5 {
            lab.run("", &format!("smpdump {delta} 0x10"));
        }
        for form in ["", "-x"] {
            let counters = lab.run("", &format!("perfquery {form} {leaf2} 3"));
            let shown =
                ["PortXmitPkts", "PortRcvPkts", "PortXmitData"].map(|name| field(&counters, name));
            // A MAD's packet is 72 words.
            assert_eq!(shown, ["5", "5", "360"]);
        }

        lab.ctl("counter leaf2 3 PortXmitWait 1000");
        lab.ctl("counter leaf2 7 PortXmitWait 234");
        let wait =
            |ports| field(&lab.run("", &format!("perfquery {ports}")), "PortXmitWait").to_owned();
        assert_eq!([wait(format!("{leaf2} 3")), wait(format!("-a {leaf2}"))], ["1000", "1234"]);
        lab.run("", &format!("perfquery -R {leaf2} 3"));
        assert_eq!(wait(format!("-a {leaf2}")), "234");
    });
}

#[test]
fn perfquery_shows_a_counter_that_a_do_line_set() {
    let mut topology = NamedTempFile::new().unwrap();
    writeln!(topology, "{SMALL}do PerformanceSet \"alpha\"[1] PortCounters.PortXmitWait=7")
        .unwrap();
    let mut run = Command::new(hca_sim());
    run.arg("run").arg(topology.path()).args(["--node", "alpha", "--"]).arg(tool("perfquery"));
    assert_eq!(field(&Process::start(&mut run).succeed(), "PortXmitWait"), "7");
}

#[test]
fn ibqueryerrors_finds_the_one_bad_port_and_clears_it() {
    on_both_drivers(|lab| {
        assert!(lab.run("", "ibqueryerrors").contains(" 0 bad nodes found"));
        lab.ctl("counter spine2 2 SymbolErrorCounter 42");
        let mut query = lab.start("", "ibqueryerrors --clear-errors");
        query.wait();
        let report = query.output();
        for part in ["\"spine2\"", "port 2: [SymbolErrorCounter == 42 ", " 1 bad nodes found"] {
            assert!(report.contains(part), "{report}");
        }
        assert!(lab.run("", "ibqueryerrors").contains(" 0 bad nodes found"));
    });
}

#[test]
fn ibping_and_ibsysstat_reach_their_servers() {
    let host_name = Process::start(Command::new(tool("uname")).arg("-n")).succeed();
    on_both_drivers(|lab| {
        let delta = lab.lid("delta");
        let ping = |lid: u16, count: u32| {
            let mut ping = lab.start("charlie", &format!("ibping --flood -t 100 -c {count} {lid}"));
            ping.wait();
            ping.output()
        };
        assert!(ping(lab.lid("alpha"), 1).contains("1 packets transmitted, 0 received"));

        let _servers = ["ibping -S", "ibsysstat -S"].map(|line| lab.start("delta", line));
        wait_for("ibping's server", || ping(delta, 1).contains(" 1 received").then_some(()));
        assert!(ping(delta, 500).contains("500 packets transmitted, 500 received"));
        let ask = || lab.start("charlie", &format!("ibsysstat {delta} host"));
        wait_for("ibsysstat's server", || ask().wait().success().then_some(()));
        assert!(ask().succeed().starts_with(host_name.trim()));
    });
}
