//! The multicast group table (MGM): hash chains that the driver builds and the card walks.

use std::collections::BTreeMap;

use mad_core::wire::{Gid, Qpn};

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, word};
use super::command::{Answer, Command};
use super::query::LOG_MAX_GROUPS;

const GID: usize = 0x10;
const MEMBERS: usize = 0x20;
const MEMBER_VALID: u32 = 31;

#[derive(Default)]
pub(super) struct Groups {
    entry_len: usize,
    capacity: u32,
    /// The entries at which chains begin.
    hash_len: u32,
    written: BTreeMap<u32, Vec<u8>>,
}

impl Groups {
    /// A driver that has no use for multicast leaves `hash_len` 0.
    pub(super) fn new(log_entry_len: u8, log_capacity: u8, hash_len: u32) -> Result<Self, Breach> {
        if hash_len == 0 {
            return Ok(Self::default());
        }
        let is_sound = (6..=12).contains(&log_entry_len)
            && log_capacity <= LOG_MAX_GROUPS
            && hash_len <= 1 << log_capacity;
        Rule::BadParameter.unless(is_sound, "the multicast table's sizes are out of range")?;
        let (entry_len, capacity) = (1 << log_entry_len, 1 << log_capacity);
        Ok(Self { entry_len, capacity, hash_len, written: BTreeMap::new() })
    }

    pub(super) fn table_len(&self) -> u64 {
        self.entry_len as u64 * u64::from(self.capacity)
    }

    /// The real function is not published, which is why drivers ask the card.
    fn hash(&self, group: [u8; 16]) -> Option<u32> {
        let mix = |hash: u32, byte: &u8| hash.wrapping_mul(31).wrapping_add((*byte).into());
        group.iter().fold(0, mix).checked_rem(self.hash_len)
    }

    pub(super) fn members(&self, group: Gid) -> Vec<Qpn> {
        let first = self.hash(group.octets()).and_then(|index| self.written.get(&index));
        let chain = std::iter::successors(first, |entry| match word(entry, 0) >> 6 {
            0 => None,
            next => self.written.get(&next),
        });
        // A longer chain is a circle.
        let entry = chain.take(self.written.len()).find(|at| at[GID..MEMBERS] == group.octets());
        let words = entry.map_or(&[][..], |entry| entry[MEMBERS..].as_chunks().0);
        let members = words.iter().map(|bytes| u32::from_be_bytes(*bytes));
        members.filter(|&member| bit(member, MEMBER_VALID)).map(Qpn::new).collect()
    }

    fn blank_entry(&self, index: u32) -> Result<Vec<u8>, Breach> {
        Rule::NumberOutOfRange.unless(index < self.capacity, "past the multicast table")?;
        Ok(vec![0; self.entry_len])
    }

    pub(super) fn query_hash(&self, io: &mut Io<'_>, command: &Command) -> Answer {
        let hash = self.hash(command.inbox(io)?);
        Ok(hash.ok_or_else(|| Rule::BadParameter.broken("there is no multicast table"))?.into())
    }

    pub(super) fn read(&self, io: &mut Io<'_>, command: &Command) -> Answer {
        let blank = self.blank_entry(command.modifier)?;
        let entry = self.written.get(&command.modifier).cloned().unwrap_or(blank);
        command.outbox(io, &entry)
    }

    pub(super) fn write(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let mut entry = self.blank_entry(command.modifier)?;
        io.memory.read(io.bus, command.input, &mut entry)?;
        self.written.insert(command.modifier, entry);
        Ok(0)
    }
}
