//! Writes JSON, a node or a link to a line, so that a large fabric is never held twice.

use std::io::{self, Write};

use mad_core::wire::NodeType;
use serde_json::{Value, json};

use crate::topology::node::DEFAULT_VLS;
use crate::topology::text::{hexadecimal_digits, printable};
use crate::topology::{Link, Node, PortId, Topology};

/// Changes only if a key is removed or changes its meaning.
pub(in crate::topology) const SCHEMA_VERSION: u32 = 1;

pub(super) fn write(topology: &Topology, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "{{\n  \"version\": {SCHEMA_VERSION},")?;
    if let Some(origin) = topology.origin() {
        writeln!(out, "  \"origin\": {},", end(topology, origin))?;
    }
    if topology.has_exact_rates() {
        writeln!(out, "  \"exact_rates\": true,")?;
    }
    write!(out, "  \"nodes\": ")?;
    let nodes = topology.nodes().iter().enumerate().map(|(index, each)| {
        let mut value = node(each);
        if let Some(state) = topology.state.get(&index) {
            value["state"] = json!(state);
        }
        value
    });
    write_array(nodes, out)?;
    write!(out, ",\n  \"links\": ")?;
    write_array(topology.links().map(|each| link(topology, each)), out)?;
    writeln!(out, "\n}}")
}

fn write_array(items: impl Iterator<Item = Value>, out: &mut impl Write) -> io::Result<()> {
    write!(out, "[")?;
    for (index, item) in items.enumerate() {
        write!(out, "{}\n    {item}", if index == 0 { "" } else { "," })?;
    }
    write!(out, "\n  ]")
}

fn node(node: &Node) -> Value {
    let kind = match node.kind() {
        NodeType::SWITCH => "switch",
        NodeType::ROUTER => "router",
        _ => "ca",
    };
    let known = node.end_ports().filter(|(number, port)| *number == 0 || port.peer().is_some());
    let ports = known.map(|(number, port)| {
        let guid = port.guid().to_string();
        json!({ "number": number, "guid": guid, "lid": port.lid().get(), "lmc": port.lmc() })
    });
    let exact = node.description().text();
    let description = printable(exact);
    let mut value = json!({
        "id": node.id(),
        "kind": kind,
        "guid": node.guid().to_string(),
        "system_guid": node.system_guid().to_string(),
        "vendor_id": node.vendor_id(),
        "device_id": node.device_id(),
        "description": description,
        "port_count": node.port_count(),
        "ports": ports.collect::<Value>(),
    });
    if description.as_bytes() != exact {
        value["description_hex"] = hexadecimal_digits(exact).into();
    }
    if node.is_switch() {
        value["enhanced_port0"] = node.enhanced_port0().into();
    }
    value
}

fn end(topology: &Topology, port: PortId) -> Value {
    let node = &topology.nodes()[port.node()];
    let mut value = json!({ "node": node.id(), "port": port.number() });
    if let Some(port) = node.port(port.number()).filter(|it| it.vl_capability() != DEFAULT_VLS) {
        value["vl_capability"] = port.vl_capability().into();
    }
    value
}

fn link(topology: &Topology, link: Link) -> Value {
    let ends = link.ends().map(|port| end(topology, port));
    let rate = link.rate();
    json!({
        "ends": ends,
        "rate": rate.to_string(),
        "lanes": rate.width().lanes(),
        "speed": rate.speed().to_string(),
        "megabits_per_second": rate.megabits_per_second(),
    })
}
