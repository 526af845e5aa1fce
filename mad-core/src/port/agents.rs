//! The table of agents: who is registered, and who owns which requests.

use super::list::{EVENT, List, OWNER};
use super::records::{Agent, Life, NIL, Phase, Progress, RmppMode};
use super::registration::{MAX_OUIS, MethodMask};
use super::rmpp::blocks::Chain;
use super::{AgentId, Dispatcher, Error, Registration, RegistrationError, matching};
use crate::driver::Interface;
use crate::wire::{Class, Mad};

/// Ids leave the top byte of a TID zero, because mlx4 keeps a virtual function's number there.
const LAST_ID: u32 = 0xff_ffff;

impl Agent {
    fn serves(&self, class: Class, version: u8) -> bool {
        self.class == class.get() && self.class_version == version
    }

    pub(super) fn handle(&self, index: u32) -> AgentId {
        AgentId { index, generation: self.generation }
    }

    /// Whether `id` names this agent, registered or closing.
    pub(super) fn is(&self, id: AgentId) -> bool {
        self.life != Life::FREE && self.generation == id.generation
    }
}

impl Dispatcher<'_> {
    #[inline]
    pub(super) fn open_agent(&self, id: AgentId) -> Result<u32, Error> {
        match self.tables.agents.lookup(id.index) {
            Some(agent) if agent.is(id) && agent.life == Life::OPEN => Ok(id.index),
            _ => Err(Error::StaleAgent),
        }
    }

    fn servers(&self) -> impl Iterator<Item = (u32, &Agent)> {
        let entry = |index| self.tables.agents.lookup(index).map(|agent| (index, agent));
        core::iter::successors(entry(self.state.first_server), move |(_, agent)| {
            entry(agent.next_server)
        })
    }

    /// The agent that has claimed this request.
    pub(super) fn owner_of(&self, mad: &Mad) -> Option<u32> {
        let oui = mad.oui().unwrap_or(0);
        let mut owners = self.servers().filter(|(_, agent)| {
            agent.serves(mad.class(), mad.class_version())
                && agent.oui == oui
                && MethodMask(agent.methods).contains(mad.method())
        });
        owners.next().map(|(index, _)| index)
    }

    /// The agent with this id, if it runs RMPP itself.
    pub(super) fn runner_of_own_rmpp(&self, id: u32) -> Option<u32> {
        let mut runners = self.servers().filter(|(_, agent)| agent.rmpp == RmppMode::BY_AGENT);
        runners.find(|(_, agent)| agent.id == id).map(|(index, _)| index)
    }

    pub(super) fn register(&mut self, wanted: &Registration) -> Result<AgentId, RegistrationError> {
        wanted.validate()?;
        let limits = self.state.config.limits();
        if wanted.rmpp == RmppMode::BY_PORT && limits.transfer_places() == 0 {
            return Err(RegistrationError::NoRoomForRmpp);
        }
        if wanted.methods.is_empty() && wanted.rmpp != RmppMode::BY_AGENT {
            return self.add_agent(wanted, 0);
        }
        if !wanted.methods.is_empty() {
            self.check_claims(wanted)?;
        }
        let share = limits.receives.checked_div(limits.agents).unwrap_or(0);
        let quota = wanted.receive_quota.unwrap_or(share.min(self.unreserved_receives()).max(1));
        let id = self.add_agent(wanted, quota)?;
        self.tables.agents[id.index].next_server = self.state.first_server;
        self.state.first_server = id.index;
        Ok(id)
    }

    fn unreserved_receives(&self) -> u32 {
        self.state.config.limits().receives.saturating_sub(self.state.receives_reserved)
    }

    fn check_claims(&self, wanted: &Registration) -> Result<(), RegistrationError> {
        let (class, version) = wanted.class.unwrap_or_default();
        let own_oui = if class.has_oui() { wanted.oui } else { 0 };
        let mut other_ouis = heapless::Vec::<u32, { MAX_OUIS - 1 }>::new();
        for (_, rival) in self.servers().filter(|(_, agent)| {
            agent.serves(class, version) && !MethodMask(agent.methods).is_empty()
        }) {
            let oui = rival.oui;
            if oui == own_oui {
                if let Some(method) = wanted.methods.first_shared(MethodMask(rival.methods)) {
                    return Err(RegistrationError::MethodTaken(method));
                }
            } else if !other_ouis.contains(&oui) {
                other_ouis.push(oui).map_err(|_| RegistrationError::TooManyOuis)?;
            }
        }
        Ok(())
    }

    pub(super) fn add_agent(
        &mut self,
        wanted: &Registration,
        quota: u32,
    ) -> Result<AgentId, RegistrationError> {
        if wanted.interface == Interface::Smi && !self.state.opened.has_smi() {
            return Err(RegistrationError::NoSmi);
        }
        let free = self.tables.agents.iter().position(|agent| agent.life == Life::FREE);
        let index = free.ok_or(RegistrationError::TooManyAgents)? as u32;
        let available = self.unreserved_receives();
        if quota > available {
            return Err(RegistrationError::QuotaUnavailable { available: available as usize });
        }
        self.state.receives_reserved = self.state.receives_reserved.wrapping_add(quota);
        self.state.rmpp = self.state.rmpp.or(wanted.engine);
        self.state.registrations = self.state.registrations.wrapping_add(1);

        let (class, class_version) = wanted.class.unwrap_or_default();
        let id = self.next_id();
        self.tables.agents[index] = Agent {
            methods: wanted.methods.0,
            dropped: 0,
            generation: self.state.registrations,
            id,
            next_tid: matching::scramble(self.state.seed ^ u64::from(self.state.registrations))
                as u32,
            oui: if class.has_oui() { wanted.oui } else { 0 },
            receive_quota: quota,
            receives_queued: 0,
            open_limit: wanted.open_limit(self.state.opened.depths().receive()),
            open_requests: 0,
            next_server: NIL,
            blocks_held: 0,
            block_limit: wanted.block_limit,
            lent: Chain::EMPTY,
            loan: 0,
            backlog: List::EMPTY,
            sends: List::EMPTY,
            events: List::EMPTY,
            life: Life::OPEN,
            rmpp: wanted.rmpp,
            on_smi: (wanted.interface == Interface::Smi).into(),
            class: class.get(),
            class_version,
            port_events: 0,
            qp_events: 0,
        };
        Ok(self.tables.agents[index].handle(index))
    }

    /// Ids go round in a cycle, so a newcomer does not get one whose answers may still arrive.
    fn next_id(&mut self) -> u32 {
        loop {
            let id = (self.state.last_agent_id % LAST_ID).wrapping_add(1);
            self.state.last_agent_id = id;
            if !self.tables.agents.iter().any(|agent| agent.life != Life::FREE && agent.id == id) {
                return id;
            }
        }
    }

    pub(super) fn unregister(&mut self, index: u32) {
        self.tables.agents[index].life = Life::CLOSING;
        self.withdraw_claims(index);
        if let Some(rmpp) = self.state.rmpp {
            (rmpp.discard_transfers)(self, index);
        }

        // The backlog first, or each cancelled request would let the next one out.
        while let Some(slot) = self.tables.agents[index].backlog.first() {
            self.cancel(slot);
        }
        let mut next = self.tables.agents[index].sends.first();
        while let Some(slot) = next {
            next = List::<OWNER>::after(&self.tables.slots[slot]);
            self.cancel(slot);
        }

        let mut next = self.tables.agents[index].events.first();
        while let Some(slot) = next {
            next = List::<EVENT>::after(&self.tables.slots[slot]);
            if self.tables.slots[slot].phase == Phase::RECEIVED {
                if self.tables.slots[slot].progress.contains(Progress::HAS_MESSAGE) {
                    self.free_received(index, self.tables.transfers[slot].chain);
                }
                self.retire_event(index, slot);
            }
        }

        let agent = &mut self.tables.agents[index];
        (agent.port_events, agent.qp_events) = (0, 0);
        self.state.receives_reserved =
            self.state.receives_reserved.wrapping_sub(agent.receive_quota);
    }

    fn withdraw_claims(&mut self, index: u32) {
        let after = self.tables.agents[index].next_server;
        let before = self.servers().find(|(_, agent)| agent.next_server == index).map(|(at, _)| at);
        if let Some(before) = before {
            self.tables.agents[before].next_server = after;
        }
        for holder in [&mut self.state.first_server, &mut self.state.sma, &mut self.state.pma] {
            if *holder == index {
                *holder = after;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::state::State;
    use super::*;
    use crate::driver::{OpenedPort, QueueDepths};
    use crate::{Instant, Limits, PortConfig};

    #[test]
    fn ids_wrap_below_the_top_byte_and_skip_zero_and_live_ones() {
        let opened = OpenedPort::new(QueueDepths::DEFAULT);
        let mut state = State::new(PortConfig::new(1, Limits::SMALL), Instant::ZERO, opened);
        state.adopt(opened);
        let mut arena = [0; Limits::SMALL.arena_len()];
        let mut dispatcher = Dispatcher::new(&mut state, &mut arena).unwrap();
        let mut id_after = |last| {
            dispatcher.state.last_agent_id = last;
            let agent = dispatcher.register(&Registration::gsi()).unwrap();
            dispatcher.tables.agents[agent.index].id
        };
        assert_eq!([0, 1, 0xff_fffe, 0xff_fffe].map(&mut id_after), [1, 2, 0xff_ffff, 3]);
    }
}
