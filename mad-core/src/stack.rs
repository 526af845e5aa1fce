//! A device's ports and services behind one `poll`.

use core::marker::PhantomData;

use crate::cm::{Cm, CmSlot, CmSlots};
use crate::driver::{Driver, DriverError};
use crate::sa::{SaClient, SaSlot, SaSlots};
use crate::time::earliest;
use crate::{
    AgentId, Error, Event, Instant, Pma, Port, PortConfig, RegistrationError, Sma, Storage,
};

/// One port of a [`Stack`]: its settings and storage, and while it is open, its services.
#[derive(Debug)]
pub struct StackPort<S> {
    config: PortConfig,
    /// The storage is here or in the port, never both.
    idle_storage: Option<S>,
    port: Option<Port<S>>,
    sma: Option<Sma>,
    pma: Option<Pma>,
    /// Only `new` names it, so that a program with only Ethernet ports does not link the agents.
    serve: Option<Serve<S>>,
}

type Serve<S> = fn(&mut StackPort<S>, Instant, &mut dyn Driver, usize) -> Option<usize>;

impl<S: Storage> StackPort<S> {
    /// A port that is not yet open.
    pub const fn new(config: PortConfig, storage: S) -> Self {
        Self::closed(config, storage, Some(Self::serve))
    }

    /// [`new`](Self::new) for an Ethernet port. It links no SMA or PMA, and so does not open on a
    /// driver that needs them.
    pub const fn ethernet(config: PortConfig, storage: S) -> Self {
        Self::closed(config, storage, None)
    }

    const fn closed(config: PortConfig, storage: S, serve: Option<Serve<S>>) -> Self {
        Self { config, idle_storage: Some(storage), port: None, sma: None, pma: None, serve }
    }

    /// Its frame holds a port, so it shares that with nothing.
    #[inline(never)]
    fn open(&mut self, now: Instant, driver: &mut dyn Driver) -> Result<(), Error> {
        let Some(storage) = self.idle_storage.take() else { return Ok(()) };
        match Port::open(now, driver, self.config, storage) {
            Ok(port) => self.port = Some(port),
            Err(refusal) => {
                self.idle_storage = Some(refusal.storage);
                return Err(refusal.error);
            }
        }
        if driver.management().is_some() { self.attach_agents() } else { Ok(()) }
    }

    #[inline(never)]
    fn attach_agents(&mut self) -> Result<(), Error> {
        let Some(port) = &mut self.port else { return Ok(()) };
        self.serve.ok_or(DriverError::Invalid("the port needs an SMA; use StackPort::new"))?;
        self.sma = match Sma::attach(port) {
            Err(Error::Registration(RegistrationError::NoSmi)) => None,
            other => Some(other?),
        };
        self.pma = Some(Pma::attach(port)?);
        Ok(())
    }

    fn close(&mut self, driver: &mut dyn Driver, on_event: &mut dyn FnMut(u8, AgentId, Event)) {
        let Some(port) = self.port.take() else { return };
        let number = port.number();
        let services =
            [self.sma.take().map(|sma| sma.agent()), self.pma.take().map(|pma| pma.agent())];
        self.config = self.config.with_limits(port.limits());
        self.idle_storage = Some(port.close(driver, |agent, event| {
            if !services.contains(&Some(agent)) {
                on_event(number, agent, event);
            }
        }));
    }

    fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        let Some(port) = &mut self.port else { return 0 };
        let polled = port.poll(now, driver, budget);
        let served = self.serve.and_then(|serve| serve(self, now, driver, budget));
        polled.saturating_add(served.unwrap_or(0))
    }

    fn serve(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> Option<usize> {
        let (port, device) = (self.port.as_mut()?, driver.management()?);
        let by_sma = self.sma.as_mut().map_or(0, |sma| sma.poll(now, port, device));
        let by_pma = self.pma.as_mut().map_or(0, |pma| pma.poll(port, device));
        let served = by_sma.saturating_add(by_pma);
        let posted = if served == 0 { 0 } else { port.post_queued(driver, budget) };
        Some(served.saturating_add(posted))
    }

    fn next_deadline(&self) -> Option<Instant> {
        earliest(
            self.port.as_ref()?.next_deadline(),
            self.sma.as_ref().and_then(Sma::next_deadline),
        )
    }
}

/// The ports of one device and its services: a software SMA and PMA on each port if the driver
/// needs them, and an SA client and a connection manager if it is given them.
///
/// `P` holds the ports: an array, or any vector of [`StackPort`]s. `A` and `C` hold the slots of
/// the SA client and the CM; a stack without them links none of their code. The stack keeps all
/// its storage while it is closed, so it can be opened again after a failure or a reset of the
/// device.
///
/// ```
/// # use mad_core::{cm::*, driver::Driver, sa::*, *};
/// const LIMITS: Limits = Limits::SMALL.with_agents(6).with_receives(16);
///
/// fn run(driver: &mut dyn Driver, clock: fn() -> Instant, arenas: [&mut [u8]; 2]) -> Error {
///     let [first, second] = arenas;
///     let mut stack = Stack::new([
///         StackPort::new(PortConfig::new(1, LIMITS), first),
///         StackPort::new(PortConfig::new(2, LIMITS), second),
///     ])
///     .with_sa(SaClient::new([SaSlot::EMPTY; 2]))
///     .with_cm(Cm::new([CmSlot::EMPTY; 4], clock().as_nanos()));
///     if let Err(error) = stack.open(clock(), driver) {
///         return error;
///     }
///     loop {
///         stack.poll(clock(), driver, 16);
///         while let Some(event) = stack.cm().next_event() {
///             println!("{}", event.kind());
///         }
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Stack<S, P, A = [SaSlot; 0], C = [CmSlot; 0]> {
    ports: P,
    sa: SaClient<A>,
    cm: Cm<C>,
    storage: PhantomData<S>,
}

