//! How the fabric runs agents of its own, such as the subnet manager.

use mad_core::driver::Driver;
use mad_core::{Instant, Port};

use crate::arena::Arena;

/// An agent that the fabric polls whenever its node has work.
pub(crate) trait Task {
    /// Says how much it did.
    fn poll(&mut self, now: Instant, port: &mut Port<Arena>, driver: &mut dyn Driver) -> usize;

    fn next_deadline(&self) -> Option<Instant> {
        None
    }

    /// Whether the fabric may drop it.
    fn is_finished(&self) -> bool {
        false
    }
}
