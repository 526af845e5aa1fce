//! Multicast groups and their members.

use std::collections::{BTreeMap, BTreeSet};

use mad_core::wire::{
    Gid, Guid, JoinState, Lid, McMemberRecord, Mtu, PKey, QKey, Rate, Selector, Status, TrapNumber,
};

use super::query::{Query, Table, is_default_partition};
use crate::manager::directory::{Directory, EndPort, PACKET_LIFE};
use crate::manager::multicast::{FIRST_MLID, Member};

const MGID: u64 = 1;
const PORT_GID: u64 = 1 << 1;
const QKEY: u64 = 1 << 2;
const MLID: u64 = 1 << 3;
const MTU: u64 = 0b11 << 4;
const TRAFFIC_CLASS: u64 = 1 << 6;
const PKEY: u64 = 1 << 7;
const RATE: u64 = 0b11 << 8;
const LIFE: u64 = 0b11 << 10;
const SERVICE_LEVEL: u64 = 1 << 12;
const FLOW_LABEL: u64 = 1 << 13;
const HOP_LIMIT: u64 = 1 << 14;
const SCOPE: u64 = 1 << 15;
const JOIN_STATE: u64 = 1 << 16;
const TO_JOIN: u64 = MGID | PORT_GID | JOIN_STATE;
const TO_CREATE: u64 = QKEY | TRAFFIC_CLASS | PKEY | SERVICE_LEVEL | FLOW_LABEL;

/// The states that keep a group in being, and those that receive.
const FULL: JoinState = JoinState::FULL_MEMBER.union(JoinState::SEND_ONLY_FULL_MEMBER);
const RECEIVING: JoinState = JoinState::FULL_MEMBER.union(JoinState::NON_MEMBER);
/// IPoIB's, which it joins but cannot create.
const BROADCAST: Gid = Gid::new(0xff12_401b_ffff_0000, Guid::new(0xffff_ffff));
const INVALID: Status = Status::SA_INVALID_REQUEST;

struct Group {
    /// With no member in it.
    record: McMemberRecord,
    members: BTreeMap<Guid, Membership>,
}

#[derive(Clone, Copy)]
struct Membership {
    state: JoinState,
    /// Another port joined for it, and so any port may change it.
    is_proxy: bool,
}

impl Group {
    fn new(mut record: McMemberRecord) -> Self {
        let scope = record.group().octets()[1] & 0xf;
        record
            .set_port_gid(Gid::default())
            .set_join_state(JoinState::NONE)
            .set_proxy(false)
            .set_scope(scope)
            .set_mtu_selector(Selector::EXACTLY)
            .set_rate_selector(Selector::EXACTLY)
            .set_packet_life_selector(Selector::EXACTLY);
        Self { record, members: BTreeMap::new() }
    }

    fn record_of(&self, port: Guid, membership: Membership) -> McMemberRecord {
        let mut record = self.record;
        record.set_port_gid(Gid::new(Gid::DEFAULT_PREFIX, port));
        *record.set_join_state(membership.state).set_proxy(membership.is_proxy)
    }

    /// Whether it has the values that a query gives, apart from those of a member.
    fn suits(&self, query: &Query<'_>) -> bool {
        let (own, wanted) = (&self.record, query.mad.attribute::<McMemberRecord>());
        let equalities = [
            (QKEY, own.qkey() == wanted.qkey()),
            (TRAFFIC_CLASS, own.traffic_class() == wanted.traffic_class()),
            (PKEY, is_default_partition(wanted.pkey())),
            (SERVICE_LEVEL, own.service_level() == wanted.service_level()),
            (FLOW_LABEL, own.flow_label() == wanted.flow_label()),
            (HOP_LIMIT, own.hop_limit() == wanted.hop_limit()),
        ];
        equalities.iter().all(|&(component, is_equal)| is_equal || !query.has(component))
            && query.bound(MTU, wanted.mtu_selector(), wanted.mtu()).admits(own.mtu())
            && query.bound(RATE, wanted.rate_selector(), wanted.rate()).admits(own.rate())
    }

