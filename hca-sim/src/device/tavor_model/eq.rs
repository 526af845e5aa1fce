//! Event queues, and the events that go into them.

use mad_core::wire::Qpn;

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, put_quad, put_word, word};
use super::command::{Answer, Command};
use super::doorbell::check_page;
use super::ring::{Context, Entry, Ring};
use super::table::{Table, unknown};
use super::{Bus, Card};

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
    Command { token: u16, status: u8, output: u64 },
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
            Self::Qp(qpn, news) => (news as u8, qpn.get()),
            Self::SrqLimit { srqn } => (0x14, srqn),
            Self::Port { number, is_active } => {
                (entry[3], entry[12]) = (if is_active { 4 } else { 1 }, number << 4);
                (0x09, 0)
            }
            Self::Command { token, status, output } => {
                entry[15] = status;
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

pub(super) struct EventQueue {
    ring: Ring,
    arming: Arming,
    /// A bit for each type of event that is mapped to it.
    types: u64,
}

#[derive(Default)]
pub(super) struct EventQueues(pub(super) Table<EventQueue>);

impl EventQueues {
    pub(super) fn new(log_len: u8) -> Self {
        // Drivers differ on whether EQ 0 is reserved, so it is not.
        Self(Table::new(log_len, 0))
    }

    fn mapped_to(&self, kind: u8) -> Option<u32> {
        self.0.iter().find(|(_, eq)| eq.types >> kind & 1 != 0).map(|(eqn, _)| eqn)
    }

    pub(super) fn find(&mut self, eqn: u32) -> Result<&mut EventQueue, Breach> {
        self.0.get_mut(eqn).ok_or_else(|| unknown("EQ", eqn))
    }
}

impl Card {
    pub(super) fn create_eq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let (eqn, context): (_, Context) = (command.modifier, self.inbox(bus, command)?);
        Rule::NumberOutOfRange.unless(self.hca.eqs.0.index_of(eqn) == eqn, "past the EQ table")?;
        let ring = Ring::new(context, word(&context, 0x10), LOG_MAX_EQES, &self.memory)?;
        let arming = match ring.initial_state() {
            1 => Arming::Armed,
            2 => Arming::Fired,
            3 => Arming::Always,
            _ => return Err(Rule::BadParameter.broken("it is neither armed nor fired").into()),
        };
        self.hca.eqs.0.insert(eqn, EventQueue { ring, arming, types: 0 })?;
        Ok(0)
    }

    fn describe_eq(&mut self, eqn: u32) -> Result<Context, Breach> {
        self.hca.eqs.find(eqn).map(|eq| eq.ring.describe(0, eq.arming as u32))
    }

    pub(super) fn query_eq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let context = self.describe_eq(command.modifier)?;
        self.outbox(bus, command, &context)
    }

    pub(super) fn destroy_eq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let context = self.describe_eq(command.modifier)?;
        self.hca.eqs.0.remove(command.modifier);
        self.interrupts.causes &= !(1 << command.modifier);
        self.optional_outbox(bus, command, &context)
    }

    pub(super) fn map_events(&mut self, _: &mut dyn Bus, command: &Command) -> Answer {
        let (eqn, unmaps) = (bits(command.modifier, 30, 0), bit(command.modifier, 31));
        let eqs = &mut self.hca.eqs;
        eqs.find(eqn)?.types &= !command.input;
        if !unmaps {
            // A type of event goes to one EQ.
            for other in eqs.0.iter().map(|(other, _)| other).collect::<Vec<_>>() {
                eqs.find(other)?.types &= !command.input;
            }
            eqs.find(eqn)?.types |= command.input;
        }
        Ok(0)
    }

    /// Gives an event to the EQ that its type is mapped to, and says whether there is one.
    pub(super) fn raise(&mut self, bus: &mut dyn Bus, event: Event) -> bool {
        let entry = event.encode();
        let Some(eqn) = self.hca.eqs.mapped_to(entry[1]) else { return false };
        self.write_eqe(bus, eqn, &entry);
        true
    }

    /// A catastrophic error fires its EQ, but writes no entry (illumos, `tavor_event.c`).
    pub(super) fn signal_catastrophe(&mut self) {
        if let Some(eqn) = self.hca.eqs.mapped_to(CATASTROPHE) {
            self.fire(eqn);
        }
    }

    /// An entry that cannot be written is lost.
    pub(super) fn write_eqe(&mut self, bus: &mut dyn Bus, eqn: u32, entry: &Entry) {
        let written = self.hca.eqs.find(eqn).and_then(|eq| {
            Rule::EqOverrun.unless(!eq.ring.is_full(), "it is full")?;
            eq.ring.push(bus, &mut self.memory, entry)
        });
        match written {
            Ok(()) => self.fire_if_due(eqn),
            Err(breach) => self.breaches.record(breach.during(format_args!("EQ {eqn}"))),
        }
    }

    fn fire_if_due(&mut self, eqn: u32) {
        if self.hca.eqs.find(eqn).is_ok_and(|eq| eq.ring.unread != 0) {
            self.fire(eqn);
        }
    }

    fn fire(&mut self, eqn: u32) {
        let Some(eq) = self.hca.eqs.0.get_mut(eqn) else { return };
        if eq.arming == Arming::Fired {
            return;
        }
        if eq.arming == Arming::Armed {
            eq.arming = Arming::Fired;
        }
        let is_new = self.interrupts.raise(&self.config, eqn, eq.ring.context[0x17]);
        self.counts.interrupts += u64::from(is_new);
    }

    pub(super) fn ring_eq(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        [first, parameter]: [u32; 2],
    ) -> Result<(), Breach> {
        let eqn = bits(first, 23, 0);
        let eq = self.hca.eqs.find(eqn)?;
        check_page(page, eq.ring.uar_page())?;
        eq.arming = match first >> 24 {
            1 => return eq.ring.give_back(1),
            2 => Arming::Armed,
            3 => {
                self.disarm_cq(bus, bits(parameter, 23, 0));
                return Ok(());
            }
            4 => return eq.ring.give_back(eq.ring.distance_to(parameter)),
            5 => Arming::Always,
            _ => return Err(Rule::UnknownDoorbell.broken("no such command")),
        };
        // Drivers do not look again after arming, so what is already there must fire.
        self.fire_if_due(eqn);
        Ok(())
    }
}
