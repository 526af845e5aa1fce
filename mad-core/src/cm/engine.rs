//! Keeps the queues, the timers, the index and the events in step with the connections.

use super::connection::Progress;
use super::index::{Entries, Key};
use super::table::{Place, Table};
use super::{CmError, CmEvent, CmEventKind, CmId, Connection, ConnectionState};
use crate::driver::PortAttributes;
use crate::hash::scramble;
use crate::qp::QpType;
use crate::slots::{Hooks, List, PORTS, Timers};
use crate::time::earliest;
use crate::wire::{Mad, PortState, ServiceId};
use crate::{AgentId, Instant};

/// The most events that one message or timer causes.
const EVENTS_AT_ONCE: u32 = 2;

/// The connection manager's part of one port.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub agent: Option<AgentId>,
    pub attributes: PortAttributes,
    /// Answers go first and have no limit. Otherwise two nodes that fill their limits with REQs
    /// to each other would both wait for REPs that are queued behind those REQs.
    pub replies: List,
    pub requests: List,
    /// Those for the SA wait apart, so that one that is silent holds up no peer.
    pub questions: List,
    pub free_questions: u32,
    pub open_requests: u32,
    pub request_limit: u32,
    /// How many more of the port's sends it may take.
    pub free_sends: u32,
    /// The port had no room for a send, so the queues wait until then.
    pub blocked_until: Instant,
    /// Its last poll may have left messages or device events unread.
    pub is_behind: bool,
}

impl Share {
    pub(super) fn credit(&mut self, is_question: bool) -> &mut u32 {
        if is_question { &mut self.free_questions } else { &mut self.free_sends }
    }

    /// The slot whose message is to go next.
    pub(super) fn next_sender(&self) -> Option<u32> {
        let request = self.requests.first().filter(|_| self.open_requests < self.request_limit);
        let message = self.replies.first().or(request).filter(|_| self.free_sends != 0);
        message.or(self.questions.first().filter(|_| self.free_questions != 0))
    }
}

/// The events that wait, oldest first, in the slots from `first` on.
struct Ring {
    first: u32,
    len: u32,
    /// The newest ones, which are hidden until the QP is as they say.
    staged: u32,
    capacity: u32,
}

pub(super) struct State {
    pub seed: u64,
    pub now: Instant,
    pub ports: [Share; PORTS],
    pub timers: Timers,
    pub steps: List,
    /// The driver has answered "again" so often in a row, and is asked again then.
    pub stalls: u16,
    pub stalled_until: Instant,
    pub in_use: u32,
    free: List,
    events: Ring,
}

impl State {
    pub(super) const fn new(seed: u64) -> Self {
        Self {
            seed: scramble(!seed),
            now: Instant::ZERO,
            // As a constant, the array is not built on the stack first.
            ports: const {
                [Share {
                    agent: None,
                    attributes: PortAttributes::new(PortState::DOWN),
                    replies: List::EMPTY,
                    requests: List::EMPTY,
                    questions: List::EMPTY,
                    free_questions: 0,
                    open_requests: 0,
                    request_limit: 0,
                    free_sends: 0,
                    blocked_until: Instant::ZERO,
                    is_behind: false,
                }; PORTS]
            },
            timers: Timers::EMPTY,
            steps: List::EMPTY,
            stalls: 0,
            stalled_until: Instant::ZERO,
            in_use: 0,
            free: List::EMPTY,
            events: Ring { first: 0, len: 0, staged: 0, capacity: 0 },
        }
    }

    /// Whether the CM may take on something that can cause events. With one slot there is no
    /// listener, and only a passive side has two events at once.
    pub(super) fn has_room_for_events(&self) -> bool {
        let events = &self.events;
        events.staged != 0
            || events.len == 0
            || events.len.wrapping_add(EVENTS_AT_ONCE) <= events.capacity
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let attached = || self.ports.iter().filter(|share| share.agent.is_some());
        attached().next()?;
        let sending = attached()
            .filter(|share| share.next_sender().is_some())
            .map(|share| share.blocked_until.max(self.now))
            .min();
        let thinking = match self.steps.first() {
            _ if !self.has_room_for_events() => None,
            Some(_) => Some(self.stalled_until.max(self.now)),
            None if self.events.staged != 0 || attached().any(|share| share.is_behind) => {
                Some(self.now)
            }
            None => self.timers.next_deadline(),
        };
        earliest(sending, thinking)
    }

