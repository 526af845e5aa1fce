//! The active side: connects, sends messages one at a time, checks each echo and disconnects.

use core::fmt;
use core::time::Duration;

use mad_core::Instant;
use mad_core::cm::{Cm, CmError, CmEvent, CmEventKind, CmId, CmSlots, Parameters, Request};
use mad_core::driver::{CompletionStatus, Driver, DriverError};
use mad_core::verbs::{Verbs, WorkKind};
use mad_core::wire::PathRecord;

use crate::endpoint::{self, Endpoint};
use crate::{ECHO_SERVICE, MESSAGE_LEN};

const OUTGOING: usize = 0;
const INCOMING: usize = 1;
/// Policy: the longest wait for an echo. The transport cannot tell that one will never come.
const PATIENCE: Duration = Duration::from_secs(15);
/// Policy: about a second for each CM message, and a few tries.
const RESPONSE_TIMEOUT: u8 = 18;
const RETRIES: u8 = 5;

/// One connection to an [`EchoServer`](crate::EchoServer). It takes all of the CM's events.
#[derive(Debug)]
pub struct EchoClient {
    id: CmId,
    endpoint: Endpoint,
    state: State,
    wanted: u64,
    echoed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Connecting,
    /// A message is out. It is done when both its send and its receive have completed.
    Sending {
        completions: u8,
        deadline: Instant,
    },
    Disconnecting,
    /// The CM has let go of the QP.
    Ended,
}

/// What a client has to tell. `Done` or `Failed` comes once, and `Closed` last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "an example's users change it as they like")]
pub enum Report {
    /// The connection is established.
    Connected,
    /// Every message has come back unchanged.
    Done,
    /// It has given up.
    Failed(EchoFailure),
    /// All is released, and the client can be dropped.
    Closed,
}

/// Why a client gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EchoFailure {
    /// The connection was not made, or was ended early.
    Connection(CmEventKind),
    /// The driver refused a call.
    Driver(DriverError),
    /// A send or a receive failed.
    Work(CompletionStatus),
    /// An echo did not come.
    Silence,
    /// An echo differed from its message.
    Mismatch,
}

impl From<DriverError> for EchoFailure {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl fmt::Display for EchoFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection(kind) => kind.fmt(f),
            Self::Driver(error) => error.fmt(f),
            Self::Work(status) => write!(f, "a work request ended as: {status}"),
            Self::Silence => f.write_str("no echo came"),
            Self::Mismatch => f.write_str("an echo differs from its message"),
        }
    }
}

/// The messages step through every length up to [`MESSAGE_LEN`], starting with an empty one.
fn message_len(number: u64) -> usize {
    const LENGTHS: usize = MESSAGE_LEN + 1;
    (number % LENGTHS as u64) as usize * 1024 % LENGTHS
}

impl EchoClient {
    /// Starts to connect along a path from the SA, to send this many messages.
    pub fn connect(
        cm: &mut Cm<impl CmSlots>,
        driver: &mut dyn Driver,
        path: &PathRecord,
        messages: u64,
    ) -> Result<Self, CmError> {
        let endpoint = Endpoint::create(driver)?;
        let request = Request::new(ECHO_SERVICE, path)
            .response_timeout(RESPONSE_TIMEOUT)
            .max_retries(RETRIES)
            .parameters(Parameters::new().responder_resources(0));
        let id =
            cm.connect(driver, endpoint.qp, &request).inspect_err(|_| endpoint.destroy(driver))?;
        Ok(Self { id, endpoint, state: State::Connecting, wanted: messages, echoed: 0 })
    }

    /// The messages that have come back.
    pub fn echoed(&self) -> u64 {
        self.echoed
    }

    /// Takes the next step, if there is one.
    pub fn poll(
        &mut self,
        now: Instant,
        cm: &mut Cm<impl CmSlots>,
        driver: &mut dyn Driver,
    ) -> Option<Report> {
        if self.state == State::Ended {
            self.endpoint.destroy(driver);
            return Some(Report::Closed);
        }
        let event = cm.next_event().filter(|event| event.id() == self.id);
        let step =
            endpoint::verbs(driver).map_err(EchoFailure::from).and_then(|verbs| match &event {
                Some(event) => self.follow(now, verbs, event),
                None => self.exchange(now, verbs),
            });
        let report = step.unwrap_or_else(|failure| Some(Report::Failed(failure)));
        if event.is_some_and(|event| event.is_last()) {
            self.state = State::Ended;
        } else if matches!(report, Some(Report::Done | Report::Failed(_))) {
            self.state = State::Disconnecting;
            // It fails only for a connection that is ending already.
            let _ = cm.disconnect(self.id);
        }
        report
    }

    /// Ends the connection now and releases its QP. The next polls of the stack tell the peer.
    pub fn close(self, cm: &mut Cm<impl CmSlots>, driver: &mut dyn Driver) {
        let _ = cm.destroy(self.id);
        self.endpoint.destroy(driver);
    }

    fn follow(
        &mut self,
        now: Instant,
        verbs: &mut dyn Verbs,
        event: &CmEvent,
    ) -> Result<Option<Report>, EchoFailure> {
        match (self.state, event.kind()) {
            (State::Connecting, CmEventKind::Established) => {
                Ok(self.send_next(now, verbs)?.or(Some(Report::Connected)))
            }
            (State::Disconnecting, _) | (_, CmEventKind::Delayed) => Ok(None),
            (_, kind) => Err(EchoFailure::Connection(kind)),
        }
    }

    fn exchange(
        &mut self,
        now: Instant,
        verbs: &mut dyn Verbs,
    ) -> Result<Option<Report>, EchoFailure> {
        let State::Sending { mut completions, deadline } = self.state else { return Ok(None) };
        let len = message_len(self.echoed);
        for completion in self.endpoint.completions(verbs)? {
            match completion.kind() {
                Some(WorkKind::Receive) if completion.length() as usize != len => {
                    return Err(EchoFailure::Mismatch);
                }
                Some(_) => completions += 1,
                None => return Err(EchoFailure::Work(completion.status())),
            }
        }
        self.state = State::Sending { completions, deadline };
        if completions < 2 {
            return if now < deadline { Ok(None) } else { Err(EchoFailure::Silence) };
        }
        let buffers = self.endpoint.buffers(verbs)?;
        if buffers[INCOMING][..len] != buffers[OUTGOING][..len] {
            return Err(EchoFailure::Mismatch);
        }
        self.echoed += 1;
        Ok(self.send_next(now, verbs)?)
    }

    fn send_next(
        &mut self,
        now: Instant,
        verbs: &mut dyn Verbs,
    ) -> Result<Option<Report>, DriverError> {
        if self.echoed == self.wanted {
            return Ok(Some(Report::Done));
        }
        let (len, buffers) = (message_len(self.echoed), self.endpoint.buffers(verbs)?);
        for (index, byte) in buffers[OUTGOING][..len].iter_mut().enumerate() {
            *byte = ((index % 251) as u8).wrapping_add(self.echoed as u8);
        }
        self.endpoint.receive(verbs, INCOMING)?;
        self.endpoint.send(verbs, OUTGOING, len as u32)?;
        self.state = State::Sending { completions: 0, deadline: now + PATIENCE };
        Ok(None)
    }
}
