//! How a connection slows down. RoCE v2 defines the notification (annex 17.9.3); what a sender
//! does about it is policy.

use core::time::Duration;

use mad_core::Instant;

/// A receiver sends at most one notification in this time, as cards do, and a sender keeps quiet
/// for as long where it has no window to shrink.
const INTERVAL: Duration = Duration::from_micros(50);

/// The packets that may be unacknowledged. It is halved at most once a round trip, and grows by
/// one for each that passes without that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    size: u16,
    /// The packets acknowledged since it last changed.
    acknowledged: u32,
    /// Those that were in flight when it was last halved, and still are.
    before_cut: u32,
}

impl Window {
    pub(super) const OPEN: Self = Self { size: u16::MAX, acknowledged: 0, before_cut: 0 };

    pub(super) fn size(&mut self, most: u16) -> u32 {
        self.size = self.size.min(most).max(1);
        self.size.into()
    }

    pub(super) fn halve(&mut self, in_flight: u32, least: u16) {
        if self.before_cut == 0 {
            let size = (self.size / 2).max(least).min(self.size);
            *self = Self { size, acknowledged: 0, before_cut: in_flight };
        }
    }

    pub(super) fn acknowledge(&mut self, packets: u32) {
        let after_cut = packets.saturating_sub(self.before_cut);
        self.before_cut = self.before_cut.saturating_sub(packets);
        self.acknowledged = self.acknowledged.saturating_add(after_cut);
        if self.acknowledged >= self.size.into() {
            (self.size, self.acknowledged) = (self.size.saturating_add(1), 0);
        }
    }
}

/// A QP's congestion notifications, in both directions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Notifications {
    pub(super) is_owed: bool,
    next_at: Instant,
    /// Read responses and UC, which have no window, wait for this.
    pub(super) pause: Option<Instant>,
}

impl Notifications {
    pub(super) const NONE: Self = Self { is_owed: false, next_at: Instant::ZERO, pause: None };

    pub(super) fn see_mark(&mut self, now: Instant) {
        if now >= self.next_at {
            (self.is_owed, self.next_at) = (true, now + INTERVAL);
        }
    }

    pub(super) fn hear(&mut self, now: Instant) {
        // One that comes during a pause does not lengthen it, so that a flood cannot stop the QP.
        self.pause.get_or_insert(now + INTERVAL);
    }
}
