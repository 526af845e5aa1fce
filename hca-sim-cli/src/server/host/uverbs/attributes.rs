//! Routes and QP attributes, to and from their layouts.

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, AttributeMask, MigrationState, Psn, QpAttributes, QpState,
    RetryCount, RnrRetryCount, RnrTimer,
};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Gid, Lid, Mtu, QKey, Qpn, Rate};
use mad_core::{GlobalRoute, Route};
use rustix::io::{Errno, Result};
use zerocopy::FromZeros;

use super::abi::{AhAttributes, ModifyQp, QpDestination, QpValues, QueriedQp};
use crate::address::ports_of;

/// In the order of their numbers.
const MIGRATION_STATES: [MigrationState; 3] =
    [MigrationState::Migrated, MigrationState::Rearm, MigrationState::Armed];

pub(super) fn port_of(fabric: &Fabric, node: usize, number: u8) -> Result<PortId> {
    ports_of(fabric.topology(), node)
        .into_iter()
        .find(|port| port.number() == number)
        .ok_or(Errno::INVAL)
}

impl AhAttributes {
    pub(in crate::server::host) fn of(fabric: &Fabric, port: PortId, route: &Route) -> Self {
        let mut it = Self {
            lid: route.lid().get(),
            service_level: route.service_level(),
            path_bits: route.path_bits(),
            static_rate: route.static_rate().get(),
            port: port.number(),
            ..Self::new_zeroed()
        };
        if let Some(global) = route.global() {
            (it.is_global, it.gid, it.flow_label) =
                (1, global.remote().octets(), global.flow_label());
            (it.hop_limit, it.traffic_class) = (global.hop_limit(), global.traffic_class());
            it.gid_index = (0..=u8::MAX)
                .find(|&index| fabric.gid(port, index) == Some(global.local()))
                .unwrap_or(0);
        }
        it
    }

    pub(super) fn route(&self, fabric: &Fabric, node: usize) -> Result<Route> {
        let port = port_of(fabric, node, self.port)?;
        let route = Route::to(Lid::new(self.lid))
            .with_service_level(self.service_level & 0xf)
            .with_path_bits(self.path_bits & 0x7f)
            .with_static_rate(Rate::new(self.static_rate));
        if self.is_global == 0 {
            return Ok(route);
        }
        let own = fabric.gid(port, self.gid_index).ok_or(Errno::INVAL)?;
        let global = GlobalRoute::new(own, Gid::from_octets(self.gid))
            .with_flow_label(self.flow_label & 0xf_ffff)
            .with_hop_limit(self.hop_limit)
            .with_traffic_class(self.traffic_class);
        Ok(route.with_global(global))
    }
}

/// The two layouts have the same fields in another order.
macro_rules! convert {
    ($from:ident => $to:ident) => {
        impl From<$from> for $to {
            fn from(it: $from) -> Self {
                let $from { gid, flow_label, lid, gid_index, hop_limit, traffic_class, .. } = it;
                let $from { service_level, path_bits, static_rate, is_global, port, .. } = it;
                let global = Self {
                    gid,
                    flow_label,
                    gid_index,
                    hop_limit,
                    traffic_class,
                    ..Self::new_zeroed()
                };
                Self { lid, service_level, path_bits, static_rate, is_global, port, ..global }
            }
        }
    };
}

convert!(QpDestination => AhAttributes);
convert!(AhAttributes => QpDestination);

fn numbered<T: Copy>(all: &[T], number: u8) -> Result<T> {
    all.get(usize::from(number)).copied().ok_or(Errno::INVAL)
}

fn number_of<T: PartialEq>(all: &[T], value: &T) -> u8 {
    all.iter().position(|it| it == value).unwrap_or(0) as u8
}

