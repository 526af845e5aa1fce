//! Lends a rejoined message to its agent, until that agent takes its next event.

use super::Geometry;
use super::blocks::Chain;
use crate::port::records::Progress;
use crate::port::{AgentId, Dispatcher, Error, Received};
use crate::wire::field::copy_prefix;

/// Names the message behind a [`Received`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::port) struct Loan {
    agent: AgentId,
    serial: u32,
    pub len: u32,
}

/// Where the last read ended, so that reading a message in pieces walks its chain only once.
#[derive(Clone, Copy, Default)]
pub(in crate::port) struct Cursor {
    serial: u32,
    block: u32,
}

impl Dispatcher<'_> {
    /// Moves a slot's message, if it has one, to its agent.
    #[inline]
    pub(in crate::port) fn lend_message(&mut self, agent: AgentId, index: u32) -> Option<Loan> {
        let slot = &mut self.tables.slots[index];
        if !slot.progress.contains(Progress::HAS_MESSAGE) {
            return None;
        }
        slot.progress.remove(Progress::HAS_MESSAGE);
        let header_len = slot.mad_class().rmpp_header_len()? as u32;
        let transfer = &self.tables.transfers[index];
        let serial = self.state.loans.wrapping_add(1).max(1);
        self.state.loans = serial;
        let record = &mut self.tables.agents[agent.index];
        (record.lent, record.loan) = (transfer.chain, serial);
        Some(Loan { agent, serial, len: header_len.wrapping_add(transfer.data_len) })
    }

    pub(in crate::port) fn end_loan(&mut self, agent: u32) {
        let record = &mut self.tables.agents[agent];
        let chain = core::mem::replace(&mut record.lent, Chain::EMPTY);
        record.loan = 0;
        self.free_received(agent, chain);
    }

    pub(in crate::port) fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        let mad = received.mad();
        let count = received.message_len().saturating_sub(offset).min(into.len());
        let into = into.get_mut(..count).unwrap_or_default();
        let Some((loan, geometry)) = received.loan.zip(Geometry::of(mad.class())) else {
            copy_prefix(into, mad.as_bytes().get(offset..).unwrap_or_default());
            return Ok(count);
        };
        let agent = self.tables.agents.lookup(loan.agent.index);
        let agent = agent.filter(|agent| agent.is(loan.agent) && agent.loan == loan.serial);
        let first_block = agent.ok_or(Error::MessageGone)?.lent.first;

        let header = mad.as_bytes().get(offset..geometry.header_len).unwrap_or_default();
        copy_prefix(into, header);
        let mut rest = into.get_mut(header.len()..).unwrap_or_default();
        let (position, segment_len) =
            (offset.saturating_sub(geometry.header_len), geometry.data_len() as usize);
        let segment = position.checked_div(segment_len).unwrap_or_default().wrapping_add(1);
        let mut skip = position.checked_rem(segment_len).unwrap_or_default();

        let cursor = self.state.cursor;
        let is_on_the_way = cursor.serial == loan.serial
            && self.tables.blocks[cursor.block].segment as usize <= segment;
        let mut next = if is_on_the_way { cursor.block } else { first_block };
        while !rest.is_empty()
            && let Some(block) = self.tables.blocks.lookup(next)
        {
            if block.segment as usize >= segment {
                let data = block.data.get(skip..segment_len).unwrap_or_default();
                copy_prefix(rest, data);
                (rest, skip) = (rest.get_mut(data.len()..).unwrap_or_default(), 0);
            }
            self.state.cursor = Cursor { serial: loan.serial, block: next };
            next = block.next;
        }
        Ok(count)
    }
}
