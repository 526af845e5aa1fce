//! One process's failure is its own.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::rig::{Rig, TIMEOUT};

/// Checks that the server gives `reason`, and that another client of the same port is unharmed.
fn costs_only_the_offender(reason: &str, offend: impl FnOnce(&Rig)) {
    let rig = Rig::new();
    let server = rig.serve("");
    let mut bystander = rig.client("hold").await_output("holding");
    offend(&rig);
    let _server = server.await_output(reason);
    rig.client("trips 4 100 1").succeed();
    rig.client("claim").exit_with(1);
    assert_eq!(bystander.child.try_wait().unwrap(), None);
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    costs_only_the_offender("it has stopped reading", |rig| {
        drop(rig.client("never-read").succeed());
    });
}

#[test]
fn a_client_that_damages_its_ring_is_dropped() {
    costs_only_the_offender("it damaged its ring", |rig| drop(rig.client("scribble").succeed()));
}

#[test]
fn a_client_that_writes_nonsense_to_its_ring_is_dropped() {
    costs_only_the_offender("an impossible length", |rig| drop(rig.client("babble").succeed()));
}

#[test]
fn an_endless_request_is_cut_off() {
    costs_only_the_offender("its request has no end", |rig| {
        let mut server = UnixStream::connect(rig.socket()).unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        server.write_all(&[0xff; 4096]).unwrap();
        assert_eq!(server.read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn malformed_requests_are_refused() {
    let rig = Rig::new();
    let _server = rig.serve("");
    let _silent = UnixStream::connect(rig.socket()).unwrap();
    for request in [
        "",
        "open\tumad2\talpha",
        "open\tumad-1\talpha",
        "open\t../umad0\talpha",
        "try-open\tissm1\tedge",
        "host\t\tnobody",
        "ctl",
        "ctl\tdrop\talpha\t1\tNaN",
        "ctl\t--help",
    ] {
        assert!(!rig.ask(request).starts_with("0\t"), "{request:?}");
    }
    rig.client("trips 1 1 1").succeed();
}

#[test]
fn a_killed_client_gives_up_its_methods() {
    let rig = Rig::new();
    let _server = rig.serve("");
    for _ in 0..40 {
        let holder = rig.client("hold").await_output("holding");
        rig.client("claim").exit_with(1);
        drop(holder);
    }
    rig.client("claim").succeed();
}

#[test]
fn a_stopped_client_holds_nobody_up_and_loses_nothing() {
    let rig = Rig::new();
    let _server = rig.serve("");
    let before = rig.statistic("packets_sent");
    let stopped = rig.client("trips 3000 100000 1");
    crate::rig::wait_for("traffic", || (rig.statistic("packets_sent") > before).then_some(()));
    stopped.signal(Signal::STOP);
    rig.client("trips 4 1000 1").succeed();
    stopped.signal(Signal::CONT);
    assert!(stopped.succeed().starts_with("100000 answered"));
}

#[test]
fn a_waiting_client_gets_an_error_when_the_server_is_killed() {
    let rig = Rig::new();
    let server = rig.serve("");
    let client = rig.client("hold").await_output("holding");
    drop(server);
    assert!(client.succeed().contains("the server has ended"));
}

#[test]
fn a_client_that_outlives_its_server_and_keeps_trying_is_slowed_down() {
    for call in ["receiving", "sending"] {
        let rig = Rig::new();
        let server = rig.serve("");
        let client = rig.client(&format!("persist {call}")).await_output("holding");
        drop(server);
        client.succeed();
    }
}
