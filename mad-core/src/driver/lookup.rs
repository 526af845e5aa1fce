//! Searches of a port's P_Key and GID tables.

use super::{Driver, DriverError};
use crate::wire::{Gid, PKey};

/// The index at which a port has this key's partition, as a full member if it has that too.
///
/// # Errors
///
/// The port is not in the partition, or the driver cannot say.
pub fn find_pkey(driver: &mut dyn Driver, port: u8, pkey: PKey) -> Result<u16, DriverError> {
    let mut limited = None;
    for index in 0..u16::MAX {
        match driver.pkey(port, index)? {
            None => break,
            Some(entry) if entry.partition() == 0 || entry.partition() != pkey.partition() => {}
            Some(entry) if entry.is_full_member() => return Ok(index),
            Some(_) => limited = limited.or(Some(index)),
        }
    }
    limited.ok_or(DriverError::Invalid("the port's P_Key table does not have that partition"))
}

pub(crate) fn has_gid(driver: &mut dyn Driver, port: u8, gid: Gid) -> bool {
    let mut entries = (0..u8::MAX).map_while(|index| driver.gid(port, index).ok().flatten());
    gid != Gid::default() && entries.any(|entry| entry == gid)
}
