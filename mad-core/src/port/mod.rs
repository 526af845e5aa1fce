//! The dispatcher: one port's QP0 and QP1, its agents, and their sends.
//!
//! This file is the public face. A send comes in through `admission`, and `poll` does the I/O.
//! Each cuts the `arena` into tables for the `dispatcher`, which joins these parts:
//!
//! | Part | Owns |
//! |---|---|
//! | `slot` | Each MAD under way |
//! | `agents` | Registrations, and each `agent`'s events |
//! | `transactions` | A send's retries and its one end, with its `timeouts` and `tids` |
//! | `queue_pair` | A QP's state and recovery, with its `send_queue` and `receive_queue` |
//! | `device` | Opening the driver's port again, and its attributes |
//! | `rmpp` | Long messages, whose data lies in `blocks` |
//!
//! The usual way of a MAD is forced inline only on 64-bit CPUs. On the others, code space is dearer.

mod admission;
mod agent;
mod agents;
mod arena;
mod blocks;
mod config;
mod counters;
mod device;
mod dispatcher;
mod io;
mod poll;
mod queue_pair;
mod receive;
mod receive_queue;
mod rmpp;
mod send_queue;
mod slot;
mod tids;
mod timeouts;
mod transactions;

use core::fmt;
use core::time::Duration;

pub(crate) use agents::Service;
pub use config::{Limits, PortConfig};
pub use counters::Counter;

use self::admission::{admit, admit_long, admit_special};
use self::dispatcher::{Dispatcher, State};
use self::slot::SendFlags;
use crate::driver::{Driver, DriverError, Incoming, MadOutcome, PortAttributes};
use crate::wire::field::copy_prefix;
use crate::wire::{Class, Mad};
use crate::{
    Address, AgentId, Capacity, Error, Event, Instant, MadService, Received, Registration,
    RmppMode, SendId, SendOptions, StorageError,
};

/// The bytes in which a port keeps its tables: an array, a `&mut [u8]`, a `Box<[u8]>`, a kernel
/// vector. They need no alignment and no clearing.
pub trait Storage: AsRef<[u8]> + AsMut<[u8]> {}

impl<S: AsRef<[u8]> + AsMut<[u8]>> Storage for S {}

/// The MAD layer of one port, over a [`Driver`]. Its calls for agents are those of [`MadService`].
///
/// It holds no lock, reads no clock and allocates nothing. Only [`open`](Self::open),
/// [`poll`](Self::poll) and [`close`](Self::close) call the driver, and no call runs an agent's
/// code. Dropping a port leaves the driver's QPs open, so close it.
///
/// ```
/// # use mad_core::{driver::Driver, wire::*, *};
/// # use core::time::Duration;
/// fn own_guid(driver: &mut dyn Driver, clock: fn() -> Instant) -> Result<Option<Guid>, Error> {
///     let mut arena = [0; Limits::SMALL.arena_len()];
///     let mut port = Port::open(clock(), driver, PortConfig::new(1, Limits::SMALL), &mut arena[..])?;
///     let agent = port.register(Registration::smi())?;
///
///     let get = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &DirectedPath::local());
///     let options = SendOptions::to(Address::DIRECTED).timeout(Duration::from_millis(100));
///     port.send(agent, &get, options)?;
///
///     let guid = loop {
///         port.poll(clock(), driver, 16);
///         match port.next_event(agent) {
///             Some(Event::Received(answer)) => break Some(answer.mad().attribute::<NodeInfo>()),
///             Some(Event::SendDone(_)) => break None,
///             _ => {}
///         }
///     };
///     port.close(driver, |_, _| {});
///     Ok(guid.map(|info| info.node_guid()))
/// }
/// ```
pub struct Port<S> {
    state: State,
    storage: S,
}

