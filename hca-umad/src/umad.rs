//! An open port.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;
use std::{fmt, io};

use mad_core::driver::{DriverError, Interface, PortAttributes, PortEvent, PortTables};
use mad_core::wire::{Class, Mad, Method, PKey};
use mad_core::{
    Address, AgentId, Capacity, Counter, Error, Event, Instant, Limits, MadService, Port,
    PortConfig, Received, Registration, Route, SendDone, SendFailure, SendId, SendOptions,
    TidPolicy,
};

use crate::kernel::Kernel;
use crate::manager::{self, Activity};
use crate::sysfs::Monitor;
use crate::{PortName, Tables, UmadError, abi};

/// How often sysfs is read for port events (policy).
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// For how long a read counts as recent (policy).
const FRESH: Duration = Duration::from_micros(500);
/// The most packets that one poll reads. The rest wait in the kernel, where there is more room (policy).
const BUDGET: usize = 32;
/// A file has 32 agents in the kernel. One is for finding out which method is taken.
const MAX_AGENTS: usize = 31;

/// A port of a card that Linux drives.
///
/// As with a [`Port`], a send only joins a queue. [`wait`](Self::wait) or [`poll`](Self::poll) moves it.
pub struct Umad {
    port: Port<Vec<u8>>,
    kernel: Kernel,
    opened_at: std::time::Instant,
    next_look: Instant,
    /// The agent that asks for the manager's activity, and when it does so next.
    asker: (AgentId, Instant),
    activity: Activity,
    /// The kernel may have more to read.
    is_behind: bool,
    read_at: Instant,
    /// The sends whose end has not been told.
    open: HashSet<SendId>,
    /// The sends that were ended because the card has gone.
    lost: Vec<SendId>,
    issm: Option<File>,
}

impl Umad {
    /// Room for 30 agents, 1,024 sends and 64 MiB of long messages. Only what is used takes memory.
    pub const LIMITS: Limits = Limits::DEFAULT
        .with_agents(MAX_AGENTS)
        .with_sends(1024)
        .with_receives(4096)
        .with_long_bytes(64 << 20);

    /// Opens `DEVICE:PORT`. Of a `DEVICE`, or with `""` of all devices, it takes the first port that is
    /// Active, or else the first that has a link.
    ///
    /// # Errors
    ///
    /// Each says what to do.
    pub fn open(name: &str) -> Result<Self, UmadError> {
        Self::open_with(name, Self::LIMITS)
    }

