//! Either simulator as a running server, with no subnet manager.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use tempfile::TempDir;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Ours,
    Ibsim,
}

pub(crate) struct Simulator {
    kind: Kind,
    server: Child,
    directory: TempDir,
    /// The seconds from its start until it said that it was ready.
    pub(crate) load_time: f64,
}

pub(crate) fn hca_sim() -> PathBuf {
    std::env::var_os("HCA_SIM").expect("`make bench` sets HCA_SIM").into()
}

/// Each server has a socket of its own. ibsim's are abstract Unix sockets, so the path only names.
fn command(program: impl AsRef<Path>, directory: &TempDir) -> Command {
    let socket = directory.path().join("socket");
    let mut command = Command::new(program.as_ref());
    command
        .current_dir(directory)
        .env("TMPDIR", directory.path())
        .env("HCA_SIM_SOCKET", &socket)
        .env("IBSIM_SOCKNAME", &socket)
        // This would have ibsim's clients use UDP.
        .env_remove("IBSIM_SERVER_NAME")
        .env_remove("IBSIM_SERVER_PORT");
    command
}

impl Simulator {
    pub(crate) fn start(kind: Kind, topology: &Path) -> Self {
        let directory = TempDir::new().unwrap();
        let (program, arguments, ready) = match kind {
            Kind::Ours => (hca_sim(), "serve --sm none", "ready:"),
            Kind::Ibsim => {
                ("ibsim".into(), "-s -N 14000 -S 1700 -P 80000", "Network simulator ready")
            }
        };
        let start = Instant::now();
        let server = command(&program, &directory)
            .args(arguments.split(' '))
            .arg(topology)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
        let mut simulator = Self { kind, server, directory, load_time: 0.0 };
        let mut lines = BufReader::new(simulator.server.stdout.as_mut().unwrap()).lines();
        let is_ready = lines.any(|line| line.unwrap().contains(ready));
        assert!(is_ready, "{} did not load {}", program.display(), topology.display());
        simulator.load_time = start.elapsed().as_secs_f64();
        simulator
    }

    /// What runs a program on a node.
    pub(crate) fn command(&self, node: &str, program: &Path) -> Command {
        let (launcher, options) = match self.kind {
            Kind::Ours => (hca_sim(), &["exec", "--"][..]),
            Kind::Ibsim => ("ibsim-run".into(), &[][..]),
        };
        let mut command = command(launcher, &self.directory);
        command.env("SIM_HOST", node).env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        command.args(options).arg(program);
        command
    }

    /// Runs a program on a node, and gives what it printed.
    pub(crate) fn run(&self, node: &str, program: &Path, arguments: &[&str]) -> String {
        let output = self.command(node, program).args(arguments).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{} failed: {complaint}", program.display());
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn id(&self) -> u32 {
        self.server.id()
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let _ = (self.server.kill(), self.server.wait());
    }
}
