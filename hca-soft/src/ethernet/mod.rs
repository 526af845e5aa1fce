//! RoCE v2: the link layer on any `smoltcp` device.
//!
//! [`Ethernet`] goes under an [`Hca`](crate::Hca). It answers ARP and neighbour discovery for its
//! addresses, and can [share](Ethernet::sharing) the NIC with the firmware's own interface.

mod address;
mod discovery;
mod frame;
mod neighbours;
mod port;
mod sharing;

use core::net::IpAddr;

use mad_core::driver::{CompletionStatus, DriverError, PortAttributes, PortEvent, PortEvents};
use mad_core::verbs::provider::require;
use mad_core::wire::{Gid, Grh, Guid, Mtu, PKey, PathRecord, PortState};
use mad_core::{Instant, LinkLayer, Route};
pub use smoltcp;
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::time::Instant as Timestamp;

pub use self::address::IpAddress;
use self::address::gid_of_ip;
use self::discovery::Message;
use self::frame::{ETHERNET_LEN, EthernetHeader, ICRC_LEN, Mac, ROCE_PORT, UDP, UDP_LEN};
use self::neighbours::{Neighbours, Search};
pub use self::port::Counters;
use self::port::{CONGESTION_EXPERIENCED, Outcome, Port};
pub use self::sharing::PassedFrame;
use crate::packet::{Crc32, Headers, SoftCrc, copy, opcode, put};
use crate::transport::{Envelope, Fill, SendError, Transmit};
use crate::{Deliver, Link};

/// What Linux leaves of the link's MTU for headers, so that both ends choose the same.
const HEADROOM: usize = 96;
/// ECT(0): a switch may mark the packet.
const ECN_CAPABLE: u8 = 2;
const NO_ROUTE: DriverError =
    DriverError::Invalid("no address of the port has that host in its subnet, or has a gateway");

/// One RoCE v2 port, on a NIC that takes and gives Ethernet frames.
///
/// Its GIDs are its IP addresses. The NIC must pass broadcasts and, for IPv6, multicasts.
#[derive(Debug)]
pub struct Ethernet<D, B = [u8; 0], C = SoftCrc> {
    device: D,
    crc: C,
    port: Port,
    timestamp: Timestamp,
    mtu: Mtu,
    window: u16,
    is_up: bool,
    events: PortEvents,
    /// The frame that waits for the firmware's interface, and its length.
    passed: (B, Option<usize>),
    /// More may have come behind that frame.
    is_behind: bool,
}

impl<D: Device> Ethernet<D> {
    /// A port with no IP address yet. Its MTU is the largest that the device's frames can carry,
    /// and its window at most the device's `max_burst_size`.
    pub fn new(device: D, mac: [u8; 6]) -> Self {
        let capabilities = device.capabilities();
        let room = capabilities.max_transmission_unit.saturating_sub(ETHERNET_LEN + HEADROOM);
        // `[None; 4]` would be built on the stack, and copied.
        let addresses = [None, None, None, None];
        let (neighbours, counters) = (Neighbours::EMPTY, Counters::default());
        Self {
            device,
            crc: SoftCrc,
            timestamp: Timestamp::ZERO,
            port: Port { mac, addresses, neighbours, counters, now: Instant::ZERO },
            mtu: Mtu::new((room / 128).checked_ilog2().unwrap_or(0).clamp(1, 5) as u8),
            window: capabilities.max_burst_size.unwrap_or(64).clamp(1, 64) as u16,
            is_up: true,
            events: PortEvents::new(),
            passed: ([], None),
            is_behind: false,
        }
    }
}

impl<D: Device, B: AsMut<[u8]>, C: Crc32> Ethernet<D, B, C> {
    /// Keeps frames that are not RoCE's in a buffer as long as the device's MTU. The port is then a
    /// [`Device`] itself, for the firmware's interface, which must be polled as often as the HCA:
    /// no later frame is taken while one waits.
    pub fn sharing<Buffer: AsMut<[u8]>>(self, buffer: Buffer) -> Ethernet<D, Buffer, C> {
        let Self { device, crc, port, timestamp, mtu, window, is_up, events, is_behind, .. } = self;
        Ethernet {
            device,
            crc,
            port,
            timestamp,
            mtu,
            window,
            is_up,
            events,
            passed: (buffer, None),
            is_behind,
        }
    }

