//! Memory regions: the protection table (MPT), the translation table (MTT) and DMA by key.

use mad_core::qp::Access;

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, quad, word};
use super::memory::{Bus, Memory};
use super::table::{Table, unknown};
use crate::device::transport::Span;

const MAILBOX_LEN: usize = 4096;
const MTT_ENTRY_LEN: usize = 8;
const MTT_PRESENT: u64 = 1;
/// WRITE_MTT's mailbox has the address of the first entry, a gap, and the entries.
const MTT_HEADER_LEN: usize = 16;

/// An MPT entry as the driver gave it.
#[derive(Clone, Copy)]
struct Region([u8; 64]);

impl Region {
    fn flag(&self, position: u32) -> bool {
        bit(word(&self.0, 0), position)
    }

    fn is_window(&self) -> bool {
        !self.flag(8)
    }

    fn is_physical(&self) -> bool {
        self.flag(9)
    }

    fn allows(&self, need: Access) -> bool {
        self.flag(match need {
            Access::LOCAL_WRITE => 11,
            Access::REMOTE_READ => 12,
            Access::REMOTE_WRITE => 13,
            Access::REMOTE_ATOMIC => 14,
            _ => 10,
        })
    }

    fn page_len(&self) -> u64 {
        4096 << bits(word(&self.0, 0x04), 4, 0)
    }

    fn key(&self) -> u32 {
        word(&self.0, 0x08)
    }

    fn pd(&self) -> u32 {
        bits(word(&self.0, 0x0c), 23, 0)
    }

    fn start(&self) -> u64 {
        quad(&self.0, 0x10)
    }

    fn len(&self) -> u64 {
        quad(&self.0, 0x18)
    }

    fn mtt_address(&self) -> u64 {
        quad(&self.0, 0x2c)
    }

    /// The number of the page that is `offset` bytes into the region.
    fn page_at(&self, offset: u64) -> u64 {
        (self.start() % self.page_len()).saturating_add(offset) / self.page_len()
    }
}

#[derive(Default)]
pub(super) struct Regions(Table<Region>);

impl Regions {
    pub(super) fn new(log_len: u8, reserved: u32) -> Self {
        Self(Table::new(log_len, reserved))
    }

    fn region(&self, key: u32) -> Result<&Region, Breach> {
        let missing = || Rule::BadKey.broken(format!("no region has key {key:#x}"));
        self.0.get(key).ok_or_else(missing)
    }

    /// Checks a use of memory from this protection domain. [`Access::NONE`] is a local read.
    pub(super) fn check(&self, pd: u32, span: Span, need: Access) -> Result<(), Breach> {
        let Span { key, address, len } = span;
        let region = self.region(key)?;
        if region.pd() != pd {
            let particulars = format!("key {key:#x} is of PD {}, not {pd}", region.pd());
            return Err(Rule::AccessDenied.broken(particulars));
        }
        if !region.allows(need) {
            let verb = if need == Access::NONE { "read" } else { "written" };
            return Err(Rule::AccessDenied.broken(format!("key {key:#x} may not be {verb}")));
        }
        let end = address.checked_sub(region.start()).and_then(|at| at.checked_add(len.into()));
        if end.is_none_or(|end| end > region.len()) {
            return Err(Rule::DmaOutsideRegion.broken(format!(
                "{len} bytes at {address:#x}, but key {key:#x} covers {} at {:#x}",
                region.len(),
                region.start()
            )));
        }
        Ok(())
    }

