//! `hca-sim discover`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hca_sim::topology::Format;

use crate::output::{print, report, warning};
use crate::signals;
use crate::simulation::{Options, Simulation};

/// More than this many complaints would only hide the first.
const MAX_PROBLEMS_SHOWN: usize = 10;

pub(crate) fn run(file: &Path, format: Format, options: &Options) -> Result<()> {
    let topology = options.load(file)?;
    let nodes_in_file = topology.nodes().len();

    let mut simulation = Simulation::start(topology, options)?;
    simulation.committer()()?;
    simulation.show_progress("discovering")?;
    let origin = simulation.fabric.first_host();
    let discovery = simulation.fabric.discover(origin);
    let finished = simulation.finish();
    if let Err(interrupted) = signals::check() {
        return finished.and(Err(interrupted.into()));
    }
    let discovery = discovery.context("the discovery could not start")?;
    print(|output| discovery.topology().write(format, output))?;
    finished?;

    let (found, problems) = (discovery.topology().nodes(), discovery.problems());
    for problem in problems.iter().take(MAX_PROBLEMS_SHOWN) {
        report(format_args!("hca-sim: {problem}"));
    }
    ensure!(
        problems.is_empty(),
        "the result may be incomplete: {} of {nodes_in_file} nodes answered; problems on the way: {}",
        found.len(),
        problems.len()
    );
    if found.len() < nodes_in_file {
        warning!(
            "no route from \"{}\" reaches {} of the file's {nodes_in_file} nodes",
            found[0].description(),
            nodes_in_file - found.len()
        );
    }
    Ok(())
}
