//! Agents whose MADs can be awaited.

use super::handle::Claim;
use super::node::Node;
use super::places::{Mail, Owner, Place, Places, PortAgent};
use super::{AsyncStack, Error};
use crate::wire::Mad;
use crate::{AgentId, Event, MadService, Received, Registration, SendOptions};

fn register<'a>(
    stack: AsyncStack<'a>,
    port: u8,
    registration: Registration,
    owner: fn(PortAgent) -> Owner,
) -> Result<(Claim<'a>, PortAgent), Error> {
    let claim = stack.claim()?;
    let agent = (port, stack.change(|node| Ok(node.port(port)?.register(registration)?))?);
    claim.place.owner.set(owner(agent));
    Ok((claim, agent))
}

/// An agent that sends requests. Any number of tasks may use it at once.
#[derive(Debug)]
pub struct Requester<'a> {
    claim: Claim<'a>,
    agent: PortAgent,
}

impl<'a> Requester<'a> {
    /// Registers an agent, until this is dropped. Requests for it are a [`Responder`]'s to take, so
    /// any methods of the registration are left out.
    ///
    /// # Errors
    ///
    /// As [`MadService::register`], or [`Error::Full`].
    pub fn register(
        stack: AsyncStack<'a>,
        port: u8,
        registration: Registration,
    ) -> Result<Self, Error> {
        let (claim, agent) =
            register(stack, port, registration.without_methods(), Owner::Requester)?;
        Ok(Self { claim, agent })
    }

    /// Sends a request, and waits for its response. The options need a timeout.
    ///
    /// # Errors
    ///
    /// As [`MadService::send`], or [`Error::SendFailed`] or [`Error::Full`].
    pub async fn request(&self, mad: &Mad, options: SendOptions) -> Result<Received, Error> {
        self.request_into(mad, options, &mut []).await
    }

    /// [`request`](Self::request) for a response that may be long. It copies as much of the message
    /// as fits, and [`Received::message_len`] says how long that was.
    ///
    /// # Errors
    ///
    /// As that.
    pub async fn request_into(
        &self,
        mad: &Mad,
        options: SendOptions,
        into: &mut [u8],
    ) -> Result<Received, Error> {
        let (port, agent) = self.agent;
        if options.timeout == 0 {
            return Err(crate::Error::NoTimeout.into());
        }
        let send = |node: &mut dyn Node| {
            Ok(Owner::Send(self.agent, node.port(port)?.send(agent, mad, options)?))
        };
        let look = |node: &mut dyn Node, place: &Place| {
            let Some(Mail::Response(response)) = place.mail.take() else { return Ok(None) };
            let response = response?;
            node.port(port)?.read_message(&response, 0, into)?;
            Ok(Some(response))
        };
        self.claim.stack.begin(send)?.until(look).await
    }
}

/// An agent that answers requests.
#[derive(Debug)]
pub struct Responder<'a> {
    claim: Claim<'a>,
    agent: PortAgent,
}

impl<'a> Responder<'a> {
    /// Registers an agent, until this is dropped.
    ///
    /// # Errors
    ///
    /// As [`MadService::register`], or [`Error::Full`].
    pub fn register(
        stack: AsyncStack<'a>,
        port: u8,
        registration: Registration,
    ) -> Result<Self, Error> {
        let (claim, agent) = register(stack, port, registration, Owner::Responder)?;
        Ok(Self { claim, agent })
    }

    /// The next request. Others wait meanwhile, up to the agent's quota. A long one can be read
    /// until the next call.
    ///
    /// # Errors
    ///
    /// [`Error::Nested`].
    pub async fn next_request(&mut self) -> Result<Received, Error> {
        let (port, agent) = self.agent;
        let look = |node: &mut dyn Node, _: &_| {
            let port = node.port(port)?;
            Ok(core::iter::from_fn(|| port.next_event(agent)).find_map(|event| match event {
                Event::Received(request) => Some(request),
                _ => None,
            }))
        };
        self.claim.until(look).await
    }

    /// Sends a response to where its request came from.
    ///
    /// # Errors
    ///
    /// As [`MadService::send`].
    pub fn reply(&self, request: &Received, response: &Mad) -> Result<(), Error> {
        self.with_port(|port, agent| port.send(agent, response, request.source().into()).map(drop))
    }

    /// Lends the port, for [`MadService::reply_long`] and [`MadService::read_message`].
    ///
    /// # Errors
    ///
    /// `call` has failed.
    pub fn with_port<T>(
        &self,
        call: impl FnOnce(&mut dyn MadService, AgentId) -> Result<T, crate::Error>,
    ) -> Result<T, Error> {
        let (port, agent) = self.agent;
        self.claim.stack.change(|node| Ok(call(node.port(port)?, agent)?))
    }
}

/// Gives each response or failure to the place of its request.
pub(super) fn deliver(node: &mut dyn Node, places: &Places) {
    for home in &places.all {
        let (Owner::Requester(agent) | Owner::Closing(agent)) = home.owner.get() else { continue };
        let Ok(port) = node.port(agent.0) else { continue };
        let is_holder = |place: &Place| {
            place.holds_message.get()
                && matches!(place.owner.get(), Owner::Send(of, _) if of == agent)
        };
        while !places.all.iter().any(is_holder)
            && let Some(event) = port.next_event(agent.1)
        {
            let (send, response) = match event {
                Event::Received(response) => (response.request(), Ok(response)),
                Event::SendDone(done) => match done.result() {
                    Ok(()) => continue,
                    Err(failure) => (Some(done.id()), Err(failure)),
                },
                Event::Closed => {
                    home.free();
                    continue;
                }
                _ => continue,
            };
            if let Some(place) = send.and_then(|id| places.find(|it| it == Owner::Send(agent, id)))
            {
                place.holds_message.set(response.as_ref().is_ok_and(|it| it.message.is_some()));
                place.deliver(Mail::Response(response));
            }
        }
    }
}
