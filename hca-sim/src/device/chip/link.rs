//! The link layer of one node: what its ports send, accept and count.

use mad_core::driver::{Management, PortCounter, PortEvent};
use mad_core::wire::{Lid, Lrh, Notice, PhysicalState, PortState};

use super::{Chip, ChipPort};
use crate::packet::Packet;

const TRANSMITTED: [PortCounter; 4] = [
    PortCounter::TransmitData,
    PortCounter::TransmitPackets,
    PortCounter::UnicastTransmitPackets,
    PortCounter::MulticastTransmitPackets,
];
const RECEIVED: [PortCounter; 4] = [
    PortCounter::ReceiveData,
    PortCounter::ReceivePackets,
    PortCounter::UnicastReceivePackets,
    PortCounter::MulticastReceivePackets,
];

/// Where a packet in the outbox goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    /// Out of this port; the node made it.
    Own(u8),
    /// Out of this port; the switch is passing it on.
    Transit(u8),
    /// Back into the end port that sent it.
    Loopback(u8),
    /// Back into this end port, as a copy of a packet that has also left by another exit.
    LoopbackCopy(u8),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkChange {
    /// Take the link down, and let it come up again if it can.
    Retrain,
    /// Bring the link up or down, if its cable and its two ends do not match its state.
    Update,
}

/// Where a packet that has come off a cable goes.
#[derive(Clone, Copy)]
pub(crate) enum Forwarding {
    /// To the queue pairs of this end port.
    In(u8),
    /// Out of this port of a switch.
    Out(u8),
}

/// A packet for this node's own queue pairs.
pub(crate) struct Arrival {
    /// The port whose queue pairs get it.
    pub(crate) end_port: u8,
    /// The port by which it came.
    pub(crate) physical_port: u8,
    pub(crate) packet: Packet,
}

impl ChipPort {
    pub(crate) fn owns(&self, lid: Lid) -> bool {
        lid.is_unicast() && (lid.get() ^ self.info.lid().get()) >> self.info.lmc() == 0
    }

    fn path_mask(&self) -> u16 {
        (1 << self.info.lmc()) - 1
    }

    /// The port's base LID with these path bits, as far as its LMC allows.
    pub(crate) fn source_lid(&self, path_bits: u8) -> Lid {
        Lid::new(self.info.lid().get() | u16::from(path_bits) & self.path_mask())
    }

    pub(crate) fn path_bits(&self, destination: Lid) -> u8 {
        (destination.get() & self.path_mask()) as u8
    }

    /// Whether this end is plugged in, powered and not disabled.
    pub(crate) fn can_train(&self) -> bool {
        self.is_plugged && self.is_powered && self.info.physical_state() != PhysicalState::DISABLED
    }

    fn count_packet(&mut self, lrh: Lrh, [data, all, unicast, multicast]: [PortCounter; 4]) {
        self.count(data, lrh.packet_words().into());
        self.count(all, 1);
        self.count(if lrh.destination().is_multicast() { multicast } else { unicast }, 1);
    }
}

impl Chip {
    /// Sends a packet from an end port's queue pair. Only a switch has a use for `exit_port`.
    pub(crate) fn send(&mut self, end_port: u8, packet: Packet, exit_port: Option<u8>) {
        let destination = packet.lrh().destination();
        let port = self.port(end_port);
        if !packet.is_management() && port.info.state() != PortState::ACTIVE {
            return self.port_mut(end_port).count(PortCounter::TransmitDiscards, 1);
        }
        if port.owns(destination) {
            return self.outbox.push((Exit::Loopback(end_port), packet));
        }
        if self.is_switch() {
            if let Some(exit) = exit_port.or_else(|| self.route(0, &packet)) {
                self.transmit(0, exit, packet);
            }
            return;
        }
        if destination.is_multicast() {
            self.outbox.push((Exit::LoopbackCopy(end_port), packet.clone()));
        }
        self.transmit(0, end_port, packet);
    }

    /// Puts a packet in the outbox, if it may leave. `input` is 0 for the node's own.
    pub(super) fn transmit(&mut self, input: u8, number: u8, mut packet: Packet) {
        if self.admit_outbound(input, number, &mut packet) {
            let exit = if input == 0 { Exit::Own(number) } else { Exit::Transit(number) };
            self.outbox.push((exit, packet));
        }
    }

    /// Maps a packet's SL to its VL, and counts it. It says whether the port's state lets it leave.
    #[inline(always)]
    fn admit_outbound(&mut self, input: u8, number: u8, packet: &mut Packet) -> bool {
        if !self.has_port(number) {
            return false;
        }
        let mut may_leave = self.port(number).has_link;
        if !packet.is_management() {
            let lane = self.lane(input, number, packet.lrh().service_level());
            packet.edit_lrh(|lrh| lrh.set_virtual_lane(lane));
            may_leave &=
                lane != Lrh::MANAGEMENT_LANE && self.port(number).info.state() == PortState::ACTIVE;
        }
        match may_leave {
            true => self.port_mut(number).count_packet(packet.lrh(), TRANSMITTED),
            false => self.port_mut(number).count(PortCounter::TransmitDiscards, 1),
        }
        may_leave
    }

    /// Takes a packet off a cable. `None` if it is dropped, or is a multicast that is copied
    /// to the outbox.
    #[inline]
    pub(crate) fn accept(&mut self, number: u8, packet: &mut Packet) -> Option<Forwarding> {
        let (port, lrh) = (self.port_mut(number), packet.lrh());
        if !packet.is_whole() {
            port.count(PortCounter::ReceiveErrors, 1);
            return None;
        }
        if !packet.is_management() && port.info.state() < PortState::ARMED {
            return None;
        }
        port.count_packet(lrh, RECEIVED);
        if self.is_switch() {
            return match self.switch_packet(number, packet)? {
                Forwarding::Out(exit) if !self.admit_outbound(number, exit, packet) => None,
                way => Some(way),
            };
        }
        let is_addressed = match packet.is_management() {
            true => lrh.destination() == Lid::PERMISSIVE,
            false => lrh.destination().is_multicast(),
        };
        (is_addressed || self.port(number).owns(lrh.destination()))
            .then_some(Forwarding::In(number))
    }

    /// Lets the link train, or holds it down.
    pub(crate) fn set_powered(&mut self, number: u8, is_powered: bool) {
        self.port_mut(number).is_powered = is_powered;
        self.link_changes.push((number, LinkChange::Update));
    }

    /// The link has come up or gone down.
    pub(crate) fn set_link(&mut self, number: u8, is_up: bool) {
        let port = self.port_mut(number);
        port.has_link = is_up;
        if is_up {
            port.info.set_state(PortState::INITIALIZE).set_physical_state(PhysicalState::LINK_UP);
        } else {
            port.link_epoch += 1;
            port.count(PortCounter::LinkDowned, 1);
            port.events.raise(PortEvent::Down);
            port.info.set_state(PortState::DOWN);
            if port.info.physical_state() != PhysicalState::DISABLED {
                port.info.set_physical_state(PhysicalState::POLLING);
            }
        }
        if let Some(switch) = &mut self.switch {
            switch.set_port_state_change(true);
            self.queue_notice(0, &Notice::link_state_changed(self.port(0).info.lid()));
        }
    }
}
