//! `hca-umad`, its examples and `discover --device`: on Linux's `ib_umad` in a guest, and on a simulated host.

#[path = "../guest/linux.rs"]
#[expect(dead_code, reason = "the guest tests use the rest")]
mod linux;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::card::Ddr;
use hca_sim::{Aim, Fabric, Fault, Topology};
use mad_core::wire::Method;
use stack_tests::rig::{Lab, Process};

use crate::linux::Linux;

const FABRIC: &str = r#"
Hca 1 "manager"
Hca 2 "ours"
Hca 1 "victim"
Switch 8 "edge"
[1] "manager"[1]
[2] "ours"[1]
[3] "ours"[2]
[4] "victim"[1]
"#;

fn programs() -> [PathBuf; 4] {
    let hca_sim =
        PathBuf::from(std::env::var_os("HCA_SIM").expect("`make test-umad` sets HCA_SIM"));
    let example = |name| hca_sim.with_file_name("examples").join(name);
    [example("vendor"), example("notices"), env!("CARGO_BIN_EXE_umad-checks").into(), hca_sim]
}

fn boot(lab: &Lab, node: &'static str) -> Linux {
    const PACK: &str = r#"mkdir -p more/bin; cd more
        for program; do strip -o "bin/${program##*/}" "$program"; done
        ldd bin/* | awk '/=> \// { print $3 }' | sort -u | xargs cp -L --parents -t .
        find . -mindepth 1 | cpio --quiet -o -H newc -R 0:0"#;
    let mut pack = Command::new("sh");
    let archive =
        pack.args(["-ec", PACK, "sh"]).args(programs()).current_dir(lab.path("")).output().unwrap();
    assert!(archive.status.success(), "{}", String::from_utf8_lossy(&archive.stderr));
    let mut linux = Linux::boot_with(lab, node, Ddr::Visible, "", &archive.stdout);
    linux.await_active();
    linux
}

#[track_caller]
fn assert_fails(linux: &mut Linux, command: &str, message: &str) {
    let output = linux.run(&format!("! {command}"));
    assert!(output.contains(message), "{output}");
}

#[test]
fn agents_run_on_a_simulated_host() {
    let mut fabric = Fabric::new(FABRIC.parse().unwrap(), 1);
    fabric.bring_up().unwrap();
    let lab = Lab::serve(fabric);
    let [.., checks, hca_sim] = programs().map(|program| program.display().to_string());
    for check in ["dawdle", "sharing", "hold", "suite"] {
        lab.run("ours", &format!("{checks} {check}"));
    }
    let [ours, theirs] = [&format!("{hca_sim} discover --device hcasim0"), "ibnetdiscover"]
        .map(|walk| lab.run("ours", walk).parse::<Topology>().unwrap());
    assert_eq!((ours.nodes().len(), ours.differences(&theirs)), (4, vec![]));
}

#[test]
fn agents_run_on_linuxs_mad_layer() {
    let lab = Lab::serve(Fabric::new(FABRIC.parse().unwrap(), 1));
    // The suite sends as a full member. With a bare `ALL` the switch would rightly refuse that.
    std::fs::write(lab.path("partitions"), "Default=0x7fff : ALL=full;\nblue=0x42 : ALL=full;\n")
        .unwrap();
    let opensm = lab.start_opensm_with("manager", "");
    let mut linux = boot(&lab, "ours");
    linux.run("umad-checks suite");
    linux.await_active();
    linux.run("umad-checks dawdle && umad-checks sharing && umad-checks hold");
    a_mebibyte_crosses_a_lossy_fabric(&lab, &mut linux);
    let _opensm = notices_come_from_each_run_of_opensm(&lab, &mut linux, opensm);

    discovery_is_gentle_and_says_what_is_silent(&lab, &mut linux);

    let discover = "hca-sim discover --device";
    assert_fails(&mut linux, &format!("{discover} mthca0:3"), "there are mthca0:1, mthca0:2");
    linux.run("mkdir -p /etc; echo user:x:1000:1000::/:/bin/sh > /etc/passwd; echo user:x:1000: > /etc/group; chmod 755 /");
    assert_fails(
        &mut linux,
        &format!("su user -c '{discover} mthca0'"),
        "no permission to open /dev/infiniband/umad0",
    );
    linux.with_cables_out(|linux| linux.run("umad-checks unload"));
    assert_fails(&mut linux, &format!("{discover} mthca0"), "load the card's driver");
    linux.run("modprobe -a crc32_generic rdma_rxe veth && ip link add type veth");
    linux.run(
        "ip link set veth0 up && ip link set veth1 up && rdma link add rxe0 type rxe netdev veth0",
    );
    assert_fails(&mut linux, &format!("{discover} rxe0"), "has no QP0");
    linux.run("rmmod ib_umad");
    assert_fails(&mut linux, &format!("{discover} mthca0"), "modprobe ib_umad");
    linux.shut_down(&["Method 2 already in use"; 2]);
}

fn a_mebibyte_crosses_a_lossy_fabric(lab: &Lab, linux: &mut Linux) {
    let lid = lab.lid("ours");
    linux.run(
        "head -c 1048576 /dev/urandom > /tmp/file; vendor mthca0:1 serve /tmp/file > /tmp/log &",
    );
    linux.retry("grep serving /tmp/log");
    lab.fabric().inject_everywhere(Fault::Drop, 0.01);
    linux.run(&format!("vendor mthca0:2 get {lid} | cmp - /tmp/file && kill $!"));
    lab.fabric().inject_everywhere(Fault::Drop, 0.0);
    assert!(lab.fabric().statistics()["faults_struck"] > 30);
}

fn notices_come_from_each_run_of_opensm(lab: &Lab, linux: &mut Linux, opensm: Process) -> Process {
    let victim = lab.port("victim");
    let gid = lab.fabric().gid(victim, 0).unwrap();
    linux.run("notices mthca0 > /tmp/log &");
    linux.retry("[ $(grep -c subscribed /tmp/log) = 2 ]");
    lab.fabric().link_down(victim);
    linux.retry(&format!("grep 'down {gid}' /tmp/log"));

    // The new one has the same LID, so only its ClientReregister says that it knows no subscriber.
    drop(opensm);
    std::fs::remove_file(lab.path("opensm.log")).unwrap();
    let opensm = lab.start_opensm_with("manager", "m_key 0x1234\nm_key_protection_level 2\n");
    linux.retry("[ $(grep -c subscribed /tmp/log) -ge 4 ]");
    lab.fabric().link_up(victim);
    linux.retry(&format!("grep 'up {gid}' /tmp/log"));
    assert_eq!(linux.run("kill $! && wait $! && saquery -t 20000 --smkey 1 IIR"), "");
    opensm
}

/// The subnet has an M_Key.
fn discovery_is_gentle_and_says_what_is_silent(lab: &Lab, linux: &mut Linux) {
    let keyed = "HCA_SIM_M_KEY=0x1234 hca-sim discover --device mthca0:1";
    let (ours, seen) = (lab.port("ours"), Rc::new(RefCell::new((BTreeSet::new(), 0))));
    let watched = Rc::downgrade(&seen);
    lab.fabric().on_packet(move |_, from, packet| {
        let smp = packet.mad().filter(|mad| mad.class().is_subnet_management());
        let (Some(smp), Some(seen)) = (smp, watched.upgrade()) else { return };
        let (open, most) = &mut *seen.borrow_mut();
        if smp.is_response() {
            open.remove(&smp.tid());
        } else if from == ours {
            assert_eq!(smp.method(), Method::GET);
            open.insert(smp.tid());
        }
        *most = open.len().max(*most);
    });
    for (format, start) in [("json", "{"), ("json --state", "{"), ("dot", "graph")] {
        let output = linux.run(&format!(
            "{keyed} --timeout 20000 --format {format} 2>/tmp/log || ! cat /tmp/log"
        ));
        assert!(output.starts_with(start) && output.contains("victim"), "{output}");
    }
    // With answers held back, it must stop at its limit.
    lab.fabric().inject(ours, Fault::Delay(Duration::from_millis(100)), Aim::rate(1.0));
    linux.run(&format!("{keyed} --timeout 20000"));
    lab.fabric().inject(ours, Fault::Delay(Duration::from_millis(100)), Aim::rate(0.0));
    assert_eq!(Rc::into_inner(seen).unwrap().into_inner().1, 2);

    // Linux says nothing of a send that fails, and the retry must still leave.
    lab.fabric().inject(ours, Fault::SendError, Aim::next());
    linux.run(keyed);

    assert_fails(linux, "hca-sim discover --device mthca0:1 --timeout 100", "Get(NodeInfo)");
    let victim = lab.port("victim");
    lab.fabric().inject(victim, Fault::Drop, Aim::rate(1.0));
    assert_fails(
        linux,
        &format!("{keyed} --timeout 300"),
        "Get(NodeInfo) modifier 0 at path 0,1,4: no response",
    );
}

/// The real cluster's dump in the folder that `SAMPLES` names, or else a fat tree of its size.
fn cluster() -> Topology {
    match std::env::var_os("SAMPLES") {
        Some(samples) => {
            Topology::load(Path::new(&samples).join("topologies/topograph-ndr-2025.topo")).unwrap()
        }
        None => Topology::fat_tree(576).unwrap(),
    }
}

#[test]
fn discovery_and_tables_equal_the_tools_in_a_guest() {
    let topology = cluster();
    let hosts = topology.nodes().iter().filter(|node| node.port_count() == 1);
    let hosts: Vec<_> = hosts.map(|node| &*node.id().leak()).collect();
    let (count, lab) = (topology.nodes().len(), Lab::serve(Fabric::new(topology, 1)));
    let _opensm = lab.start_opensm_with(hosts[0], "sweep_interval 0\n");
    let mut linux = boot(&lab, hosts[1]);

    let [ours, theirs] =
        ["hca-sim discover --device mthca0", "ibnetdiscover -t 20000"].map(|walk| {
            linux.run(&format!("{walk} > /tmp/dump && cat /tmp/dump")).parse::<Topology>().unwrap()
        });
    assert_eq!((ours.nodes().len(), ours.differences(&theirs)), (count, vec![]));

    let tables = linux.run("umad-checks tables");
    let mut saquery = |kind: &str, query: &str, fields: &[&str]| {
        let dump = linux
            .run(&format!("saquery -t 60000 {query} | grep -E '^\\s*({})\\.'", fields.join("|")));
        let values: Vec<_> = dump
            .lines()
            .map(|line| line.split_once('.').unwrap().1.trim_start_matches('.'))
            .collect();
        values
            .chunks(fields.len())
            .map(|record| format!("{kind} {}", record.join(" ")))
            .collect::<Vec<_>>()
    };
    let nodes = saquery("node", "NR", &["lid", "port_guid", "NodeDescription"]);
    let paths = saquery("path", &format!("PR --slid {}", lab.lid(hosts[1])), &["dgid", "dlid"]);
    assert!(nodes.len() >= count && paths.len() >= count);
    assert_eq!(tables.lines().collect::<Vec<_>>(), [nodes, paths].concat());
    linux.shut_down(&[]);
}
