//! The agents' event queues. A slot is its own event, so a queue cannot overflow.

use super::records::{Agent, Life, Phase, Progress, Slot};
use super::{
    AgentId, Counter, Dispatcher, Event, QpEvent, Received, Refusal, SendDone, SendFailure, SendId,
};
use crate::Address;
use crate::driver::{CompletionStatus, Incoming, Interface, PortEvent, PortEvents};
use crate::wire::RmppStatus;

const QP_EVENTS: [QpEvent; 3] = [QpEvent::Failed, QpEvent::Rebuilt, QpEvent::Lost];

impl Slot {
    pub(super) fn set_result(&mut self, result: Result<(), SendFailure>) {
        self.outcome = match result {
            Ok(()) => 0,
            Err(SendFailure::TimedOut) => 1,
            Err(SendFailure::Cancelled) => 2,
            Err(SendFailure::Refused) => 3,
            Err(SendFailure::Flushed) => 4,
            Err(SendFailure::QpLost) => 5,
            Err(SendFailure::ResponseTooLong) => 7,
            Err(SendFailure::Aborted(status)) => {
                self.status = status.get();
                8
            }
            Err(SendFailure::Hardware { status, vendor_code }) => {
                (self.status, self.vendor_code) = (status.get(), vendor_code);
                6
            }
        };
    }

    #[inline]
    fn result(&self) -> Result<(), SendFailure> {
        Err(match self.outcome {
            0 => return Ok(()),
            1 => SendFailure::TimedOut,
            2 => SendFailure::Cancelled,
            3 => SendFailure::Refused,
            4 => SendFailure::Flushed,
            5 => SendFailure::QpLost,
            7 => SendFailure::ResponseTooLong,
            8 => SendFailure::Aborted(RmppStatus::new(self.status)),
            _ => SendFailure::Hardware {
                status: CompletionStatus::new(self.status),
                vendor_code: self.vendor_code,
            },
        })
    }

    pub(super) fn store_incoming(&mut self, incoming: &Incoming) {
        self.store(&incoming.mad);
        (self.address, self.port) = (incoming.source.0, incoming.arrival_port);
    }

    #[inline]
    pub(super) fn incoming(&self) -> Incoming {
        Incoming::new(self.load(), Address(self.address), self.port)
    }
}

impl Agent {
    #[inline]
    fn has_announcement(&self) -> bool {
        self.qp_events | self.port_events != 0
    }

    /// Whether it surely has no event.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.events.is_empty() && !self.has_announcement() && self.life == Life::OPEN
    }

    /// An event that has no slot.
    #[cold]
    fn next_event_of_its_own(&mut self) -> Option<Event> {
        if let Some(&event) = QP_EVENTS.get(self.qp_events.trailing_zeros() as usize) {
            self.qp_events &= self.qp_events.wrapping_sub(1);
            return Some(Event::Qp(event));
        }
        let mut pending = PortEvents(self.port_events);
        if let Some(event) = pending.take() {
            self.port_events = pending.0;
            return Some(Event::Port(event));
        }
        if self.life == Life::CLOSING && self.sends.is_empty() {
            self.life = Life::FREE;
            return Some(Event::Closed);
        }
        None
    }
}

impl Dispatcher<'_> {
    pub(super) fn has_room_for_request(&self, agent: u32) -> bool {
        let agent = &self.tables.agents[agent];
        agent.receives_queued < agent.receive_quota
    }

    /// Queues a MAD that answers no request, and gives its slot if there was room.
    pub(super) fn deliver_request(&mut self, agent: u32, request: &Incoming) -> Option<u32> {
        let slot = if self.has_room_for_request(agent) { self.take_slot() } else { None };
        let record = &mut self.tables.agents[agent];
        let Some(index) = slot else {
            record.dropped = record.dropped.wrapping_add(1);
            self.count(Counter::DroppedOverQuota);
            return None;
        };
        record.receives_queued = record.receives_queued.wrapping_add(1);
        record.events.push_back(self.tables.slots, index);
        self.tables.slots[index].phase = Phase::RECEIVED;
        self.tables.slots[index].store_incoming(request);
        self.count(Counter::RequestsDelivered);
        Some(index)
    }

    #[inline]
    pub(super) fn deliver_response(&mut self, index: u32, response: &Incoming) {
        let slot = &mut self.tables.slots[index];
        slot.store_incoming(response);
        slot.progress.insert(Progress::HAS_RESPONSE);
        let agent = slot.agent;
        self.tables.agents[agent].events.push_back(self.tables.slots, index);
        self.count(Counter::ResponsesMatched);
        self.conclude(index, Ok(()));
    }

    pub(super) fn announce_port_event(&mut self, event: PortEvent) {
        for agent in self.tables.agents.iter_mut().filter(|agent| agent.life == Life::OPEN) {
            let mut pending = PortEvents(agent.port_events);
            pending.raise(event);
            agent.port_events = pending.0;
        }
    }

    pub(super) fn announce_qp_event(&mut self, interface: Interface, event: QpEvent) {
        for agent in self.tables.agents.iter_mut() {
            if agent.life == Life::OPEN && agent.interface() == interface {
                // Whatever else an agent has missed, the last thing that it hears is true now.
                let failed = 1 << QpEvent::Failed as u8;
                agent.qp_events = agent.qp_events & failed | 1u8.wrapping_shl(event as u32);
            }
        }
    }

    /// The oldest event of a live agent that has no message on loan.
    #[inline]
    pub(super) fn next_event(&mut self, id: AgentId) -> Option<Event> {
        let agent = &mut self.tables.agents[id.index];
        let Some(index) = agent.events.first().filter(|_| !agent.has_announcement()) else {
            return agent.next_event_of_its_own();
        };
        let slot = &mut self.tables.slots[index];
        let (phase, progress) = (slot.phase, slot.progress);
        let (send, context) = (SendId { index, generation: slot.generation }, slot.context);
        let is_response = progress.contains(Progress::HAS_RESPONSE);
        if !is_response && phase != Phase::RECEIVED {
            let (tid, retries, result) = (slot.tid(), slot.retries_used, slot.result());
            self.retire_event(id.index, index);
            return Some(Event::SendDone(SendDone { id: send, context, tid, retries, result }));
        }

        slot.progress.remove(Progress::HAS_RESPONSE);
        if is_response && phase != Phase::DONE {
            // The hardware still has the request; its end joins the queue later.
            agent.events.remove(self.tables.slots, index);
        }
        let loan = self.lend_message(id, index);
        if !is_response {
            // Freeing a slot leaves its contents, which saves copying the event twice.
            self.retire_event(id.index, index);
        }
        let slot = &self.tables.slots[index];
        if progress.contains(Progress::REFUSED) {
            return Some(Event::Refused(Refusal(slot.incoming())));
        }
        let request = is_response.then_some((send, context));
        Some(Event::Received(Received { incoming: slot.incoming(), request, loan }))
    }

    /// Takes a received request or an ended send out of its agent's queue, and frees its slot.
    #[inline]
    pub(super) fn retire_event(&mut self, agent: u32, index: u32) {
        let agent = &mut self.tables.agents[agent];
        agent.events.remove(self.tables.slots, index);
        match self.tables.slots[index].phase {
            Phase::RECEIVED => agent.receives_queued = agent.receives_queued.wrapping_sub(1),
            _ => self.state.sends_in_use = self.state.sends_in_use.wrapping_sub(1),
        }
        self.free_slot(index);
    }
}
