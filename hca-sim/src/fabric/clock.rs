//! Moves virtual time forward.

use std::cmp::Reverse;
use std::time::Duration;

use mad_core::{AgentId, Event, Instant};

use super::Fabric;
use super::schedule::SimEvent;
use crate::packet::Packet;
use crate::topology::PortId;

const DAY: Duration = Duration::from_secs(86_400);
/// A limit this long is no limit. The clock's 64 bits of nanoseconds hold 584 years.
const CENTURY: Duration = DAY.saturating_mul(36_525);
const LIFETIME: Duration = CENTURY.saturating_mul(5);
/// Longer than the slowest exchange of the protocols: a CM message's 16 tries of 2.4 hours each.
const SETTLING_TIME: Duration = DAY.saturating_mul(2);
/// So many events after that are taken for periodic timers, which would never end (policy).
const MAX_LATE_EVENTS: u32 = 100_000;
/// How long a node's poll waits for the end of a burst of packets, as under interrupt moderation (policy).
const MODERATION: Duration = Duration::from_micros(20);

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

    /// The nodes that have had work, a packet or a timer, or have lost their device, since the last call.
    // Not API, like `activity`.
    #[doc(hidden)]
    pub fn take_active_nodes(&mut self) -> smallvec::SmallVec<[usize; 8]> {
        self.active.iter().for_each(|&node| self.nodes[node].is_active = false);
        self.active.drain(..).collect()
    }

    /// A count that changes when a node loses its device, and with it all agents and verbs objects.
    // Not API, like `activity`.
    #[doc(hidden)]
    pub fn generation(&self, node: usize) -> u32 {
        self.nodes[node].generation
    }

    pub(super) fn note_activity(&mut self, node: usize) {
        if !std::mem::replace(&mut self.nodes[node].is_active, true) {
            self.active.push(node);
        }
    }

    /// Has the node run before time next moves.
    #[inline]
    pub(super) fn note_touch(&mut self, node: usize) {
        if !std::mem::replace(&mut self.nodes[node].is_touched, true) {
            self.touched.push(node);
        }
    }

    /// Lets this much time pass. Idle time costs nothing. A century or more is
    /// [no limit](Self::run_until).
    #[track_caller]
    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, |_| false);
    }

    /// Lets time pass until `is_done` says so, and returns whether that was within `limit`. It is
    /// asked first, and then after each thing that happens.
    ///
    /// A limit of a century or more, such as [`Duration::MAX`], is no limit, here and in every call
    /// that waits. Such a wait gives up when nothing is left to happen, and the clock stays at the
    /// last event. If periodic timers keep the fabric busy, it gives up after two days and 100,000
    /// more events.
    ///
    /// # Panics
    ///
    /// If the wait could take the clock past 500 years.
    #[track_caller]
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let is_unlimited = limit >= CENTURY;
        let (end, late) = (self.now + limit.min(CENTURY), self.now + SETTLING_TIME);
        assert!(end <= Instant::ZERO + LIFETIME, "virtual time ends after 500 years");
        let mut late_events = 0;
        loop {
            if is_done(self) {
                return true;
            }
            // What the caller did to a node happens now. It is settled here rather than through
            // the schedule, so that a condition that only looks at a port lets time move on.
            if !self.touched.is_empty() {
                self.touched.sort_unstable_by_key(|&node| Reverse(node));
                while let Some(node) = self.touched.pop() {
                    self.nodes[node].is_touched = false;
                    let activity = |it: &Self| it.nodes[node].running().map(|it| it.activity);
                    let before = activity(self);
                    self.settle(node);
                    if activity(self) != before {
                        self.note_activity(node);
                    }
                }
                if is_done(self) {
                    return true;
                }
            }
            late_events += u32::from(is_unlimited && self.now > late);
            if late_events > MAX_LATE_EVENTS {
                return false;
            }
            let Some((time, event)) = self.schedule.take(end) else {
                if !is_unlimited {
                    self.now = self.now.max(end);
                }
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
            SimEvent::Delivery { at, packet } => self.deliver(at, packet),
            SimEvent::Release(port) => self.release(port),
            SimEvent::Link(port, change) => self.change_link(port, change),
            SimEvent::Flap(port) => self.continue_flap(port),
            SimEvent::Traffic(port) => self.continue_traffic(port),
            SimEvent::Wake(node) => {
                self.nodes[node].wakes.pop();
                self.note_activity(node);
                self.settle(node);
            }
        }
    }

    pub(super) fn deliver(&mut self, at: PortId, mut packet: Packet) {
        let node = &self.nodes[at.node()];
        if node.is_off || !node.chip().faults.is_empty() && self.is_ignored(at, &mut packet) {
            return;
        }
        if !self.loads.is_empty() {
            self.count_traffic_for(at.node(), &packet);
        }
        self.note_activity(at.node());
        let (now, node) = (self.now, &mut self.nodes[at.node()]);
        let burst_end = node.chip().port(at.number()).expects_until;
        let is_in_burst = burst_end > now || node.wakes.last() == Some(&now);
        if node.receive(now, self.seed, at.number(), packet, is_in_burst) {
            return self.settle(at.node());
        }
        self.wake(at.node(), burst_end.clamp(now, now + MODERATION));
        self.collect(at.node());
    }

    fn settle(&mut self, node: usize) {
        if let Some(deadline) = self.nodes[node].settle(self.now, self.seed) {
            self.wake(node, deadline);
        }
        if self.nodes[node].custom.is_some() {
            self.count_far_errors(node);
        }
        self.collect(node);
    }

    /// Has the node visited at `at`, unless it will be sooner.
    pub(super) fn wake(&mut self, node: usize, at: Instant) {
        if self.nodes[node].wakes.last().is_none_or(|&planned| at < planned) {
            self.nodes[node].wakes.push(at);
            self.schedule.add(at, SimEvent::Wake(node));
        }
    }
}
