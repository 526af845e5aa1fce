//! InfiniBand's link layer, over hardware that only moves packets.

mod port;

use mad_core::driver::{
    Block, CompletionStatus, DriverError, Management, PortAttributes, PortCounter, PortEvent,
};
use mad_core::verbs::provider::require;
use mad_core::wire::{
    Capabilities, Gid, Guid, Lid, LinkSpeeds, LinkWidths, Lrh, Mad, Mtu, NodeDescription, NodeInfo,
    NodeType, Notice, PKey, PKeyTable, PhysicalState, PortInfo, PortState, Qpn, Status, TrapNumber,
};
use mad_core::{Instant, LinkLayer, Route};

use self::port::{Port, RECEIVED, TRANSMITTED};
use crate::packet::{Crc32, Headers, MAX_LEN, Packet, SoftCrc, copy, frame_len};
use crate::transport::{Envelope, Fill, SendError, Transmit};
use crate::{Deliver, Link, MAX_PORTS, Phys};

const HARDWARE_FAULT: SendError = SendError::Failed(CompletionStatus::LOCAL_QP_OPERATION_ERROR);

/// One or two InfiniBand ports, each on a [`Phy`](crate::Phy), with the registers that the
/// software SMA and PMA serve.
///
/// A port has one GUID, 32 P_Keys and one data lane. Packets for the port itself stay off the link.
#[derive(Debug)]
pub struct InfiniBand<P, C = SoftCrc> {
    phys: P,
    crc: C,
    node_guid: Guid,
    description: NodeDescription,
    ports: [Port; MAX_PORTS],
    port_count: u8,
    /// The port that is asked first for a packet.
    next_port: u8,
    /// The port and the length of the packet in `loopback`.
    looped: Option<(u8, usize)>,
    loopback: [u8; MAX_LEN],
}

impl<P: Phys> InfiniBand<P> {
    /// A node with this GUID. Its ports have the next two, and are 4x SDR with an MTU of 4,096.
    pub fn new(mut phys: P, node_guid: Guid) -> Self {
        let port = |number| Port::new(Guid::new(node_guid.get().wrapping_add(number)));
        Self {
            port_count: if phys.port(2).is_some() { 2 } else { 1 },
            phys,
            crc: SoftCrc,
            node_guid,
            description: NodeDescription::new("hca-soft").unwrap_or_default(),
            ports: [port(1), port(2)],
            next_port: 1,
            looped: None,
            loopback: [0; MAX_LEN],
        }
    }

    /// Has a unit of the hardware's compute the ICRC.
    pub fn with_crc<C: Crc32>(self, crc: C) -> InfiniBand<P, C> {
        let Self {
            phys,
            node_guid,
            description,
            ports,
            port_count,
            next_port,
            looped,
            loopback,
            ..
        } = self;
        InfiniBand {
            phys,
            crc,
            node_guid,
            description,
            ports,
            port_count,
            next_port,
            looped,
            loopback,
        }
    }
}

impl<P: Phys, C: Crc32> InfiniBand<P, C> {
    /// Names the node.
    pub fn set_description(&mut self, description: NodeDescription) -> &mut Self {
        self.description = description;
        self
    }

    /// Gives a port another GUID.
    pub fn set_port_guid(&mut self, port: u8, guid: Guid) -> &mut Self {
        self.port_mut(port).guid = guid;
        self
    }

    /// Lowers the MTU to what the hardware's buffers hold.
    pub fn set_mtu(&mut self, mtu: Mtu) -> &mut Self {
        self.ports
            .iter_mut()
            .for_each(|port| port.set_mtu(mtu.clamp(Mtu::BYTES_256, Mtu::BYTES_4096)));
        self
    }

    /// Says at what one width and speed the links run.
    pub fn set_rate(&mut self, width: LinkWidths, speed: LinkSpeeds) -> &mut Self {
        self.ports.iter_mut().for_each(|port| port.set_rate(width, speed));
        self
    }

    /// The hardware.
    pub fn phy(&self) -> &P {
        &self.phys
    }

    /// The hardware, to change.
    pub fn phy_mut(&mut self) -> &mut P {
        &mut self.phys
    }

    fn port(&self, number: u8) -> &Port {
        let [first, second] = &self.ports;
        if number == 2 { second } else { first }
    }

