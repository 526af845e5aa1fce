//! A deterministic InfiniBand fabric in virtual time.

pub mod topology;

mod capture;
mod chip;
mod device;
mod fault;
mod packet;
mod transport;

pub use fault::{Aim, Fault};
pub use packet::Packet;
