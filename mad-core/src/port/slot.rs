//! The slots that hold each MAD under way.

use bitflags::bitflags;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::directed::Hop;
use crate::driver::{CompletionStatus, Incoming, Interface};
use crate::slots::{Link, Linked, Links, NIL};
use crate::stored::Stored;
use crate::wire::{Lid, Mad, RmppStatus};
use crate::{Address, SendFailure};

/// The chain of the one list that a slot's phase names.
pub(super) const QUEUE: usize = 0;
/// The chain of an agent's events.
pub(super) const EVENT: usize = 1;

stored_enum! {
    pub(super) enum Phase {
        #[default]
        Free,
        /// A request that waits for its agent.
        Received,
        /// The same for a segment of a long request that was refused.
        Refused,
        /// An incoming RMPP transfer.
        Reassembling,
        /// The same once it is finished.
        Remembered,
        /// A send that is in no queue and has no timer, on its way to another phase.
        Detached,
        /// In the agent's backlog, held back by its limit on open requests.
        Backlog,
        /// In the list of SMPs to this node.
        Local,
        /// In its QP's list of sends to post.
        Queued,
        /// The hardware has it.
        Posted,
        /// Flushed by another send's error, and to be posted again.
        Flushed,
        /// Its timer runs.
        Waiting,
        /// Its response is coming as an RMPP transfer, whose timer runs instead.
        Suspended,
        /// Ended; its agent has yet to hear.
        Done,
    }

    /// The variants of a send's result, whose fields lie beside it.
    enum Outcome {
        #[default]
        Ok,
        TimedOut,
        Cancelled,
        Hardware,
        Refused,
        Flushed,
        QpLost,
        Aborted,
        ResponseTooLong,
        ResponseNeedsRmpp,
    }
}

record! {
    /// An agent's send, a MAD of the port's own, or something received.
    pub(super) struct Slot {
        // What is used most comes first, where the instructions that reach it are shortest.
        pub phase: Stored<Phase>,
        pub flags: SendFlags,
        pub progress: Progress,
        outcome: Stored<Outcome>,
        /// `NIL` for the port's own.
        pub agent: u32,
        links: [Links; 2],
        /// In a bucket of the TID index, or in the free list.
        pub next: Link,
        pub timer_position: Link,
        /// Changes when the slot is freed, which makes its id stale.
        pub generation: u32,
        /// Changes when the slot leaves the hardware, which makes its work id stale.
        pub posting: u32,
        pub retries_allowed: u32,
        pub retries_used: u32,
        pub context: u64,
        /// In nanoseconds; 0 if nothing is awaited.
        pub timeout: u64,
        /// While it is waiting.
        pub deadline: u64,
        vendor_code: u32,
        /// For a send: its MAD, its destination, and the exit port of a directed SMP or 0. A response
        /// replaces these, since its request will not be sent again.
        pub packet: Incoming,
        status: u8,
    }

    /// What kind of send it is.
    pub(super) struct SendFlags(u8);

    /// What has happened to it.
    pub(super) struct Progress(u8);
}

bitflags! {
    impl SendFlags: u8 {
        const SMI = 1;
        /// It is for this node, and never reaches the hardware.
        const LOCAL = 1 << 1;
        /// It counts against its agent's limit on open requests.
        const LIMITED = 1 << 2;
        const RETRY_ON_ERROR = 1 << 3;
        const AWAITS_RESPONSE = 1 << 4;
        /// RMPP is sending its segments.
        const SEGMENTED = 1 << 5;
        /// RMPP has delivered all of them, so it is not to be sent again.
        const ACKNOWLEDGED = 1 << 6;
        /// RMPP is receiving its response.
        const SUSPENDED = 1 << 7;
    }

    impl Progress: u8 {
        /// It is in the TID index.
        const INDEXED = 1;
        /// It holds one of its agent's open requests.
        const COUNTED = 1 << 1;
        /// It has been posted at least once, so a response is possible.
        const TRANSMITTED = 1 << 2;
        /// It stood behind a failed send, so it is posted again when its flush comes.
        const REPOST = 1 << 3;
        /// Its result is decided. Only the hardware can still be holding it.
        const SETTLED = 1 << 4;
        /// It holds a response that its agent has not taken.
        const HAS_RESPONSE = 1 << 5;
        /// What it has received is the first segment of a long message.
        const HAS_MESSAGE = 1 << 6;
    }
}

impl Slot {
    #[inline]
    pub(super) fn mad(&self) -> &Mad {
        &self.packet.mad
    }

    /// The destination of a send, or the source of what was received.
    #[inline]
    pub(super) fn peer(&self) -> &Address {
        &self.packet.source
    }

    #[inline]
    pub(super) fn interface(&self) -> Interface {
        if self.flags.contains(SendFlags::SMI) { Interface::Smi } else { Interface::Gsi }
    }

    #[inline]
    pub(super) fn next_in_queue(&self) -> u32 {
        self.links[QUEUE].next
    }

    /// Whether it is an agent's send whose result is still open.
    pub(super) fn is_unsettled(&self) -> bool {
        use Phase::{Backlog, Flushed, Local, Posted, Queued, Suspended, Waiting};
        matches!(
            self.phase.get(),
            Backlog | Local | Queued | Posted | Flushed | Waiting | Suspended
        ) && !self.progress.contains(Progress::SETTLED)
            && self.agent != NIL
    }