    fn queue(&mut self, place: Place) -> Option<&mut List> {
        match place {
            Place::Free => Some(&mut self.free),
            Place::Nowhere => None,
            Place::Steps => Some(&mut self.steps),
            Place::Replies(port) => Some(&mut self.ports.get_mut(usize::from(port))?.replies),
            Place::Requests(port) => Some(&mut self.ports.get_mut(usize::from(port))?.requests),
            Place::Questions(port) => Some(&mut self.share(port)?.questions),
        }
    }

    pub(super) fn share(&mut self, port: u8) -> Option<&mut Share> {
        self.ports.get_mut(usize::from(port))
    }
}

pub(super) struct Engine<'a> {
    pub state: &'a mut State,
    pub slots: Table<'a>,
}

impl Engine<'_> {
    pub(super) fn format(&mut self) {
        self.state.events.capacity = self.slots.len();
        for index in 0..self.slots.len() {
            if let Some(slot) = self.slots.at(index) {
                (slot.hooks, slot.place, slot.charged_to) = (Hooks::NONE, Place::Free, None);
                slot.entries = Entries::NONE;
                // Seeded, so that the ids of one CM mean nothing to another.
                slot.generation = slot.generation.wrapping_add((self.state.seed >> 32) as u32);
            }
            self.state.free.push_back(self.slots.0, index);
        }
    }

    /// The low bits of a communication id, which are its slot once the seed is taken out.
    fn index_mask(&self) -> u32 {
        u32::MAX.unbounded_shr(self.slots.len().wrapping_sub(1).leading_zeros())
    }

    /// A slot with an idle connection. The one that has been free longest is taken, so that an id
    /// comes round as late as can be.
    #[inline(never)]
    pub(super) fn allocate(&mut self) -> Result<(CmId, &mut Connection), CmError> {
        let index = self.state.free.first().ok_or(CmError::Full)?;
        let (shift, seed) = (self.index_mask().count_ones(), self.state.seed as u32);
        self.move_to(index, Place::Nowhere);
        self.state.in_use = self.state.in_use.wrapping_add(1);
        let slot = self.slots.at(index).ok_or(CmError::Full)?;
        slot.connection = Connection::IDLE;
        // On the wire 0 stands for no id.
        while slot.connection.local_id == 0 {
            slot.generation = slot.generation.wrapping_add(1);
            slot.connection.local_id = (slot.generation.wrapping_shl(shift) | index) ^ seed;
        }
        Ok((CmId { index, generation: slot.generation }, &mut slot.connection))
    }

    /// Allocates a slot and fills it in, or gives it back.
    pub(super) fn create(
        &mut self,
        fill: impl FnOnce(&mut Connection) -> Result<(), CmError>,
    ) -> Result<CmId, CmError> {
        let (id, connection) = self.allocate()?;
        let filled = fill(connection);
        connection.is_orphan = filled.is_err();
        self.sync(id.index);
        filled.map(|()| id)
    }

    pub(super) fn listen(&mut self, service: ServiceId, is_sidr: bool) -> Result<CmId, CmError> {
        if self.find(Key::Listener(service, is_sidr)).is_some() {
            return Err(CmError::ServiceTaken);
        }
        self.create(|listener| {
            (listener.state, listener.service) = (ConnectionState::Listening, service);
            listener.terms.qp_type = if is_sidr { QpType::Ud } else { QpType::Rc };
            Ok(())
        })
    }

    /// The slot of the connection to which we gave this communication id.
    pub(super) fn find_local(&mut self, local_id: u32) -> Option<u32> {
        let index = (local_id ^ self.state.seed as u32) & self.index_mask();
        let slot = self.slots.at(index)?;
        (slot.place != Place::Free && slot.connection.local_id == local_id).then_some(index)
    }

    pub(super) fn owned(&mut self, id: CmId) -> Result<&mut Connection, CmError> {
        let slot = self.slots.at(id.index).filter(|slot| slot.is(id));
        slot.map(|slot| &mut slot.connection).ok_or(CmError::Stale)
    }

    /// Carries out a user's call on a connection.
    pub(super) fn change(
        &mut self,
        id: CmId,
        call: impl FnOnce(&mut Connection) -> Result<(), CmError>,
    ) -> Result<(), CmError> {
        call(self.owned(id)?)?;
        self.sync(id.index);
        Ok(())
    }

    fn move_to(&mut self, index: u32, place: Place) -> Option<()> {
        let old = core::mem::replace(&mut self.slots.at(index)?.place, place);
        if old != place {
            if let Some(queue) = self.state.queue(old) {
                queue.remove(self.slots.0, index);
            }
            self.state.queue(place)?.push_back(self.slots.0, index);
        }
        Some(())
    }

    /// Acts on whatever has changed in a connection.
    #[inline(never)]
    pub(super) fn sync(&mut self, index: u32) -> Option<()> {
        let slot = self.slots.at(index).filter(|slot| slot.place != Place::Free)?;
        let connection = &mut slot.connection;
        connection.start_idle_timer(self.state.now);
        if connection.progress != Progress::Sent
            && let Some(share) = slot.charged_to.take().and_then(|port| self.state.share(port))
        {
            share.open_requests = share.open_requests.wrapping_sub(1);
        }
        let place = if !connection.steps.is_empty() {
            Place::Steps
        } else if connection.owes_reply {
            Place::Replies(connection.reply_port)
        } else if connection.progress == Progress::Queued {
            let queue =
                if connection.protection.is_asking() { Place::Questions } else { Place::Requests };
            queue(connection.request_path().port)
        } else if connection.is_orphan && connection.state == ConnectionState::Idle {
            self.state.in_use = self.state.in_use.wrapping_sub(1);
            Place::Free
        } else {
            Place::Nowhere
        };
        let deadline = connection.deadline;
        self.state.timers.set(self.slots.0, index, deadline);
        self.reindex(index);
        self.move_to(index, place);
        Some(())
    }

    /// Stages an event for a connection as it now is.
    #[inline(never)]
    pub(super) fn raise(
        &mut self,
        index: u32,
        kind: CmEventKind,
        message: Option<&Mad>,
    ) -> Option<()> {
        let slot = self.slots.at(index)?;
        let (id, connection) = (CmId { index, generation: slot.generation }, &slot.connection);
        let (service, context, qp) = (connection.service, connection.context, connection.qp);
        let is_last = connection.state == ConnectionState::Idle;
        let events = &mut self.state.events;
        if connection.is_orphan || events.len == events.capacity {
            return None;
        }
        let position = events.first.wrapping_add(events.len).checked_rem(events.capacity)?;
        (events.len, events.staged) = (events.len.wrapping_add(1), events.staged.wrapping_add(1));
        self.slots.at(position)?.event =
            Some(CmEvent { id, kind, service, context, qp, is_last, message: message.copied() });
        Some(())
    }

    pub(super) fn publish_events(&mut self) {
        self.state.events.staged = 0;
    }

    /// Takes back the staged events, if they are this connection's.
    pub(super) fn retract_events(&mut self, index: u32) -> Option<()> {
        let events = &mut self.state.events;
        let end = events.first.wrapping_add(events.len);
        let newest = self.slots.at(end.checked_sub(1)?.checked_rem(events.capacity)?)?;
        if newest.event.as_ref()?.id.index == index {
            events.len = events.len.wrapping_sub(core::mem::take(&mut events.staged));
        }
        Some(())
    }

    pub(super) fn next_event(&mut self) -> Option<CmEvent> {
        loop {
            let events = &mut self.state.events;
            if events.len == events.staged {
                return None;
            }
            let position = events.first;
            events.first = position.wrapping_add(1).checked_rem(events.capacity)?;
            events.len = events.len.wrapping_sub(1);
            let &CmEvent { id, is_last, .. } = self.slots.at(position)?.event.as_ref()?;
            if let Ok(connection) = self.owned(id) {
                if is_last {
                    connection.let_go();
                    self.sync(id.index);
                }
                return self.slots.at(position)?.event.take();
            }
        }
    }
}
