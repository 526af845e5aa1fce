//! A simulated Ethernet, for tests of RoCE nodes and of anything else on `smoltcp` devices.
//!
//! It has no clock of its own: each NIC is told the time when it is used.
//!
//! ```
//! use hca_sim::ethernet::Lan;
//! use hca_sim::{Aim, Fault};
//! use hca_soft::ethernet::Ethernet;
//!
//! let lan = Lan::new(1);
//! lan.inject(Fault::Drop, Aim::rate(0.02));
//! let mac = [2, 0, 0, 0, 0, 1];
//! let link = Ethernet::new(lan.nic(mac, 1500), mac);
//! ```

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use hca_soft::ethernet::smoltcp::phy::{self, Device, DeviceCapabilities};
use hca_soft::ethernet::smoltcp::time::Instant as Timestamp;
use mad_core::Instant;
use pcap_file::DataLink;
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::capture::Capture;
use crate::fault::{Aim, Fault, Faults, Site};

const LATENCY: Duration = Duration::from_micros(5);
/// A frame that is reordered is overtaken by those of this time (policy).
const REORDERING: Duration = Duration::from_micros(100);
/// The frames that wait for one NIC. Later ones are lost (policy).
const QUEUE_LEN: usize = 4096;
const HEADER_LEN: usize = 14;
const ADDRESSES_LEN: usize = 12;
const ARP: [u8; 2] = [0x08, 0x06];
const TAG_LEN: usize = 4;

/// One switch and its cables. Clones share it.
#[derive(Clone)]
pub struct Lan(Rc<RefCell<Switch>>);

struct Switch {
    ports: Vec<Port>,
    faults: Faults,
    random: SplitMix64,
    capture: Option<Capture>,
    frames: u64,
}

struct Port {
    mac: [u8; 6],
    mtu: usize,
    /// By when they arrive, and then by their order.
    queue: BTreeMap<(Instant, u64), Vec<u8>>,
}

impl Lan {
    /// A switch with no NICs. The seed decides the faults that have a rate.
    pub fn new(seed: u64) -> Self {
        let (faults, random) = (Faults::default(), SplitMix64::seed_from_u64(seed));
        Self(Rc::new(Switch { ports: Vec::new(), faults, random, capture: None, frames: 0 }.into()))
    }

    /// Plugs in a NIC that takes IP packets of up to `mtu` bytes, on any VLAN. It gets the frames for
    /// its address and all multicasts.
    pub fn nic(&self, mac: [u8; 6], mtu: usize) -> Nic {
        let ports = &mut self.0.borrow_mut().ports;
        ports.push(Port { mac, mtu, queue: BTreeMap::new() });
        Nic { lan: self.clone(), port: ports.len() - 1 }
    }

    /// Has a fault strike frames, whoever sends them.
    ///
    /// # Panics
    ///
    /// If the fault is not `Drop`, `Delay`, `Duplicate`, `Reorder` or `Corrupt`. A corrupt frame
    /// arrives, unless the damage is to ARP or a MAC address, which only the FCS guards. An aim
    /// that matches packets hits nothing here.
    #[track_caller]
    pub fn inject(&self, fault: Fault, aim: Aim) {
        use Fault::{Corrupt, Delay, Drop, Duplicate, Reorder};
        let is_of_frames = matches!(fault, Drop | Delay(_) | Duplicate | Reorder | Corrupt);
        assert!(is_of_frames, "{fault:?} cannot strike an Ethernet frame");
        self.0.borrow_mut().faults.add(None, fault, aim);
    }

    /// How many faults have struck.
    pub fn faults_struck(&self) -> u64 {
        self.0.borrow().faults.struck
    }

    /// When the next frame reaches a NIC. It is in the past while one has not been taken.
    pub fn next_deadline(&self) -> Option<Instant> {
        let switch = self.0.borrow();
        switch.ports.iter().filter_map(|port| Some(port.queue.first_key_value()?.0.0)).min()
    }

