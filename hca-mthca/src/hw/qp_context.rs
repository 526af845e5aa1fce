//! The context of a queue pair, as a transition writes it and as a query gives it back.

use mad_core::Address;
use mad_core::driver::ReceiveInfo;
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, QpState, QpType, RetryCount,
    RnrRetryCount, RnrTimer, Transition,
};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Gid, Mtu, QKey, Qpn};

use super::address::AddressVector as Path;
use super::command::{self, Command};
use super::entries::Cqe;
use super::{bits_if, log2_ceil, power_of_two};

layout! {
    /// The mask of optional fields, and from byte 8 the context.
    QpContext[0xc0] {
        0x00 => OPTIONS: u32,
        /// The state in bits 31:28, the service in 18:16 and the migration state in 12:11.
        0x08 => FLAGS: u32,
        0x0c => SCHEDULE_QUEUE: u32,
        /// The MTU in bits 7:5, over the exponent of the longest message.
        0x10 => MTU: u8,
        0x14 => UAR: u32,
        0x18 => QPN: u32,
        0x1c => REMOTE_QPN: u32,
        0x28 => PRIMARY_PATH: [u8; 32],
        0x48 => ALTERNATE_PATH: [u8; 32],
        0x6c => PD: u32,
        0x74 => WQE_KEY: u32,
        /// The exponent of the initiator depth in bits 23:21, and the retries in 18:16.
        0x78 => REQUESTER: u32,
        0x80 => SEND_PSN: u32,
        0x84 => SEND_CQ: u32,
        0x90 => LAST_ACKED_PSN: u32,
        /// The exponent of the responder resources in bits 23:21.
        0x98 => RESPONDER: u32,
        0x9c => RNR_TIMER_AND_RECEIVE_PSN: u32,
        0xa0 => RDB: u32,
        0xa4 => RECEIVE_CQ: u32,
        0xb0 => QKEY: u32,
        /// Bit 24 says that it has one.
        0xb4 => SRQ: u32,
    }
}

/// The bits of [`QpContext::OPTIONS`].
mod option {
    pub(super) const ALTERNATE_PATH: u32 = 1 << 0;
    pub(super) const ACCESS: u32 = 0b111 << 1;
    pub(super) const PKEY_INDEX: u32 = 1 << 4;
    pub(super) const QKEY: u32 = 1 << 5;
    pub(super) const RNR_TIMER: u32 = 1 << 6;
    pub(super) const PRIMARY_PATH: u32 = 1 << 7;
    pub(super) const INITIATOR_DEPTH: u32 = 1 << 8;
    pub(super) const RESPONDER_RESOURCES: u32 = 1 << 9;
    pub(super) const MIGRATION_STATE: u32 = 1 << 10;
    pub(super) const PORT: u32 = 1 << 11;
    pub(super) const RETRIES: u32 = 1 << 12;
    pub(super) const RNR_RETRIES_OF_BOTH_PATHS: u32 = 1 << 13 | 1 << 15;
    pub(super) const ACK_TIMEOUT: u32 = 1 << 14;
    pub(super) const SCHEDULE_QUEUE: u32 = 1 << 16;
}

/// In the flags. Linux sets it on every QP.
const DESCRIPTOR_EVENTS: u32 = 1 << 8;
const RAW_SERVICE: u32 = 7;
const MIGRATED: u32 = 3;

/// In both the requester's word and the responder's.
const READS: u32 = 1 << 15;
const WRITES: u32 = 1 << 14;
const ATOMICS: u32 = 1 << 13;
const SIGNAL_ALL: u32 = 1 << 3;
/// In the responder's word. Linux sets it on a QP that has an SRQ.
const HAS_SRQ: u32 = 1 << 4;
/// Policy, the same as Linux's: how often to ask for an ACK, and the limit on packets in flight.
const PACING: u32 = 10 << 28 | 9 << 24;

const REMOTE_ACCESS: [(Access, u32); 3] = [
    (Access::REMOTE_READ, READS),
    (Access::REMOTE_WRITE, WRITES),
    (Access::REMOTE_ATOMIC, ATOMICS),
];

/// The states, each at its code.
const STATES: [QpState; 8] = {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    [Reset, Init, Rtr, Rts, Sqe, Sqd, Error, Sqd]
};
const DRAINING: u32 = 7;

fn state_code(state: QpState) -> u8 {
    STATES.iter().position(|&known| known == state).unwrap_or(0) as u8
}

