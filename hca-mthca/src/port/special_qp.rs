//! QP0 or QP1, whose packets software builds whole.

use mad_core::Address;
use mad_core::driver::{
    Completion, CompletionStatus, Completions, DriverError, Interface, MadQp, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState, Transition, management};
use mad_core::verbs::provider::{check_receiving, check_sending, post_each, require};
use mad_core::wire::{Mad, QKey};

use super::cache::PortCache;
use crate::Result;
use crate::hca::Hca;
use crate::hw::address::Headers;
use crate::hw::entries::{Cqe, ErrorCqe};
use crate::hw::qp_context::{QpContext, QpSettings};
use crate::hw::wqe::DataSegment;
use crate::placement::Resources;
use crate::queue::{Finished, Geometry, Poster, Purpose, QueuePair, Side, Slot, TRAP_SLOTS};

pub(super) const BAD_PKEY_INDEX: DriverError =
    DriverError::Invalid("the P_Key index is past the table");

/// Each method that takes `slots` gets the QP's own.
pub(super) struct SpecialQp {
    pub pair: QueuePair,
    pub interface: Interface,
    pub state: QpState,
    /// It is in ERR, and the port has not been told.
    pub has_failed: bool,
    cqn: u32,
    qkey: QKey,
    send_psn: u32,
    /// The posted sends that are the firmware's traps.
    traps: u32,
}

impl SpecialQp {
    pub(super) fn new(resources: &Resources, qp: MadQp, rings: Geometry, cqn: u32) -> Self {
        let (port, interface) = (qp.port(), qp.interface());
        let qpn = resources.special_qpn(port, interface);
        let settings = QpSettings::new(interface.qp_type(), qpn, resources.own_pd.into());
        let pair = QueuePair::new(rings, QpSettings { port, ..settings });
        let (state, qkey) = (QpState::Reset, QKey::new(0));
        Self { pair, interface, state, has_failed: false, cqn, qkey, send_psn: 0, traps: 0 }
    }

    /// Has the card make a transition, which is still to be [recorded](Self::record).
    pub(super) fn command(&mut self, hca: &mut Hca<'_>, change: &Transition<'_>) -> Result {
        let mut context = QpContext::ZERO;
        context.encode_special(&self.pair.settings, change, self.cqn);
        self.pair.modify(hca, change, &mut context)
    }

    pub(super) fn record(&mut self, change: &Transition<'_>) {
        self.pair.settings.update(change);
        self.state = change.to();
        self.qkey = change.qkey().unwrap_or(self.qkey);
        self.send_psn = change.send_psn().map_or(self.send_psn, |psn| psn.get());
        if self.state == QpState::Reset {
            self.traps = 0;
        }
    }