    /// Writes each frame from now on, as it was sent, in pcap's format.
    pub fn start_capture(&self, output: impl io::Write + 'static) {
        self.0.borrow_mut().capture = Some(Capture::start(Box::new(output), DataLink::ETHERNET));
    }

    /// Ends the capture.
    ///
    /// # Errors
    ///
    /// The first that writing it met.
    pub fn finish_capture(&self) -> io::Result<()> {
        self.0.borrow_mut().capture.take().map_or(Ok(()), Capture::finish)
    }
}

impl fmt::Debug for Lan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lan").finish_non_exhaustive()
    }
}

impl Switch {
    fn forward(&mut self, now: Instant, from: usize, mut frame: Vec<u8>) {
        let Some(&destination) = frame.first_chunk::<6>() else { return };
        if let Some(capture) = &mut self.capture {
            capture.write(now, frame.clone());
        }
        let (mut at, mut copies) = (now + LATENCY, 1);
        match self.faults.strike(0, Site::Departure, None, &mut self.random) {
            Some(Fault::Drop) => copies = 0,
            Some(Fault::Duplicate) => copies = 2,
            Some(Fault::Delay(delay)) => at += delay,
            Some(Fault::Reorder) => at += REORDERING,
            Some(_) => {
                let bit = (self.random.next_u64() % (frame.len() as u64 * 8)) as usize;
                let is_arp = |at| frame.get(at..at + 2) == Some(&ARP[..]);
                let has_only_the_fcs = bit / 8 < ADDRESSES_LEN
                    || is_arp(ADDRESSES_LEN)
                    || is_arp(ADDRESSES_LEN + TAG_LEN);
                copies = usize::from(!has_only_the_fcs);
                frame[bit / 8] ^= 1 << (bit % 8);
            }
            None => {}
        }
        for (number, port) in self.ports.iter_mut().enumerate() {
            let is_for_port = destination == port.mac || destination[0] & 1 != 0;
            if number != from && is_for_port && frame.len() <= port.mtu + HEADER_LEN + TAG_LEN {
                for _ in 0..copies.min(QUEUE_LEN - port.queue.len()) {
                    self.frames += 1;
                    port.queue.insert((at, self.frames), frame.clone());
                }
            }
        }
    }
}

/// A device on a [`Lan`]. Dropping it pulls its cable.
#[derive(Debug)]
pub struct Nic {
    lan: Lan,
    port: usize,
}

impl Drop for Nic {
    fn drop(&mut self) {
        // No frame is so short that it would fit.
        let port = &mut self.lan.0.borrow_mut().ports[self.port];
        (port.mtu, port.queue) = (0, BTreeMap::new());
    }
}

fn instant(timestamp: Timestamp) -> Instant {
    Instant::ZERO + Duration::from_micros(timestamp.total_micros().max(0) as u64)
}

impl Device for Nic {
    type RxToken<'a> = RxToken;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, timestamp: Timestamp) -> Option<(RxToken, TxToken<'_>)> {
        let (now, mut switch) = (instant(timestamp), self.lan.0.borrow_mut());
        let oldest = switch.ports[self.port].queue.first_entry();
        let frame = oldest.filter(|oldest| oldest.key().0 <= now)?.remove();
        Some((RxToken(frame), TxToken(self, now)))
    }

    fn transmit(&mut self, timestamp: Timestamp) -> Option<TxToken<'_>> {
        Some(TxToken(self, instant(timestamp)))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = self.lan.0.borrow().ports[self.port].mtu + HEADER_LEN;
        capabilities
    }
}

/// A frame that has reached a [`Nic`].
#[derive(Debug)]
pub struct RxToken(Vec<u8>);

impl phy::RxToken for RxToken {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(&self.0)
    }
}

/// The right to send one frame from a [`Nic`].
#[derive(Debug)]
pub struct TxToken<'a>(&'a Nic, Instant);

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        // Not zeros, as a real ring has what was last in it.
        let mut frame = vec![0xa5; len];
        let result = build(&mut frame);
        self.0.lan.0.borrow_mut().forward(self.1, self.0.port, frame);
        result
    }
}
