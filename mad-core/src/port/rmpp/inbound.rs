//! An incoming transfer. It has a slot of its own, which holds its first segment and is remembered
//! for a while after the message is delivered.

use super::control::Control;
use super::receiver::{Receiver, Verdict};
use super::{Context, Geometry, PAYLOAD_LEN, outbound};
use crate::driver::Incoming;
use crate::port::blocks::Chain;
use crate::port::config;
use crate::port::slot::{Phase, Progress, SendFlags, Slot};
use crate::slots::NIL;
use crate::wire::{Mad, RmppStatus};
use crate::{Address, Counter, Instant, SendFailure};

/// How long a transfer may stand still, and how long a finished one is remembered. Linux has these
/// times, but counts the first from the first segment.
const STALL_NANOS: u64 = 40_000_000_000;
const MEMORY_NANOS: u64 = 10_000_000_000;
/// The least that a response may stand still, whatever its request's timeout (policy). A Linux sender
/// spends two seconds on each of its retries.
const RESPONSE_STALL_NANOS: u64 = 10_000_000_000;

record! {
    pub(in crate::port) struct Inbound {
        receiver: Receiver,
        /// When it last got a new segment.
        moved_at: u64,
        /// The window with which the requester lets the response start.
        pub reply_window: u32,
    }
}

fn is_from(slot: &Slot, peer: &Address) -> bool {
    matches!(slot.phase.get(), Phase::Reassembling | Phase::Remembered)
        && slot.peer().is_port_of(peer)
        && slot.peer().qpn() == peer.qpn()
}

pub(super) fn find_for(rmpp: &mut Context<'_, '_>, incoming: &Incoming) -> Option<u32> {
    let mad = &incoming.mad;
    rmpp.find(mad, &|slot| {
        is_from(slot, &incoming.source)
            && (slot.mad().method(), slot.mad().class_version())
                == (mad.method(), mad.class_version())
    })
}

/// The window with which a message starts: 1, unless it answers a transfer that gave more.
pub(super) fn first_window(rmpp: &mut Context<'_, '_>, mad: &Mad, peer: &Address) -> u32 {
    let request = rmpp.find(mad, &|slot| is_from(slot, peer)).filter(|_| mad.is_response());
    let transfer = request.and_then(|index| rmpp.transfers.get(index as usize));
    transfer.map_or(1, |transfer| transfer.inbound.reply_window.max(1))
}

/// How many more blocks the agent's limit and the pool both allow.
fn room_of(rmpp: &mut Context<'_, '_>, agent: u32) -> u32 {
    let own = rmpp.sends.agents.get(agent).map_or(0, |it| {
        config::blocks_for(it.reassembly_limit as usize).saturating_sub(it.blocks_held)
    });
    own.min(rmpp.blocks.available())
}

/// Starts a transfer at its first segment. `request` is the open request that it answers, if any.
pub(super) fn begin(
    rmpp: &mut Context<'_, '_>,
    agent: u32,
    request: Option<u32>,
    first: &Incoming,
) -> Option<u32> {
    let header = first.mad.rmpp()?;
    let announced = header.length_or_window().div_ceil(PAYLOAD_LEN);
    let needed = if header.is_last() { 1 } else { announced.max(1) };
    let is_full = rmpp.state.inbound >= rmpp.device.config.limits().transfer_places();
    if needed > room_of(rmpp, agent)
        || request.is_none() && !rmpp.sends.agents.get(agent)?.has_room_for_request()
        || is_full
            && rmpp.state.remembered.first().and_then(|oldest| forget(rmpp, oldest)).is_none()
    {
        refuse(rmpp, agent, request, first);
        return None;
    }
    let (index, slot) = rmpp.sends.slots.take()?;
    (slot.packet, slot.agent, slot.phase) = (*first, agent, Phase::Reassembling.into());
    let transfer = rmpp.transfers.get_mut(index as usize)?;
    (transfer.chain, transfer.partner) = (Chain::EMPTY, request.unwrap_or(NIL));
    transfer.inbound = Inbound { receiver: Receiver::new(announced), moved_at: 0, reply_window: 0 };
    rmpp.state.inbound = rmpp.state.inbound.wrapping_add(1);
    rmpp.state.reassembling.push_back(rmpp.sends.slots, index);
    rmpp.sends.index(index);
    let limit = stall_limit(rmpp, index)?;
    rmpp.sends.set_timer(index, Some(limit));
    match request {
        Some(request) => suspend(rmpp, request, index)?,
        None => {
            // Its place in the agent's queue is taken now, so that it is there at the end.
            let agent = rmpp.sends.agents.get(agent)?;
            agent.receives_queued = agent.receives_queued.wrapping_add(1);
        }
    }
    Some(index)
}

