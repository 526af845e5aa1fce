//! The pool of blocks, each of which holds one segment's data.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::port::Dispatcher;
use crate::port::records::{NIL, record};
use crate::wire::field::copy_prefix;

/// The least and the most data that a segment of any class carries.
pub(in crate::port) const LEAST_DATA_LEN: usize = 192;
const MOST_DATA_LEN: usize = 216;

record! {
    pub(in crate::port) struct Block {
        pub next: u32,
        pub segment: u32,
        pub data: [u8; MOST_DATA_LEN],
    }

    /// Blocks in the order of their segments. With no blocks, its ends mean nothing.
    pub(in crate::port) struct Chain {
        pub first: u32,
        pub last: u32,
        pub len: u32,
    }
}

impl Chain {
    pub(in crate::port) const EMPTY: Self = Self { first: NIL, last: NIL, len: 0 };
}

impl Dispatcher<'_> {
    pub(super) fn free_block_count(&self) -> u32 {
        self.tables.blocks.len().wrapping_sub(self.state.blocks_in_use)
    }

    /// Adds a block to a chain, after `previous` or, with none, as its only one. The caller has
    /// seen that one is free.
    pub(super) fn insert_block(
        &mut self,
        chain: &mut Chain,
        previous: u32,
        segment: u32,
        data: &[u8],
    ) -> u32 {
        let mut index = self.state.free_blocks;
        if index == NIL {
            index = self.state.blocks_touched;
            self.state.blocks_touched = index.wrapping_add(1);
        } else {
            self.state.free_blocks = self.tables.blocks[index].next;
        }
        self.state.blocks_in_use = self.state.blocks_in_use.wrapping_add(1);

        let mut block = Block { next: NIL, segment, data: [0; MOST_DATA_LEN] };
        copy_prefix(&mut block.data, data);
        if chain.len == 0 {
            chain.first = index;
        } else {
            block.next = self.tables.blocks[previous].next;
            self.tables.blocks[previous].next = index;
        }
        if block.next == NIL {
            chain.last = index;
        }
        chain.len = chain.len.wrapping_add(1);
        self.tables.blocks[index] = block;
        index
    }

    /// Frees a whole chain in one step.
    pub(super) fn free_chain(&mut self, chain: Chain) {
        if chain.len != 0 {
            self.tables.blocks[chain.last].next = self.state.free_blocks;
            self.state.free_blocks = chain.first;
            self.state.blocks_in_use = self.state.blocks_in_use.wrapping_sub(chain.len);
        }
    }

    /// Frees a received message, which counts against its agent's limit.
    pub(in crate::port) fn free_received(&mut self, agent: u32, chain: Chain) {
        let agent = &mut self.tables.agents[agent];
        agent.blocks_held = agent.blocks_held.wrapping_sub(chain.len);
        self.free_chain(chain);
    }
}
