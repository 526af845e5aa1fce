//! Takes work requests from a program's ring to the adapter, and turns their ends into completions.

use std::collections::BTreeMap;

use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::{
    Datagram, Payload, Qp, ReceiveWork, RemoteAddress, Segment, SendWork, Verbs, WorkCompletion,
    WorkKind,
};
use mad_core::wire::{QKey, Qpn};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros};

use super::abi::{
    AtomicOperands, Completion, DatagramOperands, Dma, Mapping, RdmaOperands, ReceiveWqe, SendWqe,
    Sge,
};
use super::domains::{Domain, Domains};
use super::ring::{Ring, RingFile};

const WRITE: u32 = 0;
const WRITE_WITH_IMMEDIATE: u32 = 1;
const SEND: u32 = 2;
const SEND_WITH_IMMEDIATE: u32 = 3;
const READ: u32 = 4;
const COMPARE_SWAP: u32 = 5;
const FETCH_ADD: u32 = 6;

const FENCE: u32 = 1;
const SIGNALED: u32 = 2;
const SOLICITED: u32 = 4;
const INLINE: u32 = 8;

const HAS_GRH: u32 = 1;
const HAS_IMMEDIATE: u32 = 2;

/// The lowest bit of a work id, by which even a failed completion tells its queue.
const IS_RECEIVE: u64 = 1;

pub(super) fn is_receive(done: &WorkCompletion) -> bool {
    done.id().get() & IS_RECEIVE != 0
}

struct Posted {
    /// The program's.
    id: u64,
    len: u32,
    /// The request made no sense, and one that fails took its place.
    is_invalid: bool,
}

pub(super) struct WorkQueue {
    ring: Ring,
    pub(super) domain: Domain,
    posted: BTreeMap<u64, Posted>,
    last_id: u64,
    entry: Vec<u8>,
}

impl WorkQueue {
    /// `data_len` is the room for a request's segments or inline bytes.
    pub(super) fn new<Wqe>(
        domain: Domain,
        depth: u32,
        data_len: usize,
        rings: &mut RingFile,
    ) -> Result<(Self, Mapping)> {
        let (ring, mapping) = Ring::new(depth, size_of::<Wqe>() + data_len, rings)?;
        Ok((Self { ring, domain, posted: BTreeMap::new(), last_id: 0, entry: Vec::new() }, mapping))
    }

    pub(super) fn depth(&self) -> u32 {
        self.ring.capacity()
    }

    pub(super) fn has_input(&self) -> bool {
        self.ring.waiting() != 0
    }

    /// Forgets all work, as a QP does that is reset.
    pub(super) fn reset(&mut self) {
        self.posted.clear();
        self.ring.discard_waiting();
        self.ring.release(0);
    }

    /// The adapter's queue is as deep as the ring, so only a damaged ring has more than fits.
    fn take(&mut self, kind: u64) -> WorkId {
        self.ring.take(&mut self.entry);
        self.last_id += 2;
        WorkId::new(self.last_id | kind)
    }

    fn segments(
        &self,
        domains: &Domains,
        dma: &Dma,
        data: &[u8],
        writes: bool,
    ) -> Option<Vec<Segment>> {
        let list = data.get(..(dma.segments as usize).checked_mul(size_of::<Sge>())?)?;
        let sges =
            list.chunks(size_of::<Sge>()).filter_map(|bytes| Sge::read_from_bytes(bytes).ok());
        Some(
            sges.filter(|sge| sge.len != 0)
                .map(|sge| domains.segment(&self.domain, &sge, writes))
                .collect(),
        )
    }

