//! Feeds the hardware's send and receive queues.

use super::list::{List, QUEUE};
use super::queue::{Health, Patience, Work};
use super::records::{Phase, Progress};
use super::{Counter, Dispatcher, SendFailure};
use crate::driver::{Driver, DriverError, Interface, MadQp, SendRequest};

/// The most work requests given to the driver in one call; what a small stack frame holds.
const SEND_BATCH: usize = 16;
const RECEIVE_BATCH: usize = 32;

impl Dispatcher<'_> {
    fn mad_qp(&self, interface: Interface) -> MadQp {
        MadQp::new(self.state.config.number(), interface)
    }

    /// Posts up to `budget` waiting sends, and says how many left the lists.
    #[inline(never)]
    pub(super) fn post_sends(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
        budget: usize,
    ) -> usize {
        let mut done = 0;
        while done < budget {
            let queue = self.state.queue(interface);
            let Some(first) = queue.reposts.first().or(queue.overflow.first()) else {
                if queue.health == Health::Ready {
                    // What the driver was too busy for may have been cancelled since.
                    self.state.queue_mut(interface).command = Patience::FRESH;
                }
                break;
            };
            let room = self.state.opened.depths().send().saturating_sub(queue.in_hardware as usize);
            let handled = if queue.is_lost() {
                self.fail_unposted(first, SendFailure::QpLost)
            } else if queue.health == Health::Ready
                && room != 0
                && queue.command.next_try <= self.state.now
            {
                self.post_batch(driver, interface, first, room.min(budget.wrapping_sub(done)))
            } else {
                0
            };
            if handled == 0 {
                break;
            }
            done = done.wrapping_add(handled);
        }
        done
    }

    /// Offers the driver `first` and those that follow it in its list.
    #[inline]
    fn post_batch(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
        first: u32,
        most: usize,
    ) -> usize {
        let answer = {
            let mut batch = heapless::Vec::<SendRequest<'_>, SEND_BATCH>::new();
            let mut next = Some(first);
            while let Some(index) = next.filter(|_| batch.len() < most.min(SEND_BATCH)) {
                let slot = &self.tables.slots[index];
                let id = Work::Send { slot: index, posting: slot.posting }.id();
                let exit_port = Some(slot.port).filter(|&port| port != 0);
                let request = SendRequest::stored(id, &slot.mad, &slot.address);
                let _ = batch.push(request.with_exit_port(exit_port));
                next = List::<QUEUE>::after(slot);
            }
            driver.post_send(self.mad_qp(interface), &batch).map(|taken| taken.min(batch.len()))
        };
        let now = self.state.now;
        match answer {
            Ok(0) | Err(DriverError::Again) => {
                if !self.state.queue_mut(interface).command.try_later(now) {
                    self.note_driver_error(DriverError::Device(
                        "the send queue takes no more work",
                    ));
                    self.fail_qp(interface);
                }
                0
            }
            Ok(taken) => {
                self.state.queue_mut(interface).command = Patience::FRESH;
                let mut next = Some(first);
                for _ in 0..taken {
                    let Some(index) = next else { break };
                    next = List::<QUEUE>::after(&self.tables.slots[index]);
                    self.record_posted(interface, index);
                }
                taken
            }
            Err(error) => {
                self.state.queue_mut(interface).command = Patience::FRESH;
                self.state.last_driver_error = Some(error);
                self.count(Counter::PostsRefused);
                self.fail_unposted(first, SendFailure::Refused)
            }
        }
    }

    #[inline]
    fn record_posted(&mut self, interface: Interface, index: u32) {
        let queue = self.state.queue_mut(interface);
        let slots = &mut *self.tables.slots;
        if slots[index].phase == Phase::FLUSHED {
            queue.reposts.remove(slots, index);
            self.tables.counts.bump(Counter::FlushedReposts);
        } else {
            queue.overflow.remove(slots, index);
        }
        queue.posted.push_back(slots, index);
        queue.in_hardware = queue.in_hardware.wrapping_add(1);
        slots[index].phase = Phase::POSTED;
        slots[index].progress.insert(Progress::TRANSMITTED);
    }

    /// Fails one send that could not be posted. A flushed one is reported as just that.
    fn fail_unposted(&mut self, index: u32, failure: SendFailure) -> usize {
        if self.tables.slots[index].phase == Phase::FLUSHED {
            self.lose_flushed(index);
        } else {
            self.detach(index);
            self.transmission_ended(index, Err(failure));
        }
        1
    }

    pub(super) fn lose_flushed(&mut self, index: u32) {
        self.count(Counter::FlushedLost);
        self.detach(index);
        self.transmission_ended(index, Err(SendFailure::Flushed));
    }

    /// Fills the receive queue to its depth.
    #[inline]
    pub(super) fn post_receives(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
    ) -> Result<(), DriverError> {
        let (qp, depth) = (self.mad_qp(interface), self.state.opened.depths().receive());
        let queue = self.state.queue_mut(interface);
        let id = Work::Receive { interface, epoch: queue.epoch }.id();
        let mut batch = heapless::Vec::<_, RECEIVE_BATCH>::new();
        while let missing @ 1.. = depth.saturating_sub(queue.receives_posted as usize) {
            let _ = batch.resize(missing.min(RECEIVE_BATCH), id);
            match driver.post_recv(qp, &batch)?.min(batch.len()) {
                0 => return Err(DriverError::Again),
                taken => queue.receives_posted = queue.receives_posted.wrapping_add(taken as u32),
            }
            queue.replenish = Patience::FRESH;
        }
        Ok(())
    }

    /// [`Self::post_receives`] for a running port, which outlasts a refusal.
    #[inline(never)]
    pub(super) fn replenish(&mut self, driver: &mut dyn Driver, interface: Interface) {
        let now = self.state.now;
        if self.state.replenish_due(interface).is_none_or(|due| due > now) {
            return;
        }
        let Err(error) = self.post_receives(driver, interface) else { return };
        if error != DriverError::Again {
            self.state.last_driver_error = Some(error);
            self.count(Counter::PostsRefused);
        }
        if !self.state.queue_mut(interface).replenish.try_later(now) {
            self.fail_qp(interface);
        }
    }
}
