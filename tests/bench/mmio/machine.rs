//! A machine for `hca-mthca` that is to the fabric what a guest is: its card is plugged in, and all
//! that a doorbell sets off has happened before its next instruction.

#![expect(unsafe_code, reason = "the driver trusts its platform with DMA memory")]

use std::cell::{Cell, RefCell, RefMut};
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use hca_mthca::{Bar, DmaBlock, Function, Interrupts, PAGE_LEN, Platform};
use hca_sim::Fabric;
use hca_sim::card::{Bus, CardConfig, PciCard};
use hca_sim::topology::PortId;

const MEMORY_LEN: usize = 4 << 20;
/// Longer than any batch of packets takes there and back.
const FLIGHT: Duration = Duration::from_millis(1);

const REGISTERS: u32 = 0xd000_0000;
const DOORBELLS: u32 = 0xd080_0000;
/// What the machine's firmware writes to config space: the BARs, and memory space on.
const PCI_SETUP: [(u16, u32); 4] =
    [(0x10, REGISTERS), (0x18, DOORBELLS), (0x20, 0xd800_0000), (0x04, 1 << 1)];
const MSIX_CONTROL: u16 = 0x42;
const MSIX_ENABLE: u32 = 1 << 15;
const MSIX_TABLE: u32 = 0x8_2000;
const MSIX_ADDRESS: u32 = 0xfee0_0000;
/// The address, in two words, the data and the mask of vector 0.
const MSIX_ENTRY: [u32; 4] = [MSIX_ADDRESS, 0, 0x41, 0];

/// What the card reaches. A bus address is an index of `memory`.
#[derive(Clone)]
struct Board {
    memory: &'static [Cell<u8>],
    is_interrupted: Rc<Cell<bool>>,
}

impl Board {
    fn new() -> Self {
        let memory = vec![Cell::new(0); PAGE_LEN + MEMORY_LEN].leak();
        let first_page = memory.as_ptr().align_offset(PAGE_LEN);
        Self { memory: &memory[first_page..], is_interrupted: Rc::default() }
    }

    fn bytes(&self, address: u64, len: usize) -> Option<&'static [Cell<u8>]> {
        self.memory.get(address as usize..)?.get(..len)
    }
}

impl Bus for Board {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        let Some(cells) = self.bytes(address, into.len()) else { return false };
        into.iter_mut().zip(cells).for_each(|(byte, cell)| *byte = cell.get());
        true
    }

    fn write(&mut self, address: u64, from: &[u8]) -> bool {
        if address == u64::from(MSIX_ADDRESS) {
            self.is_interrupted.set(true);
            return true;
        }
        let Some(cells) = self.bytes(address, from.len()) else { return false };
        from.iter().zip(cells).for_each(|(&byte, cell)| cell.set(byte));
        true
    }
}

pub(crate) struct Machine {
    fabric: Rc<RefCell<Fabric>>,
    slot: PortId,
    board: Board,
    /// Memory from here on has not been given out. None is given twice.
    unused: u64,
    interrupts: Interrupts,
}

fn address_of(bar: Bar, offset: u32) -> u64 {
    u64::from(offset + if bar == Bar::Registers { REGISTERS } else { DOORBELLS })
}

impl Machine {
    /// `interrupts` is MSI-X or polled.
    pub(crate) fn new(fabric: &Rc<RefCell<Fabric>>, node: &str, interrupts: Interrupts) -> Self {
        let (slot, board) = (fabric.borrow().find(node).unwrap(), Board::new());
        fabric.borrow_mut().plug_card(slot, CardConfig::new(), board.clone()).unwrap();
        let machine = Self { fabric: Rc::clone(fabric), slot, board, unused: 0, interrupts };
        for (offset, value) in PCI_SETUP {
            machine.card().config_write(offset, 4, value);
        }
        machine
    }

    pub(crate) fn take_interrupt(&self) -> bool {
        self.board.is_interrupted.take()
    }

    pub(crate) fn assert_no_breaches(&self) {
        assert_eq!(self.card().breaches(), []);
    }

    fn card(&self) -> RefMut<'_, PciCard> {
        RefMut::map(self.fabric.borrow_mut(), |fabric| fabric.card_mut(self.slot).unwrap())
    }

    fn write(&mut self, bar: Bar, offset: u32, bytes: &[u8]) {
        self.card().mmio_write(address_of(bar, offset), bytes);
        self.delay(FLIGHT);
    }
}

// SAFETY: nothing else drives the card, and it acts only on this thread. So every access is in order,
// and the barriers have nothing to do. Blocks are aligned cells that are never freed or given again.
unsafe impl Platform for Machine {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        let mut bytes = [0; 4];
        self.card().mmio_read(address_of(bar, offset), &mut bytes);
        u32::from_be_bytes(bytes)
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        self.write(bar, offset, &value.to_be_bytes());
    }

    fn has_write64(&self) -> bool {
        true
    }

    unsafe fn write64(&mut self, bar: Bar, offset: u32, value: u64) {
        self.write(bar, offset, &value.to_be_bytes());
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        match function {
            Function::Hca => self.card().config_read(offset.into(), 4),
            Function::Bridge => u32::MAX,
        }
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if function == Function::Hca {
            self.card().config_write(offset.into(), 4, value);
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        let cells = self.board.bytes(self.unused, size)?;
        let block = DmaBlock::new(NonNull::from(cells).cast(), self.unused, size);
        self.unused += size as u64;
        Some(block)
    }

    unsafe fn free_dma(&mut self, _: DmaBlock) {}

    fn read_barrier(&mut self) {}

    fn write_barrier(&mut self) {}

    fn delay(&mut self, duration: Duration) {
        self.fabric.borrow_mut().run_for(duration);
    }

    fn enable_interrupts(&mut self) -> Interrupts {
        if self.interrupts == Interrupts::MsiX {
            for (offset, word) in (MSIX_TABLE..).step_by(4).zip(MSIX_ENTRY) {
                self.write(Bar::Registers, offset, &word.to_le_bytes());
            }
            self.card().config_write(MSIX_CONTROL, 2, MSIX_ENABLE);
        }
        self.interrupts
    }
}
