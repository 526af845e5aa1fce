//! Outside programs, with every wait bounded and every process ended.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, io};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Far more than anything here takes, even on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(150);

/// Where a tool is. Debian keeps most of them in `/usr/sbin`, which a plain user's PATH lacks.
pub(crate) fn tool(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut places = env::split_paths(&path).chain(["/usr/sbin".into()]).map(|at| at.join(name));
    places.find(|place| place.is_file()).unwrap_or_else(|| {
        panic!(
            "{name} is missing: apt-get install opensm infiniband-diags libibumad-dev gcc binutils"
        )
    })
}

/// The program under test.
pub(crate) fn hca_sim() -> PathBuf {
    let path =
        env::var_os("HCA_SIM").expect("set HCA_SIM to the hca-sim program, or run `make interop`");
    Path::new(&path)
        .canonicalize()
        .expect("HCA_SIM must be the absolute path of the hca-sim program")
}

/// Asks until there is an answer.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}

/// A process that is killed when this is dropped. Both of its outputs go to one file.
pub(crate) struct Process {
    pub(crate) child: Child,
    description: String,
    output: NamedTempFile,
}

impl Process {
    pub(crate) fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(output.path());
        let mut spawn = || -> io::Result<Child> {
            command.stdin(Stdio::piped()).stdout(file()?).stderr(file()?).spawn()
        };
        let child = spawn();
        let description = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self {
            child: child.unwrap_or_else(|error| panic!("{description}: {error}")),
            description,
            output,
        }
    }

    pub(crate) fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub(crate) fn assert_running(&mut self) {
        let status = self.child.try_wait().unwrap();
        assert!(status.is_none(), "{} ended with {status:?}:\n{}", self.description, self.output());
    }

    #[track_caller]
    pub(crate) fn await_output(&mut self, text: &str) {
        wait_for(text, || {
            let is_there = self.output().contains(text);
            is_there.then_some(()).or_else(|| {
                self.assert_running();
                None
            })
        });
    }

    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        wait_for(&self.description, || self.child.try_wait().unwrap())
    }

    /// What it printed, once it has succeeded.
    #[track_caller]
    pub(crate) fn succeed(mut self) -> String {
        let (status, output) = (self.wait(), self.output());
        let tail: Vec<_> = output.lines().rev().take(40).collect();
        let tail: Vec<_> = tail.into_iter().rev().collect();
        assert!(status.success(), "{} ended with {status}:\n{}", self.description, tail.join("\n"));
        output
    }

    pub(crate) fn terminate(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
