//! Joins the port's parts for one call, and passes between them what one has for another.

use zerocopy::{FromZeros, IntoBytes};

use super::arena::{Layout, Tables};
use super::device::{Device, Status};
use super::io::{Io, Work};
use super::send_queue::NotPosted;
use super::slot::{Phase, Progress, SendFlags};
use super::tids::Tids;
use super::transactions::{self, Transactions};
use super::{Counter, Limits, PortConfig, SHORTCUTS, check_size, receive, rmpp, shrunk_storage};
use crate::driver::{
    Completion, CompletionStatus, Completions, DeviceEvent, Driver, DriverError, Interface,
    ReceiveBuffer,
};
use crate::hash::scramble;
use crate::time::Earliest;
use crate::wire::Mad;
use crate::wire::field::copy_prefix;
use crate::{Address, AgentId, Error, Event, Instant, RmppMode, SendFailure};

const INTERFACES: &[Interface] = &[Interface::Smi, Interface::Gsi];

/// The part of a port that is not in the arena.
pub(super) struct State {
    pub sends: transactions::State,
    pub device: Device,
    pub rmpp: rmpp::State,
    pub layout: Layout,
    pub last_error: Option<DriverError>,
}

impl State {
    #[inline(never)]
    pub(super) fn new(config: &PortConfig, now: Instant) -> Self {
        // Ids and TIDs differ between ports, and between one life of a port and the next.
        let seed = scramble(config.seed() ^ scramble(now.as_nanos()));
        let seed = scramble(seed ^ u64::from(config.number()) ^ 1 << 8);
        Self {
            sends: transactions::State::new(config, now, seed),
            device: Device::new(*config),
            rmpp: rmpp::State::EMPTY,
            layout: Layout::of(config.limits()),
            last_error: None,
        }
    }

    /// Makes one more attempt at whatever has been given up.
    pub(super) fn revive(&mut self) {
        let is_open = self.device.status() != Status::Lost;
        self.device.revive();
        self.sends.qps.iter_mut().for_each(|qp| qp.revive(is_open));
    }

    /// Fills fresh storage from the old, keeping every index. Pages that hold nothing are left
    /// untouched.
    pub(super) fn move_tables(
        &mut self,
        old: &mut [u8],
        new: &mut [u8],
        limits: &Limits,
    ) -> Result<(), Error> {
        if !limits.holds(&self.device.config.limits(), self.rmpp.pool.in_use != 0) {
            return Err(Error::CannotShrink);
        }
        check_size(limits, new.len())?;
        let layout = Layout::of(*limits);
        let (Some(from), Some(to)) = (&mut self.layout.cut_apart(old), &mut layout.cut_apart(new))
        else {
            return Err(shrunk_storage());
        };
        to.agents.as_mut_bytes().fill(0);
        copy_prefix(to.counts.as_mut_bytes(), from.counts.as_bytes());
        copy_prefix(to.agents.as_mut_bytes(), from.agents.as_bytes());
        copy_prefix(to.slots.as_mut_bytes(), from.slots.used_bytes());
        let heap = from.entries.get(..self.sends.timeouts.heap_len()).unwrap_or_default();
        copy_prefix(to.entries.as_mut_bytes(), heap.as_bytes());
        Tids { entries: to.entries, slots: to.slots, seed: self.sends.seed }.rebuild();
        if let Some(engine) = limits.rmpp {
            (engine.move_tables)(&mut self.rmpp, (&self.layout, from), (&layout, to));
        }
        (self.layout, self.sends.reply_limit) = (layout, limits.replies);
        self.device.config.limits = *limits;
        Ok(())
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let mut earliest = Earliest(None);
        self.device.add_deadlines(&mut earliest);
        self.sends.add_deadlines(&mut earliest);
        earliest.0.map(|deadline| deadline.max(self.sends.now))
    }
}

/// It does not depend on the storage's type, so its code exists once.
pub(super) struct Dispatcher<'a> {
    pub sends: Transactions<'a>,
    pub device: &'a mut Device,
    pub rmpp: &'a mut rmpp::State,
    pub layout: &'a Layout,
    /// RMPP's tables.
    pub rest: &'a mut [u8],
    inbox: &'a mut [ReceiveBuffer],
    last_error: &'a mut Option<DriverError>,
}

/// An [`Io`] that leaves the dispatcher's other fields free to be borrowed.
macro_rules! io {
    ($self:ident, $driver:ident) => {
        &mut Io {
            driver: $driver,
            counts: $self.sends.counts,
            last_error: $self.last_error,
            now: $self.sends.state.now,
        }
    };
}

/// Out of line, so that the shortcut for a plain agent is short.
#[inline(never)]
pub(super) fn next_event(state: &mut State, storage: &mut [u8], agent: AgentId) -> Option<Event> {
    Dispatcher::cut(state, storage).as_mut()?.next_event(agent)
}

