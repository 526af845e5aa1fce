//! Carries sends from a context that cannot wait for the port.

use core::fmt;

use crate::wire::Mad;
use crate::{AgentId, CriticalSection, Errno, Error, Port, SendId, SendOptions, Shared, Storage};

struct Submission {
    agent: AgentId,
    mad: Mad,
    options: SendOptions,
}

/// Up to `N` sends on their way to one port. Each place costs about 350 bytes, so make it a
/// `static`.
///
/// An interrupt handler [submits](Self::submit); whoever holds the port
/// [delivers](Self::deliver) before each poll.
///
/// ```
/// # use mad_core::{driver::Driver, wire::Mad, *};
/// # struct MaskInterrupts;
/// # impl CriticalSection for MaskInterrupts {
/// #     fn enter<R>(body: impl FnOnce() -> R) -> R { body() }
/// # }
/// static URGENT: Mailbox<MaskInterrupts, 4> = Mailbox::new();
///
/// fn in_the_interrupt(agent: AgentId, trap: &Mad, to: Address) -> Result<(), MailboxFull> {
///     URGENT.submit(agent, trap, to)
/// }
///
/// fn in_the_work_item(now: Instant, port: &mut Port<impl Storage>, driver: &mut dyn Driver) {
///     URGENT.deliver(port, |_, result| {
///         if let Err(error) = result {
///             println!("not sent: {error}");
///         }
///     });
///     port.poll(now, driver, 16);
/// }
/// ```
pub struct Mailbox<C, const N: usize> {
    waiting: Shared<heapless::Deque<Submission, N>, C>,
}

impl<C: CriticalSection, const N: usize> Mailbox<C, N> {
    /// An empty mailbox.
    pub const fn new() -> Self {
        Self { waiting: Shared::new(heapless::Deque::new()) }
    }

    /// Copies a send in, from any context.
    ///
    /// # Errors
    ///
    /// There is no room, and the send was not taken.
    pub fn submit(
        &self,
        agent: AgentId,
        mad: &Mad,
        options: impl Into<SendOptions>,
    ) -> Result<(), MailboxFull> {
        let submission = Submission { agent, mad: *mad, options: options.into() };
        self.waiting.with(|waiting| waiting.push_back(submission).map_err(|_| MailboxFull))
    }

    /// Passes the waiting sends to [`Port::send`] in order, and says how many.
    ///
    /// `on_result` gets each one's [context](SendOptions::context) and what the port said, outside
    /// the lock. Sends for which the port has no room yet stay in the mailbox.
    pub fn deliver<S: Storage>(
        &self,
        port: &mut Port<S>,
        mut on_result: impl FnMut(u64, Result<SendId, Error>),
    ) -> usize {
        for done in 0..N {
            let has_room = port.open_sends() < port.limits().sends();
            let next =
                if has_room { self.waiting.with(|waiting| waiting.pop_front()) } else { None };
            let Some(Submission { agent, mad, options }) = &next else { return done };
            on_result(options.context, port.send(*agent, mad, *options));
        }
        N
    }

    /// Whether nothing waits.
    pub fn is_empty(&self) -> bool {
        self.waiting.with(|waiting| waiting.is_empty())
    }
}

impl<C: CriticalSection, const N: usize> Default for Mailbox<C, N> {
    fn default() -> Self {
        Self::new()
    }
}

debug_with!([C, const N: usize] Mailbox<C, N>, |_it| capacity: N);

/// A [`Mailbox`] has no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailboxFull;

impl MailboxFull {
    /// Always `ENOBUFS`.
    pub const fn errno(&self) -> Errno {
        Errno::ENOBUFS
    }
}

impl fmt::Display for MailboxFull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the mailbox is full; deliver it to the port more often, or make it larger")
    }
}

impl core::error::Error for MailboxFull {}