    fn is_kept(&self) -> bool {
        self.record.group() == BROADCAST
            || self.members.values().any(|member| member.state.intersects(FULL))
    }
}

pub(super) struct Groups {
    by_mgid: BTreeMap<Gid, Group>,
    /// Since the switches were last told.
    pub(super) has_changed: bool,
    /// The groups that have been made or deleted, and are still to be reported.
    pub(super) news: Vec<(TrapNumber, Gid)>,
}

impl Groups {
    /// The broadcast group has the values that OpenSM gives it.
    pub(super) fn new() -> Self {
        let broadcast = *McMemberRecord::default()
            .set_group(BROADCAST)
            .set_lid(Lid::new(FIRST_MLID))
            .set_qkey(QKey::new(0xb1b))
            .set_pkey(PKey::DEFAULT)
            .set_mtu(Mtu::BYTES_2048)
            .set_rate(Rate::GBPS_10)
            .set_packet_life(PACKET_LIFE);
        let by_mgid = [(BROADCAST, Group::new(broadcast))].into();
        Self { by_mgid, has_changed: false, news: Vec::new() }
    }

    pub(super) fn members(&self) -> impl Iterator<Item = (Lid, Vec<Member>)> {
        self.by_mgid.values().map(|group| {
            let member = |(&port, membership): (_, &Membership)| Member {
                port,
                receives: membership.state.intersects(RECEIVING),
            };
            (group.record.lid(), group.members.iter().map(member).collect())
        })
    }

    /// Only a trusted query, or one that names the port, is shown members.
    pub(super) fn find(&self, query: &Query<'_>) -> Result<Table, Status> {
        let (wanted, mut table) = (query.mad.attribute::<McMemberRecord>(), Table::default());
        let is_wanted = |record: &McMemberRecord| {
            let equalities = [
                (MGID, record.group() == wanted.group()),
                (PORT_GID, record.port_gid() == wanted.port_gid()),
                (MLID, record.lid() == wanted.lid()),
                (SCOPE, record.scope() == wanted.scope()),
                (JOIN_STATE, record.join_state() == wanted.join_state()),
            ];
            equalities.iter().all(|&(component, is_equal)| is_equal || !query.has(component))
        };
        for group in self.by_mgid.values().filter(|group| group.suits(query)) {
            let records = match query.is_trusted || query.has(PORT_GID) {
                true => {
                    group.members.iter().map(|(&port, &it)| group.record_of(port, it)).collect()
                }
                false => vec![group.record],
            };
            records.into_iter().filter(is_wanted).try_for_each(|it| table.push(it.as_bytes()))?;
        }
        Ok(table)
    }

    pub(super) fn join(
        &mut self,
        directory: &Directory,
        sender: &EndPort,
        query: &Query<'_>,
    ) -> Result<Table, Status> {
        let wanted = given(query)?;
        let port = directory.with_gid(wanted.port_gid()).ok_or(INVALID)?;
        let (mtu, rate) = directory.link(&port);
        let made = match self.by_mgid.contains_key(&wanted.group()) {
            true => None,
            false => Some(self.make(directory, query, mtu, rate)?),
        };
        let group = made.as_ref().unwrap_or_else(|| &self.by_mgid[&wanted.group()]);
        let (mgid, is_proxy) = (group.record.group(), port.guid != sender.guid);
        let is_others = is_proxy && group.members.get(&port.guid).is_some_and(|old| !old.is_proxy);
        if is_others
            || !group.suits(query)
            || group.record.mtu() > mtu
            || group.record.rate() > rate
        {
            return Err(INVALID);
        }
        if let Some(group) = made {
            self.by_mgid.insert(mgid, group);
            self.news.push((TrapNumber::GROUP_CREATED, mgid));
        }
        let group = self.by_mgid.get_mut(&mgid).ok_or(INVALID)?;
        let new = Membership { state: JoinState::NONE, is_proxy };
        let membership = group.members.entry(port.guid).or_insert(new);
        membership.state |= wanted.join_state();
        let membership = *membership;
        self.has_changed = true;
        Table::of([group.record_of(port.guid, membership).as_bytes()])
    }

