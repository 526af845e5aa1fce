//! What tasks share, and a task's hold on one place.

use core::cell::RefCell;
use core::future::poll_fn;
use core::task::Poll;

use super::Error;
use super::node::Node;
use super::places::{Owner, Place, Places};
use crate::cm::{Cm, CmError, CmSlots};
use crate::driver::{Driver, DriverError, PortAttributes};
use crate::verbs::{AsyncEvent, Cq, Notify, Verbs, WorkCompletion};
use crate::wire::PortState;

/// A stack that a [`Runner`](super::Runner) drives. Each task takes a copy.
#[derive(Clone, Copy)]
pub struct AsyncStack<'a> {
    pub(super) node: &'a RefCell<dyn Node + 'a>,
    pub(super) places: &'a Places,
}

fn verbs_of(node: &mut dyn Node) -> Result<&mut dyn Verbs, DriverError> {
    node.cm().1.verbs().ok_or(DriverError::Unsupported("data queue pairs"))
}

impl<'a> AsyncStack<'a> {
    /// Lends the device's verbs, to make objects and to post work.
    ///
    /// # Errors
    ///
    /// The device has none, or `call` has failed.
    pub fn with_verbs<T>(
        self,
        call: impl FnOnce(&mut dyn Verbs) -> Result<T, DriverError>,
    ) -> Result<T, Error> {
        self.change(|node| Ok(call(verbs_of(node)?)?))
    }

    /// Lends the CM, for calls such as [`Cm::is_armed`] on a [`Connection`](super::Connection).
    ///
    /// # Errors
    ///
    /// `call` has failed.
    pub fn with_cm<T>(
        self,
        call: impl FnOnce(&mut Cm<dyn CmSlots + '_>, &mut dyn Driver) -> Result<T, CmError>,
    ) -> Result<T, Error> {
        self.change(|node| {
            let (cm, driver) = node.cm();
            Ok(call(cm, driver)?)
        })
    }

    /// Waits until a port is Active.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchPort`] or [`Error::Full`].
    pub async fn active(self, port: u8) -> Result<PortAttributes, Error> {
        let is_active = |port: &PortAttributes| port.state() == PortState::ACTIVE;
        self.claim()?
            .until(|node, _| Ok(Some(node.port(port)?.attributes()).filter(is_active)))
            .await
    }

    /// Waits until the queue has completions, moves the oldest to the start of `into`, and says how
    /// many. None is lost if the future is dropped.
    ///
    /// # Errors
    ///
    /// As [`Verbs::poll_cq`], or [`Error::Full`].
    pub async fn completions(self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize, Error> {
        let look = |node: &mut dyn Node, _: &_| {
            let verbs = verbs_of(node)?;
            match verbs.poll_cq(cq, into)? {
                0 if !into.is_empty() => Ok(verbs.arm_cq(cq, Notify::Any).map(|()| None)?),
                count => Ok(Some(count)),
            }
        };
        self.claim()?.until(look).await
    }

    /// [`completions`](Self::completions), one at a time.
    ///
    /// # Errors
    ///
    /// As that.
    pub async fn next_completion(self, cq: Cq) -> Result<WorkCompletion, Error> {
        let mut completion = WorkCompletion::default();
        self.completions(cq, core::slice::from_mut(&mut completion)).await?;
        Ok(completion)
    }

    /// The next event of a QP, a CQ or an SRQ, other than [`AsyncEvent::Completion`].
    ///
    /// # Errors
    ///
    /// The device has no verbs, or [`Error::Full`].
    pub async fn next_async_event(self) -> Result<AsyncEvent, Error> {
        let look = |node: &mut dyn Node, _: &_| {
            let verbs = verbs_of(node)?;
            let mut events = core::iter::from_fn(|| verbs.poll_event());
            Ok(events.find(|event| !matches!(event, AsyncEvent::Completion(_))))
        };
        self.claim()?.until(look).await
    }

    /// Lends the node, with nothing abandoned left in it.
    pub(super) fn lend<T>(self, call: impl FnOnce(&mut dyn Node) -> T) -> Result<T, Error> {
        let node = &mut *self.node.try_borrow_mut().map_err(|_| Error::Nested)?;
        let result = call(node);
        if self.places.has_abandoned.take() {
            let abandoned = self.places.all.iter().filter(|place| place.is_abandoned.get());
            abandoned.for_each(|place| node.undo(self.places, place));
            self.places.runner.wake();
        }
        Ok(result)
    }

    /// [`Self::lend`] for a call that may give the runner work.
    pub(super) fn change<T>(
        self,
        call: impl FnOnce(&mut dyn Node) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.places.runner.wake();
        self.lend(call)?
    }

    pub(super) fn claim(self) -> Result<Claim<'a>, Error> {
        Ok(Claim { stack: self, place: self.places.take(Owner::Poller)? })
    }

    /// Begins something, for which it takes a place first.
    pub(super) fn begin(
        self,
        call: impl FnOnce(&mut dyn Node) -> Result<Owner, Error>,
    ) -> Result<Claim<'a>, Error> {
        let claim = self.claim()?;
        claim.place.owner.set(self.change(call)?);
        Ok(claim)
    }
}

debug_with!(AsyncStack<'_>);

/// A place. Dropping it undoes what its owner has begun.
pub(super) struct Claim<'a> {
    pub stack: AsyncStack<'a>,
    pub place: &'a Place,
}

impl Claim<'_> {
    /// Looks each time that the place is woken. What it finds may let the runner go on.
    pub(super) async fn until<T>(
        &self,
        mut look: impl FnMut(&mut dyn Node, &Place) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        self.wait(|| self.stack.lend(|node| look(node, self.place))?).await
    }

    /// [`Self::until`] for a look that needs no node.
    pub(super) async fn wait<T>(
        &self,
        mut look: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        poll_fn(|cx| match look().transpose() {
            Some(result) => {
                self.stack.places.runner.wake();
                Poll::Ready(result)
            }
            None => {
                self.place.waker.register(cx);
                Poll::Pending
            }
        })
        .await
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.place.is_abandoned.set(true);
        self.stack.places.has_abandoned.set(true);
        // If the node is lent, that call does it as it returns.
        let _ = self.stack.lend(|_| {});
    }
}

debug_with!(Claim<'_>);
