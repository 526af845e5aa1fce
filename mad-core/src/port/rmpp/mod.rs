//! The reliable multi-packet protocol, which carries messages longer than one MAD.
//!
//! `sender` and `receiver` have the rules of the two ends. `outbound` and `inbound` tie them to the
//! port's slots and timers, and this file gives each packet to the right one.

pub(super) mod control;
mod inbound;
mod outbound;
mod reading;
mod receiver;
mod sender;

use core::fmt;

use zerocopy::IntoBytes;

use self::control::Control;
use self::inbound::Inbound;
use self::outbound::Outbound;
use self::reading::Cursor;
use super::arena::{Layout, Tables};
use super::blocks::{Blocks, Chain, Pool};
use super::device::Device;
use super::dispatcher::Dispatcher;
use super::shrunk_storage;
use super::slot::{Phase, QUEUE, SendFlags, Slot};
use super::transactions::Transactions;
use crate::driver::Incoming;
use crate::slots::List;
use crate::wire::field::copy_prefix;
use crate::wire::{Class, Mad, Rmpp, RmppStatus, RmppType};
use crate::{AgentId, Counter, Error, Event, Received, RmppMode, SendFailure, SendId, SendOptions};

/// The bytes of a segment that follow the RMPP header: the class's header, and data.
const PAYLOAD_LEN: u32 = 220;

/// How a class divides a segment.
#[derive(Clone, Copy)]
struct Geometry {
    header_len: usize,
}

impl Geometry {
    fn of(class: Class) -> Option<Self> {
        class.rmpp_header_len().map(|header_len| Self { header_len })
    }

    fn data_len(self) -> u32 {
        Mad::LEN.wrapping_sub(self.header_len) as u32
    }
}

record! {
    /// What a slot with a long message has besides. It is in a table of its own, with the same
    /// index, so that a port without RMPP pays nothing for it.
    pub(super) struct Transfer {
        chain: Chain,
        data_len: u32,
        /// Of a suspended request and its incoming response, each has the other's slot.
        partner: u32,
        outbound: Outbound,
        inbound: Inbound,
    }
}

/// The part of RMPP that is not in the arena.
pub(super) struct State {
    pub pool: Pool,
    transfers: Transfers,
}

impl State {
    pub(super) const EMPTY: Self = Self {
        pool: Pool::EMPTY,
        transfers: Transfers {
            reassembling: List::EMPTY,
            remembered: List::EMPTY,
            inbound: 0,
            last_message: 0,
            cursor: Cursor { message: 0, block: 0 },
        },
    };
}

struct Transfers {
    /// Incoming transfers, unfinished and finished, oldest first, and how many there are.
    reassembling: List<QUEUE>,
    remembered: List<QUEUE>,
    inbound: u32,
    last_message: u32,
    cursor: Cursor,
}

struct Context<'c, 'a> {
    sends: &'c mut Transactions<'a>,
    device: &'c Device,
    state: &'c mut Transfers,
    transfers: &'c mut [Transfer],
    blocks: Blocks<'c>,
}

impl<'c, 'a> Context<'c, 'a> {
    fn of(port: &'c mut Dispatcher<'a>) -> Option<Self> {
        let (transfers, table) = port.layout.cut_rest(port.rest)?;
        let (state, blocks) =
            (&mut port.rmpp.transfers, Blocks { pool: &mut port.rmpp.pool, table });
        Some(Self { sends: &mut port.sends, device: port.device, state, transfers, blocks })
    }

    /// The slot with this MAD's TID and class that `is_wanted` accepts.
    fn find(&mut self, mad: &Mad, is_wanted: &dyn Fn(&Slot) -> bool) -> Option<u32> {
        self.sends.find(mad.tid(), mad.class(), is_wanted)
    }

    /// Frees the message of a slot, which counts against its agent's limit.
    fn free_received(&mut self, agent: u32, index: u32) -> Option<()> {
        let freed = self.blocks.free(&mut self.transfers.get_mut(index as usize)?.chain);
        let agent = self.sends.agents.get(agent)?;
        agent.blocks_held = agent.blocks_held.wrapping_sub(freed);
        Some(())
    }
}

