//! A deterministic InfiniBand fabric in virtual time, for testing management code with no hardware.
//!
//! Every end port of a [`Fabric`] runs the real MAD layer of [`mad_core`] on a simulated device,
//! and packets travel hop by hop through switches and cables. Build one from a
//! [`Topology`], register agents, inject a [`Fault`], let time pass and assert:
//!
//! ```
//! use std::time::Duration;
//! use hca_sim::mad_core::{Address, Event, Registration, SendOptions, wire::*};
//! use hca_sim::{Aim, Fabric, Fault, Topology};
//!
//! let mut fabric = Fabric::new(Topology::fat_tree(4)?, 1);
//! fabric.bring_up()?;
//! let (client, server) = (fabric.find("host2")?, fabric.find("host3")?);
//! let agent = fabric.port(client).register(Registration::smi())?;
//!
//! fabric.inject(server, Fault::Drop, Aim::next());
//! let get = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_DESCRIPTION, 0);
//! let to_server = SendOptions::to(Address::smi(fabric.lid(server)));
//! fabric.port(client).send(agent, &get, to_server.timeout(Duration::from_millis(10)).retries(1))?;
//!
//! let Some(Event::Received(answer)) = fabric.next_event(client, agent, Duration::from_secs(1)) else {
//!     panic!("the retry is answered");
//! };
//! assert_eq!(answer.mad().attribute::<NodeDescription>().text(), b"host3");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod card;
pub mod conformance;
pub mod discovery;
#[cfg(feature = "ethernet")]
pub mod ethernet;
pub mod topology;

mod arena;
mod capture;
mod counter;
mod deadline;
mod device;
mod fabric;
mod fault;
mod manager;
mod packet;
mod task;

pub use arena::Arena;
pub use counter::{PmaCounter, UnknownCounter};
pub use device::chip::Chip;
pub use device::phy::SimPhy;
#[doc(hidden)]
pub use device::sim_hca::ForeignMemory;
pub use device::soft_hca::SoftHca;
pub use device::{Device, PlugError};
#[doc(no_inline)]
pub use discovery::{Discovery, SubnetError};
pub use fabric::{DriverKind, Fabric, NodeStack};
pub use fault::{Aim, Fault};
pub use mad_core;
pub use packet::Packet;
#[doc(no_inline)]
pub use topology::{PortId, Topology};

/// Not API: it is for `hca-sim-cli`, which pins this crate's version.
#[doc(hidden)]
pub mod __private {
    pub use crate::topology::text::printable;
}
