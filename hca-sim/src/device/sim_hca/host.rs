//! The simulated HCA's memory and queues, as the transport engine sees them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use mad_core::driver::{CompletionStatus, Completions};
use mad_core::qp::Access;
use mad_core::verbs::{AsyncEvent, Handle, Notify};
use mad_core::wire::{Gid, Guid, Qpn};

use super::mad::{MadPort, mad_qp};
use super::objects::{AhRecord, CqRecord, PdRecord, QpRecord, RegionRecord, Table};
use crate::device::transport::{Done, Host, QpEvent, Span};

/// The key of the one buffer into which every MAD is received, on its way to its completion.
const INBOX_KEY: u32 = 0;
/// Above the numbers of the management QPs.
pub(super) const FIRST_DATA_QPN: u32 = 0x400;

pub(super) struct Resources {
    pub(super) mad_ports: Vec<MadPort>,
    /// A receive's completion takes it along, and the poll of that brings it back.
    pub(super) inbox: Vec<u8>,
    /// The scatter list of every MAD's receive.
    pub(super) inbox_spans: Rc<[Span]>,
    pub(super) pds: Table<PdRecord>,
    pub(super) regions: Table<RegionRecord>,
    pub(super) address_handles: Table<AhRecord>,
    pub(super) cqs: Table<CqRecord>,
    pub(super) qps: Table<QpRecord>,
    pub(super) numbers: BTreeMap<Qpn, Handle>,
    pub(super) last_qpn: u32,
    pub(super) groups: BTreeSet<(Gid, Qpn)>,
    pub(super) events: VecDeque<AsyncEvent>,
    pub(super) connection_events: VecDeque<AsyncEvent>,
    /// QPs whose CQ has overrun, which go to ERR when the engine is free.
    pub(super) doomed: Vec<Qpn>,
}

impl Resources {
    pub(super) fn new(node: Guid) -> Self {
        // Nodes differ in their handles and QP numbers, so that a test cannot pass by mixing them up.
        let salt = (node.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        Self {
            mad_ports: Vec::new(),
            inbox: Vec::new(),
            inbox_spans: Rc::new([Span {
                key: INBOX_KEY,
                address: 0,
                len: Completions::BUFFER_LEN as u32,
            }]),
            pds: Table::new("protection domain", salt),
            regions: Table::new("region", salt),
            address_handles: Table::new("address handle", salt),
            cqs: Table::new("completion queue", salt),
            qps: Table::new("QP", salt),
            numbers: BTreeMap::new(),
            last_qpn: FIRST_DATA_QPN + (salt >> 16),
            groups: BTreeSet::new(),
            events: VecDeque::new(),
            connection_events: VecDeque::new(),
            doomed: Vec::new(),
        }
    }

    pub(super) fn mad_port(&mut self, number: u8) -> Option<&mut MadPort> {
        self.mad_ports.iter_mut().find(|port| port.number == number)
    }

    fn qp(&mut self, qpn: Qpn) -> Option<&mut QpRecord> {
        self.qps.get(*self.numbers.get(&qpn)?).ok()
    }

    fn memory(&mut self, key: u32, address: u64, len: usize) -> Option<&mut [u8]> {
        if key == INBOX_KEY {
            self.inbox.resize(Completions::BUFFER_LEN, 0);
            return self.inbox.get_mut(address as usize..)?.get_mut(..len);
        }
        let region =
            self.regions.at(RegionRecord::index_of(key)).filter(|region| region.key() == key)?;
        region.range(usize::try_from(address.checked_sub(region.address())?).ok()?, len).ok()
    }

    pub(super) fn announce(&mut self, event: AsyncEvent) {
        if !self.events.contains(&event) {
            self.events.push_back(event);
        }
        if matches!(event, AsyncEvent::Established(_) | AsyncEvent::PathMigrated(_))
            && !self.connection_events.contains(&event)
        {
            self.connection_events.push_back(event);
        }
    }

    /// A queue's oldest event whose object has not been released.
    pub(super) fn take_event(
        &mut self,
        queue: fn(&mut Self) -> &mut VecDeque<AsyncEvent>,
    ) -> Option<AsyncEvent> {
        use AsyncEvent as E;
        loop {
            let event = queue(self).pop_front()?;
            let is_alive = match event {
                E::Completion(cq) | E::CqFailed(cq) => self.cqs.get(cq.handle()).is_ok(),
                E::Established(qp)
                | E::PathMigrated(qp)
                | E::MigrationFailed(qp)
                | E::SendQueueDrained(qp)
                | E::InvalidRequest(qp)
                | E::AccessError(qp)
                | E::QpFailed(qp) => self.qps.get(qp.handle()).is_ok(),
                _ => true,
            };
            if is_alive {
                return Some(event);
            }
        }
    }

    fn complete_data(&mut self, qpn: Qpn, done: Done) -> Option<()> {
        let record = self.qp(qpn)?;
        let (qp, cq) = (record.qp, record.cq(done.queue));
        let queue = self.cqs.get(cq.handle()).ok()?;
        if queue.has_overrun || queue.entries.len() == queue.capacity {
            if !std::mem::replace(&mut queue.has_overrun, true) {
                self.announce(AsyncEvent::CqFailed(cq));
            }
            self.announce(AsyncEvent::QpFailed(qp));
            self.doomed.push(qpn);
            return None;
        }
        queue.entries.push_back((qp, done));
        queue.armed.take_if(|notify| wakes(*notify, &done))?;
        self.announce(AsyncEvent::Completion(cq));
        Some(())
    }
}

pub(super) fn wakes(notify: Notify, done: &Done) -> bool {
    notify != Notify::Solicited || done.solicited || done.status != CompletionStatus::SUCCESS
}

impl Host for Resources {
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool {
        let Some(pd) = self.qp(qpn).map(|qp| qp.config.pd().handle()) else {
            return span.key == INBOX_KEY;
        };
        let region = self.regions.at(RegionRecord::index_of(span.key));
        region.is_some_and(|region| region.pd == pd && region.access.contains(need))
            && self.memory(span.key, span.address, span.len as usize).is_some()
    }

    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) -> bool {
        self.memory(key, address, into.len()).map(|memory| into.copy_from_slice(memory)).is_some()
    }

