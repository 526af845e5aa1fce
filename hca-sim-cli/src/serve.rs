//! `hca-sim serve` and `hca-sim run`.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use clap::builder::ArgPredicate;
use clap::{Args, ValueEnum};
use hca_sim::topology::Topology;
use signal_hook::consts::{SIGCHLD, SIGTERM};

use crate::confine;
use crate::control::{find_node, number};
use crate::exec::Program;
use crate::opensm::{self, OpenSm};
use crate::output::{print, warning};
use crate::paths::{self, Socket};
use crate::scenario::Scenario;
use crate::server::{Listener, Server};
use crate::signals::{self, Forwarder};
use crate::simulation::{self, Simulation};

#[derive(Args)]
#[group(skip)]
pub(crate) struct Options {
    /// The output of ibnetdiscover or iblinkinfo, OpenSM's subnet list, an ibsim file or JSON; - for standard input
    file: PathBuf,
    /// Who manages the subnet
    #[arg(
        long,
        value_enum,
        default_value = "builtin",
        default_value_if("opensm_options", ArgPredicate::IsPresent, "opensm")
    )]
    sm: Manager,
    /// OpenSM's options, such as "-R ftree -f opensm.log"; implies --sm opensm
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true, value_parser = opensm::options)]
    opensm_options: Option<std::vec::Vec<String>>,
    /// Play a file in which each line has a time, such as 30s, and a command of ctl
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    #[command(flatten)]
    simulation: simulation::Options,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Manager {
    /// A small manager, which stands by once another starts and leaves a copy as it is until a link changes
    Builtin,
    /// OpenSM on the first host, with its files in a scratch folder
    Opensm,
    /// Nobody, until you start one such as OpenSM
    None,
}

/// Serves until a signal comes, and gives those that came.
type Wait<'a> = &'a mut dyn FnMut() -> Result<Vec<c_int>>;

impl Options {
    /// Brings the subnet up and lends a server to `start`, and then serves for `work`. If `start` fails, no
    /// file has changed.
    fn with_server<S, T>(
        &self,
        topology: Topology,
        (socket, files): (&Path, &Path),
        start: impl FnOnce(&mut Server<'_>) -> Result<S>,
        work: impl FnOnce(Wait<'_>, S) -> Result<T>,
    ) -> Result<T> {
        let (manager, is_copy) = (self.sm, topology.has_state());
        ensure!(
            self.opensm_options.is_none() || manager == Manager::Opensm,
            "--opensm-options needs --sm opensm"
        );
        let listener = Listener::bind(socket)?;
        self.scenario.iter().try_for_each(|path| self.simulation.spare(path))?;
        let scenario = self.scenario.as_deref().map(Scenario::load).transpose()?;
        scenario.iter().try_for_each(|scenario| scenario.check(&topology))?;
        let mut simulation = Simulation::start(topology, &self.simulation)?;
        if manager == Manager::Builtin {
            simulation.show_progress("bringing the subnet up")?;
            let fabric = &mut simulation.fabric;
            let outcome = if is_copy { fabric.adopt() } else { fabric.bring_up() };
            simulation.hide_progress();
            if let (Err(error), None) = (outcome, signals::received()) {
                warning!("the subnet is not wholly up: {error}");
            }
        }
        let commit = simulation.committer();
        let mut server = Server::new(&mut simulation.fabric, listener, files)
            .context("cannot start the server")?;
        server.catch(&signals::terminating())?;
        let options = self.opensm_options.as_deref().unwrap_or_default();
        let opensm = (manager == Manager::Opensm && signals::received().is_none())
            .then(|| OpenSm::start(&mut server, socket, files, options));
        let result = match (signals::check(), opensm.transpose()) {
            (Ok(()), Ok(mut opensm)) => {
                let started = start(&mut server)?;
                scenario.into_iter().for_each(|scenario| scenario.play(socket.into()));
                if simulation.has_quit {
                    signal_hook::low_level::raise(SIGTERM)?;
                }
                let mut follow = |server: &mut Server<'_>| {
                    opensm.iter_mut().for_each(|opensm| opensm.follow_host(server));
                };
                commit().and_then(|()| work(&mut || server.run_until_signal(&mut follow), started))
            }
            (Err(interrupted), _) => Err(interrupted.into()),
            // The capture is kept, as it may show why.
            (_, Err(error)) => Err(error),
        };
        drop(server);
        simulation.finish().and(result)
    }
}

pub(crate) fn serve(options: &Options, socket: &Socket) -> Result<()> {
    let topology = options.simulation.load(&options.file)?;
    let (socket, files) = (socket.path()?, paths::scratch_directory()?);
    let nodes = topology.nodes().len();
    let work = |wait: Wait<'_>, ()| {
        print(|output| writeln!(output, "ready: {nodes} nodes at {}", socket.display()))?;
        wait().map(drop)
    };
    options.with_server(topology, (&socket, files.path()), |_| Ok(()), work)
}

pub(crate) fn run(options: &Options, program: &Program) -> Result<ExitCode> {
    let topology = options.simulation.load(&options.file)?;
    if !program.node().is_empty() && number::<u16>(program.node()).is_err() {
        // Report a misspelt name before the bring-up, which is long on a large subnet.
        topology.find(program.node())?;
    }
    let files = paths::scratch_directory()?;
    let socket = files.path().join("socket");
    let start = |server: &mut Server<'_>| {
        let node = find_node(server.fabric(), program.node())?;
        let (node_id, root) =
            (server.fabric().topology().nodes()[node].id(), server.host_root(node)?);
        let command = program.attached(&socket, (&node_id, &root), files.path())?;
        server.catch(&[SIGCHLD])?;
        confine::spawn(command)?.map(KillOnDrop).map_err(|error| program.cannot_start(&error))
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
fn serve_child(wait: Wait<'_>, mut child: KillOnDrop) -> Result<ExitStatus> {
    let mut forwarder = Forwarder::new();
    loop {
        let mut signals = wait()?;
        if let Some(status) = child.0.try_wait()? {
            return Ok(status);
        }
        signals.retain(|&signal| signal != SIGCHLD);
        if !signals.is_empty() {
            forwarder.forward(&signals, &child.0)?;
        }
    }
}
