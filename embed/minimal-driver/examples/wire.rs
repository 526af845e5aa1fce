//! The driver as a host of a served fabric, on the socket of `hca-sim wire`.
//!
//! Usage: `wire FILE [GUID]`. Each host of a subnet needs a GUID of its own, in hexadecimal.

use std::error::Error;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use hca_soft::packet::MAX_LEN;
use mad_core::wire::Guid;
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};
use minimal_driver::{Device, Phy};

const LIMITS: Limits = Limits::SMALL;

/// Each packet follows its length in four big-endian bytes.
struct Wire {
    socket: UnixStream,
    /// From a thread that reads the socket, so that no poll waits for the rest of a packet.
    arrivals: Receiver<Vec<u8>>,
    /// A packet that has ended a wait, and the one that the driver is reading.
    next: Option<Vec<u8>>,
    incoming: Option<Vec<u8>>,
    outgoing: [u8; MAX_LEN],
}

fn read_packet(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let (mut len, mut packet) = ([0; 4], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u32::from_be_bytes(len).into()).read_to_end(&mut packet)?;
    Ok(packet)
}

impl Wire {
    fn connect(file: &str) -> io::Result<Self> {
        let socket = UnixStream::connect(file)?;
        let (reader, (queue, arrivals)) = (socket.try_clone()?, mpsc::sync_channel(64));
        std::thread::spawn(
            move || while read_packet(&reader).is_ok_and(|it| queue.send(it).is_ok()) {},
        );
        Ok(Self { socket, arrivals, next: None, incoming: None, outgoing: [0; MAX_LEN] })
    }

    /// Sleeps until a packet comes, as firmware would until an interrupt. `false` if none ever will.
    fn wait(&mut self, limit: Duration) -> bool {
        match self.next.take().map_or_else(|| self.arrivals.recv_timeout(limit), Ok) {
            Ok(packet) => self.next = Some(packet),
            Err(error) => return error == RecvTimeoutError::Timeout,
        }
        true
    }
}

impl Phy for Wire {
    fn is_up(&self) -> bool {
        true
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.outgoing.get_mut(..len)
    }

    fn transmit(&mut self, len: usize) -> bool {
        let framed = [&(len as u32).to_be_bytes(), &self.outgoing[..len]].concat();
        self.socket.write_all(&framed).is_ok()
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.incoming = self.next.take().or_else(|| self.arrivals.try_recv().ok());
        self.incoming.as_deref()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let file = std::env::args().nth(1).ok_or("usage: wire FILE [GUID]")?;
    let guid = std::env::args().nth(2).unwrap_or("0200000000000001".into());
    let guid = u64::from_str_radix(guid.trim_start_matches("0x"), 16)
        .map_err(|_| format!("{guid} is not a GUID of up to 16 hexadecimal digits"))?;
    let wire =
        Wire::connect(&file).map_err(|error| format!("cannot connect to {file}: {error}"))?;
    let mut device = Device::new(wire, Guid::new(guid));

    let start = std::time::Instant::now();
    let now = || Instant::ZERO + start.elapsed();
    let config = PortConfig::new(1, LIMITS).with_seed(guid);
    let mut stack = Stack::new([StackPort::new(config, [0; LIMITS.arena_len()])]);
    stack.open(now(), &mut device)?;
    let mut reported = None;
    loop {
        while stack.poll(now(), &mut device, 16) != 0 {}
        for port in stack.ports() {
            let (state, lid) = (port.attributes().state(), port.attributes().lid());
            if reported.replace(state) != Some(state) {
                println!("the port is {state}, with LID {lid}");
            }
        }
        let limit = stack.next_deadline().map_or(Duration::MAX, |deadline| deadline.since(now()));
        if !device.phy_mut().wait(limit) {
            return Err("the wire has closed".into());
        }
    }
}
