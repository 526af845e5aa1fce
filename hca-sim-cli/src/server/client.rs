//! One connection, and the port that it may have opened.

use std::io::{ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use hca_sim::Fabric;
use mad_core::wire::Capabilities;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use slotmap::{DenseSlotMap, new_key_type};

use super::agents::Agents;
use super::channel::Channel;
use super::issm::IsSmFiles;

const MAX_REQUEST_LEN: usize = 4096;

new_key_type! { pub(super) struct ClientId; }

pub(super) type Clients = DenseSlotMap<ClientId, Client>;

pub(super) struct Client {
    socket: UnixStream,
    /// Bytes of requests that have not been handled.
    unread: Vec<u8>,
    pub(super) port: Option<OpenPort>,
}

pub(super) struct OpenPort {
    pub(super) channel: Channel,
    pub(super) agents: Agents,
}

impl OpenPort {
    /// Gives the MAD layer what the client has sent.
    pub(super) fn take_sends(&mut self, fabric: &mut Fabric, issm: &IsSmFiles) -> Result<()> {
        self.channel.fetch()?;
        // An SM opens its issm file and at once reads its PortInfo, which must have IsSM by then.
        if self.agents.receives_smps()
            && !fabric.port_info(self.agents.port()).capabilities().contains(Capabilities::IS_SM)
        {
            issm.update(fabric);
        }
        self.channel.for_each_message(|channel, header, message| {
            self.agents.send(fabric, channel, header, message)
        })
    }

    pub(super) fn deliver(&mut self, fabric: &mut Fabric) -> Result<()> {
        self.agents.deliver(fabric, &mut self.channel)?;
        self.channel.flush()
    }
}

impl Client {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, unread: Vec::new(), port: None }
    }

    /// Reads from the socket, and says whether the client is still there.
    pub(super) fn read(&mut self) -> bool {
        let mut buffer = [0; MAX_REQUEST_LEN];
        match self.socket.read(&mut buffer) {
            Ok(count) => {
                self.unread.extend(&buffer[..count]);
                count > 0
            }
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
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
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !passed.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&passed));
        }
        let sent = match rustix::net::sendmsg(
            &self.socket,
            &[IoSlice::new(line.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        ) {
            // It has gone, as the next read will show.
            Err(rustix::io::Errno::PIPE) => return Ok(()),
            sent => sent,
        };
        sent.ok()
            .filter(|&count| count == line.len())
            .map(drop)
            .context("it does not read its answers")
    }

    /// For a message.
    pub(super) fn name(&self) -> String {
        let peer = rustix::net::sockopt::socket_peercred(&self.socket);
        peer.map_or("a client".into(), |peer| format!("process {}", peer.pid))
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
