//! Where a packet goes. Addresses are plain values, so there is no handle to leak or outlive.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::wire::{Gid, Grh, Lid, PathRecord, QKey, Qpn, Rate};

/// What a global route header needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    local: Gid,
    remote: Gid,
    flow_label: u32,
    traffic_class: u8,
    hop_limit: u8,
}

impl GlobalRoute {
    /// The route from one of this port's GIDs to another port's.
    pub const fn new(local: Gid, remote: Gid) -> Self {
        Self { local, remote, flow_label: 0, traffic_class: 0, hop_limit: u8::MAX }
    }

    /// The route back to the sender of a packet that had this header.
    pub fn back_along(grh: &Grh) -> Self {
        Self::new(grh.destination(), grh.source())
            .with_flow_label(grh.flow_label())
            .with_traffic_class(grh.traffic_class())
    }

    /// This end's GID: the SGID of what is sent.
    pub const fn local(&self) -> Gid {
        self.local
    }

    /// The other end's GID: the DGID of what is sent.
    pub const fn remote(&self) -> Gid {
        self.remote
    }

    properties! {
        /// The flow label, 20 bits; 0 at first.
        flow_label, with_flow_label: u32;
        /// The traffic class; 0 at first.
        traffic_class, with_traffic_class: u8;
        /// How many routers a packet may cross; 255 at first.
        hop_limit, with_hop_limit: u8;
    }
}

/// The way to another port: what verbs calls an address vector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Route(StoredRoute);

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
struct StoredRoute {
    lid: u16,
    service_level: u8,
    path_bits: u8,
    static_rate: u8,
    is_global: u8,
    traffic_class: u8,
    hop_limit: u8,
    flow_label: u32,
    local_gid: [u8; 16],
    remote_gid: [u8; 16],
}

impl Route {
    /// The route to a LID on service level 0, from the base LID, at full rate and with no GRH.
    pub const fn to(lid: Lid) -> Self {
        Self(StoredRoute {
            lid: lid.get(),
            service_level: 0,
            path_bits: 0,
            static_rate: 0,
            is_global: 0,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
            local_gid: [0; 16],
            remote_gid: [0; 16],
        })
    }

    /// The route that a path record describes, from a port with this LMC. Packets carry a GRH if
    /// its hop limit is above 0.
    pub fn along(path: &PathRecord, lmc: u8) -> Self {
        let path_bits = path.source_lid().get() as u8 & !u8::MAX.unbounded_shl(lmc.into());
        let route = Self::to(path.destination_lid())
            .with_service_level(path.service_level())
            .with_path_bits(path_bits)
            .with_static_rate(path.rate());
        if path.hop_limit() == 0 {
            return route;
        }
        route.with_global(
            GlobalRoute::new(path.source_gid(), path.destination_gid())
                .with_flow_label(path.flow_label())
                .with_traffic_class(path.traffic_class())
                .with_hop_limit(path.hop_limit()),
        )
    }

    /// The other port's LID.
    pub const fn lid(&self) -> Lid {
        Lid::new(self.0.lid)
    }

    /// The service level.
    pub const fn service_level(&self) -> u8 {
        self.0.service_level
    }

    /// Changes the service level, of which 4 bits are kept.
    #[must_use]
    pub const fn with_service_level(mut self, service_level: u8) -> Self {
        self.0.service_level = service_level & 0xf;
        self
    }

    /// The low bits that choose among this port's LIDs when its LMC is above 0.
    pub const fn path_bits(&self) -> u8 {
        self.0.path_bits
    }

    /// Changes the path bits, of which 7 are kept.
    #[must_use]
    pub const fn with_path_bits(mut self, path_bits: u8) -> Self {
        self.0.path_bits = path_bits & 0x7f;
        self
    }

    /// The highest rate at which to send.
    pub const fn static_rate(&self) -> Rate {
        Rate::new(self.0.static_rate)
    }

    /// Changes the static rate.
    #[must_use]
    pub const fn with_static_rate(mut self, static_rate: Rate) -> Self {
        self.0.static_rate = static_rate.get();
        self
    }

