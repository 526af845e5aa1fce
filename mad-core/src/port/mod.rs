//! The dispatcher: one port's QP0 and QP1, its agents, and their sends.
//!
//! This file is the public face. Each call cuts the arena into tables and hands over to
//! [`Dispatcher`], whose methods are spread over the other files by subject.

mod accept;
mod agents;
mod arena;
mod completions;
mod config;
mod counters;
mod delivery;
mod dispatcher;
mod error;
mod events;
mod lifecycle;
mod list;
mod matching;
mod options;
mod posting;
mod queue;
mod receive;
mod records;
mod recovery;
mod registration;
mod rmpp;
mod service;
mod state;
mod timers;

use core::fmt;
use core::time::Duration;

pub use config::{Limits, PortConfig};
pub use counters::Counter;
pub use error::{Error, StorageError};
pub use events::{Event, QpEvent, Received, Refusal, SendDone, SendFailure};
pub use options::{SendOptions, TidPolicy};
pub use registration::{Registration, RegistrationError};
pub(crate) use service::Service;

use self::arena::Layout;
use self::dispatcher::Dispatcher;
use self::state::{Device, State};
use crate::Instant;
use crate::driver::{Driver, DriverError, PortAttributes};
use crate::wire::Mad;

/// The bytes in which a port keeps its tables: an array, a `&mut [u8]`, a `Box<[u8]>`, a kernel
/// vector. They need no alignment and no clearing.
pub trait Storage: AsRef<[u8]> + AsMut<[u8]> {}

impl<S: AsRef<[u8]> + AsMut<[u8]>> Storage for S {}

/// Names a registered agent. After its [`Event::Closed`] it names nothing, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AgentId {
    index: u32,
    generation: u32,
}

/// Names an accepted send. After its [`SendDone`] it names nothing, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SendId {
    index: u32,
    generation: u32,
}

