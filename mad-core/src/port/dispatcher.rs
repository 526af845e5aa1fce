//! Joins the port's parts for one call, and passes between them what one has for another.

use zerocopy::{FromZeros, IntoBytes};

use super::arena::{Layout, Tables};
use super::blocks::Pool;
use super::device::{Device, Status};
use super::io::{Io, Work};
use super::slot::{Phase, Progress, SendFlags};
use super::tids::Tids;
use super::transactions::{self, Transactions};
use super::{Counter, Limits, PortConfig, receive, rmpp};
use crate::driver::{
    Completion, CompletionStatus, Completions, DeviceEvent, Driver, DriverError, Interface,
    OpenedPort,
};
use crate::hash::scramble;
use crate::time::Earliest;
use crate::wire::Mad;
use crate::wire::field::copy_prefix;
use crate::{Address, Instant, SendFailure};

const INTERFACES: [Interface; 2] = [Interface::Smi, Interface::Gsi];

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
    pub(super) fn new(config: PortConfig, now: Instant, opened: OpenedPort) -> Self {
        // Ids and TIDs differ between ports, and between one life of a port and the next.
        let seed = scramble(config.seed() ^ scramble(now.as_nanos()));
        let seed = scramble(seed ^ u64::from(config.number()) ^ 1 << 8);
        Self {
            sends: transactions::State::new(&config, now, seed),
            device: Device::new(config, opened),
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
        limits: Limits,
    ) -> Option<()> {
        let layout = Layout::of(limits);
        let (old, new) = (self.layout.cut(old)?, layout.cut(new)?);
        let (old_rmpp, new_rmpp) = (
            Layout::cut_rest(&self.device.config.limits(), old.rest)?,
            Layout::cut_rest(&limits, new.rest)?,
        );
        if self.rmpp.pool.in_use == 0 {
            self.rmpp.pool = Pool::EMPTY;
        }
        let transfers = old_rmpp.0.get(..old.slots.touched() as usize).unwrap_or_default();
        new.agents.as_mut_bytes().fill(0);
        for (to, from) in [
            (new.counts.as_mut_bytes(), old.counts.as_bytes()),
            (new.agents.as_mut_bytes(), old.agents.as_bytes()),
            (new.slots.as_mut_bytes(), old.slots.used_bytes()),
            (
                new.entries.as_mut_bytes(),
                old.entries.get(..self.sends.timeouts.heap_len())?.as_bytes(),
            ),
            (new_rmpp.0.as_mut_bytes(), transfers.as_bytes()),
            (
                new_rmpp.1.as_mut_bytes(),
                old_rmpp.1.get(..self.rmpp.pool.touched as usize)?.as_bytes(),
            ),
        ] {
            copy_prefix(to, from);
        }
        Tids { entries: new.entries, slots: new.slots, seed: self.sends.seed }.rebuild();
        (self.layout, self.sends.reply_limit) = (layout, limits.replies);
        self.device.config = self.device.config.with_limits(limits);
        Some(())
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
    pub rmpp: rmpp::Area<'a>,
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

impl<'a> Dispatcher<'a> {
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn cut(state: &'a mut State, storage: &'a mut [u8]) -> Option<Self> {
        let State { sends, device, rmpp, layout, last_error } = state;
        let Tables { counts, agents, slots, entries, rest } = layout.cut(storage)?;
        Some(Self {
            sends: Transactions { state: sends, counts, agents, slots, entries },
            device,
            rmpp: rmpp::Area { state: rmpp, bytes: rest },
            last_error,
        })
    }

    /// [`Self::cut`] where speed does not matter.
    #[inline(never)]
    pub(super) fn new(state: &'a mut State, storage: &'a mut [u8]) -> Option<Self> {
        Self::cut(state, storage)
    }

    /// Prepares fresh storage, and takes a port that the driver has just opened as far as it goes
    /// without waiting.
    pub(super) fn start(&mut self, driver: &mut dyn Driver) -> Result<(), DriverError> {
        let seed = self.sends.state.seed;
        self.sends.counts.zero();
        self.sends.agents.format(seed);
        self.sends.slots.format(seed as u32);
        self.sends.tids().rebuild();
        self.follow_device();
        for interface in INTERFACES {
            let io = io!(self, driver);
            self.sends.state.qp(interface).start(io, self.sends.slots)?;
        }
        match self.device.query(io!(self, driver)) {
            Err(DriverError::Again) => Ok(()),
            other => other,
        }
    }

    /// Sends from the room kept for replies, which agents cannot use up.
    pub(super) fn send_own(&mut self, mad: &mut Mad, to: &Address) {
        match self.device.depart(mad) {
            Ok(hop) => _ = self.sends.send_own(mad, to, hop),
            Err(_) => self.sends.counts.bump(Counter::DroppedReplies),
        }
    }

    /// RMPP's code and tables, if the port has room for long messages.
    #[inline(never)]
    pub(super) fn rmpp(&mut self) -> Option<(&'static rmpp::Engine, rmpp::Context<'_, 'a>)> {
        let engine = self.device.config.limits().rmpp?;
        Some((engine, self.rmpp.open(&mut self.sends, self.device)?))
    }

    /// Has RMPP let go of a send that is about to be concluded.
    pub(super) fn release(&mut self, index: u32, is_answered: bool) -> Option<()> {
        let flags = self.sends.slots.get(index)?.flags;
        flags.intersects(SendFlags::SEGMENTED | SendFlags::SUSPENDED).then_some(())?;
        let (engine, mut rmpp) = self.rmpp()?;
        (engine.release)(&mut rmpp, index, is_answered)
    }

    pub(super) fn cancel(&mut self, index: u32) {
        self.sends.counts.bump(Counter::Cancelled);
        self.release(index, false);
        self.sends.conclude(index, Err(SendFailure::Cancelled));
    }

    pub(super) fn unregister(&mut self, index: u32) -> Option<()> {
        self.withdraw(index);
        (self.sends.agents.get(index)?.unfinished != 0).then(|| self.cancel_orphans())
    }

    /// Unregisters an agent, but for those of its sends that have left its backlog.
    fn withdraw(&mut self, index: u32) -> Option<()> {
        self.sends.agents.withdraw(index);
        // Or else each cancelled request would let the next one out.
        while let Some(send) = self.sends.agents.get(index)?.backlog.first() {
            self.cancel(send);
        }
        if let Some((engine, mut rmpp)) = self.rmpp() {
            (engine.discard_messages)(&mut rmpp, index);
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
    pub(super) fn shut_down(&mut self) {
        for index in 0..self.device.config.limits().agents {
            if self.sends.agents.get(index).is_some_and(|agent| agent.is_open()) {
                self.withdraw(index);
            }
        }
        self.cancel_orphans();
        for interface in INTERFACES {
            self.sends.state.qp(interface).write_off();
            self.follow_qp(interface);
        }
    }

    /// The steps of a poll between its completions and its sends, most of which are seldom due.
    /// `event` is what the driver has said already, if it was asked.
    #[inline(never)]
    pub(super) fn attend(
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
        for interface in INTERFACES {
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
    pub(super) fn take_refusal(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
        error: Option<&DriverError>,
    ) -> usize {
        let io = io!(self, driver);
        let failed = self.sends.state.qp(interface).take_refusal(io, self.sends.slots, error);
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
        for interface in INTERFACES {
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
    pub(super) fn reopen(&mut self, driver: &mut dyn Driver) -> bool {
        if self.device.reopen(io!(self, driver)) {
            self.follow_device();
        }
        self.device.status() == Status::Open
    }

    pub(super) fn fail_device(&mut self, driver: &mut dyn Driver, error: &DriverError) {
        self.device.fail(io!(self, driver), error);
        self.follow_device();
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn complete_all(&mut self, driver: &mut dyn Driver, batch: &mut Completions<'_>) {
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
            match is_plain && timeout != 0 {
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
        let (engine, mut rmpp) = self.rmpp()?;
        (engine.segment_ended)(&mut rmpp, index, result)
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
            } else if let Some((engine, mut rmpp)) = self.rmpp() {
                (engine.expire)(&mut rmpp, index);
            }
            done = done.wrapping_add(1);
        }
        done
    }
}
