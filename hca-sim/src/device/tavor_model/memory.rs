//! Memory by bus address: the host's, and the card's own DDR.

use std::collections::BTreeMap;
use std::ops::Range;

use super::breach::{Breach, Rule};

pub(super) const DDR_LEN: u64 = 128 << 20;
/// The top of DDR is the firmware's.
pub(super) const FIRMWARE_LEN: u64 = 6 << 20;
/// Above any CPU's physical addresses, so that it hides none of the host's memory.
pub(super) const HIDDEN_DDR_BASE: u64 = 0x00ff_ff00_0000_0000;

/// Small, as a driver's few MTT entries lie far apart (policy).
const CHUNK_LEN: usize = 256;

/// All that a [`PciCard`](crate::card::PciCard) can reach of its machine.
///
/// A driver chooses the addresses, so they may be anything. Methods that are added later will have
/// defaults.
pub trait Bus {
    /// Reads the machine's memory. `false` means that the bytes are not all in it.
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool;

    /// Writes the machine's memory, after all earlier writes. `false` means that the bytes are not
    /// all in it. An MSI or MSI-X interrupt is a write of four bytes too.
    fn write(&mut self, address: u64, from: &[u8]) -> bool;

    /// The INTx pin has changed its level. A machine that does not wire it need do nothing.
    fn set_intx(&mut self, _is_asserted: bool) {}
}

/// Bytes that are zero until written, and cost nothing until then.
#[derive(Default)]
pub(super) struct Sparse(BTreeMap<u64, Box<[u8; CHUNK_LEN]>>);

/// For each chunk that `len` bytes at `offset` touch: its number, where in it, and which bytes.
fn chunks(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let within = (at % CHUNK_LEN as u64) as usize;
        let part = done..len.min(done + CHUNK_LEN - within);
        done = part.end;
        (!part.is_empty()).then_some((at / CHUNK_LEN as u64, within, part))
    })
}

impl Sparse {
    pub(super) fn read(&self, offset: u64, into: &mut [u8]) {
        for (number, within, part) in chunks(offset, into.len()) {
            let into = &mut into[part];
            match self.0.get(&number) {
                Some(chunk) => into.copy_from_slice(&chunk[within..][..into.len()]),
                None => into.fill(0),
            }
        }
    }

    pub(super) fn write(&mut self, offset: u64, from: &[u8]) {
        for (number, within, part) in chunks(offset, from.len()) {
            let from = &from[part];
            if self.0.contains_key(&number) || from.iter().any(|&byte| byte != 0) {
                let chunk = self.0.entry(number).or_insert_with(|| Box::new([0; CHUNK_LEN]));
                chunk[within..][..from.len()].copy_from_slice(from);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Memory {
    pub(super) ddr: Sparse,
    /// Fixed by SYS_EN, before which nothing uses it.
    pub(super) ddr_base: u64,
    pub(super) is_bus_master: bool,
}

impl Memory {
    /// Where these bytes are in DDR, if they lie in the part that is the driver's to use.
    pub(super) fn ddr_offset(&self, address: u64, len: u64) -> Option<u64> {
        let offset = address.checked_sub(self.ddr_base)?;
        (offset.checked_add(len)? <= DDR_LEN - FIRMWARE_LEN).then_some(offset)
    }

    /// The offset of bytes in DDR, or `None` for bytes that are the bus's.
    fn route(&self, address: u64, len: usize) -> Result<Option<u64>, Breach> {
        if let Some(offset) = self.ddr_offset(address, len as u64) {
            return Ok(Some(offset));
        }
        let end = address.checked_add(len as u64).ok_or_else(|| outside(address, len))?;
        if end > self.ddr_base && address.saturating_sub(self.ddr_base) < DDR_LEN {
            return Err(outside(address, len));
        }
        match self.is_bus_master {
            true => Ok(None),
            false => Err(Rule::BusMasterDisabled.broken(format!("DMA at {address:#x}"))),
        }
    }

    pub(super) fn read(
        &self,
        bus: &mut dyn Bus,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), Breach> {
        match self.route(address, into.len())? {
            Some(offset) => self.ddr.read(offset, into),
            None if bus.read(address, into) => {}
            None => return Err(outside(address, into.len())),
        }
        Ok(())
    }

    pub(super) fn write(
        &mut self,
        bus: &mut dyn Bus,
        address: u64,
        from: &[u8],
    ) -> Result<(), Breach> {
        match self.route(address, from.len())? {
            Some(offset) => self.ddr.write(offset, from),
            None if bus.write(address, from) => {}
            None => return Err(outside(address, from.len())),
        }
        Ok(())
    }
}

fn outside(address: u64, len: usize) -> Breach {
    Rule::DmaOutsideMemory.broken(format!("{len} bytes at bus address {address:#x}"))
}
