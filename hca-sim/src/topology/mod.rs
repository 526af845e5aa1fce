//! What a fabric is made of: its nodes, their ports and the cables between them.
//!
//! A [`Topology`] is read from a tool's output, an ibsim file or JSON, generated, or assembled
//! with a [`Builder`]. `docs/topologies.md` describes the formats and the limits.
//!
//! ```
//! use hca_sim::topology::{Format, Topology};
//!
//! let topology: Topology = r#"
//!     Switch 8 "edge"
//!     [1] "alpha"[1] 4xHDR
//!
//!     Hca 1 "alpha"
//! "#
//! .parse()?;
//! let alpha = &topology.nodes()[topology.find("alpha")?];
//! assert_eq!(alpha.port(1).and_then(|port| port.rate()), Some("4xHDR".parse()?));
//! topology.write(Format::Dot, std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod compare;
mod edit;
mod error;
mod find;
mod generate;
mod graph;
mod index;
mod limits;
mod node;
mod port_table;
mod rate;
mod read;
pub(crate) mod state;
mod support;
pub(crate) mod text;
mod write;

pub use builder::Builder;
pub use error::{TopologyError, Warning};
pub use find::FindError;
pub use generate::{Dragonfly, FatTree, Torus};
pub use graph::{Command, Topology};
pub use node::{Link, Node, NodePort, PortId};
pub use rate::{LinkRate, LinkSpeed, LinkWidth};
pub use write::Format;
