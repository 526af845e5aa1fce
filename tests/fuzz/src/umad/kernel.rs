//! Takes the place of three calls of libc, so that a thread can be given a sysfs and a umad file.

#![expect(unsafe_code, reason = "it defines functions of libc")]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};

const UMAD_IOCTLS: c_ulong = 0x1b;
const REGISTER_AGENT2: c_ulong = 4;

pub(super) struct Kernel {
    /// By the last part of their paths.
    pub(super) sysfs: BTreeMap<&'static str, Vec<u8>>,
    /// A folder with an entry `umad0`.
    pub(super) class: File,
    pub(super) umad: OwnedFd,
    /// The answer to the next registration.
    pub(super) agent: u32,
}

thread_local! {
    pub(super) static KERNEL: RefCell<Option<Kernel>> = const { RefCell::new(None) };
}

fn open_ours(path: &CStr) -> Option<c_int> {
    let path = path.to_str().ok().filter(|path| path.contains("/infiniband"))?;
    KERNEL.with_borrow(|kernel| {
        let kernel = kernel.as_ref()?;
        let file = match path.rsplit('/').next()? {
            "infiniband_mad" => kernel.class.as_fd().try_clone_to_owned().ok()?,
            "umad0" => kernel.umad.try_clone().ok()?,
            name => {
                let mut file = File::from(memfd_create("sysfs", MemfdFlags::CLOEXEC).ok()?);
                let text = kernel.sysfs.get(name).map_or(&[][..], Vec::as_slice);
                file.write_all(text).and_then(|()| file.rewind()).ok()?;
                file.into()
            }
        };
        Some(file.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    // SAFETY: the caller keeps the contract of `open`, which is that of `openat`.
    unsafe {
        let ours = open_ours(CStr::from_ptr(path));
        ours.unwrap_or_else(|| libc::openat64(libc::AT_FDCWD, path, flags, mode))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opendir(path: *const c_char) -> *mut libc::DIR {
    // SAFETY: the caller gives a string, and the descriptor is a new one.
    unsafe {
        match open64(path, libc::O_DIRECTORY | libc::O_CLOEXEC, 0) {
            ..0 => std::ptr::null_mut(),
            folder => libc::fdopendir(folder),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut u32) -> c_int {
    if request >> 8 & 0xff != UMAD_IOCTLS {
        // SAFETY: it is the caller's own call.
        return unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) } as c_int;
    }
    if request & 0xff == REGISTER_AGENT2 {
        let agent = KERNEL.with_borrow(|kernel| kernel.as_ref().map_or(0, |it| it.agent));
        // SAFETY: the request starts with the agent's number.
        unsafe { argument.write(agent) };
    }
    0
}
