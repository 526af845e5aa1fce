//! Path records.

use mad_core::wire::{Lid, Method, PathRecord, Selector, Status};

use super::query::{MAX_TABLE_BYTES, Query, Table, is_default_partition};
use crate::manager::directory::{Directory, EndPort};

const SERVICE: u64 = 0b11;
pub(crate) const DESTINATION_GID: u64 = 1 << 2;
pub(crate) const SOURCE_GID: u64 = 1 << 3;
const DESTINATION_LID: u64 = 1 << 4;
const SOURCE_LID: u64 = 1 << 5;
const COUNT: u64 = 1 << 12;
const PKEY: u64 = 1 << 13;
const SERVICE_LEVEL: u64 = 1 << 15;
const MTU: u64 = 0b11 << 16;
const RATE: u64 = 0b11 << 18;
const PACKET_LIFE: u64 = 0b11 << 20;

pub(super) fn find(directory: &Directory, query: &Query<'_>) -> Result<Table, Status> {
    let wanted: PathRecord = query.mad.attribute();
    let ends = |by_gid: u64, gid, by_lid: u64, lid| match (query.has(by_gid), query.has(by_lid)) {
        (true, _) => Vec::from_iter(directory.with_gid(gid)),
        (false, true) => Vec::from_iter(directory.with_lid(lid)),
        (false, false) => directory.ports().collect(),
    };
    let (source, destination) = (wanted.source_lid(), wanted.destination_lid());
    let sources = ends(SOURCE_GID, wanted.source_gid(), SOURCE_LID, source);
    let destinations =
        ends(DESTINATION_GID, wanted.destination_gid(), DESTINATION_LID, destination);
    if sources.len() * destinations.len() > MAX_TABLE_BYTES / PathRecord::LEN {
        return Err(Status::SA_NO_RESOURCES);
    }
    let count = match query.mad.method() {
        Method::GET => 1,
        _ if query.has(COUNT) => wanted.path_count().into(),
        _ => usize::MAX,
    };
    let lids = |port: &EndPort, given: u64, wanted: Lid| {
        let all = port.lids.numbers().map(|number| Lid::new(number as u16));
        all.filter(|&lid| !query.has(given) || lid == wanted).collect::<Vec<_>>()
    };
    let mut table = Table::default();
    for (from, to) in sources.iter().flat_map(|from| destinations.iter().map(move |to| (from, to)))
    {
        let Some(mut path) = directory.path(from, to).and_then(|path| fit(path, &wanted, query))
        else {
            continue;
        };
        let (near, far) = (lids(from, SOURCE_LID, source), lids(to, DESTINATION_LID, destination));
        // Under an LMC, each LID of the side that has more gives one path.
        let pairs = near.iter().cycle().zip(far.iter().cycle());
        for (&near, &far) in pairs.take(near.len().max(far.len()).min(count)) {
            table.push(path.set_source_lid(near).set_destination_lid(far).as_bytes())?;
        }
    }
    Ok(table)
}

/// The path with what the query asks besides its ends; `None` if it cannot have that.
fn fit(mut path: PathRecord, wanted: &PathRecord, query: &Query<'_>) -> Option<PathRecord> {
    if query.has(PKEY) && !is_default_partition(wanted.pkey()) {
        return None;
    }
    if query.mask & SERVICE != 0 {
        path.set_service(wanted.service());
    }
    if query.has(SERVICE_LEVEL) {
        path.set_service_level(wanted.service_level());
    }
    let mtu = query.bound(MTU, wanted.mtu_selector(), wanted.mtu()).choose(path.mtu())?;
    let rate = query.bound(RATE, wanted.rate_selector(), wanted.rate()).choose(path.rate())?;
    // As under OpenSM, an exact rate must be the path's own, where an exact MTU may be less.
    if query.has(RATE) && wanted.rate_selector() == Selector::EXACTLY && rate != path.rate() {
        return None;
    }
    let life = query.bound(PACKET_LIFE, wanted.packet_life_selector(), wanted.packet_life());
    let life = life.choose(path.packet_life())?;
    Some(*path.set_mtu(mtu).set_rate(rate).set_packet_life(life))
}
