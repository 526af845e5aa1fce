//! An outside program. Each wait for it is bounded, and serves the fabric meanwhile.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::Lab;

/// The lines of its output that a failing test shows.
const LINES_SHOWN: usize = 60;

/// A process that is killed when this is dropped. Both of its outputs go to one file.
#[derive(Debug)]
pub struct Process {
    lab: Lab,
    child: Child,
    description: String,
    output: NamedTempFile,
    /// The length of the output that [`Self::read_until`] has passed.
    read: usize,
}

impl Process {
    /// Starts any program.
    #[track_caller]
    pub fn start(lab: &Lab, command: &mut Command) -> Self {
        let output = NamedTempFile::new_in(lab.path("")).unwrap();
        let file = || File::options().append(true).open(output.path()).unwrap();
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let description = words.collect::<Vec<_>>().join(" ".as_ref()).display().to_string();
        let child = command.stdin(Stdio::piped()).stdout(file()).stderr(file()).spawn();
        let child = child.unwrap_or_else(|error| panic!("{description}: {error}"));
        Self { lab: lab.clone(), child, description, output, read: 0 }
    }

    /// All that it has printed, without a terminal's carriage returns.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).replace('\r', "")
    }

    /// Gives it a line of input.
    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Sends it SIGHUP, at which OpenSM reads its settings again.
    pub fn hang_up(&self) {
        kill_process(Pid::from_child(&self.child), Signal::HUP).unwrap();
    }

    /// Waits until it prints `text`, and gives what came between the last such text and this.
    #[track_caller]
    pub fn read_until(&mut self, text: &str) -> String {
        let before = self.lab.clone().wait_for(&format!("{text:?}"), || {
            let status = self.child.try_wait().unwrap();
            let found =
                self.output()[self.read..].split_once(text).map(|(before, _)| before.to_owned());
            assert!(found.is_some() || status.is_none(), "{status:?} came before {text:?}");
            found
        });
        self.read += before.len() + text.len();
        before
    }

    /// Panics if it has ended.
    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{} has ended", self.description);
    }

    /// Waits until it ends.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.lab.wait_for(&self.description, || self.child.try_wait().unwrap())
    }

    /// What it printed, once it has succeeded.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "{} ended with {status}", self.description);
        self.output()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            let last = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
            eprintln!("--- {}\n{last}", self.description);
        }
    }
}
