//! The subnet administrator, for a subnet with only the default partition.

mod groups;
mod nodes;
mod notices;
mod paths;
mod query;
mod services;

use std::collections::BTreeMap;

use mad_core::wire::{
    AttributeId, Class, ClassPortInfo, Guid, Lid, Mad, Method, Notice, SmInfo, Status,
};
use mad_core::{Address, AgentId, Error, Event, Instant, Port, Received, Registration};

use self::groups::Groups;
use self::notices::Notices;
pub(crate) use self::paths::{DESTINATION_GID, SOURCE_GID};
use self::query::{Query, Table};
use self::services::Services;
use super::directory::Directory;
use super::multicast::Member;
use crate::arena::Arena;

/// OpenSM's default, so that a client needs one setting for both.
const SA_KEY: u64 = 1;
const SM_INFO_RECORD: AttributeId = AttributeId::new(0x18);
const INFORM_INFO_RECORD: AttributeId = AttributeId::new(0xf3);

pub(super) struct Administrator {
    pub(super) agent: AgentId,
    pub(super) directory: Option<Directory>,
    groups: Groups,
    services: Services,
    notices: Notices,
    /// The answers to joins and leaves, by LID and TID. They wait until the switches have their
    /// tables, so that a new member's first datagram arrives.
    held: BTreeMap<(Lid, u64), (Mad, Address)>,
}

impl Administrator {
    pub(super) fn registration() -> Registration {
        Registration::gsi()
            .class(Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION)
            .methods([Method::GET, Method::SET, Method::GET_TABLE, Method::DELETE])
            .rmpp(Mad::RMPP_VERSION)
            .receive_quota(64)
    }

    pub(super) fn new(agent: AgentId) -> Self {
        Self {
            agent,
            directory: None,
            groups: Groups::new(),
            services: Services::default(),
            notices: Notices::default(),
            held: BTreeMap::new(),
        }
    }

    /// Answers from what a sweep has found, and reports what that changes.
    pub(super) fn publish(&mut self, directory: Directory) {
        if let Some(old) = &self.directory {
            self.notices.compare(old, &directory);
        }
        self.groups.retain_members(|guid| directory.with_guid(guid).is_some());
        self.directory = Some(directory);
    }

    /// Ends the memberships of a port that has been down.
    pub(super) fn forget_member(&mut self, port: Guid) {
        self.groups.forget(port);
    }

    /// Passes a trap on to its subscribers.
    pub(super) fn forward(&mut self, trap: &Notice) {
        if let Some(directory) = &self.directory {
            self.notices.forward(directory, trap);
        }
    }

    /// The MLID and the members of each group.
    pub(super) fn groups(&self) -> impl Iterator<Item = (Lid, Vec<Member>)> {
        self.groups.members()
    }

    /// Whether the switches' multicast tables may be out of date.
    pub(super) fn needs_routing(&self) -> bool {
        self.groups.has_changed
    }

    /// The switches have the tables for the present members.
    pub(super) fn confirm_routing(&mut self, port: &mut Port<Arena>) {
        self.groups.has_changed = false;
        for (response, to) in std::mem::take(&mut self.held).into_values() {
            let _ = port.send(self.agent, &response, to);
        }
    }

    pub(super) fn poll(&mut self, now: Instant, port: &mut Port<Arena>, own: &SmInfo) -> usize {
        let mut work = 0;
        while let Some(event) = port.next_event(self.agent) {
            match event {
                // A query that cannot be answered now is sent again.
                Event::Received(query) if query.request().is_none() => {
                    _ = self.answer(now, port, &query, own);
                }
                Event::SendDone(done) => self.notices.send_ended(done.id()),
                _ => {}
            }
            work += 1;
        }
        if let Some(directory) = &self.directory {
            for (number, mgid) in self.groups.news.drain(..) {
                self.notices.announce(directory, number, mgid);
            }
        }
        work + self.notices.send(port, self.agent)
    }

