//! The client on one port: transmissions, answers and reports.

use super::event::notice_in;
use super::multicast::{Turn, take_turn};
use super::port_notices::PortNotices;
use super::reports::Reports;
use super::requests::{MAX_DOUBLINGS, Outbox, Requests, State};
use super::slot::{Kind, Phase, SaSlot};
use super::{SaError, SaEventKind, SaFailure, knows_manager, locate};
use crate::driver::{DriverError, PortEvent, PortTables};
use crate::hash::scramble;
use crate::retry::RetryTimer;
use crate::time::earliest;
use crate::wire::{AttributeId, Class, Mad, Method, Status, TrapNumber};
use crate::{
    Address, AgentId, Error, Event, Instant, MadService, Received, Registration, RegistrationError,
    SendDone, SendFailure, SendOptions, TidPolicy,
};

/// The wait for the answer to a request of [`PortNotices`] (policy).
const NOTICES_TIMEOUT_NANOS: u64 = 500_000_000;

/// What a poll is lent to reach the SA.
pub(super) struct Io<'a> {
    pub port: &'a mut dyn MadService,
    pub tables: &'a mut dyn PortTables,
    pub number: u8,
    pub agent: AgentId,
    pub sa_key: u64,
}

impl Io<'_> {
    fn locate(&mut self) -> Result<Option<Address>, DriverError> {
        locate(self.tables, self.number, &self.port.attributes())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Attachment {
    pub agent: Option<AgentId>,
    has_rmpp: bool,
    /// How many more requests the port may be given.
    credit: u32,
    /// For when the port has no room for a send.
    blocked: RetryTimer,
    /// The port may have events that were left while a table or a notice was held.
    is_behind: bool,
    /// Changes whenever the SA may be a new one, whose TIDs start again.
    epoch: u16,
}

impl Attachment {
    pub(super) const NONE: Self = Self {
        agent: None,
        has_rmpp: false,
        credit: 0,
        blocked: RetryTimer::IDLE,
        is_behind: false,
        epoch: 0,
    };

    pub(super) fn attach(
        &mut self,
        port: &mut dyn MadService,
        requests: &mut Requests<'_>,
    ) -> Result<(), Error> {
        let (number, capacity) = (port.number(), port.capacity());
        let registration = Registration::gsi()
            .class(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION)
            .methods([Method::REPORT]);
        let (agent, has_rmpp) = match port.register(registration.rmpp(Mad::RMPP_VERSION)) {
            Err(Error::Registration(RegistrationError::NoRoomForRmpp)) => {
                (port.register(registration)?, false)
            }
            other => (other?, true),
        };
        self.detach();
        requests.close_port(number);
        (self.agent, self.has_rmpp) = (Some(agent), has_rmpp);
        // No more than the port would let out at once: a request in its backlog has an address
        // that can go stale, and a place that other agents need.
        self.credit = (capacity.receive_depth() / 32).min(capacity.sends() / 2).max(1) as u32;
        if let Some(outbox) = requests.outbox(number) {
            outbox.knows_manager = knows_manager(&port.attributes());
        }
        for index in 0..requests.used_mut().len() as u32 {
            if requests.at(index).is_some_and(|slot| slot.is_orphan() && slot.port == number) {
                requests.begin(index);
            }
        }
        Ok(())
    }

    pub(super) fn detach(&mut self) {
        (self.agent, self.is_behind, self.epoch) = (None, false, self.epoch.wrapping_add(1));
    }

    /// Whether the port can take a request of this kind.
    pub(super) fn check(&self, port: u8, kind: Kind) -> Result<(), SaError> {
        self.agent.ok_or(SaError::NotAttached(port))?;
        (kind != Kind::Table || self.has_rmpp).then_some(()).ok_or(SaError::NoRoomForTables)
    }

    pub(super) fn next_deadline(&self, outbox: &Outbox, state: &State) -> Option<Instant> {
        let sending = outbox.queue.first().filter(|_| self.credit != 0);
        let sending = sending.map(|_| self.blocked.due().max(state.now));
        let is_due = self.is_behind && state.holder.is_none() || outbox.has_abandoned_send;
        let notices = outbox.notices.due().filter(|_| outbox.knows_manager);
        earliest(earliest(is_due.then_some(state.now), sending), notices)
    }

    pub(super) fn poll(
        &mut self,
        io: &mut Io<'_>,
        requests: &mut Requests<'_>,
        reports: &mut Reports,
        budget: usize,
    ) -> Option<usize> {
        requests.outbox(io.number)?.knows_manager = knows_manager(&io.port.attributes());
        let mut work = 0usize;
        while requests.state.holder.is_none() && self.take_event(io, requests, reports).is_some() {
            work = work.wrapping_add(1);
        }
        for _ in 0..budget {
            let State { timers, now, .. } = requests.state;
            let Some(index) = timers.expired(requests.slots, *now) else { break };
            requests.enter(index, Phase::Queued);
            work = work.wrapping_add(1);
        }
        if core::mem::take(&mut requests.outbox(io.number)?.has_abandoned_send) {
            for slot in requests.used_mut().iter_mut().filter(|slot| slot.phase != Phase::Sent) {
                // It may have ended by itself.
                slot.send.take_if(|(port, _)| *port == io.number).map(|it| io.port.cancel(it.1));
            }
        }
        while self.transmit_next(io, requests).is_some() {
            work = work.wrapping_add(1);
        }
        self.is_behind = requests.state.holder.is_some();
        Some(work.wrapping_add(ask_for_notices(io, requests).is_some().into()))
    }

    #[inline(never)]
    fn take_event(
        &mut self,
        io: &mut Io<'_>,
        requests: &mut Requests<'_>,
        reports: &mut Reports,
    ) -> Option<()> {
        let now = requests.state.now;
        let notices = &mut requests.outbox(io.number)?.notices;
        match io.port.next_event(io.agent).as_ref()? {
            Event::Received(report) if report.context().is_none() => {
                self.take_report(io, requests, reports, report)
            }
            Event::Received(answer) if answer.context() == Some(PortNotices::CONTEXT) => {
                let was_held = notices.held != 0;
                notices.answer(answer.mad().status());
                let waiting = notices.any.filter(|_| was_held && notices.held == 0);
                waiting
                    .filter(|&any| requests.at(any).is_some_and(|it| it.is_open()))
                    .and_then(|any| requests.begin(any))
            }
            Event::SendDone(done) if done.context() == PortNotices::CONTEXT => {
                notices.send_ended(now);
                None
            }
            Event::Received(answer) => take_answer(requests, answer, io.tables),
            Event::SendDone(done) => {
                self.credit = self.credit.wrapping_add(1);
                end_transmission(requests, done)
            }
            Event::Port(change) => {
                let is_same_sa = matches!(change, PortEvent::PKeyChanged | PortEvent::GidChanged);
                self.epoch = self.epoch.wrapping_add((!is_same_sa).into());
                requests.follow(io.number, *change, io.tables)
            }
            _ => None,
        };
        Some(())
    }

    #[inline(never)]
    fn take_report(
        &self,
        io: &mut Io<'_>,
        requests: &mut Requests<'_>,
        reports: &mut Reports,
        report: &Received,
    ) -> Option<()> {
        // Any port can send one, and only the SA's are to be believed.
        (report.source().lid() == io.port.attributes().sm_lid()).then_some(())?;
        io.port.send_unsignaled(io.agent, &report.mad().response(Status::OK), report.source());
        let mad = Some(report.mad()).filter(|mad| mad.attribute_id() == AttributeId::NOTICE)?;
        let notice = notice_in(mad).filter(|notice| notice.is_generic())?;
        let (port, number) = (io.number, notice.trap_number());
        if matches!(number, TrapNumber::PORT_IN_SERVICE | TrapNumber::PORT_OUT_OF_SERVICE) {
            let changed = &mut requests.outbox(port)?.notices.changed;
            *changed = Some(notice.gid().filter(|_| changed.is_none()));
        }
        let is_subscriber = |slot: &SaSlot| {
            slot.is_open()
                && slot.port == port
                && !slot.standing.is_withdrawing
                && slot.covers(number)
        };
        let index = requests.used_mut().iter().position(is_subscriber)? as u32;
        let source = u64::from(self.epoch) << 8 | u64::from(port);
        reports.admit(requests.slots, source, mad.tid(), &notice)?;
        let slot = requests.at(index)?;
        (slot.answer, slot.has_untold_notice) = (Some(report.clone()), true);
        requests.state.holder = Some(index);
        requests.make_ready(index);
        Some(())
    }

    /// Deals with the first request of the port's outbox; `None` if there is none, or it must wait.
    #[inline(never)]
    fn transmit_next(&mut self, io: &mut Io<'_>, requests: &mut Requests<'_>) -> Option<()> {
        let index = requests.outbox(io.number).filter(|_| self.credit != 0)?.queue.first()?;
        let Some(address) = prepare(io, requests, index) else { return Some(()) };
        let slot = requests.at(index)?;
        slot.request.sa_mut()?.set_sm_key(io.sa_key);
        let timeout = slot.timeout();
        let options = SendOptions::to(address)
            .timeout_nanos(timeout)
            .tid(TidPolicy::KeepLowHalf)
            .context(context_of(index, slot.tid));
        match io.port.send(io.agent, slot.request.set_tid(slot.tid.into()), options) {
            Ok(send) => {
                slot.send = Some((io.number, send));
                let is_set = slot.request.method() == Method::SET;
                slot.standing.unrefused = slot.standing.unrefused.saturating_add(is_set.into());
                self.credit = self.credit.wrapping_sub(1);
                requests.enter(index, Phase::Sent)
            }
            Err(Error::TooManySends) => {
                self.blocked.again(requests.state.now);
                None
            }
            Err(_) => requests.retry(index, SaFailure::Send(SendFailure::QpLost), timeout),
        }
    }
}

fn context_of(index: u32, tid: u32) -> u64 {
    u64::from(index) << 32 | u64::from(tid)
}

/// The request that is waiting for the send with this context.
fn sender<'a>(requests: &'a mut Requests<'_>, context: u64) -> Option<(u32, &'a mut SaSlot)> {
    let index = (context >> 32) as u32;
    let slot = requests.at(index)?;
    (slot.phase == Phase::Sent && context_of(index, slot.tid) == context).then_some((index, slot))
}

