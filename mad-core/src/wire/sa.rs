//! The subnet administration class: its header and its records.

use core::borrow::{Borrow, BorrowMut};
use core::net::IpAddr;

use super::field::copy_prefix;
use super::{
    Class, Gid, Lid, Mad, Mtu, NodeDescription, NodeInfo, PKey, QKey, Qpn, Rate, ServiceId,
    TrapNumber,
};

impl Mad {
    /// The version of the subnet administration class.
    pub const SA_CLASS_VERSION: u8 = 2;
    /// The byte at which the records of that class start.
    pub const SA_DATA_OFFSET: usize = 56;

    /// The subnet administration header, if the MAD is of that class.
    pub fn sa(&self) -> Option<SaHeader<&Self>> {
        (self.class() == Class::SUBNET_ADMINISTRATION).then_some(SaHeader(self))
    }

    /// [`Mad::sa`], to change in place.
    pub fn sa_mut(&mut self) -> Option<SaHeader<&mut Self>> {
        (self.class() == Class::SUBNET_ADMINISTRATION).then_some(SaHeader(self))
    }
}

view! {
    /// A view of a MAD's subnet administration header, from [`Mad::sa`].
    SaHeader
}

wire_fields! {
    read [impl<M: Borrow<Mad>> SaHeader<M>] write [impl<M: BorrowMut<Mad>> SaHeader<M>]
    bits 288..448;
    /// The key of a trusted request; otherwise 0.
    288 + 64 => sm_key, set_sm_key: u64;
    /// The distance between the records of a table, in units of 8 bytes.
    352 + 16 => record_stride, set_record_stride: u16;
    /// The fields of the record that a query gives: bit 0 for the first, reserved ones counted.
    384 + 64 => component_mask, set_component_mask: u64;
    other 368 + 16;
}

code! {
    /// How a query's MTU, rate or packet lifetime is to be compared.
    pub struct Selector(u8) {
        GREATER_THAN = 0, "greater than";
        LESS_THAN = 1, "less than";
        EXACTLY = 2, "exactly";
        BEST = 3, "the best available";
    }
}

wire_struct! {
    /// The way from one port to another, as the subnet administrator gives it.
    pub struct PathRecord[64] {
        /// The service for which it was asked.
        0 + 64 => service, set_service: ServiceId;
        /// The DGID.
        64 + 128 => destination_gid, set_destination_gid: Gid;
        /// The SGID.
        192 + 128 => source_gid, set_source_gid: Gid;
        /// The DLID.
        320 + 16 => destination_lid, set_destination_lid: Lid;
        /// The SLID.
        336 + 16 => source_lid, set_source_lid: Lid;
        /// Whether it is for raw packets.
        352 + 1 => is_raw, set_raw: bool;
        /// The flow label of a GRH.
        356 + 20 => flow_label, set_flow_label: u32;
        /// The hop limit of a GRH; 0 if packets need none.
        376 + 8 => hop_limit, set_hop_limit: u8;
        /// The traffic class of a GRH.
        384 + 8 => traffic_class, set_traffic_class: u8;
        /// Whether it serves the other way too, as a connection needs.
        392 + 1 => is_reversible, set_reversible: bool;
        /// In a query, the most paths wanted for each pair of ports.
        393 + 7 => path_count, set_path_count: u8;
        /// The partition.
        400 + 16 => pkey, set_pkey: PKey;
        /// The class of service for which it was asked.
        416 + 12 => qos_class, set_qos_class: u16;
        /// The service level.
        428 + 4 => service_level, set_service_level: u8;
        /// How the MTU is compared.
        432 + 2 => mtu_selector, set_mtu_selector: Selector;
        /// The smallest MTU on the way.
        434 + 6 => mtu, set_mtu: Mtu;
        /// How the rate is compared.
        440 + 2 => rate_selector, set_rate_selector: Selector;
        /// The lowest rate on the way.
        442 + 6 => rate, set_rate: Rate;
        /// How the packet lifetime is compared.
        448 + 2 => packet_life_selector, set_packet_life_selector: Selector;
        /// A packet takes at most 4.096 µs times two to this power.
        450 + 6 => packet_life, set_packet_life: u8;
        /// Among paths between the same ports, 0 is the best.
        456 + 8 => preference, set_preference: u8;
        other 353 + 3, 464 + 48;
    }
}

