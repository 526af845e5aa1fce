//! Event queues, and the events that go into them.

use mad_core::wire::Qpn;

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, put_quad, put_word, word};
use super::command::{Answer, Command, Status};
use super::doorbell::Doorbell;
use super::ring::{Context, Entry, Ring};
use super::table::{Table, unknown};

/// Linux makes room for an event from every CQ, so this follows the limit on CQs.
const LOG_MAX_EQES: u8 = 25;
/// The type that MAP_EQ has for a catastrophic error.
const CATASTROPHE: u8 = 0x08;

#[derive(Clone, Copy)]
pub(super) enum QpEventType {
    Migrated = 0x01,
    Established = 0x02,
    Drained = 0x03,
    Fatal = 0x05,
    MigrationFailed = 0x07,
    InvalidRequest = 0x10,
    AccessError = 0x11,
    LastReceive = 0x13,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CqError {
    Overrun = 1,
    AccessViolation = 2,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Completion { cqn: u32 },
    CqError { cqn: u32, error: CqError },
    Qp(Qpn, QpEventType),
    SrqLimit { srqn: u32 },
    Port { number: u8, is_active: bool },
    Command { token: u16, status: Status, output: u64 },
}

impl Event {
    pub(super) fn encode(self) -> Entry {
        let mut entry = Entry::default();
        let (kind, subject) = match self {
            Self::Completion { cqn } => (0x00, cqn),
            Self::CqError { cqn, error } => {
                entry[15] = error as u8;
                (0x04, cqn)
            }
            Self::Qp(qpn, kind) => (kind as u8, qpn.get()),
            Self::SrqLimit { srqn } => (0x14, srqn),
            Self::Port { number, is_active } => {
                (entry[3], entry[12]) = (if is_active { 4 } else { 1 }, number << 4);
                (0x09, 0)
            }
            Self::Command { token, status, output } => {
                entry[15] = status.0;
                put_quad(&mut entry, 16, output);
                (0x0a, token.into())
            }
        };
        entry[1] = kind;
        put_word(&mut entry, 4, subject);
        entry
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arming {
    Armed = 1,
    Fired = 2,
    Always = 3,
}

struct EventQueue {
    ring: Ring,
    arming: Arming,
    /// A bit for each type of event that is mapped to it.
    types: u64,
}

#[derive(Default)]
pub(super) struct EventQueues(Table<EventQueue>);

impl EventQueues {
    pub(super) fn new(log_len: u8) -> Self {
        // Drivers differ on whether EQ 0 is reserved, so it is not.
        Self(Table::new(log_len, 0))
    }

    fn mapped_to(&self, kind: u8) -> Option<u32> {
        self.0.iter().find(|(_, eq)| eq.types >> kind & 1 != 0).map(|(eqn, _)| eqn)
    }

    fn find(&mut self, eqn: u32) -> Result<&mut EventQueue, Breach> {
        self.0.get_mut(eqn).ok_or_else(|| unknown("EQ", eqn))
    }

    pub(super) fn numbers(&self) -> Vec<u32> {
        self.0.numbers()
    }

    pub(super) fn create(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (eqn, context): (_, Context) = (command.modifier, command.inbox(io)?);
        Rule::NumberOutOfRange.unless(self.0.index_of(eqn) == eqn, "past the EQ table")?;
        let ring = Ring::new(context, word(&context, 0x10), LOG_MAX_EQES, io.regions)?;
        let arming = match ring.initial_state() {
            1 => Arming::Armed,
            2 => Arming::Fired,
            3 => Arming::Always,
            _ => return Err(Rule::BadParameter.broken("it is neither armed nor fired").into()),
        };
        self.0.insert(eqn, EventQueue { ring, arming, types: 0 })?;
        Ok(0)
    }

    pub(super) fn query(&mut self, eqn: u32) -> Result<Context, Breach> {
        self.find(eqn).map(|eq| eq.ring.describe(0, eq.arming as u32))
    }

    pub(super) fn destroy(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let context = self.query(command.modifier)?;
        self.0.remove(command.modifier);
        io.interrupts.causes &= !(1 << command.modifier);
        command.optional_outbox(io, &context)
    }

    pub(super) fn map_events(&mut self, command: &Command) -> Answer {
        let (eqn, unmaps) = (bits(command.modifier, 30, 0), bit(command.modifier, 31));
        self.find(eqn)?.types &= !command.input;
        if !unmaps {
            // A type of event goes to one EQ.
            for other in self.0.numbers() {
                self.find(other)?.types &= !command.input;
            }
            self.find(eqn)?.types |= command.input;
        }
        Ok(0)
    }

    /// Gives an event to the EQ that its type is mapped to, and says whether there is one.
    pub(super) fn raise(&mut self, io: &mut Io<'_>, event: Event) -> bool {
        let entry = event.encode();
        let Some(eqn) = self.mapped_to(entry[1]) else { return false };
        self.write(io, eqn, &entry);
        true
    }

    /// A catastrophic error fires its EQ, but writes no entry (illumos, `tavor_event.c`).
    pub(super) fn signal_catastrophe(&mut self, io: &mut Io<'_>) {
        if let Some(eqn) = self.mapped_to(CATASTROPHE) {
            self.fire(io, eqn);
        }
    }

    /// An entry that cannot be written is lost.
    pub(super) fn write(&mut self, io: &mut Io<'_>, eqn: u32, entry: &Entry) {
        let written = self.find(eqn).and_then(|eq| {
            Rule::EqOverrun.unless(!eq.ring.is_full(), "it is full")?;
            eq.ring.push(io, entry)
        });
        match written {
            Ok(()) => self.fire_if_due(io, eqn),
            Err(breach) => io.breaches.record(breach.during(format_args!("EQ {eqn}"))),
        }
    }

    fn fire_if_due(&mut self, io: &mut Io<'_>, eqn: u32) {
        if self.find(eqn).is_ok_and(|eq| eq.ring.unread != 0) {
            self.fire(io, eqn);
        }
    }

    fn fire(&mut self, io: &mut Io<'_>, eqn: u32) {
        let Some(eq) = self.0.get_mut(eqn) else { return };
        if eq.arming == Arming::Fired {
            return;
        }
        if eq.arming == Arming::Armed {
            eq.arming = Arming::Fired;
        }
        let is_new = io.interrupts.raise(io.config, eqn, eq.ring.context[0x17]);
        io.counts.interrupts += u64::from(is_new);
    }

    /// Gives the CQ whose event the doorbell acknowledges, if that is what it does.
    pub(super) fn ring(
        &mut self,
        io: &mut Io<'_>,
        doorbell: Doorbell,
    ) -> Result<Option<u32>, Breach> {
        let [first, parameter] = doorbell.words;
        let eqn = bits(first, 23, 0);
        let eq = self.find(eqn)?;
        doorbell.check_page(eq.ring.uar_page())?;
        eq.arming = match first >> 24 {
            1 => return eq.ring.consume(1).map(|()| None),
            2 => Arming::Armed,
            3 => return Ok(Some(bits(parameter, 23, 0))),
            4 => return eq.ring.consume(eq.ring.distance_to(parameter)).map(|()| None),
            5 => Arming::Always,
            _ => return Err(Rule::UnknownDoorbell.broken("no such command")),
        };
        // Drivers do not look again after arming, so what is already there must fire.
        self.fire_if_due(io, eqn);
        Ok(None)
    }
}
