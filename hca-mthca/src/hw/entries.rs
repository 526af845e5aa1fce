//! What the card writes: completion queue entries and event queue entries.

use mad_core::driver::{CompletionStatus, ReceiveInfo};
use mad_core::wire::{Lid, Qpn};

use super::NUMBER_MASK;
use super::wqe::SIZE_MASK;

pub(crate) const ENTRY_LEN: usize = 32;
/// The last byte of either kind of entry says whose it is.
pub(crate) const OWNER_OFFSET: usize = 31;
pub(crate) const CARD_OWNS: u8 = 0x80;

layout! {
    Cqe[32] {
        0x00 => QPN: u32,
        0x08 => SOURCE_QP: u32,
        /// In the upper half.
        0x0c => SERVICE_LEVEL: u8,
        0x0d => GRH_AND_PATH_BITS: u8,
        0x0e => SOURCE_LID: u16,
        /// On QP1, the P_Key index in the upper half.
        0x10 => IMMEDIATE: u32,
        0x14 => BYTE_COUNT: u32,
        /// The WQE's address, with its size in the low six bits.
        0x18 => WQE: u32,
        0x1c => OPCODE: u8,
        0x1d => IS_SEND: u8,
    }
}

layout! {
    /// What a [`Cqe`] holds when it reports an error.
    ErrorCqe[32] {
        0x10 => SYNDROME: u8,
        0x11 => VENDOR_CODE: u8,
        /// How many more doorbells' WQEs it stands for.
        0x12 => DOORBELLS: u16,
        0x18 => WQE: u32,
    }
}

impl Cqe {
    const SEND_ERROR: u8 = 0xff;
    const RECEIVE_ERROR: u8 = 0xfe;

    pub(crate) fn qpn(&self) -> u32 {
        self.get(Self::QPN) & NUMBER_MASK
    }

    pub(crate) fn wqe_address(&self) -> u32 {
        self.get(Self::WQE) & !SIZE_MASK
    }

    pub(crate) fn error(&self) -> Option<ErrorCqe> {
        matches!(self.get(Self::OPCODE), Self::SEND_ERROR | Self::RECEIVE_ERROR)
            .then_some(ErrorCqe(self.0))
    }

    pub(crate) fn is_send(&self) -> bool {
        match self.get(Self::OPCODE) {
            Self::SEND_ERROR => true,
            Self::RECEIVE_ERROR => false,
            _ => self.get(Self::IS_SEND) & 0x80 != 0,
        }
    }

    /// What took the receive, by the BTH opcode of its last packet.
    pub(crate) fn arrival(&self) -> Option<Arrival> {
        match self.get(Self::OPCODE) & 0x1f {
            0x02 | 0x04 => Some(Arrival::Send),
            0x03 | 0x05 => Some(Arrival::SendWithImmediate),
            0x09 | 0x0b => Some(Arrival::WriteWithImmediate),
            _ => None,
        }
    }

