//! Serves a fabric to outside programs, on one thread that never waits for any of them.

mod agents;
mod busy_poll;
mod channel;
mod client;
mod clock;
mod guests;
mod issm;
mod listener;
mod poller;
mod qemu;
mod requests;

use std::ffi::c_int;
use std::fmt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use rustix::process::{Resource, Rlimit};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use self::agents::Agents;
use self::busy_poll::BusyPoll;
use self::channel::Channel;
use self::client::{Client, ClientId, Clients, OpenPort};
use self::clock::Clock;
use self::guests::Guests;
use self::issm::IsSmFiles;
pub use self::listener::Listener;
use self::poller::{Poller, Source};
use self::requests::{Context, ErrorReply};
use crate::output::report;

/// How long the server polls busy rings before it looks at its sockets (policy).
const SOCKET_INTERVAL: Duration = Duration::from_micros(250);

/// The server of one fabric.
pub struct Server<'a> {
    fabric: &'a mut Fabric,
    /// Where the built-in subnet manager runs.
    manager: Option<PortId>,
    clock: Clock,
    listener: Listener,
    poller: Poller,
    busy_poll: BusyPoll,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    issm: IsSmFiles,
    clients: Clients,
    /// The agents of clients that have gone, until their posted sends have completed.
    closing: Vec<Agents>,
    guests: Guests,
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("listener", &self.listener).finish_non_exhaustive()
    }
}

