//! A connection's path: a record, what it means on the local port, and its times.

use super::PathError;
use super::exchange::Input;
use crate::driver::{Driver, PortAttributes, find_pkey, has_gid};
use crate::qp::{AckTimeout, AlternatePath};
use crate::slots::PORTS;
use crate::wire::connection::{Lap, ReqPath};
use crate::wire::{Lid, Mad, PathRecord, Selector};
use crate::{Address, LinkLayer, Route};

/// The attributes of each port to which the CM is attached, by its number.
pub(super) type Ports = [Option<PortAttributes>; PORTS];

/// Linux's stand-in for 4.096 µs times two to this power, in milliseconds. It is 4.6% short.
#[inline(never)]
pub(super) fn millis(exponent: u8) -> u32 {
    1u32.wrapping_shl(exponent.min(32).saturating_sub(8).into())
}

/// The power of two that covers a packet's way there and back, and the delay of its ACK.
pub(super) fn ack_timeout(ack_delay: u8, packet_life: u8) -> u8 {
    let round_trip = packet_life.saturating_add(1);
    let are_alike = ack_delay.abs_diff(round_trip) <= 1;
    ack_delay.max(round_trip).saturating_add(are_alike.into()).min(31)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    InfiniBand { lmc: u8 },
    Ethernet { vlan: Option<u16> },
}

#[derive(Clone, Copy)]
pub(super) struct Path {
    /// From this end. On Ethernet its LIDs are 0.
    pub record: PathRecord,
    pub port: u8,
    pub link: Link,
    pub pkey_index: u16,
    /// The ACK timeout of this end's QP. The active side knows it only from the REP on.
    pub timeout: u8,
}

impl Path {
    pub(super) const NONE: Self = Self {
        record: PathRecord::ZERO,
        port: 0,
        link: Link::InfiniBand { lmc: 0 },
        pkey_index: 0,
        timeout: 0,
    };

    /// Finds the local port and checks the record against it.
    #[inline(never)]
    pub(super) fn resolve(
        mut record: PathRecord,
        vlan: Option<u16>,
        ports: &Ports,
        driver: &mut dyn Driver,
    ) -> Result<Self, PathError> {
        let (port, attributes) = (0..u8::MAX)
            .zip(ports)
            .filter_map(|(port, attributes)| Some((port, attributes.as_ref()?)))
            .find(|(port, _)| has_gid(driver, *port, record.source_gid()))
            .ok_or(PathError::UnknownGid)?;
        let link = if attributes.link_layer() == LinkLayer::Ethernet {
            record.set_source_lid(Lid::UNASSIGNED).set_destination_lid(Lid::UNASSIGNED);
            if record.hop_limit() == 0 {
                record.set_hop_limit(PathRecord::IP_HOP_LIMIT);
            }
            Link::Ethernet { vlan }
        } else if vlan.is_some() {
            return Err(PathError::VlanOnInfiniBand);
        } else if has_lid(attributes, record.source_lid()) && record.destination_lid().is_unicast()
        {
            Link::InfiniBand { lmc: attributes.lmc() }
        } else {
            return Err(PathError::WrongLid);
        };
        let pkey_index =
            find_pkey(driver, port, record.pkey()).map_err(|_| PathError::UnknownPKey)?;
        let max_mtu = driver.verbs().map(|verbs| verbs.limits().max_mtu());
        if record.mtu().bytes().is_none() || max_mtu.is_some_and(|max| record.mtu() > max) {
            return Err(PathError::InvalidMtu);
        }
        let timeout = record.packet_life().saturating_add(1).min(31);
        Ok(Self { record, port, link, pkey_index, timeout })
    }

    /// [`Self::resolve`] for a path that is to stand beside this one.
    pub(super) fn resolve_alternate(
        &self,
        record: &PathRecord,
        ports: &Ports,
        driver: &mut dyn Driver,
    ) -> Result<Self, PathError> {
        if record.pkey().partition() != self.record.pkey().partition() {
            Err(PathError::DifferentPKey)
        } else if record.mtu() != self.record.mtu() {
            Err(PathError::DifferentMtu)
        } else {
            Self::resolve(*record, self.route().vlan(), ports, driver)
        }
    }

    pub(super) fn route(&self) -> Route {
        match self.link {
            Link::InfiniBand { lmc } => Route::along(&self.record, lmc),
            Link::Ethernet { vlan } => Route::along(&self.record, 0).with_vlan(vlan),
        }
    }

    /// The peer's CM.
    pub(super) fn address(&self) -> Address {
        Address::gsi(self.route()).with_pkey_index(self.pkey_index)
    }

