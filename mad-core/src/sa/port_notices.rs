//! A port's subscription, for the CM, to the notices of ports that come and go. It takes no slot.
//!
//! The SA keeps one record for it and for a user's subscription to the same notice, so it stays when
//! the CM has no more use for it. A subscription to any notice is another record, and each record
//! draws a report of its own, so this one is withdrawn before that is made.

use super::Query;
use crate::Instant;
use crate::retry::RetryTimer;
use crate::wire::{Gid, Mad, Method, Status, TrapNumber};

const NOTICES: [TrapNumber; 2] = [TrapNumber::PORT_IN_SERVICE, TrapNumber::PORT_OUT_OF_SERVICE];
const ALL: u8 = NOTICES.len() as u8;
/// After so many failures it waits for the port to change (policy).
const RETRIES: u8 = 30;

#[derive(Clone, Copy)]
pub(super) struct PortNotices {
    pub is_wanted: bool,
    /// How many of the notices the SA has answered for, and how many it may hold.
    granted: u8,
    pub held: u8,
    /// Whether a request is open, and if so, whether its answer still counts.
    open: Option<bool>,
    /// The slot of the port's subscription to any notice.
    pub any: Option<u32>,
    retry: RetryTimer,
    /// Ports may have come or gone. If it is only one, this has its GID.
    pub changed: Option<Option<Gid>>,
}

impl PortNotices {
    /// The context of its sends, which no slot's has.
    pub(super) const CONTEXT: u64 = u64::MAX;
    pub(super) const NEW: Self = Self {
        is_wanted: false,
        granted: 0,
        held: 0,
        open: None,
        any: None,
        retry: RetryTimer::IDLE,
        changed: None,
    };

    /// The SA may have lost it.
    pub(super) fn renew(&mut self) {
        (self.granted, self.open, self.retry) = (0, self.open.map(|_| false), RetryTimer::IDLE);
    }

    /// The port has been closed, with its open send.
    pub(super) fn detach(&mut self) {
        self.open = None;
        self.renew();
    }

    /// When its next request is to go.
    pub(super) fn due(&self) -> Option<Instant> {
        let has_work = match self.any {
            Some(_) => self.held != 0,
            None => self.is_wanted && self.granted < ALL,
        };
        (has_work && self.open.is_none()).then(|| self.retry.due())
    }

    pub(super) fn write_request(&mut self, mad: &mut Mad) {
        let subscribes = self.any.is_none();
        if subscribes {
            self.held = self.held.max(self.granted.wrapping_add(1));
        }
        let which = if subscribes { self.granted } else { self.held.wrapping_sub(1) };
        if let Some(&notice) = NOTICES.get(usize::from(which)) {
            Query::subscription(notice, subscribes).write(Method::SET, mad);
        }
        self.open = Some(true);
    }

    /// A refusal is final too, and the connections then rely on their checks.
    pub(super) fn answer(&mut self, status: Status) {
        if self.open != Some(true) || status.get() & Status::BUSY.get() != 0 {
            return;
        }
        self.open = Some(false);
        match self.any {
            Some(_) => self.held = self.held.saturating_sub(1),
            None => self.granted = self.granted.wrapping_add(1),
        }
        if self.granted == ALL {
            // A port may have come or gone before it was in force.
            self.changed = Some(None);
        }
    }

    pub(super) fn send_ended(&mut self, now: Instant) {
        if self.open.take() == Some(true) && !self.retry.back_off(now, RETRIES) {
            (self.granted, self.held) = (ALL, if self.any.is_some() { 0 } else { self.held });
        }
    }
}
