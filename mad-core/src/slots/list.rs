//! Doubly linked lists.

use super::NIL;

record! {
    pub(crate) struct Links {
        previous: u32,
        pub next: u32,
    }

    /// A slot has links for each chain, and so can be in one list of each at once.
    pub(crate) struct List<const CHAIN: usize = 0> {
        first: u32,
        last: u32,
    }
}

impl Links {
    pub(crate) const NONE: Self = Self { previous: NIL, next: NIL };
}

pub(crate) trait Linked {
    fn links(&mut self, index: u32, chain: usize) -> Option<&mut Links>;
}

impl<const CHAIN: usize> List<CHAIN> {
    pub(crate) const EMPTY: Self = Self { first: NIL, last: NIL };

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == NIL
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.first)
    }

    #[inline]
    pub(crate) fn after(&self, slots: &mut (impl Linked + ?Sized), index: u32) -> Option<u32> {
        Some(slots.links(index, CHAIN)?.next).filter(|&next| next != NIL)
    }

    #[inline]
    pub(crate) fn push_back(&mut self, slots: &mut (impl Linked + ?Sized), index: u32) {
        let Some(links) = slots.links(index, CHAIN) else { return };
        *links = Links { previous: self.last, next: NIL };
        match slots.links(self.last, CHAIN) {
            Some(last) => last.next = index,
            None => self.first = index,
        }
        self.last = index;
    }

    pub(crate) fn push_front(&mut self, slots: &mut (impl Linked + ?Sized), index: u32) {
        let Some(links) = slots.links(index, CHAIN) else { return };
        *links = Links { previous: NIL, next: self.first };
        match slots.links(self.first, CHAIN) {
            Some(first) => first.previous = index,
            None => self.last = index,
        }
        self.first = index;
    }

    #[inline]
    pub(crate) fn pop_front(&mut self, slots: &mut (impl Linked + ?Sized)) {
        self.first = slots.links(self.first, CHAIN).map_or(NIL, |links| links.next);
        match slots.links(self.first, CHAIN) {
            Some(first) => first.previous = NIL,
            None => self.last = NIL,
        }
    }

    /// The slot must be in this list.
    #[inline]
    pub(crate) fn remove(&mut self, slots: &mut (impl Linked + ?Sized), index: u32) {
        let Some(&mut Links { previous, next }) = slots.links(index, CHAIN) else { return };
        match slots.links(previous, CHAIN) {
            Some(links) => links.next = next,
            None => self.first = next,
        }
        match slots.links(next, CHAIN) {
            Some(links) => links.previous = previous,
            None => self.last = previous,
        }
    }
}