    /// The group that a join asks for, from a port whose link has this MTU and rate.
    fn make(
        &self,
        directory: &Directory,
        query: &Query<'_>,
        mtu: Mtu,
        rate: Rate,
    ) -> Result<Group, Status> {
        let mut record: McMemberRecord = query.mad.attribute();
        if !record.join_state().intersects(FULL) {
            return Err(INVALID);
        }
        if !query.has(TO_CREATE) {
            return Err(Status::SA_INSUFFICIENT_COMPONENTS);
        }
        let taken: BTreeSet<Lid> = self.by_mgid.values().map(|group| group.record.lid()).collect();
        let mut mlids = (FIRST_MLID..).take(directory.multicast_capacity()).map(Lid::new);
        let mlid = mlids.find(|mlid| !taken.contains(mlid)).ok_or(Status::SA_NO_RESOURCES)?;
        if record.group() == Gid::default() {
            // Transient, with the signature of an MGID that the SA has chosen.
            let scope = if query.has(SCOPE) { record.scope() } else { 2 };
            let prefix = 0xff10_a01b_fe80_0000 | u64::from(scope) << 48;
            let mut mgids = (0..).map(|number| Gid::new(prefix, Guid::new(number)));
            record.set_group(mgids.find(|mgid| !self.by_mgid.contains_key(mgid)).ok_or(INVALID)?);
        } else if record.group().octets()[0] != 0xff {
            return Err(INVALID);
        }
        let mtu = query.bound(MTU, record.mtu_selector(), record.mtu()).choose(mtu);
        let rate = query.bound(RATE, record.rate_selector(), record.rate()).choose(rate);
        let life = if query.has(LIFE) { record.packet_life() } else { PACKET_LIFE };
        let (mtu, rate) = mtu.zip(rate).ok_or(INVALID)?;
        Ok(Group::new(*record.set_lid(mlid).set_mtu(mtu).set_rate(rate).set_packet_life(life)))
    }

    pub(super) fn leave(&mut self, sender: &EndPort, query: &Query<'_>) -> Result<Table, Status> {
        let wanted = given(query)?;
        let (mgid, port) = (wanted.group(), wanted.port_gid().guid());
        let group = self.by_mgid.get_mut(&mgid).ok_or(INVALID)?;
        let membership = group.members.get_mut(&port).ok_or(INVALID)?;
        let may_change = membership.is_proxy || port == sender.guid;
        if !may_change || !membership.state.contains(wanted.join_state()) {
            return Err(INVALID);
        }
        membership.state -= wanted.join_state();
        let left = *membership;
        let record = group.record_of(port, left);
        if left.state.is_empty() {
            group.members.remove(&port);
        }
        self.delete_unkept();
        Table::of([record.as_bytes()])
    }

    pub(super) fn forget(&mut self, port: Guid) {
        self.by_mgid.values_mut().for_each(|group| _ = group.members.remove(&port));
        self.delete_unkept();
    }

    pub(super) fn retain_members(&mut self, stays: impl Fn(Guid) -> bool) {
        self.by_mgid.values_mut().for_each(|group| group.members.retain(|&port, _| stays(port)));
        self.delete_unkept();
    }

    fn delete_unkept(&mut self) {
        self.has_changed = true;
        self.by_mgid.retain(|&mgid, group| {
            self.news.extend((!group.is_kept()).then_some((TrapNumber::GROUP_DELETED, mgid)));
            group.is_kept()
        });
    }
}

/// The record of a join or a leave.
fn given(query: &Query<'_>) -> Result<McMemberRecord, Status> {
    let record: McMemberRecord = query.mad.attribute();
    let is_valid = query.has(TO_JOIN) && !record.join_state().is_empty();
    is_valid.then_some(record).ok_or(INVALID)
}
