//! An id's membership of a multicast group.

use std::net::IpAddr;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::cm::PortSpace;
use mad_core::sa::{Query, SaEvent, SaEventKind, SaId};
use mad_core::wire::{Gid, JoinState, McMemberRecord, Qpn};
use mad_core::{GlobalRoute, Route};
use rustix::io::{Errno, Result};
use zerocopy::FromZeros;

use super::abi::{DatagramTerms, Event, Kind};
use super::id::{Id, start_services};
use crate::server::host::abi::errno;
use crate::server::host::uverbs::AhAttributes;

pub(super) struct Group {
    pub(super) id: u32,
    pub(super) uid: u64,
    pub(super) reported: u32,
    /// While the SA client has it.
    pub(super) request: Option<(PortId, SaId)>,
    has_joined: bool,
}

/// As RFC 4391 maps an address, with Linux's own signature for the UDP port space.
fn mgid(id: &Id, ip: IpAddr) -> Gid {
    let (mut mgid, [high, low]) = ([0; 16], id.pkey().get().to_be_bytes());
    match ip {
        // The SA client makes one up.
        _ if ip.is_unspecified() => return Gid::default(),
        IpAddr::V6(ip) if matches!(ip.octets(), [0xff, 0x10..=0x1f, 0xa0, 0x1b, ..]) => {
            return Gid::from_octets(ip.octets());
        }
        IpAddr::V6(ip) => mgid = ip.octets(),
        IpAddr::V4(ip) => mgid[12..].copy_from_slice(&(ip.to_bits() & 0x0fff_ffff).to_be_bytes()),
    }
    let signature = if id.space.0 == PortSpace::Udp { 0x01 } else { 0x1b };
    mgid[..6].copy_from_slice(&[
        0xff,
        0x12,
        if ip.is_ipv4() { 0x40 } else { 0x60 },
        signature,
        high,
        low,
    ]);
    Gid::from_octets(mgid)
}

impl Group {
    pub(super) fn join(
        fabric: &mut Fabric,
        (id, owner): (&Id, u32),
        ip: IpAddr,
        uid: u64,
        handle: u32,
    ) -> Result<Self> {
        let port = id.port.ok_or(Errno::INVAL)?;
        start_services(fabric, port)?;
        let query = Query::group(mgid(id, ip)).keys(id.pkey(), id.qkey()).context(handle.into());
        let request = fabric.sa(port).join(port.number(), &query, JoinState::FULL_MEMBER);
        let request = Some((port, request.map_err(errno)?));
        Ok(Self { id: owner, uid, reported: 0, request, has_joined: false })
    }

    pub(super) fn leave(self, fabric: &mut Fabric) {
        if let Some((port, request)) = self.request {
            let _ = fabric.sa(port).cancel(request);
        }
    }

    pub(super) fn take_event(&mut self, fabric: &Fabric, event: &SaEvent) -> Option<Event> {
        let (port, _) = self.request.filter(|it| it.1 == event.id())?;
        self.request.take_if(|_| event.is_last());
        if let SaEventKind::Failed(failure) = event.kind() {
            return Some(Event::failed(Kind::MulticastError, errno(failure)));
        }
        let record: McMemberRecord =
            event.record().filter(|_| !std::mem::replace(&mut self.has_joined, true))?;
        let global = GlobalRoute::new(record.port_gid(), record.group())
            .with_flow_label(record.flow_label())
            .with_hop_limit(record.hop_limit())
            .with_traffic_class(record.traffic_class());
        let route = Route::to(record.lid())
            .with_service_level(record.service_level())
            .with_static_rate(record.rate());
        let address = AhAttributes::of(fabric, port, &route.with_global(global));
        let (qpn, qkey) = (Qpn::MULTICAST.get(), record.qkey().get());
        Some(Event::new(Kind::MulticastJoin).with(&DatagramTerms {
            qpn,
            qkey,
            address,
            ..DatagramTerms::new_zeroed()
        }))
    }
}
