//! `demo`, `discover` and `generate`, as a user calls them.

mod interface;

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use hca_sim::topology::Topology;

struct Run {
    code: Option<i32>,
    out: String,
    err: String,
}

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hca-sim"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(arguments: &[&str], input: &str) -> Run {
    let mut child = command(arguments).spawn().unwrap();
    // A wrong call ends without reading its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
}

fn tree(hosts: &str) -> String {
    run(&["generate", "fat-tree", "--hosts", hosts], "").out
}

#[test]
fn the_demo_tells_each_story_on_each_driver() {
    for driver in ["sim", "mthca"] {
        let demo = run(&["demo", "--driver", driver], "");
        assert_eq!((demo.code, demo.err.as_str()), (Some(0), ""));
        for line in [
            "subnet up: 20 of 20 cabled ports are Active",
            "sends trap 128",
            "reposts 2 flushed sends",
            "3 were answered",
        ] {
            assert!(demo.out.contains(line), "{}", demo.out);
        }
    }
    let one = run(&["demo", "sqe-recovery"], "").out;
    assert!(one.starts_with("sqe-recovery:") && !one.contains("bring-up"));
}

#[test]
fn the_failover_demo_migrates_busy_and_idle_and_loses_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let stats = folder.path().join("stats.json");
    for driver in ["sim", "mthca"] {
        let demo =
            run(&["demo", "failover", "--driver", driver, "--stats", stats.to_str().unwrap()], "");
        assert_eq!((demo.code, demo.err.as_str()), (Some(0), ""));
        let mut rest = demo.out.as_str();
        for words in [
            "bravo sends REQ by port 2",
            "alpha's QP, on port 2, is ARMED",
            "is pulled",
            "alpha's QP, on port 1, is MIGRATED",
            "put back",
            "bravo sends LAP by port 1",
            "alpha sends APR by port 1: loaded",
            "is pulled",
            "alpha's QP, on port 2, is MIGRATED",
            "while the connection is idle",
            "alpha's QP, on port 1, is MIGRATED",
            "the stream goes on",
            "bravo sends DREQ by port 1",
            "once each and in order",
        ] {
            rest = rest.split_once(words).unwrap_or_else(|| panic!("{words}: {}", demo.out)).1;
        }
        let counts: serde_json::Value = serde_json::from_slice(&fs::read(&stats).unwrap()).unwrap();
        assert!(counts["messages_sent"].as_u64() > Some(200));
        assert_eq!(counts["messages_sent"], counts["messages_received"]);
    }
}

#[test]
fn the_demo_gets_through_faults_and_counts_them() {
    let folder = tempfile::tempdir().unwrap();
    let stats = folder.path().join("stats.json");
    for seed in ["1", "2", "3", "4", "5"] {
        let faults = ["--drop-rate", "0.05", "--send-error-rate", "0.05", "--seed", seed];
        let demo = run(&[&["demo", "--stats", stats.to_str().unwrap()], &faults[..]].concat(), "");
        assert_eq!(demo.code, Some(0), "{}", demo.err);
        let counts: std::collections::BTreeMap<String, u64> =
            serde_json::from_slice(&fs::read(&stats).unwrap()).unwrap();
        assert!(
            counts["retries"] > 0 && counts["sqe_recoveries"] > 1 && counts["flushed_reposts"] > 0
        );
        assert!(counts.contains_key("timeouts"));
    }
}

#[test]
fn discover_reads_standard_input_and_prints_each_format() {
    let source = tree("40");
    let found = run(&["discover", "-"], &source);
    assert_eq!((found.code, found.err.as_str()), (Some(0), ""));
    assert_eq!(
        found.out.parse::<Topology>().unwrap().differences(&source.parse().unwrap()),
        [""; 0]
    );

    let json: serde_json::Value =
        serde_json::from_str(&run(&["discover", "-", "--format", "json"], &source).out).unwrap();
    assert_eq!(
        json["nodes"].as_array().unwrap().len(),
        source.parse::<Topology>().unwrap().nodes().len()
    );
    assert!(run(&["discover", "-", "--format", "dot"], &source).out.starts_with("graph"));
}

