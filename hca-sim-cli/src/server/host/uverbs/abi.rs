//! The layouts of Linux's `ib_user_verbs.h` and `rdma_user_rxe.h`, as far as they are used.
//!
//! A command is shown without its header and the address for its response. That makes an extended
//! command the plain one with a tail.

use crate::server::host::abi::layouts;

layouts! {
    struct Header { command: u32, in_words: u16, out_words: u16 }
    struct ExtendedHeader { response: u64, provider_in_words: u16, provider_out_words: u16, reserved: u32 }

    struct DeviceAttributes {
        firmware_version: u64, node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64, page_sizes: u64,
        vendor_id: u32, vendor_part_id: u32, hardware_version: u32, max_qp: u32, max_qp_wr: u32,
        capabilities: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32, max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32, atomic_cap: u32, absent: [u32; 5], max_mcast_grp: u32,
        max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, fmr: [u32; 2], max_srq: u32,
        max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, ack_delay: u8, port_count: u8, reserved: u32,
    }
    struct PortAttributes {
        capabilities: u32, max_message_len: u32, pkey_violations: u32, qkey_violations: u32,
        gid_table_len: u32, pkey_table_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        active_width: u8, active_speed: u8, physical_state: u8, link_layer: u8, flags: [u8; 2],
    }

    struct RegisterMemory { start: u64, len: u64, iova: u64, pd: u32, access: u32 }
    struct AhAttributes {
        gid: [u8; 16], flow_label: u32, gid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
        lid: u16, service_level: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8, padding: u8,
    }
    struct CreateAh { user_handle: u64, pd: u32, reserved: u32, attributes: AhAttributes }
    struct Multicast { gid: [u8; 16], qp: u32, lid: u16, reserved: u16 }

    struct CreateCq { user_handle: u64, entries: u32, vector: u32, channel: i32, reserved: u32 }
    struct CreateSrq { user_handle: u64, pd: u32, depth: u32, max_segments: u32, limit: u32 }
    struct CreateExtendedSrq { user_handle: u64, kind: u32, pd: u32, depth: u32, max_segments: u32 }
    struct ModifySrq { srq: u32, mask: u32, depth: u32, limit: u32 }
    struct Capacities { sends: u32, receives: u32, send_segments: u32, receive_segments: u32, inline: u32 }
    struct CreateQp {
        user_handle: u64, pd: u32, send_cq: u32, receive_cq: u32, srq: u32, capacities: Capacities,
        signals_all: u8, qp_type: u8, has_srq: u8, reserved: u8,
    }
    struct QpDestination {
        gid: [u8; 16], flow_label: u32, lid: u16, reserved: u16, gid_index: u8, hop_limit: u8,
        traffic_class: u8, service_level: u8, path_bits: u8, static_rate: u8, is_global: u8, port: u8,
    }
    struct QpValues {
        qkey: u32, receive_psn: u32, send_psn: u32, destination_qp: u32, access: u32, pkey_index: u16,
        alternate_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8, migration_state: u8,
        drain: u8, initiator_depth: u8, responder_resources: u8, min_rnr_timer: u8, port: u8, timeout: u8,
        retry_count: u8, rnr_retry_count: u8, alternate_port: u8, alternate_timeout: u8, signals_all: u8,
        reserved: u8,
    }
    struct ModifyQp { paths: [QpDestination; 2], qp: u32, mask: u32, values: QpValues }
    struct QueriedQp { paths: [QpDestination; 2], capacities: Capacities, values: QpValues, reserved: u32 }

    // Where the program is to map a ring.
    struct Mapping { offset: u64, len: u32, padding: u32 }
    struct Completion {
        id: u64, status: u32, opcode: u32, vendor_code: u32, len: u32, immediate: [u8; 4], qpn: u32,
        source_qp: u32, flags: u32, pkey_index: u16, source_lid: u16, service_level: u8, path_bits: u8,
        port: u8, reserved: u8,
    }
    struct Sge { address: u64, len: u32, key: u32 }
    // The segments or the inline bytes follow.
    struct Dma { len: u32, progress: [u32; 2], segments: u32, reserved: [u32; 2] }
    struct SendWqe {
        id: u64, reserved: u32, opcode: u32, flags: u32, immediate: [u8; 4], operands: [u8; 32],
        kernels: [[u64; 8]; 2], dma: Dma,
    }
    struct ReceiveWqe { id: u64, reserved: u64, dma: Dma }
    struct RdmaOperands { address: u64, key: u32, reserved: u32 }
    struct AtomicOperands { address: u64, compare_or_add: u64, swap: u64, key: u32, reserved: u32 }
    struct DatagramOperands { qpn: u32, qkey: u32, reserved: u32, ah: u32 }
}

const _: () = assert!(size_of::<DeviceAttributes>() == 176 && size_of::<PortAttributes>() == 40);
const _: () = assert!(size_of::<SendWqe>() == 208 && size_of::<QueriedQp>() == 128);
