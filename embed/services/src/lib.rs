//! What the Linux module and the bare-metal image run. It knows neither Linux, a board nor a card.
//!
//! Poll each service after [`Stack::poll`](mad_core::Stack::poll), and ask the stack for its next
//! deadline after that.

#![no_std]
#![forbid(unsafe_code)]

mod client;
mod endpoint;
mod ping;
mod server;

use core::fmt;

pub use client::{EchoClient, EchoFailure, Report};
use mad_core::wire::{PathRecord, ServiceId};
use mad_core::{Counter, Port, Storage};
pub use ping::Ping;
pub use server::EchoServer;

/// The echo service. Ids that start with 0x02 are for local use.
pub const ECHO_SERVICE: ServiceId = ServiceId::new(0x0200_0000_6563_686f);
/// The longest message that is echoed.
pub const MESSAGE_LEN: usize = 4096;

/// Writes a line of a name and a number for each of a port's counters.
pub fn write_port_counters(out: &mut dyn fmt::Write, port: &Port<impl Storage>) -> fmt::Result {
    Counter::ALL.iter().try_for_each(|&counter| {
        writeln!(out, "port{}.{} {}", port.number(), counter.name(), port.counter(counter))
    })
}

/// A path in one line, for a log.
pub fn describe_path(path: &PathRecord) -> impl fmt::Display {
    PathLine(*path)
}

struct PathLine(PathRecord);

impl fmt::Display for PathLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.0;
        let (from, to) = (path.source_lid(), path.destination_lid());
        write!(f, "from LID {from} to LID {to}, SL {}, MTU {}", path.service_level(), path.mtu())
    }
}
