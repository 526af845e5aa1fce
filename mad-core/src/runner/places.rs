//! Where tasks wait, and where the runner leaves their events.

use core::cell::Cell;
use core::task::{Context, Waker};

use super::Error;
use crate::cm::{CmEvent, CmEventKind, CmId};
use crate::sa::{SaEvent, SaId};
use crate::verbs::Qp;
use crate::{AgentId, Received, SendFailure, SendId};

pub(super) struct WakerCell(Cell<Option<Waker>>);

impl WakerCell {
    pub(super) fn register(&self, cx: &Context<'_>) {
        let known = self.0.take().filter(|known| known.will_wake(cx.waker()));
        self.0.set(known.or_else(|| Some(cx.waker().clone())));
    }

    pub(super) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// An agent, and the number of its port.
pub(super) type PortAgent = (u8, AgentId);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Nobody,
    /// A future that looks for itself after each turn.
    Poller,
    /// The same, for an agent's requests.
    Responder(PortAgent),
    /// An agent whose events the runner takes.
    Requester(PortAgent),
    /// The same, until it has closed. It has no handle.
    Closing(PortAgent),
    Send(PortAgent, SendId),
    Sa(SaId),
    /// It takes its own event, since the records last only until the next poll.
    SaTable(SaId),
    /// With the context of its requests.
    Listener(CmId, u64),
    /// A REQ that waits for the listener with this context, and its place in the order of arrival.
    Backlog(CmId, u64, u64),
    Connection(CmId),
}

pub(super) enum Mail {
    Response(Result<Received, SendFailure>),
    Sa(SaEvent),
    Cm(CmEvent),
}

pub(super) struct Place {
    pub owner: Cell<Owner>,
    /// Its handle or its future has been dropped, and what that began is still to be undone.
    pub is_abandoned: Cell<bool>,
    /// It holds a long message, which its agent's next event would free.
    pub holds_message: Cell<bool>,
    /// Its connection's QP, and what ended that.
    pub qp: Cell<Option<Qp>>,
    pub end: Cell<Option<CmEventKind>>,
    pub waker: WakerCell,
    pub mail: Cell<Option<Mail>>,
}

impl Place {
    const fn new() -> Self {
        Self {
            owner: Cell::new(Owner::Nobody),
            is_abandoned: Cell::new(false),
            holds_message: Cell::new(false),
            qp: Cell::new(None),
            end: Cell::new(None),
            waker: WakerCell(Cell::new(None)),
            mail: Cell::new(None),
        }
    }

    pub(super) fn deliver(&self, mail: Mail) {
        self.mail.set(Some(mail));
        self.waker.wake();
    }

    pub(super) fn free(&self) {
        self.owner.set(Owner::Nobody);
        self.is_abandoned.set(false);
        self.holds_message.set(false);
        self.qp.set(None);
        self.end.set(None);
        self.waker.0.set(None);
        self.mail.set(None);
    }
}

pub(super) struct Places<T: ?Sized = [Place]> {
    pub runner: WakerCell,
    pub has_abandoned: Cell<bool>,
    last_number: Cell<u64>,
    pub all: T,
}

impl<const N: usize> Places<[Place; N]> {
    pub(super) const fn new() -> Self {
        Self {
            runner: WakerCell(Cell::new(None)),
            has_abandoned: Cell::new(false),
            last_number: Cell::new(0),
            all: [const { Place::new() }; N],
        }
    }
}

impl Places {
    pub(super) fn find(&self, is_wanted: impl Fn(Owner) -> bool) -> Option<&Place> {
        self.all.iter().find(|place| is_wanted(place.owner.get()))
    }

    pub(super) fn take(&self, owner: Owner) -> Result<&Place, Error> {
        let place = self.find(|owner| owner == Owner::Nobody).ok_or(Error::Full)?;
        place.owner.set(owner);
        Ok(place)
    }

    pub(super) fn next_number(&self) -> u64 {
        self.last_number.set(self.last_number.get().wrapping_add(1));
        self.last_number.get()
    }

    pub(super) fn wake_pollers(&self) {
        for place in &self.all {
            if matches!(place.owner.get(), Owner::Poller | Owner::Responder(_)) {
                place.waker.wake();
            }
        }
    }
}