    /// The bus address of a checked address, and how many of `len` bytes follow it there.
    pub(super) fn locate(
        &self,
        memory: &Memory,
        key: u32,
        address: u64,
        len: usize,
    ) -> Result<(u64, usize), Breach> {
        let region = self.region(key)?;
        if region.is_physical() {
            return Ok((address, len));
        }
        let page = region.page_at(address.wrapping_sub(region.start()));
        let place = region.mtt_address().saturating_add(page * MTT_ENTRY_LEN as u64);
        let mut entry = [0; MTT_ENTRY_LEN];
        if let Some(offset) = memory.ddr_offset(place, MTT_ENTRY_LEN as u64) {
            memory.ddr.read(offset, &mut entry);
        }
        let entry = u64::from_be_bytes(entry);
        if entry & MTT_PRESENT == 0 {
            return Err(Rule::PageNotPresent.broken(format!("page {page} of key {key:#x}")));
        }
        let within = address % region.page_len();
        let room = (region.page_len() - within).min(len as u64);
        Ok(((entry & !0xfff).wrapping_add(within), room as usize))
    }

    /// Reads what [`check`](Self::check) has allowed.
    pub(super) fn read_by_key(
        &self,
        bus: &mut dyn Bus,
        memory: &Memory,
        key: u32,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), Breach> {
        let mut done = 0;
        while done < into.len() {
            let (at, len) =
                self.locate(memory, key, address.wrapping_add(done as u64), into.len() - done)?;
            memory.read(bus, at, &mut into[done..][..len])?;
            done += len;
        }
        Ok(())
    }

    /// Writes what [`check`](Self::check) has allowed.
    pub(super) fn write_by_key(
        &self,
        bus: &mut dyn Bus,
        memory: &mut Memory,
        key: u32,
        address: u64,
        from: &[u8],
    ) -> Result<(), Breach> {
        let mut done = 0;
        while done < from.len() {
            let (at, len) =
                self.locate(memory, key, address.wrapping_add(done as u64), from.len() - done)?;
            memory.write(bus, at, &from[done..][..len])?;
            done += len;
        }
        Ok(())
    }

    pub(super) fn create(
        &mut self,
        memory: &Memory,
        slot: u32,
        entry: [u8; 64],
    ) -> Result<(), Breach> {
        let region = Region(entry);
        Rule::NumberOutOfRange
            .unless(self.0.index_of(region.key()) == slot, "it is not the key's slot")?;
        Rule::BadParameter.unless(!region.is_window(), "memory windows are not offered")?;
        if !region.is_physical() && region.len() > 0 {
            let mtt_len = (region.page_at(region.len() - 1) + 1) * MTT_ENTRY_LEN as u64;
            let is_in_ddr = memory.ddr_offset(region.mtt_address(), mtt_len).is_some();
            Rule::BadParameter.unless(is_in_ddr, "its MTT entries are not in DDR")?;
        }
        self.0.insert(region.key(), region)
    }

    pub(super) fn query(&self, slot: u32) -> Result<[u8; 64], Breach> {
        let key = self.0.number_at(slot).ok_or_else(|| unknown("MPT entry", slot))?;
        self.region(key).map(|region| region.0)
    }

    pub(super) fn destroy(&mut self, slot: u32) -> Result<[u8; 64], Breach> {
        self.query(slot).inspect(|&entry| self.0.remove(Region(entry).key()))
    }
}

/// WRITE_MTT: copies `count` entries from a mailbox into DDR.
pub(super) fn write_mtt(
    bus: &mut dyn Bus,
    memory: &mut Memory,
    mailbox: u64,
    count: usize,
) -> Result<(), Breach> {
    let fits = count <= (MAILBOX_LEN - MTT_HEADER_LEN) / MTT_ENTRY_LEN;
    Rule::BadParameter.unless(fits, "more entries than a mailbox holds")?;
    Rule::BadParameter.unless(count.is_multiple_of(2), "the count must be even")?;
    let mut inbox = vec![0; MTT_HEADER_LEN + count * MTT_ENTRY_LEN];
    memory.read(bus, mailbox, &mut inbox)?;
    let entries = &inbox[MTT_HEADER_LEN..];
    let offset = memory.ddr_offset(quad(&inbox, 0), entries.len() as u64);
    let offset = offset.ok_or_else(|| Rule::BadParameter.broken("the entries are not in DDR"))?;
    memory.ddr.write(offset, entries);
    Ok(())
}
