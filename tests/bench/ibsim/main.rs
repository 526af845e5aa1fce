//! `hca-sim serve` against ibsim, with the same unmodified programs and topology files.
//!
//! The two take turns, and each figure is the median of its rounds.

#[path = "../measure.rs"]
#[expect(dead_code, reason = "each benchmark uses a part")]
mod measure;
mod simulator;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

use hca_sim::topology::Topology;
use stack_tests::{hca_sim, output_of};

use self::measure::{Target, cpu_seconds, peak_mebibytes};
use self::simulator::{Kind, Simulator};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/bench");
const TRIP_ROUNDS: usize = 7;
const TRIP_MILLISECONDS: &str = "500";
const FABRIC_ROUNDS: usize = 3;
const HOSTS: usize = 11_664;

/// For each of a round's figures, our median and ibsim's.
fn medians<const N: usize>(rounds: usize, round: impl Fn(Kind) -> [f64; N]) -> [[f64; 2]; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| [Kind::Ours, Kind::Ibsim].map(&round)).collect();
    std::array::from_fn(|figure| {
        [0, 1].map(|side| measure::median(rounds.iter().map(|round| round[side][figure])))
    })
}

fn print_row(name: &str, decimals: usize, [ours, theirs]: [f64; 2], ratio: f64, target: f64) {
    let verdict = Target::AtLeast(target).judge(ratio);
    println!("{name:<34}  {ours:>9.decimals$}  {theirs:>9.decimals$}  {verdict}");
}

fn compile(name: &str, scratch: &Path) -> PathBuf {
    let (program, source) = (scratch.join(name), format!("{SOURCES}/{name}.c"));
    let output = program.to_str().unwrap();
    output_of("cc", &["-O2", "-Wall", "-Wextra", "-Werror", "-o", output, &source, "-libumad"]);
    program
}

fn round_trips(scratch: &Path) {
    let program = compile("trips", scratch);
    let rates = medians(TRIP_ROUNDS, |kind| {
        let simulator = Simulator::start(kind, &Path::new(SOURCES).join("chain.topo"));
        ["1", "64"].map(|open| {
            simulator.run("near", &program, &[open, TRIP_MILLISECONDS]).trim().parse().unwrap()
        })
    });
    for (rate, (open, target)) in rates.into_iter().zip([(1, 3.0), (64, 5.0)]) {
        print_row(
            &format!("Round trips a second, {open} open"),
            0,
            rate,
            rate[0] / rate[1],
            target,
        );
    }
}

/// Our server's CPU time for a round trip, while the same node has so many other ports open.
fn idle_ports(scratch: &Path) {
    let [trips, idle] = ["trips", "idle"].map(|name| compile(name, scratch));
    let nanoseconds = |ports: &str| {
        let simulator = Simulator::start(Kind::Ours, &Path::new(SOURCES).join("chain.topo"));
        let mut holder = simulator.command("near", &idle);
        let mut holder =
            holder.arg(ports).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        holder.stdout.as_mut().unwrap().read_exact(&mut [0; "ready\n".len()]).unwrap();
        let start = cpu_seconds(simulator.id());
        let rate: f64 = simulator.run("near", &trips, &["1", "1000"]).trim().parse().unwrap();
        let seconds = cpu_seconds(simulator.id()) - start;
        assert!(holder.wait().unwrap().success());
        seconds / rate * 1e9
    };
    let rounds: Vec<_> = (0..TRIP_ROUNDS).map(|_| ["1000", "0"].map(nanoseconds)).collect();
    let [with, without] = [0, 1].map(|side| measure::median(rounds.iter().map(|it| it[side])));
    println!("\n{:<34}  {:>9}  {:>9}", "With idle ports open", "1,000", "none");
    let verdict = Target::AtMost(1.2).judge(with / without);
    println!("{:<34}  {with:>9.0}  {without:>9.0}  {verdict}", "The server's CPU for a trip, ns");
}

fn fat_tree(scratch: &Path) -> (PathBuf, Topology) {
    let file = scratch.join("fabric.topo");
    std::fs::write(&file, hca_sim(&["generate", "fat-tree", "--hosts", &HOSTS.to_string()]))
        .unwrap();
    let topology = Topology::load(&file).unwrap();
    (file, topology)
}

fn large_fabric(scratch: &Path) {
    let (file, topology) = fat_tree(scratch);
    let host = topology.nodes()[topology.find("host1").unwrap()].id();
    let [load, discovery, memory] = medians(FABRIC_ROUNDS, |kind| {
        let simulator = Simulator::start(kind, &file);
        let start = Instant::now();
        let dump = simulator.run(&host, Path::new("ibnetdiscover"), &[]);
        let discovery = start.elapsed().as_secs_f64();
        let found =
            dump.lines().filter(|line| line.starts_with("Ca") || line.starts_with("Switch"));
        assert_eq!(found.count(), topology.nodes().len());
        [simulator.load_time, discovery, peak_mebibytes(simulator.id())]
    });
    print_row("Loading 11,664 hosts, seconds", 3, load, load[1] / load[0], 20.0);
    print_row("ibnetdiscover, seconds", 2, discovery, discovery[1] / discovery[0], 1.3);
    print_row("The simulator's peak after it, MiB", 0, memory, memory[1] / memory[0], 1.0 / 0.6);
}

/// Two walks of one served fabric, each with two SMPs open.
fn walks(scratch: &Path) {
    let (file, topology) = fat_tree(scratch);
    let simulator = Simulator::start(Kind::Ours, &file);
    let walk = |program: &Path, arguments: &[&str]| {
        let start = Instant::now();
        let dump = simulator.run("host1", program, arguments);
        let seconds = start.elapsed().as_secs_f64();
        assert_eq!(dump.parse::<Topology>().unwrap().nodes().len(), topology.nodes().len());
        seconds
    };
    let ours = || walk(&simulator::hca_sim(), &["discover", "--device", "hcasim0"]);
    // The first walk starts each node's MAD layer.
    ours();
    let [times] = medians(FABRIC_ROUNDS, |kind| match kind {
        Kind::Ours => [ours()],
        Kind::Ibsim => [walk(Path::new("ibnetdiscover"), &[])],
    });
    println!("\n{:<34}  {:>9}  {:>9}", "Against ibnetdiscover", "ours", "its");
    print_row("discover --device, seconds", 2, times, times[1] / times[0], 2.0);
}

fn main() {
    let scratch = tempfile::tempdir().unwrap();
    println!("{:<34}  {:>9}  {:>9}  times better", "Against ibsim", "hca-sim", "ibsim");
    if measure::is_wanted("trips") {
        round_trips(scratch.path());
    }
    if measure::is_wanted("fabric") {
        large_fabric(scratch.path());
    }
    if measure::is_wanted("walks") {
        walks(scratch.path());
    }
    if measure::is_wanted("idle") {
        idle_ports(scratch.path());
    }
}
