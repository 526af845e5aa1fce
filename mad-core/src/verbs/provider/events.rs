//! The events that each kind of object can have.

use core::mem::discriminant;

use super::table::{Kind, Owner, Table};
use crate::verbs::{AsyncEvent, Cq, Qp, Srq};

pub(super) trait HasEvents: Kind {
    /// Up to eight, in the order in which those of one object are reported.
    fn event(self, position: usize) -> AsyncEvent;
}

impl HasEvents for Cq {
    fn event(self, position: usize) -> AsyncEvent {
        if position == 0 { AsyncEvent::Completion(self) } else { AsyncEvent::CqFailed(self) }
    }
}

impl HasEvents for Srq {
    fn event(self, position: usize) -> AsyncEvent {
        if position == 0 { AsyncEvent::SrqLimitReached(self) } else { AsyncEvent::SrqFailed(self) }
    }
}

impl HasEvents for Qp {
    fn event(self, position: usize) -> AsyncEvent {
        match position {
            0 => AsyncEvent::Established(self),
            1 => AsyncEvent::PathMigrated(self),
            2 => AsyncEvent::MigrationFailed(self),
            3 => AsyncEvent::SendQueueDrained(self),
            4 => AsyncEvent::InvalidRequest(self),
            5 => AsyncEvent::AccessError(self),
            6 => AsyncEvent::QpFailed(self),
            _ => AsyncEvent::LastReceive(self),
        }
    }
}

pub(super) fn keep<K: HasEvents, T>(
    table: &mut Table<'_, K, T>,
    id: K,
    owner: Owner,
    event: AsyncEvent,
) {
    if let Some(position) = (0..8).find(|&at| discriminant(&id.event(at)) == discriminant(&event)) {
        table.raise(id, owner, position);
    }
}

pub(super) fn take<K: HasEvents, T>(
    table: &mut Table<'_, K, T>,
    owner: Owner,
) -> Option<AsyncEvent> {
    table.take_event(owner).map(|(id, position)| id.event(position))
}
