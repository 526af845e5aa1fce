//! Ties a fabric's virtual time to the wall clock.

use std::time::{Duration, Instant};

use hca_sim::Fabric;

/// An event due this soon is a packet in flight and not a timer, so it is run without sleeping.
const IN_FLIGHT: Duration = Duration::from_micros(20);
/// The most events that the fabric runs before the clients are served again (policy).
pub(super) const EVENT_BUDGET: usize = 1024;

pub(super) struct Clock {
    /// A moment on both clocks.
    origin: (Instant, mad_core::Instant),
}

impl Clock {
    pub(super) fn start(fabric: &Fabric) -> Self {
        Self { origin: (Instant::now(), fabric.now()) }
    }

    fn now(&self) -> mad_core::Instant {
        self.origin.1 + self.origin.0.elapsed()
    }

    /// Brings the fabric up to the present, or as near as [`EVENT_BUDGET`] events take it.
    pub(super) fn advance(&mut self, fabric: &mut Fabric) {
        let present = self.now();
        let mut steps = 0..EVENT_BUDGET;
        let is_caught_up = |fabric: &Fabric| {
            fabric.next_deadline().is_none_or(|next| next > present.max(fabric.now() + IN_FLIGHT))
        };
        fabric.run_until(Duration::MAX, |fabric| is_caught_up(fabric) || steps.next().is_none());
        if is_caught_up(fabric) {
            return fabric.run_for(present.since(fabric.now()));
        }
        // The simulation has fallen behind. Catching up in a jump would time out requests that
        // their receivers have only just got, so the lost time is dropped.
        *self = Self::start(fabric);
    }

    /// How long the server may sleep; `None` for ever.
    pub(super) fn idle_time(&self, fabric: &Fabric) -> Option<Duration> {
        let next = fabric.next_deadline()?;
        Some(if next <= fabric.now() + IN_FLIGHT { Duration::ZERO } else { next.since(self.now()) })
    }
}
