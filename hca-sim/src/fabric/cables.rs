//! Carries packets between nodes, and brings links up and down.

use std::time::Duration;

use mad_core::Instant;
use mad_core::driver::PortCounter;
use mad_core::wire::Mtu;

use super::Fabric;
use super::schedule::{Schedule, SimEvent};
use crate::device::chip::{Arrival, ChipPort, Exit, Forwarding, LinkChange};
use crate::fault::{Fault, Site};
use crate::packet::Packet;
use crate::topology::PortId;

/// From the last bit leaving one port to the next node acting on it.
const HOP_LATENCY: Duration = Duration::from_nanos(150);
/// The bytes that may wait for a cable (policy). No credits hold a fast sender back from a slow link.
const MOST_QUEUED: u64 = 64 << 20;
const REORDER_LIMIT: Duration = Duration::from_millis(1);
/// Time for the reply to the SMP that takes a link down to get across it.
const RETRAIN_GRACE: Duration = Duration::from_micros(10);
const TRAINING_TIME: Duration = Duration::from_millis(1);
/// A driver in another machine runs in real time, and Linux's is not ready for SMPs until a moment
/// after it has opened the port (policy).
const CARD_TRAINING_TIME: Duration = Duration::from_secs(1);

impl Schedule {
    /// Has a packet cross the port's cable, behind those that wait for it.
    #[inline(always)]
    fn carry(&mut self, now: Instant, port: &mut ChipPort, packet: Packet, delay: Duration) {
        let Some(at) = port.peer.filter(|_| port.has_link) else { return };
        // In plain nanoseconds, as each `Duration` would cost a division on every hop.
        let (now, rate) = (now.as_nanos(), u64::from(port.rate.megabits_per_second()));
        let start = port.busy_until.as_nanos().max(now);
        if start > now && (start - now).saturating_mul(rate) / 8000 > MOST_QUEUED {
            return port.count(PortCounter::TransmitDiscards, 1);
        }
        let bits = packet.as_bytes().len() as u64 * 8;
        port.busy_until = Instant::from_nanos(start.saturating_add((bits * 1000).div_ceil(rate)));
        // Both ends go down together, so their epochs agree.
        let (arrival, link_epoch) = (port.busy_until + HOP_LATENCY + delay, port.link_epoch);
        self.add(arrival, SimEvent::Arrival { at, link_epoch, packet });
    }
}

impl Fabric {
    /// A packet has reached the end of a cable.
    #[inline]
    pub(super) fn arrive(&mut self, at: PortId, link_epoch: u32, mut packet: Packet) {
        let (node, physical_port) = (at.node(), at.number());
        let chip = self.nodes[node].chip_mut();
        if chip.port(physical_port).link_epoch != link_epoch {
            return;
        }
        match chip.accept(physical_port, &mut packet) {
            Some(Forwarding::In(end_port)) => {
                self.deliver(node, Arrival { end_port, physical_port, packet });
            }
            Some(Forwarding::Out(exit)) => {
                self.depart(PortId::new(node, exit), Site::Transit, packet);
            }
            None => self.collect(node),
        }
    }

    /// Takes away what a node's chip has put out.
    pub(super) fn collect(&mut self, node: usize) {
        let chip = self.nodes[node].chip_mut();
        if !chip.link_changes.is_empty() {
            self.plan_link_changes(node);
        } else if chip.outbox.is_empty() {
            return;
        }
        let mut outbox = std::mem::take(&mut self.nodes[node].chip_mut().outbox);
        for (exit, mut packet) in outbox.drain(..) {
            match exit {
                Exit::Own(port) => {
                    self.observe(PortId::new(node, port), &mut packet);
                    self.depart(PortId::new(node, port), Site::Departure, packet);
                }
                Exit::Transit(port) => self.depart(PortId::new(node, port), Site::Transit, packet),
                Exit::Loopback(port) | Exit::LoopbackCopy(port) => {
                    let at = PortId::new(node, port);
                    if exit == Exit::Loopback(port) {
                        self.observe(at, &mut packet);
                    }
                    self.schedule.add(self.now + HOP_LATENCY, SimEvent::Loopback { at, packet });
                }
            }
        }
        self.nodes[node].chip_mut().outbox = outbox;
    }

    #[cold]
    fn plan_link_changes(&mut self, node: usize) {
        for (port, change) in std::mem::take(&mut self.nodes[node].chip_mut().link_changes) {
            let is_card_training = self.nodes[node].card().is_some_and(|card| {
                card.chip().port(port).can_train() && !card.chip().port(port).has_link
            });
            let delay = if is_card_training { CARD_TRAINING_TIME } else { RETRAIN_GRACE };
            self.schedule.add(self.now + delay, SimEvent::Link(PortId::new(node, port), change));
        }
    }

    fn observe(&mut self, source: PortId, packet: &mut Packet) {
        self.packets_sent += 1;
        if self.capture.is_some() || !self.observers.is_empty() {
            packet.seal();
            self.capture.iter_mut().for_each(|capture| capture.record(self.now, packet));
            self.observers.iter_mut().for_each(|observer| observer(self.now, source, packet));
        }
    }