/// The MAD layer of one port.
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
        let started = port.dispatcher().as_mut().ok_or(SHRUNK_STORAGE).and_then(|dispatcher| {
            dispatcher.format();
            Ok(dispatcher.start(driver)?)
        });
        match started {
            Ok(()) => Ok(port),
            Err(error) => {
                driver.close_port(config.number());
                Err(StorageError { error, storage: port.storage })
            }
        }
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
        if self.state.device == Device::Open {
            driver.close_port(self.number());
        }
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.shut_down();
        }
        let mut index = 0;
        while let Some(agent) = self.agent_at(index) {
            match self.next_event(agent) {
                Some(event) => on_event(agent, event),
                None => index = index.wrapping_add(1),
            }
        }
    }

    fn agent_at(&self, index: u32) -> Option<AgentId> {
        let (_, agents) = self.state.layout.view(self.storage.as_ref())?;
        Some(agents.lookup(index)?.handle(index))
    }

    /// Moves into larger storage and gives back the old. Every id, send and event stays valid.
    /// Agents keep the quotas that they have. While no [long message](Self::long_bytes_in_use) is
    /// held, [`Limits::long_bytes`] may also be lowered, though not to 0.
    ///
    /// # Errors
    ///
    /// Any other limit is lower than before, or the storage is too small. The port is unchanged.
    pub fn grow(&mut self, limits: Limits, mut storage: S) -> Result<S, StorageError<S>> {
        let layout = Layout::of(limits);
        let mut least = self.limits();
        if self.long_bytes_in_use() == 0 {
            least.blocks = least.blocks.min(1);
        }
        let fits = match limits.max(least) == limits {
            true => check_size(limits, storage.as_ref()),
            false => Err(Error::CannotShrink),
        };
        let moved = fits.and_then(|()| {
            let old = self.dispatcher().ok_or(SHRUNK_STORAGE)?;
            let tables = layout.cut(storage.as_mut()).ok_or(SHRUNK_STORAGE)?;
            if old.state.blocks_in_use == 0 {
                (old.state.free_blocks, old.state.blocks_touched) = (records::NIL, 0);
            }
            Dispatcher { state: old.state, tables }.move_from(&old.tables);
            Ok(())
        });
        if let Err(error) = moved {
            return Err(StorageError { error, storage });
        }
        self.state.layout = layout;
        self.state.config = self.state.config.with_limits(limits);
        Ok(core::mem::replace(&mut self.storage, storage))
    }

    #[inline]
    fn dispatcher(&mut self) -> Option<Dispatcher<'_>> {
        Dispatcher::new(&mut self.state, self.storage.as_mut())
    }

    /// Does the I/O: takes completions and events, runs timers and recovery, and posts.
    ///
    /// It handles at most `budget` each of completions, timeouts, local SMPs and sends for each
    /// QP, and returns how much it did in all. Call it when the device interrupts and at
    /// [`next_deadline`](Self::next_deadline), or simply in a loop.
    pub fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        self.state.now = self.state.now.max(now);
        self.dispatcher().as_mut().map_or(0, |dispatcher| dispatcher.poll(driver, budget.max(1)))
    }

    /// When to poll next if the device reports nothing; `None` if there is no need.
    ///
    /// Queued sends and work left over by the budget are due now, so ask again after any call
    /// that changes the port.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.state.next_deadline()
    }

    /// Adds an agent.
    ///
    /// # Errors
    ///
    /// [`Error::Registration`]. A refused agent holds nothing, not even its other methods.
    pub fn register(&mut self, registration: Registration) -> Result<AgentId, Error> {
        Ok(self.dispatcher().as_mut().ok_or(SHRUNK_STORAGE)?.register(&registration)?)
    }

    /// Removes an agent without waiting. Its methods are free at once, its sends are cancelled
    /// and the requests that wait for it are dropped.
    ///
    /// Go on taking its events until [`Event::Closed`], which comes when the hardware has let go
    /// of its last send and which frees its place.
    ///
    /// # Errors
    ///
    /// [`Error::StaleAgent`].
    pub fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        let dispatcher = &mut self.dispatcher().ok_or(SHRUNK_STORAGE)?;
        let index = dispatcher.open_agent(agent)?;
        dispatcher.unregister(index);
        Ok(())
    }

    /// Copies a MAD into the queue; the next poll posts it. It ends with exactly one
    /// [`Event::SendDone`].
    ///
    /// To reply, send [`Mad::response`] to [`Received::source`]. If the port runs RMPP for the
    /// agent, a MAD with RMPP active is a [long message](Self::send_long) of one segment.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    pub fn send(
        &mut self,
        agent: AgentId,
        mad: &Mad,
        options: impl Into<SendOptions>,
    ) -> Result<SendId, Error> {
        self.dispatcher().as_mut().ok_or(SHRUNK_STORAGE)?.send(agent, mad, &options.into())
    }

    /// Copies a long message in, and sends it as an RMPP transfer.
    ///
    /// The message has the MAD, RMPP and class headers once, as [`Mad::headers`] gives them, and
    /// then all the data. The port fills in the RMPP header.
    ///
    /// The options' timeout, or at most two seconds, is the wait for each acknowledgement, and any
    /// progress restores the retries. A request with a timeout then awaits its response; any other
    /// message ends with its last acknowledgement.
    ///
    /// # Errors
    ///
    /// The send was not accepted, and no event follows.
    pub fn send_long(
        &mut self,
        agent: AgentId,
        message: &[u8],
        options: impl Into<SendOptions>,
    ) -> Result<SendId, Error> {
        self.dispatcher().as_mut().ok_or(SHRUNK_STORAGE)?.send_long(agent, message, &options.into())
    }

    /// Copies from `offset` of a received message, long or not, and says how many bytes.
    ///
    /// A long message lasts until its agent's next call of [`next_event`](Self::next_event). It
    /// can be read in pieces at no extra cost, if they are in order.
    ///
    /// # Errors
    ///
    /// [`Error::MessageGone`].
    pub fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.dispatcher().as_mut().ok_or(SHRUNK_STORAGE)?.read_message(received, offset, into)
    }

    /// Ends a send with [`SendFailure::Cancelled`], once the hardware has let go of it. One that
    /// is still queued is never transmitted, and a later response is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::SendEnded`].
    pub fn cancel(&mut self, send: SendId) -> Result<(), Error> {
        let dispatcher = &mut self.dispatcher().ok_or(SHRUNK_STORAGE)?;
        let index = dispatcher.open_send(send)?;
        dispatcher.cancel(index);
        Ok(())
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
        self.state.now = self.state.now.max(now);
        self.dispatcher()
            .as_mut()
            .ok_or(SHRUNK_STORAGE)?
            .set_timeout(send, crate::time::nanos(timeout))
    }

    /// The agent's oldest event; `None` if it has none or its id is stale. Port and QP events go
    /// ahead of MADs.
    pub fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        // Most calls find nothing, and that can be seen without cutting the other tables.
        let (_, agents) = self.state.layout.view(self.storage.as_ref())?;
        let record = agents.lookup(agent.index).filter(|record| record.is(agent))?;
        if record.loan != 0 {
            self.end_loan(agent);
        } else if record.is_quiet() {
            return None;
        }
        self.dispatcher().as_mut()?.next_event(agent)
    }

    #[cold]
    fn end_loan(&mut self, agent: AgentId) {
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.end_loan(agent.index);
        }
    }

    /// Has the next poll try again to rebuild any QP that was [lost](QpEvent::Lost).
    pub fn rebuild(&mut self) {
        if let Some(dispatcher) = &mut self.dispatcher() {
            dispatcher.rebuild();
        }
    }

    /// The port's number.
    pub fn number(&self) -> u8 {
        self.state.config.number()
    }

    /// The sizes of its tables.
    pub fn limits(&self) -> Limits {
        self.state.config.limits()
    }

    /// How much of [`Limits::long_bytes`] is taken, by messages going out and coming in.
    pub fn long_bytes_in_use(&self) -> usize {
        Limits { blocks: self.state.blocks_in_use, ..Limits::SMALL }.long_bytes()
    }

    /// Its state and addresses, as of the driver's last event.
    pub fn attributes(&self) -> PortAttributes {
        self.state.attributes
    }

    /// The places of [`Limits::sends`] that are in use.
    pub fn open_sends(&self) -> usize {
        self.state.sends_in_use as usize
    }

    /// One of its counters.
    pub fn counter(&self, counter: Counter) -> u64 {
        self.state.layout.view(self.storage.as_ref()).map_or(0, |(counts, _)| counts.get(counter))
    }

    /// The requests dropped because this agent's queue was full.
    ///
    /// # Errors
    ///
    /// [`Error::StaleAgent`].
    pub fn dropped_requests(&self, agent: AgentId) -> Result<u64, Error> {
        let (_, agents) = self.state.layout.view(self.storage.as_ref()).ok_or(SHRUNK_STORAGE)?;
        let record = agents.lookup(agent.index).filter(|record| record.is(agent));
        record.map(|record| record.dropped).ok_or(Error::StaleAgent)
    }

    /// What the driver last said when it refused a post or a command during a poll.
    pub fn last_driver_error(&self) -> Option<DriverError> {
        self.state.last_driver_error
    }
}

/// Only storage whose length changes between calls can cause this.
const SHRUNK_STORAGE: Error = Error::ArenaTooSmall { needed: 1, given: 0 };

impl<S> fmt::Debug for Port<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port")
            .field("config", &self.state.config)
            .field("attributes", &self.state.attributes)
            .field("open_sends", &self.state.sends_in_use)
            .finish_non_exhaustive()
    }
}
