//! Takes an agent's send in: checks it, routes it, and gives it a slot and a TID.

use super::Counter;
use super::device::Device;
use super::slot::{SendFlags, Slot};
use super::transactions::Transactions;
use crate::directed::{self, Hop, RouteError};
use crate::driver::Interface;
use crate::wire::{Class, Lid, Mad, Method, Qpn};
use crate::{Address, AgentId, Error, SendId, SendOptions, TidPolicy};

/// Whether a request could arrive. A directed route needs no LID, and neither does a GRH's.
#[inline]
fn is_reachable(address: &Address, class: Class) -> bool {
    let has_way = address.lid() != Lid::UNASSIGNED
        || class == Class::SUBNET_DIRECTED_ROUTE
        || address.has_grh();
    has_way && (address.qpn() == Qpn::SMI) == class.is_subnet_management()
}

#[inline]
fn flags_of(mad: &Mad, options: &SendOptions, mut flags: SendFlags) -> SendFlags {
    let class = mad.class();
    flags.set(SendFlags::RETRY_ON_ERROR, options.retry_on_send_error);
    if options.timeout != 0 {
        // CM messages are answered by other Sends.
        let is_cm_message = class == Class::CONNECTION_MANAGEMENT && mad.method() == Method::SEND;
        flags.set(SendFlags::AWAITS_RESPONSE, !mad.is_response() && !is_cm_message);
        // Segments are paced by their window instead.
        let is_limited = class.is_subnet_management()
            || class == Class::CONNECTION_MANAGEMENT
            || class == Class::SUBNET_ADMINISTRATION
                && !flags.contains(SendFlags::SEGMENTED)
                && !mad.is_rmpp();
        flags.set(SendFlags::LIMITED, is_limited);
    }
    flags
}

/// Moves a directed SMP's hop pointer for its departure, and gives its next hop.
pub(super) fn depart(mad: &mut Mad, device: &Device) -> Result<Option<Hop>, RouteError> {
    mad.directed_mut().map_or(Ok(None), |mut smp| directed::depart(&mut smp, device.station()))
}

/// Gives a send a detached slot, with these flags besides its own.
#[inline]
pub(super) fn admit(
    sends: &mut Transactions<'_>,
    device: &Device,
    agent: AgentId,
    mad: &Mad,
    options: &SendOptions,
    flags: SendFlags,
) -> Result<SendId, Error> {
    let class = mad.class();
    let owner = sends.agents.get_open(agent)?;
    let (interface, oui) = (owner.interface(), owner.oui);
    if Interface::of(class) != interface {
        return Err(Error::WrongInterface(class));
    }
    // A response goes wherever its request came from, which is not its sender's mistake.
    if !is_reachable(&options.address, class) && !mad.is_response() {
        return Err(Error::BadAddress);
    }
    if options.address.link_layer() != device.opened.link_layer() {
        return Err(Error::WrongLinkLayer(device.opened.link_layer()));
    }
    if sends.slots.sends >= device.config.limits().sends {
        return Err(Error::TooManySends);
    }
    let flags = flags_of(mad, options, flags);
    let tid = choose_tid(sends, agent, mad, options.tid, flags)?;
    let is_qp_lost = sends.state.qp(interface).is_lost();

    let (index, slot) = sends.take_slot(mad, &options.address).ok_or(Error::TooManySends)?;
    if class == Class::SUBNET_DIRECTED_ROUTE || is_qp_lost {
        let routed = route(slot, device, is_qp_lost);
        routed.inspect_err(|_| _ = sends.slots.free(index))?;
    }
    let slot = sends.slots.get(index).ok_or(Error::TooManySends)?;
    slot.packet.mad.set_tid(tid);
    if oui != 0 && mad.oui() == Some(0) {
        slot.packet.mad.set_oui(oui);
    }
    (slot.agent, slot.context) = (agent.index, options.context);
    (slot.timeout, slot.retries_allowed) = (options.timeout, options.retries);
    slot.flags.insert(flags);
    let id = SendId { index, generation: slot.generation };

    let owner = sends.agents.get(agent.index).ok_or(Error::StaleAgent)?;
    owner.unsettled.push_back(sends.slots, index);
    owner.unfinished = owner.unfinished.wrapping_add(1);
    sends.slots.sends = sends.slots.sends.wrapping_add(1);
    if flags.intersects(SendFlags::AWAITS_RESPONSE | SendFlags::SEGMENTED) {
        sends.tids().add(index);
    }
    sends.counts.bump(Counter::SendsAccepted);
    Ok(id)
}

/// An SMP for this node needs no QP.
#[inline(never)]
fn route(slot: &mut Slot, device: &Device, is_qp_lost: bool) -> Result<(), Error> {
    let hop = depart(&mut slot.packet.mad, device).map_err(Error::Route)?;
    slot.aim(hop);
    if is_qp_lost && hop != Some(Hop::Local) {
        Err(Error::QpLost(slot.interface()))
    } else {
        Ok(())
    }
}

#[inline]
fn choose_tid(
    sends: &mut Transactions<'_>,
    agent: AgentId,
    mad: &Mad,
    policy: TidPolicy,
    flags: SendFlags,
) -> Result<u64, Error> {
    if mad.is_response() {
        return Ok(mad.tid());
    }
    loop {
        let agent = sends.agents.get(agent.index).ok_or(Error::StaleAgent)?;
        let upper = u64::from(agent.id) << 32;
        let tid = match policy {
            TidPolicy::Assign => {
                agent.last_tid = agent.last_tid.wrapping_add(1);
                upper | u64::from(agent.last_tid)
            }
            TidPolicy::KeepLowHalf => upper | mad.tid() & u64::from(u32::MAX),
            TidPolicy::Keep => mad.tid(),
        };
        // An agent that runs RMPP itself sends many segments with one TID.
        let is_rival = |rival: &Slot| {
            (flags.contains(SendFlags::SEGMENTED) || !mad.is_rmpp())
                && (rival.flags.contains(SendFlags::AWAITS_RESPONSE)
                    || rival.flags.contains(SendFlags::SEGMENTED)
                        && rival.mad().method() == mad.method())
        };
        if !flags.intersects(SendFlags::AWAITS_RESPONSE | SendFlags::SEGMENTED)
            || sends.tids().lookup(tid, mad.class(), is_rival).is_none()
        {
            return Ok(tid);
        }
        if policy != TidPolicy::Assign {
            return Err(Error::DuplicateTid(tid));
        }
    }
}
