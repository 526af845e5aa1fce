//! The dispatcher: one port's QP0 and QP1, its agents, and their sends.
//!
//! This file is the public face. Each call cuts the `arena` into tables for the `dispatcher`, which
//! joins these parts. A send comes in through `admission`, and a MAD through `receive`.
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
//! The usual way of a MAD is forced inline, and has its [`SHORTCUTS`], only on 64-bit CPUs. On the
//! others, code space is dearer.
//!
//! A wait starts in a list, and moves to a heap only if it outlasts the list's earliest deadline. So
//! `next_deadline` can be early, and is never late.
//!
//! # A send's life
//!
//! ```text
//!            +-> local SMP ---------------------+
//! backlog ---+                                  +--> waiting --> retry, or the end
//!            +-> queued ----> in the hardware --+
//!                                ^   |
//!                               flushed
//! ```
//!
//! Every accepted send ends exactly once. If its outcome is settled while the hardware has it, by a
//! response or a cancel, the end waits for the completion.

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
mod queue_pair;
mod receive;
mod receive_queue;
mod rmpp;
mod send_queue;
mod slot;
mod tids;
mod timeouts;
mod transactions;

use core::time::Duration;

pub use config::{Limits, PortConfig};
pub use counters::Counter;

use self::agent::Agent;
use self::arena::Layout;
use self::dispatcher::{Dispatcher, State};
use self::receive::Respond;
use crate::driver::{Driver, DriverError, PortAttributes};
use crate::wire::Mad;
use crate::wire::field::copy_prefix;
use crate::{
    Address, AgentId, Capacity, Error, Event, Instant, MadService, Received, Registration, SendId,
    SendOptions, StorageError,
};

/// Whether usual cases have code of their own, which does what the general code would, sooner.
const SHORTCUTS: bool = cfg!(target_pointer_width = "64");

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

