//! A hash map whose cells are lent by the CM's slots. A slot uses no more cells than it lends, so
//! the map is never full.

use core::hash::{Hash, Hasher};
use core::marker::PhantomData;

use super::CmSlot;
use crate::hash::scramble;
use crate::slots::{HashIndex, Link, bucket_of};

#[derive(Clone, Copy)]
pub(super) struct Cell<V: Value> {
    entry: Option<(V::Key, V)>,
    /// The next cell of its bucket, or of the free list.
    next: Link,
    /// The first cell of the bucket that has this cell's number.
    bucket: Link,
}

impl<V: Value> Cell<V> {
    pub(super) const EMPTY: Self = Self { entry: None, next: Link::NONE, bucket: Link::NONE };

    pub(super) fn clear(&mut self) {
        (self.entry, self.bucket) = (None, Link::NONE);
    }
}

pub(super) trait Value: Copy {
    type Key: Copy + Eq + Hash;
    const PER_SLOT: u32;

    fn cells(slot: &mut CmSlot) -> &mut [Cell<Self>];
}

pub(super) struct Cells<'a, V>(&'a mut [CmSlot], PhantomData<V>);

impl<'a, V: Value> Cells<'a, V> {
    pub(super) fn of(slots: &'a mut [CmSlot]) -> Self {
        Self(slots, PhantomData)
    }

    pub(super) fn len(&self) -> u32 {
        (self.0.len() as u32).wrapping_mul(V::PER_SLOT)
    }

    fn at(&mut self, number: u32) -> Option<&mut Cell<V>> {
        cell(self.0, number)
    }

    pub(super) fn value(&mut self, number: u32) -> Option<&mut V> {
        Some(&mut self.at(number)?.entry.as_mut()?.1)
    }
}

#[inline(never)]
fn cell<V: Value>(slots: &mut [CmSlot], number: u32) -> Option<&mut Cell<V>> {
    let slot = slots.get_mut(number.checked_div(V::PER_SLOT)? as usize)?;
    V::cells(slot).get_mut(number.checked_rem(V::PER_SLOT)? as usize)
}

pub(super) fn entry<V: Value>(slots: &mut [CmSlot], number: u32) -> Option<&mut (V::Key, V)> {
    cell::<V>(slots, number)?.entry.as_mut()
}

impl<V: Value> HashIndex for Cells<'_, V> {
    fn bucket(&mut self, hash: u32) -> Option<&mut Link> {
        Some(&mut self.at(bucket_of(hash, self.len()))?.bucket)
    }

    fn next(&mut self, entry: u32) -> Option<&mut Link> {
        Some(&mut self.at(entry)?.next)
    }
}

struct Scrambler(u64);

impl Hasher for Scrambler {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            self.0 = scramble(self.0 ^ chunk.iter().fold(0, |word, &it| word << 8 | u64::from(it)));
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

pub(super) struct Map<V> {
    /// A peer that does not know it cannot fill one bucket.
    seed: u64,
    free: Link,
    /// The cells from here on have never been used.
    unused: u32,
    values: PhantomData<V>,
}

impl<V: Value> Map<V> {
    pub(super) const fn new(seed: u64) -> Self {
        Self { seed, free: Link::NONE, unused: 0, values: PhantomData }
    }

    fn hash(&self, key: &V::Key) -> u32 {
        let mut hasher = Scrambler(self.seed);
        key.hash(&mut hasher);
        hasher.finish() as u32
    }

    /// The number of a cell that has this key.
    #[inline(never)]
    pub(super) fn find(&self, slots: &mut [CmSlot], key: &V::Key) -> Option<u32> {
        let has_key = |cells: &mut Cells<'_, V>, at| Some(cells.at(at)?.entry.as_ref()?.0 == *key);
        Cells::of(slots).find(self.hash(key), has_key)
    }

    pub(super) fn insert(&mut self, slots: &mut [CmSlot], key: V::Key, value: V) -> Option<u32> {
        let (mut cells, mut number) = (Cells::of(slots), self.free.index);
        match cells.at(number) {
            Some(cell) => self.free = cell.next,
            None => (number, self.unused) = (self.unused, self.unused.saturating_add(1)),
        }
        cells.at(number)?.entry = Some((key, value));
        cells.insert(self.hash(&key), number).map(|()| number)
    }

    pub(super) fn remove(&mut self, slots: &mut [CmSlot], number: u32) -> Option<()> {
        let mut cells = Cells::<V>::of(slots);
        let (key, _) = cells.at(number)?.entry.take()?;
        cells.remove(self.hash(&key), number)?;
        cells.at(number)?.next = core::mem::replace(&mut self.free, Link { index: number });
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::{Key, Owner};
    use super::*;
    use crate::wire::Guid;

    #[test]
    fn every_bit_of_a_key_counts_whatever_the_seed() {
        for map in [0, u64::MAX].map(Map::<Owner>::new) {
            let hash = |node, id| map.hash(&Key::remote_id(Guid::new(node), id));
            let others = (0..64).map(|bit| hash(1 << bit, 0));
            let mut others = others.chain((0..32).map(|bit| hash(0, 1 << bit)));
            assert!(others.all(|other| other != hash(0, 0)));
        }
    }
}
