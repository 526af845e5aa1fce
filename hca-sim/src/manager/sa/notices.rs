//! Subscriptions, and the reports that they get.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::Duration;

use mad_core::wire::{
    AttributeId, Class, Gid, InformInfo, Lid, Mad, Method, Notice, Qpn, Status, TrapNumber,
};
use mad_core::{Address, AgentId, MadService, SendId, SendOptions};

use super::query::{MAX_RECORDS, Query, Table};
use crate::manager::directory::{Directory, EndPort};

/// How a report is repeated until its subscriber answers (policy).
const REPORT_TIMEOUT: Duration = Duration::from_millis(100);
const REPORT_RETRIES: u16 = 7;
/// Reports leave the port's other sends to the sweep and to queries (policy).
const MAX_OPEN_REPORTS: usize = 16;
const SUBNET_MANAGEMENT: u8 = 3;
const CLASS_MANAGER: u32 = 4;
const ANY_PRODUCER: u32 = 0xff_ffff;
/// They show keys, and so are only for a trusted subscriber.
const SECURITY_TRAPS: RangeInclusive<u16> = 256..=259;
/// The byte of a notice's details at which the GID starts.
const GID_OFFSET: usize = 6;
/// An InformInfoRecord starts with the subscriber's GID, its number and a reserved field.
const RECORD_COMPONENTS: [usize; 3] = [16, 2, 6];

#[derive(Default)]
pub(super) struct Notices {
    /// By the subscriber and the bytes of what it asked for.
    subscriptions: BTreeMap<(Gid, Vec<u8>), Subscription>,
    /// The subscriber, the notice and its issuer.
    waiting: VecDeque<(Lid, Notice, Gid)>,
    open: BTreeSet<SendId>,
}

struct Subscription {
    info: InformInfo,
    is_trusted: bool,
}

impl Subscription {
    fn wants(&self, notice: &Notice, issuer: Gid) -> bool {
        let (info, number) = (&self.info, notice.trap_number());
        let is_of_source = match info.first_lid() {
            _ if info.gid() != Gid::default() => {
                info.gid() == issuer || Some(info.gid()) == notice.gid()
            }
            Lid::PERMISSIVE => true,
            first => (first..=first.max(info.last_lid())).contains(&notice.issuer()),
        };
        is_of_source
            && info.is_generic() == notice.is_generic()
            && [u16::MAX, notice.severity().into()].contains(&info.severity())
            && [TrapNumber::ANY, number].contains(&info.trap_number())
            && [ANY_PRODUCER, notice.producer()].contains(&info.producer())
            && (self.is_trusted || !notice.is_generic() || !SECURITY_TRAPS.contains(&number.get()))
    }
}

impl Notices {
    /// Begins or ends a subscription.
    pub(super) fn set(&mut self, sender: &EndPort, query: &Query<'_>) -> Result<Table, Status> {
        let (given, is_trusted) = (query.mad.attribute::<InformInfo>(), query.is_trusted);
        let info = *given.clone().set_subscribes(true).set_qpn(query.source.qpn());
        let key = (sender.gid(), info.as_bytes().to_vec());
        if !is_trusted && info.is_generic() && SECURITY_TRAPS.contains(&info.trap_number().get()) {
            return Err(Status::SA_INVALID_REQUEST);
        }
        if !given.subscribes() {
            self.subscriptions.remove(&key).ok_or(Status::SA_INVALID_REQUEST)?;
        } else if self.subscriptions.len() < MAX_RECORDS || self.subscriptions.contains_key(&key) {
            self.subscriptions.insert(key, Subscription { info, is_trusted });
        } else {
            return Err(Status::SA_NO_RESOURCES);
        }
        Table::of([given.as_bytes()])
    }

    pub(super) fn find(&self, query: &Query<'_>) -> Result<Table, Status> {
        let records = self.subscriptions.iter().map(|((subscriber, _), subscription)| {
            let mut info = subscription.info;
            if !query.is_trusted {
                info.set_qpn(Qpn::new(0));
            }
            [&subscriber.octets()[..], &[0; 8], info.as_bytes()].concat()
        });
        Table::of(records.filter(|record| query.matches(record, &RECORD_COMPONENTS)))
    }

    /// Reports the ports that differ between two sweeps. One that has other LIDs has come into
    /// service again.
    pub(super) fn compare(&mut self, old: &Directory, new: &Directory) {
        self.subscriptions.retain(|&(subscriber, _), _| new.with_gid(subscriber).is_some());
        if self.subscriptions.is_empty() {
            return;
        }
        for port in old.ports().filter(|port| new.with_guid(port.guid).is_none()) {
            self.announce(new, TrapNumber::PORT_OUT_OF_SERVICE, port.gid());
        }
        let is_new = |it: &EndPort| old.with_guid(it.guid).is_none_or(|was| was.lids != it.lids);
        for port in new.ports().filter(is_new) {
            self.announce(new, TrapNumber::PORT_IN_SERVICE, port.gid());
        }
    }

    /// Reports one of the manager's own notices, which are about a port or a group.
    pub(super) fn announce(&mut self, directory: &Directory, number: TrapNumber, about: Gid) {
        let mut notice = *Notice::default()
            .set_generic(true)
            .set_severity(SUBNET_MANAGEMENT)
            .set_producer(CLASS_MANAGER)
            .set_trap_number(number)
            .set_issuer(directory.own().lids.base);
        notice.details_mut()[GID_OFFSET..][..16].copy_from_slice(&about.octets());
        self.forward(directory, &notice);
    }

    /// Queues one report for each port that has subscribed to the notice.
    pub(super) fn forward(&mut self, directory: &Directory, notice: &Notice) {
        let issuer = directory.with_lid(notice.issuer()).map_or(Gid::default(), |port| port.gid());
        let wanted = self.subscriptions.iter().filter(|(_, it)| it.wants(notice, issuer));
        let subscribers: BTreeSet<Lid> =
            wanted.filter_map(|((it, _), _)| Some(directory.with_gid(*it)?.lids.base)).collect();
        self.waiting.extend(subscribers.into_iter().map(|lid| (lid, *notice, issuer)));
    }

    pub(super) fn send_ended(&mut self, id: SendId) {
        self.open.remove(&id);
    }

    /// Sends the reports for which there is room.
    pub(super) fn send(&mut self, port: &mut dyn MadService, agent: AgentId) -> usize {
        let before = self.open.len();
        while self.open.len() < MAX_OPEN_REPORTS
            && let Some((lid, notice, issuer)) = self.waiting.front()
        {
            let class = Class::SUBNET_ADMINISTRATION;
            let mut mad =
                Mad::new(class, Mad::SA_CLASS_VERSION, Method::REPORT, AttributeId::NOTICE);
            let data = [notice.as_bytes(), &issuer.octets()].concat();
            mad.as_bytes_mut()[Mad::SA_DATA_OFFSET..][..data.len()].copy_from_slice(&data);
            let options = SendOptions::to(Address::gsi(*lid)).timeout(REPORT_TIMEOUT);
            let options = options.retries(REPORT_RETRIES).retry_on_send_error();
            let Ok(id) = port.send(agent, &mad, options) else { break };
            self.waiting.pop_front();
            self.open.insert(id);
        }
        self.open.len() - before
    }
}
