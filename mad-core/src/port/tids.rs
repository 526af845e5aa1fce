//! Finds a send or an incoming transfer by its TID, through a seeded hash.

use super::arena::Entry;
use super::slot::{Progress, Slot, Slots};
use crate::hash::fibonacci;
use crate::slots::{HashIndex, Link, NIL, bucket_of};
use crate::wire::Class;

pub(super) struct Tids<'a> {
    pub entries: &'a mut [Entry],
    pub slots: &'a mut Slots,
    pub seed: u64,
}

#[cfg_attr(target_pointer_width = "64", inline)]
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
fn hash(tid: u64, seed: u64) -> u32 {
    fibonacci(tid ^ seed)
}

impl HashIndex for Tids<'_> {
    #[inline]
    fn bucket(&mut self, hash: u32) -> Option<&mut Link> {
        Some(&mut self.entries.get_mut(bucket_of(hash, self.entries.len() as u32) as usize)?.bucket)
    }

    #[inline]
    fn next(&mut self, entry: u32) -> Option<&mut Link> {
        Some(&mut self.slots.get(entry)?.next)
    }
}

impl Tids<'_> {
    /// The slot with this TID and class that `is_wanted` accepts.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn lookup(
        &mut self,
        tid: u64,
        class: Class,
        is_wanted: impl Fn(&Slot) -> bool,
    ) -> Option<u32> {
        self.find(hash(tid, self.seed), |tids, index| {
            let slot = tids.slots.get(index)?;
            Some(slot.mad().tid() == tid && slot.mad().class() == class && is_wanted(slot))
        })
    }

    /// Says whether its bucket has another slot.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn add(&mut self, index: u32) -> Option<bool> {
        let slot = self.slots.get(index)?;
        slot.progress.insert(Progress::INDEXED);
        let tid = slot.mad().tid();
        self.insert(hash(tid, self.seed), index)?;
        Some(self.next(index)?.index != NIL)
    }

    /// Whether a slot that was added before this one has its TID.
    #[inline(never)]
    pub(super) fn has_twin(slots: &Slots, index: u32) -> Option<()> {
        let mut slot = slots.peek(index)?;
        let tid = slot.mad().tid();
        loop {
            slot = slots.peek(slot.next.index)?;
            if slot.mad().tid() == tid {
                return Some(());
            }
        }
    }

    /// It does nothing if the slot is not in the index.
    pub(super) fn forget(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index).filter(|it| it.progress.contains(Progress::INDEXED))?;
        let tid = slot.mad().tid();
        self.forget_under(index, tid)
    }

    /// For a slot that is in the index, with this TID.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn forget_under(&mut self, index: u32, tid: u64) -> Option<()> {
        let hash = hash(tid, self.seed);
        self.slots.get(index)?.progress.remove(Progress::INDEXED);
        self.remove(hash, index)
    }

    /// Fills new buckets from the slots.
    pub(super) fn rebuild(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.bucket = Link::NONE);
        for index in 0..self.slots.touched() {
            if self.slots.get(index).is_some_and(|slot| slot.progress.contains(Progress::INDEXED)) {
                self.add(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::hash;

    #[test]
    fn every_bit_of_a_tid_counts_whatever_the_seed() {
        for seed in [0, u64::MAX] {
            assert!((0..64).all(|bit| hash(1 << bit, seed) != hash(0, seed)), "seed {seed}");
        }
    }
}
