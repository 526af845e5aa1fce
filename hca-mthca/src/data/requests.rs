//! The driver's records of the work requests of data QPs and SRQs.

use mad_core::driver::DriverError;
use mad_core::verbs::provider::Holds;

use crate::Result;
use crate::queue::Slot;
use crate::runs::{Run, Runs};

/// What a data object's WQE has besides its [`Slot`].
#[derive(Default)]
pub(crate) struct Request {
    pub(super) holds: Holds,
    /// In an SRQ, the entry after this free one; `None` while it is posted.
    pub(super) next_free: Option<u32>,
}

/// Each queue has a run of both tables.
pub(crate) struct Requests<'a> {
    pub slots: &'a mut [Slot],
    pub requests: &'a mut [Request],
    pub taken: Runs<'a>,
}

impl Requests<'_> {
    /// Takes a run for the object that `make` gives.
    pub(super) fn take_for<T>(
        &mut self,
        count: u32,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<(Run, T)> {
        let run = self.taken.take(0..u32::MAX, count);
        let run = run.ok_or(DriverError::Exhausted("the profile's work requests"))?;
        run.of(self.requests).fill_with(Request::default);
        match make() {
            Ok(made) => Ok((run, made)),
            Err(error) => {
                self.taken.give_back(run);
                Err(error)
            }
        }
    }
}
