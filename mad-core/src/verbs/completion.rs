//! What a device reports about data queue pairs.

use super::{Cq, Qp, Srq};
use crate::driver::{CompletionStatus, ReceiveInfo, WorkId};
use crate::wire::Qpn;

/// The kind of work that succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkKind {
    /// A send.
    Send,
    /// A write to the peer.
    Write,
    /// A read from the peer.
    Read,
    /// A compare and swap.
    CompareSwap,
    /// A fetch and add.
    FetchAdd,
    /// A receive that a message filled.
    Receive,
    /// A receive that a write with immediate data took. Its buffer is untouched.
    ReceiveWrite,
}

properties! {
    /// The end of one work request of a data QP.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[doc(alias("WC", "CQE", "ibv_wc"))]
    pub struct WorkCompletion {
        /// The id with which it was posted.
        id: WorkId;
        /// The queue pair to which it was posted.
        qpn: Qpn;
        /// How it ended.
        status: CompletionStatus;
        /// The device's own code for a failure.
        vendor_code: u32;
        /// What it was; `None` if it failed, when only the id tells.
        kind: Option<WorkKind>;
        /// The bytes that a receive, a read or an atomic brought; 0 for a send or a write. On a
        /// UD QP it includes the 40 kept for a GRH.
        length, with_length: u32;
        /// The number that came with a message or a write.
        immediate, with_immediate: Option<u32>;
        /// Who sent a datagram.
        source, with_source: Option<ReceiveInfo>;
    }
}

impl WorkCompletion {
    /// For drivers: work that succeeded.
    pub fn succeeded(id: WorkId, qpn: Qpn, kind: WorkKind) -> Self {
        Self { id, qpn, kind: Some(kind), ..Self::default() }
    }

    /// For drivers: work that failed or was flushed.
    pub fn failed(id: WorkId, qpn: Qpn, status: CompletionStatus, vendor_code: u32) -> Self {
        Self { id, qpn, status, vendor_code, ..Self::default() }
    }
}

/// The completions for which a queue is armed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Any.
    Any,
    /// A failure, or the receive of a solicited message.
    Solicited,
}

/// Something that happened to a data QP, a completion queue or a shared receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// An armed queue has a completion, and is no longer armed.
    Completion(Cq),
    /// The queue overran or failed. Its QPs go to ERR.
    CqFailed(Cq),
    /// A connected QP in RTR got its first packet.
    Established(Qp),
    /// A QP in SQD has finished the sends that it had begun.
    SendQueueDrained(Qp),
    /// The QP has moved to its alternate path.
    PathMigrated(Qp),
    /// The peer asked to migrate to a path that is not the QP's alternate.
    MigrationFailed(Qp),
    /// The QP went to ERR because the peer made an invalid request.
    InvalidRequest(Qp),
    /// The QP went to ERR because the peer broke the rules of access to memory.
    AccessError(Qp),
    /// The QP went to ERR for a reason that no completion can report.
    QpFailed(Qp),
    /// A QP with an SRQ is in ERR, and will take no more of that queue's receives.
    #[doc(alias = "LAST_WQE_REACHED")]
    LastReceive(Qp),
    /// An armed SRQ has fewer receives than its limit, and is no longer armed.
    SrqLimitReached(Srq),
    /// The SRQ has failed, and no QP can take its receives.
    SrqFailed(Srq),
}
