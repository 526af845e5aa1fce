//! The part of a port that is not in the arena.

use super::arena::Layout;
use super::list::{List, QUEUE};
use super::queue::{Attempts, Health, Patience, Queue, Step};
use super::records::NIL;
use super::rmpp::{Cursor, Engine};
use super::{PortConfig, matching};
use crate::Instant;
use crate::directed::Station;
use crate::driver::{DriverError, Interface, OpenedPort, PortAttributes, PortEvents};
use crate::time::earliest;
use crate::wire::PortState;

pub(super) const INTERFACES: [Interface; 2] = [Interface::Smi, Interface::Gsi];

/// Whether the driver has the port open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    Open,
    ReopenAt(Instant),
    Lost,
}

pub(super) struct State {
    pub config: PortConfig,
    pub layout: Layout,
    pub opened: OpenedPort,
    pub attributes: PortAttributes,
    pub seed: u64,
    /// The latest time that the caller has given.
    pub now: Instant,
    /// That of the first timer, if there is any.
    pub first_deadline: Instant,
    /// The last poll left completions or events behind.
    pub unfinished: bool,
    pub device: Device,
    pub reopen_attempts: Attempts,
    pub last_driver_error: Option<DriverError>,
    /// Events that the agents will hear once `attributes` shows them.
    pub held_events: PortEvents,
    /// Set while `attributes` is out of date.
    pub query: Option<Patience>,
    /// In the order of `INTERFACES`.
    queues: [Queue; 2],
    pub local: List<QUEUE>,
    /// The first of them has been held back once already.
    pub local_has_waited: bool,
    pub free_slots: u32,
    /// Slots from here on have never been used, and hold whatever the storage did.
    pub slots_touched: u32,
    pub sends_in_use: u32,
    pub replies_in_use: u32,
    pub receives_reserved: u32,
    pub timers_len: u32,
    pub rmpp: Option<&'static Engine>,
    /// Incoming RMPP transfers, unfinished and finished, oldest first.
    pub reassembling: List<QUEUE>,
    pub remembered: List<QUEUE>,
    pub transfers_in_use: u32,
    pub free_blocks: u32,
    pub blocks_touched: u32,
    pub blocks_in_use: u32,
    /// The number of the latest loan of a message.
    pub loans: u32,
    pub cursor: Cursor,
    pub first_server: u32,
    pub sma: u32,
    pub pma: u32,
    pub last_agent_id: u32,
    pub registrations: u32,
}

impl State {
    /// Its QPs are closed until it [adopts](Self::adopt) them.
    pub(super) fn new(config: PortConfig, now: Instant, opened: OpenedPort) -> Self {
        // Handles and TIDs differ between ports, and between one life of a port and the next.
        let seed = matching::scramble(config.seed() ^ matching::scramble(now.as_nanos()));
        let seed = matching::scramble(seed ^ u64::from(config.number()) ^ 1 << 8);
        Self {
            config,
            layout: Layout::of(config.limits()),
            opened,
            attributes: PortAttributes::new(PortState::DOWN),
            seed,
            now,
            first_deadline: now,
            unfinished: false,
            device: Device::Open,
            reopen_attempts: Attempts::NONE,
            last_driver_error: None,
            held_events: PortEvents::new(),
            query: None,
            queues: [const { Queue::new(Health::Closed) }; 2],
            local: List::EMPTY,
            local_has_waited: false,
            free_slots: NIL,
            slots_touched: 0,
            sends_in_use: 0,
            replies_in_use: 0,
            receives_reserved: 0,
            timers_len: 0,
            rmpp: None,
            reassembling: List::EMPTY,
            remembered: List::EMPTY,
            transfers_in_use: 0,
            free_blocks: NIL,
            blocks_touched: 0,
            blocks_in_use: 0,
            loans: 0,
            cursor: Cursor::default(),
            first_server: NIL,
            sma: NIL,
            pma: NIL,
            last_agent_id: (seed >> 40) as u32,
            registrations: (seed >> 16) as u32,
        }
    }

    /// Takes over the fresh QPs that the driver has made.
    pub(super) fn adopt(&mut self, opened: OpenedPort) {
        self.opened = OpenedPort::new(opened.depths().min(self.config.depths()))
            .with_smi(opened.has_smi())
            .with_switch_ports(opened.switch_ports());
        self.device = Device::Open;
        self.query = Some(Patience::FRESH);
        let [smi, gsi] = &mut self.queues;
        gsi.health = Health::Building(Step::Init);
        smi.health = if opened.has_smi() { gsi.health } else { Health::Absent };
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "there is one for each interface")]
    pub(super) fn queue(&self, interface: Interface) -> &Queue {
        &self.queues[interface as usize]
    }

    #[inline]
    #[expect(clippy::indexing_slicing, reason = "there is one for each interface")]
    pub(super) fn queue_mut(&mut self, interface: Interface) -> &mut Queue {
        &mut self.queues[interface as usize]
    }

    pub(super) fn has_room_for_reply(&self) -> bool {
        self.replies_in_use < self.config.limits().replies
    }

    pub(super) fn station(&self) -> Station {
        self.opened.switch_ports().map_or(Station::adapter(self.config.number()), Station::switch)
    }

    /// A deep queue may fall short by a thirty-second, so that one doorbell serves many (policy).
    #[inline]
    pub(super) fn lacks_receives(&self, interface: Interface) -> bool {
        let depth = self.opened.depths().receive();
        (self.queue(interface).receives_posted as usize) < depth.wrapping_sub(depth / 32)
    }

    /// When receives are next to be posted, if too many are missing. Receiving goes on in SQE.
    #[inline]
    pub(super) fn replenish_due(&self, interface: Interface) -> Option<Instant> {
        let queue = self.queue(interface);
        let is_receiving =
            matches!(queue.health, Health::Ready | Health::Resuming { doomed: false });
        (self.lacks_receives(interface) && is_receiving).then_some(queue.replenish.next_try)
    }

    fn command_due(&self, interface: Interface) -> Option<Instant> {
        let queue = self.queue(interface);
        let has_command = match queue.health {
            // One more poll ends the patience for a send that has gone.
            Health::Ready => {
                queue.can_post(self.opened.depths().send()) || queue.command.is_running()
            }
            Health::Resuming { .. } | Health::Building(_) => true,
            Health::Lost | Health::Absent => !queue.overflow.is_empty(),
            Health::Closed => false,
        };
        has_command.then_some(queue.command.next_try)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        if self.unfinished || !self.local.is_empty() {
            return Some(self.now);
        }
        let mut deadline = match self.device {
            Device::Open => self.query.map(|query| query.next_try),
            Device::ReopenAt(at) => Some(at),
            Device::Lost => None,
        };
        deadline = earliest(deadline, (self.timers_len != 0).then_some(self.first_deadline));
        for &interface in &INTERFACES {
            deadline = earliest(deadline, self.command_due(interface));
            deadline = earliest(deadline, self.replenish_due(interface));
        }
        deadline.map(|deadline| deadline.max(self.now))
    }
}
