//! The layouts of Linux's `rdma_user_cm.h`, as far as they are used. A command is shown without its header.

use std::net::{IpAddr, SocketAddr};

use mad_core::wire::PathRecord;
use rustix::io::{Errno, Result};
use rustix::net::AddressFamily;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::server::host::abi::layouts;
use crate::server::host::uverbs::AhAttributes;

layouts! {
    // A `sockaddr_in6`, or a `sockaddr_in` in its place.
    struct Address { family: u16, port: [u8; 2], v4: [u8; 4], v6: [u8; 16], scope: u32 }
    struct PrivateData { bytes: [u8; 256], len: u8 }
    struct Terms {
        qpn: u32, qkey: u32, data: PrivateData, has_srq: u8, responder_resources: u8, initiator_depth: u8,
        has_flow_control: u8, retry_count: u8, rnr_retry_count: u8, is_valid: u8,
    }
    struct DatagramTerms { qpn: u32, qkey: u32, address: AhAttributes, data: PrivateData, reserved: [u8; 7] }
    struct Path {
        destination_gid: [u8; 16], source_gid: [u8; 16], destination_lid: [u8; 2], source_lid: [u8; 2],
        is_raw: u32, flow_label: [u8; 4], is_reversible: u32, mtu: u32, pkey: [u8; 2], hop_limit: u8,
        traffic_class: u8, path_count: u8, service_level: u8, mtu_selector: u8, rate_selector: u8, rate: u8,
        packet_life_selector: u8, packet_life: u8, preference: u8,
    }

    struct CreateId { uid: u64, response: u64, space: u16, qp_type: u8, reserved: [u8; 5] }
    // Most commands that have a response.
    struct Query { response: u64, id: u32, operand: u32 }
    struct Bind { response: u64, address: Address, id: u32 }
    struct Resolve { source: Address, destination: Address, id: u32, timeout_ms: u32 }
    struct Connect { terms: Terms, id: u32 }
    struct Accept { uid: u64, terms: Terms, id: u32, reserved: u32 }
    struct Reject { id: u32, len: u8, reason: u8, reserved: [u8; 2], data: [u8; 256] }
    // The library adds the value.
    struct SetOption { value_address: u64, id: u32, level: u32, name: u32, len: u32 }
    struct Join { response: u64, uid: u64, address: Address, id: u32 }

    struct Route { node_guid: [u8; 8], paths: [Path; 2], source: Address, destination: Address, path_count: u32, port: u8, reserved: [u8; 3] }
    struct Event { uid: u64, id: u32, kind: u32, status: i32, terms: [u8; 304], reserved: [u32; 3] }
    struct QpAttributes {
        mask: u32, state: u32, current_state: u32, path_mtu: u32, migration_state: u32, qkey: u32,
        receive_psn: u32, send_psn: u32, destination_qp: u32, access: u32, routes: [AhAttributes; 2],
        capacities: [u32; 5], pkey_indices: [u16; 2], drain: [u8; 2], initiator_depth: u8,
        responder_resources: u8, min_rnr_timer: u8, port: u8, timeout: u8, retry_count: u8,
        rnr_retry_count: u8, reserved: [u8; 7],
    }
}

const _: () = assert!(size_of::<Event>() == 336 && size_of::<Route>() == 200);
const _: () = assert!(size_of::<QpAttributes>() == 144 && size_of::<DatagramTerms>() == 304);

/// `enum rdma_cm_event_type`.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    TimewaitExit = 15,
}

impl Event {
    pub(super) fn new(kind: Kind) -> Self {
        Self { kind: kind as u32, ..Self::new_zeroed() }
    }

    pub(super) fn failed(kind: Kind, error: Errno) -> Self {
        Self { status: -error.raw_os_error(), ..Self::new(kind) }
    }

    pub(super) fn with(mut self, terms: &(impl IntoBytes + Immutable)) -> Self {
        self.terms[..size_of_val(terms)].copy_from_slice(terms.as_bytes());
        self
    }
}

impl PrivateData {
    pub(super) fn of(data: &[u8]) -> Self {
        let mut bytes = [0; 256];
        bytes[..data.len()].copy_from_slice(data);
        Self { bytes, len: data.len() as u8 }
    }

    pub(super) fn get(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl Address {
    pub(super) fn get(&self) -> Result<Option<SocketAddr>> {
        let ip = match AddressFamily::from_raw(self.family) {
            AddressFamily::UNSPEC => return Ok(None),
            AddressFamily::INET => IpAddr::from(self.v4),
            AddressFamily::INET6 => IpAddr::from(self.v6),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        Ok(Some(SocketAddr::new(ip, u16::from_be_bytes(self.port))))
    }

    pub(super) fn of(address: Option<SocketAddr>) -> Self {
        let it =
            Self { port: address.map_or(0, |it| it.port()).to_be_bytes(), ..Self::new_zeroed() };
        match address.map(|it| it.ip()) {
            None => it,
            Some(IpAddr::V4(ip)) => {
                Self { family: AddressFamily::INET.as_raw(), v4: ip.octets(), ..it }
            }
            Some(IpAddr::V6(ip)) => {
                Self { family: AddressFamily::INET6.as_raw(), v6: ip.octets(), ..it }
            }
        }
    }
}

impl From<&PathRecord> for Path {
    fn from(path: &PathRecord) -> Self {
        Self {
            destination_gid: path.destination_gid().octets(),
            source_gid: path.source_gid().octets(),
            destination_lid: path.destination_lid().get().to_be_bytes(),
            source_lid: path.source_lid().get().to_be_bytes(),
            is_raw: path.is_raw().into(),
            flow_label: path.flow_label().to_be_bytes(),
            is_reversible: path.is_reversible().into(),
            mtu: path.mtu().get().into(),
            pkey: path.pkey().get().to_be_bytes(),
            hop_limit: path.hop_limit(),
            traffic_class: path.traffic_class(),
            path_count: path.path_count(),
            service_level: path.service_level(),
            mtu_selector: path.mtu_selector().get(),
            rate_selector: path.rate_selector().get(),
            rate: path.rate().get(),
            packet_life_selector: path.packet_life_selector().get(),
            packet_life: path.packet_life(),
            preference: path.preference(),
        }
    }
}
