//! Memory that a program also maps.
//!
//! The program can write anything to it at any time. So users keep their own positions, check the
//! program's, and copy bytes out before they look at them.

#![expect(unsafe_code, reason = "another process also maps the memory")]

use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

/// A file for a program to map.
pub(super) fn new_file() -> Result<OwnedFd> {
    let file = fs::memfd_create("hca-sim rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Were the program to shorten it, our next access would raise SIGBUS.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map(|()| file)
}

pub(super) struct Shared {
    start: NonNull<u8>,
    len: usize,
}

impl Shared {
    /// Maps a part of a file from [`new_file`].
    pub(super) fn map(file: &OwnedFd, offset: u64, len: usize) -> Result<Self> {
        let end = offset + len as u64;
        if (fs::fstat(file)?.st_size as u64) < end {
            fs::ftruncate(file, end)?;
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    fn at(&self, offset: usize, len: usize, alignment: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset && offset.is_multiple_of(alignment));
        self.start.as_ptr().wrapping_add(offset)
    }

    pub(super) fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: it is aligned and within the mapping, which lasts until `drop`.
        unsafe { AtomicU32::from_ptr(self.at(offset, 4, 4).cast()) }
    }

    pub(super) fn double_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: as for `word`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8, 8).cast()) }
    }

    pub(super) fn read(&self, offset: usize, into: &mut [u8]) {
        let from = self.at(offset, into.len(), 1);
        // SAFETY: it is within the mapping. A program that writes meanwhile garbles only its own data.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
    }

    pub(super) fn write(&self, offset: usize, from: &[u8]) {
        // SAFETY: it is within the mapping, to whose plain bytes no reference exists.
        unsafe {
            ptr::copy_nonoverlapping(from.as_ptr(), self.at(offset, from.len(), 1), from.len());
        };
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
