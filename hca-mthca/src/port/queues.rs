//! An open port's QP0 and QP1, and the completion queue that they share.

use mad_core::driver::{Completions, Interface, MadQp, QueueDepths};

use super::special_qp::SpecialQp;
use crate::Result;
use crate::hca::{Hca, Zone};
use crate::hw::entries::{Subject, event};
use crate::queue::{CompletionQueue, MadGeometry, STRAY_CQE, Side, Slot};

/// Policy: the most released CQEs that wait for one doorbell.
const MAX_UNREPORTED: u32 = 64;

/// Each method that takes `slots` gets the port's own.
pub(super) struct MadQueues {
    pub cq: CompletionQueue,
    /// How many released CQEs the card may go without hearing of.
    cq_slack: u32,
    pub qps: [SpecialQp; 2],
}

/// One QP's half of a port's slots.
pub(super) fn slots_of(interface: Interface, slots: &mut [Slot]) -> &mut [Slot] {
    let (smi, gsi) = slots.split_at_mut_checked(slots.len() / 2).unwrap_or_default();
    if interface == Interface::Smi { smi } else { gsi }
}

impl MadQueues {
    /// Puts the queues in their place. After a failure, what is there is to be destroyed.
    #[inline(never)]
    pub(super) fn create(
        place: &mut Option<Self>,
        hca: &mut Hca<'_>,
        (zone, port): (&Zone, u8),
        depths: QueueDepths,
    ) -> Result {
        let MadGeometry { qp: rings, cq_entries, cq_slack } = MadGeometry::new(depths);
        let cq = CompletionQueue::new(hca, zone, port.wrapping_sub(1).into(), cq_entries)?;
        let (resources, cqn) = (&hca.setup.resources, cq.cqn);
        let make = |interface| SpecialQp::new(resources, MadQp::new(port, interface), rings, cqn);
        let (cq_slack, qps) =
            (cq_slack.min(MAX_UNREPORTED), [make(Interface::Smi), make(Interface::Gsi)]);
        place
            .insert(Self { cq, cq_slack, qps })
            .qps
            .iter_mut()
            .try_for_each(|qp| qp.pair.alloc(hca, zone))
    }

    pub(super) fn qp(&mut self, interface: Interface) -> &mut SpecialQp {
        let [smi, gsi] = &mut self.qps;
        if interface == Interface::Smi { smi } else { gsi }
    }

    /// Says whether the event is of one of these queues.
    pub(super) fn on_event(&mut self, hca: &mut Hca<'_>, subject: Subject, kind: u8) -> bool {
        if matches!(subject, Subject::Cq(cqn) if cqn == self.cq.cqn) {
            self.cq.on_event(hca, kind);
            return true;
        }
        let Subject::Qp(qpn) = subject else { return false };
        let is_fatal =
            matches!(kind, event::QP_FAILED | event::INVALID_REQUEST | event::ACCESS_ERROR);
        let qp = self.qps.iter_mut().find(|qp| qp.pair.settings.qpn == qpn);
        qp.map(|qp| qp.has_failed |= is_fatal).is_some()
    }

    pub(super) fn poll(
        &mut self,
        hca: &mut Hca<'_>,
        slots: &mut [Slot],
        batch: &mut Completions<'_>,
    ) -> Result {
        let mut was_idle = true;
        while batch.room() != 0
            && let Some(cqe) = self.cq.peek(hca)?
        {
            was_idle = false;
            let Some(qp) = self.qps.iter_mut().find(|qp| qp.pair.settings.qpn == cqe.qpn()) else {
                return Err(hca.bus().fail(STRAY_CQE));
            };
            let slots = slots_of(qp.interface, slots);
            let side = if cqe.is_send() { Side::Send } else { Side::Receive };
            let finished = self.cq.take(hca, qp.pair.queue(side, slots), &cqe);
            let finished = finished.map_err(|cause| hca.bus().fail(cause))?;
            // The doorbell can wait while the CQ has room for all that both QPs could add.
            self.cq.report(hca, self.cq_slack);
            qp.complete(hca, slots, (&cqe, &finished), batch);
            hca.bus().ensure_running()?;
        }
        hca.bus().note_poll(was_idle)
    }
}
