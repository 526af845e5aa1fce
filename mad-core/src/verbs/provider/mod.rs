//! For drivers: the half of [`Verbs`](super::Verbs) that no hardware changes.
//!
//! [`Objects`] gives out handles and finds stale ones, counts who uses what, checks every argument
//! and work request, and keeps events for their owners. The driver is left with its rings and its
//! commands. It owns a [`State`] and a slice of [`Slot`]s for each kind of object, static or
//! growing, and lends them for each call.
//!
//! A call that makes an object takes a closure for the hardware's part, which runs once all checks
//! have passed. One that releases an object gives back what the closure made. The errors are those
//! of the `Verbs` method of the same name.
//!
//! ```
//! use mad_core::driver::{DriverError, WorkId};
//! use mad_core::qp::Access;
//! use mad_core::verbs::provider::*;
//! use mad_core::verbs::{DeviceLimits, ReceiveWork, RemoteAddress, SrqConfig};
//!
//! struct Toy;
//!
//! impl Provider for Toy {
//!     type Region = [u8; 64];
//!     type AddressHandle = ();
//!     type Cq = ();
//!     type Srq = ();
//!     type Qp = ();
//! }
//!
//! let mut state = State::new(DeviceLimits::new(1).with_max_srq_depth(4), 0);
//! let slots = Slots::<Toy> {
//!     pds: &mut [Slot::EMPTY],
//!     regions: &mut [Slot::EMPTY],
//!     address_handles: &mut [],
//!     cqs: &mut [],
//!     srqs: &mut [Slot::EMPTY],
//!     qps: &mut [],
//!     holds: &mut [HoldSlot::EMPTY; 4],
//! };
//! let mut objects = Objects::new(&mut state, slots);
//!
//! let pd = objects.alloc_pd()?;
//! let region = objects.create_region(pd, 64, Access::LOCAL_WRITE, Backing::Allocated, |handle| {
//!     Ok((RemoteAddress::new(0, handle.generation()), [0; 64]))
//! })?;
//! let srq = objects.create_srq(&SrqConfig::new(pd, 4), |_| Ok(()))?;
//! let holds = objects.hold_srq_receive(srq, &ReceiveWork::new(WorkId::new(1), &[region.all()]))?;
//! assert!(objects.destroy_region(region, Backing::Allocated).is_err());
//! objects.release(holds);
//! assert_eq!(objects.destroy_region(region, Backing::Allocated), Ok([0; 64]));
//! # Ok::<(), DriverError>(())
//! ```

mod checks;
mod events;
mod holds;
mod kinds;
mod objects;
mod table;
#[cfg(test)]
mod tests;

pub use self::checks::{check_receiving, check_sending, post_each, require};
pub use self::holds::{HoldSlot, Holds};
pub use self::objects::{Backing, Objects, Provider, Slots, State};
pub use self::table::{Kind, Object, Slot, Table};
