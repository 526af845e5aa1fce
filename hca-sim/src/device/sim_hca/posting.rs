//! Hands the transport a data QP's work requests, and takes back their ends.

use mad_core::Address;
use mad_core::driver::{CompletionStatus, DriverError};
use mad_core::qp::QpType;
use mad_core::verbs::provider::Objects;
use mad_core::verbs::{
    Payload, Qp, ReceiveWork, RemoteAddress, Segment, SendWork, Srq, WorkCompletion, WorkKind,
};

use super::mad_port::VENDOR_CODE;
use super::objects::{Posted, Tables};
use super::{DataQps, SimHca};
use crate::device::transport::{
    Action, Destination, Done, Piece, Pieces, Queue, Receive, Send, Span,
};

/// The tag of a probe, which no work request has.
pub(super) const PROBE: u64 = u64::MAX;

fn check_room(depth: usize, used: usize, queue: &'static str) -> Result<(), DriverError> {
    if used < depth.max(1) { Ok(()) } else { Err(DriverError::Exhausted(queue)) }
}

/// A stale region gives a key that opens nothing, but the request is refused before that matters.
fn spans<'a>(
    objects: &'a mut Objects<'_, Tables>,
    segments: &'a [Segment],
) -> impl Iterator<Item = Span> {
    segments.iter().map(|segment| {
        let region = objects.regions.at(segment.region().index());
        let start = region.map_or(RemoteAddress::new(0, u32::MAX), |region| region.id().remote());
        let address = start.plus(segment.offset() as u64).address();
        Span { key: start.key(), address, len: segment.size() }
    })
}

impl SimHca {
    pub(super) fn post_one_send(&mut self, qp: Qp, work: &SendWork<'_>) -> Result<(), DriverError> {
        let DataQps { engine, resources } = self.data();
        let (tag, mut objects) = (resources.next_tag(), resources.tables.with_room());
        let object = objects.qps.get(qp)?;
        let (qpn, depth) = (object.id().number(), object.config().send_depth());
        check_room(depth, object.device.posted(Queue::Send).len(), "the send queue")?;
        let pieces = match work.payload() {
            Payload::Segments(segments) => {
                spans(&mut objects, segments).map(Piece::Memory).collect()
            }
            Payload::Inline(bytes) => Pieces::from([Piece::Inline(bytes.to_vec())]),
            _ => return Err(DriverError::Unsupported("this kind of payload")),
        };
        let mut send = Send::new(tag, Action::of(work.operation()), pieces);
        (send.signaled, send.request.immediate) = (work.is_signaled(), work.immediate());
        (send.request.is_solicited, send.request.is_fenced) =
            (work.is_solicited(), work.is_fenced());
        if let Some(to) = work.destination() {
            let route = objects.address_handles.get(to.address_handle())?.device;
            send.destination = Destination::Datagram(Address::new(route, to.qpn(), to.qkey()));
        }
        let posted = Posted { tag, id: work.id(), holds: objects.hold_send(qp, work)? };
        objects.qps.get(qp)?.device.posted(Queue::Send).push_back(posted);
        engine.post_send(qpn, send);
        Ok(())
    }

    pub(super) fn post_probe(&mut self, qp: Qp) -> Result<(), DriverError> {
        self.data().resources.tables.objects().check_probe(qp)?;
        if self.data().engine.has_send(qp.number(), PROBE) {
            return Err(DriverError::Exhausted("the room for a probe"));
        }
        let write = Action::Write(RemoteAddress::new(0, 0));
        self.data().engine.post_send(qp.number(), Send::new(PROBE, write, Pieces::new()));
        Ok(())
    }

    pub(super) fn post_one_receive(
        &mut self,
        qp: Qp,
        work: &ReceiveWork<'_>,
    ) -> Result<(), DriverError> {
        let DataQps { engine, resources } = self.data();
        let (tag, mut objects) = (resources.next_tag(), resources.tables.with_room());
        let object = objects.qps.get(qp)?;
        let (qpn, depth) = (object.id().number(), object.config().receive_depth());
        check_room(depth, object.device.posted(Queue::Receive).len(), "the receive queue")?;
        let posted = Posted { tag, id: work.id(), holds: objects.hold_receive(qp, work)? };
        objects.qps.get(qp)?.device.posted(Queue::Receive).push_back(posted);
        engine.post_receive(
            qpn,
            Receive { tag, spans: spans(&mut objects, work.segments()).collect() },
        );
        Ok(())
    }