    /// [`open`](Self::open), with other limits than [these](Self::LIMITS). One of the agents is its own.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn open_with(name: &str, limits: Limits) -> Result<Self, UmadError> {
        let name = PortName::find(name)?;
        let (path, limits) =
            (name.file("umad"), limits.with_agents(limits.agents().min(MAX_AGENTS)));
        let file = abi::open(&path).map_err(|error| UmadError::at(path, error))?;
        let config = PortConfig::new(name.number(), limits);
        let mut kernel = Kernel::new(file, Monitor::new(name)?);
        let arena = vec![0; limits.arena_len()];
        let port = Port::open(Instant::ZERO, &mut kernel, config.with_rebuild_attempts(0), arena);
        let mut port = port.map_err(Error::from)?;
        let asker = port.register(Registration::gsi())?;
        kernel.register(asker, Registration::gsi())?;
        let mut umad = Self {
            port,
            kernel,
            opened_at: std::time::Instant::now(),
            next_look: Instant::ZERO + LOOK_INTERVAL,
            asker: (asker, Instant::ZERO),
            activity: Activity::default(),
            is_behind: false,
            read_at: Instant::ZERO,
            open: HashSet::new(),
            lost: Vec::new(),
            issm: None,
        };
        umad.poll()?;
        Ok(umad)
    }

    /// Which port it is.
    pub fn name(&self) -> &PortName {
        self.kernel.monitor.port()
    }

    /// Its GID and P_Key tables, which [`SaClient::poll`](mad_core::sa::SaClient::poll) takes.
    pub fn tables(&self) -> Tables {
        self.kernel.monitor.tables.clone()
    }

    /// The time since it was opened. Deadlines are on this clock.
    pub fn now(&self) -> Instant {
        Instant::ZERO + self.opened_at.elapsed()
    }

    /// Sends, receives and runs timers without waiting, and says how much it did. Call it when the
    /// [descriptor](AsFd) is readable, and at the [deadline](Self::next_deadline).
    ///
    /// # Errors
    ///
    /// [`UmadError::Gone`], from then on. Every open send has its [`SendDone`], with
    /// [`SendFailure::QpLost`].
    pub fn poll(&mut self) -> Result<usize, UmadError> {
        (self.is_behind, self.read_at) = (self.kernel.read(BUDGET), self.now());
        self.advance(self.read_at)
    }

    /// When to poll if the descriptor stays quiet. It may be in the past, as it is after a send and while
    /// there is more to read. So an edge-triggered reactor such as tokio's misses nothing.
    pub fn next_deadline(&self) -> Instant {
        match self.is_behind || self.kernel.has_unread() {
            true => Instant::ZERO,
            false => self.port.next_deadline().map_or(self.next_look, |it| it.min(self.next_look)),
        }
    }

    /// [Polls](Self::poll). If there is nothing to do it first blocks, at most until `deadline` and for a
    /// second.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<usize, UmadError> {
        if let work @ 1.. = self.read_and_advance(0)? {
            return Ok(work);
        }
        let until = deadline.into_iter().fold(self.next_deadline(), Instant::min);
        abi::await_readable(&self.kernel.file, until.since(self.now()));
        self.read_and_advance(1)
    }

    /// No request may time out while its answer lies unread. Soon after a poll that is no danger, and
    /// reading only so many packets saves the system call that finds no more.
    fn read_and_advance(&mut self, packets: usize) -> Result<usize, UmadError> {
        let now = self.now();
        if self.is_behind || now.since(self.read_at) >= FRESH {
            return self.poll();
        }
        self.kernel.read(packets);
        self.advance(now)
    }

    fn advance(&mut self, now: Instant) -> Result<usize, UmadError> {
        if now >= self.next_look && !self.kernel.is_gone {
            self.next_look = now + LOOK_INTERVAL;
            self.kernel.monitor.refresh();
            self.kernel.forget_old();
            self.ask_manager(now);
        }
        let mut work = 0;
        while let done @ 1.. = self.port.poll(now, &mut self.kernel, BUDGET) {
            work += done;
        }
        while let Some(event) = self.next_event(self.asker.0) {
            if matches!(event, Event::Received(it) if self.activity.has_restarted(it.mad())) {
                self.kernel.monitor.events.raise(PortEvent::ClientReregister);
                work += self.port.poll(now, &mut self.kernel, BUDGET);
            }
        }
        if !self.kernel.is_gone {
            return Ok(work);
        }
        self.lost.extend(self.open.drain().filter(|&send| self.port.cancel(send).is_ok()));
        self.lost.sort();
        Err(UmadError::Gone)
    }

    /// Only an SA client has anything to tell a new manager.
    fn ask_manager(&mut self, now: Instant) {
        let ((agent, due), port) = (self.asker, self.attributes());
        if now >= due && self.kernel.has_agent_for(Class::SUBNET_ADMINISTRATION, Method::REPORT) {
            self.asker.1 = now + manager::INTERVAL;
            let pkey_index = self.tables().pkey_index(0, PKey::DEFAULT).ok().flatten().unwrap_or(0);
            let route = Route::to(port.sm_lid()).with_service_level(port.sm_service_level());
            let options = SendOptions::to(Address::gsi(route).with_pkey_index(pkey_index));
            // It is refused while the port knows no manager.
            let _ = self.send(
                agent,
                &manager::query(port.sm_lid()),
                options.timeout(manager::INTERVAL / 3).retries(2),
            );
        }
    }

    /// Sets or clears IsSM in the port's capability mask. It is cleared when the port is dropped.
    ///
    /// # Errors
    ///
    /// [`UmadError::HasManager`] or [`UmadError::Permission`].
    #[doc(alias = "issm")]
    pub fn set_is_sm(&mut self, is_sm: bool) -> Result<(), UmadError> {
        let path = self.name().file("issm");
        self.issm = match self.issm.take() {
            _ if !is_sm => None,
            None => Some(abi::open(&path).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => UmadError::HasManager,
                _ => UmadError::at(path, error),
            })?),
            held => held,
        };
        Ok(())
    }

    /// As [`Port::counter`].
    pub fn counter(&self, counter: Counter) -> u64 {
        self.port.counter(counter)
    }

    /// Why the kernel last [refused](SendFailure::Refused) a send.
    pub fn last_driver_error(&self) -> Option<DriverError> {
        self.port.last_driver_error()
    }

    fn submit(
        &mut self,
        agent: AgentId,
        mad: &Mad,
        options: SendOptions,
        send: impl FnOnce(&mut Port<Vec<u8>>, SendOptions) -> Result<SendId, Error>,
    ) -> Result<SendId, Error> {
        if self.kernel.is_gone {
            return Err(Error::QpLost(Interface::of(mad.class())));
        }
        // The kernel replaces the upper half whatever it is.
        let keeps = options.get_tid() == TidPolicy::Keep;
        let id = send(
            &mut self.port,
            if keeps { options.tid(TidPolicy::KeepLowHalf) } else { options },
        )?;
        self.open.insert(id);
        if let Some(tid) = self.port.tid(id).filter(|_| !mad.is_response()) {
            self.kernel.begin(agent, id, mad.class(), tid, options.get_timeout());
        }
        Ok(id)
    }
}

