//! The subnet administrator: it answers queries for paths and nodes, in the default partition, and
//! takes subscriptions.

use mad_core::wire::{
    Attribute, AttributeId, Class, Lid, Mad, Method, Mtu, NodeRecord, PKey, PathRecord, Selector,
    Status,
};
use mad_core::{AgentId, Error, Event, Port, Received, Registration};

use super::directory::{Directory, EndPort};
use super::notices::Notices;
use crate::arena::Arena;

/// The longest answer, which bounds the work that one query can cause (policy).
const MAX_TABLE_BYTES: usize = 64 << 20;

/// Bits of a path record's component mask.
pub(crate) mod path {
    pub(super) const SERVICE: u64 = 0b11;
    pub(crate) const DESTINATION_GID: u64 = 1 << 2;
    pub(crate) const SOURCE_GID: u64 = 1 << 3;
    pub(super) const DESTINATION_LID: u64 = 1 << 4;
    pub(super) const SOURCE_LID: u64 = 1 << 5;
    pub(super) const COUNT: u64 = 1 << 12;
    pub(super) const PKEY: u64 = 1 << 13;
    pub(super) const SERVICE_LEVEL: u64 = 1 << 15;
    pub(super) const MTU: u64 = 0b11 << 16;
    /// The rate, the lifetime and the preference, by which it does not choose.
    pub(super) const UNSUPPORTED: u64 = u64::MAX << 18;
}

/// The bytes of a node record that each bit of its mask names, after the LID's and a reserved one.
const NODE_COMPONENTS: [std::ops::Range<usize>; 13] = [
    4..5,
    5..6,
    6..7,
    7..8,
    8..16,
    16..24,
    24..32,
    32..34,
    34..36,
    36..40,
    40..41,
    41..44,
    44..108,
];

pub(super) struct Administrator {
    pub(super) agent: AgentId,
    pub(super) directory: Option<Directory>,
    notices: Notices,
}

impl Administrator {
    pub(super) fn new(port: &mut Port<Arena>) -> Result<Self, Error> {
        let registration = Registration::gsi()
            .class(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION)
            .methods([Method::GET, Method::SET, Method::GET_TABLE, Method::DELETE])
            .rmpp(Mad::RMPP_VERSION)
            .receive_quota(64);
        Ok(Self {
            agent: port.register(registration)?,
            directory: None,
            notices: Notices::default(),
        })
    }

    /// Answers from what a sweep has found, and reports what that changes.
    pub(super) fn publish(&mut self, directory: Directory, port: &mut Port<Arena>) {
        if let Some(old) = &self.directory {
            self.notices.compare(old, &directory);
        }
        self.directory = Some(directory);
        self.notices.send(port, self.agent);
    }

    pub(super) fn poll(&mut self, port: &mut Port<Arena>) -> usize {
        let mut work = 0;
        while let Some(event) = port.next_event(self.agent) {
            match event {
                // A query that cannot be answered now is sent again.
                Event::Received(query) if query.request().is_none() => {
                    _ = self.answer(port, &query);
                }
                Event::SendDone(done) if done.context() != 0 => self.notices.report_ended(),
                _ => {}
            }
            work += 1;
        }
        work + self.notices.send(port, self.agent)
    }

    fn answer(&mut self, port: &mut Port<Arena>, query: &Received) -> Result<(), Error> {
        let mad = query.mad();
        if (mad.method(), mad.attribute_id()) == (Method::SET, AttributeId::INFORM_INFO) {
            let status = self.directory.as_ref().map_or(Status::BUSY, |directory| {
                self.notices.set(directory, query.source().lid(), &mad.attribute())
            });
            return port.send(self.agent, &mad.response(status), query.source()).map(drop);
        }
        let mask = mad.sa().map_or(0, |header| header.component_mask());
        let found = match (&self.directory, mad.attribute_id()) {
            _ if matches!(mad.method(), Method::SET | Method::DELETE) => {
                Err(Status::UNSUPPORTED_ATTRIBUTE)
            }
            (None, _) => Err(Status::BUSY),
            (Some(directory), AttributeId::PATH_RECORD) => {
                paths(directory, &mad.attribute(), mask, mad.method())
            }
            (Some(directory), AttributeId::NODE_RECORD) => nodes(directory, &mad.attribute(), mask),
            _ => Err(Status::UNSUPPORTED_ATTRIBUTE),
        };
        let mut response = mad.response(Status::OK);
        response.payload_mut().fill(0);
        let status = match (found, mad.method()) {
            (Ok(table), Method::GET_TABLE) => {
                return self.send_table(port, query, response, &table);
            }
            (Ok(table), _) if table.bytes.is_empty() => Status::SA_NO_RECORDS,
            (Ok(table), _) if table.bytes.len() > table.stride => Status::SA_TOO_MANY_RECORDS,
            (Ok(table), _) => {
                response.as_bytes_mut()[Mad::SA_DATA_OFFSET..][..table.stride]
                    .copy_from_slice(&table.bytes);
                table.describe(&mut response, mask);
                Status::OK
            }
            (Err(status), _) => status,
        };
        port.send(self.agent, response.set_status(status), query.source()).map(drop)
    }

