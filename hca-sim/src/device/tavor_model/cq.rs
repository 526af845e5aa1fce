//! Completion queues: their commands, their arming, and overrun.

use mad_core::wire::Qpn;

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bits, word};
use super::command::{Answer, Command, Failure, Status};
use super::doorbell::Doorbell;
use super::eq::{CqError, Event, EventQueues};
use super::query::{CQS, LOG_MAX_CQES};
use super::ring::{Context, Entry, Ring};
use super::table::{Table, unknown};

const ERROR_EQN: usize = 0x10;
const COMPLETION_EQN: usize = 0x14;
const PD: usize = 0x18;
const NUMBER: usize = 0x30;
const FIRED: u32 = 0xa;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Arming {
    Disarmed = 0,
    Any = 1,
    Solicited = 4,
}

struct CompletionQueue {
    ring: Ring,
    arming: Arming,
    /// Its event has not been acknowledged by the EQ's doorbell. Arming waits for that.
    has_fired: bool,
    /// The unread entries up to the last one that is solicited.
    solicited_depth: u32,
    error: Option<CqError>,
}

impl CompletionQueue {
    fn eqn(&self, offset: usize) -> u32 {
        bits(word(&self.ring.context, offset), 7, 0)
    }

    fn describe(&self) -> Context {
        let status = match self.error {
            None => 0,
            Some(CqError::Overrun) => 9,
            Some(CqError::AccessViolation) => 10,
        };
        self.ring.describe(status, if self.has_fired { FIRED } else { self.arming as u32 })
    }

    fn notify_if_due(&mut self, io: &mut Io<'_>, eqs: &mut EventQueues, cqn: u32) {
        let waiting = match self.arming {
            Arming::Disarmed => 0,
            Arming::Any => self.ring.unread,
            Arming::Solicited => self.solicited_depth,
        };
        if waiting > 0 && !self.has_fired {
            (self.arming, self.has_fired) = (Arming::Disarmed, true);
            eqs.write(io, self.eqn(COMPLETION_EQN), &Event::Completion { cqn }.encode());
        }
    }

    fn consume(&mut self, count: u64) -> Result<(), Breach> {
        self.solicited_depth = u64::from(self.solicited_depth).saturating_sub(count) as u32;
        self.ring.consume(count)
    }
}

/// What became of a CQE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Written,
    /// The CQ is gone, or had already failed.
    Lost,
    /// It made the CQ fail, so all of the CQ's QPs must enter ERR.
    CqFailed,
}

#[derive(Default)]
pub(super) struct CompletionQueues(Table<CompletionQueue>);

impl CompletionQueues {
    pub(super) fn new(log_len: u8) -> Self {
        Self(Table::new(log_len, 1 << CQS.log_reserved))
    }

    pub(super) fn numbers(&self) -> Vec<u32> {
        self.0.numbers()
    }

    fn find(&mut self, cqn: u32) -> Result<&mut CompletionQueue, Breach> {
        self.0.get_mut(cqn).ok_or_else(|| unknown("CQ", cqn))
    }

    pub(super) fn create(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let context: Context = command.inbox(io)?;
        let is_same = bits(word(&context, NUMBER), 23, 0) == command.modifier;
        Rule::BadParameter.unless(is_same, "the context has another number")?;
        let ring = Ring::new(context, word(&context, PD), LOG_MAX_CQES, io.regions)?;
        let arming = match ring.initial_state() {
            1 => Arming::Any,
            4 => Arming::Solicited,
            _ => Arming::Disarmed,
        };
        let has_fired = ring.initial_state() == FIRED;
        let cq = CompletionQueue { ring, arming, has_fired, solicited_depth: 0, error: None };
        self.0.insert(command.modifier, cq)?;
        Ok(0)
    }

    pub(super) fn query(&self, cqn: u32) -> Result<Context, Breach> {
        self.0.get(cqn).map(CompletionQueue::describe).ok_or_else(|| unknown("CQ", cqn))
    }

    pub(super) fn destroy(&mut self, io: &mut Io<'_>, command: &Command, users: &[Qpn]) -> Answer {
        let (cqn, context) = (command.modifier, self.query(command.modifier)?);
        if let Some(qpn) = users.first() {
            let particulars = format!("CQ {cqn:#x} was destroyed before QP {qpn} was reset");
            io.breaches.record(Rule::CqInUse.broken(particulars));
        }
        self.0.remove(cqn);
        command.optional_outbox(io, &context)
    }

    pub(super) fn resize(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (new, cq) = (command.inbox(io)?, self.find(command.modifier)?);
        let resized = cq.ring.resized(&new, LOG_MAX_CQES, io.regions)?;
        cq.ring = resized.ok_or(Failure::Status(Status::TOO_SMALL))?;
        Ok(0)
    }

    pub(super) fn write(
        &mut self,
        io: &mut Io<'_>,
        eqs: &mut EventQueues,
        cqn: u32,
        entry: &Entry,
        is_solicited: bool,
    ) -> Delivery {
        let Some(cq) = self.0.get_mut(cqn).filter(|cq| cq.error.is_none()) else {
            return Delivery::Lost;
        };
        let written = match cq.ring.is_full() {
            true => Err((CqError::Overrun, Rule::CqOverrun.broken("it is full"))),
            false => cq.ring.push(io, entry).map_err(|breach| (CqError::AccessViolation, breach)),
        };
        if let Err((error, breach)) = written {
            io.breaches.record(breach.during(format_args!("CQ {cqn:#x}")));
            return self.fail(io, eqs, cqn, error);
        }
        if is_solicited {
            cq.solicited_depth = cq.ring.unread;
        }
        cq.notify_if_due(io, eqs, cqn);
        Delivery::Written
    }

    /// Has the CQ take no more entries.
    pub(super) fn fail(
        &mut self,
        io: &mut Io<'_>,
        eqs: &mut EventQueues,
        cqn: u32,
        error: CqError,
    ) -> Delivery {
        let Some(cq) = self.0.get_mut(cqn).filter(|cq| cq.error.is_none()) else {
            return Delivery::Lost;
        };
        cq.error = Some(error);
        eqs.write(io, cq.eqn(ERROR_EQN), &Event::CqError { cqn, error }.encode());
        Delivery::CqFailed
    }

    /// An event can outlive its CQ, so an unknown one is no breach.
    pub(super) fn acknowledge_event(&mut self, io: &mut Io<'_>, eqs: &mut EventQueues, cqn: u32) {
        if let Some(cq) = self.0.get_mut(cqn) {
            cq.has_fired = false;
            cq.notify_if_due(io, eqs, cqn);
        }
    }

    pub(super) fn ring(
        &mut self,
        io: &mut Io<'_>,
        eqs: &mut EventQueues,
        doorbell: Doorbell,
    ) -> Result<(), Breach> {
        let [first, parameter] = doorbell.words;
        let cqn = bits(first, 23, 0);
        let cq = self.find(cqn)?;
        doorbell.check_page(cq.ring.uar_page())?;
        cq.arming = match first >> 24 {
            1 => return cq.consume(u64::from(parameter) + 1),
            2 => Arming::Any,
            3 if cq.arming == Arming::Any => Arming::Any,
            3 => Arming::Solicited,
            4 => return cq.consume(cq.ring.distance_to(parameter)),
            _ => return Err(Rule::UnknownDoorbell.broken("no such command")),
        };
        // Drivers do not poll again after arming, so what is already there must fire.
        cq.notify_if_due(io, eqs, cqn);
        Ok(())
    }
}
