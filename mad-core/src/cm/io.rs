//! The connection manager on a port: what it reads, in which order, and what it sends.

use super::connection::{LapState, Progress};
use super::engine::Engine;
use super::path::Path;
use super::receive::{Input, Refusal};
use super::table::Place;
use super::{CmEventKind, Connection, ConnectionState as State};
use crate::driver::{Driver, DriverError};
use crate::wire::{Capabilities, Class, Mad, Method, connection};
use crate::{
    Address, AgentId, Error, Event, Instant, MadService, Registration, SendOptions, TidPolicy,
};

/// The pause when the port has no room for a send (policy).
const BLOCKED_NANOS: u64 = 1_000_000;
/// How often a message is posted again at once when the hardware fails its send (policy).
const SEND_ERROR_RETRIES: u16 = 3;

impl Engine<'_> {
    pub(super) fn attach(
        &mut self,
        port: &mut dyn MadService,
        driver: &mut dyn Driver,
    ) -> Result<(), Error> {
        let (number, limits) = (port.number(), port.capacity());
        let share =
            self.state.share(number).ok_or(DriverError::Unsupported("a CM on a port above 4"))?;
        let registration = Registration::gsi()
            .class(Class::CONNECTION_MANAGEMENT, connection::CLASS_VERSION)
            .methods([Method::SEND])
            .receive_quota(limits.receives() / 4);
        share.agent = Some(port.register(registration)?);
        share.attributes = port.attributes();
        share.free_sends = (limits.sends() / 2).max(1) as u32;
        share.request_limit = share.free_sends.min((limits.receive_depth() / 4).max(1) as u32);
        share.free_questions = (limits.sends() / 8).max(1) as u32;
        // The flag is a courtesy: no CM looks at it before it sends.
        let _ = driver.modify_capabilities(number, ADVERTISED, Capabilities::NONE);
        Ok(())
    }

    pub(super) fn detach(&mut self, port: u8, driver: &mut dyn Driver) -> Option<()> {
        self.state.share(port)?.agent.take()?;
        let _ = driver.modify_capabilities(port, Capabilities::NONE, ADVERTISED);
        for index in 0..self.slots.len() {
            let connection = self.slots.connection(index)?;
            let paths = [
                Some(&connection.path),
                connection.alternate.as_ref(),
                connection.proposal.as_ref(),
            ];
            let is_on_port = paths.into_iter().flatten().any(|path| path.port == port)
                || connection.reply_port == port;
            if is_on_port && connection.state != State::Listening {
                connection.become_idle();
                connection.let_go();
                connection.stop_waiting();
                connection.owes_reply = false;
                self.sync(index);
            }
        }
        Some(())
    }

    pub(super) fn poll(
        &mut self,
        now: Instant,
        port: &mut dyn MadService,
        driver: &mut dyn Driver,
        mut budget: usize,
    ) -> usize {
        self.state.now = self.state.now.max(now);
        let number = port.number();
        let Some(share) = self.state.share(number) else { return 0 };
        let Some(agent) = share.agent else { return 0 };
        share.attributes = port.attributes();

        // One thing at a time, each with its QP moved and its events told before the next.
        let mut work = 0usize;
        let is_behind = loop {
            if self.state.steps.first().is_none() {
                self.publish_events();
            }
            if !self.state.has_room_for_events() {
                break true;
            }
            if let Some(index) = self.state.steps.first() {
                if !self.run_steps(index, driver) {
                    break true;
                }
            } else if budget != 0 && self.take_device_event(driver).is_some() {
                budget = budget.wrapping_sub(1);
            } else if self.take_port_event(port, agent, driver).is_none() {
                match self.state.timers.expired(self.slots.0, self.state.now) {
                    Some(index) if budget != 0 => self.expire(index, driver),
                    _ => break budget == 0,
                };
                budget = budget.wrapping_sub(1);
            }
            work = work.wrapping_add(1);
        };
        while self.transmit_next(port, agent, driver).is_some() {
            work = work.wrapping_add(1);
        }
        if let Some(share) = self.state.share(number) {
            share.is_behind = is_behind;
        }
        work
    }

    #[inline(never)]
    fn take_port_event(
        &mut self,
        port: &mut dyn MadService,
        agent: AgentId,
        driver: &mut dyn Driver,
    ) -> Option<()> {
        match port.next_event(agent).as_ref()? {
            Event::Received(received) => match received.context() {
                Some(context) => _ = self.take_sa_answer(context, received.mad(), driver),
                None => {
                    let input = Input::new(port.number(), &port.attributes(), received);
                    if let Err(refusal) = self.receive(&input, driver) {
                        refuse(port, agent, &input, refusal);
                    }
                }
            },
            Event::SendDone(done) => {
                // Only a question to the SA has a context.
                let free = self.state.share(port.number())?.credit(done.context() != 0);
                *free = free.wrapping_add(1);
            }
            Event::Port(_) => self.check_all_paths(),
            _ => {}
        }
        Some(())
    }

    fn expire(&mut self, index: u32, driver: &mut dyn Driver) -> Option<()> {
        if let Some(kind) = self.slots.connection(index)?.expire(driver) {
            self.raise(index, kind, None);
        }
        self.sync(index)
    }

    /// Sends the port's next message; `None` if there is none, or it must wait.
    #[inline(never)]
    fn transmit_next(
        &mut self,
        port: &mut dyn MadService,
        agent: AgentId,
        driver: &mut dyn Driver,
    ) -> Option<()> {
        let (number, now) = (port.number(), self.state.now);
        let share = self.state.share(number)?;
        let index = share.next_sender()?;
        let slot = self.slots.at(index)?;
        let (connection, is_reply) = (&mut slot.connection, slot.place == Place::Replies(number));
        let is_question = !is_reply && connection.protection.is_asking();
        let (mad, options) = if is_reply {
            (&connection.reply, once_to(connection.reply_to))
        } else if !is_question {
            (&connection.request, once_to(connection.request_path().address()))
        } else if let Some(options) = connection.address_question(driver, number, &share.attributes)
        {
            (&connection.request, options)
        } else {
            connection.give_up_question(&share.attributes);
            return self.sync(index);
        };
        // Any other refusal is as a loss on the wire.
        match port.send(agent, mad, options) {
            Err(Error::TooManySends) => {
                share.blocked_until = now.plus_nanos(BLOCKED_NANOS);
                return None;
            }
            Ok(_) => *share.credit(is_question) = share.credit(is_question).wrapping_sub(1),
            Err(_) => {}
        }
        if is_reply {
            connection.owes_reply = false;
        } else if is_question {
            connection.progress = Progress::Sent;
        } else {
            (connection.progress, slot.charged_to) = (Progress::Sent, Some(number));
            share.open_requests = share.open_requests.wrapping_add(1);
        }
        if !is_reply || connection.state == State::RepSent {
            connection.wait_from(now, connection.wait);
        }
        self.sync(index)
    }
}

