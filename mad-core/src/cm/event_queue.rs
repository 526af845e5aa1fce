//! The events that wait for the user. Each slot lends the queue one entry.
//!
//! An event that a message causes has its entry from then on, though it joins the queue only once
//! the QP has moved. So the message is kept in one place, and a slow QP delays no other's events.

use super::table::at;
use super::{CmEvent, CmEventKind, CmId, CmSlot};
use crate::slots::{Linked, Links, List};
use crate::wire::{Mad, ServiceId};

#[derive(Clone)]
pub(super) struct Entry {
    links: Links,
    pub event: CmEvent,
}

impl Entry {
    pub(super) const EMPTY: Self = Self {
        links: Links::NONE,
        event: CmEvent {
            id: CmId { index: 0, generation: 0 },
            kind: CmEventKind::Request,
            service: ServiceId::new(0),
            context: 0,
            qp: None,
            is_last: false,
            has_ip_header: false,
            message: None,
        },
    };
}

struct Entries<'a>(&'a mut [CmSlot]);

impl Linked for Entries<'_> {
    fn links(&mut self, index: u32, _: usize) -> Option<&mut Links> {
        Some(&mut at(self.0, index)?.entry.links)
    }
}

pub(super) struct EventQueue {
    free: List,
    waiting: List,
}

impl EventQueue {
    pub(super) const EMPTY: Self = Self { free: List::EMPTY, waiting: List::EMPTY };

    pub(super) fn format(&mut self, slots: &mut [CmSlot]) {
        (0..slots.len() as u32).for_each(|entry| self.free.push_back(&mut Entries(slots), entry));
    }

    /// If no entry is free and none waits, then each slot has one set aside and needs no more.
    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty() && !self.waiting.is_empty()
    }

    /// The event that a slot has set aside, or else a new one with no message.
    fn reserve<'a>(&mut self, slots: &'a mut [CmSlot], index: u32) -> Option<&'a mut CmEvent> {
        if at(slots, index)?.work.entry.is_none() {
            let entry = self.free.first()?;
            self.free.remove(&mut Entries(slots), entry);
            at(slots, entry)?.entry.event.message = None;
            at(slots, index)?.work.entry = Some(entry);
        }
        let entry = at(slots, index)?.work.entry?;
        Some(&mut at(slots, entry)?.entry.event)
    }

    /// Gives a slot's next event its message. The queue must not be full if there is one.
    pub(super) fn set_message(&mut self, slots: &mut [CmSlot], index: u32, message: Option<&Mad>) {
        if let Some(event) = self.reserve(slots, index) {
            event.message = message.copied();
        }
    }

    /// Takes back the entry of an event that is not to be told after all.
    pub(super) fn drop_unused_message(&mut self, slots: &mut [CmSlot], index: u32) -> Option<()> {
        let work = &mut at(slots, index)?.work;
        let entry = work.entry.take_if(|_| work.actions.event.is_none())?;
        self.free.push_back(&mut Entries(slots), entry);
        Some(())
    }

    /// Queues a slot's event, for the caller to fill in.
    pub(super) fn push<'a>(
        &mut self,
        slots: &'a mut [CmSlot],
        index: u32,
    ) -> Option<&'a mut CmEvent> {
        self.reserve(slots, index)?;
        let entry = at(slots, index)?.work.entry.take()?;
        self.waiting.push_back(&mut Entries(slots), entry);
        Some(&mut at(slots, entry)?.entry.event)
    }

    /// Removes the oldest event, and gives the slot whose entry still holds it.
    pub(super) fn pop(&mut self, slots: &mut [CmSlot]) -> Option<u32> {
        let entry = self.waiting.first()?;
        self.waiting.remove(&mut Entries(slots), entry);
        self.free.push_back(&mut Entries(slots), entry);
        Some(entry)
    }
}
