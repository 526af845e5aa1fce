//! Work requests and their results, in no device's layout.

use std::collections::VecDeque;
use std::rc::Rc;

use hca_soft::transport::{self, Request};
use mad_core::Address;
use mad_core::driver::{CompletionStatus, Interface, ReceiveInfo};
use mad_core::verbs::{RemoteAddress, WorkKind};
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
pub(crate) enum Action {
    /// A message on a connected QP.
    Send,
    Datagram(Address),
    /// On a management QP: the gather list is the whole packet, through the place of its ICRC.
    /// Its lane is 15 if `management_lane` and otherwise comes from the SL to VL table. Unless
    /// `keeps_source`, its SLID holds only path bits and the port adds its LID.
    Raw {
        management_lane: bool,
        keeps_source: bool,
    },
    Write(RemoteAddress),
    Read(RemoteAddress),
    CompareSwap {
        target: RemoteAddress,
        expected: u64,
        new: u64,
    },
    FetchAdd {
        target: RemoteAddress,
        addend: u64,
    },
    /// A request that the front end could not decode. It fails with this status in its turn.
    Invalid(CompletionStatus),
}

#[derive(Clone, Debug)]
pub(crate) struct Send {
    /// The front end's id for it, which its completion carries.
    pub(crate) tag: u64,
    pub(crate) action: Action,
    pub(crate) pieces: Pieces,
    pub(crate) immediate: Option<u32>,
    pub(crate) signaled: bool,
    pub(crate) solicited: bool,
    pub(crate) fenced: bool,
}

impl Send {
    /// A signaled request with no options.
    pub(crate) fn new(tag: u64, action: Action, pieces: impl Into<Pieces>) -> Self {
        Self {
            tag,
            action,
            pieces: pieces.into(),
            immediate: None,
            signaled: true,
            solicited: false,
            fenced: false,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> u64 {
        match &self.pieces[..] {
            [only] => only.len(),
            pieces => pieces.iter().map(Piece::len).sum(),
        }
    }

    #[inline(always)]
    pub(super) fn request(&self) -> Request {
        let action = match self.action {
            Action::Send | Action::Datagram(_) | Action::Raw { .. } => transport::Action::Send,
            Action::Write(to) => transport::Action::Write(to),
            Action::Read(from) => transport::Action::Read(from),
            Action::CompareSwap { target, expected, new } => {
                transport::Action::CompareSwap { target, expected, new }
            }
            Action::FetchAdd { target, addend } => transport::Action::FetchAdd { target, addend },
            Action::Invalid(status) => transport::Action::Fail(status),
        };
        let mut request = Request::new(action, self.len().try_into().unwrap_or(u32::MAX));
        (request.immediate, request.is_solicited) = (self.immediate, self.solicited);
        request.is_fenced = self.fenced;
        request
    }

    pub(super) fn done(&self, status: CompletionStatus) -> Done {
        let request = self.request();
        Done {
            signaled: self.signaled,
            length: request.len,
            immediate: self.immediate,
            ..Done::new(self.tag, Queue::Send, request.action.kind(), status)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Receive {
    /// As a send's.
    pub(crate) tag: u64,
    pub(crate) spans: Rc<[Span]>,
}

/// Posted receives. A run of equal ones is kept as a count, so that an idle node's thousand cost
/// nothing.
pub(crate) struct ReceiveQueue<T>(VecDeque<(T, usize)>);

impl<T> Default for ReceiveQueue<T> {
    fn default() -> Self {
        Self(VecDeque::with_capacity(1))
    }
}

impl<T: Clone + PartialEq> ReceiveQueue<T> {
    pub(crate) fn push(&mut self, receive: T, copies: usize) {
        match self.0.back_mut() {
            Some((last, count)) if *last == receive => *count += copies,
            _ => self.0.push_back((receive, copies)),
        }
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.0.front().map(|(receive, _)| receive)
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        match self.0.front_mut()? {
            (_, 1) => self.0.pop_front().map(|(receive, _)| receive),
            (receive, count) => {
                *count -= 1;
                Some(receive.clone())
            }
        }
    }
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
