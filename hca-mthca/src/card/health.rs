//! Notices that the card has failed, and takes it off the bus.

use mad_core::driver::DriverError;

use super::Card;
use crate::hw::register;
use crate::{Result, pci};

pub(super) const VANISHED: DriverError =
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

impl Card<'_> {
    #[inline]
    pub(super) fn ensure_running(&self) -> Result {
        self.state.fault.map_or(Ok(()), Err)
    }

    /// `Ok` if memory that the card has handed back, or been cut off from, is safe from it.
    pub(super) fn ensure_memory_is_safe(&self) -> Result {
        const ROGUE: &str = "the card has failed and cannot be taken off the bus; restart it";
        if self.state.is_rogue { Err(DriverError::Device(ROGUE)) } else { Ok(()) }
    }

    /// Stops trusting the card, and gives the first cause.
    #[cold]
    pub(super) fn fail(&mut self, cause: DriverError) -> DriverError {
        if self.state.fault.is_none() {
            self.state.is_rogue = !pci::stop_dma(&mut self.bus);
        }
        *self.state.fault.get_or_insert(cause)
    }

    pub(crate) fn check_health(&mut self) -> Result {
        self.ensure_running()?;
        let buffer = self.state.error_buffer.clone();
        let first = buffer.start;
        let has_error = buffer.clone().step_by(4).any(|offset| self.bus.read_register(offset) != 0);
        if (has_error || buffer.is_empty())
            && self.bus.read_register(register::HCR_STATUS) == u32::MAX
        {
            return Err(self.fail(VANISHED));
        }
        if has_error {
            let cause = catastrophe(self.bus.read_register(first));
            return Err(self.fail(cause));
        }
        Ok(())
    }

    /// A card that completes work is alive, so only a long silence costs register reads.
    #[inline]
    pub(super) fn note_poll(&mut self, was_idle: bool) -> Result {
        self.state.idle_polls = if was_idle { self.state.idle_polls.wrapping_add(1) } else { 0 };
        if self.state.idle_polls < IDLE_POLLS_PER_CHECK {
            return Ok(());
        }
        self.state.idle_polls = 0;
        self.check_health()
    }
}
