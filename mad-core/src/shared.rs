//! A lock that is safe to take from an interrupt handler.

/// The embedder's way to keep this CPU's interrupt handlers out.
pub trait CriticalSection {
    /// Runs `body` with interrupts masked on this CPU, and restores the mask that it found.
    fn enter<R>(body: impl FnOnce() -> R) -> R;
}

/// A value, such as a port and its driver, that threads and interrupt handlers share.
///
/// Its spin lock is only ever taken inside `C`, so a handler cannot interrupt the holder and spin
/// for ever. Nothing may sleep while it is held: with a driver whose commands sleep, keep the port
/// under a mutex of the embedder's and submit through a [`Mailbox`](crate::Mailbox).
///
/// On a CPU with no compare-and-swap, it and `Mailbox` need the `portable-atomic` feature.
///
/// ```
/// use mad_core::{CriticalSection, Shared};
///
/// struct MaskInterrupts;
///
/// impl CriticalSection for MaskInterrupts {
///     fn enter<R>(body: impl FnOnce() -> R) -> R {
///         // On a real machine: save the flags, mask, run `body`, restore the flags.
///         body()
///     }
/// }
///
/// static WAKEUPS: Shared<u32, MaskInterrupts> = Shared::new(0);
/// WAKEUPS.with(|count| *count += 1);
/// assert_eq!(WAKEUPS.with(|count| *count), 1);
/// ```
pub struct Shared<T, C> {
    value: spin::mutex::SpinMutex<T>,
    section: core::marker::PhantomData<fn() -> C>,
}

impl<T, C: CriticalSection> Shared<T, C> {
    /// Wraps a value.
    pub const fn new(value: T) -> Self {
        Self { value: spin::mutex::SpinMutex::new(value), section: core::marker::PhantomData }
    }

    /// Lends the value to `body`, waiting for any other CPU to finish. Calling it again from
    /// inside `body` never returns.
    pub fn with<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        C::enter(|| body(&mut self.value.lock()))
    }

    /// [`with`](Self::with), or `None` at once if the value is in use.
    pub fn try_with<R>(&self, body: impl FnOnce(&mut T) -> R) -> Option<R> {
        C::enter(|| self.value.try_lock().map(|mut value| body(&mut value)))
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

debug_with!([T, C] Shared<T, C>);

static_assertions::assert_impl_all!(Shared<crate::Port<&'static mut [u8]>, *const ()>: Send, Sync);
