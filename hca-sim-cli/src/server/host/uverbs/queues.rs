//! A context's completion queues, shared receive queues and queue pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use mad_core::driver::CompletionStatus;
use mad_core::qp::{QpAttributes, QpState, QpType};
use mad_core::verbs::{
    AsyncEvent, Cq, Notify, Pd, Qp, QpConfig, QpStatus, Srq, SrqConfig, Verbs, WorkCompletion,
};
use mad_core::wire::{Gid, Lid};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::{
    Capacities, Completion, CreateCq, CreateQp, CreateSrq, Mapping, Multicast, ReceiveWqe, SendWqe,
    Sge,
};
use super::device::{MAX_CQ_ENTRIES, MAX_DEPTH, MAX_QUEUES};
use super::domains::Domains;
use super::events::{Events, Kind, Pipe};
use super::ring::{Ring, RingFile};
use super::work::{WorkQueue, is_receive};
use crate::server::host::abi::errno;

struct CompletionQueue {
    cq: Cq,
    ring: Ring,
    events: Events,
    channel: Option<Events>,
    has_overrun: bool,
}

struct SharedQueue {
    srq: Srq,
    receives: WorkQueue,
    events: Events,
    max_segments: u32,
    limit: u32,
}

enum Receives {
    Own(WorkQueue),
    Shared(u32),
}

struct QueuePair {
    qp: Qp,
    sends: WorkQueue,
    receives: Receives,
    events: Events,
    capacities: Capacities,
    signals_all: bool,
    groups: BTreeSet<(Gid, Lid)>,
    /// It may be in ERR, where a receive is flushed with no packet to bring that about.
    has_failed: bool,
}

/// Each is kept under the number that the adapter gave it, which the program has as its handle.
pub(super) struct Queues {
    events: Rc<Pipe>,
    pub(super) rings: RingFile,
    cqs: BTreeMap<u32, CompletionQueue>,
    srqs: BTreeMap<u32, SharedQueue>,
    qps: BTreeMap<u32, QueuePair>,
}

fn find<T>(table: &mut BTreeMap<u32, T>, handle: u32) -> Result<&mut T> {
    table.get_mut(&handle).ok_or(Errno::INVAL)
}

fn require(is_kept: bool) -> Result<()> {
    is_kept.then_some(()).ok_or(Errno::INVAL)
}

fn require_room<T>(table: &BTreeMap<u32, T>) -> Result<()> {
    (table.len() < MAX_QUEUES as usize).then_some(()).ok_or(Errno::NOMEM)
}

fn list_len(segments: u32) -> usize {
    segments as usize * size_of::<Sge>()
}

impl Queues {
    pub(super) fn new(events: Rc<Pipe>) -> Result<Self> {
        let (cqs, srqs, qps) = Default::default();
        Ok(Self { events, rings: RingFile::new()?, cqs, srqs, qps })
    }

    pub(super) fn uses(&self, pd: Pd) -> bool {
        self.qps.values().any(|it| it.sends.domain.pd == pd)
            || self.srqs.values().any(|it| it.receives.domain.pd == pd)
    }

    /// Gives the handle and the entries.
    pub(super) fn create_cq(
        &mut self,
        verbs: &mut dyn Verbs,
        command: &CreateCq,
        channel: Option<&Rc<Pipe>>,
    ) -> Result<([u32; 2], Mapping)> {
        require((1..=MAX_CQ_ENTRIES).contains(&command.entries) && command.vector == 0)?;
        require_room(&self.cqs)?;
        let (ring, mapping) = Ring::new(command.entries, size_of::<Completion>(), &mut self.rings)?;
        // Only the program's ring is to overrun.
        let cq = verbs.create_cq(verbs.limits().max_cq_entries()).map_err(errno)?;
        let made = [cq.handle().index(), ring.capacity()];
        let events = Events::new(&self.events, command.user_handle);
        let channel = channel.map(|pipe| Events::new(pipe, command.user_handle));
        self.cqs.insert(made[0], CompletionQueue { cq, ring, events, channel, has_overrun: false });
        Ok((made, mapping))
    }

    pub(super) fn resize_cq(&mut self, handle: u32, entries: u32) -> Result<(u32, Mapping)> {
        let queue = find(&mut self.cqs, handle)?;
        require((queue.ring.unpolled().max(1)..=MAX_CQ_ENTRIES).contains(&entries))?;
        let (mut ring, mapping) = Ring::new(entries, size_of::<Completion>(), &mut self.rings)?;
        queue.ring.move_to(&mut ring);
        queue.ring = ring;
        Ok((queue.ring.capacity(), mapping))
    }