impl<'a> Dispatcher<'a> {
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn cut(state: &'a mut State, storage: &'a mut [u8]) -> Option<Self> {
        let State { sends, device, rmpp, layout, last_error } = state;
        let tables = if SHORTCUTS { layout.cut(storage) } else { layout.cut_apart(storage) };
        let Tables { counts, agents, slots, entries, inbox, rest } = tables?;
        let sends = Transactions { state: sends, counts, agents, slots, entries };
        Some(Self { sends, device, rmpp, layout, rest, inbox, last_error })
    }

    /// Prepares fresh storage, opens the port, and takes it as far as it goes without waiting. At
    /// the driver's first error, it closes the port again.
    pub(super) fn start(&mut self, driver: &mut dyn Driver) {
        let seed = self.sends.state.seed;
        self.sends.agents.format(seed);
        self.sends.slots.format(seed as u32);
        self.sends.tids().rebuild();
        self.reopen(driver);
        let io = io!(self, driver);
        for qp in &mut self.sends.state.qps {
            if io.last_error.is_none() && qp.issue_commands(io, self.sends.slots) {
                qp.replenish(io);
            }
        }
        if io.last_error.is_none() {
            self.device.refresh(io);
        }
        self.sends.counts.zero();
        if self.last_error.is_some() {
            self.device.close(driver);
        }
    }

    /// Sends from the room kept for replies, which agents cannot use up.
    pub(super) fn send_own(&mut self, mad: &mut Mad, to: &Address) {
        match self.device.depart(mad) {
            Ok(hop) => _ = self.sends.send_own(mad, to, hop),
            Err(_) => self.sends.counts.bump(Counter::DroppedReplies),
        }
    }

