//! Shared receive queues. A QP that has one keeps a receive only while a message is filling it.

use mad_core::wire::Qpn;

use super::qp::Qp;
use super::{Engine, Receive};

impl Engine {
    /// Has a QP take its receives from the shared queue with this number.
    pub(crate) fn share_receives(&mut self, qpn: Qpn, queue: u32) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.shared_queue = Some(queue);
        }
    }

    pub(crate) fn post_shared(&mut self, queue: u32, receive: Receive) {
        self.shared.entry(queue).or_default().push_back(receive);
    }

    /// The receives that no message has taken.
    pub(crate) fn shared_len(&self, queue: u32) -> usize {
        self.shared.get(&queue).map_or(0, |receives| receives.len())
    }

    /// Discards its receives without completions.
    pub(crate) fn destroy_shared(&mut self, queue: u32) {
        self.shared.remove(&queue);
    }

    /// Gives a QP a packet, with the loan of a shared receive if it uses those.
    pub(super) fn with_receiver(&mut self, qpn: Qpn, action: impl FnOnce(&mut Qp)) {
        let queue =
            self.qps.get(&qpn).filter(|qp| qp.takes_packets()).and_then(|qp| qp.shared_queue);
        let Some(queue) = queue else { return self.with_qp(qpn, action) };
        let mut receives = self.shared.remove(&queue).unwrap_or_default();
        self.with_qp(qpn, |qp| {
            if qp.receives.front().is_none()
                && let Some(receive) = receives.pop_front()
            {
                qp.receives.push(receive);
            }
            action(qp);
            if !qp.responder.is_filling_receive()
                && let Some(unused) = qp.receives.front().cloned()
            {
                qp.receives.pop();
                receives.push_front(unused);
            }
        });
        self.shared.insert(queue, receives);
    }
}
