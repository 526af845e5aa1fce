//! Finds a send or an incoming transfer by its TID, through a seeded hash.

use super::slot::{Progress, Slot, Slots};
use crate::hash::scramble;
use crate::slots::{HashIndex, Link, bucket_of};
use crate::wire::Class;

pub(super) struct Tids<'a> {
    pub buckets: &'a mut [Link],
    pub slots: &'a mut Slots,
    pub seed: u64,
}

#[inline]
fn hash(tid: u64, seed: u64) -> u32 {
    scramble(tid ^ seed) as u32
}

impl HashIndex for Tids<'_> {
    #[inline]
    fn bucket(&mut self, hash: u32) -> Option<&mut Link> {
        self.buckets.get_mut(bucket_of(hash, self.buckets.len() as u32) as usize)
    }

    #[inline]
    fn next(&mut self, entry: u32) -> Option<&mut Link> {
        Some(&mut self.slots.get(entry)?.next)
    }
}

impl Tids<'_> {
    /// The slot with this TID and class that `is_wanted` accepts.
    #[inline]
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

    #[inline]
    pub(super) fn add(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.get(index)?;
        slot.progress.insert(Progress::INDEXED);
        let tid = slot.mad().tid();
        self.insert(hash(tid, self.seed), index)
    }

    /// It does nothing if the slot is not in the index.
    #[inline]
    pub(super) fn forget(&mut self, index: u32) -> Option<()> {
        let slot =
            self.slots.get(index).filter(|slot| slot.progress.contains(Progress::INDEXED))?;
        slot.progress.remove(Progress::INDEXED);
        let tid = slot.mad().tid();
        self.remove(hash(tid, self.seed), index)
    }

    /// Fills new buckets from the slots.
    pub(super) fn rebuild(&mut self) {
        self.buckets.iter_mut().for_each(|bucket| *bucket = Link::NONE);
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