    /// Has a unit of the hardware's compute the ICRC.
    pub fn with_crc<Unit: Crc32>(self, crc: Unit) -> Ethernet<D, B, Unit> {
        let Self { device, port, timestamp, mtu, window, is_up, events, passed, is_behind, .. } =
            self;
        Ethernet { device, crc, port, timestamp, mtu, window, is_up, events, passed, is_behind }
    }

    /// Replaces the port's addresses, at the start or when DHCP has spoken.
    ///
    /// # Errors
    ///
    /// There are more than four, or one is no host's, is there twice, or has an impossible VLAN or
    /// gateway. Nothing has changed.
    pub fn set_addresses(&mut self, addresses: &[IpAddress]) -> Result<(), DriverError> {
        let mut table = [None; 4];
        require(addresses.len() <= table.len(), "a port has at most four IP addresses")?;
        for (place, address) in table.iter_mut().zip(addresses) {
            require(address.is_unicast(), "an IP address is unspecified or multicast")?;
            let copies = addresses.iter().filter(|other| other.gid == address.gid).count();
            require(copies == 1, "an IP address is given twice")?;
            require(
                matches!(address.vlan, None | Some(1..=4094)),
                "a VLAN is not from 1 to 4,094",
            )?;
            let is_alike = address.gateway.is_none_or(|router| address.has_version_of(router));
            require(is_alike, "a gateway is of another IP version than its address")?;
            *place = Some(*address);
        }
        self.port.addresses = table;
        self.port.neighbours.clear();
        self.events.raise(PortEvent::GidChanged);
        Ok(())
    }

    /// Says whether the NIC has a link, which a [`Device`] cannot. At first it has.
    pub fn set_up(&mut self, is_up: bool) {
        if core::mem::replace(&mut self.is_up, is_up) != is_up {
            self.events.raise(if is_up { PortEvent::Active } else { PortEvent::Down });
        }
    }

    /// Finds the way to a host, for [`Request::ip`](mad_core::cm::Request::ip). It gives the port's
    /// own address on that way too.
    ///
    /// # Errors
    ///
    /// [`DriverError::Again`] until the host or the gateway has answered: poll the HCA, and call
    /// again. After three seconds it is absent. Or no address of the port's can reach it.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(&mut self, host: IpAddr) -> Result<(IpAddr, PathRecord), DriverError> {
        let to = gid_of_ip(host);
        let near = self.port.address(&|own| own.is_in_subnet(to));
        let own = near.or_else(|| self.port.address(&|own| own.next_hop(to).is_some()));
        let (index, &own) = own.ok_or(NO_ROUTE)?;
        require(own.gid != to, "a RoCE port cannot connect to itself")?;
        match self.find_mac(index, &own, to) {
            Ok(_) => Ok((own.ip(), PathRecord::ethernet(own.ip(), host, self.mtu))),
            Err(Search::Failed) => Err(DriverError::Device("no host answers at that IP address")),
            Err(_) => Err(DriverError::Again),
        }
    }

    /// What has become of the frames that it has received.
    pub fn counters(&self) -> Counters {
        self.port.counters
    }

    /// The NIC.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// The NIC, to change.
    pub fn device_mut(&mut self) -> &mut D {
        &mut self.device
    }

    /// Builds a frame in the NIC's buffer; `None` if that has no room.
    fn send(
        &mut self,
        header: &EthernetHeader,
        len: usize,
        write: &mut dyn FnMut(&mut [u8], &mut dyn Crc32),
    ) -> Option<()> {
        let token = self.device.transmit(self.timestamp)?;
        token
            .consume(header.frame_len(len), |frame| write(header.write(frame, len), &mut self.crc));
        Some(())
    }

    /// It is lost if the NIC has no room. Requests are repeated.
    fn send_discovery(&mut self, message: &Message, vlan: Option<u16>) {
        let (header, len) = message.framing(vlan);
        self.send(&header, len, &mut |into, _| message.write(into));
    }

    fn find_mac(&mut self, index: u8, own: &IpAddress, to: Gid) -> Result<Mac, Search> {
        let Port { neighbours, now, mac, .. } = &mut self.port;
        if let Some(mac) = neighbours.get(*now, &(index, to)) {
            return Ok(mac);
        }
        let target = own.next_hop(to).ok_or(Search::Failed)?;
        if let Some(mac) = neighbours.get(*now, &(index, target)) {
            return Ok(mac);
        }
        let (search, is_due) = neighbours.seek(*now, &(index, target));
        if is_due {
            let (sender, sender_mac) = (own.gid, *mac);
            let request =
                Message { is_request: true, sender, sender_mac, target, target_mac: [0; 6] };
            self.send_discovery(&request, own.vlan);
        }
        Err(search)
    }
}

