//! The subnet management attributes that describe one port.

use super::{ExtendedSpeeds, ExtendedSpeeds2, Lid, LinkSpeeds, LinkWidths};

code! {
    /// The logical state of a port.
    pub struct PortState(u8) {
        NO_CHANGE = 0, "no change";
        DOWN = 1, "Down";
        INITIALIZE = 2, "Initialize";
        ARMED = 3, "Armed";
        ACTIVE = 4, "Active";
    }
}

code! {
    /// The physical state of a port.
    pub struct PhysicalState(u8) {
        NO_CHANGE = 0, "no change";
        SLEEP = 1, "Sleep";
        POLLING = 2, "Polling";
        DISABLED = 3, "Disabled";
        TRAINING = 4, "Training";
        LINK_UP = 5, "LinkUp";
        ERROR_RECOVERY = 6, "LinkErrorRecovery";
    }
}

code! {
    /// The largest payload of a packet.
    pub struct Mtu(u8) {
        BYTES_256 = 1, "256";
        BYTES_512 = 2, "512";
        BYTES_1024 = 3, "1024";
        BYTES_2048 = 4, "2048";
        BYTES_4096 = 5, "4096";
    }
}

impl Mtu {
    /// The size in bytes; `None` for an unknown code.
    pub const fn bytes(self) -> Option<usize> {
        match self.0 {
            1..=5 => Some(128usize.wrapping_shl(self.0 as u32)),
            _ => None,
        }
    }
}

flags! {
    /// What an end port can do. A switch states them on port 0 for all its ports.
    pub struct Capabilities: u32 {
        /// A subnet manager runs here.
        const IS_SM = 1 << 1;
        /// It queues notices.
        const NOTICE = 1 << 2;
        /// It sends traps.
        const TRAP = 1 << 3;
        /// Its QPs can migrate between paths.
        const AUTOMATIC_MIGRATION = 1 << 5;
        /// It has an SL to VL table.
        const SL_MAPPING = 1 << 6;
        /// It has a system image GUID.
        const SYSTEM_IMAGE_GUID = 1 << 11;
        /// The extended speed fields are valid.
        const EXTENDED_SPEEDS = 1 << 14;
        /// [`PortInfo::capabilities2`] is valid.
        const CAPABILITIES2 = 1 << 15;
        /// A connection manager runs here.
        const CONNECTION_MANAGEMENT = 1 << 16;
        /// It answers a vendor class.
        const VENDOR_CLASS = 1 << 20;
        /// It sends trap 144 when these flags change.
        const CAPABILITY_NOTICE = 1 << 22;
        /// It passes on the SM's request to register again.
        const CLIENT_REREGISTRATION = 1 << 25;
        /// The switch honours [`SwitchInfo::multicast_top`](super::SwitchInfo::multicast_top).
        const MULTICAST_TOP = 1 << 30;
    }
}

flags! {
    /// The continuation of [`Capabilities`].
    pub struct Capabilities2: u16 {
        /// Links of two lanes.
        const WIDTH_2X = 1 << 4;
        /// HDR.
        const SPEED_HDR = 1 << 5;
        /// NDR.
        const SPEED_NDR = 1 << 10;
        /// The second set of extended speed fields is valid.
        const EXTENDED_SPEEDS2 = 1 << 11;
        /// XDR.
        const SPEED_XDR = 1 << 12;
    }
}

