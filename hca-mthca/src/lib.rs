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
//!
//! # MADs
//!
//! Software builds every header of QP0 and QP1, from a copy of the P_Key table. A link starts when its QP0
//! reaches RTR, and stops when QP0 enters RESET or ERR. If the firmware refuses the start, `modify_qp` fails and
//! can be repeated. If it refuses the stop, the link stays up until the next one.
//!
//! | MAD | Goes to |
//! |---|---|
//! | SMP Get, Set and TrapRepress, but not SMInfo or attributes from 0xff00 | The firmware. One that it discards gets no reply |
//! | Get and Set of classes 0x04, 0x09 and 0x0a | The firmware, and to the agents if it discards them |
//! | A Trap from LID 0, which is the firmware's | The SM, through two extra send slots. With no SM or no free slot it is dropped |
//! | Anything else | The agents |
//!
//! A successful Set of PortInfo, P_KeyTable or GUIDInfo updates the driver's copy and raises the port's
//! events. If a forwarded trap fails, the driver brings the QP out of SQE, and the port posts the sends behind
//! the trap again.
//!
//! # MMIO
//!
//! | Action | Accesses, with 64-bit stores |
//! |---|---|
//! | A batch of sends, or of up to 256 receives of a QP or an SRQ | 1 write |
//! | A port's `poll_cq` | 1 write for up to 65 completions, as the CQ's spare entries allow |
//! | A data CQ's `poll_cq` | 1 write if it took anything |
//! | An idle poll | None; the 1,024th in a row reads the error buffer |
//! | `arm` | None if armed already |
//! | A firmware command | 7 writes, and reads until it ends |
//!
//! The port posts receives in batches. An MSI-X interrupt adds five writes, counting the `arm` after it.
//!
//! The driver never maps BAR 4. It writes the MTT by command and keeps address vectors in host memory,
//! so a card with hidden DDR takes the same path as any other.
//!
//! # Failure
//!
//! The driver keeps its own record of every WQE, and checks each CQE against its tables.
//!
//! | What happens | Result |
//! |---|---|
//! | The firmware refuses a command | `DriverError::Command`; the card goes on |
//! | An ECC error, an event of an unknown type, or one for an object that does not exist | Counted in `ecc_errors` or `ignored_events`; the card goes on |
//! | A CQ overruns | An error from that CQ, after the completions from before |
//! | A command times out, a register reads all ones, the error buffer is not empty, the EQ overflows, a CQE cannot be true, or the firmware will not give a resource back | A fault |
//!
//! At a fault the driver clears bus mastering. From then on `fault()` and every call that needs the card give
//! the cause at once, and objects can still be released. Call `restart`. If bus mastering cannot be cleared,
//! memory is kept until a reset succeeds, and leaked if none does. A card whose configuration space reads as
//! all ones counts as off the bus.
//!
//! # Layers
//!
//! Imports run one way: the formats in `hw`, the registers, commands and DMA memory in `hca`, the rings
//! in `queue`, then `port`, `data`, the arena and `adapter`.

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
