//! How large a port is, and how it behaves.

use crate::driver::QueueDepths;

/// The sizes of a port's tables, and so of its arena.
///
/// Each send, receive and reply costs about 400 bytes, and each agent about 100.
///
/// ```
/// use mad_core::Limits;
///
/// const LIMITS: Limits = Limits::SMALL.with_sends(32);
/// static ARENA: [u8; LIMITS.arena_len()] = [0; LIMITS.arena_len()];
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(super) agents: u32,
    pub(super) sends: u32,
    pub(super) receives: u32,
    pub(super) replies: u32,
}

impl Limits {
    /// For firmware, in less than 8 KiB: 4 agents, 4 sends, 8 receives and 4 replies.
    pub const SMALL: Self = Self { agents: 4, sends: 4, receives: 8, replies: 4 };
    /// For a host: 16 agents, 256 sends, 512 receives and 128 replies.
    pub const DEFAULT: Self = Self { agents: 16, sends: 256, receives: 512, replies: 128 };
    /// The most that any one limit can be, 1,048,576. A higher one is lowered to this.
    pub const MAX: usize = 1 << 20;

    const fn bounded(count: usize) -> u32 {
        (if count > Self::MAX { Self::MAX } else { count }) as u32
    }

    /// The agents that can be registered at once. A software SMA and PMA take one each.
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

    /// Changes [`agents`](Self::agents).
    #[must_use]
    pub const fn with_agents(self, count: usize) -> Self {
        Self { agents: Self::bounded(count), ..self }
    }

    /// Changes [`sends`](Self::sends).
    #[must_use]
    pub const fn with_sends(self, count: usize) -> Self {
        Self { sends: Self::bounded(count), ..self }
    }

    /// Changes [`receives`](Self::receives).
    #[must_use]
    pub const fn with_receives(self, count: usize) -> Self {
        Self { receives: Self::bounded(count), ..self }
    }

    /// Changes [`replies`](Self::replies). There is always one, which local SMPs need.
    #[must_use]
    pub const fn with_replies(self, count: usize) -> Self {
        Self { replies: if count == 0 { 1 } else { Self::bounded(count) }, ..self }
    }

    /// The larger of each limit.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            agents: self.agents.max(other.agents),
            sends: self.sends.max(other.sends),
            receives: self.receives.max(other.receives),
            replies: self.replies.max(other.replies),
        }
    }

    /// The bytes of arena that a port with these limits needs, at any alignment. The figure can
    /// change between releases, so compute it rather than write it down.
    pub const fn arena_len(&self) -> usize {
        super::arena::Layout::of(*self).len()
    }
}

/// The settings with which a port is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortConfig {
    number: u8,
    limits: Limits,
    depths: QueueDepths,
    seed: u64,
    rebuild_attempts: u8,
}

impl PortConfig {
    /// The port with this number: from 1 on an adapter, 0 on a switch.
    pub const fn new(number: u8, limits: Limits) -> Self {
        Self { number, limits, depths: QueueDepths::DEFAULT, seed: 0, rebuild_attempts: 8 }
    }

    /// The port's number.
    pub const fn number(&self) -> u8 {
        self.number
    }

    properties! {
        /// The sizes of the tables.
        limits, with_limits: Limits;
        /// The depths to ask of the driver; [`QueueDepths::DEFAULT`] at first. The driver keeps a
        /// buffer of about 300 bytes for each entry of both QPs.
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