    fn answer(
        &mut self,
        now: Instant,
        port: &mut Port<Arena>,
        request: &Received,
        own: &SmInfo,
    ) -> Result<(), Error> {
        let (mad, source) = (request.mad(), request.source());
        let Some(header) = mad.sa().filter(|header| [0, SA_KEY].contains(&header.sm_key())) else {
            return Ok(());
        };
        let mask = header.component_mask();
        let query = Query { mad, mask, is_trusted: header.sm_key() == SA_KEY, source };
        let found = self.carry_out(now, &query, own).and_then(|table| match table.len() {
            _ if mad.method() == Method::GET_TABLE => Ok(table),
            0 => Err(Status::SA_NO_RECORDS),
            1 => Ok(table),
            _ => Err(Status::SA_TOO_MANY_RECORDS),
        });
        let mut response = mad.response(Status::OK);
        response.payload_mut().fill(0);
        let table = match found {
            Ok(table) => table,
            Err(status) => {
                return port.send(self.agent, response.set_status(status), source).map(drop);
            }
        };
        if let Some(mut header) = response.sa_mut() {
            header.set_record_stride((table.stride / 8) as u16).set_component_mask(mask);
        }
        if mad.method() == Method::GET_TABLE {
            let message = [&response.as_bytes()[..Mad::SA_DATA_OFFSET], &table.bytes].concat();
            if port.limits().long_bytes() < 2 * message.len() {
                let limits = port.limits().with_long_bytes(2 * message.len());
                port.grow(limits, Arena::new(limits))?;
            }
            return port.send_long(self.agent, &message, source).map(drop);
        }
        response.as_bytes_mut()[Mad::SA_DATA_OFFSET..][..table.stride]
            .copy_from_slice(&table.bytes);
        if mad.attribute_id() == AttributeId::MC_MEMBER_RECORD && mad.method() != Method::GET {
            self.held.insert((source.lid(), mad.tid()), (response, source));
            return Ok(());
        }
        port.send(self.agent, &response, source).map(drop)
    }

    fn carry_out(
        &mut self,
        now: Instant,
        query: &Query<'_>,
        own: &SmInfo,
    ) -> Result<Table, Status> {
        use AttributeId as Id;
        const GET: Method = Method::GET;

        let directory = self.directory.as_ref().ok_or(Status::BUSY)?;
        // A port that it does not know will be found by the sweep that is under way.
        let sender = || directory.with_lid(query.source.lid()).ok_or(Status::BUSY);
        let method = Some(query.mad.method()).filter(|&it| it != Method::GET_TABLE).unwrap_or(GET);
        match (query.mad.attribute_id(), method) {
            (Id::CLASS_PORT_INFO, GET) => Table::of([class_port_info().as_bytes()]),
            (Id::NODE_RECORD, GET) => nodes::find(directory, query),
            (Id::PATH_RECORD, GET) => paths::find(directory, query),
            (SM_INFO_RECORD, GET) => nodes::find_manager(directory, query, own),
            (Id::MC_MEMBER_RECORD, GET) => self.groups.find(query),
            (Id::MC_MEMBER_RECORD, Method::SET) => self.groups.join(directory, &sender()?, query),
            (Id::MC_MEMBER_RECORD, Method::DELETE) => self.groups.leave(&sender()?, query),
            (Id::SERVICE_RECORD, GET) => self.services.at(now).find(query),
            (Id::SERVICE_RECORD, Method::SET) => {
                sender().and_then(|_| self.services.at(now).register(now, directory, query))
            }
            (Id::SERVICE_RECORD, Method::DELETE) => self.services.at(now).delete(query),
            (Id::INFORM_INFO, Method::SET) => self.notices.set(&sender()?, query),
            (INFORM_INFO_RECORD, GET) => self.notices.find(query),
            _ => Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
    }
}

fn class_port_info() -> ClassPortInfo {
    const UD_MULTICAST: u16 = 1 << 9;
    const SEND_ONLY_FULL_MEMBERS: u32 = 1 << 12;
    /// About a second.
    const RESPONSE_TIME: u8 = 18;
    *ClassPortInfo::default()
        .set_base_version(Mad::BASE_VERSION)
        .set_class_version(Mad::SA_CLASS_VERSION)
        .set_capabilities(UD_MULTICAST)
        .set_capabilities2(SEND_ONLY_FULL_MEMBERS)
        .set_response_time(RESPONSE_TIME)
}
