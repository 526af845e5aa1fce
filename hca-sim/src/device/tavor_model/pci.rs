//! The PCI function: its config space and its BARs. Unlike the rest, it is little-endian.

use super::breach::{Breach, Rule};
use super::memory::DDR_LEN;

pub(super) const VENDOR_ID: u32 = 0x15b3;
pub(super) const DEVICE_ID: u32 = 0x5a44;
pub(super) const REVISION: u32 = 0xa1;

pub(super) const MSIX_VECTORS: usize = 32;
pub(super) const MSIX_TABLE: u64 = 0x8_2000;
pub(super) const MSIX_PENDING: u64 = 0x8_2200;

const COMMAND: usize = 0x04;
const MEMORY_SPACE: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const INTX_DISABLE: u32 = 1 << 10;

const MSIX: usize = 0x40;
const MSIX_ENABLE: u32 = 1 << 31;
const MSIX_MASK_ALL: u32 = 1 << 30;
const VPD: usize = 0x50;
const VPD_FLAG: u32 = 1 << 31;
const MSI: usize = 0x60;
const MSI_ENABLE: u32 = 1 << 16;
const PCIX: usize = 0x70;

/// An identifier string and the end tag.
const VITAL_PRODUCT_DATA: &[u8] = b"\x82\x0d\x00MT23108 model\x78";

/// Whether the host can reach the card's own memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ddr {
    /// Through BAR4.
    #[default]
    Visible,
    /// Only by commands; there is no BAR4.
    Hidden,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bar {
    Registers = 0,
    Doorbells = 2,
    Ddr = 4,
}

impl Bar {
    const fn len(self) -> u64 {
        match self {
            Self::Registers => 1 << 20,
            Self::Doorbells => 8 << 20,
            Self::Ddr => DDR_LEN,
        }
    }

    const fn offset(self) -> usize {
        0x10 + 4 * self as usize
    }
}

pub(super) struct ConfigSpace {
    pub(super) ddr: Ddr,
    /// The rest of the space reads as zero.
    dwords: [u32; 32],
}

impl ConfigSpace {
    pub(super) fn new(ddr: Ddr) -> Self {
        let capability =
            |id: u32, next: usize, control: u32| id | (next as u32) << 8 | control << 16;
        let mut space = Self { ddr, dwords: Default::default() };
        for (offset, value) in [
            (0x00, DEVICE_ID << 16 | VENDOR_ID),
            // A capability list, 66 MHz, medium DEVSEL.
            (COMMAND, 0x0230 << 16),
            (0x08, 0x0c_0600 << 8 | REVISION),
            (0x2c, DEVICE_ID << 16 | VENDOR_ID),
            (0x34, MSIX as u32),
            // INTA.
            (0x3c, 1 << 8),
            (MSIX, capability(0x11, VPD, MSIX_VECTORS as u32 - 1)),
            (MSIX + 4, MSIX_TABLE as u32),
            (MSIX + 8, MSIX_PENDING as u32),
            (VPD, capability(0x03, MSI, 0)),
            // One vector, with a 64-bit address.
            (MSI, capability(0x05, PCIX, 0x80)),
            (PCIX, capability(0x07, 0, 0)),
            // 64 bits, 133 MHz, reads of up to 4 KiB.
            (PCIX + 4, 0x0063_0000),
        ] {
            space.dwords[offset / 4] = value;
        }
        for &bar in space.bars() {
            // All are 64-bit, and all but the registers prefetchable.
            space.dwords[bar.offset() / 4] = if bar == Bar::Registers { 0x4 } else { 0xc };
        }
        space
    }

