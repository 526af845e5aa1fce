//! A deterministic InfiniBand fabric in virtual time.

pub mod topology;