/// The command for a transition that the state table has accepted.
pub(crate) fn command_for(change: &Transition<'_>, qpn: u32) -> Command {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let command = match (change.from(), change.to()) {
        (_, Reset) => command::ERR2RST_QP,
        (_, Error) => command::ANY2ERR_QP,
        (Reset, _) => command::RST2INIT_QP,
        (Init, Init) => command::INIT2INIT_QP,
        (Init, _) => command::INIT2RTR_QP,
        (Rtr, _) => command::RTR2RTS_QP,
        (Rts, Sqd) => command::RTS2SQD_QP,
        (Sqd, Sqd) => command::SQD2SQD_QP,
        (Sqd, _) => command::SQD2RTS_QP,
        (Sqe, _) => command::SQERR2RTS_QP,
        _ => command::RTS2RTS_QP,
    };
    let notify = change.notify_when_drained() == Some(true);
    command.on(qpn | bits_if(notify, command::NOTIFY_WHEN_DRAINED))
}

/// What later transitions, headers and completions need to know of a QP.
#[derive(Clone, Copy)]
pub(crate) struct QpSettings {
    pub qp_type: QpType,
    pub qpn: u32,
    pub pd: u32,
    pub port: u8,
    pub alternate_port: Option<u8>,
    pub pkey_index: u16,
    pub access: Access,
    pub responder_resources: u8,
}

impl QpSettings {
    pub(crate) fn new(qp_type: QpType, qpn: u32, pd: u32) -> Self {
        let (access, alternate_port) = (Access::NONE, None);
        Self {
            qp_type,
            qpn,
            pd,
            port: 0,
            alternate_port,
            pkey_index: 0,
            access,
            responder_resources: 0,
        }
    }

    pub(crate) fn is_special(&self) -> bool {
        matches!(self.qp_type, QpType::Smi | QpType::Gsi)
    }

    pub(crate) fn update(&mut self, change: &Transition<'_>) {
        if change.to() == QpState::Reset {
            *self = Self { port: self.port, ..Self::new(self.qp_type, self.qpn, self.pd) };
        }
        self.port = change.port().unwrap_or(self.port);
        self.alternate_port =
            change.alternate_path().map(|path| path.port()).or(self.alternate_port);
        self.pkey_index = change.pkey_index().unwrap_or(self.pkey_index);
        self.access = change.access().unwrap_or(self.access);
        self.responder_resources = change.responder_resources().unwrap_or(self.responder_resources);
    }

    pub(crate) fn migrate(&mut self) {
        self.port = self.alternate_port.unwrap_or(self.port);
    }

    /// QP1 chooses the partition for each send.
    pub(crate) fn pkey_index_for(&self, to: &Address) -> u16 {
        if self.qp_type == QpType::Gsi { to.pkey_index() } else { self.pkey_index }
    }

    /// Who sent the datagram that a receive took.
    pub(crate) fn sender(&self, cqe: &Cqe) -> ReceiveInfo {
        // QP1 accepts every partition, and reports the match where an immediate would be.
        cqe.sender().with_pkey_index(match self.qp_type {
            QpType::Gsi => (cqe.get(Cqe::IMMEDIATE) >> 16) as u16,
            _ => self.pkey_index,
        })
    }
}

/// The card's numbers for a QP's queues, and the routes of a transition that has them.
pub(crate) struct Bindings {
    send_cq: u32,
    receive_cq: u32,
    pub srq: Option<u32>,
    pub primary: Path,
    pub alternate: Path,
}

impl Bindings {
    pub(crate) fn new(send_cq: u32, receive_cq: u32) -> Self {
        Self { send_cq, receive_cq, srq: None, primary: Path::ZERO, alternate: Path::ZERO }
    }
}

impl QpContext {
    /// For QP0 or QP1. It is apart so that a node with no data QPs links nothing of connections.
    pub(crate) fn encode_special(&mut self, qp: &QpSettings, change: &Transition<'_>, cqn: u32) {
        let mut path = Path::ZERO;
        path.set(
            Path::PORT,
            u32::from(qp.port) << 24 | u32::from(change.pkey_index().unwrap_or(0)),
        );
        self.encode_common(qp, change, (RAW_SERVICE, MIGRATED), (cqn, cqn))
            .set(Self::REQUESTER, PACING | WRITES | SIGNAL_ALL)
            .set(Self::RESPONDER, SIGNAL_ALL)
            .set(Self::PRIMARY_PATH, path.0);
    }

