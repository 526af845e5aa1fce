//! The agents of one open port of a client: what Linux's `ib_umad` does between a process and the
//! MAD layer.

use anyhow::Result;
use hca_sim::topology::PortId;
use hca_sim::{Arena, Fabric};
use mad_core::driver::Interface;
use mad_core::wire::{Class, Mad, Method};
use mad_core::{
    AgentId, Error, Event, Port, Received, Registration, RegistrationError, SendDone, SendOptions,
    TidPolicy,
};
use rustix::io::Errno;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::MAX_MESSAGE_LEN;
use super::channel::Channel;
use super::header::Header;
use crate::output::warning;
use crate::server::clock::EVENT_BUDGET;

/// As in Linux.
const MAX_AGENTS: usize = 32;
/// Policy, so that no client takes all of a port's sends.
const MAX_OPEN_SENDS: usize = 65_536;
/// Room for every MAD that can arrive between two deliveries to a client.
const RECEIVE_QUOTA: usize = EVENT_BUDGET;

/// What a program asks of a new agent.
pub(super) struct RegRequest {
    pub(super) interface: Interface,
    pub(super) class: Class,
    pub(super) class_version: u8,
    pub(super) oui: u32,
    pub(super) rmpp_version: u8,
    pub(super) runs_own_rmpp: bool,
    pub(super) methods: u128,
}

impl RegRequest {
    fn registration(&self) -> Registration {
        let mut registration = match self.interface {
            Interface::Smi => Registration::smi(),
            _ => Registration::gsi(),
        };
        // Class 0 asks for responses only.
        if self.class.get() != 0 {
            let methods =
                (0..128).filter(|method| self.methods >> method & 1 != 0).map(Method::new);
            registration =
                registration.class(self.class, self.class_version).oui(self.oui).methods(methods);
        }
        registration = registration.receive_quota(RECEIVE_QUOTA);
        match (self.runs_own_rmpp, self.rmpp_version) {
            (true, _) => registration.own_rmpp(),
            // Linux gives such an agent every segment.
            (false, 0) if self.class.rmpp_header_len().is_some() => registration.own_rmpp(),
            (false, 0) => registration,
            (false, version) => registration.rmpp(version),
        }
    }
}

#[derive(Clone, Copy)]
struct Agent {
    id: AgentId,
    interface: Interface,
    has_rmpp: bool,
    takes_requests: bool,
}

/// What goes back to the client if a send fails.
#[derive(Clone, Copy)]
struct OpenSend {
    header: Header,
    mad_header: [u8; Mad::HEADER_LEN],
}

impl OpenSend {
    fn return_failed(&self, channel: &mut Channel, status: Errno) {
        channel.push(&self.header.failed(status, Mad::HEADER_LEN), &self.mad_header);
    }
}

pub(super) struct Agents {
    port: PortId,
    /// By the number that the client knows.
    open: Vec<Option<Agent>>,
    /// Unregistered, with events still to come.
    closing: Vec<AgentId>,
    /// A send's context is its key.
    sends: SlotMap<DefaultKey, OpenSend>,
    /// The node's activity when events were last taken.
    seen_activity: Option<u64>,
    has_warned: bool,
}

fn key_of(done: &SendDone) -> DefaultKey {
    KeyData::from_ffi(done.context()).into()
}

fn warn_of_memory(fabric: &Fabric, at: PortId, bytes: usize) {
    let node = fabric.topology().nodes()[at.node()].description();
    warning!("the server has no memory for {} MiB on \"{node}\"", bytes.div_ceil(1 << 20));
}

/// Makes a call, and repeats it with a larger port while it fails on one of the port's limits.
fn grow_and_retry<T>(
    fabric: &mut Fabric,
    at: PortId,
    mut call: impl FnMut(&mut Port<Arena>) -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let port = fabric.port(at);
        let (result, old) = (call(port), port.limits());
        let new = match result {
            Err(Error::TooManySends) => old.with_sends(old.sends() * 2),
            Err(Error::Registration(RegistrationError::TooManyAgents)) => {
                old.with_agents(old.agents() * 2)
            }
            Err(Error::Registration(RegistrationError::QuotaUnavailable { .. })) => {
                old.with_receives(old.receives() + RECEIVE_QUOTA)
            }
            _ => old,
        };
        if new == old {
            return result;
        }
        if fabric.try_port_with(at, new).is_none() {
            warn_of_memory(fabric, at, new.arena_len());
            return result;
        }
    }
}

