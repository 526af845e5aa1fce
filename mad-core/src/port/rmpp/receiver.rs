//! Puts the segments of one message in order, and decides when to acknowledge.

use super::{Geometry, PAYLOAD_LEN};
use crate::port::blocks::{Blocks, Chain};
use crate::slots::NIL;
use crate::wire::{Mad, Rmpp, RmppStatus};

/// What is to be done about a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    /// It is a repeat, or beyond the window or the end.
    Drop,
    /// It has been acknowledged before, so its sender has missed that.
    AcknowledgeAgain,
    /// It belongs after this block.
    Store(u32),
}

record! {
    pub(in crate::port) struct Receiver {
        /// The last segment that has come in order, and its block.
        in_order: u32,
        block: u32,
        acknowledged: u32,
        /// The last segment that may be sent.
        window: u32,
        /// The segments that the first one announced, and the number of the last; 0 if unknown.
        announced: u32,
        last: u32,
        /// The bytes of data in the last.
        last_len: u32,
    }
}

impl Receiver {
    pub(super) fn new(announced: u32) -> Self {
        Self { block: NIL, window: 1, announced, ..zerocopy::FromZeros::new_zeroed() }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.last != 0 && self.in_order == self.last
    }

    /// The bytes of data in a finished message.
    pub(super) fn data_len(&self, geometry: Geometry) -> u32 {
        self.last.wrapping_sub(1).wrapping_mul(geometry.data_len()).wrapping_add(self.last_len)
    }

    /// The segment and the window for an ACK.
    pub(super) fn acknowledge(&mut self) -> (u32, u32) {
        self.acknowledged = self.in_order;
        (self.in_order, self.window)
    }

    /// Only the segments beyond a gap are searched, and the window bounds those.
    pub(super) fn check(
        &self,
        blocks: &Blocks<'_>,
        chain: &Chain,
        header: &Rmpp<&Mad>,
    ) -> Result<Verdict, RmppStatus> {
        let number = header.segment();
        if self.is_finished() || number <= self.acknowledged {
            return Ok(Verdict::AcknowledgeAgain);
        }
        if number > self.window || self.last != 0 && number > self.last || number <= self.in_order {
            return Ok(Verdict::Drop);
        }
        let is_highest = blocks.get(chain.last).is_none_or(|last| last.segment < number);
        let previous = if is_highest { chain.last } else { blocks.seek(self.block, number) };
        if blocks.get(previous).is_some_and(|block| block.segment == number) {
            return Ok(Verdict::Drop);
        }
        if header.is_last() && !(is_highest && (self.announced == 0 || self.announced == number)) {
            return Err(RmppStatus::INCONSISTENT_LAST);
        }
        Ok(Verdict::Store(previous))
    }

    /// Takes in a segment that has been put in this block, and says whether to acknowledge now.
    /// A used window is opened by `growth` segments.
    pub(super) fn advance(
        &mut self,
        blocks: &Blocks<'_>,
        (chain, mut next): (&Chain, u32),
        (header, geometry): (&Rmpp<&Mad>, Geometry),
        growth: u32,
    ) -> Result<bool, RmppStatus> {
        if header.is_last() {
            let padding = PAYLOAD_LEN.saturating_sub(header.length_or_window());
            (self.last, self.last_len) =
                (header.segment(), geometry.data_len().saturating_sub(padding));
        }
        while let Some(block) = blocks.get(next)
            && block.segment == self.in_order.wrapping_add(1)
        {
            (self.in_order, self.block, next) = (block.segment, next, block.next);
        }
        if self.is_finished() {
            return Ok(true);
        }
        if self.announced != 0 && self.in_order >= self.announced {
            return Err(RmppStatus::INCONSISTENT_LAST);
        }
        if self.in_order == self.window {
            self.window = self.window.saturating_add(growth);
            return Ok(true);
        }
        // Each gap is reported once, so that the sender need not wait for its timer.
        Ok(chain.len > self.in_order && self.in_order > self.acknowledged)
    }
}