fn take_answer(
    requests: &mut Requests<'_>,
    answer: &Received,
    tables: &mut dyn PortTables,
) -> Option<()> {
    let (index, slot) = sender(requests, answer.context()?)?;
    let status = answer.mad().status();
    slot.send = None;
    if status != Status::OK && !slot.standing.is_withdrawing {
        slot.standing.unrefused = slot.standing.unrefused.saturating_sub(1);
    }
    if status.get() & Status::BUSY.get() != 0 {
        let pause = slot.timeout().saturating_mul(1 << slot.retries_used.min(MAX_DOUBLINGS));
        requests.retry(index, SaFailure::Refused(Status::BUSY), pause)
    } else if slot.standing.is_withdrawing {
        // If the SA refuses, it does not hold what we gave up.
        requests.end_withdrawal(index)
    } else if status != Status::OK {
        requests.fail(index, SaFailure::Refused(status))
    } else {
        if slot.kind != Kind::Subscription {
            slot.answer = Some(answer.clone());
        }
        if slot.kind.is_standing() {
            return requests.confirm(index, tables);
        }
        requests.state.holder = (slot.kind == Kind::Table).then_some(index);
        requests.end(index, SaEventKind::Answered)
    }
}

fn end_transmission(requests: &mut Requests<'_>, done: &SendDone) -> Option<()> {
    let (index, slot) = sender(requests, done.context())?;
    let pause = if slot.options.retries_at_once { 0 } else { slot.timeout() / 16 };
    slot.send = None;
    match done.result().err()? {
        SendFailure::TimedOut => requests.retry(index, SaFailure::TimedOut, 0),
        failure @ (SendFailure::ResponseTooLong | SendFailure::ResponseNeedsRmpp) => {
            requests.fail(index, SaFailure::Send(failure))
        }
        failure => requests.retry(index, SaFailure::Send(failure), pause),
    }
}

