//! The rings that the driver shares with the card: posting, polling and their doorbells.
//!
//! This layer knows keys and addresses, and nothing of handles or commands. It never reads a WQE
//! back: what it needs later is in a [`Slot`].

mod completion;
mod entry_ring;
mod geometry;
mod posting;
mod ring;

pub(crate) use completion::{CompletionQueue, Finished, arm_command};
pub(crate) use entry_ring::EntryRing;
pub(crate) use geometry::{MadGeometry, Shape, TRAP_SLOTS, pages_for};
pub(crate) use posting::Poster;
pub(crate) use ring::{Ring, Slot, WorkQueues};
