//! Runs firmware commands, one at a time, by polling the command register.

use core::time::Duration;

use mad_core::driver::DriverError;

use super::Card;
use super::health::VANISHED;
use crate::Result;
use crate::bus::Buffer;
use crate::hw::command::{Command, GO, POLLED_TOKEN};
use crate::hw::register;

const INBOX_PAGE: u32 = 0;
const OUTBOX_PAGE: u32 = 1;
const INBOX: Buffer = Buffer::page(INBOX_PAGE);
const OUTBOX: Buffer = Buffer::page(OUTBOX_PAGE);

/// The longest inbox but that of WRITE_MTT. The driver's structures leave out reserved tails.
const INBOX_LEN: u32 = 0x200;

/// Policy: the pause between looks at the register doubles from the first to the longest.
const FIRST_PAUSE_MICROS: u64 = 2;
const LONGEST_PAUSE_MICROS: u64 = 10_000;

impl Card<'_> {
    /// Runs a command that has no inbox.
    pub(super) fn run(&mut self, command: Command) -> Result {
        self.run_with_value(command, 0)
    }

    /// Runs a command whose inbox is these bytes and then zeros.
    pub(super) fn run_with(&mut self, command: Command, input: &[u8]) -> Result {
        self.fill_inbox(input)?;
        self.run_with_inbox(command)
    }

    pub(super) fn fill_inbox(&mut self, input: &[u8]) -> Result {
        self.ensure_running()?;
        for offset in (0..INBOX_LEN).step_by(64) {
            self.write_inbox(offset, &[0; 64]);
        }
        self.write_inbox(0, input);
        Ok(())
    }

    pub(super) fn write_inbox(&mut self, offset: u32, bytes: &[u8]) {
        self.bus.write(INBOX, offset, bytes);
    }

    pub(super) fn run_with_inbox(&mut self, command: Command) -> Result {
        self.run_with_value(command, self.bus.page_address(INBOX_PAGE))
    }

    pub(super) fn read_outbox(&mut self, into: &mut [u8]) {
        self.bus.read(OUTBOX, 0, into);
    }

    /// Runs a command that has no inbox, and reads its outbox.
    pub(super) fn query(&mut self, command: Command, answer: &mut [u8]) -> Result {
        self.run(command)?;
        self.read_outbox(answer);
        Ok(())
    }

    /// The register is idle on entry: the last command ended, or the card has a fault.
    pub(super) fn run_with_value(&mut self, command: Command, input: u64) -> Result {
        self.ensure_running()?;
        let output = if command.writes_outbox { self.bus.page_address(OUTBOX_PAGE) } else { 0 };
        let parameters = [
            (input >> 32) as u32,
            input as u32,
            command.object,
            (output >> 32) as u32,
            output as u32,
            POLLED_TOKEN,
        ];
        for (offset, word) in (register::HCR..register::HCR_STATUS).step_by(4).zip(parameters) {
            self.bus.write_register(offset, word);
        }
        self.bus.platform.write_barrier();
        let order = GO | u32::from(command.variant) << 12 | u32::from(command.opcode);
        self.bus.write_register(register::HCR_STATUS, order);
        match self.wait_for_firmware()? {
            0 => Ok(()),
            status => Err(DriverError::Command(command.name, status)),
        }
    }

    /// Waits until the firmware lets go of the register, and gives the status that it left.
    pub(super) fn wait_for_firmware(&mut self) -> Result<u8> {
        let timeout = u64::try_from(self.state.profile.command_timeout().as_micros());
        let (mut left, mut pause) = (timeout.unwrap_or(u64::MAX), FIRST_PAUSE_MICROS);
        loop {
            let word = self.bus.read_register(register::HCR_STATUS);
            if word == u32::MAX {
                return Err(self.fail(VANISHED));
            }
            if word & GO == 0 {
                self.bus.platform.read_barrier();
                return Ok((word >> 24) as u8);
            }
            if pause == LONGEST_PAUSE_MICROS || left == 0 {
                self.check_health()?;
            }
            if left == 0 {
                // The command may still run, and write its outbox, at any time.
                let hung = "a firmware command did not end in time; restart the card";
                return Err(self.fail(DriverError::Device(hung)));
            }
            self.bus.platform.delay(Duration::from_micros(pause));
            left = left.saturating_sub(pause);
            pause = pause.saturating_add(pause).min(LONGEST_PAUSE_MICROS);
        }
    }

    /// Runs a command that takes memory back from the card. If the firmware refuses, the card may
    /// still use that memory, and so is taken off the bus.
    pub(super) fn reclaim(&mut self, command: Command) {
        if let Err(error) = self.run(command) {
            self.fail(error);
        }
    }
}
