//! The ring of a queue, as the rxe provider maps it.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, Result};

use super::abi::Mapping;
use crate::server::host::shared::{Shared, new_file};

const LOG2_ENTRY_LEN: usize = 0;
const INDEX_MASK: usize = 4;
const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const ENTRIES: usize = 384;
/// Offsets are multiples of the page size of any machine.
const OFFSET_STEP: u64 = 1 << 16;

/// The file that has a context's rings. No place in it is used twice.
pub(super) struct RingFile {
    file: Rc<OwnedFd>,
    end: u64,
}

impl RingFile {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { file: Rc::new(new_file()?), end: OFFSET_STEP })
    }

    pub(super) fn share(&self) -> Result<OwnedFd> {
        self.file.try_clone().map_err(|_| Errno::NFILE)
    }
}

/// One entry always stays empty. The side that the server plays keeps its position in `own`.
pub(super) struct Ring {
    shared: Shared,
    file: Rc<OwnedFd>,
    mapping: Mapping,
    entry_len: usize,
    mask: u32,
    own: u32,
}

impl Ring {
    /// With room for at least `entries`, which the caller has bounded.
    pub(super) fn new(
        entries: u32,
        entry_len: usize,
        rings: &mut RingFile,
    ) -> Result<(Self, Mapping)> {
        let (count, entry_len) = ((entries + 1).next_power_of_two(), entry_len.next_power_of_two());
        let len = ENTRIES + count as usize * entry_len;
        let shared = Shared::map(&rings.file, rings.end, len).map_err(|_| Errno::NOMEM)?;
        shared.word(LOG2_ENTRY_LEN).store(entry_len.ilog2(), Relaxed);
        shared.word(INDEX_MASK).store(count - 1, Relaxed);
        let mapping = Mapping { offset: rings.end, len: len as u32, padding: 0 };
        rings.end += (len as u64).next_multiple_of(OFFSET_STEP);
        Ok((
            Self { shared, file: rings.file.clone(), mapping, entry_len, mask: count - 1, own: 0 },
            mapping,
        ))
    }

    pub(super) fn capacity(&self) -> u32 {
        self.mask
    }

    fn entry(&self, index: u32) -> usize {
        ENTRIES + (index & self.mask) as usize * self.entry_len
    }

    /// For a work queue: how many entries the program has added that have not been taken.
    pub(super) fn waiting(&self) -> u32 {
        self.shared.word(PRODUCER).load(Acquire).wrapping_sub(self.own) & self.mask
    }

    pub(super) fn take(&mut self, into: &mut Vec<u8>) {
        into.resize(self.entry_len, 0);
        self.shared.read(self.entry(self.own), into);
        self.own = self.own.wrapping_add(1);
    }

    pub(super) fn discard_waiting(&mut self) {
        self.own = self.own.wrapping_add(self.waiting());
    }

    /// Gives the program back the entries that have been taken, but for as many as are still at work.
    pub(super) fn release(&self, at_work: usize) {
        self.shared
            .word(CONSUMER)
            .store(self.own.wrapping_sub(at_work as u32) & self.mask, Release);
    }

    /// For a completion queue: how many entries the program has not polled.
    pub(super) fn unpolled(&self) -> u32 {
        self.own.wrapping_sub(self.shared.word(CONSUMER).load(Acquire)) & self.mask
    }

    /// Says whether there was room.
    pub(super) fn push(&mut self, entry: &[u8]) -> bool {
        let has_room = self.unpolled() < self.capacity();
        if has_room {
            self.shared.write(self.entry(self.own), entry);
            self.own = self.own.wrapping_add(1);
            self.shared.word(PRODUCER).store(self.own & self.mask, Release);
        }
        has_room
    }

    /// Copies the unpolled entries to a ring that has room for them.
    pub(super) fn move_to(&self, other: &mut Self) {
        let mut entry = vec![0; self.entry_len];
        for age in (1..=self.unpolled()).rev() {
            self.shared.read(self.entry(self.own.wrapping_sub(age)), &mut entry);
            other.push(&entry);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let len = u64::from(self.mapping.len).next_multiple_of(OFFSET_STEP);
        let _ = fallocate(
            &*self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            self.mapping.offset,
            len,
        );
    }
}
