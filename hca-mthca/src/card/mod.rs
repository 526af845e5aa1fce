//! The driver proper: the platform, the state and the tables, lent together for one call.

mod command;
mod cq;
mod domain;
mod events;
mod firmware_agents;
mod health;
mod lifecycle;
mod mad_queues;
mod multicast;
mod port;
mod qp;
mod region;
mod transition;
mod translation;
mod work;

use core::ops::Range;

use mad_core::driver::DriverError;
use mad_core::verbs::DeviceLimits;
use mad_core::wire::{Guid, Mtu};

use self::port::PortRecord;
use crate::arena::{Layout, Tables};
use crate::bus::Bus;
use crate::hw::query::Limits;
use crate::hw::wqe::{DataSegment, UNIT};
use crate::hw::{PORTS, power_of_two};
use crate::interrupt::InterruptWatch;
use crate::placement::Resources;
use crate::queue::{EntryRing, Shape};
use crate::{Interrupts, Platform, Profile, Result};

/// What the driver knows apart from its tables.
pub(crate) struct State {
    profile: Profile,
    layout: Layout,
    /// Why the card is not running.
    pub fault: Option<DriverError>,
    /// The card has failed and could not be taken off the bus, so no memory is safe from it.
    is_rogue: bool,
    /// `None` while the platform's interrupts are disabled.
    pub interrupts: Option<Interrupts>,
    pub interrupt_watch: InterruptWatch,
    pub ecc_errors: u32,
    pub ignored_events: u32,
    inta_pin: u8,
    pub node_guid: Guid,
    pub firmware_version: (u16, u16, u16),
    pub is_ddr_hidden: bool,
    /// Offsets in BAR 0.
    error_buffer: Range<u32>,
    limits: Limits,
    resources: Resources,
    event_queue: EntryRing,
    /// No object before this one has an event waiting, counting the CQs and then the QPs.
    first_with_event: u32,
    /// No QP before this one has an event for the connection manager.
    first_with_connection_event: u32,
    ports: [PortRecord; PORTS as usize],
    /// The last one given out. It outlives a restart, so that old handles stay stale.
    generation: u32,
    idle_polls: u16,
}

impl State {
    pub(crate) fn new(profile: &Profile) -> Self {
        Self {
            profile: *profile,
            layout: Layout::of(profile),
            fault: None,
            is_rogue: false,
            interrupts: None,
            interrupt_watch: InterruptWatch::default(),
            ecc_errors: 0,
            ignored_events: 0,
            inta_pin: 0,
            node_guid: Guid::new(0),
            firmware_version: (0, 0, 0),
            is_ddr_hidden: false,
            error_buffer: 0..0,
            limits: Limits::default(),
            resources: Resources::default(),
            event_queue: EntryRing::default(),
            first_with_event: u32::MAX,
            first_with_connection_event: u32::MAX,
            ports: Default::default(),
            generation: 0,
            idle_polls: 0,
        }
    }

    fn next_generation(&mut self) -> u32 {
        self.generation = self.generation.wrapping_add(1).max(1);
        self.generation
    }

    pub(crate) fn device_limits(&self) -> DeviceLimits {
        let card = &self.limits;
        let room = card.wqe_len.saturating_sub(Shape::MAX_OVERHEAD);
        let segments = self.profile.max_segments().min(room / UNIT).min(card.gather_entries.into());
        DeviceLimits::new(card.ports)
            .with_max_mtu(Mtu::new(card.mtu))
            .with_max_queue_depth(card.queue_depth as usize)
            .with_max_cq_entries(card.cq_entries as usize)
            .with_max_segments(segments as usize)
            .with_max_inline(room.saturating_sub(DataSegment::INLINE_HEADER_LEN) as usize)
            .with_max_initiator_depth(card.initiator_depth)
            .with_max_responder_resources(power_of_two(self.resources.log_responder_resources) as u8)
            .with_pkey_table_len(card.pkeys.into())
            .with_ack_delay(card.ack_delay)
            .with_atomics(card.has_atomics)
            .with_path_migration(card.has_path_migration)
    }
}

pub(crate) struct Card<'a> {
    bus: Bus<'a>,
    state: &'a mut State,
    tables: Tables<'a>,
}

impl<'a> Card<'a> {
    /// `None` if the storage is too short.
    pub(crate) fn new(
        platform: &'a mut dyn Platform,
        storage: &'a mut [u8],
        state: &'a mut State,
    ) -> Option<Self> {
        let (pages, tables) = state.layout.cut(storage)?;
        let doorbells = state.resources.doorbells();
        Some(Self { bus: Bus { platform, pages, doorbells }, state, tables })
    }
}

/// `Ok` if the caller has kept a rule, and otherwise the statement of what is wrong.
fn require(is_kept: bool, otherwise: &'static str) -> Result {
    if is_kept { Ok(()) } else { Err(DriverError::Invalid(otherwise)) }
}

/// Posts requests until one is refused. That is an error only if it is the first.
fn post_each<T>(requests: &[T], mut post: impl FnMut(&T) -> Result) -> Result<usize> {
    for (taken, request) in requests.iter().enumerate() {
        if let Err(error) = post(request) {
            return if taken == 0 { Err(error) } else { Ok(taken) };
        }
    }
    Ok(requests.len())
}
