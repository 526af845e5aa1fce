//! Managed connections that can be awaited.

use super::handle::Claim;
use super::node::Node;
use super::places::{Mail, Owner, Place, Places};
use super::{AsyncStack, Error};
use crate::cm::{Cm, CmEvent, CmEventKind, CmId, CmSlots, Listen, Parameters, Request};
use crate::driver::Driver;
use crate::qp::ToError;
use crate::verbs::{Qp, ReceiveWork};
use crate::wire::connection::RejectReason;

/// An established connection. Dropping it disconnects, which takes its QP to ERR.
#[derive(Debug)]
pub struct Connection<'a> {
    claim: Claim<'a>,
    established: CmEvent,
}

impl<'a> Connection<'a> {
    /// As [`Cm::connect`]. It posts `receives` before the peer can send.
    ///
    /// # Errors
    ///
    /// As that, or [`Error::NotEstablished`] or [`Error::Full`].
    pub async fn connect(
        stack: AsyncStack<'a>,
        qp: Qp,
        request: &Request<'_>,
        receives: &[ReceiveWork<'_>],
    ) -> Result<Self, Error> {
        let claim = stack.begin(|node| {
            let (cm, driver) = node.cm();
            Ok(Owner::Connection(cm.connect(driver, qp, request)?))
        })?;
        Self::establish(claim, qp, receives).await
    }

    async fn establish(
        claim: Claim<'a>,
        qp: Qp,
        mut receives: &[ReceiveWork<'_>],
    ) -> Result<Self, Error> {
        claim.place.qp.set(Some(qp));
        while !receives.is_empty() {
            let taken = claim.stack.with_verbs(|verbs| verbs.post_recv(qp, receives))?;
            receives = receives.get(taken.max(1)..).unwrap_or_default();
        }
        let look = |_: &mut dyn Node, place: &Place| match place.mail.take() {
            Some(Mail::Cm(established)) => Ok(Some(established)),
            _ => place.end.get().map_or(Ok(None), |cause| Err(cause.into())),
        };
        let established = claim.until(look).await?;
        Ok(Self { claim, established })
    }

    /// Its id, for [`AsyncStack::with_cm`].
    pub const fn id(&self) -> CmId {
        self.established.id()
    }

    /// On the active side, the private data of the REP.
    pub fn private_data(&self) -> &[u8] {
        self.established.private_data()
    }

    /// Waits until the connection has ended, and says with what. Its QP is then in ERR.
    ///
    /// # Errors
    ///
    /// [`Error::Nested`].
    pub async fn closed(&mut self) -> Result<CmEventKind, Error> {
        self.claim.until(|_, place| Ok(place.end.get())).await
    }

    /// Ends the connection, and waits until its QP can be used again.
    ///
    /// # Errors
    ///
    /// [`Error::Nested`].
    pub async fn disconnect(self) -> Result<(), Error> {
        // The CM refuses only if it has ended already.
        self.claim.stack.with_cm(|cm, _| Ok(_ = cm.disconnect(self.id())))?;
        let is_over = |place: &Place| place.owner.get() != Owner::Connection(self.id());
        self.claim.until(|_, place| Ok(is_over(place).then_some(()))).await
    }
}

/// Takes the requests for a service until it is dropped, which rejects those that wait.
#[derive(Debug)]
pub struct Listener<'a> {
    claim: Claim<'a>,
    context: u64,
}

impl<'a> Listener<'a> {
    /// As [`Cm::listen`]. A request that would take one of the last two places draws no answer, so
    /// that its sender tries again.
    ///
    /// # Errors
    ///
    /// As that, or [`Error::Full`].
    pub fn bind(stack: AsyncStack<'a>, service: impl Into<Listen>) -> Result<Self, Error> {
        let context = stack.places.next_number();
        let listen = service.into().context(context);
        let claim =
            stack.begin(|node| Ok(Owner::Listener(node.cm().0.listen(listen)?, context)))?;
        Ok(Self { claim, context })
    }

    /// The oldest request whose sender still waits.
    ///
    /// # Errors
    ///
    /// [`Error::Nested`].
    pub async fn next_request(&mut self) -> Result<ConnectionRequest<'a>, Error> {
        let stack = self.claim.stack;
        let look = |_: &mut dyn Node, _: &_| {
            let oldest = backlog(stack.places, self.context).min_by_key(|&(.., number)| number);
            let Some((place, id, _)) = oldest else { return Ok(None) };
            let Some(Mail::Cm(event)) = place.mail.take() else { return Ok(None) };
            place.owner.set(Owner::Connection(id));
            Ok(Some(ConnectionRequest { claim: Claim { stack, place }, event }))
        };
        self.claim.until(look).await
    }
}

