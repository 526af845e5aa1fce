//! The card as the transport engine sees it.

use mad_core::qp::Access;
use mad_core::wire::{Gid, Qpn};

use super::breach::{Breach, Breaches};
use super::memory::{Bus, Memory};
use super::multicast::Groups;
use super::qp::QueuePairs;
use super::region::Regions;
use super::srq::{SharedQueue, SharedQueues};
use crate::device::transport::{Done, Host, QpEvent, Span};

/// Something for the driver. It waits until the engine returns, as telling it can fail QPs, and
/// as one error CQE stands for several of them.
#[derive(Clone, Copy)]
pub(super) enum Report {
    Done(Done),
    Event(QpEvent),
    DmaFailed,
}

pub(super) struct Backend<'a> {
    pub(super) bus: &'a mut dyn Bus,
    pub(super) memory: &'a mut Memory,
    pub(super) regions: &'a Regions,
    pub(super) qps: &'a QueuePairs,
    pub(super) srqs: &'a SharedQueues,
    pub(super) groups: &'a Groups,
    pub(super) breaches: &'a mut Breaches,
    pub(super) reports: &'a mut Vec<(Qpn, Report)>,
    /// The QP that last asked for permission, and so is the one that reads or writes.
    pub(super) current: Qpn,
    pub(super) is_big_endian: bool,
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
        let Err(breach) = self.regions.check(pd, span, need) else { return true };
        // A peer's bad request is not this driver's doing.
        if matches!(need, Access::NONE | Access::LOCAL_WRITE) {
            self.breaches.record(breach.during(format_args!("QP {qpn}")));
        }
        false
    }
}

impl Host for Backend<'_> {
    fn permits(&mut self, qpn: Qpn, span: Span, need: Access) -> bool {
        self.qps.get(qpn).is_some_and(|qp| self.permits_in(qp.pd, qpn, span, need))
    }

    fn permits_receive(&mut self, qpn: Qpn, span: Span) -> bool {
        let Some(qp) = self.qps.get(qpn) else { return false };
        let pd = qp.srqn.and_then(|srqn| self.srqs.get(srqn).ok()).map_or(qp.pd, SharedQueue::pd);
        self.permits_in(pd, qpn, span, Access::LOCAL_WRITE)
    }

    fn read(&mut self, key: u32, address: u64, into: &mut [u8]) -> bool {
        let result = self.regions.read_by_key(self.bus, self.memory, key, address, into);
        self.note_dma(result)
    }

    fn write(&mut self, key: u32, address: u64, from: &[u8]) -> bool {
        let result = self.regions.write_by_key(self.bus, self.memory, key, address, from);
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
