//! A register-level model of the InfiniHost MT23108 (Tavor).
//!
//! A driver reaches it only by config accesses, MMIO and DMA. It shares no layout or constant with
//! `hca-mthca`, so that a misreading of the hardware in one shows against the other.
//!
//! [`registers`] and [`doorbell`] take the host's accesses. Commands start in [`command`]; work
//! goes through [`posting`] to the transport engine, and comes back through [`backend`] and [`cqe`].

mod backend;
mod breach;
mod bytes;
mod command;
mod context;
mod cq;
mod cqe;
mod doorbell;
mod eq;
mod fault;
mod interrupt;
mod memory;
mod multicast;
mod path;
mod pci;
mod port;
mod posting;
mod profile;
mod qp;
mod query;
mod region;
mod registers;
mod ring;
mod srq;
mod table;
#[cfg(test)]
mod tests;
mod wqe;

use mad_core::Instant;
use mad_core::wire::Qpn;

use self::backend::Report;
pub use self::breach::Breach;
use self::breach::{Breaches, Rule};
use self::command::{CommandRegister, Stage};
use self::cq::CompletionQueue;
use self::doorbell::Doorbells;
use self::eq::EventQueues;
pub use self::fault::CardFault;
use self::fault::{Health, Planned};
use self::interrupt::Interrupts;
pub use self::memory::Bus;
use self::memory::Memory;
use self::multicast::Groups;
use self::pci::{Bar, ConfigSpace};
use self::port::Port;
use self::qp::QueuePair;
use self::srq::SharedQueue;
use self::table::Table;
use crate::device::chip::{Arrival, Chip};
use crate::device::transport::Engine;

/// Whether the host can reach the card's own memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ddr {
    /// Through BAR4.
    #[default]
    Visible,
    /// Only by commands; there is no BAR4.
    Hidden,
}

/// What a card and its driver have asked of each other. A reset does not clear it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CardCounts {
    mmio_reads: u64,
    mmio_writes: u64,
    interrupts: u64,
    commands: u64,
}

impl CardCounts {
    /// Reads of any BAR.
    pub const fn mmio_reads(&self) -> u64 {
        self.mmio_reads
    }

    /// Writes to any BAR. A doorbell in two halves is two.
    pub const fn mmio_writes(&self) -> u64 {
        self.mmio_writes
    }

    /// Rises of the INTx pin, and messages that became pending.
    pub const fn interrupts(&self) -> u64 {
        self.interrupts
    }

    /// Firmware commands started, whatever came of them.
    pub const fn commands(&self) -> u64 {
        self.commands
    }
}

/// What exists from INIT_HCA until CLOSE_HCA.
#[derive(Default)]
struct Hca {
    eqs: EventQueues,
    cqs: Table<CompletionQueue>,
    qps: Table<QueuePair>,
    srqs: Table<SharedQueue>,
    /// The sum of the loads of all work queues.
    load: u32,
    /// The numbers that stand for port 1's QP0 and QP1; port 2 has the next ones.
    special_qps: [Option<u32>; 2],
    /// Whether a datagram's address vector must name the port of its QP.
    checks_vector_port: bool,
    /// The byte order of the numbers that atomics change.
    is_host_big_endian: bool,
    groups: Groups,
    doorbells: Doorbells,
    engine: Engine,
    /// What the engine has said and the host has not been told. Empty between calls.
    reports: Vec<(Qpn, Report)>,
}

pub(crate) struct Card {
    chip: Chip,
    now: Instant,
    config: ConfigSpace,
    interrupts: Interrupts,
    command_register: CommandRegister,
    stage: Stage,
    memory: Memory,
    ports: Vec<Port>,
    hca: Hca,
    health: Health,
    planned: Planned,
    breaches: Breaches,
    counts: CardCounts,
}

impl Card {
    /// A card after power-on: no BAR is assigned, and its links are held down.
    pub(crate) fn new(mut chip: Chip, ddr: Ddr) -> Self {
        Self {
            ports: port::power_on(&mut chip),
            chip,
            now: Instant::ZERO,
            config: ConfigSpace::new(ddr),
            interrupts: Interrupts::default(),
            command_register: CommandRegister::default(),
            stage: Stage::Disabled,
            memory: Memory::default(),
            hca: Hca::default(),
            health: Health::Sound,
            planned: Planned::default(),
            breaches: Breaches::default(),
            counts: CardCounts::default(),
        }
    }

    /// Has NodeInfo name a Tavor, whatever the topology says that the node is.
    pub(crate) fn set_tavor_ids(chip: &mut Chip) {
        const MELLANOX_OUI: u32 = 0x00_02c9;
        let node = chip.node.set_vendor_id(MELLANOX_OUI);
        node.set_device_id(pci::DEVICE_ID as u16).set_revision(pci::REVISION);
    }

    pub(crate) fn chip(&self) -> &Chip {
        &self.chip
    }

    pub(crate) fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    pub(crate) fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// The first breaches of the contract, oldest first. A reset does not clear them.
    pub(crate) fn breaches(&self) -> &[Breach] {
        self.breaches.as_slice()
    }