#[test]
fn verbose_lines_go_to_standard_error() {
    let (quiet, verbose) =
        (run(&["discover", "-"], &tree("2")), run(&["discover", "-", "-v"], &tree("2")));
    assert_eq!(quiet.out, verbose.out);
    assert!(
        verbose.err.lines().next().unwrap().contains("host1[1]  path 0,1 Subn Get(NodeInfo)"),
        "{}",
        verbose.err
    );
}

#[test]
fn an_incomplete_walk_fails_and_says_what_is_missing() {
    let lost = run(&["discover", "-", "--drop-rate", "1"], &tree("2"));
    assert_eq!(lost.code, Some(1));
    assert!(
        lost.err.contains("Get(NodeInfo) modifier 0 at path 0,1")
            && lost.err.contains("1 of 3 nodes"),
        "{}",
        lost.err
    );

    let islands = run(
        &["discover", "-"],
        "Hca 1 \"a\"\n[1] \"b\"[1]\n\nHca 1 \"b\"\n\nHca 1 \"c\"\n[1] \"d\"[1]\n\nHca 1 \"d\"\n",
    );
    assert_eq!(islands.code, Some(0));
    assert!(
        islands.err.contains("no route from \"a\" reaches 2 of the file's 4 nodes"),
        "{}",
        islands.err
    );
}

#[test]
fn wrong_calls_exit_with_2_and_failures_with_1() {
    let source = tree("2");
    for (arguments, input, code, cause) in [
        (&["discover", "-", "--drop-rate", "5"][..], "", 2, "a rate is a fraction from 0 to 1"),
        (
            &["discover", "-", "--send-error-rate", "-0.1"],
            "",
            2,
            "a rate is a fraction from 0 to 1",
        ),
        (&["discover", "-", "--drop-rate", "NaN"], "", 2, "a rate is a fraction from 0 to 1"),
        (&["demo", "--stats", "-"], "", 2, "name a file, or /dev/stdout"),
        (&["demo", "--pcap", "-"], "", 2, "name a file, or /dev/stdout"),
        (&["ctl", "link-down", "", "1"], "", 2, "expected a node's description"),
        (&["guest", "--node", "", "--", "true"], "", 2, "expected a node's description"),
        (&["demo", "nothing"], "", 2, "bring-up"),
        (&["generate", "fat-tree", "--hosts", "0"], "", 2, "--hosts"),
        (&["generate", "fat-tree", "--hosts", "999999"], "", 2, "--hosts"),
        (&["discover", "no-such-file"], "", 1, "no-such-file"),
        (&["discover", "-"], "", 1, "standard input"),
        (&["discover", "-"], &source[..source.len() - 30], 1, "line "),
        (
            &["discover", "-", "--pcap", "no-such-folder/x"],
            &source,
            1,
            "cannot create no-such-folder/x",
        ),
    ] {
        let failed = run(arguments, input);
        assert!(
            failed.code == Some(code) && failed.err.contains(cause) && failed.out.is_empty(),
            "{arguments:?}: {}",
            failed.err
        );
    }
}

#[test]
fn an_output_never_overwrites_the_topology() {
    let folder = tempfile::tempdir().unwrap();
    let (file, alias) = (folder.path().join("net"), folder.path().join("./net"));
    fs::write(&file, tree("2")).unwrap();
    let refused =
        run(&["discover", file.to_str().unwrap(), "--stats", alias.to_str().unwrap()], "");
    assert!(
        refused.code == Some(1) && refused.err.contains("--stats would overwrite the topology")
    );
    assert_eq!(fs::read_to_string(file).unwrap(), tree("2"));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_a_failure_that_names_the_file() {
    let failed = run(&["discover", "-", "--pcap", "/dev/full"], &tree("2"));
    assert!(
        failed.code == Some(1) && failed.err.contains("cannot write /dev/full: No space"),
        "{}",
        failed.err
    );
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for arguments in [&["generate", "fat-tree", "--hosts", "648"][..], &["demo", "-v"]] {
        let mut child = command(arguments).spawn().unwrap();
        drop((child.stdout.take(), child.stderr.take()));
        assert_eq!(child.wait().unwrap().code(), Some(0));
    }
}