    pub(super) fn for_qp(&self) -> AlternatePath {
        AlternatePath::new(self.port, self.route(), AckTimeout::new(self.timeout))
            .with_pkey_index(self.pkey_index)
    }

    pub(super) fn allow_for(&mut self, peer_ack_delay: u8) {
        self.timeout = ack_timeout(peer_ack_delay, self.record.packet_life());
    }

    /// Whether both have the same addresses and service level.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let name = |Self { record, .. }: &Self| {
            let gids = (record.source_gid(), record.destination_gid());
            (gids, record.source_lid(), record.destination_lid(), record.service_level())
        };
        name(self) == name(other)
    }

    /// Whether a message came between this path's addresses.
    pub(super) fn carried(&self, input: &Input<'_>) -> bool {
        let own = self.address();
        let is_to_own_end = match self.link {
            Link::InfiniBand { .. } => input.lid == self.record.source_lid(),
            Link::Ethernet { .. } => own.has_local_end_of(&input.source, 0),
        };
        input.port == self.port && own.is_port_of(&input.source) && is_to_own_end
    }

    /// As a REQ tells it. Linux too sends permissive LIDs for a path that leaves the subnet.
    pub(super) fn for_req(&self, own_ack_delay: u8) -> ReqPath {
        let mut path = self.on_the_wire(own_ack_delay);
        if !path.is_subnet_local() || matches!(self.link, Link::Ethernet { .. }) {
            path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
        }
        path
    }

    /// As a REQ or a LAP tells it to the peer.
    pub(super) fn on_the_wire(&self, own_ack_delay: u8) -> ReqPath {
        let record = &self.record;
        *ReqPath::default()
            .set_local_lid(record.source_lid())
            .set_remote_lid(record.destination_lid())
            .set_local_gid(record.source_gid())
            .set_remote_gid(record.destination_gid())
            .set_flow_label(record.flow_label())
            .set_rate(record.rate())
            .set_traffic_class(record.traffic_class())
            .set_hop_limit(record.hop_limit())
            .set_service_level(record.service_level())
            .set_subnet_local(record.hop_limit() <= 1)
            .set_ack_timeout(ack_timeout(own_ack_delay, record.packet_life()))
    }
}

pub(super) fn has_lid(port: &PortAttributes, lid: Lid) -> bool {
    lid.is_unicast() && (lid.get() ^ port.lid().get()).unbounded_shr(port.lmc().into()) == 0
}

/// One of a port's LIDs, by its base LID, its LMC and the path bits.
pub(super) fn lid_with(base: Lid, lmc: u8, path_bits: u16) -> Lid {
    let mask = !u16::MAX.unbounded_shl(lmc.into());
    Lid::new(base.get() & !mask | path_bits & mask)
}

/// Gives a record that has the connection's service, P_Key and MTU the way back along the peer's
/// path. Its lifetime is the one from which [`Path::resolve`] gets the peer's ACK timeout.
pub(super) fn reverse(theirs: &ReqPath, record: &mut PathRecord) {
    record
        .set_source_lid(theirs.remote_lid())
        .set_destination_lid(theirs.local_lid())
        .set_source_gid(theirs.remote_gid())
        .set_destination_gid(theirs.local_gid())
        .set_flow_label(theirs.flow_label())
        .set_traffic_class(theirs.traffic_class())
        .set_hop_limit(theirs.hop_limit())
        .set_service_level(theirs.service_level())
        .set_reversible(true)
        .set_mtu_selector(Selector::EXACTLY)
        .set_rate_selector(Selector::EXACTLY)
        .set_rate(theirs.rate())
        .set_packet_life_selector(Selector::EXACTLY)
        .set_packet_life(theirs.ack_timeout().saturating_sub(1));
}

/// A LAP has the fields of a REQ's path, in another order.
macro_rules! copy_path {
    ($to:expr, $from:expr) => {
        $to.set_local_lid($from.local_lid())
            .set_remote_lid($from.remote_lid())
            .set_local_gid($from.local_gid())
            .set_remote_gid($from.remote_gid())
            .set_flow_label($from.flow_label())
            .set_rate($from.rate())
            .set_traffic_class($from.traffic_class())
            .set_hop_limit($from.hop_limit())
            .set_service_level($from.service_level())
            .set_subnet_local($from.is_subnet_local())
            .set_ack_timeout($from.ack_timeout())
    };
}

pub(super) fn path_of_lap(lap: &Lap<&Mad>) -> ReqPath {
    *copy_path!(ReqPath::default(), lap)
}

pub(super) fn write_lap_path(lap: &mut Lap<&mut Mad>, path: &ReqPath) {
    copy_path!(lap, path);
}
