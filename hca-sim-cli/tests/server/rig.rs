//! A directory with a topology in it, and the processes that run there.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use hca_sim::topology::{Format, Topology};
use mad_core::wire::PortState;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};

pub(crate) const FABRIC: &str = r#"
Hca 2 "alpha"
[1] "edge"[1]
[2] "edge"[2]

Hca 1 "bravo"
[1] "edge"[3]

Switch 8 "edge"
"#;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// `client.c`, which opens the device files itself.
pub(crate) static CLIENT: LazyLock<String> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/server");
    // Renamed into place, as another run may be using the last one.
    let built = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap().into_temp_path();
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude", "client.c"])
        .current_dir(sources);
    Process::start(cc.arg("-o").arg(&built)).succeed();
    let client = concat!(env!("CARGO_TARGET_TMPDIR"), "/umad-client");
    built.persist(client).unwrap();
    client.into()
});

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        sleep(Duration::from_millis(5));
    }
}

pub(crate) fn fat_tree(hosts: usize) -> String {
    let mut dump = Vec::new();
    Topology::fat_tree(hosts).unwrap().write(Format::Ibnetdiscover, &mut dump).unwrap();
    String::from_utf8(dump).unwrap()
}

/// How many packets a capture has; `None` if it ends within one.
pub(crate) fn packets_in(capture: &Path) -> Option<u64> {
    let mut reader = pcap_file::pcap::PcapReader::new(File::open(capture).unwrap()).ok()?;
    let mut count = 0;
    while let Some(packet) = reader.next_packet() {
        count += packet.ok().map(|_| 1)?;
    }
    Some(count)
}

/// A process that is killed when this is dropped. Both of its outputs go to one file.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: NamedTempFile,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(output.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn().unwrap();
        Self { child, output }
    }

    pub(crate) fn output(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap()
    }

    #[track_caller]
    pub(crate) fn await_output(mut self, text: &str) -> Self {
        wait_for(text, || {
            let (has_ended, output) = (self.child.try_wait().unwrap().is_some(), self.output());
            assert!(output.contains(text) || !has_ended, "{output}");
            output.contains(text).then_some(())
        });
        self
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        wait_for("a process to end", || self.child.try_wait().unwrap())
    }

    /// What it printed, once it has exited with this code.
    #[track_caller]
    pub(crate) fn exit_with(mut self, code: i32) -> String {
        assert_eq!(self.wait().code(), Some(code), "{}", self.output());
        self.output()
    }

    #[track_caller]
    pub(crate) fn succeed(self) -> String {
        self.exit_with(0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The working and temporary directory of its processes, with the topology as `fabric`.
pub(crate) struct Rig(TempDir);

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(FABRIC)
    }

    pub(crate) fn with(topology: &str) -> Self {
        let rig = Self(TempDir::new().unwrap());
        fs::write(rig.path("fabric"), topology).unwrap();
        rig
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn user_directory(&self) -> PathBuf {
        self.path(&format!("hca-sim-{}", rustix::process::geteuid().as_raw()))
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.user_directory().join("socket")
    }

    /// `hca-sim` with these plain words.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_hca-sim"));
        command.args(line.split_whitespace());
        command
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(&self.0).env("TMPDIR", self.0.path());
        command.env_remove("SIM_HOST").env_remove("HCA_SIM_SOCKET");
        command
    }

    /// A line of shell, with `hca-sim` on its path.
    pub(crate) fn shell(&self, line: &str) -> Process {
        let directory = Path::new(env!("CARGO_BIN_EXE_hca-sim")).parent().unwrap();
        Process::start(
            self.program("sh").arg("-c").arg(format!("PATH=$0:$PATH; {line}")).arg(directory),
        )
    }

    pub(crate) fn fifo(&self, name: &str) {
        self.shell(&format!("mkfifo {name}")).succeed();
    }

    /// One count of a file that `--stats` wrote.
    pub(crate) fn recorded(&self, file: &str, name: &str) -> u64 {
        let counts: serde_json::Value =
            serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap();
        counts[name].as_u64().unwrap()
    }

    pub(crate) fn start(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    #[track_caller]
    pub(crate) fn serve(&self, options: &str) -> Process {
        self.start(&format!("serve fabric {options}")).await_output("ready")
    }

    /// The C client on `alpha`.
    pub(crate) fn client(&self, arguments: &str) -> Process {
        Process::start(self.command("exec --").arg(&*CLIENT).args(arguments.split_whitespace()))
    }

    /// One request of the link's protocol, and its answer.
    pub(crate) fn ask(&self, request: &str) -> String {
        let mut server = UnixStream::connect(self.socket()).unwrap();
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        server.write_all(format!("hca-sim/2\t{request}\n").as_bytes()).unwrap();
        BufReader::new(server).lines().next().unwrap().unwrap()
    }

    /// A line of shell on a node.
    pub(crate) fn on(&self, node: &str, line: &str) -> Process {
        Process::start(self.command("exec --node").args([node, "--", "sh", "-c", line]))
    }

    pub(crate) fn port_state(&self, node: &str, port: u8) -> PortState {
        let answer = self.ask(&format!("host\t\t{node}"));
        let root = answer.strip_prefix("0\t").unwrap();
        let state = fs::read(format!("{root}/sys/class/infiniband/hcasim0/ports/{port}/state"));
        PortState::new(state.unwrap()[0] - b'0')
    }

    pub(crate) fn statistic(&self, name: &str) -> u64 {
        let counts: serde_json::Value =
            serde_json::from_str(&self.start("ctl stats").succeed()).unwrap();
        counts[name].as_u64().unwrap()
    }
}
