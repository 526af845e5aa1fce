//! A deterministic InfiniBand fabric in virtual time.
