//! Completion queues: their commands, their arming, and overrun.

use mad_core::wire::Qpn;

use super::breach::{Breach, Rule};
use super::bytes::{bits, word};
use super::command::{Answer, Command, Failure, status};
use super::doorbell::check_page;
use super::eq::{CqError, Event};
use super::query::LOG_MAX_CQES;
use super::ring::{Context, Entry, Ring};
use super::table::unknown;
use super::{Bus, Card};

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

pub(super) struct CompletionQueue {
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

    fn give_back(&mut self, count: u64) -> Result<(), Breach> {
        self.solicited_depth = u64::from(self.solicited_depth).saturating_sub(count) as u32;
        self.ring.give_back(count)
    }
}

impl Card {
    fn cq(&mut self, cqn: u32) -> Result<&mut CompletionQueue, Breach> {
        self.hca.cqs.get_mut(cqn).ok_or_else(|| unknown("CQ", cqn))
    }

    pub(super) fn create_cq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let context: Context = self.inbox(bus, command)?;
        let is_same = bits(word(&context, NUMBER), 23, 0) == command.modifier;
        Rule::BadParameter.unless(is_same, "the context has another number")?;
        let ring = Ring::new(context, word(&context, PD), LOG_MAX_CQES, &self.memory)?;
        let arming = match ring.initial_state() {
            1 => Arming::Any,
            4 => Arming::Solicited,
            _ => Arming::Disarmed,
        };
        let has_fired = ring.initial_state() == FIRED;
        let cq = CompletionQueue { ring, arming, has_fired, solicited_depth: 0, error: None };
        self.hca.cqs.insert(command.modifier, cq)?;
        Ok(0)
    }

    pub(super) fn query_cq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let context = self.cq(command.modifier)?.describe();
        self.outbox(bus, command, &context)
    }

    pub(super) fn destroy_cq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let cqn = command.modifier;
        let context = self.cq(cqn)?.describe();
        if let Some(qpn) = self.users_of(cqn).first() {
            let particulars = format!("CQ {cqn:#x} was destroyed before QP {qpn} was reset");
            self.breaches.record(Rule::CqInUse.broken(particulars));
        }
        self.hca.cqs.remove(cqn);
        self.optional_outbox(bus, command, &context)
    }

    pub(super) fn resize_cq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let new: Context = self.inbox(bus, command)?;
        let old = self.cq(command.modifier)?.ring;
        let moved = old.moved(&new, LOG_MAX_CQES, &self.memory)?;
        self.cq(command.modifier)?.ring = moved.ok_or(Failure::Status(status::TOO_SMALL))?;
        Ok(0)
    }

    pub(super) fn users_of(&self, cqn: u32) -> Vec<Qpn> {
        let users =
            self.hca.qps.iter().filter(|(_, qp)| qp.send.cqn == cqn || qp.receive.cqn == cqn);
        users.map(|(number, _)| Qpn::new(number)).collect()
    }

    /// Says whether the entry was written.
    pub(super) fn write_cqe(
        &mut self,
        bus: &mut dyn Bus,
        cqn: u32,
        entry: &Entry,
        is_solicited: bool,
    ) -> bool {
        let Some(cq) = self.hca.cqs.get_mut(cqn).filter(|cq| cq.error.is_none()) else {
            return false;
        };
        let written = match cq.ring.is_full() {
            true => Err((CqError::Overrun, Rule::CqOverrun.broken("it is full"))),
            false => (cq.ring.push(bus, &mut self.memory, entry))
                .map_err(|breach| (CqError::AccessViolation, breach)),
        };
        if let Err((error, breach)) = written {
            self.breaches.record(breach.during(format_args!("CQ {cqn:#x}")));
            self.fail_cq(bus, cqn, error);
            return false;
        }
        if is_solicited {
            cq.solicited_depth = cq.ring.unread;
        }
        self.notify_if_due(bus, cqn);
        true
    }

    /// The CQ takes no more entries, and its QPs enter ERR.
    pub(super) fn fail_cq(&mut self, bus: &mut dyn Bus, cqn: u32, error: CqError) {
        let Some(cq) = self.hca.cqs.get_mut(cqn).filter(|cq| cq.error.is_none()) else { return };
        cq.error = Some(error);
        let eqn = cq.eqn(ERROR_EQN);
        self.write_eqe(bus, eqn, &Event::CqError { cqn, error }.encode());
        for qpn in self.users_of(cqn) {
            self.fail_qp(bus, qpn);
        }
    }

    fn notify_if_due(&mut self, bus: &mut dyn Bus, cqn: u32) {
        let Some(cq) = self.hca.cqs.get_mut(cqn) else { return };
        let waiting = match cq.arming {
            Arming::Disarmed => 0,
            Arming::Any => cq.ring.unread,
            Arming::Solicited => cq.solicited_depth,
        };
        if waiting > 0 && !cq.has_fired {
            (cq.arming, cq.has_fired) = (Arming::Disarmed, true);
            let eqn = cq.eqn(COMPLETION_EQN);
            self.write_eqe(bus, eqn, &Event::Completion { cqn }.encode());
        }
    }

    /// An event can outlive its CQ, so an unknown one is no breach.
    pub(super) fn disarm_cq(&mut self, bus: &mut dyn Bus, cqn: u32) {
        if let Some(cq) = self.hca.cqs.get_mut(cqn) {
            cq.has_fired = false;
            self.notify_if_due(bus, cqn);
        }
    }

    pub(super) fn ring_cq(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        [first, parameter]: [u32; 2],
    ) -> Result<(), Breach> {
        let cqn = bits(first, 23, 0);
        let cq = self.cq(cqn)?;
        check_page(page, cq.ring.uar_page())?;
        cq.arming = match first >> 24 {
            1 => return cq.give_back(u64::from(parameter) + 1),
            2 => Arming::Any,
            3 if cq.arming == Arming::Any => Arming::Any,
            3 => Arming::Solicited,
            4 => return cq.give_back(cq.ring.distance_to(parameter)),
            _ => return Err(Rule::UnknownDoorbell.broken("no such command")),
        };
        // Drivers do not poll again after arming, so what is already there must fire.
        self.notify_if_due(bus, cqn);
        Ok(())
    }
}
