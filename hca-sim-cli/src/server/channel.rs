//! Whole messages to and from one open port of a client.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use mad_core::wire::Mad;
use rustix::net::SendFlags;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::ipc::{Header, MAX_MESSAGE_LEN, NO_MEMORY, Rings};

/// What may wait for a client before it counts as having stopped reading (policy). It is more than
/// the answers to all the sends that it can have open.
const MAX_UNREAD_MESSAGES: usize = 100_000;
const MAX_UNREAD_BYTES: usize = 2 * MAX_MESSAGE_LEN;
/// A client must be able to look at a message's header and first MAD before it takes any of it.
const FIRST_PIECE: usize = Header::LEN + Mad::LEN;
/// The inbox's capacity that is kept after a long message.
const KEPT_CAPACITY: usize = 256 * 1024;

pub(super) struct Channel {
    rings: Rings,
    doorbell: UnixStream,
    /// Out of the ring, and not yet handled. It may end with part of a message.
    inbox: Vec<u8>,
    /// What has not fitted into the ring, and how much of the first has.
    backlog: VecDeque<Vec<u8>>,
    backlog_written: usize,
    backlog_bytes: usize,
}

impl Channel {
    /// Also gives what the client needs: the rings, and its end of the doorbell.
    pub(super) fn new() -> io::Result<(Self, [OwnedFd; 2])> {
        let (rings, file) = Rings::new()?;
        let (doorbell, client_doorbell) = UnixStream::pair()?;
        doorbell.set_nonblocking(true)?;
        let channel = Self {
            rings,
            doorbell,
            inbox: Vec::new(),
            backlog: VecDeque::new(),
            backlog_written: 0,
            backlog_bytes: 0,
        };
        Ok((channel, [file, client_doorbell.into()]))
    }

    pub(super) fn has_input(&self) -> bool {
        self.rings.has_input()
    }

    /// Has the doorbell rung at the next input. False if there is some already.
    pub(super) fn arm(&self) -> bool {
        self.rings.arm()
    }

    /// Drains the doorbell, and says whether the client still holds its end.
    pub(super) fn drain_doorbell(&mut self) -> bool {
        match self.doorbell.read(&mut [0; 256]) {
            Ok(count) => count > 0,
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    pub(super) fn fetch(&mut self) -> Result<()> {
        self.rings.read(&mut self.inbox)
    }

    /// Hands over each whole message that has been [fetched](Self::fetch).
    pub(super) fn for_each_message(
        &mut self,
        mut handle: impl FnMut(&mut Self, &Header, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut inbox = std::mem::take(&mut self.inbox);
        let mut rest = &inbox[..];
        while let Ok((header, body)) = Header::ref_from_prefix(rest) {
            let length = header
                .message_len()
                .filter(|length| (Mad::HEADER_LEN..=MAX_MESSAGE_LEN).contains(length));
            let length = length.context("it sent a message of an impossible length")?;
            let Some((message, after)) = body.split_at_checked(length) else { break };
            handle(self, header, message)?;
            rest = after;
        }
        let handled = inbox.len() - rest.len();
        if handled > 0 {
            inbox.drain(..handled);
            inbox.shrink_to(KEPT_CAPACITY);
        }
        self.inbox = inbox;
        Ok(())
    }

    pub(super) fn push(&mut self, header: &Header, message: &[u8]) {
        let length = Header::LEN + message.len();
        if self.backlog.is_empty() && length <= self.rings.room() {
            self.rings.write(header.as_bytes());
            self.rings.write(message);
        } else {
            self.backlog.push_back([header.as_bytes(), message].concat());
            self.backlog_bytes += length;
        }
    }

    /// [`push`](Self::push) for a long message, which `fill` writes straight into the queue.
    pub(super) fn push_with(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = u8::new_vec_zeroed(Header::LEN + length).ok().context(NO_MEMORY)?;
        bytes[..Header::LEN].copy_from_slice(header.as_bytes());
        fill(&mut bytes[Header::LEN..])?;
        self.backlog_bytes += bytes.len();
        self.backlog.push_back(bytes);
        Ok(())
    }

    /// Lets the client have what has been pushed, as far as it has room.
    pub(super) fn flush(&mut self) -> Result<()> {
        if !self.backlog.is_empty() {
            // Set the flag first, or the client could free space in between and never ring.
            self.rings.await_room();
            self.write_backlog();
        }
        if self.rings.publish() {
            // A client that has gone is noticed by its hang-up.
            let _ = rustix::net::send(&self.doorbell, &[0], SendFlags::NOSIGNAL);
        }
        ensure!(
            self.backlog.len() <= MAX_UNREAD_MESSAGES && self.backlog_bytes <= MAX_UNREAD_BYTES,
            "it has stopped reading, and {} messages wait for it",
            self.backlog.len()
        );
        Ok(())
    }

    fn write_backlog(&mut self) {
        let mut room = self.rings.room();
        while let Some(message) = self.backlog.front() {
            let rest = &message[self.backlog_written..];
            let piece = &rest[..rest.len().min(room)];
            if piece.len() < rest.len().min(FIRST_PIECE) {
                return;
            }
            self.rings.write(piece);
            room -= piece.len();
            self.backlog_written += piece.len();
            if self.backlog_written == message.len() {
                self.backlog_bytes -= message.len();
                self.backlog_written = 0;
                self.backlog.pop_front();
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
