//! The objects that QPs share, and a work request's way into and out of its slot.

use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::provider::{self, Holds};
use mad_core::verbs::{Notify, Qp, QpConfig, Segment, Srq, WorkCompletion};

use super::storage::{Queues, Soft};
use super::work::{List, Pool, Work, WorkSlot};

pub(super) struct Objects<'a> {
    pub(super) tables: provider::Objects<'a, Soft>,
    pub(super) pool: &'a mut Pool,
    pub(super) work: &'a mut [WorkSlot],
    pub(super) bytes: &'a mut [u8],
}

pub(super) fn wakes(notify: Notify, ended: &WorkSlot) -> bool {
    notify != Notify::Solicited
        || ended.status != CompletionStatus::SUCCESS
        || matches!(ended.work, Work::Received(received) if received.is_solicited)
}

pub(super) fn total_len(segments: &[Segment]) -> u32 {
    segments.iter().fold(0, |len, segment| len.saturating_add(segment.size()))
}

impl Objects<'_> {
    /// Puts a work request in a slot that its queue has reserved, and gives the index.
    pub(super) fn fill(
        &mut self,
        id: WorkId,
        work: Work,
        holds: Holds,
        room: u32,
    ) -> Result<u16, DriverError> {
        let free = self.pool.free.pop(self.work);
        let (index, slot) = free.ok_or(DriverError::Exhausted("the WORK of the HCA's Tables"))?;
        (slot.id, slot.work, slot.holds, slot.room) = (id, work, holds, room);
        Ok(index)
    }

    /// Lets go of a work request that is in no list, and of the unsignaled sends that it retires.
    /// It says how many that makes.
    pub(super) fn free(&mut self, index: u16) -> usize {
        let mut all = match self.work.get(usize::from(index)) {
            Some(WorkSlot { work: Work::Send(send), .. }) => send.earlier,
            _ => List::EMPTY,
        };
        all.push(self.work, index);
        let count = all.len.into();
        while let Some((index, slot)) = all.pop(self.work) {
            self.tables.release(core::mem::take(&mut slot.holds));
            self.pool.free.push(self.work, index);
        }
        count
    }

    /// Ends the work request of a completion that is being polled.
    pub(super) fn retire(
        &mut self,
        index: u16,
        qp: Qp,
        srq: Option<Srq>,
        queues: &mut Queues,
    ) -> Option<WorkCompletion> {
        let WorkSlot { id, status, ref work, .. } = *self.work.get(usize::from(index))?;
        let is_send = matches!(work, Work::Send(_));
        let completion = match work {
            Work::Send(send) if status == CompletionStatus::SUCCESS => {
                let request = &send.request;
                let length = if request.action.fetches() { request.len } else { 0 };
                WorkCompletion::succeeded(id, qp.number(), request.action.kind())
                    .with_length(length)
            }
            Work::Received(received) => WorkCompletion::succeeded(id, qp.number(), received.kind)
                .with_length(received.info.length())
                .with_immediate(received.immediate)
                .with_source((qp.qp_type() == QpType::Ud).then_some(received.info)),
            _ => WorkCompletion::failed(id, qp.number(), status, 0),
        };
        let count = self.free(index);
        let posted = match srq {
            _ if is_send => &mut queues.posted_sends,
            Some(srq) => &mut self.tables.srqs.get(srq).ok()?.device.posted,
            None => &mut queues.posted_receives,
        };
        *posted = posted.saturating_sub(count);
        Some(completion)
    }

    /// Forgets a QP's posted work and unpolled completions. A shared queue gets its receives back.
    pub(super) fn discard_work(
        &mut self,
        qp: Qp,
        config: &QpConfig,
        queues: &Queues,
    ) -> Option<()> {
        let mut own = List::EMPTY;
        for cq in [config.send_cq(), config.receive_cq()] {
            let kept = &mut self.tables.cqs.get(cq).ok()?.device.entries;
            let mut all = kept.take();
            while let Some((index, slot)) = all.pop(self.work) {
                let is_own = u32::from(slot.qp) == qp.handle().index();
                (if is_own { &mut own } else { &mut *kept }).push(self.work, index);
            }
        }
        for list in [&own, &queues.lost, &queues.receives, &queues.unsignaled, &queues.sends] {
            let mut list = *list;
            while let Some((index, slot)) = list.pop(self.work) {
                match (config.srq(), &slot.work) {
                    (Some(srq), Work::Receive | Work::Received(_)) => {
                        slot.work = Work::Receive;
                        self.tables.srqs.get(srq).ok()?.device.waiting.push(self.work, index);
                    }
                    _ => _ = self.free(index),
                }
            }
        }
        Some(())
    }
}
