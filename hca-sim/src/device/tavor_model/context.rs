//! A QP's context, and the mailbox of the QP commands.
//!
//! The mailbox is never the whole context: a field counts only if the transition requires it or the mask in
//! the first word names it. Drivers leave the others zero.

use mad_core::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, QpState, RetryCount, RnrRetryCount,
    RnrTimer,
};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Mtu, QKey, Qpn};

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, put_word, word};
use super::path::{self, PATH_LEN};
use super::port::offers_port;
use super::work_queue::WorkQueue;
use super::wqe::{LINK_LEN, Link};
use crate::device::chip::{Chip, PKEY_TABLE_LEN};
use crate::device::transport::{Queue, Service};

/// The bits of the mask, and above them the fields that no mask can name.
pub(super) mod field {
    pub(crate) const ALTERNATE_PATH: u32 = 1 << 0;
    pub(crate) const REMOTE_READ: u32 = 1 << 1;
    pub(crate) const REMOTE_ATOMIC: u32 = 1 << 2;
    pub(crate) const REMOTE_WRITE: u32 = 1 << 3;
    pub(crate) const PKEY_INDEX: u32 = 1 << 4;
    pub(crate) const QKEY: u32 = 1 << 5;
    pub(crate) const RNR_TIMER: u32 = 1 << 6;
    pub(crate) const ROUTE: u32 = 1 << 7;
    pub(crate) const INITIATOR_DEPTH: u32 = 1 << 8;
    pub(crate) const RESPONDER_RESOURCES: u32 = 1 << 9;
    pub(crate) const MIGRATION: u32 = 1 << 10;
    pub(crate) const PORT: u32 = 1 << 11;
    pub(crate) const RETRY_COUNT: u32 = 1 << 12;
    pub(crate) const TIMEOUT: u32 = 1 << 14;
    pub(crate) const RNR_RETRY_COUNT: u32 = 1 << 15;
    /// The MTU, the peer's QP and the first PSN expected.
    pub(crate) const PEER: u32 = 1 << 30;
    pub(crate) const SEND_PSN: u32 = 1 << 31;
}

const FLAGS: usize = 0x08;
const MTU: usize = 0x10;
const UAR_PAGE: usize = 0x14;
const NUMBER: usize = 0x18;
const PEER_QPN: usize = 0x1c;
const PRIMARY: usize = 0x28;
const ALTERNATE: usize = 0x48;
const PD: usize = 0x6c;
const WQE_BASE: usize = 0x70;
const WQE_KEY: usize = 0x74;
const REQUESTER: usize = 0x78;
const SEND_PSN: usize = 0x80;
const LAST_ACKED_PSN: usize = 0x90;
const SEND_CQN: usize = 0x84;
const RESPONDER: usize = 0x98;
const RECEIVE_PSN: usize = 0x9c;
const RECEIVE_CQN: usize = 0xa4;
const QKEY: usize = 0xb0;
const SRQ: usize = 0xb4;

/// In the requester's and the responder's word: every WQE completes, whatever its own flag says.
const SIGNAL_ALL: u32 = 3;
/// Each right's bit of the mask, and its position in the responder's word.
const RIGHTS: [(Access, u32, u32); 3] = [
    (Access::REMOTE_READ, field::REMOTE_READ, 15),
    (Access::REMOTE_WRITE, field::REMOTE_WRITE, 14),
    (Access::REMOTE_ATOMIC, field::REMOTE_ATOMIC, 13),
];

/// A QP that is not in RESET.
#[derive(Clone, Copy)]
pub(super) struct QueuePair {
    pub(super) service: Service,
    pub(super) pd: u32,
    pub(super) uar_page: u32,
    /// The upper half of every WQE's address.
    pub(super) wqe_base: u32,
    pub(super) wqe_key: u32,
    pub(super) send: WorkQueue,
    pub(super) receive: WorkQueue,
    /// The shared queue that stands in for `receive`, but for its CQ.
    pub(super) srqn: Option<u32>,
    pub(super) reports_drained: bool,
}

impl QueuePair {
    pub(super) fn queue(&mut self, queue: Queue) -> &mut WorkQueue {
        match queue {
            Queue::Send => &mut self.send,
            Queue::Receive => &mut self.receive,
        }
    }

    pub(super) fn read_wqe(
        &self,
        io: &mut Io<'_>,
        address: u32,
        into: &mut [u8],
    ) -> Result<(), Breach> {
        io.fetch(self.pd, self.wqe_key, u64::from(self.wqe_base) << 32 | u64::from(address), into)
    }

    /// Whether the WQE at `address` leads to `next`, as a driver that follows its link will find.
    pub(super) fn is_linked(&self, io: &mut Io<'_>, address: u32, next: Link) -> bool {
        let mut header = [0; LINK_LEN];
        self.read_wqe(io, address, &mut header).is_ok() && Link::in_header(&header) == next
    }

