//! Records by index, and by handle.

use mad_core::driver::DriverError;
use mad_core::verbs::Handle;

use crate::Result;

const OUT_OF_RANGE: DriverError = DriverError::Device("the driver's tables are inconsistent");

/// A record that a handle can name.
pub(crate) trait Object {
    const KIND: &str;
    /// What runs out when the table is full.
    const TABLE: &str;

    /// Zero if the record is free.
    fn generation(&self) -> u32;
}

pub(crate) struct Table<'a, T> {
    pub records: &'a mut [T],
    /// The first records are the driver's own, and no handle names them.
    reserved: u32,
}

impl<'a, T> Table<'a, T> {
    pub(crate) fn new(records: &'a mut [T], reserved: u32) -> Self {
        Self { records, reserved }
    }

    pub(crate) fn len(&self) -> u32 {
        self.records.len() as u32
    }

    pub(crate) fn get(&self, index: u32) -> Result<&T> {
        self.records.get(index as usize).ok_or(OUT_OF_RANGE)
    }

    pub(crate) fn at(&mut self, index: u32) -> Result<&mut T> {
        self.records.get_mut(index as usize).ok_or(OUT_OF_RANGE)
    }

    pub(crate) fn into_record(self, index: u32) -> Result<&'a mut T> {
        self.records.get_mut(index as usize).ok_or(OUT_OF_RANGE)
    }
}

impl<T: Object> Table<'_, T> {
    /// The record that a caller's handle names.
    pub(crate) fn find(&self, handle: Handle) -> Result<&T> {
        let is_possible = handle.index() >= self.reserved && handle.generation() != 0;
        self.records
            .get(handle.index() as usize)
            .filter(|record| is_possible && record.generation() == handle.generation())
            .ok_or(DriverError::Stale(T::KIND))
    }

    /// The index of a live handle.
    pub(crate) fn index_of(&self, handle: Handle) -> Result<u32> {
        self.find(handle).map(|_| handle.index())
    }

    pub(crate) fn is_live(&self, index: u32) -> bool {
        self.get(index).is_ok_and(|record| record.generation() != 0)
    }

    pub(crate) fn vacancy(&self) -> Result<u32> {
        (self.reserved..self.len())
            .find(|&index| !self.is_live(index))
            .ok_or(DriverError::Exhausted(T::TABLE))
    }
}
