//! The driver as its owner sees it: start, interrupts, health, restart and shutdown.

#![expect(unsafe_code, reason = "states what the driver trusts its owner with")]

use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr;

use mad_core::Storage;
use mad_core::driver::DriverError;
use mad_core::verbs::Verbs;
use mad_core::wire::Guid;

use crate::adapter::{Adapter, DataHooks};
use crate::arena::Arena;
use crate::hca::{
    Bus, BusState, Firmware, Hca, Mailboxes, Memory, MemoryState, MemoryTables, Setup,
};
use crate::port::Port;
use crate::queue::{EventQueue, Slot};
use crate::runs::Runs;
use crate::{InterruptStatus, Interrupts, Platform, Profile, layout};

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
    arena: Arena<S>,
    state: State,
    /// Only a profile with data objects has it, so no other links the table of methods.
    pub(crate) as_verbs: Option<fn(&mut Self) -> &mut dyn Verbs>,
}

/// The parts whose size no profile changes.
struct State {
    profile: Profile,
    bus: BusState,
    mailboxes: Mailboxes,
    memory: MemoryState,
    setup: Setup,
    events: EventQueue,
    hooks: Option<&'static DataHooks>,
    node_guid: Guid,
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
    /// Arrays, slices, boxes and vectors do. The driver keeps its tables there.
    #[inline(always)]
    pub unsafe fn start(
        platform: P,
        profile: Profile,
        storage: S,
    ) -> Result<Self, StartError<P, S>> {
        // Inlined, all this is settled when the program is built, if its profile is a constant.
        let (base, data) = layout::lengths(&profile);
        let mut this = ManuallyDrop::new(Self {
            platform,
            // SAFETY: the caller promises the same.
            arena: unsafe { Arena::new(storage, base, data) },
            as_verbs: profile.has_data().then_some(|this| this),
            state: State {
                profile,
                bus: BusState::default(),
                mailboxes: Mailboxes::new(profile.command_timeout()),
                memory: MemoryState::default(),
                setup: Setup::default(),
                events: EventQueue::default(),
                hooks: profile.has_data().then_some(&crate::verbs::HOOKS),
                node_guid: Guid::new(0),
            },
        });
        match this.with(|adapter| adapter.save_config().and_then(|()| adapter.restart())) {
            Ok(()) => Ok(ManuallyDrop::into_inner(this)),
            Err(error) => {
                // SAFETY: it is never used or dropped again.
                let (platform, storage) = unsafe { this.take_parts() };
                Err(StartError { error, platform, storage })
            }
        }
    }

    /// Resets the card and starts it again, whether or not it has failed.
    ///
    /// Every port is closed, every object is released and every handle is stale, except that
    /// registered memory can still be [taken back](Verbs::deregister_memory). A
    /// [`Port`](mad_core::Port) that has not given up opens itself again.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start). The error becomes the [`fault`](Self::fault), and the call
    /// can be repeated.
    pub fn restart(&mut self) -> Result<(), DriverError> {
        self.with(|adapter| adapter.restart())
    }

    /// Releases every object, stops the firmware, takes the card off the bus and frees all DMA
    /// memory. It gives back the platform and the storage, whatever happens.
    ///
    /// The result is an error if the card did not stop in order and was reset instead. Memory is
    /// leaked only if the card can be neither reset nor taken off the bus.
    pub fn shutdown(self) -> (P, S, Result<(), DriverError>) {
        let mut this = ManuallyDrop::new(self);
        let result = this.with(|adapter| adapter.shut_down());
        // SAFETY: it is never used or dropped again.
        let (platform, storage) = unsafe { this.take_parts() };
        (platform, storage, result)
    }

    /// # Safety
    ///
    /// It is never used or dropped again.
    unsafe fn take_parts(&mut self) -> (P, S) {
        // SAFETY: so each is read only once.
        unsafe { (ptr::read(&self.platform), self.arena.take_storage()) }
    }

