//! Writes a Graphviz graph.

use std::io::{self, Write};

use mad_core::wire::NodeType;

use crate::topology::Topology;
use crate::topology::text::printable;

pub(super) fn write(topology: &Topology, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "graph fabric {{")?;
    for node in topology.nodes() {
        let shape = match node.kind() {
            NodeType::SWITCH => "box",
            NodeType::ROUTER => "diamond",
            _ => "ellipse",
        };
        let (id, description) = (node.id(), escape(node.description().text()));
        writeln!(out, "  \"{id}\" [shape={shape}, label=\"{description}\\n{id}\"];")?;
    }
    for link in topology.links() {
        let [tail, head] = link.ends().map(|end| topology.nodes()[end.node()].id());
        let [tail_port, head_port] = link.ends().map(|end| end.number());
        writeln!(
            out,
            "  \"{tail}\" -- \"{head}\" \
             [taillabel=\"{tail_port}\", headlabel=\"{head_port}\", label=\"{}\"];",
            link.rate()
        )?;
    }
    writeln!(out, "}}")
}

/// Graphviz expands both backslash codes and HTML entities in a label.
fn escape(description: &[u8]) -> String {
    printable(description).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
