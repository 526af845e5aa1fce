//! Configuration space: the reset, and the switch for DMA.

#![expect(unsafe_code, reason = "configuration space has the windows and bus mastering")]

use core::time::Duration;

use mad_core::driver::DriverError;

use crate::hw::register;
use crate::{Bar, Function, Platform, Result};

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
struct Saved {
    function: Function,
    header: [u32; 16],
    /// The offsets and the values of the PCI-X settings.
    pci_x: [Option<(u8, u32)>; 2],
}

impl Saved {
    fn read(platform: &mut dyn Platform, function: Function, pci_x: [Option<u8>; 2]) -> Self {
        let header = core::array::from_fn(|word| platform.read_config(function, (word as u8) << 2));
        let pci_x = pci_x.map(|at| at.map(|at| (at, platform.read_config(function, at))));
        Self { function, header, pci_x }
    }

    /// The command register comes last, so that nothing decodes before its window is back.
    fn restore(&self, platform: &mut dyn Platform) {
        let without = if self.function == Function::Hca { BUS_MASTER } else { 0 };
        let mut write = |offset, value| {
            // SAFETY: the windows go back where they were, and the card is no bus master.
            unsafe { platform.write_config(self.function, offset, value) };
        };
        self.pci_x.iter().flatten().for_each(|&(offset, value)| write(offset, value));
        let header = (0..).map(|word: u8| word << 2).zip(&self.header);
        header.filter(|&(offset, _)| offset != COMMAND).for_each(|(at, &value)| write(at, value));
        let [_, command, ..] = self.header;
        write(COMMAND, command & COMMAND_BITS & !without | MEMORY_SPACE);
    }
}

/// Both functions as they were at the start. They are read once, because a card that has failed
/// may have lost them.
pub(crate) struct PciConfig {
    hca: Saved,
    bridge: Option<Saved>,
}

impl PciConfig {
    pub(crate) fn read(platform: &mut dyn Platform) -> Result<Self> {
        match platform.read_config(Function::Hca, ID) {
            HCA_ID => {}
            u32::MAX => return Err(DriverError::Device("no card answers; check its PCI address")),
            _ => return Err(DriverError::Unsupported("PCI devices other than 15b3:5a44")),
        }
        let command = find_pci_x(platform, Function::Hca);
        let hca = Saved::read(platform, Function::Hca, [command, None]);
        if platform.read_config(Function::Bridge, ID) != BRIDGE_ID {
            return Ok(Self { hca, bridge: None });
        }
        let pci_x = find_pci_x(platform, Function::Bridge)
            .ok_or(DriverError::Unsupported("a bridge with no PCI-X capability"))?;
        let split_transaction_controls = [8, 12].map(|at| pci_x.checked_add(at));
        let bridge = Saved::read(platform, Function::Bridge, split_transaction_controls);
        Ok(Self { hca, bridge: Some(bridge) })
    }

    /// Resets the chip, and leaves it with its windows back and bus mastering off.
    pub(super) fn reset(&self, platform: &mut dyn Platform) -> Result {
        // If something else has reset the chip, the reset register is not mapped until this.
        self.restore(platform);
        // SAFETY: it is a register, and a reset starts no DMA.
        unsafe { platform.write32(Bar::Registers, register::RESET, 1) };
        platform.delay(RESET_QUIET);
        // The adapter cannot be reached until the bridge has its bus numbers again.
        let outermost = self.bridge.as_ref().unwrap_or(&self.hca).function;
        for _ in 0..RESET_POLLS {
            if platform.read_config(outermost, ID) != u32::MAX {
                self.restore(platform);
                if platform.read_config(Function::Hca, ID) == HCA_ID {
                    return Ok(());
                }
            }
            platform.delay(RESET_POLL);
        }
        Err(DriverError::Device("the card did not come back from its reset; cycle its power"))
    }

    fn restore(&self, platform: &mut dyn Platform) {
        if let Some(bridge) = &self.bridge {
            bridge.restore(platform);
        }
        self.hca.restore(platform);
    }
}

fn find_pci_x(platform: &mut dyn Platform, function: Function) -> Option<u8> {
    if platform.read_config(function, COMMAND) & HAS_CAPABILITIES == 0 {
        return None;
    }
    let mut next = platform.read_config(function, CAPABILITY_LIST) as u8;
    for _ in 0..MAX_CAPABILITIES {
        let offset = Some(next & !3).filter(|offset| (0x40..=0xf0).contains(offset))?;
        let [id, link, ..] = platform.read_config(function, offset).to_le_bytes();
        if id == PCI_X {
            return Some(offset);
        }
        next = link;
    }
    None
}

/// # Safety
///
/// `set` has [`BUS_MASTER`] only if the card knows of no memory.
unsafe fn change_command(platform: &mut dyn Platform, function: Function, set: u32, clear: u32) {
    let command = platform.read_config(function, COMMAND);
    if command != u32::MAX {
        // SAFETY: no window moves, and the caller vouches for DMA.
        unsafe { platform.write_config(function, COMMAND, command & COMMAND_BITS & !clear | set) };
    }
}

/// # Safety
///
/// The card has been reset since it was last told of any memory.
pub(super) unsafe fn allow_dma(platform: &mut dyn Platform) {
    // SAFETY: the caller says so.
    unsafe {
        if platform.read_config(Function::Bridge, ID) == BRIDGE_ID {
            change_command(platform, Function::Bridge, BUS_MASTER, 0);
        }
        change_command(platform, Function::Hca, BUS_MASTER, INTX_DISABLE);
    }
}

/// Takes the card off the bus, and says whether it is off. One that does not answer counts as off.
pub(super) fn stop_dma(platform: &mut dyn Platform) -> bool {
    // SAFETY: it does not set bus mastering.
    unsafe { change_command(platform, Function::Hca, INTX_DISABLE, BUS_MASTER) };
    // The read also pushes the card's last writes ahead of it.
    let command = platform.read_config(Function::Hca, COMMAND);
    command == u32::MAX || command & BUS_MASTER == 0
}
