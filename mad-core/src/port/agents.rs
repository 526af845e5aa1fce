//! The table of agents: who is registered, and who owns which requests.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) use super::agent::Agent;
use super::agent::Life;
use super::device::Device;
use crate::driver::Interface;
use crate::hash::scramble;
use crate::service::{MAX_OUIS, Service};
use crate::slots::{Link, NIL};
use crate::wire::Mad;
use crate::{AgentId, Error, Registration, RegistrationError, RmppMode};

/// Ids leave the top byte of a TID zero, because mlx4 keeps a virtual function's number there.
const LAST_ID: u32 = 0xff_ffff;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(super) struct Agents {
    first_server: Link,
    sma: Link,
    pma: Link,
    last_id: u32,
    last_generation: u32,
    receives_reserved: u32,
    table: [Agent],
}

impl Agents {
    pub(super) const HEADER_LEN: usize = 24;

    pub(super) fn format(&mut self, seed: u64) {
        self.as_mut_bytes().fill(0);
        (self.first_server, self.sma, self.pma) = (Link::NONE, Link::NONE, Link::NONE);
        (self.last_id, self.last_generation) = ((seed >> 40) as u32, (seed >> 16) as u32);
    }

    #[inline]
    pub(super) fn get(&mut self, index: u32) -> Option<&mut Agent> {
        self.table.get_mut(index as usize)
    }

    #[inline]
    pub(super) fn get_open(&mut self, id: AgentId) -> Result<&mut Agent, Error> {
        let is_open = |agent: &&mut Agent| agent.generation == id.generation && agent.is_open();
        self.get(id.index).filter(is_open).ok_or(Error::StaleAgent)
    }

    pub(super) fn all_open(&mut self) -> impl Iterator<Item = &mut Agent> {
        self.table.iter_mut().filter(|agent| agent.is_open())
    }

    /// The agent for a MAD that answers no open request. Of responses, the SMA takes the
    /// TrapRepress of its trap, and an agent that runs RMPP itself the later packets of a transfer.
    pub(super) fn recipient_of(&mut self, mad: &Mad) -> Option<u32> {
        let service = Service::wanted_by(mad).map(|service| self.holder(service).index);
        if service.is_some_and(|index| index != NIL) {
            return service;
        }
        let mut index = self.first_server.index;
        loop {
            let agent = self.get(index)?;
            if agent.claims(mad) {
                return Some(index);
            }
            index = agent.next_server.index;
        }
    }

    fn holder(&mut self, service: Service) -> &mut Link {
        match service {
            Service::Sma => &mut self.sma,
            Service::Pma => &mut self.pma,
        }
    }

    pub(super) fn register(
        &mut self,
        wanted: &Registration,
        device: &Device,
    ) -> Result<AgentId, RegistrationError> {
        wanted.validate()?;
        let limits = device.config.limits();
        if wanted.rmpp == RmppMode::ByService && limits.transfer_places() == 0 {
            return Err(RegistrationError::NoRoomForRmpp);
        }
        let available = limits.receives.saturating_sub(self.receives_reserved);
        let is_server = !wanted.methods.is_empty() || wanted.rmpp == RmppMode::ByAgent;
        let quota = match wanted.service {
            Some(service) if self.holder(service).index != NIL => {
                return Err(RegistrationError::ServiceTaken);
            }
            // More than it could reply to would be no use, and the SM must get through first.
            Some(service) => {
                let share = limits.receives >> if service == Service::Sma { 1 } else { 3 };
                share.min(limits.replies).clamp(1, 64)
            }
            None if is_server => {
                let share = limits.receives.checked_div(limits.agents).unwrap_or(0);
                wanted.receive_quota.unwrap_or(share.min(available).max(1))
            }
            None => 0,
        };
        self.check_claims(wanted)?;
        if wanted.interface == Interface::Smi && !device.opened.has_smi() {
            return Err(RegistrationError::NoSmi);
        }
        let index = self.table.iter().position(|agent| agent.life == Life::Free);
        let index = index.ok_or(RegistrationError::TooManyAgents)? as u32;
        if quota > available {
            return Err(RegistrationError::QuotaUnavailable { available: available as usize });
        }
        let mut next_server = Link::NONE;
        if let Some(service) = wanted.service {
            self.holder(service).index = index;
        } else if is_server {
            next_server = core::mem::replace(&mut self.first_server, Link { index });
        }
        let (id, generation) = (self.next_id(), self.last_generation.wrapping_add(1));
        (self.last_id, self.last_generation) = (id, generation);
        self.receives_reserved = self.receives_reserved.wrapping_add(quota);
        if let Some(agent) = self.get(index) {
            agent.open(wanted, device.opened.depths().receive());
            (agent.id, agent.generation) = (id, generation);
            (agent.receive_quota, agent.next_server) = (quota, next_server);
            agent.last_tid = scramble(u64::from(generation) << 32 | u64::from(id)) as u32;
        }
        Ok(AgentId { index, generation })
    }

