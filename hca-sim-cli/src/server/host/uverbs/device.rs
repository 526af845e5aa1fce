//! What an adapter and its ports say of themselves, and the events of their changes.

use hca_sim::Fabric;
use hca_sim::topology::{LinkSpeed, PortId};
use mad_core::wire::{Gid, Lid, PKey, PortState};
use zerocopy::FromZeros;

use super::abi::{DeviceAttributes, PortAttributes};
use super::events::Kind;
use crate::address::ports_of;

/// Each is one less than the entries of a ring.
pub(super) const MAX_DEPTH: u32 = (1 << 15) - 1;
pub(super) const MAX_CQ_ENTRIES: u32 = (1 << 20) - 1;
/// Of each kind of queue in a context, as Linux lets the server have only 65,530 mappings.
pub(super) const MAX_QUEUES: u32 = 1 << 13;
const MAX_OBJECTS: u32 = 1 << 19;

/// Path migration, a current state in `modify_qp`, the event of an Active port, a system image GUID,
/// and "receiver not ready".
const CAPABILITIES: u32 = 1 << 4 | 1 << 7 | 1 << 10 | 1 << 11 | 1 << 12;
/// No vendor's, as with Soft-RoCE. Programs would use a real vendor's own verbs.
const VENDOR_ID: u32 = 0xff_ffff;

pub(super) fn query_device(fabric: &mut Fabric, port: PortId) -> DeviceAttributes {
    let (limits, node) = (fabric.verbs(port).limits(), &fabric.topology().nodes()[port.node()]);
    let (segments, reads) = (limits.max_segments() as u32, limits.max_responder_resources().into());
    DeviceAttributes {
        node_guid: node.guid().get().to_be_bytes(),
        system_guid: node.system_guid().get().to_be_bytes(),
        max_mr_size: 1 << 47,
        page_sizes: !0xfff,
        vendor_id: VENDOR_ID,
        max_qp: MAX_QUEUES,
        max_qp_wr: MAX_DEPTH,
        capabilities: CAPABILITIES,
        max_sge: segments,
        max_sge_rd: segments,
        max_cq: MAX_QUEUES,
        max_cqe: MAX_CQ_ENTRIES,
        max_mr: MAX_OBJECTS,
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * MAX_QUEUES,
        max_qp_init_rd_atom: limits.max_initiator_depth().into(),
        // Atomic among this adapter's own operations.
        atomic_cap: 1,
        max_mcast_grp: MAX_QUEUES,
        max_mcast_qp_attach: MAX_QUEUES,
        max_total_mcast_qp_attach: MAX_OBJECTS,
        max_ah: MAX_OBJECTS,
        max_srq: MAX_QUEUES,
        max_srq_wr: MAX_DEPTH,
        max_srq_sge: limits.max_srq_segments() as u32,
        max_pkeys: limits.pkey_table_len(),
        ack_delay: limits.ack_delay(),
        port_count: ports_of(fabric.topology(), port.node()).len() as u8,
        ..DeviceAttributes::new_zeroed()
    }
}

pub(super) fn query_port(fabric: &mut Fabric, port: PortId) -> PortAttributes {
    let info = fabric.port_info(port);
    PortAttributes {
        capabilities: info.capabilities().bits(),
        max_message_len: 1 << 31,
        pkey_violations: info.pkey_violations().into(),
        qkey_violations: info.qkey_violations().into(),
        gid_table_len: info.guid_capacity().into(),
        pkey_table_len: fabric.verbs(port).limits().pkey_table_len(),
        lid: info.lid().get(),
        sm_lid: info.sm_lid().get(),
        state: info.state().get(),
        max_mtu: info.mtu_capability().get(),
        active_mtu: info.neighbor_mtu().get(),
        lmc: info.lmc(),
        max_vl: info.vl_capability(),
        sm_sl: info.sm_service_level(),
        subnet_timeout: info.subnet_timeout(),
        init_type_reply: info.init_type_reply(),
        active_width: info.width_active().bits(),
        active_speed: match fabric.link_rate(port).speed() {
            LinkSpeed::Sdr => 1,
            LinkSpeed::Ddr => 2,
            LinkSpeed::Qdr => 4,
            LinkSpeed::Fdr10 => 8,
            LinkSpeed::Fdr => 16,
            LinkSpeed::Edr => 32,
            LinkSpeed::Hdr => 64,
            _ => 128,
        },
        physical_state: info.physical_state().get(),
        link_layer: 1,
        flags: [0; 2],
    }
}

/// What a port's events are about.
pub(super) struct PortView {
    pub(super) port: PortId,
    is_active: bool,
    lid: (Lid, u8),
    sm: (Lid, u8),
    pkeys: Vec<PKey>,
    gids: Vec<Option<Gid>>,
    reregistrations: u8,
}

impl PortView {
    pub(super) fn of(fabric: &Fabric, port: PortId) -> Self {
        let info = fabric.port_info(port);
        Self {
            port,
            is_active: info.state() == PortState::ACTIVE,
            lid: (info.lid(), info.lmc()),
            sm: (info.sm_lid(), info.sm_service_level()),
            pkeys: (0..).map_while(|index| fabric.pkey(port, index)).collect(),
            gids: (0..info.guid_capacity()).map(|index| fabric.gid(port, index)).collect(),
            reregistrations: fabric.reregistrations(port),
        }
    }

    pub(super) fn update(&mut self, fabric: &Fabric) -> impl Iterator<Item = Kind> + use<> {
        let old = std::mem::replace(self, Self::of(fabric, self.port));
        let changes = [
            (old.is_active && !self.is_active, Kind::PortError),
            (old.lid != self.lid, Kind::LidChanged),
            (old.sm != self.sm, Kind::SmChanged),
            (old.pkeys != self.pkeys, Kind::PKeyChanged),
            (old.gids != self.gids, Kind::GidChanged),
            (old.reregistrations != self.reregistrations, Kind::ClientReregister),
            (!old.is_active && self.is_active, Kind::PortActive),
        ];
        changes.into_iter().filter_map(|(has_happened, kind)| has_happened.then_some(kind))
    }
}
