//! Nodes, their ports, and links.

use mad_core::wire::{Guid, Lid, NodeDescription, NodeType};

use super::LinkRate;
use super::text::{hexadecimal, printable};

/// PortInfo's code for eight data lanes.
pub(super) const DEFAULT_VLS: u8 = 4;

/// A switch, a channel adapter or a router.
///
/// ```
/// use hca_sim::mad_core::wire::{Guid, NodeDescription, NodeType};
/// use hca_sim::topology::Node;
///
/// let description = NodeDescription::new("rack 1").unwrap();
/// let switch = Node::new(NodeType::SWITCH, Guid::new(0x100), 36).with_description(description);
/// assert_eq!(switch.id(), "S-0000000000000100");
/// assert!(switch.port(36).is_some_and(|port| port.peer().is_none()));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    kind: NodeType,
    pub(super) guid: Guid,
    port_count: u8,
    pub(super) description: NodeDescription,
    system_guid: Guid,
    vendor_id: u32,
    device_id: u16,
    enhanced_port0: bool,
    /// Starts at port 0 on a switch, and at port 1 elsewhere.
    pub(super) ports: Vec<NodePort>,
}

impl Node {
    /// A node with no description and no links. A switch's port 0 is not in `port_count`.
    pub fn new(kind: NodeType, guid: Guid, port_count: u8) -> Self {
        let mut node = Self {
            kind,
            guid,
            port_count,
            description: NodeDescription::default(),
            system_guid: guid,
            vendor_id: 0,
            device_id: 0,
            enhanced_port0: false,
            ports: Vec::new(),
        };
        node.reset_ports();
        node
    }

    /// Sets the description. Bytes after its first NUL are dropped.
    #[must_use]
    pub fn with_description(self, description: NodeDescription) -> Self {
        Self { description: NodeDescription::new(description.text()).unwrap_or_default(), ..self }
    }

    /// Sets the system image GUID. The default is the node's GUID.
    #[must_use]
    pub fn with_system_guid(self, system_guid: Guid) -> Self {
        Self { system_guid, ..self }
    }

    /// Sets the vendor's OUI, of which the low 24 bits are kept. The default is 0.
    #[must_use]
    pub fn with_vendor_id(self, vendor_id: u32) -> Self {
        Self { vendor_id: vendor_id & 0xff_ffff, ..self }
    }

    /// Sets the vendor's number for the device. The default is 0.
    #[must_use]
    pub fn with_device_id(self, device_id: u16) -> Self {
        Self { device_id, ..self }
    }

    /// Sets whether a switch's port 0 is enhanced; other nodes ignore it. The default is `false`.
    #[must_use]
    pub fn with_enhanced_port0(self, enhanced: bool) -> Self {
        Self { enhanced_port0: enhanced && self.is_switch(), ..self }
    }

    /// Whether it is a switch, a channel adapter or a router.
    pub fn kind(&self) -> NodeType {
        self.kind
    }

    /// The node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The number of physical ports, cabled or not.
    pub fn port_count(&self) -> u8 {
        self.port_count
    }

    /// The description, byte for byte.
    pub fn description(&self) -> &NodeDescription {
        &self.description
    }

    /// The system image GUID. It is zero if the node reports none.
    pub fn system_guid(&self) -> Guid {
        self.system_guid
    }

    /// The vendor's OUI.
    pub fn vendor_id(&self) -> u32 {
        self.vendor_id
    }

    /// The vendor's number for the device.
    pub fn device_id(&self) -> u16 {
        self.device_id
    }

    /// Whether it is a switch with an enhanced port 0.
    pub fn enhanced_port0(&self) -> bool {
        self.enhanced_port0
    }

    /// The name that ibnetdiscover gives it: `S-`, `H-` or `R-`, then sixteen digits of GUID.
    pub fn id(&self) -> String {
        format_id(self.kind, self.guid)
    }

    /// The port with this number. They count from 0 on a switch, and from 1 elsewhere.
    pub fn port(&self, number: u8) -> Option<&NodePort> {
        self.ports.get(usize::from(number.checked_sub(self.first_port())?))
    }

    pub(super) fn port_mut(&mut self, number: u8) -> Option<&mut NodePort> {
        let index = number.checked_sub(self.first_port())?;
        self.ports.get_mut(usize::from(index))
    }

    pub(super) fn is_switch(&self) -> bool {
        self.kind == NodeType::SWITCH
    }

    /// A switch's engine for collective operations shows as an adapter, but runs no programs.
    pub(crate) fn is_host(&self) -> bool {
        self.kind == NodeType::CHANNEL_ADAPTER
            && !self.description.text().ends_with(b"Aggregation Node")
    }

    pub(super) fn first_port(&self) -> u8 {
        u8::from(!self.is_switch())
    }

