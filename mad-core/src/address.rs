//! Where a packet goes. Addresses are plain values, so there is no handle to leak or outlive.

use crate::wire::{Gid, Grh, Lid, PathRecord, QKey, Qpn, Rate};

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Ports have LIDs, which a subnet manager gives them.
    #[default]
    InfiniBand,
    /// RoCE: ports have IP addresses as their GIDs, and no LID, QP0, subnet manager or SA.
    Ethernet,
}

properties! {
    /// What a global route header needs, or on Ethernet an IP header.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct GlobalRoute {
        /// This end's GID: the SGID of what is sent.
        local: Gid;
        /// The other end's GID: the DGID of what is sent.
        remote: Gid;
        /// The flow label, 20 bits; 0 at first.
        flow_label, with_flow_label: u32;
        /// The traffic class; 0 at first.
        traffic_class, with_traffic_class: u8;
        /// How many routers a packet may cross; 255 at first.
        hop_limit, with_hop_limit: u8;
    }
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

    /// The GRH of a packet on this route that has so many bytes from its BTH through its ICRC.
    #[inline]
    pub fn header(&self, payload_len: u16) -> Grh {
        *Grh::default()
            .set_version(Grh::VERSION)
            .set_traffic_class(self.traffic_class)
            .set_flow_label(self.flow_label)
            .set_payload_len(payload_len)
            .set_next_header(Grh::NEXT_HEADER_BTH)
            .set_hop_limit(self.hop_limit)
            .set_source(self.local)
            .set_destination(self.remote)
    }
}

record! {
    /// The way to another port. On InfiniBand it is [a LID](Self::to), and may have a global part.
    /// On Ethernet it is [a global part](Self::ethernet), and may have a VLAN.
    #[doc(alias("AV", "AH", "address vector", "rdma_ah_attr"))]
    #[derive(PartialEq, Eq)]
    pub struct Route {
        lid: u16,
        vlan: u16,
        service_level: u8,
        path_bits: u8,
        static_rate: u8,
        is_global: u8,
        is_ethernet: u8,
        traffic_class: u8,
        hop_limit: u8,
        flow_label: u32,
        local_gid: [u8; 16],
        remote_gid: [u8; 16],
    }
}

/// Marks a VLAN id as present, as 0 is a real one.
const HAS_VLAN: u16 = 0x8000;

impl Route {
    /// The route to a LID on service level 0, from the base LID, at full rate and with no GRH.
    pub const fn to(lid: Lid) -> Self {
        Self {
            lid: lid.get(),
            vlan: 0,
            service_level: 0,
            path_bits: 0,
            static_rate: 0,
            is_global: 0,
            is_ethernet: 0,
            traffic_class: 0,
            hop_limit: 0,
            flow_label: 0,
            local_gid: [0; 16],
            remote_gid: [0; 16],
        }
    }

    /// The route between two IP addresses, with no VLAN tag. The driver finds the MAC address.
    pub const fn ethernet(global: GlobalRoute) -> Self {
        Self { is_ethernet: 1, ..Self::to(Lid::UNASSIGNED) }.with_global(global)
    }

    /// The link layer that it is for.
    pub const fn link_layer(&self) -> LinkLayer {
        if self.is_ethernet == 0 { LinkLayer::InfiniBand } else { LinkLayer::Ethernet }
    }

    /// The VLAN, if frames are tagged. Their priority is the service level.
    pub const fn vlan(&self) -> Option<u16> {
        if self.vlan == 0 { None } else { Some(self.vlan & !HAS_VLAN) }
    }

    /// Changes the VLAN, of which 12 bits are kept. A route on InfiniBand has none.
    #[must_use]
    pub const fn with_vlan(mut self, vlan: Option<u16>) -> Self {
        self.vlan = match vlan {
            Some(id) if self.is_ethernet != 0 => id & 0xfff | HAS_VLAN,
            _ => 0,
        };
        self
    }

    /// The route that a path record describes, from a port with this LMC. Packets carry a GRH if
    /// its hop limit is above 0. A record with GIDs and no LIDs is a path on Ethernet.
    pub fn along(path: &PathRecord, lmc: u8) -> Self {
        let global = GlobalRoute::new(path.source_gid(), path.destination_gid())
            .with_flow_label(path.flow_label())
            .with_traffic_class(path.traffic_class())
            .with_hop_limit(path.hop_limit());
        let path_bits = path.source_lid().get() as u8 & !u8::MAX.unbounded_shl(lmc.into());
        let local = Self::to(path.destination_lid()).with_path_bits(path_bits);
        let route = match (path.source_lid(), path.destination_lid(), path.hop_limit()) {
            (_, _, 0) => local,
            (Lid::UNASSIGNED, Lid::UNASSIGNED, _) => Self::ethernet(global),
            _ => local.with_global(global),
        };
        route.with_service_level(path.service_level()).with_static_rate(path.rate())
    }

    /// The other port's LID; 0 on Ethernet.
    pub const fn lid(&self) -> Lid {
        Lid::new(self.lid)
    }

    /// The service level.
    pub const fn service_level(&self) -> u8 {
        self.service_level
    }

