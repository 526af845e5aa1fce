//! A queue of requests with a few open at a time, for the sweeps.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mad_core::wire::{Attribute, DirectedPath, Lid, Mad, Method, Status};
use mad_core::{Address, AgentId, Error, Event, MadService, SendFailure, SendId, SendOptions};

/// Enough to keep the first link busy (policy).
const WINDOW: usize = 32;
const TIMEOUT: Duration = Duration::from_millis(50);
/// With a third of all attempts failing, one request in forty million is lost.
const RETRIES: u16 = 15;

/// What came of an SMP: the answer, or a sentence that says what went wrong where.
pub(crate) type Answer = Result<Mad, Failure>;

pub(crate) struct Failure {
    pub(crate) text: String,
    /// The node answered, but does not have the attribute.
    pub(crate) is_unsupported: bool,
}

pub(crate) struct Settings {
    pub(crate) m_key: u64,
    pub(crate) window: usize,
    pub(crate) timeout: Duration,
    pub(crate) retries: u16,
}

/// `T` is the caller's note of what each SMP is for.
pub(crate) struct Requests<T> {
    pub(crate) agent: AgentId,
    pub(crate) settings: Settings,
    waiting: VecDeque<(Mad, Lid, T)>,
    open: BTreeMap<SendId, (Mad, Lid, T)>,
    is_closed: bool,
}

impl<T> Requests<T> {
    /// It has `agent` to itself.
    pub(crate) fn new(agent: AgentId) -> Self {
        Self {
            agent,
            settings: Settings { m_key: 0, window: WINDOW, timeout: TIMEOUT, retries: RETRIES },
            waiting: VecDeque::new(),
            open: BTreeMap::new(),
            is_closed: false,
        }
    }

    /// Drops the SMPs that have not ended.
    pub(crate) fn cancel(&mut self, port: &mut dyn MadService) {
        self.waiting.clear();
        std::mem::take(&mut self.open).into_keys().for_each(|id| _ = port.cancel(id));
    }

    pub(crate) fn get<A: Attribute>(&mut self, path: &DirectedPath, modifier: u32, purpose: T) {
        self.push(&Mad::directed_smp(Method::GET, A::ID, modifier, path), Lid::PERMISSIVE, purpose);
    }

    pub(crate) fn set<A: Attribute>(
        &mut self,
        path: &DirectedPath,
        modifier: u32,
        value: &A,
        purpose: T,
    ) {
        let mut smp = Mad::directed_smp(Method::SET, A::ID, modifier, path);
        self.push(smp.set_attribute(value), Lid::PERMISSIVE, purpose);
    }

    /// `to` is the permissive LID for a directed-route SMP, or else that of a GMP.
    pub(crate) fn push(&mut self, request: &Mad, to: Lid, purpose: T) {
        self.waiting.push_back((*request, to, purpose));
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.open.is_empty()
    }

    pub(crate) fn wants_more(&self) -> bool {
        self.waiting.len() < WINDOW
    }

    /// Whether the agent has been unregistered and has had its last event.
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Sends what the window allows, and gives the next SMP that has ended.
    pub(crate) fn next(&mut self, port: &mut dyn MadService) -> Option<(T, Answer)> {
        while let Some(event) = port.next_event(self.agent) {
            let (id, result) = match event {
                Event::Received(response) => (response.request(), Ok(*response.mad())),
                Event::SendDone(done) => (Some(done.id()), Err(done.result().err())),
                Event::Closed => {
                    self.is_closed = true;
                    continue;
                }
                _ => continue,
            };
            // An answered request has left `open` by the time that its send ends.
            let Some((request, to, purpose)) = id.and_then(|id| self.open.remove(&id)) else {
                continue;
            };
            return Some((purpose, judge(&request, to, result)));
        }
        let Settings { m_key, window, timeout, retries } = self.settings;
        // Topping up half a window at a time lets one doorbell serve many SMPs.
        if self.open.len() > window / 2 {
            return None;
        }
        while self.open.len() < window
            && let Some((mut request, to, purpose)) = self.waiting.pop_front()
        {
            let address = match request.smp_mut() {
                Some(mut smp) => {
                    smp.set_m_key(m_key);
                    Address::DIRECTED
                }
                None => Address::gsi(to),
            };
            let options =
                SendOptions::to(address).timeout(timeout).retries(retries).retry_on_send_error();
            match port.send(self.agent, &request, options) {
                Ok(id) => drop(self.open.insert(id, (request, to, purpose))),
                Err(Error::TooManySends) if !self.open.is_empty() => {
                    self.waiting.push_front((request, to, purpose));
                    break;
                }
                Err(error) => return Some((purpose, Err(failure(&request, to, &error)))),
            }
        }
        None
    }
}

fn judge(request: &Mad, to: Lid, result: Result<Mad, Option<SendFailure>>) -> Answer {
    match result {
        Ok(response) if response.status() == Status::OK => Ok(response),
        Ok(response) => Err(Failure {
            is_unsupported: response.status() == Status::UNSUPPORTED_ATTRIBUTE,
            ..failure(request, to, &response.status())
        }),
        Err(reason) => Err(failure(request, to, &reason.unwrap_or(SendFailure::TimedOut))),
    }
}

fn failure(request: &Mad, to: Lid, reason: &dyn std::fmt::Display) -> Failure {
    let name = request.attribute_id().name(request.class()).unwrap_or_default();
    let place =
        request.directed().map_or(format!("LID {to}"), |smp| format!("path {}", smp.path()));
    let text = format!(
        "{}({name}) modifier {} at {place}: {reason}",
        request.method(),
        request.modifier()
    );
    Failure { text, is_unsupported: false }
}
