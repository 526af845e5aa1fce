//! A umad file as the two QPs under a `Port`. The kernel is a MAD layer itself, so this undoes what it does:
//!
//! | The kernel | Here |
//! |---|---|
//! | Puts its agent's number in the upper half of a request's TID | The port's is put back in the response |
//! | Passes up a response only while its request is open | Each transmission has its request's timeout |
//! | Refuses a request that it has open, and times out a little late | A retry is held until then, while later sends complete |
//! | Says nothing of a send that has left | It is complete once it is written |

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use mad_core::driver::{
    Completion, Completions, DeviceEvent, Driver, DriverError, Interface, MadQp, OpenedPort,
    PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::QpAttributes;
use mad_core::wire::{Class, Mad, Method, RmppType};
use mad_core::{AgentId, Error, LinkLayer, Registration, RegistrationError, RmppMode, SendId};
use zerocopy::{FromZeros, IntoBytes};

use crate::abi::{self, Header, Packet, RegisterRequest, USER_RMPP};
use crate::sysfs::Monitor;

const GONE: DriverError = DriverError::Device("the card has gone, or its driver was unloaded");
/// The kernel holds a request's TID for a moment after its response, so a refused write is tried so
/// often, a millisecond apart (policy).
const WRITE_ATTEMPTS: u32 = 100;

struct Agent {
    id: AgentId,
    /// The kernel's number for it.
    number: u32,
    registration: Registration,
    /// The upper half of its TIDs at the port, once it has sent a request.
    tid_prefix: Option<u32>,
}

/// A request, by its agent's number, its class, and the lower half of its TID.
type Key = (u32, Class, u32);

#[derive(Default)]
struct Request {
    /// While the port awaits its response: the send, and its timeout.
    awaited: Option<(SendId, Duration)>,
    /// The transmissions whose end the kernel has not told. It never tells that of one that fails to leave.
    open: u32,
    /// The last one, and when the port posted it.
    last: Option<(Packet, Instant)>,
    /// The kernel has refused that, so it waits for the end of the one before.
    is_held: bool,
    /// Its completion, which starts the port's timer and so waits too.
    completion: Option<WorkId>,
}

pub(crate) struct Kernel {
    pub file: File,
    pub monitor: Monitor,
    pub is_gone: bool,
    agents: Vec<Agent>,
    requests: HashMap<Key, Request>,
    keys: HashMap<SendId, Key>,
    inbox: VecDeque<Packet>,
    /// The posted receives of QP0 and QP1.
    receives: [Vec<WorkId>; 2],
    sent: VecDeque<WorkId>,
    refusals: u32,
}

fn mad_of(bytes: &[u8]) -> Mad {
    let mut mad = Mad::default();
    mad.as_bytes_mut().copy_from_slice(bytes);
    mad
}

fn millis(timeout: Duration) -> u32 {
    // The kernel takes more than 2^31 for a negative time.
    timeout.as_nanos().div_ceil(1_000_000).clamp(1, i32::MAX as u128) as u32
}

impl Kernel {
    pub(crate) fn new(file: File, monitor: Monitor) -> Self {
        let (agents, requests, keys, inbox, receives, sent) = Default::default();
        Self {
            file,
            monitor,
            is_gone: false,
            agents,
            requests,
            keys,
            inbox,
            receives,
            sent,
            refusals: 0,
        }
    }

    fn claim(&self, registration: &Registration, methods: u128) -> io::Result<u32> {
        // Only an agent with a class can ask for RMPP's packets. With no methods, any such class will do.
        let (class, class_version) =
            registration.get_class().unwrap_or(match registration.get_interface() {
                Interface::Smi => (Class::new(0), 0),
                Interface::Gsi => (Class::SUBNET_ADMINISTRATION, Mad::SA_CLASS_VERSION),
            });
        let has_rmpp = class.rmpp_header_len().is_some();
        abi::register(
            &self.file,
            RegisterRequest {
                qpn: registration.get_interface().qpn().get(),
                class: class.get(),
                class_version,
                flags: if has_rmpp { USER_RMPP } else { 0 },
                methods: [methods as u64, (methods >> 64) as u64],
                oui: registration.get_oui(),
                // With a version, the agent could send only in classes that have RMPP.
                rmpp_version: 0,
                ..RegisterRequest::default()
            },
        )
    }

    /// The kernel does not say which method is taken, so each is tried.
    fn taken_method(&self, registration: &Registration) -> Option<Method> {
        let methods = (0..128).filter(|bit| registration.get_methods() >> bit & 1 != 0);
        methods.map(Method::new).find(|method| {
            let trial = self.claim(registration, 1 << method.get());
            trial.map(|number| abi::unregister(&self.file, number)).is_err()
        })
    }

    pub(crate) fn register(
        &mut self,
        id: AgentId,
        registration: Registration,
    ) -> Result<(), Error> {
        let number = self.claim(&registration, registration.get_methods()).map_err(|error| {
            let refused = DriverError::Device("the kernel refused the agent; dmesg may say why");
            match error.raw_os_error() {
                Some(libc::EPROTONOSUPPORT) => RegistrationError::NoSmi.into(),
                Some(libc::EPIPE | libc::ENODEV) => GONE.into(),
                Some(libc::ENOMEM) if registration.get_oui() != 0 => {
                    RegistrationError::TooManyOuis.into()
                }
                Some(libc::EINVAL) => match self.taken_method(&registration) {
                    Some(method) => RegistrationError::MethodTaken(method).into(),
                    None => refused.into(),
                },
                _ => Error::from(refused),
            }
        })?;
        self.agents.push(Agent { id, number, registration, tid_prefix: None });
        Ok(())
    }

    pub(crate) fn unregister(&mut self, id: AgentId) {
        let Some(at) = self.agents.iter().position(|agent| agent.id == id) else { return };
        let number = self.agents[at].number;
        // It fails only if the card has gone, and the agent with it.
        let _ = abi::unregister(&self.file, number);
        // What the kernel has queued for it must not pass for the next one's that gets its number.
        self.read(usize::MAX);
        self.agents.remove(at);
        let own = self.requests.extract_if(|key, _| key.0 == number);
        self.sent.extend(own.filter_map(|(_, request)| request.completion));
        self.keys.retain(|_, key| key.0 != number);
    }

    pub(crate) fn has_agent_for(&self, class: Class, method: Method) -> bool {
        self.agents.iter().map(|agent| &agent.registration).any(|it| {
            it.get_class().is_some_and(|(own, _)| own == class)
                && it.get_methods() >> method.get() & 1 != 0
        })
    }

    /// Notes a request that the port has accepted.
    pub(crate) fn begin(
        &mut self,
        id: AgentId,
        send: SendId,
        class: Class,
        tid: u64,
        timeout: Duration,
    ) {
        let Some(agent) = self.agents.iter_mut().find(|agent| agent.id == id) else { return };
        agent.tid_prefix = Some((tid >> 32) as u32);
        if !timeout.is_zero() {
            let key = (agent.number, class, tid as u32);
            self.requests.entry(key).or_default().awaited = Some((send, timeout));
            self.keys.insert(send, key);
        }
    }

    /// Notes that the port no longer awaits a send's response.
    pub(crate) fn end(&mut self, send: SendId) -> Option<()> {
        let key = self.keys.remove(&send)?;
        let request = self.requests.get_mut(&key)?;
        request.awaited.take_if(|(awaited, _)| *awaited == send)?;
        request.is_held = false;
        self.sent.extend(request.completion.take());
        (request.open == 0).then(|| _ = self.requests.remove(&key))
    }

    /// For the ends that the kernel never tells: tries what is held again, and forgets the ended requests
    /// that it must have timed out by now.
    pub(crate) fn forget_old(&mut self) {
        for request in self.requests.values_mut().filter(|it| it.completion.is_some()) {
            if request.last.is_some_and(|(packet, _)| self.file.write(packet.as_bytes()).is_ok()) {
                (request.open, request.is_held) = (request.open + 1, false);
                self.sent.extend(request.completion.take());
            }
        }
        let is_recent = |(packet, since): &(Packet, Instant)| {
            since.elapsed().as_millis() < 2 * u128::from(packet.header.timeout_ms) + 1000
        };
        self.requests
            .retain(|_, it| it.awaited.is_some() || it.last.as_ref().is_some_and(is_recent));
    }

    pub(crate) fn has_unread(&self) -> bool {
        !self.inbox.is_empty() || !self.sent.is_empty()
    }

    /// Reads at most so many packets, and says whether more may wait.
    pub(crate) fn read(&mut self, most: usize) -> bool {
        for _ in 0..most {
            let mut packet = Packet::new_zeroed();
            match self.file.read(packet.as_mut_bytes()) {
                Ok(1..) => _ = self.take(packet),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                _ => {
                    self.is_gone = true;
                    return false;
                }
            }
        }
        true
    }

    fn take(&mut self, mut packet: Packet) -> Option<()> {
        let (mut mad, number) = (mad_of(&packet.mad), packet.header.agent);
        let (status, key) = (packet.header.status as i32, (number, mad.class(), mad.tid() as u32));
        if mad.is_response() == (status == 0) {
            self.close(key, status);
        }
        (status == 0).then_some(())?;
        if mad.is_response() {
            let prefix = self.agents.iter().find(|agent| agent.number == number)?.tid_prefix?;
            mad.set_tid(u64::from(prefix) << 32 | u64::from(key.2));
            packet.mad.copy_from_slice(mad.as_bytes());
        }
        self.inbox.push_back(packet);
        Some(())
    }

    /// The kernel has ended a transmission. One that was held goes now, unless the answer has come.
    fn close(&mut self, key: Key, status: i32) -> Option<()> {
        let request = self.requests.get_mut(&key)?;
        request.open = request.open.saturating_sub(1);
        self.sent.extend(request.completion.take());
        if request.awaited.is_none() {
            return (request.open == 0).then(|| _ = self.requests.remove(&key));
        }
        // A simulated host refuses a write in this way.
        let was_held = std::mem::replace(&mut request.is_held, status == libc::EINVAL);
        let (packet, _) = request.last.filter(|_| was_held && status == libc::ETIMEDOUT)?;
        request.open += u32::from(self.file.write(packet.as_bytes()).is_ok());
        Some(())
    }

    /// A request goes through the agent whose TID it has, and a response through any of its class or QP.
    fn sender_of(&self, mad: &Mad) -> Option<&Agent> {
        let agents = || {
            self.agents
                .iter()
                .filter(|it| it.registration.get_interface() == Interface::of(mad.class()))
        };
        let is_its = |agent: &&Agent| match mad.is_response() {
            true => agent.registration.get_class().is_some_and(|(class, _)| class == mad.class()),
            false => agent.tid_prefix == Some((mad.tid() >> 32) as u32),
        };
        agents().find(is_its).or_else(|| agents().next())
    }

    /// Says whether it has left, or is held.
    fn post(&mut self, send: &SendRequest<'_>) -> Result<bool, DriverError> {
        let (mad, mut packet) = (mad_of(send.payload()), Packet::new_zeroed());
        let agent = self.sender_of(&mad).ok_or(DriverError::Stale("agent"))?;
        let runs_rmpp = agent.registration.get_rmpp() == RmppMode::ByService;
        packet.header =
            Header { agent: agent.number, ..Header::to(&send.address(), &self.monitor.tables)? };
        packet.mad.copy_from_slice(send.payload());
        let key = (agent.number, mad.class(), mad.tid() as u32);
        let request = self.requests.get_mut(&key).filter(|_| !mad.is_response());
        let Some((request, (_, timeout))) =
            request.and_then(|it| it.awaited.map(|awaited| (it, awaited)))
        else {
            return self.write(&packet);
        };
        let Some(rmpp) = mad.rmpp().filter(|rmpp| rmpp.is_active()) else {
            packet.header.timeout_ms = millis(timeout);
            let written = self.file.write(packet.as_bytes());
            request.last = Some((packet, Instant::now()));
            request.open += u32::from(written.is_ok());
            request.is_held = request.open != 0
                && written.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL));
            request.completion = request.is_held.then(|| send.id());
            return if request.is_held { Ok(false) } else { self.judge(written, &packet) };
        };
        // The kernel takes any number of RMPP's packets with one TID, and lets each ACK end one. So
        // that one is still open for the response, the ACK that hands the turn over goes early too.
        let is_data = rmpp.packet_type() == RmppType::DATA;
        if is_data || rmpp.packet_type() == RmppType::ACK && rmpp.segment() == 0 {
            packet.header.timeout_ms = millis(timeout);
        }
        if is_data && rmpp.is_last() && runs_rmpp {
            self.write(&turn_around(packet))?;
        }
        self.write(&packet)
    }

    fn write(&mut self, packet: &Packet) -> Result<bool, DriverError> {
        let written = self.file.write(packet.as_bytes());
        self.judge(written, packet)
    }

    fn judge(&mut self, written: io::Result<usize>, packet: &Packet) -> Result<bool, DriverError> {
        let refusals = std::mem::take(&mut self.refusals);
        let Err(error) = written else { return Ok(true) };
        Err(match error.raw_os_error() {
            Some(libc::EIO | libc::ENODEV | libc::EPIPE) => {
                self.is_gone = true;
                GONE
            }
            // An earlier one with its TID is still in the hardware.
            Some(libc::EINVAL) if mad_of(&packet.mad).is_response() => DriverError::Again,
            _ if refusals < WRITE_ATTEMPTS => {
                self.refusals = refusals + 1;
                DriverError::Again
            }
            _ => DriverError::Invalid("the kernel refused the MAD's address or its route"),
        })
    }
}

