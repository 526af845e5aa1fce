//! Runs a line of shell in a directory of its own, under `ulimit -v` and `timeout`.

use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

const MEMORY_MIB: u32 = 1024;
/// Only a guard against hangs, so it holds on a loaded machine.
const SECONDS: u32 = 300;
const INSIDE: &str = "LIMITS_INSIDE_THE_CAP";

pub(crate) struct Cap {
    directory: TempDir,
    memory_mib: u32,
}

pub(crate) struct Run {
    line: String,
    code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Cap {
    pub(crate) fn new() -> Self {
        Self::with_memory(MEMORY_MIB)
    }

    pub(crate) fn with_memory(memory_mib: u32) -> Self {
        let directory = TempDir::new().unwrap();
        let program = env::var_os("HCA_SIM").expect("`make test-limits` sets HCA_SIM");
        symlink(program, directory.path().join("hca-sim")).unwrap();
        Self { directory, memory_mib }
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.directory.path().join(name), contents).unwrap();
    }

    /// Both outputs must be UTF-8.
    #[track_caller]
    pub(crate) fn run(&self, line: &str) -> Run {
        let capped = format!(
            "ulimit -c 0; ulimit -v {}; PATH=$PWD:$PATH; exec timeout -k 5 {SECONDS} bash -c \"$0\"",
            self.memory_mib * 1024
        );
        let mut command = Command::new("bash");
        command.args(["-c", &capped, line]).current_dir(&self.directory).stdin(Stdio::null());
        command.env("TMPDIR", self.directory.path()).env(INSIDE, "1").env("RUST_BACKTRACE", "0");
        let output = command.env_remove("SIM_HOST").env_remove("HCA_SIM_SOCKET").output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { line: line.into(), code: output.status.code(), out, err }
    }
}

impl Run {
    /// It exited with this code, and standard error holds `words`.
    #[track_caller]
    pub(crate) fn ended(self, code: i32, words: &str) -> Self {
        let Self { line, err, .. } = &self;
        assert!(self.code == Some(code) && err.contains(words), "{line}: {:?}\n{err}", self.code);
        self
    }

    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        self.ended(0, "")
    }

    /// It failed with one line that holds `cause`, and printed no result.
    #[track_caller]
    pub(crate) fn refused(self, cause: &str) {
        let Self { out, err, .. } = self.ended(1, cause);
        assert!(out.is_empty() && err.lines().count() == 1 && err.len() < 1000, "{out}{err}");
    }
}

/// Runs the test with this path again in a process under the cap, where it runs `body`.
pub(crate) fn inside(test: &str, body: fn()) {
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let (program, name) = (env::current_exe().unwrap(), test.split_once("::").unwrap().1);
    let line = format!("'{}' --exact {name} --nocapture >&2", program.display());
    Cap::new().run(&line).ended(0, "1 passed");
}

/// Tests of the libraries, each in a process of its own under the cap.
macro_rules! capped_tests {
    ($($test:ident),* $(,)?) => {
        mod capped {$(
            #[test]
            fn $test() {
                crate::cap::inside(concat!(module_path!(), "::", stringify!($test)), super::$test);
            }
        )*}
    };
}
