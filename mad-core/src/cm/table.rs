//! The CM's slots: which are free, their ids, and the keys by which they are found.

use core::fmt;

use super::actions::Actions;
use super::failover::Failover;
use super::map::{Cell, Map, Value, entry};
use super::outbox::{Peer, Ticket};
use super::path_cache::{CachedPath, Watcher};
use super::{CmError, CmEvent, CmId, Connection, ConnectionState as State, Listen, Parameters};
use crate::Address;
use crate::qp::QpType;
use crate::retry::RetryTimer;
use crate::slots::{Hooked, Hooks, List};
use crate::verbs::Qp;
use crate::wire::{Gid, Guid, Lid, Mad, Qpn, ServiceId};

/// What is still to be done for a connection.
#[derive(Clone)]
pub(super) struct Work {
    pub actions: Actions,
    /// The message that goes with its event.
    pub cause: Option<Mad>,
    /// For a move to which the driver answers "again".
    pub retry: RetryTimer,
    /// The device has seen the QP's first packet.
    pub has_data: bool,
    /// The device says that this QP has migrated or failed.
    pub changed: Option<Qp>,
}

impl Work {
    const NONE: Self = Self {
        actions: Actions::NONE,
        cause: None,
        retry: RetryTimer::IDLE,
        has_data: false,
        changed: None,
    };

    pub(super) fn is_pending(&self) -> bool {
        let Actions { moves, event, .. } = self.actions;
        !moves.is_empty() || event.is_some() || self.has_data || self.changed.is_some()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Backlog {
    None,
    /// A listener, and how many of its requests await the user's answer.
    Of(Listen, u32),
    /// Such a request.
    In(CmId),
}

/// The memory for one listener or connection of a [`Cm`](super::Cm), and for one waiting event:
/// about 2.6 KiB.
#[derive(Clone)]
pub struct CmSlot {
    hooks: Hooks,
    generation: u32,
    pub(super) is_free: bool,
    /// Whether it is in the list of slots whose work can go on.
    pub(super) is_ready: bool,
    pub(super) connection: Connection,
    pub(super) failover: Failover,
    pub(super) work: Work,
    pub(super) backlog: Backlog,
    pub(super) ticket: Ticket,
    pub(super) watchers: [Watcher; 2],
    /// The cells that have its keys.
    keys: [Option<u32>; 3],

    // These are lent to the CM's tables, and may hold any connection's.
    key_cells: [Cell<Owner>; 3],
    pub(super) peer_cells: [Cell<Peer>; 1],
    pub(super) path_cells: [Cell<CachedPath>; 2],
    pub(super) event: Option<CmEvent>,
}

impl CmSlot {
    /// A slot to fill an array or a vector with.
    pub const EMPTY: Self = Self {
        hooks: Hooks::NONE,
        generation: 0,
        is_free: true,
        is_ready: false,
        connection: Connection::IDLE,
        failover: Failover::new(0, &Parameters::new()),
        work: Work::NONE,
        backlog: Backlog::None,
        ticket: Ticket::NONE,
        watchers: [Watcher::NONE; 2],
        keys: [None; 3],
        key_cells: [Cell::EMPTY; 3],
        peer_cells: [Cell::EMPTY; 1],
        path_cells: [Cell::EMPTY; 2],
        event: None,
    };

    pub(super) fn id(&self, index: u32) -> CmId {
        CmId { index, generation: self.generation }
    }

    pub(super) fn is(&self, id: CmId) -> bool {
        self.generation == id.generation && !self.is_free && !self.connection.is_orphan
    }
}

impl fmt::Debug for CmSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CmSlot").finish_non_exhaustive()
    }
}

impl Hooked for CmSlot {
    fn hooks(&mut self) -> &mut Hooks {
        &mut self.hooks
    }
}

pub(super) fn at(slots: &mut [CmSlot], index: u32) -> Option<&mut CmSlot> {
    slots.get_mut(index as usize)
}

pub(super) fn owned(slots: &mut [CmSlot], id: CmId) -> Result<&mut CmSlot, CmError> {
    at(slots, id.index).filter(|slot| slot.is(id)).ok_or(CmError::Stale)
}