fn turn_around(mut segment: Packet) -> Packet {
    let mut ack = mad_of(&segment.mad);
    ack.data_mut().fill(0);
    if let Some(mut rmpp) = ack.rmpp_mut() {
        rmpp.set_packet_type(RmppType::ACK).set_first(false).set_last(false);
        rmpp.set_segment(0).set_length_or_window(1);
    }
    segment.mad.copy_from_slice(ack.as_bytes());
    segment
}

impl Driver for Kernel {
    fn open_port(&mut self, _: u8, depths: QueueDepths) -> Result<OpenedPort, DriverError> {
        match self.monitor.attributes.link_layer() {
            _ if self.is_gone => Err(GONE),
            LinkLayer::Ethernet => Ok(OpenedPort::ethernet(depths)),
            _ => Ok(OpenedPort::new(depths).with_routing(true)),
        }
    }

    fn query_port(&mut self, _: u8) -> Result<PortAttributes, DriverError> {
        Ok(self.monitor.attributes)
    }

    fn close_port(&mut self, _: u8) {
        (self.receives, self.sent, self.inbox, self.requests) = Default::default();
    }

    fn modify_qp(&mut self, _: MadQp, _: &QpAttributes) -> Result<(), DriverError> {
        Ok(())
    }

    fn post_send(&mut self, _: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        for (taken, send) in sends.iter().enumerate() {
            match self.post(send) {
                Ok(has_left) => self.sent.extend(has_left.then(|| send.id())),
                Err(error) if taken == 0 => return Err(error),
                Err(_) => return Ok(taken),
            }
        }
        Ok(sends.len())
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        self.receives[qp.interface().qpn().get() as usize].extend(ids);
        Ok(ids.len())
    }

    fn poll_cq(&mut self, _: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        while batch.room() != 0 {
            if let Some(id) = self.sent.pop_front() {
                batch.push(Completion::sent(id));
                continue;
            }
            let Some(Packet { header, mad }) = self.inbox.front() else {
                return if self.is_gone { Err(GONE) } else { Ok(()) };
            };
            let qpn = Interface::of(Class::new(mad[1])).qpn().get();
            let Some(id) = self.receives[qpn as usize].pop() else { break };
            let (info, grh) = header.source(&self.monitor.tables);
            if let Some(buffer) = batch.push(Completion::received(id, info)) {
                let (grh_place, mad_place) = buffer.split_at_mut(grh.as_bytes().len());
                grh_place.copy_from_slice(grh.as_bytes());
                mad_place.copy_from_slice(mad);
            }
            self.inbox.pop_front();
        }
        Ok(())
    }

    fn poll_event(&mut self, _: u8) -> Option<DeviceEvent> {
        self.monitor.events.take().map(DeviceEvent::Port)
    }
}
