//! The slots in which the connection manager keeps everything.

use core::fmt;

use super::index::Entries;
use super::{CmEvent, CmId, Connection};
use crate::slots::{Hooked, Hooks, MAX_SLOTS};

/// The queue that a slot is in. With more than one thing to do, it is in that of the first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Free,
    Nowhere,
    /// Its QP is to be moved, which comes before any message that tells the peer so.
    Steps,
    Replies(u8),
    Requests(u8),
    Questions(u8),
}

/// The memory for one listener or connection of a [`Cm`](super::Cm), and for one waiting event:
/// about 1.4 KiB.
#[derive(Clone)]
pub struct CmSlot {
    pub(super) hooks: Hooks,
    pub(super) generation: u32,
    pub(super) place: Place,
    /// The port against whose limit its open request counts.
    pub(super) charged_to: Option<u8>,
    pub(super) entries: Entries,
    pub(super) connection: Connection,
    /// This slot's place in the ring of events, whichever connection's event that holds.
    pub(super) event: Option<CmEvent>,
}

impl CmSlot {
    /// A slot to fill an array or a vector with.
    pub const EMPTY: Self = Self {
        hooks: Hooks::NONE,
        generation: 0,
        place: Place::Free,
        charged_to: None,
        entries: Entries::NONE,
        connection: Connection::IDLE,
        event: None,
    };

    pub(super) fn is(&self, id: CmId) -> bool {
        self.generation == id.generation && self.place != Place::Free && !self.connection.is_orphan
    }
}

impl fmt::Debug for CmSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CmSlot").finish_non_exhaustive()
    }
}

pub(super) struct Table<'a>(pub &'a mut [CmSlot]);

impl<'a> Table<'a> {
    pub(super) fn of(slots: &'a mut [CmSlot]) -> Self {
        let len = slots.len().min(MAX_SLOTS);
        Self(slots.get_mut(..len).unwrap_or_default())
    }

    pub(super) fn len(&self) -> u32 {
        self.0.len() as u32
    }

    pub(super) fn at(&mut self, index: u32) -> Option<&mut CmSlot> {
        self.0.get_mut(index as usize)
    }

    pub(super) fn connection(&mut self, index: u32) -> Option<&mut Connection> {
        Some(&mut self.at(index)?.connection)
    }
}

impl Hooked for CmSlot {
    fn hooks(&mut self) -> &mut Hooks {
        &mut self.hooks
    }
}
