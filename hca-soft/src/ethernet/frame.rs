//! Ethernet, IP and UDP headers, and RoCE v2's ICRC over them.
//!
//! smoltcp's own views index their bytes, so a program that used them could not be shown by its
//! linker to have no panic. An IP header of either version is kept as a GRH, which is IPv6's.

use mad_core::wire::{Bth, Gid, Grh};

use crate::packet::{Crc32, copy, put, take};

pub(super) type Mac = [u8; 6];

pub(super) const BROADCAST: Mac = [0xff; 6];
pub(super) const IPV4: u16 = 0x0800;
pub(super) const ARP: u16 = 0x0806;
const VLAN: u16 = 0x8100;
const IPV6: u16 = 0x86dd;
pub(super) const UDP: u8 = 17;
pub(super) const ROCE_PORT: u16 = 4791;

pub(super) const ETHERNET_LEN: usize = 14;
/// Without the FCS. Not every NIC pads.
const SHORTEST_FRAME: usize = 60;
const IPV4_LEN: usize = 20;
pub(super) const UDP_LEN: usize = 8;
pub(super) const ICRC_LEN: usize = 4;
const DONT_FRAGMENT: u8 = 0x40;

/// What a GID has before an IPv4 address.
const MAPPED: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

pub(super) fn ipv4_of(gid: Gid) -> Option<[u8; 4]> {
    let [prefix @ .., a, b, c, d] = gid.octets();
    (prefix == MAPPED).then_some([a, b, c, d])
}

#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
pub(super) fn gid_of(ipv4: [u8; 4]) -> Gid {
    Gid::from_octets(core::net::Ipv4Addr::from(ipv4).to_ipv6_mapped().octets())
}

#[derive(Clone, Copy)]
pub(super) struct EthernetHeader {
    pub(super) destination: Mac,
    pub(super) source: Mac,
    /// A tag with VLAN 0 only carries a priority, and counts as none.
    pub(super) vlan: Option<u16>,
    pub(super) priority: u8,
    pub(super) ether_type: u16,
}

impl EthernetHeader {
    pub(super) fn type_for(address: Gid) -> u16 {
        if ipv4_of(address).is_some() { IPV4 } else { IPV6 }
    }

    /// The header, and what follows it. A frame that is too short has type 0.
    pub(super) fn parse(mut frame: &[u8]) -> (Self, &[u8]) {
        let rest = &mut frame;
        let (destination, source) = (take(rest), take(rest));
        let (mut ether_type, mut tag) = (u16::from_be_bytes(take(rest)), 0);
        if ether_type == VLAN {
            (tag, ether_type) = (u16::from_be_bytes(take(rest)), u16::from_be_bytes(take(rest)));
        }
        let (vlan, priority) = (Some(tag & 0xfff).filter(|&id| id != 0), (tag >> 13) as u8);
        (Self { destination, source, vlan, priority, ether_type }, frame)
    }

    pub(super) fn frame_len(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(ETHERNET_LEN + self.vlan.map_or(0, |_| 4)).max(SHORTEST_FRAME)
    }

    /// Writes it and the padding, and gives the place of the payload.
    pub(super) fn write<'a>(&self, mut frame: &'a mut [u8], payload_len: usize) -> &'a mut [u8] {
        let rest = &mut frame;
        put(rest, &self.destination);
        put(rest, &self.source);
        if let Some(id) = self.vlan {
            let tag = u16::from(self.priority & 7) << 13 | id;
            put(rest, &(u32::from(VLAN) << 16 | u32::from(tag)).to_be_bytes());
        }
        put(rest, &self.ether_type.to_be_bytes());
        let (payload, padding) = frame.split_at_mut_checked(payload_len).unwrap_or_default();
        padding.fill(0);
        payload
    }
}

/// The Internet checksum of some parts, of which only the last may have an odd length.
pub(super) fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0u32;
    for part in parts {
        for (place, &byte) in part.iter().enumerate() {
            sum = sum.wrapping_add(u32::from(byte) << if place % 2 == 0 { 8 } else { 0 });
        }
    }
    sum = (sum & 0xffff) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}

/// The checksum of UDP or ICMPv6, with its pseudo-header. It is 0 over a sound packet.
pub(super) fn payload_checksum(ip: &Grh, payload: &[u8]) -> u16 {
    // The `ffff` of a mapped IPv4 address adds nothing to such a sum.
    let ([high, low], addresses) = (ip.payload_len().to_be_bytes(), ip.as_bytes().get(8..));
    checksum(&[addresses.unwrap_or_default(), &[0, ip.next_header(), high, low], payload])
}

/// A whole IP packet with no options.
pub(super) struct IpPacket<'a> {
    pub(super) ip: Grh,
    /// From its header on, without the frame's padding.
    pub(super) bytes: &'a [u8],
    pub(super) payload: &'a [u8],
}

