//! The code of the `hca-sim` program. **This crate has no API**; the command line is its interface.

mod address;
mod commands;
mod confine;
mod control;
mod ctl;
mod demo;
mod discover;
mod exec;
mod generate;
mod guest;
mod ibsim;
mod ipc;
mod opensm;
mod output;
mod output_file;
mod paths;
mod scenario;
mod serve;
mod server;
mod signals;
mod simulation;
mod wire;

/// For `main.rs`, and for the project's own tests, which serve a fabric that they hold. Any release
/// may change or remove it.
#[doc(hidden)]
pub mod __private {
    pub use crate::commands::main;
    pub use crate::ibsim::apply_do_lines;
    pub use crate::scenario::Scenario;
    pub use crate::server::{Listener, Server};
}