static_assertions::assert_impl_all!(Port<&'static mut [u8]>: Send, Sync);
static_assertions::const_assert!(Limits::SMALL.arena_len() <= 8 * 1024);

fn check_size(limits: Limits, storage: &[u8]) -> Result<(), Error> {
    let (needed, given) = (limits.arena_len(), storage.len());
    if given < needed { Err(Error::ArenaTooSmall { needed, given }) } else { Ok(()) }
}

impl<S: Storage> Port<S> {
    /// Opens the port at the driver, takes QP0 and QP1 from RESET to RTS and fills their receive
    /// queues. If the driver answers "again", later polls finish the job and sends wait for it.
    ///
    /// # Errors
    ///
    /// The storage is too small or the driver failed. The driver's port is closed again.
    #[inline(never)]
    pub fn open(
        now: Instant,
        driver: &mut dyn Driver,
        config: PortConfig,
        storage: S,
    ) -> Result<Self, StorageError<S>> {
        let opened = check_size(config.limits(), storage.as_ref())
            .and_then(|()| Ok(driver.open_port(config.number(), config.depths())?));
        let mut port = match opened {
            Ok(opened) => Self { state: State::new(config, now, opened), storage },
            Err(error) => return Err(StorageError { error, storage }),
        };
        match port.start(driver) {
            Ok(()) => Ok(port),
            Err(error) => {
                driver.close_port(config.number());
                Err(StorageError { error, storage: port.storage })
            }
        }
    }

    /// Apart from `open`, whose frame holds the port.
    #[inline(never)]
    fn start(&mut self, driver: &mut dyn Driver) -> Result<(), Error> {
        self.with(|dispatcher| Ok(dispatcher.start(driver)?))
    }

    /// Closes the port at the driver and gives back the storage.
    ///
    /// Agents that are still registered are unregistered, and `on_event` gets what they had not
    /// yet heard, so every send still ends exactly once. Unpolled receives are dropped, and of a
    /// long message only the first segment can still be read.
    #[inline(always)]
    pub fn close(mut self, driver: &mut dyn Driver, mut on_event: impl FnMut(AgentId, Event)) -> S {
        self.shut_down(driver, &mut on_event);
        self.storage
    }

    /// Apart from `close`, so that the caller's frame holds the port once and no event.
    #[inline(never)]
    fn shut_down(&mut self, driver: &mut dyn Driver, on_event: &mut dyn FnMut(AgentId, Event)) {
        if self.state.device.status() == device::Status::Open {
            driver.close_port(self.number());
        }
        if let Some(dispatcher) = &mut Dispatcher::new(&mut self.state, self.storage.as_mut()) {
            dispatcher.shut_down();
        }
        let mut index = 0;
        while let Some((_, agents, _)) = self.state.layout.view(self.storage.as_ref())
            && let Some(agent) =
                agents.peek(index).map(|it| AgentId { index, generation: it.generation })
        {
            match self.next_event(agent) {
                Some(event) => on_event(agent, event),
                None => index = index.wrapping_add(1),
            }
        }
    }

    /// Moves into larger storage and gives back the old. Every id, send and event stays valid.
    /// Agents keep the quotas that they have. While no [long message](Self::long_bytes_in_use) is
    /// held, [`Limits::long_bytes`] may also be lowered, though not to 0.
    ///
    /// # Errors
    ///
    /// Any other limit is lower than before, or the storage is too small. The port is unchanged.
    pub fn grow(&mut self, limits: Limits, mut storage: S) -> Result<S, StorageError<S>> {
        let mut least = self.limits();
        if self.long_bytes_in_use() == 0 {
            least.blocks = least.blocks.min(1);
        }
        let moved = match limits.max(least) == limits {
            true => check_size(limits, storage.as_ref()),
            false => Err(Error::CannotShrink),
        }
        .and_then(|()| {
            let moved = self.state.move_tables(self.storage.as_mut(), storage.as_mut(), limits);
            moved.ok_or(SHRUNK_STORAGE)
        });
        match moved {
            Ok(()) => Ok(core::mem::replace(&mut self.storage, storage)),
            Err(error) => Err(StorageError { error, storage }),
        }
    }

    /// Lends the dispatcher where it is made, as moving it would cost each caller code.
    #[inline(always)]
    fn with<T>(
        &mut self,
        call: impl FnOnce(&mut Dispatcher<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Dispatcher::new(&mut self.state, self.storage.as_mut())
            .as_mut()
            .map_or(Err(SHRUNK_STORAGE), call)
    }

    /// Does the I/O: takes completions and events, runs timers and recovery, and posts.
    ///
    /// It handles at most `budget` each of completions, timeouts, local SMPs and sends for each
    /// QP, and returns how much it did in all. Call it when the device interrupts and at
    /// [`next_deadline`](Self::next_deadline), or simply in a loop.
    pub fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        self.state.sends.now = self.state.sends.now.max(now);
        poll::poll(&mut self.state, self.storage.as_mut(), driver, budget.max(1)).unwrap_or(0)
    }

    /// When to poll next if the device reports nothing; `None` if there is no need.
    ///
    /// Queued sends and work left over by the budget are due now, so ask again after any call
    /// that changes the port.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.state.next_deadline()
    }

    /// As [`MadService::register`].
    pub fn register(&mut self, registration: Registration) -> Result<AgentId, Error> {
        let (agents, _) =
            self.state.layout.cut_agents(self.storage.as_mut()).ok_or(SHRUNK_STORAGE)?;
        Ok(agents.register(&registration, &self.state.device)?)
    }

    /// As [`MadService::unregister`].
    pub fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        self.with(|dispatcher| {
            dispatcher.sends.agents.get_open(agent)?;
            dispatcher.unregister(agent.index);
            Ok(())
        })
    }

    /// As [`MadService::send`]. The next poll posts it.
    #[inline]
    pub fn send(
        &mut self,
        agent: AgentId,
        mad: &Mad,
        options: impl Into<SendOptions>,
    ) -> Result<SendId, Error> {
        let options = &options.into();
        let (state, storage) = (&mut self.state, self.storage.as_mut());
        if mad.is_rmpp() || mad.class() == Class::SUBNET_DIRECTED_ROUTE {
            return admit_special(state, storage, agent, mad, options);
        }
        admit(state, storage, agent, mad, options, SendFlags::empty())
    }

    /// As [`MadService::send_long`].
    ///
    /// Segments have a timer of their own, which follows the measured round trip. The send fails
    /// if the receiver is silent for eight seconds, or a request if its first segment is not
    /// acknowledged within its timeouts.
    pub fn send_long(
        &mut self,
        agent: AgentId,
        message: &[u8],
        options: impl Into<SendOptions>,
    ) -> Result<SendId, Error> {
        admit_long(&mut self.state, self.storage.as_mut(), agent, message, &options.into())
    }

    /// As [`MadService::read_message`].
    pub fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        let count = received.message_len().saturating_sub(offset).min(into.len());
        let into = into.get_mut(..count).unwrap_or_default();
        if received.message_id().is_none() {
            copy_prefix(into, received.mad().as_bytes().get(offset..).unwrap_or_default());
            return Ok(count);
        }
        let offset = offset.min(received.message_len());
        self.with(|dispatcher| {
            let (engine, mut rmpp) = dispatcher.rmpp().ok_or(Error::MessageGone)?;
            (engine.read)(&mut rmpp, received, offset, into)
                .map(|()| count)
                .ok_or(Error::MessageGone)
        })
    }

    /// As [`MadService::cancel`].
    pub fn cancel(&mut self, send: SendId) -> Result<(), Error> {
        self.with(|dispatcher| {
            dispatcher.sends.unsettled(send).ok_or(Error::SendEnded)?;
            dispatcher.cancel(send.index);
            Ok(())
        })
    }

    /// Gives a send a new timeout, which also governs its later retries. If it is waiting, the
    /// wait starts again from `now`. Its retries are unchanged.
    ///
    /// # Errors
    ///
    /// [`Error::SendEnded`] or [`Error::NoTimeout`].
    pub fn set_timeout(
        &mut self,
        now: Instant,
        send: SendId,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.state.sends.now = self.state.sends.now.max(now);
        self.with(|dispatcher| dispatcher.sends.set_timeout(send, crate::time::nanos(timeout)))
    }

    /// As [`MadService::next_event`].
    #[inline]
    pub fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        let (agents, rest) = self.state.layout.cut_agents(self.storage.as_mut())?;
        let record = agents.get(agent.index).filter(|it| it.generation == agent.generation)?;
        if !record.is_plain() {
            if !record.is(agent) {
                return None;
            } else if record.rmpp == RmppMode::ByService {
                return self.next_long_event(agent);
            } else if record.next_slot().is_none() {
                return record.next_announcement();
            }
        }
        let index = record.events.first()?;
        record.take_event(self.state.layout.cut_slots(rest)?, index, None)
    }

    #[inline(never)]
    fn next_long_event(&mut self, agent: AgentId) -> Option<Event> {
        let dispatcher = &mut Dispatcher::new(&mut self.state, self.storage.as_mut());
        let (engine, mut rmpp) = dispatcher.as_mut()?.rmpp()?;
        (engine.next_event)(&mut rmpp, agent.index)
    }

    /// Has the next poll try again to rebuild any QP that was [lost](crate::QpEvent::Lost).
    pub fn rebuild(&mut self) {
        self.state.revive();
    }

    /// The port's number.
    pub fn number(&self) -> u8 {
        self.state.device.number()
    }

    /// The sizes of its tables.
    pub fn limits(&self) -> Limits {
        self.state.device.config.limits()
    }

    /// How much of [`Limits::long_bytes`] is taken, by messages going out and coming in.
    pub fn long_bytes_in_use(&self) -> usize {
        config::bytes_of(self.state.rmpp.pool.in_use)
    }

    /// Its state and addresses, as of the driver's last event.
    pub fn attributes(&self) -> PortAttributes {
        self.state.device.attributes
    }

    /// The places of [`Limits::sends`] that are in use.
    pub fn open_sends(&self) -> usize {
        self.state
            .layout
            .view(self.storage.as_ref())
            .map_or(0, |(_, _, slots)| slots.sends as usize)
    }

    /// One of its counters.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.state.layout.view(self.storage.as_ref()).map_or(0, |(counts, ..)| counts.get(counter))
    }

    /// The requests dropped because this agent's queue was full.
    ///
    /// # Errors
    ///
    /// [`Error::StaleAgent`].
    pub fn dropped_requests(&self, agent: AgentId) -> Result<u64, Error> {
        let (_, agents, _) = self.state.layout.view(self.storage.as_ref()).ok_or(SHRUNK_STORAGE)?;
        let record = agents.peek(agent.index).filter(|record| record.is(agent));
        record.map(|record| record.dropped).ok_or(Error::StaleAgent)
    }

    /// What the driver last said when it refused a post or a command during a poll.
    pub fn last_driver_error(&self) -> Option<DriverError> {
        self.state.last_error
    }
}

