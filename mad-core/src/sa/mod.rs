//! A client of the subnet administrator: paths, tables, multicast groups, services and notices.
//!
//! A call only queues a request, and [`SaClient::poll`] does the rest. A [`Stack`](crate::Stack)
//! does the attaching and the polling.
//!
//! ```
//! use mad_core::sa::{Query, SaClient, SaError, SaEventKind, SaSlot};
//! use mad_core::wire::{Gid, PathRecord};
//!
//! fn ask(sa: &mut SaClient<[SaSlot; 4]>, peer: Gid) -> Result<(), SaError> {
//!     sa.get(1, &Query::path_to_gid(peer)).map(drop)
//! }
//!
//! fn hear(sa: &mut SaClient<[SaSlot; 4]>) -> Option<PathRecord> {
//!     let event = sa.next_event()?;
//!     if let SaEventKind::Failed(failure) = event.kind() {
//!         println!("{failure}");
//!     }
//!     event.record()
//! }
//! ```
//!
//! # When things go wrong
//!
//! | Case | The client |
//! |---|---|
//! | No answer | Sends again 10 times, 300 ms apart, or 4 s for a table. `Query::timeout` and `retries` change that |
//! | The SA is busy | Spends a retry, after a pause that doubles from the timeout to eight times that |
//! | The hardware fails the send | Spends a retry, after a sixteenth of the timeout, or at once with `retry_on_send_error` |
//! | The subnet manager moves | Addresses each retry afresh. It registers services and subscribes again, for as long as that takes |
//! | The port goes down, its LID changes, or the SM asks clients to register again | Ends each membership with `SaFailure::Reset`: join again |
//! | The P_Key table changes | The same, but only if the group's partition has moved or gone |
//! | The port has neither 0xffff nor 0x7fff | Uses P_Key index 0, as Linux does |
//! | The port requires a GRH | Sends to the SA's well-known GUID |
//! | A join, a registration or a subscription fails or is cancelled | Withdraws whatever the SA may hold of it, even if no answer ever came. Its slot stays in use until the SA has confirmed that |
//!
//! A service with a finite lease is renewed when half of that has passed.
//!
//! Only the SA's notices are believed. One that the SA repeats is told once, and one that comes after a
//! newer notice of the same port or group is dropped. For that the client remembers 16 notices for each
//! of its slots.
//!
//! # Multicast
//!
//! The SA knows ports, not their users. So a second `join` of a group, for a state that the port
//! already has, sends nothing: it is checked against the group's record, and fails with `Conflict` if
//! it asks for other values. A `cancel` gives up only the states that no other member needs. Both walk
//! the client's slots.
//!
//! For an MGID of zeros the client makes up a new one, which the group's record shows. If the SA
//! chose, each retry would make another group.

mod attachment;
mod error;
mod event;
mod multicast;
mod port_notices;
mod query;
mod reports;
mod requests;
mod slot;

pub use error::{SaError, SaFailure};
pub use event::{SaEvent, SaEventKind, SaId};
pub use query::Query;
pub use slot::SaSlot;

use self::attachment::{Attachment, Io};
use self::reports::Reports;
use self::requests::{Requests, State};
use self::slot::Kind;
use crate::driver::{DriverError, PortAttributes, PortTables};
use crate::slots::PORTS;
use crate::time::earliest;
use crate::wire::{
    Attribute, Gid, Guid, JoinState, McMemberRecord, PKey, PortState, ServiceRecord, TrapNumber,
};
use crate::{Address, AgentId, GlobalRoute, Instant, MadService, Route};

/// Whatever holds the [`SaSlot`]s: an array, a `&mut [SaSlot]` or any vector.
pub trait SaSlots: AsRef<[SaSlot]> + AsMut<[SaSlot]> {}

impl<S: AsRef<[SaSlot]> + AsMut<[SaSlot]>> SaSlots for S {}

/// The SA client of one device, for all its ports.
///
/// Each request takes one of its [slots](SaSlots) until its [last event](SaEvent::is_last) is
/// taken.
///
/// ```
/// use mad_core::sa::{Query, SaClient, SaError, SaSlot};
/// use mad_core::wire::{Gid, JoinState, TrapNumber};
///
/// /// Each stands until it is cancelled, and reports through `next_event`.
/// fn settle_in(sa: &mut SaClient<[SaSlot; 4]>, group: Gid) -> Result<(), SaError> {
///     sa.join(1, &Query::group(group), JoinState::FULL_MEMBER)?;
///     sa.subscribe(1, TrapNumber::PORT_OUT_OF_SERVICE)?;
///     Ok(())
/// }
/// ```
pub struct SaClient<S: ?Sized> {
    state: State,
    attachments: [Attachment; PORTS],
    reports: Reports,
    sa_key: u64,
    slots: S,
}

