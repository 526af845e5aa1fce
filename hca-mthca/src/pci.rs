//! Configuration space: the reset, and the switch that stops DMA.

use core::time::Duration;

use mad_core::driver::DriverError;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::bus::Bus;
use crate::hw::register;
use crate::{Function, Result};

const HCA_ID: u32 = 0x5a44_15b3;
const BRIDGE_ID: u32 = 0x5a46_15b3;

const ID: u8 = 0x00;
const COMMAND: u8 = 0x04;
const CAPABILITY_LIST: u8 = 0x34;

const MEMORY_SPACE: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const INTX_DISABLE: u32 = 1 << 10;
const HAS_CAPABILITIES: u32 = 1 << 20;
/// The rest of that word is the status register, where a one clears a bit.
const COMMAND_BITS: u32 = 0xffff;

const PCI_X: u8 = 0x07;
/// As many as fit, so that a list with a loop ends.
const MAX_CAPABILITIES: usize = 48;

/// The chip must not be touched for this long after a reset.
const RESET_QUIET: Duration = Duration::from_secs(1);
/// Policy: ten more seconds for it to answer.
const RESET_POLL: Duration = Duration::from_millis(100);
const RESET_POLLS: usize = 100;

/// What a reset clears in one function.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
struct Saved {
    header: [u32; 16],
    /// Where the PCI-X settings are; 0 for none.
    pci_x_offsets: [u8; 2],
    pci_x: [u32; 2],
}

impl Saved {
    fn read(&mut self, bus: &mut Bus<'_>, function: Function, pci_x_offsets: [u8; 2]) {
        let mut read = |offset| bus.platform.read_config(function, offset);
        self.header = core::array::from_fn(|word| read((word as u8) << 2));
        self.pci_x = pci_x_offsets.map(read);
        self.pci_x_offsets = pci_x_offsets;
    }

    /// The command register comes last, so that nothing decodes before its window is back.
    fn restore(&self, bus: &mut Bus<'_>, function: Function, without: u32) {
        let (header @ [_, command, ..], pci_x) = (self.header, self.pci_x);
        let pci_x = self.pci_x_offsets.into_iter().zip(pci_x).filter(|&(offset, _)| offset != 0);
        let header = (0..).map(|word: u8| word << 2).zip(header);
        for (offset, value) in pci_x.chain(header).filter(|&(offset, _)| offset != COMMAND) {
            bus.write_config(function, offset, value);
        }
        bus.write_config(function, COMMAND, command & COMMAND_BITS & !without | MEMORY_SPACE);
    }
}

/// Both functions as they were at the start. They are read once, because a card that has failed
/// may have lost them.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct SavedConfig {
    hca: Saved,
    bridge: Saved,
    has_bridge: u8,
}

impl SavedConfig {
    pub(crate) fn read(&mut self, bus: &mut Bus<'_>) -> Result {
        match bus.platform.read_config(Function::Hca, ID) {
            HCA_ID => {}
            u32::MAX => return Err(DriverError::Device("no card answers; check its PCI address")),
            _ => return Err(DriverError::Unsupported("PCI devices other than 15b3:5a44")),
        }
        let command = find_pci_x(bus, Function::Hca).unwrap_or(0);
        self.hca.read(bus, Function::Hca, [command, 0]);
        if bus.platform.read_config(Function::Bridge, ID) == BRIDGE_ID {
            let pci_x = find_pci_x(bus, Function::Bridge)
                .ok_or(DriverError::Unsupported("a bridge with no PCI-X capability"))?;
            let split_transaction_controls = [pci_x.wrapping_add(8), pci_x.wrapping_add(12)];
            self.bridge.read(bus, Function::Bridge, split_transaction_controls);
            self.has_bridge = 1;
        }
        Ok(())
    }

    /// Resets the chip, and leaves it with its windows back and bus mastering off.
    pub(crate) fn reset(&self, bus: &mut Bus<'_>) -> Result {
        // If something else has reset the chip, the reset register is not mapped until this.
        self.restore(bus);
        bus.write_register(register::RESET, 1);
        bus.platform.delay(RESET_QUIET);
        // The adapter cannot be reached until the bridge has its bus numbers again.
        let outermost = if self.has_bridge != 0 { Function::Bridge } else { Function::Hca };
        for _ in 0..RESET_POLLS {
            if bus.platform.read_config(outermost, ID) != u32::MAX {
                self.restore(bus);
                if bus.platform.read_config(Function::Hca, ID) == HCA_ID {
                    return Ok(());
                }
            }
            bus.platform.delay(RESET_POLL);
        }
        Err(DriverError::Device("the card did not come back from its reset; cycle its power"))
    }

    fn restore(&self, bus: &mut Bus<'_>) {
        if self.has_bridge != 0 {
            self.bridge.restore(bus, Function::Bridge, 0);
        }
        self.hca.restore(bus, Function::Hca, BUS_MASTER);
    }
}

fn find_pci_x(bus: &mut Bus<'_>, function: Function) -> Option<u8> {
    if bus.platform.read_config(function, COMMAND) & HAS_CAPABILITIES == 0 {
        return None;
    }
    let mut next = bus.platform.read_config(function, CAPABILITY_LIST) as u8;
    for _ in 0..MAX_CAPABILITIES {
        let offset = Some(next & !3).filter(|offset| (0x40..=0xf0).contains(offset))?;
        let [id, link, ..] = bus.platform.read_config(function, offset).to_le_bytes();
        if id == PCI_X {
            return Some(offset);
        }
        next = link;
    }
    None
}

fn change_command(bus: &mut Bus<'_>, function: Function, set: u32, clear: u32) {
    let command = bus.platform.read_config(function, COMMAND);
    if command != u32::MAX {
        bus.write_config(function, COMMAND, command & COMMAND_BITS & !clear | set);
    }
}

pub(crate) fn allow_dma(bus: &mut Bus<'_>) {
    if bus.platform.read_config(Function::Bridge, ID) == BRIDGE_ID {
        change_command(bus, Function::Bridge, BUS_MASTER, 0);
    }
    change_command(bus, Function::Hca, BUS_MASTER, INTX_DISABLE);
}

/// Takes the card off the bus, and says whether it is off. One that does not answer counts as off.
pub(crate) fn stop_dma(bus: &mut Bus<'_>) -> bool {
    change_command(bus, Function::Hca, INTX_DISABLE, BUS_MASTER);
    // The read also pushes the card's last writes ahead of it.
    let command = bus.platform.read_config(Function::Hca, COMMAND);
    command == u32::MAX || command & BUS_MASTER == 0
}