fn check_size(limits: &Limits, given: usize) -> Result<(), Error> {
    let needed = limits.arena_len();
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
        let mut port = Self { state: State::new(&config, now), storage };
        match port.start(driver) {
            Ok(()) => Ok(port),
            Err(error) => Err(StorageError { error, storage: port.storage }),
        }
    }

    /// Apart from `open`, whose frame holds the port.
    #[inline(never)]
    fn start(&mut self, driver: &mut dyn Driver) -> Result<(), Error> {
        check_size(&self.limits(), self.storage.as_ref().len())?;
        self.dispatcher().as_mut().ok_or_else(shrunk_storage)?.start(driver);
        self.state.last_error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Callers borrow it where it is made, as moving it would cost each of them code.
    #[inline(always)]
    fn dispatcher(&mut self) -> Option<Dispatcher<'_>> {
        Dispatcher::cut(&mut self.state, self.storage.as_mut())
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
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.shut_down(driver);
            let mut index = 0;
            while let Some(&mut Agent { generation, .. }) = dispatcher.sends.agents.get(index) {
                match dispatcher.next_event(AgentId { index, generation }) {
                    Some(event) => on_event(AgentId { index, generation }, event),
                    None => index = index.wrapping_add(1),
                }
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
        match self.state.move_tables(self.storage.as_mut(), storage.as_mut(), &limits) {
            Ok(()) => Ok(core::mem::replace(&mut self.storage, storage)),
            Err(error) => Err(StorageError { error, storage }),
        }
    }

    /// Does the I/O: takes completions and events, runs timers and recovery, and posts.
    ///
    /// It handles at most `budget` each of completions, timeouts, local SMPs and sends for each
    /// QP, and returns how much it did in all. Call it when the device interrupts and at
    /// [`next_deadline`](Self::next_deadline), or simply in a loop.
    pub fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        self.state.sends.now = self.state.sends.now.max(now);
        self.dispatcher().as_mut().map_or(0, |it| it.poll(driver, budget.max(1)))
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
        self.add_agent(&registration)
    }

    pub(crate) fn add_agent(&mut self, registration: &Registration) -> Result<AgentId, Error> {
        let dispatcher = &mut self.dispatcher();
        let Dispatcher { sends, device, .. } = dispatcher.as_mut().ok_or_else(shrunk_storage)?;
        Ok(sends.agents.register(registration, device)?)
    }

    /// As [`MadService::unregister`].
    pub fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        self.dispatcher().as_mut().and_then(|it| it.unregister(agent)).ok_or(Error::StaleAgent)
    }

    /// As [`MadService::send`]. The next poll posts it.
    #[inline]
    pub fn send(
        &mut self,
        agent: AgentId,
        mad: &Mad,
        options: impl Into<SendOptions>,
    ) -> Result<SendId, Error> {
        admission::send(&mut self.state, self.storage.as_mut(), agent, mad, &options.into())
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
        MadService::send_long(self, agent, message, options.into())
    }

    /// As [`MadService::reply_long`].
    pub fn reply_long(
        &mut self,
        agent: AgentId,
        request: &Received,
        data: &[&[u8]],
    ) -> Result<SendId, Error> {
        MadService::reply_long(self, agent, request, data)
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
        let engine = self.limits().rmpp.ok_or(Error::MessageGone)?;
        let read =
            self.dispatcher().and_then(|mut it| (engine.read)(&mut it, received, offset, into));
        read.map(|()| count).ok_or(Error::MessageGone)
    }

    /// As [`MadService::cancel`].
    pub fn cancel(&mut self, send: SendId) -> Result<(), Error> {
        let dispatcher = &mut self.dispatcher();
        let dispatcher = dispatcher.as_mut().ok_or(Error::SendEnded)?;
        dispatcher.sends.unsettled(send).ok_or(Error::SendEnded)?;
        dispatcher.cancel(send.index);
        Ok(())
    }

    /// The TID of a send that has not ended.
    pub fn tid(&mut self, send: SendId) -> Option<u64> {
        Some(self.dispatcher().as_mut()?.sends.unsettled(send)?.mad().tid())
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
        let timeout = crate::time::nanos(timeout);
        self.dispatcher().as_mut().ok_or(Error::SendEnded)?.sends.set_timeout(send, timeout)
    }

    /// As [`MadService::next_event`].
    #[inline]
    pub fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        if SHORTCUTS
            && let ((_, agents, slots), _) = self.state.layout.cut_front(self.storage.as_mut())?
            && let Some(record) = agents.get(agent.index)
            && record.generation == agent.generation
            && record.is_plain()
        {
            return record.take_event(slots, record.events.first()?, None);
        }
        dispatcher::next_event(&mut self.state, self.storage.as_mut(), agent)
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
        self.state.layout.open_sends(self.storage.as_ref()).unwrap_or(0) as usize
    }

    /// One of its counters.
    pub fn counter(&self, counter: Counter) -> u64 {
        Layout::counts(self.storage.as_ref()).map_or(0, |counts| counts.get(counter))
    }

    /// The requests dropped because this agent's queue was full.
    ///
    /// # Errors
    ///
    /// [`Error::StaleAgent`].
    pub fn dropped_requests(&self, agent: AgentId) -> Result<u64, Error> {
        let record = self.state.layout.agent(self.storage.as_ref(), agent.index);
        record.filter(|it| it.is(agent)).map(|it| it.dropped).ok_or(Error::StaleAgent)
    }

    /// What the driver last said when it refused a post or a command during a poll.
    pub fn last_driver_error(&self) -> Option<DriverError> {
        self.state.last_error
    }
}

/// For the software SMA and PMA.
impl<S: Storage> Port<S> {
    /// Posts what has been queued since the poll, so that it need not wait for the next.
    pub(crate) fn post_queued(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        self.dispatcher().as_mut().map_or(0, |it| it.post(driver, budget))
    }

    /// Sends a MAD from the room kept for replies, which agents cannot use up.
    pub(crate) fn send_own(&mut self, mad: &mut Mad, address: &Address) {
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.send_own(mad, address);
        }
    }

    /// Answers the agent's requests while there is room for the replies, and says how many.
    pub(crate) fn serve(&mut self, agent: AgentId, respond: Respond<'_>) -> usize {
        self.dispatcher().as_mut().map_or(0, |it| receive::serve(it, agent, respond))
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

    fn send_vectored(
        &mut self,
        agent: AgentId,
        headers: &Mad,
        data: &[&[u8]],
        options: SendOptions,
    ) -> Result<SendId, Error> {
        let engine = self.limits().rmpp.ok_or(Error::AgentHasNoRmpp)?;
        let dispatcher = &mut self.dispatcher().ok_or_else(shrunk_storage)?;
        (engine.send)(dispatcher, agent, headers, data, &options)
    }

    fn send_unsignaled(&mut self, _: AgentId, reply: &Mad, to: Address) {
        self.send_own(&mut { *reply }, &to);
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
fn shrunk_storage() -> Error {
    Error::ArenaTooSmall { needed: 1, given: 0 }
}

debug_with! {
    [S] Port<S>, |it| config: it.state.device.config, attributes: it.state.device.attributes
}
