//! The card, the stack on its ports, and the services.

use core::fmt;
use core::time::Duration;

use embed_services::{Ping, write_port_counters};
use hca_mthca::{Mthca, Platform};
use mad_core::cm::{Cm, CmSlot};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::verbs::Verbs;
use mad_core::wire::PortState;
use mad_core::{Error, Instant, PortConfig, Stack, StackPort};

use crate::board::say;
use crate::caller::Caller;
use crate::config::{Arena, CM_SLOTS, DEPTHS, LIMITS, NodeStack, PORTS, PROFILE, Ports, SA_SLOTS};

/// The most of each kind of work in one poll.
const BUDGET: usize = 16;
/// How often the card's health is checked. A card that is polled gives no other sign of an error.
const CHECK_PERIOD: Duration = Duration::from_millis(100);

pub struct Node<P: Platform> {
    card: Mthca<P, Arena>,
    stack: NodeStack,
    /// For each open port, with the state that was last reported.
    pings: [Option<(Ping, PortState)>; PORTS],
    caller: Option<Caller>,
    next_check: Instant,
}

impl<P: Platform> Node<P> {
    /// `memory` has [`MEMORY_LEN`](crate::config::MEMORY_LEN) bytes.
    pub fn start(
        platform: P,
        memory: Arena,
        caller: Option<Caller>,
        now: impl Fn() -> Instant,
    ) -> Result<Self, Error> {
        let (tables, arenas) = memory.split_at_mut(PROFILE.arena_len());
        // SAFETY: a slice keeps its bytes.
        let card = unsafe { Mthca::start(platform, PROFILE, tables) }.map_err(|e| e.error())?;
        say(format_args!("card {} is up", card.node_guid()));

        // The board has no random numbers, but no two boots take the same nanoseconds.
        let seed = now().as_nanos();
        let (first, second) = arenas.split_at_mut(LIMITS.arena_len());
        let ports = [(1, first), (2, second)].map(|(number, arena)| {
            StackPort::new(
                PortConfig::new(number, LIMITS).with_depths(DEPTHS).with_seed(seed),
                arena,
            )
        });
        let stack = Stack::new(Ports(ports, PORTS.min(card.limits().port_count().into())))
            .with_sa(SaClient::new([SaSlot::EMPTY; SA_SLOTS]))
            .with_cm(Cm::new([CmSlot::EMPTY; CM_SLOTS], seed));
        let mut node = Self { card, stack, pings: Default::default(), caller, next_check: now() };
        node.open(now())?;
        Ok(node)
    }

    fn open(&mut self, now: Instant) -> Result<(), Error> {
        self.stack.open(now, &mut self.card)?;
        for (number, place) in (1..).zip(&mut self.pings) {
            let Some(port) = self.stack.port(number) else { break };
            *place = Some((Ping::attach(port, "bare-metal")?, PortState::DOWN));
        }
        Ok(())
    }

    fn close(&mut self, now: Instant) {
        if let Some(caller) = &mut self.caller {
            caller.hang_up(&mut self.stack, &mut self.card);
        }
        // The CM hands its DREQ to the port in one poll, and the port posts it in the next.
        for _ in 0..3 {
            self.stack.poll(now, &mut self.card, BUDGET);
        }
        self.stack.close(&mut self.card, |_, _, _| {});
        self.pings = Default::default();
    }

    /// Mends what the ports cannot. Whatever fails here is tried again at the next check.
    fn check(&mut self, now: Instant) -> Result<(), Error> {
        if let Err(fault) = self.card.check_health() {
            say(format_args!("restarting the card: {fault}"));
            self.close(now);
            self.card.restart()?;
        }
        if self.pings[0].is_none() {
            self.open(now).inspect_err(|_| self.close(now))?;
        }
        for number in 1..=PORTS as u8 {
            if let Some(port) = self.stack.port(number) {
                port.rebuild();
            }
        }
        Ok(())
    }

    /// Does what there is to do, and says whether to poll again at once.
    pub fn poll(&mut self, now: Instant) -> bool {
        if now >= self.next_check {
            self.check(now).unwrap_or_else(say);
            self.next_check = now + CHECK_PERIOD;
        }
        let work = self.stack.poll(now, &mut self.card, BUDGET);
        for (number, (ping, reported)) in (1..).zip(self.pings.iter_mut().flatten()) {
            let Some(port) = self.stack.port(number) else { break };
            ping.poll(port);
            let (state, lid) = (port.attributes().state(), port.attributes().lid());
            if core::mem::replace(reported, state) != state {
                say(format_args!("port {number} is {state}, with LID {lid}"));
            }
        }
        if let Some(caller) = &mut self.caller {
            caller.poll(now, &mut self.stack, &mut self.card);
        }
        work != 0 || self.stack.next_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn platform(&self) -> &P {
        self.card.platform()
    }

    pub fn write_counters(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        writeln!(out, "card.ecc_errors {}", self.card.ecc_errors())?;
        writeln!(out, "card.ignored_events {}", self.card.ignored_events())?;
        self.stack.ports().try_for_each(|port| write_port_counters(out, port))?;
        writeln!(out, "echo.messages {}", self.caller.as_ref().map_or(0, Caller::echoed))
    }

    /// Tells the peer, and stops the card. It does no DMA after this.
    pub fn stop(mut self, now: Instant) -> Result<P, Error> {
        self.close(now);
        let (platform, _, result) = self.card.shutdown();
        Ok(result.map(|()| platform)?)
    }
}
