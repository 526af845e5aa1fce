//! Whole messages to one open port of a program.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use mad_core::wire::Mad;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::MAX_MESSAGE_LEN;
use super::header::Header;
use super::rings::Rings;
use crate::server::host::socket::DeviceSocket;

/// What may wait for a program before it counts as having stopped reading (policy). It is more than
/// the answers to all the sends that it can have open.
const MAX_UNREAD_MESSAGES: usize = 100_000;
const MAX_UNREAD_BYTES: usize = 2 * MAX_MESSAGE_LEN;

pub(super) struct Channel {
    pub(super) rings: Rings,
    socket: Rc<DeviceSocket>,
    /// What has not fitted into the ring.
    backlog: VecDeque<(Header, Vec<u8>)>,
    /// The messages of which the ring has only the start, by their positions.
    long: BTreeMap<u32, Vec<u8>>,
    /// Of both.
    unread_bytes: usize,
}

impl Channel {
    pub(super) fn new(rings: Rings, socket: Rc<DeviceSocket>) -> Self {
        Self { rings, socket, backlog: VecDeque::new(), long: BTreeMap::new(), unread_bytes: 0 }
    }

    /// For at most a MAD.
    pub(super) fn push(&mut self, header: &Header, message: &[u8]) {
        if self.backlog.is_empty() && self.rings.has_room() {
            self.rings.write(header.as_bytes(), message);
        } else {
            self.backlog.push_back((*header, message.into()));
            self.unread_bytes += message.len();
        }
    }

    /// [`push`](Self::push) for a long message, which `fill` writes straight into the queue.
    pub(super) fn push_with(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let message = u8::new_vec_zeroed(length).ok();
        let mut message = message.context("the server has no memory for its message")?;
        fill(&mut message)?;
        self.unread_bytes += length;
        self.backlog.push_back((*header, message));
        Ok(())
    }

    /// A file with the long message that starts at this position of the ring.
    pub(super) fn take_long(&mut self, position: u32) -> Result<OwnedFd, Errno> {
        let message = self.long.remove(&position).ok_or(Errno::INVAL)?;
        self.unread_bytes -= message.len();
        let mut file = File::from(memfd_create("hca-sim message", MemfdFlags::CLOEXEC)?);
        file.write_all(&message).map_err(|_| Errno::NOMEM)?;
        Ok(file.into())
    }

    /// Lets the program have what has been pushed, as far as it has room. Says whether
    /// [`ring`](Self::ring) was put off, since the program is watching the ring.
    pub(super) fn flush(&mut self) -> Result<bool> {
        if !self.backlog.is_empty() {
            // Set the flag first, or the program could make room in between and never ring.
            self.rings.await_room();
            self.write_backlog();
        }
        let unread = self.backlog.len() + self.long.len();
        ensure!(
            unread <= MAX_UNREAD_MESSAGES && self.unread_bytes < MAX_UNREAD_BYTES,
            "it has stopped reading, and {unread} messages wait for it"
        );
        if !self.rings.publish() {
            return Ok(false);
        }
        let is_watched = self.rings.is_watched();
        if !is_watched {
            self.ring();
        }
        Ok(is_watched)
    }

    /// Makes the descriptor readable if a message waits.
    pub(super) fn ring(&self) {
        if self.rings.claim_ringing() {
            self.socket.make_readable();
        }
    }

    fn write_backlog(&mut self) {
        while self.rings.has_room()
            && let Some((header, message)) = self.backlog.pop_front()
        {
            let position =
                self.rings.write(header.as_bytes(), &message[..message.len().min(Mad::LEN)]);
            if message.len() > Mad::LEN {
                self.long.insert(position, message);
            } else {
                self.unread_bytes -= message.len();
            }
        }
    }
}
