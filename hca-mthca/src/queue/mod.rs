//! The rings that the driver shares with the card: posting, polling and their doorbells.
//!
//! This layer knows keys and addresses, and nothing of handles. It believes nothing that is in a
//! WQE: what it needs later is in a [`Slot`].

mod completion;
mod entry_ring;
mod events;
mod geometry;
mod pair;
mod posting;
mod ring;

pub(crate) use completion::{CompletionQueue, Finished, STRAY_CQE};
pub(crate) use entry_ring::ring_len;
pub(crate) use events::EventQueue;
pub(crate) use geometry::{Geometry, MadGeometry, Shape, TRAP_SLOTS};
pub(crate) use pair::QueuePair;
pub(crate) use posting::{Gather, Poster};
pub(crate) use ring::{Purpose, Side, Slot};