const ADVERTISED: Capabilities = Capabilities::CONNECTION_MANAGEMENT;

/// The CM runs its own timers, so that a retry can take another path and a waiting message holds
/// none of the port's places.
fn once_to(address: Address) -> SendOptions {
    SendOptions::to(address).tid(TidPolicy::Keep).retries(SEND_ERROR_RETRIES).retry_on_send_error()
}

#[inline(never)]
fn refuse(port: &mut dyn MadService, agent: AgentId, input: &Input<'_>, refusal: Refusal) {
    let mut answer = Mad::ZERO;
    refusal.write(input.mad, &mut answer);
    port.send_unsignaled(agent, &answer, input.source);
}

impl Connection {
    /// The path of the open request.
    pub(super) fn request_path(&self) -> &Path {
        // The peer may have migrated without a packet to tell us, so a DREQ tries both in turn.
        let is_second_turn = (self.max_retries ^ self.retries_left) & 1 != 0;
        let other = match self.state {
            State::DreqSent if is_second_turn => self.alternate.as_ref(),
            State::Established => self.protection_path(),
            _ => None,
        };
        other.unwrap_or(&self.path)
    }

    fn expire(&mut self, driver: &mut dyn Driver) -> Option<CmEventKind> {
        self.stop_waiting();
        match (self.state, self.lap) {
            (State::Timewait, _) => {
                self.become_idle();
                Some(CmEventKind::TimewaitEnded)
            }
            (State::Established, LapState::Idle) => self.advance_check(driver),
            _ if self.retries_left != 0 => {
                self.retries_left = self.retries_left.wrapping_sub(1);
                match self.state {
                    State::RepSent => self.owes_reply = true,
                    _ => self.progress = Progress::Queued,
                }
                None
            }
            (State::Established, _) => {
                self.close_lap();
                self.protection.is_in_doubt = true;
                Some(CmEventKind::AlternateTimedOut)
            }
            (State::DreqSent, _) => {
                self.enter_timewait();
                Some(CmEventKind::TimedOut)
            }
            _ => {
                self.become_idle();
                Some(CmEventKind::TimedOut)
            }
        }
    }
}
