//! Programs on a fabric that fails, and beside programs that do.

use crate::lab::Lab;
use crate::process::{Process, wait_for};

/// A server and a client that have moved data, and would go on for long.
fn busy_pair(lab: &Lab, server: &str, client: &str) -> (Process, Process) {
    let (before, server) = (lab.received("port_rcv_packets")[0], lab.listen(server));
    let mut client = lab.start("client", client);
    wait_for("data", || {
        client.assert_running();
        (lab.received("port_rcv_packets")[0] > before + 200).then_some(())
    });
    (server, client)
}

fn writers(lab: &Lab) -> (Process, Process) {
    busy_pair(lab, "ib_write_bw -F -n 5000000", "ib_write_bw -F -n 5000000 $A")
}

#[track_caller]
fn assert_retries_exceeded(mut writer: Process) {
    assert!(
        !writer.wait().success() && writer.output().contains("Failed status 12"),
        "{}",
        writer.output()
    );
}

#[test]
fn rping_completes_at_two_percent_loss() {
    let lab = Lab::serve("");
    lab.ctl("drop server 1 0.02");
    lab.ctl("drop client 1 0.02");
    let options = "-a $A -V -C 30 -S 20000";
    let output = lab.pair(&format!("rping -s -v {options}"), &format!("rping -c {options}"), 500);
    assert!(output.contains("rdma-ping-29") && !output.contains("mismatch"), "{output}");
    let counts: serde_json::Value = serde_json::from_str(&lab.ctl("stats")).unwrap();
    assert!(counts["packets_dropped"].as_u64().unwrap() > 0);
}

#[test]
fn a_pulled_cable_ends_a_writer_and_shows_as_an_event() {
    let lab = Lab::serve("");
    let mut watcher = lab.start("client", "ibv_asyncwatch");
    watcher.await_output("async event FD");
    let (_server, writer) = writers(&lab);
    lab.ctl("link-down client 1");
    assert_retries_exceeded(writer);
    watcher.await_output("IBV_EVENT_PORT_ERR (10), port 1");
    lab.ctl("link-up client 1");
    watcher.await_output("IBV_EVENT_PORT_ACTIVE (9), port 1");
}

#[test]
fn a_new_manager_asks_programs_to_register_again() {
    let lab = Lab::serve("");
    let mut watcher = lab.start("client", "ibv_asyncwatch");
    watcher.await_output("async event FD");
    let _opensm = lab.start("admin", "env OSM_TMP_DIR=. OSM_CACHE_DIR=. opensm -f opensm.log");
    watcher.await_output("IBV_EVENT_CLIENT_REREGISTER (17), port 1");
}

#[test]
fn the_peer_of_a_program_that_dies_runs_out_of_retries() {
    let lab = Lab::serve("");
    let (server, writer) = writers(&lab);
    drop(server);
    assert_retries_exceeded(writer);
    lab.pair("ibv_rc_pingpong -n 10", "ibv_rc_pingpong -n 10 $A", 20);
}

#[test]
fn the_peer_of_a_program_that_dies_is_disconnected() {
    let lab = Lab::serve("");
    let (server, mut client) = busy_pair(&lab, "rping -s", "rping -c -a $A");
    drop(server);
    client.await_output("DISCONNECT EVENT");
    assert!(lab.start("client", "rping -c -a $A").wait().code().is_some_and(|code| code != 0));
}

#[test]
fn a_stopped_program_is_still_written_to() {
    let lab = Lab::serve("");
    let (server, mut writer) = writers(&lab);
    lab.shell(&format!("kill -STOP {}", server.child.id())).succeed();
    let before = lab.received("port_rcv_packets")[0];
    wait_for("more data", || (lab.received("port_rcv_packets")[0] > before + 10_000).then_some(()));
    writer.assert_running();
}

#[test]
fn a_reboot_is_fatal_to_the_nodes_programs_and_new_ones_work() {
    let lab = Lab::serve("");
    let mut watcher = lab.start("server", "ibv_asyncwatch");
    watcher.await_output("async event FD");
    let (listener, (server, writer)) = (lab.listen("rping -s"), writers(&lab));
    lab.ctl("reboot server");
    watcher.await_output("IBV_EVENT_DEVICE_FATAL");
    assert_retries_exceeded(writer);
    drop((listener, server));
    wait_for("the port", || lab.run("server", "ibstatus").contains("ACTIVE").then_some(()));
    lab.pair("rping -s -V -C 3", "rping -c -a $A -V -C 3", 20);
}

#[test]
fn a_listener_is_listed_while_its_program_lives() {
    let lab = Lab::serve("");
    let server = lab.listen("rping -s -a $A -p 7000");
    let listed: serde_json::Value = serde_json::from_str(&lab.ctl("listeners")).unwrap();
    assert_eq!(listed.as_array().unwrap().len(), 1);
    assert_eq!(listed[0]["description"], "server");
    assert_eq!(listed[0]["address"], format!("{}:7000", lab.ctl("address server").trim()));
    drop(server);
    wait_for("the listener to go", || (lab.ctl("listeners").trim() == "[]").then_some(()));
}

#[test]
fn a_capture_has_the_path_query_and_the_handshake() {
    let lab = Lab::serve("--pcap capture");
    lab.pair("rping -s -V -C 2", "rping -c -a $A -V -C 2", 10);
    let wanted = [
        "Get(PathRecord)",
        "ConnectRequest",
        "ConnectReply",
        "ReadyToUse",
        "RC RDMA Read",
        "DisconnectRequest",
    ];
    let decoded = wait_for("the capture", || {
        let mut tshark = lab.shell("tshark -r capture");
        tshark.wait();
        Some(tshark.output()).filter(|text| text.contains(wanted[5]))
    });
    let places =
        wanted.map(|name| decoded.find(name).unwrap_or_else(|| panic!("no {name} in {decoded}")));
    assert!(places.is_sorted() && !decoded.contains("Malformed"), "{decoded}");
}
