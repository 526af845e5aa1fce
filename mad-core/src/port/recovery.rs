//! Brings the queue pairs to RTS, and back there after a failure.
//!
//! There are three remedies, each for when the one before cannot help:
//!
//! 1. After a send error the QP is resumed from SQE, and the sends behind the failed one are
//!    posted again. No agent but the sender hears of it.
//! 2. A QP that cannot be resumed, or is in ERR, is rebuilt through RESET.
//! 3. If the completion queue fails, the port is closed and opened again.

use super::list::{List, QUEUE};
use super::queue::{Health, Patience, Step};
use super::records::Progress;
use super::state::{Device, INTERFACES};
use super::{Counter, Dispatcher, QpEvent};
use crate::driver::{Driver, DriverError, Interface, MadQp};
use crate::qp::{Psn, QpAttributes, ToReset, management};

impl Step {
    fn attributes(self, interface: Interface) -> QpAttributes {
        match self {
            Self::Reset => ToReset::new().into(),
            Self::Init => management::ResetToInit::new(0, interface.qkey()).into(),
            Self::Rtr => management::InitToRtr::new().into(),
            Self::Rts => management::RtrToRts::new(Psn::new(0)).into(),
        }
    }

    fn after(self) -> Health {
        match self {
            Self::Reset => Health::Building(Self::Init),
            Self::Init => Health::Building(Self::Rtr),
            Self::Rtr => Health::Building(Self::Rts),
            Self::Rts => Health::Ready,
        }
    }
}

