//! Calls the peer again and again: resolves a path, connects, sends data and disconnects.

use core::time::Duration;

use embed_services::{EchoClient, Report, describe_path};
use mad_core::Instant;
use mad_core::driver::Driver;
use mad_core::sa::{Query, SaEventKind};
use mad_core::wire::{Gid, Guid, PortState};

use crate::board::say;
use crate::config::NodeStack;

const PAUSE: Duration = Duration::from_millis(500);

pub struct Caller {
    peer: Guid,
    messages: u64,
    step: Step,
    /// In the calls that have ended.
    echoed: u64,
}

enum Step {
    Waiting(Instant),
    Resolving,
    Talking(EchoClient),
}

impl Caller {
    /// `peer` is a port's GUID.
    pub fn new(peer: Guid, messages: u64) -> Self {
        Self { peer, messages, step: Step::Waiting(Instant::ZERO), echoed: 0 }
    }

    pub fn echoed(&self) -> u64 {
        match &self.step {
            Step::Talking(client) => self.echoed + client.echoed(),
            _ => self.echoed,
        }
    }

    pub fn poll(&mut self, now: Instant, stack: &mut NodeStack, driver: &mut dyn Driver) {
        let next = match &mut self.step {
            Step::Waiting(until) if now < *until => return,
            Step::Waiting(_) => self.ask_for_path(stack, driver),
            Step::Resolving => self.connect(stack, driver),
            Step::Talking(client) => match client.poll(now, stack.cm(), driver) {
                None => return,
                Some(Report::Connected) => return say("connected"),
                Some(Report::Done) => {
                    return say(format_args!("echoed {} messages", client.echoed()));
                }
                Some(Report::Failed(failure)) => {
                    return say(format_args!(
                        "failed after {} messages: {failure}",
                        client.echoed()
                    ));
                }
                Some(Report::Closed) => {
                    self.echoed += client.echoed();
                    None
                }
            },
        };
        self.step = next.unwrap_or(Step::Waiting(now + PAUSE));
    }

    /// From the first port that is Active, to the peer in the same subnet.
    fn ask_for_path(&self, stack: &mut NodeStack, driver: &mut dyn Driver) -> Option<Step> {
        let port = stack.ports().find(|port| port.attributes().state() == PortState::ACTIVE)?;
        let port = port.number();
        let prefix = driver.gid(port, 0).map_err(say).ok()??.prefix();
        let query = Query::path_to_gid(Gid::new(prefix, self.peer)).retry_on_send_error();
        stack.sa().get(port, &query).map_err(say).ok()?;
        Some(Step::Resolving)
    }

    fn connect(&self, stack: &mut NodeStack, driver: &mut dyn Driver) -> Option<Step> {
        let Some(answer) = stack.sa().next_event() else { return Some(Step::Resolving) };
        if let SaEventKind::Failed(failure) = answer.kind() {
            say(format_args!("no path to {}: {failure}", self.peer));
        }
        let path = answer.record()?;
        say(format_args!("path {}", describe_path(&path)));
        let client = EchoClient::connect(stack.cm(), driver, &path, self.messages);
        client.map(Step::Talking).map_err(say).ok()
    }

    /// Ends a connection, before the stack is closed. A query ends with the stack.
    pub fn hang_up(&mut self, stack: &mut NodeStack, driver: &mut dyn Driver) {
        self.echoed = self.echoed();
        match core::mem::replace(&mut self.step, Step::Waiting(Instant::ZERO)) {
            Step::Talking(client) => client.close(stack.cm(), driver),
            other => self.step = other,
        }
    }
}