/// A division of 64 bits would link a kilobyte of code on a 32-bit CPU, so it takes 16 at a time.
fn timestamp_of(now: Instant) -> Timestamp {
    let (mut micros, mut rest) = (0, 0);
    for &digit in now.as_nanos().to_be_bytes().as_chunks().0 {
        rest = rest << 16 | u32::from(u16::from_be_bytes(digit));
        (micros, rest) = (micros << 16 | i64::from(rest / 1000), rest % 1000);
    }
    Timestamp::from_micros(micros)
}

/// Switches spread flows over their links by the UDP source port, so a flow keeps one. From a flow
/// label it follows as in Linux.
fn source_port(flow_label: u32, to: &Envelope, headers: &Headers) -> u16 {
    let qpns = to.source.get().wrapping_mul(0x9e37_79b9) ^ headers.bth.destination_qp().get();
    let label = if flow_label == 0 { qpns ^ qpns >> 20 } else { flow_label } & 0xf_ffff;
    0xc000 | (label ^ label >> 14) as u16 & 0x3fff
}

impl<D: Device, B: AsMut<[u8]>, C: Crc32> Transmit for Ethernet<D, B, C> {
    fn pkey(&self, _: u8, index: u16) -> Option<PKey> {
        port::pkey(index)
    }

    fn mtu(&self, _: u8) -> Mtu {
        self.mtu
    }

    fn window(&self) -> u16 {
        self.window
    }

    fn transmit(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), SendError> {
        let route = to.route.global().ok_or(SendError::Unreachable)?;
        let own = self
            .port
            .address(&|own| own.gid == route.local() && own.has_version_of(route.remote()));
        let (index, &own) = own.filter(|_| self.is_up).ok_or(SendError::Unreachable)?;
        let destination =
            self.find_mac(index, &own, route.remote()).map_err(|search| match search {
                Search::Begun => SendError::Busy,
                _ => SendError::Unreachable,
            })?;
        let ethernet = EthernetHeader {
            destination,
            source: self.port.mac,
            vlan: own.vlan,
            priority: to.route.service_level(),
            ether_type: EthernetHeader::type_for(own.gid),
        };
        // Only a connection can be told of congestion.
        let is_connected =
            matches!(headers.bth.opcode().get() & opcode::TRANSPORT, opcode::RC | opcode::UC);
        let ecn = if is_connected { ECN_CAPABLE } else { 0 };
        let (mut ip, udp_len) =
            (Grh::default(), headers.len_with(len).wrapping_add(UDP_LEN + ICRC_LEN) as u16);
        ip.set_version(Grh::VERSION)
            .set_traffic_class(route.traffic_class() & !CONGESTION_EXPERIENCED | ecn)
            .set_flow_label(route.flow_label())
            .set_payload_len(udp_len)
            .set_next_header(UDP)
            .set_hop_limit(route.hop_limit().max(1))
            .set_source(route.local())
            .set_destination(route.remote());
        let ports =
            u32::from(source_port(route.flow_label(), to, headers)) << 16 | u32::from(ROCE_PORT);

        let mut filled = Ok(());
        let write = &mut |packet: &mut [u8], crc: &mut dyn Crc32| {
            let mut rest = frame::write_ip(&ip, packet);
            // With no checksum, as the annex says.
            put(&mut rest, &(u64::from(ports) << 32 | u64::from(udp_len) << 16).to_be_bytes());
            filled = headers
                .write(rest, len)
                .or(Err(CompletionStatus::GENERAL_ERROR))
                .and_then(&mut *fill);
            // A device sends each buffer that it has lent, so one that was not filled is wiped.
            match (filled, frame::icrc(packet, crc), packet.last_chunk_mut()) {
                (Ok(()), icrc, Some(place)) => *place = icrc,
                _ => packet.fill(0),
            }
        };
        self.send(&ethernet, frame::ip_len(&ip), write).ok_or(SendError::Busy)?;
        filled.map_err(SendError::Failed)
    }
}