impl ModifyQp {
    pub(super) fn attributes(&self, fabric: &Fabric, node: usize) -> Result<QpAttributes> {
        let route = |index: usize| AhAttributes::from(self.paths[index]).route(fabric, node);
        let (it, mut all) = (&self.values, QpAttributes::new());
        for bit in (0..u32::BITS).map(|place| 1 << place).filter(|bit| self.mask & bit != 0) {
            all = match AttributeMask::from_bits_retain(bit) {
                AttributeMask::STATE => all.state(numbered(QpState::ALL, it.state)?),
                AttributeMask::CUR_STATE => {
                    all.current_state(numbered(QpState::ALL, it.current_state)?)
                }
                AttributeMask::EN_SQD_ASYNC_NOTIFY => all.notify_when_drained(it.drain != 0),
                AttributeMask::ACCESS_FLAGS => {
                    all.access(Access::from_bits_retain(it.access & 0xe))
                }
                AttributeMask::PKEY_INDEX => all.pkey_index(it.pkey_index),
                AttributeMask::PORT => all.port(it.port),
                AttributeMask::QKEY => all.qkey(QKey::new(it.qkey)),
                AttributeMask::AV => all.route(route(0)?),
                AttributeMask::PATH_MTU => all.path_mtu(Mtu::new(it.path_mtu)),
                AttributeMask::TIMEOUT => all.timeout(AckTimeout::new(it.timeout)),
                AttributeMask::RETRY_CNT => all.retry_count(RetryCount::new(it.retry_count)),
                AttributeMask::RNR_RETRY => {
                    all.rnr_retry_count(RnrRetryCount::new(it.rnr_retry_count))
                }
                AttributeMask::RQ_PSN => all.receive_psn(Psn::new(it.receive_psn)),
                AttributeMask::MAX_QP_RD_ATOMIC => all.initiator_depth(it.initiator_depth),
                AttributeMask::ALT_PATH => all.alternate_path(
                    AlternatePath::new(
                        it.alternate_port,
                        route(1)?,
                        AckTimeout::new(it.alternate_timeout),
                    )
                    .with_pkey_index(it.alternate_pkey_index),
                ),
                AttributeMask::MIN_RNR_TIMER => all.min_rnr_timer(RnrTimer::new(it.min_rnr_timer)),
                AttributeMask::SQ_PSN => all.send_psn(Psn::new(it.send_psn)),
                AttributeMask::MAX_DEST_RD_ATOMIC => {
                    all.responder_resources(it.responder_resources)
                }
                AttributeMask::PATH_MIG_STATE => {
                    all.migration_state(numbered(&MIGRATION_STATES, it.migration_state)?)
                }
                AttributeMask::DEST_QPN => {
                    all.destination_qp(Qpn::new(it.destination_qp & 0xff_ffff))
                }
                _ => return Err(Errno::INVAL),
            };
        }
        Ok(all)
    }
}

impl QueriedQp {
    /// Without what the QP was made with.
    pub(super) fn of(fabric: &Fabric, node: usize, status: &QpStatus) -> Self {
        let path = |port, route| {
            let port = port_of(fabric, node, port);
            port.map_or(QpDestination::new_zeroed(), |port| {
                AhAttributes::of(fabric, port, &route).into()
            })
        };
        let none = AlternatePath::new(0, Route::to(Lid::UNASSIGNED), AckTimeout::new(0));
        let (alternate, state) =
            (status.alternate_path().unwrap_or(none), number_of(QpState::ALL, &status.state()));
        let values = QpValues {
            qkey: status.qkey().get(),
            receive_psn: status.receive_psn().get(),
            send_psn: status.send_psn().get(),
            destination_qp: status.destination_qp().get(),
            access: status.access().bits(),
            pkey_index: status.pkey_index(),
            alternate_pkey_index: alternate.pkey_index(),
            state,
            current_state: state,
            path_mtu: status.path_mtu().get(),
            migration_state: number_of(&MIGRATION_STATES, &status.migration_state()),
            drain: status.is_draining().into(),
            initiator_depth: status.initiator_depth(),
            responder_resources: status.responder_resources(),
            min_rnr_timer: status.min_rnr_timer().get(),
            port: status.port(),
            timeout: status.timeout().get(),
            retry_count: status.retry_count().get(),
            rnr_retry_count: status.rnr_retry_count().get(),
            alternate_port: alternate.port(),
            alternate_timeout: alternate.timeout().get(),
            ..QpValues::new_zeroed()
        };
        let paths =
            [path(status.port(), status.route()), path(alternate.port(), alternate.route())];
        Self { paths, values, ..Self::new_zeroed() }
    }
}
