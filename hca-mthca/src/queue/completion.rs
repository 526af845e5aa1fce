//! A completion queue, which turns CQEs into the ends of work requests.

use mad_core::driver::DriverError;
use mad_core::verbs::Notify;

use super::entry_ring::EntryRing;
use super::events::disarm_cq;
use super::ring::{Purpose, Ring, Slot, WorkQueue};
use crate::Result;
use crate::hca::{Hca, Zone};
use crate::hw::context::CqContext;
use crate::hw::entries::{Arrival, Cqe, ErrorCqe, event};
use crate::hw::{Doorbell, NUMBER_MASK, command, log2_ceil};

/// Commands of the CQ doorbell.
const ADVANCE: u32 = 1;
const ARM: u32 = 2;
const ARM_FOR_SOLICITED: u32 = 3;

pub(crate) const STRAY_CQE: DriverError =
    DriverError::Device("the card completed work that is not posted; restart it");
const OUT_OF_ORDER: DriverError =
    DriverError::Device("the card completed work out of order; restart it");
const IMPOSSIBLE_RECEIVE: DriverError =
    DriverError::Device("the card reported a receive that cannot have happened; restart it");

pub(crate) struct CompletionQueue {
    pub cqn: u32,
    pub ring: EntryRing,
    armed: Option<Notify>,
    /// Its owner has armed it, and is to have the event.
    pub is_awaited: bool,
    /// The CM is to hear of its failed completions.
    pub is_watched: bool,
    has_failed: bool,
}

/// A work request that has ended.
pub(crate) struct Finished {
    pub slot: Slot,
    pub entry: u32,
    /// The ring as it was. Its oldest `retired` entries are now free: this request's, and those of
    /// the unsignaled sends before it.
    pub ring: Ring,
    pub retired: u32,
}

impl CompletionQueue {
    /// Makes the CQ at an index of the card's table, with a power of two of entries.
    pub(crate) fn new(hca: &mut Hca<'_>, zone: &Zone, index: u32, entries: u32) -> Result<Self> {
        let (ring, resources) = (EntryRing::new(hca, zone, entries)?, &hca.setup.resources);
        let cqn = resources.cqs.number(index, hca.memory.next_generation()) & NUMBER_MASK;
        let mut context = CqContext::ZERO;
        context
            .set(CqContext::LOG_ENTRIES, log2_ceil(entries))
            .set(CqContext::UAR, resources.uar)
            .set(CqContext::ERROR_EQ, resources.eq.into())
            .set(CqContext::COMPLETION_EQ, resources.eq.into())
            .set(CqContext::PD, resources.own_pd.into())
            .set(CqContext::KEY, ring.buffer.key())
            .set(CqContext::NUMBER, cqn);
        if let Err(error) = hca.firmware.create_cq(cqn, &mut context) {
            hca.free(ring.buffer);
            return Err(error);
        }
        Ok(Self { cqn, ring, armed: None, is_awaited: false, is_watched: false, has_failed: false })
    }

    pub(crate) fn destroy(self, hca: &mut Hca<'_>) {
        hca.firmware.reclaim(command::HW2SW_CQ.on(self.cqn));
        hca.free(self.ring.buffer);
    }

    /// Takes note of a completion event or a CQ error.
    pub(crate) fn on_event(&mut self, hca: &mut Hca<'_>, kind: u8) {
        if kind == event::COMPLETION {
            self.armed = None;
            disarm_cq(hca, self.cqn);
        } else {
            self.has_failed = true;
        }
    }

    /// The oldest CQE. A failure of the queue is an error once it is empty.
    #[inline]
    pub(crate) fn peek(&self, hca: &mut Hca<'_>) -> Result<Option<Cqe>> {
        match self.ring.peek(hca, 0) {
            None if self.has_failed => {
                Err(DriverError::Device("the completion queue overran or could not be written"))
            }
            entry => Ok(entry.map(Cqe)),
        }
    }

    /// The unread CQE that has this many before it.
    pub(crate) fn unread(&self, hca: &mut Hca<'_>, position: u32) -> Option<Cqe> {
        (position < self.ring.mask).then(|| self.ring.peek(hca, position))?.map(Cqe)
    }

