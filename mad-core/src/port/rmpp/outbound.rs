//! An outgoing transfer: a send whose slot is loaded with one segment after another.

use super::control::{Control, opposite};
use super::sender::Sender;
use super::{Context, Geometry, PAYLOAD_LEN, inbound};
use crate::driver::Incoming;
use crate::port::admission::admit;
use crate::port::blocks::Chain;
use crate::port::slot::{Phase, SendFlags, Slot};
use crate::service::UNLIMITED_RETRIES;
use crate::wire::field::copy_prefix;
use crate::wire::{Mad, Method, RmppStatus, RmppType};
use crate::{Address, AgentId, Counter, Error, RmppMode, SendFailure, SendId, SendOptions};

/// How long a receiver may be silent (policy). It is less than the time for which one remembers a
/// finished transfer, so that no repeat is taken for a new message.
const SILENCE_NANOS: u64 = 8_000_000_000;
/// How often in a row the hardware may fail a segment (policy).
const MAX_ERRORS: u8 = 7;

record! {
    pub(in crate::port) struct Outbound {
        sender: Sender,
        /// The blocks of the last acknowledged segment, and of the one in the slot.
        base: u32,
        cursor: u32,
        errors: u8,
    }
}

/// Takes a copy of a message that can be sent now, and begins its transfer.
pub(super) fn send(
    rmpp: &mut Context<'_, '_>,
    agent: AgentId,
    mad: &Mad,
    data: &[&[u8]],
    options: &SendOptions,
) -> Result<SendId, Error> {
    let mode = rmpp.sends.agents.get_open(agent)?.rmpp;
    let geometry = Geometry::of(mad.class()).ok_or(Error::ClassHasNoRmpp(mad.class()))?;
    if mode != RmppMode::ByService {
        return Err(Error::AgentHasNoRmpp);
    }
    let len = data.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
    let segment_len = (geometry.data_len() as usize).max(1);
    let free = rmpp.blocks.available() as usize;
    if len.div_ceil(segment_len).max(1) > free {
        let free = free.saturating_mul(segment_len);
        return Err(Error::NoRoomForMessage { needed: len, free });
    }
    // The ACKs of two such transfers could not be told apart.
    if mad.is_response() && find(rmpp, mad, mad.method(), &options.address).is_some() {
        return Err(Error::DuplicateTid(mad.tid()));
    }
    let id = admit(rmpp.sends, rmpp.device, agent, mad, options, SendFlags::SEGMENTED, None)?;
    let chain = rmpp.blocks.gather(data, segment_len);
    start(rmpp, id.index, chain, len as u32);
    Ok(id)
}

fn start(rmpp: &mut Context<'_, '_>, index: u32, chain: Chain, data_len: u32) -> Option<()> {
    let Incoming { mad, source: to, .. } = rmpp.sends.slots.get(index)?.packet;
    let sender = Sender::new(chain.len, inbound::first_window(rmpp, &mad, &to));
    let transfer = rmpp.transfers.get_mut(index as usize)?;
    (transfer.chain, transfer.data_len) = (chain, data_len);
    transfer.outbound = Outbound { sender, base: chain.first, cursor: chain.first, errors: 0 };
    carry_on(rmpp, index)
}

/// The outgoing transfer with this MAD's TID and class, and this method, to that port.
pub(super) fn find(
    rmpp: &mut Context<'_, '_>,
    mad: &Mad,
    method: Method,
    peer: &Address,
) -> Option<u32> {
    rmpp.find(mad, &|slot| {
        slot.flags.intersects(SendFlags::SEGMENTED | SendFlags::ACKNOWLEDGED)
            && slot.mad().method() == method
            && slot.peer().is_port_of(peer)
    })
}

/// The transfer that this packet comes back against.
pub(super) fn find_for(rmpp: &mut Context<'_, '_>, incoming: &Incoming) -> Option<u32> {
    find(rmpp, &incoming.mad, opposite(incoming.mad.method()), &incoming.source)
}

/// A request that nobody acknowledges takes no longer than a short one that nobody answers.
fn silence_limit(slot: &Slot, sender: &Sender) -> u64 {
    let is_request =
        slot.flags.contains(SendFlags::AWAITS_RESPONSE) && slot.mad().method() != Method::SEND;
    let retries = slot.retries_allowed;
    match retries {
        UNLIMITED_RETRIES => u64::MAX,
        _ if is_request && sender.acknowledged == 0 => {
            slot.timeout.saturating_mul(retries.wrapping_add(1).into())
        }
        _ => SILENCE_NANOS,
    }
}

/// Sends a detached slot's next segment, or starts its wait.
fn carry_on(rmpp: &mut Context<'_, '_>, index: u32) -> Option<()> {
    let (slot, transfer) = (rmpp.sends.slots.get(index)?, rmpp.transfers.get_mut(index as usize)?);
    let Outbound { sender, .. } = &mut transfer.outbound;
    let Some(number) = sender.next_segment() else {
        let wait = sender.start_wait(rmpp.sends.state.now, silence_limit(slot, sender));
        return rmpp.sends.wait(index, wait);
    };
    let (segments, acknowledged) = (sender.segments, sender.acknowledged);
    let outbound = &mut transfer.outbound;
    outbound.base = rmpp.blocks.seek(outbound.base, acknowledged);
    let is_ahead = rmpp.blocks.get(outbound.cursor)?.segment > number;
    outbound.cursor =
        rmpp.blocks.seek(if is_ahead { outbound.base } else { outbound.cursor }, number);

    let mad = &mut slot.packet.mad;
    let geometry = Geometry::of(mad.class())?;
    let padding = segments.wrapping_mul(geometry.data_len()).wrapping_sub(transfer.data_len);
    let length = match number {
        1 => segments.wrapping_mul(PAYLOAD_LEN).wrapping_sub(padding),
        _ if number == segments => PAYLOAD_LEN.wrapping_sub(padding),
        _ => 0,
    };
    let mut header = mad.rmpp_mut()?;
    header.set_version(Mad::RMPP_VERSION).set_packet_type(RmppType::DATA);
    header.set_status(RmppStatus::NORMAL).set_active(true);
    header.set_first(number == 1).set_last(number == segments);
    header.set_segment(number).set_length_or_window(length);
    copy_prefix(mad.data_mut(), &rmpp.blocks.get(outbound.cursor)?.data);
    rmpp.sends.enqueue(index)
}

