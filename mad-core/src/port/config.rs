//! How large a port is, and how it behaves.

use super::rmpp::{ENGINE, Engine};
use crate::driver::QueueDepths;

/// The least data that an RMPP segment of any class carries.
const LEAST_DATA_LEN: usize = 192;

/// The blocks that hold this much data of any class. The bound keeps a length within 32 bits.
pub(super) const fn blocks_for(bytes: usize) -> u32 {
    let blocks = bytes.div_ceil(LEAST_DATA_LEN);
    if blocks > 1 << 24 { 1 << 24 } else { blocks as u32 }
}

pub(super) const fn bytes_of(blocks: u32) -> usize {
    (blocks as usize).saturating_mul(LEAST_DATA_LEN)
}

/// The sizes of a port's tables, and so of its arena.
///
/// Each send, receive, reply and transfer costs about 400 bytes, and each agent about 100.
///
/// ```
/// use mad_core::Limits;
///
/// const LIMITS: Limits = Limits::SMALL.with_sends(32);
/// let arena = [0u8; LIMITS.arena_len()];
/// ```
///
/// | When these run out | Then |
/// |---|---|
/// | [`sends`](Self::sends) | `send` says `TooManySends` |
/// | An agent's quota of [`receives`](Self::receives) | Its requests are dropped and counted |
/// | [`replies`](Self::replies) | The reply is dropped and counted |
/// | [`transfers`](Self::transfers) | A finished one is forgotten, or else the new one is stopped |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(super) agents: u32,
    pub(super) sends: u32,
    pub(super) receives: u32,
    pub(super) replies: u32,
    pub(super) blocks: u32,
    transfers: u32,
    /// Only limits with blocks name it, so that a program with none does not link RMPP.
    pub(super) rmpp: Option<&'static Engine>,
}

impl Limits {
    /// For firmware, in less than 8 KiB: 4 agents, 4 sends, 6 receives, 4 replies and no RMPP.
    /// That serves an SMA, a PMA and an agent or two. With an SA client and a CM too, add agents
    /// and receives.
    pub const SMALL: Self =
        Self { agents: 4, sends: 4, receives: 6, replies: 4, blocks: 0, transfers: 2, rmpp: None };
    /// For a host: 16 agents, 256 sends, 512 receives, 128 replies, 64 transfers and 1,152 KiB of
    /// long messages.
    pub const DEFAULT: Self =
        Self { agents: 16, sends: 256, receives: 512, replies: 128, transfers: 64, ..Self::SMALL }
            .with_long_bytes(1152 << 10);
    /// The most that any count can be, 1,048,576. A higher one is lowered to this.
    pub const MAX: usize = 1 << 20;

    const fn bounded(count: usize) -> u32 {
        (if count > Self::MAX { Self::MAX } else { count }) as u32
    }

    /// The agents that can be registered at once. The SMA, the PMA, the SA client and the CM take
    /// one each.
    pub const fn agents(&self) -> usize {
        self.agents as usize
    }

    /// The sends that can be open at once, each from [`Port::send`](crate::Port::send) until its
    /// [`SendDone`](crate::SendDone) is taken. A response is kept in its request's place.
    pub const fn sends(&self) -> usize {
        self.sends as usize
    }

    /// The received requests that can wait for their agents, who divide them as quotas.
    pub const fn receives(&self) -> usize {
        self.receives as usize
    }

    /// The MADs that the port can have under way for itself: the replies of the firmware, the SMA
    /// and the PMA, and "unsupported". They are apart so that no agent can crowd them out.
    pub const fn replies(&self) -> usize {
        self.replies as usize
    }

    /// The data that RMPP transfers can hold at once, going out and coming in together. The arena
    /// needs a sixth more, and touches it only when it is used.
    pub const fn long_bytes(&self) -> usize {
        bytes_of(self.blocks)
    }

    /// The RMPP transfers that can come in at once. Places that are not needed for that remember
    /// finished ones, so that a repeat is not delivered again.
    pub const fn transfers(&self) -> usize {
        self.transfers as usize
    }

    /// A port with no room for their data keeps no places for transfers.
    pub(super) const fn transfer_places(&self) -> u32 {
        if self.blocks == 0 { 0 } else { self.transfers }
    }

    /// Changes [`long_bytes`](Self::long_bytes), to at most 3 GiB.
    #[must_use]
    pub const fn with_long_bytes(self, bytes: usize) -> Self {
        Self {
            blocks: blocks_for(bytes),
            rmpp: if bytes == 0 { None } else { Some(&ENGINE) },
            ..self
        }
    }

    setters! {
        /// Changes [`transfers`](Self::transfers).
        with_transfers(count: usize) => transfers = Self::bounded(count);
        /// Changes [`agents`](Self::agents).
        with_agents(count: usize) => agents = Self::bounded(count);
        /// Changes [`sends`](Self::sends).
        with_sends(count: usize) => sends = Self::bounded(count);
        /// Changes [`receives`](Self::receives).
        with_receives(count: usize) => receives = Self::bounded(count);
        /// Changes [`replies`](Self::replies). There is always at least one.
        with_replies(count: usize) => replies = if count == 0 { 1 } else { Self::bounded(count) };
    }

    /// Whether a port with the `old` limits can move to these.
    pub(super) fn holds(&self, old: &Self, has_long_message: bool) -> bool {
        self.agents >= old.agents
            && self.sends >= old.sends
            && self.receives >= old.receives
            && self.replies >= old.replies
            && self.transfers >= old.transfers
            && self.blocks >= if has_long_message { old.blocks } else { old.blocks.min(1) }
    }

    /// The larger of each limit.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            agents: self.agents.max(other.agents),
            sends: self.sends.max(other.sends),
            receives: self.receives.max(other.receives),
            replies: self.replies.max(other.replies),
            blocks: self.blocks.max(other.blocks),
            transfers: self.transfers.max(other.transfers),
            rmpp: self.rmpp.or(other.rmpp),
        }
    }

    /// The bytes of arena that a port with these limits needs, at any alignment. The figure can
    /// change between releases, so compute it rather than write it down.
    pub const fn arena_len(&self) -> usize {
        super::arena::Layout::of(*self).len()
    }
}

properties! {
    /// The settings with which a port is opened.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PortConfig {
        /// The port's number.
        number: u8;
        /// The sizes of the tables.
        pub(super) limits, with_limits: Limits;
        /// The depths to ask of the driver; [`QueueDepths::DEFAULT`] at first. The driver keeps a
        /// buffer of about 300 bytes for each entry of both QPs. A receive queue is filled again
        /// when it is more than a thirty-second short.
        depths, with_depths: QueueDepths;
        /// Varies the agents' ids, the TIDs and the hash; 0 at first. Give a random number if you
        /// have one, so that an answer from before a reboot matches nothing.
        seed, with_seed: u64;
        /// How often in a row a failed QP is rebuilt before it is given up; 8 at first. On some
        /// devices rebuilding QP0 drops the link: 0 leaves the choice to
        /// [`Port::rebuild`](crate::Port::rebuild).
        rebuild_attempts, with_rebuild_attempts: u8;
    }
}

impl PortConfig {
    /// The port with this number: from 1 on an adapter, 0 on a switch.
    pub const fn new(number: u8, limits: Limits) -> Self {
        Self { number, limits, depths: QueueDepths::DEFAULT, seed: 0, rebuild_attempts: 8 }
    }
}
