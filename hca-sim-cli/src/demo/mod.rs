//! `hca-sim demo`: short stories, told from what the packets and the counters show.

mod bring_up;
mod failover;
mod sqe_recovery;

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use clap::ValueEnum;
use hca_sim::Fabric;
use hca_sim::topology::Topology;
use mad_core::Instant;

use crate::signals;
use crate::simulation::{Options, Simulation, timestamp};

/// Two spines and two leaves, with two-port hosts on both leaves.
const FABRIC: &str = r#"
Hca 2 "alpha"
[1] "leaf1"[1] 4xEDR
[2] "leaf2"[1] 4xEDR

Hca 2 "bravo"
[1] "leaf1"[2] 4xEDR
[2] "leaf2"[2] 4xEDR

Hca 1 "charlie"
[1] "leaf1"[3] 4xEDR

Hca 1 "delta"
[1] "leaf2"[3] 4xEDR

Switch 8 "leaf1"
[7] "spine1"[1] 4xEDR
[8] "spine2"[1] 4xEDR

Switch 8 "leaf2"
[7] "spine1"[2] 4xEDR
[8] "spine2"[2] 4xEDR

Switch 8 "spine1"

Switch 8 "spine2"
"#;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Scenario {
    /// The subnet manager brings a fabric up, and routes around a pulled cable
    BringUp,
    /// A send fails in the hardware, and the sends behind it still arrive
    SqeRecovery,
    /// A connection loses one link and then the other, and every message arrives
    Failover,
}

/// What happened, and when.
#[derive(Default)]
struct Timeline {
    lines: Vec<(Instant, String)>,
    /// What the scenario adds to the statistics.
    counts: Vec<(&'static str, u64)>,
}

impl Timeline {
    fn note(&mut self, time: Instant, what: impl Display) {
        self.lines.push((time, what.to_string()));
    }

    fn count(&mut self, name: &'static str, value: u64) {
        self.counts.push((name, value));
    }

    fn write(mut self, output: &mut dyn Write) -> std::io::Result<()> {
        self.lines.sort_by_key(|(time, _)| *time);
        self.lines
            .iter()
            .try_for_each(|(time, what)| writeln!(output, "{}  {what}", timestamp(*time)))
    }
}

impl Scenario {
    fn play(self, fabric: &mut Fabric, timeline: &mut Timeline) -> Result<()> {
        match self {
            Self::BringUp => bring_up::play(fabric, timeline),
            Self::SqeRecovery => sqe_recovery::play(fabric, timeline),
            Self::Failover => failover::play(fabric, timeline),
        }
    }
}

/// The scenarios share one fabric, so that one capture and one set of statistics cover them all.
pub(crate) fn run(scenario: Option<Scenario>, options: &Options) -> Result<()> {
    signals::defer()?;
    let mut simulation = Simulation::start(FABRIC.parse::<Topology>()?, options)?;
    let scenarios = scenario.as_ref().map_or(Scenario::value_variants(), std::slice::from_ref);
    let played = scenarios.iter().enumerate().try_for_each(|(index, scenario)| {
        let mut timeline = Timeline::default();
        let result = scenario.play(&mut simulation.fabric, &mut timeline);
        simulation.counts.append(&mut timeline.counts);
        signals::check()?;
        let value = scenario.to_possible_value().unwrap_or_default();
        crate::output::print(|output| {
            let gap = if index == 0 { "" } else { "\n" };
            writeln!(
                output,
                "{gap}{}: {}",
                value.get_name(),
                value.get_help().cloned().unwrap_or_default()
            )?;
            timeline.write(output)
        })?;
        result
    });
    played.and(simulation.finish())
}
