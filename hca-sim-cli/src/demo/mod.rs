//! `hca-sim demo`: scenarios whose timelines are read from the packets and the counters.

mod bring_up;
mod failover;
mod sqe_recovery;
mod timeline;

use anyhow::Result;
use clap::ValueEnum;
use hca_sim::Fabric;
use hca_sim::topology::Topology;

use self::timeline::Timeline;
use crate::output::print;
use crate::signals;
use crate::simulation::{Options, Simulation};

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
        print(|output| {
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
