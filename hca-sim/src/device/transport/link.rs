//! The chip as the transport's link, and how fast it takes packets.

use std::time::Duration;

use hca_soft::packet::Headers;
use hca_soft::packet::opcode::{self, RC, TRANSPORT};
use hca_soft::transport::{Envelope, Fill, SendError, Transmit};
use mad_core::Instant;
use mad_core::wire::{Mtu, PKey};

use crate::device::chip::Chip;
use crate::packet::Packet;

/// The packets that a node makes at one instant, over all its QPs (policy).
const OUTBOX_LIMIT: usize = 4096;
/// How far ahead of its cable a port may be (policy).
const LEAD: Duration = Duration::from_micros(100);
const SHORTEST_PAUSE: Duration = Duration::from_micros(1);

/// It holds back what has no window of its own, so that a long message takes time and not memory.
/// A message may be 2 GiB, and a guest may post thousands.
pub(super) struct ChipLink<'a> {
    pub(super) chip: &'a mut Chip,
    pub(super) now: Instant,
}

impl ChipLink<'_> {
    /// How long until the port may take more.
    fn backlog(&self, port: u8) -> Duration {
        let port = self.chip.has_port(port).then(|| self.chip.port(port));
        port.map_or(Duration::ZERO, |port| port.busy_until.since(self.now + LEAD))
    }

    /// When a QP that has more to send on this port is to go on.
    pub(super) fn resume_at(&self, port: u8) -> Instant {
        self.now + self.backlog(port).max(SHORTEST_PAUSE)
    }

    pub(super) fn is_full(&self) -> bool {
        self.chip.outbox.len() >= OUTBOX_LIMIT
    }
}

impl Transmit for ChipLink<'_> {
    fn pkey(&self, port: u8, index: u16) -> Option<PKey> {
        self.chip.pkey(port, index)
    }

    fn mtu(&self, port: u8) -> Mtu {
        let port = self.chip.has_port(port).then(|| self.chip.port(port));
        port.map_or(Mtu::BYTES_256, |port| port.info.neighbor_mtu())
    }

    fn transmit(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), SendError> {
        if !self.chip.has_port(to.port) {
            return Err(SendError::Unreachable);
        }
        let is_paced = match headers.bth.opcode().get() {
            opcode::READ_RESPONSE_FIRST..=opcode::READ_RESPONSE_ONLY => true,
            other => other & TRANSPORT != RC,
        };
        if self.is_full() || (is_paced && !self.backlog(to.port).is_zero()) {
            return Err(SendError::Busy);
        }
        let source = self.chip.port(to.port).source_lid(to.route.path_bits());
        let packet = Packet::build((source, &to.route, 0), headers, len, fill);
        let packet = packet.map_err(SendError::Failed)?;
        self.chip.send(to.port, packet, None);
        Ok(())
    }
}