impl MadService for Umad {
    fn number(&self) -> u8 {
        self.port.number()
    }

    fn attributes(&self) -> PortAttributes {
        self.port.attributes()
    }

    fn capacity(&self) -> Capacity {
        self.port.capacity()
    }

    fn register(&mut self, registration: Registration) -> Result<AgentId, Error> {
        if matches!(registration.get_class(), Some((Class::CONNECTION_MANAGEMENT, _))) {
            let cm = "the CM's class, which is Linux's own; connect with librdmacm";
            return Err(DriverError::Unsupported(cm).into());
        }
        let agent = self.port.register(registration)?;
        if let Err(error) = self.kernel.register(agent, registration) {
            self.port.unregister(agent)?;
            while self.port.next_event(agent).is_some() {}
            return Err(error);
        }
        self.ask_manager(self.now());
        Ok(agent)
    }

    fn unregister(&mut self, agent: AgentId) -> Result<(), Error> {
        self.port.unregister(agent)?;
        // The ABORTs of its transfers need its agent in the kernel.
        let _ = self.poll();
        self.kernel.unregister(agent);
        Ok(())
    }

    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error> {
        self.submit(agent, mad, options, |port, options| port.send(agent, mad, options))
    }

    fn send_vectored(
        &mut self,
        agent: AgentId,
        headers: &Mad,
        data: &[&[u8]],
        options: SendOptions,
    ) -> Result<SendId, Error> {
        self.submit(agent, headers, options, |port, options| {
            port.send_vectored(agent, headers, data, options)
        })
    }

    fn send_unsignaled(&mut self, agent: AgentId, reply: &Mad, to: Address) {
        self.port.send_unsignaled(agent, reply, to);
    }

    fn cancel(&mut self, send: SendId) -> Result<(), Error> {
        self.port.cancel(send).inspect(|()| _ = self.kernel.end(send))
    }

    fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        let event = self.port.next_event(agent)?;
        let Event::SendDone(done) = event else { return Some(event) };
        self.kernel.end(done.id());
        self.open.remove(&done.id());
        let result = match done.result() {
            Err(SendFailure::Refused | SendFailure::Flushed) if self.kernel.is_gone => {
                Err(SendFailure::QpLost)
            }
            _ if self.lost.binary_search(&done.id()).is_ok() => Err(SendFailure::QpLost),
            result => result,
        };
        Some(Event::SendDone(SendDone::new(
            done.id(),
            done.context(),
            done.tid(),
            done.retries(),
            result,
        )))
    }

    fn read_message(
        &mut self,
        received: &Received,
        offset: usize,
        into: &mut [u8],
    ) -> Result<usize, Error> {
        self.port.read_message(received, offset, into)
    }
}

/// It is readable when there is something to [poll](Umad::poll) for.
impl AsFd for Umad {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.kernel.file.as_fd()
    }
}

impl AsRawFd for Umad {
    fn as_raw_fd(&self) -> RawFd {
        self.kernel.file.as_raw_fd()
    }
}

/// What is queued, such as a last reply, still leaves.
impl Drop for Umad {
    fn drop(&mut self) {
        let _ = self.advance(self.now());
    }
}

impl fmt::Debug for Umad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Umad").field("name", self.name()).finish_non_exhaustive()
    }
}