    fn send_table(
        &self,
        port: &mut Port<Arena>,
        query: &Received,
        mut response: Mad,
        table: &Table,
    ) -> Result<(), Error> {
        table.describe(&mut response, query.mad().sa().map_or(0, |header| header.component_mask()));
        let message = [&response.as_bytes()[..Mad::SA_DATA_OFFSET], &table.bytes].concat();
        if port.limits().long_bytes() < 2 * message.len() {
            let limits = port.limits().with_long_bytes(2 * message.len());
            port.grow(limits, Arena::new(limits))?;
        }
        port.send_long(self.agent, &message, query.source()).map(drop)
    }
}

/// Records as they go on the wire.
struct Table {
    bytes: Vec<u8>,
    stride: usize,
}

impl Table {
    fn of<R: Attribute>(len: usize, records: impl Iterator<Item = R>) -> Result<Self, Status> {
        let (mut bytes, stride) = (Vec::new(), len.next_multiple_of(8));
        for record in records {
            let start = bytes.len();
            if start + stride > MAX_TABLE_BYTES {
                return Err(Status::SA_NO_RESOURCES);
            }
            bytes.resize(start + stride, 0);
            record.encode(&mut bytes[start..]);
        }
        Ok(Self { bytes, stride })
    }

    fn describe(&self, response: &mut Mad, mask: u64) {
        if let Some(mut header) = response.sa_mut() {
            header.set_record_stride((self.stride / 8) as u16).set_component_mask(mask);
        }
    }
}

fn nodes(directory: &Directory, wanted: &NodeRecord, mask: u64) -> Result<Table, Status> {
    let ports: Vec<EndPort> = match mask & 1 {
        0 => directory.ports().collect(),
        _ => Vec::from_iter(directory.with_lid(wanted.lid())),
    };
    let matches = |record: &NodeRecord| {
        let given = (2..).zip(NODE_COMPONENTS).filter(|(bit, _)| mask >> bit & 1 != 0);
        given
            .map(|(_, bytes)| bytes)
            .all(|at| record.as_bytes()[at.clone()] == wanted.as_bytes()[at])
    };
    Table::of(NodeRecord::LEN, ports.iter().map(|port| directory.node_record(port)).filter(matches))
}

fn paths(
    directory: &Directory,
    wanted: &PathRecord,
    mask: u64,
    method: Method,
) -> Result<Table, Status> {
    let has = |components: u64| mask & components != 0;
    if has(path::UNSUPPORTED) {
        return Err(Status::SA_INVALID_REQUEST);
    }
    let ends = |by_gid: u64, gid, by_lid: u64, lid| match (has(by_gid), has(by_lid)) {
        (true, _) => directory.with_gid(gid).map(|port| vec![port]).ok_or(Status::SA_INVALID_GID),
        (false, true) => Ok(Vec::from_iter(directory.with_lid(lid))),
        (false, false) => Ok(directory.ports().collect()),
    };
    let sources =
        ends(path::SOURCE_GID, wanted.source_gid(), path::SOURCE_LID, wanted.source_lid())?;
    let (gid, lid) = (wanted.destination_gid(), wanted.destination_lid());
    let destinations = ends(path::DESTINATION_GID, gid, path::DESTINATION_LID, lid)?;
    if sources.len() * destinations.len() > MAX_TABLE_BYTES / PathRecord::LEN {
        return Err(Status::SA_NO_RESOURCES);
    }
    let count = match method {
        Method::GET => 1,
        _ if has(path::COUNT) => wanted.path_count().into(),
        _ => usize::MAX,
    };
    let lids = |port: &EndPort, given: u64, wanted: Lid| {
        let all = port.lids.numbers().map(|number| Lid::new(number as u16));
        all.filter(|&lid| !has(given) || lid == wanted).collect::<Vec<_>>()
    };
    let between = |(from, to): (&EndPort, &EndPort)| {
        let base = directory.path(from, to).and_then(|path| fit(path, wanted, mask));
        let near = lids(from, path::SOURCE_LID, wanted.source_lid());
        let far = lids(to, path::DESTINATION_LID, wanted.destination_lid());
        // Under an LMC, each LID of the side that has more gives one path.
        let len = if near.is_empty() || far.is_empty() { 0 } else { near.len().max(far.len()) };
        (0..len.min(count)).filter_map(move |index| {
            let (source, destination) = (near[index % near.len()], far[index % far.len()]);
            Some(*base?.set_source_lid(source).set_destination_lid(destination))
        })
    };
    let pairs = sources.iter().flat_map(|from| destinations.iter().map(move |to| (from, to)));
    Table::of(PathRecord::LEN, pairs.flat_map(between))
}

/// The path with what the query asks besides its ends; `None` if it cannot have that.
fn fit(mut path: PathRecord, wanted: &PathRecord, mask: u64) -> Option<PathRecord> {
    if mask & path::PKEY != 0 && wanted.pkey().partition() != PKey::DEFAULT.partition() {
        return None;
    }
    if mask & path::SERVICE != 0 {
        path.set_service(wanted.service());
    }
    if mask & path::SERVICE_LEVEL != 0 {
        path.set_service_level(wanted.service_level());
    }
    let (best, given) = (path.mtu().get(), wanted.mtu().get());
    let mtu = match wanted.mtu_selector() {
        _ if mask & path::MTU != path::MTU => best,
        Selector::GREATER_THAN => (best > given).then_some(best)?,
        Selector::LESS_THAN => best.min(given.saturating_sub(1)),
        Selector::EXACTLY => (best >= given).then_some(given)?,
        _ => best,
    };
    (mtu != 0).then(|| *path.set_mtu(Mtu::new(mtu)))
}
