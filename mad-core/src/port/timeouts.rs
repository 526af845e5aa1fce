//! The deadlines of waiting sends and of incoming transfers.
//!
//! Nearly every request is answered long before any timeout passes. So a wait begins in a plain
//! list, and moves to the heap only if it is still there when the list's earliest deadline comes.
//! That is one of the [`SHORTCUTS`].

use super::SHORTCUTS;
use super::arena::Entry;
use super::slot::{QUEUE, Slots};
use crate::Instant;
use crate::slots::{Link, List, NIL, Timed, Timer, Timers};
use crate::time::Earliest;

/// The most waits that move to the heap for one timeout of a poll's budget (policy).
const MOVES: usize = 64;

pub(super) struct Timeouts {
    heap: Timers,
    recent: List<QUEUE>,
    /// No deadline in `recent` is earlier. The wait that had this one may be over.
    soonest: Instant,
}

struct Heap<'a>(&'a mut [Entry], &'a mut Slots);

impl Timed for Heap<'_> {
    fn timer(&mut self, position: u32) -> Option<&mut Timer> {
        Some(&mut self.0.get_mut(position as usize)?.timer)
    }

    fn timer_position(&mut self, slot: u32) -> Option<&mut Link> {
        Some(&mut self.1.get(slot)?.timer_position)
    }
}

impl Timeouts {
    pub(super) const EMPTY: Self =
        Self { heap: Timers::EMPTY, recent: List::EMPTY, soonest: Instant::ZERO };

    pub(super) fn heap_len(&self) -> usize {
        self.heap.len() as usize
    }

    pub(super) fn add_deadlines(&self, to: &mut Earliest) {
        to.add_if(SHORTCUTS && !self.recent.is_empty(), self.soonest);
        if let Some(deadline) = self.heap.next_deadline() {
            to.add_if(true, deadline);
        }
    }

    #[inline]
    fn is_list_due(&self, now: Instant) -> bool {
        SHORTCUTS && self.soonest <= now && !self.recent.is_empty()
    }

    #[inline]
    pub(super) fn may_be_due(&self, now: Instant) -> bool {
        self.soonest <= now || self.heap.may_be_due(now)
    }

    /// For a detached send.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn start_wait(
        &mut self,
        entries: &mut [Entry],
        slots: &mut Slots,
        index: u32,
        deadline: Instant,
    ) {
        let Some(slot) = slots.get(index).filter(|_| SHORTCUTS) else {
            return self.set(entries, slots, index, Some(deadline));
        };
        slot.deadline = deadline.as_nanos();
        if self.recent.is_empty() || deadline < self.soonest {
            self.soonest = deadline;
        }
        self.recent.push_back(slots, index);
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn stop_wait(&mut self, entries: &mut [Entry], slots: &mut Slots, index: u32) {
        match SHORTCUTS && slots.get(index).is_some_and(|slot| slot.timer_position.index == NIL) {
            true => self.recent.remove(slots, index),
            false => self.set(entries, slots, index, None),
        }
    }

    /// Starts, moves or stops a timer in the heap.
    #[inline(never)]
    pub(super) fn set(
        &mut self,
        entries: &mut [Entry],
        slots: &mut Slots,
        index: u32,
        to: Option<Instant>,
    ) {
        self.heap.set(&mut Heap(entries, slots), index, to);
    }

    /// The slot with the earliest deadline that has passed, with its timer stopped. `None` also if
    /// there is more to sort first, and then the next deadline is now.
    pub(super) fn take_expired(
        &mut self,
        entries: &mut [Entry],
        slots: &mut Slots,
        now: Instant,
    ) -> Option<u32> {
        for _ in 0..MOVES {
            let Some(index) = self.recent.first().filter(|_| self.is_list_due(now)) else { break };
            self.recent.remove(slots, index);
            let deadline = Instant::from_nanos(slots.get(index)?.deadline);
            self.set(entries, slots, index, Some(deadline));
        }
        if SHORTCUTS && self.recent.is_empty() {
            self.soonest = Instant::from_nanos(u64::MAX);
        }
        let index =
            self.heap.expired(&mut Heap(entries, slots), now).filter(|_| !self.is_list_due(now))?;
        self.set(entries, slots, index, None);
        Some(index)
    }
}
