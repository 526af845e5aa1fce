//! The attributes of the performance class.

use super::{Gid, Lid, PKey, QKey, Qpn};

wire_struct! {
    /// What the agent of a class can do, and where it sends requests and traps.
    ///
    /// As an [`Attribute`](super::Attribute) it stands where the performance class keeps it.
    pub struct ClassPortInfo[72] {
        /// The highest MAD base version that the agent supports.
        0 + 8 => base_version, set_base_version: u8;
        /// The highest version of the class that it supports.
        8 + 8 => class_version, set_class_version: u8;
        /// Its capabilities; the upper byte belongs to the class.
        16 + 16 => capabilities, set_capabilities: u16;
        /// More capabilities of the class.
        32 + 27 => capabilities2, set_capabilities2: u32;
        /// It answers in 4.096 µs times two to this power.
        59 + 5 => response_time, set_response_time: u8;
        /// The GID to which requests are redirected.
        64 + 128 => redirect_gid, set_redirect_gid: Gid;
        /// The traffic class of redirected requests.
        192 + 8 => redirect_traffic_class, set_redirect_traffic_class: u8;
        /// The service level of redirected requests.
        200 + 4 => redirect_service_level, set_redirect_service_level: u8;
        /// The flow label of redirected requests.
        204 + 20 => redirect_flow_label, set_redirect_flow_label: u32;
        /// The LID to which requests are redirected.
        224 + 16 => redirect_lid, set_redirect_lid: Lid;
        /// The P_Key of redirected requests.
        240 + 16 => redirect_pkey, set_redirect_pkey: PKey;
        /// The queue pair to which requests are redirected.
        264 + 24 => redirect_qp, set_redirect_qp: Qpn;
        /// The Q_Key of redirected requests.
        288 + 32 => redirect_qkey, set_redirect_qkey: QKey;
        /// The GID to which traps go.
        320 + 128 => trap_gid, set_trap_gid: Gid;
        /// The traffic class of traps.
        448 + 8 => trap_traffic_class, set_trap_traffic_class: u8;
        /// The service level of traps.
        456 + 4 => trap_service_level, set_trap_service_level: u8;
        /// The flow label of traps.
        460 + 20 => trap_flow_label, set_trap_flow_label: u32;
        /// The LID to which traps go.
        480 + 16 => trap_lid, set_trap_lid: Lid;
        /// The P_Key of traps.
        496 + 16 => trap_pkey, set_trap_pkey: PKey;
        /// The hop limit of traps.
        512 + 8 => trap_hop_limit, set_trap_hop_limit: u8;
        /// The queue pair to which traps go.
        520 + 24 => trap_qp, set_trap_qp: Qpn;
        /// The Q_Key of traps.
        544 + 32 => trap_qkey, set_trap_qkey: QKey;
        other 256 + 8;
    }
}

attribute!(ClassPortInfo, CLASS_PORT_INFO);

wire_struct! {
    /// A port's error and traffic counters. Each stops at all ones.
    pub struct PortCounters[44] in counter_fields {
        /// The port, or [`PortCounters::ALL_PORTS`] for their sum.
        8 + 8 => port_select, set_port_select: u8;
        /// In a Set, the counters to clear: one bit for each, in the order of the fields.
        16 + 16 => counter_select, set_counter_select: u16;
        /// Minor errors on the lanes.
        32 + 16 => symbol_errors, set_symbol_errors: u16;
        /// Times that the link recovered from errors.
        48 + 8 => link_error_recoveries, set_link_error_recoveries: u8;
        /// Times that the link went down.
        56 + 8 => link_downed, set_link_downed: u8;
        /// Packets that arrived damaged or malformed.
        64 + 16 => receive_errors, set_receive_errors: u16;
        /// Packets that arrived marked as bad.
        80 + 16 => receive_remote_physical_errors, set_receive_remote_physical_errors: u16;
        /// Packets that the switch could not forward.
        96 + 16 => receive_switch_relay_errors, set_receive_switch_relay_errors: u16;
        /// Packets discarded because the port was down or congested.
        112 + 16 => transmit_discards, set_transmit_discards: u16;
        /// Packets not sent because of their partition.
        128 + 8 => transmit_constraint_errors, set_transmit_constraint_errors: u8;
        /// Packets not accepted because of their partition.
        136 + 8 => receive_constraint_errors, set_receive_constraint_errors: u8;
        /// In a Set, bit 0 clears [`Self::transmit_wait`].
        144 + 8 => counter_select2, set_counter_select2: u8;
        /// Times that physical errors passed their threshold.
        152 + 4 => local_link_integrity_errors, set_local_link_integrity_errors: u8;
        /// Times that overruns passed their threshold.
        156 + 4 => excessive_buffer_overruns, set_excessive_buffer_overruns: u8;
        /// SMPs dropped for want of a buffer.
        176 + 16 => vl15_dropped, set_vl15_dropped: u16;
        /// 4-byte words sent.
        192 + 32 => transmit_data, set_transmit_data: u32;
        /// 4-byte words received.
        224 + 32 => receive_data, set_receive_data: u32;
        /// Packets sent.
        256 + 32 => transmit_packets, set_transmit_packets: u32;
        /// Packets received.
        288 + 32 => receive_packets, set_receive_packets: u32;
        /// Ticks in which the port had data but could not send.
        320 + 32 => transmit_wait, set_transmit_wait: u32;
        other 0 + 8, 160 + 16;
    }
}

attribute!(PortCounters, PORT_COUNTERS);

impl PortCounters {
    /// The port number that stands for every port.
    pub const ALL_PORTS: u8 = 0xff;
}

wire_struct! {
    /// A port's traffic counters, 64 bits wide.
    pub struct PortCountersExtended[72] in extended_counter_fields {
        /// The port, or [`PortCounters::ALL_PORTS`] for their sum.
        8 + 8 => port_select, set_port_select: u8;
        /// In a Set, the counters to clear: one bit for each, in the order of the fields.
        16 + 16 => counter_select, set_counter_select: u16;
        /// 4-byte words sent.
        64 + 64 => transmit_data, set_transmit_data: u64;
        /// 4-byte words received.
        128 + 64 => receive_data, set_receive_data: u64;
        /// Packets sent.
        192 + 64 => transmit_packets, set_transmit_packets: u64;
        /// Packets received.
        256 + 64 => receive_packets, set_receive_packets: u64;
        /// Unicast packets sent.
        320 + 64 => unicast_transmit_packets, set_unicast_transmit_packets: u64;
        /// Unicast packets received.
        384 + 64 => unicast_receive_packets, set_unicast_receive_packets: u64;
        /// Multicast packets sent.
        448 + 64 => multicast_transmit_packets, set_multicast_transmit_packets: u64;
        /// Multicast packets received.
        512 + 64 => multicast_receive_packets, set_multicast_receive_packets: u64;
        other 0 + 8, 32 + 32;
    }
}

attribute!(PortCountersExtended, PORT_COUNTERS_EXTENDED);
