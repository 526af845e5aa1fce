//! Takes an agent's send in: checks it, routes it, and gives it a slot and a TID.

use super::agent::Agent;
use super::dispatcher::{Dispatcher, State};
use super::slot::{SendFlags, Slot};
use super::tids::Tids;
use super::transactions::Transactions;
use super::{Counter, SHRUNK_STORAGE};
use crate::directed::Hop;
use crate::driver::Interface;
use crate::wire::field::copy_prefix;
use crate::wire::{Class, Lid, Mad, Method, Qpn};
use crate::{Address, AgentId, Error, RmppMode, SendId, SendOptions, TidPolicy};

/// [`admit`] for an RMPP segment, which may be a whole message, or a directed SMP, which changes on
/// its way out.
#[inline(never)]
pub(super) fn admit_special(
    state: &mut State,
    storage: &mut [u8],
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
) -> Result<SendId, Error> {
    let owner = state.layout.cut_agents(storage).and_then(|(agents, _)| agents.get(agent.index));
    if mad.is_rmpp() && owner.is_some_and(|it| it.rmpp == RmppMode::ByService) {
        return admit_long(state, storage, agent, mad.as_bytes(), options);
    }
    let mut mad = *mad;
    let hop = state.device.depart(&mut mad).map_err(Error::Route)?;
    let flags = if hop == Some(Hop::Local) { SendFlags::LOCAL } else { SendFlags::empty() };
    let id = admit(state, storage, agent, &mad, options, flags)?;
    if let Some(slot) = state.layout.cut(storage).and_then(|tables| tables.slots.get(id.index)) {
        slot.aim(hop);
    }
    Ok(id)
}

/// [`admit`] for a message that RMPP is to send.
pub(super) fn admit_long(
    state: &mut State,
    storage: &mut [u8],
    agent: AgentId,
    message: &[u8],
    options: &SendOptions,
) -> Result<SendId, Error> {
    let mut mad = Mad::ZERO;
    copy_prefix(mad.as_bytes_mut(), message);
    let dispatcher = &mut Dispatcher::new(state, storage);
    let (engine, mut rmpp) =
        dispatcher.as_mut().and_then(Dispatcher::rmpp).ok_or(Error::AgentHasNoRmpp)?;
    let data = (engine.check)(&mut rmpp, agent, &mad, message, &options.address)?;
    let id = admit(state, storage, agent, &mad, options, SendFlags::SEGMENTED)?;
    let dispatcher = &mut Dispatcher::new(state, storage);
    dispatcher
        .as_mut()
        .and_then(Dispatcher::rmpp)
        .and_then(|(engine, mut rmpp)| (engine.start)(&mut rmpp, id.index, data));
    Ok(id)
}

