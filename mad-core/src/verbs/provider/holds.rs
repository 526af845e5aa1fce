//! What posted work requests keep alive, and which bytes the device may be using for them.

use core::ops::Range;

use super::table::Index;
use crate::driver::DriverError;
use crate::verbs::Segment;

/// The place of one posted segment in a driver's storage.
#[derive(Clone, Copy, Debug)]
pub struct HoldSlot {
    offset: usize,
    /// Zero in a free slot, which so overlaps nothing.
    len: u32,
    region: u32,
    /// The request's next segment, or the next free slot.
    next: Option<Index>,
    /// A request counts once among a region's users, however many segments it has there.
    is_counted: bool,
}

impl HoldSlot {
    /// What storage starts as.
    pub const EMPTY: Self = Self { offset: 0, len: 0, region: 0, next: None, is_counted: false };
}

/// The regions and the address handle of one posted work request. The driver keeps it with the
/// request, and then gives it to [`Objects::release`](super::Objects::release).
#[derive(Debug, Default)]
#[must_use = "its regions stay in use until it is released"]
pub struct Holds {
    pub(super) first: Option<Index>,
    pub(super) address_handle: Option<Index>,
}

impl Holds {
    /// Nothing.
    pub const NONE: Self = Self { first: None, address_handle: None };
}

#[derive(Debug)]
pub(super) struct FreeList {
    free: Option<Index>,
    /// The slots from here on have never been used.
    pub(super) unused: u32,
}

impl FreeList {
    pub(super) const NEW: Self = Self { free: None, unused: 0 };
}

/// The segments of all posted requests.
#[derive(Debug)]
pub(super) struct HoldTable<'a> {
    pub(super) list: &'a mut FreeList,
    pub(super) slots: &'a mut [HoldSlot],
}

impl HoldTable<'_> {
    pub(super) fn push(
        &mut self,
        holds: &mut Holds,
        segment: Segment,
        is_counted: bool,
    ) -> Result<(), DriverError> {
        let index = self.list.free.map_or(self.list.unused, Index::get);
        let slot = self.slots.get_mut(index as usize);
        let slot = slot.ok_or(DriverError::Exhausted("the table of posted segments"))?;
        match self.list.free {
            Some(_) => self.list.free = slot.next,
            None => self.list.unused = index.wrapping_add(1),
        }
        let next = core::mem::replace(&mut holds.first, Index::new(index));
        let (offset, len, region) = (segment.offset(), segment.size(), segment.region().index());
        *slot = HoldSlot { offset, len, region, next, is_counted };
        Ok(())
    }

    /// Frees one segment. It gives its region's index, and whether that has one user less.
    pub(super) fn pop(&mut self, holds: &mut Holds) -> Option<(u32, bool)> {
        let slot = self.slots.get_mut(holds.first?.get() as usize)?;
        let next = core::mem::replace(&mut self.list.free, holds.first);
        let held = core::mem::replace(slot, HoldSlot { next, ..HoldSlot::EMPTY });
        holds.first = held.next;
        Some((held.region, held.is_counted))
    }

    pub(super) fn locate(&self, holds: &Holds, mut offset: u32) -> Option<(u32, Range<usize>)> {
        let mut slot = self.slots.get(holds.first?.get() as usize)?;
        while let Some(later) = offset.checked_sub(slot.len) {
            (offset, slot) = (later, self.slots.get(slot.next?.get() as usize)?);
        }
        let at = |offset: u32| slot.offset.wrapping_add(offset as usize);
        Some((slot.region, at(offset)..at(slot.len)))
    }

    /// Whether a posted segment has any of these bytes of the region at an index.
    pub(super) fn overlaps(&self, region: u32, bytes: &Range<usize>) -> bool {
        self.slots.iter().take(self.list.unused as usize).any(|held| {
            let end = held.offset.saturating_add(held.len as usize);
            held.region == region && held.offset.max(bytes.start) < end.min(bytes.end)
        })
    }
}
