//! The dispatcher's account of one queue pair.

use super::list::{List, QUEUE};
use crate::Instant;
use crate::driver::{Interface, WorkId};

/// How soon a call that answered "again" is repeated, and for how long (policy).
pub(super) const AGAIN_INTERVAL_NANOS: u64 = 1_000_000;
const AGAIN_LIMIT_NANOS: u64 = 10_000_000_000;
/// How long after one failure the next counts as unrelated (policy).
const FORGIVE_NANOS: u64 = 60_000_000_000;
/// The pause between attempts doubles from a millisecond up to this power of two (policy).
const LONGEST_BACKOFF: u8 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    /// The port has no such QP.
    Absent,
    /// In RTS.
    Ready,
    /// In SQE, on its way back to RTS.
    Resuming {
        /// A worse failure came while the command ran.
        doomed: bool,
    },
    /// On its way through RESET to RTS; this is the next state to enter.
    Building(Step),
    /// It went with the port, which is to be opened again.
    Closed,
    Lost,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Reset,
    Init,
    Rtr,
    Rts,
}

pub(super) struct Queue {
    pub health: Health,
    /// Whether the agents have heard that it failed, and so are to hear when it works.
    pub reported: bool,
    pub posted: List<QUEUE>,
    /// Flushed sends. They go back before any from the overflow list.
    pub reposts: List<QUEUE>,
    pub overflow: List<QUEUE>,
    pub in_hardware: u32,
    pub receives_posted: u32,
    /// Changes at each reset, which makes the ids of earlier receives stale.
    pub epoch: u32,
    /// For `modify_qp` while it is not ready, and for `post_send` while it is.
    pub command: Patience,
    pub replenish: Patience,
    pub attempts: Attempts,
}

impl Queue {
    pub(super) const fn new(health: Health) -> Self {
        Self {
            health,
            reported: false,
            posted: List::EMPTY,
            reposts: List::EMPTY,
            overflow: List::EMPTY,
            in_hardware: 0,
            receives_posted: 0,
            epoch: 0,
            command: Patience::FRESH,
            replenish: Patience::FRESH,
            attempts: Attempts::NONE,
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(self.health, Health::Lost | Health::Absent)
    }

    /// Whether any waits, or the driver was last too busy for one.
    #[inline]
    pub(super) fn has_sends_to_tend(&self) -> bool {
        !self.overflow.is_empty() || !self.reposts.is_empty() || self.command.is_running()
    }

    pub(super) fn can_post(&self, depth: usize) -> bool {
        (self.in_hardware as usize) < depth
            && !(self.reposts.is_empty() && self.overflow.is_empty())
    }
}

/// Paces and bounds the repetition of a call that the driver could not take.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub next_try: Instant,
    /// Zero until the first refusal.
    give_up: Instant,
}

impl Patience {
    pub(super) const FRESH: Self = Self::starting_at(Instant::ZERO);

    pub(super) const fn starting_at(next_try: Instant) -> Self {
        Self { next_try, give_up: Instant::ZERO }
    }

    pub(super) fn is_running(&self) -> bool {
        self.give_up != Instant::ZERO
    }

    /// Schedules another try; `false` if it has gone on for too long.
    pub(super) fn try_later(&mut self, now: Instant) -> bool {
        if !self.is_running() {
            self.give_up = now.plus_nanos(AGAIN_LIMIT_NANOS);
        }
        self.next_try = now.plus_nanos(AGAIN_INTERVAL_NANOS);
        now < self.give_up
    }
}

/// Counts the attempts to mend something since it last did useful work.
pub(super) struct Attempts {
    count: u8,
    last: Instant,
}

impl Attempts {
    pub(super) const NONE: Self = Self { count: 0, last: Instant::ZERO };

    pub(super) fn forgive(&mut self) {
        self.count = 0;
    }

    /// Forgets failures that were long ago. Only for something that has worked since.
    pub(super) fn forgive_old(&mut self, now: Instant) {
        if now >= self.last.plus_nanos(FORGIVE_NANOS) {
            self.forgive();
        }
    }

    /// When to make the next attempt; `None` if `limit` have been made.
    pub(super) fn next(&mut self, now: Instant, limit: u8) -> Option<Instant> {
        let made = self.count;
        (self.count, self.last) = (made.saturating_add(1), now);
        (made < limit).then(|| match made.checked_sub(1) {
            None => now,
            Some(n) => {
                now.plus_nanos(AGAIN_INTERVAL_NANOS.wrapping_shl(n.min(LONGEST_BACKOFF).into()))
            }
        })
    }
}

/// What a work id stands for. A failed completion has nothing else to tell a send from a receive.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Send { slot: u32, posting: u32 },
    Receive { interface: Interface, epoch: u32 },
}

const SMI_RECEIVE: u32 = u32::MAX - 1;
const GSI_RECEIVE: u32 = u32::MAX - 2;

impl Work {
    pub(super) fn id(self) -> WorkId {
        let (upper, lower) = match self {
            Self::Send { slot, posting } => (slot, posting),
            Self::Receive { interface: Interface::Smi, epoch } => (SMI_RECEIVE, epoch),
            Self::Receive { interface: Interface::Gsi, epoch } => (GSI_RECEIVE, epoch),
        };
        WorkId::new(u64::from(upper) << 32 | u64::from(lower))
    }

    pub(super) fn of(id: WorkId) -> Self {
        let lower = id.get() as u32;
        match (id.get() >> 32) as u32 {
            SMI_RECEIVE => Self::Receive { interface: Interface::Smi, epoch: lower },
            GSI_RECEIVE => Self::Receive { interface: Interface::Gsi, epoch: lower },
            slot => Self::Send { slot, posting: lower },
        }
    }
}
