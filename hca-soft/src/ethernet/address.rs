//! A port's IP addresses.

use core::net::IpAddr;

use mad_core::wire::Gid;

use super::frame::{gid_of, ipv4_of};

pub(super) fn gid_of_ip(ip: IpAddr) -> Gid {
    match ip {
        IpAddr::V4(ip) => gid_of(ip.octets()),
        IpAddr::V6(ip) => Gid::from_octets(ip.octets()),
    }
}

/// One of a port's IP addresses, and how it reaches others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct IpAddress {
    /// Of the GID.
    prefix_len: u8,
    pub(super) gateway: Option<Gid>,
    pub(super) vlan: Option<u16>,
    pub(super) gid: Gid,
}

impl IpAddress {
    /// An address whose subnet shares its first `prefix_len` bits.
    pub fn new(ip: IpAddr, prefix_len: u8) -> Self {
        let gid = gid_of_ip(ip);
        let prefix_len = prefix_len.saturating_add(ipv4_of(gid).map_or(0, |_| 96)).min(128);
        Self { prefix_len, gateway: None, vlan: None, gid }
    }

    /// The router, of the same IP version, for hosts outside the subnet.
    pub fn gateway(mut self, router: IpAddr) -> Self {
        self.gateway = Some(gid_of_ip(router));
        self
    }

    /// The VLAN with which its frames are tagged, from 1 to 4,094.
    pub const fn vlan(mut self, id: u16) -> Self {
        self.vlan = Some(id);
        self
    }

    pub(super) fn ip(&self) -> IpAddr {
        ipv4_of(self.gid).map_or(self.gid.octets().into(), IpAddr::from)
    }

    pub(super) fn is_unicast(&self) -> bool {
        match ipv4_of(self.gid) {
            Some([first, ..]) => (1..224).contains(&first),
            None => self.gid != Gid::default() && self.gid.octets()[0] != 0xff,
        }
    }

    pub(super) fn has_version_of(&self, other: Gid) -> bool {
        ipv4_of(self.gid).is_some() == ipv4_of(other).is_some()
    }

    pub(super) fn is_in_subnet(&self, other: Gid) -> bool {
        let (own, theirs) = (self.gid.octets(), other.octets());
        let is_same = |bit: u8| {
            let place = usize::from(bit / 8);
            own.get(place).zip(theirs.get(place)).is_some_and(|(a, b)| (a ^ b) << (bit % 8) < 0x80)
        };
        self.has_version_of(other) && (0..self.prefix_len).all(is_same)
    }

    pub(super) fn next_hop(&self, to: Gid) -> Option<Gid> {
        if self.is_in_subnet(to) {
            Some(to)
        } else {
            self.gateway.filter(|_| self.has_version_of(to))
        }
    }
}
