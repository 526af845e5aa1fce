//! ACK, STOP and ABORT.

use crate::driver::Incoming;
use crate::port::slot::SendFlags;
use crate::port::transactions::Transactions;
use crate::wire::field::copy_prefix;
use crate::wire::{Mad, Method, RmppStatus, RmppType};

/// Losing an ACK costs the sender a timeout, so one that fails to leave is tried again (policy).
const RETRIES: u32 = 3;

/// What goes against the direction of the data has the opposite response bit.
pub(super) fn opposite(method: Method) -> Method {
    Method::new(method.get() ^ Method::RESPONSE_BIT)
}

#[derive(Clone, Copy)]
pub(in crate::port) struct Control {
    kind: RmppType,
    status: RmppStatus,
    segment: u32,
    window: u32,
}

impl Control {
    pub(super) const STOP: Self =
        Self { kind: RmppType::STOP, ..Self::abort(RmppStatus::RESOURCES_EXHAUSTED) };

    pub(in crate::port) const fn ack(segment: u32, window: u32) -> Self {
        Self { kind: RmppType::ACK, status: RmppStatus::NORMAL, segment, window }
    }

    pub(in crate::port) const fn abort(status: RmppStatus) -> Self {
        Self { kind: RmppType::ABORT, status, segment: 0, window: 0 }
    }

    /// Sends it back to where this packet came from.
    pub(in crate::port) fn answer(self, sends: &mut Transactions<'_>, to: &Incoming) {
        self.send(sends, to, opposite(to.mad.method()));
    }

    /// Sends it with this packet's headers and peer.
    #[inline(never)]
    pub(super) fn send(
        self,
        sends: &mut Transactions<'_>,
        like: &Incoming,
        method: Method,
    ) -> Option<()> {
        let mut control = Mad::ZERO;
        copy_prefix(control.as_bytes_mut(), like.mad.headers());
        let mut header = control.set_method(method).rmpp_mut()?;
        header.set_version(Mad::RMPP_VERSION).set_packet_type(self.kind).set_status(self.status);
        header.set_active(true).set_first(false).set_last(false);
        header.set_segment(self.segment).set_length_or_window(self.window);
        let slot = sends.send_own(&control, &like.source, None)?;
        slot.flags.insert(SendFlags::RETRY_ON_ERROR);
        slot.retries_allowed = RETRIES;
        Some(())
    }
}