/// Stops a request's timer and its retries, for as long as its response is coming.
fn suspend(rmpp: &mut Context<'_, '_>, request: u32, response: u32) -> Option<()> {
    // If it is long, the response shows that all of it has arrived.
    if let Some(slot) = outbound::free(rmpp, request) {
        slot.flags.insert(SendFlags::ACKNOWLEDGED);
    }
    rmpp.transfers.get_mut(request as usize)?.partner = response;
    let slot = rmpp.sends.slots.get(request)?;
    slot.flags.insert(SendFlags::SUSPENDED);
    if slot.phase != Phase::Posted {
        rmpp.sends.detach(request);
        rmpp.sends.slots.get(request)?.phase = Phase::Suspended.into();
    }
    Some(())
}

fn stall_limit(rmpp: &mut Context<'_, '_>, index: u32) -> Option<u64> {
    let request = rmpp.sends.slots.get(rmpp.transfers.get(index as usize)?.partner);
    Some(request.map_or(STALL_NANOS, |it| { it.timeout }.clamp(RESPONSE_STALL_NANOS, STALL_NANOS)))
}

/// Stops the sender of a message that does not fit, and tells the agent.
#[cold]
fn refuse(rmpp: &mut Context<'_, '_>, agent: u32, request: Option<u32>, segment: &Incoming) {
    rmpp.sends.counts.bump(Counter::TransfersRefused);
    Control::STOP.answer(rmpp.sends, segment);
    if let Some(request) = request {
        outbound::free(rmpp, request);
        rmpp.sends.conclude(request, Err(SendFailure::ResponseTooLong));
    } else {
        rmpp.sends.deliver(agent, segment, Phase::Refused);
    }
}

pub(super) fn take_segment(
    rmpp: &mut Context<'_, '_>,
    (agent, index): (u32, u32),
    incoming: &Incoming,
) -> Result<(), RmppStatus> {
    let has_room = room_of(rmpp, agent) != 0;
    let (Some(header), Some(geometry), Some(transfer), Some(owner)) = (
        incoming.mad.rmpp(),
        Geometry::of(incoming.mad.class()),
        rmpp.transfers.get_mut(index as usize),
        rmpp.sends.agents.get(agent),
    ) else {
        return Ok(());
    };
    let (chain, inbound) = (&mut transfer.chain, &mut transfer.inbound);
    let verdict = inbound.receiver.check(&rmpp.blocks, chain, &header)?;
    let must_acknowledge = match verdict {
        Verdict::Drop => {
            rmpp.sends.counts.bump(Counter::DroppedSegments);
            false
        }
        Verdict::AcknowledgeAgain => true,
        Verdict::Store(_) if !has_room => {
            let request = discard(rmpp, index);
            refuse(rmpp, agent, request, incoming);
            return Ok(());
        }
        Verdict::Store(previous) => {
            let block = rmpp.blocks.insert(chain, previous, header.segment(), incoming.mad.data());
            owner.blocks_held = owner.blocks_held.wrapping_add(1);
            inbound.moved_at = rmpp.sends.state.now.as_nanos();
            let growth = (rmpp.device.opened.depths().receive() as u32 / 8).max(1);
            let stored = (&*chain, block.unwrap_or(NIL));
            inbound.receiver.advance(&rmpp.blocks, stored, (&header, geometry), growth)?
        }
    };
    if must_acknowledge {
        let (segment, window) = inbound.receiver.acknowledge();
        Control::ack(segment, window).answer(rmpp.sends, incoming);
    }
    if matches!(verdict, Verdict::Store(_)) && inbound.receiver.is_finished() {
        deliver(rmpp, index, geometry);
    }
    Ok(())
}

/// Moves a transfer from the unfinished ones to the remembered, and gives its request, if it has
/// one. That is left detached, unless it is posted.
fn stop_reassembling(rmpp: &mut Context<'_, '_>, index: u32) -> Option<u32> {
    rmpp.state.reassembling.remove(rmpp.sends.slots, index);
    rmpp.state.remembered.push_back(rmpp.sends.slots, index);
    rmpp.sends.slots.get(index)?.phase = Phase::Remembered.into();
    rmpp.sends.set_timer(index, Some(MEMORY_NANOS));
    let request = rmpp.transfers.get(index as usize)?.partner;
    if let Some(slot) = rmpp.sends.slots.get(request) {
        slot.flags.remove(SendFlags::SUSPENDED);
        return Some(request);
    }
    let agent = rmpp.sends.agents.get(rmpp.sends.slots.get(index)?.agent)?;
    agent.receives_queued = agent.receives_queued.wrapping_sub(1);
    None
}

