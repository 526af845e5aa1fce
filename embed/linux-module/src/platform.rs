//! The Tavor driver's view of Linux.

use core::time::Duration;

use hca_mthca::{Bar, DmaBlock, Function, Interrupts, Platform};
use kernel::prelude::*;
use kernel::sync::Arc;

use crate::os::irq::{Handler, Msix};
use crate::os::{self, pci};

const REGISTERS_LEN: usize = 1 << 20;
const DOORBELLS_LEN: usize = 128 << 10;

pub(crate) struct LinuxPlatform<H: Handler> {
    interrupt: Option<Msix<H>>,
    handler: Arc<H>,
    registers: pci::Window,
    doorbells: pci::Window,
    device: Arc<pci::Device>,
}

impl<H: Handler> LinuxPlatform<H> {
    /// Reserves the card's windows, so a card cannot have two platforms.
    pub(crate) fn new(device: Arc<pci::Device>, handler: Arc<H>) -> Result<Self> {
        let registers = pci::Window::map(device.clone(), 0, REGISTERS_LEN)?;
        let doorbells = pci::Window::map(device.clone(), 2, DOORBELLS_LEN)?;
        Ok(Self { interrupt: None, handler, registers, doorbells, device })
    }

    fn window(&self, bar: Bar) -> &pci::Window {
        match bar {
            Bar::Registers => &self.registers,
            Bar::Doorbells => &self.doorbells,
        }
    }

    fn config(&self, function: Function) -> Option<pci::ConfigSpace<'_>> {
        match function {
            Function::Hca => Some(self.device.config()),
            Function::Bridge => self.device.bridge_config(),
        }
    }
}

// SAFETY:
// - Every method goes to one device, which is bound to this driver and whose windows it reserved.
// - `writel` and configuration accesses keep their order, and PCI does not let the answer to a read
//   pass the device's earlier writes.
// - Coherent memory is aligned to the CPU's page, which is at least 4 KiB, is mapped for every
//   thread, and is freed only by `free_dma`.
// - The barriers are `rmb` and `wmb`.
unsafe impl<H: Handler> Platform for LinuxPlatform<H> {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        self.window(bar).read32(offset).swap_bytes()
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        // SAFETY: The caller promises the same.
        unsafe { self.window(bar).write32(offset, value.swap_bytes()) };
    }

    fn has_write64(&self) -> bool {
        true
    }

    unsafe fn write64(&mut self, bar: Bar, offset: u32, value: u64) {
        // SAFETY: The caller promises the same.
        unsafe { self.window(bar).write64(offset, value.swap_bytes()) };
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        self.config(function).map_or(u32::MAX, |config| config.read(offset))
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        if let Some(config) = self.config(function) {
            // SAFETY: The caller promises the same.
            unsafe { config.write(offset, value) };
        }
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        let (pointer, bus_address) = self.device.alloc_coherent(size)?;
        Some(DmaBlock::new(pointer, bus_address, size))
    }

    unsafe fn free_dma(&mut self, block: DmaBlock) {
        // SAFETY: The caller promises that it came from `alloc_dma`, and is no longer used.
        unsafe { self.device.free_coherent(block.size(), block.pointer(), block.bus_address()) };
    }

    fn read_barrier(&mut self) {
        os::read_barrier();
    }

    fn write_barrier(&mut self) {
        os::write_barrier();
    }

    fn delay(&mut self, duration: Duration) {
        os::sleep(duration);
    }

    /// INTx is not used. Only the driver can lower the line, and it is behind a mutex, so the line
    /// would stay masked for every device that shares it while a firmware command runs.
    fn enable_interrupts(&mut self) -> Interrupts {
        self.interrupt = None;
        // SAFETY: Only the card's one platform requests it, has just dropped any earlier one, and
        // drops this one in `disable_interrupts` or with itself.
        match unsafe { Msix::request(self.device.clone(), self.handler.clone()) } {
            Ok(interrupt) => {
                self.interrupt = Some(interrupt);
                Interrupts::MsiX
            }
            Err(error) => {
                self.device.info(format_args!("no MSI-X ({error:?}); polling at every tick"));
                Interrupts::Polled
            }
        }
    }

    fn disable_interrupts(&mut self) {
        self.interrupt = None;
    }
}
