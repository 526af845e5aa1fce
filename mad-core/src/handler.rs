//! Callbacks on top of the event queue, for those who know Linux's MAD agents.

use crate::driver::PortEvent;
use crate::{AgentId, Event, Port, QpEvent, Received, Refusal, SendDone, Storage};

/// An agent written as callbacks, which [`Port::dispatch`] makes.
///
/// They run outside the port and are lent all of it, so they may send, cancel or unregister.
///
/// ```
/// use mad_core::{AgentId, Handler, Port, Received, Storage, wire::Status};
///
/// struct Echo;
///
/// impl<S: Storage> Handler<S> for Echo {
///     fn on_receive(&mut self, port: &mut Port<S>, agent: AgentId, request: &Received) {
///         // If there is no room for the reply, the requester will ask again.
///         let _ = port.send(agent, &request.mad().response(Status::OK), request.source());
///     }
/// }
/// ```
pub trait Handler<S> {
    /// [`Event::Received`].
    fn on_receive(&mut self, port: &mut Port<S>, agent: AgentId, received: &Received);

    /// [`Event::SendDone`].
    fn on_send_done(&mut self, port: &mut Port<S>, agent: AgentId, done: &SendDone) {
        let _ = (port, agent, done);
    }

    /// [`Event::Refused`].
    fn on_refused(&mut self, port: &mut Port<S>, agent: AgentId, refusal: &Refusal) {
        let _ = (port, agent, refusal);
    }

    /// [`Event::Port`].
    fn on_port_event(&mut self, port: &mut Port<S>, agent: AgentId, event: PortEvent) {
        let _ = (port, agent, event);
    }

    /// [`Event::Qp`].
    fn on_qp_event(&mut self, port: &mut Port<S>, agent: AgentId, event: QpEvent) {
        let _ = (port, agent, event);
    }

    /// [`Event::Closed`]. No callback follows.
    fn on_closed(&mut self, port: &mut Port<S>, agent: AgentId) {
        let _ = (port, agent);
    }
}

impl<S: Storage> Port<S> {
    /// Gives up to `budget` of the agent's events to a handler, and says how many. If that is the
    /// whole budget, more may wait.
    pub fn dispatch(
        &mut self,
        agent: AgentId,
        handler: &mut (impl Handler<S> + ?Sized),
        budget: usize,
    ) -> usize {
        for done in 0..budget {
            match &self.next_event(agent) {
                Some(Event::Received(received)) => handler.on_receive(self, agent, received),
                Some(Event::SendDone(send)) => handler.on_send_done(self, agent, send),
                Some(Event::Refused(refusal)) => handler.on_refused(self, agent, refusal),
                Some(Event::Port(event)) => handler.on_port_event(self, agent, *event),
                Some(Event::Qp(event)) => handler.on_qp_event(self, agent, *event),
                Some(Event::Closed) => handler.on_closed(self, agent),
                None => return done,
            }
        }
        budget
    }
}
