//! The responses to an RDMA read, which go out a burst at a time.

use mad_core::qp::Access;
use mad_core::verbs::RemoteAddress;
use mad_core::wire::Bth;

use super::Env;
use super::frame::{Frame, Position, Sequence, packets_for};
use super::pacing::BURST;
use super::qp::Qp;
use super::responder::moved;

#[derive(Clone, Copy)]
pub(super) struct ReadResponse {
    first: Sequence,
    source: RemoteAddress,
    len: u32,
    msn: u32,
    /// The response packets sent so far, and their total.
    sent: u32,
    count: u32,
}

impl Qp {
    /// Begins a read that has been checked, in place of any other, and says how many PSNs it covers.
    pub(super) fn begin_read(&mut self, first: Sequence, source: RemoteAddress, len: u32) -> u32 {
        let (msn, count) = (self.responder.msn, packets_for(len.into(), self.mtu()));
        self.responder.reading = Some(ReadResponse { first, source, len, msn, sent: 0, count });
        count
    }

    /// Ends a read that is nearly done, so that the answer to the next request comes after it. It
    /// says `false` if much is left, when no requester that keeps to its window sends a new one.
    pub(super) fn finish_read(&mut self, env: &mut Env<'_>) -> bool {
        if self.responder.reading.is_some_and(|reading| reading.count - reading.sent <= BURST) {
            self.continue_read(env, BURST);
        }
        self.responder.reading.is_none()
    }

    /// Sends up to this many more responses.
    pub(super) fn continue_read(&mut self, env: &mut Env<'_>, most: u32) {
        let Some(reading) = self.responder.reading.take() else { return };
        let ReadResponse { first, source, len, msn, sent, count } = reading;
        let end = count.min(sent.saturating_add(most));
        for index in sent..end {
            let offset = index as usize * self.mtu();
            let mut data = vec![0; self.mtu().min(len as usize - offset)];
            let at = source.plus(offset as u64);
            // Its key can be revoked between packets.
            let read = self.open(env, at, data.len() as u32, Access::REMOTE_READ).and_then(|()| {
                moved(data.is_empty() || env.host.read(at.key(), at.address(), &mut data))
            });
            if let Err(refusal) = read {
                return self.refuse(env, first.plus(index), &refusal);
            }
            let frame =
                Frame::ReadResponse { position: Position::of(index, count), msn, data: &data };
            self.emit(env, first.plus(index), &frame, Bth::default());
        }
        if end < count {
            self.responder.reading = Some(ReadResponse { sent: end, ..reading });
            self.pause(env);
        }
    }
}
