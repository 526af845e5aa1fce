//! One connection, and the wire that it may have opened.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use slotmap::{DenseSlotMap, new_key_type};

use super::wire::Wire;
use crate::ipc;

const MAX_REQUEST_LEN: usize = 4096;

new_key_type! { pub(super) struct ClientId; }

pub(super) type Clients = DenseSlotMap<ClientId, Client>;

pub(super) struct Client {
    socket: UnixStream,
    /// Bytes of requests that have not been handled.
    unread: Vec<u8>,
    /// The last descriptor that came with them.
    pub(super) given: Option<OwnedFd>,
    pub(super) wire: Option<Wire>,
}

impl Client {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new(), given: None, wire: None }
    }

    /// Reads from the socket, and says whether the client is still there.
    pub(super) fn read(&mut self) -> bool {
        let (mut buffer, mut given) = ([0; MAX_REQUEST_LEN], Vec::new());
        match ipc::receive(&self.socket, &mut buffer, &mut given) {
            Ok(count) => {
                self.given = given.pop().or(self.given.take());
                self.unread.extend(&buffer[..count]);
                count > 0
            }
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    /// Whether its next request is of one of these kinds.
    pub(super) fn asks_for(&self, kinds: &[&str]) -> bool {
        let asked = self.unread.split(|&byte| byte == b'\t').nth(1);
        kinds.iter().any(|kind| asked == Some(kind.as_bytes()))
    }

    pub(super) fn next_request(&mut self) -> Result<Option<String>> {
        let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') else {
            ensure!(self.unread.len() < MAX_REQUEST_LEN, "its request has no end");
            return Ok(None);
        };
        let line = String::from_utf8_lossy(&self.unread[..end]).into_owned();
        self.unread.drain(..=end);
        Ok(Some(line))
    }

    /// A client waits for each answer, so a full socket means that it has stopped reading.
    pub(super) fn answer(&self, error: i32, text: &str, passed: &[OwnedFd]) -> Result<()> {
        let line = format!("{error}\t{}\n", text.replace('\n', " "));
        let passed: Vec<_> = passed.iter().map(AsFd::as_fd).collect();
        let sent = match ipc::send(&self.socket, line.as_bytes(), &passed) {
            // It has gone, as the next read will show.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            sent => sent,
        };
        sent.ok()
            .filter(|&count| count == line.len())
            .map(drop)
            .context("it does not read its answers")
    }

    /// 0 if it is in another namespace.
    pub(super) fn process(&self) -> i32 {
        let peer = rustix::net::sockopt::socket_peercred(&self.socket);
        peer.map_or(0, |peer| peer.pid.as_raw_pid())
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
