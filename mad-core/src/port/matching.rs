//! Finds the request that a response answers, by a seeded hash of the TID.

use super::Dispatcher;
use super::records::{NIL, Progress, Slot, Traits};
use crate::driver::Incoming;
pub(super) use crate::hash::scramble;
use crate::wire::Class;

fn hash(tid: u64, seed: u64) -> u32 {
    scramble(tid ^ seed) as u32
}

impl Dispatcher<'_> {
    fn bucket_of(&self, tid: u64) -> u32 {
        hash(tid, self.state.seed) & self.tables.buckets.len().wrapping_sub(1)
    }

    /// The hashed slot with this TID and class that `is_wanted` accepts.
    #[inline]
    pub(super) fn find(
        &self,
        tid: u64,
        class: Class,
        is_wanted: impl Fn(&Slot) -> bool,
    ) -> Option<u32> {
        let mut index = self.tables.buckets[self.bucket_of(tid)].first;
        while index != NIL {
            let slot = &self.tables.slots[index];
            if slot.tid() == tid && slot.mad_class() == class && is_wanted(slot) {
                return Some(index);
            }
            index = slot.next;
        }
        None
    }

    /// The open request with this TID and class.
    fn find_request(&self, tid: u64, class: Class) -> Option<u32> {
        self.find(tid, class, |slot| slot.traits.contains(Traits::AWAITS))
    }

    pub(super) fn hash(&mut self, index: u32) {
        let bucket = self.bucket_of(self.tables.slots[index].tid());
        let slot = &mut self.tables.slots[index];
        slot.progress.insert(Progress::HASHED);
        slot.next = self.tables.buckets[bucket].first;
        self.tables.buckets[bucket].first = index;
    }

    pub(super) fn unhash(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        if !slot.progress.contains(Progress::HASHED) {
            return;
        }
        slot.progress.remove(Progress::HASHED);
        let (tid, after) = (slot.tid(), slot.next);
        let bucket = self.bucket_of(tid);
        let mut before = self.tables.buckets[bucket].first;
        if before == index {
            self.tables.buckets[bucket].first = after;
            return;
        }
        while before != NIL && self.tables.slots[before].next != index {
            before = self.tables.slots[before].next;
        }
        self.tables.slots[before].next = after;
    }

    /// Fills new buckets from the slots.
    pub(super) fn rehash(&mut self) {
        self.tables.buckets.iter_mut().for_each(|bucket| bucket.first = NIL);
        for index in 0..self.state.slots_touched {
            if self.tables.slots[index].progress.contains(Progress::HASHED) {
                self.hash(index);
            }
        }
    }

    /// The request that this response completes.
    ///
    /// The responder's LID is not compared: a port may answer from any of its LIDs, and a
    /// redirected request is answered by another port. But the response must come to the LID or the
    /// GID from which the request left.
    #[inline]
    pub(super) fn match_response(&self, response: &Incoming) -> Option<u32> {
        let class = response.mad.class();
        let index = self.find_request(response.mad.tid(), class)?;
        let request = &self.tables.slots[index];
        let matches = request.progress.contains(Progress::TRANSMITTED)
            && (class == Class::SUBNET_DIRECTED_ROUTE
                || request
                    .address
                    .has_local_end_of(&response.source.0, self.state.attributes.lmc()));
        matches.then_some(index)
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
