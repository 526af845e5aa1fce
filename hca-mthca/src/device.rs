//! The driver as its owner sees it: start, interrupts, health, restart and shutdown.

#![expect(unsafe_code, reason = "states what the driver trusts its owner with")]

use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use mad_core::Storage;
use mad_core::driver::DriverError;
use mad_core::qp::Access;
use mad_core::verbs::{Pd, Region};
use mad_core::wire::Guid;

use crate::card::{Card, State};
use crate::dma::Memory;
use crate::{InterruptStatus, Interrupts, Platform, Profile};

const TOO_SHORT: DriverError =
    DriverError::Invalid("the storage is shorter than Profile::arena_len");

/// A running InfiniHost MT23108.
///
/// Any call that needs the firmware waits for it in [`Platform::delay`], for no longer than
/// [`Profile::command_timeout`] a command. Posting, polling and arming do not wait, except to
/// recover from a forwarded trap that failed.
///
/// A card that hangs, vanishes or writes what cannot be true is taken off the bus. From then on
/// [`fault`](Self::fault) gives the cause, and so does every call that needs the card, until a
/// [`restart`](Self::restart). Objects can still be released.
///
/// Dropping it does a [`shutdown`](Self::shutdown).
///
/// ```
/// # use core::time::Duration;
/// # use hca_mthca::{InterruptStatus, Mthca, Platform};
/// # use mad_core::{driver::{Driver, DriverError}, *};
/// /// The work that an interrupt or a timer starts, under the embedder's lock. It says when to
/// /// come back.
/// fn attend(
///     now: Instant,
///     was_interrupted: bool,
///     card: &mut Mthca<impl Platform, impl Storage>,
///     port: &mut Port<impl Storage>,
/// ) -> Result<Instant, DriverError> {
///     if was_interrupted {
///         card.handle_interrupt();
///     } else {
///         let _ = card.check_health();
///     }
///     if card.fault().is_some() {
///         card.restart()?;
///     }
///     port.poll(now, card, 16);
///     card.arm(port.number())?;
///     let can_sleep = card.interrupt_status() == InterruptStatus::Working;
///     let wake = now + Duration::from_millis(if can_sleep { 5000 } else { 1 });
///     Ok(port.next_deadline().map_or(wake, |deadline| deadline.min(wake)))
/// }
/// ```
pub struct Mthca<P: Platform, S: Storage> {
    platform: P,
    storage: S,
    state: State,
}

impl<P: Platform, S: Storage> Mthca<P, S> {
    /// Resets the card, which takes a second, and starts it. Its links stay down until their
    /// ports are opened.
    ///
    /// # Errors
    ///
    /// The storage is shorter than [`Profile::arena_len`], the profile does not fit the card, DMA
    /// memory ran out, or the card failed. DMA memory is given back as in
    /// [`shutdown`](Self::shutdown).
    ///
    /// # Safety
    ///
    /// The storage behaves as memory: each `as_mut` gives the same bytes, as the driver left them.
    /// Arrays, slices, boxes and vectors do. The driver keeps its pointers to DMA memory there.
    pub unsafe fn start(
        platform: P,
        profile: Profile,
        storage: S,
    ) -> Result<Self, StartError<P, S>> {
        let mut this = Self { platform, storage, state: State::new(&profile) };
        this.storage.as_mut().iter_mut().take(profile.arena_len()).for_each(|byte| *byte = 0);
        match this.with_card(|card| card.start()) {
            Ok(()) => Ok(this),
            Err(error) => {
                let (platform, storage) = this.into_parts();
                Err(StartError { error, platform, storage })
            }
        }
    }

    /// Resets the card and starts it again, whether or not it has failed.
    ///
    /// Every port is closed, every object is released and every handle is stale. A
    /// [`Port`](mad_core::Port) that has not given up opens itself again.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start). The error becomes the [`fault`](Self::fault), and the call
    /// can be repeated.
    pub fn restart(&mut self) -> Result<(), DriverError> {
        self.with_card(|card| card.restart())
    }

    /// Releases every object, stops the firmware, takes the card off the bus and frees all DMA
    /// memory. It gives back the platform and the storage, whatever happens.
    ///
    /// The result is an error if the card did not stop in order and was reset instead. Memory is
    /// leaked only if the card can be neither reset nor taken off the bus.
    pub fn shutdown(mut self) -> (P, S, Result<(), DriverError>) {
        let result = self.with_card(|card| card.shut_down());
        let (platform, storage) = self.into_parts();
        (platform, storage, result)
    }

