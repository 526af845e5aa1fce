//! Results go to standard output, and messages to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use hca_sim::__private::printable;

/// Writes a line to standard error. If nobody is there to read it, the work goes on.
///
/// Messages quote descriptions, names and paths, so nothing in one may act on the terminal.
pub(crate) fn report(message: impl Display) {
    let line = printable(message.to_string().as_bytes()) + "\n";
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Writes results to standard output. A reader that has seen enough, as `head` has, is no failure.
pub(crate) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}
