//! The records of nodes, and of the manager itself.

use mad_core::wire::{NodeRecord, SmInfo, Status};

use super::query::{Query, Table};
use crate::manager::directory::Directory;

/// The LID, a reserved one, NodeInfo's twelve and the description.
const NODE_COMPONENTS: [usize; 15] = [2, 2, 1, 1, 1, 1, 8, 8, 8, 2, 2, 4, 1, 3, 64];
const LID: u64 = 1;
/// The LID, a reserved one and the GUID.
const MANAGER_COMPONENTS: [usize; 3] = [2, 2, 8];

pub(super) fn find(directory: &Directory, query: &Query<'_>) -> Result<Table, Status> {
    // Any of a port's LIDs finds it, and not only the base that its record has.
    let ports = match query.has(LID) {
        true => Vec::from_iter(directory.with_lid(query.mad.attribute::<NodeRecord>().lid())),
        false => directory.ports().collect(),
    };
    let (rest, mut table) = (Query { mask: query.mask & !LID, ..*query }, Table::default());
    for record in ports.iter().map(|port| directory.node_record(port)) {
        if rest.matches(record.as_bytes(), &NODE_COMPONENTS) {
            table.push(record.as_bytes())?;
        }
    }
    Ok(table)
}

pub(super) fn find_manager(
    directory: &Directory,
    query: &Query<'_>,
    own: &SmInfo,
) -> Result<Table, Status> {
    let lid = directory.own().lids.base.get();
    let record = [&lid.to_be_bytes(), &[0; 2], own.as_bytes()].concat();
    Table::of(query.matches(&record, &MANAGER_COMPONENTS).then_some(record))
}