#[inline]
fn push_received(
    port: &mut Port<Arena>,
    channel: &mut Channel,
    (agent, gid_index): (usize, u8),
    received: &Received,
) -> Result<()> {
    let length = received.message_len();
    let header = Header::received(agent, received.source(), gid_index, length);
    if length == Mad::LEN && !received.mad().rmpp().is_some_and(|rmpp| rmpp.is_active()) {
        channel.push(&header, received.mad().as_bytes());
        return Ok(());
    }
    channel.push_with(&header, length, |into| Ok(port.read_message(received, 0, into).map(drop)?))
}

impl Agents {
    pub(super) fn new(port: PortId) -> Self {
        Self {
            port,
            open: Vec::new(),
            closing: Vec::new(),
            sends: SlotMap::new(),
            seen_activity: None,
            has_warned: false,
        }
    }

    pub(super) fn port(&self) -> PortId {
        self.port
    }

    pub(super) fn expects_events(&self) -> bool {
        let is_listening = self.open.iter().flatten().any(|agent| agent.takes_requests);
        is_listening || !self.sends.is_empty() || !self.closing.is_empty()
    }

    /// A bit for each agent, and for each that has RMPP.
    pub(super) fn masks(&self) -> [u32; 2] {
        let mask = |has: fn(&Agent) -> bool| {
            self.open
                .iter()
                .rev()
                .fold(0, |mask, it| mask << 1 | u32::from(it.as_ref().is_some_and(has)))
        };
        [mask(|_| true), mask(|agent| agent.has_rmpp)]
    }

    /// Gives the agent's number.
    pub(super) fn register(
        &mut self,
        fabric: &mut Fabric,
        request: &RegRequest,
    ) -> Result<usize, Errno> {
        let number = self.open.iter().position(Option::is_none).unwrap_or(self.open.len());
        if number == MAX_AGENTS {
            return Err(Errno::NOMEM);
        }
        let has_rmpp = request.rmpp_version != 0 && !request.runs_own_rmpp;
        if has_rmpp {
            fabric.reserve_long_bytes(self.port, 0, MAX_MESSAGE_LEN);
        }
        let register = |port: &mut Port<Arena>| port.register(request.registration());
        let mut id = grow_and_retry(fabric, self.port, register);
        // A subnet manager is starting on the built-in one's port, and needs its methods.
        if matches!(id, Err(Error::Registration(RegistrationError::MethodTaken(_))))
            && request.class.is_subnet_management()
            && fabric.manager_port() == Some(self.port)
        {
            fabric.stop_manager();
            id = grow_and_retry(fabric, self.port, register);
        }
        let id = id.map_err(|error| Errno::from_raw_os_error(error.errno().get()))?;
        // RMPP's ACKs and the later segments of an answer come as requests do.
        let takes_requests =
            request.methods != 0 || !has_rmpp && request.class.rmpp_header_len().is_some();
        let interface = request.interface;
        self.open.resize(self.open.len().max(number + 1), None);
        self.open[number] = Some(Agent { id, interface, has_rmpp, takes_requests });
        Ok(number)
    }

    /// Says whether there was such an agent.
    pub(super) fn unregister(&mut self, fabric: &mut Fabric, number: usize) -> bool {
        let Some(agent) = self.open.get_mut(number).and_then(Option::take) else { return false };
        self.closing.extend(fabric.port(self.port).unregister(agent.id).map(|()| agent.id));
        self.seen_activity = None;
        true
    }

    pub(super) fn unregister_all(&mut self, fabric: &mut Fabric) {
        for number in 0..self.open.len() {
            self.unregister(fabric, number);
        }
    }

    /// A send that the port refuses goes back to the client. The message has at least a MAD's header.
    pub(super) fn send(
        &mut self,
        fabric: &mut Fabric,
        channel: &mut Channel,
        header: &Header,
        message: &[u8],
    ) {
        // Another thread may have unregistered it since the library looked.
        let Some(&Some(agent)) = self.open.get(header.agent()) else { return };
        let Some(&mad_header) = message.first_chunk() else { return };
        let send = OpenSend { header: *header, mad_header };
        let key = self.sends.insert(send);
        let Err((status, reason)) = self.post(fabric, agent, key, message) else { return };
        self.sends.remove(key);
        // `umad_send` has returned, so only a caller that waits for the end can be told.
        if !header.timeout().is_zero() {
            send.return_failed(channel, status);
        } else if !std::mem::replace(&mut self.has_warned, true) {
            let node = fabric.topology().nodes()[self.port.node()].description();
            warning!("a MAD from \"{node}\" was not sent: {reason}");
        }
    }

