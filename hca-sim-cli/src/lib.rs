//! The code of the `hca-sim` program. **This crate has no API**; the command line is its interface.

mod commands;
mod control;
mod ctl;
mod demo;
mod discover;
mod exec;
mod guest;
mod ibsim;
mod ipc;
mod output;
mod output_file;
mod paths;
mod serve;
mod server;
mod signals;
mod simulation;

/// For `main.rs`, and for the project's own tests, which serve a fabric that they hold. Any release
/// may change or remove it.
#[doc(hidden)]
pub mod __private {
    pub use crate::commands::main;
    pub use crate::server::{Listener, Server};
}
