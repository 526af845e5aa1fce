//! The InfiniBand transports and a software HCA, with no `std`, no heap and no `unsafe`.
//!
//! An [`Hca`] is a whole driver for `mad-core`, with verbs, on a [`Link`]. [`InfiniBand`] is the link
//! over any [`Phy`], and the feature `ethernet` adds RoCE v2 on any `smoltcp` device.
//! The [`packet`] formats and the [`transport`] can be used alone.
//!
//! ```
//! use hca_soft::{Hca, InfiniBand, Phy, Tables};
//! use mad_core::wire::Guid;
//! use mad_core::*;
//!
//! fn run(phy: impl Phy, tables: &mut Tables<1, 33, 2>, clock: fn() -> Instant) -> Error {
//!     let link = InfiniBand::new(phy, Guid::new(0x0200_0000_0000_0010));
//!     let mut hca = Hca::new(link, tables, [0; 1024], clock().as_nanos() as u32);
//!     let arena = [0; Limits::SMALL.arena_len()];
//!     let mut stack = Stack::new([StackPort::new(PortConfig::new(1, Limits::SMALL), arena)]);
//!     if let Err(error) = stack.open(clock(), &mut hca) {
//!         return error;
//!     }
//!     loop {
//!         hca.poll(clock());
//!         stack.poll(clock(), &mut hca, 16);
//!     }
//! }
//! ```

#![no_std]
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(
        clippy::expect_used,
        clippy::float_arithmetic,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

#[cfg(feature = "ethernet")]
pub mod ethernet;
pub mod packet;
pub mod transport;

mod hca;
mod infiniband;
mod link;
mod phy;

use mad_core::Instant;

pub use self::hca::{Hca, Storage, Tables};
pub use self::infiniband::InfiniBand;
pub use self::link::{Deliver, Link};
pub use self::phy::{Phy, Phys};

const MAX_PORTS: usize = 2;

/// The sooner of two deadlines, either of which may be absent.
#[cfg_attr(target_pointer_width = "64", inline(always))]
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
