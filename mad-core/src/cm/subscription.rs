//! A port's subscription to the SA's notices of ports that come and go. The SA client owns the
//! Report method, so it is that which answers them and passes them on.
//!
//! It is never withdrawn: the SA keeps one record for it and for a user's like it.

use crate::Instant;
use crate::retry::RetryTimer;
use crate::sa::Query;
use crate::wire::{Mad, Method, Status, TrapNumber};

const NOTICES: &[TrapNumber] = &[TrapNumber::PORT_IN_SERVICE, TrapNumber::PORT_OUT_OF_SERVICE];
/// After so many failures it waits for the port to change (policy).
const RETRIES: u8 = 30;

#[derive(Clone, Copy)]
pub(super) struct Subscription {
    /// Those that the SA has yet to be asked for.
    missing: &'static [TrapNumber],
    /// Whether a request is open, and if so, whether its answer still counts.
    open: Option<bool>,
    retry: RetryTimer,
}

impl Subscription {
    /// The context of its sends, which no path query has.
    pub(super) const CONTEXT: u64 = u64::MAX;
    pub(super) const NEW: Self = Self { missing: NOTICES, open: None, retry: RetryTimer::IDLE };

    /// The SA may have lost it.
    pub(super) fn renew(&mut self) {
        *self = Self { open: self.open.map(|_| false), ..Self::NEW };
    }

    /// There is no SA to ask.
    pub(super) fn suspend(&mut self) {
        self.missing = &[];
    }

    /// When its next request is to go.
    pub(super) fn due(&self) -> Option<Instant> {
        (self.open.is_none() && !self.missing.is_empty()).then(|| self.retry.due())
    }

    pub(super) fn write_request(&self, mad: &mut Mad) {
        if let Some(&notice) = self.missing.first() {
            Query::subscribing(notice).write(Method::SET, mad);
        }
    }

    pub(super) fn sent(&mut self) {
        self.open = Some(true);
    }

    /// Says whether that was the last request. A refusal is final too, and the connections then rely
    /// on their checks.
    pub(super) fn answer(&mut self, status: Status) -> bool {
        let is_final = self.open == Some(true) && status.get() & Status::BUSY.get() == 0;
        if is_final {
            (self.missing, self.open) = (self.missing.get(1..).unwrap_or_default(), Some(false));
        }
        is_final && self.missing.is_empty()
    }

    pub(super) fn send_ended(&mut self, now: Instant) {
        if self.open.take() == Some(true) && !self.retry.back_off(now, RETRIES) {
            self.suspend();
        }
    }
}
