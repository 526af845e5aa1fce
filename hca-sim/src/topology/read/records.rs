//! Makes nodes of the records in ibnetdiscover's usual output and in ibsim's files.

use std::collections::HashMap;

use mad_core::wire::{Guid, NodeDescription, NodeType};

use super::name::Name;
use super::port_rate::Enabled;
use super::syntax::{AliasLine, NodeLine, PortLine, Setting};
use super::wiring::{Declaration, Wiring};
use crate::topology::error::{Location, Result};
use crate::topology::node::parse_id;
use crate::topology::text::excerpt;
use crate::topology::write::dumped_description;
use crate::topology::{Builder, Node, PortId, TopologyError};

/// Where the GUIDs of one kind of node come from.
#[derive(Clone, Copy)]
struct GuidCounter {
    base: u64,
    next: u64,
}

/// Settings that hold for the next node only.
#[derive(Default)]
struct Preamble {
    vendor_id: u32,
    system_guid: Option<Guid>,
    /// The kind, node GUID and port GUID of the latest `caguid=` or the like.
    guids: Option<(NodeType, Guid, Option<Guid>)>,
    last_line: Option<Location>,
}

#[derive(Default)]
pub(super) struct Records {
    wiring: Wiring,
    preamble: Preamble,
    counters: HashMap<NodeType, GuidCounter>,
    device_id: u16,
    enabled: Enabled,
    module: Vec<u8>,
    /// The node that the next port lines belong to.
    open: Option<usize>,
    origin: Option<Guid>,
    origin_port: Option<Guid>,
    /// Whether hca-sim wrote the file. With no hosts, it names its last node in "Initiated from".
    is_generated: bool,
    /// The latest line of the latest record, if ibnetdiscover wrote that record.
    end_of_dump: Option<Location>,
    has_printed_rates: bool,
}

impl Records {
    pub(super) fn set_origin(&mut self, node: Guid, port: Option<Guid>) {
        (self.origin, self.origin_port) = (Some(node), port);
    }

    pub(super) fn set_generated(&mut self) {
        self.is_generated = true;
    }

    pub(super) fn close(&mut self) {
        self.open = None;
    }

    pub(super) fn unused_setting(&self) -> Option<&Location> {
        self.preamble.last_line.as_ref()
    }

    pub(super) fn set(&mut self, setting: Setting<'_>, location: &Location) -> Result<()> {
        self.close();
        match setting {
            Setting::VendorId(id @ 0x100_0000..) => {
                return Err(location.error(format!("vendor id {id:#x} has more than 24 bits")));
            }
            Setting::VendorId(id) => self.preamble.vendor_id = id,
            Setting::DeviceId(id) => self.device_id = id,
            Setting::SystemGuid(guid) => self.preamble.system_guid = Some(guid),
            Setting::GuidBase(kind, guid, port_guid) => {
                *self.counter(kind) = GuidCounter { base: guid.get(), next: guid.get() };
                self.preamble.guids = Some((kind, guid, port_guid));
            }
            Setting::GuidOffset(kind, offset) => {
                let counter = self.counter(kind);
                counter.next = counter.base.wrapping_add(offset);
                self.preamble.guids = None;
            }
            Setting::Enabled(mask, value) => return self.enabled.set(mask, value),
            Setting::Module(name) => {
                self.module = name.to_vec();
                return Ok(());
            }
        }
        self.preamble.last_line = Some(location.clone());
        Ok(())
    }

    fn counter(&mut self, kind: NodeType) -> &mut GuidCounter {
        // ibsim's bases, except that it would start routers at GUID 0.
        let base = match kind {
            NodeType::CHANNEL_ADAPTER => 0x10_0000,
            NodeType::SWITCH => 0x20_0000,
            _ => 0x30_0000,
        };
        self.counters.entry(kind).or_insert(GuidCounter { base, next: base })
    }

