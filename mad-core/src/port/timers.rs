//! The deadlines of waiting requests, as an indexed heap.
//!
//! Each parent has four children: half the depth of a binary heap, for about the same work a level.

use super::Dispatcher;
use super::records::Timer;
use crate::Instant;

const ARITY: u32 = 4;

impl Dispatcher<'_> {
    pub(super) fn start_timer(&mut self, slot: u32, deadline: Instant) {
        let end = self.state.timers_len;
        self.state.timers_len = end.wrapping_add(1);
        self.place_timer(end, Timer { deadline: deadline.as_nanos(), slot });
    }

    pub(super) fn stop_timer(&mut self, slot: u32) {
        let hole = self.tables.slots[slot].timer;
        let last = self.state.timers_len.wrapping_sub(1);
        self.state.timers_len = last;
        if hole == last {
            self.note_first_deadline();
        } else {
            self.place_timer(hole, self.tables.timers[last]);
        }
    }

    /// A slot whose deadline has passed. Its timer is still to be stopped.
    pub(super) fn expired_timer(&self) -> Option<u32> {
        let due = self.state.first_deadline.is_some_and(|deadline| deadline <= self.state.now);
        due.then(|| self.tables.timers[0].slot)
    }

    /// Fills a hole with `timer`, moving it up or down to where it belongs.
    fn place_timer(&mut self, start: u32, timer: Timer) {
        let mut hole = start;
        while let Some(parent) = hole.checked_sub(1).map(|left| left / ARITY)
            && self.tables.timers[parent].deadline > timer.deadline
        {
            self.put_timer(hole, self.tables.timers[parent]);
            hole = parent;
        }
        if hole == start {
            while let Some(child) = self.earliest_child(hole)
                && self.tables.timers[child].deadline < timer.deadline
            {
                self.put_timer(hole, self.tables.timers[child]);
                hole = child;
            }
        }
        self.put_timer(hole, timer);
        self.note_first_deadline();
    }

    fn earliest_child(&self, parent: u32) -> Option<u32> {
        let first = parent.wrapping_mul(ARITY).wrapping_add(1);
        let end = first.wrapping_add(ARITY).min(self.state.timers_len);
        (first..end).min_by_key(|&child| self.tables.timers[child].deadline)
    }

    fn put_timer(&mut self, position: u32, timer: Timer) {
        self.tables.timers[position] = timer;
        self.tables.slots[timer.slot].timer = position;
    }

    fn note_first_deadline(&mut self) {
        self.state.first_deadline = (self.state.timers_len != 0)
            .then(|| Instant::from_nanos(self.tables.timers[0].deadline));
    }
}
