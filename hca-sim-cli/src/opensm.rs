//! OpenSM as the manager of a served fabric.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hca_sim::PortId;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::exec::Program;
use crate::output::warning;
use crate::server::Server;
use crate::{confine, signals};

/// How long it may take to bring the subnet up, and how much longer for each node (policy).
const START_LIMIT: Duration = Duration::from_secs(60);
const START_LIMIT_PER_NODE: Duration = Duration::from_millis(50);
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// It runs on the first host while that is on, and is ended when this is dropped.
pub(crate) struct OpenSm {
    program: Program,
    host: PortId,
    socket: PathBuf,
    folder: PathBuf,
    log: PathBuf,
    process: Option<Child>,
    /// That of the host when it last started.
    generation: u32,
}

pub(crate) fn options(text: &str) -> Result<Vec<String>> {
    shlex::split(text).context("a quote is not closed")
}

/// The last log file that the options name.
fn log_file(options: &[String]) -> Option<&str> {
    let named = |(index, option): (usize, &'_ String)| match option.as_str() {
        "-f" | "--log_file" => options.get(index + 1).map(String::as_str),
        _ => options[index].strip_prefix("--log_file=").or(options[index].strip_prefix("-f")),
    };
    options.iter().enumerate().filter_map(named).next_back()
}

impl OpenSm {
    /// Serves until the subnet is up. Its files go in `files`, and none of this machine's are read.
    pub(crate) fn start(
        server: &mut Server<'_>,
        socket: &Path,
        files: &Path,
        options: &[String],
    ) -> Result<Self> {
        let folder = files.join("opensm");
        let [config, log, output] = ["opensm.conf", "log", "output"].map(|name| folder.join(name));
        fs::create_dir(&folder)?;
        let unused = ["partition_config_file", "qos_policy_file", "prefix_routes_file"];
        fs::write(
            &config,
            unused.map(|key| format!("{key} {}\n", folder.join(key).display())).concat(),
        )?;
        // Later options win. `-d2` flushes the log, which is how it tells that the subnet is up.
        let own: [OsString; 6] = [
            "opensm".into(),
            "-d2".into(),
            "-F".into(),
            config.into(),
            "-f".into(),
            log.clone().into(),
        ];
        let mut opensm = Self {
            program: Program::new(own.into_iter().chain(options.iter().map(Into::into)).collect()),
            host: server.fabric().first_host(),
            socket: socket.into(),
            log: match log_file(options) {
                Some("stdout" | "-" | "stderr") => output,
                named => named.map_or(log, Into::into),
            },
            folder,
            process: None,
            generation: 0,
        };
        let earlier = fs::metadata(&opensm.log).map_or(0, |found| found.len());
        let is_erased = options.iter().any(|option| option == "-e" || option == "--erase_log_file");
        if is_erased && earlier != 0 {
            File::create(&opensm.log)?;
        }
        opensm.spawn(server)?;
        server.hold_requests(true);
        let outcome = opensm.await_subnet(server, if is_erased { 0 } else { earlier });
        server.hold_requests(false);
        outcome.map(|()| opensm)
    }

    fn spawn(&mut self, server: &mut Server<'_>) -> Result<()> {
        let node = self.host.node();
        let (id, root) = (server.fabric().topology().nodes()[node].id(), server.host_root(node)?);
        let mut command = self.program.attached(&self.socket, (&id, &root), &self.folder)?;
        let output = File::create(self.folder.join("output"))?;
        command.envs(["OSM_TMP_DIR", "OSM_CACHE_DIR"].map(|name| (name, &self.folder)));
        // Ctrl-C is for the user's command, which may need the SA to end well.
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        die_with_parent(&mut command);
        self.process =
            Some(confine::spawn(command)?.map_err(|error| self.program.cannot_start(&error))?);
        self.generation = server.fabric().generation(node);
        Ok(())
    }

    /// `start` is where this run's part of the log begins.
    fn await_subnet(&mut self, server: &mut Server<'_>, start: u64) -> Result<()> {
        let limit =
            START_LIMIT + START_LIMIT_PER_NODE * server.fabric().topology().nodes().len() as u32;
        let (began, mut log) = (Instant::now(), Vec::new());
        loop {
            let looked = Instant::now();
            while let Some(left) = LOOK_INTERVAL.checked_sub(looked.elapsed()) {
                server.turn(Some(left))?;
                signals::check()?;
            }
            let status = self.process.as_mut().map(Child::try_wait).transpose()?.flatten();
            let seen = log.len();
            if let Ok(mut file) = File::open(&self.log) {
                file.seek(SeekFrom::Start(start + seen as u64))?;
                file.read_to_end(&mut log)?;
            }
            if String::from_utf8_lossy(&log[seen.saturating_sub(16)..]).contains("SUBNET UP") {
                return Ok(());
            }
            match status {
                Some(status) => bail!("OpenSM ended with {status}: {}", self.complaint(&log)),
                None if began.elapsed() > limit => {
                    bail!(
                        "OpenSM has not logged SUBNET UP in {} s: {}",
                        limit.as_secs(),
                        self.complaint(&log)
                    );
                }
                None => {}
            }
        }
    }

    /// The last error in its log, or else what it printed of its options or last of all.
    fn complaint(&self, log: &[u8]) -> String {
        let output = fs::read(self.folder.join("output")).unwrap_or_default();
        let (log, output) = (String::from_utf8_lossy(log), String::from_utf8_lossy(&output));
        let error = log
            .lines()
            .rfind(|line| line.contains("ERR"))
            .and_then(|line| line.split(" -> ").last());
        let of_options =
            output.lines().find(|line| line.starts_with("opensm: ") || line.contains("ERROR"));
        let last = output.lines().rfind(|line| !line.trim().is_empty());
        error.or(of_options).or(last).unwrap_or("it gave no reason").trim().into()
    }

    /// Ends it when its host loses power, and starts it again with the host.
    pub(crate) fn follow_host(&mut self, server: &mut Server<'_>) {
        let fabric = server.fabric();
        if fabric.generation(self.host.node()) != self.generation {
            self.end();
            if fabric.has_stack(self.host)
                && let Err(error) = self.spawn(server)
            {
                self.generation = server.fabric().generation(self.host.node());
                warning!("{error:#}");
            }
        } else if let Some(status) = self.process.as_mut().and_then(|it| it.try_wait().ok()?) {
            self.process = None;
            warning!("OpenSM ended with {status}, so the subnet has no manager");
        }
    }

    fn end(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

impl Drop for OpenSm {
    fn drop(&mut self) {
        self.end();
    }
}

/// Even a server that is killed leaves no OpenSM behind.
#[expect(unsafe_code, reason = "only the child can ask for the signal")]
fn die_with_parent(command: &mut Command) {
    // SAFETY: it is one system call, which takes no lock and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}
