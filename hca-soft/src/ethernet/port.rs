//! One Ethernet port apart from its NIC: its addresses, its neighbours, and what it does with a frame.

use mad_core::Instant;
use mad_core::wire::{Gid, PKey};

use super::IpAddress;
use super::discovery::Message;
use super::frame::{self, ARP, EthernetHeader, IpPacket, Mac};
use super::neighbours::Neighbours;
use crate::Deliver;
use crate::packet::Crc32;
use crate::transport::Arrival;

/// Both of the ECN bits.
pub(super) const CONGESTION_EXPERIENCED: u8 = 3;

/// What has become of the frames that a port has received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// RoCE packets that a queue pair took.
    pub delivered: u64,
    /// Sound ones that none took, for their keys, their QP or want of a receive.
    pub refused: u64,
    /// RoCE packets for this port with a wrong ICRC.
    pub bad_icrc: u64,
    /// Those with a wrong length, version or UDP checksum.
    pub malformed: u64,
    /// Other frames, fragments among them, that were kept for the firmware's own interface.
    pub passed_on: u64,
    /// Those for which there was no such interface, or that were too long for its buffer.
    pub dropped: u64,
}

/// What is left to do about a frame.
pub(super) enum Outcome {
    Done,
    Answer(Message, Option<u16>),
    PassOn,
}

#[derive(Debug)]
pub(super) struct Port {
    pub(super) mac: Mac,
    pub(super) addresses: [Option<IpAddress>; 4],
    pub(super) neighbours: Neighbours,
    pub(super) counters: Counters,
    pub(super) now: Instant,
}

pub(super) fn pkey(index: u16) -> Option<PKey> {
    (index == 0).then_some(PKey::DEFAULT)
}

impl Port {
    /// The first address that `wanted` accepts, and its index.
    pub(super) fn address(&self, wanted: &dyn Fn(&IpAddress) -> bool) -> Option<(u8, &IpAddress)> {
        let mut all = (0..u8::MAX).zip(&self.addresses);
        all.find_map(|(index, own)| Some((index, own.as_ref().filter(|own| wanted(own))?)))
    }

    fn index_of(&self, gid: Gid, vlan: Option<u16>) -> Option<u8> {
        Some(self.address(&|own| own.gid == gid && own.vlan == vlan)?.0)
    }

    pub(super) fn receive(
        &mut self,
        frame: &[u8],
        crc: &mut dyn Crc32,
        deliver: &mut Deliver<'_>,
    ) -> Outcome {
        let (ethernet, rest) = EthernetHeader::parse(frame);
        let is_own = ethernet.destination == self.mac;
        let message = match IpPacket::parse(ethernet.ether_type, rest) {
            _ if !is_own && ethernet.destination[0] & 1 == 0 => None,
            Some(packet) if packet.is_roce() => {
                let index = self.index_of(packet.ip.destination(), ethernet.vlan);
                let Some(index) = index.filter(|_| is_own) else { return Outcome::PassOn };
                let counter = self.receive_roce(index, &ethernet, &packet, crc, deliver);
                *counter = counter.wrapping_add(1);
                return Outcome::Done;
            }
            Some(packet) => Message::parse_icmp(&ethernet, &packet),
            None if ethernet.ether_type == ARP => Message::parse_arp(rest),
            None => None,
        };
        message.map_or(Outcome::PassOn, |message| self.discover(&message, ethernet.vlan))
    }

    /// Gives the counter of what has become of it.
    fn receive_roce(
        &mut self,
        index: u8,
        ethernet: &EthernetHeader,
        packet: &IpPacket<'_>,
        crc: &mut dyn Crc32,
        deliver: &mut Deliver<'_>,
    ) -> &mut u64 {
        let Some(transport) = packet.transport() else { return &mut self.counters.malformed };
        if packet.bytes.last_chunk() != Some(&frame::icrc(packet.bytes, crc)) {
            return &mut self.counters.bad_icrc;
        }
        let Ok(mut arrival) = Arrival::new(1, transport, Some(&packet.ip)) else {
            return &mut self.counters.malformed;
        };
        arrival.source =
            arrival.source.with_vlan(ethernet.vlan).with_service_level(ethernet.priority);
        arrival.is_marked = packet.ip.traffic_class() & 3 == CONGESTION_EXPERIENCED;
        if deliver(&arrival, &pkey).is_err() {
            return &mut self.counters.refused;
        }
        // So the answer need not wait for ARP, and goes back by the router that brought this.
        self.neighbours.learn(self.now, &(index, packet.ip.source()), ethernet.source);
        &mut self.counters.delivered
    }

    fn discover(&mut self, message: &Message, vlan: Option<u16>) -> Outcome {
        let own = self.index_of(message.target, vlan);
        // Any message brings up to date a host that is known, as when its address has moved.
        for (index, address) in (0..u8::MAX).zip(&self.addresses) {
            let host = &(index, message.sender);
            let is_on_vlan = address.is_some_and(|address| address.vlan == vlan);
            if is_on_vlan && (own == Some(index) || self.neighbours.has(host)) {
                self.neighbours.learn(self.now, host, message.sender_mac);
            }
        }
        match own {
            Some(_) if message.is_request => Outcome::Answer(message.reply(self.mac), vlan),
            _ => Outcome::PassOn,
        }
    }
}
