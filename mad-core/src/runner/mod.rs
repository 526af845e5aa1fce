//! A [`Stack`] for `async` code, with no heap and on any executor. It needs the `async` feature.
//!
//! [`Resources`] holds the stack and its device. [`start`](Resources::start) gives a [`Runner`], which
//! one task runs for ever, and an [`AsyncStack`], which the others copy. All of them stay on one
//! executor. A future that is dropped cancels its work: a MAD is not repeated, and a REQ is
//! withdrawn and its QP goes to ERR. A handle that is dropped disconnects, stops listening,
//! unregisters or leaves its group.
//!
//! | To await | Use |
//! |---|---|
//! | The response to a MAD | [`Requester`] |
//! | A request | [`Responder`] |
//! | An SA query, a group or a service | [`Sa`] |
//! | A connection | [`Connection::connect`], [`Listener`] |
//! | Completions and asynchronous events | [`AsyncStack`] |
//!
//! ```
//! use mad_core::cm::Request;
//! use mad_core::runner::{AsyncStack, Connection, Error, Sa};
//! use mad_core::verbs::{Cq, Qp, SendWork, WorkCompletion};
//! use mad_core::{sa::Query, wire::{Gid, ServiceId}};
//!
//! async fn deliver(
//!     stack: AsyncStack<'_>,
//!     (qp, cq): (Qp, Cq),
//!     peer: Gid,
//!     work: SendWork<'_>,
//! ) -> Result<WorkCompletion, Error> {
//!     let path = Sa::new(stack, 1).get(&Query::path_to_gid(peer)).await?;
//!     let request = Request::new(ServiceId::new(0x1234), &path);
//!     let connection = Connection::connect(stack, qp, &request, &[]).await?;
//!     stack.with_verbs(|verbs| verbs.post_send(qp, &[work]))?;
//!     let completion = stack.next_completion(cq).await?;
//!     connection.disconnect().await?;
//!     Ok(completion)
//! }
//! ```

mod agents;
mod cm;
mod error;
mod handle;
mod node;
mod places;
mod sa;

use core::cell::RefCell;
use core::future::poll_fn;
use core::task::{Context, Poll};

pub use agents::{Requester, Responder};
pub use cm::{Connection, ConnectionRequest, Listener};
pub use error::Error;
pub use handle::AsyncStack;
pub use node::Device;
pub use sa::{Sa, Standing};

use self::node::Parts;
use self::places::{Place, Places};
use crate::cm::CmSlots;
use crate::sa::SaSlots;
use crate::{Stack, StackPort, Storage};

/// A [`Stack`], its [`Device`], and `N` places of about 450 bytes.
///
/// Each handle and each future that waits takes a place, and so does a request for a connection
/// until it is answered. Each event is looked up among them all, so `N` is a few dozen at most.
///
/// With no place free, a call fails with [`Error::Full`], and a peer's request draws no answer and
/// comes again.
pub struct Resources<T, D, const N: usize> {
    parts: RefCell<Parts<T, D>>,
    places: Places<[Place; N]>,
}

impl<T, D, const N: usize> Resources<T, D, N> {
    /// The stack need not be open.
    pub const fn new(stack: T, device: D) -> Self {
        Self { parts: RefCell::new(Parts { stack, device }), places: Places::new() }
    }

    /// Gives back the stack and the device, for [`Stack::close`].
    pub fn into_parts(self) -> (T, D) {
        let Parts { stack, device } = self.parts.into_inner();
        (stack, device)
    }
}

impl<S, P, A, C, D, const N: usize> Resources<Stack<S, P, A, C>, D, N>
where
    S: Storage,
    P: AsRef<[StackPort<S>]> + AsMut<[StackPort<S>]>,
    A: SaSlots,
    C: CmSlots,
    D: Device,
{
    /// Opens the stack.
    ///
    /// # Errors
    ///
    /// As [`Stack::open`], or [`Error::Nested`].
    pub fn start(&self) -> Result<(AsyncStack<'_>, Runner<'_>), Error> {
        let Parts { stack, device } = &mut *self.parts.try_borrow_mut().or(Err(Error::Nested))?;
        stack.open(device.now(), device.driver())?;
        let stack = AsyncStack { node: &self.parts, places: &self.places };
        Ok((stack, Runner(stack)))
    }

    /// Lends the device, now and after each turn of the runner, until `look` finds something. That
    /// is how a task sets an address or waits for ARP.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] or [`Error::Nested`].
    pub async fn until<T>(&self, mut look: impl FnMut(&mut D) -> Option<T>) -> Result<T, Error> {
        let claim = AsyncStack { node: &self.parts, places: &self.places }.claim()?;
        // The first look may begin something, which has a deadline.
        self.places.runner.wake();
        claim
            .wait(|| Ok(look(&mut self.parts.try_borrow_mut().or(Err(Error::Nested))?.device)))
            .await
    }
}

debug_with!([T, D, const N: usize] Resources<T, D, N>, |_it| places: N);

/// Polls the stack, and wakes the tasks whose events have come.
#[derive(Debug)]
pub struct Runner<'a>(AsyncStack<'a>);

impl Runner<'_> {
    /// Nothing is sent or received unless a task awaits this.
    pub async fn run(&mut self) -> ! {
        match poll_fn(|cx| self.turn(cx)).await {}
    }

    fn turn(&self, cx: &mut Context<'_>) -> Poll<core::convert::Infallible> {
        let places = self.0.places;
        places.runner.register(cx);
        // One turn at a time, so that a busy device cannot starve the other tasks.
        if self.0.lend(|node| node.turn(places, cx)).is_ok_and(|turn| turn.is_ready()) {
            cx.waker().wake_by_ref();
        }
        places.wake_pollers();
        Poll::Pending
    }
}
