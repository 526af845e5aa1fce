//! A device's ports and services behind one `poll`.

use core::marker::PhantomData;

use crate::driver::Driver;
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
}

impl<S: Storage> StackPort<S> {
    /// A port that is not yet open.
    pub const fn new(config: PortConfig, storage: S) -> Self {
        Self { config, idle_storage: Some(storage), port: None, sma: None, pma: None }
    }

    fn open(&mut self, now: Instant, driver: &mut dyn Driver) -> Result<(), Error> {
        let Some(storage) = self.idle_storage.take() else { return Ok(()) };
        let port = match Port::open(now, driver, self.config, storage) {
            Ok(port) => self.port.insert(port),
            Err(refusal) => {
                self.idle_storage = Some(refusal.storage);
                return Err(refusal.error);
            }
        };
        if driver.management().is_some() {
            self.sma = match Sma::attach(port) {
                Err(Error::Registration(RegistrationError::NoSmi)) => None,
                other => Some(other?),
            };
            self.pma = Some(Pma::attach(port)?);
        }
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
        let Some(device) = driver.management() else { return polled };
        let by_sma = self.sma.as_mut().map_or(0, |sma| sma.poll(now, port, device));
        let by_pma = self.pma.as_mut().map_or(0, |pma| pma.poll(port, device));
        polled.saturating_add(by_sma).saturating_add(by_pma)
    }

    fn next_deadline(&self) -> Option<Instant> {
        earliest(
            self.port.as_ref()?.next_deadline(),
            self.sma.as_ref().and_then(Sma::next_deadline),
        )
    }
}

/// The ports of one device, with a software SMA and PMA on each if the driver needs them.
///
/// `P` holds the ports: an array, or any vector of [`StackPort`]s. The stack keeps their storage
/// while it is closed, so it can be opened again after a failure or a reset of the device.
///
/// ```
/// # use mad_core::{driver::Driver, *};
/// fn run(driver: &mut dyn Driver, clock: fn() -> Instant, arenas: [&mut [u8]; 2]) -> Error {
///     let [first, second] = arenas;
///     let mut stack = Stack::new([
///         StackPort::new(PortConfig::new(1, Limits::SMALL), first),
///         StackPort::new(PortConfig::new(2, Limits::SMALL), second),
///     ]);
///     if let Err(error) = stack.open(clock(), driver) {
///         return error;
///     }
///     loop {
///         stack.poll(clock(), driver, 16);
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Stack<S, P> {
    ports: P,
    storage: PhantomData<S>,
}

impl<S: Storage, P: AsRef<[StackPort<S>]> + AsMut<[StackPort<S>]>> Stack<S, P> {
    /// A closed stack.
    pub const fn new(ports: P) -> Self {
        Self { ports, storage: PhantomData }
    }

    /// Opens every port, in order. It does nothing to a stack that is open.
    ///
    /// # Errors
    ///
    /// As [`Port::open`]. All ports are closed again, the earlier ones too.
    pub fn open(&mut self, now: Instant, driver: &mut dyn Driver) -> Result<(), Error> {
        let opened = self.ports.as_mut().iter_mut().try_for_each(|port| port.open(now, driver));
        opened.inspect_err(|_| self.close(driver, |_, _, _| {}))
    }

    /// Closes every port, the last first. `on_event` is as in [`Port::close`], with the port's
    /// number.
    pub fn close(&mut self, driver: &mut dyn Driver, mut on_event: impl FnMut(u8, AgentId, Event)) {
        self.ports.as_mut().iter_mut().rev().for_each(|port| port.close(driver, &mut on_event));
    }

    /// Polls each port with this budget and then its services, and returns how much they did.
    pub fn poll(&mut self, now: Instant, driver: &mut dyn Driver, budget: usize) -> usize {
        let ports = self.ports.as_mut().iter_mut();
        ports.fold(0, |work, port| work.saturating_add(port.poll(now, driver, budget)))
    }

    /// When to poll next if the device reports nothing; `None` if there is no need. It may be in
    /// the past.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.ports.as_ref().iter().filter_map(StackPort::next_deadline).min()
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
