//! The address of a peer, which an address vector and a QP's paths hold in nearly one layout.

use mad_core::wire::{Gid, Guid, Lid, Rate};
use mad_core::{GlobalRoute, Route};

use super::bytes::{bit, bits, put_word, word};
use crate::device::chip::{Chip, GUID_TABLE_LEN};

pub(super) const PATH_LEN: usize = 32;

pub(super) fn port(path: &[u8]) -> u8 {
    bits(word(path, 0), 25, 24) as u8
}

/// The route from `port`, which the chip must have.
pub(super) fn route(path: &[u8], chip: &Chip, port: u8) -> Route {
    let [local, limits, flow] = [4, 8, 12].map(|at| word(path, at));
    let route = Route::to(Lid::new(local as u16))
        .with_path_bits(bits(local, 22, 16) as u8)
        .with_static_rate(if bits(limits, 10, 8) == 0 { Rate::PORT } else { Rate::GBPS_2_5 })
        .with_service_level(bits(flow, 31, 28) as u8);
    if !bit(local, 23) {
        return route;
    }
    // An address vector counts on through both ports' tables; a QP's path does not.
    let source = chip.gid(port, bits(limits, 21, 16) as u8 % GUID_TABLE_LEN);
    let source = source.unwrap_or(Gid::new(chip.port(port).info.gid_prefix(), Guid::new(0)));
    let destination = Gid::from_octets(std::array::from_fn(|index| path[16 + index]));
    route.with_global(
        GlobalRoute::new(source, destination)
            .with_hop_limit(limits as u8)
            .with_traffic_class(bits(flow, 27, 20) as u8)
            .with_flow_label(bits(flow, 19, 0)),
    )
}

/// Writes what [`route`] reads.
pub(super) fn put_route(path: &mut [u8], chip: &Chip, port: u8, route: &Route) {
    let mut local = u32::from(route.path_bits()) << 16 | u32::from(route.lid().get());
    let mut limits = u32::from(route.static_rate() != Rate::PORT) << 8;
    let mut flow = u32::from(route.service_level()) << 28;
    if let Some(global) = route.global() {
        let gid_index = chip.gid_index(port, global.local()).unwrap_or(0);
        local |= 1 << 23;
        limits |= u32::from(gid_index) << 16 | u32::from(global.hop_limit());
        flow |= u32::from(global.traffic_class()) << 20 | global.flow_label();
        path[16..PATH_LEN].copy_from_slice(&global.remote().octets());
    }
    for (at, value) in [(4, local), (8, limits), (12, flow)] {
        put_word(path, at, value);
    }
}
