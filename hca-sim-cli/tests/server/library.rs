//! The calls on an open `umad` file. `client.c` makes the checks.

use std::fs;

use crate::rig::Rig;

fn passes(arguments: &str) {
    for driver in ["sim", "mthca"] {
        let rig = Rig::new();
        let _server = rig.serve(&format!("--driver {driver}"));
        rig.client(arguments).succeed();
    }
}

#[test]
fn each_of_many_open_requests_is_answered_once() {
    passes("trips 5000 20000 1 3");
}

#[test]
fn a_request_that_is_not_answered_comes_back_after_its_retries() {
    passes("time-out");
}

#[test]
fn wrong_calls_get_their_error_numbers() {
    passes("mistakes");
}

#[test]
fn threads_use_both_ports_at_once() {
    passes("threads");
}

#[test]
fn a_port_outlives_a_thread_that_is_cancelled_while_receiving() {
    passes("cancel");
}

#[test]
fn the_descriptor_is_readable_exactly_while_a_message_waits() {
    passes("poll");
}

#[test]
fn long_messages_arrive_whole_and_wait_for_a_buffer_that_fits() {
    let rig = Rig::new();
    let _server = rig.serve("");
    // Around one segment.
    for size in [0, 1, 216, 217, 130_968, 3_000_000] {
        rig.client(&format!("transfer {size}")).succeed();
    }
}

#[test]
fn a_send_error_spends_a_retry_and_the_last_is_a_timeout() {
    let rig = Rig::new();
    let _server = rig.serve("");
    rig.start("ctl send-error alpha 1 0.02").succeed();
    rig.client("trips 1 500 1").succeed();
    assert!(rig.statistic("sqe_recoveries") > 0);

    rig.start("ctl send-error alpha 1 1").succeed();
    assert!(rig.client("trips 1 1 1").exit_with(1).contains("umad_status(buffer) == 0"));
}

#[test]
fn a_descriptor_works_when_duplicated_and_after_fork_and_exec() {
    passes("share");
}

#[test]
fn a_blocking_descriptor_with_the_old_header_works() {
    passes("old-header");
}

#[test]
fn an_agent_without_the_kernels_rmpp_gets_each_segment() {
    passes("segments");
}

#[test]
fn the_servers_memory_for_long_messages_is_given_back() {
    for driver in ["sim", "mthca"] {
        let rig = Rig::new();
        let server = rig.serve(&format!("--driver {driver}"));
        let mebibytes = || {
            let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
            let size = status.split_once("VmSize:").unwrap().1.split_whitespace().next();
            size.unwrap().parse::<u64>().unwrap() >> 10
        };
        let before = mebibytes();
        let _holder = rig.client("idle").await_output("holding");
        assert!(mebibytes() < before + 16);
        rig.client("transfer 40000000").succeed();
        crate::rig::wait_for("the memory", || (mebibytes() < before + 16).then_some(()));
    }
}
