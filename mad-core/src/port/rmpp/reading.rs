//! Lends a rejoined message to its agent, until that agent takes its next event.

use super::{Context, Geometry, outbound};
use crate::port::blocks::Chain;
use crate::port::slot::{Phase, Progress};
use crate::wire::field::copy_prefix;
use crate::{Counter, Event, Received};

/// Where the last read ended, so that reading a message in pieces walks its chain only once.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub message: u32,
    pub block: u32,
}

/// The next event of an agent for which the port runs RMPP.
pub(super) fn next_event(rmpp: &mut Context<'_, '_>, index: u32) -> Option<Event> {
    let agent = rmpp.sends.agents.get(index)?;
    agent.blocks_held = agent.blocks_held.wrapping_sub(rmpp.blocks.free(&mut agent.message));
    agent.message_number = 0;
    while drop_repeat(rmpp, index).is_some() {}
    let message = lend(rmpp, index);
    rmpp.sends.agents.get(index)?.next_event(rmpp.sends.slots, message)
}

/// Drops the agent's next event if it repeats a request whose long response is under way.
#[inline(never)]
fn drop_repeat(rmpp: &mut Context<'_, '_>, agent: u32) -> Option<()> {
    let index = rmpp.sends.agents.get(agent)?.next_slot()?;
    let slot = rmpp.sends.slots.get(index)?;
    // A long request is known again by its own transfer.
    (slot.phase == Phase::Received && !slot.progress.contains(Progress::HAS_MESSAGE))
        .then_some(())?;
    let request = slot.packet;
    let method = request.mad.method().response();
    let response = outbound::find(rmpp, &request.mad, method, &request.source)?;
    (rmpp.sends.slots.get(response)?.agent == agent).then_some(())?;
    rmpp.sends.counts.bump(Counter::DroppedRepeats);
    rmpp.sends.agents.get(agent)?.unqueue(rmpp.sends.slots, index);
    Some(())
}

/// Moves the message of the agent's next event to the agent, and gives its id and its length.
fn lend(rmpp: &mut Context<'_, '_>, index: u32) -> Option<(u64, u32)> {
    let agent = rmpp.sends.agents.get(index)?;
    let holder = agent.next_slot()?;
    let slot =
        rmpp.sends.slots.get(holder).filter(|it| it.progress.contains(Progress::HAS_MESSAGE))?;
    slot.progress.remove(Progress::HAS_MESSAGE);
    let transfer = rmpp.transfers.get_mut(holder as usize)?;
    let number = rmpp.state.last_message.wrapping_add(1).max(1);
    (rmpp.state.last_message, agent.message_number) = (number, number);
    agent.message = core::mem::replace(&mut transfer.chain, Chain::EMPTY);
    // The generation tells it from the messages of other ports.
    let id = u64::from(number ^ agent.generation) << 32 | u64::from(index);
    Some((id, transfer.data_len.wrapping_add(slot.mad().headers().len() as u32)))
}

/// Fills `into` from `offset` of a long message; `None` if the message has gone.
pub(super) fn read(
    rmpp: &mut Context<'_, '_>,
    received: &Received,
    offset: usize,
    into: &mut [u8],
) -> Option<()> {
    let id = received.message_id()?;
    let agent = rmpp.sends.agents.get(id as u32)?;
    let message = agent.message_number;
    (message != 0 && message ^ agent.generation == (id >> 32) as u32).then_some(())?;

    let (mad, geometry) = (received.mad(), Geometry::of(received.mad().class())?);
    let header = mad.headers().get(offset..).unwrap_or_default();
    copy_prefix(into, header);
    let mut rest = into.get_mut(header.len()..).unwrap_or_default();
    let (position, segment_len) =
        (offset.saturating_sub(geometry.header_len), geometry.data_len() as usize);
    let segment = (position.checked_div(segment_len)? as u32).wrapping_add(1);
    let mut skip = position.checked_rem(segment_len)?;

    let cursor = rmpp.state.cursor;
    let is_on_the_way = cursor.message == message
        && rmpp.blocks.get(cursor.block).is_some_and(|block| block.segment <= segment);
    let mut next =
        rmpp.blocks.seek(if is_on_the_way { cursor.block } else { agent.message.first }, segment);
    while !rest.is_empty()
        && let Some(block) = rmpp.blocks.get(next)
    {
        let data = block.data.get(skip..segment_len)?;
        copy_prefix(rest, data);
        (rest, skip) = (rest.get_mut(data.len()..).unwrap_or_default(), 0);
        rmpp.state.cursor = Cursor { message, block: next };
        next = block.next;
    }
    Some(())
}
