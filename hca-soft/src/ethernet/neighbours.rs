//! The MAC addresses of other hosts, and the searches for them. The times are policy.

use core::time::Duration;

use mad_core::Instant;
use mad_core::wire::Gid;

use super::frame::Mac;

const CAPACITY: usize = 16;
/// A host that has been silent for so long is asked again.
const LIFETIME: Duration = Duration::from_secs(60);
/// The time between requests. A packet waits for the first, and after that counts as lost.
const REPEAT: Duration = Duration::from_millis(500);
/// A host that has not answered in this time is absent, as in Linux.
const SEARCH: Duration = Duration::from_secs(3);

/// How far the search for a host has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Search {
    Begun,
    Slow,
    Failed,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// With the index of the own address by which it is reached, and so with its VLAN.
    host: (u8, Gid),
    /// `None` while it is sought.
    mac: Option<Mac>,
    /// When it was last heard or asked for.
    at: Instant,
    sought_since: Instant,
}

#[derive(Debug)]
pub(super) struct Neighbours {
    entries: [Entry; CAPACITY],
    len: usize,
}

impl Neighbours {
    /// All zeros, so that it takes no flash.
    pub(super) const EMPTY: Self = {
        let (host, never) = ((0, Gid::from_octets([0; 16])), Instant::ZERO);
        Self {
            entries: [Entry { host, mac: None, at: never, sought_since: never }; CAPACITY],
            len: 0,
        }
    };

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    fn find(&mut self, host: &(u8, Gid)) -> Option<&mut Entry> {
        self.entries.get_mut(..self.len)?.iter_mut().find(|entry| entry.host == *host)
    }

    /// The host's entry. A new one takes a free place, or else that of the one that has been quiet
    /// longest.
    fn entry(&mut self, host: &(u8, Gid)) -> Option<&mut Entry> {
        let mut place = self.len;
        for (index, entry) in self.entries.iter().enumerate().take(self.len) {
            if entry.host == *host {
                return self.entries.get_mut(index);
            }
            if self.len == CAPACITY && self.entries.get(place).is_none_or(|it| entry.at < it.at) {
                place = index;
            }
        }
        self.len = CAPACITY.min(self.len + 1);
        self.entries.get_mut(place)
    }

    pub(super) fn get(&mut self, now: Instant, host: &(u8, Gid)) -> Option<Mac> {
        self.find(host).filter(|entry| now < entry.at + LIFETIME)?.mac
    }

    pub(super) fn has(&mut self, host: &(u8, Gid)) -> bool {
        self.find(host).is_some()
    }

    pub(super) fn learn(&mut self, now: Instant, host: &(u8, Gid), mac: Mac) {
        if mac[0] & 1 == 0
            && let Some(entry) = self.entry(host)
        {
            (entry.host, entry.mac, entry.at) = (*host, Some(mac), now);
        }
    }

    /// Goes on with the search for a host, or begins one. It says too whether a request is due.
    pub(super) fn seek(&mut self, now: Instant, host: &(u8, Gid)) -> (Search, bool) {
        let Some(entry) = self.entry(host) else { return (Search::Failed, false) };
        let goes_on = entry.host == *host && entry.mac.is_none() && now < entry.at + SEARCH;
        let is_due = !goes_on || now >= entry.at + REPEAT;
        let since = if goes_on { entry.sought_since } else { now };
        if is_due {
            *entry = Entry { host: *host, mac: None, at: now, sought_since: since };
        }
        let search = if now < since + REPEAT { Search::Begun } else { Search::Slow };
        (if now < since + SEARCH { search } else { Search::Failed }, is_due)
    }

    /// When a search that goes on next has a request due.
    pub(super) fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let sought = self.entries.iter().take(self.len).filter(|entry| entry.mac.is_none());
        sought.fold(None, |first, entry| {
            crate::earliest(first, Some(entry.at + REPEAT).filter(|&due| due > now))
        })
    }
}
