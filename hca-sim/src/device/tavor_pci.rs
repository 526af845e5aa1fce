//! A Tavor card in the slot of a machine that is outside the simulation.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use mad_core::Instant;

use crate::device::Device;
use crate::device::chip::Chip;
use crate::device::tavor_model::{Breach, Bus, Card, CardCounts, CardFault, Ddr};
use crate::packet::Packet;

/// Which variant of the card a [`PciCard`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CardConfig {
    ddr: Ddr,
}

impl CardConfig {
    /// The usual card.
    pub const fn new() -> Self {
        Self { ddr: Ddr::Visible }
    }

    /// Sets whether the host can reach the card's memory. The default is [`Ddr::Visible`].
    #[must_use]
    pub const fn with_ddr(mut self, ddr: Ddr) -> Self {
        self.ddr = ddr;
        self
    }
}

/// A machine's bus, which outlasts the card in its slot.
pub(crate) type SharedBus = Rc<RefCell<dyn Bus>>;

/// A node's Tavor card model with no driver of ours on it, for a virtual machine or a test to drive.
/// [`Fabric::plug_card`](crate::Fabric::plug_card) makes one.
///
/// An access takes effect at once. The packets and completions that follow from it come as the
/// fabric's time passes. No access panics, whatever its address or value.
///
/// ```
/// use hca_sim::card::{Bus, CardConfig};
/// use hca_sim::{Fabric, Topology};
///
/// struct NoMemory;
///
/// impl Bus for NoMemory {
///     fn read(&mut self, _: u64, _: &mut [u8]) -> bool { false }
///     fn write(&mut self, _: u64, _: &[u8]) -> bool { false }
/// }
///
/// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
/// let host = fabric.find("host2")?;
/// fabric.plug_card(host, CardConfig::new(), NoMemory)?;
///
/// let card = fabric.card_mut(host).unwrap();
/// assert_eq!(card.config_read(0, 4), 0x5a44_15b3);
/// card.config_write(0x10, 4, 0xd000_0000);
/// card.mmio_read(0xd008_0680, &mut [0; 4]);
/// assert_eq!(card.breaches()[0].name(), "memory-space-disabled");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PciCard {
    card: Card,
    bus: SharedBus,
    /// The level of the pin as the bus last heard it.
    intx: bool,
}

impl PciCard {
    pub(crate) fn new(mut chip: Chip, config: CardConfig, bus: SharedBus) -> Self {
        Card::set_tavor_ids(&mut chip);
        Self { card: Card::new(chip, config.ddr), bus, intx: false }
    }

    /// Reads `len` bytes of config space, up to 4, as a little-endian number.
    pub fn config_read(&self, offset: u16, len: u8) -> u32 {
        self.card.config_read(offset, len)
    }

    /// Writes the low `len` bytes of `value` to config space.
    pub fn config_write(&mut self, offset: u16, len: u8, value: u32) {
        self.card.config_write(offset, len, value);
        self.signal();
    }

    /// Reads at a bus address. One that is in no BAR gives ones, and is a breach.
    pub fn mmio_read(&mut self, address: u64, into: &mut [u8]) {
        match self.card.decode(address) {
            Some((bar, offset)) => self.card.mmio_read(bar, offset, into),
            None => into.fill(0xff),
        }
    }

    /// Writes at a bus address. One that is in no BAR is a breach.
    pub fn mmio_write(&mut self, address: u64, from: &[u8]) {
        if let Some((bar, offset)) = self.card.decode(address) {
            self.card.mmio_write(&mut *self.bus.borrow_mut(), bar, offset, from);
            self.signal();
        }
    }

    /// Resets it, as the machine's own reset does. Its links go down and it uses no more memory.
    pub fn reset(&mut self) {
        self.card.reset();
        self.signal();
    }

    /// The driver's first 64 breaches of the hardware's contract, oldest first.
    pub fn breaches(&self) -> &[Breach] {
        self.card.breaches()
    }

    /// What the driver and the card have asked of each other.
    pub fn counts(&self) -> CardCounts {
        self.card.counts()
    }

    /// Makes the card misbehave.
    pub fn inject(&mut self, fault: CardFault) {
        self.card.inject(fault);
    }

    fn signal(&mut self) {
        if self.intx != self.card.intx() {
            self.intx = !self.intx;
            self.bus.borrow_mut().set_intx(self.intx);
        }
        self.card.send_messages(&mut *self.bus.borrow_mut());
    }
}

impl Device for PciCard {
    fn chip(&self) -> &Chip {
        self.card.chip()
    }

    fn chip_mut(&mut self) -> &mut Chip {
        self.card.chip_mut()
    }

    fn set_time(&mut self, now: Instant) {
        self.card.set_time(now);
    }

    fn receive(&mut self, port: u8, packet: Packet) {
        self.card.receive(&mut *self.bus.borrow_mut(), &self.card.chip().arrival(port, packet));
    }

    fn run(&mut self) -> bool {
        while self.card.run(&mut *self.bus.borrow_mut()) {}
        self.signal();
        false
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.card.next_deadline()
    }
}

impl fmt::Debug for PciCard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PciCard").field("counts", &self.counts()).finish_non_exhaustive()
    }
}