    pub(super) fn add_node(
        &mut self,
        builder: &mut Builder,
        line: &NodeLine<'_>,
        location: &Location,
    ) -> Result<()> {
        if line.name.is_empty() || line.name.iter().any(|byte| b"#@".contains(byte)) {
            return Err(location.error("a node's name cannot be empty, or hold `#` or `@`"));
        }
        let name = Name::new(&self.module, line.name);
        self.wiring.check_unused(&name)?;
        let preamble = std::mem::take(&mut self.preamble);
        let stated = preamble.guids.filter(|&(kind, ..)| kind == line.kind);
        let guid = self.take_guid(line, stated.map(|(_, guid, _)| guid))?;
        let dumped = stated.is_some() && parse_id(line.name).is_some();

        // ibnetdiscover leaves out a system GUID of zero; ibsim fills in the node's.
        let system_guid = preamble.system_guid.unwrap_or(if dumped { Guid::new(0) } else { guid });
        let text = line.comment.description.or(name.text()).unwrap_or(line.name);
        let node = Node::new(line.kind, guid, line.port_count)
            .with_description(fit_description(builder, text, location))
            .with_system_guid(system_guid)
            .with_vendor_id(preamble.vendor_id)
            .with_device_id(self.device_id)
            .with_enhanced_port0(line.comment.enhanced_port0);
        let index = builder.add(node)?;
        if line.kind == NodeType::SWITCH {
            let (port0, address) = (PortId::new(index, 0), line.comment.address);
            let port_guid = stated.and_then(|(.., port_guid)| port_guid).unwrap_or(guid);
            builder.set_port(port0, port_guid, address.lid, address.lmc)?;
        }

        let declaration = Declaration { location: location.clone(), dumped, enabled: self.enabled };
        self.wiring.declare(name, line.port_count, declaration);
        builder.is_measured |= dumped;
        self.open = Some(index);
        self.end_of_dump = dumped.then(|| location.clone());
        Ok(())
    }

    /// The GUID in the node's name if it has one, and else the next of its kind.
    fn take_guid(&mut self, line: &NodeLine<'_>, stated: Option<Guid>) -> Result<Guid> {
        let counter = self.counter(line.kind);
        let (kind, guid) = parse_id(line.name).unwrap_or((line.kind, Guid::new(counter.next)));
        let contradiction = match stated {
            _ if kind != line.kind => format!("a {kind}, but the line declares a {}", line.kind),
            Some(stated) if stated != guid => format!("{guid}, but the GUID line states {stated}"),
            _ => {
                let port_guids = if kind == NodeType::SWITCH { 0 } else { line.port_count.into() };
                counter.next = guid.get().wrapping_add(1 + port_guids);
                return Ok(guid);
            }
        };
        Err(TopologyError::new(format!("\"{}\" names {contradiction}", excerpt(line.name))))
    }

    /// Takes the open node's exact description, unless someone has edited the visible one.
    pub(super) fn set_exact_description(&self, builder: &mut Builder, exact: NodeDescription) {
        if let Some(node) = self.open.map(|index| &mut builder.nodes[index])
            && dumped_description(&exact).as_bytes() == node.description().text()
        {
            node.description = NodeDescription::new(exact.text()).unwrap_or_default();
        }
    }

    pub(super) fn add_port(
        &mut self,
        builder: &mut Builder,
        line: PortLine<'_>,
        location: &Location,
        ended: bool,
    ) -> Result<()> {
        let port = self.open_port(builder, line.number)?;
        let peer = Name::new(&self.module, line.peer);
        let printed = line.details.rate.is_printed();
        if !ended && !printed && self.has_printed_rates && peer.is_id() {
            return Err(location.error("the file is cut off: its last line ends before the rate"));
        }
        self.has_printed_rates |= printed;
        if let Some(end) = &mut self.end_of_dump {
            end.line = location.line;
        }
        if let Some(guid) = line.guid {
            builder.set_port_guid(port, guid)?;
        }
        if let Some(address) = line.details.address.filter(|_| !is_on_switch(builder, port)) {
            builder.set_port_lid(port, address.lid, address.lmc);
        }
        if let Some(code) = line.details.vl_capability {
            builder.set_vl_capability(port, code)?;
        }
        self.wiring.add_port(port, peer, &line, location)
    }

    pub(super) fn add_alias(&mut self, builder: &Builder, line: &AliasLine<'_>) -> Result<()> {
        let port = self.open_port(builder, line.number)?;
        let name = Name::new(&self.module, &[b"@", line.name].concat());
        self.wiring.add_alias(name, port, line.details.rate)
    }

