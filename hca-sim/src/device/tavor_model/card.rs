//! The card as its machine sees it: config space, MMIO, interrupts, packets and time.

use mad_core::Instant;

use super::board::{Board, CardCounts};
use super::breach::{Breach, Rule};
use super::command::{Command, CommandRegister, Failure, Status};
use super::eq::Event;
use super::fault::{CardFault, CardFaults, Health};
use super::firmware::Firmware;
use super::memory::Bus;
use super::pci::{self, Bar, ConfigSpace, Ddr};
use super::registers::Register;
use crate::device::chip::{Arrival, Chip};

/// Type 0, an internal error. Drivers look for a word that is not zero, so it has a detail bit.
const INTERNAL_ERROR: u32 = 0x0000_0001;

pub(crate) struct Card {
    board: Board,
    command_register: CommandRegister,
    pub(super) firmware: Firmware,
    faults: CardFaults,
}

impl Card {
    /// A card after power-on: no BAR is assigned, and its links are held down.
    pub(crate) fn new(mut chip: Chip, ddr: Ddr) -> Self {
        Self {
            firmware: Firmware::new(&mut chip),
            board: Board::new(chip, ddr),
            command_register: CommandRegister::default(),
            faults: CardFaults::default(),
        }
    }

    /// Has NodeInfo name a Tavor, whatever the topology says that the node is.
    pub(crate) fn set_tavor_ids(chip: &mut Chip) {
        const MELLANOX_OUI: u32 = 0x00_02c9;
        let node = chip.node.set_vendor_id(MELLANOX_OUI);
        node.set_device_id(pci::DEVICE_ID as u16).set_revision(pci::REVISION);
    }

    pub(crate) fn chip(&self) -> &Chip {
        &self.board.chip
    }

    pub(crate) fn chip_mut(&mut self) -> &mut Chip {
        &mut self.board.chip
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.board.now = now;
    }

    /// The first breaches of the contract, oldest first. A reset does not clear them.
    pub(crate) fn breaches(&self) -> &[Breach] {
        self.board.breaches.as_slice()
    }

    pub(crate) fn counts(&self) -> CardCounts {
        self.board.counts
    }

    pub(crate) fn config_read(&self, offset: u16, len: u8) -> u32 {
        let mut bytes = [0; 4];
        for (at, byte) in (usize::from(offset)..).zip(&mut bytes).take(len.into()) {
            *byte = if self.faults.health == Health::Vanished {
                0xff
            } else {
                self.board.config.read(at)
            };
        }
        u32::from_le_bytes(bytes)
    }

    pub(crate) fn config_write(&mut self, offset: u16, len: u8, value: u32) {
        if self.faults.health != Health::Vanished {
            self.board.config.write(offset.into(), &value.to_le_bytes()[..len.min(4).into()]);
            self.board.memory.is_bus_master = self.board.config.is_bus_master();
        }
    }

    /// The BAR and the offset in it at which the card answers this bus address.
    pub(crate) fn decode(&mut self, address: u64) -> Option<(u8, u64)> {
        let in_no_bar = || Rule::BadAccess.broken(format!("no BAR has address {address:#x}"));
        let (bar, offset) =
            self.board.breaches.check(self.board.config.decode(address).ok_or_else(in_no_bar))?;
        Some((bar as u8, offset))
    }

