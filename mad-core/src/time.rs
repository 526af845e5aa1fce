//! Time as the caller tells it. Nothing in this crate reads a clock.

use core::ops::{Add, AddAssign};
use core::time::Duration;

/// A point on the caller's monotonic clock, in nanoseconds from any origin. Sums saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    /// The origin.
    pub const ZERO: Self = Self(0);

    /// The instant this many nanoseconds after the origin.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// The nanoseconds since the origin.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time since `earlier`; zero if that is later.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) const fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        self.plus_nanos(nanos(duration))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = self.plus_nanos(nanos(duration));
    }
}

/// [`Duration::as_nanos`] without its 128-bit arithmetic.
pub(crate) const fn nanos(duration: Duration) -> u64 {
    const SECOND: u64 = 1_000_000_000;
    if duration.as_secs() >= u64::MAX / SECOND {
        return u64::MAX;
    }
    duration.as_secs().wrapping_mul(SECOND).wrapping_add(duration.subsec_nanos() as u64)
}

/// The soonest of several deadlines.
pub(crate) struct Earliest(pub Option<Instant>);

impl Earliest {
    #[inline]
    pub(crate) fn add_if(&mut self, applies: bool, deadline: Instant) {
        if applies {
            self.add(deadline);
        }
    }

    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn add(&mut self, deadline: Instant) {
        self.0 = Some(self.0.map_or(deadline, |other| other.min(deadline)));
    }
}

/// The sooner of two deadlines, either of which may be absent.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