    pub(super) fn arm_cq(
        &mut self,
        verbs: &mut dyn Verbs,
        handle: u32,
        notify: Notify,
    ) -> Result<()> {
        verbs.arm_cq(find(&mut self.cqs, handle)?.cq, notify).map_err(errno)
    }

    /// Gives the counts of the completion events and the asynchronous events that have been read.
    pub(super) fn destroy_cq(&mut self, verbs: &mut dyn Verbs, handle: u32) -> Result<[u32; 2]> {
        verbs.destroy_cq(find(&mut self.cqs, handle)?.cq).map_err(errno)?;
        let queue = self.cqs.remove(&handle).ok_or(Errno::INVAL)?;
        Ok([queue.channel.map_or(0, Events::end), queue.events.end()])
    }

    /// Gives the handle, the depth and the segments.
    pub(super) fn create_srq(
        &mut self,
        verbs: &mut dyn Verbs,
        domains: &Domains,
        command: &CreateSrq,
    ) -> Result<([u32; 3], Mapping)> {
        let (domain, max_segments) = (domains.get(command.pd)?, command.max_segments.max(1));
        require(
            (1..=MAX_DEPTH).contains(&command.depth)
                && max_segments as usize <= verbs.limits().max_srq_segments(),
        )?;
        require_room(&self.srqs)?;
        let (receives, mapping) = WorkQueue::new::<ReceiveWqe>(
            domain,
            command.depth,
            list_len(max_segments),
            &mut self.rings,
        )?;
        let config = SrqConfig::new(domain.pd, receives.depth() as usize)
            .with_max_segments(max_segments as usize);
        let srq = verbs.create_srq(&config).map_err(errno)?;
        let made = [srq.handle().index(), receives.depth(), max_segments];
        let events = Events::new(&self.events, command.user_handle);
        self.srqs.insert(made[0], SharedQueue { srq, receives, events, max_segments, limit: 0 });
        Ok((made, mapping))
    }

    pub(super) fn arm_srq(&mut self, verbs: &mut dyn Verbs, handle: u32, limit: u32) -> Result<()> {
        let queue = find(&mut self.srqs, handle)?;
        verbs.arm_srq(queue.srq, limit as usize).map(|()| queue.limit = limit).map_err(errno)
    }

    /// Gives the depth, the segments and the limit.
    pub(super) fn query_srq(&mut self, handle: u32) -> Result<[u32; 3]> {
        find(&mut self.srqs, handle).map(|it| [it.receives.depth(), it.max_segments, it.limit])
    }

    pub(super) fn destroy_srq(&mut self, verbs: &mut dyn Verbs, handle: u32) -> Result<u32> {
        verbs.destroy_srq(find(&mut self.srqs, handle)?.srq).map_err(errno)?;
        Ok(self.srqs.remove(&handle).map_or(0, |queue| queue.events.end()))
    }

