//! Results go to standard output, and messages to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use hca_sim::__private::printable;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;

use crate::signals;

/// How long a reader may keep the program from ending after a signal (policy).
const READER_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// An unbuffered output that waits for a slow reader, but not for a stopped one after a signal.
pub(crate) struct Interruptible<F>(pub(crate) F);

impl<F: AsFd> Write for Interruptible<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            let is_ending = signals::received().is_some();
            if poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&READER_TIMEOUT))? > 0 {
                // A writable pipe takes this much whole, and without blocking.
                match rustix::io::write(&self.0, &bytes[..bytes.len().min(PIPE_BUF)]) {
                    Err(Errno::AGAIN) => {}
                    written => return Ok(written?),
                }
            } else if is_ending {
                return Err(io::Error::new(ErrorKind::TimedOut, "its reader has stopped"));
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a line to standard error. If nobody is there to read it, the work goes on.
///
/// Messages quote descriptions, names and paths, so nothing in one may act on the terminal.
pub(crate) fn report(message: impl Display) {
    static HAS_STALLED: AtomicBool = AtomicBool::new(false);
    let line = printable(message.to_string().as_bytes()) + "\n";
    if !HAS_STALLED.load(Ordering::Relaxed)
        && let Err(error) = Interruptible(io::stderr()).write_all(line.as_bytes())
    {
        HAS_STALLED.store(error.kind() == ErrorKind::TimedOut, Ordering::Relaxed);
    }
}

/// [`report`] for something that does not end the program.
macro_rules! warning {
    ($($text:tt)*) => {
        $crate::output::report(format_args!("hca-sim: warning: {}", format_args!($($text)*)))
    };
}
pub(crate) use warning;

/// Writes results to standard output. A reader that has seen enough, as `head` has, is no failure.
pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut output = BufWriter::new(Interruptible(io::stdout()));
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}
