//! A queue of directed-route SMPs with a few open at a time, for the sweeps.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mad_core::wire::{Attribute, DirectedPath, Mad, Method, Status};
use mad_core::{
    Address, AgentId, Error, Event, MadService, Registration, SendFailure, SendId, SendOptions,
};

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

/// `T` is the caller's note of what each SMP is for.
pub(crate) struct Requests<T> {
    pub(crate) agent: AgentId,
    waiting: VecDeque<(Mad, T)>,
    open: BTreeMap<SendId, (Mad, T)>,
    is_closed: bool,
}

impl<T> Requests<T> {
    pub(crate) fn new(port: &mut dyn MadService) -> Result<Self, Error> {
        let agent = port.register(Registration::smi())?;
        Ok(Self { agent, waiting: VecDeque::new(), open: BTreeMap::new(), is_closed: false })
    }

    pub(crate) fn get<A: Attribute>(&mut self, path: &DirectedPath, modifier: u32, purpose: T) {
        self.waiting.push_back((Mad::directed_smp(Method::GET, A::ID, modifier, path), purpose));
    }

    pub(crate) fn set<A: Attribute>(
        &mut self,
        path: &DirectedPath,
        modifier: u32,
        value: &A,
        purpose: T,
    ) {
        let mut smp = Mad::directed_smp(Method::SET, A::ID, modifier, path);
        self.waiting.push_back((*smp.set_attribute(value), purpose));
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
            let Some((request, purpose)) = id.and_then(|id| self.open.remove(&id)) else {
                continue;
            };
            return Some((purpose, judge(&request, result)));
        }
        // Topping up half a window at a time lets one doorbell serve many SMPs.
        if self.open.len() > WINDOW / 2 {
            return None;
        }
        let options = SendOptions::to(Address::DIRECTED)
            .timeout(TIMEOUT)
            .retries(RETRIES)
            .retry_on_send_error();
        while self.open.len() < WINDOW
            && let Some((request, purpose)) = self.waiting.pop_front()
        {
            match port.send(self.agent, &request, options) {
                Ok(id) => drop(self.open.insert(id, (request, purpose))),
                Err(Error::TooManySends) if !self.open.is_empty() => {
                    self.waiting.push_front((request, purpose));
                    break;
                }
                Err(error) => return Some((purpose, Err(failure(&request, &error)))),
            }
        }
        None
    }
}

fn judge(request: &Mad, result: Result<Mad, Option<SendFailure>>) -> Answer {
    match result {
        Ok(response) if response.status() == Status::OK => Ok(response),
        Ok(response) => Err(Failure {
            is_unsupported: response.status() == Status::UNSUPPORTED_ATTRIBUTE,
            ..failure(request, &response.status())
        }),
        Err(reason) => Err(failure(request, &reason.unwrap_or(SendFailure::TimedOut))),
    }
}

fn failure(request: &Mad, reason: &dyn std::fmt::Display) -> Failure {
    let name = request.attribute_id().name(request.class()).unwrap_or_default();
    let path = request.directed().map(|smp| smp.path()).unwrap_or_default();
    let text = format!(
        "{}({name}) modifier {} at path {path}: {reason}",
        request.method(),
        request.modifier()
    );
    Failure { text, is_unsupported: false }
}
