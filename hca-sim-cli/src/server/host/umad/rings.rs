//! The server's end of the two rings of an open port. `preload/umad.c` has the other.
//!
//! A slot holds a header and a MAD. A position counts in steps of two, which leaves its lowest bit
//! for a flag; sharing the word makes a test for data and a change of the flag one atomic step.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Result, ensure};
use mad_core::wire::Mad;

use super::header::Header;
use crate::server::host::shared::{Shared, new_file};

pub(super) const SLOT_LEN: usize = Header::LEN + Mad::LEN;
const SLOTS: u32 = 256;
const STEP: u32 = 2;

/// The program's position in the ring to the server.
const SENT: usize = 0;
/// In that: the server sleeps, and wants the doorbell at the next send.
const ARMED: u32 = 1;
/// The server's position in the same ring.
const POSTED: usize = 128;
/// The server's position in the other ring in the high half, and the program's in the low.
const RECEIVED: usize = 256;
/// In that: the descriptor has been made readable. The reader that empties the ring undoes it.
const RUNG: u64 = 1;
/// The program watches the ring, and is not asleep on the descriptor.
const IS_WATCHED: usize = 384;
/// The server wants the doorbell when the program makes room.
const IS_BLOCKED: usize = 388;
/// Masks of the agents and of those that have RMPP, and whether headers have a P_Key index.
const SETTINGS: usize = 512;
const TO_SERVER: usize = 1024;
const TO_CLIENT: usize = TO_SERVER + SLOTS as usize * SLOT_LEN;

pub(super) struct Rings {
    shared: Shared,
    posted: u32,
    written: u32,
    published: u32,
    /// What the program had read when that was last looked at.
    read: u32,
}

fn slot(ring: usize, position: u32) -> usize {
    ring + (position / STEP % SLOTS) as usize * SLOT_LEN
}

impl Rings {
    /// Empty rings, and the file for the program to map.
    pub(super) fn new() -> rustix::io::Result<(Self, OwnedFd)> {
        let file = new_file()?;
        let shared = Shared::map(&file, 0, TO_CLIENT + SLOTS as usize * SLOT_LEN)?;
        shared.word(SENT).store(ARMED, SeqCst);
        Ok((Self { shared, posted: 0, written: 0, published: 0, read: 0 }, file))
    }

    pub(super) fn show(&self, settings: [u32; 3]) {
        for (index, word) in settings.into_iter().enumerate() {
            self.shared.word(SETTINGS + 4 * index).store(word, SeqCst);
        }
    }

    pub(super) fn has_input(&self) -> bool {
        self.shared.word(SENT).load(SeqCst) & !ARMED != self.posted
    }

    /// Asks for the doorbell at the program's next send. False if there is input already.
    pub(super) fn arm(&self) -> bool {
        let armed = self.shared.word(SENT).compare_exchange(
            self.posted,
            self.posted | ARMED,
            SeqCst,
            SeqCst,
        );
        armed.unwrap_or_else(|found| found) & !ARMED == self.posted
    }

    /// How many sends wait.
    pub(super) fn waiting(&self) -> Result<u32> {
        let count = self.shared.word(SENT).load(SeqCst).wrapping_sub(self.posted) / STEP;
        ensure!(count <= SLOTS, "it damaged its ring");
        Ok(count)
    }

    pub(super) fn take(&mut self, into: &mut [u8; SLOT_LEN]) {
        self.shared.read(slot(TO_SERVER, self.posted), into);
        self.posted = self.posted.wrapping_add(STEP);
    }

    /// Gives the program the slots that have been taken.
    pub(super) fn release(&self) {
        self.shared.word(POSTED).store(self.posted, SeqCst);
    }

    pub(super) fn has_room(&mut self) -> bool {
        if self.written.wrapping_sub(self.read) >= SLOTS * STEP {
            self.read = (self.shared.double_word(RECEIVED).load(SeqCst) & !RUNG) as u32;
        }
        self.written.wrapping_sub(self.read) < SLOTS * STEP
    }

    /// Fills a slot for which there is room, and gives its position.
    pub(super) fn write(&mut self, header: &[u8], mad: &[u8]) -> u32 {
        let position = self.written;
        self.shared.write(slot(TO_CLIENT, position), header);
        self.shared.write(slot(TO_CLIENT, position) + Header::LEN, mad);
        self.written = position.wrapping_add(STEP);
        position
    }

    /// Shows the program what has been written, and says whether there was anything.
    pub(super) fn publish(&mut self) -> bool {
        let added = self.written.wrapping_sub(std::mem::replace(&mut self.published, self.written));
        if added != 0 {
            self.shared.double_word(RECEIVED).fetch_add(u64::from(added) << 32, SeqCst);
        }
        added != 0
    }

    pub(super) fn is_watched(&self) -> bool {
        self.shared.word(IS_WATCHED).load(SeqCst) != 0
    }

    /// Whether the descriptor must now be made readable.
    pub(super) fn claim_ringing(&self) -> bool {
        let word = self.shared.double_word(RECEIVED);
        // Only a reader makes this fail, and it has at most a ring to read.
        for _ in 0..=SLOTS {
            let seen = word.load(SeqCst);
            if seen & RUNG != 0 || seen as u32 == self.published {
                break;
            }
            if word.compare_exchange(seen, seen | RUNG, SeqCst, SeqCst).is_ok() {
                return true;
            }
        }
        false
    }

    /// Asks for the doorbell when the program next makes room.
    pub(super) fn await_room(&self) {
        self.shared.word(IS_BLOCKED).store(1, SeqCst);
    }
}
