//! What the benchmarks measure with, and how they show a target.

use std::process::Command;

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Target {
    /// The figure beside the target. A miss is shown and fails nothing, as load can cause one.
    pub(crate) fn judge(self, figure: f64) -> String {
        let (words, bound, is_met) = match self {
            Self::AtLeast(bound) => ("at least", bound, figure >= bound),
            Self::AtMost(bound) => ("at most", bound, figure <= bound),
        };
        let verdict = if is_met { "met" } else { "MISSED" };
        format!("{figure:>7.2}  target {words} {bound:.2}: {verdict}")
    }
}

/// Whether the command line names this part of the benchmark, or names none.
pub(crate) fn is_wanted(part: &str) -> bool {
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    named.is_empty() || named.iter().any(|name| name == part)
}

pub(crate) fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The most memory that a process has had resident.
pub(crate) fn peak_mebibytes(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse::<f64>().unwrap() / 1024.0
}

/// The time that a process's main thread has had a CPU.
pub(crate) fn cpu_seconds(process: u32) -> f64 {
    let statistics = std::fs::read_to_string(format!("/proc/{process}/schedstat")).unwrap();
    statistics.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

/// The instructions of a whole run of this program with these arguments.
pub(crate) fn instructions(arguments: &[&str]) -> u64 {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(std::env::current_exe().unwrap())
        .args(arguments)
        .output()
        .expect("the benchmark counts instructions with valgrind; `make deps` installs it");
    let report = String::from_utf8_lossy(&output.stderr);
    let total = report.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    total.filter(|_| output.status.success()).unwrap_or_else(|| panic!("valgrind said: {report}"))
}
