//! Brings QP0 or QP1 to RTS, and back there after a failure.
//!
//! After a send error the QP is resumed from SQE, and the sends behind the failed one are posted
//! again. No agent but the sender hears of it. A QP that cannot be resumed, or is in ERR, is rebuilt
//! through RESET.

use super::Counter;
use super::agent::QpEvents;
use super::counters::Counts;
use super::io::Io;
use super::receive_queue::ReceiveQueue;
use super::send_queue::{NotPosted, SendQueue};
use super::slot::{Phase, Progress, Slots};
use crate::driver::{Completion, CompletionStatus, Driver, DriverError, MadQp, QueueDepths};
use crate::qp::{Psn, QpAttributes, ToReset, management};
use crate::retry::RetryTimer;
use crate::time::Earliest;
use crate::{Instant, QpEvent, SendFailure};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    /// In RTS.
    Ready,
    /// In SQE, on its way back to RTS.
    Resuming,
    /// The same, but a worse failure has come. The driver may be in the middle of the command, so
    /// that is seen through before the rebuild.
    ResumingToRebuild,
    /// On its way to RTS, with this as the next state to enter.
    ToReset,
    ToInit,
    ToRtr,
    ToRts,
    /// It went with the port, which is to be opened again.
    Closed,
    Lost,
    /// The port has no such QP.
    Absent,
}

#[repr(C)] // The small fields first, where the instructions that reach them are shortest.
pub(super) struct QueuePair {
    name: MadQp,
    rebuild_limit: u8,
    status: Status,
    /// If not, it is ready or absent, and a poll has only sends to post.
    pub needs_care: bool,
    /// No completion will come for what is posted or flushed, or be believed.
    is_written_off: bool,
    /// Whether the agents have heard that it failed, and so are to hear when it works.
    is_reported: bool,
    pub events: QpEvents,
    pub sends: SendQueue,
    receives: ReceiveQueue,
    /// For `modify_qp` while it is not ready, and for `post_send` while it is.
    command: RetryTimer,
    rebuilds: RetryTimer,
}

impl QueuePair {
    pub(super) const fn closed(name: MadQp, rebuild_limit: u8) -> Self {
        Self {
            sends: SendQueue::EMPTY,
            receives: ReceiveQueue::EMPTY,
            command: RetryTimer::IDLE,
            rebuilds: RetryTimer::IDLE,
            name,
            rebuild_limit,
            status: Status::Closed,
            needs_care: true,
            is_written_off: false,
            is_reported: false,
            events: QpEvents::NONE,
        }
    }

    #[inline(never)]
    fn enter(&mut self, status: Status) {
        (self.status, self.needs_care) = (status, true);
        self.command.stop();
    }

    /// Takes over the fresh QP that the driver has made, if it has.
    pub(super) fn open(&mut self, depths: Option<QueueDepths>) {
        let Some(depths) = depths else { return self.enter(Status::Absent) };
        self.sends.set_depth(depths.send());
        self.receives.set_depth(depths.receive());
        self.enter(Status::ToInit);
    }

    /// Notes that the driver's port has been closed.
    pub(super) fn close(&mut self) {
        if self.status != Status::Absent {
            self.report_failure();
            self.enter(Status::Closed);
            self.write_off();
        }
    }

    /// Notes that the driver's port will not be opened again.
    pub(super) fn stay_closed(&mut self, counts: &mut Counts) {
        if self.status == Status::Closed {
            self.give_up(counts);
        }
    }