    /// Makes it a send that has not been tried.
    #[inline]
    pub(super) fn load(&mut self, mad: &Mad, to: &Address) {
        (self.packet.source, self.packet.arrival_port, self.retries_used) = (*to, 0, 0);
        self.packet.mad = *mad;
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn take_response(&mut self, response: &Incoming) {
        self.progress.insert(Progress::HAS_RESPONSE);
        (self.packet.source, self.packet.arrival_port) = (response.source, response.arrival_port);
        self.packet.mad = response.mad;
    }

    /// Has a directed SMP's next hop override its address.
    pub(super) fn aim(&mut self, hop: Option<Hop>) {
        match hop {
            Some(Hop::Local) => self.flags.insert(SendFlags::LOCAL),
            Some(Hop::Out(port)) => {
                self.packet.source.set_lid(Lid::PERMISSIVE);
                self.packet.arrival_port = port;
            }
            Some(Hop::ToLid(lid)) => self.packet.source.set_lid(lid),
            None => {}
        }
    }

    #[cold]
    pub(super) fn set_failure(&mut self, failure: SendFailure) {
        self.outcome = Stored::from(match failure {
            SendFailure::TimedOut => Outcome::TimedOut,
            SendFailure::Cancelled => Outcome::Cancelled,
            SendFailure::Refused => Outcome::Refused,
            SendFailure::Flushed => Outcome::Flushed,
            SendFailure::QpLost => Outcome::QpLost,
            SendFailure::ResponseTooLong => Outcome::ResponseTooLong,
            SendFailure::ResponseNeedsRmpp => Outcome::ResponseNeedsRmpp,
            SendFailure::Aborted(status) => {
                self.status = status.get();
                Outcome::Aborted
            }
            SendFailure::Hardware { status, vendor_code } => {
                (self.status, self.vendor_code) = (status.get(), vendor_code);
                Outcome::Hardware
            }
        });
    }

    #[inline]
    pub(super) fn result(&self) -> Result<(), SendFailure> {
        if self.outcome == Outcome::Ok {
            return Ok(());
        }
        Err(match self.outcome.get() {
            Outcome::Ok | Outcome::TimedOut => SendFailure::TimedOut,
            Outcome::Cancelled => SendFailure::Cancelled,
            Outcome::Refused => SendFailure::Refused,
            Outcome::Flushed => SendFailure::Flushed,
            Outcome::QpLost => SendFailure::QpLost,
            Outcome::ResponseTooLong => SendFailure::ResponseTooLong,
            Outcome::ResponseNeedsRmpp => SendFailure::ResponseNeedsRmpp,
            Outcome::Aborted => SendFailure::Aborted(RmppStatus::new(self.status)),
            Outcome::Hardware => SendFailure::Hardware {
                status: CompletionStatus::new(self.status),
                vendor_code: self.vendor_code,
            },
        })
    }
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C, packed)]
pub(super) struct Slots {
    /// Those of agents' sends, each until its `SendDone` is taken. It lies first.
    pub sends: u32,
    free: Link,
    /// Slots from here on have never been used, and hold whatever the storage did.
    touched: u32,
    first_generation: u32,
    /// Those of the port's own MADs.
    pub replies: u32,
    table: [Slot],
}

impl Slots {
    pub(super) const HEADER_LEN: usize = 20;

    pub(super) fn format(&mut self, first_generation: u32) {
        (self.free, self.first_generation) = (Link::NONE, first_generation);
        (self.touched, self.sends, self.replies) = (0, 0, 0);
    }

    pub(super) fn touched(&self) -> u32 {
        self.touched
    }

    /// The bytes that mean something.
    pub(super) fn used_bytes(&self) -> &[u8] {
        let len = size_of::<Slot>().wrapping_mul(self.touched as usize);
        self.as_bytes().get(..len.wrapping_add(Self::HEADER_LEN)).unwrap_or_default()
    }

    #[inline]
    pub(super) fn get(&mut self, index: u32) -> Option<&mut Slot> {
        self.table.get_mut(index as usize)
    }

    #[inline]
    pub(super) fn peek(&self, index: u32) -> Option<&Slot> {
        self.table.get(index as usize)
    }

    /// For an index that comes from outside.
    #[inline]
    pub(super) fn get_used(&mut self, index: u32) -> Option<&mut Slot> {
        let touched = self.touched;
        self.get(index).filter(|_| index < touched)
    }

    /// A slot that is in no list and has no timer. Each taker keeps to its own limit, and the
    /// limits add up to the table.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn take(&mut self) -> Option<(u32, &mut Slot)> {
        if self.free.index == NIL {
            self.touch_another()?;
        }
        let index = self.free.index;
        let slot = self.table.get_mut(index as usize)?;
        self.free = slot.next;
        (slot.phase, slot.outcome) = (Phase::Detached.into(), Outcome::Ok.into());
        (slot.flags, slot.progress) = (SendFlags::empty(), Progress::empty());
        Some((index, slot))
    }

    #[cold]
    fn touch_another(&mut self) -> Option<()> {
        let slot = self.table.get_mut(self.touched as usize)?;
        slot.zero();
        (slot.generation, slot.next, slot.timer_position) =
            (self.first_generation, Link::NONE, Link::NONE);
        self.free = Link { index: self.touched };
        self.touched = self.touched.wrapping_add(1);
        Some(())
    }

    /// What the slot holds stays readable until it is taken again.
    #[inline]
    pub(super) fn free(&mut self, index: u32) -> Option<&Slot> {
        let slot = self.table.get_mut(index as usize)?;
        slot.generation = slot.generation.wrapping_add(1);
        slot.phase = Phase::Free.into();
        slot.next = core::mem::replace(&mut self.free, Link { index });
        Some(slot)
    }
}

impl Linked for Slots {
    #[inline]
    fn links(&mut self, index: u32, chain: usize) -> Option<&mut Links> {
        self.get(index)?.links.get_mut(chain)
    }
}
