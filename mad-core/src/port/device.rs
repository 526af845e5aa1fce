//! The port at the driver: whether it is open there, and its attributes.

use super::io::Io;
use super::{Counter, PortConfig};
use crate::Instant;
use crate::directed::{self, Hop, RouteError, Station};
use crate::driver::{Driver, DriverError, OpenedPort, PortAttributes, PortEvent, PortEvents};
use crate::retry::RetryTimer;
use crate::time::Earliest;
use crate::wire::Mad;
use crate::wire::PortState;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Open,
    /// Its completion queue has failed, and it is to be opened again.
    Closed,
    Lost,
}

#[repr(C)] // The small fields first, where the instructions that reach them are shortest.
pub(super) struct Device {
    status: Status,
    is_stale: bool,
    /// The agents hear of these once `attributes` shows them.
    held_events: PortEvents,
    /// The last poll left completions or events behind.
    pub has_more: bool,
    pub opened: OpenedPort,
    pub attributes: PortAttributes,
    pub config: PortConfig,
    reopens: RetryTimer,
    /// For `query_port`, while `attributes` is out of date.
    query: RetryTimer,
}

impl Device {
    /// It is closed.
    pub(super) fn new(config: PortConfig) -> Self {
        Self {
            config,
            opened: OpenedPort::new(config.depths()),
            attributes: PortAttributes::new(PortState::DOWN),
            status: Status::Closed,
            reopens: RetryTimer::IDLE,
            query: RetryTimer::IDLE,
            is_stale: true,
            held_events: PortEvents::new(),
            has_more: false,
        }
    }

    pub(super) fn close(&mut self, driver: &mut dyn Driver) {
        if self.status == Status::Open {
            driver.close_port(self.number());
        }
    }

    #[inline]
    pub(super) fn status(&self) -> Status {
        self.status
    }

    #[inline]
    pub(super) fn number(&self) -> u8 {
        self.config.number()
    }

    pub(super) fn station(&self) -> Station {
        self.opened.switch_ports().map_or(Station::adapter(self.number()), Station::switch)
    }

    /// Moves a directed SMP's hop pointer for its departure, and gives its next hop.
    pub(super) fn depart(&self, mad: &mut Mad) -> Result<Option<Hop>, RouteError> {
        let smp = mad.directed_mut().filter(|_| !self.opened.has_routing());
        smp.map_or(Ok(None), |mut smp| directed::depart(&mut smp, self.station()))
    }

    /// Notes that it has done useful work.
    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.reopens.reset();
    }

    /// Closes it, because its completions can no longer be trusted.
    pub(super) fn fail(&mut self, io: &mut Io<'_>, error: &DriverError) {
        io.driver.close_port(self.number());
        self.reopens.forget_old(io.now);
        self.plan_reopening(io, error);
    }

    fn plan_reopening(&mut self, io: &mut Io<'_>, error: &DriverError) {
        io.note(Counter::DriverErrors, error);
        let may_try = self.reopens.back_off(io.now, self.config.rebuild_attempts());
        self.status = if may_try { Status::Closed } else { Status::Lost };
    }

    /// Opens it if that is due, and says whether it tried.
    pub(super) fn reopen(&mut self, io: &mut Io<'_>) -> bool {
        if self.status != Status::Closed || self.reopens.due() > io.now {
            return false;
        }
        let depths = self.config.depths();
        match &io.driver.open_port(self.number(), depths) {
            Ok(opened) => {
                (self.opened, self.status) = (opened.limited_to(depths), Status::Open);
                self.attributes = self.attributes.with_link_layer(opened.link_layer());
                self.is_stale = true;
                self.query.stop();
                io.counts.bump(Counter::PortReopens);
            }
            Err(error) => self.plan_reopening(io, error),
        }
        true
    }

    /// Makes one more attempt if it has been given up, with a fresh allowance after that.
    pub(super) fn revive(&mut self) {
        if self.status == Status::Lost {
            self.status = Status::Closed;
            self.reopens.stop();
        }
    }

    /// Whether it is open, and its attributes are fresh.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.status == Status::Open && !self.is_stale
    }

    pub(super) fn hold(&mut self, event: PortEvent) {
        self.held_events.raise(event);
        self.is_stale = true;
    }

    #[inline]
    pub(super) fn is_query_due(&self, now: Instant) -> bool {
        self.is_stale && self.query.due() <= now
    }

    /// Reads the attributes, and gives the events that may now be told.
    pub(super) fn refresh(&mut self, io: &mut Io<'_>) -> PortEvents {
        match &io.driver.query_port(self.number()) {
            Ok(attributes) => {
                self.attributes = attributes.with_link_layer(self.opened.link_layer());
            }
            Err(error) => {
                if !matches!(error, DriverError::Again) {
                    io.note(Counter::DriverErrors, error);
                }
                // In the end, stale attributes are better than agents that never hear.
                if self.query.again(io.now) {
                    return PortEvents::new();
                }
            }
        }
        self.is_stale = false;
        self.query.stop();
        core::mem::take(&mut self.held_events)
    }

    pub(super) fn add_deadlines(&self, to: &mut Earliest) {
        to.add_if(self.has_more, Instant::ZERO);
        to.add_if(self.status == Status::Open && self.is_stale, self.query.due());
        to.add_if(self.status == Status::Closed, self.reopens.due());
    }
}
