//! Keeps a QP from sending much faster than its link, so that a long message takes time and not
//! memory. A message may be 2 GiB, and a guest may post thousands.

use std::time::Duration;

use super::qp::Qp;
use super::{Env, Service};

/// The packets that a QP with no window sends before the others get a turn (policy).
pub(super) const BURST: u32 = 64;
/// The packets that a node makes at one instant, over all its QPs (policy).
const OUTBOX_LIMIT: usize = 4096;
/// How far ahead of its cable a port may be (policy).
const LEAD: Duration = Duration::from_micros(100);
const SHORTEST_PAUSE: Duration = Duration::from_micros(1);

/// The packets that the node may yet make at this instant.
pub(super) fn room(env: &Env<'_>) -> u32 {
    OUTBOX_LIMIT.saturating_sub(env.chip.outbox.len()) as u32
}

impl Qp {
    /// How long until the port may take more.
    fn backlog(&self, env: &Env<'_>) -> Duration {
        let port = env.chip.has_port(self.port()).then(|| env.chip.port(self.port()));
        port.map_or(Duration::ZERO, |port| port.busy_until.since(env.now + LEAD))
    }

    /// The packets that it may send now.
    pub(super) fn allowance(&self, env: &Env<'_>) -> u32 {
        match self.service {
            Service::Management(..) => room(env),
            _ if self.backlog(env).is_zero() => room(env).min(BURST),
            _ => 0,
        }
    }

    /// Has the engine come back when it may send more.
    pub(super) fn pause(&mut self, env: &Env<'_>) {
        self.resume_at = Some(env.now + self.backlog(env).max(SHORTEST_PAUSE));
    }
}