    /// The global part, if packets carry a GRH.
    pub const fn global(&self) -> Option<GlobalRoute> {
        if self.0.is_global == 0 {
            return None;
        }
        Some(GlobalRoute {
            local: Gid::from_octets(self.0.local_gid),
            remote: Gid::from_octets(self.0.remote_gid),
            flow_label: self.0.flow_label,
            traffic_class: self.0.traffic_class,
            hop_limit: self.0.hop_limit,
        })
    }

    /// Makes packets carry a GRH.
    #[must_use]
    pub const fn with_global(mut self, global: GlobalRoute) -> Self {
        self.0.is_global = 1;
        self.0.local_gid = global.local.octets();
        self.0.remote_gid = global.remote.octets();
        self.0.flow_label = global.flow_label;
        self.0.traffic_class = global.traffic_class;
        self.0.hop_limit = global.hop_limit;
        self
    }
}

impl From<Lid> for Route {
    fn from(lid: Lid) -> Self {
        Self::to(lid)
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("lid", &self.lid())
            .field("service_level", &self.service_level())
            .field("path_bits", &self.path_bits())
            .field("static_rate", &self.static_rate())
            .field("global", &self.global())
            .finish()
    }
}

/// The other end of a MAD: the destination of a send, or the source of a receive.
///
/// The source of a received MAD is, unchanged, the address to which to reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(pub(crate) StoredAddress);

/// An address as the arena keeps it.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct StoredAddress {
    route: StoredRoute,
    qpn: u32,
    qkey: u32,
    pkey_index: u16,
}

impl StoredAddress {
    /// Whether both go by the same GID of this port or, with no GRH, by the same of its LIDs.
    #[inline]
    pub(crate) fn has_local_end_of(&self, other: &Self, lmc: u8) -> bool {
        let (own, other) = (&self.route, &other.route);
        match (own.is_global, other.is_global) {
            (0, 0) => (own.path_bits ^ other.path_bits).trailing_zeros() >= lmc.into(),
            (0, _) | (_, 0) => false,
            _ => own.local_gid == other.local_gid,
        }
    }
}

impl Address {
    /// The address of an SMP that is directed all the way.
    pub const DIRECTED: Self = Self::new(Route::to(Lid::PERMISSIVE), Qpn::SMI, QKey::new(0));

    /// Any queue pair, through P_Key index 0.
    pub const fn new(route: Route, qpn: Qpn, qkey: QKey) -> Self {
        Self(StoredAddress { route: route.0, qpn: qpn.get(), qkey: qkey.get(), pkey_index: 0 })
    }

    /// QP0 of the port at a [`Lid`] or [`Route`].
    pub fn smi(route: impl Into<Route>) -> Self {
        Self::new(route.into(), Qpn::SMI, QKey::new(0))
    }

    /// QP1 of the port at a [`Lid`] or [`Route`].
    pub fn gsi(route: impl Into<Route>) -> Self {
        Self::new(route.into(), Qpn::GSI, QKey::GSI)
    }

    /// The way to the other port.
    pub const fn route(&self) -> Route {
        Route(self.0.route)
    }

    /// The other port's LID.
    pub const fn lid(&self) -> Lid {
        Lid::new(self.0.route.lid)
    }

    /// The other queue pair.
    pub const fn qpn(&self) -> Qpn {
        Qpn::new(self.0.qpn)
    }

    /// The Q_Key to send. A driver passes it through [`QKey::or_own`].
    pub const fn qkey(&self) -> QKey {
        QKey::new(self.0.qkey)
    }

    /// The entry of this port's P_Key table that names the partition.
    pub const fn pkey_index(&self) -> u16 {
        self.0.pkey_index
    }

    /// Changes the P_Key index.
    #[must_use]
    pub const fn with_pkey_index(mut self, pkey_index: u16) -> Self {
        self.0.pkey_index = pkey_index;
        self
    }

    pub(crate) const fn with_lid(mut self, lid: Lid) -> Self {
        self.0.route.lid = lid.get();
        self
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Address")
            .field("route", &self.route())
            .field("qpn", &self.qpn())
            .field("qkey", &self.qkey())
            .field("pkey_index", &self.pkey_index())
            .finish()
    }
}