    fn encode_common(
        &mut self,
        qp: &QpSettings,
        change: &Transition<'_>,
        (service, migration): (u32, u32),
        (send_cq, receive_cq): (u32, u32),
    ) -> &mut Self {
        let state = u32::from(state_code(change.to()));
        let options = bits_if(change.pkey_index().is_some(), option::PKEY_INDEX)
            | bits_if(change.qkey().is_some(), option::QKEY);
        self.set(Self::OPTIONS, options)
            .set(Self::FLAGS, state << 28 | service << 16 | migration << 11 | DESCRIPTOR_EVENTS)
            .set(Self::MTU, Mtu::BYTES_2048.get() << 5 | 11)
            .set(Self::QPN, qp.qpn)
            .set(Self::PD, qp.pd)
            .set(Self::SEND_PSN, change.send_psn().map_or(0, Psn::get))
            .set(Self::SEND_CQ, send_cq)
            .set(Self::RECEIVE_CQ, receive_cq)
            .set(Self::QKEY, change.qkey().map_or(0, QKey::get))
    }

    /// The card takes from it only what the transition requires and what the mask names.
    pub(crate) fn encode(&mut self, qp: &QpSettings, change: &Transition<'_>, with: &Bindings) {
        let service: u32 = match qp.qp_type {
            QpType::Rc => 0,
            QpType::Uc => 1,
            _ => 3,
        };
        let migration: u32 = match change.migration_state() {
            Some(MigrationState::Armed) => 0,
            Some(MigrationState::Rearm) => 1,
            _ => MIGRATED,
        };
        self.encode_common(qp, change, (service, migration), (with.send_cq, with.receive_cq));
        if qp.qp_type != QpType::Ud {
            self.set(Self::MTU, change.path_mtu().map_or(0, |mtu| mtu.get() << 5 | 31));
        }
        // As in Linux, RC traffic gets a schedule queue apart from that of MADs.
        let is_scheduled =
            (qp.qp_type, change.from(), change.to()) == (QpType::Rc, QpState::Init, QpState::Rtr);
        let rnr_timer = u32::from(change.min_rnr_timer().map_or(0, RnrTimer::get));
        let receive_psn = change.receive_psn().map_or(0, Psn::get);

        let options = self.get(Self::OPTIONS) | options(change);
        self.set(Self::OPTIONS, options | bits_if(is_scheduled, option::SCHEDULE_QUEUE))
            .set(Self::SCHEDULE_QUEUE, is_scheduled.into())
            .set(Self::REMOTE_QPN, change.destination_qp().map_or(0, Qpn::get))
            .set(Self::REQUESTER, requester(change))
            .set(Self::RESPONDER, responder(qp, change) | bits_if(with.srq.is_some(), HAS_SRQ))
            .set(Self::RNR_TIMER_AND_RECEIVE_PSN, rnr_timer << 24 | receive_psn)
            .set(Self::SRQ, with.srq.map_or(0, |srqn| 1 << 24 | srqn));

        let rnr_retries = change.rnr_retry_count().map_or(0, RnrRetryCount::get) << 5;
        let complete = |mut path: Path, port: u8, pkey_index: u16, timeout: AckTimeout| {
            path.set(Path::PORT, u32::from(port) << 24 | u32::from(pkey_index))
                .set(Path::RNR_RETRIES, rnr_retries)
                .set(Path::ACK_TIMEOUT, timeout.get() << 3)
                .0
        };
        let port = change.port().unwrap_or(0);
        let (pkey_index, timeout) = (change.pkey_index(), change.timeout());
        let primary =
            complete(with.primary, port, pkey_index.unwrap_or(0), timeout.unwrap_or_default());
        let alternate = match change.alternate_path() {
            Some(path) => complete(with.alternate, path.port(), path.pkey_index(), path.timeout()),
            None => complete(Path::ZERO, 0, 0, AckTimeout::new(0)),
        };
        self.set(Self::PRIMARY_PATH, primary).set(Self::ALTERNATE_PATH, alternate);
    }

