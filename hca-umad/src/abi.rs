//! The structures and calls of `rdma/ib_user_mad.h`.
//!
//! Every call goes through libc, where a simulated host can take it.

#![expect(unsafe_code, reason = "std has neither ioctl nor poll")]

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use mad_core::wire::Mad;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: u32 = 0x1b;
const UNREGISTER_AGENT: libc::Ioctl = libc::_IOW::<u32>(MAGIC, 2);
const REGISTER_AGENT2: libc::Ioctl = libc::_IOWR::<RegisterRequest>(MAGIC, 4);
/// The kernel passes RMPP's packets as they are.
pub(crate) const USER_RMPP: u32 = 1;

/// `ib_user_mad_hdr`
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub agent: u32,
    pub status: u32,
    pub timeout_ms: u32,
    pub retries: u32,
    pub length: u32,
    pub qpn: U32,
    pub qkey: U32,
    pub lid: U16,
    pub service_level: u8,
    pub path_bits: u8,
    pub has_grh: u8,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
    pub flow_label: U32,
    pub pkey_index: u16,
    pub reserved: [u8; 6],
}

/// What one `read` or `write` moves.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Packet {
    pub header: Header,
    pub mad: [u8; Mad::LEN],
}

/// `ib_user_mad_reg_req2`
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct RegisterRequest {
    pub agent: u32,
    pub qpn: u32,
    pub class: u8,
    pub class_version: u8,
    pub reserved: u16,
    pub flags: u32,
    pub methods: [u64; 2],
    pub oui: u32,
    pub rmpp_version: u8,
    pub padding: [u8; 3],
}

const _: () = assert!(size_of::<Header>() == 64 && size_of::<RegisterRequest>() == 40);

pub(crate) fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Gives the agent's number. It also selects the header that has a P_Key index.
pub(crate) fn register(file: &File, mut request: RegisterRequest) -> io::Result<u32> {
    // SAFETY: the call reads and writes one `ib_user_mad_reg_req2`, whose layout this has.
    check(unsafe { libc::ioctl(file.as_raw_fd(), REGISTER_AGENT2, &raw mut request) })?;
    Ok(request.agent)
}

pub(crate) fn unregister(file: &File, agent: u32) -> io::Result<()> {
    // SAFETY: the call reads one `u32`.
    check(unsafe { libc::ioctl(file.as_raw_fd(), UNREGISTER_AGENT, &raw const agent) }).map(drop)
}

/// Waits until a `read` has something to say. A signal ends the wait.
pub(crate) fn await_readable(file: &File, limit: Duration) {
    let mut entry = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let millis = limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the call reads and writes one entry.
    unsafe { libc::poll(&raw mut entry, 1, millis) };
}
