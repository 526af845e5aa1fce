//! The client on a port: transmissions, answers, reports and changes of subnet manager.

use super::client::Client;
use super::event::notice_in;
use super::query::SERVICE_IDENTITY;
use super::request::{Kind, Phase, SaSlot};
use super::{SaEventKind, SaFailure, knows_manager, locate};
use crate::driver::{Driver, DriverError, PortAttributes, PortEvent};
use crate::wire::field::copy_prefix;
use crate::wire::{AttributeId, Class, InformInfo, Mad, Method, ServiceRecord, Status};
use crate::{
    Address, AgentId, Error, Event, Instant, Port, Received, Registration, SendDone, SendFailure,
    SendOptions, Storage, TidPolicy,
};

/// The pause when the port has no room for a send (policy).
const BLOCKED_NANOS: u64 = 1_000_000;
/// The pause after a busy answer starts at the timeout and doubles this often (policy).
const MAX_DOUBLINGS: u16 = 3;

fn context_of(index: u32, tid: u32) -> u64 {
    u64::from(index) << 32 | u64::from(tid)
}

impl Client<'_> {
    pub(super) fn attach<S: Storage>(&mut self, port: &mut Port<S>) -> Result<(), Error> {
        let (number, limits) = (port.number(), port.limits());
        let unsupported = DriverError::Unsupported("an SA client on a port above 4");
        self.share(number).ok_or(unsupported)?;
        let has_rmpp = limits.long_bytes() != 0 && limits.transfers() != 0;
        let registration = Registration::gsi()
            .class(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION)
            .methods([Method::REPORT])
            .rmpp(has_rmpp.into());
        let agent = port.register(registration)?;
        self.detach(number);
        let share = self.share(number).ok_or(unsupported)?;
        (share.agent, share.has_rmpp) = (Some(agent), has_rmpp);
        share.knows_manager = knows_manager(&port.attributes());
        // No more than the port would let out at once: a request in its backlog has an address
        // that can go stale, and a place that other agents need.
        share.credit = (port.receive_depth() / 32).min(limits.sends() / 2).max(1) as u32;
        Ok(())
    }

    pub(super) fn detach(&mut self, port: u8) -> Option<()> {
        let share = self.share(port)?;
        (share.agent, share.is_behind, share.has_abandoned_send) = (None, false, false);
        for index in self.slots.indices() {
            let slot = self.slots.at(index)?;
            slot.send.take_if(|(sent_by, _)| *sent_by == port);
            match slot.kind {
                _ if !slot.is_open() || slot.port != port => {}
                Kind::Membership => self.fail(index, SaFailure::Reset),
                _ => self.fail(index, SaFailure::Cancelled),
            }
        }
        Some(())
    }

    pub(super) fn poll<S: Storage>(
        &mut self,
        now: Instant,
        port: &mut Port<S>,
        driver: &mut dyn Driver,
        budget: usize,
    ) -> usize {
        self.state.now = self.state.now.max(now);
        let number = port.number();
        let Some(agent) = self.share(number).and_then(|share| share.agent) else { return 0 };
        let mut work = 0usize;
        while self.state.holder.is_none() && self.take_event(port, agent, driver).is_some() {
            work = work.wrapping_add(1);
        }
        for _ in 0..budget {
            let Some(index) = self.state.timers.expired(self.state.now) else { break };
            self.enter(index, Phase::Queued);
            work = work.wrapping_add(1);
        }
        self.cancel_abandoned_sends(port);
        while self.transmit_next(port, agent, driver).is_some() {
            work = work.wrapping_add(1);
        }
        let is_behind = self.state.holder.is_some();
        if let Some(share) = self.share(number) {
            (share.is_behind, share.knows_manager) = (is_behind, knows_manager(&port.attributes()));
        }
        work
    }

    #[inline(never)]
    fn take_event<S: Storage>(
        &mut self,
        port: &mut Port<S>,
        agent: AgentId,
        driver: &mut dyn Driver,
    ) -> Option<()> {
        let number = port.number();
        match port.next_event(agent).as_ref()? {
            Event::Received(report) if report.context().is_none() => {
                acknowledge(port, report);
                self.take_report(number, report)
            }
            Event::Received(answer) => self.take_answer(answer, driver),
            Event::SendDone(done) => self.end_transmission(number, done),
            Event::Port(change) => self.follow(number, *change, driver),
            _ => None,
        };
        Some(())
    }

    fn cancel_abandoned_sends<S: Storage>(&mut self, port: &mut Port<S>) -> Option<()> {
        let number = port.number();
        core::mem::take(&mut self.share(number)?.has_abandoned_send).then_some(())?;
        for slot in self.slots.0.iter_mut().filter(|slot| slot.phase != Phase::Sent) {
            if let Some((_, send)) = slot.send.take_if(|(sent_by, _)| *sent_by == number) {
                // It may have ended by itself.
                let _ = port.cancel(send);
            }
        }
        Some(())
    }

    /// The request that is waiting for the send with this context.
    fn sender(&mut self, context: u64) -> Option<(u32, &mut SaSlot)> {
        let index = (context >> 32) as u32;
        let slot = self.slots.at(index)?;
        (slot.phase == Phase::Sent && context_of(index, slot.tid) == context)
            .then_some((index, slot))
    }

    fn take_answer(&mut self, answer: &Received, driver: &mut dyn Driver) -> Option<()> {
        let (index, slot) = self.sender(answer.context()?)?;
        let status = answer.mad().status();
        slot.send = None;
        if status.get() & Status::BUSY.get() != 0 {
            let pause = slot.timeout().saturating_mul(1 << slot.retries_used.min(MAX_DOUBLINGS));
            return self.retry(index, SaFailure::Refused(Status::BUSY), pause);
        }
        if slot.standing.is_withdrawing && slot.awaits_group() && status == Status::OK {
            slot.answer = Some(answer.clone());
            self.begin(index);
        } else if slot.standing.is_withdrawing {
            // If the SA refuses, it does not hold what we gave up.
            self.end(index, SaEventKind::Withdrawn);
        } else if status != Status::OK {
            self.fail(index, SaFailure::Refused(status));
        } else if slot.kind.is_standing() {
            if slot.kind != Kind::Subscription {
                slot.answer = Some(answer.clone());
            }
            self.confirm(index, driver);
        } else {
            slot.answer = Some(answer.clone());
            self.state.holder = (slot.kind == Kind::Table).then_some(index);
            self.end(index, SaEventKind::Answered);
        }
        Some(())
    }

    /// Notes that the SA holds a standing request.
    pub(super) fn confirm(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        let slot = self.renumber(index)?;
        let is_news = !slot.standing.is_renewing;
        let lease = (slot.kind == Kind::Registration)
            .then(|| slot.request.attribute::<ServiceRecord>().lease())
            .filter(|&seconds| seconds != u32::MAX && seconds != 0);
        slot.standing.is_renewing = lease.is_some();
        (slot.standing.may_be_held, slot.standing.has_been_in_force) = (true, true);
        slot.retries_used = 0;
        slot.has_untold_confirmation |= is_news;
        slot.note_partition(driver);
        if is_news {
            self.make_ready(index);
        }
        self.pass_turn(index);
        self.rest(index, lease.map(|seconds| u64::from(seconds).saturating_mul(500_000_000)));
        Some(())
    }

    fn end_transmission(&mut self, port: u8, done: &SendDone) -> Option<()> {
        let share = self.share(port)?;
        share.credit = share.credit.wrapping_add(1);
        let (index, slot) = self.sender(done.context())?;
        let timeout = slot.timeout();
        slot.send = None;
        match done.result().err()? {
            SendFailure::TimedOut => self.retry(index, SaFailure::TimedOut, 0),
            failure @ SendFailure::ResponseTooLong => {
                self.fail(index, SaFailure::Send(failure));
                None
            }
            failure if slot.options.retries_send_errors || slot.kind.is_standing() => {
                self.retry(index, SaFailure::Send(failure), timeout / 16)
            }
            failure => {
                self.fail(index, SaFailure::Send(failure));
                None
            }
        }
    }

    /// Spends a retry, or ends the request with this failure. What has been in force never runs
    /// out of retries, as a new subnet manager may take any time to start.
    fn retry(&mut self, index: u32, failure: SaFailure, pause: u64) -> Option<()> {
        let slot = self.slots.at(index)?;
        let is_tireless = slot.standing.has_been_in_force && !slot.standing.is_withdrawing;
        if slot.retries_used >= slot.options.retries && !is_tireless {
            self.fail(index, failure);
        } else {
            slot.retries_used = slot.retries_used.saturating_add(1);
            if slot.kind == Kind::Table {
                // With one TID, segments of the next answer would continue what came of the last.
                self.renumber(index);
            }
            self.rest(index, Some(pause));
        }
        Some(())
    }

    fn take_report(&mut self, port: u8, report: &Received) -> Option<()> {
        let mad = Some(report.mad()).filter(|mad| mad.attribute_id() == AttributeId::NOTICE)?;
        let name = (report.source().lid(), mad.tid());
        if self.share(port)?.last_report.replace(name) == Some(name) {
            return None;
        }
        let number = notice_in(mad).filter(|notice| notice.is_generic())?.trap_number();
        let is_subscriber = |slot: &SaSlot| {
            slot.is_open()
                && slot.port == port
                && !slot.standing.is_withdrawing
                && slot.covers(number)
        };
        let index = self.slots.0.iter().position(is_subscriber)? as u32;
        let slot = self.slots.at(index)?;
        (slot.answer, slot.has_untold_notice) = (Some(report.clone()), true);
        self.state.holder = Some(index);
        self.make_ready(index);
        Some(())
    }

    /// Tells a subnet manager that may be new what the old one held, or ends it.
    fn follow(&mut self, port: u8, change: PortEvent, driver: &mut dyn Driver) -> Option<()> {
        self.share(port)?.last_report = None;
        for index in self.slots.indices() {
            let slot = self.slots.at(index)?;
            let standing = slot.standing;
            if !slot.is_open()
                || slot.port != port
                || !slot.kind.is_standing()
                || !standing.may_be_held
            {
                continue;
            }
            match (slot.kind, change) {
                _ if standing.is_withdrawing => {}
                (Kind::Membership, _) if !slot.is_membership_ended_by(change, driver) => {}
                (Kind::Membership, _) if standing.has_been_in_force => {
                    self.fail(index, SaFailure::Reset);
                }
                (_, PortEvent::Down | PortEvent::PKeyChanged) => {}
                _ => {
                    slot.standing.is_renewing = false;
                    self.begin(index);
                }
            }
        }
        Some(())
    }

    /// Deals with the first request of the port's outbox; `None` if there is none, or it must wait.
    #[inline(never)]
    fn transmit_next<S: Storage>(
        &mut self,
        port: &mut Port<S>,
        agent: AgentId,
        driver: &mut dyn Driver,
    ) -> Option<()> {
        let (number, now) = (port.number(), self.state.now);
        let index = self.share(number).filter(|share| share.credit != 0)?.outbox.first()?;
        let Some(address) = self.prepare(index, &port.attributes(), driver) else {
            return Some(());
        };
        let slot = self.slots.at(index)?;
        let options = SendOptions::to(address)
            .timeout_nanos(slot.timeout())
            .tid(TidPolicy::KeepLowHalf)
            .context(context_of(index, slot.tid));
        match port.send(agent, slot.request.set_tid(slot.tid.into()), options) {
            Ok(send) => {
                (slot.send, slot.standing.may_be_held) = (Some((number, send)), true);
                let share = self.share(number)?;
                share.credit = share.credit.wrapping_sub(1);
                self.enter(index, Phase::Sent)
            }
            Err(Error::TooManySends) => {
                self.share(number)?.blocked_until = now.plus_nanos(BLOCKED_NANOS);
                None
            }
            Err(_) => {
                let pause = slot.timeout();
                self.retry(index, SaFailure::Send(SendFailure::QpLost), pause)
            }
        }
    }

    /// Completes a request's MAD and gives its address, or else takes it out of the outbox.
    fn prepare(
        &mut self,
        index: u32,
        port: &PortAttributes,
        driver: &mut dyn Driver,
    ) -> Option<Address> {
        let slot = self.slots.at(index)?;
        let (kind, pause) = (slot.kind, slot.timeout());
        let located = slot.write_own_gid(driver).and_then(|()| locate(driver, slot.port, port));
        if kind == Kind::Membership {
            self.take_turn(index, driver)?;
        } else if slot.standing.is_withdrawing {
            slot.write_withdrawal();
        } else if kind.is_standing() && self.is_overlapped(index, true) {
            // A retry of that withdrawal would undo this.
            self.enter(index, Phase::AwaitingTurn);
            return None;
        }
        match located {
            Ok(Some(address)) => return Some(address),
            Ok(None) => self.retry(index, SaFailure::NoSubnetManager, pause),
            Err(error) => self.retry(index, SaFailure::Driver(error), pause),
        };
        None
    }
}

#[inline(never)]
fn acknowledge<S: Storage>(port: &mut Port<S>, report: &Received) {
    port.send_own(&mut report.mad().response(Status::OK), report.source());
}

impl SaSlot {
    fn write_own_gid(&mut self, driver: &mut dyn Driver) -> Result<(), DriverError> {
        if let Some(byte) = self.options.own_gid_at {
            let gid = driver.gid(self.port, 0)?.unwrap_or_default();
            let place = self
                .request
                .as_bytes_mut()
                .get_mut(Mad::SA_DATA_OFFSET.wrapping_add(byte.into())..);
            copy_prefix(place.unwrap_or_default(), &gid.octets());
        }
        Ok(())
    }

    fn write_withdrawal(&mut self) {
        if self.kind == Kind::Subscription {
            let mut info = self.request.attribute::<InformInfo>();
            self.request.set_attribute(info.set_subscribes(false));
        } else if let Some(mut header) = self.request.set_method(Method::DELETE).sa_mut() {
            header.set_component_mask(SERVICE_IDENTITY);
        }
    }
}
