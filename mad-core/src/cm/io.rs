//! The connection manager on a port: what it reads, in which order, and what it sends.

use super::actions::Actions;
use super::exchange::{Input, Stage};
use super::manager::{Manager, State};
use super::path::lid_with;
use super::receive::{Refusal, receive};
use super::table::{Key, at};
use super::{ConnectionState, teardown};
use crate::driver::{Driver, DriverError, PortAttributes};
use crate::retry::RetryTimer;
use crate::time::earliest;
use crate::verbs::AsyncEvent;
use crate::wire::{Capabilities, Class, Mad, Method, connection};
use crate::{
    Address, AgentId, Error, Event, Instant, MadService, Registration, SendId, SendOptions,
    TidPolicy,
};

/// How often a message is posted again at once when the hardware fails its send (policy).
const SEND_ERROR_RETRIES: u16 = 3;
const ADVERTISED: Capabilities = Capabilities::CONNECTION_MANAGEMENT;

/// What an attached CM uses of a [`MadService`], whose own table of methods would link the rest.
pub(super) trait MadPort {
    fn number(&self) -> u8;
    fn attributes(&self) -> PortAttributes;
    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error>;
    fn send_unsignaled(&mut self, agent: AgentId, reply: &Mad, to: Address);
    fn next_event(&mut self, agent: AgentId) -> Option<Event>;
}

impl<M: MadService + ?Sized> MadPort for &mut M {
    fn number(&self) -> u8 {
        M::number(self)
    }

    /// Inlined, its copy would link `memmove`.
    #[inline(never)]
    fn attributes(&self) -> PortAttributes {
        M::attributes(self)
    }

    fn send(&mut self, agent: AgentId, mad: &Mad, options: SendOptions) -> Result<SendId, Error> {
        M::send(self, agent, mad, options)
    }

    fn send_unsignaled(&mut self, agent: AgentId, reply: &Mad, to: Address) {
        M::send_unsignaled(self, agent, reply, to);
    }

