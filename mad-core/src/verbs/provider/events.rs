//! The events that each kind of object can have.

use super::table::{Kind, Owner, Table};
use crate::verbs::{AsyncEvent, Cq, Qp, Srq};

pub(super) trait HasEvents: Kind + 'static {
    /// Up to eight, in the order in which those of one object are reported.
    const EVENTS: &[fn(Self) -> AsyncEvent];
}

impl HasEvents for Cq {
    const EVENTS: &[fn(Self) -> AsyncEvent] = &[AsyncEvent::Completion, AsyncEvent::CqFailed];
}

impl HasEvents for Srq {
    const EVENTS: &[fn(Self) -> AsyncEvent] = &[AsyncEvent::SrqLimitReached, AsyncEvent::SrqFailed];
}

impl HasEvents for Qp {
    const EVENTS: &[fn(Self) -> AsyncEvent] = &[
        AsyncEvent::Established,
        AsyncEvent::PathMigrated,
        AsyncEvent::MigrationFailed,
        AsyncEvent::SendQueueDrained,
        AsyncEvent::InvalidRequest,
        AsyncEvent::AccessError,
        AsyncEvent::QpFailed,
        AsyncEvent::LastReceive,
    ];
}

pub(super) fn keep<K: HasEvents, T>(
    table: &mut Table<'_, K, T>,
    id: K,
    owner: Owner,
    event: AsyncEvent,
) {
    if let Some(position) = K::EVENTS.iter().position(|make| make(id) == event) {
        table.raise(id, owner, position);
    }
}

pub(super) fn take<K: HasEvents, T>(
    table: &mut Table<'_, K, T>,
    owner: Owner,
) -> Option<AsyncEvent> {
    let (id, position) = table.take_event(owner)?;
    Some(K::EVENTS.get(position)?(id))
}
