//! A queue pair as the card has it, for MADs or for data.

use mad_core::qp::{Access, QpState, Transition};

use super::geometry::Geometry;
use super::ring::{Side, Slot, WorkQueue};
use crate::Result;
use crate::hca::{Buffer, Hca, Protection, Zone};
use crate::hw::command;
use crate::hw::qp_context::{QpContext, QpSettings, command_for};
use crate::hw::wqe::link;

pub(crate) struct QueuePair {
    pub rings: Geometry,
    pub buffer: Buffer,
    pub settings: QpSettings,
    /// The card learns of it only when it leaves RESET.
    is_known_to_card: bool,
}

impl QueuePair {
    /// It is of no use until it has its [memory](Self::alloc).
    pub(crate) fn new(rings: Geometry, settings: QpSettings) -> Self {
        Self { rings, buffer: Buffer::default(), settings, is_known_to_card: false }
    }

    /// Allocates its buffer, and links the receives in a circle, for good.
    pub(crate) fn alloc(&mut self, hca: &mut Hca<'_>, zone: &Zone) -> Result {
        // The buffer of QP0 or QP1 also takes its MADs.
        let access = if self.settings.is_special() { Access::LOCAL_WRITE } else { Access::NONE };
        let protection = Protection { pd: self.settings.pd, access };
        self.buffer = hca.alloc(zone, self.rings.len(self.settings.qp_type), protection)?;
        let ring = &self.rings.receive;
        for entry in 0..ring.entries {
            let next = ring.address(ring.after(entry, 1)) | link::RECEIVE_MARK;
            hca.memory.write_word(&self.buffer, ring.address(entry), next);
        }
        Ok(())
    }

    /// One of its queues. `slots` has one for each entry of both.
    pub(crate) fn queue<'a>(&'a mut self, side: Side, slots: &'a mut [Slot]) -> WorkQueue<'a> {
        let slots = self.rings.part(side, slots);
        let ring = if side == Side::Send { &mut self.rings.send } else { &mut self.rings.receive };
        WorkQueue { ring, slots, buffer: &self.buffer, qpn: self.settings.qpn }
    }

    /// Has the card make the transition that `context` encodes. One to RESET empties both rings.
    #[inline(never)]
    pub(crate) fn modify(
        &mut self,
        hca: &mut Hca<'_>,
        change: &Transition<'_>,
        context: &mut QpContext,
    ) -> Result {
        let command = command_for(change, self.settings.qpn);
        if change.to() == QpState::Reset {
            if self.is_known_to_card {
                hca.firmware.run(command)?;
            }
            for ring in [&mut self.rings.send, &mut self.rings.receive] {
                (ring.oldest, ring.posted) = (0, 0);
            }
        } else {
            let resources = &hca.setup.resources;
            context
                .set(QpContext::UAR, resources.uar.into())
                .set(QpContext::WQE_KEY, self.buffer.key())
                .set(QpContext::RDB, resources.rdb_of(self.settings.qpn));
            hca.firmware.run_with(command, &context.0)?;
        }
        self.is_known_to_card = change.to() != QpState::Reset;
        self.settings.update(change);
        Ok(())
    }

    /// Stops it and frees its buffer. Its CQEs are left.
    pub(crate) fn destroy(&mut self, hca: &mut Hca<'_>) {
        if self.is_known_to_card {
            hca.firmware.reclaim(command::ERR2RST_QP.on(self.settings.qpn));
        }
        hca.free(core::mem::take(&mut self.buffer));
    }
}
