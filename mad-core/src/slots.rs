//! Queues and timers that are threaded through a caller's slots, for the SA client and the CM.

use crate::Instant;

pub(crate) const NIL: u32 = u32::MAX;
/// The most slots that are used, so that an index leaves room for a generation in 32 bits.
pub(crate) const MAX_SLOTS: usize = 1 << 20;
/// One more than the highest port number that a service can be attached to (policy).
pub(crate) const PORTS: usize = 5;

#[derive(Clone, Copy)]
struct Links {
    previous: u32,
    next: u32,
}

/// What a slot lends to the queues and the timers.
#[derive(Clone, Copy)]
pub(crate) struct Hooks {
    /// A slot can be in one queue of each chain at once.
    links: [Links; 2],
    /// Where the slot's own timer is in the heap.
    position: Option<u32>,
    /// The heap's entry at this slot's index, whichever slot's timer that is.
    entry: (Instant, u32),
}

impl Hooks {
    pub(crate) const NONE: Self = Self {
        links: [Links { previous: 0, next: 0 }; 2],
        position: None,
        entry: (Instant::ZERO, 0),
    };
}

/// Slots by index. It is an object, so that the code below exists once.
pub(crate) trait Slots {
    fn hooks(&mut self, index: u32) -> Option<&mut Hooks>;
}

#[derive(Clone, Copy)]
pub(crate) struct Queue {
    first: u32,
    last: u32,
    is_second_chain: bool,
}

impl Queue {
    pub(crate) const EMPTY: Self = Self { first: NIL, last: NIL, is_second_chain: false };
    pub(crate) const EMPTY_SECOND_CHAIN: Self = Self { is_second_chain: true, ..Self::EMPTY };

    pub(crate) fn first(&self) -> Option<u32> {
        (self.first != NIL).then_some(self.first)
    }

    fn links<'a>(&self, slots: &'a mut dyn Slots, index: u32) -> Option<&'a mut Links> {
        slots.hooks(index)?.links.get_mut(usize::from(self.is_second_chain))
    }

    fn join(&mut self, slots: &mut dyn Slots, previous: u32, next: u32) {
        match self.links(slots, previous) {
            Some(links) => links.next = next,
            None => self.first = next,
        }
        match self.links(slots, next) {
            Some(links) => links.previous = previous,
            None => self.last = previous,
        }
    }

    pub(crate) fn push(&mut self, slots: &mut dyn Slots, index: u32) {
        self.join(slots, self.last, index);
        self.join(slots, index, NIL);
    }

    /// The slot must be in this queue.
    pub(crate) fn remove(&mut self, slots: &mut dyn Slots, index: u32) {
        if let Some(&mut Links { previous, next }) = self.links(slots, index) {
            self.join(slots, previous, next);
        }
    }
}

/// At most one deadline for each slot, as an indexed binary heap.
#[derive(Clone, Copy)]
pub(crate) struct Timers {
    len: u32,
    first: Option<(Instant, u32)>,
}

impl Timers {
    pub(crate) const EMPTY: Self = Self { len: 0, first: None };

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.first.map(|(deadline, _)| deadline)
    }

    /// A slot whose deadline has passed. Its timer is still to be stopped.
    pub(crate) fn expired(&self, now: Instant) -> Option<u32> {
        self.first.filter(|&(deadline, _)| deadline <= now).map(|(_, index)| index)
    }

    /// Starts, moves or stops a slot's timer.
    pub(crate) fn set(&mut self, slots: &mut dyn Slots, index: u32, deadline: Option<Instant>) {
        match (slots.hooks(index).and_then(|hooks| hooks.position.take()), deadline) {
            (None, None) => return,
            (Some(hole), Some(deadline)) => self.place(slots, hole, (deadline, index)),
            (None, Some(deadline)) => {
                let end = self.len;
                self.len = end.wrapping_add(1);
                self.place(slots, end, (deadline, index));
            }
            (Some(hole), None) => {
                self.len = self.len.wrapping_sub(1);
                if let Some(last) = slots.hooks(self.len).map(|hooks| hooks.entry)
                    && hole != self.len
                {
                    self.place(slots, hole, last);
                }
            }
        }
        self.first = self.entry(slots, 0);
    }

    fn entry(&self, slots: &mut dyn Slots, position: u32) -> Option<(Instant, u32)> {
        slots.hooks(position).filter(|_| position < self.len).map(|hooks| hooks.entry)
    }

    /// Fills a hole with `timer`, moving it up or down to where it belongs.
    fn place(&self, slots: &mut dyn Slots, mut hole: u32, timer: (Instant, u32)) {
        while let Some(parent) = hole.checked_sub(1).map(|left| left / 2)
            && let Some(later) = self.entry(slots, parent).filter(|entry| *entry > timer)
        {
            put(slots, hole, later);
            hole = parent;
        }
        loop {
            let left = hole.wrapping_mul(2) | 1;
            let Some(mut earlier) = self.entry(slots, left) else { break };
            let (mut child, right) = (left, left.wrapping_add(1));
            if let Some(entry) = self.entry(slots, right).filter(|entry| *entry < earlier) {
                (child, earlier) = (right, entry);
            }
            if earlier >= timer {
                break;
            }
            put(slots, hole, earlier);
            hole = child;
        }
        put(slots, hole, timer);
    }
}

fn put(slots: &mut dyn Slots, position: u32, timer: (Instant, u32)) {
    if let Some(hooks) = slots.hooks(position) {
        hooks.entry = timer;
    }
    if let Some(hooks) = slots.hooks(timer.1) {
        hooks.position = Some(position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 37;

    impl Slots for [Hooks; LEN] {
        fn hooks(&mut self, index: u32) -> Option<&mut Hooks> {
            self.get_mut(index as usize)
        }
    }

    #[test]
    fn the_earliest_timer_is_first_whatever_is_started_moved_and_stopped() {
        let (mut slots, mut timers) = ([Hooks::NONE; LEN], Timers::EMPTY);
        let mut model = [None; LEN];
        for step in 0..20_000 {
            let random = crate::hash::scramble(step);
            let index = match timers.expired(Instant::from_nanos(u64::MAX)) {
                Some(first) if random >> 60 < 4 => first as usize,
                _ => random as usize % LEN,
            };
            let deadline = Instant::from_nanos(random >> 16 & 0xff);
            model[index] = (random >> 40 & 3 != 0).then_some(deadline);
            timers.set(&mut slots, index as u32, model[index]);
            assert_eq!(timers.next_deadline(), model.iter().flatten().min().copied(), "{step}");
        }
    }
}
