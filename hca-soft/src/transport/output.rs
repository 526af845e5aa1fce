//! How packets leave.

use mad_core::Route;
use mad_core::driver::CompletionStatus;
use mad_core::qp::MigrationState;
use mad_core::verbs::QpStatus;
use mad_core::wire::{Mtu, PKey, Qpn};

use super::sequence::Sequence;
use crate::packet::Headers;

/// The packets that a QP sends before the others get a turn (policy).
const BURST: u32 = 64;

/// Writes a packet's payload, or gives the status with which its work request is to fail.
pub type Fill<'a> = dyn FnMut(&mut [u8]) -> Result<(), CompletionStatus> + 'a;

/// The sending half of a device's ports.
pub trait Transmit {
    /// An entry of a port's P_Key table; `None` past the end.
    fn pkey(&self, port: u8, index: u16) -> Option<PKey>;

    /// The longest payload that a port can send now.
    fn mtu(&self, port: u8) -> Mtu;

    /// The most packets that an RC QP may have unacknowledged; by default 64.
    fn window(&self) -> u16 {
        64
    }

    /// Builds a packet in the link's own buffer, and sends it. `fill` is given the place of its
    /// `len` bytes of payload. A packet that the port's state forbids is dropped, and is no error.
    ///
    /// # Errors
    ///
    /// Nothing has been sent.
    fn transmit(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), SendError>;
}

/// What a link needs to address a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The port that sends it.
    pub port: u8,
    /// The queue pair that sends it.
    pub source: Qpn,
    /// The way to the other port.
    pub route: Route,
}

impl Envelope {
    /// That of a packet from this queue pair of this port.
    pub const fn new(port: u8, source: Qpn, route: Route) -> Self {
        Self { port, source, route }
    }
}

/// Why a packet was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// The link has no room yet, or is looking for the next hop.
    Busy,
    /// The next hop does not answer. A data QP takes the packet for lost.
    Unreachable,
    /// The payload could not be written, or the hardware failed.
    Failed(CompletionStatus),
}

/// Why a QP has stopped sending while it has more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    Busy,
    BurstSent,
    Failed(CompletionStatus),
}

impl From<CompletionStatus> for Stop {
    fn from(status: CompletionStatus) -> Self {
        Self::Failed(status)
    }
}

/// One QP's turn on the link.
pub(super) struct Output<'a> {
    pub(super) link: &'a mut dyn Transmit,
    pub(super) number: Qpn,
    pub(super) sent: u32,
}

impl Output<'_> {
    pub(super) fn send(
        &mut self,
        to: &Envelope,
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), Stop> {
        if self.sent >= BURST {
            return Err(Stop::BurstSent);
        }
        match self.link.transmit(to, headers, len, fill) {
            Ok(()) | Err(SendError::Unreachable) => self.sent += 1,
            Err(SendError::Busy) => return Err(Stop::Busy),
            Err(SendError::Failed(status)) => return Err(Stop::Failed(status)),
        }
        Ok(())
    }

    /// Sends to a connected QP's peer, with the fields of the BTH that come from the connection.
    pub(super) fn send_to_peer(
        &mut self,
        status: &QpStatus,
        headers: &mut Headers,
        psn: Sequence,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<(), Stop> {
        headers
            .bth
            .set_migrated(status.migration_state() == MigrationState::Migrated)
            .set_pkey(self.link.pkey(status.port(), status.pkey_index()).unwrap_or(PKey::new(0)))
            .set_destination_qp(status.destination_qp())
            .set_psn(psn.0);
        self.send(&Envelope::new(status.port(), self.number, status.route()), headers, len, fill)
    }
}
