//! At most one deadline for each slot, as an indexed heap.

use super::{Link, NIL};
use crate::Instant;

/// Four children halve the depth of a binary heap, for about the same work at each level.
const ARITY: u32 = 4;

record! {
    pub(crate) struct Timer {
        deadline: u64,
        slot: u32,
    }
}

impl Timer {
    pub(super) const NONE: Self = Self { deadline: 0, slot: NIL };
}

pub(crate) trait Timed {
    /// An entry of the heap.
    fn timer(&mut self, position: u32) -> Option<&mut Timer>;

    /// Where a slot's timer is in the heap, while it runs.
    fn timer_position(&mut self, slot: u32) -> Option<&mut Link>;
}

#[derive(Clone, Copy)]
pub(crate) struct Timers {
    len: u32,
    /// A copy of the earliest deadline, so that asking for it needs no slots.
    first: Instant,
}

impl Timers {
    pub(crate) const EMPTY: Self = Self { len: 0, first: Self::NEVER };
    const NEVER: Instant = Instant::from_nanos(u64::MAX);

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        (self.len != 0).then_some(self.first)
    }

    /// At the end of time this is true of an empty heap too.
    #[inline]
    pub(crate) fn may_be_due(&self, now: Instant) -> bool {
        self.first <= now
    }

    /// A slot whose deadline has passed. Its timer is still to be stopped.
    pub(crate) fn expired(&self, slots: &mut (impl Timed + ?Sized), now: Instant) -> Option<u32> {
        slots.timer(0).filter(|_| self.may_be_due(now) && self.len != 0).map(|timer| timer.slot)
    }

    /// Starts, moves or stops a slot's timer.
    pub(crate) fn set(
        &mut self,
        slots: &mut (impl Timed + ?Sized),
        slot: u32,
        to: Option<Instant>,
    ) {
        self.stop(slots, slot);
        if let Some(deadline) = to {
            self.start(slots, slot, deadline);
        }
    }

    /// The slot's timer must not be running.
    fn start(&mut self, slots: &mut (impl Timed + ?Sized), slot: u32, deadline: Instant) {
        let (end, deadline) = (self.len, deadline.as_nanos());
        self.len = end.wrapping_add(1);
        let hole = self.raise(slots, end, deadline);
        self.put(slots, hole, Timer { deadline, slot });
    }

    pub(crate) fn stop(&mut self, slots: &mut (impl Timed + ?Sized), slot: u32) -> Option<()> {
        let hole = core::mem::replace(slots.timer_position(slot)?, Link::NONE).index;
        if hole >= self.len {
            return None;
        }
        self.len = self.len.wrapping_sub(1);
        if self.len == 0 {
            self.first = Self::NEVER;
        }
        if hole == self.len {
            return None;
        }
        let last = *slots.timer(self.len)?;
        let mut place = self.raise(slots, hole, last.deadline);
        if place == hole {
            place = self.lower(slots, hole, last.deadline);
        }
        self.put(slots, place, last)
    }

    /// Moves a hole up past every later deadline, and says where to.
    fn raise(&mut self, slots: &mut (impl Timed + ?Sized), mut hole: u32, deadline: u64) -> u32 {
        while let Some(parent) = hole.checked_sub(1).map(|left| left / ARITY)
            && let Some(&mut later) = slots.timer(parent).filter(|timer| timer.deadline > deadline)
        {
            self.put(slots, hole, later);
            hole = parent;
        }
        hole
    }

    /// Moves a hole down past every earlier deadline, and says where to.
    fn lower(&mut self, slots: &mut (impl Timed + ?Sized), mut hole: u32, deadline: u64) -> u32 {
        loop {
            let first = hole.wrapping_mul(ARITY).wrapping_add(1);
            let (mut position, mut earliest) = (hole, Timer { deadline, slot: NIL });
            for child in first..first.wrapping_add(ARITY).min(self.len) {
                if let Some(timer) = slots.timer(child).filter(|it| it.deadline < earliest.deadline)
                {
                    (position, earliest) = (child, *timer);
                }
            }
            if position == hole {
                return hole;
            }
            self.put(slots, hole, earliest);
            hole = position;
        }
    }

    fn put(&mut self, slots: &mut (impl Timed + ?Sized), index: u32, timer: Timer) -> Option<()> {
        if index == 0 {
            self.first = Instant::from_nanos(timer.deadline);
        }
        *slots.timer(index)? = timer;
        *slots.timer_position(timer.slot)? = Link { index };
        Some(())
    }
}