    pub(super) fn post_one_shared(
        &mut self,
        srq: Srq,
        work: &ReceiveWork<'_>,
    ) -> Result<(), DriverError> {
        let DataQps { engine, resources } = self.data();
        let (tag, mut objects) = (resources.next_tag(), resources.tables.with_room());
        let queue = &objects.srqs.get(srq)?.device;
        check_room(queue.depth, queue.posted.len(), "the shared receive queue")?;
        let posted = Posted { tag, id: work.id(), holds: objects.hold_srq_receive(srq, work)? };
        let receive = Receive { tag, spans: spans(&mut objects, work.segments()).collect() };
        let queue = &mut objects.srqs.get(srq)?.device;
        queue.posted.insert(tag, (posted, receive.clone()));
        queue.waiting += 1;
        engine.post_shared(srq.handle().index(), receive);
        Ok(())
    }

    /// Forgets a QP's posted work and unpolled completions. A shared queue gets its receives back.
    pub(super) fn discard_work(&mut self, qp: Qp) -> Result<(), DriverError> {
        let DataQps { engine, resources } = self.data();
        let objects = &mut resources.tables.objects();
        retire(objects, qp, Queue::Send, u64::MAX)?;
        retire(objects, qp, Queue::Receive, u64::MAX)?;
        let config = *objects.qps.get(qp)?.config();
        for cq in [config.send_cq(), config.receive_cq()] {
            let entries = &mut objects.cqs.get(cq)?.device.entries;
            let (own, others) = entries.drain(..).partition(|(of, _)| of.handle() == qp.handle());
            *entries = others;
            let Some(srq) = config.srq() else { continue };
            let queue = &mut objects.srqs.get(srq)?.device;
            for (_, done) in own.iter().filter(|(_, done)| done.queue == Queue::Receive) {
                queue.waiting += 1;
                engine.post_shared(srq.handle().index(), queue.posted[&done.tag].1.clone());
            }
        }
        Ok(())
    }
}

/// Lets go of a queue's work requests up to and including `tag`, and gives the last one's id.
fn retire(
    objects: &mut Objects<'_, Tables>,
    qp: Qp,
    queue: Queue,
    tag: u64,
) -> Result<mad_core::driver::WorkId, DriverError> {
    let mut id = Default::default();
    while let posted = objects.qps.get(qp)?.device.posted(queue)
        && posted.front().is_some_and(|oldest| oldest.tag <= tag)
        && let Some(done) = posted.pop_front()
    {
        objects.release(done.holds);
        id = done.id;
    }
    Ok(id)
}

/// Ends the work request of a completion that is being polled.
pub(super) fn report(
    objects: &mut Objects<'_, Tables>,
    qp: Qp,
    done: &Done,
) -> Result<WorkCompletion, DriverError> {
    let id = match objects.qps.get(qp)?.config().srq().filter(|_| done.queue == Queue::Receive) {
        Some(srq) => {
            let posted = objects.srqs.get(srq)?.device.posted.remove(&done.tag);
            let (posted, _) = posted.expect("each receive completes once");
            objects.release(posted.holds);
            posted.id
        }
        None => retire(objects, qp, done.queue, done.tag)?,
    };
    if done.status != CompletionStatus::SUCCESS {
        let vendor_code = if done.status == CompletionStatus::FLUSHED { 0 } else { VENDOR_CODE };
        return Ok(WorkCompletion::failed(id, qp.number(), done.status, vendor_code));
    }
    let completion = WorkCompletion::succeeded(id, qp.number(), done.kind);
    if matches!(done.kind, WorkKind::Send | WorkKind::Write) {
        return Ok(completion);
    }
    let source = done.source.filter(|_| qp.qp_type() == QpType::Ud).map(|(info, _)| info);
    Ok(completion.with_length(done.length).with_immediate(done.immediate).with_source(source))
}