impl<'a> Server<'a> {
    /// It keeps its files in `directory`, which must be private.
    pub fn new(
        fabric: &'a mut Fabric,
        listener: Listener,
        directory: &Path,
        has_manager: bool,
    ) -> Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        let signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, [0; 0])?;
        let (poller, issm) = (Poller::new()?, IsSmFiles::new(directory, has_manager)?);
        poller.watch(&listener, Source::Listener)?;
        poller.watch(signals.get_read(), Source::Signals)?;
        poller.watch(&issm, Source::IsSm)?;
        Ok(Self {
            manager: has_manager.then(|| fabric.first_host()),
            clock: Clock::start(fabric),
            fabric,
            listener,
            poller,
            busy_poll: BusyPoll::default(),
            signals,
            issm,
            clients: Clients::default(),
            closing: Vec::new(),
            guests: Guests::default(),
        })
    }

    /// The fabric. The server does nothing while the caller has it.
    pub fn fabric(&mut self) -> &mut Fabric {
        self.fabric
    }

    /// Has these signals end [`run_until_signal`](Self::run_until_signal), and not the process.
    pub(crate) fn catch(&mut self, signals: &[c_int]) -> Result<()> {
        Ok(signals.iter().try_for_each(|&signal| self.signals.handle().add_signal(signal))?)
    }

    /// Gives the signals that came.
    pub(crate) fn run_until_signal(&mut self) -> Result<Vec<c_int>> {
        // Each open port takes two descriptors. The present limit serves if this is refused.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        loop {
            let signals = self.turn(None)?;
            if !signals.is_empty() {
                self.exchange();
                return Ok(signals);
            }
        }
    }

    /// Serves what is waiting, sleeps for up to `longest` until there is more, and serves that.
    /// Gives the signals that came.
    pub fn turn(&mut self, longest: Option<Duration>) -> Result<Vec<c_int>> {
        self.exchange_while_busy();
        self.fabric.flush_capture();
        let may_sleep = channels(&self.clients).all(Channel::arm);
        let idle = if may_sleep { self.clock.idle_time(self.fabric) } else { Some(Duration::ZERO) };
        let timeout = [self.guests.reply_timeout(), idle, longest].into_iter().flatten().min();
        let mut signals = Vec::new();
        for source in self.poller.wait(timeout)? {
            match source {
                Source::Listener => self.accept(),
                Source::Signals => signals.extend(self.signals.pending()),
                Source::IsSm => {
                    self.clock.advance(self.fabric);
                    self.issm.update(self.fabric);
                }
                Source::Socket(client) => self.read_socket(client),
                Source::Doorbell(client) => {
                    if self.open_port(client).is_some_and(|port| !port.channel.drain_doorbell()) {
                        self.hang_up(client);
                    }
                }
                Source::Guest(node) => {
                    self.clock.advance(self.fabric);
                    self.guests.read_input(self.fabric, node);
                }
            }
        }
        Ok(signals)
    }

    fn open_port(&mut self, client: ClientId) -> Option<&mut OpenPort> {
        self.clients.get_mut(client)?.port.as_mut()
    }

    fn exchange_while_busy(&mut self) {
        let start = Instant::now();
        let mut expects_input = false;
        loop {
            expects_input |= self.exchange();
            let has_input = || channels(&self.clients).any(Channel::has_input);
            let is_busy = self.clock.idle_time(self.fabric) == Some(Duration::ZERO)
                || has_input()
                || (std::mem::take(&mut expects_input) && self.busy_poll.wait(has_input));
            if !is_busy || start.elapsed() > SOCKET_INTERVAL {
                return;
            }
        }
    }

    /// Takes the clients' sends, runs the fabric and delivers. Says whether there were any sends.
    fn exchange(&mut self) -> bool {
        let mut failed = Vec::new();
        let mut had_input = false;
        // Before the sends are taken, so that their timeouts count from now.
        self.clock.advance(self.fabric);
        for (id, port) in open_ports(&mut self.clients).filter(|(_, port)| port.channel.has_input())
        {
            had_input = true;
            failed.extend(port.take_sends(self.fabric, &self.issm).err().map(|error| (id, error)));
        }
        if had_input {
            self.clock.advance(self.fabric);
        }
        for (id, port) in open_ports(&mut self.clients) {
            failed.extend(port.deliver(self.fabric).err().map(|error| (id, error)));
        }
        for (id, error) in failed {
            self.drop_client(id, &error);
        }
        self.guests.answer(self.fabric);
        self.closing.retain_mut(|agents| {
            // A node that has become a guest's card has no MAD layer left.
            self.fabric.card(agents.port()).is_none() && agents.reap(self.fabric)
        });
        had_input
    }

    fn accept(&mut self) {
        while let Some(socket) = self.listener.accept() {
            let id = self.clients.insert(Client::new(socket));
            if self.poller.watch(&self.clients[id], Source::Socket(id)).is_err() {
                self.clients.remove(id);
            }
        }
    }

    fn read_socket(&mut self, id: ClientId) {
        match self.clients.get_mut(id).map(Client::read) {
            Some(true) => {
                self.answer_requests(id).unwrap_or_else(|error| self.drop_client(id, &error));
            }
            Some(false) => self.hang_up(id),
            None => {}
        }
    }

    fn answer_requests(&mut self, id: ClientId) -> Result<()> {
        while let Some(client) = self.clients.get_mut(id)
            && let Some(request) = client.next_request()?
        {
            self.flush_sends(id)?;
            let mut passed = Vec::new();
            let Self { fabric, manager, poller, issm, clients, guests, .. } = self;
            let mut context = Context { fabric, manager: *manager, poller, issm, clients, guests };
            let (error, text) = match context.handle(id, &request, &mut passed) {
                Ok(result) => (0, result),
                Err(ErrorReply(errno, message)) => (errno.raw_os_error(), message),
            };
            self.clients[id].answer(error, &text, &passed)?;
        }
        Ok(())
    }

    /// Posts what a client sent before its request or its hang-up, since either may cancel sends.
    fn flush_sends(&mut self, id: ClientId) -> Result<()> {
        self.clock.advance(self.fabric);
        if let Some(port) = self.clients.get_mut(id).and_then(|client| client.port.as_mut()) {
            port.take_sends(self.fabric, &self.issm)?;
            self.clock.advance(self.fabric);
        }
        Ok(())
    }

    fn hang_up(&mut self, id: ClientId) {
        match self.flush_sends(id) {
            Ok(()) => self.remove(id),
            Err(error) => self.drop_client(id, &error),
        }
    }

    fn drop_client(&mut self, id: ClientId, error: &anyhow::Error) {
        if let Some(client) = self.clients.get(id) {
            report(format_args!("hca-sim: dropped {}: {error}", client.name()));
            self.remove(id);
        }
    }

    fn remove(&mut self, id: ClientId) {
        if let Some(OpenPort { mut agents, .. }) =
            self.clients.remove(id).and_then(|client| client.port)
        {
            agents.unregister_all(self.fabric);
            self.closing.push(agents);
        }
        // A connection may be waiting for the descriptor that this has freed.
        self.accept();
    }
}

fn channels(clients: &Clients) -> impl Iterator<Item = &Channel> {
    clients.values().filter_map(|client| Some(&client.port.as_ref()?.channel))
}

fn open_ports(clients: &mut Clients) -> impl Iterator<Item = (ClientId, &mut OpenPort)> {
    clients.iter_mut().filter_map(|(id, client)| Some((id, client.port.as_mut()?)))
}
