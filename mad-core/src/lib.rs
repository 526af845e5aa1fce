//! An InfiniBand MAD dispatcher and HCA driver framework, with no `std`, no heap and no `unsafe`.
//!
//! A [`Port`] owns one port's QP0 and QP1. Agents [register](Port::register) with it,
//! [send](Port::send) MADs and [take events](Port::next_event); it matches responses, runs
//! timeouts and retries, and recovers from send errors. The caller lends it the
//! [device](driver::Driver), the [time](Instant) and the [memory](Storage).
//!
//! | To | Start at |
//! |---|---|
//! | run a device's ports from one loop | [`Stack`] |
//! | write an agent | [`MadService`], [`Port`], [`Registration`], [`SendOptions`], [`Handler`] |
//! | write a driver | [`driver`], [`qp`] |
//! | find a path, join a group, register a service | [`sa`] |
//! | connect two queue pairs, and fail over | [`cm`] |
//! | move data | [`verbs`] |
//! | answer the SM without firmware | [`Sma`], [`Pma`], [`driver::Management`] |
//! | use a port from an interrupt | [`Shared`], [`Mailbox`] |
//! | await any of these | `runner`, with the `async` feature |
//! | read and write packets | [`wire`] |

#![no_std]
#![forbid(unsafe_code)]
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

#[macro_use]
mod macros;
#[macro_use]
mod stored;

pub mod cm;
pub mod directed;
pub mod driver;
pub mod qp;
#[cfg(feature = "async")]
pub mod runner;
pub mod sa;
pub mod verbs;
pub mod wire;

mod address;
mod errno;
mod handler;
mod hash;
#[cfg(feature = "defmt")]
mod logging;
#[cfg(any(target_has_atomic = "8", feature = "portable-atomic"))]
mod mailbox;
mod pma;
mod port;
mod retry;
mod service;
#[cfg(any(target_has_atomic = "8", feature = "portable-atomic"))]
mod shared;
mod slots;
mod sma;
mod stack;
mod time;

pub use address::{Address, GlobalRoute, LinkLayer, Route};
pub use errno::Errno;
pub use handler::Handler;
#[cfg(any(target_has_atomic = "8", feature = "portable-atomic"))]
pub use mailbox::{Mailbox, MailboxFull};
pub use pma::Pma;
pub use port::{Counter, Limits, Port, PortConfig, Storage};
pub use service::{
    AgentId, Capacity, Error, Event, MadService, QpEvent, Received, Refusal, Registration,
    RegistrationError, RmppMode, SendDone, SendFailure, SendId, SendOptions, StorageError,
    TidPolicy,
};
#[cfg(any(target_has_atomic = "8", feature = "portable-atomic"))]
pub use shared::{CriticalSection, Shared};
pub use sma::{Sma, SmaResponder};
pub use stack::{Stack, StackPort};
pub use time::Instant;
