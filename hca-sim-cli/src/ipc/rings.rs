//! The server's end of the two byte rings that it shares with a client.
//!
//! The client can write anything to them at any time. So the server keeps its own positions,
//! checks the client's, and copies bytes out before it looks at them.

#![expect(unsafe_code, reason = "the rings are memory that another process also maps")]

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// Why a client is dropped.
pub(crate) const NO_MEMORY: &str = "the server has no memory for its message";

const RING_LEN: usize = 128 * 1024;
/// The bit of `written` by which a reader asks for the doorbell. Sharing the word makes its last
/// check for data and its request one atomic step.
const ARMED: u64 = 1;

/// Each word has its own cache line.
#[repr(C, align(128))]
struct Word(AtomicU64);

/// `struct ring` of `umad/internal.h`.
#[repr(C)]
struct Ring {
    written: Word,
    taken: Word,
    is_blocked: Word,
    bytes: UnsafeCell<[u8; RING_LEN]>,
}

#[repr(C)]
struct Shared {
    to_server: Ring,
    to_client: Ring,
}

pub(crate) struct Rings {
    shared: NonNull<Shared>,
    taken: u64,
    written: u64,
    published: u64,
}

/// The one or two runs that `length` bytes from `position` occupy, as start and length.
fn runs(position: u64, length: usize) -> [(usize, usize); 2] {
    assert!(length <= RING_LEN);
    let start = (position % RING_LEN as u64) as usize;
    let first = length.min(RING_LEN - start);
    [(start, first), (0, length - first)]
}

impl Rings {
    /// Empty rings, and the file for the client to map.
    pub(crate) fn new() -> io::Result<(Self, OwnedFd)> {
        let file =
            fs::memfd_create("hca-sim rings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size_of::<Shared>() as u64)?;
        // Were the client to shorten it, our next access would raise SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces nothing.
        let address = unsafe {
            mm::mmap(ptr::null_mut(), size_of::<Shared>(), access, MapFlags::SHARED, &file, 0)
        }?;
        let shared = NonNull::new(address.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let rings = Self { shared, taken: 0, written: 0, published: 0 };
        rings.shared().to_client.written.0.store(ARMED, SeqCst);
        Ok((rings, file))
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, cannot shrink and lasts until `drop`. Any bytes are
        // a valid `Shared`, and every field allows change behind a shared reference.
        unsafe { self.shared.as_ref() }
    }

    pub(crate) fn has_input(&self) -> bool {
        self.shared().to_server.written.0.load(SeqCst) >> 1 != self.taken
    }

    /// Asks for the doorbell at the client's next write. False if there is input already.
    pub(crate) fn arm(&self) -> bool {
        let empty = self.taken << 1;
        let written = &self.shared().to_server.written.0;
        let (Ok(found) | Err(found)) =
            written.compare_exchange(empty, empty | ARMED, SeqCst, SeqCst);
        found & !ARMED == empty
    }

    /// Appends all that the client has written.
    pub(crate) fn read(&mut self, into: &mut Vec<u8>) -> Result<()> {
        let ring = &self.shared().to_server;
        let unread = (ring.written.0.load(SeqCst) >> 1).wrapping_sub(self.taken);
        ensure!(unread <= RING_LEN as u64, "it damaged its ring");
        for (start, length) in runs(self.taken, unread as usize) {
            into.try_reserve(length).context(NO_MEMORY)?;
            // SAFETY: `runs` stays within the ring, and the copy fills room that was just reserved.
            // A client that writes meanwhile only garbles its own message.
            unsafe {
                let source = ring.bytes.get().cast::<u8>().add(start);
                ptr::copy_nonoverlapping(source, into.as_mut_ptr().add(into.len()), length);
                into.set_len(into.len() + length);
            };
        }
        ring.taken.0.store(self.taken + unread, SeqCst);
        self.taken += unread;
        Ok(())
    }

    /// How much can be written now.
    pub(crate) fn room(&self) -> usize {
        let unread = self.written.wrapping_sub(self.shared().to_client.taken.0.load(SeqCst));
        (RING_LEN as u64).saturating_sub(unread) as usize
    }

    /// Writes bytes for which there is [`room`](Self::room).
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        let ring = self.shared().to_client.bytes.get().cast::<u8>();
        let mut rest = bytes;
        for (start, length) in runs(self.written, bytes.len()) {
            let (run, after) = rest.split_at(length);
            // SAFETY: `runs` stays within the ring, to whose bytes no reference exists.
            unsafe { ptr::copy_nonoverlapping(run.as_ptr(), ring.add(start), length) };
            rest = after;
        }
        self.written += bytes.len() as u64;
    }

    /// Shows the client what has been written, and says whether it wants the doorbell.
    pub(crate) fn publish(&mut self) -> bool {
        std::mem::replace(&mut self.published, self.written) != self.written
            && self.shared().to_client.written.0.swap(self.written << 1, SeqCst) & ARMED != 0
    }

    /// Asks for the doorbell when the client next makes room.
    pub(crate) fn await_room(&self) {
        self.shared().to_client.is_blocked.0.store(1, SeqCst);
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.shared.as_ptr().cast(), size_of::<Shared>()) };
    }
}
