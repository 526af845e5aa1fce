//! The sockets on which the server and a wire listen.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;

use crate::ipc;

/// A socket that only this user can reach, and that is removed when this is dropped.
#[derive(Debug)]
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    inode: u64,
}

/// Removes the socket of a server that was killed, and nothing else.
fn clear_stale(path: &Path, remedy: &str) -> Result<()> {
    let shown = path.display();
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    ensure!(found.file_type().is_socket(), "{shown} exists and is not a socket; {remedy}");
    match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).with_context(|| format!("cannot remove the stale socket {shown}"))
        }
        _ => bail!("{shown} is in use by another server; stop that, or {remedy}"),
    }
}

impl Listener {
    /// Replaces the socket of a server that was killed.
    pub fn bind(path: &Path) -> Result<Self> {
        Self::bind_or(path, "name another with --socket")
    }

    /// [`bind`](Self::bind), with what to do if the path is taken.
    pub(crate) fn bind_or(path: &Path, remedy: &str) -> Result<Self> {
        clear_stale(path, remedy)?;
        let mask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let bound = UnixListener::bind(path);
        rustix::process::umask(mask);
        let socket = bound.with_context(|| {
            format!("cannot listen at {}, which must be a short path in a directory that you can write to", path.display())
        })?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path: path.into(), inode: fs::metadata(path)?.ino() })
    }

    pub(super) fn accept(&self) -> Option<UnixStream> {
        accept(&self.socket)
    }
}

/// The next client of our own user that waits, if there is a descriptor for it.
pub(super) fn accept(socket: &UnixListener) -> Option<UnixStream> {
    let mut clients = socket.incoming().map_while(Result::ok);
    clients.find(|client| ipc::is_own_user(client) && client.set_nonblocking(true).is_ok())
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
