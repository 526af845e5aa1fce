//! Decides which segment goes next, and how long to wait for an ACK.
//!
//! An ACK that moves forward, but neither to the last segment sent nor to a new window, shows a gap:
//! the segment after it goes again at once. When no ACK comes, only the last acknowledged segment
//! is repeated. Every receiver answers that with where it stands, and sending resumes from there.
//! So a peer that is merely slow gets one packet for each timeout, and never a second window.

use crate::Instant;
use crate::stored::Stored;
use crate::wire::RmppStatus;

/// The wait for an ACK before a round trip has been measured, and its bounds after (policy).
const FIRST_WAIT_NANOS: u32 = 16_000_000;
const LEAST_WAIT_NANOS: u32 = 1_000_000;
const LONGEST_WAIT_NANOS: u32 = 1_000_000_000;

stored_enum! {
    pub(in crate::port) enum Phase {
        #[default]
        Sending,
        /// The next ACK measures the round trip.
        Waiting,
        /// The next ACK says where to resume. It may answer an earlier segment, so measures nothing.
        TimedOut,
    }
}

record! {
    pub(in crate::port) struct Sender {
        pub segments: u32,
        pub acknowledged: u32,
        /// The last segment that may be sent.
        window: u32,
        sent: u32,
        /// The segment to send again before any other; 0 for none.
        repeat: u32,
        wait: u32,
        waiting_since: u64,
        /// The waits that have run out since the last progress.
        silence: u64,
        phase: Stored<Phase>,
    }
}

impl Sender {
    pub(super) fn new(segments: u32, window: u32) -> Self {
        Self { segments, window, wait: FIRST_WAIT_NANOS, ..zerocopy::FromZeros::new_zeroed() }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.acknowledged == self.segments
    }

    /// The segment to send now, if the window allows one.
    pub(super) fn next_segment(&mut self) -> Option<u32> {
        let repeat = self.repeat;
        self.repeat = 0;
        if repeat == 0 {
            self.sent =
                self.sent.checked_add(1).filter(|&it| it <= self.window.min(self.segments))?;
        }
        if self.phase == Phase::Waiting {
            self.phase = Phase::Sending.into();
        }
        Some(if repeat == 0 { self.sent } else { repeat })
    }

    /// How long to wait now, if the peer may be silent for `limit` in all.
    pub(super) fn start_wait(&mut self, now: Instant, limit: u64) -> u64 {
        if self.phase != Phase::TimedOut {
            (self.phase, self.waiting_since) = (Phase::Waiting.into(), now.as_nanos());
        }
        u64::from(self.wait).min(limit.saturating_sub(self.silence))
    }

    /// Notes that the wait has run out; `false` if the peer has been silent for `limit`.
    pub(super) fn time_out(&mut self, limit: u64) -> bool {
        self.silence = self.silence.saturating_add(self.wait.into());
        self.wait = self.wait.saturating_mul(2).min(LONGEST_WAIT_NANOS);
        (self.repeat, self.phase) = (self.acknowledged.max(1), Phase::TimedOut.into());
        self.silence < limit
    }

    /// Takes an ACK, and says whether it has changed anything. One that has not must not restart
    /// the wait, or a peer could hold the sender for ever.
    pub(super) fn take_ack(
        &mut self,
        now: Instant,
        segment: u32,
        window: u32,
    ) -> Result<bool, RmppStatus> {
        if segment > self.segments.min(self.window) {
            return Err(RmppStatus::SEGMENT_TOO_BIG);
        }
        if segment < self.acknowledged || window < self.window {
            return Ok(false);
        }
        let (has_progressed, has_opened) = (segment > self.acknowledged, window > self.window);
        (self.acknowledged, self.window) = (segment, window);
        if has_progressed {
            (self.silence, self.repeat) = (0, 0);
            if self.phase == Phase::Waiting {
                let round_trip = now.as_nanos().saturating_sub(self.waiting_since);
                let wait = u32::try_from(round_trip).unwrap_or(u32::MAX).saturating_mul(4);
                self.wait = wait.clamp(LEAST_WAIT_NANOS, LONGEST_WAIT_NANOS);
            }
        }
        let is_resumed = self.phase == Phase::TimedOut;
        if is_resumed {
            self.phase = Phase::Sending.into();
        }
        if is_resumed || segment >= self.sent {
            self.sent = segment;
        } else if has_progressed && !has_opened {
            self.repeat = segment.wrapping_add(1);
        }
        Ok(has_progressed || self.sent < window.min(self.segments))
    }
}
