//! Takes an agent's send in: checks it, routes it, and gives it a slot and a TID.

use super::device::Device;
use super::dispatcher::{Dispatcher, State};
use super::slot::{SendFlags, Slot};
use super::tids::Tids;
use super::transactions::Transactions;
use super::{Counter, SHORTCUTS, shrunk_storage};
use crate::directed::Hop;
use crate::driver::Interface;
use crate::wire::{Class, Lid, Mad, Method, Qpn};
use crate::{AgentId, Error, RmppMode, SendId, SendOptions, TidPolicy};

#[inline(never)]
pub(super) fn send(
    state: &mut State,
    storage: &mut [u8],
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
) -> Result<SendId, Error> {
    if SHORTCUTS && !mad.is_rmpp() && mad.class() != Class::SUBNET_DIRECTED_ROUTE {
        let Dispatcher { mut sends, device, .. } =
            Dispatcher::cut(state, storage).ok_or_else(shrunk_storage)?;
        return admit(&mut sends, device, agent, mad, options, SendFlags::empty(), None);
    }
    send_any(state, storage, agent, mad, options)
}

/// An RMPP segment may be a whole message, and a directed SMP changes on its way out.
#[cfg_attr(target_pointer_width = "64", inline(never))]
fn send_any(
    state: &mut State,
    storage: &mut [u8],
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
) -> Result<SendId, Error> {
    let port = &mut Dispatcher::cut(state, storage);
    let port = port.as_mut().ok_or_else(shrunk_storage)?;
    if let Some(engine) = port.engine()
        && port.sends.agents.get(agent.index).is_some_and(|it| it.rmpp == RmppMode::ByService)
        && mad.is_rmpp()
    {
        return (engine.send)(port, agent, mad, &[mad.data()], options);
    }
    let mut mad = *mad;
    let hop = port.device.depart(&mut mad).map_err(Error::Route)?;
    admit(&mut port.sends, port.device, agent, &mad, options, SendFlags::empty(), hop)
}

/// Gives a send its slot, and queues it unless `flags` says that it is segmented.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(super) fn admit(
    sends: &mut Transactions<'_>,
    device: &Device,
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
    mut flags: SendFlags,
    hop: Option<Hop>,
) -> Result<SendId, Error> {
    let owner = sends.agents.get_open(agent)?;
    if sends.slots.sends >= device.config.limits().sends {
        return Err(Error::TooManySends);
    }
    let (class, to, is_response) = (mad.class(), &options.address, mad.is_response());
    if to.link_layer() != device.opened.link_layer() {
        return Err(Error::WrongLinkLayer(device.opened.link_layer()));
    }
    let interface = Interface::of(class);
    if interface != owner.interface() {
        return Err(Error::WrongInterface(class));
    }
    // A directed route needs no LID. Where a request came from is not its responder's mistake.
    let has_way =
        to.lid() != Lid::UNASSIGNED || to.has_grh() || class == Class::SUBNET_DIRECTED_ROUTE;
    let is_smi = interface == Interface::Smi;
    if !(has_way && is_smi == (to.qpn() == Qpn::SMI) || is_response) {
        return Err(Error::BadAddress);
    }
    if sends.state.qp(interface).is_lost() && hop != Some(Hop::Local) {
        return Err(Error::QpLost(interface));
    }
    flags.set(SendFlags::SMI, is_smi);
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
    slot.aim(hop);
    slot.packet.mad.set_tid(tid);
    if owner.oui != 0 && slot.mad().oui() == Some(0) {
        slot.packet.mad.set_oui(owner.oui);
    }
    let (id, flags) = (SendId { index, generation: slot.generation }, slot.flags);
    if flags.intersects(SendFlags::AWAITS_RESPONSE | SendFlags::SEGMENTED)
        && sends.tids().add(index) == Some(true)
        && (!SHORTCUTS || Tids::has_twin(sends.slots, index).is_some())
        && let Some(tid) = sends.apart(|sends| settle_collision(sends, index, options.tid))
    {
        return Err(Error::DuplicateTid(tid));
    }
    sends.slots.sends = sends.slots.sends.wrapping_add(1);
    sends.counts.bump(Counter::SendsAccepted);
    if SHORTCUTS && !flags.intersects(SendFlags::SMI | SendFlags::LIMITED | SendFlags::SEGMENTED) {
        sends.state.qp(Interface::Gsi).sends.push(sends.slots, index);
    } else if !flags.contains(SendFlags::SEGMENTED) {
        sends.apart(|sends| sends.schedule(index));
    }
    Ok(id)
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
