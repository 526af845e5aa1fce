//! Takes a send in: checks it, routes it, gives it a TID and a slot.

use super::records::{NIL, Phase, RmppMode, Slot, Traits};
use super::{AgentId, Counter, Dispatcher, Error, SendId, SendOptions, TidPolicy};
use crate::Address;
use crate::directed::{self, Hop, RouteError};
use crate::driver::Interface;
use crate::wire::{Class, Lid, Mad, Method, Qpn};

/// Whether a response to this MAD is possible. CM messages are answered by other Sends.
fn can_be_answered(mad: &Mad) -> bool {
    let is_cm_message = mad.class() == Class::CONNECTION_MANAGEMENT && mad.method() == Method::SEND;
    !mad.is_response() && !is_cm_message
}

/// The classes whose requests count against an agent's limit.
fn is_limited(class: Class) -> bool {
    class.is_subnet_management()
        || matches!(class, Class::SUBNET_ADMINISTRATION | Class::CONNECTION_MANAGEMENT)
}

/// Whether a request could arrive. A directed route needs no LID, and neither does a GRH's.
#[inline]
fn is_reachable(address: &Address, class: Class) -> bool {
    let has_way = address.lid() != Lid::UNASSIGNED
        || class == Class::SUBNET_DIRECTED_ROUTE
        || address.route().global().is_some();
    has_way && (address.qpn() == Qpn::SMI) == class.is_subnet_management()
}

