//! The stack and its device, behind one interface that has none of their types.

use core::task::{Context, Poll};

use super::places::{Owner, Place, Places};
use super::{Error, agents, cm, sa};
use crate::cm::{Cm, CmSlots};
use crate::driver::Driver;
use crate::sa::{SaClient, SaSlots};
use crate::{Instant, MadService, Stack, StackPort, Storage};

/// The most completions, timeouts and sends of each kind in one turn (policy).
const BUDGET: usize = 16;

/// A driver, with the clock and the interrupt that go with it.
///
/// ```
/// # use core::task::{Context, Poll};
/// # use mad_core::{Instant, driver::Driver, runner::Device};
/// # fn ticks() -> Instant { Instant::ZERO }
/// # fn poll_interrupt(_: &mut Context<'_>) -> Poll<()> { Poll::Pending }
/// # fn poll_alarm(_: &mut Context<'_>, _: Instant) -> Poll<()> { Poll::Pending }
/// struct Board<D>(D);
///
/// impl<D: Driver> Device for Board<D> {
///     fn driver(&mut self) -> &mut dyn Driver {
///         &mut self.0
///     }
///
///     fn now(&self) -> Instant {
///         ticks()
///     }
///
///     fn poll_wait(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
///         if self.0.arm(1).is_err() || poll_interrupt(cx).is_ready() {
///             return Poll::Ready(());
///         }
///         deadline.map_or(Poll::Pending, |at| poll_alarm(cx, at))
///     }
/// }
/// ```
pub trait Device {
    /// The driver.
    fn driver(&mut self) -> &mut dyn Driver;

    /// The time.
    fn now(&self) -> Instant;

    /// Does what the device needs of software, such as handling its interrupt. It is ready if the
    /// device may have something new or the deadline has passed. If not, it wakes `cx` at either.
    fn poll_wait(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()>;
}

pub(super) trait Node {
    fn port(&mut self, number: u8) -> Result<&mut dyn MadService, Error>;
    fn sa(&mut self) -> &mut SaClient<dyn SaSlots + '_>;
    fn cm(&mut self) -> (&mut Cm<dyn CmSlots + '_>, &mut dyn Driver);

    /// Ready if another is due at once.
    fn turn(&mut self, places: &Places, cx: &mut Context<'_>) -> Poll<()>;

    /// Cancels what the owner of a place has begun, and frees that.
    fn undo(&mut self, places: &Places, place: &Place);
}

pub(super) struct Parts<T, D> {
    pub stack: T,
    pub device: D,
}

// A capacity of 0 is known when the program is built, so a part that is left out is not linked.
impl<S, P, A, C, D> Node for Parts<Stack<S, P, A, C>, D>
where
    S: Storage,
    P: AsRef<[StackPort<S>]> + AsMut<[StackPort<S>]>,
    A: SaSlots,
    C: CmSlots,
    D: Device,
{
    fn port(&mut self, number: u8) -> Result<&mut dyn MadService, Error> {
        Ok(self.stack.port(number).ok_or(Error::NoSuchPort(number))?)
    }

    fn sa(&mut self) -> &mut SaClient<dyn SaSlots + '_> {
        self.stack.sa()
    }

    fn cm(&mut self) -> (&mut Cm<dyn CmSlots + '_>, &mut dyn Driver) {
        (self.stack.cm(), self.device.driver())
    }

    fn turn(&mut self, places: &Places, cx: &mut Context<'_>) -> Poll<()> {
        let work = self.stack.poll(self.device.now(), self.device.driver(), BUDGET);
        agents::deliver(self, places);
        if self.stack.sa().capacity() != 0 {
            sa::deliver(self.stack.sa(), places);
        }
        if self.stack.cm().capacity() != 0 {
            cm::deliver(self.stack.cm(), places);
        }
        let wait = self.device.poll_wait(cx, self.stack.next_deadline());
        if work == 0 { wait } else { Poll::Ready(()) }
    }

    // What has ended by itself gives an error here, and needs nothing.
    fn undo(&mut self, places: &Places, place: &Place) {
        let (has_sa, has_cm) = (self.stack.sa().capacity() != 0, self.stack.cm().capacity() != 0);
        let (owner, qp) = (place.owner.get(), place.qp.get());
        place.free();
        match owner {
            Owner::Requester((port, agent)) | Owner::Responder((port, agent))
                if self.stack.port(port).is_some_and(|port| port.unregister(agent).is_ok()) =>
            {
                place.owner.set(Owner::Closing((port, agent)));
            }
            Owner::Send((port, _), id) => _ = self.stack.port(port).map(|port| port.cancel(id)),
            Owner::Sa(id) | Owner::SaTable(id) if has_sa => _ = self.stack.sa().cancel(id),
            Owner::Connection(id) if has_cm => {
                cm::abandon(self.stack.cm(), self.device.driver(), id, qp);
            }
            Owner::Listener(id, context) if has_cm => {
                cm::stop_listening(self.stack.cm(), places, id, context);
            }
            _ => {}
        }
    }
}
