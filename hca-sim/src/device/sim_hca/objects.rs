//! The driver's records of what verbs has made.

use std::collections::VecDeque;

use mad_core::Route;
use mad_core::driver::{DriverError, Users, WorkId};
use mad_core::qp::{Access, QpState};
use mad_core::verbs::{Cq, Handle, Notify, Qp, QpConfig};

use crate::device::transport::{Done, Queue};

/// Objects by handle. A place that is used again gets a new generation.
pub(super) struct Table<T> {
    kind: &'static str,
    places: Vec<(u32, Option<T>)>,
    free: Vec<u32>,
    /// Differs between devices, so that one's handle means nothing to another.
    first_generation: u32,
}

impl<T> Table<T> {
    pub(super) fn new(kind: &'static str, first_generation: u32) -> Self {
        Self { kind, places: Vec::new(), free: Vec::new(), first_generation }
    }

    pub(super) fn insert_with(&mut self, make: impl FnOnce(Handle) -> T) -> &mut T {
        let index = self.free.pop().unwrap_or_else(|| {
            self.places.push((self.first_generation, None));
            self.places.len() as u32 - 1
        });
        let (generation, place) = &mut self.places[index as usize];
        place.insert(make(Handle::new(index, *generation)))
    }

    pub(super) fn get(&mut self, handle: Handle) -> Result<&mut T, DriverError> {
        match self.places.get_mut(handle.index() as usize) {
            Some((generation, Some(object))) if *generation == handle.generation() => Ok(object),
            _ => Err(DriverError::Stale(self.kind)),
        }
    }

    /// For the hardware, which knows no generations.
    pub(super) fn at(&mut self, index: u32) -> Option<&mut T> {
        self.places.get_mut(index as usize)?.1.as_mut()
    }

    /// Removes an object unless it has users.
    pub(super) fn release(
        &mut self,
        handle: Handle,
        users: impl FnOnce(&T) -> Users,
    ) -> Result<T, DriverError> {
        users(self.get(handle)?).require_none(self.kind)?;
        let (generation, place) = &mut self.places[handle.index() as usize];
        *generation = generation.wrapping_add(1);
        self.free.push(handle.index());
        place.take().ok_or(DriverError::Stale(self.kind))
    }
}

pub(super) struct PdRecord {
    pub(super) handle: Handle,
    pub(super) qps: u32,
    pub(super) regions: u32,
    pub(super) address_handles: u32,
}

pub(super) struct RegionRecord {
    pub(super) handle: Handle,
    pub(super) pd: Handle,
    pub(super) access: Access,
    pub(super) bytes: Vec<u8>,
    /// The posted work requests that name it.
    pub(super) holders: u32,
}

impl RegionRecord {
    /// The place in the table, and some of the generation so that a revoked key stays revoked.
    pub(super) fn key(&self) -> u32 {
        (self.handle.index() + 1) << 12 | self.handle.generation() & 0xfff
    }

    pub(super) fn index_of(key: u32) -> u32 {
        (key >> 12).wrapping_sub(1)
    }

    pub(super) fn address(&self) -> u64 {
        u64::from(self.handle.index() + 1) << 32
    }

    pub(super) fn range(&mut self, offset: usize, len: usize) -> Result<&mut [u8], DriverError> {
        let range = self.bytes.get_mut(offset..).and_then(|rest| rest.get_mut(..len));
        range.ok_or(DriverError::Invalid("the bytes reach past the end of the region"))
    }
}

pub(super) struct AhRecord {
    pub(super) handle: Handle,
    pub(super) pd: Handle,
    pub(super) route: Route,
    pub(super) holders: u32,
}

pub(super) struct CqRecord {
    pub(super) cq: Cq,
    pub(super) capacity: usize,
    pub(super) entries: VecDeque<(Qp, Done)>,
    pub(super) armed: Option<Notify>,
    pub(super) has_overrun: bool,
    pub(super) qps: u32,
}

pub(super) struct QpRecord {
    pub(super) qp: Qp,
    pub(super) config: QpConfig,
    pub(super) state: QpState,
    pub(super) sends: VecDeque<Posted>,
    pub(super) receives: VecDeque<Posted>,
    pub(super) next_tag: u64,
    pub(super) notify_when_drained: bool,
}

impl QpRecord {
    pub(super) fn posted(&mut self, queue: Queue) -> &mut VecDeque<Posted> {
        match queue {
            Queue::Send => &mut self.sends,
            Queue::Receive => &mut self.receives,
        }
    }

    pub(super) fn cq(&self, queue: Queue) -> Cq {
        match queue {
            Queue::Send => self.config.send_cq(),
            Queue::Receive => self.config.receive_cq(),
        }
    }

    /// Its CQs, each once.
    pub(super) fn cqs(&self) -> Vec<Cq> {
        let mut cqs = vec![self.config.send_cq(), self.config.receive_cq()];
        cqs.dedup();
        cqs
    }
}

/// A work request whose completion has not been polled, and what it holds.
pub(super) struct Posted {
    pub(super) tag: u64,
    pub(super) id: WorkId,
    pub(super) regions: Vec<Handle>,
    pub(super) address_handle: Option<Handle>,
}
