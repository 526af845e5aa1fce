//! perftest and a pingpong on simulated hosts, beside a bare copy between two processes.

#[path = "measure.rs"]
#[allow(dead_code, reason = "the other benchmarks use the rest")]
mod measure;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Instant;

use crate::measure::{Target, median};

const LEN: usize = 64 * 1024;
const MESSAGES: usize = 20_000;
const ROUNDS: usize = 5;

/// In MiB a second, by the calls that the server uses, from the heap of one sleeper to another's.
fn bare_copy() -> f64 {
    let mut sleepers = [(); 2].map(|()| Command::new("sleep").arg("600").spawn().unwrap());
    let [(from, source), (to, target)] = sleepers.each_ref().map(|sleeper| {
        let heap = loop {
            let maps = fs::read_to_string(format!("/proc/{}/maps", sleeper.id())).unwrap();
            if let Some(line) = maps.lines().find(|line| line.ends_with("[heap]")) {
                break u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
            }
        };
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{}/mem", sleeper.id()));
        // A new heap has twice that, and little of it is in use.
        (memory.unwrap(), heap + LEN as u64)
    });
    let (mut buffer, start) = (vec![0; LEN], Instant::now());
    for _ in 0..MESSAGES {
        from.read_exact_at(&mut buffer, source)
            .and_then(|()| to.write_all_at(&buffer, target))
            .unwrap();
    }
    let rate = (MESSAGES * LEN) as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64();
    sleepers.iter_mut().for_each(|sleeper| drop(sleeper.kill().and_then(|()| sleeper.wait())));
    rate
}

/// What the client prints, with both programs and the server on two cores.
fn pair(line: &str) -> String {
    let hca_sim = std::env::var("HCA_SIM").expect("`make bench-verbs` sets HCA_SIM");
    let both = format!(
        "{line} >/dev/null & until SIM_HOST=host2 {line} $({hca_sim} ctl address host1) 2>&1; \
         do kill -0 $! || exit; done; wait"
    );
    let script = "\"$0\" generate fat-tree --hosts 2 | taskset -c 0,1 \"$0\" run - -- sh -c \"$1\"";
    let output = Command::new("sh").args(["-c", script, &hca_sim, &both]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A word of the last line that starts so.
fn figure(output: &str, start: &str, word: usize) -> f64 {
    let line = output.lines().rfind(|line| line.trim_start().starts_with(start));
    line.and_then(|line| line.split_whitespace().nth(word)?.parse().ok())
        .unwrap_or_else(|| panic!("{output}"))
}

fn main() {
    let write =
        || figure(&pair(&format!("ib_write_bw -F -s {LEN} -n {MESSAGES}")), &LEN.to_string(), 3);
    let rounds: Vec<_> = (0..ROUNDS).map(|_| (write(), bare_copy())).collect();
    println!("ib_write_bw, 64 KiB      {:>7.0} MiB/s", median(rounds.iter().map(|it| it.0)));
    println!("a bare copy              {:>7.0} MiB/s", median(rounds.iter().map(|it| it.1)));
    println!(
        "their ratio              {}",
        Target::AtLeast(0.25).judge(median(rounds.iter().map(|it| it.0 / it.1)))
    );
    for options in ["", "-e"] {
        let round =
            |_| figure(&pair(&format!("ibv_rc_pingpong -n 2000 {options}")), "2000 iters", 6);
        println!(
            "ibv_rc_pingpong {options:<2}       {:>7.0} µs a round",
            median((0..ROUNDS).map(round))
        );
    }
}
