//! The subnet management attributes that describe a whole node.

use core::fmt::{self, Write};

use super::field::copy_prefix;
use super::{Guid, Lid};

code! {
    /// The kind of a node.
    pub struct NodeType(u8) {
        CHANNEL_ADAPTER = 1, "channel adapter";
        SWITCH = 2, "switch";
        ROUTER = 3, "router";
    }
}

wire_struct! {
    /// What a node is, and the port by which the request reached it.
    pub struct NodeInfo[40] {
        /// The highest MAD base version that it supports.
        0 + 8 => base_version, set_base_version: u8;
        /// The highest subnet management class version that it supports.
        8 + 8 => class_version, set_class_version: u8;
        /// Its kind.
        16 + 8 => node_type, set_node_type: NodeType;
        /// Its physical ports; a switch's port 0 does not count.
        24 + 8 => port_count, set_port_count: u8;
        /// Shared by the nodes of one system.
        32 + 64 => system_image_guid, set_system_image_guid: Guid;
        /// The node's GUID.
        96 + 64 => node_guid, set_node_guid: Guid;
        /// The GUID of the end port that answered.
        160 + 64 => port_guid, set_port_guid: Guid;
        /// The entries in an end port's P_Key table.
        224 + 16 => partition_capacity, set_partition_capacity: u16;
        /// The vendor's number for the device.
        240 + 16 => device_id, set_device_id: u16;
        /// The vendor's revision of the device.
        256 + 32 => revision, set_revision: u32;
        /// The physical port at which the request arrived.
        288 + 8 => local_port, set_local_port: u8;
        /// The vendor's OUI.
        296 + 24 => vendor_id, set_vendor_id: u32;
    }
}

attribute!(NodeInfo, NODE_INFO);

wire_struct! {
    /// A node's name: up to 64 bytes that should be UTF-8, but that come from the fabric.
    ///
    /// It prints with U+FFFD for each invalid byte, and for each character that controls a terminal
    /// or the direction of text. So it is safe to log:
    ///
    /// ```
    /// # use mad_core::wire::NodeDescription;
    /// let name = NodeDescription::new("a\x1b[2J\u{202e}b").unwrap();
    /// assert_eq!(name.to_string(), "a\u{fffd}[2J\u{fffd}b");
    /// ```
    pub struct NodeDescription[64] {
        other 0 + 512;
    }
}

attribute!(NodeDescription, NODE_DESCRIPTION);

impl NodeDescription {
    /// The description with this text; `None` if it is longer than 64 bytes.
    pub fn new(text: impl AsRef<[u8]>) -> Option<Self> {
        let text = text.as_ref();
        let mut description = Self::default();
        copy_prefix(&mut description.0, text);
        (text.len() <= Self::LEN).then_some(description)
    }

    /// The bytes before the first NUL.
    pub fn text(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// Whether a character could move a terminal's cursor, break the line or reorder what is round it.
fn is_disruptive(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

impl fmt::Display for NodeDescription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.text().utf8_chunks() {
            for character in chunk.valid().chars() {
                let printable = !is_disruptive(character);
                f.write_char(if printable { character } else { char::REPLACEMENT_CHARACTER })?;
            }
            chunk.invalid().iter().try_for_each(|_| f.write_char(char::REPLACEMENT_CHARACTER))?;
        }
        Ok(())
    }
}

wire_struct! {
    /// A switch's table sizes and settings.
    pub struct SwitchInfo[20] in switch_info_fields {
        /// The entries in the linear forwarding table.
        0 + 16 => linear_capacity, set_linear_capacity: u16;
        /// The entries in the random forwarding table.
        16 + 16 => random_capacity, set_random_capacity: u16;
        /// The entries in the multicast forwarding table.
        32 + 16 => multicast_capacity, set_multicast_capacity: u16;
        /// The highest LID that the linear table forwards.
        48 + 16 => linear_top, set_linear_top: Lid;
        /// Where the random table sends what it does not list.
        64 + 8 => default_port, set_default_port: u8;
        /// Where unlisted multicast goes.
        72 + 8 => default_multicast_primary_port, set_default_multicast_primary_port: u8;
        /// Where unlisted multicast goes if it came from the primary port.
        80 + 8 => default_multicast_other_port, set_default_multicast_other_port: u8;
        /// A packet may stay in the switch for 4.096 µs times two to this power.
        88 + 5 => life_time, set_life_time: u8;
        /// Whether a link went up or down. Writing `true` clears it.
        93 + 1 => port_state_change, set_port_state_change: bool;
        /// Whether one Set can program the SL to VL tables of many ports.
        94 + 2 => optimized_sl_to_vl, set_optimized_sl_to_vl: u8;
        /// The LID ranges for each port in the random table.
        96 + 16 => lids_per_port, set_lids_per_port: u16;
        /// The entries in an external port's P_Key table.
        112 + 16 => partition_enforcement_capacity, set_partition_enforcement_capacity: u16;
        /// Whether it can check the P_Key of arriving packets.
        128 + 1 => can_enforce_inbound, set_can_enforce_inbound: bool;
        /// Whether it can check the P_Key of leaving packets.
        129 + 1 => can_enforce_outbound, set_can_enforce_outbound: bool;
        /// Whether it can discard arriving raw packets.
        130 + 1 => can_filter_raw_inbound, set_can_filter_raw_inbound: bool;
        /// Whether it can discard leaving raw packets.
        131 + 1 => can_filter_raw_outbound, set_can_filter_raw_outbound: bool;
        /// Whether port 0 is a full end port, with a state of its own.
        132 + 1 => enhanced_port0, set_enhanced_port0: bool;
        /// The highest LID that the multicast table forwards.
        144 + 16 => multicast_top, set_multicast_top: Lid;
        other 133 + 11;
    }
}

attribute!(SwitchInfo, SWITCH_INFO);

wire_struct! {
    /// What subnet managers tell each other. An SM answers it, never the SMA.
    pub struct SmInfo[21] {
        /// The GUID of the SM's port.
        0 + 64 => guid, set_guid: Guid;
        /// The key by which SMs trust each other.
        64 + 64 => sm_key, set_sm_key: u64;
        /// A count that grows while the SM works.
        128 + 32 => activity, set_activity: u32;
        /// The SM with the highest priority becomes master.
        160 + 4 => priority, set_priority: u8;
        /// Its part in the subnet.
        164 + 4 => state, set_state: SmState;
    }
}

code! {
    /// The state of a subnet manager.
    pub struct SmState(u8) {
        NOT_ACTIVE = 0, "not active";
        DISCOVERING = 1, "discovering";
        STANDBY = 2, "standby";
        MASTER = 3, "master";
    }
}

attribute!(SmInfo, SM_INFO);
