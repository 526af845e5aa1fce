//! Routes in the card's terms, and the packet headers that software builds for QP0 and QP1.

use mad_core::driver::Interface;
use mad_core::qp::AckTimeout;
use mad_core::wire::{Bth, Deth, Gid, Grh, Lid, Lrh, Mad, NextHeader, Opcode, PKey, QKey, Rate};
use mad_core::{Address, GlobalRoute, Route};

pub(crate) const HAS_GRH: u8 = 0x80;
pub(crate) const ICRC_LEN: usize = 4;

layout! {
    /// Where a UD send goes. From its second word on, a QP's path has the same layout.
    AddressVector[32] {
        /// The port in the top byte, over the PD or, in a path, the P_Key index.
        0x00 => PORT: u32,
        /// Only in a path, in bits 7:5.
        0x04 => RNR_RETRIES: u8,
        0x05 => GRH_AND_PATH_BITS: u8,
        0x06 => LID: u16,
        /// Only in a path, in bits 7:3.
        0x08 => ACK_TIMEOUT: u8,
        0x09 => GID_INDEX: u8,
        /// Not in a path: the message size in bits 5:4.
        0x0a => RATE: u8,
        0x0b => HOP_LIMIT: u8,
        /// The service level in bits 31:28, the traffic class in 27:20 and the flow label.
        0x0c => FLOW: u32,
        0x10 => GID: [u8; 16],
    }
}

/// A route, with what the local port adds to it.
#[derive(Clone, Copy)]
pub(crate) struct LocalRoute<'a> {
    pub route: &'a Route,
    /// The entry of the port's GUID table, if the route is global.
    pub gid_index: u8,
    /// From [`StaticRates::code`].
    pub rate: u8,
}

/// The static rates that a card has: a bit for each code.
#[derive(Clone, Copy, Default)]
pub(crate) struct StaticRates(u16);

impl StaticRates {
    const FULL: u8 = 0;
    const SLOWEST: u8 = 1;
    const FASTEST_FIRST: [(u8, Rate); 3] =
        [(2, Rate::GBPS_10), (3, Rate::GBPS_5), (Self::SLOWEST, Rate::GBPS_2_5)];

    /// Old firmware gives no mask. It has the link's own rate and the slowest, as every card does.
    pub(crate) const fn new(mask: u16) -> Self {
        Self(mask)
    }

    /// The code of the fastest rate that is no more than `wanted`, on a link of this rate.
    pub(crate) fn code(self, wanted: Rate, link: Rate) -> u8 {
        if wanted.gigabits().is_none() || wanted >= link {
            return Self::FULL;
        }
        let fits = |&(code, rate): &(u8, Rate)| {
            self.0.wrapping_shr(code.into()) & 1 != 0 && rate <= wanted
        };
        Self::FASTEST_FIRST.into_iter().find(fits).map_or(Self::SLOWEST, |(code, _)| code)
    }

    fn rate_of(code: u8) -> Rate {
        let known = Self::FASTEST_FIRST.into_iter().find(|&(known, _)| known == code);
        known.map_or(Rate::PORT, |(_, rate)| rate)
    }
}

impl AddressVector {
    /// The part that datagrams and paths share.
    pub(crate) fn along(LocalRoute { route, gid_index, rate }: LocalRoute<'_>) -> Self {
        let (mut path, mut flow) = (route.path_bits(), u32::from(route.service_level()) << 28);
        let mut vector = Self::ZERO;
        if let Some(global) = route.global() {
            path |= HAS_GRH;
            flow |= u32::from(global.traffic_class()) << 20 | global.flow_label() & 0xf_ffff;
            vector
                .set(Self::GID_INDEX, gid_index)
                .set(Self::HOP_LIMIT, global.hop_limit())
                .set(Self::GID, global.remote().octets());
        }
        *vector
            .set(Self::GRH_AND_PATH_BITS, path)
            .set(Self::LID, route.lid().get())
            .set(Self::RATE, rate)
            .set(Self::FLOW, flow)
    }

    /// The address of a datagram, on a card with this many GUIDs to a port.
    pub(crate) fn for_datagrams(local: LocalRoute<'_>, port: u8, pd: u32, guids: u8) -> Self {
        const MESSAGES_OF_2_KIB: u8 = 3 << 4;
        // Unlike a path, it counts GIDs across both ports.
        let gid_index = port.wrapping_sub(1).wrapping_mul(guids).wrapping_add(local.gid_index);
        let mut vector = Self::along(LocalRoute { gid_index, ..local });
        if local.route.global().is_none() {
            // Linux does this on every card, for an erratum of the MT25208.
            vector.set(Self::GID, 2u128.to_be_bytes());
        }
        let rate = vector.get(Self::RATE);
        *vector
            .set(Self::PORT, u32::from(port) << 24 | pd)
            .set(Self::RATE, MESSAGES_OF_2_KIB | rate)
    }