impl<D: Device, B: AsMut<[u8]>, C: Crc32> Link for Ethernet<D, B, C> {
    #[inline(always)]
    fn layer(&self) -> LinkLayer {
        LinkLayer::Ethernet
    }

    fn port_count(&self) -> u8 {
        1
    }

    /// The modified EUI-64 of the MAC address, as in Linux.
    fn node_guid(&self) -> Guid {
        let [a, b, c, d, e, f] = self.port.mac;
        Guid::new(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
    }

    fn max_mtu(&self) -> Mtu {
        self.mtu
    }

    fn attributes(&self, _: u8) -> PortAttributes {
        let state = if self.is_up { PortState::ACTIVE } else { PortState::DOWN };
        PortAttributes::new(state).with_link_layer(LinkLayer::Ethernet)
    }

    fn gid(&self, _: u8, index: u8) -> Option<Gid> {
        Some(self.port.addresses.get(usize::from(index))?.map(|own| own.gid).unwrap_or_default())
    }

    fn check_route(&self, _: u8, route: &Route) -> Result<(), DriverError> {
        let global = route.global().ok_or(NO_ROUTE)?;
        let own = self.port.address(&|own| own.gid == global.local());
        let (_, own) =
            own.ok_or(DriverError::Invalid("the route's local GID is not one of the port's"))?;
        require(own.has_version_of(global.remote()), "the route's GIDs are of two IP versions")?;
        let is_on_vlan = matches!(route.vlan(), None | Some(0)) || route.vlan() == own.vlan;
        require(is_on_vlan, "the route's VLAN is not that of its local address")
    }

    fn poll(&mut self, now: Instant) {
        (self.port.now, self.timestamp) = (now, timestamp_of(now));
    }

    fn next_deadline(&self) -> Option<Instant> {
        if self.is_behind {
            Some(self.port.now)
        } else {
            self.port.neighbours.next_deadline(self.port.now)
        }
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> bool {
        self.is_behind = self.passed.1.is_some();
        let Self { device, crc, port, timestamp, passed: (buffer, passed @ None), .. } = self
        else {
            return false;
        };
        let Some((token, reply)) = device.receive(*timestamp) else { return false };
        let outcome = token.consume(|frame| {
            let outcome = port.receive(frame, crc, deliver);
            if matches!(outcome, Outcome::PassOn) {
                let place =
                    buffer.as_mut().get_mut(..frame.len()).filter(|place| !place.is_empty());
                *passed = place.map(|place| copy(place, frame)).map(|()| frame.len());
                let Counters { passed_on, dropped, .. } = &mut port.counters;
                let counter = if passed.is_some() { passed_on } else { dropped };
                *counter = counter.wrapping_add(1);
            }
            outcome
        });
        drop(reply);
        if let Outcome::Answer(message, vlan) = outcome {
            self.send_discovery(&message, vlan);
        }
        true
    }

    fn poll_event(&mut self, _: u8) -> Option<PortEvent> {
        self.events.take()
    }
}
