//! The names of ports, queue pairs and partitions.

use core::fmt::{self, Write};

use super::field::{Field, Span, copy_prefix};

/// A local identifier: a port's address within its subnet.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lid(u16);

impl Lid {
    /// Zero, which a port has until a subnet manager gives it a LID.
    pub const UNASSIGNED: Self = Self(0);
    /// The highest unicast LID, 49,151.
    pub const LAST_UNICAST: Self = Self(0xbfff);
    /// The LID that every port accepts on QP0.
    pub const PERMISSIVE: Self = Self(0xffff);

    /// The LID with these 16 bits.
    pub const fn new(lid: u16) -> Self {
        Self(lid)
    }

    /// The 16 bits that stand for it in a local route header.
    pub const fn get(self) -> u16 {
        self.0
    }

    /// Whether it can name one port.
    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && self.0 <= Self::LAST_UNICAST.0
    }

    /// Whether it names a multicast group.
    pub const fn is_multicast(self) -> bool {
        self.0 > Self::LAST_UNICAST.0 && self.0 != Self::PERMISSIVE.0
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

debug_as_display!(Lid);
scalar_field!(Lid, u16, Self, Lid::get);

macro_rules! hex_id {
    ($(#[$meta:meta])* $name:ident($raw:ty), $mask:expr, $format:literal) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($raw);

        impl $name {
            /// Wraps a number.
            pub const fn new(value: $raw) -> Self {
                Self(value & $mask)
            }

            /// The number.
            pub const fn get(self) -> $raw {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        debug_as_display!($name);
        scalar_field!($name, $raw, Self, $name::get);
    };
}

hex_id! {
    /// A globally unique identifier of a node, a port or a system.
    Guid(u64), u64::MAX, "{:#018x}"
}

hex_id! {
    /// Names what a connection is for, as a port number does in TCP.
    ServiceId(u64), u64::MAX, "{:#x}"
}

hex_id! {
    /// A queue pair number. Only the low 24 bits are kept.
    Qpn(u32), 0xff_ffff, "{:#x}"
}

impl Qpn {
    /// QP0, the subnet management interface.
    pub const SMI: Self = Self(0);
    /// QP1, the general services interface.
    pub const GSI: Self = Self(1);
    /// The destination QP of every multicast packet.
    pub const MULTICAST: Self = Self(0xff_ffff);
}

hex_id! {
    /// The key that a datagram must carry to be accepted by a queue pair.
    QKey(u32), u32::MAX, "{:#010x}"
}

impl QKey {
    /// The well-known key of QP1.
    pub const GSI: Self = Self(0x8001_0000);

    /// The key that a send with this key carries: one with bit 31 set selects the QP's own.
    #[must_use]
    pub const fn or_own(self, own: Self) -> Self {
        if self.0 & 1 << 31 == 0 { self } else { own }
    }
}

hex_id! {
    /// A partition key: 15 bits that name the partition, and one for full membership.
    PKey(u16), u16::MAX, "{:#06x}"
}

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);

    /// The low 15 bits. Zero is no partition.
    pub const fn partition(self) -> u16 {
        self.0 & 0x7fff
    }

    /// Whether the holder may talk to limited members.
    pub const fn is_full_member(self) -> bool {
        self.0 & 0x8000 != 0
    }

    /// Whether holders of the two keys may talk: one partition, and at least one full member.
    pub const fn admits(self, other: Self) -> bool {
        self.partition() != 0
            && self.partition() == other.partition()
            && (self.is_full_member() || other.is_full_member())
    }
}

/// A global identifier: a subnet prefix and a port's GUID, or a multicast group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// The subnet prefix that a port has until a subnet manager sets another.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

    /// The GID of a port.
    pub const fn new(prefix: u64, guid: Guid) -> Self {
        Self(((prefix as u128) << 64 | guid.0 as u128).to_be_bytes())
    }

    /// The GID with these wire bytes.
    pub const fn from_octets(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// Its wire bytes.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The upper half.
    pub const fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The lower half.
    pub const fn guid(self) -> Guid {
        Guid(u128::from_be_bytes(self.0) as u64)
    }
}

/// As an IPv6 address. `Ipv6Addr` would do it, and bring calls to `panic` into the image.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups =
            || (0..8usize).zip(self.0.as_chunks().0.iter().map(|&g| u16::from_be_bytes(g)));
        // The first of the longest runs of two or more zeros is left out.
        let (mut gap, mut start) = (0..0, 0);
        for (place, group) in groups() {
            let end = place.wrapping_add(1);
            if group != 0 {
                start = end;
            } else if (start..end).len() > gap.len().max(1) {
                gap = start..end;
            }
        }
        let mut text = heapless::String::<39>::new();
        for (place, group) in groups() {
            if !gap.contains(&place) {
                let separator = if place == 0 || place == gap.end { "" } else { ":" };
                write!(text, "{separator}{group:x}")?;
            } else if place == gap.start {
                text.write_str("::")?;
            }
        }
        f.pad(&text)
    }
}

debug_as_display!(Gid);

impl Field for Gid {
    const BITS: usize = 128;

    fn read(bytes: &[u8], span: Span) -> Self {
        let mut gid = Self::default();
        copy_prefix(&mut gid.0, bytes.get(span.byte_range()).unwrap_or_default());
        gid
    }

    fn write(self, bytes: &mut [u8], span: Span) {
        copy_prefix(bytes.get_mut(span.byte_range()).unwrap_or_default(), &self.0);
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    #[test]
    fn a_gid_prints_as_an_ipv6_address_wherever_its_zeros_are() {
        for zeros in 0..=u8::MAX {
            let groups =
                [0, 1, 2, 3, 4, 5, 6, 7].map(|at| u16::from(zeros >> at & 1) * (0xfe80 >> at));
            let address = core::net::Ipv6Addr::from(groups);
            let gid = Gid::from_octets(address.octets());
            assert_eq!(std::format!("{gid:>40}"), std::format!("{address:>40}"));
        }
    }
}