    /// Ends the work request that the oldest CQE names, which is of this queue.
    pub(crate) fn take(
        &mut self,
        hca: &mut Hca<'_>,
        WorkQueue { ring, slots, .. }: WorkQueue<'_>,
        cqe: &Cqe,
    ) -> Result<Finished> {
        let position = ring.position_of(cqe.wqe_address()).ok_or(STRAY_CQE)?;
        let is_silent = |at: usize| slots.get(at).is_some_and(|s| s.purpose == Purpose::Unsignaled);
        if !ring.oldest(position).all(is_silent) {
            return Err(OUT_OF_ORDER);
        }
        let entry = ring.after(ring.oldest, position);
        let slot = *slots.get(entry as usize).ok_or(STRAY_CQE)?;
        check_receive(cqe, &slot)?;
        let finished = Finished { slot, entry, ring: *ring, retired: position.wrapping_add(1) };
        ring.retire(finished.retired);
        match cqe.error().and_then(|error| flush_of_next(error, ring, slots)) {
            Some(flush) => self.ring.overwrite(hca, 0, &flush.0),
            None => self.ring.release(hca),
        }
        Ok(finished)
    }

    /// Ends a shared queue's receive, for which the oldest CQE stands alone.
    pub(crate) fn take_shared(&mut self, hca: &mut Hca<'_>, slot: &Slot, cqe: &Cqe) -> Result {
        check_receive(cqe, slot).map(|()| self.ring.release(hca))
    }

    fn ring_doorbell(&self, hca: &mut Hca<'_>, command: u32, parameter: u32) {
        hca.bus().ring(Doorbell::Cq, [command << 24 | self.cqn, parameter]);
    }

    /// Tells the card of the entries that have been released, if they are more than `slack`.
    pub(crate) fn report(&mut self, hca: &mut Hca<'_>, slack: u32) {
        if self.ring.unreported > slack {
            let count = core::mem::take(&mut self.ring.unreported);
            self.ring_doorbell(hca, ADVANCE, count.wrapping_sub(1));
        }
    }

    pub(crate) fn arm(&mut self, hca: &mut Hca<'_>, notify: Notify) {
        if self.armed != Some(notify) && self.armed != Some(Notify::Any) {
            self.armed = Some(notify);
            // The card would fire at once for entries that it takes for unread.
            self.report(hca, 0);
            let command = if notify == Notify::Solicited { ARM_FOR_SOLICITED } else { ARM };
            self.ring_doorbell(hca, command, u32::MAX);
        }
    }

    /// A QP that runs out of retries raises no event of its own, but its CQE counts as solicited.
    pub(crate) fn watch(&mut self, hca: &mut Hca<'_>) {
        if self.is_watched {
            self.arm(hca, Notify::Solicited);
        }
    }

    /// Removes the CQEs of a QP that is in RESET. The others move towards the producer, whose
    /// place is the card's alone.
    pub(crate) fn clean(
        &mut self,
        hca: &mut Hca<'_>,
        qpn: u32,
        on_removal: &mut dyn FnMut(&mut Hca<'_>, &Cqe),
    ) {
        if hca.bus().ensure_running().is_err() {
            return;
        }
        let ring = &mut self.ring;
        let in_use = (0..ring.mask).find(|&at| ring.peek(hca, at).is_none()).unwrap_or(ring.mask);
        let mut removed = 0u32;
        for position in (0..in_use).rev() {
            let Some(cqe) = ring.peek(hca, position).map(Cqe) else { continue };
            if cqe.qpn() == qpn {
                on_removal(hca, &cqe);
                removed = removed.wrapping_add(1);
            } else if removed != 0 {
                ring.overwrite(hca, position.wrapping_add(removed), &cqe.0);
            }
        }
        (0..removed).for_each(|_| ring.release(hca));
        self.report(hca, 0);
        self.watch(hca);
    }
}

fn check_receive(cqe: &Cqe, slot: &Slot) -> Result {
    let is_possible = cqe.is_send()
        || cqe.error().is_some()
        || cqe.arrival().is_some_and(|arrival| {
            arrival == Arrival::WriteWithImmediate || cqe.get(Cqe::BYTE_COUNT) <= slot.len
        });
    if is_possible { Ok(()) } else { Err(IMPOSSIBLE_RECEIVE) }
}

/// An error CQE also stands for the rest of its chain, and for as many later doorbells as it
/// counts. This is the CQE for the next of those WQEs, the oldest that is still posted.
fn flush_of_next(mut error: ErrorCqe, ring: &Ring, slots: &[Slot]) -> Option<ErrorCqe> {
    let next = slots.get(ring.oldest as usize).filter(|_| ring.posted != 0)?;
    let doorbells = error.get(ErrorCqe::DOORBELLS).checked_sub(next.has_own_doorbell.into())?;
    error
        .set(ErrorCqe::SYNDROME, ErrorCqe::FLUSHED)
        .set(ErrorCqe::DOORBELLS, doorbells)
        .set(ErrorCqe::WQE, ring.address(ring.oldest) | u32::from(next.size));
    Some(error)
}
