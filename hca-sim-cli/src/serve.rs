//! `hca-sim serve` and `hca-sim run`.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use hca_sim::Fabric;
use hca_sim::topology::Topology;
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};

use crate::control::find_node;
use crate::exec::Program;
use crate::places::{self, Socket};
use crate::server::{Listener, Server};
use crate::simulation::{self, Simulation};

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The output of ibnetdiscover, or an ibsim file; - for standard input
    file: PathBuf,
    /// Who manages the subnet
    #[arg(long, value_enum, default_value_t)]
    sm: Manager,
    #[command(flatten)]
    simulation: simulation::Options,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Manager {
    /// A small manager on the first host, whose SA knows only paths and nodes
    #[default]
    Builtin,
    /// Nobody, until you start one such as OpenSM
    None,
}

impl Options {
    /// Brings the subnet up and lends a server to `work`.
    fn with_server<T>(
        &self,
        topology: Topology,
        socket: &Path,
        files: &Path,
        work: impl FnOnce(&mut Server<'_>) -> Result<T>,
    ) -> Result<T> {
        // First, so that a second server does not overwrite the files of one that is running.
        let listener = Listener::bind(socket)?;
        let mut simulation = Simulation::start(topology, &self.simulation)?;
        let has_manager = self.sm == Manager::Builtin;
        if has_manager {
            simulation.show_progress("bringing the subnet up")?;
            let outcome = simulation.fabric.bring_up();
            simulation.hide_progress();
            if let Err(error) = outcome {
                crate::output::report(format_args!(
                    "hca-sim: warning: the subnet is not wholly up: {error}"
                ));
            }
        }
        let result = Server::new(&mut simulation.fabric, listener, files, has_manager)
            .context("cannot start the server")
            .and_then(|mut server| work(&mut server));
        let finished = simulation.finish();
        result.and_then(|value| finished.map(|()| value))
    }
}

/// Under `nohup` a hang-up is ignored, and must stay so.
fn ending_signals() -> Vec<c_int> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let hang_up = (ignored >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hang_up).collect()
}

pub(crate) fn serve(options: &Options, socket: &Socket) -> Result<()> {
    let topology = options.simulation.load(&options.file)?;
    let (socket, files) = (socket.path()?, places::scratch_directory()?);
    let nodes = topology.nodes().len();
    options.with_server(topology, &socket, files.path(), |server| {
        server.catch(&ending_signals())?;
        crate::output::print(|output| {
            writeln!(output, "ready: {nodes} nodes at {}", socket.display())
        })?;
        server.run_until_signal().map(drop)
    })
}

pub(crate) fn run(options: &Options, program: &Program) -> Result<ExitCode> {
    let topology = options.simulation.load(&options.file)?;
    if !program.node().is_empty() {
        // Bringing a large subnet up is a long wait for news of a misspelling.
        topology.find(program.node())?;
    }
    let files = places::scratch_directory()?;
    let socket = files.path().join("socket");
    let status = options.with_server(topology, &socket, files.path(), |server| {
        let fabric: &Fabric = server.fabric();
        let node_id = fabric.topology().nodes()[find_node(fabric, program.node())?].id();
        let mut command = program.attached(&socket, &node_id, files.path())?;
        server.catch(&ending_signals())?;
        server.catch(&[SIGCHLD])?;
        let mut child = command.spawn().map_err(|error| program.cannot_start(&error))?;
        serve_child(server, &mut child).inspect_err(|_| _ = child.kill())
    })?;
    // A death by signal is reported as a shell reports it.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Signals are the child's to act on, and it may need the fabric to end well.
fn serve_child(server: &mut Server<'_>, child: &mut Child) -> Result<ExitStatus> {
    loop {
        let signals = server.run_until_signal()?;
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for signal in signals
            .into_iter()
            .filter(|&signal| signal != SIGCHLD)
            .filter_map(Signal::from_named_raw)
        {
            rustix::process::kill_process(Pid::from_child(child), signal)?;
        }
    }
}