nested_field!(NodeInfo, NodeDescription);

wire_struct! {
    /// One end port and its node.
    pub struct NodeRecord[108] {
        /// The port's base LID.
        0 + 16 => lid, set_lid: Lid;
        /// The node, with this port's GUID and number.
        32 + 320 => info, set_info: NodeInfo;
        /// The node's name.
        352 + 512 => description, set_description: NodeDescription;
        other 16 + 16;
    }
}

flags! {
    /// The ways in which a port belongs to a multicast group.
    pub struct JoinState: u8 {
        /// It sends and receives, and keeps the group in being.
        const FULL_MEMBER = 1;
        /// It sends and receives.
        const NON_MEMBER = 1 << 1;
        /// It only sends.
        const SEND_ONLY_NON_MEMBER = 1 << 2;
        /// It only sends, and keeps the group in being.
        const SEND_ONLY_FULL_MEMBER = 1 << 3;
    }
}

wire_struct! {
    /// A multicast group, and one port's membership of it.
    pub struct McMemberRecord[52] {
        /// The MGID.
        0 + 128 => group, set_group: Gid;
        /// The member.
        128 + 128 => port_gid, set_port_gid: Gid;
        /// The key of the group's datagrams.
        256 + 32 => qkey, set_qkey: QKey;
        /// The MLID.
        288 + 16 => lid, set_lid: Lid;
        /// How the MTU is compared.
        304 + 2 => mtu_selector, set_mtu_selector: Selector;
        /// The group's MTU.
        306 + 6 => mtu, set_mtu: Mtu;
        /// The traffic class of its GRHs.
        312 + 8 => traffic_class, set_traffic_class: u8;
        /// The partition.
        320 + 16 => pkey, set_pkey: PKey;
        /// How the rate is compared.
        336 + 2 => rate_selector, set_rate_selector: Selector;
        /// The group's rate.
        338 + 6 => rate, set_rate: Rate;
        /// How the packet lifetime is compared.
        344 + 2 => packet_life_selector, set_packet_life_selector: Selector;
        /// A packet takes at most 4.096 µs times two to this power.
        346 + 6 => packet_life, set_packet_life: u8;
        /// The service level.
        352 + 4 => service_level, set_service_level: u8;
        /// The flow label of its GRHs.
        356 + 20 => flow_label, set_flow_label: u32;
        /// The hop limit of its GRHs.
        376 + 8 => hop_limit, set_hop_limit: u8;
        /// The scope, as in the MGID.
        384 + 4 => scope, set_scope: u8;
        /// How the port belongs.
        388 + 4 => join_state, set_join_state: JoinState;
        /// Whether another port joined for it.
        392 + 1 => is_proxy, set_proxy: bool;
        other 393 + 23;
    }
}

wire_struct! {
    /// A service that a port offers.
    pub struct ServiceRecord[176] {
        /// The service.
        0 + 64 => service, set_service: ServiceId;
        /// The port that offers it.
        64 + 128 => gid, set_gid: Gid;
        /// The partition in which it does.
        192 + 16 => pkey, set_pkey: PKey;
        /// The seconds for which the record lasts; all ones is for ever.
        224 + 32 => lease, set_lease: u32;
        other 208 + 16, 256 + 128, 384 + 512, 896 + 512;
    }
}