    /// `None` if the state is not one. `gid_at` gives the GID at an index of a port's table.
    pub(crate) fn decode(&self, gid_at: &dyn Fn(u8, u8) -> Gid) -> Option<QpStatus> {
        let (flags, receive) = (self.get(Self::FLAGS), self.get(Self::RNR_TIMER_AND_RECEIVE_PSN));
        let (requester, responder) = (self.get(Self::REQUESTER), self.get(Self::RESPONDER));
        let (path, other) =
            (Path(self.get(Self::PRIMARY_PATH)), Path(self.get(Self::ALTERNATE_PATH)));
        let alternate = (other.port() != 0).then(|| {
            AlternatePath::new(other.port(), other.route(gid_at), other.timeout())
                .with_pkey_index(other.pkey_index())
        });
        let allowed = REMOTE_ACCESS.iter().filter(|(_, bit)| responder & bit != 0);
        let status = QpStatus::new(*STATES.get((flags >> 28) as usize)?)
            .with_draining(flags >> 28 == DRAINING)
            .with_migration_state(match flags >> 11 & 3 {
                0 => MigrationState::Armed,
                1 => MigrationState::Rearm,
                _ => MigrationState::Migrated,
            })
            .with_route(path.route(gid_at))
            .with_alternate_path(alternate)
            .with_port(path.port())
            .with_pkey_index(path.pkey_index())
            .with_path_mtu(Mtu::new(self.get(Self::MTU) >> 5))
            .with_destination_qp(Qpn::new(self.get(Self::REMOTE_QPN)))
            .with_send_psn(Psn::new(self.get(Self::SEND_PSN)))
            .with_timeout(path.timeout())
            .with_retry_count(RetryCount::new((requester >> 16) as u8 & 7))
            .with_rnr_retry_count(RnrRetryCount::new(path.get(Path::RNR_RETRIES) >> 5))
            .with_initiator_depth(depth_in(requester))
            .with_access(allowed.fold(Access::NONE, |all, &(access, _)| all | access))
            .with_qkey(QKey::new(self.get(Self::QKEY)))
            .with_receive_psn(Psn::new(receive))
            .with_min_rnr_timer(RnrTimer::new((receive >> 24) as u8 & 0x1f))
            .with_responder_resources(depth_in(responder));
        Some(status)
    }
}

/// Remote reads and atomics need responder resources, so a change to either rewrites the access.
fn changes_access(change: &Transition<'_>) -> bool {
    change.access().is_some() || change.responder_resources().is_some()
}

fn options(change: &Transition<'_>) -> u32 {
    bits_if(change.alternate_path().is_some(), option::ALTERNATE_PATH)
        | bits_if(changes_access(change), option::ACCESS)
        | bits_if(change.min_rnr_timer().is_some(), option::RNR_TIMER)
        | bits_if(change.route().is_some(), option::PRIMARY_PATH)
        | bits_if(change.initiator_depth().is_some(), option::INITIATOR_DEPTH)
        | bits_if(change.responder_resources().is_some(), option::RESPONDER_RESOURCES)
        | bits_if(change.migration_state().is_some(), option::MIGRATION_STATE)
        | bits_if(change.port().is_some(), option::PORT)
        | bits_if(change.retry_count().is_some(), option::RETRIES)
        | bits_if(change.rnr_retry_count().is_some(), option::RNR_RETRIES_OF_BOTH_PATHS)
        | bits_if(change.timeout().is_some(), option::ACK_TIMEOUT)
}

fn depth_in(word: u32) -> u8 {
    power_of_two((word >> 21) as u8 & 7) as u8
}

fn depth_field(depth: Option<u8>) -> u32 {
    u32::from(log2_ceil(depth.unwrap_or(0).into())) << 21
}

fn requester(change: &Transition<'_>) -> u32 {
    PACING
        | depth_field(change.initiator_depth())
        | u32::from(change.retry_count().map_or(0, RetryCount::get)) << 16
        | WRITES
        | bits_if(change.initiator_depth().is_some_and(|depth| depth != 0), READS | ATOMICS)
}

fn responder(qp: &QpSettings, change: &Transition<'_>) -> u32 {
    let access = change.access().unwrap_or(qp.access);
    let asked = REMOTE_ACCESS.iter().filter(|(flag, _)| access.contains(*flag));
    let asked = asked.fold(0, |all, (_, bit)| all | bit);
    let has_resources = change.responder_resources().unwrap_or(qp.responder_resources) != 0;
    let possible = WRITES | bits_if(has_resources, READS | ATOMICS);
    depth_field(change.responder_resources())
        | bits_if(changes_access(change), asked & possible)
        | SIGNAL_ALL
}
