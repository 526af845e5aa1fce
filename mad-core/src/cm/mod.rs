//! The connection manager: it connects RC and UC queue pairs, keeps them on a working path, and
//! finds UD services.
//!
//! There are two levels, and one [`Cm`] serves both at once:
//!
//! | | Managed | Messages, as in Linux's `ib_cm` |
//! |---|---|---|
//! | Who moves the QP | The CM | You, with [`Connection::rtr_attributes`] and its kin |
//! | Active side | [`Cm::connect`] | [`Cm::send_req`], then [`Cm::send_rtu`] |
//! | Passive side | [`Cm::listen`], [`Cm::accept`] | [`Cm::listen`], [`Cm::send_rep`] |
//! | A new alternate path | [`Request::protected`], or [`Cm::send_lap`] | [`Cm::send_lap`], [`Cm::send_apr`] |
//! | The end | [`Cm::disconnect`] | [`Cm::send_dreq`], [`Cm::send_drep`] |
//!
//! A call only changes the connection; [`Cm::poll`] sends. A [`Stack`](crate::Stack) does the
//! attaching and the polling.
//!
//! ```
//! use mad_core::cm::{Cm, CmError, CmEventKind, CmSlot, Parameters};
//! use mad_core::{driver::Driver, verbs::Qp};
//!
//! fn serve(cm: &mut Cm<[CmSlot; 4]>, driver: &mut dyn Driver, qp: Qp) -> Result<(), CmError> {
//!     while let Some(event) = cm.next_event() {
//!         match event.kind() {
//!             CmEventKind::Request => cm.accept(driver, event.id(), qp, &Parameters::new())?,
//!             CmEventKind::Established => println!("ready to send"),
//!             _ if event.is_last() => println!("the QP is free again"),
//!             _ => {}
//!         }
//!     }
//!     Ok(())
//! }
//! ```

mod actions;
mod alternate;
mod calls;
mod connection;
mod error;
mod event;
mod event_queue;
mod exchange;
mod failover;
mod handshake;
mod io;
mod ip;
mod manager;
mod map;
mod options;
mod outbox;
mod path;
mod queue_pair;
mod receive;
mod sidr;
mod table;
mod teardown;
mod terms;

pub use connection::{Connection, ConnectionState};
pub use error::{CmError, PathError};
pub use event::{CmEvent, CmEventKind, CmId};
pub use ip::PortSpace;
pub use options::{Listen, Parameters, Request};
pub use table::CmSlot;

use self::failover::Failover;
use self::manager::{Manager, State};
use crate::driver::Driver;
use crate::slots::MAX_SLOTS;
use crate::wire::Gid;
use crate::{AgentId, Instant, MadService};

/// Whatever holds the [`CmSlot`]s: an array, a `&mut [CmSlot]` or any vector.
pub trait CmSlots: AsRef<[CmSlot]> + AsMut<[CmSlot]> {}

impl<S: AsRef<[CmSlot]> + AsMut<[CmSlot]>> CmSlots for S {}

/// The connection manager of one device. It serves all the ports, as a path can migrate between
/// them.
///
/// Each listener takes one of its [slots](CmSlots), and so does each connection, until its
/// [last event](CmEvent::is_last) is taken. There is room for as many waiting events as there are
/// slots; while that is full, the CM reads no messages.
///
/// ```
/// use mad_core::cm::{Cm, CmError, CmId, CmSlot, Request};
/// use mad_core::wire::{PathRecord, ServiceId};
/// use mad_core::{driver::Driver, verbs::Qp};
///
/// /// Both paths come from the SA, and the QP is in RESET. `Established` follows.
/// fn call(
///     cm: &mut Cm<[CmSlot; 4]>,
///     driver: &mut dyn Driver,
///     qp: Qp,
///     [primary, spare]: &[PathRecord; 2],
/// ) -> Result<CmId, CmError> {
///     cm.connect(driver, qp, &Request::new(ServiceId::new(0x1234), primary).alternate(spare).protected())
/// }
/// ```
pub struct Cm<S: ?Sized> {
    /// It is made at the first use, as a `const fn` cannot reach the slots.
    state: Option<State>,
    seed: u64,
    failover: Option<&'static dyn Failover>,
    slots: S,
}

