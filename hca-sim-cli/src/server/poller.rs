//! Sleeps until a descriptor needs the server.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use slotmap::{Key, KeyData, new_key_type};

use super::client::ClientId;

const BATCH: usize = 256;
/// Older kernels take no longer timeout than 24 days.
const MAX_SLEEP: Duration = Duration::from_secs(24 * 3600);

new_key_type! {
    /// An open device of a program.
    pub(super) struct FileId;
}

/// What a descriptor is for.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Listener,
    Signals,
    Socket(ClientId),
    File(FileId),
    /// Either socket of the guest on this node.
    Guest(usize),
    /// The sockets of this client's wire.
    WireListener(ClientId),
    WirePeer(ClientId),
}

impl Source {
    /// The variant takes three bits. A key is rotated so that it loses only high bits of its index.
    fn encode(self) -> u64 {
        let key = |key: KeyData| key.as_ffi().rotate_left(32) << 3;
        match self {
            Self::Listener => 0,
            Self::Signals => 1,
            Self::Socket(client) => key(client.data()) | 3,
            Self::File(file) => key(file.data()) | 4,
            Self::Guest(node) => (node as u64) << 3 | 5,
            Self::WireListener(client) => key(client.data()) | 6,
            Self::WirePeer(client) => key(client.data()) | 7,
        }
    }

    fn decode(data: u64) -> Self {
        let key = KeyData::from_ffi((data >> 3).rotate_right(32));
        let client = key.into();
        match data & 7 {
            0 => Self::Listener,
            1 => Self::Signals,
            3 => Self::Socket(client),
            4 => Self::File(key.into()),
            5 => Self::Guest((data >> 3) as usize),
            6 => Self::WireListener(client),
            _ => Self::WirePeer(client),
        }
    }
}

pub(super) struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, events: Vec::with_capacity(BATCH) })
    }

    /// Watches a descriptor until it is closed.
    pub(super) fn watch(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        let flags = match source {
            // Edge-triggered, or the server would spin while `accept` fails for lack of descriptors.
            Source::Listener | Source::WireListener(_) => EventFlags::IN | EventFlags::ET,
            _ => EventFlags::IN,
        };
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(source.encode()), flags)?)
    }

    /// Reports each time that a socket gains room to write to, until it is closed.
    pub(super) fn watch_for_room(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        let flags = EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(source.encode()), flags)?)
    }

    /// What is ready, hang-ups first: a program may claim the methods of one that has just ended.
    pub(super) fn wait(&mut self, limit: Option<Duration>) -> io::Result<Vec<Source>> {
        let limit = limit.and_then(|limit| Timespec::try_from(limit.min(MAX_SLEEP)).ok());
        self.events.clear();
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        self.events.sort_by_key(|event| !{ event.flags }.contains(EventFlags::HUP));
        Ok(self.events.iter().map(|event| Source::decode({ event.data }.u64())).collect())
    }
}