    #[inline(always)]
    fn depart(&mut self, from: PortId, site: Site, packet: Packet) {
        let chip = self.nodes[from.node()].chip_mut();
        if self.held.is_empty() && chip.faults.is_empty() {
            self.schedule.carry(self.now, chip.port_mut(from.number()), packet, Duration::ZERO);
        } else {
            self.depart_among_faults(from, site, packet);
        }
    }

    #[cold]
    fn depart_among_faults(&mut self, from: PortId, site: Site, mut packet: Packet) {
        let chip = self.nodes[from.node()].chip_mut();
        let fault = chip.strike(from.number(), site, Some(&mut packet));
        let mut delay = Duration::ZERO;
        match fault {
            Some(Fault::Drop) => return self.packets_dropped += 1,
            Some(Fault::LinkDown) => return self.link_down(from),
            Some(Fault::Corrupt) => packet.corrupt(chip.port_mut(from.number()).random()),
            Some(Fault::Delay(extra)) => delay = extra,
            Some(Fault::Duplicate) => self.put_on_cable(from, packet.clone(), delay),
            Some(Fault::Reorder) if !self.held.contains_key(&from) => {
                self.held.insert(from, packet);
                return self.schedule.add(self.now + REORDER_LIMIT, SimEvent::Release(from));
            }
            _ => {}
        }
        self.put_on_cable(from, packet, delay);
        self.release(from);
    }

    pub(super) fn release(&mut self, from: PortId) {
        if let Some(packet) = self.held.remove(&from) {
            self.put_on_cable(from, packet, Duration::ZERO);
        }
    }

    fn put_on_cable(&mut self, from: PortId, packet: Packet, delay: Duration) {
        let port = self.nodes[from.node()].chip_mut().port_mut(from.number());
        self.schedule.carry(self.now, port, packet, delay);
    }

    /// Sets a port's largest MTU, and has both ends of its link use the best that they share.
    pub(super) fn limit_mtu(&mut self, near: PortId, mtu: Mtu) {
        let port = self.nodes[near.node()].chip_mut().port_mut(near.number());
        port.info.set_mtu_capability(mtu);
        let far = port.peer.unwrap_or(near);
        let shared = mtu.min(self.port_info(far).mtu_capability());
        for end in [near, far] {
            self.nodes[end.node()].chip_mut().port_mut(end.number()).info.set_neighbor_mtu(shared);
        }
    }

    /// Makes a link as its two ends and its cable now call for.
    pub(super) fn change_link(&mut self, near: PortId, change: LinkChange) {
        let port = |id: PortId| self.nodes[id.node()].chip().port(id.number());
        let Some(far) = port(near).peer else { return };
        let (is_up, rate) = (port(near).has_link, port(near).negotiate(port(far)));
        // A link that is up keeps its rate, whatever has been enabled since.
        let can_be_up =
            port(near).can_train() && port(far).can_train() && (is_up || rate.is_some());
        let is_retraining = change == LinkChange::Retrain && is_up;
        if is_retraining {
            self.schedule.add(self.now + TRAINING_TIME, SimEvent::Link(near, LinkChange::Update));
        }
        let will_be_up = can_be_up && !is_retraining;
        if will_be_up != is_up {
            for end in [near, far] {
                let chip = self.nodes[end.node()].chip_mut();
                if let Some(rate) = rate.filter(|_| will_be_up) {
                    chip.port_mut(end.number()).train_to(rate);
                }
                chip.set_link(end.number(), will_be_up);
                self.wake(end.node(), self.now);
            }
        }
    }

    #[track_caller]
    fn set_plugged(&mut self, port: PortId, is_plugged: bool) {
        let Some(peer) = self.chip_with(port).port(port.number()).peer else {
            panic!("{} has no cable", self.name(port));
        };
        for end in [port, peer] {
            self.nodes[end.node()].chip_mut().port_mut(end.number()).is_plugged = is_plugged;
        }
        self.change_link(port, LinkChange::Update);
    }

    /// Pulls the port's cable. Both ends go Down, and the packets on it are lost.
    ///
    /// # Panics
    ///
    /// If the topology gives the port no cable.
    #[track_caller]
    pub fn link_down(&mut self, port: PortId) {
        self.set_plugged(port, false);
    }

    /// Puts the port's cable back. Both ends go to Initialize, for a subnet manager to activate.
    ///
    /// # Panics
    ///
    /// If the topology gives the port no cable.
    #[track_caller]
    pub fn link_up(&mut self, port: PortId) {
        self.set_plugged(port, true);
    }
}

#[cfg(test)]
mod tests {
    use mad_core::Route;
    use mad_core::wire::{Bth, Lid};

    use super::*;
    use crate::topology::Topology;

    #[test]
    fn a_cable_discards_what_its_queue_cannot_hold() {
        let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
        let (port, lid) = (fabric.first_host(), Lid::new(1));
        let packet = Packet::assemble(lid, &Route::to(lid), Bth::default(), &[&[0; 4096]]);
        let fitting = (64 << 20) / packet.as_bytes().len() as u64;
        (0..fitting + 1000).for_each(|_| fabric.put_on_cable(port, packet.clone(), Duration::ZERO));
        let counters = fabric.chip_with(port).port(port.number()).counters;
        let discards = counters[PortCounter::TransmitDiscards as usize];
        // Each packet's time on the wire is rounded up.
        assert!((999..1100).contains(&discards), "{discards}");
    }
}
