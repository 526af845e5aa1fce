//! Gives each message to its connection, and answers those that have none.

use super::engine::Engine;
use super::index::Key;
use super::path::Path;
use super::{CmEventKind, Connection, ConnectionState as State};
use crate::driver::{Driver, PortAttributes};
use crate::wire::connection::{
    Apr, AprStatus, Drep, Dreq, Lap, Mra, Rej, RejectReason, Rep, Req, Rtu, SidrRep, SidrReq,
    SidrStatus, Subject,
};
use crate::wire::{AttributeId, Lid, Mad};
use crate::{Address, Received};

/// A message, and where it came from.
pub(super) struct Input<'a> {
    pub port: u8,
    /// The one of that port's LIDs to which it was sent.
    pub lid: Lid,
    pub source: Address,
    pub mad: &'a Mad,
}

impl<'a> Input<'a> {
    pub(super) fn new(number: u8, port: &PortAttributes, received: &'a Received) -> Self {
        let source = received.source();
        let low_bits =
            u16::from(source.route().path_bits()) & !u16::MAX.unbounded_shl(port.lmc().into());
        Self {
            port: number,
            lid: Lid::new(port.lid().get() | low_bits),
            source,
            mad: received.mad(),
        }
    }

    pub(super) fn came_along(&self, path: &Path) -> bool {
        let record = &path.record;
        (self.port, self.lid, self.source.lid())
            == (path.port, record.source_lid(), record.destination_lid())
    }

    /// The sender's and the receiver's ids, with which every message starts that has both.
    fn ids(&self) -> (u32, u32) {
        let start = Rtu(self.mad);
        (start.local_id(), start.remote_id())
    }
}

/// An answer that no connection remembers.
#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Rej(RejectReason),
    Drep,
    Apr(AprStatus),
    SidrRep(SidrStatus),
}

impl Refusal {
    pub(super) fn write(self, message: &Mad, answer: &mut Mad) {
        let (theirs, ours, tid) =
            (Rtu(message).local_id(), Rtu(message).remote_id(), message.tid());
        match self {
            Self::Rej(reason) => {
                let (subject, ours) = match message.attribute_id() {
                    AttributeId::CM_REQ => (Subject::REQ, 0),
                    _ => (Subject::REP, ours),
                };
                Rej::write(answer, tid)
                    .set_local_id(ours)
                    .set_remote_id(theirs)
                    .set_subject(subject)
                    .set_reason(reason);
            }
            Self::Drep => _ = Drep::write(answer, tid).set_local_id(ours).set_remote_id(theirs),
            Self::Apr(status) => {
                Apr::write(answer, tid).set_local_id(ours).set_remote_id(theirs).set_status(status);
            }
            Self::SidrRep(status) => {
                SidrRep::write(answer, tid)
                    .set_request_id(theirs)
                    .set_service(SidrReq(message).service())
                    .set_status(status);
            }
        }
    }
}

impl Connection {
    /// Has the next reply go back to where this message came from.
    pub(super) fn answer_to(&mut self, input: &Input<'_>) {
        (self.their_tid, self.reply_port, self.reply_to) =
            (input.mad.tid(), input.port, input.source);
    }

    /// Sends the last reply again, if it is a message of this kind.
    pub(super) fn repeat_reply(&mut self, kind: AttributeId, input: &Input<'_>) {
        if self.reply.attribute_id() == kind {
            self.answer_to(input);
            self.reply.set_tid(input.mad.tid());
            self.owes_reply = true;
        }
    }
}

impl Engine<'_> {
    /// The connection that a message names by both ids. One whose REQ is open knows only its own.
    fn addressee(&mut self, input: &Input<'_>) -> Option<u32> {
        let (theirs, ours) = input.ids();
        let index = self.find_local(ours)?;
        let connection = self.slots.connection(index)?;
        let is_known = connection.terms.remote_qpn.is_some() && connection.remote_id == theirs;
        (is_known || connection.state == State::ReqSent).then_some(index)
    }

    /// A peer that gives up on its REQ may not know our id, and names its node instead.
    fn rejected(&mut self, input: &Input<'_>) -> Option<u32> {
        let rej = Rej(input.mad);
        if rej.reason() == RejectReason::TIMEOUT && rej.information_len() >= 8 {
            let by_node = self.find(Key::RemoteId(rej.node_guid(), rej.local_id()));
            return by_node.or_else(|| self.addressee(input));
        }
        self.addressee(input)
    }

    #[inline(never)]
    pub(super) fn receive(
        &mut self,
        input: &Input<'_>,
        driver: &mut dyn Driver,
    ) -> Result<(), Refusal> {
        let (mad, now) = (input.mad, self.state.now);
        let index = match mad.attribute_id() {
            AttributeId::CM_REQ => return self.take_req(input, &Req(mad), driver),
            AttributeId::CM_SIDR_REQ => return self.take_sidr_req(input, &SidrReq(mad)),
            AttributeId::CM_SIDR_REP => self.find_local(SidrRep(mad).request_id()),
            AttributeId::CM_REJ => self.rejected(input),
            _ => self.addressee(input),
        };
        let Some((index, connection)) = index.and_then(|at| Some((at, self.slots.connection(at)?)))
        else {
            return match mad.attribute_id() {
                AttributeId::CM_REP => Err(Refusal::Rej(RejectReason::INVALID_ID)),
                AttributeId::CM_DREQ => Err(Refusal::Drep),
                AttributeId::CM_LAP => Err(Refusal::Apr(AprStatus::INVALID_ID)),
                _ => Ok(()),
            };
        };
        let event = match mad.attribute_id() {
            AttributeId::CM_MRA => connection.take_mra(&Mra(mad), now),
            AttributeId::CM_REJ => connection.take_rej(&Rej(mad)),
            AttributeId::CM_REP => self.take_rep(index, input, &Rep(mad)),
            // The peer has not had our REJ, and would think itself connected.
            AttributeId::CM_RTU if connection.state == State::Timewait => {
                connection.repeat(AttributeId::CM_REJ, input)
            }
            AttributeId::CM_RTU => connection.establish().ok().map(|()| CmEventKind::Established),
            AttributeId::CM_DREQ => connection.take_dreq(input, &Dreq(mad))?,
            AttributeId::CM_DREP => connection.take_drep(),
            AttributeId::CM_LAP => self.take_lap(index, input, &Lap(mad), driver)?,
            AttributeId::CM_APR => connection.take_apr(mad.tid(), &Apr(mad)),
            AttributeId::CM_SIDR_REP => connection.take_sidr_rep(&SidrRep(mad)),
            _ => None,
        };
        if let Some(kind) = event {
            self.raise(index, kind, Some(mad));
        }
        self.sync(index);
        Ok(())
    }
}
