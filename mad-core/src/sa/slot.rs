//! One request, and the slot that holds it.

use super::query::{QueryOptions, SERVICE_IDENTITY};
use super::reports::{REPORTS_PER_SLOT, Report};
use super::{SaEventKind, SaFailure};
use crate::driver::{DriverError, PortTables};
use crate::slots::{Hooked, Hooks};
use crate::wire::field::copy_prefix;
use crate::wire::{Gid, InformInfo, Mad, Method, PKey, ServiceId, ServiceRecord, TrapNumber};
use crate::{Received, SendId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Get,
    Table,
    Membership,
    Registration,
    Subscription,
}

impl Kind {
    pub(super) fn method(self) -> Method {
        match self {
            Self::Get => Method::GET,
            Self::Table => Method::GET_TABLE,
            _ => Method::SET,
        }
    }

    /// Whether it asks the SA to keep something.
    pub(super) fn is_standing(self) -> bool {
        !matches!(self, Self::Get | Self::Table)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Free,
    /// In its port's outbox.
    Queued,
    /// The port has it, and runs its timeout.
    Sent,
    /// In force, or pausing before a retry. Its timer, if it runs, queues it again.
    Resting,
    /// Another member of its group is talking to the SA, or its like is being withdrawn.
    AwaitingTurn,
    /// It has no more to say to the SA, and its last event waits to be taken.
    Finished,
}

/// What its user knows of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum User {
    Waiting,
    /// This last event waits to be taken.
    ToBeTold(SaEventKind),
    Gone,
}

/// The memory for one request of an [`SaClient`](super::SaClient): about 850 bytes.
#[derive(Clone)]
pub struct SaSlot {
    pub(super) hooks: Hooks,
    pub(super) generation: u32,
    pub(super) phase: Phase,
    pub(super) user: User,
    pub(super) kind: Kind,
    pub(super) port: u8,
    pub(super) options: QueryOptions,
    /// The low half of its TID. Retries keep it, so that a slow answer still counts, but not a
    /// table's.
    pub(super) tid: u32,
    /// Its last send and the port that has it, until that ends.
    pub(super) send: Option<(u8, SendId)>,
    pub(super) retries_used: u16,
    pub(super) standing: Standing,
    /// Whether it is in the queue of requests with events.
    pub(super) is_ready: bool,
    pub(super) has_untold_confirmation: bool,
    pub(super) has_untold_notice: bool,
    pub(super) request: Mad,
    pub(super) answer: Option<Received>,
    /// This slot's part of the client's memory of reports, whichever request they were for.
    pub(super) reports: [Report; REPORTS_PER_SLOT],
}

/// What is known of a membership, a service or a subscription.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// The requests for it that the SA has not refused, and so may have granted.
    pub unrefused: u16,
    pub has_been_in_force: bool,
    /// Why it is being withdrawn, if its user has not asked for that.
    pub failure: Option<SaFailure>,
    /// The present exchange only renews a lease, which is no news.
    pub is_renewing: bool,
    pub is_withdrawing: bool,
    /// Of its group's members, it is the one that talks to the SA.
    pub has_turn: bool,
    /// Where the port had the group's partition when it joined.
    pub pkey_index: Option<u16>,
}

impl Standing {
    pub(super) const NEW: Self = Self {
        unrefused: 0,
        failure: None,
        has_been_in_force: false,
        is_renewing: false,
        is_withdrawing: false,
        has_turn: false,
        pkey_index: None,
    };

    pub(super) fn may_be_held(&self) -> bool {
        self.has_been_in_force || self.unrefused != 0
    }
}

impl SaSlot {
    /// A slot to fill an array or a vector with.
    pub const EMPTY: Self = Self {
        hooks: Hooks::NONE,
        generation: 0,
        phase: Phase::Free,
        user: User::Gone,
        kind: Kind::Get,
        port: 0,
        options: QueryOptions { retries: 0, ..QueryOptions::DEFAULT },
        tid: 0,
        send: None,
        retries_used: 0,
        standing: Standing::NEW,
        is_ready: false,
        has_untold_confirmation: false,
        has_untold_notice: false,
        request: Mad::ZERO,
        answer: None,
        reports: [Report::NONE; REPORTS_PER_SLOT],
    };

    pub(super) fn is_open(&self) -> bool {
        !matches!(self.phase, Phase::Free | Phase::Finished)
    }

    /// Whether it has ended for its user, and stays only until the SA has heard its withdrawal.
    pub(super) fn is_orphan(&self) -> bool {
        self.is_open() && self.user != User::Waiting
    }

    pub(super) fn notice(&self) -> TrapNumber {
        self.request.attribute::<InformInfo>().trap_number()
    }

    pub(super) fn covers(&self, notice: TrapNumber) -> bool {
        let own = self.notice();
        self.kind == Kind::Subscription
            && (own == notice || [own, notice].contains(&TrapNumber::ANY))
    }

    /// The SA's name for a service: its id, its P_Key, and its GID unless that is the port's own.
    #[inline(never)]
    fn service_name(&self) -> (ServiceId, PKey, Option<Gid>) {
        let record: ServiceRecord = self.request.attribute();
        (record.service(), record.pkey(), self.options.own_gid_at.is_none().then(|| record.gid()))
    }

    /// Whether both are for one service or for the same notices, so that ending one ends both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.kind, self.port) == (other.kind, other.port)
            && match self.kind {
                Kind::Registration => self.service_name() == other.service_name(),
                _ => self.covers(other.notice()),
            }
    }

    /// Whether the SA keeps one record for both, given that they [overlap](Self::overlaps).
    pub(super) fn is_same_record(&self, other: &Self) -> bool {
        self.kind == Kind::Registration || self.notice() == other.notice()
    }

    pub(super) fn write_own_gid(&mut self, tables: &mut dyn PortTables) -> Result<(), DriverError> {
        if let Some(byte) = self.options.own_gid_at {
            let gid = tables.gid_at(self.port, 0)?.unwrap_or_default();
            let place = self
                .request
                .as_bytes_mut()
                .get_mut(Mad::SA_DATA_OFFSET.wrapping_add(byte.into())..);
            copy_prefix(place.unwrap_or_default(), &gid.octets());
        }
        Ok(())
    }

    pub(super) fn write_withdrawal(&mut self) {
        if self.kind == Kind::Subscription {
            let mut info = self.request.attribute::<InformInfo>();
            self.request.set_attribute(info.set_subscribes(false));
        } else if let Some(mut header) = self.request.set_method(Method::DELETE).sa_mut() {
            header.set_component_mask(SERVICE_IDENTITY);
        }
    }

    /// The wait for each answer, in nanoseconds. The default for a record is Linux's.
    pub(super) fn timeout(&self) -> u64 {
        match (self.options.timeout, self.kind) {
            (0, Kind::Table) => 4_000_000_000,
            (0, _) => 300_000_000,
            (given, _) => given,
        }
    }
}

debug_with!(SaSlot);

impl Hooked for SaSlot {
    fn hooks(&mut self) -> &mut Hooks {
        &mut self.hooks
    }
}