/// Gives a send its slot, and queues it unless it is segmented. `flags` says whether it is that, or
/// local.
#[inline(never)]
pub(super) fn admit(
    state: &mut State,
    storage: &mut [u8],
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
    flags: SendFlags,
) -> Result<SendId, Error> {
    let Dispatcher { mut sends, device, .. } =
        Dispatcher::cut(state, storage).ok_or(SHRUNK_STORAGE)?;
    let owner = sends.agents.get_open(agent)?;
    if sends.slots.sends >= device.config.limits().sends {
        return Err(Error::TooManySends);
    }
    let (class, to, is_response) = (mad.class(), &options.address, mad.is_response());
    if to.link_layer() != device.opened.link_layer() {
        return Err(Error::WrongLinkLayer(device.opened.link_layer()));
    }
    let mut flags = flags;
    if class.is_subnet_management() {
        flags.insert(SendFlags::SMI);
        // A directed route needs no LID.
        let has_way = class == Class::SUBNET_DIRECTED_ROUTE || has_way(to);
        let is_lost = sends.state.qp(Interface::Smi).is_lost() && !flags.contains(SendFlags::LOCAL);
        check(
            owner,
            Interface::Smi,
            class,
            is_response || has_way && to.qpn() == Qpn::SMI,
            is_lost,
        )?;
    } else {
        let is_lost = sends.state.qp(Interface::Gsi).is_lost();
        check(
            owner,
            Interface::Gsi,
            class,
            has_way(to) && to.qpn() != Qpn::SMI || is_response,
            is_lost,
        )?;
    }
    if options.retry_on_send_error {
        flags.insert(SendFlags::RETRY_ON_ERROR);
    }
    if options.timeout != 0 {
        flags.insert(waiting_flags(mad, flags, is_response));
    } else if options.retries != 0
        && !flags.intersects(SendFlags::RETRY_ON_ERROR | SendFlags::SEGMENTED)
    {
        return Err(Error::RetriesWithoutTimeout);
    }

    let (index, slot) = sends.slots.take().ok_or(Error::TooManySends)?;
    (slot.agent, slot.flags, slot.context) = (agent.index, flags, options.context);
    (slot.timeout, slot.retries_allowed) = (options.timeout, options.retries);
    let tid = match options.tid {
        TidPolicy::Assign if !is_response => owner.next_tid(),
        TidPolicy::KeepLowHalf if !is_response => owner.tid_with(mad.tid() as u32),
        _ => mad.tid(),
    };
    owner.unfinished = owner.unfinished.wrapping_add(1);
    slot.load(mad, to);
    slot.packet.mad.set_tid(tid);
    if owner.oui != 0 && slot.mad().oui() == Some(0) {
        slot.packet.mad.set_oui(owner.oui);
    }
    let (id, flags) = (SendId { index, generation: slot.generation }, slot.flags);
    if flags.intersects(SendFlags::AWAITS_RESPONSE | SendFlags::SEGMENTED)
        && sends.tids().add(index) == Some(true)
        && Tids::has_twin(sends.slots, index).is_some()
        && let Some(tid) = settle_collision(&mut sends.reborrow(), index, options.tid)
    {
        return Err(Error::DuplicateTid(tid));
    }
    sends.slots.sends = sends.slots.sends.wrapping_add(1);
    sends.counts.bump(Counter::SendsAccepted);
    if !flags.intersects(SendFlags::SMI | SendFlags::LIMITED | SendFlags::SEGMENTED) {
        sends.state.qp(Interface::Gsi).sends.push(sends.slots, index);
    } else if !flags.contains(SendFlags::SEGMENTED) {
        sends.reborrow().schedule(index);
    }
    Ok(id)
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn has_way(to: &Address) -> bool {
    to.lid() != Lid::UNASSIGNED || to.has_grh()
}

/// A response counts as reachable wherever its request came from, as that is not its sender's mistake.
#[cfg_attr(target_pointer_width = "64", inline(always))]
fn check(
    owner: &Agent,
    interface: Interface,
    class: Class,
    is_reachable: bool,
    is_qp_lost: bool,
) -> Result<(), Error> {
    if owner.interface() == interface && is_reachable && !is_qp_lost {
        return Ok(());
    }
    Err(explain(owner.interface() == interface, interface, class, is_reachable))
}

#[cold]
fn explain(is_agents: bool, interface: Interface, class: Class, is_reachable: bool) -> Error {
    match (is_agents, is_reachable) {
        (false, _) => Error::WrongInterface(class),
        (_, false) => Error::BadAddress,
        _ => Error::QpLost(interface),
    }
}

/// What a timeout adds to a send's flags.
#[cfg_attr(target_pointer_width = "64", inline(always))]
fn waiting_flags(mad: &Mad, flags: SendFlags, is_response: bool) -> SendFlags {
    let awaits = if is_response { SendFlags::empty() } else { SendFlags::AWAITS_RESPONSE };
    match mad.class() {
        _ if flags.contains(SendFlags::SMI) => awaits | SendFlags::LIMITED,
        // CM messages are answered by other Sends.
        Class::CONNECTION_MANAGEMENT if mad.method() == Method::SEND => SendFlags::LIMITED,
        // Segments are paced by their window instead.
        Class::SUBNET_ADMINISTRATION if flags.contains(SendFlags::SEGMENTED) || mad.is_rmpp() => {
            awaits
        }
        Class::SUBNET_ADMINISTRATION | Class::CONNECTION_MANAGEMENT => awaits | SendFlags::LIMITED,
        _ => awaits,
    }
}

/// Another slot has the TID of this new one. If their answers could not be told apart, a TID of the
/// port's choice is changed. Any other is given back, and the slot is freed.
#[cold]
fn settle_collision(sends: &mut Transactions<'_>, index: u32, policy: TidPolicy) -> Option<u64> {
    let slot = sends.slots.get(index)?;
    let (mad, agent) = (slot.mad(), slot.agent);
    let (mut tid, class, method) = (mad.tid(), mad.class(), mad.method());
    // An agent that runs RMPP itself sends many segments with one TID.
    if mad.is_response() || mad.is_rmpp() && !slot.flags.contains(SendFlags::SEGMENTED) {
        return None;
    }
    let is_rival = |rival: &Slot| {
        rival.flags.contains(SendFlags::AWAITS_RESPONSE)
            || rival.flags.contains(SendFlags::SEGMENTED) && rival.mad().method() == method
    };
    sends.unindex(index);
    while sends.find(tid, class, &is_rival).is_some() {
        let owner = sends.agents.get(agent)?;
        if policy != TidPolicy::Assign {
            owner.unfinished = owner.unfinished.wrapping_sub(1);
            return sends.slots.free(index).map(|_| tid);
        }
        tid = owner.next_tid();
    }
    sends.slots.get(index)?.packet.mad.set_tid(tid);
    sends.index(index);
    None
}
