//! Defers the signals that end the program, so that it can complete its files first.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// The last of the [`terminating`] signals that came, or 0.
static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Under `nohup` SIGHUP is ignored, and must stay so.
pub(crate) fn terminating() -> Vec<c_int> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    let hang_up = (ignored >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP);
    [SIGINT, SIGTERM].into_iter().chain(hang_up).collect()
}

/// From now on those signals are only noted. Whatever waits must look at [`received`].
pub(crate) fn defer() -> io::Result<()> {
    for signal in terminating() {
        signal_hook::flag::register_usize(signal, Arc::clone(&RECEIVED), signal as usize)?;
    }
    // A file that outgrows `ulimit -f` is then a failed write like any other.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}

pub(crate) fn received() -> Option<c_int> {
    Some(RECEIVED.load(Ordering::Relaxed) as c_int).filter(|&signal| signal != 0)
}

/// The error of work that a signal cut short. The program then dies of that signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub(crate) struct Interrupted(pub(crate) c_int);

pub(crate) fn check() -> Result<(), Interrupted> {
    received().map_or(Ok(()), |signal| Err(Interrupted(signal)))
}

/// Passes our signals on to a child, unless it has had them as a member of our process group.
///
/// A signal does not say whether it went to the group, as Ctrl-C does. So an idle process stays in
/// the group, and its death shows it.
pub(crate) struct Forwarder {
    sentinel: Option<Child>,
}

impl Forwarder {
    /// The hidden subcommand that waits for the end of its standard input.
    pub(crate) const SENTINEL: &str = "signal-sentinel";

    /// If the sentinel cannot start, every signal is passed on.
    pub(crate) fn new() -> Self {
        // Under another name, so that `pkill hca-sim` is not taken for a signal to the group.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("-").arg(Self::SENTINEL).stdin(Stdio::piped());
        Self { sentinel: command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok() }
    }

    pub(crate) fn forward(&mut self, signals: &[c_int], child: &Child) -> io::Result<()> {
        let (child, to_group) =
            (Pid::from_child(child), std::mem::replace(self, Self::new()).end());
        let is_in_group = process::getpgid(Some(child))? == process::getpgrp();
        let unseen = signals.iter().filter(|&&signal| !is_in_group || Some(signal) != to_group);
        unseen
            .filter_map(|&signal| Signal::from_named_raw(signal))
            .try_for_each(|signal| Ok(process::kill_process(child, signal)?))
    }

    /// Linux fixes the cause of death as the first fatal signal is sent, so ours cannot hide it.
    fn end(&mut self) -> Option<c_int> {
        let mut sentinel = self.sentinel.take()?;
        sentinel.kill().ok()?;
        sentinel.wait().ok()?.signal()
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.end();
    }
}
