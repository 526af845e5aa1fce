//! The pool of blocks, each of which holds the data of one RMPP segment.

use crate::slots::NIL;
use crate::wire::field::copy_prefix;

/// The most data that a segment of any class carries.
const DATA_LEN: usize = 216;

record! {
    pub(super) struct Block {
        pub next: u32,
        pub segment: u32,
        pub data: [u8; DATA_LEN],
    }

    /// Blocks in the order of their segments.
    pub(super) struct Chain {
        pub first: u32,
        pub last: u32,
        pub len: u32,
    }
}

impl Chain {
    pub(super) const EMPTY: Self = Self { first: NIL, last: NIL, len: 0 };
}

pub(super) struct Pool {
    free: u32,
    /// Blocks from here on have never been used, and hold whatever the storage did.
    pub touched: u32,
    pub in_use: u32,
}

impl Pool {
    pub(super) const EMPTY: Self = Self { free: NIL, touched: 0, in_use: 0 };
}

pub(super) struct Blocks<'a> {
    pub pool: &'a mut Pool,
    pub table: &'a mut [Block],
}

impl Blocks<'_> {
    pub(super) fn available(&self) -> u32 {
        (self.table.len() as u32).saturating_sub(self.pool.in_use)
    }

    pub(super) fn get(&self, index: u32) -> Option<&Block> {
        self.table.get(index as usize)
    }

    /// The last block, from `from` on, whose segment is not above this one.
    pub(super) fn seek(&self, mut from: u32, segment: u32) -> u32 {
        while let Some(next) = self.get(from).map(|block| block.next)
            && self.get(next).is_some_and(|block| block.segment <= segment)
        {
            from = next;
        }
        from
    }

    /// Adds a block to a chain, after `previous` unless the chain is empty.
    pub(super) fn insert(
        &mut self,
        chain: &mut Chain,
        previous: u32,
        segment: u32,
        data: &[u8],
    ) -> Option<u32> {
        let is_fresh = self.pool.free == NIL;
        let index = if is_fresh { self.pool.touched } else { self.pool.free };
        let next_free = self.get(index)?.next;
        match is_fresh {
            true => self.pool.touched = index.wrapping_add(1),
            false => self.pool.free = next_free,
        }
        self.pool.in_use = self.pool.in_use.wrapping_add(1);

        let mut next = NIL;
        match self.table.get_mut(previous as usize) {
            Some(previous) => (next, previous.next) = (previous.next, index),
            None => chain.first = index,
        }
        if next == NIL {
            chain.last = index;
        }
        chain.len = chain.len.wrapping_add(1);
        let block = self.table.get_mut(index as usize)?;
        *block = Block { next, segment, data: [0; DATA_LEN] };
        copy_prefix(&mut block.data, data);
        Some(index)
    }

    /// Copies the parts into a chain of at least one block, with `segment_len` bytes in each.
    pub(super) fn gather(&mut self, parts: &[&[u8]], segment_len: usize) -> Chain {
        let (mut chain, mut filled) = (Chain::EMPTY, 0);
        self.insert(&mut chain, NIL, 1, &[]);
        for &(mut part) in parts {
            while !part.is_empty() {
                if filled == segment_len {
                    let Chain { last, len, .. } = chain;
                    self.insert(&mut chain, last, len.wrapping_add(1), &[]);
                    filled = 0;
                }
                let block = self.table.get_mut(chain.last as usize);
                let Some(room) = block.and_then(|it| it.data.get_mut(filled..segment_len)) else {
                    break;
                };
                copy_prefix(room, part);
                filled = filled.wrapping_add(room.len().min(part.len()));
                part = part.get(room.len()..).unwrap_or_default();
            }
        }
        chain
    }

    /// Frees a whole chain in one step, and says how many blocks it had.
    pub(super) fn free(&mut self, chain: &mut Chain) -> u32 {
        let chain = core::mem::replace(chain, Chain::EMPTY);
        if let Some(last) = self.table.get_mut(chain.last as usize) {
            last.next = core::mem::replace(&mut self.pool.free, chain.first);
            self.pool.in_use = self.pool.in_use.wrapping_sub(chain.len);
        }
        chain.len
    }
}
