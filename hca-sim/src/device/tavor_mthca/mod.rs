//! Joins `hca-mthca` to the card model: a machine with one PCI slot, and the two as one device.

#![expect(unsafe_code, reason = "the driver trusts its platform with DMA memory")]

mod dma;
#[cfg(test)]
mod tests;

use std::ptr::NonNull;
use std::time::Duration;

use hca_mthca::{Bar, DmaBlock, Function, Interrupts, Mthca, Platform, Profile, StartError};
use mad_core::Instant;
use mad_core::driver::{Driver, DriverError, QueueDepths};

use self::dma::DmaMemory;
use crate::device::Device;
use crate::device::chip::Chip;
use crate::device::tavor_model::{Breach, Card, CardCounts, CardFault, Ddr};
use crate::packet::Packet;

/// Every host of a large fabric has one, so it is smaller than a real host's (policy).
const PROFILE: Profile = Profile::new(QueueDepths::new(64, 256))
    .with_pds(16)
    .with_srqs(16)
    .with_qps(64)
    .with_cqs(64)
    .with_address_handles(64)
    .with_multicast_attachments(16)
    .with_regions(128)
    .with_region_pages(8192)
    .with_work_requests(2048)
    .with_queue_pages(512);

/// What the machine's firmware writes to config space: the BARs, and memory space on.
const PCI_SETUP: [(u16, u32); 4] =
    [(0x10, 0xd000_0000), (0x18, 0xd080_0000), (0x20, 0xd800_0000), (0x04, 1 << 1)];
const MSIX_CONTROL: u16 = 0x42;
const MSIX_ENABLE: u32 = 1 << 15;
const MSIX_TABLE: u64 = 0x8_2000;
/// The address, in two words, the data and the mask of vector 0.
const MSIX_ENTRY: [u32; 4] = [0xfee0_0000, 0, 0x41, 0];

/// The ways in which machines and cards differ.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    ddr: Ddr,
    interrupts: Interrupts,
    has_write64: bool,
    pub profile: Profile,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            ddr: Ddr::Visible,
            interrupts: Interrupts::MsiX,
            has_write64: true,
            profile: PROFILE,
        }
    }
}

struct Machine {
    card: Card,
    memory: DmaMemory,
    setup: Setup,
}

fn bar_number(bar: Bar) -> u8 {
    match bar {
        Bar::Registers => 0,
        Bar::Doorbells => 2,
    }
}

impl Machine {
    fn new(chip: Chip, setup: Setup) -> Self {
        let mut card = Card::new(chip, setup.ddr);
        PCI_SETUP.into_iter().for_each(|(offset, value)| card.config_write(offset, 4, value));
        Self { card, memory: DmaMemory::default(), setup }
    }

    fn write(&mut self, bar: Bar, offset: u32, bytes: &[u8]) {
        self.card.mmio_write(&mut self.memory, bar_number(bar), offset.into(), bytes);
    }
}

// SAFETY: the card is this value's own, and acts only inside its calls, on the caller's thread. So
// every access is in order, and the barriers have nothing to do. `DmaMemory` gives aligned blocks
// that stay where they are until they are freed.
unsafe impl Platform for Machine {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        let mut bytes = [0; 4];
        self.card.mmio_read(bar_number(bar), offset.into(), &mut bytes);
        u32::from_be_bytes(bytes)
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        self.write(bar, offset, &value.to_be_bytes());
    }

    fn has_write64(&self) -> bool {
        self.setup.has_write64
    }

    unsafe fn write64(&mut self, bar: Bar, offset: u32, value: u64) {
        self.write(bar, offset, &value.to_be_bytes());
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        match function {
            Function::Hca => self.card.config_read(offset.into(), 4),
            Function::Bridge => u32::MAX,
        }
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if function == Function::Hca {
            self.card.config_write(offset.into(), 4, value);
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        self.memory.allocate(size)
    }

    unsafe fn free_dma(&mut self, block: DmaBlock) {
        // SAFETY: the caller promises the same.
        unsafe { self.memory.free(block) };
    }

    unsafe fn map_dma(&mut self, bytes: NonNull<[u8]>) -> Option<u64> {
        // SAFETY: the caller promises the same.
        unsafe { self.memory.map(bytes) }
    }

    unsafe fn unmap_dma(&mut self, block: DmaBlock) {
        self.memory.unmap(block);
    }

    fn read_barrier(&mut self) {}

    fn write_barrier(&mut self) {}

    /// The model does at once all that a driver waits for.
    fn delay(&mut self, _: Duration) {}

    fn enable_interrupts(&mut self) -> Interrupts {
        if self.setup.interrupts == Interrupts::MsiX {
            for (offset, word) in (MSIX_TABLE..).step_by(4).zip(MSIX_ENTRY) {
                self.card.mmio_write(&mut self.memory, 0, offset, &word.to_le_bytes());
            }
            self.card.config_write(MSIX_CONTROL, 2, MSIX_ENABLE);
        }
        self.setup.interrupts
    }
}

