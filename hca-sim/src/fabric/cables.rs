//! Carries packets between nodes.

use std::time::Duration;

use mad_core::Instant;

use super::Fabric;
use super::schedule::SimEvent;
use crate::device::chip::{ChipPort, Exit, Forwarding, Loss};
use crate::fault::{Fault, Site};
use crate::packet::Packet;
use crate::topology::PortId;

/// From the last bit leaving one port to the next node acting on it.
const HOP_LATENCY: Duration = Duration::from_nanos(150);
/// The bytes that may wait for a cable (policy). No credits hold a fast sender back from a slow link.
const MOST_QUEUED: u64 = 64 << 20;
const REORDER_LIMIT: Duration = Duration::from_millis(1);

/// How far ahead of the clock a packet may cross switches, with no event at each (policy).
const LOOKAHEAD: Duration = Duration::from_micros(20);

impl ChipPort {
    /// Queues a packet for the cable, and says where and when it comes off.
    #[inline(always)]
    fn transmit(&mut self, now: Instant, packet: &Packet) -> Option<(PortId, Instant)> {
        let peer = self.peer.filter(|_| self.has_link)?;
        // In plain nanoseconds, as each `Duration` would cost a division on every hop.
        let (now, rate) = (now.as_nanos(), u64::from(self.rate.megabits_per_second()));
        let start = self.busy_until.as_nanos().max(now);
        if start > now && (start - now).saturating_mul(rate) / 8000 > MOST_QUEUED {
            self.counters.stall(packet.lrh());
            return None;
        }
        let bits = packet.as_bytes().len() as u64 * 8;
        self.busy_until = Instant::from_nanos(start.saturating_add((bits * 1000).div_ceil(rate)));
        Some((peer, self.busy_until + HOP_LATENCY))
    }
}

impl Fabric {
    /// Has a packet cross a port's cable, and then as many switches as nothing else can happen at first.
    fn carry(&mut self, from: PortId, mut packet: Packet, delay: Duration) -> Option<()> {
        let port = self.nodes[from.node()].chip_mut().port_mut(from.number());
        let (mut at, mut time) = port.transmit(self.now, &packet)?;
        // The copies of a multicast leave at the clock's time.
        let is_plain = self.held.is_empty() && !packet.lrh().destination().is_multicast();
        let horizon = if is_plain && delay.is_zero() { self.now + LOOKAHEAD } else { self.now };
        if !delay.is_zero() {
            time += delay;
        }
        loop {
            let chip = self.nodes[at.node()].chip_mut();
            let may_pass = time <= horizon && chip.is_switch() && chip.faults.is_empty();
            let port = chip.port_mut(at.number());
            // It must not overtake one that waits in the schedule.
            if !may_pass || port.expects_until >= self.now {
                port.expects_until = port.expects_until.max(time);
                let link_epoch = port.link_epoch;
                self.schedule.add(time, SimEvent::Arrival { at, link_epoch, packet });
                return Some(());
            }
            match chip.accept(at.number(), &mut packet) {
                Some(Forwarding::Out(exit)) => {
                    (at, time) = chip.port_mut(exit).transmit(time, &packet)?;
                }
                Some(Forwarding::In) => {
                    chip.port_mut(at.number()).expects_until = time;
                    self.schedule.add(time, SimEvent::Delivery { at, packet });
                    return Some(());
                }
                other => {
                    self.lose(at, time, &packet, other.is_some());
                    return None;
                }
            }
        }
    }

    /// A packet has reached the end of a cable.
    #[inline]
    pub(super) fn arrive(&mut self, at: PortId, link_epoch: u32, mut packet: Packet) {
        let (node, physical_port) = (at.node(), at.number());
        let chip = self.nodes[node].chip_mut();
        if chip.port(physical_port).link_epoch != link_epoch {
            return;
        }
        match chip.accept(physical_port, &mut packet) {
            Some(Forwarding::In) => self.deliver(at, packet),
            Some(Forwarding::Out(exit)) => {
                self.depart(PortId::new(node, exit), Site::Transit, packet);
            }
            other => {
                self.lose(at, self.now, &packet, other.is_some());
                self.collect(node);
            }
        }
    }

    /// A packet goes no further than this port, except as the copies of a multicast.
    fn lose(&mut self, at: PortId, time: Instant, packet: &Packet, has_looped: bool) {
        if has_looped {
            self.report_loop(at, packet.lrh().destination());
        } else if self.nodes[at.node()].chip().has_pending_events() {
            // It has a trap to send.
            self.wake(at.node(), time);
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
                    self.schedule.add(self.now + HOP_LATENCY, SimEvent::Delivery { at, packet });
                }
            }
        }
        self.nodes[node].chip_mut().outbox = outbox;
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
        if self.held.is_empty() && self.nodes[from.node()].chip().faults.is_empty() {
            self.carry(from, packet, Duration::ZERO);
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
            Some(Fault::Drop) => return self.discard(from, &packet),
            Some(Fault::LinkDown) => return self.link_down(from),
            Some(Fault::Corrupt) => packet.corrupt(chip.port_mut(from.number()).random()),
            Some(Fault::Delay(extra)) => delay = extra,
            Some(Fault::Duplicate) => _ = self.carry(from, packet.duplicate(), delay),
            Some(Fault::Reorder) if !self.held.contains_key(&from) => {
                self.held.insert(from, packet);
                return self.schedule.add(self.now + REORDER_LIMIT, SimEvent::Release(from));
            }
            _ => {}
        }
        self.carry(from, packet, delay);
        self.release(from);
    }

    fn discard(&mut self, from: PortId, packet: &Packet) {
        self.packets_dropped += 1;
        let chip = self.nodes[from.node()].chip_mut();
        match &mut chip.raw {
            // The device's counters are its own, so the loss shows at the far end.
            Some(raw) => raw.far_errors.push((from.number(), Loss::Damaged)),
            None => return chip.port_mut(from.number()).counters.stall(packet.lrh()),
        }
        self.count_far_errors(from.node());
    }

    pub(super) fn release(&mut self, from: PortId) {
        if let Some(packet) = self.held.remove(&from) {
            self.carry(from, packet, Duration::ZERO);
        }
    }
}

#[cfg(test)]
mod tests {
    use mad_core::Route;
    use mad_core::driver::PortCounter;
    use mad_core::wire::{Bth, Lid};

    use super::*;
    use crate::topology::Topology;

    #[test]
    fn a_cable_discards_what_its_queue_cannot_hold() {
        let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
        let (port, lid) = (fabric.first_host(), Lid::new(1));
        let packet = Packet::assemble(lid, &Route::to(lid), Bth::default(), &[&[0; 4096]]);
        let fitting = (64 << 20) / packet.as_bytes().len() as u64;
        (0..fitting + 1000).for_each(|_| _ = fabric.carry(port, packet.clone(), Duration::ZERO));
        let discards = fabric.counter(port, PortCounter::TransmitDiscards);
        // Each packet's time on the wire is rounded up.
        assert!((999..1100).contains(&discards), "{discards}");
    }
}
