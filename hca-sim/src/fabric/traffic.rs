//! Background traffic, which has no packets: it is added to the counters when they are needed.

use std::time::Duration;

use mad_core::Instant;
use mad_core::wire::{AttributeId, Class, Method, PortState};

use super::Fabric;
use super::schedule::SimEvent;
use crate::device::chip::{Direction, Flow, Loss, Volume};
use crate::fault::{Fault, Site};
use crate::packet::Packet;
use crate::topology::PortId;

/// An RC send of 4,096 bytes, from its LRH through its ICRC.
const PACKET_WORDS: u64 = 1030;
/// How often the traffic of a link with errors is counted, so that its traps are sent (policy).
const TRAP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Load {
    bits_per_second: u64,
    counted_until: Instant,
    /// The part of a packet that has been sent since the last whole one.
    begun: f64,
    is_scheduled: bool,
}

impl Fabric {
    /// Has the counters at both ends of the port's cable rise as if it sent so many bits a second,
    /// or as many as its link carries, while the link is Active. 0 ends it.
    ///
    /// There are no packets, so it costs no time and delays nothing. Faults with a rate that lose
    /// packets on that link count their share of it.
    ///
    /// # Panics
    ///
    /// If the port has no cable.
    #[track_caller]
    pub fn set_traffic(&mut self, port: PortId, bits_per_second: u64) {
        self.cable(port);
        self.count_traffic(port);
        self.loads.remove(&port);
        if bits_per_second != 0 {
            let load =
                Load { bits_per_second, counted_until: self.now, begun: 0.0, is_scheduled: false };
            self.loads.insert(port, load);
            self.count_traffic(port);
        }
    }

    /// Counts a node's traffic before a MAD reads its counters or changes a port's state.
    #[cold]
    pub(super) fn count_traffic_for(&mut self, node: usize, packet: &Packet) {
        let Some(mad) = packet.mad() else { return };
        let sets_port = (mad.method(), mad.attribute_id()) == (Method::SET, AttributeId::PORT_INFO);
        if sets_port || mad.class() == Class::PERFORMANCE {
            self.external_ports(node).for_each(|port| self.count_traffic_at(port));
        }
    }

    pub(super) fn count_all_traffic(&mut self) {
        Vec::from_iter(self.loads.keys().copied())
            .into_iter()
            .for_each(|it| self.count_traffic(it));
    }

    /// In both directions.
    pub(super) fn count_traffic_at(&mut self, port: PortId) {
        if !self.loads.is_empty() {
            let ends = [Some(port), self.chip_port(port).peer];
            ends.into_iter().flatten().for_each(|end| self.count_traffic(end));
        }
    }

    pub(super) fn continue_traffic(&mut self, from: PortId) {
        self.loads.entry(from).and_modify(|load| load.is_scheduled = false);
        self.count_traffic(from);
    }

    fn count_traffic(&mut self, from: PortId) {
        let (port, now) = (self.chip_port(from), self.now);
        let is_active = |end| self.port_info(end).state() == PortState::ACTIVE;
        let to = port.peer.filter(|&to| is_active(from) && is_active(to));
        let capacity = to.map_or(0, |_| u64::from(port.rate.megabits_per_second()) * 1_000_000);
        let far = port.peer.unwrap_or(from);
        let (errors, drops) =
            (self.rates_at(far, Site::Arrival), self.rates_at(from, Site::Departure));
        let Some(load) = self.loads.get_mut(&from) else { return };

        let seconds = now.since(std::mem::replace(&mut load.counted_until, now)).as_secs_f64();
        let bits = load.bits_per_second.min(capacity) as f64 * seconds;
        let packets = load.begun + bits / (32 * PACKET_WORDS) as f64;
        load.begun = packets.fract();
        if !errors.is_empty() && !std::mem::replace(&mut load.is_scheduled, true) {
            self.schedule.add(now + TRAP_INTERVAL, SimEvent::Traffic(from));
        }

        let mut packets = packets as u64;
        let volume = |packets: u64| Volume { packets, words: packets.saturating_mul(PACKET_WORDS) };
        for (_, rate) in drops.into_iter().filter(|&(fault, _)| fault == Fault::Drop) {
            if let lost @ 1.. = self.take_share(from, &mut packets, rate) {
                self.chip_port_mut(from).counters.lose(Loss::Stalled, lost);
            }
        }
        self.chip_port_mut(from).counters.add_traffic(
            Direction::Transmit,
            Flow::DATA,
            volume(packets),
        );
        let losses: Vec<_> = errors
            .into_iter()
            .map(|(fault, rate)| (Loss::by(fault, 0), self.take_share(far, &mut packets, rate)))
            .collect();
        self.chip_port_mut(far).counters.add_traffic(
            Direction::Receive,
            Flow::DATA,
            volume(packets),
        );
        for (loss, lost) in losses.into_iter().filter(|&(_, lost)| lost != 0) {
            self.nodes[far.node()].chip_mut().lose_arrivals(far.number(), loss, lost);
            self.wake(far.node(), now);
        }
    }

    fn rates_at(&self, port: PortId, site: Site) -> Vec<(Fault, f64)> {
        let waiting = self.nodes[port.node()].chip().faults.waiting();
        let here = waiting.filter(|(at, fault, _)| {
            at.is_none_or(|at| at == port.number()) && fault.site() == site
        });
        here.filter_map(|(_, fault, rate)| Some((fault, rate?))).collect()
    }

    /// Takes a fraction from the packets. It rounds at random, so that rare errors are not lost.
    fn take_share(&mut self, port: PortId, packets: &mut u64, rate: f64) -> u64 {
        let chance = (self.chip_port_mut(port).random() >> 11) as f64 / (1u64 << 53) as f64;
        let share = ((*packets as f64 * rate + chance) as u64).min(*packets);
        *packets -= share;
        share
    }
}