    pub(super) fn numbered_ports(&self) -> impl Iterator<Item = (u8, &NodePort)> {
        (self.first_port()..=self.port_count).zip(&self.ports)
    }

    /// The ports that have an address of their own.
    pub(super) fn end_ports(&self) -> impl Iterator<Item = (u8, &NodePort)> {
        self.numbered_ports().take(if self.is_switch() { 1 } else { self.ports.len() })
    }

    /// Its own, and those of its end ports.
    pub(super) fn guids(&self) -> impl Iterator<Item = Guid> {
        self.end_ports().map(|(_, port)| port.guid).chain([self.guid])
    }

    pub(super) fn cables(&self) -> impl Iterator<Item = (u8, Cable)> {
        self.numbered_ports().filter_map(|(number, port)| Some((number, port.cable?)))
    }

    /// The GUID that a port gets if none is stated and no other port has it.
    pub(super) fn usual_port_guid(&self, number: u8) -> Guid {
        let offset = if self.is_switch() { 0 } else { number.into() };
        Guid::new(self.guid.get().wrapping_add(offset))
    }

    pub(super) fn reset_ports(&mut self) {
        let unlinked = |number| NodePort {
            guid: self.usual_port_guid(number),
            lid: Lid::UNASSIGNED,
            lmc: 0,
            vl_capability: DEFAULT_VLS,
            supported: None,
            cable: None,
        };
        self.ports = (self.first_port()..=self.port_count).map(unlinked).collect();
    }

    /// How messages name it.
    pub(super) fn label(&self) -> String {
        match self.description.text() {
            [] => self.id(),
            text => format!("{} \"{}\"", self.id(), printable(text)),
        }
    }
}

pub(super) fn format_id(kind: NodeType, guid: Guid) -> String {
    let letter = match kind {
        NodeType::SWITCH => 'S',
        NodeType::ROUTER => 'R',
        _ => 'H',
    };
    format!("{letter}-{:016x}", guid.get())
}

/// The kind and GUID in a name that [`Node::id`] could have made.
pub(super) fn parse_id(name: &[u8]) -> Option<(NodeType, Guid)> {
    let [letter, b'-', digits @ ..] = name else { return None };
    let kind = match letter.to_ascii_uppercase() {
        b'S' => NodeType::SWITCH,
        b'H' => NodeType::CHANNEL_ADAPTER,
        b'R' => NodeType::ROUTER,
        _ => return None,
    };
    (digits.len() == 16).then_some((kind, Guid::new(hexadecimal(digits)?)))
}

/// A link as one of its ports sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cable {
    pub(super) peer: PortId,
    pub(super) rate: LinkRate,
}

/// One port of a node. All of a switch's ports give the GUID, LID and LMC of its port 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePort {
    pub(super) guid: Guid,
    pub(super) lid: Lid,
    pub(super) lmc: u8,
    pub(super) vl_capability: u8,
    /// If it was stated.
    pub(super) supported: Option<LinkRate>,
    pub(super) cable: Option<Cable>,
}

impl NodePort {
    /// The port GUID. If none was stated, it is a derived one that no other node or port has.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The base LID as it was stated, or [`Lid::UNASSIGNED`]. It need not be unicast or unique.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The port answers to two to this power LIDs.
    pub fn lmc(&self) -> u8 {
        self.lmc
    }

    /// Its data lanes, as PortInfo codes them: 1 is one, 2 two, 3 four, 4 eight and 5 fifteen. The
    /// default is 4.
    pub fn vl_capability(&self) -> u8 {
        self.vl_capability
    }

    /// The port at the other end of its cable.
    pub fn peer(&self) -> Option<PortId> {
        self.cable.map(|cable| cable.peer)
    }

    /// The rate of its link.
    pub fn rate(&self) -> Option<LinkRate> {
        self.cable.map(|cable| cable.rate)
    }
}

/// Names a port by its node's index and its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId {
    node: u32,
    number: u8,
}

impl PortId {
    /// Port `number` of the node at index `node`.
    pub const fn new(node: usize, number: u8) -> Self {
        // No topology has the last index either.
        Self { node: if node > u32::MAX as usize { u32::MAX } else { node as u32 }, number }
    }

    /// The index of the node in [`Topology::nodes`](super::Topology::nodes).
    pub const fn node(self) -> usize {
        self.node as usize
    }

    /// The port's number on its node.
    pub const fn number(self) -> u8 {
        self.number
    }

    /// Another port of the same node.
    #[must_use]
    pub const fn with_number(self, number: u8) -> Self {
        Self { number, ..self }
    }
}

/// A cable between two ports, which may be on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub(super) ends: [PortId; 2],
    pub(super) rate: LinkRate,
}

impl Link {
    /// Its two ports, the lower first.
    pub const fn ends(&self) -> [PortId; 2] {
        self.ends
    }

    /// Its width and speed.
    pub const fn rate(&self) -> LinkRate {
        self.rate
    }
}
