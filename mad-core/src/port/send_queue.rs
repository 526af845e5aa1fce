//! The sends of one queue pair: those that wait to be posted, and those that the hardware has.

use super::Counter;
use super::io::{Io, Work};
use super::slot::{Phase, Progress, QUEUE, Slots};
use crate::driver::{DriverError, MadQp, SendRequest};
use crate::slots::List;

/// The most sends given to the driver in one call; what a small stack frame holds.
const BATCH: usize = 16;

pub(super) struct SendQueue {
    queued: List<QUEUE>,
    /// These go back before any that is only queued.
    flushed: List<QUEUE>,
    posted: List<QUEUE>,
    /// How many more the hardware takes.
    room: u32,
}

impl SendQueue {
    pub(super) const EMPTY: Self =
        Self { queued: List::EMPTY, flushed: List::EMPTY, posted: List::EMPTY, room: 0 };

    /// For a queue in which nothing is posted.
    pub(super) fn set_depth(&mut self, depth: usize) {
        self.room = depth as u32;
    }

    /// The send that is to be posted next.
    #[inline]
    pub(super) fn next(&self) -> Option<u32> {
        self.flushed.first().or(self.queued.first())
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.room != 0
    }

    /// A send that the hardware has, or has flushed.
    pub(super) fn any_transmitted(&self) -> Option<u32> {
        self.flushed.first().or(self.posted.first())
    }

    /// Adds a send as queued or as flushed.
    #[inline]
    pub(super) fn push(&mut self, slots: &mut Slots, index: u32, phase: Phase) -> Option<()> {
        slots.get(index)?.phase = phase.into();
        let list = if phase == Phase::Flushed { &mut self.flushed } else { &mut self.queued };
        list.push_back(slots, index);
        Some(())
    }

    /// Takes a send out of the list that its phase names.
    #[inline]
    pub(super) fn remove(&mut self, slots: &mut Slots, index: u32) -> Option<()> {
        let slot = slots.get(index)?;
        let list = if slot.phase == Phase::Posted {
            slot.posting = slot.posting.wrapping_add(1);
            slot.progress.remove(Progress::REPOST);
            self.room = self.room.wrapping_add(1);
            &mut self.posted
        } else if slot.phase == Phase::Flushed {
            &mut self.flushed
        } else {
            &mut self.queued
        };
        list.remove(slots, index);
        Some(())
    }

    /// Offers the driver one batch of at most `most`, and says how many it took.
    #[inline]
    pub(super) fn post(
        &mut self,
        io: &mut Io<'_>,
        qp: MadQp,
        slots: &mut Slots,
        most: usize,
    ) -> Result<usize, DriverError> {
        let is_repost = !self.flushed.is_empty();
        let list = if is_repost { &mut self.flushed } else { &mut self.queued };
        let taken = {
            let most = most.min(self.room as usize).min(BATCH);
            let mut batch = heapless::Vec::<SendRequest<'_>, BATCH>::new();
            for (index, slot) in slots.iter(list).take(most) {
                let id = Work::Send { slot: index, posting: slot.posting }.id();
                let exit_port = Some(slot.packet.arrival_port).filter(|&port| port != 0);
                let request = SendRequest::new(id, slot.mad(), slot.peer());
                let _ = batch.push(request.with_exit_port(exit_port));
            }
            io.driver.post_send(qp, &batch)?.min(batch.len())
        };
        for _ in 0..taken {
            let Some((index, slot)) = list.first().and_then(|at| Some((at, slots.get(at)?))) else {
                break;
            };
            slot.phase = Phase::Posted.into();
            slot.progress.insert(Progress::TRANSMITTED);
            list.remove(slots, index);
            self.posted.push_back(slots, index);
            if is_repost {
                io.counts.bump(Counter::FlushedReposts);
            }
        }
        self.room = self.room.wrapping_sub(taken as u32);
        Ok(taken)
    }

    /// All that is still posted stood behind a failed send, so its flush is on the way.
    pub(super) fn expect_flushes(&mut self, slots: &mut Slots) -> Option<()> {
        let mut index = self.posted.first()?;
        loop {
            slots.get(index)?.progress.insert(Progress::REPOST);
            index = self.posted.after(slots, index)?;
        }
    }
}