wire_struct! {
    /// A port's addresses, state and link.
    pub struct PortInfo[64] in port_info_fields {
        /// The key that SMPs must carry; 0 turns the check off.
        0 + 64 => m_key, set_m_key: u64;
        /// The subnet prefix.
        64 + 64 => gid_prefix, set_gid_prefix: u64;
        /// The base LID.
        128 + 16 => lid, set_lid: Lid;
        /// The master SM's LID.
        144 + 16 => sm_lid, set_sm_lid: Lid;
        /// What the port can do.
        160 + 32 => capabilities, set_capabilities: Capabilities;
        /// The result of the node's self-test; 0 is good.
        192 + 16 => diagnostic_code, set_diagnostic_code: u16;
        /// Seconds after a violation at which the M_Key's protection lapses; 0 is never.
        208 + 16 => m_key_lease_period, set_m_key_lease_period: u16;
        /// The physical port at which the request arrived.
        224 + 8 => local_port, set_local_port: u8;
        /// The widths that the link may train to.
        232 + 8 => width_enabled, set_width_enabled: LinkWidths;
        /// The widths that the port has.
        240 + 8 => width_supported, set_width_supported: LinkWidths;
        /// The width in use.
        248 + 8 => width_active, set_width_active: LinkWidths;
        /// The speeds that the port has.
        256 + 4 => speed_supported, set_speed_supported: LinkSpeeds;
        /// The logical state.
        260 + 4 => state, set_state: PortState;
        /// The physical state.
        264 + 4 => physical_state, set_physical_state: PhysicalState;
        /// The physical state that follows the loss of the link.
        268 + 4 => link_down_default_state, set_link_down_default_state: PhysicalState;
        /// What a Get with the wrong M_Key gets: 0 all, 1 all but the key, 2 and 3 nothing.
        272 + 2 => m_key_protection, set_m_key_protection: u8;
        /// The port has two to this power LIDs.
        277 + 3 => lmc, set_lmc: u8;
        /// The speed in use, unless an extended one is.
        280 + 4 => speed_active, set_speed_active: LinkSpeeds;
        /// The speeds that the link may train to.
        284 + 4 => speed_enabled, set_speed_enabled: LinkSpeeds;
        /// The MTU in use on the link.
        288 + 4 => neighbor_mtu, set_neighbor_mtu: Mtu;
        /// The service level on which to reach the master SM.
        292 + 4 => sm_service_level, set_sm_service_level: u8;
        /// The data lanes that the port has: 1 is one, 2 two, 3 four, 4 eight, 5 fifteen.
        296 + 4 => vl_capability, set_vl_capability: u8;
        /// What the port asks the SM to preserve.
        300 + 4 => init_type, set_init_type: u8;
        /// How much high-priority traffic may pass before a low-priority packet.
        304 + 8 => vl_high_limit, set_vl_high_limit: u8;
        /// The entries in the high-priority arbitration table.
        312 + 8 => vl_arbitration_high_capacity, set_vl_arbitration_high_capacity: u8;
        /// The entries in the low-priority arbitration table.
        320 + 8 => vl_arbitration_low_capacity, set_vl_arbitration_low_capacity: u8;
        /// What the SM did preserve.
        328 + 4 => init_type_reply, set_init_type_reply: u8;
        /// The largest MTU that the port has.
        332 + 4 => mtu_capability, set_mtu_capability: Mtu;
        /// Packets dropped in a row before a lane counts as stalled.
        336 + 3 => vl_stall_count, set_vl_stall_count: u8;
        /// How long a packet may wait at the head of its queue, as a power of two.
        339 + 5 => head_of_queue_life, set_head_of_queue_life: u8;
        /// The data lanes in use, coded as [`Self::vl_capability`].
        344 + 4 => operational_vls, set_operational_vls: u8;
        /// Whether a switch port checks the P_Key of arriving packets.
        348 + 1 => enforce_inbound, set_enforce_inbound: bool;
        /// Whether a switch port checks the P_Key of leaving packets.
        349 + 1 => enforce_outbound, set_enforce_outbound: bool;
        /// Whether a switch port discards arriving raw packets.
        350 + 1 => filter_raw_inbound, set_filter_raw_inbound: bool;
        /// Whether a switch port discards leaving raw packets.
        351 + 1 => filter_raw_outbound, set_filter_raw_outbound: bool;
        /// SMPs refused for their M_Key.
        352 + 16 => m_key_violations, set_m_key_violations: u16;
        /// Packets refused for their P_Key.
        368 + 16 => pkey_violations, set_pkey_violations: u16;
        /// Packets refused for their Q_Key.
        384 + 16 => qkey_violations, set_qkey_violations: u16;
        /// The entries in the GUID table.
        400 + 8 => guid_capacity, set_guid_capacity: u8;
        /// In a Set, asks the port's SA clients to register again.
        408 + 1 => client_reregister, set_client_reregister: bool;
        /// Whether a bad P_Key in a multicast packet raises no trap.
        409 + 2 => multicast_pkey_trap_suppression, set_multicast_pkey_trap_suppression: u8;
        /// A packet crosses the subnet in 4.096 µs times two to this power.
        411 + 5 => subnet_timeout, set_subnet_timeout: u8;
        /// The SMA answers in 4.096 µs times two to this power.
        419 + 5 => response_time, set_response_time: u8;
        /// The physical errors at which the link is retrained.
        424 + 4 => physical_error_threshold, set_physical_error_threshold: u8;
        /// The overruns at which the link is retrained.
        428 + 4 => overrun_error_threshold, set_overrun_error_threshold: u8;
        /// The most credits that a lane can have.
        432 + 16 => max_credit_hint, set_max_credit_hint: u16;
        /// The second extended speed in use, if any.
        449 + 2 => extended_speed2_active, set_extended_speed2_active: ExtendedSpeeds2;
        /// The second extended speeds that the port has.
        451 + 2 => extended_speed2_supported, set_extended_speed2_supported: ExtendedSpeeds2;
        /// The second extended speeds that the link may train to.
        453 + 3 => extended_speed2_enabled, set_extended_speed2_enabled: ExtendedSpeeds2;
        /// The link's round trip, in units of 4 ns.
        456 + 24 => round_trip_latency, set_round_trip_latency: u32;
        /// More of what the port can do.
        480 + 16 => capabilities2, set_capabilities2: Capabilities2;
        /// The extended speed in use, if any.
        496 + 4 => extended_speed_active, set_extended_speed_active: ExtendedSpeeds;
        /// The extended speeds that the port has.
        500 + 4 => extended_speed_supported, set_extended_speed_supported: ExtendedSpeeds;
        /// The extended speeds that the link may train to.
        507 + 5 => extended_speed_enabled, set_extended_speed_enabled: ExtendedSpeeds;
        other 274 + 3, 416 + 3, 448 + 1, 504 + 3;
    }
}

attribute!(PortInfo, PORT_INFO);

wire_struct! {
    /// Mellanox's addition to [`PortInfo`], the only place where FDR10 differs from QDR.
    pub struct MlnxExtPortInfo[16] {
        /// Whether a Set may change the state of the link.
        24 + 8 => state_change_enable, set_state_change_enable: u8;
        /// The speeds that the port has: 1 is FDR10.
        56 + 8 => speed_supported, set_speed_supported: u8;
        /// The speeds that the link may train to.
        88 + 8 => speed_enabled, set_speed_enabled: u8;
        /// The speed in use.
        120 + 8 => speed_active, set_speed_active: u8;
        other 0 + 24, 32 + 24, 64 + 24, 96 + 24;
    }
}

attribute!(MlnxExtPortInfo, MLNX_EXT_PORT_INFO);