impl Dispatcher<'_> {
    #[inline]
    pub(super) fn send(
        &mut self,
        id: AgentId,
        mad: &Mad,
        options: &SendOptions,
    ) -> Result<SendId, Error> {
        let agent = self.open_agent(id)?;
        if self.tables.agents[agent].rmpp == RmppMode::BY_PORT
            && let Some(rmpp) = self.state.rmpp.filter(|_| mad.is_rmpp())
        {
            return (rmpp.send)(self, id, mad.as_bytes(), options);
        }
        if options.retries != 0 && options.timeout == 0 && !options.retry_on_send_error {
            return Err(Error::RetriesWithoutTimeout);
        }
        let send = self.admit(agent, mad, options, Traits::empty())?;
        self.schedule(send.index);
        Ok(send)
    }

    /// Gives a send its TID and a loose slot, with these traits besides its own.
    #[inline]
    pub(super) fn admit(
        &mut self,
        agent: u32,
        mad: &Mad,
        options: &SendOptions,
        mut traits: Traits,
    ) -> Result<SendId, Error> {
        let (class, interface) = (mad.class(), self.tables.agents[agent].interface());
        if Interface::of(class) != interface {
            return Err(Error::WrongInterface(class));
        }
        // A response goes wherever its request came from, which is not its sender's mistake.
        if !is_reachable(&options.address, class) && !mad.is_response() {
            return Err(Error::BadAddress);
        }
        if self.state.sends_in_use >= self.state.config.limits().sends {
            return Err(Error::TooManySends);
        }
        // Only a directed route changes a MAD on its way out, so no other is copied twice.
        let mut routed;
        let (mad, hop) = if class == Class::SUBNET_DIRECTED_ROUTE {
            routed = *mad;
            let hop = self.depart(&mut routed).map_err(Error::Route)?;
            (&routed, hop)
        } else {
            (mad, None)
        };
        if hop != Some(Hop::Local) && self.state.queue(interface).is_lost() {
            return Err(Error::QpLost(interface));
        }
        // An agent that runs RMPP itself sends many segments with one TID, paced by the window.
        let is_long = traits.contains(Traits::LONG);
        let is_own_segment = !is_long && mad.is_rmpp();
        traits.set(Traits::AWAITS, options.timeout != 0 && can_be_answered(mad));
        traits.set(
            Traits::LIMITED,
            options.timeout != 0 && is_limited(class) && !is_long && !is_own_segment,
        );
        traits.set(Traits::RETRY_ON_ERROR, options.retry_on_send_error);
        let is_found_by_tid = traits.intersects(Traits::AWAITS | Traits::LONG);
        let tid = self.choose_tid(agent, mad, options.tid, is_found_by_tid && !is_own_segment)?;
        let index = self.fill_slot(mad, options.address, hop).ok_or(Error::TooManySends)?;

        let slot = &mut self.tables.slots[index];
        slot.set_tid(tid);
        slot.agent = agent;
        slot.context = options.context;
        slot.timeout = options.timeout;
        slot.retries_allowed = options.retries;
        slot.traits.insert(traits);
        let id = SendId { index, generation: slot.generation };
        self.state.sends_in_use = self.state.sends_in_use.wrapping_add(1);
        self.tables.agents[agent].sends.push_back(self.tables.slots, index);
        if is_found_by_tid {
            self.hash(index);
        }
        self.count(Counter::SendsAccepted);
        Ok(id)
    }

    fn depart(&self, mad: &mut Mad) -> Result<Option<Hop>, RouteError> {
        match mad.directed_mut() {
            Some(mut smp) => directed::depart(&mut smp, self.state.station()),
            None => Ok(None),
        }
    }

    #[inline]
    fn choose_tid(
        &mut self,
        agent: u32,
        mad: &Mad,
        policy: TidPolicy,
        must_be_unique: bool,
    ) -> Result<u64, Error> {
        if mad.is_response() {
            return Ok(mad.tid());
        }
        let upper = u64::from(self.tables.agents[agent].id) << 32;
        loop {
            let tid = match policy {
                TidPolicy::Keep => mad.tid(),
                TidPolicy::KeepLowHalf => upper | mad.tid() & u64::from(u32::MAX),
                TidPolicy::Assign => {
                    let agent = &mut self.tables.agents[agent];
                    agent.next_tid = agent.next_tid.wrapping_add(1);
                    upper | u64::from(agent.next_tid)
                }
            };
            let is_rival = |slot: &Slot| {
                slot.traits.contains(Traits::AWAITS)
                    || (slot.traits.contains(Traits::LONG) && slot.method() == mad.method())
            };
            if !must_be_unique || self.find(tid, mad.class(), is_rival).is_none() {
                return Ok(tid);
            }
            if policy != TidPolicy::Assign {
                return Err(Error::DuplicateTid(tid));
            }
        }
    }

    /// A slot that holds the MAD as one transmission with no owner. A hop overrides the address.
    #[inline]
    fn fill_slot(&mut self, mad: &Mad, address: Address, hop: Option<Hop>) -> Option<u32> {
        let index = self.take_slot()?;
        let slot = &mut self.tables.slots[index];
        slot.store(mad);
        (slot.agent, slot.timeout, slot.retries_allowed, slot.retries_used) = (NIL, 0, 0, 0);
        slot.traits = Traits::empty();
        slot.traits.set(Traits::ON_SMI, mad.class().is_subnet_management());
        slot.traits.set(Traits::LOCAL, hop == Some(Hop::Local));
        (slot.address, slot.port) = match hop {
            Some(Hop::Out(port)) => (address.with_lid(Lid::PERMISSIVE).0, port),
            Some(Hop::ToLid(lid)) => (address.with_lid(lid).0, 0),
            Some(Hop::Local) | None => (address.0, 0),
        };
        Some(index)
    }

    /// Sends a MAD of the port's own: once, with its TID as it is, and with nobody told the end.
    pub(super) fn send_own(&mut self, mad: &mut Mad, address: Address) {
        match self.depart(mad) {
            Ok(hop) => _ = self.send_routed(mad, address, hop),
            Err(_) => self.count(Counter::DroppedReplies),
        }
    }

    /// [`Self::send_own`] for a MAD whose next hop is known. It gives the slot, if there was one.
    pub(super) fn send_routed(
        &mut self,
        mad: &Mad,
        address: Address,
        hop: Option<Hop>,
    ) -> Option<u32> {
        // A local reply may take one slot over the limit, so that no traffic can crowd it out.
        let limit =
            self.state.config.limits().replies.wrapping_add((hop == Some(Hop::Local)).into());
        let slot = if self.state.replies_in_use < limit {
            self.fill_slot(mad, address, hop)
        } else {
            None
        };
        let Some(index) = slot else {
            self.count(Counter::DroppedReplies);
            return None;
        };
        self.state.replies_in_use = self.state.replies_in_use.wrapping_add(1);
        if hop == Some(Hop::Local) {
            // Ahead of other local requests, each of which will need this slot for its own reply.
            self.tables.slots[index].phase = Phase::LOCAL;
            self.state.local.push_front(self.tables.slots, index);
        } else {
            self.enqueue(index);
        }
        Some(index)
    }
}
