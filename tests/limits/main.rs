//! Each limit of `docs/limits.md` at, just over and far over its bound, under a cap on memory and
//! time. An abort or a hang fails the test; how long a case takes does not.

#[macro_use]
mod cap;
mod clients;
mod library;
mod program;
mod text;
mod topologies;
