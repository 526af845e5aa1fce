//! The card as the transport engine sees it.

use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::wire::{Gid, Qpn};

use super::breach::{Breach, Breaches};
use super::memory::Memory;
use super::multicast::Groups;
use super::qp::QueuePair;
use super::table::Table;
use super::{Bus, Card};
use crate::transport::{Done, Engine, Env, Host, QpEvent, Span};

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
    groups: &'a Groups,
    breaches: &'a mut Breaches,
    reports: &'a mut Vec<(Qpn, Report)>,
    /// The QP that last asked for permission, and so is the one that reads or writes.
    current: Qpn,
    /// A QP whose DMA has failed. It gets no more, so a long message stops there.
    failed: Option<Qpn>,
}

impl Backend<'_> {
    fn note_dma(&mut self, result: Result<(), Breach>) {
        if let Err(breach) = result
            && self.failed.replace(self.current) != Some(self.current)
        {
            self.breaches.record(breach.during(format_args!("QP {}", self.current)));
            self.reports.push((self.current, Report::DmaFailed));
        }
    }
}

impl Host for Backend<'_> {
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool {
        self.current = qpn;
        let Some(qp) = self.qps.get(qpn.get()).filter(|_| self.failed != Some(qpn)) else {
            return false;
        };
        let Err(breach) = self.memory.check(qp.pd, span, need) else { return true };
        // A peer's bad request is not this driver's doing.
        if matches!(need, Access::NONE | Access::LOCAL_WRITE) {
            self.breaches.record(breach.during(format_args!("QP {qpn}")));
        }
        false
    }

    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) {
        let result = self.memory.read_by_key(self.bus, key, address, into);
        self.note_dma(result);
    }

    fn write(&mut self, key: u32, address: u64, from: &[u8]) {
        let result = self.memory.write_by_key(self.bus, key, address, from);
        self.note_dma(result);
    }

    fn complete(&mut self, qpn: Qpn, mut done: Done) {
        // The engine cannot be told that a read or a write failed, and takes it as done.
        if self.failed == Some(qpn) && done.status == CompletionStatus::SUCCESS {
            done.status = CompletionStatus::LOCAL_PROTECTION_ERROR;
        }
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
            groups: &self.hca.groups,
            breaches: &mut self.breaches,
            reports: &mut self.hca.reports,
            current: Qpn::default(),
            failed: None,
        };
        call(
            &mut self.hca.engine,
            &mut Env { now: self.now, chip: &mut self.chip, host: &mut backend },
        )
    }
}