    pub(crate) fn port(&self) -> u8 {
        (self.get(Self::PORT) >> 24) as u8 & 3
    }

    pub(crate) fn pkey_index(&self) -> u16 {
        self.get(Self::PORT) as u16 & 0x7f
    }

    pub(crate) fn timeout(&self) -> AckTimeout {
        AckTimeout::new(self.get(Self::ACK_TIMEOUT) >> 3)
    }

    /// Reads a path back. `gid_at` gives the GID at an index of a port's table.
    pub(crate) fn route(&self, gid_at: &dyn Fn(u8, u8) -> Gid) -> Route {
        let (path, flow) = (self.get(Self::GRH_AND_PATH_BITS), self.get(Self::FLOW));
        let route = Route::to(Lid::new(self.get(Self::LID)))
            .with_service_level((flow >> 28) as u8)
            .with_path_bits(path)
            .with_static_rate(StaticRates::rate_of(self.get(Self::RATE) & 7));
        if path & HAS_GRH == 0 {
            return route;
        }
        let local = gid_at(self.port(), self.get(Self::GID_INDEX));
        route.with_global(
            GlobalRoute::new(local, Gid::from_octets(self.get(Self::GID)))
                .with_flow_label(flow & 0xf_ffff)
                .with_traffic_class((flow >> 20) as u8)
                .with_hop_limit(self.get(Self::HOP_LIMIT)),
        )
    }
}

/// The bytes of a MAD's packet after its routing headers.
const TRANSPORT_LEN: usize = Bth::LEN + Deth::LEN + Mad::LEN + ICRC_LEN;

/// The GRH of a MAD that goes from the route's local GID to its remote one.
pub(crate) fn grh_along(global: &GlobalRoute) -> Grh {
    global.header(TRANSPORT_LEN as u16)
}

/// All of a MAD's packet that comes before the MAD.
pub(crate) struct Headers {
    pub lrh: Lrh,
    grh: Option<Grh>,
    pub bth: Bth,
    deth: Deth,
}

impl Headers {
    pub(crate) const MAX_LEN: usize = Lrh::LEN + Grh::LEN + Bth::LEN + Deth::LEN;

    #[inline(never)]
    pub(crate) fn new(from: Interface, to: &Address, pkey: PKey, own_qkey: QKey, psn: u32) -> Self {
        let route = to.route();
        let grh = route.global().as_ref().map(grh_along);
        let (next, len) = match grh {
            Some(_) => (NextHeader::GRH, Lrh::LEN + Grh::LEN + TRANSPORT_LEN),
            None => (NextHeader::BTH, Lrh::LEN + TRANSPORT_LEN),
        };
        // The card adds the port's LID to the path bits, and takes QP1's lane from the SL.
        let source = match route.lid() {
            Lid::PERMISSIVE => Lid::PERMISSIVE,
            _ => Lid::new(route.path_bits().into()),
        };
        let (mut lrh, mut bth, mut deth) = (Lrh::default(), Bth::default(), Deth::default());
        lrh.set_virtual_lane(if from == Interface::Smi { Lrh::MANAGEMENT_LANE } else { 0 })
            .set_service_level(route.service_level())
            .set_next_header(next)
            .set_destination(route.lid())
            .set_packet_words((len / 4) as u16)
            .set_source(source);
        bth.set_opcode(Opcode::UD_SEND_ONLY)
            .set_pkey(pkey)
            .set_destination_qp(to.qpn())
            .set_psn(psn);
        deth.set_qkey(to.qkey().or_own(own_qkey)).set_source_qp(from.qpn());
        Self { lrh, grh, bth, deth }
    }

    /// Their bytes, in order.
    pub(crate) fn parts(&self) -> [&[u8]; 4] {
        let grh = self.grh.as_ref().map(Grh::as_bytes).unwrap_or_default();
        [self.lrh.as_bytes(), grh, self.bth.as_bytes(), self.deth.as_bytes()]
    }

    pub(crate) fn len(&self) -> u32 {
        (if self.grh.is_some() { Self::MAX_LEN } else { Self::MAX_LEN - Grh::LEN }) as u32
    }
}
