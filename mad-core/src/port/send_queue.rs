//! The sends of one queue pair, in one list: first those that the hardware has or has flushed, and
//! then those that wait their turn.

use super::counters::Counts;
use super::io::Work;
use super::slot::{Phase, Progress, QUEUE, Slot, Slots};
use super::{Counter, SHORTCUTS};
use crate::driver::{Driver, DriverError, MadQp, SendRequest};
use crate::slots::{List, NIL};

/// The most sends given to the driver in one call; what a small stack frame holds.
const BATCH: usize = 16;

pub(super) struct SendQueue {
    list: List<QUEUE>,
    /// The first that is not posted.
    next: u32,
    /// How many more the hardware takes.
    room: u32,
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn request(index: u32, slot: &Slot) -> SendRequest<'_> {
    let id = Work::Send { slot: index, posting: slot.posting }.id();
    let exit_port = Some(slot.packet.arrival_port).filter(|&port| port != 0);
    SendRequest::new(id, slot.mad(), slot.peer()).with_exit_port(exit_port)
}

/// Why the driver took no send.
#[derive(Clone, Copy)]
pub(super) enum NotPosted {
    Busy,
    Refused,
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn offer(
    driver: &mut dyn Driver,
    qp: MadQp,
    batch: &[SendRequest<'_>],
    last_error: &mut Option<DriverError>,
) -> Result<usize, NotPosted> {
    match &driver.post_send(qp, batch) {
        Ok(0) | Err(DriverError::Again) => Err(NotPosted::Busy),
        Ok(taken) => Ok(batch.len().min(*taken)),
        Err(error) => {
            *last_error = Some(*error);
            Err(NotPosted::Refused)
        }
    }
}

impl SendQueue {
    pub(super) const EMPTY: Self = Self { list: List::EMPTY, next: NIL, room: 0 };

    /// For a queue in which nothing is posted.
    pub(super) fn set_depth(&mut self, depth: usize) {
        self.room = depth as u32;
    }

    /// The send that is to be posted next.
    #[inline]
    pub(super) fn next(&self) -> Option<u32> {
        (self.next != NIL).then_some(self.next)
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.room != 0
    }

    /// A send that the hardware has, or has flushed.
    pub(super) fn any_transmitted(&self, slots: &mut Slots) -> Option<u32> {
        self.list
            .first()
            .filter(|&first| slots.get(first).is_some_and(|it| it.phase != Phase::Queued))
    }

    #[inline]
    pub(super) fn push(&mut self, slots: &mut Slots, index: u32) -> Option<()> {
        slots.get(index)?.phase = Phase::Queued.into();
        self.list.push_back(slots, index);
        if self.next == NIL {
            self.next = index;
        }
        Some(())
    }

    #[inline]
    fn skip_posted(&mut self, slots: &mut Slots, mut from: u32) {
        while let Some(slot) = slots.get(from).filter(|slot| slot.phase == Phase::Posted) {
            from = slot.next_in_queue();
        }
        self.next = from;
    }

    /// Notes that the hardware has let go of a posted send.
    #[inline]
    fn release(&mut self, slots: &mut Slots, index: u32) -> Option<()> {
        let slot = slots.get(index).filter(|slot| slot.phase == Phase::Posted)?;
        slot.posting = slot.posting.wrapping_add(1);
        slot.progress.remove(Progress::REPOST);
        self.room = self.room.wrapping_add(1);
        Some(())
    }

    /// Detaches a send that is queued, posted or flushed.
    #[inline]
    pub(super) fn remove(&mut self, slots: &mut Slots, index: u32) -> Option<()> {
        self.release(slots, index);
        let slot = slots.get(index)?;
        slot.phase = Phase::Detached.into();
        let after = slot.next_in_queue();
        self.list.remove(slots, index);
        if self.next == index {
            self.skip_posted(slots, after);
        }
        Some(())
    }

    /// Has a posted send that was flushed go again, ahead of those that are only queued.
    pub(super) fn repost(&mut self, slots: &mut Slots, index: u32) -> Option<()> {
        self.release(slots, index);
        slots.get(index)?.phase = Phase::Flushed.into();
        self.skip_posted(slots, self.list.first()?);
        Some(())
    }

    /// Offers the driver one batch of at most `most`, and says how many it took.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn post(
        &mut self,
        driver: &mut dyn Driver,
        qp: MadQp,
        (slots, counts): (&mut Slots, &mut Counts),
        most: usize,
        last_error: &mut Option<DriverError>,
    ) -> Result<usize, NotPosted> {
        let is_alone = |slot: &&mut Slot| {
            SHORTCUTS && slot.next_in_queue() == NIL && slot.phase == Phase::Queued
        };
        let Some(slot) = slots.get(self.next).filter(is_alone) else {
            return self.post_several(driver, qp, (slots, counts), most, last_error);
        };
        offer(driver, qp, &[request(self.next, slot)], last_error)?;
        slot.phase = Phase::Posted.into();
        slot.progress.insert(Progress::TRANSMITTED);
        (self.next, self.room) = (NIL, self.room.wrapping_sub(1));
        Ok(1)
    }

    #[cfg_attr(target_pointer_width = "64", inline(never))]
    fn post_several(
        &mut self,
        driver: &mut dyn Driver,
        qp: MadQp,
        (slots, counts): (&mut Slots, &mut Counts),
        most: usize,
        last_error: &mut Option<DriverError>,
    ) -> Result<usize, NotPosted> {
        let taken = {
            let (mut batch, mut index) = (heapless::Vec::<_, BATCH>::new(), self.next);
            while let Some(slot) = slots.peek(index)
                && slot.phase != Phase::Posted
                && batch.len() < most.min(self.room as usize)
                && batch.push(request(index, slot)).is_ok()
            {
                index = slot.next_in_queue();
            }
            offer(driver, qp, &batch, last_error)?
        };
        let mut index = self.next;
        for _ in 0..taken {
            let Some(slot) = slots.get(index) else { break };
            if slot.phase == Phase::Flushed {
                counts.bump(Counter::FlushedReposts);
            }
            slot.phase = Phase::Posted.into();
            slot.progress.insert(Progress::TRANSMITTED);
            index = slot.next_in_queue();
        }
        self.skip_posted(slots, index);
        self.room = self.room.wrapping_sub(taken as u32);
        Ok(taken)
    }

    /// All that is still posted stood behind a failed send, so its flush is on the way.
    pub(super) fn expect_flushes(&mut self, slots: &mut Slots) -> Option<()> {
        let mut index = self.list.first()?;
        loop {
            let slot = slots.get(index).filter(|slot| slot.phase != Phase::Queued)?;
            slot.progress.set(Progress::REPOST, slot.phase == Phase::Posted);
            index = slot.next_in_queue();
        }
    }
}