impl<'a> IpPacket<'a> {
    /// `None` for a fragment too.
    pub(super) fn parse(ether_type: u16, bytes: &'a [u8]) -> Option<Self> {
        let (ip, header_len) = match ether_type {
            IPV4 => (parse_ipv4(bytes.first_chunk()?)?, IPV4_LEN),
            IPV6 => {
                let is_sound = |ip: &Grh| {
                    let is_mapped = ipv4_of(ip.source()).or(ipv4_of(ip.destination())).is_some();
                    ip.version() == Grh::VERSION && !is_mapped
                };
                (Grh::from_prefix(bytes).filter(is_sound)?, Grh::LEN)
            }
            _ => return None,
        };
        let bytes = bytes.get(..header_len + usize::from(ip.payload_len()))?;
        Some(Self { ip, bytes, payload: bytes.get(header_len..)? })
    }

    pub(super) fn is_roce(&self) -> bool {
        self.ip.next_header() == UDP && self.payload.get(2..4) == Some(&ROCE_PORT.to_be_bytes())
    }

    /// The bytes from the BTH through the padding, if the UDP header agrees with the packet.
    pub(super) fn transport(&self) -> Option<&'a [u8]> {
        let (&[.., high, low, sum_high, sum_low], rest) =
            self.payload.split_first_chunk::<UDP_LEN>()?;
        let is_sound = u16::from_be_bytes([high, low]) == self.ip.payload_len()
            && rest.len().is_multiple_of(4)
            && ([sum_high, sum_low] == [0; 2] || payload_checksum(&self.ip, self.payload) == 0);
        rest.get(..rest.len().checked_sub(ICRC_LEN)?).filter(|_| is_sound)
    }
}

fn parse_ipv4(header: &[u8; IPV4_LEN]) -> Option<Grh> {
    let &[0x45, class, high, low, _, _, flags, 0, ttl, protocol, _, _, a, b, c, d, e, f, g, h] =
        header
    else {
        return None;
    };
    let mut ip = Grh::default();
    ip.set_version(Grh::VERSION)
        .set_traffic_class(class)
        .set_payload_len(u16::from_be_bytes([high, low]).checked_sub(IPV4_LEN as u16)?)
        .set_next_header(protocol)
        .set_hop_limit(ttl)
        .set_source(gid_of([a, b, c, d]))
        .set_destination(gid_of([e, f, g, h]));
    (flags & !DONT_FRAGMENT == 0 && checksum(&[header]) == 0).then_some(ip)
}

/// The length of an IP packet with this header.
pub(super) fn ip_len(ip: &Grh) -> usize {
    usize::from(ip.payload_len()) + ipv4_of(ip.source()).map_or(Grh::LEN, |_| IPV4_LEN)
}

/// Writes an IP header, and gives what follows it.
pub(super) fn write_ip<'a>(ip: &Grh, mut into: &'a mut [u8]) -> &'a mut [u8] {
    match ipv4_of(ip.source()).zip(ipv4_of(ip.destination())) {
        Some(([a, b, c, d], [e, f, g, h])) => {
            let ([high, low], class) = ((ip_len(ip) as u16).to_be_bytes(), ip.traffic_class());
            let (ttl, protocol) = (ip.hop_limit(), ip.next_header());
            let mut header = [
                0x45,
                class,
                high,
                low,
                0,
                0,
                DONT_FRAGMENT,
                0,
                ttl,
                protocol,
                0,
                0,
                a,
                b,
                c,
                d,
                e,
                f,
                g,
                h,
            ];
            [header[10], header[11]] = checksum(&[&header]).to_be_bytes();
            put(&mut into, &header);
        }
        None => put(&mut into, ip.as_bytes()),
    }
    into
}

/// The ICRC of a whole IP packet that ends in its place. Eight bytes stand for an LRH, and they and
/// all that a router may change count as ones.
pub(super) fn icrc(packet: &[u8], crc: &mut dyn Crc32) -> [u8; ICRC_LEN] {
    const LRH: usize = 8;
    const REST: usize = UDP_LEN + Bth::LEN;
    let mut head = [0; LRH + Grh::LEN + REST];
    head[..LRH].fill(0xff);
    copy(&mut head[LRH..], packet);
    let (ip_len, variant): (_, &[usize]) = match head[LRH] >> 4 {
        4 => (IPV4_LEN, &[1, 8, 10, 11, IPV4_LEN + 6, IPV4_LEN + 7, IPV4_LEN + UDP_LEN + 4]),
        _ => {
            head[LRH] |= 0x0f;
            (Grh::LEN, &[1, 2, 3, 7, Grh::LEN + 6, Grh::LEN + 7, Grh::LEN + UDP_LEN + 4])
        }
    };
    for &place in variant {
        if let Some(byte) = head.get_mut(LRH + place) {
            *byte = 0xff;
        }
    }
    let rest = packet.get(ip_len + REST..packet.len().saturating_sub(ICRC_LEN));
    let head = head.get(..LRH + ip_len + REST);
    crc.checksum(head.unwrap_or_default(), rest.unwrap_or_default()).to_le_bytes()
}
