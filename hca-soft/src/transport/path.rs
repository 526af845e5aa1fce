//! A connected QP's two paths, and the MigReq bit that joins its migration state to its peer's.
//!
//! A QP sets the bit while it is MIGRATED. So a packet without it says that the peer has an
//! alternate path, and one with it tells an ARMED QP that the peer has moved there.

use mad_core::qp::MigrationState;
use mad_core::verbs::QpStatus;
use mad_core::{LinkLayer, Route};

use super::Arrival;
use super::arrival::path_mask;

fn has_gids_of(arrival: &Arrival<'_>, route: &Route) -> bool {
    match (arrival.grh, route.global()) {
        (Some(grh), Some(it)) => grh.destination() == it.local() && grh.source() == it.remote(),
        (grh, global) => grh.is_none() && global.is_none(),
    }
}

/// Whether a packet is from the far end of the current path.
pub(super) fn is_on_current(status: &QpStatus, arrival: &Arrival<'_>) -> bool {
    let route = status.route();
    arrival.port == status.port()
        && match route.link_layer() {
            LinkLayer::Ethernet => has_gids_of(arrival, &route),
            _ => arrival.source.source_lid() == route.lid(),
        }
}

/// The alternate path's P_Key index, if a packet has come by that path in every respect.
pub(super) fn is_on_alternate(status: &QpStatus, arrival: &Arrival<'_>) -> Option<u16> {
    let path = status.alternate_path()?;
    let route = path.route();
    let is_on = arrival.port == path.port()
        && arrival.source.source_lid() == route.lid()
        && arrival.source.path_bits() == route.path_bits() & path_mask(arrival.lmc)
        && has_gids_of(arrival, &route);
    is_on.then_some(path.pkey_index())
}

/// The status with the alternate path as the current one.
pub(super) fn migrated(status: &QpStatus) -> Option<QpStatus> {
    let path = status.alternate_path()?;
    let moved = status.with_port(path.port()).with_route(path.route());
    let moved = moved.with_pkey_index(path.pkey_index()).with_timeout(path.timeout());
    Some(moved.with_alternate_path(None).with_migration_state(MigrationState::Migrated))
}