static_assertions::assert_impl_all!(SaClient<&'static mut [SaSlot]>: Send, Sync);

impl<S> SaClient<S> {
    /// A client on no port. Whatever the slots held is forgotten.
    #[inline(always)]
    pub const fn new(slots: S) -> Self {
        let attachments = [Attachment::NONE; PORTS];
        Self { state: State::NEW, attachments, reports: Reports::EMPTY, sa_key: 0, slots }
    }
}

impl<S: SaSlots + ?Sized> SaClient<S> {
    fn requests(&mut self) -> Requests<'_> {
        Requests { state: &mut self.state, slots: self.slots.as_mut() }
    }

    /// Gives each request the subnet's SA_Key, which makes it a trusted one; 0 for none, as at
    /// first. OpenSM needs it to show the members of groups, and for a subscription to the notices
    /// 256 to 259. It does not answer a request with a wrong key.
    pub fn set_sa_key(&mut self, key: u64) {
        self.sa_key = key;
    }

    /// How many slots it has.
    pub fn capacity(&self) -> usize {
        self.slots.as_ref().len()
    }

    /// How many of them are in use. One whose request has ended stays so while the SA may still
    /// hold something of it, which the client goes on withdrawing.
    pub fn slots_in_use(&self) -> usize {
        self.state.in_use as usize
    }

    /// Registers the client's agent on a port, which gets RMPP if the port has room for it.
    ///
    /// # Errors
    ///
    /// The port has no room for the agent, another owns the SA's Report method, or its number is
    /// above 4.
    pub fn attach(&mut self, port: &mut dyn MadService) -> Result<(), crate::Error> {
        let attachment = self.attachments.get_mut(usize::from(port.number()));
        let attachment =
            attachment.ok_or(DriverError::Unsupported("an SA client on a port above 4"))?;
        attachment
            .attach(port, &mut Requests { state: &mut self.state, slots: self.slots.as_mut() })
    }

    /// Its agent on a port, while it is attached there.
    pub fn agent(&self, port: u8) -> Option<AgentId> {
        self.attachments.get(usize::from(port))?.agent
    }

    /// Forgets a port that is being closed. Each of its requests ends with a failure. What the SA
    /// holds for it is withdrawn when it is attached again.
    pub fn detach(&mut self, port: u8) {
        self.attachments.get_mut(usize::from(port)).map(Attachment::detach);
        self.requests().close_port(port);
    }

    /// Takes the port's answers and events, sends what is due, and says how much it did. Call it
    /// after each [`Port::poll`](crate::Port::poll) of each attached port.
    ///
    /// It handles at most `budget` timers.
    pub fn poll(
        &mut self,
        now: Instant,
        port: &mut dyn MadService,
        tables: &mut dyn PortTables,
        budget: usize,
    ) -> usize {
        self.state.now = self.state.now.max(now);
        let mut requests = Requests { state: &mut self.state, slots: self.slots.as_mut() };
        let (number, sa_key, reports) = (port.number(), self.sa_key, &mut self.reports);
        let poll = |attachment: &mut Attachment| {
            let io = &mut Io { agent: attachment.agent?, number, port, tables, sa_key };
            attachment.poll(io, &mut requests, reports, budget.max(1))
        };
        self.attachments.get_mut(usize::from(number)).and_then(poll).unwrap_or(0)
    }

    /// When to poll next; `None` if there is no need. Ask again after any call that changes the
    /// client, [`next_event`](Self::next_event) included.
    pub fn next_deadline(&self) -> Option<Instant> {
        let ports = self.attachments.iter().zip(&self.state.outboxes);
        let deadlines =
            ports.map(|(attachment, outbox)| attachment.next_deadline(outbox, &self.state));
        deadlines.fold(self.state.timers.next_deadline(), earliest)
    }

    /// Asks for the one record that matches.
    ///
    /// # Errors
    ///
    /// Nothing is sent and no event follows. The same holds for each other request.
    pub fn get<R: Attribute>(&mut self, port: u8, query: &Query<R>) -> Result<SaId, SaError> {
        self.submit(port, Kind::Get, query)
    }

    /// Asks for every record that matches. They must fit in the port's
    /// [`long_bytes`](crate::Limits::long_bytes).
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), and [`SaError::NoRoomForTables`].
    pub fn get_table<R: Attribute>(&mut self, port: u8, query: &Query<R>) -> Result<SaId, SaError> {
        self.submit(port, Kind::Table, query)
    }

    /// Joins a multicast group until [`cancel`](Self::cancel). Members on one port share one
    /// membership at the SA. The group's record comes with [`SaEventKind::InForce`].
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), and [`SaError::NoJoinState`].
    pub fn join(
        &mut self,
        port: u8,
        group: &Query<McMemberRecord>,
        state: JoinState,
    ) -> Result<SaId, SaError> {
        if state.bits() & 0xf == 0 {
            return Err(SaError::NoJoinState);
        }
        self.submit(port, Kind::Membership, &group.joining_as(state))
    }

    /// Registers a service until [`cancel`](Self::cancel). A GID of zeros stands for the port's
    /// own. The client renews the lease, and registers again with a new subnet manager.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), and [`SaError::AlreadyHeld`].
    pub fn register_service(&mut self, port: u8, service: &ServiceRecord) -> Result<SaId, SaError> {
        self.submit(port, Kind::Registration, &Query::registering(service))
    }

    /// Subscribes to one generic notice from all ports, or to [any](TrapNumber::ANY), until
    /// [`cancel`](Self::cancel). The client subscribes again with a new subnet manager.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get), and [`SaError::AlreadyHeld`].
    pub fn subscribe(&mut self, port: u8, notice: TrapNumber) -> Result<SaId, SaError> {
        self.submit(port, Kind::Subscription, &Query::subscription(notice, true))
    }

    fn submit<R: Attribute>(
        &mut self,
        port: u8,
        kind: Kind,
        query: &Query<R>,
    ) -> Result<SaId, SaError> {
        self.attachments.get(usize::from(port)).unwrap_or(&Attachment::NONE).check(port, kind)?;
        self.requests().submit(port, kind, query.options, &|mad| query.write(kind.method(), mad))
    }

    /// Gives any request a [context](Query::context), as a service or a subscription has no query.
    ///
    /// # Errors
    ///
    /// [`SaError::Ended`].
    pub fn set_context(&mut self, request: SaId, context: u64) -> Result<(), SaError> {
        self.requests().set_context(request, context)
    }

    /// Has each port subscribe to the notices of ports that come and go.
    pub(crate) fn want_port_notices(&mut self, is_wanted: bool) {
        self.state.outboxes.iter_mut().for_each(|port| port.notices.is_wanted = is_wanted);
    }

    /// Whether ports may have come or gone, and if it is only one, its GID.
    pub(crate) fn take_port_notice(&mut self, port: u8) -> Option<Option<Gid>> {
        let notices = &mut self.state.outboxes.get_mut(usize::from(port))?.notices;
        notices.changed.take().filter(|_| notices.is_wanted)
    }

    /// Ends a query with [`SaFailure::Cancelled`]. For a membership, a service or a subscription
    /// it tells the SA, and the last event is [`SaEventKind::Withdrawn`], or a failure if the SA
    /// cannot be reached. The client then goes on trying by itself.
    ///
    /// # Errors
    ///
    /// [`SaError::Ended`].
    pub fn cancel(&mut self, request: SaId) -> Result<(), SaError> {
        self.requests().cancel(request)
    }

    /// Whose the next event is.
    #[cfg(feature = "async")]
    pub(crate) fn next_request(&self) -> Option<SaId> {
        let index = self.state.ready.first()?;
        Some(SaId { index, generation: self.slots.as_ref().get(index as usize)?.generation })
    }

    /// The oldest event. While a table or a notice waits to be taken, the client reads no further
    /// answers; none is lost by that.
    pub fn next_event(&mut self) -> Option<SaEvent> {
        self.requests().next_event()
    }
}

