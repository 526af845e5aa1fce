//! The messages of ARP (RFC 826) and of IPv6's neighbour discovery (RFC 4861), as one.

use mad_core::wire::{Gid, Grh};

use super::frame::{self, ARP, BROADCAST, EthernetHeader, IpPacket, Mac, gid_of, ipv4_of};
use crate::packet::{copy, put, take};

/// Ethernet and IPv4, their lengths, and the high byte of the operation.
const ARP_PREFIX: [u8; 7] = [0, 1, 8, 0, 6, 4, 0];
const ARP_LEN: usize = 28;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// With one option, which has the sender's MAC address.
const ICMP_LEN: usize = 32;
/// It shows that no router has passed the message on.
const HOP_LIMIT: u8 = 255;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;

/// A request for the MAC address of `target`, or the reply of `sender` to one.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub(super) is_request: bool,
    pub(super) sender: Gid,
    pub(super) sender_mac: Mac,
    pub(super) target: Gid,
    /// It means nothing in a request.
    pub(super) target_mac: Mac,
}

impl Message {
    pub(super) fn parse_arp(mut bytes: &[u8]) -> Option<Self> {
        let rest = &mut bytes;
        let is_known = rest.len() >= ARP_LEN && take(rest) == ARP_PREFIX;
        let ([operation], sender_mac, sender) = (take(rest), take(rest), gid_of(take(rest)));
        let (target_mac, target) = (take(rest), gid_of(take(rest)));
        let message = Self { is_request: operation == 1, sender, sender_mac, target, target_mac };
        (is_known && matches!(operation, 1 | 2)).then_some(message)
    }

    pub(super) fn parse_icmp(ethernet: &EthernetHeader, packet: &IpPacket<'_>) -> Option<Self> {
        let (ip, (&[kind @ (SOLICITATION | ADVERTISEMENT), 0, ..], rest)) =
            (&packet.ip, packet.payload.split_first_chunk::<8>()?)
        else {
            return None;
        };
        let (&subject, mut options) = rest.split_first_chunk()?;
        let is_sound = ip.next_header() == ICMPV6 && ip.hop_limit() == HOP_LIMIT;
        let subject = Some(Gid::from_octets(subject)).filter(|&gid| ipv4_of(gid).is_none())?;
        (is_sound && frame::payload_checksum(ip, packet.payload) == 0).then_some(())?;
        let (is_request, mut sender_mac) = (kind == SOLICITATION, ethernet.source);
        while let Some(&[option, units, ref mac @ ..]) = options.first_chunk::<8>() {
            if option == if is_request { 1 } else { 2 } {
                sender_mac = *mac;
            }
            options = options.get(usize::from(units) * 8..).filter(|_| units != 0)?;
        }
        let (sender, target) =
            if is_request { (ip.source(), subject) } else { (subject, ip.destination()) };
        Some(Self { is_request, sender, sender_mac, target, target_mac: ethernet.destination })
    }

    pub(super) fn reply(&self, own: Mac) -> Self {
        Self {
            is_request: false,
            sender: self.target,
            sender_mac: own,
            target: self.sender,
            target_mac: self.sender_mac,
        }
    }

    /// The destination of an IPv6 message: a solicited node's group, or all nodes if a host is
    /// checking that an address is free.
    fn destination(&self) -> [u8; 16] {
        let target = self.target.octets();
        let [.., x, y, z] = target;
        match self.is_request {
            true => [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, x, y, z],
            false if target == [0; 16] => [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1],
            false => target,
        }
    }

    /// Its frame's header, and its own length.
    pub(super) fn framing(&self, vlan: Option<u16>) -> (EthernetHeader, usize) {
        let (ether_type, destination, len) = match (ipv4_of(self.sender), self.destination()) {
            (Some(_), _) => {
                (ARP, if self.is_request { BROADCAST } else { self.target_mac }, ARP_LEN)
            }
            (None, ip) => {
                let mac = match ip {
                    [0xff, .., w, x, y, z] => [0x33, 0x33, w, x, y, z],
                    _ => self.target_mac,
                };
                (EthernetHeader::type_for(self.sender), mac, Grh::LEN + ICMP_LEN)
            }
        };
        (
            EthernetHeader { destination, source: self.sender_mac, vlan, priority: 0, ether_type },
            len,
        )
    }

    pub(super) fn write(&self, mut into: &mut [u8]) {
        let operation = if self.is_request { 1 } else { 2 };
        if let Some((sender, target)) = ipv4_of(self.sender).zip(ipv4_of(self.target)) {
            let parts: [&[u8]; 6] =
                [&ARP_PREFIX, &[operation], &self.sender_mac, &sender, &self.target_mac, &target];
            return parts.iter().for_each(|part| put(&mut into, part));
        }
        let mut ip = Grh::default();
        ip.set_version(Grh::VERSION)
            .set_payload_len(ICMP_LEN as u16)
            .set_next_header(ICMPV6)
            .set_hop_limit(HOP_LIMIT)
            .set_source(self.sender)
            .set_destination(Gid::from_octets(self.destination()));
        let (kind, flags, subject) = match self.is_request {
            true => (SOLICITATION, 0, self.target),
            false if ip.destination() == self.target => {
                (ADVERTISEMENT, SOLICITED | OVERRIDE, self.sender)
            }
            false => (ADVERTISEMENT, OVERRIDE, self.sender),
        };
        let mut icmp = [0; ICMP_LEN];
        let (parts, mut rest): ([&[u8]; 4], _) = (
            [
                &[kind, 0, 0, 0, flags, 0, 0, 0],
                &subject.octets(),
                &[operation, 1],
                &self.sender_mac,
            ],
            &mut icmp[..],
        );
        parts.iter().for_each(|part| put(&mut rest, part));
        [icmp[2], icmp[3]] = frame::payload_checksum(&ip, &icmp).to_be_bytes();
        copy(frame::write_ip(&ip, into), &icmp);
    }
}
