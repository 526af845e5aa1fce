//! A port's P_Key and GID tables, and searches of them.

use super::{Driver, DriverError};
use crate::wire::{Gid, PKey};

/// The tables of a device's ports: all that the SA client needs besides a
/// [`MadService`](crate::MadService). A `&mut dyn Driver` is one.
pub trait PortTables {
    /// As [`Driver::gid`].
    ///
    /// # Errors
    ///
    /// The table cannot be read.
    fn gid_at(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError>;

    /// As [`Driver::pkey`].
    ///
    /// # Errors
    ///
    /// The table cannot be read.
    fn pkey_at(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError>;

    /// The index at which a port has this key's partition, as a full member if it has that too.
    ///
    /// # Errors
    ///
    /// The table cannot be read.
    fn pkey_index(&mut self, port: u8, pkey: PKey) -> Result<Option<u16>, DriverError> {
        let mut limited = None;
        for index in 0..u16::MAX {
            match self.pkey_at(port, index)? {
                None => break,
                Some(entry) if entry.partition() == 0 || entry.partition() != pkey.partition() => {}
                Some(entry) if entry.is_full_member() => return Ok(Some(index)),
                Some(_) => limited = limited.or(Some(index)),
            }
        }
        Ok(limited)
    }
}

impl PortTables for &mut (dyn Driver + '_) {
    fn gid_at(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        self.gid(port, index)
    }

    fn pkey_at(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        self.pkey(port, index)
    }
}

/// [`PortTables::pkey_index`] for a partition that the port must be in.
///
/// # Errors
///
/// The port is not in the partition, or the driver cannot say.
pub fn find_pkey(mut driver: &mut dyn Driver, port: u8, pkey: PKey) -> Result<u16, DriverError> {
    let absent = DriverError::Invalid("the port's P_Key table does not have that partition");
    driver.pkey_index(port, pkey)?.ok_or(absent)
}

pub(crate) fn has_gid(driver: &mut dyn Driver, port: u8, gid: Gid) -> bool {
    let mut entries = (0..u8::MAX).map_while(|index| driver.gid(port, index).ok().flatten());
    gid != Gid::default() && entries.any(|entry| entry == gid)
}