impl ServiceRecord {
    /// A service in the default partition that lasts for ever. `None` if the name is over 64 bytes.
    pub fn new(service: ServiceId, name: &str) -> Option<Self> {
        let mut record = Self::default();
        record.set_service(service).set_pkey(PKey::DEFAULT).set_lease(u32::MAX);
        copy_prefix(record.0.get_mut(48..112)?.get_mut(..name.len())?, name.as_bytes());
        Some(record)
    }

    /// The name, up to its first zero. It comes from the fabric, so need not be UTF-8.
    pub fn name(&self) -> &[u8] {
        let field = self.0.get(48..112).unwrap_or_default();
        field.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// The 16 bytes of the key that an SA may require for this name.
    pub fn key(&self) -> &[u8] {
        self.0.get(32..48).unwrap_or_default()
    }

    /// The key, to be written.
    pub fn key_mut(&mut self) -> &mut [u8] {
        self.0.get_mut(32..48).unwrap_or_default()
    }

    /// The 64 bytes whose meaning the service gives.
    pub fn data(&self) -> &[u8] {
        self.0.get(112..).unwrap_or_default()
    }

    /// [`ServiceRecord::data`], to change in place.
    pub fn data_mut(&mut self) -> &mut [u8] {
        self.0.get_mut(112..).unwrap_or_default()
    }
}

wire_struct! {
    /// A subscription to notices.
    pub struct InformInfo[36] {
        /// The port whose notices are wanted; zeros to choose by LID.
        0 + 128 => gid, set_gid: Gid;
        /// The first LID whose notices are wanted; the permissive LID for all.
        128 + 16 => first_lid, set_first_lid: Lid;
        /// The last such LID.
        144 + 16 => last_lid, set_last_lid: Lid;
        /// Whether it is for the specification's notices, rather than a vendor's.
        176 + 8 => is_generic, set_generic: bool;
        /// Whether it begins the subscription, rather than ends it.
        184 + 8 => subscribes, set_subscribes: bool;
        /// The [severity](super::Notice::severity) wanted; all ones for any.
        192 + 16 => severity, set_severity: u16;
        /// The notice wanted.
        208 + 16 => trap_number, set_trap_number: TrapNumber;
        /// The subscriber's queue pair.
        224 + 24 => qpn, set_qpn: Qpn;
        /// The subscriber answers a report in 4.096 µs times two to this power.
        251 + 5 => response_time, set_response_time: u8;
        /// The [producer](super::Notice::producer) wanted; all ones for any.
        264 + 24 => producer, set_producer: u32;
        other 160 + 16, 248 + 3, 256 + 8;
    }
}

impl PathRecord {
    pub(crate) const ZERO: Self = Self([0; Self::LEN]);
    pub(crate) const IP_HOP_LIMIT: u8 = 64;

    /// The path between two IP addresses on Ethernet, where there is no SA to ask. Its hop limit
    /// and packet lifetime are Linux's.
    pub fn ethernet(source: IpAddr, destination: IpAddr, mtu: Mtu) -> Self {
        let gid = |ip| match ip {
            IpAddr::V4(ip) => Gid::from_octets(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Gid::from_octets(ip.octets()),
        };
        *Self::default()
            .set_source_gid(gid(source))
            .set_destination_gid(gid(destination))
            .set_hop_limit(Self::IP_HOP_LIMIT)
            .set_reversible(true)
            .set_pkey(PKey::DEFAULT)
            .set_mtu(mtu)
            .set_packet_life(16)
    }
}

attribute!(PathRecord, PATH_RECORD, Mad::SA_DATA_OFFSET);
attribute!(NodeRecord, NODE_RECORD, Mad::SA_DATA_OFFSET);
attribute!(McMemberRecord, MC_MEMBER_RECORD, Mad::SA_DATA_OFFSET);
attribute!(ServiceRecord, SERVICE_RECORD, Mad::SA_DATA_OFFSET);
attribute!(InformInfo, INFORM_INFO, Mad::SA_DATA_OFFSET);
