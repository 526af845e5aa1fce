//! A served fabric, and the tools that run on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hca_sim::topology::{Format, Topology};
use mad_core::wire::NodeType;
use tempfile::TempDir;

use crate::process::{Process, hca_sim, tool, wait_for};

pub(crate) struct Lab {
    pub(crate) server: Process,
    pub(crate) topology: Topology,
    pub(crate) directory: TempDir,
    has_tavors: bool,
}

pub(crate) struct OpenSm {
    pub(crate) process: Process,
    log: PathBuf,
    has_tavors: bool,
}

/// The value of `Name:....value` or `Name: value`, as the diags print them.
#[track_caller]
pub(crate) fn field<'a>(output: &'a str, name: &str) -> &'a str {
    let mut values =
        output.lines().filter_map(|line| line.trim().strip_prefix(name)?.strip_prefix([':', '.']));
    values
        .next()
        .unwrap_or_else(|| panic!("no {name} in:\n{output}"))
        .trim_start_matches('.')
        .trim()
}

fn program(directory: &Path) -> Command {
    let mut command = Command::new(hca_sim());
    command
        .current_dir(directory)
        .env("TMPDIR", directory)
        .env_remove("SIM_HOST")
        .env_remove("HCA_SIM_SOCKET");
    command
}

impl Lab {
    /// Serves a fabric with no subnet manager.
    pub(crate) fn serve(topology: Topology, options: &str) -> Self {
        let mut text = Vec::new();
        topology.write(Format::Ibnetdiscover, &mut text).unwrap();
        Self {
            topology,
            ..Self::serve_file(str::from_utf8(&text).unwrap(), &format!("--sm none {options}"))
        }
    }

    /// Serves a file as it is, and with only these options.
    pub(crate) fn serve_file(text: &str, options: &str) -> Self {
        let (directory, topology) = (TempDir::new().unwrap(), text.parse().unwrap());
        fs::write(directory.path().join("topology"), text).unwrap();
        let mut command = program(directory.path());
        let mut server =
            Process::start(command.args(["serve", "topology"]).args(options.split_whitespace()));
        server.await_output("ready");
        Self { server, topology, directory, has_tavors: options.contains("mthca") }
    }

    /// Kills the server, and keeps the files.
    #[allow(dead_code, reason = "not every target that shares this module ends a server")]
    pub(crate) fn end_server(self) -> TempDir {
        self.directory
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.directory.path().join(name), text).unwrap();
    }

    /// A command line of plain words, on a node; an empty name is the first host.
    pub(crate) fn command(&self, node: &str, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap();
        let mut command = program(self.directory.path());
        command.args(["exec", "--node", node, "--"]);
        command.arg(if name.contains('/') { name.into() } else { tool(name) }).args(words);
        command
    }

    pub(crate) fn start(&self, node: &str, line: &str) -> Process {
        Process::start(&mut self.command(node, line))
    }

    /// The output of a tool that must succeed.
    #[track_caller]
    pub(crate) fn run(&self, node: &str, line: &str) -> String {
        self.start(node, line).succeed()
    }

    /// The program, for this lab's server.
    pub(crate) fn hca_sim(&self) -> Command {
        program(self.directory.path())
    }

    /// Compiles a program of this folder against libibumad.
    pub(crate) fn build(&self, source: &str) -> PathBuf {
        let (program, mut cc) = (self.directory.path().join("program"), Command::new(tool("cc")));
        cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tools").join(source));
        Process::start(cc.args(["-libumad", "-o"]).arg(&program)).succeed();
        program
    }

    /// The output of a tool, however it ends.
    pub(crate) fn attempt(&self, node: &str, line: &str) -> String {
        let mut tool = self.start(node, line);
        tool.wait();
        tool.output()
    }

    #[track_caller]
    pub(crate) fn ctl(&self, line: &str) -> String {
        Process::start(self.hca_sim().arg("ctl").args(line.split_whitespace())).succeed()
    }

    pub(crate) fn statistic(&self, name: &str) -> u64 {
        serde_json::from_str::<serde_json::Value>(&self.ctl("stats")).unwrap()[name]
            .as_u64()
            .unwrap()
    }

    /// Starts OpenSM with files of its own, and none of this machine's settings.
    pub(crate) fn start_opensm(&self, node: &str, settings: &str, options: &str) -> OpenSm {
        let home = TempDir::new_in(&self.directory).unwrap().keep();
        let (log, config) = (home.join("log"), home.join("config"));
        fs::write(
            &config,
            format!("force_log_flush TRUE\npartition_config_file partitions\n{settings}\n"),
        )
        .unwrap();
        let mut command = self.command(node, "opensm");
        command.arg("-F").arg(config).arg("-f").arg(&log).args(options.split_whitespace());
        OpenSm {
            process: Process::start(command.env("OSM_TMP_DIR", &home).env("OSM_CACHE_DIR", &home)),
            log,
            has_tavors: self.has_tavors,
        }
    }

    /// Starts OpenSM on the first host, and waits until it has activated every port.
    #[track_caller]
    pub(crate) fn bring_up(&self, settings: &str, options: &str) -> OpenSm {
        let mut opensm = self.start_opensm("", settings, options);
        opensm.await_log("SUBNET UP");
        self.await_active(self.topology.links().count(), "");
        opensm
    }

    /// Waits until this many links are Active at both ends, and no other is up.
    #[track_caller]
    pub(crate) fn await_active(&self, links: usize, options: &str) {
        wait_for("every port to be Active", || {
            let mut walk = self.start("", &format!("iblinkinfo --line {options}"));
            walk.wait();
            let ports = walk.output();
            [ports.matches("LinkUp)").count(), ports.matches("Active/").count()]
                .iter()
                .all(|&count| count == 2 * links)
                .then_some(())
        });
    }

    pub(crate) fn end_port_count(&self) -> usize {
        let nodes = self.topology.nodes().iter();
        nodes
            .map(|node| match node.kind() {
                NodeType::SWITCH => 1,
                _ => (1..=node.port_count()).filter_map(|number| node.port(number)?.peer()).count(),
            })
            .sum()
    }

    pub(crate) fn lid(&self, node: &str) -> u16 {
        field(&self.run(node, "ibstat"), "Base lid").parse().unwrap()
    }

    /// Checks that ibnetdiscover finds the fabric that is served.
    #[track_caller]
    pub(crate) fn assert_discovered(&self) {
        let found: Topology = self.run("", "ibnetdiscover").parse().unwrap();
        let differences = self.topology.differences(&found);
        assert!(differences.is_empty(), "{differences:?}");
    }
}

impl OpenSm {
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn await_log(&mut self, text: &str) {
        wait_for(text, || {
            self.process.assert_running();
            self.log().contains(text).then_some(())
        });
    }

    #[track_caller]
    pub(crate) fn assert_no_errors(&self) {
        let log = self.log();
        // An entry goes on in indented lines.
        let log = log.replace("\n\t", " ");
        // The Tavor driver, like Linux's, keeps vendors' SMPs from the firmware.
        let is_excused = |entry: &str| {
            self.has_tavors && (entry.contains("MLNXExtendedPortInfo") || entry.contains("0xFF90"))
        };
        let errors: Vec<_> = log
            .lines()
            .filter(|entry| entry.contains("ERR") && !is_excused(entry))
            .take(10)
            .collect();
        assert!(errors.is_empty(), "{errors:#?}");
    }
}