    /// RMPP's code, if the port has room for long messages.
    #[inline(always)]
    pub(super) fn engine(&self) -> Option<&'static rmpp::Engine> {
        self.device.config.limits.rmpp
    }

    pub(super) fn next_event(&mut self, id: AgentId) -> Option<Event> {
        let agent = self.sends.agents.get(id.index).filter(|agent| agent.is(id))?;
        if agent.rmpp == RmppMode::ByService {
            return (self.engine()?.next_event)(self, id.index);
        }
        agent.next_event(self.sends.slots, None)
    }

    /// Has RMPP let go of a send that is about to be concluded.
    pub(super) fn release(&mut self, index: u32, is_answered: bool) -> Option<()> {
        (self.engine()?.release)(self, index, is_answered)
    }

    pub(super) fn cancel(&mut self, index: u32) {
        self.sends.counts.bump(Counter::Cancelled);
        self.release(index, false);
        self.sends.conclude(index, Err(SendFailure::Cancelled));
    }

    pub(super) fn unregister(&mut self, agent: AgentId) -> Option<()> {
        let has_sends = self.sends.agents.get_open(agent).ok()?.unfinished != 0;
        self.withdraw(agent.index);
        if has_sends {
            self.cancel_orphans();
        }
        Some(())
    }

    /// Unregisters an agent, but for those of its sends that have left its backlog.
    fn withdraw(&mut self, index: u32) -> Option<()> {
        self.sends.agents.withdraw(index);
        // Or else each cancelled request would let the next one out.
        while let Some(send) = self.sends.agents.get(index)?.backlog.first() {
            self.cancel(send);
        }
        if let Some(engine) = self.engine() {
            (engine.discard_messages)(self, index);
        }
        self.sends.agents.get(index)?.stop_listening(self.sends.slots);
        Some(())
    }

    /// Cancels the sends of agents that have been unregistered. It walks the slots, since a list of
    /// each agent's sends would cost every send more than this costs the few that it ends.
    fn cancel_orphans(&mut self) {
        for index in 0..self.sends.slots.touched() {
            let send = self.sends.slots.get(index).filter(|slot| slot.is_unsettled());
            if send
                .and_then(|send| self.sends.agents.get(send.agent))
                .is_some_and(|it| !it.is_open())
            {
                self.cancel(index);
            }
        }
    }

    /// Ends every send, and leaves every agent its last events. No completion is looked at.
    pub(super) fn shut_down(&mut self, driver: &mut dyn Driver) {
        self.device.close(driver);
        for index in 0..self.device.config.limits().agents {
            if self.sends.agents.get(index).is_some_and(|agent| agent.is_open()) {
                self.withdraw(index);
            }
        }
        self.cancel_orphans();
        for &interface in INTERFACES {
            self.sends.state.qp(interface).write_off();
            self.follow_qp(interface);
        }
    }

    /// Says how much it did.
    #[inline(always)]
    pub(super) fn poll(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let mut work = 0;
        self.device.has_more = false;
        // Completions come before timers, so a response within the budget beats its timeout.
        if self.device.status() == Status::Open || self.reopen(driver) {
            work = self.drain_completions(driver, budget);
        }
        let is_quiet = SHORTCUTS && self.device.is_quiet() && self.sends.state.is_quiet();
        let event = if is_quiet { driver.poll_event(self.device.number()) } else { None };
        if !is_quiet || event.is_some() {
            work = work.wrapping_add(self.attend(driver, event, budget));
        }
        work.wrapping_add(self.post(driver, budget))
    }

    #[inline(always)]
    fn drain_completions(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let (inbox, mut done) = (core::mem::take(&mut self.inbox), 0);
        loop {
            let batch = &mut Completions::over(inbox, budget.wrapping_sub(done));
            let result = &driver.poll_cq(self.device.number(), batch);
            if batch.len() != 0 {
                self.complete_all(driver, batch);
            }
            done = done.wrapping_add(batch.len());
            if let Err(error) = result {
                self.fail_device(driver, error);
                return done;
            }
            if batch.room() != 0 {
                return done;
            }
            if done >= budget {
                self.device.has_more = true;
                return done;
            }
        }
    }

    /// Posts up to `budget` sends on each QP, and says how many left their queues.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn post(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let mut work = 0usize;
        for &interface in INTERFACES {
            let mut left = budget;
            while self.sends.state.qp(interface).sends.next().is_some()
                && left != 0
                && let count @ 1.. = self.post_batch(driver, interface, left)
            {
                (left, work) = (left.wrapping_sub(count), work.wrapping_add(count));
            }
        }
        work
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn post_batch(&mut self, driver: &mut dyn Driver, interface: Interface, most: usize) -> usize {
        let (sends, mut answer) = (&mut self.sends, None);
        let (now, qp) = (sends.state.now, sends.state.qp(interface));
        if qp.may_post(now) {
            match qp.post(driver, (sends.slots, sends.counts), most, self.last_error) {
                Ok(count) => return count,
                Err(refusal) => answer = Some(refusal),
            }
        }
        self.take_refusal(driver, interface, answer)
    }

    /// The steps of a poll between its completions and its sends, most of which are seldom due.
    /// `event` is what the driver has said already, if it was asked.
    #[inline(never)]
    fn attend(
        &mut self,
        driver: &mut dyn Driver,
        mut event: Option<DeviceEvent>,
        budget: usize,
    ) -> usize {
        let mut work = receive::deliver_local(self, driver, budget);
        if self.device.status() == Status::Open {
            // After the MADs, because an SMP that the firmware has just handled can cause one.
            event = event.or_else(|| driver.poll_event(self.device.number()));
            work = work.wrapping_add(self.drain_events(driver, event, budget));
        }
        work = work.wrapping_add(self.expire_timers(budget));
        for &interface in INTERFACES {
            if self.sends.state.qp(interface).needs_care {
                self.care_for(driver, interface);
            }
        }
        work
    }

    fn care_for(&mut self, driver: &mut dyn Driver, interface: Interface) {
        let io = io!(self, driver);
        let qp = self.sends.state.qp(interface);
        if !qp.is_ready() {
            qp.recover(io, self.sends.slots);
        }
        qp.replenish(io);
        self.follow_qp(interface);
        self.sends.state.qp(interface).end_care();
    }

    /// Says how many sends have failed by it.
    #[cold]
    fn take_refusal(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
        answer: Option<NotPosted>,
    ) -> usize {
        let io = io!(self, driver);
        let failed = self.sends.state.qp(interface).take_refusal(io, self.sends.slots, answer);
        self.follow_qp(interface);
        failed.map(|(index, failure)| self.end_transmission(index, Err(failure))).is_some().into()
    }

    /// Passes on what a QP has lost and what it has to tell.
    #[inline(never)]
    fn follow_qp(&mut self, interface: Interface) {
        let sends = &mut self.sends;
        while let Some(event) = sends.state.qp(interface).events.take() {
            let agents = sends.agents.all_open().filter(|agent| agent.interface() == interface);
            agents.for_each(|agent| agent.qp_events.raise(event));
        }
        while let sends = &mut self.sends
            && let Some(index) = sends.state.qp(interface).take_lost(sends.slots, sends.counts)
        {
            self.end_transmission(index, Err(SendFailure::Flushed));
        }
    }

    #[cold]
    fn fail_qp(&mut self, interface: Interface) {
        let now = self.sends.state.now;
        self.sends.state.qp(interface).fail(self.sends.counts, now);
        self.follow_qp(interface);
    }

    /// Has the QPs follow the driver's port, which has just been opened, closed or given up.
    #[cold]
    fn follow_device(&mut self) {
        let (status, opened) = (self.device.status(), self.device.opened);
        for &interface in INTERFACES {
            let qp = self.sends.state.qp(interface);
            let exists = interface == Interface::Gsi || opened.has_smi();
            match status {
                Status::Open => qp.open(exists.then_some(opened.depths())),
                _ => qp.close(),
            }
            if status == Status::Lost {
                qp.stay_closed(self.sends.counts);
            }
            self.follow_qp(interface);
        }
    }

    /// Says whether the driver's port is open now.
    #[cold]
    fn reopen(&mut self, driver: &mut dyn Driver) -> bool {
        if self.device.reopen(io!(self, driver)) {
            self.follow_device();
        }
        self.device.status() == Status::Open
    }

    #[cold]
    fn fail_device(&mut self, driver: &mut dyn Driver, error: &DriverError) {
        self.device.fail(io!(self, driver), error);
        self.follow_device();
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn complete_all(&mut self, driver: &mut dyn Driver, batch: &mut Completions<'_>) {
        for (completion, buffer) in batch.iter_mut() {
            let known = match Work::of(completion.id()) {
                Work::Send { slot, posting } => self.complete_send(slot, posting, completion),
                Work::Receive { interface, epoch } => {
                    let qp = self.sends.state.qp(interface);
                    qp.complete_receive(epoch, completion.receive().is_some()).then(|| {
                        match completion.receive() {
                            Some(info) => {
                                self.device.note_progress();
                                receive::receive(self, driver, interface, info, buffer);
                            }
                            None => {
                                // This puts the QP in ERR, from which only a reset leads out.
                                self.sends.counts.bump(Counter::ReceiveErrors);
                                self.fail_qp(interface);
                            }
                        }
                    })
                }
            };
            if known.is_none() {
                self.sends.counts.bump(Counter::StrayCompletions);
            }
        }
    }

    /// `None` if no such send is posted.
    #[inline]
    fn complete_send(&mut self, index: u32, posting: u32, completion: &Completion) -> Option<()> {
        let sends = &mut self.sends;
        let slot = sends
            .slots
            .get_used(index)
            .filter(|it| it.phase == Phase::Posted && it.posting == posting)?;
        let (qp, timeout) = (sends.state.qp(slot.interface()), slot.timeout);
        let is_plain = !slot.flags.intersects(SendFlags::SEGMENTED | SendFlags::SUSPENDED)
            && !slot.progress.contains(Progress::SETTLED);
        if completion.status() == CompletionStatus::SUCCESS {
            qp.complete_send(sends.slots, sends.counts, index);
            self.device.note_progress();
            match SHORTCUTS && is_plain && timeout != 0 {
                true => sends.begin_wait(index, timeout),
                false => self.end_transmission(index, Ok(())),
            };
        } else if let Some(failure) = qp.fail_send(sends.slots, sends.counts, index, completion) {
            self.end_transmission(index, Err(failure));
        }
        Some(())
    }

    #[inline(never)]
    pub(super) fn end_transmission(
        &mut self,
        index: u32,
        result: Result<(), SendFailure>,
    ) -> Option<()> {
        if !self.sends.slots.get(index)?.flags.contains(SendFlags::SEGMENTED) {
            return self.sends.transmitted(index, result);
        }
        (self.engine()?.segment_ended)(self, index, result)
    }

    fn drain_events(
        &mut self,
        driver: &mut dyn Driver,
        mut next: Option<DeviceEvent>,
        budget: usize,
    ) -> usize {
        let mut done = 0usize;
        while let Some(event) = next {
            match event {
                DeviceEvent::QpFailed(interface) => self.fail_qp(interface),
                DeviceEvent::Port(event) => self.device.hold(event),
            }
            done = done.wrapping_add(1);
            self.device.has_more |= done >= budget;
            next = if done < budget { driver.poll_event(self.device.number()) } else { None };
        }
        if self.device.is_query_due(self.sends.state.now) {
            let mut events = self.device.refresh(io!(self, driver));
            while let Some(event) = events.take() {
                self.sends.agents.all_open().for_each(|agent| agent.raise(event));
            }
        }
        done
    }

    /// Handles up to `budget` timeouts, and says how many.
    fn expire_timers(&mut self, budget: usize) -> usize {
        let mut done = 0;
        while done < budget
            && let Some((index, slot)) = self.sends.take_expired()
        {
            if slot.phase == Phase::Detached && !slot.flags.contains(SendFlags::SEGMENTED) {
                self.sends.retry(index, SendFailure::TimedOut);
            } else if let Some(engine) = self.engine() {
                (engine.expire)(self, index);
            }
            done = done.wrapping_add(1);
        }
        done
    }
}
