//! A driver for the Mellanox InfiniHost MT23108 (Tavor), with no `std` and no heap.
//!
//! [`Mthca`] implements [`Driver`](mad_core::driver::Driver) for MADs and
//! [`Verbs`](mad_core::verbs::Verbs) for data. The caller gives it a [`Platform`] that reaches the
//! card, a [`Profile`] that sizes it, and the storage for its tables.
//!
//! **It has never been tried on a real card.**
//!
//! ```
//! use hca_mthca::{Mthca, Platform, Profile};
//! use mad_core::driver::{Driver, DriverError, QueueDepths};
//! use mad_core::wire::Lid;
//!
//! const PROFILE: Profile = Profile::new(QueueDepths::new(8, 16));
//!
//! fn lid_of_port_1(platform: impl Platform, arena: &mut [u8]) -> Result<Lid, DriverError> {
//!     assert!(arena.len() >= PROFILE.arena_len());
//!     // SAFETY: a slice keeps its bytes.
//!     let started = unsafe { Mthca::start(platform, PROFILE, arena) };
//!     let mut card = started.map_err(|failure| failure.error())?;
//!     Ok(card.query_port(1)?.lid())
//! }
//! ```

#![no_std]
#![cfg_attr(
    not(test),
    warn(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::float_arithmetic,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

#[cfg(test)]
extern crate std;

mod adapter;
mod arena;
mod data;
mod device;
mod driver;
mod hca;
mod hw;
mod interrupt;
mod layout;
mod placement;
mod platform;
mod port;
mod profile;
mod queue;
mod runs;
mod verbs;

#[cfg(test)]
mod tests;

pub use device::{Mthca, StartError};
pub use interrupt::InterruptStatus;
pub use platform::{Bar, DmaBlock, Function, Interrupts, PAGE_LEN, Platform};
pub use profile::Profile;

type Result<T = ()> = core::result::Result<T, mad_core::driver::DriverError>;
