//! Writes topologies out.

mod dot;
mod ibnetdiscover;
mod json;

use std::io::{self, BufWriter, Write};

pub(super) use self::ibnetdiscover::dumped_description;
pub(super) use self::json::SCHEMA_VERSION;
use super::Topology;

/// A form in which a [`Topology`] can be written. Each is UTF-8, with no terminal codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// What ibnetdiscover prints, less the date. [`Topology::load`] and ibsim read it.
    #[default]
    Ibnetdiscover,
    /// One JSON object, whose schema is in `docs/topologies.md`. [`Topology::load`] reads it.
    Json,
    /// An undirected Graphviz graph.
    Dot,
}

impl Topology {
    /// Writes the topology. The output is buffered here, and flushed.
    ///
    /// # Errors
    ///
    /// Only those of `output`.
    pub fn write(&self, format: Format, output: impl Write) -> io::Result<()> {
        let mut output = BufWriter::new(output);
        match format {
            Format::Ibnetdiscover => ibnetdiscover::write(self, &mut output)?,
            Format::Json => json::write(self, &mut output)?,
            Format::Dot => dot::write(self, &mut output)?,
        }
        output.flush()
    }
}
