//! QP0 and QP1. A MAD is built in the link's buffer as it is posted, so only its completion waits.

use mad_core::driver::{
    Completion, CompletionStatus, Completions, DriverError, Interface, MadQp, ReceiveInfo,
    SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::provider::{check_receiving, check_sending, require};
use mad_core::wire::{Grh, PKey, QKey};

use crate::packet::{Headers, copy};
use crate::transport::{Arrival, Discard, Envelope, PKeys, SendError, Transmit, check_state};

/// One entry of a send queue, and one of a receive queue.
#[derive(Debug)]
pub(super) struct MadSlot {
    send: (WorkId, CompletionStatus),
    receive: WorkId,
    info: Option<ReceiveInfo>,
    bytes: [u8; Completions::BUFFER_LEN],
}

impl MadSlot {
    pub(super) const EMPTY: Self = Self {
        send: (WorkId::new(0), CompletionStatus::SUCCESS),
        receive: WorkId::new(0),
        info: None,
        bytes: [0; Completions::BUFFER_LEN],
    };
}

/// The entries of a queue, among a QP's slots.
#[derive(Clone, Copy, Debug)]
struct Ring {
    oldest: usize,
    len: usize,
}

impl Ring {
    const EMPTY: Self = Self { oldest: 0, len: 0 };

    fn at(self, slots: &mut [MadSlot], place: usize) -> Option<&mut MadSlot> {
        let index = self.oldest.wrapping_add(place).checked_rem(slots.len())?;
        slots.get_mut(index).filter(|_| place < self.len)
    }

    fn push<'a>(&mut self, slots: &'a mut [MadSlot]) -> Option<&'a mut MadSlot> {
        self.len = Some(self.len + 1).filter(|&len| len <= slots.len())?;
        self.at(slots, self.len - 1)
    }

    fn pop<'a>(&mut self, slots: &'a mut [MadSlot]) -> Option<&'a mut MadSlot> {
        let next = (self.oldest + 1).checked_rem(slots.len())?;
        let slot = self.at(slots, 0)?;
        *self = Self { oldest: next, len: self.len - 1 };
        Some(slot)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MadQueues {
    state: QpState,
    qkey: QKey,
    psn: u32,
    /// Those that have ended, and have not been polled.
    sends: Ring,
    receives: Ring,
    /// How many of the receives, from the oldest, have a MAD.
    filled: usize,
}

impl MadQueues {
    pub(super) const RESET: Self = Self {
        state: QpState::Reset,
        qkey: QKey::new(0),
        psn: 0,
        sends: Ring::EMPTY,
        receives: Ring::EMPTY,
        filled: 0,
    };

    pub(super) fn modify(
        &mut self,
        interface: Interface,
        attributes: &QpAttributes,
    ) -> Result<(), DriverError> {
        let change = attributes.check(interface.qp_type(), self.state)?;
        check_state(self.state, &change)?;
        if change.to() == QpState::Reset {
            *self = Self::RESET;
        }
        (self.state, self.qkey) = (change.to(), change.qkey().unwrap_or(self.qkey));
        self.psn = change.send_psn().map_or(self.psn, |psn| psn.get());
        Ok(())
    }

    pub(super) fn send(
        &mut self,
        slots: &mut [MadSlot],
        link: &mut dyn Transmit,
        qp: MadQp,
        request: &SendRequest<'_>,
    ) -> Result<(), DriverError> {
        check_sending(self.state)?;
        if self.sends.len >= slots.len() {
            return Err(DriverError::Exhausted("the send queue"));
        }
        let status = match self.state {
            QpState::Rts => self.transmit(link, qp, request)?,
            QpState::Sqd => return Err(DriverError::Again),
            _ => CompletionStatus::FLUSHED,
        };
        if self.state == QpState::Rts && status != CompletionStatus::SUCCESS {
            self.state = QpState::Sqe;
        }
        if let Some(slot) = self.sends.push(slots) {
            slot.send = (request.id(), status);
        }
        Ok(())
    }

