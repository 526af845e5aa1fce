//! Moves virtual time forward.

use std::time::Duration;

use mad_core::{AgentId, Event, Instant};

use super::Fabric;
use super::schedule::SimEvent;
use crate::device::chip::Arrival;
use crate::topology::PortId;

impl Fabric {
    /// The virtual time. It starts at zero, and moves only in calls that say so.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The time before which nothing will happen; `None` if nothing ever will without a call.
    /// A caller that follows a real clock can sleep until then.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        match self.touched.is_empty() {
            true => self.schedule.next_time().map(|time| time.max(self.now)),
            false => Some(self.now),
        }
    }

    /// A count that changes whenever passing time gives work to the MAD layer of this port's node.
    /// While it stands still the node's agents get no new MADs and no sends end, so a caller with
    /// many agents need not ask each.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    #[track_caller]
    pub fn activity(&self, port: PortId) -> u64 {
        self.chip_with(port);
        self.nodes[port.node()].running().map_or(0, |running| running.activity)
    }

    /// Lets this much time pass. Idle time costs nothing.
    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Lets time pass until `is_done` says so, and returns whether that was within `limit`. It is
    /// asked first, and then after each thing that happens.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = self.now + limit;
        loop {
            if is_done(self) {
                return true;
            }
            // What the caller did to a node happens now. It is settled here rather than through
            // the schedule, so that a condition that only looks at a port lets time move on.
            if !self.touched.is_empty() {
                while let Some(node) = self.touched.pop_first() {
                    self.settle(node);
                }
                if is_done(self) {
                    return true;
                }
            }
            let Some((time, event)) = self.schedule.take(end) else {
                self.now = self.now.max(end);
                return false;
            };
            self.now = self.now.max(time);
            self.handle(event);
        }
    }

    /// Lets time pass until the agent has an event, and takes it; `None` if `limit` passes first.
    ///
    /// # Panics
    ///
    /// As [`Fabric::port`].
    #[track_caller]
    pub fn next_event(&mut self, port: PortId, agent: AgentId, limit: Duration) -> Option<Event> {
        let mut event = self.port(port).next_event(agent);
        self.run_until(limit, |fabric| {
            event = event.take().or_else(|| fabric.open_port(port).next_event(agent));
            event.is_some()
        });
        event
    }

    fn handle(&mut self, event: SimEvent) {
        match event {
            SimEvent::Arrival { at, link_epoch, packet } => self.arrive(at, link_epoch, packet),
            SimEvent::Loopback { at, packet } => {
                self.deliver(
                    at.node(),
                    Arrival { end_port: at.number(), physical_port: at.number(), packet },
                );
            }
            SimEvent::Release(port) => self.release(port),
            SimEvent::Link(port, change) => self.change_link(port, change),
            SimEvent::Wake(node) => {
                if self.nodes[node].wake_at.take_if(|at| *at <= self.now).is_some() {
                    self.settle(node);
                }
            }
        }
    }

    pub(super) fn deliver(&mut self, node: usize, arrival: Arrival) {
        self.nodes[node].receive(self.now, self.seed, arrival);
        self.settle(node);
    }

    fn settle(&mut self, node: usize) {
        if let Some(deadline) = self.nodes[node].settle(self.now, self.seed) {
            self.wake(node, deadline);
        }
        self.collect(node);
    }

    /// Has the node visited at `at`, unless it will be sooner.
    pub(super) fn wake(&mut self, node: usize, at: Instant) {
        if self.nodes[node].wake_at.is_none_or(|planned| at < planned) {
            self.nodes[node].wake_at = Some(at);
            self.schedule.add(at, SimEvent::Wake(node));
        }
    }
}
