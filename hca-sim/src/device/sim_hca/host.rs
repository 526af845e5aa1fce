//! The simulated HCA's memory and queues, as the transport engine sees them.

use std::collections::{BTreeMap, BTreeSet};

use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::verbs::{AsyncEvent, DeviceLimits, Notify, Pd, Qp};
use mad_core::wire::{Gid, Mtu, NodeInfo, Qpn};

use super::objects::{Memory, Tables};
use crate::device::chip::PKEY_TABLE_LEN;
use crate::device::transport::{Done, Host, QpEvent, Queue, Span};

const FIRST_DATA_QPN: u32 = 0x400;

pub(super) fn limits(port_count: u8) -> DeviceLimits {
    DeviceLimits::new(port_count)
        .with_max_mtu(Mtu::BYTES_4096)
        .with_max_queue_depth(1 << 16)
        .with_max_cq_entries(1 << 20)
        .with_max_segments(16)
        .with_max_inline(512)
        .with_max_srq_depth(1 << 16)
        .with_max_srq_segments(16)
        .with_max_initiator_depth(16)
        .with_max_responder_resources(16)
        .with_pkey_table_len(PKEY_TABLE_LEN)
        .with_ack_delay(8)
        .with_atomics(true)
        .with_path_migration(true)
}

pub(super) struct Resources {
    pub(super) tables: Tables,
    pub(super) numbers: BTreeMap<Qpn, Qp>,
    last_qpn: u32,
    last_tag: u64,
    pub(super) groups: BTreeSet<(Gid, Qpn)>,
    /// QPs whose CQ has overrun, which go to ERR when the engine is free.
    pub(super) doomed: Vec<Qpn>,
}

impl Resources {
    pub(super) fn new(node: &NodeInfo) -> Self {
        // Nodes differ in their handles and QP numbers, so that a test cannot pass by mixing them up.
        let salt = (node.node_guid().get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
        Self {
            tables: Tables::new(limits(node.port_count()), salt),
            last_tag: 0,
            numbers: BTreeMap::new(),
            last_qpn: FIRST_DATA_QPN + (salt >> 16),
            groups: BTreeSet::new(),
            doomed: Vec::new(),
        }
    }

    pub(super) fn unused_qpn(&mut self) -> Qpn {
        let numbers = (self.last_qpn + 1..Qpn::MULTICAST.get()).chain(FIRST_DATA_QPN..);
        let qpn =
            numbers.map(Qpn::new).find(|qpn| !self.numbers.contains_key(qpn)).unwrap_or_default();
        self.last_qpn = qpn.get();
        qpn
    }

    /// The transport's name for a new work request.
    pub(super) fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }

    /// The region that has these bytes, and their offset in it.
    fn memory(&mut self, key: u32, address: u64, len: usize) -> Option<(&mut Memory, usize)> {
        let region = self.tables.regions.get_mut(Memory::index_of(key) as usize)?.object()?;
        let start = Some(region.id().remote()).filter(|start| start.key() == key)?;
        let offset = usize::try_from(address.checked_sub(start.address())?).ok()?;
        region.check_bounds(offset, len).ok()?;
        Some((&mut region.device, offset))
    }

    fn is_open_to(&mut self, pd: Option<Pd>, span: Span, need: Access) -> bool {
        let Some(pd) = pd else { return false };
        let mut objects = self.tables.objects();
        objects
            .regions
            .at(Memory::index_of(span.key))
            .is_some_and(|region| region.permits(pd, need))
            && self
                .memory(span.key, span.address, span.len as usize)
                .is_some_and(|(memory, _)| memory.is_present())
    }

    fn complete_data(&mut self, qpn: Qpn, done: Done) -> Option<()> {
        let (qp, mut objects) = (*self.numbers.get(&qpn)?, self.tables.objects());
        if done.status != CompletionStatus::SUCCESS {
            objects.note_failure(qp);
        }
        (done.tag != super::posting::PROBE).then_some(())?;
        let config = *objects.qps.get(qp).ok()?.config();
        let is_receive = done.queue == Queue::Receive;
        if let Some(srq) = config.srq().filter(|_| is_receive) {
            let queue = &mut objects.srqs.get(srq).ok()?.device;
            queue.waiting -= 1;
            if queue.waiting < queue.limit {
                queue.limit = 0;
                objects.raise(AsyncEvent::SrqLimitReached(srq));
            }
        }
        let cq = if is_receive { config.receive_cq() } else { config.send_cq() };
        let queue = &mut objects.cqs.get(cq).ok()?.device;
        if queue.has_overrun || queue.entries.len() == queue.capacity {
            if !std::mem::replace(&mut queue.has_overrun, true) {
                objects.raise(AsyncEvent::CqFailed(cq));
            }
            objects.raise(AsyncEvent::QpFailed(qp));
            self.doomed.push(qpn);
            return None;
        }
        queue.entries.push_back((qp, done));
        queue.armed.take_if(|notify| wakes(*notify, &done))?;
        objects.raise(AsyncEvent::Completion(cq));
        Some(())
    }
}

pub(super) fn wakes(notify: Notify, done: &Done) -> bool {
    notify != Notify::Solicited || done.solicited || done.status != CompletionStatus::SUCCESS
}

impl Host for Resources {
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool {
        let mut objects = self.tables.objects();
        let pd =
            self.numbers.get(&qpn).and_then(|&qp| Some(objects.qps.get(qp).ok()?.config().pd()));
        self.is_open_to(pd, span, need)
    }

    fn permits_receive(&mut self, qpn: Qpn, span: Span) -> bool {
        let pd = self.numbers.get(&qpn).and_then(|&qp| self.tables.objects().receive_pd(qp).ok());
        self.is_open_to(pd, span, Access::LOCAL_WRITE)
    }

    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) -> bool {
        self.memory(key, address, into.len()).is_some_and(|(memory, at)| memory.read(at, into))
    }

    fn write(&mut self, key: u32, address: u64, from: &[u8]) -> bool {
        self.memory(key, address, from.len()).is_some_and(|(memory, at)| memory.write(at, from))
    }

    fn is_big_endian(&self) -> bool {
        cfg!(target_endian = "big")
    }

    fn complete(&mut self, qpn: Qpn, done: Done) {
        if done.signaled || done.status != CompletionStatus::SUCCESS {
            self.complete_data(qpn, done);
        }
    }

    fn raise(&mut self, qpn: Qpn, event: QpEvent) {
        let (Some(&qp), mut objects) = (self.numbers.get(&qpn), self.tables.objects()) else {
            return;
        };
        let wants_drain = objects.qps.get(qp).is_ok_and(|qp| qp.device.notify_when_drained);
        if wants_drain || event != QpEvent::SendQueueDrained {
            objects.raise(event.of(qp));
        }
    }

    fn members(&mut self, group: Gid) -> Vec<Qpn> {
        self.groups
            .range((group, Qpn::SMI)..=(group, Qpn::MULTICAST))
            .map(|&(_, qpn)| qpn)
            .collect()
    }
}
