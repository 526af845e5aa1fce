//! `hca-sim serve` and `hca-sim run`.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use hca_sim::Fabric;
use hca_sim::topology::Topology;
use signal_hook::consts::SIGCHLD;

use crate::control::find_node;
use crate::exec::Program;
use crate::output::{print, warning};
use crate::paths::{self, Socket};
use crate::server::{Listener, Server};
use crate::signals::{self, Forwarder};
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
    /// Brings the subnet up and lends a server to `start`, and then to `work`. If `start` fails, no
    /// file has changed.
    fn with_server<S, T>(
        &self,
        topology: Topology,
        (socket, files): (&Path, &Path),
        start: impl FnOnce(&mut Server<'_>) -> Result<S>,
        work: impl FnOnce(&mut Server<'_>, S) -> Result<T>,
    ) -> Result<T> {
        let listener = Listener::bind(socket)?;
        let mut simulation = Simulation::start(topology, &self.simulation)?;
        let has_manager = self.sm == Manager::Builtin;
        if has_manager {
            simulation.show_progress("bringing the subnet up")?;
            let outcome = simulation.fabric.bring_up();
            simulation.hide_progress();
            if let (Err(error), None) = (outcome, signals::received()) {
                warning!("the subnet is not wholly up: {error}");
            }
        }
        let commit = simulation.committer();
        let mut server = Server::new(&mut simulation.fabric, listener, files, has_manager)
            .context("cannot start the server")?;
        server.catch(&signals::terminating())?;
        let result = match signals::check() {
            Ok(()) => {
                let started = start(&mut server)?;
                commit().and_then(|()| work(&mut server, started))
            }
            Err(interrupted) => Err(interrupted.into()),
        };
        drop(server);
        simulation.finish().and(result)
    }
}

pub(crate) fn serve(options: &Options, socket: &Socket) -> Result<()> {
    let topology = options.simulation.load(&options.file)?;
    let (socket, files) = (socket.path()?, paths::scratch_directory()?);
    let nodes = topology.nodes().len();
    let work = |server: &mut Server<'_>, ()| {
        print(|output| writeln!(output, "ready: {nodes} nodes at {}", socket.display()))?;
        server.run_until_signal().map(drop)
    };
    options.with_server(topology, (&socket, files.path()), |_| Ok(()), work)
}

pub(crate) fn run(options: &Options, program: &Program) -> Result<ExitCode> {
    let topology = options.simulation.load(&options.file)?;
    if !program.node().is_empty() {
        // Report a misspelt name before the bring-up, which is long on a large subnet.
        topology.find(program.node())?;
    }
    let files = paths::scratch_directory()?;
    let socket = files.path().join("socket");
    let start = |server: &mut Server<'_>| {
        let fabric: &Fabric = server.fabric();
        let node_id = fabric.topology().nodes()[find_node(fabric, program.node())?].id();
        let mut command = program.attached(&socket, &node_id, files.path())?;
        server.catch(&[SIGCHLD])?;
        command.spawn().map(KillOnDrop).map_err(|error| program.cannot_start(&error))
    };
    let status = options.with_server(topology, (&socket, files.path()), start, serve_child)?;
    // A death by signal is reported as a shell reports it.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// A command must not outlive a server that fails.
struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

/// Signals are the child's to act on, and it may need the fabric to end well.
fn serve_child(server: &mut Server<'_>, mut child: KillOnDrop) -> Result<ExitStatus> {
    let mut forwarder = Forwarder::new();
    loop {
        let mut signals = server.run_until_signal()?;
        if let Some(status) = child.0.try_wait()? {
            return Ok(status);
        }
        signals.retain(|&signal| signal != SIGCHLD);
        if !signals.is_empty() {
            forwarder.forward(&signals, &child.0)?;
        }
    }
}
