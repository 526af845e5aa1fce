//! Keeps the receive queue of one queue pair full.

use super::Counter;
use super::io::{Io, Work};
use crate::driver::{DriverError, MadQp};
use crate::retry::RetryTimer;

/// The most receives given to the driver in one call; what a small stack frame holds.
const BATCH: usize = 32;

pub(super) struct ReceiveQueue {
    depth: u32,
    missing: u32,
    /// Changes at each reset, which makes the ids of earlier receives stale.
    epoch: u32,
    pub retry: RetryTimer,
}

impl ReceiveQueue {
    pub(super) const EMPTY: Self = Self { depth: 0, missing: 0, epoch: 0, retry: RetryTimer::IDLE };

    pub(super) fn set_depth(&mut self, depth: usize) {
        (self.depth, self.missing) = (depth as u32, depth as u32);
    }

    /// Forgets all that is posted.
    pub(super) fn reset(&mut self) {
        (self.missing, self.epoch) = (self.depth, self.epoch.wrapping_add(1));
        self.retry.stop();
    }

    /// A deep queue may fall short by a thirty-second, so that one doorbell serves many (policy).
    #[inline]
    pub(super) fn is_short(&self) -> bool {
        self.missing > self.depth / 32
    }

    /// Notes a completion; `false` if it is of no receive that is posted.
    #[inline]
    pub(super) fn complete(&mut self, epoch: u32) -> bool {
        let is_posted = epoch == self.epoch && self.missing < self.depth;
        self.missing = self.missing.wrapping_add(is_posted.into());
        is_posted
    }

    /// Says whether the driver took all that was missing.
    #[inline(never)]
    pub(super) fn fill(&mut self, io: &mut Io<'_>, qp: MadQp) -> bool {
        let ids = [Work::Receive { interface: qp.interface(), epoch: self.epoch }.id(); BATCH];
        while self.missing != 0 {
            let batch = ids.get(..self.missing as usize).unwrap_or(&ids);
            match &io.driver.post_recv(qp, batch) {
                Ok(0) | Err(DriverError::Again) => return false,
                Ok(taken) => {
                    self.missing = self.missing.wrapping_sub(batch.len().min(*taken) as u32);
                }
                Err(error) => {
                    io.note(Counter::PostsRefused, error);
                    return false;
                }
            }
            self.retry.reset();
        }
        true
    }
}
