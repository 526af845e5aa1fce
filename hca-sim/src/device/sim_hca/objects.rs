//! What the simulated HCA keeps for each object of verbs, in tables that grow.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use mad_core::Route;
use mad_core::driver::WorkId;
use mad_core::verbs::provider::{HoldSlot, Holds, Kind, Objects, Provider, Slot, Slots, State};
use mad_core::verbs::{
    AddressHandle, Cq, DeviceLimits, Handle, Notify, Pd, Qp, Region, RemoteAddress, Srq,
};

use crate::device::transport::{Done, Queue, Receive};

/// Memory that another process owns. Offsets count from the start of its region, and are within it.
// Not API: it is for `hca-sim-cli`, which pins this crate's version.
#[doc(hidden)]
pub trait ForeignMemory {
    /// While it is not, the region's key opens nothing.
    fn is_present(&self) -> bool;

    /// Says whether it succeeded.
    fn read(&self, offset: u64, into: &mut [u8]) -> bool;

    /// Says whether it succeeded.
    fn write(&self, offset: u64, from: &[u8]) -> bool;
}

pub(super) enum Memory {
    Allocated(Vec<u8>),
    Registered(&'static mut [u8]),
    Foreign(Rc<dyn ForeignMemory>),
}

impl Memory {
    /// `None` if they are another process's.
    pub(super) fn bytes(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Allocated(bytes) => Some(bytes),
            Self::Registered(bytes) => Some(bytes),
            Self::Foreign(_) => None,
        }
    }

    pub(super) fn is_present(&self) -> bool {
        !matches!(self, Self::Foreign(memory) if !memory.is_present())
    }

    /// The bytes must be within the region, here and in `write`.
    pub(super) fn read(&mut self, offset: usize, into: &mut [u8]) -> bool {
        match self {
            Self::Foreign(memory) => memory.read(offset as u64, into),
            own => {
                own.bytes().map(|it| into.copy_from_slice(&it[offset..][..into.len()])).is_some()
            }
        }
    }

    pub(super) fn write(&mut self, offset: usize, from: &[u8]) -> bool {
        match self {
            Self::Foreign(memory) => memory.write(offset as u64, from),
            own => own.bytes().map(|it| it[offset..][..from.len()].copy_from_slice(from)).is_some(),
        }
    }

    /// The key has the region's index, and some of its generation so that it stays revoked.
    pub(super) fn start(handle: Handle) -> RemoteAddress {
        let place = handle.index() + 1;
        RemoteAddress::new(u64::from(place) << 32, place << 12 | handle.generation() & 0xfff)
    }

    pub(super) fn index_of(key: u32) -> u32 {
        (key >> 12).wrapping_sub(1)
    }
}

#[derive(Default)]
pub(super) struct CompletionQueue {
    pub(super) capacity: usize,
    pub(super) entries: VecDeque<(Qp, Done)>,
    pub(super) armed: Option<Notify>,
    pub(super) has_overrun: bool,
}

/// A work request whose completion has not been polled.
pub(super) struct Posted {
    pub(super) tag: u64,
    pub(super) id: WorkId,
    pub(super) holds: Holds,
}

#[derive(Default)]
pub(super) struct SharedQueue {
    pub(super) depth: usize,
    /// By tag.
    pub(super) posted: BTreeMap<u64, (Posted, Receive)>,
    /// Those of them that no message has filled.
    pub(super) waiting: usize,
    pub(super) limit: usize,
}

#[derive(Default)]
pub(super) struct QueuePair {
    sends: VecDeque<Posted>,
    receives: VecDeque<Posted>,
    pub(super) notify_when_drained: bool,
}

impl QueuePair {
    pub(super) fn posted(&mut self, queue: Queue) -> &mut VecDeque<Posted> {
        match queue {
            Queue::Send => &mut self.sends,
            Queue::Receive => &mut self.receives,
        }
    }
}

pub(super) struct Tables {
    pub(super) state: State,
    pds: Vec<Slot<Pd, ()>>,
    pub(super) regions: Vec<Slot<Region, Memory>>,
    address_handles: Vec<Slot<AddressHandle, Route>>,
    cqs: Vec<Slot<Cq, CompletionQueue>>,
    srqs: Vec<Slot<Srq, SharedQueue>>,
    qps: Vec<Slot<Qp, QueuePair>>,
    holds: Vec<HoldSlot>,
}

impl Provider for Tables {
    type Region = Memory;
    type AddressHandle = Route;
    type Cq = CompletionQueue;
    type Srq = SharedQueue;
    type Qp = QueuePair;
}

fn make_room<K: Kind, T>(slots: &mut Vec<Slot<K, T>>) {
    if !slots.last().is_some_and(Slot::is_unused) {
        slots.push(Slot::EMPTY);
    }
}

impl Tables {
    pub(super) fn new(limits: DeviceLimits, seed: u32) -> Self {
        let (pds, regions, address_handles, cqs, srqs, qps, holds) = Default::default();
        Self {
            state: State::new(limits, seed),
            pds,
            regions,
            address_handles,
            cqs,
            srqs,
            qps,
            holds,
        }
    }

    pub(super) fn objects(&mut self) -> Objects<'_, Self> {
        let Self { state, pds, regions, address_handles, cqs, srqs, qps, holds } = self;
        Objects::new(state, Slots { pds, regions, address_handles, cqs, srqs, qps, holds })
    }

    /// [`objects`](Self::objects), with room for one more object or work request.
    pub(super) fn with_room(&mut self) -> Objects<'_, Self> {
        make_room(&mut self.pds);
        make_room(&mut self.regions);
        make_room(&mut self.address_handles);
        make_room(&mut self.cqs);
        make_room(&mut self.srqs);
        make_room(&mut self.qps);
        let holds = self.state.peak_holds() + self.state.limits().max_segments();
        self.holds.resize(holds, HoldSlot::EMPTY);
        self.objects()
    }
}