    fn post(
        &self,
        fabric: &mut Fabric,
        agent: Agent,
        key: DefaultKey,
        message: &[u8],
    ) -> Result<(), (Errno, String)> {
        if self.sends.len() > MAX_OPEN_SENDS {
            return Err((Errno::NOBUFS, format!("its sender has {MAX_OPEN_SENDS} sends open")));
        }
        let header = &self.sends[key].header;
        let address =
            header.destination(agent.interface.qkey(), |index| fabric.gid(self.port, index));
        let address =
            address.ok_or_else(|| (Errno::INVAL, "the port has no GID at that index".into()))?;
        let options = SendOptions::to(address)
            .timeout(header.timeout())
            .retries(header.retries())
            .retry_on_send_error()
            .tid(TidPolicy::KeepLowHalf)
            .context(key.data().as_ffi());

        let mut mad = Mad::default();
        let length = message.len().min(Mad::LEN);
        mad.as_bytes_mut()[..length].copy_from_slice(&message[..length]);
        let is_transfer = agent.has_rmpp && mad.rmpp().is_some_and(|rmpp| rmpp.is_active());
        if !is_transfer && message.len() > Mad::LEN {
            return Err((
                Errno::INVAL,
                "it is longer than 256 bytes, and not an RMPP transfer".into(),
            ));
        }
        if is_transfer && !fabric.reserve_long_bytes(self.port, message.len(), MAX_MESSAGE_LEN) {
            warn_of_memory(fabric, self.port, message.len());
        }
        let sent = grow_and_retry(fabric, self.port, |port| match is_transfer {
            true => port.send_long(agent.id, message, options),
            false => port.send(agent.id, &mad, options),
        });
        sent.map(drop)
            .map_err(|error| (Errno::from_raw_os_error(error.errno().get()), error.to_string()))
    }

    /// Passes on what has happened to the open agents.
    pub(super) fn deliver(&mut self, fabric: &mut Fabric, channel: &mut Channel) -> Result<()> {
        if !self.has_activity(fabric) {
            return Ok(());
        }
        let mut port = fabric.port(self.port);
        for number in 0..self.open.len() {
            let Some(agent) = self.open[number] else { continue };
            while let Some(event) = &port.next_event(agent.id) {
                match event {
                    Event::Received(received) if received.source().route().global().is_none() => {
                        push_received(port, channel, (number, 0), received)?;
                    }
                    Event::Received(received) => {
                        let own = received.source().route().global().map(|global| global.local());
                        let index = (0..=u8::MAX).find(|&it| fabric.gid(self.port, it) == own);
                        port = fabric.port(self.port);
                        push_received(port, channel, (number, index.unwrap_or(0)), received)?;
                    }
                    Event::SendDone(done) => self.end_send(channel, done),
                    _ => {}
                }
            }
        }
        self.drain_closing(fabric);
        Ok(())
    }

    /// Takes the last events of a client that has gone, and says whether more are to come.
    pub(super) fn reap(&mut self, fabric: &mut Fabric) -> bool {
        if self.has_activity(fabric) {
            self.drain_closing(fabric);
        }
        !self.closing.is_empty()
    }

    fn has_activity(&mut self, fabric: &Fabric) -> bool {
        let activity = fabric.activity(self.port);
        self.seen_activity.replace(activity) != Some(activity)
    }

    fn drain_closing(&mut self, fabric: &mut Fabric) {
        self.closing.retain(|&agent| {
            while let Some(event) = fabric.port(self.port).next_event(agent) {
                match event {
                    Event::SendDone(done) => _ = self.sends.remove(key_of(&done)),
                    Event::Closed => return false,
                    _ => {}
                }
            }
            true
        });
    }

    fn end_send(&mut self, channel: &mut Channel, done: &SendDone) {
        let Some(mut send) = self.sends.remove(key_of(done)) else { return };
        // umad reports every failed send as ETIMEDOUT. Without it the caller would wait for ever.
        if done.result().is_err() && !send.header.timeout().is_zero() {
            send.mad_header[8..16].copy_from_slice(&done.tid().to_be_bytes());
            send.return_failed(channel, Errno::TIMEDOUT);
        }
    }
}