    /// A command with the full names of its two nodes, and the ports of aliases.
    pub(super) fn spell_out(&self, builder: &Builder, command: &[u8]) -> Vec<u8> {
        let mut parts = command.splitn(5, |&byte| byte == b'"');
        let mut whole = parts.next().unwrap_or_default().to_vec();
        while let Some(given) = parts.next() {
            let Some(rest) = parts.next() else { return command.into() };
            let name = Name::new(&self.module, given);
            if let Some(port) = self.wiring.alias(&name) {
                let id = builder.nodes[port.node()].id();
                whole.extend(format!("\"{id}\"[{}]", port.number()).bytes());
            } else {
                let full = name.text().filter(|_| self.wiring.check_unused(&name).is_err());
                whole.extend([b"\"", full.unwrap_or(given), b"\""].concat());
            }
            whole.extend(rest);
        }
        whole
    }

    fn open_port(&self, builder: &Builder, number: u8) -> Result<PortId> {
        let node = self.open.ok_or_else(|| {
            TopologyError::new("this port has no Switch, Ca, Hca or Rt line above it")
        })?;
        let port = PortId::new(node, number);
        builder.port(port).map(|_| port)
    }

    /// Links the nodes, and returns their names.
    pub(super) fn finish(self, builder: &mut Builder) -> Result<Vec<(Vec<u8>, usize)>> {
        self.wiring.connect(builder)?;
        if let Some(end) = &self.end_of_dump {
            self.check_complete(builder, end)?;
        }
        builder.origin = self.find_origin(&builder.nodes);
        Ok(self.wiring.into_names())
    }

    fn find_origin(&self, nodes: &[Node]) -> Option<PortId> {
        let index = nodes.iter().position(|node| Some(node.guid()) == self.origin)?;
        if nodes[index].is_switch() {
            return Some(PortId::new(index, 0));
        }
        let linked = nodes[index].end_ports().filter(|(_, port)| port.peer().is_some());
        let (number, _) = linked.min_by_key(|(_, port)| Some(port.guid()) != self.origin_port)?;
        Some(PortId::new(index, number))
    }

    /// Detects a truncated dump in which every link still has both ends. Such a dump ends in its
    /// first record or among the switches, which ibnetdiscover prints before the hosts.
    fn check_complete(&self, builder: &mut Builder, end: &Location) -> Result<()> {
        if let Some(location) = self.unused_setting() {
            return Err(location.error("the file is cut off: no node follows this line"));
        }
        let nodes = &builder.nodes;
        let is_linked = nodes.iter().any(|node| node.cables().next().is_some());
        let ends_in_switch = nodes.last().is_some_and(Node::is_switch);
        match self.origin {
            _ if is_linked && !ends_in_switch => Ok(()),
            Some(origin) if !nodes.iter().any(|node| node.guid() == origin) => Err(end.error(
                format!("the file is cut off: it lacks node {origin}, which it was made from"),
            )),
            None if !is_linked || nodes.iter().all(Node::is_switch) => {
                Err(end.error("the file is cut off: it ends before any host is linked"))
            }
            Some(_) if self.is_generated || !ends_in_switch => Ok(()),
            Some(_) if !is_linked => {
                Err(end.error("the file is cut off before the switch's links"))
            }
            Some(_) => {
                let text = "the dump ends with a switch; if hosts should follow, it is cut off";
                builder.warnings.add(Some(end), || text.into());
                Ok(())
            }
            None => Ok(()),
        }
    }
}

fn is_on_switch(builder: &Builder, port: PortId) -> bool {
    builder.nodes[port.node()].is_switch()
}

/// Only a node name map or a person can make a description that is too long.
pub(super) fn fit_description(
    builder: &mut Builder,
    text: &[u8],
    location: &Location,
) -> NodeDescription {
    const LENGTH: usize = NodeDescription::LEN;
    NodeDescription::new(text).unwrap_or_else(|| {
        let message = || format!("the description \"{}\" is cut to {LENGTH} bytes", excerpt(text));
        builder.warnings.add(Some(location), message);
        let boundary = |text: &str| (0..=LENGTH).rfind(|&end| text.is_char_boundary(end));
        let end = str::from_utf8(text).ok().and_then(boundary).unwrap_or(LENGTH);
        NodeDescription::new(&text[..end]).unwrap_or_default()
    })
}