    /// Acknowledges an interrupt, takes the card's events and allows the next interrupt. It does
    /// not wait.
    ///
    /// `false` means that the interrupt was another device's. After `true`, poll every port and
    /// take the events of [`Verbs`].
    pub fn handle_interrupt(&mut self) -> bool {
        self.with(|adapter| Ok(adapter.handle_interrupt())).unwrap_or(false)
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
        if self.interrupts() != Some(Interrupts::Polled) {
            self.state.events.watch.on_check();
        }
        self.with(|adapter| adapter.hca.bus().check_health())
    }

    /// Whether the card's interrupt can be relied on.
    pub fn interrupt_status(&self) -> InterruptStatus {
        self.state.events.watch.status
    }

    /// The errors that the card has detected in its own memory, and gone on from.
    pub fn ecc_errors(&self) -> u32 {
        self.state.events.ecc_errors
    }

    /// The events of an unknown type, or for an object or a port that does not exist.
    pub fn ignored_events(&self) -> u32 {
        self.state.events.ignored
    }

    /// Why the card was taken off the bus, if it was.
    pub fn fault(&self) -> Option<DriverError> {
        self.state.bus.fault()
    }

    /// The node's GUID.
    pub fn node_guid(&self) -> Guid {
        self.state.node_guid
    }

    /// The firmware's major, minor and subminor version. Linux warns of any before 3.5.0.
    pub fn firmware_version(&self) -> (u16, u16, u16) {
        self.state.setup.firmware_version
    }

    /// Whether the card hides its DDR from the bus. The driver works the same either way.
    pub fn is_ddr_hidden(&self) -> bool {
        self.state.setup.is_ddr_hidden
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

    pub(crate) fn profile(&self) -> &Profile {
        &self.state.profile
    }

    pub(crate) fn setup(&self) -> &Setup {
        &self.state.setup
    }

    pub(crate) fn interrupts(&self) -> Option<Interrupts> {
        self.state.events.interrupts
    }

    #[inline]
    pub(crate) fn with<T>(
        &mut self,
        act: impl FnOnce(&mut Adapter<'_>) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        act(self.adapter().as_mut().ok_or(TOO_SHORT)?)
    }

    #[inline]
    pub(crate) fn with_port<T>(
        &mut self,
        number: u8,
        act: impl FnOnce(&mut Port, &mut Hca<'_>, &mut [Slot]) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        self.with(|adapter| {
            adapter.port(number).and_then(|(port, hca, slots)| act(port, hca, slots))
        })
    }

    /// Joins the parts to their tables; `None` if the storage is too short.
    fn adapter(&mut self) -> Option<Adapter<'_>> {
        let State { profile, bus, mailboxes, memory, setup, events, hooks, node_guid } =
            &mut self.state;
        let (tables, data) = self.arena.tables()?;
        let of_memory = MemoryTables {
            blocks: tables.blocks,
            taken_blocks: Runs(tables.taken_blocks),
            taken_segments: Runs(tables.taken_segments),
            taken_mpts: Runs(tables.taken_mpts),
        };
        // SAFETY: the platform, the state and the tables are this card's, from its start to its end.
        let (bus, memory) =
            unsafe { (Bus::new(&mut self.platform, bus), Memory::new(memory, of_memory)) };
        let hca = Hca { firmware: Firmware { bus, mailboxes }, memory, setup };
        let (ports, mad_slots, config) =
            (tables.ports, tables.mad_slots, tables.config.first_mut()?);
        Some(Adapter {
            hca,
            events,
            ports,
            mad_slots,
            data,
            hooks: *hooks,
            config,
            profile,
            node_guid,
        })
    }
}

impl<P: Platform, S: Storage> Drop for Mthca<P, S> {
    fn drop(&mut self) {
        // An error means that the card was reset instead, and there is nobody to tell.
        let _ = self.with(|adapter| adapter.shut_down());
        // SAFETY: the arena has no drop of its own, and is not used again.
        drop(unsafe { self.arena.take_storage() });
    }
}

impl<P: Platform, S: Storage> fmt::Debug for Mthca<P, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mthca")
            .field("node_guid", &self.state.node_guid)
            .field("interrupts", &self.interrupts().unwrap_or(Interrupts::Polled))
            .field("fault", &self.fault())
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