    /// Posts all that waits in the ring. What the queue's state forbids is dropped.
    pub(super) fn post_receives(
        &mut self,
        domains: &Domains,
        mut post: impl FnMut(&[ReceiveWork<'_>]) -> std::result::Result<usize, DriverError>,
    ) {
        for _ in 0..self.ring.waiting() {
            let id = self.take(IS_RECEIVE);
            let (wqe, data) =
                ReceiveWqe::read_from_prefix(&self.entry).expect("an entry has a WQE");
            let segments = self.segments(domains, &wqe.dma, data, true);
            let is_invalid = segments.is_none_or(|it| post(&[ReceiveWork::new(id, &it)]).is_err());
            if !is_invalid || post(&[ReceiveWork::new(id, &[self.domain.absent(u32::MAX)])]).is_ok()
            {
                self.posted.insert(id.get(), Posted { id: wqe.id, len: 0, is_invalid });
            }
        }
        self.ring.release(self.posted.len());
    }

    /// As [`post_receives`](Self::post_receives), and says if anything was dropped.
    pub(super) fn post_sends(
        &mut self,
        domains: &Domains,
        verbs: &mut dyn Verbs,
        qp: Qp,
        signals_all: bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for _ in 0..self.ring.waiting() {
            let id = self.take(0);
            let (mut wqe, data) =
                SendWqe::read_from_prefix(&self.entry).expect("an entry has a WQE");
            wqe.flags |= if signals_all { SIGNALED } else { 0 };
            let len = self.post_send(domains, (verbs, qp), id, &wqe, data);
            if len.is_some() || self.post_failure(verbs, qp, id) {
                self.posted.insert(
                    id.get(),
                    Posted { id: wqe.id, len: len.unwrap_or(0), is_invalid: len.is_none() },
                );
            } else {
                outcome = Err(Errno::INVAL);
            }
        }
        self.ring.release(self.posted.len());
        outcome
    }

    /// Gives the message's length.
    fn post_send(
        &self,
        domains: &Domains,
        (verbs, qp): (&mut dyn Verbs, Qp),
        id: WorkId,
        wqe: &SendWqe,
        data: &[u8],
    ) -> Option<u32> {
        let writes = wqe.opcode >= READ;
        // `ibv_wr_set_inline_data` sets no flag.
        let is_inline = !writes && (wqe.flags & INLINE != 0 || wqe.dma.segments == 0);
        let segments =
            if is_inline { Vec::new() } else { self.segments(domains, &wqe.dma, data, writes)? };
        let (payload, len) = match is_inline {
            true => (Payload::Inline(data.get(..wqe.dma.len as usize)?), wqe.dma.len),
            // Old providers add up the length of a list wrongly.
            false => (
                Payload::Segments(&segments),
                segments.iter().fold(0u32, |sum, it| sum.saturating_add(it.size())),
            ),
        };
        let (rdma, _) = RdmaOperands::read_from_prefix(&wqe.operands).ok()?;
        let (atomic, _) = AtomicOperands::read_from_prefix(&wqe.operands).ok()?;
        let (remote, target) = (
            RemoteAddress::new(rdma.address, rdma.key),
            RemoteAddress::new(atomic.address, atomic.key),
        );
        let mut work = match (wqe.opcode, &segments[..]) {
            (SEND | SEND_WITH_IMMEDIATE, _) => SendWork::send(id, payload),
            (WRITE | WRITE_WITH_IMMEDIATE, _) => SendWork::write(id, payload, remote),
            (READ, into) => SendWork::read(id, into, remote),
            (COMPARE_SWAP, [old]) => {
                SendWork::compare_swap(id, old, target, atomic.compare_or_add, atomic.swap)
            }
            (FETCH_ADD, [old]) => SendWork::fetch_add(id, old, target, atomic.compare_or_add),
            _ => return None,
        };
        if matches!(wqe.opcode, SEND_WITH_IMMEDIATE | WRITE_WITH_IMMEDIATE) {
            work = work.with_immediate(u32::from_be_bytes(wqe.immediate));
        }
        if qp.qp_type() == QpType::Ud {
            let (to, _) = DatagramOperands::read_from_prefix(&wqe.operands).ok()?;
            let qpn = Qpn::new(to.qpn & 0xff_ffff);
            work = work.to(Datagram::new(domains.address_handle(to.ah)?, qpn, QKey::new(to.qkey)));
        }
        let has = |flag| wqe.flags & flag != 0;
        let work = work
            .with_signaled(has(SIGNALED))
            .with_solicited(has(SOLICITED))
            .with_fenced(has(FENCE));
        verbs.post_send(qp, &[work]).ok().map(|_| len)
    }

    fn post_failure(&self, verbs: &mut dyn Verbs, qp: Qp, id: WorkId) -> bool {
        let absent = [self.domain.absent(1)];
        let mut work = SendWork::send(id, &absent);
        if qp.qp_type() == QpType::Ud {
            work = work.to(Datagram::new(self.domain.nowhere, Qpn::MULTICAST, QKey::new(0)));
        }
        verbs.post_send(qp, &[work]).is_ok()
    }

    /// Frees the request's place, and those of the unsignaled sends before it.
    pub(super) fn complete(&mut self, done: &WorkCompletion) -> Option<Completion> {
        let posted = self.posted.remove(&done.id().get())?;
        while !is_receive(done)
            && let Some(older) = self.posted.first_entry().filter(|it| *it.key() < done.id().get())
        {
            older.remove();
        }
        self.ring.release(self.posted.len());

        let status = match done.status() {
            CompletionStatus::LOCAL_PROTECTION_ERROR if posted.is_invalid => {
                CompletionStatus::LOCAL_QP_OPERATION_ERROR
            }
            status => status,
        };
        let mut entry = Completion {
            id: posted.id,
            status: status.get().into(),
            opcode: match done.kind() {
                Some(WorkKind::Write) => 1,
                Some(WorkKind::Read) => 2,
                Some(WorkKind::CompareSwap) => 3,
                Some(WorkKind::FetchAdd) => 4,
                Some(WorkKind::ReceiveWrite) => 129,
                _ => 128 * u32::from(is_receive(done)),
            },
            vendor_code: done.vendor_code(),
            len: done.length().max(posted.len),
            immediate: done.immediate().unwrap_or(0).to_be_bytes(),
            qpn: done.qpn().get(),
            flags: done.immediate().map_or(0, |_| HAS_IMMEDIATE),
            ..Completion::new_zeroed()
        };
        if let Some(source) = done.source() {
            entry.flags |= if source.has_grh() { HAS_GRH } else { 0 };
            (entry.source_qp, entry.source_lid) =
                (source.source_qp().get(), source.source_lid().get());
            (entry.service_level, entry.path_bits) = (source.service_level(), source.path_bits());
            entry.pkey_index = source.pkey_index();
        }
        Some(entry)
    }
}