    fn port_mut(&mut self, number: u8) -> &mut Port {
        choose(&mut self.ports, number)
    }

    fn follow_link(&mut self, number: u8) {
        let is_up = self.phys.port(number).is_some_and(|phy| phy.is_up());
        self.port_mut(number).follow_link(is_up);
    }
}

fn choose([first, second]: &mut [Port; MAX_PORTS], number: u8) -> &mut Port {
    if number == 2 { second } else { first }
}

impl<P: Phys, C: Crc32> Transmit for InfiniBand<P, C> {
    fn pkey(&self, port: u8, index: u16) -> Option<PKey> {
        self.port(port).pkeys.entry(index.into())
    }

    fn mtu(&self, port: u8) -> Mtu {
        self.port(port).info.neighbor_mtu()
    }

    fn transmit(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        payload_len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), SendError> {
        let (port, route) = (choose(&mut self.ports, to.port), &to.route);
        let (is_smp, len) =
            (to.source == Qpn::SMI, frame_len(route, headers.len_with(payload_len)));
        let (is_own, is_multicast) = (port.owns(route.lid()), route.lid().is_multicast());
        let phy = self.phys.port(to.port).ok_or(HARDWARE_FAULT)?;
        if !((is_smp || port.info.state() == PortState::ACTIVE) && (is_own || phy.is_up())) {
            port.count(PortCounter::TransmitDiscards, 1);
            return Ok(());
        }
        let (buffer, spare) = match is_own {
            _ if (is_own || is_multicast) && self.looped.is_some() => return Err(SendError::Busy),
            true => (&mut self.loopback[..], &mut [][..]),
            false => (phy.buffer(len).ok_or(SendError::Busy)?, &mut self.loopback[..]),
        };
        let (source, lane) = match (is_smp, route.lid()) {
            (true, Lid::PERMISSIVE) => (Lid::PERMISSIVE, Lrh::MANAGEMENT_LANE),
            (true, _) => (port.source_lid(route.path_bits()), Lrh::MANAGEMENT_LANE),
            (false, _) => (port.source_lid(route.path_bits()), 0),
        };
        let buffer = buffer.get_mut(..len).ok_or(HARDWARE_FAULT)?;
        let mut packet = Packet::frame(buffer, source, route, lane);
        let payload = headers.write(packet.transport_mut(), payload_len).or(Err(HARDWARE_FAULT))?;
        fill(payload).map_err(SendError::Failed)?;
        // No switch sends a multicast back, and the port's own members must get it.
        if is_multicast {
            copy(spare, packet.as_bytes());
        }
        if !is_own {
            packet.seal(&mut self.crc);
            let lrh = packet.lrh();
            phy.transmit(len).then(|| port.count_packet(lrh, TRANSMITTED)).ok_or(HARDWARE_FAULT)?;
        }
        if is_own || is_multicast {
            self.looped = Some((to.port, len));
        }
        Ok(())
    }
}

impl<P: Phys, C: Crc32> Link for InfiniBand<P, C> {
    fn layer(&self) -> LinkLayer {
        LinkLayer::InfiniBand
    }

    fn port_count(&self) -> u8 {
        self.port_count
    }

    fn node_guid(&self) -> Guid {
        self.node_guid
    }

    fn max_mtu(&self) -> Mtu {
        self.port(1).info.mtu_capability()
    }

