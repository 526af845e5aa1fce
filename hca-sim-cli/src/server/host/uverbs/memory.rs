//! A program's memory, reached through the `/proc/self/mem` that it has handed over.
//!
//! A system call for each packet would cost more than the transport does. So while the fabric runs,
//! writes that follow each other are joined, and a run of reads is served from one larger read. Both
//! end with [`Process::flush`], before any program can hear of the work or post more.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use hca_sim::ForeignMemory;

/// Policy: it stays in the processor's cache.
const RUN_LEN: usize = 64 * 1024;
/// A shorter read is not a whole packet of a long message.
const MIN_PACKET_LEN: usize = 256;

/// Bytes at an address.
#[derive(Default)]
struct Run {
    address: u64,
    bytes: Vec<u8>,
}

impl Run {
    fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    fn overlaps(&self, address: u64, len: usize) -> bool {
        address < self.end() && self.address < address + len as u64
    }
}

#[derive(Default)]
struct Runs {
    unwritten: Run,
    /// Whether the region of those bytes still has its memory.
    target: Option<Rc<Cell<bool>>>,
    read: Run,
    /// Where the last read ended.
    next_read: u64,
}

pub(super) struct Process {
    file: File,
    runs: RefCell<Runs>,
}

impl Process {
    pub(super) fn new(file: File) -> Self {
        Self { file, runs: RefCell::default() }
    }

    pub(super) fn flush(&self) {
        let runs = &mut *self.runs.borrow_mut();
        self.write_out(runs);
        runs.read.bytes.clear();
    }

    fn write_out(&self, runs: &mut Runs) {
        let (Some(target), run) = (runs.target.take(), &mut runs.unwritten) else { return };
        // Programs wait for a message by watching its last byte, and one copy has no order.
        let (most, last) =
            run.bytes.split_at(if run.bytes.len() > 8 { run.bytes.len() - 1 } else { 0 });
        let written = self.file.write_all_at(most, run.address);
        let written =
            written.and_then(|()| self.file.write_all_at(last, run.address + most.len() as u64));
        // A process that is ending takes no bytes, a moment before its QPs go.
        if written.is_err_and(|error| error.kind() != ErrorKind::WriteZero) {
            target.set(false);
        }
        run.bytes.clear();
    }
}

/// What one region covers. The adapter checks every access against its bounds and its rights.
pub(super) struct Registered {
    process: Option<Rc<Process>>,
    start: u64,
    len: u64,
    is_present: Rc<Cell<bool>>,
}

impl Registered {
    /// With no process, every access fails.
    pub(super) fn new(process: Option<Rc<Process>>, start: u64, len: u64) -> Self {
        Self { is_present: Rc::new(Cell::new(process.is_some())), process, start, len }
    }

    pub(super) fn revoke(&self) {
        self.is_present.set(false);
    }

    fn process(&self) -> Option<&Process> {
        self.process.as_deref().filter(|_| self.is_present())
    }
}

impl ForeignMemory for Registered {
    fn is_present(&self) -> bool {
        self.is_present.get()
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> bool {
        let Some(process) = self.process() else { return false };
        let (runs, address) = (&mut *process.runs.borrow_mut(), self.start + offset);
        let end = address + into.len() as u64;
        let follows = std::mem::replace(&mut runs.next_read, end) == address;
        if address < runs.read.address || end > runs.read.end() {
            let ahead = if follows && into.len() >= MIN_PACKET_LEN { RUN_LEN } else { 0 };
            let len = (self.len - offset).min(ahead as u64).max(into.len() as u64) as usize;
            if runs.unwritten.overlaps(address, len) {
                process.write_out(runs);
            }
            runs.read.address = address;
            runs.read.bytes.resize(len, 0);
            let count = process.file.read_at(&mut runs.read.bytes, address).unwrap_or(0);
            runs.read.bytes.truncate(count);
        }
        let bytes =
            runs.read.bytes.get((address - runs.read.address) as usize..).unwrap_or_default();
        bytes.get(..into.len()).map(|bytes| into.copy_from_slice(bytes)).is_some()
    }

    fn write(&self, offset: u64, from: &[u8]) -> bool {
        let Some(process) = self.process() else { return false };
        let (runs, address) = (&mut *process.runs.borrow_mut(), self.start + offset);
        if runs.read.overlaps(address, from.len()) {
            runs.read.bytes.clear();
        }
        let is_same = runs.target.as_ref().is_some_and(|it| Rc::ptr_eq(it, &self.is_present));
        if !is_same || address != runs.unwritten.end() || runs.unwritten.bytes.len() >= RUN_LEN {
            process.write_out(runs);
            (runs.unwritten.address, runs.target) = (address, Some(self.is_present.clone()));
        }
        runs.unwritten.bytes.extend_from_slice(from);
        // A short write is tried at once, so that memory that has gone fails the request itself.
        if runs.unwritten.bytes.len() < MIN_PACKET_LEN {
            process.write_out(runs);
        }
        self.is_present()
    }
}
