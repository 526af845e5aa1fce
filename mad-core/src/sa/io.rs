//! The client on a port: transmissions, answers, reports and changes of subnet manager.

use super::client::{Client, MAX_DOUBLINGS};
use super::event::notice_in;
use super::query::SERVICE_IDENTITY;
use super::request::{Kind, Phase, SaSlot};
use super::{SaEventKind, SaFailure, knows_manager, locate};
use crate::driver::{DriverError, PortAttributes, PortEvent, PortTables};
use crate::hash::scramble;
use crate::wire::field::copy_prefix;
use crate::wire::{AttributeId, Class, InformInfo, Mad, Method, ServiceRecord, Status, TrapNumber};
use crate::{
    Address, AgentId, Error, Event, Instant, MadService, Received, Registration, RegistrationError,
    SendDone, SendFailure, SendOptions, TidPolicy,
};

fn context_of(index: u32, tid: u32) -> u64 {
    u64::from(index) << 32 | u64::from(tid)
}

impl Client<'_> {
    pub(super) fn attach(&mut self, port: &mut dyn MadService) -> Result<(), Error> {
        let (number, capacity) = (port.number(), port.capacity());
        let unsupported = DriverError::Unsupported("an SA client on a port above 4");
        self.attachment(number).ok_or(unsupported)?;
        let registration = Registration::gsi()
            .class(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION)
            .methods([Method::REPORT]);
        let (agent, has_rmpp) = match port.register(registration.rmpp(Mad::RMPP_VERSION)) {
            Err(Error::Registration(RegistrationError::NoRoomForRmpp)) => {
                (port.register(registration)?, false)
            }
            other => (other?, true),
        };
        self.detach(number);
        let attachment = self.attachment(number).ok_or(unsupported)?;
        (attachment.agent, attachment.has_rmpp) = (Some(agent), has_rmpp);
        attachment.knows_manager = knows_manager(&port.attributes());
        // No more than the port would let out at once: a request in its backlog has an address
        // that can go stale, and a place that other agents need.
        attachment.credit = (capacity.receive_depth() / 32).min(capacity.sends() / 2).max(1) as u32;
        for index in 0..self.state.touched {
            if self.at(index).is_some_and(|slot| slot.is_orphan() && slot.port == number) {
                self.begin(index);
            }
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, port: u8) -> Option<()> {
        let attachment = self.attachment(port)?;
        (attachment.agent, attachment.knows_manager) = (None, false);
        (attachment.is_behind, attachment.has_abandoned_send) = (false, false);
        attachment.epoch = attachment.epoch.wrapping_add(1);
        for index in 0..self.state.touched {
            let slot = self.at(index)?;
            slot.send.take_if(|(sent_by, _)| *sent_by == port);
            // No turn is passed on, as that would queue a request again.
            slot.standing.has_turn &= slot.port != port;
            match slot.kind {
                _ if !slot.is_open() || slot.port != port => None,
                Kind::Membership => self.abandon(index, SaFailure::Reset),
                _ => self.abandon(index, SaFailure::Cancelled),
            };
        }
        Some(())
    }

    pub(super) fn poll(
        &mut self,
        now: Instant,
        port: &mut dyn MadService,
        tables: &mut dyn PortTables,
        budget: usize,
    ) -> usize {
        self.state.now = self.state.now.max(now);
        let number = port.number();
        let Some(attachment) = self.attachment(number) else { return 0 };
        let Some(agent) = attachment.agent else { return 0 };
        attachment.knows_manager = knows_manager(&port.attributes());
        let mut work = 0usize;
        while self.state.holder.is_none() && self.take_event(port, agent, tables).is_some() {
            work = work.wrapping_add(1);
        }
        for _ in 0..budget {
            let Some(index) = self.state.timers.expired(self.slots, self.state.now) else { break };
            self.enter(index, Phase::Queued);
            work = work.wrapping_add(1);
        }
        self.cancel_abandoned_sends(port);
        while self.transmit_next(port, agent, tables).is_some() {
            work = work.wrapping_add(1);
        }
        let is_behind = self.state.holder.is_some();
        if let Some(attachment) = self.attachment(number) {
            attachment.is_behind = is_behind;
        }
        work
    }

    #[inline(never)]
    fn take_event(
        &mut self,
        port: &mut dyn MadService,
        agent: AgentId,
        tables: &mut dyn PortTables,
    ) -> Option<()> {
        let number = port.number();
        match port.next_event(agent).as_ref()? {
            Event::Received(report) if report.context().is_none() => {
                self.take_report(port, agent, report)
            }
            Event::Received(answer) => self.take_answer(answer, tables),
            Event::SendDone(done) => self.end_transmission(number, done),
            Event::Port(change) => self.follow(number, *change, tables),
            _ => None,
        };
        Some(())
    }

    fn cancel_abandoned_sends(&mut self, port: &mut dyn MadService) -> Option<()> {
        let number = port.number();
        core::mem::take(&mut self.attachment(number)?.has_abandoned_send).then_some(())?;
        let touched = self.state.touched as usize;
        for slot in self.slots.iter_mut().take(touched).filter(|slot| slot.phase != Phase::Sent) {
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
        let slot = self.at(index)?;
        (slot.phase == Phase::Sent && context_of(index, slot.tid) == context)
            .then_some((index, slot))
    }

    fn take_answer(&mut self, answer: &Received, tables: &mut dyn PortTables) -> Option<()> {
        let (index, slot) = self.sender(answer.context()?)?;
        let status = answer.mad().status();
        slot.send = None;
        if status != Status::OK && !slot.standing.is_withdrawing {
            slot.standing.unrefused = slot.standing.unrefused.saturating_sub(1);
        }
        if status.get() & Status::BUSY.get() != 0 {
            let pause = slot.timeout().saturating_mul(1 << slot.retries_used.min(MAX_DOUBLINGS));
            return self.retry(index, SaFailure::Refused(Status::BUSY), pause);
        }
        if slot.standing.is_withdrawing {
            // If the SA refuses, it does not hold what we gave up.
            self.end_withdrawal(index);
        } else if status != Status::OK {
            self.fail(index, SaFailure::Refused(status));
        } else if slot.kind.is_standing() {
            if slot.kind != Kind::Subscription {
                slot.answer = Some(answer.clone());
            }
            self.confirm(index, tables);
        } else {
            slot.answer = Some(answer.clone());
            self.state.holder = (slot.kind == Kind::Table).then_some(index);
            self.end(index, SaEventKind::Answered);
        }
        Some(())
    }

    /// Notes that the SA holds a standing request.
    pub(super) fn confirm(&mut self, index: u32, tables: &mut dyn PortTables) -> Option<()> {
        let slot = self.renumber(index)?;
        let is_news = !slot.standing.is_renewing;
        let lease = (slot.kind == Kind::Registration)
            .then(|| slot.request.attribute::<ServiceRecord>().lease())
            .filter(|&seconds| seconds != u32::MAX && seconds != 0);
        slot.standing.is_renewing = lease.is_some();
        slot.standing.has_been_in_force = true;
        slot.retries_used = 0;
        slot.has_untold_confirmation |= is_news;
        slot.note_partition(tables);
        if is_news {
            self.make_ready(index);
        }
        self.pass_turn(index);
        self.rest(index, lease.map(|seconds| u64::from(seconds).saturating_mul(500_000_000)));
        Some(())
    }

    fn end_transmission(&mut self, port: u8, done: &SendDone) -> Option<()> {
        let attachment = self.attachment(port)?;
        attachment.credit = attachment.credit.wrapping_add(1);
        let (index, slot) = self.sender(done.context())?;
        let pause = if slot.options.retries_at_once { 0 } else { slot.timeout() / 16 };
        slot.send = None;
        match done.result().err()? {
            SendFailure::TimedOut => self.retry(index, SaFailure::TimedOut, 0),
            failure @ (SendFailure::ResponseTooLong | SendFailure::ResponseNeedsRmpp) => {
                self.fail(index, SaFailure::Send(failure))
            }
            failure => self.retry(index, SaFailure::Send(failure), pause),
        }
    }

    /// Spends a retry, or ends the request with this failure. What has been in force never runs
    /// out of retries, as a new subnet manager may take any time to start.
    fn retry(&mut self, index: u32, failure: SaFailure, pause: u64) -> Option<()> {
        let slot = self.at(index)?;
        let is_persistent = slot.standing.has_been_in_force && !slot.standing.is_withdrawing;
        if slot.retries_used >= slot.options.retries && !is_persistent || slot.is_orphan() {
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

    #[inline(never)]
    fn take_report(
        &mut self,
        port: &mut dyn MadService,
        agent: AgentId,
        report: &Received,
    ) -> Option<()> {
        // Any port can send one, and only the SA's are to be believed.
        (report.source().lid() == port.attributes().sm_lid()).then_some(())?;
        port.send_unsignaled(agent, &report.mad().response(Status::OK), report.source());
        let mad = Some(report.mad()).filter(|mad| mad.attribute_id() == AttributeId::NOTICE)?;
        let notice = notice_in(mad).filter(|notice| notice.is_generic())?;
        let (port, number) = (port.number(), notice.trap_number());
        if matches!(number, TrapNumber::PORT_IN_SERVICE | TrapNumber::PORT_OUT_OF_SERVICE) {
            let changed = &mut self.attachment(port)?.news.changed;
            *changed = Some(notice.gid().filter(|_| changed.is_none()));
        }
        let is_subscriber = |slot: &SaSlot| {
            slot.is_open()
                && slot.port == port
                && !slot.standing.is_withdrawing
                && slot.covers(number)
        };
        let index = self.used().iter().position(is_subscriber)? as u32;
        let source = u64::from(self.attachment(port)?.epoch) << 8 | u64::from(port);
        self.state.reports.admit(self.slots, source, mad.tid(), &notice)?;
        let slot = self.at(index)?;
        (slot.answer, slot.has_untold_notice) = (Some(report.clone()), true);
        self.state.holder = Some(index);
        self.make_ready(index);
        Some(())
    }

    /// Tells a subnet manager that may be new what the old one held, or ends it.
    fn follow(&mut self, port: u8, change: PortEvent, tables: &mut dyn PortTables) -> Option<()> {
        let attachment = self.attachment(port)?;
        let is_same_sa = matches!(change, PortEvent::PKeyChanged | PortEvent::GidChanged);
        attachment.epoch = attachment.epoch.wrapping_add((!is_same_sa).into());
        for index in 0..self.state.touched {
            let slot = self.at(index)?;
            let standing = slot.standing;
            if !slot.is_open() || slot.port != port || !standing.may_be_held() {
                continue;
            }
            match (slot.kind, change) {
                _ if slot.is_orphan() && slot.phase == Phase::Resting => {
                    _ = self.abandon(index, SaFailure::Reset);
                }
                _ if standing.is_withdrawing => {}
                (Kind::Membership, _) if !slot.is_membership_ended_by(change, tables) => {}
                (Kind::Membership, _) if standing.has_been_in_force => {
                    self.abandon(index, SaFailure::Reset);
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
    fn transmit_next(
        &mut self,
        port: &mut dyn MadService,
        agent: AgentId,
        tables: &mut dyn PortTables,
    ) -> Option<()> {
        let (number, now) = (port.number(), self.state.now);
        let index =
            self.attachment(number).filter(|attachment| attachment.credit != 0)?.outbox.first()?;
        let Some(address) = self.prepare(index, agent, &port.attributes(), tables) else {
            return Some(());
        };
        let sa_key = self.state.sa_key;
        let slot = self.at(index)?;
        slot.request.sa_mut()?.set_sm_key(sa_key);
        let options = SendOptions::to(address)
            .timeout_nanos(slot.timeout())
            .tid(TidPolicy::KeepLowHalf)
            .context(context_of(index, slot.tid));
        match port.send(agent, slot.request.set_tid(slot.tid.into()), options) {
            Ok(send) => {
                slot.send = Some((number, send));
                let is_set = slot.request.method() == Method::SET;
                slot.standing.unrefused = slot.standing.unrefused.saturating_add(is_set.into());
                let attachment = self.attachment(number)?;
                attachment.credit = attachment.credit.wrapping_sub(1);
                self.enter(index, Phase::Sent)
            }
            Err(Error::TooManySends) => {
                self.attachment(number)?.blocked.again(now);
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
        agent: AgentId,
        port: &PortAttributes,
        tables: &mut dyn PortTables,
    ) -> Option<Address> {
        let now = self.state.now;
        let slot = self.at(index)?;
        let (kind, pause) = (slot.kind, slot.timeout());
        let located = slot.write_own_gid(tables).and_then(|()| locate(tables, slot.port, port));
        if kind == Kind::Membership {
            if located.is_ok() {
                // The agent's id is seeded, so an MGID from before a reboot does not come again.
                slot.choose_mgid(scramble(
                    scramble(agent.get() ^ now.as_nanos()) ^ u64::from(slot.tid),
                ) as u32);
            }
            self.take_turn(index, tables)?;
        } else if slot.standing.is_withdrawing {
            slot.write_withdrawal();
        } else if self
            .overlapping(index, &|other, _| other.standing.is_withdrawing && !other.is_orphan())
            .is_some()
        {
            // A retry of that withdrawal would undo this.
            self.enter(index, Phase::AwaitingTurn);
            return None;
        } else if let Some(orphan) =
            self.overlapping(index, &|other, own| other.is_orphan() && other.is_same_record(own))
        {
            // The record is this request's now, to keep or to withdraw.
            self.end_withdrawal(orphan);
            self.at(index)?.standing.unrefused = 1;
        }
        match located {
            Ok(Some(address)) => return Some(address),
            Ok(None) => self.retry(index, SaFailure::NoSubnetManager, pause),
            Err(error) => self.retry(index, SaFailure::Driver(error), pause),
        };
        None
    }
}

impl SaSlot {
    fn write_own_gid(&mut self, tables: &mut dyn PortTables) -> Result<(), DriverError> {
        if let Some(byte) = self.options.own_gid_at {
            let gid = tables.gid_at(self.port, 0)?.unwrap_or_default();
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
