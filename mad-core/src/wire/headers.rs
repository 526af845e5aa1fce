//! The headers of a packet, in the order in which they are sent.

use super::{Gid, Lid, PKey, QKey, Qpn};

code! {
    /// What follows the local route header.
    pub struct NextHeader(u8) {
        RAW = 0, "raw";
        IPV6 = 1, "IPv6";
        BTH = 2, "BTH";
        GRH = 3, "GRH";
    }
}

wire_struct! {
    /// The local route header, which starts every packet.
    pub struct Lrh[8] {
        /// The virtual lane; 15 for SMPs.
        0 + 4 => virtual_lane, set_virtual_lane: u8;
        /// The link version, 0.
        4 + 4 => link_version, set_link_version: u8;
        /// The service level.
        8 + 4 => service_level, set_service_level: u8;
        /// The next header.
        14 + 2 => next_header, set_next_header: NextHeader;
        /// The DLID.
        16 + 16 => destination, set_destination: Lid;
        /// The length in 4-byte words, from this header through the ICRC.
        37 + 11 => packet_words, set_packet_words: u16;
        /// The SLID.
        48 + 16 => source, set_source: Lid;
        other 12 + 2, 32 + 5;
    }
}

impl Lrh {
    /// The virtual lane of subnet management.
    pub const MANAGEMENT_LANE: u8 = 15;
}

wire_struct! {
    /// The global route header, present in multicast and routed packets.
    pub struct Grh[40] {
        /// The IP version, [`Grh::VERSION`].
        0 + 4 => version, set_version: u8;
        /// The traffic class.
        4 + 8 => traffic_class, set_traffic_class: u8;
        /// The flow label.
        12 + 20 => flow_label, set_flow_label: u32;
        /// The bytes after this header, through the ICRC.
        32 + 16 => payload_len, set_payload_len: u16;
        /// The next header, [`Grh::NEXT_HEADER_BTH`].
        48 + 8 => next_header, set_next_header: u8;
        /// How many routers the packet may still cross.
        56 + 8 => hop_limit, set_hop_limit: u8;
        /// The SGID.
        64 + 128 => source, set_source: Gid;
        /// The DGID.
        192 + 128 => destination, set_destination: Gid;
    }
}

impl Grh {
    /// The only version.
    pub const VERSION: u8 = 6;
    /// Says that a base transport header follows.
    pub const NEXT_HEADER_BTH: u8 = 0x1b;
}

code! {
    /// A transport and an operation.
    pub struct Opcode(u8) {
        UD_SEND_ONLY = 0x64, "UD Send Only";
        UD_SEND_ONLY_WITH_IMMEDIATE = 0x65, "UD Send Only with Immediate";
    }
}

wire_struct! {
    /// The base transport header.
    pub struct Bth[12] {
        /// The transport and the operation.
        0 + 8 => opcode, set_opcode: Opcode;
        /// Whether the receiver is asked to raise an event.
        8 + 1 => solicited, set_solicited: bool;
        /// MigReq: whether the sender's path is in the migrated state.
        9 + 1 => migrated, set_migrated: bool;
        /// The bytes added to make the payload a multiple of four.
        10 + 2 => pad_count, set_pad_count: u8;
        /// The transport version, 0.
        12 + 4 => version, set_version: u8;
        /// The partition key.
        16 + 16 => pkey, set_pkey: PKey;
        /// BECN: whether packets in the other direction have met congestion.
        33 + 1 => backward_congestion, set_backward_congestion: bool;
        /// The destination queue pair.
        40 + 24 => destination_qp, set_destination_qp: Qpn;
        /// Whether an acknowledgement is asked for.
        64 + 1 => ack_request, set_ack_request: bool;
        /// The packet sequence number.
        72 + 24 => psn, set_psn: u32;
        other 32 + 1, 34 + 6, 65 + 7;
    }
}

wire_struct! {
    /// The datagram extended transport header.
    pub struct Deth[8] {
        /// The key that the destination queue pair checks.
        0 + 32 => qkey, set_qkey: QKey;
        /// The sending queue pair.
        40 + 24 => source_qp, set_source_qp: Qpn;
        other 32 + 8;
    }
}
