//! Service records and their leases.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mad_core::Instant;
use mad_core::wire::{Gid, PKey, ServiceId, ServiceRecord, Status};

use super::query::{MAX_RECORDS, Query, Table, is_default_partition};
use crate::manager::directory::Directory;

const ID_AND_GID: u64 = 0b11;
const PKEY: u64 = 1 << 2;
const LEASE: u64 = 1 << 4;
const FOR_EVER: u32 = u32::MAX;
#[rustfmt::skip]
const COMPONENTS: [usize; 37] = [
    // The id, the GID, the P_Key, a reserved one, the lease, the key and the name.
    8, 16, 2, 2, 4, 16, 64,
    1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 4, 4, 4, 4, 8, 8,
];

type Name = (ServiceId, Gid, PKey);

/// As under OpenSM, a record outlasts its port: only its lease or a Delete ends it.
#[derive(Default)]
pub(super) struct Services {
    /// With the end of each lease.
    records: BTreeMap<Name, (ServiceRecord, Option<Instant>)>,
    lease_ends: BTreeSet<(Instant, Name)>,
}

impl Services {
    /// The services whose leases have not ended.
    pub(super) fn at(&mut self, now: Instant) -> &mut Self {
        while let Some(&(_, name)) = self.lease_ends.first().filter(|(end, _)| *end <= now) {
            self.remove(name);
        }
        self
    }

    fn remove(&mut self, name: Name) -> Option<ServiceRecord> {
        let (record, end) = self.records.remove(&name)?;
        if let Some(end) = end {
            self.lease_ends.remove(&(end, name));
        }
        Some(record)
    }

    pub(super) fn find(&self, query: &Query<'_>) -> Result<Table, Status> {
        let records = self.records.values().map(|&(record, _)| record);
        answer(query, records.filter(|record| query.matches(record.as_bytes(), &COMPONENTS)))
    }

    pub(super) fn register(
        &mut self,
        now: Instant,
        directory: &Directory,
        query: &Query<'_>,
    ) -> Result<Table, Status> {
        let (name, record) = given(query)?;
        if directory.with_gid(record.gid()).is_none() {
            return Err(Status::SA_INVALID_REQUEST);
        }
        if self.records.len() == MAX_RECORDS && !self.records.contains_key(&name) {
            return Err(Status::SA_NO_RESOURCES);
        }
        let lease = Some(record.lease()).filter(|&seconds| seconds != FOR_EVER);
        let end = lease.map(|seconds| now + Duration::from_secs(seconds.into()));
        self.remove(name);
        self.lease_ends.extend(end.map(|end| (end, name)));
        self.records.insert(name, (record, end));
        answer(query, [record])
    }

    pub(super) fn delete(&mut self, query: &Query<'_>) -> Result<Table, Status> {
        answer(query, self.remove(given(query)?.0))
    }
}

/// The record of a Set or a Delete with its defaults, and the three fields that name it.
fn given(query: &Query<'_>) -> Result<(Name, ServiceRecord), Status> {
    let mut record: ServiceRecord = query.mad.attribute();
    if !query.has(PKEY) {
        record.set_pkey(PKey::DEFAULT);
    }
    if !query.has(LEASE) {
        record.set_lease(FOR_EVER);
    }
    let is_valid = query.has(ID_AND_GID) && is_default_partition(record.pkey());
    let name = (record.service(), record.gid(), record.pkey());
    is_valid.then_some((name, record)).ok_or(Status::SA_INVALID_REQUEST)
}

fn answer(
    query: &Query<'_>,
    records: impl IntoIterator<Item = ServiceRecord>,
) -> Result<Table, Status> {
    let mut table = Table::default();
    for mut record in records {
        if !query.is_trusted {
            record.key_mut().fill(0);
        }
        table.push(record.as_bytes())?;
    }
    Ok(table)
}
