//! What a handler wants done. Handlers change only a connection's record, and do no I/O.

use super::CmEventKind;

bitflags::bitflags! {
    /// Work on a managed QP, done lowest bit first.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Moves: u8 {
        /// INIT again, for another port.
        const INIT = 1;
        const RTR = 1 << 1;
        const RTS = 1 << 2;
        const MIGRATE = 1 << 3;
        /// Makes the proposed path the alternate.
        const LOAD = 1 << 4;
        const PROBE = 1 << 5;
        const ERR = 1 << 6;
    }
}

impl Moves {
    pub(super) const OF_FAILOVER: Self = Self::MIGRATE.union(Self::LOAD).union(Self::PROBE);

    pub(super) fn first(self) -> Option<Self> {
        let lowest = self.bits() & self.bits().wrapping_neg();
        (lowest != 0).then_some(Self::from_bits_retain(lowest))
    }
}

/// What the failover policy is told of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Change {
    Established,
    Loaded,
    /// A LAP has ended with no new path, or the QP has refused a move.
    Unchanged,
    /// A LAP has been refused by a node that has no such connection.
    UnknownId,
    Migrated,
}

/// The QP is moved first. The messages go, and the user is told, only once that has succeeded.
#[derive(Clone, Copy)]
#[must_use]
pub(super) struct Actions {
    pub moves: Moves,
    pub sends_reply: bool,
    pub sends_request: bool,
    pub event: Option<CmEventKind>,
    pub change: Option<Change>,
}

impl Actions {
    pub(super) const NONE: Self = Self {
        moves: Moves::empty(),
        sends_reply: false,
        sends_request: false,
        event: None,
        change: None,
    };
    pub(super) const REPLY: Self = Self { sends_reply: true, ..Self::NONE };
    pub(super) const REQUEST: Self = Self { sends_request: true, ..Self::NONE };

    pub(super) fn moving(self, moves: Moves) -> Self {
        Self { moves: self.moves | moves, ..self }
    }

    pub(super) fn telling(self, event: impl Into<Option<CmEventKind>>) -> Self {
        Self { event: event.into(), ..self }
    }

    pub(super) fn noting(self, change: Change) -> Self {
        Self { change: Some(change), ..self }
    }

    pub(super) fn and(self, later: Self) -> Self {
        Self {
            moves: self.moves | later.moves,
            sends_reply: self.sends_reply | later.sends_reply,
            sends_request: self.sends_request | later.sends_request,
            event: later.event.or(self.event),
            change: later.change.or(self.change),
        }
    }
}
