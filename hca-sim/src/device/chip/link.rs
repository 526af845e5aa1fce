//! The link layer of one node: what its ports send, accept and count.

use hca_soft::transport::Discard;
use mad_core::driver::{CompletionStatus, Management, PortCounter, PortEvent};
use mad_core::wire::{Grh, Lid, Lrh, Notice, PKey, PhysicalState, PortState, Qpn};

use super::{Chip, ChipPort, Direction, Loss};
use crate::fault::{Fault, Site};
use crate::packet::Packet;

/// What may stand between a BTH and a payload of the full MTU: an RETH and immediate data.
const MAX_EXTENDED_HEADERS_LEN: usize = 20;
const FULL_MEMBER: u16 = 0x8000;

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
    /// To the node's device.
    In,
    /// Out of this port of a switch.
    Out(u8),
    /// Nowhere, as it has been going round a loop.
    Looped,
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

    /// Whether this end is plugged in, powered and not disabled.
    pub(crate) fn can_train(&self) -> bool {
        self.is_plugged && self.is_powered && self.info.physical_state() != PhysicalState::DISABLED
    }

    /// Whether the link has this data lane in use.
    fn has_lane(&self, lane: u8) -> bool {
        lane < (1 << self.info.operational_vls().clamp(1, 5) >> 1).min(Lrh::MANAGEMENT_LANE)
    }
}

impl Chip {
    /// Sends a packet from an end port's queue pair. Only a switch has a use for `exit_port`.
    pub(crate) fn send(&mut self, end_port: u8, packet: Packet, exit_port: Option<u8>) {
        let destination = packet.lrh().destination();
        let port = self.port(end_port);
        if !packet.is_management() && port.info.state() != PortState::ACTIVE {
            return self.port_mut(end_port).counters.lose(Loss::Inactive, 1);
        }
        if port.owns(destination) {
            return self.outbox.push((Exit::Loopback(end_port), packet));
        }
        if self.is_switch() {
            if let Some(exit) = exit_port.or_else(|| self.route(0, &packet)) {
                self.enqueue(0, exit, packet);
            }
            return;
        }
        if destination.is_multicast() {
            self.outbox.push((Exit::LoopbackCopy(end_port), packet.clone()));
        }
        self.enqueue(0, end_port, packet);
    }

    /// [`send`](Self::send) for QP0 or QP1, unless a fault strikes the packet.
    #[inline]
    pub(crate) fn send_mad(
        &mut self,
        end_port: u8,
        mut packet: Packet,
        exit_port: Option<u8>,
    ) -> Result<(), CompletionStatus> {
        if self.strike(end_port, Site::Send, Some(&mut packet)).is_some() {
            return Err(CompletionStatus::LOCAL_QP_OPERATION_ERROR);
        }
        self.send(end_port, packet, exit_port);
        Ok(())
    }

    /// Puts a packet in the outbox, if it may leave. `input` is 0 for the node's own.
    #[inline]
    pub(super) fn enqueue(&mut self, input: u8, number: u8, mut packet: Packet) {
        if self.admit_outbound(input, number, &mut packet) {
            let exit = if input == 0 { Exit::Own(number) } else { Exit::Transit(number) };
            self.outbox.push((exit, packet));
        }
    }

    /// Counts a packet as sent or as lost, and says whether it may leave.
    #[inline(always)]
    fn admit_outbound(&mut self, input: u8, number: u8, packet: &mut Packet) -> bool {
        if !self.has_port(number) {
            return false;
        }
        if !self.port(number).has_link {
            self.port_mut(number).counters.lose(Loss::Inactive, 1);
            return false;
        }
        let may_leave = packet.is_management() || self.admit_data(input, number, packet);
        if may_leave {
            self.port_mut(number).counters.add_packet(Direction::Transmit, packet.lrh());
        }
        may_leave
    }

    /// Maps a packet's SL to its VL, and makes the checks that SMPs are spared.
    #[inline(never)]
    fn admit_data(&mut self, input: u8, number: u8, packet: &mut Packet) -> bool {
        let (port, lane) =
            (self.port(number), self.lane(input, number, packet.lrh().service_level()));
        let mtu = port.info.neighbor_mtu().bytes().filter(|_| input != 0);
        let (at, loss) = if port.info.state() != PortState::ACTIVE {
            (number, Loss::Inactive)
        } else if !port.has_lane(lane) {
            if input == 0 { (number, Loss::Inactive) } else { (input, Loss::NoLane) }
        } else if mtu.is_some_and(|mtu| packet.body().len() > mtu + MAX_EXTENDED_HEADERS_LEN) {
            (number, Loss::TooLong)
        } else {
            packet.edit_lrh(|lrh| lrh.set_virtual_lane(lane));
            return self.is_in_partition(number, Direction::Transmit, packet);
        };
        self.port_mut(at).counters.lose(loss, 1);
        false
    }

