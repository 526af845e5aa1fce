//! The objects of `Verbs`. `mad-core`'s tables name and check them; here each meets its rings.

mod multicast;
mod qp;
mod region;
mod requests;
mod srq;

use mad_core::driver::{DriverError, WorkId};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::provider::{Backing, Objects, Provider, Table, post_each, require};
use mad_core::verbs::{
    AsyncEvent, Cq, Payload, Qp, QpConfig, ReceiveWork, Region, RemoteAddress, Segment, SendWork,
    Srq, SrqConfig, WorkCompletion,
};
use mad_core::wire::{Gid, Qpn};

pub(crate) use self::multicast::{Attachment, Groups};
use self::qp::Probe;
pub(crate) use self::qp::{DataQp, port_of, work_completion};
pub(crate) use self::region::{MemoryRegion, NewRegion};
pub(crate) use self::requests::{Request, Requests};
pub(crate) use self::srq::SharedQueue;
use crate::Result;
use crate::hca::{Hca, Zone};
use crate::hw::PORTS;
use crate::hw::address::AddressVector;
use crate::hw::entries::{Cqe, Subject, event};
use crate::hw::qp_context::Bindings;
use crate::hw::wqe::DataSegment;
use crate::placement::SPECIAL_QPS;
use crate::port::Port;
use crate::queue::{CompletionQueue, Poster, Purpose, STRAY_CQE, Side};
use crate::runs::Run;

pub(crate) struct Tavor;

impl Provider for Tavor {
    type Region = MemoryRegion;
    /// Each send copies it into its QP's buffer, so a handle takes no DMA memory.
    type AddressHandle = AddressVector;
    type Cq = CompletionQueue;
    type Srq = SharedQueue;
    type Qp = DataQp;
}

pub(crate) struct Zones {
    pub queues: Zone,
    pub regions: Zone,
}

/// The tables of data objects, lent together for one call.
pub(crate) struct Data<'a> {
    pub objects: Objects<'a, Tavor>,
    pub requests: Requests<'a>,
    pub groups: Groups<'a>,
    pub zones: &'a Zones,
    pub ports: &'a [Option<Port>],
}

/// Segments that have been checked, in the card's terms.
fn resolve<'a>(
    regions: &'a mut Table<'_, Region, MemoryRegion>,
    segments: &'a [Segment],
) -> impl Iterator<Item = DataSegment> {
    segments.iter().filter_map(|segment| {
        let start = regions.at(segment.region().index())?.id().remote();
        let address = start.plus(segment.offset() as u64).address();
        Some(DataSegment::new(start.key(), address, segment.size()))
    })
}

