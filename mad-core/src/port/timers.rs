//! The deadlines of waiting requests, as an indexed heap.
//!
//! Each parent has four children: half the depth of a binary heap, for about the same work a level.

use super::Dispatcher;
use super::records::Timer;
use crate::Instant;

const ARITY: u32 = 4;

impl Dispatcher<'_> {
    #[inline]
    pub(super) fn start_timer(&mut self, slot: u32, deadline: Instant) {
        let end = self.state.timers_len;
        self.state.timers_len = end.wrapping_add(1);
        let timer = Timer { deadline: deadline.as_nanos(), slot };
        let place = self.raise_hole(end, timer.deadline);
        self.put_timer(place, timer);
    }

    #[inline]
    pub(super) fn stop_timer(&mut self, slot: u32) {
        let hole = self.tables.slots[slot].timer;
        let last = self.state.timers_len.wrapping_sub(1);
        self.state.timers_len = last;
        if hole != last {
            let timer = self.tables.timers[last];
            let mut place = self.raise_hole(hole, timer.deadline);
            if place == hole {
                place = self.lower_hole(hole, timer.deadline);
            }
            self.put_timer(place, timer);
        }
    }

    /// A slot whose deadline has passed. Its timer is still to be stopped.
    #[inline]
    pub(super) fn expired_timer(&self) -> Option<u32> {
        let due = self.state.first_deadline <= self.state.now && self.state.timers_len != 0;
        due.then(|| self.tables.timers[0].slot)
    }

    /// Moves a hole up past every later deadline, and says where to.
    #[inline]
    fn raise_hole(&mut self, mut hole: u32, deadline: u64) -> u32 {
        while let Some(parent) = hole.checked_sub(1).map(|left| left / ARITY)
            && self.tables.timers[parent].deadline > deadline
        {
            self.put_timer(hole, self.tables.timers[parent]);
            hole = parent;
        }
        hole
    }

    /// Moves a hole down past every earlier deadline, and says where to.
    #[inline]
    fn lower_hole(&mut self, mut hole: u32, deadline: u64) -> u32 {
        loop {
            let first = hole.wrapping_mul(ARITY).wrapping_add(1);
            let (mut earliest, mut least) = (hole, deadline);
            for child in first..first.wrapping_add(ARITY).min(self.state.timers_len) {
                if self.tables.timers[child].deadline < least {
                    (earliest, least) = (child, self.tables.timers[child].deadline);
                }
            }
            if earliest == hole {
                return hole;
            }
            self.put_timer(hole, self.tables.timers[earliest]);
            hole = earliest;
        }
    }

    #[inline]
    fn put_timer(&mut self, position: u32, timer: Timer) {
        self.tables.timers[position] = timer;
        self.tables.slots[timer.slot].timer = position;
        if position == 0 {
            self.state.first_deadline = Instant::from_nanos(timer.deadline);
        }
    }
}