    fn into_parts(self) -> (P, S) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is read once, out of a value that is never used or dropped again.
        unsafe { (ptr::read(&this.platform), ptr::read(&this.storage)) }
    }

    /// Acknowledges an interrupt, takes the card's events and allows the next interrupt. It does
    /// not wait.
    ///
    /// `false` means that the interrupt was another device's. After `true`, poll every port and
    /// take the events of [`Verbs`](mad_core::verbs::Verbs).
    pub fn handle_interrupt(&mut self) -> bool {
        self.with_card(|card| Ok(card.handle_interrupt())).unwrap_or(false)
    }

    /// Reads the card's error buffer, and brings [`interrupt_status`](Self::interrupt_status) up
    /// to date.
    ///
    /// Polling reads the buffer once in 1,024 idle polls. An embedder that sleeps calls this every
    /// few seconds, because a card that has vanished raises no interrupt.
    ///
    /// # Errors
    ///
    /// The [`fault`](Self::fault), new or old.
    pub fn check_health(&mut self) -> Result<(), DriverError> {
        if self.state.interrupts != Some(Interrupts::Polled) {
            self.state.interrupt_watch.on_check();
        }
        self.with_card(|card| card.check_health())
    }

    /// Whether the card's interrupt can be relied on.
    pub fn interrupt_status(&self) -> InterruptStatus {
        self.state.interrupt_watch.status
    }

    /// The errors that the card has detected in its own memory, and gone on from.
    pub fn ecc_errors(&self) -> u32 {
        self.state.ecc_errors
    }

    /// The events of an unknown type, or for an object or a port that cannot exist.
    pub fn ignored_events(&self) -> u32 {
        self.state.ignored_events
    }

    /// Why the card was taken off the bus, if it was.
    pub fn fault(&self) -> Option<DriverError> {
        self.state.fault
    }

    /// Makes a region of the caller's own memory, which
    /// [`free_region`](mad_core::verbs::Verbs::free_region) leaves to the caller.
    ///
    /// `pages` has the bus address of each [page](crate::PAGE_LEN) that `bytes` touches.
    ///
    /// # Errors
    ///
    /// Those of [`alloc_region`](mad_core::verbs::Verbs::alloc_region), or the pages are not
    /// aligned or not as many as the bytes touch.
    ///
    /// # Safety
    ///
    /// The bytes are initialised and writable, and the card reaches them coherently at those
    /// addresses. They stay so, and are used only through the region, until `free_region`,
    /// [`restart`](Self::restart) or [`shutdown`](Self::shutdown) has succeeded. If one of those
    /// or this call fails with a [`fault`](Self::fault), they stay so until the card is off the
    /// bus.
    pub unsafe fn register_region(
        &mut self,
        pd: Pd,
        bytes: NonNull<[u8]>,
        pages: &[u64],
        access: Access,
    ) -> Result<Region, DriverError> {
        // SAFETY: the caller keeps the bytes for as long as the region has them.
        let memory = unsafe { Memory::borrowed(bytes) };
        let place = (bytes.cast::<u8>().addr().get(), bytes.len());
        self.with_card(|card| card.register_region(pd, memory, place, pages, access))
    }

    pub(crate) fn lend_region(&mut self, region: Region) -> Result<&mut [u8], DriverError> {
        let (memory, len) = self.card().ok_or(TOO_SHORT)?.idle_region(region)?;
        // SAFETY: no work request holds the region and no peer may reach it. Neither can change
        // while `self` is borrowed.
        Ok(unsafe { memory.as_mut_slice(len) })
    }

    /// The node's GUID.
    pub fn node_guid(&self) -> Guid {
        self.state.node_guid
    }

    /// The firmware's major, minor and subminor version. Linux warns of any before 3.5.0.
    pub fn firmware_version(&self) -> (u16, u16, u16) {
        self.state.firmware_version
    }

    /// Whether the card hides its DDR from the bus. The driver works the same either way.
    pub fn is_ddr_hidden(&self) -> bool {
        self.state.is_ddr_hidden
    }

    /// The platform.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// The platform, to change.
    ///
    /// # Safety
    ///
    /// It remains the same card's platform, with the same DMA memory: it is not replaced or
    /// swapped for another.
    pub unsafe fn platform_mut(&mut self) -> &mut P {
        &mut self.platform
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    #[inline]
    pub(crate) fn with_card<T>(
        &mut self,
        act: impl FnOnce(&mut Card<'_>) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        act(self.card().as_mut().ok_or(TOO_SHORT)?)
    }

    fn card(&mut self) -> Option<Card<'_>> {
        Card::new(&mut self.platform, self.storage.as_mut(), &mut self.state)
    }
}

impl<P: Platform, S: Storage> Drop for Mthca<P, S> {
    fn drop(&mut self) {
        // An error means that the card was reset instead, and there is nobody to tell.
        let _ = self.with_card(|card| card.shut_down());
    }
}

impl<P: Platform, S: Storage> fmt::Debug for Mthca<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mthca")
            .field("node_guid", &self.state.node_guid)
            .field("interrupts", &self.state.interrupts.unwrap_or(Interrupts::Polled))
            .field("fault", &self.state.fault)
            .finish_non_exhaustive()
    }
}

/// A failed [`Mthca::start`], with what it was given.
pub struct StartError<P, S> {
    error: DriverError,
    platform: P,
    storage: S,
}

impl<P, S> StartError<P, S> {
    /// The cause.
    pub fn error(&self) -> DriverError {
        self.error
    }

    /// The platform and the storage, for another try.
    pub fn into_parts(self) -> (P, S) {
        (self.platform, self.storage)
    }
}

impl<P, S> fmt::Debug for StartError<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StartError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<P, S> fmt::Display for StartError<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the card did not start: {}", self.error)
    }
}

impl<P, S> core::error::Error for StartError<P, S> {}

// So the driver can go to another thread whenever its platform and its storage can.
static_assertions::assert_impl_all!(State: Send, Sync);