    /// Whether a switch's external port lets a data packet through. One that it refuses is reported.
    #[inline(never)]
    fn is_in_partition(&mut self, number: u8, direction: Direction, packet: &Packet) -> bool {
        let (info, key) = (&self.port(number).info, packet.bth().pkey());
        let is_enforced = match direction {
            Direction::Transmit => info.enforce_outbound(),
            Direction::Receive => info.enforce_inbound(),
        };
        // The table is a copy of the neighbour's, which may send as what it is and no more.
        let is_match = |own: PKey| match direction {
            Direction::Transmit => own.admits(key),
            Direction::Receive => {
                own.admits(PKey::new(key.get() | FULL_MEMBER)) && own.get() >= key.get()
            }
        };
        let is_member =
            !is_enforced || !self.is_switch() || self.pkeys(number).any(|(_, own)| is_match(own));
        if !is_member {
            self.refuse_partition(number, direction, packet);
        }
        is_member
    }

    /// Whether a packet gets past the faults that wait for it as it arrives.
    #[cold]
    fn survives_faults(&mut self, number: u8, packet: &mut Packet) -> bool {
        match self.strike(number, Site::Arrival, Some(packet)) {
            Some(Fault::PhysicalError) => packet.corrupt(self.port_mut(number).random()),
            Some(fault) => {
                self.lose_arrivals(number, Loss::by(fault, packet.lrh().virtual_lane()), 1);
                return false;
            }
            None => {}
        }
        true
    }

    /// Takes a packet off a cable. `None` if it is dropped, or is a multicast that is copied
    /// to the outbox.
    #[inline(always)]
    pub(crate) fn accept(&mut self, number: u8, packet: &mut Packet) -> Option<Forwarding> {
        if !self.faults.is_empty() && !self.survives_faults(number, packet) {
            return None;
        }
        if let Some(raw) = &mut self.raw {
            raw.has_fresh_tables &= !packet.is_management();
            packet.seal();
            return Some(Forwarding::In);
        }
        let (port, lrh) = (self.port_mut(number), packet.lrh());
        if !packet.is_whole() {
            self.lose_arrivals(number, Loss::Damaged, 1);
            return None;
        }
        if !packet.is_management() && port.info.state() < PortState::ARMED {
            return None;
        }
        port.counters.add_packet(Direction::Receive, lrh);
        if self.is_switch() {
            if !packet.is_management() && !self.is_in_partition(number, Direction::Receive, packet)
            {
                return None;
            }
            return match self.switch_packet(number, packet)? {
                Forwarding::Out(exit) if !self.admit_outbound(number, exit, packet) => None,
                way => Some(way),
            };
        }
        let is_addressed = match packet.is_management() {
            true => lrh.destination() == Lid::PERMISSIVE,
            false => lrh.destination().is_multicast(),
        };
        (is_addressed || self.port(number).owns(lrh.destination())).then_some(Forwarding::In)
    }

    /// The port whose queue pairs get what comes by this one.
    pub(crate) fn end_port(&self, physical_port: u8) -> u8 {
        if self.is_switch() { 0 } else { physical_port }
    }

    pub(crate) fn arrival(&self, physical_port: u8, packet: Packet) -> Arrival {
        Arrival { end_port: self.end_port(physical_port), physical_port, packet }
    }

    /// The QP that a packet names, if its lane, its DLID and its DGID agree with that.
    #[inline(always)]
    pub(crate) fn destination(&self, Arrival { end_port, packet, .. }: &Arrival) -> Option<Qpn> {
        let (qpn, is_multicast) =
            (packet.bth().destination_qp(), packet.lrh().destination().is_multicast());
        let is_own = |grh: Grh| self.gid_index(*end_port, grh.destination()).is_some();
        let agrees = packet.is_management() == (qpn == Qpn::SMI)
            && is_multicast == (qpn == Qpn::MULTICAST)
            && (is_multicast || packet.grh().is_none_or(is_own));
        agrees.then_some(qpn)
    }

    /// Counts a packet that a QP of this end port has not taken, where there is a counter for it.
    #[cold]
    pub(crate) fn count_discard(&mut self, end_port: u8, packet: &Packet, reason: Discard) {
        match reason {
            Discard::PKey => self.refuse_pkey(end_port, packet),
            Discard::QKey => self.refuse_qkey(end_port, packet),
            Discard::NoReceive if packet.is_management() => {
                self.port_mut(end_port).count(PortCounter::Vl15Dropped, 1);
            }
            _ => {}
        }
    }

    /// Takes the place of `old` in the fabric, at the ends of its cables and under its faults. The
    /// links are down.
    pub(crate) fn take_cables(&mut self, old: &mut Self) {
        self.faults = std::mem::take(&mut old.faults);
        for number in 1..=self.node.port_count() {
            let (new, old) = (self.port_mut(number), old.port(number));
            (new.peer, new.is_plugged, new.is_powered) = (old.peer, old.is_plugged, old.is_powered);
            (new.has_link, new.link_epoch) = (false, old.link_epoch);
            new.random = old.random.clone();
            new.info.set_state(PortState::DOWN).set_physical_state(PhysicalState::POLLING);
            self.support(number, old.supported);
        }
    }

    /// Lets the link train, or holds it down.
    pub(crate) fn set_powered(&mut self, number: u8, is_powered: bool) {
        self.port_mut(number).is_powered = is_powered;
        self.link_changes.push((number, LinkChange::Update));
    }

    /// The link has come up or gone down.
    pub(crate) fn set_link(&mut self, number: u8, is_up: bool) {
        if let Some(raw) = self.raw.as_mut().filter(|_| !is_up) {
            raw.latched_down.insert(number);
        }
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
