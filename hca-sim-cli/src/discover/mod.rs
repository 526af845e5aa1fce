//! `hca-sim discover`.

mod device;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hca_sim::discovery::{Discovery, Explorer};
use hca_sim::topology::Format;
use mad_core::MadService;

pub(crate) use self::device::DeviceOptions;
use crate::control::number;
use crate::output::{print, report, warning};
use crate::signals;
use crate::simulation::{Options, Simulation};

/// More than this many complaints would only hide the first.
const MAX_PROBLEMS_SHOWN: usize = 10;

/// What a discovery reads, and with which key.
#[derive(Args)]
pub(crate) struct Walk {
    /// Also read what the ports support and hold, the tables and the counters; prints JSON
    #[arg(long)]
    pub(crate) state: bool,
    /// The subnet's M_Key, if it protects its ports from being read; the variable keeps it out of the process list
    #[arg(long, value_name = "KEY", env = "HCA_SIM_M_KEY", hide_env_values = true, value_parser = number::<u64>)]
    m_key: Option<u64>,
}

impl Walk {
    fn start(&self, port: &mut dyn MadService) -> Result<Explorer> {
        let explorer = if self.state { Explorer::with_state(port) } else { Explorer::new(port) };
        let mut explorer = explorer.context("the discovery could not start")?;
        explorer.set_m_key(self.m_key.unwrap_or(0));
        Ok(explorer)
    }
}

pub(crate) fn run(file: &Path, format: Format, walk: &Walk, options: &Options) -> Result<()> {
    let topology = options.load(file)?;
    let nodes_in_file = topology.nodes().len();

    let mut simulation = Simulation::start(topology, options)?;
    simulation.committer()()?;
    simulation.show_progress("discovering")?;
    let origin = simulation.fabric.first_host();
    let explorer = walk.start(simulation.fabric.port(origin))?;
    let discovery = simulation.fabric.explore(origin, explorer);
    let finished = simulation.finish();
    if let Err(interrupted) = signals::check() {
        return finished.and(Err(interrupted.into()));
    }
    let discovery = discovery.context("the discovery could not start")?;
    print(|output| discovery.topology().write(format, output))?;
    finished?;

    let found = discovery.topology().nodes();
    check(&discovery, format_args!("{} of {nodes_in_file}", found.len()), MAX_PROBLEMS_SHOWN)?;
    if found.len() < nodes_in_file {
        warning!(
            "no route from \"{}\" reaches {} of the file's {nodes_in_file} nodes",
            found[0].description(),
            nodes_in_file - found.len()
        );
    }
    Ok(())
}

pub(crate) fn run_on_device(options: &DeviceOptions, format: Format, walk: &Walk) -> Result<()> {
    let discovery = device::explore(options, |port| walk.start(port))?;
    print(|output| discovery.topology().write(format, output))?;
    // Each names a real port that someone must look at.
    check(&discovery, discovery.topology().nodes().len(), usize::MAX)
}

fn check(discovery: &Discovery, answered: impl Display, most_shown: usize) -> Result<()> {
    let problems = discovery.problems();
    for problem in problems.iter().take(most_shown) {
        report(format_args!("hca-sim: {problem}"));
    }
    ensure!(
        problems.is_empty(),
        "the result may be incomplete: {answered} nodes answered; problems on the way: {}",
        problems.len()
    );
    Ok(())
}
