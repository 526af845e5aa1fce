//! Where things lie in a QP's buffer.

use mad_core::driver::{Completions, QueueDepths};
use mad_core::qp::QpType;
use mad_core::wire::Mad;

use super::ring::{Ring, Side};
use crate::hw::address::{AddressVector, Headers};
use crate::hw::wqe::{DataSegment, DatagramSegment, UNIT, log_stride};

/// Policy: the sends that QP0 and QP1 keep for the firmware's traps. It repeats one that is lost.
pub(crate) const TRAP_SLOTS: u32 = 2;

/// Each send of QP0 and QP1 has room for its headers and then its MAD.
const HEADER_ROOM: u32 = (Headers::MAX_LEN as u32).next_multiple_of(8);
const PACKET_ROOM: u32 = HEADER_ROOM + Mad::LEN as u32;

const fn max(a: u32, b: u32) -> u32 {
    if a > b { a } else { b }
}

/// What a QP must hold, already checked against the card's limits.
pub(crate) struct Shape {
    pub qp_type: QpType,
    pub sends: u32,
    pub receives: u32,
    pub send_segments: u32,
    pub receive_segments: u32,
    pub inline: u32,
}

impl Shape {
    /// The most of a send WQE that is not data: a UD send's control and datagram segments.
    pub(crate) const MAX_OVERHEAD: u32 = UNIT + DatagramSegment::LEN as u32;

    pub(crate) const fn geometry(&self) -> Geometry {
        let inline = self.inline.wrapping_add(DataSegment::INLINE_HEADER_LEN).div_ceil(UNIT);
        // An atomic, which has four segments in all, fits the smallest stride.
        let overhead = match self.qp_type {
            QpType::Rc | QpType::Uc => 2,
            QpType::Ud => Self::MAX_OVERHEAD / UNIT,
            _ => 3,
        };
        let send_stride = log_stride(max(self.send_segments, inline).wrapping_add(overhead));
        let receive =
            Ring::new(0, log_stride(self.receive_segments.wrapping_add(1)), self.receives);
        let mask = 1u32.wrapping_shl(send_stride as u32).wrapping_sub(1);
        let send_start = receive.address(self.receives).wrapping_add(mask) & !mask;
        Geometry { receive, send: Ring::new(send_start, send_stride, self.sends) }
    }
}

/// A QP's two rings, which share one buffer: the receives first.
///
/// After its rings, a UD QP has an address vector for each send. QP0 and QP1 have a packet for each
/// send and then a buffer for each receive.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub receive: Ring,
    pub send: Ring,
}

impl Geometry {
    pub(crate) const fn slots(&self) -> u32 {
        self.send.entries.wrapping_add(self.receive.entries)
    }

    /// One queue's part of a table that has an entry for each slot.
    pub(crate) fn part<'a, T>(&self, side: Side, table: &'a mut [T]) -> &'a mut [T] {
        let parts = table.split_at_mut_checked(self.receive.entries as usize).unwrap_or_default();
        if side == Side::Receive { parts.0 } else { parts.1 }
    }

    /// The bytes of the whole buffer.
    pub(crate) const fn len(&self, qp_type: QpType) -> u32 {
        match qp_type {
            QpType::Rc | QpType::Uc => self.end(),
            QpType::Ud => self.vector_address(self.send.entries),
            _ => self.received_mad_address(self.receive.entries),
        }
    }

    const fn end(&self) -> u32 {
        self.send.address(self.send.entries)
    }

    pub(crate) const fn vector_address(&self, entry: u32) -> u32 {
        self.end().wrapping_add(entry.wrapping_mul(AddressVector::LEN as u32))
    }

    pub(crate) const fn headers_address(&self, entry: u32) -> u32 {
        self.end().wrapping_add(entry.wrapping_mul(PACKET_ROOM))
    }

    pub(crate) const fn sent_mad_address(&self, entry: u32) -> u32 {
        self.headers_address(entry).wrapping_add(HEADER_ROOM)
    }

    pub(crate) const fn received_mad_address(&self, entry: u32) -> u32 {
        let offset = entry.wrapping_mul(Completions::BUFFER_LEN as u32);
        self.headers_address(self.send.entries).wrapping_add(offset)
    }
}

/// The sizes of a port's queues. QP0 and QP1 are alike.
pub(crate) struct MadGeometry {
    pub qp: Geometry,
    pub cq_entries: u32,
    /// The entries that the CQ has beyond what both QPs can fill.
    pub cq_slack: u32,
}

impl MadGeometry {
    pub(crate) const fn new(depths: QueueDepths) -> Self {
        let shape = Shape {
            qp_type: QpType::Gsi,
            sends: (depths.send() as u32).wrapping_add(TRAP_SLOTS),
            receives: depths.receive() as u32,
            send_segments: 1,
            receive_segments: 1,
            inline: 0,
        };
        let qp = shape.geometry();
        // One entry always stays empty. A CQ takes a whole page anyway, which is 128 entries.
        let needed = qp.slots().wrapping_mul(2).wrapping_add(1);
        let cq_entries = max(needed.next_power_of_two(), 128);
        Self { qp, cq_entries, cq_slack: cq_entries.wrapping_sub(needed) }
    }
}