    pub(crate) fn counts(&self) -> CardCounts {
        self.counts
    }

    pub(crate) fn config_read(&self, offset: u16, len: u8) -> u32 {
        let mut bytes = [0; 4];
        for (at, byte) in (usize::from(offset)..).zip(&mut bytes).take(len.into()) {
            *byte = if self.health == Health::Vanished { 0xff } else { self.config.read(at) };
        }
        u32::from_le_bytes(bytes)
    }

    pub(crate) fn config_write(&mut self, offset: u16, len: u8, value: u32) {
        if self.health != Health::Vanished {
            self.config.write(offset.into(), &value.to_le_bytes()[..len.min(4).into()]);
            self.memory.is_bus_master = self.config.is_bus_master();
        }
    }

    /// The BAR and the offset in it at which the card answers this bus address.
    pub(crate) fn decode(&mut self, address: u64) -> Option<(u8, u64)> {
        let in_no_bar = || Rule::BadAccess.broken(format!("no BAR has address {address:#x}"));
        let (bar, offset) =
            self.breaches.check(self.config.decode(address).ok_or_else(in_no_bar))?;
        Some((bar as u8, offset))
    }

    pub(crate) fn mmio_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        self.counts.mmio_reads += 1;
        into.fill(0xff);
        match self.claim(bar, offset, into.len()) {
            Some(Bar::Registers) => {
                for (at, word) in (offset..).step_by(4).zip(into.as_chunks_mut().0) {
                    *word = self.read_register(at).to_be_bytes();
                }
            }
            Some(Bar::Doorbells) => {
                self.breaches
                    .record(Rule::UnknownRegister.broken(format!("read BAR2+{offset:#x}")));
            }
            Some(Bar::Ddr) => self.memory.ddr.read(offset, into),
            None => {}
        }
    }

    pub(crate) fn mmio_write(&mut self, bus: &mut dyn Bus, bar: u8, offset: u64, from: &[u8]) {
        self.counts.mmio_writes += 1;
        match self.claim(bar, offset, from.len()) {
            Some(Bar::Registers) => {
                for (at, word) in (offset..).step_by(4).zip(from.as_chunks().0) {
                    self.write_register(bus, at, u32::from_be_bytes(*word));
                }
            }
            Some(Bar::Doorbells) if self.is_running() => self.write_doorbell(bus, offset, from),
            Some(Bar::Ddr) => self.memory.ddr.write(offset, from),
            _ => {}
        }
    }

    /// The BAR, if the card answers this access.
    fn claim(&mut self, bar: u8, offset: u64, len: usize) -> Option<Bar> {
        if self.health == Health::Vanished {
            return None;
        }
        self.breaches.check(self.config.claim(bar, offset, len))
    }

    pub(crate) fn receive(&mut self, bus: &mut dyn Bus, mut arrival: Arrival) {
        if self.is_running() {
            self.with_engine(bus, |engine, env| engine.receive(env, &mut arrival));
            self.deliver_reports(bus);
        }
    }

    /// Does the work that has been posted or is due, and says whether there was any.
    pub(crate) fn run(&mut self, bus: &mut dyn Bus) -> bool {
        let mut was_busy = self.write_planned_entries(bus);
        if self.is_running() {
            was_busy |= self.with_engine(bus, Engine::run);
            was_busy |= self.run_ports(bus);
            self.deliver_reports(bus);
        }
        was_busy
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        if self.planned.has_entries() {
            return Some(self.now);
        }
        let traps = self.ports.iter().filter_map(Port::next_deadline);
        traps.chain(self.hca.engine.next_deadline()).min().filter(|_| self.is_running())
    }

    /// The level of the INTx pin.
    pub(crate) fn intx(&self) -> bool {
        self.interrupts.pin(&self.config)
    }

    /// The address and the data of a message that is due.
    pub(crate) fn take_msix(&mut self) -> Option<(u64, u32)> {
        self.interrupts.take_message(&self.config).filter(|_| !self.planned.loses_interrupts)
    }

    /// Sends the messages that are due, as the writes that they are.
    pub(crate) fn send_messages(&mut self, bus: &mut dyn Bus) {
        while let Some((address, data)) = self.take_msix() {
            let sent = self.memory.write(bus, address, &data.to_le_bytes());
            self.breaches.check(sent.map_err(|breach| breach.during("an interrupt message")));
        }
    }

    pub(crate) fn reset(&mut self) {
        self.config = ConfigSpace::new(self.config.ddr);
        self.restart();
    }

    /// Forgets all but the config space.
    fn restart(&mut self) {
        self.close_hca();
        self.stage = Stage::Disabled;
        self.interrupts = Interrupts::default();
        self.command_register = CommandRegister::default();
        self.memory = Memory::default();
        self.memory.is_bus_master = self.config.is_bus_master();
        self.health = Health::Sound;
    }

    fn close_hca(&mut self) {
        self.reset_ports();
        self.hca = Hca::default();
        self.memory.regions = Table::default();
    }
}