static_assertions::assert_impl_all!(Cm<&'static mut [CmSlot]>: Send, Sync);

impl<S> Cm<S> {
    /// A connection manager on no port. Whatever the slots held is forgotten.
    ///
    /// The seed varies its communication ids and PSNs. Give a random number, or the time: a peer
    /// that outlives a reboot takes a request with an old id for a repeat, and ignores it.
    pub const fn new(slots: S, seed: u64) -> Self {
        Self { state: None, seed, failover: Some(&failover::Enabled), slots }
    }

    /// [`new`](Self::new) for firmware that is short of flash, as it links none of the code for
    /// failover. It acts as on a device that cannot migrate: it declines a peer's alternate paths,
    /// and refuses to send any.
    #[inline(always)]
    pub const fn without_failover(slots: S, seed: u64) -> Self {
        Self { state: None, seed, failover: None, slots }
    }
}

impl<S: CmSlots + ?Sized> Cm<S> {
    fn manager(&mut self) -> Manager<'_> {
        let slots = self.slots.as_mut();
        let len = slots.len().min(MAX_SLOTS);
        let slots = slots.get_mut(..len).unwrap_or_default();
        let state = match &mut self.state {
            Some(state) => state,
            none => State::start(none, slots, self.seed, self.failover),
        };
        Manager { state, slots }
    }

    /// How many slots it has.
    pub fn capacity(&self) -> usize {
        self.slots.as_ref().len()
    }

    /// How many of them are in use. One that has been destroyed stays so until its peer has been
    /// told and TIMEWAIT is over.
    pub fn slots_in_use(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.table.in_use as usize)
    }

    /// Registers the CM's agent on a port, with a quarter of its
    /// [`receives`](crate::Limits::receives), and has the port advertise a CM.
    ///
    /// # Errors
    ///
    /// The port has no room for the agent, another owns the CM class, or its number is above 4.
    pub fn attach(
        &mut self,
        port: &mut (impl MadService + ?Sized),
        driver: &mut dyn Driver,
    ) -> Result<(), crate::Error> {
        io::attach(&mut self.manager(), port, driver)
    }

    pub(crate) fn agent(&self, port: u8) -> Option<AgentId> {
        Some(self.state.as_ref()?.attachments.get(usize::from(port))?.as_ref()?.agent)
    }

    /// Whether it has a use for the SA's notices of ports that come and go.
    pub(crate) fn watches_paths(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.paths.len != 0)
    }

    /// The port with this GID has come or gone, or any may have.
    pub(crate) fn hear(&mut self, gid: Option<Gid>) {
        self.manager().check_paths(gid);
    }

    /// Forgets a port that is being closed, and every connection that has a path through it. Their
    /// ids end with no event and their peers are not told: for that, destroy them and poll first.
    /// Listeners stay.
    pub fn detach(&mut self, port: u8, driver: &mut dyn Driver) {
        io::detach(&mut self.manager(), port, driver);
    }

    /// Takes the port's messages and the device's connection events, runs timers, moves managed
    /// QPs and sends. Call it after each [`Port::poll`](crate::Port::poll) of each attached port.
    ///
    /// It handles at most `budget` timers and device events, and returns how much it did in all.
    pub fn poll(
        &mut self,
        now: Instant,
        mut port: &mut (impl MadService + ?Sized),
        driver: &mut dyn Driver,
        budget: usize,
    ) -> usize {
        io::poll(&mut self.manager(), now, &mut port, driver, budget.max(1)).unwrap_or(0)
    }

    /// When to poll next; `None` if there is no need. Ask again after any call that changes the
    /// CM, [`next_event`](Self::next_event) included.
    pub fn next_deadline(&self) -> Option<Instant> {
        io::next_deadline(self.state.as_ref()?)
    }

    /// The oldest event.
    pub fn next_event(&mut self) -> Option<CmEvent> {
        self.manager().next_event()
    }

    /// A connection or a listener as it is now, which may be ahead of the events not yet taken.
    ///
    /// # Errors
    ///
    /// [`CmError::Stale`].
    pub fn connection(&self, id: CmId) -> Result<&Connection, CmError> {
        let slot = self.slots.as_ref().get(id.index as usize).filter(|slot| slot.is(id));
        let slot = slot.filter(|_| self.state.is_some());
        slot.map(|slot| &slot.connection).ok_or(CmError::Stale)
    }
}

debug_with!([S] Cm<S>, |it| slots_in_use: it.state.as_ref().map_or(0, |state| state.table.in_use));