    /// Gives the QP's number, which is also its handle, and the mappings of its receives and sends.
    pub(super) fn create_qp(
        &mut self,
        verbs: &mut dyn Verbs,
        domains: &Domains,
        command: &CreateQp,
    ) -> Result<(u32, Capacities, [Mapping; 2])> {
        let qp_type = match command.qp_type {
            2 => QpType::Rc,
            3 => QpType::Uc,
            4 => QpType::Ud,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let (domain, limits, mut sizes) =
            (domains.get(command.pd)?, verbs.limits(), command.capacities);
        if command.has_srq != 0 {
            (sizes.receives, sizes.receive_segments) = (0, 0);
        }
        let segments = sizes.send_segments.max(sizes.receive_segments).max(1) as usize;
        require(sizes.sends.max(sizes.receives) <= MAX_DEPTH && segments <= limits.max_segments())?;
        require(sizes.inline as usize <= limits.max_inline())?;
        require_room(&self.qps)?;
        let mut config =
            QpConfig::new(qp_type, domain.pd, find(&mut self.cqs, command.send_cq)?.cq)
                .with_receive_cq(find(&mut self.cqs, command.receive_cq)?.cq)
                .with_max_segments(segments)
                .with_max_inline(sizes.inline as usize);

        let mut mappings = [Mapping { offset: 0, len: 0, padding: 0 }; 2];
        let receives = if command.has_srq != 0 {
            config = config.with_srq(find(&mut self.srqs, command.srq)?.srq);
            Receives::Shared(command.srq)
        } else {
            let (queue, mapping) = WorkQueue::new::<ReceiveWqe>(
                domain,
                sizes.receives,
                list_len(sizes.receive_segments),
                &mut self.rings,
            )?;
            (sizes.receives, mappings[0]) = (queue.depth(), mapping);
            Receives::Own(queue)
        };
        let data_len = list_len(sizes.send_segments.max(1)).max(sizes.inline as usize);
        let (sends, mapping) =
            WorkQueue::new::<SendWqe>(domain, sizes.sends, data_len, &mut self.rings)?;
        (sizes.sends, mappings[1]) = (sends.depth(), mapping);

        let config = config
            .with_send_depth(sizes.sends as usize)
            .with_receive_depth(sizes.receives as usize);
        let (qp, events) = (
            verbs.create_qp(&config).map_err(errno)?,
            Events::new(&self.events, command.user_handle),
        );
        let (signals_all, groups) = (command.signals_all != 0, BTreeSet::new());
        let pair = QueuePair {
            qp,
            sends,
            receives,
            events,
            capacities: sizes,
            signals_all,
            groups,
            has_failed: false,
        };
        self.qps.insert(qp.number().get(), pair);
        Ok((qp.number().get(), sizes, mappings))
    }

    /// Gives the program's name for the QP.
    pub(super) fn modify_qp(
        &mut self,
        verbs: &mut dyn Verbs,
        handle: u32,
        attributes: &QpAttributes,
    ) -> Result<u64> {
        let pair = find(&mut self.qps, handle)?;
        // The query tells the driver of a move that the adapter made by itself.
        verbs
            .query_qp(pair.qp)
            .and_then(|_| verbs.modify_qp(pair.qp, attributes))
            .map_err(errno)?;
        let state = verbs.query_qp(pair.qp).map_err(errno)?.state();
        pair.has_failed = state == QpState::Error;
        if state == QpState::Reset {
            pair.sends.reset();
            if let Receives::Own(receives) = &mut pair.receives {
                receives.reset();
            }
        }
        Ok(pair.events.user_handle)
    }

    /// Also says whether it signals all sends.
    pub(super) fn query_qp(
        &mut self,
        verbs: &mut dyn Verbs,
        handle: u32,
    ) -> Result<(QpStatus, Capacities, bool)> {
        let pair = find(&mut self.qps, handle)?;
        Ok((verbs.query_qp(pair.qp).map_err(errno)?, pair.capacities, pair.signals_all))
    }

    pub(super) fn set_membership(
        &mut self,
        verbs: &mut dyn Verbs,
        command: &Multicast,
        is_member: bool,
    ) -> Result<()> {
        let (pair, gid, lid) = (
            find(&mut self.qps, command.qp)?,
            Gid::from_octets(command.gid),
            Lid::new(command.lid),
        );
        match is_member {
            true => verbs
                .attach_multicast(pair.qp, gid, lid)
                .map(|()| _ = pair.groups.insert((gid, lid))),
            false if !pair.groups.remove(&(gid, lid)) => return Err(Errno::INVAL),
            false => verbs.detach_multicast(pair.qp, gid, lid),
        }
        .map_err(errno)
    }

    /// Detaches it from its groups, as Linux does.
    pub(super) fn destroy_qp(&mut self, verbs: &mut dyn Verbs, handle: u32) -> Result<u32> {
        let pair = self.qps.remove(&handle).ok_or(Errno::INVAL)?;
        pair.groups.iter().for_each(|&(gid, lid)| _ = verbs.detach_multicast(pair.qp, gid, lid));
        verbs.destroy_qp(pair.qp).map_err(errno)?;
        Ok(pair.events.end())
    }

    pub(super) fn post_sends(
        &mut self,
        verbs: &mut dyn Verbs,
        domains: &Domains,
        handle: u32,
    ) -> Result<()> {
        let pair = find(&mut self.qps, handle)?;
        pair.sends.post_sends(domains, verbs, pair.qp, pair.signals_all)
    }

    /// The provider rings no doorbell for receives.
    pub(super) fn has_receives(&self) -> bool {
        let has_own =
            |pair: &QueuePair| matches!(&pair.receives, Receives::Own(it) if it.has_input());
        self.qps.values().any(has_own) || self.srqs.values().any(|it| it.receives.has_input())
    }

    pub(super) fn post_receives(&mut self, verbs: &mut dyn Verbs, domains: &Domains) {
        for pair in self.qps.values_mut() {
            if let Receives::Own(queue) = &mut pair.receives
                && queue.has_input()
            {
                queue.post_receives(domains, |work| verbs.post_recv(pair.qp, work));
            }
        }
        for queue in self.srqs.values_mut() {
            queue.receives.post_receives(domains, |work| verbs.post_srq_recv(queue.srq, work));
        }
    }

    pub(super) fn may_flush_receives(&self) -> bool {
        self.qps.values().any(|pair| pair.has_failed && matches!(pair.receives, Receives::Own(_)))
    }

    /// Moves the adapter's completions to the program's rings.
    pub(super) fn deliver_completions(&mut self, verbs: &mut dyn Verbs) {
        let mut batch = [WorkCompletion::default(); 16];
        for queue in self.cqs.values_mut() {
            while let Ok(count @ 1..) = verbs.poll_cq(queue.cq, &mut batch) {
                for done in &batch[..count] {
                    let Some(pair) = self.qps.get_mut(&done.qpn().get()) else { continue };
                    let source = match &mut pair.receives {
                        _ if !is_receive(done) => Some(&mut pair.sends),
                        Receives::Own(receives) => Some(receives),
                        Receives::Shared(srq) => self.srqs.get_mut(srq).map(|it| &mut it.receives),
                    };
                    let Some(entry) = source.and_then(|it| it.complete(done)) else { continue };
                    pair.has_failed |= done.status() != CompletionStatus::SUCCESS;
                    if queue.has_overrun || !queue.ring.push(entry.as_bytes()) {
                        queue.overrun(verbs, pair);
                    }
                }
            }
        }
    }

    /// Says whether the event was for one of these queues.
    pub(super) fn deliver_event(&mut self, event: AsyncEvent) -> bool {
        let (cq, srq) = (|it: Cq| it.handle().index(), |it: Srq| it.handle().index());
        let (qp, kind) = match event {
            AsyncEvent::Completion(it) => {
                return self
                    .cqs
                    .get_mut(&cq(it))
                    .map(|it| it.channel.as_mut().map(|it| it.raise(0)))
                    .is_some();
            }
            AsyncEvent::CqFailed(it) => {
                return self
                    .cqs
                    .get_mut(&cq(it))
                    .map(|it| it.events.raise(Kind::CqError as u32))
                    .is_some();
            }
            AsyncEvent::SrqLimitReached(it) | AsyncEvent::SrqFailed(it) => {
                let Some(queue) = self.srqs.get_mut(&srq(it)) else { return false };
                let kind = if event == AsyncEvent::SrqFailed(it) {
                    Kind::SrqError
                } else {
                    Kind::SrqLimitReached
                };
                queue.limit = 0;
                queue.events.raise(kind as u32);
                return true;
            }
            AsyncEvent::Established(qp) => (qp, Kind::Established),
            AsyncEvent::SendQueueDrained(qp) => (qp, Kind::SendQueueDrained),
            AsyncEvent::PathMigrated(qp) => (qp, Kind::PathMigrated),
            AsyncEvent::MigrationFailed(qp) => (qp, Kind::MigrationError),
            AsyncEvent::InvalidRequest(qp) => (qp, Kind::QpRequestError),
            AsyncEvent::AccessError(qp) => (qp, Kind::QpAccessError),
            AsyncEvent::QpFailed(qp) => (qp, Kind::QpFatal),
            AsyncEvent::LastReceive(qp) => (qp, Kind::LastReceive),
            _ => return true,
        };
        let Some(pair) = self.qps.get_mut(&qp.number().get()) else { return false };
        pair.has_failed |=
            matches!(kind, Kind::QpRequestError | Kind::QpAccessError | Kind::QpFatal);
        pair.events.raise(kind as u32);
        true
    }

    pub(super) fn close(mut self, verbs: &mut dyn Verbs) {
        while let Some((&handle, _)) = self.qps.first_key_value() {
            let _ = self.destroy_qp(verbs, handle);
        }
        self.srqs.values().for_each(|it| _ = verbs.destroy_srq(it.srq));
        self.cqs.values().for_each(|it| _ = verbs.destroy_cq(it.cq));
    }
}

impl CompletionQueue {
    /// The queue takes no more, and each QP that comes to it fails.
    fn overrun(&mut self, verbs: &mut dyn Verbs, pair: &mut QueuePair) {
        if !std::mem::replace(&mut self.has_overrun, true) {
            self.events.raise(Kind::CqError as u32);
        }
        if verbs.query_qp(pair.qp).is_ok_and(|status| status.state() != QpState::Error) {
            let _ = verbs.modify_qp(pair.qp, &QpAttributes::new().state(QpState::Error));
            pair.has_failed = true;
            pair.events.raise(Kind::QpFatal as u32);
        }
    }
}
