//! [`MadService`](mad_core::MadService) on Linux's `/dev/infiniband/umadN`, so on any card that Linux drives.
//!
//! ```no_run
//! use hca_umad::Umad;
//! use mad_core::sa::{Query, SaClient, SaSlot};
//! use mad_core::{MadService, wire::*};
//!
//! let mut port = Umad::open("mlx5_0:1")?;
//! let (mut sa, mut tables) = (SaClient::new([SaSlot::EMPTY]), port.tables());
//! sa.attach(&mut port)?;
//! sa.get(port.number(), &Query::path_to_lid(Lid::new(1)))?;
//! let answer = loop {
//!     sa.poll(port.now(), &mut port, &mut tables, 16);
//!     match sa.next_event() {
//!         Some(event) => break event,
//!         None => port.wait(sa.next_deadline())?,
//!     };
//! };
//! println!("{:?}", answer.record::<PathRecord>());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Timeouts, retries, quotas and RMPP are those of a [`Port`](mad_core::Port), which runs inside. The kernel's
//! cannot cancel a send, do not say when a long message has arrived, and stall for two seconds at each lost
//! segment.

#![cfg(target_os = "linux")]

mod abi;
mod error;
mod header;
mod kernel;
mod manager;
mod sysfs;
mod umad;

pub use error::UmadError;
pub use mad_core;
pub use sysfs::{PortName, Tables, ports};
pub use umad::Umad;
