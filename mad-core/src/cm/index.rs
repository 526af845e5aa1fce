//! Finds a connection by what a message or a device event says of it, through one seeded hash.
//!
//! A slot has up to three keys. It lends the table an entry for each, and three buckets.

use super::engine::Engine;
use super::{Connection, ConnectionState as State};
use crate::hash::scramble;
use crate::qp::QpType;
use crate::slots::NIL;
use crate::wire::{Guid, Lid, Qpn, ServiceId};

const KEYS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    /// With whether it is for SIDR.
    Listener(ServiceId, bool),
    /// A peer's node, and its name for a connection.
    RemoteId(Guid, u32),
    RemoteQp(Guid, Qpn),
    LocalQp(Qpn),
    /// The sender of a SIDR_REQ, and its name for that.
    Sidr(Lid, u32),
}

impl Key {
    fn hash(self, seed: u64) -> u32 {
        let (wide, narrow) = match self {
            Self::Listener(service, is_sidr) => (service.get(), is_sidr.into()),
            Self::RemoteId(node, id) => (node.get(), id),
            Self::RemoteQp(node, qpn) => (!node.get(), qpn.get()),
            Self::LocalQp(qpn) => (0, qpn.get()),
            Self::Sidr(lid, id) => (lid.get().into(), id),
        };
        scramble(scramble(wide ^ seed) ^ u64::from(narrow)) as u32
    }
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    key: Option<Key>,
    next: u32,
    /// The first entry of the bucket that has this entry's number.
    first: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Entries([Entry; KEYS as usize]);

impl Entries {
    pub(super) const NONE: Self = Self([Entry { key: None, next: NIL, first: NIL }; KEYS as usize]);
}

impl Connection {
    /// The peer's id is kept through TIMEWAIT, so that a late repeat of its REQ is not taken as
    /// new. A managed QP is too, as its last event is still to give it back.
    fn keys(&self) -> [Option<Key>; KEYS as usize] {
        let (node, terms) = (self.remote_node, &self.terms);
        let remote_id = terms.remote_qpn.map(|_| Key::RemoteId(node, self.remote_id));
        match self.state {
            State::Idle | State::SidrReqSent => [None; KEYS as usize],
            State::Listening => {
                [Some(Key::Listener(self.service, terms.qp_type == QpType::Ud)), None, None]
            }
            State::SidrReqReceived => {
                [Some(Key::Sidr(self.reply_to.lid(), self.remote_id)), None, None]
            }
            State::Timewait => [remote_id, None, self.qp.map(|qp| Key::LocalQp(qp.number()))],
            _ => [
                remote_id,
                terms.remote_qpn.map(|qpn| Key::RemoteQp(node, qpn)),
                terms.local_qpn.filter(|_| !self.is_orphan).map(Key::LocalQp),
            ],
        }
    }
}

impl Engine<'_> {
    fn entry(&mut self, number: u32) -> Option<&mut Entry> {
        self.slots.at(number / KEYS)?.entries.0.get_mut((number % KEYS) as usize)
    }

    fn bucket(&mut self, key: Key) -> Option<&mut u32> {
        let buckets = u64::from(self.slots.len().wrapping_mul(KEYS));
        let number = u64::from(key.hash(self.state.seed)).wrapping_mul(buckets) >> 32;
        Some(&mut self.entry(number as u32)?.first)
    }

    /// The slot that has this key.
    pub(super) fn find(&mut self, key: Key) -> Option<u32> {
        let mut number = *self.bucket(key)?;
        loop {
            let entry = self.entry(number)?;
            if entry.key == Some(key) {
                return Some(number / KEYS);
            }
            number = entry.next;
        }
    }

    fn unlink(&mut self, number: u32) -> Option<()> {
        let entry = self.entry(number)?;
        let (key, after) = (entry.key.take()?, entry.next);
        let mut link = self.bucket(key)?;
        while *link != number {
            let next = *link;
            link = &mut self.entry(next)?.next;
        }
        *link = after;
        Some(())
    }

    /// Files a slot under the keys that its connection now has.
    #[inline(never)]
    pub(super) fn reindex(&mut self, index: u32) -> Option<()> {
        let keys = self.slots.connection(index)?.keys();
        for (number, wanted) in (index.wrapping_mul(KEYS)..NIL).zip(keys) {
            if self.entry(number)?.key != wanted {
                self.unlink(number);
                if let Some(key) = wanted {
                    let next = core::mem::replace(self.bucket(key)?, number);
                    let entry = self.entry(number)?;
                    (entry.key, entry.next) = (wanted, next);
                }
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_a_key_counts_whatever_the_seed() {
        for seed in [0, u64::MAX] {
            let hash = |node, id| Key::RemoteId(Guid::new(node), id).hash(seed);
            let qp = Key::RemoteQp(Guid::new(0), Qpn::new(0)).hash(seed);
            let others = (0..64).map(|bit| hash(1 << bit, 0));
            let mut others = others.chain((0..32).map(|bit| hash(0, 1 << bit))).chain([qp]);
            assert!(others.all(|other| other != hash(0, 0)), "seed {seed}");
        }
    }
}