/// A segment of a detached slot has left, or has failed to. It is always safe to send one again.
pub(super) fn segment_ended(
    rmpp: &mut Context<'_, '_>,
    index: u32,
    result: Result<(), SendFailure>,
) -> Option<()> {
    let (slot, transfer) = (rmpp.sends.slots.get(index)?, rmpp.transfers.get_mut(index as usize)?);
    let outbound = &mut transfer.outbound;
    let Err(failure) = result else {
        outbound.errors = 0;
        return carry_on(rmpp, index);
    };
    outbound.errors = outbound.errors.saturating_add(1);
    if failure == SendFailure::QpLost
        || outbound.errors > MAX_ERRORS && slot.retries_allowed != UNLIMITED_RETRIES
    {
        return fail(rmpp, index, failure);
    }
    if outbound.errors <= MAX_ERRORS {
        rmpp.sends.counts.bump(Counter::Retries);
        return rmpp.sends.enqueue(index);
    }
    // A lasting fault must not keep the port spinning, so the segment counts as lost.
    let wait = outbound.sender.start_wait(rmpp.sends.state.now, u64::MAX);
    rmpp.sends.wait(index, wait)
}

/// No ACK has come in time.
pub(super) fn expire(rmpp: &mut Context<'_, '_>, index: u32) -> Option<()> {
    let (slot, transfer) = (rmpp.sends.slots.get(index)?, rmpp.transfers.get_mut(index as usize)?);
    let sender = &mut transfer.outbound.sender;
    if !sender.time_out(silence_limit(slot, sender)) {
        rmpp.sends.counts.bump(Counter::Timeouts);
        return fail(rmpp, index, SendFailure::TimedOut);
    }
    rmpp.sends.counts.bump(Counter::Retries);
    carry_on(rmpp, index)
}

/// Gives up a detached transfer.
fn fail(rmpp: &mut Context<'_, '_>, index: u32, failure: SendFailure) -> Option<()> {
    abort(rmpp, index, RmppStatus::TOO_MANY_RETRIES);
    rmpp.sends.conclude(index, Err(failure))
}

/// Frees the data, and tells a receiver that has some of it to wait for no more.
#[inline(never)]
pub(super) fn abort(rmpp: &mut Context<'_, '_>, index: u32, status: RmppStatus) -> Option<()> {
    free(rmpp, index)?;
    (rmpp.transfers.get(index as usize)?.outbound.sender.acknowledged != 0).then_some(())?;
    rmpp.sends.counts.bump(Counter::TransfersAborted);
    let segment = rmpp.sends.slots.get(index)?.packet;
    Control::abort(status).send(rmpp.sends, &segment, segment.mad.method())
}

/// Ends RMPP's part in a send; `None` if that had ended already.
pub(super) fn free<'c>(rmpp: &'c mut Context<'_, '_>, index: u32) -> Option<&'c mut Slot> {
    let slot =
        rmpp.sends.slots.get(index).filter(|slot| slot.flags.contains(SendFlags::SEGMENTED))?;
    slot.flags.remove(SendFlags::SEGMENTED);
    rmpp.blocks.free(&mut rmpp.transfers.get_mut(index as usize)?.chain);
    Some(slot)
}

pub(super) fn take_ack(
    rmpp: &mut Context<'_, '_>,
    index: u32,
    ack: &Incoming,
) -> Result<(), RmppStatus> {
    let (Some(header), Some(slot), Some(transfer)) =
        (ack.mad.rmpp(), rmpp.sends.slots.get(index), rmpp.transfers.get_mut(index as usize))
    else {
        return Ok(());
    };
    let (sender, segment) = (&mut transfer.outbound.sender, header.segment());
    let (flags, phase, timeout) = (slot.flags, slot.phase, slot.timeout);
    // Tells the responder that it has all of the request, and may send one segment of its own.
    let turn_around = Control::ack(0, 1);
    if flags.contains(SendFlags::ACKNOWLEDGED) {
        // Answering any other ACK could start an exchange of them that never ends.
        if segment == sender.segments {
            turn_around.answer(rmpp.sends, ack);
        }
        return Ok(());
    }
    let has_changed = sender.take_ack(rmpp.sends.state.now, segment, header.length_or_window())?;
    if !sender.is_finished() {
        if has_changed && phase == Phase::Waiting {
            rmpp.sends.detach(index);
            carry_on(rmpp, index);
        }
    } else if !flags.contains(SendFlags::AWAITS_RESPONSE) {
        free(rmpp, index);
        rmpp.sends.conclude(index, Ok(()));
    } else if let Some(slot) = free(rmpp, index) {
        slot.flags.insert(SendFlags::ACKNOWLEDGED);
        turn_around.answer(rmpp.sends, ack);
        if phase != Phase::Posted {
            rmpp.sends.detach(index);
            rmpp.sends.wait(index, timeout);
        }
    }
    Ok(())
}
