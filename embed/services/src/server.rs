//! The passive side: accepts connections, and sends each message back from the buffer it came to.

use core::fmt;
use core::time::Duration;

use mad_core::Instant;
use mad_core::cm::{Cm, CmError, CmEventKind, CmId, CmSlots, Parameters};
use mad_core::driver::{Driver, DriverError};
use mad_core::verbs::{Notify, WorkKind};
use mad_core::wire::connection::RejectReason;

use crate::ECHO_SERVICE;
use crate::endpoint::{self, BUFFERS, Endpoint};

/// Policy: a peer that has died sends no DREQ, so silence ends a connection.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

/// Listens for [`ECHO_SERVICE`] on every port. It takes all of the CM's events.
#[derive(Debug)]
pub struct EchoServer {
    listener: CmId,
    sessions: [Option<Session>; Self::CONNECTIONS],
    accepted: u64,
    refused: u64,
    messages: u64,
}

#[derive(Debug)]
struct Session {
    id: CmId,
    endpoint: Endpoint,
    /// Data can come before the RTU does, when the QP cannot send yet. It waits in the CQ.
    is_established: bool,
    last_heard: Instant,
}

impl EchoServer {
    /// The most connections at once. Each takes a domain, a region, a CQ and a QP.
    pub const CONNECTIONS: usize = 8;
    /// The work requests of one connection's QP.
    pub const WORK_REQUESTS: usize = 2 * BUFFERS;
    /// The bytes of one connection's region.
    pub const REGION_LEN: usize = BUFFERS * crate::MESSAGE_LEN;

    /// Takes one of the CM's slots, and one more for each connection.
    pub fn listen(cm: &mut Cm<impl CmSlots>) -> Result<Self, CmError> {
        let (listener, sessions) = (cm.listen(ECHO_SERVICE)?, Default::default());
        Ok(Self { listener, sessions, accepted: 0, refused: 0, messages: 0 })
    }

    /// Handles the CM's events, and echoes what has come.
    pub fn poll(&mut self, now: Instant, cm: &mut Cm<impl CmSlots>, driver: &mut dyn Driver) {
        while let Some(event) = cm.next_event() {
            let is_its = |session: &Session| session.id == event.id();
            if event.kind() == CmEventKind::Request {
                self.answer(now, cm, driver, event.id());
            } else if event.is_last() {
                let ended =
                    self.sessions.iter_mut().filter_map(|place| place.take_if(|s| is_its(s)));
                ended.for_each(|session| session.endpoint.destroy(driver));
            } else if event.kind() == CmEventKind::Established {
                let begun = self.sessions.iter_mut().flatten().filter(|session| is_its(session));
                begun.for_each(|session| session.is_established = true);
            }
        }
        for session in self.sessions.iter_mut().flatten().filter(|session| session.is_established) {
            let outcome = session.echo(now, driver, &mut self.messages);
            if outcome.is_err() || now.since(session.last_heard) > IDLE_LIMIT {
                // The QP is kept until the last event, when no packet can still be on its way.
                session.is_established = false;
                let _ = cm.disconnect(session.id);
            }
        }
    }

    fn answer(
        &mut self,
        now: Instant,
        cm: &mut Cm<impl CmSlots>,
        driver: &mut dyn Driver,
        id: CmId,
    ) {
        let place = self.sessions.iter_mut().find(|place| place.is_none());
        if let Some(place) = place
            && let Ok(endpoint) = Endpoint::create(driver)
        {
            if accept(cm, driver, id, &endpoint).is_ok() {
                *place = Some(Session { id, endpoint, is_established: false, last_heard: now });
                self.accepted += 1;
                return;
            }
            endpoint.destroy(driver);
        }
        self.refused += 1;
        // It fails only if the peer has given up.
        let _ = cm.reject(id, RejectReason::NO_RESOURCES, &[]);
    }

    /// Asks for an interrupt at the next completion. An embedder that sleeps calls it after a poll.
    pub fn arm(&self, driver: &mut dyn Driver) -> Result<(), DriverError> {
        let verbs = endpoint::verbs(driver)?;
        let mut sessions = self.sessions.iter().flatten().filter(|session| session.is_established);
        sessions.try_for_each(|session| verbs.arm_cq(session.endpoint.cq, Notify::Any))
    }

    /// Ends every connection and releases its QP. The next polls of the stack tell the peers.
    pub fn close(self, cm: &mut Cm<impl CmSlots>, driver: &mut dyn Driver) {
        let _ = cm.destroy(self.listener);
        for session in self.sessions.iter().flatten() {
            let _ = cm.destroy(session.id);
            session.endpoint.destroy(driver);
        }
        // Requests that have not been answered.
        while let Some(event) = cm.next_event() {
            let _ = cm.destroy(event.id());
        }
    }

    /// Writes a line of a name and a number for each of its counters.
    pub fn write_counters(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        writeln!(out, "echo.open {}", self.sessions.iter().flatten().count())?;
        writeln!(out, "echo.accepted {}", self.accepted)?;
        writeln!(out, "echo.refused {}", self.refused)?;
        writeln!(out, "echo.messages {}", self.messages)
    }
}

fn accept(
    cm: &mut Cm<impl CmSlots>,
    driver: &mut dyn Driver,
    id: CmId,
    endpoint: &Endpoint,
) -> Result<(), CmError> {
    // With no resources for reads, the peer gets no access to memory.
    cm.accept(driver, id, endpoint.qp, &Parameters::new().responder_resources(0))?;
    let verbs = endpoint::verbs(driver)?;
    Ok((0..BUFFERS).try_for_each(|buffer| endpoint.receive(verbs, buffer))?)
}

impl Session {
    fn echo(
        &mut self,
        now: Instant,
        driver: &mut dyn Driver,
        messages: &mut u64,
    ) -> Result<(), DriverError> {
        let verbs = endpoint::verbs(driver)?;
        for completion in self.endpoint.completions(verbs)? {
            let buffer = completion.id().get() as usize;
            match completion.kind() {
                Some(WorkKind::Receive) => {
                    self.endpoint.send(verbs, buffer, completion.length())?;
                    *messages += 1;
                }
                Some(_) => self.endpoint.receive(verbs, buffer)?,
                None => return Err(DriverError::Device("a work request failed or was flushed")),
            }
            self.last_heard = now;
        }
        Ok(())
    }
}