    fn attributes(&self, port: u8) -> PortAttributes {
        (&self.port(port).info).into()
    }

    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let port = self.port(port);
        (index == 0).then(|| Gid::new(port.info.gid_prefix(), port.guid))
    }

    fn check_route(&self, port: u8, route: &Route) -> Result<(), DriverError> {
        let is_own = route.global().is_none_or(|global| self.port(port).has_gid(global.local()));
        require(is_own, "the route's local GID is not one of the port's")
    }

    fn poll(&mut self, _: Instant) {
        (1..=self.port_count).for_each(|number| self.follow_link(number));
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool {
        if let Some((number, len)) = self.looped.take() {
            if let Ok(packet) = Packet::parse(self.loopback.get(..len).unwrap_or_default()) {
                choose(&mut self.ports, number).deliver(number, &packet, deliver);
            }
            return true;
        }
        for _ in 0..self.port_count {
            let number = self.next_port;
            self.next_port = if number < self.port_count { number + 1 } else { 1 };
            let Some(bytes) = self.phys.port(number).and_then(|phy| phy.receive()) else {
                continue;
            };
            let port = choose(&mut self.ports, number);
            match Packet::parse(bytes).and_then(|it| it.check_crcs(&mut self.crc).map(|()| it)) {
                Ok(packet) if port.is_open_to(packet.lrh()) => {
                    port.count_packet(packet.lrh(), RECEIVED);
                    port.deliver(number, &packet, deliver);
                }
                Ok(_) => {}
                Err(_) => port.count(PortCounter::ReceiveErrors, 1),
            }
            return true;
        }
        false
    }

    fn has_looped_packet(&self) -> bool {
        self.looped.is_some()
    }

    fn poll_event(&mut self, port: u8) -> Option<PortEvent> {
        self.follow_link(port);
        self.port_mut(port).events.take()
    }

    fn modify_capabilities(&mut self, port: u8, set: Capabilities, clear: Capabilities) {
        let info = &mut self.port_mut(port).info;
        let (old, new) = (info.capabilities(), info.capabilities().union(set).difference(clear));
        let notice = Notice::capabilities_changed(info.set_capabilities(new).lid(), new);
        if new != old {
            self.queue_notice(port, &notice);
        }
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        Some(self)
    }
}

impl<P: Phys, C: Crc32> Management for InfiniBand<P, C> {
    fn node_info(&self, port: u8) -> NodeInfo {
        *NodeInfo::default()
            .set_base_version(Mad::BASE_VERSION)
            .set_class_version(Mad::SMP_CLASS_VERSION)
            .set_node_type(NodeType::CHANNEL_ADAPTER)
            .set_port_count(self.port_count)
            .set_system_image_guid(self.node_guid)
            .set_node_guid(self.node_guid)
            .set_port_guid(self.port(port).guid)
            .set_partition_capacity(PKeyTable::ENTRIES as u16)
    }

    fn node_description(&self) -> NodeDescription {
        self.description
    }

    fn port_info(&self, port: u8) -> PortInfo {
        self.port(port).info
    }

    fn set_port_info(&mut self, number: u8, info: &PortInfo) {
        let port = choose(&mut self.ports, number);
        let old = core::mem::replace(&mut port.info, *info);
        let is_taken_down = info.state() == PortState::DOWN && old.state() != PortState::DOWN;
        if (is_taken_down || info.physical_state() != old.physical_state())
            && let Some(phy) = self.phys.port(number)
        {
            let is_enabled = info.physical_state() != PhysicalState::DISABLED;
            phy.restart(is_enabled);
            port.go_down(if is_enabled { PhysicalState::POLLING } else { PhysicalState::DISABLED });
        }
    }

    fn raise(&mut self, port: u8, event: PortEvent) {
        self.port_mut(port).events.raise(event);
    }

    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status> {
        match block {
            Block::Guids { port, .. } => copy(data, &self.port(port).guid.get().to_be_bytes()),
            Block::PKeys { port, .. } => copy(data, self.port(port).pkeys.as_bytes()),
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    fn write_block(&mut self, block: Block, data: &[u8]) -> Result<(), Status> {
        match block {
            // The one GUID is the manufacturer's.
            Block::Guids { .. } => {}
            Block::PKeys { port, .. } => copy(self.port_mut(port).pkeys.as_bytes_mut(), data),
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    fn take_notice(&mut self, port: u8) -> Option<Notice> {
        self.port_mut(port).notices.iter_mut().find_map(Option::take)
    }

    fn queue_notice(&mut self, port: u8, notice: &Notice) {
        let [capabilities, other] = &mut self.port_mut(port).notices;
        let is_of_capabilities = notice.trap_number() == TrapNumber::CAPABILITIES_CHANGED;
        *(if is_of_capabilities { capabilities } else { other }) = Some(*notice);
    }

    fn counter(&self, port: u8, counter: PortCounter) -> u64 {
        self.port(port).counters.get(counter as usize).copied().unwrap_or(0)
    }

    fn clear_counter(&mut self, port: u8, counter: PortCounter) {
        if let Some(count) = self.port_mut(port).counters.get_mut(counter as usize) {
            *count = 0;
        }
    }
}
