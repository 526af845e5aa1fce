//! One agent: what it claims, its sends, and its queue of events.
//!
//! A slot is its own event, so the queue cannot overflow.

use zerocopy::FromZeros;

use super::blocks::Chain;
use super::slot::{EVENT, Phase, Progress, QUEUE, Slots};
use crate::driver::{Incoming, Interface, PortEvent, PortEvents};
use crate::service::MethodMask;
use crate::slots::{Link, List};
use crate::stored::Stored;
use crate::wire::Mad;
use crate::{AgentId, Event, QpEvent, Received, Refusal, Registration, RmppMode, SendDone, SendId};

stored_enum! {
    pub(super) enum Life {
        #[default]
        Free,
        Open,
        /// Unregistered, with events still to be taken.
        Closing,
    }
}

record! {
    pub(super) struct Agent {
        /// These four lie together, so that one comparison finds a plain agent.
        pub life: Stored<Life>,
        pub rmpp: Stored<RmppMode>,
        port_events: u8,
        pub qp_events: QpEvents,
        pub is_on_smi: u8,
        pub class: u8,
        pub class_version: u8,
        pub methods: MethodMask,
        pub generation: u32,
        /// The upper half of its TIDs.
        pub id: u32,
        pub last_tid: u32,
        pub oui: u32,
        pub receive_quota: u32,
        pub receives_queued: u32,
        pub open_limit: u32,
        pub open_requests: u32,
        /// Its sends that have not ended, settled or not.
        pub unfinished: u32,
        /// In the list of agents that take MADs other than the responses to their requests.
        pub next_server: Link,
        /// The blocks of its received messages, whole or not, and the most bytes that it may have.
        pub blocks_held: u32,
        pub reassembly_limit: u32,
        /// The long message of its last event, and that message's number; 0 for none.
        pub message: Chain,
        pub message_number: u32,
        pub backlog: List<QUEUE>,
        pub events: List<EVENT>,
        pub dropped: u64,
    }

    /// QP events that wait to be reported.
    pub(super) struct QpEvents(u8);
}

impl QpEvents {
    pub(super) const NONE: Self = Self(0);
    const IN_ORDER: [QpEvent; 3] = [QpEvent::Failed, QpEvent::Rebuilt, QpEvent::Lost];

    /// Whatever else is missed, the last event that is taken is true now.
    pub(super) fn raise(&mut self, event: QpEvent) {
        let failed = 1 << QpEvent::Failed as u8;
        self.0 = self.0 & failed | 1u8.wrapping_shl(event as u32);
    }

    pub(super) fn take(&mut self) -> Option<QpEvent> {
        let event = *Self::IN_ORDER.get(self.0.trailing_zeros() as usize)?;
        self.0 &= self.0.wrapping_sub(1);
        Some(event)
    }
}

impl Agent {
    pub(super) fn open(&mut self, wanted: &Registration, receive_depth: usize) {
        let (class, class_version) = wanted.class.unwrap_or_default();
        self.zero();
        (self.life, self.rmpp) = (Life::Open.into(), wanted.rmpp.into());
        (self.class, self.class_version) = (class.get(), class_version);
        (self.methods, self.oui) = (wanted.methods, wanted.get_oui());
        self.is_on_smi = (wanted.interface == Interface::Smi).into();
        self.open_limit = wanted.open_limit(receive_depth);
        self.reassembly_limit = wanted.reassembly_limit.try_into().unwrap_or(u32::MAX);
        (self.message, self.backlog, self.events) = (Chain::EMPTY, List::EMPTY, List::EMPTY);
    }

    /// Whether it takes this MAD, which answers no open request.
    pub(super) fn claims(&self, mad: &Mad) -> bool {
        if mad.is_response() {
            let is_own = self.id == (mad.tid() >> 32) as u32;
            return self.rmpp == RmppMode::ByAgent && is_own && mad.is_rmpp();
        }
        (self.class, self.class_version) == (mad.class().get(), mad.class_version())
            && self.oui == mad.oui().unwrap_or(0)
            && self.methods.contains(mad.method())
    }

    /// Whether `id` names this agent, registered or closing.
    #[inline]
    pub(super) fn is(&self, id: AgentId) -> bool {
        self.generation == id.generation && self.life != Life::Free
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.life == Life::Open
    }

    #[inline]
    pub(super) fn interface(&self) -> Interface {
        if self.is_on_smi != 0 { Interface::Smi } else { Interface::Gsi }
    }

    #[inline]
    pub(super) fn tid_with(&self, low: u32) -> u64 {
        u64::from(self.id) << 32 | u64::from(low)
    }