    /// The fields that mean nothing to its service.
    pub(super) fn ignored_fields(&self) -> u32 {
        let connection = field::PEER | field::ROUTE | field::ALTERNATE_PATH | field::MIGRATION;
        match self.service {
            Service::Rc | Service::Uc => 0,
            Service::Ud => connection,
            Service::Management(..) => connection | field::PORT,
        }
    }
}

pub(super) struct QpMailbox(pub(super) [u8; 0x108]);

fn pkey_index(path: &[u8]) -> Result<u16, Breach> {
    let index = u16::from(path[3] & 0x7f);
    Rule::BadParameter.unless(index < PKEY_TABLE_LEN, "the P_Key index is past the table")?;
    Ok(index)
}

fn port(path: &[u8], chip: &Chip) -> Result<u8, Breach> {
    let port = path::port(path);
    Rule::BadParameter.unless(offers_port(chip, port), "the card has no such port")?;
    Ok(port)
}

fn timeout(path: &[u8]) -> AckTimeout {
    AckTimeout::new(path[8] >> 3)
}

impl QpMailbox {
    fn bits(&self, at: usize, high: u32, low: u32) -> u32 {
        bits(word(&self.0, at), high, low)
    }

    pub(super) fn optional_fields(&self) -> u32 {
        self.bits(0, 16, 0)
    }

    /// What RST2INIT fixes for the QP's life. `special` is the service that its number calls for.
    pub(super) fn queue_pair(&self, special: Option<Service>) -> Result<QueuePair, Breach> {
        let service = match (self.bits(FLAGS, 18, 16), special) {
            (0, None) => Service::Rc,
            (1, None) => Service::Uc,
            (3, None) => Service::Ud,
            (7, Some(service)) => service,
            (7, None) | (_, Some(_)) => {
                return Err(Rule::BadParameter.broken("the special QPs, and only they, are MLX"));
            }
            _ => return Err(Rule::BadParameter.broken("the card has no such service")),
        };
        let queue = |cqn, flags| {
            WorkQueue::new(self.bits(cqn, 23, 0), bit(word(&self.0, flags), SIGNAL_ALL))
        };
        Ok(QueuePair {
            service,
            pd: self.bits(PD, 23, 0),
            uar_page: self.bits(UAR_PAGE, 23, 0),
            wqe_base: word(&self.0, WQE_BASE),
            wqe_key: word(&self.0, WQE_KEY),
            send: queue(SEND_CQN, REQUESTER),
            receive: queue(RECEIVE_CQN, RESPONDER),
            srqn: (self.bits(SRQ, 24, 24) == 1).then(|| self.bits(SRQ, 23, 0)),
            reports_drained: false,
        })
    }

    /// `status` with these fields taken from the mailbox.
    pub(super) fn merge(
        &self,
        mut status: QpStatus,
        fields: u32,
        chip: &Chip,
    ) -> Result<QpStatus, Breach> {
        let has = |field: u32| fields & field != 0;
        let (primary, alternate) = (&self.0[PRIMARY..], &self.0[ALTERNATE..]);
        if has(field::PORT) {
            status = status.with_port(port(primary, chip)?);
        }
        if has(field::PKEY_INDEX) {
            status = status.with_pkey_index(pkey_index(primary)?);
        }
        if has(field::ROUTE) {
            status = status.with_route(path::route(primary, chip, status.port()));
        }
        if has(field::TIMEOUT) {
            status = status.with_timeout(timeout(primary));
        }
        if has(field::RNR_RETRY_COUNT) {
            status = status.with_rnr_retry_count(RnrRetryCount::new(primary[4] >> 5));
        }
        if has(field::ALTERNATE_PATH) {
            let port = port(alternate, chip)?;
            let path =
                AlternatePath::new(port, path::route(alternate, chip, port), timeout(alternate));
            status = status.with_alternate_path(Some(path.with_pkey_index(pkey_index(alternate)?)));
        }
        if has(field::MIGRATION) {
            status = status.with_migration_state(match self.bits(FLAGS, 12, 11) {
                0 => MigrationState::Armed,
                1 => MigrationState::Rearm,
                3 => MigrationState::Migrated,
                _ => return Err(Rule::BadParameter.broken("there is no migration state 2")),
            });
        }
        if has(field::PEER) {
            let mtu = Mtu::new(self.0[MTU] >> 5);
            let is_offered = (Mtu::BYTES_256..=Mtu::BYTES_2048).contains(&mtu);
            Rule::BadParameter.unless(is_offered, "the path MTU is not from 256 to 2048")?;
            status = status
                .with_path_mtu(mtu)
                .with_destination_qp(Qpn::new(word(&self.0, PEER_QPN)))
                .with_receive_psn(Psn::new(word(&self.0, RECEIVE_PSN)));
        }
        Ok(self.merge_transport(status, fields))
    }

