//! `serve`, `exec`, `run` and `ctl`, and what they say when they cannot work.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::thread::sleep;
use std::time::Duration;

use mad_core::wire::PortState;
use rustix::process::Signal;

use crate::rig::{CLIENT, FABRIC, Process, Rig, wait_for};

fn entries(rig: &Rig) -> usize {
    fs::read_dir(rig.path("")).unwrap().count()
}

#[track_caller]
fn refuses(rig: &Rig, line: &str, code: i32, advice: &str) {
    let message = rig.start(line).exit_with(code);
    assert!(message.contains(advice), "{line}: {message}");
}

#[test]
fn run_exits_as_its_command_did_and_leaves_nothing() {
    let rig = Rig::new();
    for (script, code) in [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)] {
        Process::start(rig.command("run fabric -- sh -c").arg(script)).exit_with(code);
    }
    Process::start(rig.command("run fabric --").arg(&*CLIENT).args(["transfer", "1000"])).succeed();
    refuses(&rig, "run fabric -- no-such-program", 1, "cannot find no-such-program; install it");
    assert_eq!(entries(&rig), 1);
}

#[test]
fn run_passes_a_signal_on() {
    let rig = Rig::new();
    let run = Process::start(rig.command("run fabric --").arg(&*CLIENT).arg("hold"))
        .await_output("holding");
    run.signal(Signal::TERM);
    run.exit_with(143);
    assert_eq!(entries(&rig), 1);
}

#[test]
fn ctl_finds_the_server_of_the_run_that_it_is_in() {
    let rig = Rig::new();
    let mut run = rig.command("run fabric --");
    let counts =
        Process::start(run.arg(env!("CARGO_BIN_EXE_hca-sim")).args(["ctl", "stats"])).succeed();
    assert!(counts.contains("\"sqe_recoveries\": 0"), "{counts}");
}

#[test]
fn serve_keeps_its_socket_private_and_tidies_up_at_a_signal() {
    let rig = Rig::new();
    let server = rig.serve("--stats counts.json --socket here");
    assert_eq!(fs::metadata(rig.path("here")).unwrap().mode() & 0o777, 0o600);
    rig.start("ctl --socket here stats").succeed();
    server.signal(Signal::INT);
    server.succeed();
    assert!(fs::read_to_string(rig.path("counts.json")).unwrap().contains("\"retries\": 0"));
    assert_eq!(entries(&rig), 2);
}

#[test]
fn serve_outlives_a_hang_up_under_nohup() {
    let rig = Rig::new();
    let mut nohup = std::process::Command::new("nohup");
    nohup.args([env!("CARGO_BIN_EXE_hca-sim"), "serve"]).arg(rig.path("fabric"));
    nohup.env("TMPDIR", rig.path("")).env_remove("HCA_SIM_SOCKET");
    let server = Process::start(&mut nohup).await_output("ready");
    server.signal(Signal::HUP);
    rig.client("trips 1 10 1").succeed();
}

#[test]
fn exec_keeps_its_process_id_and_honours_sim_host() {
    let rig = Rig::new();
    let _server = rig.serve("");
    let shell = Process::start(rig.command("exec -- sh -c").arg("echo $$"));
    assert_eq!(format!("{}\n", shell.child.id()), shell.succeed());

    let node =
        |line, variable| Process::start(rig.command(line).env("SIM_HOST", variable)).succeed();
    let ids = FABRIC.parse::<hca_sim::topology::Topology>().unwrap();
    let id = |index: usize| format!("{}\n", ids.nodes()[index].id());
    assert_eq!(node("exec -- printenv SIM_HOST", ""), id(0));
    assert_eq!(node("exec -- printenv SIM_HOST", "bravo"), id(1));
    assert_eq!(node("exec --node edge -- printenv SIM_HOST", "bravo"), id(2));
}

#[test]
fn a_missing_stale_or_busy_socket_is_explained() {
    let rig = Rig::new();
    refuses(&rig, "exec -- true", 1, "no server at");
    let server = rig.serve("");
    refuses(&rig, "serve fabric", 1, "in use by another server");
    rig.start("ctl stats").succeed();

    drop(server);
    refuses(&rig, "ctl stats", 1, "is stale: no server listens there; start one with");
    let _successor = rig.serve("");
    rig.start("exec -- true").succeed();

    refuses(&rig, "serve fabric --socket fabric", 1, "exists and is not a socket");
    assert_eq!(fs::read_to_string(rig.path("fabric")).unwrap(), FABRIC);
}

#[test]
fn a_directory_that_others_can_use_is_refused() {
    let rig = Rig::new();
    fs::create_dir(rig.user_directory()).unwrap();
    fs::set_permissions(rig.user_directory(), Permissions::from_mode(0o777)).unwrap();
    refuses(&rig, "serve fabric", 1, "only you can use");
}