    pub(crate) fn mmio_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        self.board.counts.mmio_reads += 1;
        into.fill(0xff);
        match self.claim(bar, offset, into.len()) {
            Some(Bar::Registers) => {
                for (at, word) in (offset..).step_by(4).zip(into.as_chunks_mut().0) {
                    *word = self.read_register(at).to_be_bytes();
                }
            }
            Some(Bar::Doorbells) => {
                self.board
                    .breaches
                    .record(Rule::UnknownRegister.broken(format!("read BAR2+{offset:#x}")));
            }
            Some(Bar::Ddr) => self.board.memory.ddr.read(offset, into),
            None => {}
        }
    }

    pub(crate) fn mmio_write(&mut self, bus: &mut dyn Bus, bar: u8, offset: u64, from: &[u8]) {
        self.board.counts.mmio_writes += 1;
        match self.claim(bar, offset, from.len()) {
            Some(Bar::Registers) => {
                for (at, word) in (offset..).step_by(4).zip(from.as_chunks().0) {
                    self.write_register(bus, at, u32::from_be_bytes(*word));
                }
            }
            Some(Bar::Doorbells) if self.is_running() => {
                self.firmware.hca.write_doorbell(&mut self.board.io(bus), offset, from);
            }
            Some(Bar::Ddr) => self.board.memory.ddr.write(offset, from),
            _ => {}
        }
    }

    /// The BAR, if the card answers this access.
    fn claim(&mut self, bar: u8, offset: u64, len: usize) -> Option<Bar> {
        if self.faults.health == Health::Vanished {
            return None;
        }
        self.board.breaches.check(self.board.config.claim(bar, offset, len))
    }

    fn read_register(&mut self, offset: u64) -> u32 {
        let Board { interrupts, breaches, .. } = &mut self.board;
        let has_failed = self.faults.health == Health::CatastrophicError;
        match Register::at(offset) {
            Some(Register::Command { index }) => self.command_register.read(index),
            Some(Register::Causes { shift }) => (interrupts.causes >> shift) as u32,
            Some(Register::MsixTable { index }) => interrupts.table_word(index).swap_bytes(),
            Some(Register::MsixPending { index: 0 }) => interrupts.pending_vectors.swap_bytes(),
            Some(Register::ErrorBuffer { index: 0 }) if has_failed => INTERNAL_ERROR,
            Some(_) => 0,
            None => {
                breaches.record(Rule::UnknownRegister.broken(format!("read BAR0+{offset:#x}")));
                0
            }
        }
    }

    fn write_register(&mut self, bus: &mut dyn Bus, offset: u64, value: u32) {
        let Board { interrupts, breaches, .. } = &mut self.board;
        match Register::at(offset) {
            Some(Register::Command { index }) => {
                if let Some(Some(command)) =
                    breaches.check(self.command_register.write(index, value))
                {
                    self.run_command(bus, &command);
                }
            }
            Some(Register::ClearCauses { shift }) => {
                interrupts.causes &= !(u64::from(value) << shift);
            }
            Some(Register::ClearLines { shift }) => {
                interrupts.lines &= !(u64::from(value) << shift);
            }
            Some(Register::MsixTable { index }) => {
                interrupts.set_table_word(index, value.swap_bytes());
            }
            Some(Register::Reset) if value == 1 => self.reset(),
            _ => breaches.record(
                Rule::UnknownRegister.broken(format!("wrote {value:#x} to BAR0+{offset:#x}")),
            ),
        }
    }

    fn run_command(&mut self, bus: &mut dyn Bus, command: &Command) {
        self.board.counts.commands += 1;
        let injected = self.faults.take_failure(self.board.counts.commands);
        if self.faults.take_hang(self.board.counts.commands) || !self.is_running() {
            return;
        }
        let io = &mut self.board.io(bus);
        let answer = injected.map_or_else(
            || self.firmware.execute(io, command),
            |status| Err(Failure::Status(status)),
        );
        let (status, output) = match answer {
            Ok(output) => (Status::OK, output),
            Err(Failure::Status(status)) => (status, 0),
            Err(Failure::Breach(breach)) => {
                let status = Status::of(breach.rule);
                io.breaches.record(breach);
                (status, 0)
            }
        };
        self.command_register.finish(status, output);
        if let Some(token) = command.event_token
            && !self.firmware.hca.eqs.raise(io, Event::Command { token, status, output })
        {
            let particulars = format!("no EQ takes the end of command {:#x}", command.opcode);
            io.breaches.record(Rule::CommandEventUnmapped.broken(particulars));
        }
    }

    pub(crate) fn inject(&mut self, fault: CardFault) {
        if fault == CardFault::Vanish {
            self.restart();
        }
        self.faults.inject(fault, self.board.counts.commands);
    }

    fn is_running(&self) -> bool {
        self.faults.health == Health::Running
    }

    pub(crate) fn receive(&mut self, bus: &mut dyn Bus, arrival: &Arrival) {
        if self.is_running() {
            let io = &mut self.board.io(bus);
            self.firmware.hca.receive(io, arrival);
            self.firmware.hca.deliver_reports(io);
        }
    }

    /// Does the work that has been posted or is due, and says whether there was any.
    pub(crate) fn run(&mut self, bus: &mut dyn Bus) -> bool {
        let (had_faults, is_running) = (self.faults.is_due(), self.is_running());
        let io = &mut self.board.io(bus);
        self.faults.strike(&mut self.firmware.hca, io);
        is_running && self.firmware.run(io) || had_faults
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        if self.faults.is_due() {
            return Some(self.board.now);
        }
        self.firmware.next_deadline().filter(|_| self.is_running())
    }

    /// The level of the INTx pin.
    pub(crate) fn intx(&self) -> bool {
        self.board.interrupts.pin(&self.board.config)
    }

    /// The address and the data of a message that is due.
    pub(crate) fn take_msix(&mut self) -> Option<(u64, u32)> {
        self.board
            .interrupts
            .take_message(&self.board.config)
            .filter(|_| !self.faults.loses_interrupts)
    }

    /// Sends the messages that are due, as the writes that they are.
    pub(crate) fn send_messages(&mut self, bus: &mut dyn Bus) {
        while let Some((address, data)) = self.take_msix() {
            let sent = self.board.memory.write(bus, address, &data.to_le_bytes());
            self.board.breaches.check(sent.map_err(|breach| breach.during("an interrupt message")));
        }
    }

    pub(crate) fn reset(&mut self) {
        self.board.config = ConfigSpace::new(self.board.config.ddr);
        self.restart();
    }

    /// Forgets all but the config space.
    fn restart(&mut self) {
        self.firmware.restart(&mut self.board.chip);
        self.board.restart();
        self.command_register = CommandRegister::default();
        self.faults.health = Health::Running;
    }
}