    pub(super) fn post_sends(
        &mut self,
        hca: &mut Hca<'_>,
        (slots, cache): (&mut [Slot], &PortCache),
        sends: &[SendRequest<'_>],
        purpose: Purpose,
    ) -> Result<usize> {
        check_sending(self.state)?;
        let mut poster = Poster::default();
        let taken = post_each(sends, |send| {
            let (ring, is_trap) = (self.pair.rings.send, purpose == Purpose::Trap);
            let has_room = match is_trap {
                true => self.traps < TRAP_SLOTS,
                false => {
                    ring.posted.wrapping_sub(self.traps).wrapping_add(TRAP_SLOTS) < ring.entries
                }
            };
            if !has_room {
                return Err(DriverError::Exhausted("the send queue"));
            }
            require(send.payload().len() == Mad::LEN, "a MAD is 256 bytes")?;
            let headers = self.next_headers(cache, &send.address())?;
            let mut data = self.write_packet(hca, &headers, send.payload()).into_iter();
            let queue = self.pair.queue(Side::Send, slots);
            poster.packet(hca, queue, (send.id(), purpose), &headers.lrh, &mut data)?;
            self.traps = self.traps.wrapping_add(is_trap.into());
            Ok(())
        });
        poster.finish(hca);
        taken
    }

    fn next_headers(&mut self, cache: &PortCache, to: &Address) -> Result<Headers> {
        let index = self.pair.settings.pkey_index_for(to);
        let (pkey, psn) = (cache.pkey(index).ok_or(BAD_PKEY_INDEX)?, self.send_psn);
        self.send_psn = psn.wrapping_add(1);
        Ok(Headers::new(self.interface, to, pkey, self.qkey, psn))
    }

    /// Copies a packet to the place of the next send, and gives its gather list.
    fn write_packet(&self, hca: &mut Hca<'_>, headers: &Headers, mad: &[u8]) -> [DataSegment; 2] {
        let QueuePair { rings, buffer, .. } = &self.pair;
        let entry = rings.send.next();
        let (headers_at, mad_at) = (rings.headers_address(entry), rings.sent_mad_address(entry));
        headers.parts().into_iter().fold(headers_at as usize, |at, part| {
            hca.memory.write(buffer, at, part);
            at.wrapping_add(part.len())
        });
        hca.memory.write(buffer, mad_at as usize, mad);
        [(headers_at, headers.len()), (mad_at, Mad::LEN as u32)]
            .map(|(at, len)| DataSegment::new(buffer.key(), at.into(), len))
    }

    pub(super) fn post_receives(
        &mut self,
        hca: &mut Hca<'_>,
        slots: &mut [Slot],
        ids: &[WorkId],
    ) -> Result<usize> {
        check_receiving(self.state)?;
        let (pair, mut poster) = (&mut self.pair, Poster::default());
        let taken = post_each(ids, |&id| {
            let at = pair.rings.received_mad_address(pair.rings.receive.next());
            let data =
                DataSegment::new(pair.buffer.key(), at.into(), Completions::BUFFER_LEN as u32);
            poster.receive(hca, pair.queue(Side::Receive, slots), id, &mut core::iter::once(data))
        });
        poster.finish(hca);
        taken
    }

    /// Adds the end of a caller's request to the batch, and deals with that of a trap.
    pub(super) fn complete(
        &mut self,
        hca: &mut Hca<'_>,
        slots: &mut [Slot],
        (cqe, Finished { slot, entry, .. }): (&Cqe, &Finished),
        batch: &mut Completions<'_>,
    ) {
        let error = cqe.error().map(|error| (error.status(), error.get(ErrorCqe::VENDOR_CODE)));
        let completion = match (slot.purpose, error) {
            (Purpose::Trap, _) => {
                self.traps = self.traps.wrapping_sub(1);
                if error.is_some_and(|(status, _)| status != CompletionStatus::FLUSHED) {
                    self.has_failed |= self.recover_from_trap(hca, slots).is_err();
                }
                return;
            }
            (Purpose::Displaced, Some((CompletionStatus::FLUSHED, _))) => {
                Completion::displaced(slot.id)
            }
            (_, Some((status, code))) => Completion::failed(slot.id, status, code.into()),
            (_, None) if cqe.is_send() => Completion::sent(slot.id),
            (_, None) => Completion::received(slot.id, self.pair.settings.sender(cqe)),
        };
        if let Some(into) = batch.push(completion).filter(|_| completion.receive().is_some()) {
            let at = self.pair.rings.received_mad_address(*entry);
            hca.memory.read(&self.pair.buffer, at as usize, into);
        }
    }

    /// The caller never hears of a trap's error, so it is the driver that must bring the QP out of
    /// SQE. The caller's sends behind the trap end as displaced.
    #[cold]
    fn recover_from_trap(&mut self, hca: &mut Hca<'_>, slots: &mut [Slot]) -> Result {
        let attributes = QpAttributes::from(management::SqeToRts::new());
        self.command(hca, &attributes.check(self.interface.qp_type(), self.state)?)?;
        let queue = self.pair.queue(Side::Send, slots);
        for entry in queue.ring.oldest(queue.ring.posted) {
            if let Some(slot) = queue.slots.get_mut(entry).filter(|s| s.purpose != Purpose::Trap) {
                slot.purpose = Purpose::Displaced;
            }
        }
        Ok(())
    }
}
