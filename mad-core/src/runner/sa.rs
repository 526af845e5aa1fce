//! Requests to the SA that can be awaited.

use super::handle::Claim;
use super::node::Node;
use super::places::{Mail, Owner, Place, Places};
use super::{AsyncStack, Error};
use crate::sa::{Query, SaClient, SaError, SaEvent, SaEventKind, SaFailure, SaSlots};
use crate::wire::{Attribute, JoinState, McMemberRecord, ServiceRecord};

/// The SA client of one port. Each call fails as its namesake of [`SaClient`] does, or with
/// [`Error::SaFailed`] or [`Error::Full`].
#[derive(Clone, Copy, Debug)]
pub struct Sa<'a> {
    stack: AsyncStack<'a>,
    port: u8,
}

fn succeeded(event: SaEvent) -> Result<SaEvent, Error> {
    match event.kind() {
        SaEventKind::Failed(failure) => Err(failure.into()),
        _ => Ok(event),
    }
}

fn take_event(_: &mut dyn Node, place: &Place) -> Result<Option<SaEvent>, Error> {
    let Some(Mail::Sa(event)) = place.mail.take() else { return Ok(None) };
    succeeded(event).map(Some)
}

async fn record<R: Attribute>(claim: &Claim<'_>) -> Result<R, Error> {
    Ok(claim.until(take_event).await?.record().ok_or(SaError::NotThatTable)?)
}

impl<'a> Sa<'a> {
    /// For the port with this number.
    pub const fn new(stack: AsyncStack<'a>, port: u8) -> Self {
        Self { stack, port }
    }

    /// The one record that matches.
    pub async fn get<R: Attribute>(self, query: &Query<R>) -> Result<R, Error> {
        record(&self.stack.begin(|node| Ok(Owner::Sa(node.sa().get(self.port, query)?)))?).await
    }

    /// Gives `each` every record that matches.
    pub async fn get_table<R: Attribute>(
        self,
        query: &Query<R>,
        mut each: impl FnMut(R),
    ) -> Result<(), Error> {
        let ask = |node: &mut dyn Node| Ok(Owner::SaTable(node.sa().get_table(self.port, query)?));
        let look = |node: &mut dyn Node, place: &Place| {
            let is_next = node.sa().next_request().map(Owner::SaTable) == Some(place.owner.get());
            let Some(event) = is_next.then(|| node.sa().next_event()).flatten() else {
                return Ok(None);
            };
            succeeded(event)?.table(node.port(self.port)?)?.for_each(&mut each);
            Ok(Some(()))
        };
        self.stack.begin(ask)?.until(look).await
    }

    /// Joins a multicast group, and gives its record.
    pub async fn join(
        self,
        group: &Query<McMemberRecord>,
        state: JoinState,
    ) -> Result<(Standing<'a>, McMemberRecord), Error> {
        let claim =
            self.stack.begin(|node| Ok(Owner::Sa(node.sa().join(self.port, group, state)?)))?;
        let record = record(&claim).await?;
        Ok((Standing(claim), record))
    }

    /// Registers a service.
    pub async fn register_service(self, service: &ServiceRecord) -> Result<Standing<'a>, Error> {
        let ask =
            |node: &mut dyn Node| Ok(Owner::Sa(node.sa().register_service(self.port, service)?));
        let claim = self.stack.begin(ask)?;
        claim.until(take_event).await?;
        Ok(Standing(claim))
    }
}

/// A membership or a service, which the client keeps in force until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Standing<'a>(Claim<'a>);

impl Standing<'_> {
    /// Waits until the client has given it up, as when a new subnet manager refuses it.
    ///
    /// # Errors
    ///
    /// [`Error::Nested`].
    pub async fn lost(self) -> Result<SaFailure, Error> {
        loop {
            match self.0.until(take_event).await {
                Ok(_) => {}
                Err(Error::SaFailed(failure)) => return Ok(failure),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Gives each event to the place of its request. A later one tells more than the one it replaces.
pub(super) fn deliver(sa: &mut SaClient<impl SaSlots>, places: &Places) {
    while let Some(id) = sa.next_request() {
        if let Some(place) = places.find(|owner| owner == Owner::SaTable(id)) {
            return place.waker.wake();
        }
        let Some(event) = sa.next_event() else { return };
        if let Some(place) = places.find(|owner| owner == Owner::Sa(id)) {
            place.deliver(Mail::Sa(event));
        }
    }
}
