//! The pipes from which a program reads its asynchronous events and its completion events.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Result;
use rustix::pipe::{PipeFlags, pipe_with};
use zerocopy::IntoBytes;

/// What may wait beyond a full pipe, for a program that never reads it (policy).
const MAX_BACKLOG: usize = 1 << 16;

/// `enum ibv_event_type`.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    Established = 4,
    SendQueueDrained = 5,
    PathMigrated = 6,
    MigrationError = 7,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    LidChanged = 11,
    PKeyChanged = 12,
    SmChanged = 13,
    SrqError = 14,
    SrqLimitReached = 15,
    LastReceive = 16,
    ClientReregister = 17,
    GidChanged = 18,
}

/// A record starts with the program's name for the object.
pub(super) struct Pipe {
    writer: OwnedFd,
    record_len: usize,
    backlog: RefCell<VecDeque<[u64; 2]>>,
}

/// What tells one pipe from another.
pub(super) fn identity(end: impl AsFd) -> Result<u64> {
    rustix::fs::fstat(end).map(|status| status.st_ino)
}

impl Pipe {
    pub(super) const COMPLETIONS: usize = 8;
    pub(super) const ASYNCHRONOUS: usize = 16;

    /// Also gives the program's end.
    pub(super) fn new(record_len: usize) -> Result<(Rc<Self>, OwnedFd)> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok((Rc::new(Self { writer, record_len, backlog: RefCell::default() }), reader))
    }

    pub(super) fn is_closed(&self) -> bool {
        poll(&mut [PollFd::new(&self.writer, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }

    /// Says whether the event was kept.
    pub(super) fn push(&self, element: u64, kind: u32) -> bool {
        let has_room = self.backlog.borrow().len() < MAX_BACKLOG;
        if has_room {
            self.backlog.borrow_mut().push_back([element, zerocopy::transmute!([kind, 0])]);
            self.flush();
        }
        has_room
    }

    /// Says whether events still wait for room in the pipe.
    pub(super) fn flush(&self) -> bool {
        let backlog = &mut *self.backlog.borrow_mut();
        while let Some(record) = backlog.front() {
            if rustix::io::write(&self.writer, &record.as_bytes()[..self.record_len])
                == Err(rustix::io::Errno::AGAIN)
            {
                return true;
            }
            backlog.pop_front();
        }
        false
    }

    /// Takes back an object's unread events, and says how many there were.
    fn withdraw(&self, element: u64) -> u32 {
        // A reading end of our own that stayed open would hide the program's close.
        let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
        let reader = rustix::fs::open(
            path,
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let (mut unread, mut record) = (VecDeque::new(), [0u64; 2]);
        while reader.as_ref().is_ok_and(|reader| {
            rustix::io::read(reader, &mut record.as_mut_bytes()[..self.record_len])
                == Ok(self.record_len)
        }) {
            unread.push_back(record);
        }
        unread.append(&mut self.backlog.borrow_mut());
        let before = unread.len();
        unread.retain(|record| record[0] != element);
        let withdrawn = before - unread.len();
        self.backlog.replace(unread);
        self.flush();
        withdrawn as u32
    }
}

/// One object's events in one pipe.
pub(super) struct Events {
    pipe: Rc<Pipe>,
    pub(super) user_handle: u64,
    raised: u32,
}

impl Events {
    pub(super) fn new(pipe: &Rc<Pipe>, user_handle: u64) -> Self {
        Self { pipe: pipe.clone(), user_handle, raised: 0 }
    }

    pub(super) fn raise(&mut self, kind: u32) {
        self.raised = self.raised.wrapping_add(self.pipe.push(self.user_handle, kind).into());
    }

    /// Says how many the program has read, which libibverbs waits to see acknowledged.
    pub(super) fn end(self) -> u32 {
        if self.raised == 0 {
            0
        } else {
            self.raised.wrapping_sub(self.pipe.withdraw(self.user_handle))
        }
    }
}
