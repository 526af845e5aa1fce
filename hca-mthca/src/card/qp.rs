//! Makes and frees queue pairs.

use mad_core::driver::{DriverError, Users};
use mad_core::qp::{Access, QpState, QpType};
use mad_core::verbs::{Qp, QpConfig};

use super::translation::Owner;
use super::{Card, require};
use crate::Result;
use crate::arena::Share;
use crate::hw::{NUMBER_MASK, command};
use crate::queue::Shape;
use crate::records::QpRecord;
use crate::table::Object;

impl Card<'_> {
    /// The card's number for a QP's domain.
    pub(super) fn pd_number_of(&self, qp: &QpRecord) -> u32 {
        let resources = &self.state.resources;
        if qp.is_special() { resources.own_pd.into() } else { resources.pd_number(qp.pd) }
    }

    /// Gives a QP its slots, a buffer of `len` bytes and a free index. The card learns of it only
    /// when it leaves RESET.
    pub(super) fn add_qp(
        &mut self,
        index: u32,
        qp: &mut QpRecord,
        len: u32,
        share: Share,
    ) -> Result {
        let slots = qp.queues.slots();
        let first_slot = self.tables.slot_runs.take(share.slots, slots);
        let first_slot = first_slot.ok_or(DriverError::Exhausted("the profile's work requests"))?;
        // The buffer of QP0 or QP1 also takes its MADs.
        let access = if qp.is_special() { Access::LOCAL_WRITE } else { Access::NONE };
        let buffer = self
            .alloc_buffer((Owner::Qp(index), share), len, self.pd_number_of(qp), access)
            .inspect_err(|_| self.tables.slot_runs.give_back(first_slot, slots))?;
        qp.generation = self.state.next_generation();
        let upper_bits = if qp.is_special() { 0 } else { qp.generation };
        let qpn = self.state.resources.qps.number(index, upper_bits) & NUMBER_MASK;
        qp.queues.install(&mut self.bus, qpn, buffer, first_slot);
        *self.tables.qps.at(index)? = *qp;
        self.count_qp(qp, u32::wrapping_add)
    }

    /// Changes the counts of users of all that a QP uses.
    fn count_qp(&mut self, qp: &QpRecord, by_one: fn(u32, u32) -> u32) -> Result {
        if !qp.is_special() {
            let pd = self.tables.pds.at(qp.pd)?;
            pd.qps = by_one(pd.qps, 1);
        }
        qp.cqs().try_for_each(|cq| self.tables.cqs.at(cq).map(|cq| cq.qps = by_one(cq.qps, 1)))
    }

    /// Stops and frees the QP at an index, if there is one.
    pub(super) fn remove_qp(&mut self, index: u32) -> Result {
        let qp = *self.tables.qps.get(index)?;
        if qp.generation == 0 {
            return Ok(());
        }
        if qp.state() != QpState::Reset {
            self.reclaim(command::ERR2RST_QP.on(qp.queues.qpn));
            self.discard_work(index)?;
        }
        self.free_buffer(qp.queues.buffer);
        self.tables.slot_runs.give_back(qp.queues.receive.first_slot, qp.queues.slots());
        *self.tables.qps.at(index)? = QpRecord::default();
        self.count_qp(&qp, u32::wrapping_sub)
    }

    /// Forgets the work, the completions and the events of a QP that has just been reset.
    pub(super) fn discard_work(&mut self, index: u32) -> Result {
        let is_running = self.drain_events().is_ok();
        let qp = *self.tables.qps.get(index)?;
        for cq in qp.cqs().filter(|_| is_running) {
            self.tables.cqs.at(cq)?.queue.clean(&mut self.bus, qp.queues.qpn);
        }
        if !qp.is_special() {
            self.release_holds(&qp.queues.send, qp.queues.send.posted)?;
            self.release_holds(&qp.queues.receive, qp.queues.receive.posted)?;
        }
        let qp = self.tables.qps.at(index)?;
        qp.queues.send.rewind();
        qp.queues.receive.rewind();
        (qp.traps, qp.alternate_port, qp.access, qp.responder_resources) = (0, 0, 0, 0);
        if qp.is_special() {
            // Its failure is past, and news of it would start another rebuild.
            (qp.events, qp.connection_events) = (0, 0);
        }
        Ok(())
    }

    pub(crate) fn create_qp(&mut self, config: &QpConfig) -> Result<Qp> {
        let pd = self.tables.pds.index_of(config.pd().handle())?;
        let send_cq = self.tables.cqs.index_of(config.send_cq().handle())?;
        let receive_cq = self.tables.cqs.index_of(config.receive_cq().handle())?;
        let (qp_type, limits) = (config.qp_type(), self.state.device_limits());
        require(
            matches!(qp_type, QpType::Rc | QpType::Uc | QpType::Ud),
            "a data QP is RC, UC or UD; open_port makes QP0 and QP1",
        )?;
        require(
            config.send_depth().max(config.receive_depth()) <= limits.max_queue_depth(),
            "a queue is deeper than DeviceLimits::max_queue_depth",
        )?;
        require(
            config.max_segments() <= limits.max_segments(),
            "the QP has more segments than DeviceLimits::max_segments",
        )?;
        require(
            config.max_inline() <= limits.max_inline(),
            "the QP has more inline bytes than DeviceLimits::max_inline",
        )?;
        let segments = config.max_segments().max(1) as u32;
        let shape = Shape {
            qp_type,
            sends: config.send_depth().max(1) as u32,
            receives: config.receive_depth().max(1) as u32,
            send_segments: segments,
            receive_segments: segments,
            inline: config.max_inline() as u32,
        };
        let mut qp = QpRecord {
            pd,
            send_cq,
            receive_cq,
            max_segments: segments as u8,
            max_inline: shape.inline as u16,
            ..QpRecord::new(qp_type, shape.queues())
        };
        let len = qp.queues.vector_address(if qp_type == QpType::Ud { shape.sends } else { 0 });
        let index = self.tables.qps.vacancy()?;
        self.add_qp(index, &mut qp, len, Share::of_data(&self.state.profile))?;
        Ok(qp.handle(index))
    }

    pub(crate) fn destroy_qp(&mut self, qp: Qp) -> Result {
        let groups = self.tables.qps.find(qp.handle())?.multicast_groups;
        Users::NONE.with_multicast_groups(groups).require_none(QpRecord::KIND)?;
        self.remove_qp(qp.handle().index())
    }
}