    fn next_event(&mut self, agent: AgentId) -> Option<Event> {
        M::next_event(self, agent)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Attachment {
    pub agent: AgentId,
    /// For when the port has no room for a send.
    blocked: RetryTimer,
    /// Its last poll may have left messages or device events unread.
    is_behind: bool,
}

pub(super) fn attachment(state: &mut State, port: u8) -> Option<&mut Attachment> {
    state.attachments.get_mut(usize::from(port))?.as_mut()
}

fn set_attributes(state: &mut State, port: u8, attributes: Option<PortAttributes>) {
    if let Some(known) = state.ports.get_mut(usize::from(port)) {
        *known = attributes;
    }
}

pub(super) fn attach(
    cm: &mut Manager<'_>,
    port: &mut (impl MadService + ?Sized),
    driver: &mut dyn Driver,
) -> Result<(), Error> {
    let (number, capacity) = (MadService::number(port), port.capacity());
    let place = cm.state.attachments.get_mut(usize::from(number));
    let place = place.ok_or(DriverError::Unsupported("a CM on a port above 4"))?;
    let registration = Registration::gsi()
        .class(Class::CONNECTION_MANAGEMENT, connection::CLASS_VERSION)
        .methods([Method::SEND])
        .receive_quota(capacity.receives() / 4);
    *place = Some(Attachment {
        agent: port.register(registration)?,
        blocked: RetryTimer::IDLE,
        is_behind: false,
    });
    set_attributes(cm.state, number, Some(MadPort::attributes(&port)));
    cm.state.outbox.attach(number, capacity);
    cm.state.paths.attach(number, capacity);
    cm.check_paths(None);
    // The flag is a courtesy: no CM looks at it before it sends.
    let _ = driver.modify_capabilities(number, ADVERTISED, Capabilities::NONE);
    Ok(())
}

pub(super) fn detach(cm: &mut Manager<'_>, port: u8, driver: &mut dyn Driver) -> Option<()> {
    cm.state.attachments.get_mut(usize::from(port))?.take()?;
    set_attributes(cm.state, port, None);
    let _ = driver.modify_capabilities(port, Capabilities::NONE, ADVERTISED);
    for index in 0..cm.slots.len() as u32 {
        let slot = at(cm.slots, index)?;
        let c = &mut slot.connection;
        let paths = [Some(&c.paths.current), c.paths.alternate.as_ref(), c.paths.proposal.as_ref()];
        let is_on_port = paths.into_iter().flatten().any(|path| path.port == port);
        if (is_on_port || c.exchange.reply_port == port) && c.state != ConnectionState::Listening {
            let closing = teardown::close(c, ConnectionState::Idle);
            teardown::orphan(c);
            (c.exchange.is_reply_queued, slot.work.actions) = (false, Actions::NONE);
            cm.act(index, closing, None);
        }
    }
    Some(())
}

pub(super) fn next_deadline(state: &State) -> Option<Instant> {
    let mut deadline = None;
    for (port, attachment) in (0..u8::MAX).zip(&state.attachments) {
        let Some(attachment) = attachment else { continue };
        let has_send = state.outbox.next(port).is_some() || state.paths.next(port).is_some();
        let sending = has_send.then(|| attachment.blocked.due().max(state.now));
        let working = match attachment.is_behind || !state.ready.is_empty() {
            _ if state.events.is_full() => None,
            true => Some(state.now),
            false => state.timers.next_deadline(),
        };
        deadline = earliest(deadline, earliest(sending, working));
    }
    deadline
}

pub(super) fn poll(
    cm: &mut Manager<'_>,
    now: Instant,
    port: &mut dyn MadPort,
    driver: &mut dyn Driver,
    mut budget: usize,
) -> Option<usize> {
    cm.state.now = cm.state.now.max(now);
    let number = port.number();
    let agent = attachment(cm.state, number)?.agent;
    set_attributes(cm.state, number, Some(port.attributes()));

    // Each turn raises at most one event.
    let mut work = 0usize;
    let is_behind = loop {
        if let Some(index) = cm.next_ready() {
            cm.advance(index, driver);
        } else if cm.state.events.is_full() {
            break true;
        } else if budget != 0 && take_device_event(cm, driver).is_some() {
            budget = budget.wrapping_sub(1);
        } else if take_port_event(cm, port, agent, driver).is_none() {
            match cm.state.timers.expired(cm.slots, cm.state.now) {
                Some(index) if budget != 0 => cm.expire(index, driver),
                _ => break budget == 0,
            };
            budget = budget.wrapping_sub(1);
        }
        work = work.wrapping_add(1);
    };
    while send_message(cm, port, agent)
        .or_else(|| cm.state.failover?.ask_sa(cm, port, agent, driver))
        .is_some()
    {
        work = work.wrapping_add(1);
    }
    attachment(cm.state, number)?.is_behind = is_behind;
    Some(work)
}

/// `None` if the device has no event.
fn take_device_event(cm: &mut Manager<'_>, driver: &mut dyn Driver) -> Option<()> {
    let event = driver.verbs()?.poll_connection_event()?;
    if let AsyncEvent::Established(qp) | AsyncEvent::PathMigrated(qp) | AsyncEvent::QpFailed(qp) =
        event
        && let Some(index) = cm.find(&Key::local_qp(qp.number()))
        && let Some(slot) = at(cm.slots, index)
    {
        match event {
            AsyncEvent::Established(_) => slot.work.has_data = true,
            _ => slot.work.changed = Some(qp),
        }
        cm.act(index, Actions::NONE, None);
    }
    Some(())
}

/// `None` if the port has no event.
#[inline(never)]
fn take_port_event(
    cm: &mut Manager<'_>,
    port: &mut dyn MadPort,
    agent: AgentId,
    driver: &mut dyn Driver,
) -> Option<()> {
    let number = port.number();
    match port.next_event(agent).as_ref()? {
        Event::Received(received) => match received.context() {
            Some(context) => {
                cm.state.failover?.take_answer(cm, context, Some(received.mad()), port);
            }
            None => {
                // A CM listens on QP1, whichever QP it sends from.
                let from = received.source();
                let source = Address::gsi(from.route()).with_pkey_index(from.pkey_index());
                let own = port.attributes();
                let lid = lid_with(own.lid(), own.lmc(), from.route().path_bits().into());
                let input = Input { port: number, lid, source, mad: received.mad() };
                if let Err(refusal) = receive(cm, &input, driver) {
                    refuse(port, agent, &input, refusal);
                }
            }
        },
        Event::SendDone(done) => match done.context() {
            0 => cm.state.outbox.add_credit(number, 1),
            context => cm.state.failover?.take_answer(cm, context, None, port),
        },
        Event::Port(_) => _ = cm.check_paths(None),
        _ => {}
    }
    Some(())
}

#[inline(never)]
fn refuse(port: &mut dyn MadPort, agent: AgentId, input: &Input<'_>, refusal: Refusal) {
    let mut answer = Mad::ZERO;
    refusal.write(input.mad, &mut answer);
    port.send_unsignaled(agent, &answer, input.source);
}

/// Whether the port took a send; `None` if it is to be tried again. Any other refusal is as a loss
/// on the wire.
pub(super) fn is_taken(state: &mut State, port: u8, result: Result<SendId, Error>) -> Option<bool> {
    let now = state.now;
    if matches!(result, Err(Error::TooManySends)) {
        attachment(state, port)?.blocked.again(now);
        return None;
    }
    Some(result.is_ok())
}

/// Sends the port's next CM message; `None` if there is none, or it must wait. The CM runs its own
/// timers, so that a retry can take another path and an open request holds none of the port's sends.
#[inline(never)]
fn send_message(cm: &mut Manager<'_>, port: &mut dyn MadPort, agent: AgentId) -> Option<()> {
    let (number, now) = (port.number(), cm.state.now);
    let (index, is_reply) = cm.state.outbox.next(number)?;
    let c = &mut at(cm.slots, index)?.connection;
    let (mad, to) = match is_reply {
        true => (&c.exchange.reply, c.exchange.reply_to),
        false => (&c.exchange.request, c.request_path()?.address()),
    };
    let options = SendOptions::to(to).tid(TidPolicy::Keep).retries(SEND_ERROR_RETRIES);
    if is_taken(cm.state, number, port.send(agent, mad, options.retry_on_send_error()))? {
        cm.state.outbox.add_credit(number, -1);
    }
    let exchange = &mut c.exchange;
    match is_reply {
        true => (exchange.is_reply_queued, exchange.is_reply_sent) = (false, true),
        false => exchange.stage = Stage::Sent,
    }
    if !is_reply || c.state == ConnectionState::RepSent {
        exchange.wait(now, exchange.left.wait);
    }
    cm.act(index, Actions::NONE, None)
}
