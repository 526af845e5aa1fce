//! The order in which the connections' messages leave each port.
//!
//! Each peer has a window of unanswered requests, so that its receive queue is not overrun and one
//! that is dead delays no other. Replies go first and need no window: otherwise two nodes that fill
//! theirs with REQs to each other would both wait for REPs that are queued behind those REQs.

use super::CmSlot;
use super::exchange::Stage;
use super::map::{Cell, Map, Value, entry};
use super::table::{Key, at};
use crate::Capacity;
use crate::slots::{List, PORTS};

#[derive(Clone, Copy)]
pub(super) struct Peer {
    /// The slots that have a request for it, and those of them that are inside its window.
    users: u32,
    open: u32,
    waiting: List,
}

impl Value for Peer {
    type Key = Key;
    const PER_SLOT: u32 = 1;

    fn cells(slot: &mut CmSlot) -> &mut [Cell<Self>] {
        &mut slot.peer_cells
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Replies(u8),
    Requests(u8),
    /// For the window of the peer in this cell.
    Waiting(u32),
}

/// A slot's standing in the outbox.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    queue: Option<Queue>,
    peer: Option<u32>,
    is_in_window: bool,
    is_sent: bool,
}

impl Ticket {
    pub(super) const NONE: Self =
        Self { queue: None, peer: None, is_in_window: false, is_sent: false };
}

#[derive(Clone, Copy)]
struct PortQueues {
    replies: List,
    requests: List,
    window: u32,
    /// How many more of the port's sends the CM may take.
    credit: u32,
}

pub(super) struct Outbox {
    ports: [PortQueues; PORTS],
    peers: Map<Peer>,
}

impl Outbox {
    pub(super) const fn new(seed: u64) -> Self {
        let port = PortQueues { replies: List::EMPTY, requests: List::EMPTY, window: 0, credit: 0 };
        Self { ports: [port; PORTS], peers: Map::new(seed) }
    }

    fn port(&mut self, port: u8) -> Option<&mut PortQueues> {
        self.ports.get_mut(usize::from(port))
    }

    pub(super) fn attach(&mut self, port: u8, capacity: Capacity) -> Option<()> {
        let port = self.port(port)?;
        port.credit = (capacity.sends() / 2).max(1) as u32;
        port.window = port.credit.min((capacity.receive_depth() / 4).max(1) as u32);
        Some(())
    }

    /// Counts a send that the port has taken (-1) or ended (1).
    pub(super) fn add_credit(&mut self, port: u8, change: i32) {
        if let Some(port) = self.port(port) {
            port.credit = port.credit.wrapping_add_signed(change);
        }
    }

    /// The slot whose message is to go next, and whether that is its reply.
    pub(super) fn next(&self, port: u8) -> Option<(u32, bool)> {
        let port = self.ports.get(usize::from(port)).filter(|port| port.credit != 0)?;
        let reply = port.replies.first().map(|index| (index, true));
        reply.or(port.requests.first().map(|index| (index, false)))
    }

    /// Queues a slot for what its connection has to send.
    #[inline(never)]
    pub(super) fn update(&mut self, slots: &mut [CmSlot], index: u32) -> Option<()> {
        let CmSlot { connection, ticket, .. } = at(slots, index)?;
        let exchange = &connection.exchange;
        let reply = exchange.is_reply_queued.then_some(Queue::Replies(exchange.reply_port));
        let is_queued = exchange.stage == Stage::Queued;
        let key =
            connection.request_path().map(|path| Key::at_port(&path.address(), path.port.into()));
        // A retry waits behind the requests that have not had their turn.
        let is_retry = is_queued && ticket.is_sent;
        ticket.is_sent = exchange.stage == Stage::Sent;
        if let Some(cell) = ticket.peer
            && (is_retry || Some(&entry::<Peer>(slots, cell)?.0) != key.as_ref())
        {
            self.leave(slots, index, cell);
        }
        let request = key.filter(|_| is_queued).and_then(|key| self.join(slots, index, key));
        self.enqueue(slots, index, reply.or(request))
    }

    fn join(&mut self, slots: &mut [CmSlot], index: u32, key: Key) -> Option<Queue> {
        let port = key.number() as u8;
        let (mut ticket, window) = (at(slots, index)?.ticket, self.port(port)?.window);
        let cell = ticket.peer.or_else(|| self.peers.find(slots, &key)).or_else(|| {
            self.peers.insert(slots, key, Peer { users: 0, open: 0, waiting: List::EMPTY })
        })?;
        let (_, peer) = entry::<Peer>(slots, cell)?;
        peer.users = peer.users.wrapping_add(ticket.peer.replace(cell).is_none().into());
        if !ticket.is_in_window && peer.open < window {
            (peer.open, ticket.is_in_window) = (peer.open.wrapping_add(1), true);
        }
        at(slots, index)?.ticket = ticket;
        Some(if ticket.is_in_window { Queue::Requests(port) } else { Queue::Waiting(cell) })
    }

    fn leave(&mut self, slots: &mut [CmSlot], index: u32, cell: u32) -> Option<()> {
        if at(slots, index)?.ticket.queue == Some(Queue::Waiting(cell)) {
            self.enqueue(slots, index, None);
        }
        let ticket = &mut at(slots, index)?.ticket;
        let was_in_window = core::mem::take(&mut ticket.is_in_window);
        ticket.peer = None;
        let (key, peer) = entry::<Peer>(slots, cell)?;
        peer.users = peer.users.wrapping_sub(1);
        peer.open = peer.open.wrapping_sub(was_in_window.into());
        match (*key, peer.users, peer.waiting.first()) {
            (_, 0, _) => self.peers.remove(slots, cell),
            (key, _, Some(next)) => {
                let queue = self.join(slots, next, key);
                self.enqueue(slots, next, queue)
            }
            _ => None,
        }
    }

    fn enqueue(&mut self, slots: &mut [CmSlot], index: u32, new: Option<Queue>) -> Option<()> {
        let old = core::mem::replace(&mut at(slots, index)?.ticket.queue, new);
        for (queue, joins) in [(old, false), (new, true)] {
            let Some(queue) = queue.filter(|_| old != new) else { continue };
            // A peer's list lies in the slots, so it is changed as a copy.
            let mut list = *self.list(slots, queue)?;
            if joins {
                list.push_back(slots, index);
            } else {
                list.remove(slots, index);
            }
            *self.list(slots, queue)? = list;
        }
        Some(())
    }

    fn list<'a>(&'a mut self, slots: &'a mut [CmSlot], queue: Queue) -> Option<&'a mut List> {
        Some(match queue {
            Queue::Replies(port) => &mut self.port(port)?.replies,
            Queue::Requests(port) => &mut self.port(port)?.requests,
            Queue::Waiting(cell) => &mut entry::<Peer>(slots, cell)?.1.waiting,
        })
    }
}
