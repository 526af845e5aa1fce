//! Doubly linked lists threaded through the slots.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::arena::Slots;
use super::records::{NIL, Slot, record};

/// The three chains: a slot can be in one list of each at once.
pub(super) const QUEUE: u8 = 0;
pub(super) const OWNER: u8 = 1;
pub(super) const EVENT: u8 = 2;

record! {
    pub(super) struct Links {
        previous: u32,
        next: u32,
    }

    pub(super) struct List<const CHAIN: u8> {
        first: u32,
        last: u32,
    }
}

impl<const CHAIN: u8> List<CHAIN> {
    pub(super) const EMPTY: Self = Self { first: NIL, last: NIL };

    #[inline]
    fn links(slot: &mut Slot) -> &mut Links {
        match CHAIN {
            QUEUE => &mut slot.queue,
            OWNER => &mut slot.owner,
            _ => &mut slot.event,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.first == NIL
    }

    #[inline]
    pub(super) fn first(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.first)
    }

    /// The slot that follows this one in its list.
    #[inline]
    pub(super) fn after(slot: &Slot) -> Option<u32> {
        let next = match CHAIN {
            QUEUE => slot.queue.next,
            OWNER => slot.owner.next,
            _ => slot.event.next,
        };
        (next != NIL).then_some(next)
    }

    #[inline]
    fn insert(&mut self, slots: &mut Slots, index: u32, links: Links) {
        *Self::links(&mut slots[index]) = links;
        self.join(slots, links.previous, index, index, links.next);
    }

    /// Makes `after_previous` follow `previous`, and `before_next` precede `next`.
    #[inline]
    fn join(
        &mut self,
        slots: &mut Slots,
        previous: u32,
        after_previous: u32,
        before_next: u32,
        next: u32,
    ) {
        match previous {
            NIL => self.first = after_previous,
            _ => Self::links(&mut slots[previous]).next = after_previous,
        }
        match next {
            NIL => self.last = before_next,
            _ => Self::links(&mut slots[next]).previous = before_next,
        }
    }

    #[inline]
    pub(super) fn push_back(&mut self, slots: &mut Slots, index: u32) {
        self.insert(slots, index, Links { previous: self.last, next: NIL });
    }

    pub(super) fn push_front(&mut self, slots: &mut Slots, index: u32) {
        self.insert(slots, index, Links { previous: NIL, next: self.first });
    }

    #[inline]
    pub(super) fn remove(&mut self, slots: &mut Slots, index: u32) {
        let Links { previous, next } = *Self::links(&mut slots[index]);
        self.join(slots, previous, next, previous, next);
    }
}
