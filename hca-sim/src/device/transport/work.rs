//! Work requests and their results, in no device's layout.

use std::rc::Rc;

use hca_soft::transport::{Action, Request};
use mad_core::Address;
use mad_core::driver::{CompletionStatus, Interface, ReceiveInfo};
use mad_core::verbs::WorkKind;
use smallvec::SmallVec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Rc,
    Uc,
    Ud,
    /// QP0 or QP1 of this port. Its own number must be above 1.
    Management(u8, Interface),
}

/// Bytes of the host's memory, under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) len: u32,
}

/// One entry of a send's gather list.
#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Memory(Span),
    Inline(Vec<u8>),
}

/// A gather list. Most have one entry, which takes no allocation.
pub(crate) type Pieces = SmallVec<[Piece; 1]>;

impl Piece {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Memory(span) => span.len.into(),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Destination {
    /// The peer of a connected QP.
    Peer,
    Datagram(Address),
    /// On a management QP: the gather list is the whole packet, through the place of its ICRC.
    /// Its lane is 15 if `management_lane` and otherwise comes from the SL to VL table. Unless
    /// `keeps_source`, its SLID holds only path bits and the port adds its LID.
    Raw {
        management_lane: bool,
        keeps_source: bool,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Send {
    /// The front end's id for it, which its completion carries.
    pub(crate) tag: u64,
    pub(crate) request: Request,
    pub(crate) destination: Destination,
    pub(crate) pieces: Pieces,
    pub(crate) signaled: bool,
}

impl Send {
    /// A signaled request to the QP's peer, with no options.
    pub(crate) fn new(tag: u64, action: Action, pieces: impl Into<Pieces>) -> Self {
        let pieces: Pieces = pieces.into();
        let len = pieces.iter().map(Piece::len).sum::<u64>().try_into().unwrap_or(u32::MAX);
        let request = Request::new(action, len);
        Self { tag, request, destination: Destination::Peer, pieces, signaled: true }
    }

    pub(super) fn done(&self, status: CompletionStatus) -> Done {
        Done {
            signaled: self.signaled,
            length: self.request.len,
            immediate: self.request.immediate,
            ..Done::new(self.tag, Queue::Send, self.request.action.kind(), status)
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Receive {
    /// As a send's.
    pub(crate) tag: u64,
    pub(crate) spans: Rc<[Span]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Send,
    Receive,
}

/// The end of a work request. After a failure only the first three fields mean anything.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Done {
    pub(crate) tag: u64,
    pub(crate) queue: Queue,
    pub(crate) status: CompletionStatus,
    pub(crate) kind: WorkKind,
    /// Whether success is to give a completion.
    pub(crate) signaled: bool,
    /// Whether a received message asked for an event.
    pub(crate) solicited: bool,
    /// The bytes of the message; for a received datagram, 40 more.
    pub(crate) length: u32,
    pub(crate) immediate: Option<u32>,
    /// For a receive, the headers and the BTH opcode of its last packet.
    pub(crate) source: Option<(ReceiveInfo, u8)>,
}

impl Done {
    pub(super) fn new(tag: u64, queue: Queue, kind: WorkKind, status: CompletionStatus) -> Self {
        Self {
            tag,
            queue,
            status,
            kind,
            signaled: true,
            solicited: false,
            length: 0,
            immediate: None,
            source: None,
        }
    }
}
