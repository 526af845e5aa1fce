//! Lists, timers and hash indexes that are threaded through a caller's slots. The port, the SA
//! client and the CM all use these.
//!
//! A slot is named by its index. An index that is out of range names no slot, and changes none.

mod index;
mod list;
mod timers;

pub(crate) use index::{HashIndex, Link, bucket_of};
pub(crate) use list::{Linked, Links, List};
pub(crate) use timers::{Timed, Timer, Timers};

/// The index that names no slot.
pub(crate) const NIL: u32 = u32::MAX;
/// The most slots that are used, so that an index leaves room for a generation in 32 bits.
pub(crate) const MAX_SLOTS: usize = 1 << 20;
/// One more than the highest port number that a service can be attached to (policy).
pub(crate) const PORTS: usize = 5;

/// What a slot lends to the lists and the timers, where they have no tables of their own.
#[derive(Clone, Copy)]
pub(crate) struct Hooks {
    links: [Links; 2],
    timer_position: Link,
    /// The heap's entry at this slot's index, whichever slot's timer that is.
    timer: Timer,
}

impl Hooks {
    pub(crate) const NONE: Self =
        Self { links: [Links::NONE; 2], timer_position: Link::NONE, timer: Timer::NONE };
}

pub(crate) trait Hooked {
    fn hooks(&mut self) -> &mut Hooks;
}

impl<T: Hooked> Linked for [T] {
    fn links(&mut self, index: u32, chain: usize) -> Option<&mut Links> {
        self.get_mut(index as usize)?.hooks().links.get_mut(chain)
    }
}

impl<T: Hooked> Timed for [T] {
    fn timer(&mut self, position: u32) -> Option<&mut Timer> {
        Some(&mut self.get_mut(position as usize)?.hooks().timer)
    }

    fn timer_position(&mut self, slot: u32) -> Option<&mut Link> {
        Some(&mut self.get_mut(slot as usize)?.hooks().timer_position)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;
    use crate::Instant;
    use crate::hash::scramble;

    const LEN: usize = 37;

    impl Hooked for Hooks {
        fn hooks(&mut self) -> &mut Hooks {
            self
        }
    }

    #[test]
    fn the_earliest_timer_is_first_whatever_is_started_moved_and_stopped() {
        let (slots, mut timers) = (&mut [Hooks::NONE; LEN][..], Timers::EMPTY);
        let mut model = [None; LEN];
        for step in 0..20_000 {
            let random = scramble(step);
            let index = match timers.expired(slots, Instant::from_nanos(u64::MAX)) {
                Some(first) if random >> 60 < 4 => first as usize,
                _ => random as usize % LEN,
            };
            let deadline = Instant::from_nanos(random >> 16 & 0xff);
            model[index] = (random >> 40 & 3 != 0).then_some(deadline);
            timers.set(slots, index as u32, model[index]);
            assert_eq!(timers.next_deadline(), model.iter().flatten().min().copied(), "{step}");
        }
    }

    #[test]
    fn a_list_keeps_its_order_and_an_index_out_of_range_changes_nothing() {
        let (slots, mut list) = (&mut [Hooks::NONE; LEN][..], List::<1>::EMPTY);
        let mut model = Vec::new();
        for step in 0..20_000 {
            let random = scramble(step);
            let index = random as u32 % (LEN as u32 + 3);
            if model.contains(&index) || random >> 60 == 0 && index >= LEN as u32 {
                model.retain(|&other| other != index);
                list.remove(slots, index);
            } else if random >> 40 & 1 == 0 {
                model.push(index);
                list.push_back(slots, index);
            } else {
                model.insert(0, index);
                list.push_front(slots, index);
            }
            model.retain(|&index| index < LEN as u32);
            let found = core::iter::successors(list.first(), |&at| list.after(slots, at));
            assert_eq!(found.collect::<Vec<_>>(), model, "{step}");
        }
    }
}
