//! The spellings that scripts rely on. These lists may grow, but nothing in them may change or go.

use std::collections::{BTreeMap, BTreeSet};

use crate::run;

const SIMULATION: &str =
    "--driver --seed --drop-rate --send-error-rate --pcap --stats -v --verbose";

/// Each command, whether it takes the options of a simulation, and its other options.
const COMMANDS: &[(&str, bool, &str)] = &[
    ("demo", true, ""),
    ("discover", true, "--format --state --m-key --device --outstanding-smps --timeout"),
    ("generate fat-tree", false, "--hosts --radix --oversubscription --rate --format"),
    ("generate rails", false, "--hosts --radix --oversubscription --rails --rate --format"),
    (
        "generate dragonfly",
        false,
        "--groups --switches --hosts-per-switch --global-links --rate --format",
    ),
    ("generate torus", false, "--size --hosts-per-switch --opensm-config --rate --format"),
    ("run", true, "--sm --opensm-options --scenario --node"),
    ("serve", true, "--sm --opensm-options --scenario --socket"),
    ("exec", false, "--socket --node"),
    ("guest", false, "--socket --node --hide-ddr"),
    ("wire", false, "--socket --node --port"),
    ("ctl link-down", false, "--socket"),
    ("ctl link-up", false, "--socket"),
    ("ctl drop", false, "--socket"),
    ("ctl errors", false, "--socket --kind"),
    ("ctl flap", false, "--socket --down --up"),
    ("ctl ignore", false, "--socket --attribute"),
    ("ctl guid", false, "--socket --port"),
    ("ctl send-error", false, "--socket"),
    ("ctl counter", false, "--socket"),
    ("ctl stats", false, "--socket"),
    ("ctl card", false, "--socket"),
];

const STATISTICS: &str = "\
    backlogged cancelled driver_errors dropped_bad_route dropped_by_driver dropped_malformed \
    dropped_over_quota dropped_repeats dropped_replies dropped_segments dropped_unclaimed dropped_unmatched \
    faults_struck flushed_lost flushed_reposts forwarded handled_by_driver local_deliveries \
    packets_dropped packets_looped packets_sent port_reopens posts_refused qp_rebuilds qps_lost receive_errors \
    received requests_delivered responses_matched retries send_errors sends_accepted sends_ended \
    sqe_recoveries stray_completions timeouts transfers_aborted transfers_received \
    transfers_refused transmitted unsupported_replies";
const CARD_COUNTS: &str = "breaches commands interrupts mmio_reads mmio_writes";

#[test]
fn each_command_has_its_options() {
    for &(command, simulates, others) in COMMANDS {
        let help = run(&command.split(' ').chain(["-h"]).collect::<Vec<_>>(), "").out;
        let is_option = |word: &&str| word.starts_with('-');
        let listed: BTreeSet<_> = (help.split_once("Options:").unwrap().1.lines())
            .flat_map(|line| line.split_whitespace().take_while(is_option))
            .map(|word| word.trim_end_matches(','))
            .collect();
        let expected = [if simulates { SIMULATION } else { "" }, others, "-h --help"];
        assert_eq!(listed, expected.iter().flat_map(|words| words.split_whitespace()).collect());
    }
}

#[track_caller]
fn assert_keys(json: &str, expected: &[&str]) {
    let counts: BTreeMap<&str, u64> = serde_json::from_str(json).unwrap();
    let expected: BTreeSet<_> = expected.iter().flat_map(|keys| keys.split_whitespace()).collect();
    assert_eq!(counts.into_keys().collect::<BTreeSet<_>>(), expected);
}

#[test]
fn the_counts_have_their_keys() {
    let served = |words: &[&str]| {
        let start = ["run", "-", "--driver", "mthca", "--", env!("CARGO_BIN_EXE_hca-sim"), "ctl"];
        run(&[&start, words].concat(), "Hca 1 \"a\"\n").out
    };
    assert_keys(&served(&["stats"]), &[STATISTICS]);
    assert_keys(&served(&["card", "a"]), &[CARD_COUNTS]);

    let file = tempfile::NamedTempFile::new().unwrap();
    run(&["demo", "failover", "--stats", file.path().to_str().unwrap()], "");
    let written = std::fs::read_to_string(file).unwrap();
    assert_keys(&written, &[STATISTICS, "messages_sent messages_received"]);
}

#[test]
fn the_help_promises_no_repeat_with_outside_programs() {
    for command in ["serve", "run"] {
        let help = run(&[command, "--help"], "").out;
        assert!(help.contains("unless outside programs take part"), "{help}");
    }
}
