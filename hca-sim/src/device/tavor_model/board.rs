//! What lies under the firmware and the queues: the PCI function, the memory and the ports' chip.

use mad_core::Instant;
use mad_core::qp::Access;

use super::breach::{Breach, Breaches};
use super::interrupt::Interrupts;
use super::memory::{Bus, Memory};
use super::pci::{ConfigSpace, Ddr};
use super::region::Regions;
use crate::device::chip::Chip;
use crate::device::transport::Span;

/// What a card and its driver have asked of each other. A reset does not clear it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CardCounts {
    pub(super) mmio_reads: u64,
    pub(super) mmio_writes: u64,
    pub(super) interrupts: u64,
    pub(super) commands: u64,
}

impl CardCounts {
    /// Reads of any BAR.
    pub const fn mmio_reads(&self) -> u64 {
        self.mmio_reads
    }

    /// Writes to any BAR. A doorbell in two halves is two.
    pub const fn mmio_writes(&self) -> u64 {
        self.mmio_writes
    }

    /// Rises of the INTx pin, and messages that became pending.
    pub const fn interrupts(&self) -> u64 {
        self.interrupts
    }

    /// Firmware commands started, whatever came of them.
    pub const fn commands(&self) -> u64 {
        self.commands
    }
}

pub(super) struct Board {
    pub(super) chip: Chip,
    pub(super) now: Instant,
    pub(super) config: ConfigSpace,
    pub(super) interrupts: Interrupts,
    pub(super) memory: Memory,
    pub(super) regions: Regions,
    pub(super) breaches: Breaches,
    pub(super) counts: CardCounts,
}

impl Board {
    pub(super) fn new(chip: Chip, ddr: Ddr) -> Self {
        Self {
            chip,
            now: Instant::ZERO,
            config: ConfigSpace::new(ddr),
            interrupts: Interrupts::default(),
            memory: Memory::default(),
            regions: Regions::default(),
            breaches: Breaches::default(),
            counts: CardCounts::default(),
        }
    }

    /// Forgets the interrupts and all memory, and keeps the config space.
    pub(super) fn restart(&mut self) {
        (self.interrupts, self.memory, self.regions) = Default::default();
        self.memory.is_bus_master = self.config.is_bus_master();
    }

    pub(super) fn io<'a>(&'a mut self, bus: &'a mut dyn Bus) -> Io<'a> {
        let Self { chip, now, config, interrupts, memory, regions, breaches, counts } = self;
        Io { bus, chip, now: *now, config, interrupts, memory, regions, breaches, counts }
    }
}

/// The board and the host's bus, as each other part is lent them for one call.
pub(super) struct Io<'a> {
    pub(super) bus: &'a mut dyn Bus,
    pub(super) chip: &'a mut Chip,
    pub(super) now: Instant,
    pub(super) config: &'a ConfigSpace,
    pub(super) interrupts: &'a mut Interrupts,
    pub(super) memory: &'a mut Memory,
    pub(super) regions: &'a mut Regions,
    pub(super) breaches: &'a mut Breaches,
    pub(super) counts: &'a mut CardCounts,
}

impl Io<'_> {
    /// Checks and reads a WQE or an address vector.
    pub(super) fn fetch(
        &mut self,
        pd: u32,
        key: u32,
        address: u64,
        into: &mut [u8],
    ) -> Result<(), Breach> {
        self.regions.check(pd, Span { key, address, len: into.len() as u32 }, Access::NONE)?;
        self.regions.read_by_key(self.bus, self.memory, key, address, into)
    }
}
