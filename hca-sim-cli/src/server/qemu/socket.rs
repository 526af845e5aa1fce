//! Non-blocking reads and writes on QEMU's sockets.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use rustix::net::SendFlags;

pub(super) fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// The bytes that a read gave, which are none if it would have had to wait.
pub(super) fn count_read(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

/// Little is ever outstanding, so a full socket is one that is not read.
pub(super) fn send(socket: &UnixStream, bytes: &[u8]) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    match rustix::net::send(socket, bytes, SendFlags::NOSIGNAL).map_err(io::Error::from) {
        Ok(count) if count == bytes.len() => Ok(()),
        // The next read will show it.
        Err(error) if is_hang_up(&error) => Ok(()),
        _ => bail!("it does not read what it is sent"),
    }
}
