//! Paces and bounds the repetition of something that has failed.

use crate::Instant;

/// How soon a call that answered "again" is repeated, and for how long (policy).
pub(crate) const INTERVAL_NANOS: u64 = 1_000_000;
const LIMIT_NANOS: u64 = 10_000_000_000;
/// How long after one failure the next counts as unrelated (policy).
const UNRELATED_NANOS: u64 = 60_000_000_000;
/// How often a back-off doubles (policy).
const MAX_DOUBLINGS: u8 = 10;

#[derive(Clone, Copy)]
pub(crate) struct RetryTimer {
    due: Instant,
    /// The first "again", or the latest back-off.
    since: Instant,
    failures: u8,
}

impl RetryTimer {
    pub(crate) const IDLE: Self = Self::due_at(Instant::ZERO);

    pub(crate) const fn due_at(due: Instant) -> Self {
        Self { due, since: Instant::ZERO, failures: 0 }
    }

    /// When to try next.
    #[inline]
    pub(crate) fn due(&self) -> Instant {
        self.due
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.failures != 0
    }

    /// Notes a success, and is due at once.
    #[inline]
    pub(crate) fn stop(&mut self) {
        (self.due, self.failures) = (Instant::ZERO, 0);
    }

    /// Notes a success.
    #[inline]
    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }

    /// Notes a failure that is to be retried at a steady pace; `false` if those have gone on for too
    /// long.
    pub(crate) fn again(&mut self, now: Instant) -> bool {
        if !self.has_failed() {
            (self.since, self.failures) = (now, 1);
        }
        self.due = now.plus_nanos(INTERVAL_NANOS);
        now < self.since.plus_nanos(LIMIT_NANOS)
    }

    /// Notes a failure that is to be retried at once, and then after pauses that double; `false` if
    /// `limit` retries have been made.
    pub(crate) fn back_off(&mut self, now: Instant, limit: u8) -> bool {
        let made = self.failures;
        let pause = made.checked_sub(1).map(|n| (INTERVAL_NANOS as u32) << n.min(MAX_DOUBLINGS));
        self.due = now.plus_nanos(pause.unwrap_or(0).into());
        (self.since, self.failures) = (now, made.saturating_add(1));
        made < limit
    }

    /// Forgets back-offs that were long ago. Only for something that has worked since.
    pub(crate) fn forget_old(&mut self, now: Instant) {
        if now >= self.since.plus_nanos(UNRELATED_NANOS) {
            self.reset();
        }
    }
}
