//! The table of agents: who is registered, and who owns which requests.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub(super) use super::agent::Agent;
use super::agent::Life;
use super::blocks::Chain;
use super::config;
use super::device::Device;
use crate::driver::Interface;
use crate::hash::scramble;
use crate::service::MAX_OUIS;
use crate::slots::{Link, List, NIL};
use crate::wire::{AttributeId, Class, Mad, Method};
use crate::{AgentId, Error, Registration, RegistrationError, RmppMode};

/// Ids leave the top byte of a TID zero, because mlx4 keeps a virtual function's number there.
const LAST_ID: u32 = 0xff_ffff;

/// An agent that stands in for firmware. Like firmware it sees its requests before any
/// registration does, so a subnet manager can claim Get and Set on the same port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Service {
    Sma,
    Pma,
}

impl Service {
    pub(crate) fn wanted_by(mad: &Mad) -> Option<Self> {
        let attribute = mad.attribute_id();
        let is_vendors = attribute.get() >= 0xff00 && attribute != AttributeId::MLNX_EXT_PORT_INFO;
        match (mad.class(), mad.method()) {
            (Class::PERFORMANCE, Method::GET | Method::SET) => Some(Self::Pma),
            (class, Method::GET | Method::SET | Method::TRAP_REPRESS)
                if class.is_subnet_management()
                    && attribute != AttributeId::SM_INFO
                    && !is_vendors =>
            {
                Some(Self::Sma)
            }
            _ => None,
        }
    }
}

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

    pub(super) fn peek(&self, index: u32) -> Option<&Agent> {
        self.table.get(index as usize)
    }

    #[inline]
    pub(super) fn get_open(&mut self, id: AgentId) -> Result<&mut Agent, Error> {
        let is_open = |agent: &&mut Agent| agent.generation == id.generation && agent.is_open();
        self.get(id.index).filter(is_open).ok_or(Error::StaleAgent)
    }

    pub(super) fn all_open(&mut self) -> impl Iterator<Item = &mut Agent> {
        self.table.iter_mut().filter(|agent| agent.is_open())
    }

    /// The first agent, among those that take more than their responses, that is wanted.
    fn find_server(&self, is_wanted: &mut dyn FnMut(&Agent) -> bool) -> Option<u32> {
        let mut index = self.first_server.index;
        loop {
            let agent = self.peek(index)?;
            if is_wanted(agent) {
                return Some(index);
            }
            index = agent.next_server;
        }
    }

    /// The agent for a MAD that answers no open request. Of responses, the SMA takes the
    /// TrapRepress of its trap, and an agent that runs RMPP itself the later packets of a transfer.
    pub(super) fn recipient_of(&mut self, mad: &Mad) -> Option<u32> {
        let service = Service::wanted_by(mad).map(|service| self.holder(service).index);
        let (is_response, oui) = (mad.is_response(), mad.oui().unwrap_or(0));
        service.filter(|&index| index != NIL).or_else(|| {
            self.find_server(&mut |agent| match is_response {
                true => {
                    let id = (mad.tid() >> 32) as u32;
                    agent.rmpp == RmppMode::ByAgent && agent.id == id && mad.is_rmpp()
                }
                false => {
                    (agent.class, agent.class_version) == (mad.class().get(), mad.class_version())
                        && agent.oui == oui
                        && agent.methods.contains(mad.method())
                }
            })
        })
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
        if wanted.methods.is_empty() && wanted.rmpp != RmppMode::ByAgent {
            return self.add(wanted, 0, device);
        }
        self.check_claims(wanted)?;
        let available = limits.receives.saturating_sub(self.receives_reserved);
        let share = limits.receives.checked_div(limits.agents).unwrap_or(0);
        let quota = wanted.receive_quota.unwrap_or(share.min(available).max(1));
        let id = self.add(wanted, quota, device)?;
        let next = core::mem::replace(&mut self.first_server, Link { index: id.index });
        if let Some(agent) = self.get(id.index) {
            agent.next_server = next.index;
        }
        Ok(id)
    }

    pub(super) fn register_service(
        &mut self,
        service: Service,
        device: &Device,
    ) -> Result<AgentId, RegistrationError> {
        if self.holder(service).index != NIL {
            return Err(RegistrationError::ServiceTaken);
        }
        let limits = device.config.limits();
        // More than it could reply to would be no use, and the SM must get through first.
        let (interface, share) = match service {
            Service::Sma => (Interface::Smi, limits.receives / 2),
            Service::Pma => (Interface::Gsi, limits.receives / 8),
        };
        let quota = share.min(limits.replies).clamp(1, 64);
        let id = self.add(&Registration::on(interface), quota, device)?;
        self.holder(service).index = id.index;
        Ok(id)
    }

    fn check_claims(&self, wanted: &Registration) -> Result<(), RegistrationError> {
        let (class, version) = wanted.class.unwrap_or_default();
        let mut other_ouis = heapless::Vec::<u32, { MAX_OUIS - 1 }>::new();
        let mut verdict = Ok(());
        self.find_server(&mut |rival| {
            let oui = rival.oui;
            let is_rival = (rival.class, rival.class_version) == (class.get(), version)
                && !rival.methods.is_empty()
                && !wanted.methods.is_empty();
            if is_rival && oui == wanted.get_oui() {
                let taken = wanted.methods.first_shared(&rival.methods);
                verdict =
                    taken.map_or(Ok(()), |method| Err(RegistrationError::MethodTaken(method)));
            } else if is_rival && other_ouis.iter().all(|&other| other != oui) {
                verdict = other_ouis.push(oui).map_err(|_| RegistrationError::TooManyOuis);
            }
            verdict.is_err()
        });
        verdict
    }

    fn add(
        &mut self,
        wanted: &Registration,
        quota: u32,
        device: &Device,
    ) -> Result<AgentId, RegistrationError> {
        let (limits, port) = (device.config.limits(), &device.opened);
        if wanted.interface == Interface::Smi && !port.has_smi() {
            return Err(RegistrationError::NoSmi);
        }
        let id = self.next_id();
        let mut places = (0..NIL).zip(self.table.iter_mut());
        let (index, agent) = places
            .find(|(_, agent)| agent.life == Life::Free)
            .ok_or(RegistrationError::TooManyAgents)?;
        let available = limits.receives.saturating_sub(self.receives_reserved);
        if quota > available {
            return Err(RegistrationError::QuotaUnavailable { available: available as usize });
        }
        let generation = self.last_generation.wrapping_add(1);
        (self.last_id, self.last_generation) = (id, generation);
        self.receives_reserved = self.receives_reserved.wrapping_add(quota);

        let (class, class_version) = wanted.class.unwrap_or_default();
        agent.zero();
        (agent.life, agent.generation, agent.id) = (Life::Open.into(), generation, id);
        agent.last_tid = scramble(u64::from(generation) << 32 | u64::from(id)) as u32;
        (agent.class, agent.class_version) = (class.get(), class_version);
        (agent.methods, agent.oui) = (wanted.methods, wanted.get_oui());
        (agent.is_on_smi, agent.rmpp) =
            ((wanted.interface == Interface::Smi).into(), wanted.rmpp.into());
        (agent.receive_quota, agent.open_limit) =
            (quota, wanted.open_limit(port.depths().receive()));
        agent.block_limit = config::blocks_for(wanted.reassembly_limit);
        (agent.next_server, agent.message) = (NIL, Chain::EMPTY);
        (agent.backlog, agent.events) = (List::EMPTY, List::EMPTY);
        Ok(AgentId { index, generation })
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
        for holder in [&mut self.first_server, &mut self.sma, &mut self.pma] {
            if holder.index == index {
                holder.index = after;
            }
        }
        let before = self.find_server(&mut |agent| agent.next_server == index)?;
        self.get(before)?.next_server = after;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::{OpenedPort, QueueDepths};
    use crate::{Limits, PortConfig};

    #[test]
    fn ids_wrap_below_the_top_byte_and_skip_zero_and_live_ones() {
        let mut bytes = [0xa5; Agents::HEADER_LEN + 4 * size_of::<Agent>()];
        let agents = Agents::mut_from_bytes(&mut bytes).unwrap();
        agents.format(0);
        let id_after = |last| {
            agents.last_id = last;
            let opened = OpenedPort::new(QueueDepths::DEFAULT);
            let device = Device::new(PortConfig::new(1, Limits::SMALL), opened);
            let agent = agents.register(&Registration::gsi(), &device).unwrap();
            agents.get(agent.index).unwrap().id
        };
        assert_eq!([0, 1, 0xff_fffe, 0xff_fffe].map(id_after), [1, 2, 0xff_ffff, 3]);
    }
}
