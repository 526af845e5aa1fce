//! Reads the JSON that we write.

use std::collections::HashMap;

use bstr::ByteSlice;
use mad_core::wire::{Guid, Lid, NodeDescription, NodeType};
use serde::Deserialize;

use super::cursor::Cursor;
use super::noise;
use super::records::fit_description;
use crate::topology::error::{Location, Result};
use crate::topology::state::NodeState;
use crate::topology::text::{excerpt, hexadecimal, printable};
use crate::topology::write::SCHEMA_VERSION;
use crate::topology::{Builder, Node, PortId, TopologyError};

#[derive(Deserialize)]
struct Document {
    version: u32,
    nodes: Vec<JsonNode>,
    links: Vec<JsonLink>,
    origin: Option<JsonEnd>,
    #[serde(default)]
    exact_rates: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Switch,
    Ca,
    Router,
}

#[derive(Deserialize)]
struct JsonNode {
    id: String,
    kind: Kind,
    guid: String,
    system_guid: String,
    vendor_id: u32,
    device_id: u16,
    description: String,
    description_hex: Option<String>,
    port_count: u8,
    #[serde(default)]
    enhanced_port0: bool,
    ports: Vec<JsonPort>,
    state: Option<Box<NodeState>>,
}

#[derive(Deserialize)]
struct JsonPort {
    number: u8,
    guid: String,
    lid: u16,
    lmc: u8,
}

#[derive(Deserialize)]
struct JsonLink {
    ends: [JsonEnd; 2],
    rate: String,
}

#[derive(Deserialize)]
struct JsonEnd {
    node: String,
    port: u8,
    vl_capability: Option<u8>,
}

/// The object in a text, without the comments, prompts and fences around it, and the lines before it.
/// `None` if there is none: OpenSM's list starts with a brace too.
pub(super) fn object(text: &[u8]) -> Option<(&[u8], usize)> {
    let is_around = |line: &&[u8]| {
        let line = Cursor::new(line.trim_ascii()).rest();
        line.is_empty()
            || line.starts_with(b"#")
            || line.starts_with(b"//")
            || !line.starts_with(b"{") && !line.contains(&b'}') && noise::is_prompt_or_fence(line)
    };
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let (start, skipped) = text
        .lines_with_terminator()
        .take_while(is_around)
        .fold((0, 0), |(bytes, lines), line| (bytes + line.len(), lines + 1));
    let inside = text[start..].trim_ascii_start().strip_prefix(b"{")?.trim_ascii_start();
    matches!(inside.first(), None | Some(b'"' | b'}')).then_some(())?;
    let after: usize =
        text[start..].lines_with_terminator().rev().take_while(is_around).map(<[u8]>::len).sum();
    Some((&text[start..text.len() - after], skipped))
}

fn guid(text: &str) -> Result<Guid> {
    let digits = text.strip_prefix("0x").and_then(|digits| hexadecimal(digits.as_bytes()));
    let cause = || format!("`{}` is not a GUID that starts with 0x", excerpt(text.as_bytes()));
    digits.map(Guid::new).ok_or_else(|| TopologyError::new(cause()))
}

pub(super) fn read(
    (text, skipped): (&[u8], usize),
    builder: &mut Builder,
    file: &Location,
) -> Result<()> {
    let document: Document = serde_json::from_slice(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        let cause =
            if error.is_eof() { "the file is cut off".into() } else { excerpt(cause.as_bytes()) };
        // A node takes a whole line.
        let place = Location { line: Some(skipped + error.line()), ..file.clone() };
        place.error(cause).with_hint(&format!("it is at column {}", error.column()))
    })?;
    if document.version != SCHEMA_VERSION {
        let cause = format!(
            "this is version {} of the JSON, and only {SCHEMA_VERSION} is known",
            document.version
        );
        return Err(file.error(cause));
    }
    builder.is_measured = !document.exact_rates;
    let (mut indices, mut states) = (HashMap::new(), Vec::new());
    for mut node in document.nodes {
        let id = excerpt(node.id.as_bytes());
        let index = add_node(builder, &node, file)
            .map_err(|error| error.with_hint(&format!("it is node {id}")))?;
        states.extend(node.state.take().map(|state| (index, *state)));
        if indices.insert(node.id, index).is_some() {
            return Err(file.error(format!("two nodes have the id {id}")));
        }
    }
    let port_of = |end: &JsonEnd| {
        let unknown = || file.error(format!("no node has the id {}", excerpt(end.node.as_bytes())));
        indices.get(&end.node).map(|&node| PortId::new(node, end.port)).ok_or_else(unknown)
    };
    for JsonLink { ends, rate } in &document.links {
        builder.link(port_of(&ends[0])?, port_of(&ends[1])?, rate.parse()?)?;
        for end in ends {
            end.vl_capability
                .map_or(Ok(()), |code| builder.set_vl_capability(port_of(end)?, code))?;
        }
    }
    if let Some(origin) = document.origin.as_ref().map(port_of).transpose()? {
        builder.port(origin)?;
        let is_switch = builder.nodes[origin.node()].is_switch();
        builder.origin = Some(if is_switch { origin.with_number(0) } else { origin });
    }
    states.into_iter().try_for_each(|(node, state)| builder.set_state(node, state))
}

fn add_node(builder: &mut Builder, node: &JsonNode, file: &Location) -> Result<usize> {
    let kind = match node.kind {
        Kind::Switch => NodeType::SWITCH,
        Kind::Ca => NodeType::CHANNEL_ADAPTER,
        Kind::Router => NodeType::ROUTER,
    };
    // The exact bytes hold unless someone has edited the visible ones.
    let exact = node.description_hex.as_ref().and_then(|digits| hex::decode(digits).ok());
    let exact =
        exact.filter(|exact| printable(exact) == node.description).and_then(NodeDescription::new);
    let description =
        exact.unwrap_or_else(|| fit_description(builder, node.description.as_bytes(), file));
    let index = builder.add(
        Node::new(kind, guid(&node.guid)?, node.port_count)
            .with_description(description)
            .with_system_guid(guid(&node.system_guid)?)
            .with_vendor_id(node.vendor_id)
            .with_device_id(node.device_id)
            .with_enhanced_port0(node.enhanced_port0),
    )?;
    for port in &node.ports {
        builder.set_port(
            PortId::new(index, port.number),
            guid(&port.guid)?,
            Lid::new(port.lid),
            port.lmc,
        )?;
    }
    Ok(index)
}
