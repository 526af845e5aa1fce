//! The card at the level of its registers, its commands and its view of memory.
//!
//! This module is the boundary of DMA. The card reaches host memory only through the two command
//! mailboxes and through the keys that [`Memory`] maps, so a doorbell or any other command can do
//! no harm, whatever it says. Memory is freed only once its key is revoked or the card is off the
//! bus. No safe function here has a precondition.

mod bus;
mod dma;
mod firmware;
mod memory;
mod pci;
mod setup;

pub(crate) use self::bus::{Bus, BusState, VANISHED};
pub(crate) use self::dma::Dma;
pub(crate) use self::firmware::{Firmware, Mailboxes};
pub(crate) use self::memory::{Buffer, Memory, MemoryState, MemoryTables, Protection, Zone};
pub(crate) use self::pci::PciConfig;
pub(crate) use self::setup::Setup;
use crate::Result;
use crate::placement::Counts;

/// One card's parts, lent together for one call.
pub(crate) struct Hca<'a> {
    pub firmware: Firmware<'a>,
    pub memory: Memory<'a>,
    pub setup: &'a mut Setup,
}

impl<'a> Hca<'a> {
    pub(crate) fn bus(&mut self) -> &mut Bus<'a> {
        &mut self.firmware.bus
    }

    /// Starts the firmware of a card that has just been reset.
    pub(crate) fn start(&mut self, counts: &Counts) -> Result {
        self.firmware.start()?;
        self.setup.initialise(&mut self.firmware, &mut self.memory, counts)
    }

    /// Allocates a queue's memory, and gives it the address 0.
    pub(crate) fn alloc(
        &mut self,
        zone: &Zone,
        len: u32,
        protection: Protection,
    ) -> Result<Buffer> {
        self.memory.alloc_pages(&mut self.firmware, zone, len, protection)
    }

    /// Frees a queue's memory. If the card cannot be stopped, that waits for a reset.
    pub(crate) fn free(&mut self, buffer: Buffer) {
        let _ = self.memory.free(&mut self.firmware, buffer);
    }

    /// Takes the card off the bus and frees all DMA memory. It says `false` if the card stays on.
    pub(crate) fn release_memory(&mut self) -> bool {
        self.firmware.stop() && self.memory.free_all(&mut self.firmware.bus)
    }
}