    /// Makes one more attempt if it has been given up, with a fresh allowance after that.
    pub(super) fn revive(&mut self, is_port_open: bool) {
        if self.status == Status::Lost {
            self.rebuilds.reset();
            self.enter(if is_port_open { Status::ToReset } else { Status::Closed });
        }
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.status == Status::Ready
    }

    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        matches!(self.status, Status::Lost | Status::Absent)
    }

    /// Notes that the QP is in ERR, or is of no more use.
    pub(super) fn fail(&mut self, counts: &mut Counts, now: Instant) {
        match self.status {
            Status::Ready => self.begin_rebuild(counts, now),
            Status::Resuming => self.status = Status::ResumingToRebuild,
            _ => {}
        }
    }

    fn report_failure(&mut self) {
        if !core::mem::replace(&mut self.is_reported, true) {
            self.events.raise(QpEvent::Failed);
        }
    }

    fn begin_rebuild(&mut self, counts: &mut Counts, now: Instant) {
        self.report_failure();
        if matches!(self.status, Status::Ready | Status::Resuming | Status::ResumingToRebuild) {
            self.rebuilds.forget_old(now);
        }
        if !self.rebuilds.back_off(now, self.rebuild_limit) {
            return self.give_up(counts);
        }
        self.enter(Status::ToReset);
        self.command = RetryTimer::due_at(self.rebuilds.due());
    }

    fn give_up(&mut self, counts: &mut Counts) {
        self.enter(Status::Lost);
        counts.bump(Counter::QpsLost);
        self.write_off();
        self.events.raise(QpEvent::Lost);
    }

    pub(super) fn write_off(&mut self) {
        self.receives.reset();
        self.is_written_off = true;
    }

    /// A send that the hardware has lost, taken out of the queue. Ask until there is none, after
    /// anything that can fail the QP.
    pub(super) fn take_lost(&mut self, slots: &mut Slots, counts: &mut Counts) -> Option<u32> {
        let lost = self.sends.any_transmitted(slots).filter(|_| self.is_written_off);
        self.is_written_off = lost.is_some();
        self.sends.remove(slots, lost?);
        counts.bump(Counter::FlushedLost);
        lost
    }

    /// Moves a QP that is not ready as far towards RTS as it can go now.
    #[cold]
    pub(super) fn recover(&mut self, io: &mut Io<'_>, slots: &mut Slots) {
        while !self.issue_commands(io, slots) {
            self.begin_rebuild(io.counts, io.now);
        }
    }

    fn next_command(&self) -> Option<QpAttributes> {
        let qkey = self.name.interface().qkey();
        Some(match self.status {
            Status::Resuming | Status::ResumingToRebuild => management::SqeToRts::new().into(),
            Status::ToReset => ToReset::new().into(),
            Status::ToInit => management::ResetToInit::new(0, qkey).into(),
            Status::ToRtr => management::InitToRtr::new().into(),
            Status::ToRts => management::RtrToRts::new(Psn::new(0)).into(),
            _ => return None,
        })
    }

    /// Issues commands until the QP is ready or must wait; `false` if one fails.
    pub(super) fn issue_commands(&mut self, io: &mut Io<'_>, slots: &mut Slots) -> bool {
        const STUCK: DriverError = DriverError::Device("modify_qp did not finish in ten seconds");
        while self.command.due() <= io.now
            && let Some(attributes) = &self.next_command()
        {
            match &io.driver.modify_qp(self.name, attributes) {
                Ok(()) => self.advance(io, slots),
                Err(DriverError::Again) if self.command.again(io.now) => {}
                Err(error) => {
                    let is_stuck = matches!(error, DriverError::Again);
                    io.note(Counter::DriverErrors, if is_stuck { &STUCK } else { error });
                    return false;
                }
            }
        }
        true
    }

    fn advance(&mut self, io: &mut Io<'_>, slots: &mut Slots) {
        let next = match self.status {
            Status::ResumingToRebuild => return self.begin_rebuild(io.counts, io.now),
            Status::Resuming => {
                io.counts.bump(Counter::SqeRecoveries);
                self.sends.expect_flushes(slots);
                Status::Ready
            }
            Status::ToReset => {
                self.write_off();
                Status::ToInit
            }
            Status::ToInit => Status::ToRtr,
            Status::ToRtr => Status::ToRts,
            _ => {
                if core::mem::take(&mut self.is_reported) {
                    io.counts.bump(Counter::QpRebuilds);
                    self.events.raise(QpEvent::Rebuilt);
                }
                Status::Ready
            }
        };
        self.enter(next);
    }

    /// Whether too many receives are missing. Receiving goes on in SQE.
    fn lacks_receives(&self) -> bool {
        self.receives.is_short() && matches!(self.status, Status::Ready | Status::Resuming)
    }

    /// Posts receives, if that is due.
    pub(super) fn replenish(&mut self, io: &mut Io<'_>) {
        if !self.lacks_receives() || self.receives.retry.due() > io.now {
            return;
        }
        if !self.receives.fill(io, self.name) && !self.receives.retry.again(io.now) {
            self.fail(io.counts, io.now);
        }
    }

    /// Notes the completion of a receive; `false` if it is a stray one.
    #[inline]
    pub(super) fn complete_receive(&mut self, epoch: u32, is_success: bool) -> bool {
        let is_posted = self.receives.complete(epoch);
        if self.receives.is_short() {
            self.needs_care = true;
        }
        if is_posted && is_success {
            self.rebuilds.reset();
        }
        is_posted
    }

    /// Detaches a posted send that has left.
    #[inline]
    pub(super) fn complete_send(&mut self, slots: &mut Slots, counts: &mut Counts, index: u32) {
        self.sends.remove(slots, index);
        counts.bump(Counter::Transmitted);
        self.rebuilds.reset();
    }

    /// Detaches a posted send that has not left and says why, unless it is to be posted again.
    #[cold]
    pub(super) fn fail_send(
        &mut self,
        slots: &mut Slots,
        counts: &mut Counts,
        index: u32,
        completion: &Completion,
    ) -> Option<SendFailure> {
        let (progress, status) = (slots.get(index)?.progress, completion.status());
        let mut failure = SendFailure::Flushed;
        if status != CompletionStatus::FLUSHED {
            counts.bump(Counter::SendErrors);
            if self.is_ready() {
                self.enter(Status::Resuming);
            }
            failure = SendFailure::Hardware { status, vendor_code: completion.vendor_code() };
        } else if !progress.contains(Progress::SETTLED) {
            // A flush is reposted if a recovery expects it, or is about to. It never starts one.
            let is_expected = progress.contains(Progress::REPOST) || completion.is_displaced();
            if matches!(self.status, Status::Resuming | Status::ResumingToRebuild)
                || self.is_ready() && is_expected
            {
                self.sends.repost(slots, index);
                return None;
            }
            counts.bump(Counter::FlushedLost);
        }
        self.sends.remove(slots, index);
        Some(failure)
    }

    #[inline]
    pub(super) fn may_post(&self, now: Instant) -> bool {
        self.is_ready() && self.sends.has_room() && self.command.due() <= now
    }

    /// Posts one batch of at most `most` sends, and says how many the driver took.
    #[inline]
    pub(super) fn post(
        &mut self,
        driver: &mut dyn Driver,
        (slots, counts): (&mut Slots, &mut Counts),
        most: usize,
        last_error: &mut Option<DriverError>,
    ) -> Result<usize, NotPosted> {
        let taken = self.sends.post(driver, self.name, (slots, counts), most, last_error)?;
        self.command.reset();
        Ok(taken)
    }

    /// Deals with a send that could not be posted, with the driver's answer if it was asked. Gives
    /// the send, detached, if it has failed by that. The QP may have failed instead.
    pub(super) fn take_refusal(
        &mut self,
        io: &mut Io<'_>,
        slots: &mut Slots,
        answer: Option<NotPosted>,
    ) -> Option<(u32, SendFailure)> {
        const STUCK: DriverError = DriverError::Device("the send queue takes no more work");
        self.needs_care |= answer.is_some();
        let mut failure = match answer {
            None if self.is_lost() => SendFailure::QpLost,
            Some(NotPosted::Refused) => {
                self.command.reset();
                io.counts.bump(Counter::PostsRefused);
                SendFailure::Refused
            }
            Some(NotPosted::Busy) if !self.command.again(io.now) => {
                io.note(Counter::DriverErrors, &STUCK);
                self.fail(io.counts, io.now);
                return None;
            }
            _ => return None,
        };
        let index = self.sends.next()?;
        // A flushed send that cannot be posted again is reported as flushed.
        if slots.get(index)?.phase == Phase::Flushed {
            io.counts.bump(Counter::FlushedLost);
            failure = SendFailure::Flushed;
        }
        self.sends.remove(slots, index);
        Some((index, failure))
    }

    /// Ends a poll's recovery and replenishing.
    pub(super) fn end_care(&mut self) {
        if self.is_ready() && self.sends.next().is_none() {
            // What the driver was too busy for may have been cancelled since.
            self.command.stop();
        }
        self.needs_care = match self.is_ready() {
            true => self.receives.is_short() || self.command.has_failed(),
            false => !self.is_lost(),
        };
    }

    pub(super) fn add_deadlines(&self, to: &mut Earliest) {
        let has_sends = self.sends.next().is_some();
        let has_command = match self.status {
            // If the send that the driver was too busy for has gone, one more poll notes that.
            Status::Ready => has_sends && self.sends.has_room() || self.command.has_failed(),
            Status::Lost | Status::Absent => has_sends,
            Status::Closed => false,
            _ => true,
        };
        to.add_if(has_command, self.command.due());
        to.add_if(self.lacks_receives(), self.receives.retry.due());
    }
}
