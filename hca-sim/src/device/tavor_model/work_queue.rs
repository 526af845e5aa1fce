//! The count of posted WQEs, in one queue and in the whole card.

use super::breach::{Breach, Rule};
use super::query::LOG_MAX_WQES;
use super::wqe::Link;
use crate::device::transport::Engine;

/// A real card leaves WQEs in the host's memory. The model copies them, and many QPs can share one
/// ring, so without this a small guest could take any amount of memory (policy).
const MAX_LOAD: u32 = 1 << 23;

/// All posted work.
#[derive(Default)]
pub(super) struct Work {
    pub(super) engine: Engine,
    /// The sum of the loads of all work queues.
    pub(super) load: u32,
}

#[derive(Clone, Copy)]
pub(super) struct WorkQueue {
    pub(super) cqn: u32,
    pub(super) signals_all: bool,
    /// The WQEs that the engine holds.
    pub(super) outstanding: u32,
    /// What they cost the simulator, in units of about 32 bytes.
    pub(super) load: u32,
    /// The address of the one that was posted last.
    pub(super) newest: u32,
}

impl WorkQueue {
    pub(super) fn new(cqn: u32, signals_all: bool) -> Self {
        Self { cqn, signals_all, outstanding: 0, load: 0, newest: 0 }
    }

    /// Counts a WQE that is posted, here and in the card's total load.
    pub(super) fn take(&mut self, link: Link, total_load: &mut u32) -> Result<(), Breach> {
        Rule::WorkQueueOverflow.unless(self.outstanding < 1 << LOG_MAX_WQES, "it is full")?;
        Rule::WorkQueueOverflow
            .unless(*total_load < MAX_LOAD, "the model holds all that it can")?;
        *total_load += load_of(link);
        self.load += load_of(link);
        (self.outstanding, self.newest) = (self.outstanding + 1, link.address);
        Ok(())
    }

    pub(super) fn retire(&mut self, link: Link, total_load: &mut u32) {
        *total_load -= load_of(link);
        self.load -= load_of(link);
        self.outstanding -= 1;
    }
}

fn load_of(link: Link) -> u32 {
    4 + u32::from(link.size)
}
