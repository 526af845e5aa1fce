//! A node below its queue pairs: ports, links, tables and counters. Hosts and switches all have
//! one, whichever device stands on it.

mod agents;
mod counters;
mod link;
mod management;
mod rate;
mod raw;
mod restore;
mod switch;
mod traps;

use std::collections::BTreeMap;
use std::fmt;

use mad_core::Instant;
use mad_core::driver::{InvalidField, PortCounter, PortEvents};
use mad_core::wire::{
    Capabilities, Capabilities2, Gid, Guid, Mtu, NodeDescription, NodeInfo, NodeType, Notice,
    PhysicalState, PortInfo, PortState, SwitchInfo,
};
use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use self::counters::Counters;
pub(crate) use self::counters::{Direction, Flow, Loss, Volume};
pub(crate) use self::link::{Arrival, Exit, Forwarding, LinkChange};
use self::management::Table;
pub(crate) use self::rate::{active_rate, supported_rate};
use self::raw::Raw;
use crate::fault::{Fault, Faults, Site};
use crate::packet::Packet;
use crate::topology::{self, LinkRate, LinkSpeed, LinkWidth, PortId};

pub(crate) const PKEY_TABLE_LEN: u16 = 64;
pub(crate) const GUID_TABLE_LEN: u8 = 32;
const LINEAR_CAPACITY: u16 = 0xc000;
const MULTICAST_CAPACITY: u16 = 1024;
/// The entries in the P_Key table of a switch's external port.
const ENFORCEMENT_CAPACITY: u16 = 32;
/// The highest that PortInfo can state, until a subnet manager sets its own.
const ERROR_THRESHOLD: u8 = 15;
const HAS_PORT_INFO_EXTENDED: Capabilities2 = Capabilities2::from_bits_retain(1 << 1);
/// What a port with no cable shows.
const IDLE_RATE: LinkRate = LinkRate::new(LinkWidth::X4, LinkSpeed::Sdr);

/// The part of a node that its cables plug into. A [`Device`](crate::Device) is built on one, and
/// sends, receives and sees its links through it.
pub struct Chip {
    /// Without PortGUID and LocalPortNum.
    pub(crate) node: NodeInfo,
    pub(crate) description: NodeDescription,
    /// From port 0 on a switch, and from port 1 elsewhere.
    ports: Box<[ChipPort]>,
    first_port: u8,
    switch: Option<SwitchInfo>,
    linear_forwarding: Vec<u8>,
    /// The blocks of the other tables that have been written.
    blocks: BTreeMap<Table, [u8; 64]>,
    notices: Vec<(u8, Notice)>,
    pub(crate) faults: Faults,
    /// The packets that the fabric is to put on cables.
    pub(crate) outbox: Vec<(Exit, Packet)>,
    /// What the fabric is to do to both ends of a link.
    pub(crate) link_changes: Vec<(u8, LinkChange)>,
    /// If it passes packets as they are, and leaves the link layer to the device.
    pub(crate) raw: Option<Box<Raw>>,
}

impl fmt::Debug for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chip").field("description", &self.description).finish_non_exhaustive()
    }
}

pub(crate) struct ChipPort {
    pub(crate) info: PortInfo,
    pub(crate) guid: Guid,
    pub(crate) events: PortEvents,
    /// The one event that leaves no trace in the registers.
    pub(crate) reregistrations: u8,
    pub(crate) refused_field: Option<InvalidField>,
    pub(crate) counters: Counters,
    /// The widest width and the fastest speed that it has.
    pub(crate) supported: LinkRate,
    /// PortInfo has the masks of the other speeds.
    enables_fdr10: bool,
    /// What it last trained to.
    pub(crate) rate: LinkRate,
    pub(crate) peer: Option<PortId>,
    pub(crate) is_plugged: bool,
    /// Whether the device lets the link train. Some do not until their driver says so.
    pub(crate) is_powered: bool,
    /// Whether bits can cross now. The logical state can be Down a moment before this is false.
    pub(crate) has_link: bool,
    /// Changes when the link goes down, so that packets on the cable are lost.
    pub(crate) link_epoch: u32,
    /// When the last packet will have left.
    pub(crate) busy_until: Instant,
    /// When the last packet that is in the schedule for this port will have come.
    pub(crate) expects_until: Instant,
    random: SplitMix64,
}

impl ChipPort {
    pub(crate) fn count(&mut self, counter: PortCounter, amount: u64) {
        self.counters.add(counter.into(), amount);
    }

    pub(crate) fn random(&mut self) -> u64 {
        self.random.next_u64()
    }
}

