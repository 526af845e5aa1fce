//! The memory that an HCA is given, and what it keeps there for each object.

use core::fmt;

use mad_core::Route;
use mad_core::qp::QpType;
use mad_core::verbs::provider::{self, HoldSlot, Provider, Slot};
use mad_core::verbs::{AddressHandle, Cq, Notify, Pd, Qp, Region, Srq};
use mad_core::wire::{Gid, Qpn};

use super::mad::MadSlot;
use super::work::{END, List, WorkSlot};
use crate::transport::{QueuePair, Resource};

/// The reads and atomics that a QP's peer may have open (policy).
pub(super) const RESPONDER_RESOURCES: usize = 4;

/// The memory of an [`Hca`](crate::Hca), which takes it by any pointer: a `&'static mut` in
/// firmware, or a `Box`.
///
/// | Size | Is the most |
/// |---|---|
/// | `QPS` | Data QPs, and protection domains. There may be twice as many CQs and multicast attachments |
/// | `WORK` | Work requests. A QP sets aside its two depths and one more, and an SRQ its depth. CQs take nothing |
/// | `REGIONS` | Memory regions |
/// | `SEGMENTS` | Segments of one work request |
/// | `ADDRESS_HANDLES` | Address handles |
/// | `MADS` | MADs that wait for the stack, divided evenly among QP0 and QP1 of each port |
/// | `SRQS` | Shared receive queues |
///
/// `QPS`, `WORK` and `REGIONS` must be below 65,535. With no `SRQS` or `ADDRESS_HANDLES` their code is
/// not linked, and with no `QPS` neither are verbs and the transport.
pub struct Tables<
    const QPS: usize,
    const WORK: usize,
    const REGIONS: usize,
    const SEGMENTS: usize = 1,
    const ADDRESS_HANDLES: usize = 4,
    const MADS: usize = 16,
    const SRQS: usize = QPS,
> {
    pds: [Slot<Pd, ()>; QPS],
    regions: [Slot<Region, Memory>; REGIONS],
    address_handles: [Slot<AddressHandle, Route>; ADDRESS_HANDLES],
    cqs: [[Slot<Cq, CompletionQueue>; 2]; QPS],
    srqs: [Slot<Srq, SharedQueue>; SRQS],
    qps: [Slot<Qp, ()>; QPS],
    holds: [[HoldSlot; SEGMENTS]; WORK],
    contexts: [Context; QPS],
    groups: [[Option<Attachment>; 2]; QPS],
    work: [WorkSlot; WORK],
    mads: [MadSlot; MADS],
}

/// Any [`Tables`].
pub trait Storage {
    #[doc(hidden)]
    const HAS_QPS: bool;
    #[doc(hidden)]
    const HAS_SRQS: bool;
    #[doc(hidden)]
    const HAS_ADDRESS_HANDLES: bool;
    #[doc(hidden)]
    fn slots(&mut self) -> Slots<'_>;
}

macro_rules! for_all_tables {
    ($(impl $($name:path)? { $($item:tt)* })*) => {$(
        impl<const Q: usize, const W: usize, const R: usize, const S: usize, const A: usize, const M: usize, const H: usize>
            $($name for)? Tables<Q, W, R, S, A, M, H> { $($item)* }
    )*};
}

for_all_tables! {
    impl {
        /// What they start as.
        pub const EMPTY: Self = {
            let most = END as usize;
            assert!(Q < most && W < most && R < most, "QPS, WORK and REGIONS must be below 65,535");
            assert!(S != 0, "a work request has at least one segment");
            Self {
                pds: [Slot::EMPTY; Q],
                regions: [Slot::EMPTY; R],
                address_handles: [Slot::EMPTY; A],
                cqs: [const { [Slot::EMPTY; 2] }; Q],
                srqs: [Slot::EMPTY; H],
                qps: [Slot::EMPTY; Q],
                holds: [[HoldSlot::EMPTY; S]; W],
                contexts: [Context::EMPTY; Q],
                groups: [[None; 2]; Q],
                work: [WorkSlot::EMPTY; W],
                mads: [MadSlot::EMPTY; M],
            }
        };
    }

    impl Storage {
        const HAS_QPS: bool = Q != 0;
        const HAS_SRQS: bool = H != 0;
        const HAS_ADDRESS_HANDLES: bool = A != 0;

        fn slots(&mut self) -> Slots<'_> {
            let objects = provider::Slots {
                pds: &mut self.pds,
                regions: &mut self.regions,
                address_handles: &mut self.address_handles,
                cqs: self.cqs.as_flattened_mut(),
                srqs: &mut self.srqs,
                qps: &mut self.qps,
                holds: self.holds.as_flattened_mut(),
            };
            let Self { contexts, groups, work, mads, .. } = self;
            Slots { objects, contexts, groups: groups.as_flattened_mut(), work, mads, segments: S }
        }
    }

    impl fmt::Debug {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.debug_struct("Tables").finish_non_exhaustive()
        }
    }
}