#[inline(never)]
fn ask_for_notices(io: &mut Io<'_>, requests: &mut Requests<'_>) -> Option<()> {
    let (now, mut mad) = (requests.state.now, Mad::ZERO);
    let notices = &mut requests.outbox(io.number).filter(|it| it.knows_manager)?.notices;
    notices.due().filter(|due| *due <= now)?;
    notices.write_request(&mut mad);
    let sent = io.locate().ok().flatten().and_then(|sa| {
        let options = SendOptions::to(sa).timeout_nanos(NOTICES_TIMEOUT_NANOS);
        io.port.send(io.agent, &mad, options.context(PortNotices::CONTEXT)).ok()
    });
    if sent.is_none() {
        notices.send_ended(now);
    }
    Some(())
}

/// Completes a request's MAD and gives its address, or else takes it out of the outbox.
fn prepare(io: &mut Io<'_>, requests: &mut Requests<'_>, index: u32) -> Option<Address> {
    let (now, notices) = (requests.state.now, &requests.outbox(io.number)?.notices);
    let is_behind_notices = notices.any == Some(index) && notices.held != 0;
    let slot = requests.at(index)?;
    let (pause, is_withdrawing) = (slot.timeout(), slot.standing.is_withdrawing);
    if is_behind_notices && !is_withdrawing {
        return requests.retry(index, SaFailure::TimedOut, pause).and(None);
    }
    let located = slot.write_own_gid(io.tables).and_then(|()| io.locate());
    if slot.kind == Kind::Membership {
        if located.is_ok() {
            // The agent's id is seeded, so an MGID from before a reboot does not come again.
            let seed = scramble(io.agent.get() ^ now.as_nanos());
            slot.choose_mgid(scramble(seed ^ u64::from(slot.tid)) as u32);
        }
        match take_turn(requests.used_mut(), index)? {
            Turn::Send => requests.at(index)?.standing.has_turn = true,
            Turn::Wait => {
                // It may have had a turn while the driver could not tell it the port's GID.
                requests.pass_turn(index);
                return requests.enter(index, Phase::AwaitingTurn).and(None);
            }
            Turn::HasLeft => return requests.end_withdrawal(index).and(None),
            Turn::HasJoined => return requests.confirm(index, io.tables).and(None),
            Turn::Conflict => return requests.fail(index, SaFailure::Conflict).and(None),
        }
    } else if is_withdrawing {
        slot.write_withdrawal();
    } else if requests
        .overlapping(index, &|other, _| other.standing.is_withdrawing && !other.is_orphan())
        .is_some()
    {
        // A retry of that withdrawal would undo this.
        return requests.enter(index, Phase::AwaitingTurn).and(None);
    } else if let Some(orphan) =
        requests.overlapping(index, &|other, own| other.is_orphan() && other.is_same_record(own))
    {
        // The record is this request's now, to keep or to withdraw.
        requests.end_withdrawal(orphan);
        requests.at(index)?.standing.unrefused = 1;
    }
    match located {
        Ok(Some(address)) => Some(address),
        Ok(None) => requests.retry(index, SaFailure::NoSubnetManager, pause).and(None),
        Err(error) => requests.retry(index, SaFailure::Driver(error), pause).and(None),
    }
}