/// For the software SMA and PMA.
impl<S: Storage> Port<S> {
    pub(crate) fn register_service(&mut self, service: Service) -> Result<AgentId, Error> {
        let (agents, _) =
            self.state.layout.cut_agents(self.storage.as_mut()).ok_or(SHRUNK_STORAGE)?;
        Ok(agents.register_service(service, &self.state.device)?)
    }

    /// Posts what has been queued since the poll, so that it need not wait for the next.
    pub(crate) fn post_queued(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        poll::post(&mut self.state, self.storage.as_mut(), driver, budget)
    }

    /// Sends a MAD from the room kept for replies, which agents cannot use up.
    pub(crate) fn send_own(&mut self, mad: &mut Mad, address: Address) {
        if let Some(dispatcher) = &mut Dispatcher::new(&mut self.state, self.storage.as_mut()) {
            dispatcher.send_own(mad, &address);
        }
    }

    /// Answers the agent's requests while there is room for the replies, and says how many.
    pub(crate) fn serve(
        &mut self,
        agent: AgentId,
        respond: &mut dyn FnMut(&Incoming, &mut Mad) -> MadOutcome,
    ) -> usize {
        let mut served = 0usize;
        while let Some((.., slots)) = self.state.layout.view(self.storage.as_ref())
            && slots.replies < self.state.sends.reply_limit
            && let Some(event) = &self.next_event(agent)
        {
            let Event::Received(request) = event else { continue };
            let mut reply = Mad::ZERO;
            if respond(
                &Incoming::new(request.mad, request.source, request.arrival_port),
                &mut reply,
            ) == MadOutcome::Reply
            {
                self.send_own(&mut reply, request.source());
            }
            served = served.saturating_add(1);
        }
        served
    }
}