/// [`Tables`] without their sizes in the type.
#[expect(missing_debug_implementations, reason = "no user can name it")]
pub struct Slots<'a> {
    pub(super) objects: provider::Slots<'a, Soft>,
    pub(super) contexts: &'a mut [Context],
    pub(super) groups: &'a mut [Option<Attachment>],
    pub(super) work: &'a mut [WorkSlot],
    pub(super) mads: &'a mut [MadSlot],
    pub(super) segments: usize,
}

impl Slots<'_> {
    /// Forgets what an earlier HCA left.
    pub(super) fn clear(&mut self) {
        let objects = &mut self.objects;
        objects.pds.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        objects.regions.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        objects.address_handles.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        objects.cqs.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        objects.srqs.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        objects.qps.iter_mut().for_each(|slot| *slot = Slot::EMPTY);
        for context in self.contexts.iter_mut() {
            context.reset(Qpn::new(0), QpType::Rc);
            context.next_ready = None;
        }
        self.groups.fill(None);
    }
}

pub(super) struct Soft;

impl Provider for Soft {
    type Region = Memory;
    type AddressHandle = Route;
    type Cq = CompletionQueue;
    type Srq = SharedQueue;
    /// The transport works on the other objects, so it lies apart from them, in a [`Context`].
    type Qp = ();
}

#[derive(Debug)]
pub(super) enum Memory {
    /// Where it starts in the HCA's bytes.
    Allocated(usize),
    Registered(&'static mut [u8]),
}

#[derive(Debug)]
pub(super) struct CompletionQueue {
    pub(super) entries: List,
    pub(super) capacity: usize,
    pub(super) armed: Option<Notify>,
    pub(super) has_overrun: bool,
}

#[derive(Debug)]
pub(super) struct SharedQueue {
    /// The receives that no message has taken.
    pub(super) waiting: List,
    /// Those, and the others whose completions have not been polled.
    pub(super) posted: usize,
    pub(super) depth: usize,
    pub(super) limit: usize,
}

/// A multicast group, and the index of a QP that is attached to it.
pub(super) type Attachment = (Gid, u16);

/// A data QP, at the index of its handle.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) transport: QueuePair,
    pub(super) queues: Queues,
    pub(super) resources: [Resource; RESPONDER_RESOURCES],
    /// The next of the QPs that are to be advanced, while this is one.
    pub(super) next_ready: Option<u16>,
}

impl Context {
    const EMPTY: Self = Self {
        transport: QueuePair::new(Qpn::new(0), QpType::Rc),
        queues: Queues::EMPTY,
        resources: [Resource::EMPTY; RESPONDER_RESOURCES],
        next_ready: None,
    };

    /// Its work must have been discarded.
    #[inline(never)]
    pub(super) fn reset(&mut self, number: Qpn, qp_type: QpType) {
        (self.transport, self.queues) = (QueuePair::new(number, qp_type), Queues::EMPTY);
    }
}

#[derive(Debug)]
pub(super) struct Queues {
    /// The work requests that have not ended.
    pub(super) sends: List,
    pub(super) receives: List,
    /// The unsignaled sends that have ended since the last completion.
    pub(super) unsignaled: List,
    /// The work requests whose completions an overrun has lost.
    pub(super) lost: List,
    /// All that are posted and have not been polled.
    pub(super) posted_sends: usize,
    pub(super) posted_receives: usize,
    /// The place in `sends`, and the slot, of the one that the transport last asked for.
    pub(super) cursor: Option<(usize, u16)>,
    pub(super) has_probe: bool,
    pub(super) notify_when_drained: bool,
}

impl Queues {
    const EMPTY: Self = Self {
        sends: List::EMPTY,
        receives: List::EMPTY,
        unsignaled: List::EMPTY,
        lost: List::EMPTY,
        posted_sends: 0,
        posted_receives: 0,
        cursor: None,
        has_probe: false,
        notify_when_drained: false,
    };
}
