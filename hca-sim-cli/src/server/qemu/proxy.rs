//! The messages of QEMU's PCI proxy, which are in the host's byte order.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::memory::Region;
use super::socket::count_read;
use crate::ipc::{self, MAX_DESCRIPTORS};

const SYNC_MEMORY: u32 = 0;
const RETURN: u32 = 1;
const CONFIG_WRITE: u32 = 2;
const CONFIG_READ: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const SET_IRQFD: u32 = 6;
const RESET: u32 = 7;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    command: u32,
    padding: u32,
    body_len: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct MemoryMap {
    addresses: [u64; MAX_DESCRIPTORS],
    lens: [u64; MAX_DESCRIPTORS],
    offsets: [u64; MAX_DESCRIPTORS],
}

#[derive(FromBytes)]
#[repr(C)]
struct ConfigAccess {
    offset: u32,
    value: u32,
    len: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct BarAccess {
    address: u64,
    value: u64,
    len: u32,
}

pub(super) enum Request {
    /// All of the guest's memory, in place of what there was.
    Memory(Vec<Region>),
    KvmInterrupts,
    ConfigRead {
        offset: u16,
        len: u8,
    },
    ConfigWrite {
        offset: u16,
        len: u8,
        value: u32,
    },
    Read {
        address: u64,
        len: usize,
    },
    Write {
        address: u64,
        len: usize,
        value: u64,
    },
    Reset,
}

pub(super) struct Proxy {
    pub(super) socket: UnixStream,
    /// What has come of the next message.
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Proxy {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, bytes: Vec::new(), descriptors: Vec::new() }
    }

    /// It never reads past a message's end, so that descriptors stay with their own.
    pub(super) fn next_request(&mut self) -> Result<Option<Request>> {
        let mut buffer = [0; size_of::<MemoryMap>()];
        loop {
            let missing = match Header::read_from_prefix(&self.bytes) {
                Err(_) => size_of::<Header>() - self.bytes.len(),
                Ok((Header { command, body_len, .. }, body)) => {
                    ensure!(
                        body_len <= buffer.len() as u64,
                        "it sent a message of {body_len} bytes"
                    );
                    if body.len() == body_len as usize {
                        let request = decode(command, body, std::mem::take(&mut self.descriptors));
                        self.bytes.clear();
                        return request.map(Some);
                    }
                    body_len as usize - body.len()
                }
            };
            let into = &mut buffer[..missing];
            match count_read(ipc::receive(&self.socket, into, &mut self.descriptors))? {
                0 => return Ok(None),
                count => self.bytes.extend(&into[..count]),
            }
            ensure!(self.descriptors.len() <= MAX_DESCRIPTORS, "it sent too many descriptors");
        }
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T> {
    T::read_from_prefix(body).ok().map(|(parsed, _)| parsed).context("it sent a message cut short")
}

fn decode(command: u32, body: &[u8], descriptors: Vec<OwnedFd>) -> Result<Request> {
    Ok(match command {
        SYNC_MEMORY => {
            let map: MemoryMap = parse(body)?;
            let region = |(index, file): (usize, OwnedFd)| Region {
                address: map.addresses[index],
                len: map.lens[index],
                file: file.into(),
                offset: map.offsets[index],
            };
            Request::Memory(descriptors.into_iter().enumerate().map(region).collect())
        }
        CONFIG_READ | CONFIG_WRITE => {
            let ConfigAccess { offset, value, len } = parse(body)?;
            ensure!(offset < 4096 && len <= 4, "it asked for {len} bytes of config at {offset:#x}");
            let (offset, len) = (offset as u16, len as u8);
            match command {
                CONFIG_READ => Request::ConfigRead { offset, len },
                _ => Request::ConfigWrite { offset, len, value },
            }
        }
        BAR_READ | BAR_WRITE => {
            let BarAccess { address, value, len } = parse(body)?;
            ensure!(len <= 8, "it made an access of {len} bytes");
            match command {
                BAR_READ => Request::Read { address, len: len as usize },
                _ => Request::Write { address, len: len as usize, value },
            }
        }
        SET_IRQFD => Request::KvmInterrupts,
        RESET => Request::Reset,
        _ => bail!("it sent the unknown command {command}"),
    })
}

pub(super) fn reply(value: u64) -> Vec<u8> {
    [Header { command: RETURN, padding: 0, body_len: 8 }.as_bytes(), value.as_bytes()].concat()
}
