//! OpenSM brings a subnet up. `Lab::bring_up` checks that every port is Active.

use crate::lab::{Lab, field};
use crate::{DRIVERS, fat_tree};

fn on_both_drivers(check: impl Fn(&Lab)) {
    DRIVERS.iter().for_each(|driver| check(&fat_tree(72, driver)));
}

fn routes_with(engine: &str) {
    on_both_drivers(|lab| {
        let spines = lab
            .topology
            .nodes()
            .iter()
            .filter(|node| node.description().text().starts_with(b"spine"));
        lab.write(
            "roots",
            &spines.map(|node| format!("{:#018x}\n", node.guid().get())).collect::<String>(),
        );
        let opensm = lab
            .bring_up("", &format!("--routing_engine {engine},no_fallback --root_guid_file roots"));
        assert!(opensm.log().contains(&format!("{engine} tables configured on all switches")));
        opensm.assert_no_errors();
        let far = lab.run("host2", &format!("smpquery nodedesc {}", lab.lid("host72")));
        assert_eq!(field(&far, "Node Description"), "host72");
    });
}

#[test]
fn with_minhop() {
    routes_with("minhop");
}

#[test]
fn with_updn() {
    routes_with("updn");
}

#[test]
fn with_ftree() {
    routes_with("ftree");
}

#[test]
fn with_qos() {
    on_both_drivers(|lab| {
        let opensm = lab
            .bring_up("qos_sl2vl 3,2,1,0,3,2,1,0,3,2,1,0,3,2,1,0\nqos_vlarb_low 0:17,1:34", "-Q");
        opensm.assert_no_errors();
        for target in [format!("{} 1", lab.lid("host9")), format!("{} 5", lab.lid("leaf2"))] {
            let lanes = lab.run("", &format!("smpquery sl2vl {target}"));
            assert!(lanes.contains(&"| 3| 2| 1| 0".repeat(4)), "{lanes}");
            let weights = lab.run("", &format!("smpquery vlarb {target}"));
            assert!(weights.contains("WEIGHT: |0x11|0x22|"), "{weights}");
        }
    });
}

#[test]
fn with_lmc_2() {
    on_both_drivers(|lab| {
        let opensm = lab.bring_up("", "--lmc 2");
        opensm.assert_no_errors();
        assert_eq!(field(&lab.run("host72", "ibstat"), "LMC"), "2");
        let base = lab.lid("host72");
        for lid in base..base + 4 {
            assert_eq!(
                field(&lab.run("", &format!("smpquery nodedesc {lid}")), "Node Description"),
                "host72"
            );
            assert_eq!(field(&lab.run("", &format!("perfquery {lid} 1")), "PortSelect"), "1");
        }
    });
}

#[test]
fn with_an_m_key() {
    on_both_drivers(|lab| {
        let mut opensm = lab.start_opensm("", "m_key 0x1234\nm_key_protection_level 2", "");
        opensm.await_log("SUBNET UP");
        lab.await_active(lab.topology.links().count(), "--m_key 0x1234");
        opensm.assert_no_errors();

        let lid = lab.lid("host72");
        assert!(!lab.start("host2", &format!("smpquery -t 50 portinfo {lid}")).wait().success());
        let info = lab.run("host2", &format!("smpquery --m_key 0x1234 --show_keys portinfo {lid}"));
        assert_eq!(
            (field(&info, "Mkey"), field(&info, "ProtectBits")),
            ("0x0000000000001234", "2")
        );
        assert_ne!(field(&info, "MkeyViolations"), "0");
        opensm.await_log("num:256");
    });
}

#[test]
fn an_m_key_guards_its_port_from_the_adapters_other_subnet() {
    let topology =
        "Hca 1 \"sm\"\n[1] \"dual\"[1]\nHca 1 \"other\"\n[1] \"dual\"[2]\nHca 2 \"dual\"\n";
    for driver in crate::DRIVERS {
        let lab = Lab::serve(topology.parse().unwrap(), driver);
        let mut opensm = lab.start_opensm("sm", "m_key 0x1234\nm_key_protection_level 2", "");
        opensm.await_log("SUBNET UP");
        let read = || lab.run("sm", "smpquery --m_key 0x1234 -D portinfo 0,1 1");
        let before = read();
        for line in ["smpquery -t 50 -K -D portinfo 0,1 1", "ibportstate -t 50 -D 0,1 1 lid 99"] {
            assert!(!lab.start("other", line).wait().success(), "{line}");
        }
        opensm.await_log("num:256");
        for change in ["lid 99", "disable"] {
            lab.run("other", &format!("ibportstate --m_key 0x1234 -D 0,1 1 {change}"));
        }
        for name in ["Lid", "PhysLinkState"] {
            assert_eq!(field(&read(), name), field(&before, name));
        }
    }
}

#[test]
fn with_partitions() {
    on_both_drivers(|lab| {
        let guid = |node| lab.run(node, "ibstat --port_list").trim().to_owned();
        let (full, limited) = (guid("host2"), guid("host72"));
        lab.write("partitions", &format!("Default=0x7fff : ALL=limited, SELF=full;\nblue=0x12 : {full}=full, {limited}=limited;\n"));
        // The switches are not to refuse what the end port is to.
        let mut opensm = lab.bring_up("", "-Z off");
        opensm.assert_no_errors();
        for (node, keys) in
            [("host2", "0x7fff 0x8012"), ("host72", "0x7fff 0x0012"), ("host3", "0x7fff 0x0000")]
        {
            let table = lab.run("", &format!("smpquery pkeys {}", lab.lid(node)));
            assert!(table.contains(keys), "{node}: {table}");
        }
        // Two limited members cannot talk, though each can with the manager's port.
        let counters = format!("perfquery -t 50 {} 1", lab.lid("host72"));
        assert_eq!(field(&lab.run("host1", &counters), "PortSelect"), "1");
        assert!(!lab.start("host3", &counters).wait().success());
        let info = lab.run("", &format!("smpquery portinfo {}", lab.lid("host72")));
        assert_ne!(field(&info, "PkeyViolations"), "0");
        opensm.await_log("num:257");
    });
}

#[test]
fn with_send_errors_and_loss() {
    for driver in DRIVERS {
        let lab = fat_tree(36, &format!("{driver} --send-error-rate 0.05 --drop-rate 0.01"));
        let _opensm = lab.bring_up("", "");
        for name in ["sqe_recoveries", "packets_dropped", "retries"] {
            assert!(lab.statistic(name) > 0, "{name}");
        }
    }
}

#[test]
fn from_a_switch() {
    let lab = fat_tree(72, "");
    let mut opensm = lab.start_opensm("spine1", "", "");
    opensm.await_log("SUBNET UP");
    lab.await_active(lab.topology.links().count(), "");
    opensm.assert_no_errors();
    assert_eq!(field(&lab.run("host5", "ibstat"), "SM lid"), lab.lid("spine1").to_string());
}
