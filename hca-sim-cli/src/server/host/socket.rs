//! The socket that stands for an open device, and the system calls that come through it.
//!
//! A call is one packet: an operation and an argument of 8 bytes each, and then the program's bytes.
//! It brings a socket for its answer, and perhaps another descriptor. An answer is an error number and
//! an address of 8 bytes each, bytes for that address, and perhaps a descriptor. In the other
//! direction the socket carries only a byte that makes the device readable.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ipc;

const MAX_CALL_LEN: usize = 16 + 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    /// Has no answer.
    Doorbell,
    Flush,
    Write,
    /// The argument is the number of the request.
    Ioctl,
    /// The answer is the file that has the device's rings.
    Map,
    SendLong,
    TakeLong,
}

pub(super) struct Call {
    pub(super) operation: Operation,
    pub(super) argument: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) given: Option<OwnedFd>,
    caller: Option<OwnedFd>,
}

#[derive(Default)]
pub(super) struct Answer {
    pub(super) error: Option<Errno>,
    pub(super) address: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) descriptor: Option<OwnedFd>,
}

impl Answer {
    pub(super) fn with(value: &(impl IntoBytes + Immutable)) -> Self {
        Self { bytes: value.as_bytes().into(), ..Self::default() }
    }
}

impl From<OwnedFd> for Answer {
    fn from(descriptor: OwnedFd) -> Self {
        Self { descriptor: Some(descriptor), ..Self::default() }
    }
}

impl Call {
    pub(super) fn answer(self, outcome: Result<Answer, Errno>) {
        let Some(caller) = self.caller else { return };
        let answer =
            outcome.unwrap_or_else(|error| Answer { error: Some(error), ..Answer::default() });
        let header = [answer.error.map_or(0, Errno::raw_os_error) as u64, answer.address];
        let passed: Vec<_> = answer.descriptor.iter().map(AsFd::as_fd).collect();
        // A caller that has died is noticed when its device closes.
        let _ = ipc::send(&caller, &[header.as_bytes(), &answer.bytes].concat(), &passed);
    }
}

pub(super) enum Input {
    None,
    Call(Call),
    Closed,
}

pub(super) struct DeviceSocket(OwnedFd);

impl DeviceSocket {
    /// Also gives the program's end, whose name has the device's kind and minor number.
    pub(super) fn new(kind: char, minor: usize) -> Result<(Self, OwnedFd), Errno> {
        let (own, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        rustix::io::ioctl_fionbio(&own, true)?;
        let name = format!("hca-sim:{kind}{minor}:{}", rustix::fs::fstat(&theirs)?.st_ino);
        net::bind(&theirs, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok((Self(own), theirs))
    }

    pub(super) fn make_readable(&self) {
        let _ = net::send(&self.0, &[0], SendFlags::NOSIGNAL);
    }

    pub(super) fn receive(&self) -> Result<Input> {
        let (mut packet, mut passed) = ([0; MAX_CALL_LEN], Vec::new());
        let len = match ipc::receive(&self.0, &mut packet, &mut passed) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Input::None),
            // This comes before the calls that the program made before it closed the device.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return self.receive(),
            Ok(0) | Err(_) => return Ok(Input::Closed),
            Ok(len) => len,
        };
        let ([operation, argument], bytes) =
            <[u64; 2]>::read_from_prefix(&packet[..len]).ok().context(BYPASSED)?;
        let operation = match operation {
            0 => Operation::Doorbell,
            1 => Operation::Flush,
            2 => Operation::Write,
            3 => Operation::Ioctl,
            4 => Operation::Map,
            5 => Operation::SendLong,
            6 => Operation::TakeLong,
            _ => bail!(BYPASSED),
        };
        let mut passed = passed.into_iter();
        let (caller, given) = (passed.next(), passed.next());
        // With no room for its descriptors, the call is not made, and the caller sees its socket close.
        let operation = if caller.is_some() { operation } else { Operation::Doorbell };
        Ok(Input::Call(Call { operation, argument, bytes: bytes.into(), given, caller }))
    }
}

const BYPASSED: &str = "it wrote to a device in a way that bypasses the preloaded library";

impl AsFd for DeviceSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