#[inline(never)]
fn deliver(rmpp: &mut Context<'_, '_>, index: u32, geometry: Geometry) -> Option<()> {
    let request = stop_reassembling(rmpp, index);
    rmpp.sends.counts.bump(Counter::TransfersReceived);
    let &mut Slot { packet, agent, .. } = rmpp.sends.slots.get(index)?;
    let holder = match request {
        Some(request) => rmpp.sends.deliver_response(request, &packet).map(|()| request),
        None => rmpp.sends.deliver(agent, &packet, Phase::Received),
    };
    let Some(holder) = holder else { return rmpp.free_received(agent, index) };
    let transfer = rmpp.transfers.get_mut(index as usize)?;
    let chain = core::mem::replace(&mut transfer.chain, Chain::EMPTY);
    let data_len = transfer.inbound.receiver.data_len(geometry);
    let message = rmpp.transfers.get_mut(holder as usize)?;
    (message.chain, message.data_len) = (chain, data_len);
    rmpp.sends.slots.get(holder)?.progress.insert(Progress::HAS_MESSAGE);
    Some(())
}

/// Discards a transfer that is not finished, and gives its request as [`stop_reassembling`] does.
/// One that is finished stays remembered.
pub(super) fn discard(rmpp: &mut Context<'_, '_>, index: u32) -> Option<u32> {
    let agent = rmpp.sends.slots.get(index).filter(|slot| slot.phase == Phase::Reassembling)?.agent;
    rmpp.sends.counts.bump(Counter::TransfersAborted);
    let request = stop_reassembling(rmpp, index);
    rmpp.free_received(agent, index);
    forget(rmpp, index);
    request
}

/// Discards a transfer that cannot go on. Its request is sent again if it has a retry left.
pub(super) fn fail(rmpp: &mut Context<'_, '_>, index: u32, failure: SendFailure) -> Option<()> {
    let request = discard(rmpp, index)?;
    // A posted one starts its wait again when it has left.
    rmpp.sends.slots.get(request).filter(|slot| slot.phase == Phase::Suspended)?;
    rmpp.sends.retry(request, failure)
}

/// Tells the sender of an unfinished transfer to send no more.
#[inline(never)]
pub(super) fn abort(rmpp: &mut Context<'_, '_>, index: u32, status: RmppStatus) -> Option<()> {
    let first =
        rmpp.sends.slots.get(index).filter(|slot| slot.phase == Phase::Reassembling)?.packet;
    Control::abort(status).answer(rmpp.sends, &first);
    Some(())
}

/// It does nothing to a transfer that is not finished.
pub(super) fn forget(rmpp: &mut Context<'_, '_>, index: u32) -> Option<()> {
    rmpp.sends.slots.get(index).filter(|slot| slot.phase == Phase::Remembered)?;
    rmpp.state.remembered.remove(rmpp.sends.slots, index);
    rmpp.state.inbound = rmpp.state.inbound.wrapping_sub(1);
    rmpp.sends.set_timer(index, None);
    rmpp.sends.unindex(index);
    rmpp.sends.slots.free(index).map(drop)
}

pub(super) fn expire(rmpp: &mut Context<'_, '_>, index: u32) -> Option<()> {
    if forget(rmpp, index).is_some() {
        return Some(());
    }
    // The timer is not moved for each segment, so it may only have to be started again.
    let moved_at = Instant::from_nanos(rmpp.transfers.get(index as usize)?.inbound.moved_at);
    let deadline = moved_at.plus_nanos(stall_limit(rmpp, index)?).as_nanos();
    if let left @ 1.. = deadline.saturating_sub(rmpp.sends.state.now.as_nanos()) {
        rmpp.sends.set_timer(index, Some(left));
        return Some(());
    }
    abort(rmpp, index, RmppStatus::TOTAL_TIME_TOO_LONG);
    fail(rmpp, index, SendFailure::TimedOut)
}

/// Discards the incoming transfers and the long requests of an agent that is leaving.
pub(super) fn discard_messages(rmpp: &mut Context<'_, '_>, agent: u32) -> Option<()> {
    for list in [rmpp.state.remembered, rmpp.state.reassembling] {
        let mut next = list.first();
        while let Some(index) = next {
            next = list.after(rmpp.sends.slots, index);
            if rmpp.sends.slots.get(index)?.agent == agent && forget(rmpp, index).is_none() {
                abort(rmpp, index, RmppStatus::UNSPECIFIED);
                discard(rmpp, index);
            }
        }
    }
    let events = rmpp.sends.agents.get(agent)?.events;
    let mut index = events.first()?;
    loop {
        let slot = rmpp.sends.slots.get(index)?;
        if slot.phase == Phase::Received && slot.progress.contains(Progress::HAS_MESSAGE) {
            rmpp.free_received(agent, index);
        }
        index = events.after(rmpp.sends.slots, index)?;
    }
}