#[test]
fn wrong_arguments_are_explained() {
    let rig = Rig::new();
    let _server = rig.serve("");
    for (line, code, advice) in [
        ("exec --node brav -- true", 1, "bravo"),
        ("run fabric --node brav -- true", 1, "bravo"),
        ("exec", 2, "-- <COMMAND>"),
        ("run fabric", 2, "-- <COMMAND>"),
        ("exec -- no-such-program", 1, "install it or give its path"),
        ("ctl link-down edge 9", 1, "its ports are 0 to 8"),
        ("ctl link-up edge 5", 1, "has no cable"),
        ("ctl drop edge 0 0.5", 1, "has no cable"),
        ("ctl drop edge 1 50", 2, "a fraction from 0 to 1"),
        ("ctl send-error edge 1 0.5", 1, "only from port 0"),
        ("ctl counter edge 1 Wait 1", 2, "PortXmitWait"),
        ("ctl counter edge 1 PortXmitWait -1", 2, "a whole number"),
        ("ctl degrade edge 1 4xEDR", 1, "no more than 4xSDR"),
        ("ctl degrade edge 1 8x", 1, "no more than 4xSDR"),
        ("ctl degrade edge 1 DDR", 1, "no more than 4xSDR"),
        ("ctl traffic edge 1 40", 2, "such as 40G"),
        ("ctl flap edge 1 --down soon", 2, "such as 500ms"),
        ("ctl link edge 0 alpha 1", 1, "takes no cable"),
        ("ctl replace bravo 100000", 1, "belongs to"),
        ("ctl reboot 77", 1, "no port has LID 77"),
    ] {
        refuses(&rig, line, code, advice);
    }
}

#[test]
fn ctl_pulls_cables_and_loses_packets() {
    let rig = Rig::new();
    let _server = rig.serve("");
    rig.start("ctl link-down edge 3").succeed();
    assert_eq!(rig.port_state("bravo", 1), PortState::DOWN);
    rig.start("ctl link-up bravo 1").succeed();
    wait_for("the built-in manager", || {
        (rig.port_state("bravo", 1) == PortState::ACTIVE).then_some(())
    });

    rig.start("ctl drop edge 3 1").succeed();
    rig.client("trips 1 1 1 3").exit_with(1);
    assert_eq!(rig.statistic("packets_dropped"), 4);
    rig.start("ctl drop edge 3 0").succeed();
    rig.client("trips 1 1 1 3").succeed();
}

#[test]
fn ctl_lists_faults_clears_them_and_stops_the_server() {
    let rig = Rig::new();
    let server = rig.serve("--drop-rate 0.001");
    let list =
        |what| -> serde_json::Value { serde_json::from_str(&rig.start(what).succeed()).unwrap() };
    let lid = list("ctl nodes")[1]["ports"][0]["lid"].clone();
    for line in [&format!("errors {lid} all 0.5"), "link-down alpha", "power-off bravo"] {
        rig.start(&format!("ctl {line}")).succeed();
    }
    let kinds = || {
        Vec::from_iter(list("ctl faults").as_array().unwrap().iter().map(|it| it["fault"].clone()))
    };
    assert_eq!(kinds(), ["drop", "errors", "power-off", "link-down", "link-down"]);
    refuses(&rig, "exec --node bravo -- true", 1, "is off");
    rig.start("ctl clear bravo").succeed();
    assert_eq!(kinds(), ["drop", "link-down", "link-down"]);
    // A cable's faults go with it.
    rig.start("ctl errors edge 3 1").succeed();
    rig.start("ctl link bravo 1 edge 4").succeed();
    rig.start("ctl clear").succeed();
    assert!(kinds().is_empty());
    wait_for("the manager", || (rig.port_state("bravo", 1) == PortState::ACTIVE).then_some(()));
    rig.start("ctl stop").succeed();
    server.succeed();
}

#[test]
fn a_scenario_is_checked_and_then_played_in_the_order_of_its_times() {
    let rig = Rig::new();
    let text = "\u{feff}# Saved on Windows.\r\n0.3s stop\r\n\r\n200ms\thca-sim ctl \x1b[1mfaults\x1b[0m\r\n0 link-down \u{201c}bravo\u{201d} # out\r\n";
    fs::write(rig.path("scenario"), text).unwrap();
    let output = rig.start("serve fabric --scenario scenario").succeed();
    assert!(output.contains(r#""fault":"link-down""#), "{output}");
    refuses(&rig, "serve fabric --scenario scenario --stats ./scenario", 1, "would overwrite");
    for (line, advice) in [
        ("link-down edge 1", "line 2: expected a time"),
        ("1s", "expected a command"),
        ("1s --help", "expected a command"),
        ("1s errors edge 1 5", "a fraction from 0 to 1"),
        ("1s reboot brav", "no node is called"),
        ("1s link-up edge 7", "has no cable"),
        ("1s reboot \"bravo", "not closed"),
    ] {
        fs::write(rig.path("scenario"), format!("1h stop\n{line}\n")).unwrap();
        refuses(&rig, "run fabric --scenario scenario -- true", 1, advice);
    }
}

#[test]
fn exec_waits_for_a_server_that_is_starting() {
    let rig = Rig::new();
    let exec = rig.start("exec -- true");
    sleep(Duration::from_millis(300));
    let _server = rig.start("serve fabric");
    exec.succeed();
}

#[test]
fn a_list_may_be_longer_than_a_socket_holds() {
    let rig = Rig::with(&crate::rig::fat_tree(5000));
    let _server = rig.serve("--sm none");
    assert!(rig.start("ctl nodes").succeed().contains("\"host5000\""));
}

#[test]
fn an_idle_server_and_its_client_do_not_run() {
    let rig = Rig::new();
    let server = rig.serve("");
    let client = rig.client("hold").await_output("holding");
    rig.client("trips 8 1000 1").succeed();
    // A process that sleeps throughout is neither switched nor charged any time.
    let usage = || {
        [&server, &client].map(|process| {
            let read =
                |name| fs::read_to_string(format!("/proc/{}/{name}", process.child.id())).unwrap();
            let switches: String =
                read("status").lines().filter(|line| line.contains("ctxt_switches")).collect();
            (switches, read("stat").split(' ').skip(13).take(2).collect::<String>())
        })
    };
    wait_for("a whole second of sleep", || {
        let before = usage();
        sleep(Duration::from_secs(1));
        (usage() == before).then_some(())
    });
}
