//! Packet sequence numbers, and how a message is cut into packets.

use mad_core::verbs::QpStatus;

pub(super) const MAX_MESSAGE_LEN: u32 = 1 << 31;

/// A PSN. They wrap at 24 bits, so two are compared by their distance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sequence(pub(super) u32);

impl Sequence {
    const MASK: u32 = 0xff_ffff;

    pub(super) fn plus(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count) & Self::MASK)
    }

    pub(super) fn previous(self) -> Self {
        self.plus(Self::MASK)
    }

    /// How far this is after `earlier`, going forwards.
    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MASK
    }

    pub(super) fn is_before(self, other: Self) -> bool {
        self.since(other) > Self::MASK / 2
    }
}

/// A path MTU, as a power of two.
#[derive(Clone, Copy)]
pub(super) struct PathMtu(u32);

impl PathMtu {
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn of(status: &QpStatus) -> Self {
        Self(7 + u32::from(status.path_mtu().get()).clamp(1, 5))
    }

    pub(super) fn bytes(self) -> u32 {
        1 << self.0
    }

    /// The packets that a message takes.
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(super) fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.0) + 1
    }

    /// Where the packet at an index starts in its message.
    pub(super) fn offset(self, index: u32) -> u32 {
        index << self.0
    }

    /// The payload of the packet at an index of a message.
    pub(super) fn payload(self, len: u32, index: u32) -> usize {
        len.saturating_sub(self.offset(index)).min(self.bytes()) as usize
    }
}
