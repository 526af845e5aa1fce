//! The card as the transport engine sees it.

use mad_core::qp::Access;
use mad_core::wire::{Gid, Qpn};

use super::breach::{Breach, Breaches};
use super::memory::Memory;
use super::multicast::Groups;
use super::qp::QueuePair;
use super::srq::SharedQueue;
use super::table::Table;
use super::{Bus, Card};
use crate::device::transport::{Done, Engine, Env, Host, QpEvent, Span};

/// Something for the driver. It waits until the engine returns, as telling it can fail QPs, and
/// as one error CQE stands for several of them.
#[derive(Clone, Copy)]
pub(super) enum Report {
    Done(Done),
    Event(QpEvent),
    DmaFailed,
}

struct Backend<'a> {
    bus: &'a mut dyn Bus,
    memory: &'a mut Memory,
    qps: &'a Table<QueuePair>,
    srqs: &'a Table<SharedQueue>,
    groups: &'a Groups,
    breaches: &'a mut Breaches,
    reports: &'a mut Vec<(Qpn, Report)>,
    /// The QP that last asked for permission, and so is the one that reads or writes.
    current: Qpn,
    is_big_endian: bool,
}

impl Backend<'_> {
    fn note_dma(&mut self, result: Result<(), Breach>) -> bool {
        let Err(breach) = result else { return true };
        self.breaches.record(breach.during(format_args!("QP {}", self.current)));
        self.reports.push((self.current, Report::DmaFailed));
        false
    }

    fn permits_in(&mut self, pd: u32, qpn: Qpn, span: Span, need: Access) -> bool {
        self.current = qpn;
        let Err(breach) = self.memory.check(pd, span, need) else { return true };
        // A peer's bad request is not this driver's doing.
        if matches!(need, Access::NONE | Access::LOCAL_WRITE) {
            self.breaches.record(breach.during(format_args!("QP {qpn}")));
        }
        false
    }
}

impl Host for Backend<'_> {
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool {
        self.qps.get(qpn.get()).is_some_and(|qp| self.permits_in(qp.pd, qpn, span, need))
    }

    fn permits_receive(&mut self, qpn: Qpn, span: Span) -> bool {
        let Some(qp) = self.qps.get(qpn.get()) else { return false };
        let pd = qp.srqn.and_then(|srqn| self.srqs.get(srqn)).map_or(qp.pd, SharedQueue::pd);
        self.permits_in(pd, qpn, span, Access::LOCAL_WRITE)
    }

    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) -> bool {
        let result = self.memory.read_by_key(self.bus, key, address, into);
        self.note_dma(result)
    }

    fn write(&mut self, key: u32, address: u64, from: &[u8]) -> bool {
        let result = self.memory.write_by_key(self.bus, key, address, from);
        self.note_dma(result)
    }

    fn is_big_endian(&self) -> bool {
        self.is_big_endian
    }

    fn complete(&mut self, qpn: Qpn, done: Done) {
        self.reports.push((qpn, Report::Done(done)));
    }

    fn raise(&mut self, qpn: Qpn, event: QpEvent) {
        self.reports.push((qpn, Report::Event(event)));
    }

    fn members(&mut self, group: Gid) -> Vec<Qpn> {
        self.groups.members(group)
    }
}

impl Card {
    /// Calls the engine. What it reports waits for [`Card::deliver_reports`].
    pub(super) fn with_engine<T>(
        &mut self,
        bus: &mut dyn Bus,
        call: impl FnOnce(&mut Engine, &mut Env<'_>) -> T,
    ) -> T {
        let mut backend = Backend {
            bus,
            memory: &mut self.memory,
            qps: &self.hca.qps,
            srqs: &self.hca.srqs,
            groups: &self.hca.groups,
            breaches: &mut self.breaches,
            reports: &mut self.hca.reports,
            current: Qpn::default(),
            is_big_endian: self.hca.is_host_big_endian,
        };
        call(
            &mut self.hca.engine,
            &mut Env { now: self.now, chip: &mut self.chip, host: &mut backend },
        )
    }
}