/// A host's Tavor card model, with `hca-mthca` driving it. [`Fabric::tavor`](crate::Fabric::tavor)
/// gives it.
///
/// ```
/// use hca_sim::card::CardFault;
/// use hca_sim::{DriverKind, Fabric, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1).with_driver(DriverKind::Mthca);
/// fabric.bring_up()?;
/// let card = fabric.tavor(fabric.find("host2")?).unwrap();
/// assert!(card.counts().commands() > 0 && card.breaches().is_empty());
///
/// card.inject(CardFault::CatastrophicError);
/// assert!(card.check_health().is_err());
/// card.restart()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Tavor(Mthca<Machine, Box<[u8]>>);

impl Tavor {
    pub(crate) fn new(chip: Chip, setup: Setup) -> Self {
        Self::start(Machine::new(chip, setup), setup.profile)
            .unwrap_or_else(|refusal| panic!("the card does not start: {}", refusal.error()))
    }

    #[expect(clippy::result_large_err, reason = "the error gives the machine back")]
    fn start(machine: Machine, profile: Profile) -> Result<Self, StartError<Machine, Box<[u8]>>> {
        // SAFETY: a box behaves as memory.
        unsafe { Mthca::start(machine, profile, vec![0; profile.arena_len()].into()) }.map(Self)
    }

    fn machine(&mut self) -> &mut Machine {
        // SAFETY: nothing in this module replaces the machine or its memory.
        unsafe { self.0.platform_mut() }
    }

    /// The driver's first 64 breaches of the hardware's contract, oldest first.
    pub fn breaches(&self) -> &[Breach] {
        self.0.platform().card.breaches()
    }

    /// What the driver and the card have asked of each other.
    pub fn counts(&self) -> CardCounts {
        self.0.platform().card.counts()
    }

    /// Makes the card misbehave.
    pub fn inject(&mut self, fault: CardFault) {
        self.machine().card.inject(fault);
    }

    /// Has the driver look at the card's health, as an embedder does every few seconds.
    ///
    /// # Errors
    ///
    /// Why the driver has taken the card off the bus.
    pub fn check_health(&mut self) -> Result<(), DriverError> {
        self.0.check_health()
    }

    /// Has the driver reset the card and start it again. A port that had given up needs
    /// [`Port::rebuild`](mad_core::Port::rebuild) too.
    ///
    /// # Errors
    ///
    /// The card did not start.
    pub fn restart(&mut self) -> Result<(), DriverError> {
        self.0.restart()
    }
}

impl Device for Tavor {
    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(&mut self.0)
    }

    fn chip(&self) -> &Chip {
        self.0.platform().card.chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.machine().card.chip_mut()
    }

    fn set_time(&mut self, now: Instant) {
        self.machine().card.set_time(now);
    }

    fn receive(&mut self, port: u8, packet: Packet) {
        let Machine { card, memory, .. } = self.machine();
        card.receive(memory, &card.chip().arrival(port, packet));
    }

    fn run(&mut self) -> bool {
        let Machine { card, memory, setup } = self.machine();
        let was_busy = card.run(memory);
        let is_interrupted = match setup.interrupts {
            Interrupts::Intx => card.intx(),
            Interrupts::MsiX => card.take_msix().is_some(),
            _ => false,
        };
        (is_interrupted && self.0.handle_interrupt()) || was_busy
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.0.platform().card.next_deadline()
    }
}