impl Chip {
    /// The node as it is after power-on: links trained, no subnet manager yet. It keeps the LIDs
    /// of the topology, as a running cluster does when its subnet manager restarts.
    pub(crate) fn new(source: &topology::Node, seed: u64) -> Self {
        let is_switch = source.kind() == NodeType::SWITCH;
        let mut node = NodeInfo::default();
        node.set_base_version(1)
            .set_class_version(1)
            .set_node_type(source.kind())
            .set_port_count(source.port_count())
            .set_system_image_guid(source.system_guid())
            .set_node_guid(source.guid())
            .set_partition_capacity(PKEY_TABLE_LEN)
            .set_device_id(source.device_id())
            .set_vendor_id(source.vendor_id());

        let numbers = u8::from(!is_switch)..=source.port_count();
        let sources = numbers.filter_map(|number| Some((number, source.port(number)?)));
        let mut ports =
            Vec::with_capacity(usize::from(source.port_count()) + usize::from(is_switch));
        ports.extend(sources.clone().map(|(number, port)| {
            let mut port_seed = SplitMix64::seed_from_u64(seed);
            let port_seed =
                port_seed.next_u64() ^ source.guid().get().rotate_left(8) ^ u64::from(number);
            ChipPort {
                info: initial_port_info(source, number, port),
                guid: port.guid(),
                events: PortEvents::new(),
                reregistrations: 0,
                refused_field: None,
                counters: Counters::default(),
                supported: IDLE_RATE,
                enables_fdr10: true,
                rate: port.rate().unwrap_or(IDLE_RATE),
                peer: port.peer(),
                is_plugged: port.peer().is_some(),
                is_powered: true,
                has_link: port.peer().is_some(),
                link_epoch: 0,
                busy_until: Instant::ZERO,
                expects_until: Instant::ZERO,
                random: SplitMix64::seed_from_u64(port_seed),
            }
        }));

        let switch = is_switch.then(|| {
            *SwitchInfo::default()
                .set_linear_capacity(LINEAR_CAPACITY)
                .set_multicast_capacity(MULTICAST_CAPACITY)
                .set_partition_enforcement_capacity(ENFORCEMENT_CAPACITY)
                .set_can_enforce_inbound(true)
                .set_can_enforce_outbound(true)
                .set_port_state_change(true)
                .set_enhanced_port0(source.enhanced_port0())
        });
        let mut chip = Self {
            node,
            description: *source.description(),
            ports: ports.into(),
            first_port: u8::from(!is_switch),
            switch,
            linear_forwarding: Vec::new(),
            blocks: BTreeMap::new(),
            notices: Vec::new(),
            faults: Faults::default(),
            outbox: Vec::with_capacity(1),
            link_changes: Vec::new(),
            raw: None,
        };
        sources.for_each(|(number, port)| chip.support(number, port.rate().unwrap_or(IDLE_RATE)));
        chip
    }

    pub(crate) fn is_switch(&self) -> bool {
        self.first_port == 0
    }

    /// The ports that have a LID and queue pairs.
    pub(crate) fn end_ports(&self) -> std::ops::RangeInclusive<u8> {
        if self.is_switch() { 0..=0 } else { 1..=self.node.port_count() }
    }

    pub(crate) fn has_port(&self, number: u8) -> bool {
        usize::from(number.wrapping_sub(self.first_port)) < self.ports.len()
    }

    /// A port that [`Self::has_port`].
    pub(crate) fn port(&self, number: u8) -> &ChipPort {
        &self.ports[usize::from(number.wrapping_sub(self.first_port))]
    }

    pub(crate) fn port_mut(&mut self, number: u8) -> &mut ChipPort {
        let index = usize::from(number.wrapping_sub(self.first_port));
        &mut self.ports[index]
    }

    /// Whether it has an event or a notice that software has not taken.
    pub(crate) fn has_pending_events(&self) -> bool {
        let end_ports = if self.is_switch() { &self.ports[..1] } else { &self.ports };
        !self.notices.is_empty() || end_ports.iter().any(|port| !port.events.is_empty())
    }

    /// The injected fault, if any, that hits this port's packet or operation.
    #[inline(always)]
    pub(crate) fn strike(
        &mut self,
        port: u8,
        site: Site,
        packet: Option<&mut Packet>,
    ) -> Option<Fault> {
        if self.faults.is_empty() {
            return None;
        }
        let index = usize::from(port.wrapping_sub(self.first_port));
        self.faults.strike(port, site, packet, &mut self.ports[index].random)
    }
}

fn initial_port_info(node: &topology::Node, number: u8, port: &topology::NodePort) -> PortInfo {
    let is_switch = node.kind() == NodeType::SWITCH;
    let mut info = PortInfo::default();
    // The MTU and the lanes start at their best, as OpenSM resets a link on which it changes them.
    info.set_link_down_default_state(PhysicalState::POLLING)
        .set_mtu_capability(Mtu::BYTES_4096)
        .set_neighbor_mtu(Mtu::BYTES_4096)
        .set_vl_capability(port.vl_capability())
        .set_operational_vls(port.vl_capability())
        .set_physical_error_threshold(ERROR_THRESHOLD)
        .set_overrun_error_threshold(ERROR_THRESHOLD)
        .set_vl_arbitration_high_capacity(8)
        .set_vl_arbitration_low_capacity(8);
    rate::set_active(port.rate().unwrap_or(IDLE_RATE), &mut info);

    let (state, physical_state) = match number {
        // A base port 0 has no state machine, and always passes traffic.
        0 if !node.enhanced_port0() => (PortState::ACTIVE, PhysicalState::LINK_UP),
        _ if number == 0 || port.peer().is_some() => {
            (PortState::INITIALIZE, PhysicalState::LINK_UP)
        }
        _ => (PortState::DOWN, PhysicalState::POLLING),
    };
    info.set_state(state).set_physical_state(physical_state);

    if number == 0 || !is_switch {
        let of_kind = match is_switch {
            true => Capabilities::MULTICAST_TOP,
            false => Capabilities::CLIENT_REREGISTRATION | Capabilities::CAPABILITY_NOTICE,
        };
        let common = Capabilities::TRAP
            | Capabilities::SL_MAPPING
            | Capabilities::SYSTEM_IMAGE_GUID
            | Capabilities::CAPABILITIES2;
        info.set_capabilities(common | of_kind)
            .set_capabilities2(HAS_PORT_INFO_EXTENDED)
            .set_gid_prefix(Gid::DEFAULT_PREFIX)
            .set_guid_capacity(GUID_TABLE_LEN)
            .set_response_time(16);
        if port.lid().is_unicast() {
            info.set_lid(port.lid()).set_lmc(port.lmc());
        }
    }
    info
}
