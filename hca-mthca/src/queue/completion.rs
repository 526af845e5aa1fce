//! Turns CQEs into the ends of work requests.

use mad_core::driver::{DriverError, ReceiveInfo, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::{Notify, WorkCompletion, WorkKind};
use mad_core::wire::Qpn;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{EntryRing, Ring, Slot, WorkQueues};
use crate::Result;
use crate::bus::Bus;
use crate::hw::Doorbell;
use crate::hw::entries::{Arrival, Cqe, ErrorCqe};
use crate::hw::qp_context::QpFacts;
use crate::hw::wqe::{SIZE_MASK, opcode};
use crate::table::Table;

/// Commands of the CQ doorbell.
const ADVANCE: u8 = 1;
const ARM: u8 = 2;
const ARM_FOR_SOLICITED: u8 = 3;

const NOT_POSTED: DriverError =
    DriverError::Device("the card completed work that is not posted; restart it");
const OUT_OF_ORDER: DriverError =
    DriverError::Device("the card completed work out of order; restart it");
const IMPOSSIBLE_RECEIVE: DriverError =
    DriverError::Device("the card reported a receive that cannot have happened; restart it");

pub(crate) fn arm_command(notify: Notify) -> u8 {
    if notify == Notify::Solicited { ARM_FOR_SOLICITED } else { ARM }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(crate) struct CompletionQueue {
    pub cqn: u32,
    pub ring: EntryRing,
    /// The entries that have been released but that the card still counts as in use.
    pub unreported: u32,
}

/// A work request that has ended.
pub(crate) struct Finished {
    pub cqe: Cqe,
    pub slot: Slot,
    pub entry: u32,
    /// The ring as it was. Its oldest `retired` entries are now free: this request's, and those of
    /// the unsignaled sends before it.
    pub ring: Ring,
    pub retired: u32,
}

impl CompletionQueue {
    #[inline]
    pub(crate) fn peek(&self, bus: &mut Bus<'_>) -> Option<Cqe> {
        self.ring.peek(bus, 0).map(Cqe)
    }

    /// Ends the work request that the oldest CQE names, which belongs to these queues.
    pub(crate) fn take(
        &mut self,
        (bus, slots, queues): (&mut Bus<'_>, &Table<'_, Slot>, &mut WorkQueues),
        cqe: Cqe,
    ) -> Result<Finished> {
        let ring = if cqe.is_send() { &mut queues.send } else { &mut queues.receive };
        let position = ring.position_of(cqe.get(Cqe::WQE) & !SIZE_MASK).ok_or(NOT_POSTED)?;
        for earlier in 0..position {
            if slots.get(ring.slot(ring.after(ring.oldest, earlier)))?.is(Slot::SIGNALED) {
                return Err(OUT_OF_ORDER);
            }
        }
        let entry = ring.after(ring.oldest, position);
        let slot = *slots.get(ring.slot(entry))?;
        if !cqe.is_send() && cqe.error().is_none() {
            let arrival = cqe.arrival().ok_or(IMPOSSIBLE_RECEIVE)?;
            if arrival != Arrival::WriteWithImmediate && cqe.get(Cqe::BYTE_COUNT) > slot.len {
                return Err(IMPOSSIBLE_RECEIVE);
            }
        }
        let finished =
            Finished { cqe, slot, entry, ring: *ring, retired: position.wrapping_add(1) };
        ring.retire(finished.retired);

        let next = slots.get(ring.slot(ring.oldest))?;
        match cqe.error().and_then(|error| flush_of_next(error, ring, next)) {
            Some(flush) => self.ring.overwrite(bus, 0, &flush.0),
            None => self.release(bus),
        }
        Ok(finished)
    }

    fn release(&mut self, bus: &mut Bus<'_>) {
        self.ring.release(bus);
        self.unreported = self.unreported.wrapping_add(1);
    }

    fn ring_doorbell(&self, bus: &mut Bus<'_>, command: u8, parameter: u32) {
        bus.ring(Doorbell::Cq, [u32::from(command) << 24 | self.cqn, parameter]);
    }

    /// Tells the card of the entries that have been released, if there are any.
    pub(crate) fn report(&mut self, bus: &mut Bus<'_>) {
        if let Some(all_but_one) = self.unreported.checked_sub(1) {
            self.ring_doorbell(bus, ADVANCE, all_but_one);
            self.unreported = 0;
        }
    }

    pub(crate) fn arm(&mut self, bus: &mut Bus<'_>, notify: Notify) {
        // The card would fire at once for entries that it takes for unread.
        self.report(bus);
        self.ring_doorbell(bus, arm_command(notify), u32::MAX);
    }

    /// Removes the CQEs of a QP that is in RESET. The others move towards the producer, whose
    /// place is the card's alone.
    pub(crate) fn clean(&mut self, bus: &mut Bus<'_>, qpn: u32) {
        let ring = self.ring;
        let in_use = (0..ring.mask).find(|&at| ring.peek(bus, at).is_none()).unwrap_or(ring.mask);
        let mut removed = 0u32;
        for position in (0..in_use).rev() {
            let Some(entry) = ring.peek(bus, position) else { continue };
            if Cqe(entry).qpn() == qpn {
                removed = removed.wrapping_add(1);
            } else if removed != 0 {
                ring.overwrite(bus, position.wrapping_add(removed), &entry);
            }
        }
        (0..removed).for_each(|_| self.release(bus));
        self.report(bus);
    }
}

/// An error CQE also stands for the rest of its chain, and for as many later doorbells as it
/// counts. This is the CQE for the next of those WQEs, the oldest that is still posted.
fn flush_of_next(mut error: ErrorCqe, ring: &Ring, next: &Slot) -> Option<ErrorCqe> {
    if ring.posted == 0 {
        return None;
    }
    let doorbells =
        error.get(ErrorCqe::DOORBELLS).checked_sub(next.is(Slot::OWN_DOORBELL).into())?;
    error
        .set(ErrorCqe::SYNDROME, ErrorCqe::FLUSHED)
        .set(ErrorCqe::DOORBELLS, doorbells)
        .set(ErrorCqe::WQE, ring.address(ring.oldest) | u32::from(next.size));
    Some(error)
}

impl Finished {
    pub(crate) fn id(&self) -> WorkId {
        WorkId::new(self.slot.id)
    }

    /// Who sent the datagram that a receive took.
    pub(crate) fn sender(&self, qp: &QpFacts) -> ReceiveInfo {
        // QP1 accepts every partition, and reports the match where an immediate would be.
        self.cqe.sender().with_pkey_index(match qp.qp_type {
            QpType::Gsi => (self.cqe.get(Cqe::IMMEDIATE) >> 16) as u16,
            _ => qp.pkey_index,
        })
    }

    pub(crate) fn work_completion(&self, qp: &QpFacts) -> WorkCompletion {
        let (id, qpn) = (self.id(), Qpn::new(qp.qpn));
        if let Some(error) = self.cqe.error() {
            let vendor_code = error.get(ErrorCqe::VENDOR_CODE).into();
            return WorkCompletion::failed(id, qpn, error.status(), vendor_code);
        }
        let count = self.cqe.get(Cqe::BYTE_COUNT);
        if self.cqe.is_send() {
            let (kind, length) = match self.slot.opcode {
                opcode::READ => (WorkKind::Read, count.min(self.slot.len)),
                opcode::COMPARE_SWAP => (WorkKind::CompareSwap, self.slot.len),
                opcode::FETCH_ADD => (WorkKind::FetchAdd, self.slot.len),
                other if other & !opcode::WITH_IMMEDIATE == opcode::WRITE => (WorkKind::Write, 0),
                _ => (WorkKind::Send, 0),
            };
            return WorkCompletion::succeeded(id, qpn, kind).with_length(length);
        }
        let immediate = Some(self.cqe.get(Cqe::IMMEDIATE));
        let (kind, immediate) = match self.cqe.arrival() {
            Some(Arrival::WriteWithImmediate) => (WorkKind::ReceiveWrite, immediate),
            Some(Arrival::SendWithImmediate) => (WorkKind::Receive, immediate),
            _ => (WorkKind::Receive, None),
        };
        let is_connected = matches!(qp.qp_type, QpType::Rc | QpType::Uc);
        WorkCompletion::succeeded(id, qpn, kind)
            .with_length(count)
            .with_immediate(immediate)
            .with_source((!is_connected).then(|| self.sender(qp)))
    }
}