    pub(crate) fn sender(&self) -> ReceiveInfo {
        let (lid, qpn) =
            (Lid::new(self.get(Self::SOURCE_LID)), Qpn::new(self.get(Self::SOURCE_QP)));
        let path = self.get(Self::GRH_AND_PATH_BITS);
        ReceiveInfo::new(self.get(Self::BYTE_COUNT), lid, qpn)
            .with_service_level(self.get(Self::SERVICE_LEVEL) >> 4)
            .with_path_bits(path & 0x7f)
            .with_grh(path & 0x80 != 0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    Send,
    SendWithImmediate,
    WriteWithImmediate,
}

impl ErrorCqe {
    pub(crate) const FLUSHED: u8 = 0x05;

    pub(crate) fn status(&self) -> CompletionStatus {
        match self.get(Self::SYNDROME) {
            0x01 => CompletionStatus::LOCAL_LENGTH_ERROR,
            0x02 => CompletionStatus::LOCAL_QP_OPERATION_ERROR,
            0x04 => CompletionStatus::LOCAL_PROTECTION_ERROR,
            Self::FLUSHED => CompletionStatus::FLUSHED,
            0x10 => CompletionStatus::BAD_RESPONSE,
            0x11 => CompletionStatus::LOCAL_ACCESS_ERROR,
            0x12 => CompletionStatus::REMOTE_INVALID_REQUEST,
            0x13 => CompletionStatus::REMOTE_ACCESS_ERROR,
            0x14 => CompletionStatus::REMOTE_OPERATION_ERROR,
            0x15 => CompletionStatus::RETRIES_EXCEEDED,
            0x16 => CompletionStatus::RNR_RETRIES_EXCEEDED,
            0x22 => CompletionStatus::REMOTE_ABORT,
            _ => CompletionStatus::GENERAL_ERROR,
        }
    }
}

layout! {
    Eqe[32] {
        0x01 => TYPE: u8,
        0x03 => SUBTYPE: u8,
        /// The number of a CQ, a QP or an SRQ.
        0x04 => OBJECT: u32,
        /// In bits 5:4.
        0x0c => PORT: u8,
    }
}

/// What an event is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    Cq(u32),
    Qp(u32),
    Srq(u32),
    Port { number: u8, is_active: bool },
}

impl Eqe {
    /// `None` for any other type.
    pub(crate) fn subject(&self) -> Option<Subject> {
        use event::*;
        const PORT_ACTIVE: u8 = 4;
        let number = self.get(Self::OBJECT) & NUMBER_MASK;
        Some(match self.get(Self::TYPE) {
            COMPLETION | CQ_FAILED => Subject::Cq(number),
            SRQ_LIMIT | SRQ_FAILED => Subject::Srq(number),
            PATH_MIGRATED | ESTABLISHED | SEND_QUEUE_DRAINED | MIGRATION_FAILED | LAST_WQE
            | QP_FAILED | INVALID_REQUEST | ACCESS_ERROR => Subject::Qp(number),
            PORT_CHANGED => Subject::Port {
                number: self.get(Self::PORT) >> 4 & 3,
                is_active: self.get(Self::SUBTYPE) == PORT_ACTIVE,
            },
            _ => return None,
        })
    }
}

/// The types of event.
pub(crate) mod event {
    pub(crate) const COMPLETION: u8 = 0x00;
    pub(crate) const PATH_MIGRATED: u8 = 0x01;
    pub(crate) const ESTABLISHED: u8 = 0x02;
    pub(crate) const SEND_QUEUE_DRAINED: u8 = 0x03;
    pub(crate) const CQ_FAILED: u8 = 0x04;
    pub(crate) const QP_FAILED: u8 = 0x05;
    pub(crate) const EE_CONTEXT_FAILED: u8 = 0x06;
    pub(crate) const MIGRATION_FAILED: u8 = 0x07;
    pub(crate) const CATASTROPHE: u8 = 0x08;
    pub(crate) const PORT_CHANGED: u8 = 0x09;
    pub(crate) const ECC_ERROR: u8 = 0x0e;
    pub(crate) const EQ_OVERFLOW: u8 = 0x0f;
    pub(crate) const INVALID_REQUEST: u8 = 0x10;
    pub(crate) const ACCESS_ERROR: u8 = 0x11;
    pub(crate) const SRQ_FAILED: u8 = 0x12;
    pub(crate) const LAST_WQE: u8 = 0x13;
    pub(crate) const SRQ_LIMIT: u8 = 0x14;

    /// Those that a card with SRQs is asked for too.
    pub(crate) const OF_SRQS: u64 = 1 << SRQ_FAILED | 1 << LAST_WQE | 1 << SRQ_LIMIT;

    /// Those that MAP_EQ asks for. Completions and overflows come unasked.
    pub(crate) const WANTED: u64 = 1 << PATH_MIGRATED
        | 1 << ESTABLISHED
        | 1 << SEND_QUEUE_DRAINED
        | 1 << CQ_FAILED
        | 1 << QP_FAILED
        | 1 << EE_CONTEXT_FAILED
        | 1 << MIGRATION_FAILED
        | 1 << CATASTROPHE
        | 1 << PORT_CHANGED
        | 1 << ECC_ERROR
        | 1 << INVALID_REQUEST
        | 1 << ACCESS_ERROR;
}
