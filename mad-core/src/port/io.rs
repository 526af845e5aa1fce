//! What the port's parts are lent when they call the driver.

use super::Counter;
use super::counters::Counts;
use crate::Instant;
use crate::driver::{Driver, DriverError, Interface, WorkId};

pub(super) struct Io<'a> {
    pub driver: &'a mut dyn Driver,
    pub counts: &'a mut Counts,
    pub last_error: &'a mut Option<DriverError>,
    pub now: Instant,
}

impl Io<'_> {
    #[cold]
    #[inline(never)]
    pub(super) fn note(&mut self, counter: Counter, error: &DriverError) {
        *self.last_error = Some(*error);
        self.counts.bump(counter);
    }
}

/// What a work id stands for. A failed completion has nothing else to tell a send from a receive.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Send { slot: u32, posting: u32 },
    Receive { interface: Interface, epoch: u32 },
}

const SMI_RECEIVE: u32 = u32::MAX - 1;
const GSI_RECEIVE: u32 = u32::MAX - 2;

impl Work {
    #[inline]
    pub(super) fn id(self) -> WorkId {
        let (upper, lower) = match self {
            Self::Send { slot, posting } => (slot, posting),
            Self::Receive { interface: Interface::Smi, epoch } => (SMI_RECEIVE, epoch),
            Self::Receive { interface: Interface::Gsi, epoch } => (GSI_RECEIVE, epoch),
        };
        WorkId::new(u64::from(upper) << 32 | u64::from(lower))
    }

    #[inline]
    pub(super) fn of(id: WorkId) -> Self {
        let lower = id.get() as u32;
        match (id.get() >> 32) as u32 {
            SMI_RECEIVE => Self::Receive { interface: Interface::Smi, epoch: lower },
            GSI_RECEIVE => Self::Receive { interface: Interface::Gsi, epoch: lower },
            slot => Self::Send { slot, posting: lower },
        }
    }
}
