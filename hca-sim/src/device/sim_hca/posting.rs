//! Checks a data QP's work requests, and accounts for what each holds.

use mad_core::driver::{DriverError, WorkId};
use mad_core::qp::{QpState, QpType};
use mad_core::verbs::{Handle, Operation, Payload, Qp, QpConfig, ReceiveWork, Segment, SendWork};

use super::SimHca;
use super::objects::Posted;
use super::transition::require;
use crate::device::transport::{Action, Destination, Piece, Pieces, Queue, Receive, Send, Span};

pub(super) fn require_sending(state: QpState) -> Result<(), DriverError> {
    let has_been_ready = !matches!(state, QpState::Reset | QpState::Init | QpState::Rtr);
    require(has_been_ready, "a QP takes sends only once it has reached RTS")
}

pub(super) fn require_receiving(state: QpState) -> Result<(), DriverError> {
    require(state != QpState::Reset, "a QP takes receives only once it has left RESET")
}

/// How many of `offered` fit in a queue; an error if some are offered and none does.
pub(super) fn room(
    depth: usize,
    used: usize,
    offered: usize,
    queue: &'static str,
) -> Result<usize, DriverError> {
    match depth - used {
        0 if offered > 0 => Err(DriverError::Exhausted(queue)),
        room => Ok(room.min(offered)),
    }
}

/// Posts until one is refused. The reason is given only if that is the first.
pub(super) fn post_each<W>(
    work: &[W],
    mut post: impl FnMut(&W) -> Result<(), DriverError>,
) -> Result<usize, DriverError> {
    for (taken, request) in work.iter().enumerate() {
        match post(request) {
            Ok(()) => {}
            Err(error) if taken == 0 => return Err(error),
            Err(_) => return Ok(taken),
        }
    }
    Ok(work.len())
}

impl SimHca {
    fn resolve(
        &mut self,
        config: &QpConfig,
        segments: &[Segment],
    ) -> Result<Vec<Span>, DriverError> {
        require(
            segments.len() <= config.max_segments(),
            "there are more segments than the QP was made for",
        )?;
        let resolve = |segment: &Segment| {
            let region = self.resources.regions.get(segment.region())?;
            region.range(segment.offset(), segment.size() as usize)?;
            Ok(Span {
                key: region.key(),
                address: region.address() + segment.offset() as u64,
                len: segment.size(),
            })
        };
        segments.iter().map(resolve).collect()
    }

    fn action_of(&mut self, config: &QpConfig, work: &SendWork<'_>) -> Result<Action, DriverError> {
        let is_datagram = config.qp_type() == QpType::Ud;
        require(
            work.destination().is_some() == is_datagram,
            "a UD send needs a destination, and no other has one",
        )?;
        let action = match (work.operation(), work.destination()) {
            (Operation::Send, None) => Action::Send,
            (Operation::Send, Some(to)) => {
                let handle = self.resources.address_handles.get(to.address_handle().handle())?;
                require(
                    handle.pd == config.pd().handle(),
                    "the address handle is of another protection domain",
                )?;
                let (qpn, qkey) = (to.qpn(), to.qkey());
                Action::Datagram(Destination {
                    route: handle.route,
                    qpn,
                    qkey,
                    pkey_index: None,
                    exit_port: None,
                })
            }
            (_, Some(_)) => return Err(DriverError::Invalid("a UD QP can only send")),
            (Operation::Write(to), _) => Action::Write(to),
            _ if config.qp_type() != QpType::Rc => {
                return Err(DriverError::Invalid("only an RC QP has reads and atomics"));
            }
            _ if work.immediate().is_some() => {
                return Err(DriverError::Invalid("only a send or a write has immediate data"));
            }
            (Operation::Read(from), _) => Action::Read(from),
            (Operation::CompareSwap { target, expected, new, .. }, _) => {
                Action::CompareSwap { target, expected, new }
            }
            (Operation::FetchAdd { target, addend, .. }, _) => Action::FetchAdd { target, addend },
            _ => return Err(DriverError::Unsupported("this operation")),
        };
        Ok(action)
    }

    pub(super) fn post_one_send(&mut self, qp: Qp, work: &SendWork<'_>) -> Result<(), DriverError> {
        let record = self.resources.qps.get(qp.handle())?;
        let (config, qpn) = (record.config, record.qp.number());
        require_sending(record.state)?;
        room(config.send_depth(), record.sends.len(), 1, "the send queue")?;
        let action = self.action_of(&config, work)?;
        let (pieces, segments) = match work.payload() {
            Payload::Segments(segments) => (
                self.resolve(&config, segments)?.into_iter().map(Piece::Memory).collect(),
                segments,
            ),
            Payload::Inline(bytes) => {
                require(
                    bytes.len() <= config.max_inline(),
                    "the inline payload is longer than the QP was made for",
                )?;
                (Pieces::from([Piece::Inline(bytes.to_vec())]), &[][..])
            }
            _ => return Err(DriverError::Unsupported("this kind of payload")),
        };
        let address_handle = work.destination().map(|to| to.address_handle().handle());
        let tag = self.hold(qp, Queue::Send, work.id(), segments, address_handle)?;
        let send = Send {
            immediate: work.immediate(),
            signaled: work.is_signaled(),
            solicited: work.is_solicited(),
            fenced: work.is_fenced(),
            ..Send::new(tag, action, pieces)
        };
        self.engine.post_send(qpn, send);
        Ok(())
    }

    pub(super) fn post_one_receive(
        &mut self,
        qp: Qp,
        work: &ReceiveWork<'_>,
    ) -> Result<(), DriverError> {
        let record = self.resources.qps.get(qp.handle())?;
        let (config, qpn) = (record.config, record.qp.number());
        require_receiving(record.state)?;
        room(config.receive_depth(), record.receives.len(), 1, "the receive queue")?;
        let spans = self.resolve(&config, work.segments())?.into();
        let tag = self.hold(qp, Queue::Receive, work.id(), work.segments(), None)?;
        self.engine.post_receive(qpn, Receive { tag, spans });
        Ok(())
    }

    /// Records a checked work request, and gives its tag.
    fn hold(
        &mut self,
        qp: Qp,
        queue: Queue,
        id: WorkId,
        segments: &[Segment],
        address_handle: Option<Handle>,
    ) -> Result<u64, DriverError> {
        let mut regions: Vec<Handle> = segments.iter().map(|segment| segment.region()).collect();
        regions.sort_unstable();
        regions.dedup();
        for &region in &regions {
            self.resources.regions.get(region)?.holders += 1;
        }
        if let Some(handle) = address_handle {
            self.resources.address_handles.get(handle)?.holders += 1;
        }
        let record = self.resources.qps.get(qp.handle())?;
        let tag = record.next_tag;
        record.next_tag += 1;
        record.posted(queue).push_back(Posted { tag, id, regions, address_handle });
        Ok(tag)
    }

    /// Lets go of a queue's work requests up to and including `tag`, and gives the last one's id.
    pub(super) fn retire(&mut self, qp: Qp, queue: Queue, tag: u64) -> Result<WorkId, DriverError> {
        let posted = self.resources.qps.get(qp.handle())?.posted(queue);
        let mut id = WorkId::default();
        while posted.front().is_some_and(|oldest| oldest.tag <= tag)
            && let Some(done) = posted.pop_front()
        {
            for region in done.regions {
                self.resources.regions.get(region)?.holders -= 1;
            }
            if let Some(handle) = done.address_handle {
                self.resources.address_handles.get(handle)?.holders -= 1;
            }
            id = done.id;
        }
        Ok(id)
    }
}
