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

mod client;
mod error;
mod event;
mod io;
mod multicast;
mod query;
mod reports;
mod request;

use core::fmt;

pub use error::{SaError, SaFailure};
pub use event::{SaEvent, SaEventKind, SaId};
pub use query::Query;
pub use request::SaSlot;

use self::client::{Client, State};
use self::request::Kind;
use crate::driver::{DriverError, PortAttributes, PortTables};
use crate::wire::{
    Attribute, Gid, Guid, JoinState, McMemberRecord, PKey, PortState, ServiceRecord, TrapNumber,
};
use crate::{Address, AgentId, GlobalRoute, Instant, MadService, Route};

/// Whatever holds the [`SaSlot`]s: an array, a `&mut [SaSlot]` or any vector.
pub trait SaSlots: AsRef<[SaSlot]> + AsMut<[SaSlot]> {}

impl<S: AsRef<[SaSlot]> + AsMut<[SaSlot]>> SaSlots for S {}

/// The SA client of one device, for all its ports.
///
/// Each request takes one of its [slots](SaSlots) until its [last event](SaEvent::is_last) is taken.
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
pub struct SaClient<S> {
    state: State,
    slots: S,
}

static_assertions::assert_impl_all!(SaClient<&'static mut [SaSlot]>: Send, Sync);

impl<S> SaClient<S> {
    /// A client on no port. Whatever the slots held is forgotten.
    pub const fn new(slots: S) -> Self {
        Self { state: State::NEW, slots }
    }
}

impl<S: SaSlots> SaClient<S> {
    fn client(&mut self) -> Client<'_> {
        Client { state: &mut self.state, slots: self.slots.as_mut() }
    }

    /// Gives each request the subnet's SA_Key, which makes it a trusted one; 0 for none, as at
    /// first. OpenSM needs it to show the members of groups, and for a subscription to the notices
    /// 256 to 259. It does not answer a request with a wrong key.
    pub fn set_sa_key(&mut self, key: u64) {
        self.state.sa_key = key;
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
        self.client().attach(port)
    }

    /// Its agent on a port, while it is attached there.
    pub fn agent(&self, port: u8) -> Option<AgentId> {
        self.state.ports.get(usize::from(port))?.agent
    }

    /// Forgets a port that is being closed. Each of its requests ends with a failure. What the SA
    /// holds for it is withdrawn when it is attached again.
    pub fn detach(&mut self, port: u8) {
        self.client().detach(port);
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
        self.client().poll(now, port, tables, budget.max(1))
    }

    /// When to poll next; `None` if there is no need. Ask again after any call that changes the
    /// client, [`next_event`](Self::next_event) included.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.state.next_deadline()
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
        self.submit(port, Kind::Subscription, &Query::subscribing(notice))
    }

    fn submit<R: Attribute>(
        &mut self,
        port: u8,
        kind: Kind,
        query: &Query<R>,
    ) -> Result<SaId, SaError> {
        self.client().submit(port, kind, query.options, &|mad| query.write(kind.method(), mad))
    }

    /// Gives any request a [context](Query::context), as a service or a subscription has no query.
    ///
    /// # Errors
    ///
    /// [`SaError::Ended`].
    pub fn set_context(&mut self, request: SaId, context: u64) -> Result<(), SaError> {
        self.client().set_context(request, context)
    }

    pub(crate) fn take_news(&mut self, port: u8) -> PortNews {
        let attachment = self.state.ports.get_mut(usize::from(port));
        attachment.map_or(PortNews::NONE, |it| core::mem::replace(&mut it.news, PortNews::NONE))
    }

    /// Ends a query with [`SaFailure::Cancelled`]. For a membership, a service or a subscription
    /// it tells the SA, and the last event is [`SaEventKind::Withdrawn`], or a failure if the SA
    /// cannot be reached. The client then goes on trying by itself.
    ///
    /// # Errors
    ///
    /// [`SaError::Ended`].
    pub fn cancel(&mut self, request: SaId) -> Result<(), SaError> {
        self.client().cancel(request)
    }

    /// The oldest event. While a table or a notice waits to be taken, the client reads no further
    /// answers; none is lost by that.
    pub fn next_event(&mut self) -> Option<SaEvent> {
        self.client().next_event()
    }
}

impl<S> fmt::Debug for SaClient<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaClient").field("slots_in_use", &self.state.in_use).finish_non_exhaustive()
    }
}

/// What the client has heard on a port that concerns the CM.
#[derive(Clone, Copy)]
pub(crate) struct PortNews {
    /// Ports have come or gone. If it is only one, this has its GID.
    pub changed: Option<Option<Gid>>,
    /// A subscription has been withdrawn, which the CM may have shared.
    pub has_unsubscribed: bool,
}

impl PortNews {
    const NONE: Self = Self { changed: None, has_unsubscribed: false };
}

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
