//! The records that the arena holds. They are packed, so the arena needs no alignment.

use bitflags::bitflags;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::list::{EVENT, Links, List, OWNER, QUEUE};
use super::rmpp::blocks::Chain;
use crate::address::StoredAddress;
use crate::driver::Interface;
use crate::wire::field::Span;
use crate::wire::{Class, Mad, Method};

/// The index that names no record.
pub(super) const NIL: u32 = u32::MAX;

const TID: Span = Span { offset: 64, width: 64 };

macro_rules! record {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, zerocopy::Unaligned)]
        #[repr(C, packed)]
        $item
    )*};
}
pub(super) use record;

record! {
    /// One MAD on its way through the port: an agent's send, a reply of the port's own, or a
    /// received request that waits for its agent.
    pub(super) struct Slot {
        /// The MAD to send. A matching response replaces it, since it will not be sent again.
        pub mad: [u8; Mad::LEN],
        /// The destination, or the source of what was received.
        pub address: StoredAddress,
        pub context: u64,
        /// In nanoseconds; 0 if nothing is awaited.
        pub timeout: u64,
        /// Changes when the slot is freed, which makes its handle stale.
        pub generation: u32,
        /// Changes when the slot leaves the hardware, which makes its work id stale.
        pub posting: u32,
        /// `NIL` for the port's own.
        pub agent: u32,
        /// In the one list that the phase names.
        pub queue: Links,
        /// In the agent's list of sends that have not ended.
        pub owner: Links,
        /// In the agent's list of events.
        pub event: Links,
        /// In a hash bucket, or in the free list.
        pub next: u32,
        /// The place in the timer heap, while waiting.
        pub timer: u32,
        pub vendor_code: u32,
        pub retries_allowed: u32,
        pub retries_used: u32,
        /// The exit of a directed SMP (0 for none), or the arrival of what was received.
        pub port: u8,
        pub phase: Phase,
        pub traits: Traits,
        pub progress: Progress,
        pub outcome: u8,
        pub status: u8,
    }

    pub(super) struct Agent {
        /// The method bit mask.
        pub methods: [u8; 16],
        pub dropped: u64,
        pub generation: u32,
        /// The upper half of its TIDs.
        pub id: u32,
        pub next_tid: u32,
        pub oui: u32,
        pub receive_quota: u32,
        pub receives_queued: u32,
        pub open_limit: u32,
        pub open_requests: u32,
        /// In the list of agents that take MADs other than the responses to their requests.
        pub next_server: u32,
        /// The blocks of its received messages, whole or not, and the most that it may have.
        pub blocks_held: u32,
        pub block_limit: u32,
        /// The message of its last event, and that loan's number; 0 for none.
        pub lent: Chain,
        pub loan: u32,
        pub backlog: List<QUEUE>,
        pub sends: List<OWNER>,
        pub events: List<EVENT>,
        pub life: Life,
        pub rmpp: RmppMode,
        pub on_smi: u8,
        pub class: u8,
        pub class_version: u8,
        pub port_events: u8,
        pub qp_events: u8,
    }

    pub(super) struct Timer {
        pub deadline: u64,
        pub slot: u32,
    }

    pub(super) struct Bucket {
        pub first: u32,
    }

    #[derive(PartialEq, Eq)]
    pub(super) struct Phase(u8);

    #[derive(PartialEq, Eq)]
    pub(super) struct Life(u8);

    /// Who runs RMPP for an agent.
    #[derive(Debug, PartialEq, Eq)]
    pub(super) struct RmppMode(u8);

    /// What is fixed when a send is accepted.
    pub(super) struct Traits(u8);

    /// What has happened to a send since.
    pub(super) struct Progress(u8);
}

impl Phase {
    pub(super) const FREE: Self = Self(0);
    /// A received request.
    pub(super) const RECEIVED: Self = Self(1);
    /// In the agent's backlog, held back by its limit on open requests.
    pub(super) const BACKLOG: Self = Self(2);
    /// In the QP's overflow list.
    pub(super) const QUEUED: Self = Self(3);
    /// In the port's list of SMPs to its own node.
    pub(super) const LOCAL: Self = Self(4);
    /// In the QP's posted list: the hardware has it.
    pub(super) const POSTED: Self = Self(5);
    /// In the QP's repost list: flushed by another send's error.
    pub(super) const FLUSHED: Self = Self(6);
    /// In the timer heap.
    pub(super) const WAITING: Self = Self(7);
    /// Ended; its agent has yet to hear.
    pub(super) const DONE: Self = Self(8);
    /// An incoming RMPP transfer, in the port's list of those and in the timer heap.
    pub(super) const REASSEMBLING: Self = Self(9);
    /// The same once it is finished.
    pub(super) const REMEMBERED: Self = Self(10);
}

impl RmppMode {
    pub(super) const NONE: Self = Self(0);
    pub(super) const BY_PORT: Self = Self(1);
    pub(super) const BY_AGENT: Self = Self(2);
}

impl Life {
    pub(super) const FREE: Self = Self(0);
    pub(super) const OPEN: Self = Self(1);
    /// Unregistered, with events still to be taken.
    pub(super) const CLOSING: Self = Self(2);
}

bitflags! {
    impl Traits: u8 {
        const ON_SMI = 1;
        /// It is for this node, and never reaches the hardware.
        const LOCAL = 1 << 1;
        /// It counts against its agent's limit on open requests.
        const LIMITED = 1 << 2;
        const RETRY_ON_ERROR = 1 << 3;
        /// A response completes it.
        const AWAITS = 1 << 4;
        /// It is an outgoing RMPP transfer, until its outcome is settled.
        const LONG = 1 << 5;
    }

    impl Progress: u8 {
        /// It can be found by its TID.
        const HASHED = 1;
        /// It holds one of its agent's open requests.
        const COUNTED = 1 << 1;
        /// It has been posted at least once, so a response is possible.
        const TRANSMITTED = 1 << 2;
        /// A recovery has earned it one repost.
        const MARKED = 1 << 3;
        /// Its outcome is settled. Only the hardware can still be holding it.
        const SETTLED = 1 << 4;
        /// It holds a response that its agent has not taken.
        const HAS_RESPONSE = 1 << 5;
        /// What it has received is the first segment of the message in its transfer.
        const HAS_MESSAGE = 1 << 6;
        /// What it has received is a segment of a transfer that did not fit.
        const REFUSED = 1 << 7;
    }
}

impl Slot {
    pub(super) fn interface(&self) -> Interface {
        if self.traits.contains(Traits::ON_SMI) { Interface::Smi } else { Interface::Gsi }
    }

    pub(super) fn mad_class(&self) -> Class {
        Class::new(self.mad[1])
    }

    pub(super) fn class_version(&self) -> u8 {
        self.mad[2]
    }

    pub(super) fn method(&self) -> Method {
        Method::new(self.mad[3])
    }

    /// It never changes, since a response has the TID of its request.
    #[inline]
    pub(super) fn tid(&self) -> u64 {
        TID.read(&self.mad)
    }

    #[inline]
    pub(super) fn set_tid(&mut self, tid: u64) {
        TID.write(&mut self.mad, tid);
    }

    #[inline]
    pub(super) fn load(&self) -> Mad {
        Mad::from_array(self.mad)
    }

    #[inline]
    pub(super) fn store(&mut self, mad: &Mad) {
        self.mad = *mad.as_array();
    }
}

impl Agent {
    pub(super) fn interface(&self) -> Interface {
        if self.on_smi != 0 { Interface::Smi } else { Interface::Gsi }
    }
}