impl Dispatcher<'_> {
    pub(super) fn note_driver_error(&mut self, error: DriverError) {
        self.state.last_driver_error = Some(error);
        self.count(Counter::DriverErrors);
    }

    fn set_health(&mut self, interface: Interface, health: Health) {
        let queue = self.state.queue_mut(interface);
        (queue.health, queue.command) = (health, Patience::FRESH);
    }

    /// Notes that a send error has put the QP in SQE.
    pub(super) fn begin_resume(&mut self, interface: Interface) {
        if self.state.queue(interface).health == Health::Ready {
            self.set_health(interface, Health::Resuming { doomed: false });
        }
    }

    /// Notes that the QP is in ERR, or is of no more use.
    pub(super) fn fail_qp(&mut self, interface: Interface) {
        let queue = self.state.queue_mut(interface);
        match queue.health {
            Health::Ready => self.begin_rebuild(interface),
            // The driver may be in the middle of that command, so it is seen through first.
            Health::Resuming { .. } => queue.health = Health::Resuming { doomed: true },
            _ => {}
        }
    }

    fn report_failure(&mut self, interface: Interface) {
        if !core::mem::replace(&mut self.state.queue_mut(interface).reported, true) {
            self.announce_qp_event(interface, QpEvent::Failed);
        }
    }

    fn begin_rebuild(&mut self, interface: Interface) {
        self.report_failure(interface);
        let (now, limit) = (self.state.now, self.state.config.rebuild_attempts());
        let queue = self.state.queue_mut(interface);
        if !matches!(queue.health, Health::Building(_)) {
            queue.attempts.forgive_old(now);
        }
        match queue.attempts.next(now, limit) {
            Some(start) => {
                (queue.health, queue.command) =
                    (Health::Building(Step::Reset), Patience::starting_at(start));
            }
            None => self.lose_qp(interface),
        }
    }

    fn lose_qp(&mut self, interface: Interface) {
        self.set_health(interface, Health::Lost);
        self.count(Counter::QpsLost);
        self.forget_posted(interface);
        self.announce_qp_event(interface, QpEvent::Lost);
    }

    /// Writes off all that the hardware held. No completion will come for it, or be believed.
    pub(super) fn forget_posted(&mut self, interface: Interface) {
        let queue = self.state.queue_mut(interface);
        (queue.receives_posted, queue.replenish) = (0, Patience::FRESH);
        queue.epoch = queue.epoch.wrapping_add(1);
        while let queue = self.state.queue(interface)
            && let Some(index) = queue.reposts.first().or(queue.posted.first())
        {
            self.lose_flushed(index);
        }
    }

    /// Issues the QP's commands until it is ready or must wait, or one fails.
    pub(super) fn issue_commands(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
    ) -> Result<(), DriverError> {
        let (qp, now) = (MadQp::new(self.state.config.number(), interface), self.state.now);
        while let queue = self.state.queue_mut(interface)
            && queue.command.next_try <= now
        {
            let attributes = match queue.health {
                Health::Resuming { .. } => management::SqeToRts::new().into(),
                Health::Building(step) => step.attributes(interface),
                _ => break,
            };
            match driver.modify_qp(qp, &attributes) {
                Ok(()) => self.command_done(interface),
                Err(DriverError::Again) if queue.command.try_later(now) => {}
                Err(DriverError::Again) => {
                    return Err(DriverError::Device("modify_qp did not finish in ten seconds"));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn command_done(&mut self, interface: Interface) {
        match self.state.queue(interface).health {
            Health::Resuming { doomed: true } => self.begin_rebuild(interface),
            Health::Resuming { doomed: false } => {
                self.set_health(interface, Health::Ready);
                self.count(Counter::SqeRecoveries);
                self.mark_posted(interface);
            }
            Health::Building(step) => {
                self.set_health(interface, step.after());
                if step == Step::Reset {
                    self.forget_posted(interface);
                }
                let queue = self.state.queue_mut(interface);
                if step == Step::Rts && core::mem::take(&mut queue.reported) {
                    self.count(Counter::QpRebuilds);
                    self.announce_qp_event(interface, QpEvent::Rebuilt);
                }
            }
            _ => {}
        }
    }

    /// All that is still posted stood behind the failed send, so its flush is on the way.
    fn mark_posted(&mut self, interface: Interface) {
        let mut next = self.state.queue(interface).posted.first();
        while let Some(index) = next {
            self.tables.slots[index].progress.insert(Progress::MARKED);
            next = List::<QUEUE>::after(&self.tables.slots[index]);
        }
    }

    /// Moves a QP that is not ready as far towards RTS as it can go now.
    #[cold]
    pub(super) fn recover(&mut self, driver: &mut dyn Driver, interface: Interface) {
        while let Err(error) = self.issue_commands(driver, interface) {
            self.note_driver_error(error);
            self.begin_rebuild(interface);
        }
    }

    /// Closes the port at the driver because its completions can no longer be trusted.
    #[cold]
    pub(super) fn fail_port(&mut self, driver: &mut dyn Driver, error: DriverError) {
        self.note_driver_error(error);
        driver.close_port(self.state.config.number());
        for &interface in &INTERFACES {
            if self.state.queue(interface).health != Health::Absent {
                self.report_failure(interface);
                self.set_health(interface, Health::Closed);
                self.forget_posted(interface);
            }
        }
        self.state.reopen_attempts.forgive_old(self.state.now);
        self.schedule_reopen();
    }

    fn schedule_reopen(&mut self) {
        let (now, limit) = (self.state.now, self.state.config.rebuild_attempts());
        if let Some(at) = self.state.reopen_attempts.next(now, limit) {
            self.state.device = Device::ReopenAt(at);
            return;
        }
        self.state.device = Device::Lost;
        for &interface in &INTERFACES {
            if self.state.queue(interface).health == Health::Closed {
                self.lose_qp(interface);
            }
        }
    }

    #[cold]
    pub(super) fn reopen(&mut self, driver: &mut dyn Driver) {
        let config = self.state.config;
        match driver.open_port(config.number(), config.depths()) {
            Ok(opened) => {
                self.state.adopt(opened);
                self.count(Counter::PortReopens);
            }
            Err(error) => {
                self.note_driver_error(error);
                self.schedule_reopen();
            }
        }
    }

    /// Makes one more attempt at whatever has been given up, with a fresh allowance after it.
    pub(super) fn rebuild(&mut self) {
        let restart = if self.state.device == Device::Lost {
            self.state.device = Device::ReopenAt(self.state.now);
            self.state.reopen_attempts.forgive();
            Health::Closed
        } else {
            Health::Building(Step::Reset)
        };
        for &interface in &INTERFACES {
            if self.state.queue(interface).health == Health::Lost {
                self.state.queue_mut(interface).attempts.forgive();
                self.set_health(interface, restart);
            }
        }
    }
}