// The builders are inlined, so that a chain of them keeps no stacks in its frame.
impl<S, P> Stack<S, P> {
    /// A closed stack.
    #[inline(always)]
    pub const fn new(ports: P) -> Self {
        Self { ports, sa: SaClient::new([]), cm: Cm::without_failover([], 0), storage: PhantomData }
    }
}

impl<S, P, C> Stack<S, P, [SaSlot; 0], C> {
    /// Adds an SA client. It takes one of each port's [`agents`](crate::Limits::agents).
    #[inline(always)]
    pub fn with_sa<A>(self, sa: SaClient<A>) -> Stack<S, P, A, C> {
        Stack { ports: self.ports, sa, cm: self.cm, storage: PhantomData }
    }
}

impl<S, P, A> Stack<S, P, A> {
    /// Adds a connection manager. It takes one of each port's [`agents`](crate::Limits::agents).
    #[inline(always)]
    pub fn with_cm<C>(self, cm: Cm<C>) -> Stack<S, P, A, C> {
        Stack { ports: self.ports, sa: self.sa, cm, storage: PhantomData }
    }
}

impl<S, P, A, C> Stack<S, P, A, C>
where
    S: Storage,
    P: AsRef<[StackPort<S>]> + AsMut<[StackPort<S>]>,
    A: SaSlots,
    C: CmSlots,
{
    /// Opens every port, in order, and attaches the services to it. What is open or attached
    /// already is left as it is.
    ///
    /// # Errors
    ///
    /// As [`Port::open`], or a port has no room for a service. All ports are closed again, the
    /// earlier ones too.
    pub fn open(&mut self, now: Instant, driver: &mut dyn Driver) -> Result<(), Error> {
        let opened = self.ports.as_mut().iter_mut().try_for_each(|entry| {
            entry.open(now, driver)?;
            let Some(port) = &mut entry.port else { return Ok(()) };
            if self.sa.capacity() != 0 && self.sa.agent(port.number()).is_none() {
                self.sa.attach(port)?;
            }
            if self.cm.capacity() != 0 && self.cm.agent(port.number()).is_none() {
                self.cm.attach(port, driver)?;
            }
            Ok(())
        });
        opened.inspect_err(|_| self.close(driver, |_, _, _| {}))
    }

    /// Closes every port, the last first. `on_event` is as in [`Port::close`], with the port's
    /// number.
    ///
    /// The SA client's requests and the CM's connections end, as [`SaClient::detach`] and
    /// [`Cm::detach`] say.
    pub fn close(&mut self, driver: &mut dyn Driver, mut on_event: impl FnMut(u8, AgentId, Event)) {
        for entry in self.ports.as_mut().iter_mut().rev() {
            let number = entry.config.number();
            let services = [self.sa.agent(number), self.cm.agent(number)];
            if self.sa.capacity() != 0 {
                self.sa.detach(number);
            }
            if self.cm.capacity() != 0 {
                self.cm.detach(number, driver);
            }
            entry.close(driver, &mut |number, agent, event| {
                if !services.contains(&Some(agent)) {
                    on_event(number, agent, event);
                }
            });
        }
    }

    /// Polls each port with this budget and then its services, and returns how much they did.
    pub fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        let mut work = 0usize;
        for entry in self.ports.as_mut() {
            work = work.saturating_add(entry.poll(now, driver, budget));
            let Some(port) = &mut entry.port else { continue };
            if self.sa.capacity() != 0 {
                work = work.saturating_add(self.sa.poll(now, port, &mut &mut *driver, budget));
            }
            if self.cm.capacity() != 0 {
                let has_sa = self.sa.capacity() != 0;
                if has_sa && let Some(gid) = self.sa.take_port_notice(port.number()) {
                    self.cm.hear(gid);
                }
                work = work.saturating_add(self.cm.poll(now, port, driver, budget));
                if has_sa {
                    self.sa.want_port_notices(self.cm.watches_paths());
                }
            }
        }
        work
    }

    /// When to poll next if the device reports nothing; `None` if there is no need. It may be in
    /// the past. Ask again after any call that changes a port or a service.
    pub fn next_deadline(&self) -> Option<Instant> {
        let mut deadline = self.ports.as_ref().iter().filter_map(StackPort::next_deadline).min();
        if self.sa.capacity() != 0 {
            deadline = earliest(deadline, self.sa.next_deadline());
        }
        if self.cm.capacity() != 0 {
            deadline = earliest(deadline, self.cm.next_deadline());
        }
        deadline
    }

    /// The SA client.
    pub fn sa(&mut self) -> &mut SaClient<A> {
        &mut self.sa
    }

    /// The connection manager.
    pub fn cm(&mut self) -> &mut Cm<C> {
        &mut self.cm
    }

    /// The ports, while the stack is open.
    pub fn ports<'a>(&'a self) -> impl Iterator<Item = &'a Port<S>>
    where
        S: 'a,
    {
        self.ports.as_ref().iter().filter_map(|entry| entry.port.as_ref())
    }

    /// The port with this number, while the stack is open.
    pub fn port(&mut self, number: u8) -> Option<&mut Port<S>> {
        self.ports.as_mut().iter_mut().find(|entry| entry.config.number() == number)?.port.as_mut()
    }
}