    fn transmit(
        &mut self,
        link: &mut dyn Transmit,
        qp: MadQp,
        request: &SendRequest<'_>,
    ) -> Result<CompletionStatus, DriverError> {
        let (to, mad, own) = (request.address(), request.payload(), qp.interface().qpn());
        let pkey = match qp.interface() {
            Interface::Smi => Some(PKey::DEFAULT),
            Interface::Gsi => link.pkey(qp.port(), to.pkey_index()),
        };
        require(pkey.is_some(), "the P_Key index is past the table")?;
        let qkey = to.qkey().or_own(self.qkey);
        let mut headers = Headers::datagram(own, to.qpn(), pkey.unwrap_or(PKey::DEFAULT), qkey);
        headers.bth.set_psn(self.psn);
        let fill = &mut |into: &mut [u8]| {
            copy(into, mad);
            Ok(())
        };
        match link.transmit(&Envelope::new(qp.port(), own, to.route()), &headers, mad.len(), fill) {
            Ok(()) => self.psn = self.psn.wrapping_add(1) & 0xff_ffff,
            Err(SendError::Busy) => return Err(DriverError::Again),
            Err(SendError::Unreachable) => {
                return Err(DriverError::Device("no host answers at that IP address"));
            }
            Err(SendError::Failed(status)) => return Ok(status),
        }
        Ok(CompletionStatus::SUCCESS)
    }

    pub(super) fn post_receive(
        &mut self,
        slots: &mut [MadSlot],
        id: WorkId,
    ) -> Result<(), DriverError> {
        check_receiving(self.state)?;
        self.receives.push(slots).ok_or(DriverError::Exhausted("the receive queue"))?.receive = id;
        Ok(())
    }

    /// Whether another MAD would be dropped, though a poll would make room for it.
    pub(super) fn is_full(&self) -> bool {
        self.filled != 0 && self.filled == self.receives.len
    }

    pub(super) fn receive(
        &mut self,
        slots: &mut [MadSlot],
        interface: Interface,
        arrival: &Arrival<'_>,
        pkeys: &PKeys<'_>,
    ) -> Result<(), Discard> {
        let is_ready = !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error);
        // A longer one would fail the receive, and any peer could so stop the QP.
        if !is_ready || arrival.payload.len() > Completions::BUFFER_LEN - Grh::LEN {
            return Err(Discard::NoQp);
        }
        let info = arrival.check_datagram(interface.qp_type(), self.qkey, 0, pkeys)?;
        let slot = self.receives.at(slots, self.filled).ok_or(Discard::NoReceive)?;
        copy(&mut slot.bytes, arrival.grh.map_or(&[], Grh::as_bytes));
        copy(&mut slot.bytes[Grh::LEN..], arrival.payload);
        (slot.info, self.filled) = (Some(info), self.filled + 1);
        Ok(())
    }

    pub(super) fn poll(&mut self, slots: &mut [MadSlot], batch: &mut Completions<'_>) {
        while batch.room() != 0 {
            if let Some(&mut MadSlot { send: (id, status), .. }) = self.sends.pop(slots) {
                batch.push(Completion::failed(id, status, 0));
            } else if (self.filled != 0 || self.state == QpState::Error)
                && let Some(slot) = self.receives.pop(slots)
            {
                let completion = match slot.info.filter(|_| self.filled != 0) {
                    Some(info) => Completion::received(slot.receive, info),
                    None => Completion::failed(slot.receive, CompletionStatus::FLUSHED, 0),
                };
                self.filled = self.filled.saturating_sub(1);
                copy(batch.push(completion).unwrap_or_default(), &slot.bytes);
            } else {
                break;
            }
        }
    }
}

/// QP0 and QP1 of each port, while it is open.
#[derive(Debug)]
pub(super) struct MadPorts {
    pub(super) open: [Option<[MadQueues; 2]>; crate::MAX_PORTS],
    pub(super) has_smi: bool,
    /// The slots of each QP.
    pub(super) depth: usize,
}

impl MadPorts {
    pub(super) fn find<'a>(
        &'a mut self,
        slots: &'a mut [MadSlot],
        qp: MadQp,
    ) -> Option<(&'a mut MadQueues, &'a mut [MadSlot])> {
        let port = usize::from(qp.port()).wrapping_sub(1);
        let [smi, gsi] = self.open.get_mut(port)?.as_mut()?;
        let (queues, place) = match (qp.interface(), self.has_smi) {
            (Interface::Smi, false) => return None,
            (Interface::Gsi, false) => (gsi, port),
            (Interface::Smi, true) => (smi, 2 * port),
            (Interface::Gsi, true) => (gsi, 2 * port + 1),
        };
        Some((queues, slots.get_mut(place.wrapping_mul(self.depth)..)?.get_mut(..self.depth)?))
    }
}
