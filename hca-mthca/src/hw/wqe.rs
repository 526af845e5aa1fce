//! The segments of a work queue entry.
//!
//! A WQE does not hold its own opcode or size. Those are in the link of the WQE before it, and in
//! the doorbell for the first of a chain.

/// Segments, and the sizes in links and doorbells, come in units of this many bytes.
pub(crate) const UNIT: u32 = 16;
/// A size has six bits, below the address in the same word.
pub(crate) const SIZE_MASK: u32 = 0x3f;
pub(crate) const MAX_WQE_LEN: u32 = SIZE_MASK * UNIT;
/// The most that fit the largest power of two.
pub(crate) const MAX_SRQ_SEGMENTS: u32 = 31;

/// The exponent of the room for a WQE of this size. Its address has no low six bits.
pub(crate) const fn log_stride(units: u32) -> u8 {
    super::log2_ceil((if units < 4 { 4 } else { units }).wrapping_mul(UNIT))
}

pub(crate) mod opcode {
    pub(crate) const WRITE: u8 = 0x08;
    pub(crate) const SEND: u8 = 0x0a;
    /// Added to either of those.
    pub(crate) const WITH_IMMEDIATE: u8 = 0x01;
    pub(crate) const READ: u8 = 0x10;
    pub(crate) const COMPARE_SWAP: u8 = 0x11;
    pub(crate) const FETCH_ADD: u8 = 0x12;
}

/// Words 0 and 1, which describe the next WQE.
pub(crate) mod link {
    /// The offset of the word that has the size and these two flags.
    pub(crate) const SIZE_WORD: u32 = 4;
    /// The next WQE comes with a doorbell of its own, so the card stops here.
    pub(crate) const OWN_DOORBELL: u32 = 1 << 7;
    pub(crate) const FENCE: u32 = 1 << 6;
    /// The card mishandles a receive whose first word is zero.
    pub(crate) const RECEIVE_MARK: u32 = 1;
}

/// The fence has another place in a doorbell than in a link.
pub(crate) const DOORBELL_FENCE: u32 = 1 << 5;
/// A receive doorbell has 8 bits for its count, in which 0 stands for this.
pub(crate) const RECEIVES_PER_DOORBELL: u32 = 256;

layout! {
    /// The first segment. It is written with an empty link.
    Control[16] {
        0x08 => FLAGS: u32,
        /// On QP0 and QP1, the DLID in the upper half.
        0x0c => IMMEDIATE: u32,
    }
}

impl Control {
    /// Linux sets it on every send but those of QP0 and QP1.
    pub(crate) const ALWAYS: u32 = 1;
    pub(crate) const SOLICITED: u32 = 1 << 1;
    pub(crate) const SIGNALED: u32 = 1 << 3;
    /// The card keeps the header's SLID, instead of adding the port's LID to the path bits.
    pub(crate) const KEEP_SLID: u32 = 1 << 16;
    pub(crate) const VL15: u32 = 1 << 17;
}

layout! {
    RemoteSegment[16] {
        0x00 => ADDRESS: u64,
        0x08 => KEY: u32,
    }
}

layout! {
    AtomicSegment[16] {
        0x00 => SWAP_OR_ADD: u64,
        0x08 => COMPARE: u64,
    }
}

layout! {
    DatagramSegment[48] {
        0x04 => VECTOR_KEY: u32,
        0x08 => VECTOR_ADDRESS: u64,
        0x20 => QPN: u32,
        0x24 => QKEY: u32,
    }
}

layout! {
    DataSegment[16] {
        /// Zero means 2 GiB.
        0x00 => COUNT: u32,
        0x04 => KEY: u32,
        0x08 => ADDRESS: u64,
    }
}

impl DataSegment {
    /// In the count: the bytes follow it in the WQE.
    pub(crate) const INLINE: u32 = 1 << 31;
    pub(crate) const INLINE_HEADER_LEN: u32 = 4;

    /// What ends a list that is shorter than an SRQ's WQE.
    pub(crate) fn end_of_list() -> Self {
        Self::new(0x100, 0, 0)
    }

    pub(crate) fn new(key: u32, address: u64, count: u32) -> Self {
        let mut segment = Self::ZERO;
        *segment.set(Self::COUNT, count).set(Self::KEY, key).set(Self::ADDRESS, address)
    }
}
