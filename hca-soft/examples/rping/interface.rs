//! A network interface of this host, as a TAP device or through a packet socket.
//!
//! smoltcp only opens it, since smoltcp's own reads and writes panic once it is down.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use getifaddrs::{InterfaceFlags, getifaddrs};
use hca_soft::ethernet::smoltcp::phy::{self, Device, DeviceCapabilities, Medium, TunTapInterface};
use hca_soft::ethernet::smoltcp::time::Instant;

/// A NIC on which a program can sleep.
pub(crate) trait Nic: Device {
    /// Sleeps until a frame comes, or for this long. It fails if the NIC has.
    fn wait(&self, pause: Option<Duration>) -> Result<()>;
}

pub(crate) struct Interface {
    name: String,
    file: File,
    capabilities: DeviceCapabilities,
    failure: Option<io::Error>,
}

impl Interface {
    pub(crate) fn tap(name: &str) -> Result<Self> {
        let advice = format!("run `ip tuntap add {name} mode tap && ip link set {name} up`");
        Self::open(name, "a TAP device", TunTapInterface::new, &advice)
    }

    /// `if_absent` says how to come by the interface.
    pub(crate) fn open<D: Device + AsRawFd>(
        name: &str,
        kind: &str,
        open: fn(&str, Medium) -> io::Result<D>,
        if_absent: &str,
    ) -> Result<Self> {
        let mut interfaces = getifaddrs().context("cannot list the network interfaces")?;
        let Some(interface) = interfaces.find(|interface| interface.name == name) else {
            bail!("there is no interface {name}; {if_absent}");
        };
        let is_up = interface.flags.contains(InterfaceFlags::UP);
        ensure!(is_up, "{name} is down; run `ip link set {name} up`");
        let device = open(name, Medium::Ethernet)
            .with_context(|| format!("cannot open {name} as {kind}"))?;
        #[expect(unsafe_code, reason = "smoltcp gives only a raw descriptor")]
        // SAFETY: `device` keeps the descriptor open until it has been copied.
        let descriptor = unsafe { BorrowedFd::borrow_raw(device.as_raw_fd()) };
        let (file, capabilities) = (descriptor.try_clone_to_owned()?.into(), device.capabilities());
        Ok(Self { name: name.into(), file, capabilities, failure: None })
    }

    fn note(&mut self, result: io::Result<usize>) -> Option<usize> {
        match result {
            Ok(len) => return Some(len),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => self.failure = Some(error),
        }
        None
    }
}

impl Nic for Interface {
    fn wait(&self, pause: Option<Duration>) -> Result<()> {
        if let Some(failure) = &self.failure {
            bail!("{} is down or has gone: {failure}", self.name);
        }
        Ok(phy::wait(self.file.as_raw_fd(), pause.map(Into::into))?)
    }
}

impl Device for Interface {
    type RxToken<'a> = Frame;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(Frame, &mut Self)> {
        let mut frame = vec![0; self.capabilities.max_transmission_unit];
        let read = self.file.read(&mut frame);
        frame.truncate(self.note(read)?);
        Some((Frame(frame), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.capabilities.clone()
    }
}

pub(crate) struct Frame(pub(crate) Vec<u8>);

impl phy::RxToken for Frame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(&self.0)
    }
}

impl phy::TxToken for &mut Interface {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        let mut frame = vec![0; len];
        let result = build(&mut frame);
        let written = self.file.write(&frame);
        self.note(written);
        result
    }
}