/// Another port: its LID, or on Ethernet its IP address.
pub(super) fn port_at(address: &Address) -> (Lid, Gid) {
    let ip = address.route().global().filter(|_| address.lid() == Lid::UNASSIGNED);
    (address.lid(), ip.map(|global| global.remote()).unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Listener(ServiceId),
    SidrListener(ServiceId),
    /// A peer's node, and its communication id.
    RemoteId(Guid, u32),
    RemoteQp(Guid, Qpn),
    LocalQp(Qpn),
    /// The sender of a SIDR_REQ, and its request id.
    Sidr((Lid, Gid), u32),
}

/// The peer's id is kept through TIMEWAIT, so that a late repeat of its REQ is not taken as new. A
/// managed QP is too, as its last event is still to give it back.
fn keys_of(c: &Connection) -> [Option<Key>; 3] {
    let (terms, id) = (&c.terms, c.exchange.remote_id);
    let remote_id = terms.remote_qpn.map(|_| Key::RemoteId(terms.remote_node, id));
    let only = |key| [Some(key), None, None];
    match c.state {
        State::Idle | State::SidrReqSent => [None; 3],
        State::Listening if terms.qp_type == QpType::Ud => only(Key::SidrListener(c.service)),
        State::Listening => only(Key::Listener(c.service)),
        State::SidrReqReceived => only(Key::Sidr(port_at(&c.exchange.reply_to), id)),
        State::Timewait => [remote_id, None, c.qp.map(|qp| Key::LocalQp(qp.number()))],
        _ => [
            remote_id,
            terms.remote_qpn.map(|qpn| Key::RemoteQp(terms.remote_node, qpn)),
            terms.local_qpn.filter(|_| !c.is_orphan).map(Key::LocalQp),
        ],
    }
}

/// The slot that has a key.
#[derive(Clone, Copy)]
pub(super) struct Owner(u32);

impl Value for Owner {
    type Key = Key;
    const PER_SLOT: u32 = 3;

    fn cells(slot: &mut CmSlot) -> &mut [Cell<Self>] {
        &mut slot.key_cells
    }
}

pub(super) struct Table {
    pub seed: u64,
    pub in_use: u32,
    free: List<1>,
    keys: Map<Owner>,
}

impl Table {
    pub(super) const fn new(seed: u64) -> Self {
        Self { seed, in_use: 0, free: List::EMPTY, keys: Map::new(seed) }
    }

    #[inline(never)]
    pub(super) fn format(&mut self, slots: &mut [CmSlot]) {
        for index in 0..slots.len() as u32 {
            if let Some(slot) = at(slots, index) {
                // Seeded, so that the ids of one CM mean nothing to another.
                let generation = slot.generation.wrapping_add((self.seed >> 32) as u32);
                *slot = CmSlot::EMPTY;
                slot.generation = generation;
            }
            self.free.push_back(slots, index);
        }
    }

    /// The low bits of a communication id, which are its slot once the seed is taken out.
    fn index_mask(slots: &[CmSlot]) -> u32 {
        u32::MAX.unbounded_shr((slots.len() as u32).wrapping_sub(1).leading_zeros())
    }

    /// Takes the slot that has been free longest, so that an id comes round as late as can be.
    #[inline(never)]
    pub(super) fn allocate(&mut self, slots: &mut [CmSlot]) -> Option<u32> {
        let (index, shift) = (self.free.first()?, Self::index_mask(slots).count_ones());
        self.free.remove(slots, index);
        self.in_use = self.in_use.wrapping_add(1);
        let slot = at(slots, index)?;
        (slot.is_free, slot.backlog) = (false, Backlog::None);
        slot.connection = Connection::IDLE;
        slot.failover = Failover::new(0, &Parameters::new());
        // On the wire 0 stands for no id.
        while slot.connection.exchange.local_id == 0 {
            slot.generation = slot.generation.wrapping_add(1);
            let id = slot.generation.wrapping_shl(shift) | index;
            slot.connection.exchange.local_id = id ^ self.seed as u32;
        }
        Some(index)
    }

    pub(super) fn release(&mut self, slots: &mut [CmSlot], index: u32) -> Option<()> {
        at(slots, index)?.is_free = true;
        self.in_use = self.in_use.wrapping_sub(1);
        self.free.push_back(slots, index);
        Some(())
    }

    /// The slot to which we gave this communication id.
    pub(super) fn find_local(&self, slots: &mut [CmSlot], local_id: u32) -> Option<u32> {
        let index = (local_id ^ self.seed as u32) & Self::index_mask(slots);
        let slot = at(slots, index)?;
        (!slot.is_free && slot.connection.exchange.local_id == local_id).then_some(index)
    }

    pub(super) fn find(&self, slots: &mut [CmSlot], key: Key) -> Option<u32> {
        let cell = self.keys.find(slots, &key)?;
        Some(entry::<Owner>(slots, cell)?.1.0)
    }

    /// Files a slot under the keys that its connection has.
    #[inline(never)]
    pub(super) fn update(&mut self, slots: &mut [CmSlot], index: u32) -> Option<()> {
        let slot = at(slots, index)?;
        let (wanted, mut cells) = (keys_of(&slot.connection), slot.keys);
        for (cell, wanted) in cells.iter_mut().zip(wanted) {
            if cell.and_then(|cell| Some(entry::<Owner>(slots, cell)?.0)) != wanted {
                cell.and_then(|cell| self.keys.remove(slots, cell));
                *cell = wanted.and_then(|key| self.keys.insert(slots, key, Owner(index)));
            }
        }
        at(slots, index)?.keys = cells;
        Some(())
    }
}