    fn check_claims(&self, wanted: &Registration) -> Result<(), RegistrationError> {
        let (class, version) = wanted.class.unwrap_or_default();
        let mut other_ouis = heapless::Vec::<u32, { MAX_OUIS - 1 }>::new();
        let mut index = if wanted.methods.is_empty() { NIL } else { self.first_server.index };
        while let Some(rival) = self.table.get(index as usize) {
            let oui = rival.oui;
            let is_rival = (rival.class, rival.class_version) == (class.get(), version)
                && !rival.methods.is_empty();
            if is_rival && oui == wanted.get_oui() {
                if let Some(method) = wanted.methods.first_shared(&rival.methods) {
                    return Err(RegistrationError::MethodTaken(method));
                }
            } else if is_rival && other_ouis.iter().all(|&other| other != oui) {
                other_ouis.push(oui).map_err(|_| RegistrationError::TooManyOuis)?;
            }
            index = rival.next_server.index;
        }
        Ok(())
    }

    /// Ids go round in a cycle, so a newcomer does not get one whose answers may still arrive.
    fn next_id(&self) -> u32 {
        let mut id = self.last_id;
        loop {
            id = (id % LAST_ID).wrapping_add(1);
            if !self.table.iter().any(|agent| agent.life != Life::Free && agent.id == id) {
                return id;
            }
        }
    }

    /// Frees all that an agent has claimed. It keeps its place until its last event is taken.
    pub(super) fn withdraw(&mut self, index: u32) -> Option<()> {
        let agent = self.get(index)?;
        agent.life = Life::Closing.into();
        let (after, quota) = (agent.next_server, agent.receive_quota);
        self.receives_reserved = self.receives_reserved.wrapping_sub(quota);
        if self.sma.index == index {
            self.sma = Link::NONE;
        } else if self.pma.index == index {
            self.pma = Link::NONE;
        }
        let mut link = &mut self.first_server;
        while link.index != index {
            let next = link.index;
            link = &mut self.table.get_mut(next as usize)?.next_server;
        }
        *link = after;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limits, PortConfig};

    #[test]
    fn ids_wrap_below_the_top_byte_and_skip_zero_and_live_ones() {
        let mut bytes = [0xa5; Agents::HEADER_LEN + 4 * size_of::<Agent>()];
        let agents = Agents::mut_from_bytes(&mut bytes).unwrap();
        agents.format(0);
        let id_after = |last| {
            agents.last_id = last;
            let device = Device::new(PortConfig::new(1, Limits::SMALL));
            let agent = agents.register(&Registration::gsi(), &device).unwrap();
            agents.get(agent.index).unwrap().id
        };
        assert_eq!([0, 1, 0xff_fffe, 0xff_fffe].map(id_after), [1, 2, 0xff_ffff, 3]);
    }
}
