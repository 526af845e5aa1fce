//! Posted work requests. Each has one slot from its post until it is polled, which is also its
//! entry in a completion queue.

use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::verbs::Datagram;
use mad_core::verbs::provider::Holds;

use crate::transport::{Received, Request};

pub(super) const MAX_INLINE: usize = 32;
/// The index that ends a list.
pub(super) const END: u16 = u16::MAX;

#[derive(Debug)]
pub(super) enum Work {
    Send(Send),
    /// The connection manager's write of no bytes.
    Probe,
    Receive,
    Received(Received),
}

#[derive(Debug)]
pub(super) struct Send {
    pub(super) request: Request,
    pub(super) destination: Option<Datagram>,
    pub(super) inline: Option<[u8; MAX_INLINE]>,
    pub(super) is_signaled: bool,
    /// Once it has ended, the unsignaled sends that its completion retires.
    pub(super) earlier: List,
}

#[derive(Debug)]
pub(super) struct WorkSlot {
    pub(super) id: WorkId,
    pub(super) work: Work,
    pub(super) holds: Holds,
    /// The bytes of a receive's list.
    pub(super) room: u32,
    pub(super) status: CompletionStatus,
    /// Once it has ended, the index of its QP.
    pub(super) qp: u16,
    pub(super) next: u16,
}

impl WorkSlot {
    pub(super) const EMPTY: Self = Self {
        id: WorkId::new(0),
        work: Work::Receive,
        holds: Holds::NONE,
        room: 0,
        status: CompletionStatus::SUCCESS,
        qp: 0,
        next: END,
    };
}

/// Slots, oldest first.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    pub(super) first: u16,
    last: u16,
    pub(super) len: u16,
}

impl List {
    pub(super) const EMPTY: Self = Self { first: END, last: END, len: 0 };

    pub(super) fn take(&mut self) -> Self {
        core::mem::replace(self, Self::EMPTY)
    }

    pub(super) fn push(&mut self, slots: &mut [WorkSlot], index: u16) {
        match slots.get_mut(usize::from(self.last)) {
            Some(last) => last.next = index,
            None => self.first = index,
        }
        if let Some(slot) = slots.get_mut(usize::from(index)) {
            (slot.next, self.last, self.len) = (END, index, self.len.wrapping_add(1));
        }
    }

    pub(super) fn pop<'a>(&mut self, slots: &'a mut [WorkSlot]) -> Option<(u16, &'a mut WorkSlot)> {
        let (index, slot) = (self.first, slots.get_mut(usize::from(self.first))?);
        *self = match slot.next {
            END => Self::EMPTY,
            first => Self { first, last: self.last, len: self.len.wrapping_sub(1) },
        };
        Some((index, slot))
    }

    pub(super) fn iter(self, slots: &[WorkSlot]) -> impl Iterator<Item = &WorkSlot> {
        let at = |index| slots.get(usize::from(index));
        core::iter::successors(at(self.first), move |slot| at(slot.next))
    }
}

/// The free slots. A queue reserves its depth when it is made, so that no post within that fails.
#[derive(Debug)]
pub(super) struct Pool {
    pub(super) free: List,
    pub(super) unreserved: usize,
}

impl Pool {
    pub(super) fn new(slots: &mut [WorkSlot]) -> Self {
        let mut pool = Self { free: List::EMPTY, unreserved: slots.len() };
        (0..slots.len()).for_each(|index| pool.free.push(slots, index as u16));
        pool
    }

    pub(super) fn reserve(&mut self, count: usize) -> Result<(), DriverError> {
        let too_deep = DriverError::Exhausted("the WORK of the HCA's Tables");
        self.unreserved = self.unreserved.checked_sub(count).ok_or(too_deep)?;
        Ok(())
    }
}