/// Posts a batch with one doorbell.
fn post_batch<W>(
    hca: &mut Hca<'_>,
    work: &[W],
    mut post: impl FnMut(&mut Hca<'_>, &mut Poster, &W) -> Result,
) -> Result<usize> {
    hca.bus().ensure_running()?;
    let mut poster = Poster::default();
    let taken = post_each(work, |work| post(hca, &mut poster, work));
    poster.finish(hca);
    taken
}

impl Data<'_> {
    pub(crate) fn create_cq(&mut self, hca: &mut Hca<'_>, entries: usize) -> Result<Cq> {
        self.objects.create_cq(entries, |handle| {
            // One entry always stays empty.
            let entries = (entries as u32).max(1).wrapping_add(1).next_power_of_two();
            CompletionQueue::new(
                hca,
                &self.zones.queues,
                handle.index().wrapping_add(PORTS),
                entries,
            )
        })
    }

    pub(crate) fn create_srq(&mut self, hca: &mut Hca<'_>, config: &SrqConfig) -> Result<Srq> {
        self.objects.create_srq(config, |handle| {
            let place =
                (&self.zones.queues, handle.index(), hca.setup.resources.pd_number(config.pd()));
            let shape = (config.depth() as u32, config.max_segments() as u32);
            SharedQueue::new(hca, &mut self.requests, place, shape)
        })
    }

    pub(crate) fn destroy_srq(&mut self, hca: &mut Hca<'_>, srq: Srq) -> Result {
        let run = self.objects.destroy_srq(srq)?.destroy(hca);
        self.release_all(&run);
        self.requests.taken.give_back(run);
        Ok(())
    }

    pub(crate) fn create_qp(&mut self, hca: &mut Hca<'_>, config: &QpConfig) -> Result<Qp> {
        self.objects.create_qp(config, |handle| {
            let place = (&self.zones.queues, handle.index().wrapping_add(SPECIAL_QPS));
            let qp = DataQp::new(hca, &mut self.requests, place, config)?;
            Ok((mad_core::wire::Qpn::new(qp.pair.settings.qpn), qp))
        })
    }

    pub(crate) fn destroy_qp(&mut self, hca: &mut Hca<'_>, qp: Qp) -> Result {
        let config = *self.objects.qps.get(qp)?.config();
        let DataQp { mut pair, run, .. } = self.objects.destroy_qp(qp)?;
        let qpn = pair.settings.qpn;
        pair.destroy(hca);
        self.discard_work(hca, &config, qpn, &run);
        self.requests.taken.give_back(run);
        Ok(())
    }

    pub(crate) fn modify_qp(&mut self, hca: &mut Hca<'_>, qp: Qp, to: &QpAttributes) -> Result {
        let change = self.objects.check_modify(qp, to)?;
        let Objects { qps, cqs, srqs, .. } = &mut self.objects;
        let qp = qps.get(qp)?;
        let config = *qp.config();
        let send_cq = cqs.get(config.send_cq())?.device.cqn;
        let mut bindings = Bindings::new(send_cq, cqs.get(config.receive_cq())?.device.cqn);
        bindings.srq = config.srq().and_then(|srq| Some(srqs.get(srq).ok()?.device.srqn));
        qp.device.modify(hca, self.ports, &change, bindings)?;
        qp.set_state(change.to());
        if change.to() == QpState::Reset {
            let (id, run) = (qp.id(), core::mem::take(&mut qp.device.run));
            self.discard_work(hca, &config, id.number().get(), &run);
            self.objects.qps.get(id)?.device.run = run;
        }
        Ok(())
    }

    /// Forgets the work and the completions of a QP that the card has just reset.
    fn discard_work(&mut self, hca: &mut Hca<'_>, config: &QpConfig, qpn: u32, run: &Run) {
        let Objects { cqs, srqs, .. } = &mut self.objects;
        let mut srq = config.srq().and_then(|srq| srqs.get(srq).ok());
        for cq in [config.send_cq(), config.receive_cq()] {
            let Ok(cq) = cqs.get(cq) else { continue };
            cq.device.clean(hca, qpn, &mut |hca, cqe| {
                if let Some(srq) = srq.as_mut().filter(|_| !cqe.is_send()) {
                    srq.device.repost(hca, &mut self.requests, cqe.wqe_address());
                }
            });
        }
        self.release_all(run);
    }

    fn release_all(&mut self, run: &Run) {
        for request in run.of(self.requests.requests) {
            self.objects.release(core::mem::take(&mut request.holds));
        }
    }

    pub(crate) fn post_send(
        &mut self,
        hca: &mut Hca<'_>,
        qp: Qp,
        work: &[SendWork<'_>],
    ) -> Result<usize> {
        post_batch(hca, work, |hca, poster, work| {
            if !self.objects.qps.get(qp)?.device.has_room() {
                return Err(DriverError::Exhausted("the send queue"));
            }
            let holds = self.objects.hold_send(qp, work)?;
            let Objects { qps, regions, address_handles, .. } = &mut self.objects;
            let handle =
                work.destination().and_then(|to| address_handles.get(to.address_handle()).ok());
            let segments =
                if let Payload::Segments(segments) = work.payload() { segments } else { &[] };
            let (qp, request) = (&mut qps.get(qp)?.device, (work, handle.map(|ah| &ah.device)));
            let posted = qp.post_send(
                hca,
                (&mut self.requests, poster),
                request,
                &mut resolve(regions, segments),
            );
            match posted.ok().and_then(|entry| qp.holds(&mut self.requests, Side::Send, entry)) {
                Some(place) => *place = holds,
                None => self.objects.release(holds),
            }
            posted.map(drop)
        })
    }

    /// A probe is unsignaled, as its CQE would take room in the caller's CQ. So if no later send
    /// retires it, the next probe does, once the card's PSNs show that it has ended.
    pub(crate) fn probe(&mut self, hca: &mut Hca<'_>, id: Qp) -> Result {
        self.objects.check_probe(id)?;
        let qp = &mut self.objects.qps.get(id)?.device;
        let (psn, is_idle) = qp.progress(hca)?;
        if let Some(last) = qp.probe {
            let queue = qp.pair.queue(Side::Send, qp.run.of(self.requests.slots));
            let ring = *queue.ring;
            let is_silent = |at: &usize| {
                queue.slots.get(*at).is_some_and(|it| it.purpose == Purpose::Unsignaled)
            };
            let position = ring
                .oldest(ring.posted)
                .take_while(is_silent)
                .position(|at| at == last.entry as usize);
            let position = position.filter(|_| is_idle && psn != last.psn);
            let count = position.ok_or(DriverError::Exhausted("the room for a probe"))? as u32;
            queue.ring.retire(count.wrapping_add(1));
            qp.probe = None;
            for entry in ring.oldest(count) {
                let qp = &self.objects.qps.get(id)?.device;
                let holds =
                    qp.holds(&mut self.requests, Side::Send, entry as u32).map(core::mem::take);
                self.objects.release(holds.unwrap_or_default());
            }
        }
        let qp = &mut self.objects.qps.get(id)?.device;
        let write = SendWork::write(WorkId::new(0), &[], RemoteAddress::new(0, 0));
        let posted = post_batch(hca, &[write.with_signaled(false)], |hca, poster, work| {
            let queues = (&mut self.requests, poster);
            let entry = qp.post_send(hca, queues, (work, None), &mut core::iter::empty())?;
            qp.probe = Some(Probe { entry, psn });
            Ok(())
        });
        posted.map(drop)
    }

    pub(crate) fn post_recv(
        &mut self,
        hca: &mut Hca<'_>,
        qp: Qp,
        work: &[ReceiveWork<'_>],
    ) -> Result<usize> {
        post_batch(hca, work, |hca, poster, work| {
            let holds = self.objects.hold_receive(qp, work)?;
            let Objects { qps, regions, .. } = &mut self.objects;
            let qp = &mut qps.get(qp)?.device;
            let queue = qp.pair.queue(Side::Receive, qp.run.of(self.requests.slots));
            let entry = queue.ring.next();
            let posted =
                poster.receive(hca, queue, work.id(), &mut resolve(regions, work.segments()));
            match posted.ok().and_then(|()| qp.holds(&mut self.requests, Side::Receive, entry)) {
                Some(place) => *place = holds,
                None => self.objects.release(holds),
            }
            posted
        })
    }

    pub(crate) fn post_srq_recv(
        &mut self,
        hca: &mut Hca<'_>,
        srq: Srq,
        work: &[ReceiveWork<'_>],
    ) -> Result<usize> {
        post_batch(hca, work, |hca, poster, work| {
            self.objects.srqs.get(srq)?.device.ensure_room()?;
            let request = (work.id(), self.objects.hold_srq_receive(srq, work)?);
            let Objects { srqs, regions, .. } = &mut self.objects;
            let data = &mut resolve(regions, work.segments());
            srqs.get(srq)?.device.post(hca, (&mut self.requests, poster), request, data);
            Ok(())
        })
    }

    pub(crate) fn poll_cq(
        &mut self,
        hca: &mut Hca<'_>,
        cq: Cq,
        into: &mut [WorkCompletion],
    ) -> Result<usize> {
        let mut count = 0usize;
        while let Some(completion) = into.get_mut(count) {
            let next =
                self.objects.cqs.get(cq)?.device.peek(hca).transpose().map(|cqe| {
                    self.complete(hca, cq, &cqe?).map_err(|cause| hca.bus().fail(cause))
                });
            match next {
                Some(Ok(Some(next))) => *completion = next,
                Some(Ok(None)) => continue,
                // Every error lasts, so the next poll reports it.
                Some(Err(error)) if count == 0 => return Err(error),
                _ => break,
            }
            count = count.wrapping_add(1);
        }
        if hca.bus().ensure_running().is_ok() {
            let queue = &mut self.objects.cqs.get(cq)?.device;
            queue.report(hca, 0);
            // With entries left, it could fire again for those.
            if queue.is_watched && queue.unread(hca, 0).is_none() {
                queue.watch(hca);
            }
        }
        hca.bus().note_poll(count == 0).map(|()| count)
    }

    /// Ends the work request that a CQ's oldest CQE names; `None` if that is a probe. An error is
    /// the card's fault.
    fn complete(&mut self, hca: &mut Hca<'_>, cq: Cq, cqe: &Cqe) -> Result<Option<WorkCompletion>> {
        let Objects { qps, cqs, srqs, .. } = &mut self.objects;
        let index = hca.setup.resources.qps.index(cqe.qpn()).wrapping_sub(SPECIAL_QPS);
        let qp = qps.at(index).filter(|qp| qp.id().number().get() == cqe.qpn()).ok_or(STRAY_CQE)?;
        let (side, its_cq, srq) = match cqe.is_send() {
            true => (Side::Send, qp.config().send_cq(), None),
            false => (Side::Receive, qp.config().receive_cq(), qp.config().srq()),
        };
        let queue = &mut cqs.get(cq).ok().filter(|_| its_cq == cq).ok_or(STRAY_CQE)?.device;
        let (id, DataQp { pair, run, probe, .. }) = (qp.id(), &mut qp.device);
        if let Some(srq) = srq {
            let srq = &mut srqs.get(srq)?.device;
            let (entry, slot) =
                srq.posted_at(&mut self.requests, cqe.wqe_address()).ok_or(STRAY_CQE)?;
            queue.take_shared(hca, &slot, cqe)?;
            let (holds, settings) = (srq.free(hca, &mut self.requests, entry), pair.settings);
            self.objects.release(holds.unwrap_or_default());
            return Ok(Some(work_completion(&settings, &slot, cqe)));
        }
        let finished = queue.take(hca, pair.queue(side, run.of(self.requests.slots)), cqe)?;
        let completion = work_completion(&pair.settings, &finished.slot, cqe);
        let is_retired = |probe: &mut Probe| {
            cqe.is_send()
                && finished.ring.oldest(finished.retired).any(|at| at == probe.entry as usize)
        };
        let is_probe = probe.take_if(is_retired).is_some_and(|probe| probe.entry == finished.entry);
        let requests = pair.rings.part(side, run.of(self.requests.requests));
        for entry in finished.ring.oldest(finished.retired) {
            let holds = requests.get_mut(entry).map(|request| core::mem::take(&mut request.holds));
            self.objects.release(holds.unwrap_or_default());
        }
        if cqe.error().is_some() {
            self.objects.note_failure(id);
        }
        Ok((!is_probe).then_some(completion))
    }

    pub(crate) fn detach_multicast(&mut self, hca: &mut Hca<'_>, qp: Qp, group: Gid) -> Result {
        let index = self.groups.find(qp, group);
        require(index.is_some(), "the QP is not attached to that group")?;
        index.into_iter().for_each(|index| self.groups.detach(hca, index));
        self.objects.count_group(qp, -1)
    }

    pub(crate) fn claim_connection(&mut self, hca: &mut Hca<'_>, qpn: Qpn) -> Option<()> {
        let Objects { qps, cqs, .. } = &mut self.objects;
        let qp = qps.at(hca.setup.resources.qps.index(qpn.get()).wrapping_sub(SPECIAL_QPS));
        let qp = qp.filter(|qp| qp.id().number() == qpn)?;
        qp.claim_connection();
        let cq = &mut cqs.get(qp.config().send_cq()).ok()?.device;
        cq.is_watched = true;
        cq.watch(hca);
        Some(())
    }

    /// Tells the CM of the QPs whose failures wait in a CQ, which its owner may never poll.
    fn find_failures(&mut self, hca: &mut Hca<'_>, cq: Cq) -> Option<()> {
        for position in 0..u32::MAX {
            let cqe = self.objects.cqs.get(cq).ok()?.device.unread(hca, position)?;
            let index = hca.setup.resources.qps.index(cqe.qpn()).wrapping_sub(SPECIAL_QPS);
            if let Some(qp) = cqe.error().and_then(|_| Some(self.objects.qps.at(index)?.id())) {
                self.objects.note_failure(qp);
            }
        }
        None
    }

    /// Keeps an event for its object's owner; `None` if there is no such object.
    pub(crate) fn on_event(&mut self, hca: &mut Hca<'_>, subject: Subject, kind: u8) -> Option<()> {
        let (resources, objects) = (&hca.setup.resources, &mut self.objects);
        let event = match subject {
            Subject::Cq(cqn) => {
                let cq = objects.cqs.at(resources.cqs.index(cqn).wrapping_sub(PORTS));
                let cq = cq.filter(|cq| cq.device.cqn == cqn)?;
                cq.device.on_event(hca, kind);
                let id = cq.id();
                match kind {
                    // An owner that awaits the event polls, and so finds the failures.
                    event::COMPLETION if core::mem::take(&mut cq.device.is_awaited) => {
                        AsyncEvent::Completion(id)
                    }
                    event::COMPLETION => return self.find_failures(hca, id).or(Some(())),
                    _ => AsyncEvent::CqFailed(id),
                }
            }
            Subject::Srq(srqn) => {
                let srq = objects.srqs.at(resources.srqs.index(srqn));
                let srq = srq.filter(|srq| srq.device.srqn == srqn)?.id();
                match kind {
                    event::SRQ_LIMIT => AsyncEvent::SrqLimitReached(srq),
                    _ => AsyncEvent::SrqFailed(srq),
                }
            }
            Subject::Qp(qpn) => {
                let qp = objects.qps.at(resources.qps.index(qpn).wrapping_sub(SPECIAL_QPS));
                let qp = qp.filter(|qp| qp.id().number().get() == qpn)?;
                let id = qp.id();
                qp.device.on_event(kind)(id)
            }
            Subject::Port { .. } => return None,
        };
        objects.raise(event);
        Some(())
    }

    /// Takes every object back from the firmware, users before what they use.
    pub(crate) fn destroy_all(&mut self, hca: &mut Hca<'_>) -> Result {
        while let Some(&Attachment { qp, group, .. }) = self.groups.0.iter().flatten().next() {
            self.detach_multicast(hca, qp, group)?;
        }
        let mut from = [0; 4];
        let [qps, srqs, cqs, regions] = &mut from;
        while let Some(qp) = self.objects.qps.next_from(qps) {
            self.destroy_qp(hca, qp)?;
        }
        while let Some(srq) = self.objects.srqs.next_from(srqs) {
            self.destroy_srq(hca, srq)?;
        }
        while let Some(cq) = self.objects.cqs.next_from(cqs) {
            self.objects.destroy_cq(cq)?.destroy(hca);
        }
        while let Some(region) = self.objects.regions.next_from(regions) {
            let mut destroy = |backing| self.objects.destroy_region(region, backing);
            destroy(Backing::Allocated).or_else(|_| destroy(Backing::Registered))?.destroy(hca)?;
        }
        Ok(())
    }

    /// Forgets every object of a card that has been reset.
    pub(crate) fn clear(&mut self) {
        self.objects.clear();
        self.requests.taken.clear();
        self.groups.0.fill(None);
    }
}