    setters! {
        /// Changes the service level, of which 4 bits are kept.
        with_service_level(service_level: u8) => service_level = service_level & 0xf;
        /// Changes the path bits, of which 7 are kept.
        with_path_bits(path_bits: u8) => path_bits = path_bits & 0x7f;
        /// Changes the static rate.
        with_static_rate(static_rate: Rate) => static_rate = static_rate.get();
    }

    /// The low bits that choose among this port's LIDs when its LMC is above 0.
    pub const fn path_bits(&self) -> u8 {
        self.path_bits
    }

    /// The highest rate at which to send.
    pub const fn static_rate(&self) -> Rate {
        Rate::new(self.static_rate)
    }

    /// The global part, if packets carry a GRH.
    pub const fn global(&self) -> Option<GlobalRoute> {
        if self.is_global == 0 {
            return None;
        }
        Some(GlobalRoute {
            local: Gid::from_octets(self.local_gid),
            remote: Gid::from_octets(self.remote_gid),
            flow_label: self.flow_label,
            traffic_class: self.traffic_class,
            hop_limit: self.hop_limit,
        })
    }

    /// Makes packets carry a GRH.
    #[must_use]
    pub const fn with_global(mut self, global: GlobalRoute) -> Self {
        self.set_global(&global);
        self
    }

    pub(crate) const fn set_global(&mut self, global: &GlobalRoute) {
        self.is_global = 1;
        self.local_gid = global.local.octets();
        self.remote_gid = global.remote.octets();
        self.flow_label = global.flow_label;
        self.traffic_class = global.traffic_class;
        self.hop_limit = global.hop_limit;
    }

    pub(crate) const fn set_ethernet(&mut self, vlan: Option<u16>) {
        (self.is_ethernet, self.lid, self.path_bits) = (1, 0, 0);
        self.vlan = self.with_vlan(vlan).vlan;
    }
}

impl From<Lid> for Route {
    fn from(lid: Lid) -> Self {
        Self::to(lid)
    }
}

debug_with! {
    Route, |it| lid: it.lid(), vlan: it.vlan(), service_level: it.service_level(),
    path_bits: it.path_bits(), static_rate: it.static_rate(), global: it.global()
}

record! {
    /// The other end of a MAD: the destination of a send, or the source of a receive.
    ///
    /// The source of a received MAD is, unchanged, the address to which to reply.
    #[derive(PartialEq, Eq)]
    pub struct Address {
        route: Route,
        qpn: u32,
        qkey: u32,
        pkey_index: u16,
    }
}

impl Address {
    /// The address of an SMP that is directed all the way.
    pub const DIRECTED: Self = Self::new(Route::to(Lid::PERMISSIVE), Qpn::SMI, QKey::new(0));

    /// Any queue pair, through P_Key index 0.
    pub const fn new(route: Route, qpn: Qpn, qkey: QKey) -> Self {
        Self { route, qpn: qpn.get(), qkey: qkey.get(), pkey_index: 0 }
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
        self.route
    }

    /// The other port's LID.
    pub const fn lid(&self) -> Lid {
        Lid::new(self.route.lid)
    }

    /// The other queue pair.
    pub const fn qpn(&self) -> Qpn {
        Qpn::new(self.qpn)
    }

    /// The Q_Key to send. A driver passes it through [`QKey::or_own`].
    pub const fn qkey(&self) -> QKey {
        QKey::new(self.qkey)
    }

    /// The entry of this port's P_Key table that names the partition.
    pub const fn pkey_index(&self) -> u16 {
        self.pkey_index
    }

    setters! {
        /// Changes the P_Key index.
        with_pkey_index(pkey_index: u16) => pkey_index = pkey_index;
    }

    pub(crate) fn route_mut(&mut self) -> &mut Route {
        &mut self.route
    }

    pub(crate) fn set_lid(&mut self, lid: Lid) {
        self.route.lid = lid.get();
    }

    #[inline]
    pub(crate) fn has_grh(&self) -> bool {
        self.route.is_global != 0
    }

    #[inline]
    pub(crate) fn link_layer(&self) -> LinkLayer {
        self.route.link_layer()
    }

    /// Whether both name the same port: by its LID, or on Ethernet by its IP address.
    pub(crate) fn is_port_of(&self, other: &Self) -> bool {
        let (own, other) = (&self.route, &other.route);
        own.lid == other.lid && (own.is_ethernet == 0 || own.remote_gid == other.remote_gid)
    }

    /// Whether both go by the same GID of this port or, with no GRH, by the same of its LIDs.
    #[inline]
    pub(crate) fn has_local_end_of(&self, other: &Self, lmc: u8) -> bool {
        let (own, other) = (&self.route, &other.route);
        match (own.is_global, other.is_global) {
            (0, 0) if own.path_bits == other.path_bits => true,
            (0, 0) => (own.path_bits ^ other.path_bits).trailing_zeros() >= lmc.into(),
            (0, _) | (_, 0) => false,
            _ => u128::from_ne_bytes(own.local_gid) == u128::from_ne_bytes(other.local_gid),
        }
    }
}

debug_with! {
    Address, |it| route: it.route(), qpn: it.qpn(), qkey: it.qkey(), pkey_index: it.pkey_index()
}
