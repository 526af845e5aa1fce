//! The card's registers and doorbells, and whether it is still to be trusted.

#![expect(unsafe_code, reason = "makes the platform's MMIO safe")]

use core::ops::Range;

use mad_core::driver::DriverError;

use super::pci::{self, PciConfig};
use crate::hw::{Doorbell, register};
use crate::{Bar, PAGE_LEN, Platform, Result};

pub(crate) const VANISHED: DriverError =
    DriverError::Device("the card reads as all ones; it has been removed or reset");

/// Policy: a polling caller looks at the error buffer once in this many idle polls in a row.
const IDLE_POLLS_PER_CHECK: u16 = 1024;

fn catastrophe(first_word: u32) -> DriverError {
    DriverError::Device(match first_word >> 24 {
        0 => "the card had a catastrophic internal error; restart it",
        3 => "the card had a catastrophic bus error; restart it",
        4 => "the card had a catastrophic DDR error; restart it",
        5 => "the card had a catastrophic parity error; restart it",
        _ => "the card had a catastrophic error; restart it",
    })
}

/// # Invariants
///
/// A card with a fault is off the bus, unless `is_unstoppable`.
#[derive(Default)]
pub(crate) struct BusState {
    fault: Option<DriverError>,
    is_unstoppable: bool,
    /// The card has been reset, and has not been on the bus since.
    is_blank: bool,
    idle_polls: u16,
    /// The driver's UAR page.
    pub(super) uar: u8,
    /// Offsets in BAR 0.
    pub(super) error_buffer: Range<u32>,
}

impl BusState {
    /// Why the card is not running.
    pub(crate) fn fault(&self) -> Option<DriverError> {
        self.fault
    }
}

pub(crate) struct Bus<'a> {
    pub platform: &'a mut dyn Platform,
    pub(super) state: &'a mut BusState,
}

impl<'a> Bus<'a> {
    /// # Safety
    ///
    /// The state, and the mailboxes and the memory that are used with this, go with no other
    /// platform.
    pub(crate) unsafe fn new(platform: &'a mut dyn Platform, state: &'a mut BusState) -> Self {
        Self { platform, state }
    }

    pub(crate) fn read(&mut self, offset: u32) -> u32 {
        self.platform.read32(Bar::Registers, offset)
    }

    /// Lowers the INTx line.
    pub(crate) fn clear_interrupt(&mut self, pin: u8) {
        let half =
            if pin < 32 { register::INTERRUPT_CLEAR_LOW } else { register::INTERRUPT_CLEAR_HIGH };
        // SAFETY: it is a register that starts no DMA.
        unsafe { self.platform.write32(Bar::Registers, half, 1u32.wrapping_shl(pin.into())) };
    }

    /// Clears bits of the event cause register.
    pub(crate) fn clear_causes(&mut self, causes: u32) {
        // SAFETY: it is a register that starts no DMA.
        unsafe { self.platform.write32(Bar::Registers, register::ECR_CLEAR_LOW, causes) };
    }

    /// Rings a doorbell, after all that has been written to memory. The borrow keeps any other
    /// doorbell from coming between two halves.
    pub(crate) fn ring(&mut self, doorbell: Doorbell, [first, second]: [u32; 2]) {
        let page = u32::from(self.state.uar & 0x1f).wrapping_mul(PAGE_LEN as u32);
        let offset = page | doorbell as u32;
        self.platform.write_barrier();
        // SAFETY: the offset is in the window's first 32 pages. A doorbell names memory only by a
        // key, and the card checks that.
        unsafe {
            if self.platform.has_write64() {
                let value = u64::from(first) << 32 | u64::from(second);
                self.platform.write64(Bar::Doorbells, offset, value);
            } else {
                self.platform.write32(Bar::Doorbells, offset, first);
                self.platform.write32(Bar::Doorbells, offset | 4, second);
            }
        }
    }

    /// Takes the card off the bus, and says whether it is off.
    pub(crate) fn stop_dma(&mut self) -> bool {
        self.state.is_unstoppable = !pci::stop_dma(self.platform);
        !self.state.is_unstoppable
    }

    pub(crate) fn reset(&mut self, config: &PciConfig) -> Result {
        self.state.error_buffer = 0..0;
        config.reset(self.platform).map(|()| self.state.is_blank = true)
    }

    /// Puts a card that has just been reset on the bus, with no fault.
    pub(super) fn allow_dma(&mut self) {
        if core::mem::take(&mut self.state.is_blank) {
            // SAFETY: since its reset the card has not been able to read a command's mailbox.
            unsafe { pci::allow_dma(self.platform) };
            self.state.fault = None;
        }
    }

    #[inline]
    pub(crate) fn ensure_running(&self) -> Result {
        self.state.fault.as_ref().map_or(Ok(()), |fault| Err(*fault))
    }

    /// `Ok` if memory that the card has handed back, or been cut off from, is safe from it.
    pub(crate) fn ensure_stoppable(&self) -> Result {
        const CAUSE: &str = "the card has failed and cannot be taken off the bus; restart it";
        if self.state.is_unstoppable { Err(DriverError::Device(CAUSE)) } else { Ok(()) }
    }

    /// Stops trusting the card, and gives the first cause.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail(&mut self, cause: DriverError) -> DriverError {
        self.state.fault.unwrap_or_else(|| self.set_fault(cause))
    }

    /// [`fail`](Self::fail), in place of any earlier cause.
    pub(crate) fn set_fault(&mut self, cause: DriverError) -> DriverError {
        self.stop_dma();
        *self.state.fault.insert(cause)
    }

    pub(crate) fn check_health(&mut self) -> Result {
        self.ensure_running()?;
        let buffer = self.state.error_buffer.clone();
        let has_error = buffer.clone().step_by(4).any(|offset| self.read(offset) != 0);
        if (has_error || buffer.is_empty()) && self.read(register::HCR_STATUS) == u32::MAX {
            return Err(self.fail(VANISHED));
        }
        if has_error {
            let cause = catastrophe(self.read(buffer.start));
            return Err(self.fail(cause));
        }
        Ok(())
    }

    /// A card that completes work is alive, so only a long silence costs register reads.
    #[inline]
    pub(crate) fn note_poll(&mut self, was_idle: bool) -> Result {
        self.state.idle_polls = if was_idle { self.state.idle_polls.wrapping_add(1) } else { 0 };
        if self.state.idle_polls < IDLE_POLLS_PER_CHECK {
            return Ok(());
        }
        self.state.idle_polls = 0;
        self.check_health()
    }
}
