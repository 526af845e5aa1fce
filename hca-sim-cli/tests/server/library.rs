//! The calls of libibumad. `client.c` makes the checks.

use std::fs::{self, File};

use mad_core::wire::Capabilities;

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
    // Around one segment, and around the length of a ring.
    for size in [0, 1, 216, 217, 130_968, 130_969, 3_000_000] {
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
fn a_port_has_is_sm_while_its_file_is_open() {
    let rig = Rig::new();
    let _server = rig.serve("--sm none");
    let has_is_sm =
        |port| rig.port_field("alpha", port, 7) & u64::from(Capabilities::IS_SM.bits()) != 0;
    let answer = rig.ask("issm\t2\talpha");
    assert!(!has_is_sm(2));
    let file = File::open(answer.strip_prefix("0\t").unwrap()).unwrap();
    assert!(has_is_sm(2) && !has_is_sm(1));
    drop(file);
    // Another test's child may hold the file for a moment, between its fork and its exec.
    crate::rig::wait_for("IsSM to go", || (!has_is_sm(2)).then_some(()));
}

#[test]
fn a_program_with_an_rpath_gets_the_stand_in() {
    let rig = Rig::new();
    let files = [
        ("other.c", "int umad_open_port(void) { return -1; }"),
        (
            "main.c",
            "int umad_open_port(void *, int); int main(void) { return umad_open_port(0, 1) < 0; }",
        ),
    ];
    files.iter().for_each(|(name, text)| fs::write(rig.path(name), text).unwrap());
    rig.shell(
        "cc -shared -fPIC other.c -Wl,-soname,libibumad.so.3 -o libibumad.so.3 && \
         cc main.c libibumad.so.3 -Wl,--disable-new-dtags,-rpath,$PWD -o main && mkdir 'a b'",
    )
    .succeed();
    let _server = rig.serve("");
    for line in [
        "hca-sim run fabric -- ./main",
        "hca-sim exec -- ./main",
        "hca-sim exec -- env LD_LIBRARY_PATH=. ./main",
        "TMPDIR=\"$PWD/a b\" hca-sim run fabric -- ./main",
    ] {
        assert_eq!(rig.shell(line).succeed(), "", "{line}");
    }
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