impl<S: Storage> MadService for Port<S> {
    fn number(&self) -> u8 {
        self.number()
    }

    fn attributes(&self) -> PortAttributes {
        self.attributes()
    }

    fn capacity(&self) -> Capacity {
        Capacity::DEFAULT
            .with_sends(self.limits().sends())
            .with_receives(self.limits().receives())
            .with_receive_depth(self.state.device.opened.depths().receive())
    }

    fn register(&mut self, registration: Registration) -> Result<AgentId, Error> {
        self.register(registration)
    }

    fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        self.unregister(agent)
    }

    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error> {
        self.send(agent, mad, options)
    }

    fn send_long(
        &mut self,
        agent: AgentId,
        message: &[u8],
        options: SendOptions,
    ) -> Result<SendId, Error> {
        self.send_long(agent, message, options)
    }

    fn send_unsignaled(&mut self, _: AgentId, reply: &Mad, to: Address) {
        self.send_own(&mut { *reply }, to);
    }

    fn cancel(&mut self, send: SendId) -> Result<(), Error> {
        self.cancel(send)
    }

    fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        self.next_event(agent)
    }

    fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.read_message(received, offset, into)
    }
}

/// Only storage whose length changes between calls can cause this.
const SHRUNK_STORAGE: Error = Error::ArenaTooSmall { needed: 1, given: 0 };

impl<S> fmt::Debug for Port<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port")
            .field("config", &self.state.device.config)
            .field("attributes", &self.state.device.attributes)
            .finish_non_exhaustive()
    }
}