    fn bars(&self) -> &'static [Bar] {
        match self.ddr {
            Ddr::Visible => &[Bar::Registers, Bar::Doorbells, Bar::Ddr],
            Ddr::Hidden => &[Bar::Registers, Bar::Doorbells],
        }
    }

    fn dword(&self, offset: usize) -> u32 {
        self.dwords.get(offset / 4).copied().unwrap_or(0)
    }

    fn qword(&self, offset: usize) -> u64 {
        u64::from(self.dword(offset + 4)) << 32 | u64::from(self.dword(offset))
    }

    fn writable_bits(&self, offset: usize) -> u32 {
        if let Some(bar) = self.bars().iter().find(|bar| bar.offset() == offset & !4) {
            return (!(bar.len() - 1) >> (8 * (offset & 4))) as u32;
        }
        match offset {
            // Also write-and-invalidate, parity checks and SERR.
            COMMAND => MEMORY_SPACE | BUS_MASTER | INTX_DISABLE | 0x150,
            // The cache line size and the latency timer; the interrupt line.
            0x0c => 0xffff,
            0x3c => 0xff,
            MSIX => MSIX_ENABLE | MSIX_MASK_ALL,
            VPD => 0xffff_0000,
            MSI => MSI_ENABLE,
            _ if offset == MSI + 4 => !3,
            _ if offset == MSI + 8 => !0,
            _ if offset == MSI + 12 => 0xffff,
            PCIX => 0x007f_0000,
            _ => 0,
        }
    }

    pub(super) fn read(&self, offset: usize) -> u8 {
        self.dword(offset).to_le_bytes()[offset % 4]
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (at, &byte) in (offset..).zip(bytes) {
            let shift = 8 * (at % 4);
            let mask = self.writable_bits(at & !3) & 0xff << shift;
            if let Some(dword) = self.dwords.get_mut(at / 4) {
                *dword = *dword & !mask | u32::from(byte) << shift & mask;
            }
            if at == VPD + 3 {
                self.access_vital_product_data();
            }
        }
    }

    /// The flag turns over when an access is done. A write is done by ignoring it.
    fn access_vital_product_data(&mut self) {
        let address = (self.dword(VPD) & !VPD_FLAG) as usize >> 16;
        let byte = |index| VITAL_PRODUCT_DATA.get(address + index).copied().unwrap_or(0);
        self.dwords[VPD / 4 + 1] = u32::from_le_bytes(std::array::from_fn(byte));
        self.dwords[VPD / 4] ^= VPD_FLAG;
    }

    pub(super) fn address_of(&self, bar: Bar) -> u64 {
        self.qword(bar.offset()) & !0xf
    }

    pub(super) fn decode(&self, address: u64) -> Option<(Bar, u64)> {
        self.bars().iter().find_map(|&bar| {
            let base = Some(self.address_of(bar)).filter(|&base| base != 0)?;
            address.checked_sub(base).filter(|&offset| offset < bar.len()).map(|at| (bar, at))
        })
    }

    /// Checks an MMIO access.
    pub(super) fn claim(&self, number: u8, offset: u64, len: usize) -> Result<Bar, Breach> {
        let access = || format!("{len} bytes at BAR{number}+{offset:#x}");
        if self.dword(COMMAND) & MEMORY_SPACE == 0 {
            return Err(Rule::MemorySpaceDisabled.broken(access()));
        }
        let is_words = matches!(len, 4 | 8) && offset.is_multiple_of(4);
        let fits = |bar: &Bar| {
            *bar as u8 == number
                && offset.saturating_add(len as u64) <= bar.len()
                && (is_words || *bar == Bar::Ddr)
        };
        self.bars().iter().copied().find(fits).ok_or_else(|| Rule::BadAccess.broken(access()))
    }

    pub(super) fn is_bus_master(&self) -> bool {
        self.dword(COMMAND) & BUS_MASTER != 0
    }

    pub(super) fn allows_intx(&self) -> bool {
        self.dword(COMMAND) & INTX_DISABLE == 0 && !self.has_msix() && self.msi().is_none()
    }

    pub(super) fn has_msix(&self) -> bool {
        self.dword(MSIX) & MSIX_ENABLE != 0
    }

    pub(super) fn masks_all_vectors(&self) -> bool {
        self.dword(MSIX) & MSIX_MASK_ALL != 0
    }

    /// The message that stands for the pin, if plain MSI is on.
    pub(super) fn msi(&self) -> Option<(u64, u32)> {
        (self.dword(MSI) & MSI_ENABLE != 0).then(|| (self.qword(MSI + 4), self.dword(MSI + 12)))
    }
}