/// A peer's request for a connection. Dropping it rejects that.
#[derive(Debug)]
pub struct ConnectionRequest<'a> {
    claim: Claim<'a>,
    event: CmEvent,
}

impl<'a> ConnectionRequest<'a> {
    /// The REQ, with its private data and its addresses.
    pub const fn event(&self) -> &CmEvent {
        &self.event
    }

    /// As [`Cm::accept`]. It posts `receives` before the peer can send.
    ///
    /// # Errors
    ///
    /// As that, or [`Error::NotEstablished`].
    pub async fn accept(
        self,
        qp: Qp,
        parameters: &Parameters<'_>,
        receives: &[ReceiveWork<'_>],
    ) -> Result<Connection<'a>, Error> {
        let Self { claim, event } = self;
        if let Some(cause) = claim.place.end.get() {
            return Err(cause.into());
        }
        claim.stack.with_cm(|cm, driver| cm.accept(driver, event.id(), qp, parameters))?;
        Connection::establish(claim, qp, receives).await
    }

    /// Rejects it with [`RejectReason::CONSUMER`] and this private data.
    ///
    /// # Errors
    ///
    /// As [`Cm::reject`].
    pub fn reject(self, data: &[u8]) -> Result<(), Error> {
        self.claim.stack.with_cm(|cm, _| cm.reject(self.event.id(), RejectReason::CONSUMER, data))
    }
}

/// The places that peers' requests leave to local tasks, so that those can go on and free more.
const RESERVED: usize = 2;

fn backlog(places: &Places, context: u64) -> impl Iterator<Item = (&Place, CmId, u64)> {
    places.all.iter().filter_map(move |place| match place.owner.get() {
        Owner::Backlog(id, of, number) if of == context => Some((place, id, number)),
        _ => None,
    })
}

/// The peer must not go on reaching memory through the QP.
pub(super) fn abandon(
    cm: &mut Cm<impl CmSlots>,
    driver: &mut dyn Driver,
    id: CmId,
    qp: Option<Qp>,
) {
    if cm.disconnect(id).is_err()
        && cm.destroy(id).is_ok()
        && let Some((verbs, qp)) = driver.verbs().zip(qp)
    {
        let _ = verbs.modify_qp(qp, &ToError::new().into());
    }
}

pub(super) fn stop_listening(cm: &mut Cm<impl CmSlots>, places: &Places, id: CmId, context: u64) {
    let _ = cm.destroy(id);
    for (place, request, _) in backlog(places, context) {
        let _ = cm.destroy(request);
        place.free();
    }
}

/// Gives each event to the place of its id.
pub(super) fn deliver(cm: &mut Cm<impl CmSlots>, places: &Places) {
    while let Some(event) = cm.next_event() {
        let (id, kind, is_last) = (event.id(), event.kind(), event.is_last());
        if kind == CmEventKind::Request {
            queue_request(cm, places, event);
        } else if let Some(place) = places.find(|owner| owner == Owner::Connection(id)) {
            if kind == CmEventKind::Established {
                place.deliver(Mail::Cm(event));
            } else if is_last || ends_connection(kind) {
                place.end.set(place.end.get().or(Some(kind)));
                place.waker.wake();
            }
            if is_last {
                place.owner.set(Owner::Poller);
            }
        } else if is_last {
            places
                .find(|owner| matches!(owner, Owner::Backlog(of, ..) if of == id))
                .map(Place::free);
        }
    }
}

fn ends_connection(kind: CmEventKind) -> bool {
    use CmEventKind::{Disconnected, Failed, PathLost, QpError, Rejected, TimedOut};
    matches!(kind, Disconnected | Failed(_) | PathLost | QpError | Rejected(_) | TimedOut)
}

fn queue_request(cm: &mut Cm<impl CmSlots>, places: &Places, event: CmEvent) {
    let (id, context) = (event.id(), event.context());
    let listener = places.find(|owner| matches!(owner, Owner::Listener(_, of) if of == context));
    let free = places.all.iter().filter(|place| place.owner.get() == Owner::Nobody).count();
    if let Some(listener) = listener.filter(|_| free > RESERVED)
        && let Ok(place) = places.take(Owner::Backlog(id, context, places.next_number()))
    {
        place.mail.set(Some(Mail::Cm(event)));
        listener.waker.wake();
    } else {
        cm.ignore(id);
    }
}
