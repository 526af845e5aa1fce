//! What the port gives the services of this crate, and no other agent.

use super::records::NIL;
use super::{
    AgentId, Dispatcher, Error, Event, Port, Registration, RegistrationError, SHRUNK_STORAGE,
    Storage,
};
use crate::Address;
use crate::driver::{Driver, Incoming, Interface, MadOutcome};
use crate::wire::{AttributeId, Class, Mad, Method};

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

impl Dispatcher<'_> {
    fn service_slot(&mut self, service: Service) -> &mut u32 {
        match service {
            Service::Sma => &mut self.state.sma,
            Service::Pma => &mut self.state.pma,
        }
    }

    /// The software agent that takes this MAD, if the port has one.
    pub(super) fn service_for(&mut self, mad: &Mad) -> Option<u32> {
        Some(*self.service_slot(Service::wanted_by(mad)?)).filter(|&agent| agent != NIL)
    }

    fn register_service(&mut self, service: Service) -> Result<AgentId, RegistrationError> {
        if *self.service_slot(service) != NIL {
            return Err(RegistrationError::ServiceTaken);
        }
        // More than it could reply to would be no use, and the SM must get through first.
        let limits = self.state.config.limits();
        let (wanted, share) = match service {
            Service::Sma => (Registration::smi(), limits.receives / 2),
            Service::Pma => (Registration::gsi(), limits.receives / 8),
        };
        let id = self.add_agent(&wanted, share.min(limits.replies).clamp(1, 64))?;
        *self.service_slot(service) = id.index;
        Ok(id)
    }
}

impl<S: Storage> Port<S> {
    pub(crate) fn receive_depth(&self) -> usize {
        self.state.opened.depths().receive()
    }

    pub(crate) fn register_service(&mut self, service: Service) -> Result<AgentId, Error> {
        Ok(self.dispatcher().as_mut().ok_or(SHRUNK_STORAGE)?.register_service(service)?)
    }

    /// Posts what the services have queued since the poll, so that it need not wait for the next.
    pub(crate) fn post_queued(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let Some(dispatcher) = &mut self.dispatcher() else { return 0 };
        let smps = dispatcher.post_sends(driver, Interface::Smi, budget);
        smps.saturating_add(dispatcher.post_sends(driver, Interface::Gsi, budget))
    }

    /// Sends a MAD from the room kept for replies, which agents cannot use up.
    pub(crate) fn send_own(&mut self, mad: &mut Mad, address: Address) {
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.send_own(mad, address);
        }
    }

    /// Answers the agent's requests while there is room for the replies, and says how many.
    pub(crate) fn serve(
        &mut self,
        agent: AgentId,
        respond: &mut dyn FnMut(&Incoming, &mut Mad) -> MadOutcome,
    ) -> usize {
        let mut served = 0usize;
        while self.state.has_room_for_reply()
            && let Some(event) = &self.next_event(agent)
        {
            let Event::Received(request) = event else { continue };
            let mut reply = Mad::default();
            if respond(&request.incoming, &mut reply) == MadOutcome::Reply {
                self.send_own(&mut reply, request.source());
            }
            served = served.saturating_add(1);
        }
        served
    }
}
