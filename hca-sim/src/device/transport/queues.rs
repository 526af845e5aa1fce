//! A QP's queues and its front end, as the transport sees them.

use std::collections::{BTreeMap, VecDeque};

use hca_soft::transport::{self, Received, Request, Resource};
use mad_core::Address;
use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::verbs::{RemoteAddress, WorkKind};
use mad_core::wire::Qpn;

use super::memory::{gather, scatter};
use super::{Destination, Done, Host, Piece, QpEvent, Queue, Receive, Send, Span};

/// The shared receive queues, by number.
pub(super) type SharedQueues = BTreeMap<u32, VecDeque<Receive>>;

#[derive(Default)]
pub(super) struct Queues {
    pub(super) sends: VecDeque<Send>,
    pub(super) receives: VecDeque<Receive>,
    /// The SRQ from which `receives` is filled, one receive for each message.
    pub(super) shared_queue: Option<u32>,
    resources: Box<[Resource]>,
}

pub(super) struct QpHost<'a> {
    /// The front end's number for the QP.
    pub(super) qpn: Qpn,
    pub(super) queues: &'a mut Queues,
    pub(super) shared: &'a mut SharedQueues,
    pub(super) front: &'a mut dyn Host,
    /// An injected fault fails the receive that is being filled.
    pub(super) is_struck: bool,
}

impl transport::Host for QpHost<'_> {
    fn send(&mut self, index: usize) -> Option<Request> {
        self.queues.sends.get(index).map(|send| send.request)
    }

    fn destination(&mut self) -> Option<Address> {
        let Destination::Datagram(to) = self.queues.sends.front()?.destination else { return None };
        Some(to)
    }

    fn gather(
        &mut self,
        index: usize,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), CompletionStatus> {
        gather(self.front, self.qpn, &self.queues.sends[index].pieces, offset.into(), into)
    }

    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus> {
        let span_of = |piece: &Piece| match piece {
            Piece::Memory(span) => Some(*span),
            Piece::Inline(_) => None,
        };
        let spans: Option<Vec<Span>> = self.queues.sends[0].pieces.iter().map(span_of).collect();
        let spans = spans.ok_or(CompletionStatus::LOCAL_QP_OPERATION_ERROR)?;
        scatter(self.front, (self.qpn, Queue::Send), &spans, offset.into(), from)
    }

    fn complete_send(&mut self, status: CompletionStatus) {
        if let Some(send) = self.queues.sends.front() {
            self.front.complete(self.qpn, send.done(status));
            self.queues.sends.pop_front();
        }
    }

    fn take_receive(&mut self) -> bool {
        if let Some(number) = self.queues.shared_queue
            && self.queues.receives.is_empty()
            && let Some(receive) = self.shared.get_mut(&number).and_then(VecDeque::pop_front)
        {
            self.queues.receives.push_back(receive);
        }
        !self.queues.receives.is_empty()
    }

    fn fill(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus> {
        let receive = self.queues.receives.front().filter(|_| !self.is_struck);
        let spans = &receive.ok_or(CompletionStatus::LOCAL_PROTECTION_ERROR)?.spans;
        scatter(self.front, (self.qpn, Queue::Receive), spans, offset.into(), from)
    }

    fn complete_receive(&mut self, outcome: Result<&Received, CompletionStatus>) -> bool {
        let Some(Receive { tag, .. }) = self.queues.receives.pop_front() else { return false };
        let done = match outcome {
            Ok(received) => Done {
                solicited: received.is_solicited,
                length: received.info.length(),
                immediate: received.immediate,
                source: Some((received.info, received.opcode)),
                ..Done::new(tag, Queue::Receive, received.kind, CompletionStatus::SUCCESS)
            },
            Err(status) => Done::new(tag, Queue::Receive, WorkKind::Receive, status),
        };
        self.front.complete(self.qpn, done);
        true
    }

    fn permits(&mut self, at: RemoteAddress, len: u32, need: Access) -> bool {
        self.front.permits(self.qpn, Span { key: at.key(), address: at.address(), len }, need)
    }

    fn read(&mut self, at: RemoteAddress, into: &mut [u8]) -> bool {
        self.front.read(at.key(), at.address(), into)
    }

    fn write(&mut self, at: RemoteAddress, from: &[u8]) -> bool {
        self.front.write(at.key(), at.address(), from)
    }

    fn is_big_endian(&self) -> bool {
        self.front.is_big_endian()
    }

    fn resources(&mut self, count: usize) -> &mut [Resource] {
        let resources = &mut self.queues.resources;
        if resources.len() < count {
            *resources =
                [resources, &vec![Resource::EMPTY; count - resources.len()][..]].concat().into();
        }
        resources
    }

    fn raise(&mut self, event: QpEvent) {
        if event != QpEvent::LastReceive || self.queues.shared_queue.is_some() {
            self.front.raise(self.qpn, event);
        }
    }
}
