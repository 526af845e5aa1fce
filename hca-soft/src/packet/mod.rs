//! Building, parsing and checking packets.
//!
//! [`Headers`] are the transport's, from the BTH on, and are the same on every link. A [`Packet`]
//! is InfiniBand's frame around them, from the LRH through the two CRCs.
//!
//! ```
//! use hca_soft::packet::{Headers, Packet, SoftCrc};
//! use mad_core::Route;
//! use mad_core::wire::*;
//!
//! let mad = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0);
//! let headers = Headers::datagram(Qpn::SMI, Qpn::SMI, PKey::DEFAULT, QKey::new(0));
//! let mut buffer = [0; 512];
//! let route = Route::to(Lid::new(2));
//! let sent = Packet::build(&mut buffer, Lid::new(1), &route, &headers, mad.as_bytes())?;
//!
//! let received = Packet::parse(sent.as_bytes())?;
//! received.check_crcs(&mut SoftCrc)?;
//! assert_eq!(received.lrh().virtual_lane(), Lrh::MANAGEMENT_LANE);
//! assert_eq!(received.mad(), Some(&mad));
//! # Ok::<(), hca_soft::packet::Error>(())
//! ```

mod crc;
mod frame;
mod headers;
pub mod opcode;
pub mod syndrome;

use core::fmt;

use zerocopy::IntoBytes;

pub use self::crc::{Crc32, SoftCrc};
pub use self::frame::{MAX_LEN, Packet, frame_len};
pub use self::headers::Headers;

/// What is wrong with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The bytes end within a header, or the buffer is too short to build it in.
    Short,
    /// It is not as long as its LRH or GRH says, or has a payload that its opcode forbids.
    Length,
    /// It is a raw packet, or a header has an unknown version.
    Unsupported,
    /// The variant CRC is not that of its bytes.
    Vcrc,
    /// The invariant CRC is not that of its bytes.
    Icrc,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Short => "there are too few bytes for the packet",
            Self::Length => "the packet's length is not what its headers say",
            Self::Unsupported => "the packet is raw, or a header has an unknown version",
            Self::Vcrc => "the packet's VCRC is wrong",
            Self::Icrc => "the packet's ICRC is wrong",
        })
    }
}

impl core::error::Error for Error {}

/// Copies as many bytes as both have. In a build for size `copy_from_slice` would keep its panic.
#[inline]
pub(crate) fn copy(into: &mut [u8], from: &[u8]) {
    let _ = from.get(..into.len()).unwrap_or(from).write_to_prefix(into);
}

/// Takes bytes off the front, or gives zeros if there are too few.
#[inline]
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let Some((taken, rest)) = bytes.split_first_chunk() else { return [0; N] };
    *bytes = rest;
    *taken
}

/// Writes bytes at the front and moves past them, if they fit.
#[cfg_attr(target_pointer_width = "64", inline(always))]
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
pub(crate) fn put(into: &mut &mut [u8], bytes: &[u8]) {
    if let Some(place) = into.split_off_mut(..bytes.len()) {
        copy(place, bytes);
    }
}