debug_with!([S] SaClient<S>, |it| slots_in_use: it.state.in_use);

fn knows_manager(port: &PortAttributes) -> bool {
    port.state() == PortState::ACTIVE && port.sm_lid().is_unicast()
}

/// The GUID by which any SA can be reached through a GRH.
const WELL_KNOWN_GUID: Guid = Guid::new(0x0200_0000_0000_0002);

/// Where the SA is now. It is worked out for each transmission, so no stored copy can go stale.
pub(crate) fn locate(
    tables: &mut dyn PortTables,
    number: u8,
    port: &PortAttributes,
) -> Result<Option<Address>, DriverError> {
    if !knows_manager(port) {
        return Ok(None);
    }
    let mut route = Route::to(port.sm_lid()).with_service_level(port.sm_service_level());
    if port.requires_grh() {
        let own = tables.gid_at(number, 0)?.unwrap_or_default();
        let global = GlobalRoute::new(own, Gid::new(own.prefix(), WELL_KNOWN_GUID));
        route = route.with_global(global.with_hop_limit(0));
    }
    // Outside the default partition, the SA may still share the port's first, as Linux assumes.
    let pkey_index = tables.pkey_index(number, PKey::DEFAULT)?.unwrap_or(0);
    Ok(Some(Address::gsi(route).with_pkey_index(pkey_index)))
}
