//! Runs firmware commands, one at a time, by polling the command register.

#![expect(unsafe_code, reason = "a command can tell the card of memory")]

use core::time::Duration;

use mad_core::driver::DriverError;

use super::bus::{Bus, VANISHED};
use super::dma::Dma;
use crate::hw::command::{self, Command, DmaCommand, GO};
use crate::hw::context::{CqContext, EqContext, TRANSLATED};
use crate::hw::register;
use crate::{Bar, PAGE_LEN, Result};

/// The longest inbox but that of WRITE_MTT. The driver's structures leave out reserved tails.
const INBOX_LEN: usize = 0x200;

/// Policy: the pause between looks at the register doubles from the first to the longest.
const FIRST_PAUSE_MICROS: u64 = 2;
const LONGEST_PAUSE_MICROS: u64 = 10_000;

/// The pages that carry a command's input and output.
pub(crate) struct Mailboxes {
    inbox: Option<Dma>,
    outbox: Option<Dma>,
    timeout_micros: u64,
}

impl Mailboxes {
    pub(crate) fn new(timeout: Duration) -> Self {
        let timeout_micros = timeout
            .as_secs()
            .saturating_mul(1_000_000)
            .saturating_add(timeout.subsec_micros().into());
        Self { inbox: None, outbox: None, timeout_micros }
    }
}

fn address_of(mailbox: Option<&Dma>) -> Result<u64> {
    mailbox.and_then(Dma::bus_address).ok_or(DriverError::Device("the card has been stopped"))
}

pub(crate) struct Firmware<'a> {
    pub bus: Bus<'a>,
    pub mailboxes: &'a mut Mailboxes,
}

impl Firmware<'_> {
    /// Puts a card that has just been reset on the bus, and has its firmware start.
    pub(super) fn start(&mut self) -> Result {
        for mailbox in [&mut self.mailboxes.inbox, &mut self.mailboxes.outbox] {
            *mailbox = Some(Dma::alloc(self.bus.platform, PAGE_LEN)?);
        }
        self.bus.allow_dma();
        self.wait()?;
        self.run(command::SYS_EN)
    }

    /// Takes the card off the bus and frees the mailboxes. It says `false` if the card stays on.
    pub(super) fn stop(&mut self) -> bool {
        if !self.bus.stop_dma() {
            return false;
        }
        let Mailboxes { inbox, outbox, .. } = self.mailboxes;
        for place in [inbox, outbox] {
            let Some(mailbox) = place.take() else { continue };
            // SAFETY: the card is off the bus, and only a reset lets it back on.
            unsafe { mailbox.free(self.bus.platform) };
        }
        true
    }

    pub(crate) fn has_mailboxes(&self) -> bool {
        self.mailboxes.inbox.is_some()
    }

    /// Makes the inbox these bytes and then zeros.
    pub(crate) fn fill_inbox(&mut self, input: &[u8]) -> Result {
        self.bus.ensure_running()?;
        (0..INBOX_LEN).step_by(64).for_each(|offset| self.write_inbox(offset, &[0; 64]));
        self.write_inbox(0, input);
        Ok(())
    }

    pub(crate) fn write_inbox(&mut self, offset: usize, bytes: &[u8]) {
        self.mailboxes.inbox.iter_mut().for_each(|inbox| inbox.write(offset, bytes));
    }

    pub(crate) fn read_outbox(&self, into: &mut [u8]) {
        self.mailboxes.outbox.iter().for_each(|outbox| outbox.read(0, into));
    }

    /// Runs a command. If it has an inbox, that has been filled.
    pub(crate) fn run(&mut self, command: Command) -> Result {
        self.run_with_value(command, 0)
    }

    /// Fills the inbox and runs a command.
    pub(crate) fn run_with(&mut self, command: Command, input: &[u8]) -> Result {
        self.fill_inbox(input).and_then(|()| self.run(command))
    }

    /// Runs a command and reads its outbox.
    pub(crate) fn query(&mut self, command: Command, answer: &mut [u8]) -> Result {
        self.run(command).map(|()| self.read_outbox(answer))
    }

    /// Runs a command that takes an object back from the card. If the firmware refuses, the card
    /// may still use the object's memory, and so is taken off the bus.
    pub(crate) fn reclaim(&mut self, command: Command) {
        if let Err(error) = self.run(command) {
            self.bus.fail(error);
        }
    }

    /// Runs a command whose input is a number. One that has an inbox ignores it.
    pub(crate) fn run_with_value(&mut self, command: Command, value: u64) -> Result {
        // SAFETY: a `Command` names memory only by keys.
        unsafe { self.run_unchecked(command.into(), value) }
    }

    pub(crate) fn create_eq(&mut self, number: u32, context: &mut EqContext) -> Result {
        context.set(EqContext::FLAGS, context.get(EqContext::FLAGS) | TRANSLATED);
        self.fill_inbox(&context.0)?;
        // SAFETY: a translated ring is named by a key.
        unsafe { self.run_unchecked(command::SW2HW_EQ.on(number), 0) }
    }

    pub(crate) fn create_cq(&mut self, number: u32, context: &mut CqContext) -> Result {
        self.fill_inbox(&context.set(CqContext::FLAGS, TRANSLATED).0)?;
        // SAFETY: a translated ring is named by a key.
        unsafe { self.run_unchecked(command::SW2HW_CQ.on(number), 0) }
    }

    /// # Safety
    ///
    /// Any host memory that the inbox opens to the card stays allocated while the card can reach
    /// it.
    pub(super) unsafe fn run_unchecked(&mut self, command: DmaCommand, value: u64) -> Result {
        // With no fault the last command has ended, so the register is idle.
        self.bus.ensure_running()?;
        let (inbox, outbox) = (self.mailboxes.inbox.as_ref(), self.mailboxes.outbox.as_ref());
        let (parameters, last) = command.words(value, address_of(inbox)?, address_of(outbox)?);
        let platform = &mut *self.bus.platform;
        // SAFETY: these are the command register's words. The mailboxes are freed only once the
        // card is off the bus, and the caller vouches for what is in them.
        unsafe {
            for (offset, word) in (register::HCR..register::HCR_STATUS).step_by(4).zip(parameters) {
                platform.write32(Bar::Registers, offset, word);
            }
            platform.write_barrier();
            platform.write32(Bar::Registers, register::HCR_STATUS, GO | last);
        }
        match self.wait()? {
            0 => Ok(()),
            status => Err(DriverError::Command(command.name(), status)),
        }
    }

    /// Waits until the firmware lets go of the register, and gives the status that it left.
    fn wait(&mut self) -> Result<u8> {
        let (mut left, mut pause) = (self.mailboxes.timeout_micros, FIRST_PAUSE_MICROS);
        loop {
            let word = self.bus.read(register::HCR_STATUS);
            if word == u32::MAX {
                return Err(self.bus.fail(VANISHED));
            }
            if word & GO == 0 {
                self.bus.platform.read_barrier();
                return Ok((word >> 24) as u8);
            }
            if pause == LONGEST_PAUSE_MICROS || left == 0 {
                self.bus.check_health()?;
            }
            if left == 0 {
                // The command may still run, and write its outbox, at any time.
                let hung = "a firmware command did not end in time; restart the card";
                return Err(self.bus.fail(DriverError::Device(hung)));
            }
            self.bus.platform.delay(Duration::from_micros(pause));
            left = left.saturating_sub(pause);
            pause = pause.saturating_add(pause).min(LONGEST_PAUSE_MICROS);
        }
    }
}
