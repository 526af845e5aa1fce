//! The CM's slots: which are free, their ids, and the keys by which they are found.

use core::net::IpAddr;

use super::actions::Actions;
use super::event_queue::Entry;
use super::failover::{CachedPath, Policy, Watcher};
use super::map::{Cell, Map, Value, entry};
use super::outbox::{Peer, Ticket};
use super::{CmError, CmId, Connection, ConnectionState as State};
use crate::Address;
use crate::qp::QpType;
use crate::retry::RetryTimer;
use crate::slots::{Hooked, Hooks, List};
use crate::verbs::Qp;
use crate::wire::{Guid, Lid, Qpn, ServiceId};

/// What is still to be done for a connection.
#[derive(Clone)]
pub(super) struct Work {
    pub actions: Actions,
    /// The entry that is set aside for its event, with the message that caused it.
    pub entry: Option<u32>,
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
        entry: None,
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
    /// A listener: its IP address if it has one, and how many more requests may await the user's
    /// answer.
    Of(Option<IpAddr>, u32),
    /// Such a request.
    In(CmId),
}

/// The memory for one listener or connection of a [`Cm`](super::Cm), and for one waiting event:
/// about 2.3 KiB.
#[derive(Clone)]
pub struct CmSlot {
    hooks: Hooks,
    generation: u32,
    pub(super) is_free: bool,
    /// Whether it is in the list of slots whose work can go on.
    pub(super) is_ready: bool,
    pub(super) connection: Connection,
    pub(super) policy: Policy,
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
    pub(super) entry: Entry,
}

impl CmSlot {
    /// A slot to fill an array or a vector with.
    pub const EMPTY: Self = Self {
        hooks: Hooks::NONE,
        generation: 0,
        is_free: true,
        is_ready: false,
        connection: Connection::idle(),
        policy: Policy::new(0, false),
        work: Work::NONE,
        backlog: Backlog::None,
        ticket: Ticket::NONE,
        watchers: [Watcher::NONE; 2],
        keys: [None; 3],
        key_cells: [Cell::EMPTY; 3],
        peer_cells: [Cell::EMPTY; 1],
        path_cells: [Cell::EMPTY; 2],
        entry: Entry::EMPTY,
    };

    /// Clears all that `allocate` does not. A copy of [`Self::EMPTY`] would be kept in flash.
    fn clear(&mut self) {
        (self.hooks, self.is_free, self.is_ready) = (Hooks::NONE, true, false);
        (self.work, self.ticket, self.watchers) = (Work::NONE, Ticket::NONE, [Watcher::NONE; 2]);
        self.keys = [None; 3];
        self.key_cells.iter_mut().for_each(Cell::clear);
        self.peer_cells.iter_mut().for_each(Cell::clear);
        self.path_cells.iter_mut().for_each(Cell::clear);
    }

    pub(super) fn id(&self, index: u32) -> CmId {
        CmId { index, generation: self.generation }
    }

    pub(super) fn is(&self, id: CmId) -> bool {
        self.generation == id.generation && !self.is_free && !self.connection.is_orphan
    }
}

debug_with!(CmSlot);

impl Hooked for CmSlot {
    fn hooks(&mut self) -> &mut Hooks {
        &mut self.hooks
    }
}

pub(super) fn at(slots: &mut [CmSlot], index: u32) -> Option<&mut CmSlot> {
    slots.get_mut(index as usize)
}

#[inline(never)]
pub(super) fn owned(slots: &mut [CmSlot], id: CmId) -> Result<&mut CmSlot, CmError> {
    at(slots, id.index).filter(|slot| slot.is(id)).ok_or(CmError::Stale)
}

/// What a slot or a peer is found by. Its first word says which kind it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key([u32; 6]);

impl Key {
    #[inline(never)]
    fn new(kind: u32, number: u32, name: u64) -> Self {
        Self([kind, number, name as u32, (name >> 32) as u32, 0, 0])
    }

    pub(super) fn listener(service: ServiceId, is_sidr: bool) -> Self {
        Self::new(1, is_sidr.into(), service.get())
    }

    /// A peer's node, and its communication id.
    pub(super) fn remote_id(node: Guid, id: u32) -> Self {
        Self::new(2, id, node.get())
    }

    pub(super) fn remote_qp(node: Guid, qpn: Qpn) -> Self {
        Self::new(3, qpn.get(), node.get())
    }

    pub(super) fn local_qp(qpn: Qpn) -> Self {
        Self::new(4, qpn.get(), 0)
    }

    /// Another port, by its LID or on Ethernet its IP address, and a number that goes with it: the
    /// id of its SIDR_REQ, or the local port that sends to it.
    #[inline(never)]
    pub(super) fn at_port(address: &Address, number: u32) -> Self {
        let ip = address.route().global().filter(|_| address.lid() == Lid::UNASSIGNED);
        let ip = ip.map(|global| global.remote()).unwrap_or_default();
        let mut key = Self::new(5 | u32::from(address.lid().get()) << 16, number, ip.guid().get());
        (key.0[4], key.0[5]) = (ip.prefix() as u32, (ip.prefix() >> 32) as u32);
        key
    }

    pub(super) fn number(&self) -> u32 {
        self.0[1]
    }
}

/// The peer's id is kept through TIMEWAIT, so that a late repeat of its REQ is not taken as new. A
/// managed QP is too, as its last event is still to give it back.
fn key_of(c: &Connection, which: usize) -> Option<Key> {
    let (terms, id) = (&c.terms, c.exchange.remote_id);
    Some(match (which, c.state) {
        (0, State::Listening) => Key::listener(c.service, terms.qp_type == QpType::Ud),
        (0, State::SidrReqReceived) => Key::at_port(&c.exchange.reply_to, id),
        (_, State::Idle) | (1, State::Timewait) => return None,
        (0, _) => terms.remote_qpn.map(|_| Key::remote_id(terms.remote_node, id))?,
        (1, _) => Key::remote_qp(terms.remote_node, terms.remote_qpn?),
        (_, State::Timewait) => Key::local_qp(c.qp?.number()),
        _ => Key::local_qp(terms.local_qpn.filter(|_| !c.is_orphan)?),
    })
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
                slot.generation = slot.generation.wrapping_add((self.seed >> 32) as u32);
                slot.clear();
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
        slot.connection = Connection::idle();
        slot.policy = Policy::new(0, false);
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

    pub(super) fn find(&self, slots: &mut [CmSlot], key: &Key) -> Option<u32> {
        let cell = self.keys.find(slots, key)?;
        Some(entry::<Owner>(slots, cell)?.1.0)
    }

    /// Files a slot under the keys that its connection has.
    #[inline(never)]
    pub(super) fn update(&mut self, slots: &mut [CmSlot], index: u32) -> Option<()> {
        for which in 0..3 {
            let slot = at(slots, index)?;
            let (wanted, cell) = (key_of(&slot.connection, which), *slot.keys.get(which)?);
            if cell.and_then(|cell| Some(&entry::<Owner>(slots, cell)?.0)) != wanted.as_ref() {
                cell.and_then(|cell| self.keys.remove(slots, cell));
                let cell = wanted.and_then(|key| self.keys.insert(slots, key, Owner(index)));
                *at(slots, index)?.keys.get_mut(which)? = cell;
            }
        }
        Some(())
    }
}
