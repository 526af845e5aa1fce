//! What the SA client tells its user.

use super::{SaError, SaFailure};
use crate::wire::{Attribute, Mad, Notice};
use crate::{MadService, Received};

/// Names an accepted request. After its last event it names nothing, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SaId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

/// What has happened to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SaEventKind {
    /// A query has its [record](SaEvent::record) or its [table](SaEvent::table).
    Answered,
    /// The SA holds the membership, service or subscription. It comes again when a new subnet
    /// manager has been told.
    InForce,
    /// A subscription has a [notice](SaEvent::notice).
    Notice,
    /// The membership, service or subscription has been cancelled.
    Withdrawn,
    /// The request has ended badly.
    Failed(SaFailure),
}

properties! {
    /// One event of one request.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct SaEvent {
        /// Whose it is.
        pub(super) id: SaId;
        /// The number of its port.
        pub(super) port: u8;
        /// Its request's [context](super::Query::context).
        pub(super) context: u64;
        /// What has happened.
        pub(super) kind: SaEventKind;
        ..
        pub(super) received: Option<Received>;
    }
}

impl SaEvent {
    /// Whether the request has ended with this. Each has exactly one such event.
    pub const fn is_last(&self) -> bool {
        !matches!(self.kind, SaEventKind::InForce | SaEventKind::Notice)
    }

    fn carrying<R: Attribute>(&self) -> Option<&Received> {
        self.received.as_ref().filter(|received| received.mad().attribute_id() == R::ID)
    }

    /// The answer to a [`get`](super::SaClient::get), or the record that is in force, if that is
    /// an `R`.
    pub fn record<R: Attribute>(&self) -> Option<R> {
        let mad = self.carrying::<R>()?.mad();
        (!mad.is_rmpp() && R::OFFSET == Mad::SA_DATA_OFFSET).then(|| mad.attribute())
    }

    /// The notice of an [`SaEventKind::Notice`].
    pub fn notice(&self) -> Option<Notice> {
        notice_in(self.carrying::<Notice>()?.mad())
    }

    /// The records that answer a [`get_table`](super::SaClient::get_table). They lie in the memory
    /// of [their port](Self::port) until the client's next poll.
    ///
    /// # Errors
    ///
    /// [`SaError::NotThatTable`] or [`SaError::TableGone`].
    pub fn table<R: Attribute, P: MadService + ?Sized>(
        &self,
        port: &mut P,
    ) -> Result<impl Iterator<Item = R>, SaError> {
        let received = self.carrying::<R>().filter(|received| received.mad().is_rmpp());
        let received = received.ok_or(SaError::NotThatTable)?;
        if port.number() != self.port || port.read_message(received, 0, &mut []).is_err() {
            return Err(SaError::TableGone);
        }
        let words = received.mad().sa().map_or(0, |header| header.record_stride());
        let stride = usize::from(words).wrapping_mul(8);
        let data_len = received.message_len().saturating_sub(Mad::SA_DATA_OFFSET);
        Ok((0..data_len.checked_div(stride).unwrap_or(0)).map_while(move |index| {
            let mut bytes = [0; Mad::LEN];
            let offset = Mad::SA_DATA_OFFSET.wrapping_add(index.wrapping_mul(stride));
            port.read_message(received, offset, bytes.get_mut(..stride.min(Mad::LEN))?).ok()?;
            Some(R::decode(&bytes))
        }))
    }
}

pub(super) fn notice_in(report: &Mad) -> Option<Notice> {
    Notice::from_prefix(report.as_bytes().get(Mad::SA_DATA_OFFSET..)?)
}
