//! Whether the card's interrupt reaches the host.

/// What the driver has seen of the card's interrupt since the last reset.
///
/// A machine can set up MSI-X and yet deliver none. Sleep between polls only while this is
/// [`Working`](Self::Working).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum InterruptStatus {
    /// None has come yet.
    #[default]
    Untested,
    /// One has come, and none is overdue.
    Working,
    /// The card wrote an event, and two health checks later its interrupt had not come.
    Missing,
}

/// Matches the events that the driver takes with the interrupts that they must cause.
#[derive(Clone, Copy, Default)]
pub(crate) struct InterruptWatch {
    pub status: InterruptStatus,
    is_expected: bool,
    was_expected_at_last_check: bool,
}

impl InterruptWatch {
    pub(crate) fn on_event(&mut self) {
        self.is_expected = true;
    }

    /// Says whether an event explains the interrupt.
    pub(crate) fn on_interrupt(&mut self) -> bool {
        let working = Self { status: InterruptStatus::Working, ..Self::default() };
        core::mem::replace(self, working).is_expected
    }

    pub(crate) fn on_check(&mut self) {
        if core::mem::replace(&mut self.was_expected_at_last_check, self.is_expected) {
            self.status = InterruptStatus::Missing;
        }
    }
}