type Send = fn(&mut Dispatcher<'_>, AgentId, &Mad, &[&[u8]], &SendOptions) -> Result<SendId, Error>;
type SegmentEnded = fn(&mut Dispatcher<'_>, u32, Result<(), SendFailure>) -> Option<()>;
type Arena<'t, 'a> = (&'t Layout, &'t mut Tables<'a>);

/// The ways into RMPP, as pointers, so that a program without it does not link its code.
pub(super) struct Engine {
    pub send: Send,
    pub segment_ended: SegmentEnded,
    pub take: fn(&mut Dispatcher<'_>, &Incoming, Option<u32>) -> Option<()>,
    pub expire: fn(&mut Dispatcher<'_>, u32) -> Option<()>,
    pub release: fn(&mut Dispatcher<'_>, u32, bool) -> Option<()>,
    pub discard_messages: fn(&mut Dispatcher<'_>, u32) -> Option<()>,
    pub next_event: fn(&mut Dispatcher<'_>, u32) -> Option<Event>,
    pub read: fn(&mut Dispatcher<'_>, &Received, usize, &mut [u8]) -> Option<()>,
    pub move_tables: fn(&mut State, Arena<'_, '_>, Arena<'_, '_>) -> Option<()>,
}

/// Only [`Limits`](super::Limits) with room for long messages may name it.
pub(super) static ENGINE: Engine = Engine {
    send: |port, agent, headers, data, options| {
        outbound::send(
            &mut Context::of(port).ok_or_else(shrunk_storage)?,
            agent,
            headers,
            data,
            options,
        )
    },
    segment_ended: |port, at, result| outbound::segment_ended(&mut Context::of(port)?, at, result),
    take: |port, incoming, request| take(&mut Context::of(port)?, incoming, request),
    expire: |port, index| expire(&mut Context::of(port)?, index),
    release: |port, index, is_answered| {
        let flags = port.sends.slots.get(index)?.flags;
        flags.intersects(SendFlags::SEGMENTED | SendFlags::SUSPENDED).then_some(())?;
        release(&mut Context::of(port)?, index, is_answered)
    },
    discard_messages: |port, agent| inbound::discard_messages(&mut Context::of(port)?, agent),
    next_event: |port, agent| reading::next_event(&mut Context::of(port)?, agent),
    read: |port, message, from, into| reading::read(&mut Context::of(port)?, message, from, into),
    move_tables,
};

/// There is only one.
impl PartialEq for Engine {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Engine {}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Engine")
    }
}

fn move_tables(
    state: &mut State,
    (old_layout, old): Arena<'_, '_>,
    (new_layout, new): Arena<'_, '_>,
) -> Option<()> {
    let ((transfers, blocks), to) =
        (old_layout.cut_rest(old.rest)?, new_layout.cut_rest(new.rest)?);
    if state.pool.in_use == 0 {
        state.pool = Pool::EMPTY;
    }
    copy_prefix(to.1.as_mut_bytes(), blocks.get(..state.pool.touched as usize)?.as_bytes());
    copy_prefix(to.0.as_mut_bytes(), transfers.get(..old.slots.touched() as usize)?.as_bytes());
    Some(())
}

fn expire(rmpp: &mut Context<'_, '_>, index: u32) -> Option<()> {
    match rmpp.sends.slots.get(index)?.phase.get() {
        Phase::Detached => outbound::expire(rmpp, index),
        _ => inbound::expire(rmpp, index),
    }
}

/// Lets go of a send that is about to be concluded, and of its incoming response.
fn release(rmpp: &mut Context<'_, '_>, index: u32, is_answered: bool) -> Option<()> {
    if rmpp.sends.slots.get(index)?.flags.contains(SendFlags::SUSPENDED) {
        let response = rmpp.transfers.get(index as usize)?.partner;
        inbound::abort(rmpp, response, RmppStatus::UNSPECIFIED);
        inbound::discard(rmpp, response).map(drop)
    } else if is_answered {
        outbound::free(rmpp, index).map(drop)
    } else {
        outbound::abort(rmpp, index, RmppStatus::UNSPECIFIED)
    }
}

/// What is wrong with a packet's header, whichever transfer it is of.
fn check(header: &Rmpp<&Mad>) -> Result<(), RmppStatus> {
    let status = header.status();
    let has_legal_status = match header.packet_type() {
        _ if header.version() != Mad::RMPP_VERSION => return Err(RmppStatus::UNSUPPORTED_VERSION),
        RmppType::DATA | RmppType::ACK => status == RmppStatus::NORMAL,
        RmppType::STOP => status == RmppStatus::RESOURCES_EXHAUSTED,
        RmppType::ABORT => (118..=127).contains(&status.get()),
        _ => return Err(RmppStatus::BAD_TYPE),
    };
    match header.packet_type() {
        _ if !has_legal_status => Err(RmppStatus::BAD_STATUS),
        RmppType::DATA if header.is_first() != (header.segment() == 1) => {
            Err(RmppStatus::INCONSISTENT_FIRST)
        }
        RmppType::ACK if header.length_or_window() < header.segment() => {
            Err(RmppStatus::WINDOW_TOO_SMALL)
        }
        _ => Ok(()),
    }
}

/// Handles a packet with RMPP active; `None` if the port does not run RMPP for its agent. `request`
/// is the open request that it answers, if any.
fn take(rmpp: &mut Context<'_, '_>, incoming: &Incoming, request: Option<u32>) -> Option<()> {
    let header = incoming.mad.rmpp()?;
    let kind = header.packet_type();
    let outbound = if kind == RmppType::DATA { None } else { outbound::find_for(rmpp, incoming) };
    let mut inbound = inbound::find_for(rmpp, incoming);
    if kind == RmppType::DATA && header.is_first() && request.is_some() {
        // An earlier request's finished transfer makes way when its TID is used again.
        inbound.take_if(|old| inbound::forget(rmpp, *old).is_some());
    }
    let agent = match outbound.or(inbound).or(request) {
        Some(index) => rmpp.sends.slots.get(index)?.agent,
        None => rmpp.sends.agents.recipient_of(&incoming.mad)?,
    };
    rmpp.sends.agents.get(agent).filter(|agent| agent.rmpp == RmppMode::ByService)?;

    let verdict = check(&header).and_then(|()| match (kind, outbound) {
        (RmppType::DATA, _) => {
            if inbound.is_none() {
                inbound = begin(rmpp, agent, request, incoming);
            }
            inbound.map_or(Ok(()), |index| inbound::take_segment(rmpp, (agent, index), incoming))
        }
        (RmppType::ACK, Some(index)) => outbound::take_ack(rmpp, index, incoming),
        (RmppType::ACK, None) => {
            let transfer = inbound.and_then(|index| rmpp.transfers.get_mut(index as usize));
            if let Some(transfer) = transfer.filter(|_| header.segment() == 0) {
                transfer.inbound.reply_window = header.length_or_window();
            }
            Ok(())
        }
        _ => Ok(()),
    });
    let status = match verdict {
        Ok(()) if matches!(kind, RmppType::DATA | RmppType::ACK) => return Some(()),
        Ok(()) => header.status(),
        Err(status) => {
            Control::abort(status).answer(rmpp.sends, incoming);
            status
        }
    };
    if let Some(index) = inbound {
        inbound::fail(rmpp, index, SendFailure::Aborted(status));
    }
    // If that was the response to a long request, the request has ended with it.
    if let Some(index) = outbound.and_then(|_| outbound::find_for(rmpp, incoming)) {
        rmpp.sends.counts.bump(Counter::TransfersAborted);
        release(rmpp, index, true);
        rmpp.sends.conclude(index, Err(SendFailure::Aborted(status)));
    }
    Some(())
}

/// Starts a transfer for a segment that belongs to none, if it is a first one that is wanted.
fn begin(
    rmpp: &mut Context<'_, '_>,
    agent: u32,
    request: Option<u32>,
    segment: &Incoming,
) -> Option<u32> {
    let asker = request.and_then(|request| rmpp.sends.slots.get(request));
    let is_being_answered = asker.is_some_and(|slot| slot.flags.contains(SendFlags::SUSPENDED));
    if is_being_answered || !segment.mad.rmpp()?.is_first() {
        rmpp.sends.counts.bump(Counter::DroppedSegments);
        return None;
    }
    inbound::begin(rmpp, agent, request, segment)
}
