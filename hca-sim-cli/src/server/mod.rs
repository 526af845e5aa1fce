//! Serves a fabric to outside programs, on one thread that never waits for any of them.

mod busy_poll;
mod client;
mod clock;
mod guests;
mod host;
mod listener;
mod poller;
mod qemu;
mod requests;
mod wire;

use std::ffi::c_int;
use std::fmt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use hca_sim::Fabric;
use rustix::process::{Resource, Rlimit};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use self::busy_poll::BusyPoll;
use self::client::{Client, ClientId, Clients};
use self::clock::Clock;
use self::guests::Guests;
use self::host::{Hosts, Refusal};
pub use self::listener::Listener;
use self::poller::{Poller, Source};
use self::requests::Context;
use crate::output::report;

/// How long the server polls busy rings before it looks at its sockets (policy).
const SOCKET_INTERVAL: Duration = Duration::from_micros(250);

/// The server of one fabric.
pub struct Server<'a> {
    fabric: &'a mut Fabric,
    clock: Clock,
    listener: Listener,
    poller: Poller,
    busy_poll: BusyPoll,
    signals: SignalDelivery<UnixStream, SignalOnly>,
    hosts: Hosts,
    clients: Clients,
    guests: Guests,
    is_holding: bool,
}

impl fmt::Debug for Server<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("listener", &self.listener).finish_non_exhaustive()
    }
}

impl<'a> Server<'a> {
    /// It keeps its files in `directory`, which must be private.
    pub fn new(fabric: &'a mut Fabric, listener: Listener, directory: &Path) -> Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        let signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, [0; 0])?;
        let poller = Poller::new()?;
        poller.watch(&listener, Source::Listener)?;
        poller.watch(signals.get_read(), Source::Signals)?;
        Ok(Self {
            clock: Clock::start(fabric),
            fabric,
            listener,
            poller,
            busy_poll: BusyPoll::default(),
            signals,
            hosts: Hosts::new(directory),
            clients: Clients::default(),
            guests: Guests::default(),
            is_holding: false,
        })
    }

    /// The fabric. The server does nothing while the caller has it.
    pub fn fabric(&mut self) -> &mut Fabric {
        self.fabric
    }

    /// The folder that has the `sys` of a node's machine.
    pub(crate) fn host_root(&mut self, node: usize) -> Result<PathBuf> {
        self.hosts.root(self.fabric, node).map(Path::to_owned)
    }

    /// Has these signals end [`run_until_signal`](Self::run_until_signal), and not the process.
    pub(crate) fn catch(&mut self, signals: &[c_int]) -> Result<()> {
        Ok(signals.iter().try_for_each(|&signal| self.signals.handle().add_signal(signal))?)
    }

    /// While it is set, only attached programs are answered, and commands such as `exec` wait.
    pub(crate) fn hold_requests(&mut self, is_holding: bool) {
        self.is_holding = is_holding;
        for id in Vec::from_iter(self.clients.keys()) {
            self.answer_requests(id).unwrap_or_else(|error| self.drop_client(id, &error));
        }
    }

    /// Gives the signals that came.
    pub(crate) fn run_until_signal(
        &mut self,
        mut after_turn: impl FnMut(&mut Self),
    ) -> Result<Vec<c_int>> {
        // Each open port takes two descriptors. The present limit serves if this is refused.
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        loop {
            let signals = self.turn(None)?;
            after_turn(self);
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
        let (hosts, fabric) = (self.hosts.rest(self.fabric), self.clock.idle_time(self.fabric));
        let timeout =
            [self.guests.reply_timeout(), hosts, fabric, longest].into_iter().flatten().min();
        let mut signals = Vec::new();
        for source in self.poller.wait(timeout)? {
            match source {
                Source::Listener => self.accept(),
                Source::Signals => signals.extend(self.signals.pending()),
                Source::Socket(client) => self.read_socket(client),
                Source::File(file) => {
                    if self.hosts.serve(self.fabric, file, &mut self.clock) {
                        self.accept();
                    }
                }
                Source::Guest(node) => {
                    self.advance();
                    self.guests.read_input(self.fabric, node);
                }
                Source::WireListener(client) | Source::WirePeer(client) => {
                    self.advance();
                    match (self.clients.get(client).and_then(|it| it.wire.as_ref()), source) {
                        (Some(wire), Source::WirePeer(_)) => wire.serve(self.fabric),
                        (Some(wire), _) => wire.accept(self.fabric, &self.poller),
                        (None, _) => {}
                    }
                }
            }
        }
        Ok(signals)
    }

    fn advance(&mut self) {
        self.hosts.advance(self.fabric, &mut self.clock);
    }

    fn exchange_while_busy(&mut self) {
        let start = Instant::now();
        let mut expects_input = false;
        loop {
            expects_input |= self.exchange();
            let has_input = || self.hosts.has_input();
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
        // Before the sends are taken, so that their timeouts count from now.
        self.advance();
        let had_input = self.hosts.take_input(self.fabric);
        if had_input {
            self.advance();
        }
        self.hosts.deliver(self.fabric);
        self.guests.answer(self.fabric);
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
            Some(false) => self.remove(id),
            None => {}
        }
    }

    fn answer_requests(&mut self, id: ClientId) -> Result<()> {
        while let Some(client) = self.clients.get_mut(id)
            && !(self.is_holding && client.asks_for(&["node", "ctl", "guest", "wire"]))
            && let Some(request) = client.next_request()?
        {
            self.advance();
            let mut passed = Vec::new();
            let Self { fabric, poller, hosts, clients, guests, .. } = self;
            let mut context = Context { fabric, poller, hosts, clients, guests };
            let (error, text) = match context.handle(id, &request, &mut passed) {
                Ok(result) => (0, result),
                Err(Refusal(errno, message)) => (errno.raw_os_error(), message),
            };
            self.clients[id].answer(error, &text, &passed)?;
        }
        Ok(())
    }

    fn drop_client(&mut self, id: ClientId, error: &anyhow::Error) {
        if let Some(client) = self.clients.get(id) {
            report(format_args!("hca-sim: dropped process {}: {error}", client.process()));
            self.remove(id);
        }
    }

    fn remove(&mut self, id: ClientId) {
        if let Some(wire) = self.clients.get(id).and_then(|client| client.wire.as_ref()) {
            self.hosts.advance(self.fabric, &mut self.clock);
            wire.hang_up(self.fabric);
        }
        self.clients.remove(id);
        // A connection may be waiting for the descriptor that this has freed.
        self.accept();
    }
}
