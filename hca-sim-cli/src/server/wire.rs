//! A port on a socket. Each packet, from its LRH through its VCRC, follows its length in four
//! big-endian bytes.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, ensure};
use hca_sim::topology::PortId;
use hca_sim::{Chip, Device, Fabric};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::client::ClientId;
use super::listener::accept;
use super::poller::{Poller, Source};
use crate::output::report;

/// The most that an LRH can announce, and the VCRC.
const MAX_PACKET_LEN: usize = 2047 * 4 + 2;
/// The bytes that are read before others get a turn (policy). The fabric can carry that many
/// packets in one turn, so a flood waits in the peer's socket.
const READ_LEN: usize = 8192;
/// The bytes that are gathered for one write (policy). Further packets wait in the chip.
const WRITE_LEN: usize = 65_536;

/// The device of a host that has wires: a port's link is up while it has a peer.
struct WiredHost {
    chip: Chip,
    peers: BTreeMap<u8, Peer>,
}

impl WiredHost {
    fn new(chip: Chip, port_count: u8) -> Self {
        let mut host = Self { chip, peers: BTreeMap::new() };
        (1..=port_count).for_each(|port| host.set_peer(port, None));
        host
    }

    fn set_peer(&mut self, port: u8, peer: Option<Peer>) {
        self.chip.restart_link(port, peer.is_some());
        self.peers.remove(&port);
        self.peers.extend(peer.map(|peer| (port, peer)));
        while self.chip.receive(port).is_some() {}
    }
}

impl Device for WiredHost {
    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    fn run(&mut self) -> bool {
        self.peers.iter_mut().for_each(|(&port, peer)| peer.write(&mut self.chip, port));
        false
    }
}

struct Peer {
    socket: UnixStream,
    /// The same socket, which the poller watches for room.
    writer: UnixStream,
    /// The start of a packet.
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Peer {
    fn new(socket: UnixStream, poller: &Poller, owner: ClientId) -> io::Result<Self> {
        let writer = socket.try_clone()?;
        poller.watch(&socket, Source::WirePeer(owner))?;
        poller.watch_for_room(&writer, Source::WirePeer(owner))?;
        Ok(Self { socket, writer, input: Vec::new(), output: Vec::new() })
    }

    /// Sends on what the peer has written, and says whether it is still there.
    fn read(&mut self, chip: &mut Chip, port: u8) -> Result<bool> {
        let mut buffer = [0; READ_LEN];
        match self.socket.read(&mut buffer) {
            Ok(count @ 1..) => self.input.extend(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return Ok(false),
        }
        let mut rest = &self.input[..];
        while let Some((len, after)) = rest.split_first_chunk() {
            let len = u32::from_be_bytes(*len) as usize;
            // There is no telling where the next packet starts.
            ensure!(
                len <= MAX_PACKET_LEN,
                "it announced a packet of {len} bytes; a length is four big-endian bytes, and at \
                 most {MAX_PACKET_LEN}"
            );
            let Some((packet, after)) = after.split_at_checked(len) else { break };
            chip.transmit(port, packet);
            rest = after;
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(true)
    }

    /// Writes what has come for the peer, as far as its socket has room.
    fn write(&mut self, chip: &mut Chip, port: u8) {
        loop {
            while self.output.len() < WRITE_LEN
                && let Some(packet) = chip.receive(port)
            {
                self.output.extend((packet.as_bytes().len() as u32).to_be_bytes());
                self.output.extend(packet.as_bytes());
            }
            if self.output.is_empty() {
                return;
            }
            match rustix::net::send(&self.writer, &self.output, SendFlags::NOSIGNAL) {
                Ok(count) => drop(self.output.drain(..count)),
                Err(Errno::AGAIN) => return,
                // If it has gone, the next read will show it.
                Err(_) => self.output.clear(),
            }
        }
    }
}

/// The socket on which a port waits for its peer.
pub(super) struct Wire {
    pub(super) port: PortId,
    listener: UnixListener,
    owner: ClientId,
}

impl Wire {
    /// Takes the node's device away, unless a wire has already.
    pub(super) fn new(
        fabric: &mut Fabric,
        poller: &Poller,
        port: PortId,
        listener: UnixListener,
        owner: ClientId,
    ) -> Result<Self> {
        let port_count = fabric.topology().nodes()[port.node()].port_count();
        listener.set_nonblocking(true)?;
        poller.watch(&listener, Source::WireListener(owner))?;
        if fabric.device::<WiredHost>(port).is_none() {
            fabric.plug(port, move |chip| WiredHost::new(chip, port_count))?;
        }
        Ok(Self { port, listener, owner })
    }

    pub(super) fn name(&self, fabric: &Fabric) -> String {
        let node = fabric.topology().nodes()[self.port.node()].description();
        format!("port {} of \"{node}\"", self.port.number())
    }

    pub(super) fn accept(&self, fabric: &mut Fabric, poller: &Poller) {
        while let Some(socket) = accept(&self.listener) {
            if let Err(error) = self.attach(fabric, poller, socket) {
                report(format_args!("hca-sim: refused a peer on {}: {error}", self.name(fabric)));
            }
        }
    }

    fn attach(&self, fabric: &mut Fabric, poller: &Poller, socket: UnixStream) -> Result<()> {
        let host: &mut WiredHost = fabric.device_mut(self.port).context("the node is off")?;
        // The last peer may have gone a moment ago, and left packets to read.
        let last = host.peers.get(&self.port.number());
        ensure!(last.is_none_or(|peer| has_hung_up(&peer.socket)), "it has one already");
        host.set_peer(self.port.number(), Some(Peer::new(socket, poller, self.owner)?));
        Ok(())
    }

    /// Reads from the peer. The device runs next, and writes to it.
    pub(super) fn serve(&self, fabric: &mut Fabric) {
        let Some(WiredHost { chip, peers }) = fabric.device_mut(self.port) else { return };
        let port = self.port.number();
        let outcome = peers.get_mut(&port).map_or(Ok(true), |peer| peer.read(chip, port));
        if let Err(error) = &outcome {
            report(format_args!("hca-sim: dropped the peer on {}: {error}", self.name(fabric)));
        }
        if !outcome.unwrap_or(false) {
            self.hang_up(fabric);
        }
    }

    pub(super) fn hang_up(&self, fabric: &mut Fabric) {
        if let Some(host) = fabric.device_mut::<WiredHost>(self.port) {
            host.set_peer(self.port.number(), None);
        }
    }
}

fn has_hung_up(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(1)
}
