//! Subscriptions to the notices of ports that come and go, and their reports.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use mad_core::wire::{
    AttributeId, Class, Gid, InformInfo, Lid, Mad, Method, Notice, Status, TrapNumber,
};
use mad_core::{Address, AgentId, MadService, SendOptions};

use super::directory::Directory;

/// How a report is repeated until its subscriber answers (policy).
const REPORT_TIMEOUT: Duration = Duration::from_millis(100);
const REPORT_RETRIES: u16 = 7;
/// Reports leave the port's other sends to the sweep and to queries (policy).
const MAX_OPEN_REPORTS: usize = 16;
const SUBNET_MANAGEMENT: u8 = 3;
const CLASS_MANAGER: u32 = 4;
/// The byte of a notice's details at which the GID starts.
const GID_OFFSET: usize = 6;

#[derive(Default)]
pub(super) struct Notices {
    /// The subscriber, the notice, and the port that it is to be about, or zeros for any.
    subscriptions: BTreeSet<(Gid, u16, Gid)>,
    waiting: VecDeque<(Lid, TrapNumber, Gid)>,
    open: usize,
}

impl Notices {
    /// Begins or ends a subscription.
    pub(super) fn set(&mut self, directory: &Directory, from: Lid, info: &InformInfo) -> Status {
        // The sweep that is under way will find it.
        let Some(subscriber) = directory.with_lid(from) else { return Status::BUSY };
        let subscription = (subscriber.gid(), info.trap_number().get(), info.gid());
        let is_by_lid = info.gid() == Gid::default() && info.first_lid() != Lid::PERMISSIVE;
        let is_done = match info.subscribes() {
            _ if is_by_lid || !info.is_generic() => false,
            true => {
                self.subscriptions.insert(subscription);
                true
            }
            false => self.subscriptions.remove(&subscription),
        };
        if is_done { Status::OK } else { Status::SA_INVALID_REQUEST }
    }

    /// Queues reports of the ports that differ between two sweeps. One that has other LIDs has come
    /// into service again.
    pub(super) fn compare(&mut self, old: &Directory, new: &Directory) {
        self.subscriptions.retain(|&(subscriber, ..)| new.with_gid(subscriber).is_some());
        if self.subscriptions.is_empty() {
            return;
        }
        let gone = old.ports().filter(|port| new.with_gid(port.gid()).is_none());
        let come =
            new.ports().filter(|it| old.with_gid(it.gid()).is_none_or(|was| was.lids != it.lids));
        let gone = gone.map(|port| (TrapNumber::PORT_OUT_OF_SERVICE, port.gid()));
        for (number, gid) in gone.chain(come.map(|port| (TrapNumber::PORT_IN_SERVICE, port.gid())))
        {
            let wanted = self.subscriptions.iter().filter(|(_, notice, about)| {
                [number.get(), TrapNumber::ANY.get()].contains(notice)
                    && [gid, Gid::default()].contains(about)
            });
            let subscribers: BTreeSet<Lid> =
                wanted.filter_map(|(it, ..)| Some(new.with_gid(*it)?.lids.base)).collect();
            self.waiting.extend(subscribers.into_iter().map(|lid| (lid, number, gid)));
        }
    }

    pub(super) fn report_ended(&mut self) {
        self.open -= 1;
    }

    /// Sends the reports for which there is room. Only theirs have a context.
    pub(super) fn send(&mut self, port: &mut dyn MadService, agent: AgentId) -> usize {
        let before = self.open;
        while self.open < MAX_OPEN_REPORTS
            && let Some(&(lid, number, gid)) = self.waiting.front()
        {
            let mut notice = *Notice::default()
                .set_generic(true)
                .set_severity(SUBNET_MANAGEMENT)
                .set_producer(CLASS_MANAGER)
                .set_trap_number(number)
                .set_issuer(port.attributes().lid());
            notice.details_mut()[GID_OFFSET..][..16].copy_from_slice(&gid.octets());
            let class = Class::SUBNET_ADMINISTRATION;
            let mut mad =
                Mad::new(class, Mad::SA_CLASS_VERSION, Method::REPORT, AttributeId::NOTICE);
            mad.as_bytes_mut()[Mad::SA_DATA_OFFSET..][..Notice::LEN]
                .copy_from_slice(notice.as_bytes());
            let options = SendOptions::to(Address::gsi(lid)).timeout(REPORT_TIMEOUT).context(1);
            if port
                .send(agent, &mad, options.retries(REPORT_RETRIES).retry_on_send_error())
                .is_err()
            {
                break;
            }
            self.waiting.pop_front();
            self.open += 1;
        }
        self.open - before
    }
}