    fn merge_transport(&self, mut status: QpStatus, fields: u32) -> QpStatus {
        let has = |field: u32| fields & field != 0;
        for (right, _, position) in RIGHTS.into_iter().filter(|&(_, field, _)| has(field)) {
            let granted =
                if bit(word(&self.0, RESPONDER), position) { right } else { Access::NONE };
            status = status.with_access(status.access().difference(right) | granted);
        }
        if has(field::QKEY) {
            status = status.with_qkey(QKey::new(word(&self.0, QKEY)));
        }
        if has(field::RNR_TIMER) {
            status = status.with_min_rnr_timer(RnrTimer::new(self.bits(RECEIVE_PSN, 28, 24) as u8));
        }
        if has(field::INITIATOR_DEPTH) {
            status = status.with_initiator_depth(1 << self.bits(REQUESTER, 23, 21));
        }
        if has(field::RESPONDER_RESOURCES) {
            status = status.with_responder_resources(1 << self.bits(RESPONDER, 23, 21));
        }
        if has(field::RETRY_COUNT) {
            status = status.with_retry_count(RetryCount::new(self.bits(REQUESTER, 18, 16) as u8));
        }
        if has(field::SEND_PSN) {
            status = status.with_send_psn(Psn::new(word(&self.0, SEND_PSN)));
        }
        status
    }

    /// The answer to QUERY_QP.
    pub(super) fn describing(
        qpn: Qpn,
        qp: &QueuePair,
        (status, last_acked): (&QpStatus, Psn),
        chip: &Chip,
    ) -> Self {
        let depth = |count: u8| count.max(1).ilog2() << 21;
        let signals = |queue: &WorkQueue| u32::from(queue.signals_all) << SIGNAL_ALL;
        let rights = RIGHTS.map(|(right, _, at)| u32::from(status.access().contains(right)) << at);
        let retries = u32::from(status.retry_count().get()) << 16;
        let rnr_timer = u32::from(status.min_rnr_timer().get()) << 24;
        let responder = depth(status.responder_resources()) | rights.iter().sum::<u32>();
        let mut out = [0; size_of::<QpMailbox>()];
        for (at, value) in [
            (FLAGS, flags(qp.service, status)),
            (MTU, u32::from(status.path_mtu().get()) << 29),
            (UAR_PAGE, qp.uar_page),
            (NUMBER, qpn.get()),
            (PEER_QPN, status.destination_qp().get()),
            (PD, qp.pd),
            (WQE_BASE, qp.wqe_base),
            (WQE_KEY, qp.wqe_key),
            (REQUESTER, depth(status.initiator_depth()) | retries | signals(&qp.send)),
            (SEND_PSN, status.send_psn().get()),
            (LAST_ACKED_PSN, last_acked.get()),
            (SEND_CQN, qp.send.cqn),
            (RESPONDER, responder | signals(&qp.receive)),
            (RECEIVE_PSN, rnr_timer | status.receive_psn().get()),
            (RECEIVE_CQN, qp.receive.cqn),
            (QKEY, status.qkey().get()),
            (SRQ, qp.srqn.map_or(0, |srqn| 1 << 24 | srqn)),
        ] {
            put_word(&mut out, at, value);
        }
        let primary = AlternatePath::new(status.port(), status.route(), status.timeout())
            .with_pkey_index(status.pkey_index());
        for (at, way) in [(PRIMARY, Some(primary)), (ALTERNATE, status.alternate_path())] {
            let (Some(way), out) = (way, &mut out[at..at + PATH_LEN]) else { continue };
            path::put_route(out, chip, way.port(), &way.route());
            (out[0], out[3]) = (way.port(), way.pkey_index() as u8);
            (out[4], out[8]) = (status.rnr_retry_count().get() << 5, way.timeout().get() << 3);
        }
        Self(out)
    }
}

fn flags(service: Service, status: &QpStatus) -> u32 {
    let state = match status.state() {
        QpState::Reset => 0,
        QpState::Init => 1,
        QpState::Rtr => 2,
        QpState::Rts => 3,
        QpState::Sqe => 4,
        QpState::Sqd if status.is_draining() => 7,
        QpState::Sqd => 5,
        _ => 6,
    };
    let service = match service {
        Service::Rc => 0,
        Service::Uc => 1,
        Service::Ud => 3,
        Service::Management(..) => 7,
    };
    let migration = match status.migration_state() {
        MigrationState::Armed => 0,
        MigrationState::Rearm => 1,
        _ => 3,
    };
    state << 28 | service << 16 | migration << 11
}