    #[inline]
    pub(super) fn next_tid(&mut self) -> u64 {
        self.last_tid = self.last_tid.wrapping_add(1);
        self.tid_with(self.last_tid)
    }

    pub(super) fn has_room_for_request(&self) -> bool {
        self.receives_queued < self.receive_quota
    }

    pub(super) fn raise(&mut self, event: PortEvent) {
        let mut pending = PortEvents(self.port_events);
        pending.raise(event);
        self.port_events = pending.0;
    }

    /// Queues a MAD that answers no request, and gives its slot if there was room.
    pub(super) fn queue(&mut self, slots: &mut Slots, mad: &Incoming, phase: Phase) -> Option<u32> {
        let taken = if self.has_room_for_request() { slots.take() } else { None };
        let Some((index, slot)) = taken else {
            self.dropped = self.dropped.wrapping_add(1);
            return None;
        };
        (slot.packet, slot.phase) = (*mad, phase.into());
        self.receives_queued = self.receives_queued.wrapping_add(1);
        self.events.push_back(slots, index);
        Some(index)
    }

    /// Takes a MAD out of the queue again, if it is one that [`Self::queue`] put there.
    pub(super) fn unqueue(&mut self, slots: &mut Slots, index: u32) {
        let phase = slots.get(index).map(|slot| slot.phase.get());
        if matches!(phase, Some(Phase::Received | Phase::Refused)) {
            self.events.remove(slots, index);
            self.receives_queued = self.receives_queued.wrapping_sub(1);
            slots.free(index);
        }
    }

    /// Drops all that it would hear, but for the ends of its sends.
    pub(super) fn stop_listening(&mut self, slots: &mut Slots) {
        let mut next = self.events.first();
        while let Some(index) = next {
            next = self.events.after(slots, index);
            self.unqueue(slots, index);
        }
        (self.port_events, self.qp_events) = (0, QpEvents::NONE);
    }

    #[inline]
    fn has_announcement(&self) -> bool {
        self.qp_events.0 | self.port_events != 0
    }

    /// Whether its next event, if it has one, is simply that of the first slot in its queue.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        let state = [self.life.byte(), self.rmpp.byte(), self.port_events, self.qp_events.0];
        state == [Life::Open as u8, RmppMode::None as u8, 0, 0]
    }

    /// The slot of its next event, if that has one.
    #[inline]
    pub(super) fn next_slot(&self) -> Option<u32> {
        self.events.first().filter(|_| !self.has_announcement())
    }

    /// `message` is the id and the length of the long message that the event is for, if any.
    pub(super) fn next_event(
        &mut self,
        slots: &mut Slots,
        message: Option<(u64, u32)>,
    ) -> Option<Event> {
        let Some(index) = self.next_slot() else { return self.next_announcement() };
        self.take_event(slots, index, message)
    }

    /// Takes the event of the first slot in its queue.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn take_event(
        &mut self,
        slots: &mut Slots,
        index: u32,
        message: Option<(u64, u32)>,
    ) -> Option<Event> {
        let slot = slots.get(index)?;
        let (id, context) = (SendId { index, generation: slot.generation }, slot.context);
        let phase = slot.phase;
        let mut request = None;
        if slot.progress.contains(Progress::HAS_RESPONSE) {
            slot.progress.remove(Progress::HAS_RESPONSE);
            request = Some((id, context));
            if phase != Phase::Done {
                // The hardware still has the request; its end joins the queue later.
                self.events.pop_front(slots);
            }
        } else if phase == Phase::Done {
            self.events.pop_front(slots);
            slots.sends = slots.sends.wrapping_sub(1);
            let slot = slots.free(index)?;
            let (tid, retries, result) = (slot.mad().tid(), slot.retries_used, slot.result());
            return Some(Event::SendDone(SendDone { id, context, tid, retries, result }));
        } else {
            self.unqueue(slots, index);
        }
        let packet = &slots.get(index)?.packet;
        if phase == Phase::Refused {
            return Some(Event::Refused(Refusal(*packet)));
        }
        Some(Event::Received(Received {
            mad: packet.mad,
            source: packet.source,
            arrival_port: packet.arrival_port,
            request,
            message,
        }))
    }

    #[cold]
    pub(super) fn next_announcement(&mut self) -> Option<Event> {
        if let Some(event) = self.qp_events.take() {
            return Some(Event::Qp(event));
        }
        let mut pending = PortEvents(self.port_events);
        if let Some(event) = pending.take() {
            self.port_events = pending.0;
            return Some(Event::Port(event));
        }
        if self.life == Life::Closing && self.unfinished == 0 {
            self.life = Life::Free.into();
            return Some(Event::Closed);
        }
        None
    }
}
