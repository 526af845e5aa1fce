//! A port's state and tables, lent together for one call, and the order of work in a poll.

use zerocopy::FromZeros;

use super::Counter;
use super::arena::Tables;
use super::queue::{Health, Patience};
use super::records::{Life, NIL, Phase, Progress, Slot};
use super::state::{Device, INTERFACES, State};
use crate::driver::{DeviceEvent, Driver, DriverError};

/// It does not depend on the storage's type, so its code exists once.
pub(super) struct Dispatcher<'a> {
    pub state: &'a mut State,
    pub tables: Tables<'a>,
}

impl<'a> Dispatcher<'a> {
    #[inline]
    pub(super) fn new(state: &'a mut State, storage: &'a mut [u8]) -> Option<Self> {
        Some(Self { tables: state.layout.cut(storage)?, state })
    }

    /// The slot at an index that comes from outside.
    #[inline]
    pub(super) fn used_slot(&self, index: u32) -> Option<&Slot> {
        (index < self.state.slots_touched).then(|| &self.tables.slots[index])
    }

    #[inline]
    pub(super) fn count(&mut self, counter: Counter) {
        self.tables.counts.bump(counter);
    }

    /// The caller has checked its own limit, and the limits add up to the table.
    #[inline]
    pub(super) fn take_slot(&mut self) -> Option<u32> {
        let mut index = self.state.free_slots;
        if index != NIL {
            self.state.free_slots = self.tables.slots[index].next;
        } else if self.state.slots_touched < self.tables.slots.len() {
            index = self.state.slots_touched;
            self.state.slots_touched = index.wrapping_add(1);
            self.tables.slots[index].zero();
            self.tables.slots[index].generation = self.state.seed as u32;
        } else {
            return None;
        }
        Some(index)
    }

    #[inline]
    pub(super) fn free_slot(&mut self, index: u32) {
        let slot = &mut self.tables.slots[index];
        slot.generation = slot.generation.wrapping_add(1);
        (slot.phase, slot.progress) = (Phase::FREE, Progress::empty());
        slot.next = core::mem::replace(&mut self.state.free_slots, index);
    }

    /// Prepares fresh storage, whatever it holds.
    pub(super) fn format(&mut self) {
        self.tables.counts.zero();
        self.tables.agents.iter_mut().for_each(FromZeros::zero);
        self.rehash();
    }

    /// Fills fresh storage from smaller tables, keeping every index.
    pub(super) fn move_from(&mut self, old: &Tables<'_>) {
        *self.tables.counts = *old.counts;
        self.tables.agents.iter_mut().for_each(FromZeros::zero);
        self.tables.agents.copy_from(old.agents, old.agents.len());
        self.tables.slots.copy_from(old.slots, self.state.slots_touched);
        let transfers = old.transfers.len().min(self.state.slots_touched);
        self.tables.transfers.copy_from(old.transfers, transfers);
        self.tables.blocks.copy_from(old.blocks, self.state.blocks_touched);
        self.tables.timers.copy_from(old.timers, self.state.timers_len);
        self.rehash();
    }

    /// Takes a port that the driver has just opened as far as it goes without waiting.
    pub(super) fn start(&mut self, driver: &mut dyn Driver) -> Result<(), DriverError> {
        self.state.adopt(self.state.opened);
        let unless_again = |result| match result {
            Err(DriverError::Again) => Ok(()),
            other => other,
        };
        for &interface in &INTERFACES {
            self.issue_commands(driver, interface)?;
            if self.state.queue(interface).health == Health::Ready {
                unless_again(self.post_receives(driver, interface))?;
            }
        }
        unless_again(self.query_attributes(driver))
    }

    #[inline]
    pub(super) fn poll(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        self.state.unfinished = false;
        if matches!(self.state.device, Device::ReopenAt(at) if at <= self.state.now) {
            self.reopen(driver);
        }
        let mut work = 0usize;
        if self.state.device == Device::Open {
            // Completions come before timers, so a response within the budget beats its timeout.
            work = self.drain_completions(driver, budget);
        }
        if !self.state.local.is_empty() {
            work = work.wrapping_add(self.deliver_local(driver, budget));
        }
        if self.state.device == Device::Open {
            // After the MADs, because an SMP that the firmware has just handled can cause one.
            work = work.wrapping_add(self.drain_device_events(driver, budget));
        }
        if self.expired_timer().is_some() {
            work = work.wrapping_add(self.expire_timers(budget));
        }
        for &interface in &INTERFACES {
            if self.state.queue(interface).health != Health::Ready {
                self.recover(driver, interface);
            }
            if self.state.lacks_receives(interface) {
                self.replenish(driver, interface);
            }
            if self.state.queue(interface).has_sends_to_tend() {
                work = work.wrapping_add(self.post_sends(driver, interface, budget));
            }
        }
        work
    }

    #[inline]
    fn drain_device_events(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let mut done = 0;
        while let Some(event) = driver.poll_event(self.state.config.number()) {
            match event {
                DeviceEvent::QpFailed(interface) => self.fail_qp(interface),
                DeviceEvent::Port(event) => {
                    self.state.held_events.raise(event);
                    self.state.query.get_or_insert(Patience::FRESH);
                }
            }
            done = usize::wrapping_add(done, 1);
            if done >= budget {
                self.state.unfinished = true;
                break;
            }
        }
        if self.state.query.is_some_and(|query| query.next_try <= self.state.now) {
            self.refresh_attributes(driver);
        }
        done
    }

    fn query_attributes(&mut self, driver: &mut dyn Driver) -> Result<(), DriverError> {
        self.state.attributes = driver.query_port(self.state.config.number())?;
        self.state.query = None;
        Ok(())
    }

    /// Reads the port's attributes, and only then tells the agents what changed.
    #[cold]
    fn refresh_attributes(&mut self, driver: &mut dyn Driver) {
        if let Err(error) = self.query_attributes(driver) {
            if error != DriverError::Again {
                self.note_driver_error(error);
            }
            let now = self.state.now;
            if self.state.query.as_mut().is_some_and(|query| query.try_later(now)) {
                return;
            }
            // Stale attributes are better than agents that never hear.
            self.state.query = None;
        }
        while let Some(event) = self.state.held_events.take() {
            self.announce_port_event(event);
        }
    }

    /// Ends every send, and leaves every agent its last events. No completion is looked at.
    pub(super) fn shut_down(&mut self) {
        for index in 0..self.tables.agents.len() {
            if self.tables.agents[index].life == Life::OPEN {
                self.unregister(index);
            }
        }
        for &interface in &INTERFACES {
            self.forget_posted(interface);
        }
    }
}
