//! The card's tables of contexts. The low bits of a number choose the slot, and all must match.

use std::collections::BTreeMap;

use super::breach::{Breach, Rule};

pub(super) struct Table<T> {
    index_mask: u32,
    /// The first slots are the firmware's.
    reserved: u32,
    /// Boxed, as a tree node has room for eleven and most cards have fewer.
    slots: BTreeMap<u32, (u32, Box<T>)>,
}

impl<T> Default for Table<T> {
    /// A table that can hold nothing.
    fn default() -> Self {
        Self::new(0, 1)
    }
}

impl<T> Table<T> {
    pub(super) fn new(log_len: u8, reserved: u32) -> Self {
        Self { index_mask: (1 << log_len) - 1, reserved, slots: BTreeMap::new() }
    }

    pub(super) fn index_of(&self, number: u32) -> u32 {
        number & self.index_mask
    }

    /// The whole number of what is in this slot.
    pub(super) fn number_at(&self, index: u32) -> Option<u32> {
        self.slots.get(&index).map(|&(number, _)| number)
    }

    pub(super) fn get(&self, number: u32) -> Option<&T> {
        let (own, entry) = self.slots.get(&self.index_of(number))?;
        (*own == number).then_some(entry)
    }

    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let (own, entry) = self.slots.get_mut(&self.index_of(number))?;
        (*own == number).then_some(entry)
    }

    pub(super) fn check_vacant(&self, number: u32) -> Result<(), Breach> {
        let index = self.index_of(number);
        if index < self.reserved {
            let reason = format!("slots below {:#x} are the firmware's", self.reserved);
            return Err(Rule::ReservedNumber.broken(reason));
        }
        self.number_at(index).map_or(Ok(()), |other| {
            Err(Rule::NumberInUse.broken(format!("{other:#x} has slot {index:#x}")))
        })
    }

    pub(super) fn insert(&mut self, number: u32, entry: T) -> Result<(), Breach> {
        self.check_vacant(number)?;
        self.slots.insert(self.index_of(number), (number, Box::new(entry)));
        Ok(())
    }

    pub(super) fn remove(&mut self, number: u32) {
        if self.get(number).is_some() {
            self.slots.remove(&self.index_of(number));
        }
    }

    pub(super) fn numbers(&self) -> Vec<u32> {
        self.iter().map(|(number, _)| number).collect()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.slots.values().map(|(number, entry)| (*number, &**entry))
    }
}

pub(super) fn unknown(kind: &str, number: u32) -> Breach {
    Rule::UnknownObject.broken(format!("the card has no {kind} {number:#x}"))
}