    fn write(&mut self, key: u32, address: u64, from: &[u8]) -> bool {
        self.memory(key, address, from.len()).map(|memory| memory.copy_from_slice(from)).is_some()
    }

    fn is_big_endian(&self) -> bool {
        cfg!(target_endian = "big")
    }

    fn complete(&mut self, qpn: Qpn, done: Done) {
        if let Some(qp) = mad_qp(qpn) {
            let buffer = done.source.map(|_| std::mem::take(&mut self.inbox));
            if let Some(port) = self.mad_port(qp.port()) {
                port.complete(qp.interface(), &done, buffer);
            }
        } else if done.signaled || done.status != CompletionStatus::SUCCESS {
            self.complete_data(qpn, done);
        }
    }

    fn raise(&mut self, qpn: Qpn, event: QpEvent) {
        let Some(record) = self.qp(qpn) else { return };
        let event = match event {
            QpEvent::Established => AsyncEvent::Established(record.qp),
            QpEvent::Migrated => AsyncEvent::PathMigrated(record.qp),
            QpEvent::MigrationFailed => AsyncEvent::MigrationFailed(record.qp),
            QpEvent::SendQueueDrained if !record.notify_when_drained => return,
            QpEvent::SendQueueDrained => AsyncEvent::SendQueueDrained(record.qp),
            QpEvent::InvalidRequest => AsyncEvent::InvalidRequest(record.qp),
            QpEvent::AccessError => AsyncEvent::AccessError(record.qp),
            // It has no shared receive queues.
            QpEvent::LastReceive => return,
        };
        self.announce(event);
    }

    fn members(&mut self, group: Gid) -> Vec<Qpn> {
        self.groups
            .range((group, Qpn::SMI)..=(group, Qpn::MULTICAST))
            .map(|&(_, qpn)| qpn)
            .collect()
    }
}
