//! The driver's own copy of each object. The card cannot reach these, and all zeros is a free one.

use mad_core::Address;
use mad_core::driver::{DriverError, Interface};
use mad_core::qp::{Access, QpState, QpType};
use mad_core::verbs::{Cq, Handle, Qp};
use mad_core::wire::{PKey, QKey, Qpn};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Result;
use crate::bus::Translation;
use crate::dma::Memory;
use crate::hw::address::{AddressVector, Headers};
use crate::hw::qp_context::{QpFacts, state_code, state_of};
use crate::hw::{MAX_GUIDS, MAX_PKEYS, PORTS};
use crate::queue::{CompletionQueue, WorkQueues};
use crate::table::Object;

/// QP0 of each port and then QP1 of each come first in the QP table, as they do in the card's.
pub(crate) const SPECIAL_QPS: u32 = 2 * PORTS;

macro_rules! objects {
    ($($(#[$meta:meta])* $name:ident($kind:literal, $table:literal) { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable)]
        #[repr(C, packed)]
        pub(crate) struct $name {
            pub(crate) generation: u32,
            $($fields)*
        }

        impl Object for $name {
            const KIND: &str = $kind;
            const TABLE: &str = $table;

            fn generation(&self) -> u32 {
                self.generation
            }
        }
    )*};
}

objects! {
    PdRecord("protection domain", "the profile's protection domains") {
        pub(crate) qps: u32,
        pub(crate) regions: u32,
        pub(crate) address_handles: u32,
    }

    RegionRecord("region", "the profile's regions") {
        pub(crate) pd: u32,
        pub(crate) memory: Memory,
        pub(crate) translation: Translation,
        /// The address by which the card knows its first byte.
        pub(crate) start: u64,
        pub(crate) len: usize,
        pub(crate) access: u32,
        pub(crate) work_requests: u32,
    }

    AhRecord("address handle", "the profile's address handles") {
        pub(crate) pd: u32,
        pub(crate) vector: [u8; AddressVector::LEN],
        pub(crate) work_requests: u32,
    }

    #[derive(Clone, Copy)]
    CqRecord("completion queue", "the profile's completion queues") {
        pub(crate) queue: CompletionQueue,
        pub(crate) qps: u32,
        /// The doorbell command that armed it; 0 if it is not armed.
        pub(crate) armed: u8,
        pub(crate) has_failed: u8,
        /// A bit for each kind of event that waits to be taken.
        pub(crate) events: u8,
    }

    #[derive(Clone, Copy)]
    QpRecord("QP", "the profile's QPs") {
        pub(crate) queues: WorkQueues,
        /// Unused on QP0 and QP1, which are in the driver's own domain.
        pub(crate) pd: u32,
        pub(crate) send_cq: u32,
        pub(crate) receive_cq: u32,
        pub(crate) max_segments: u8,
        pub(crate) max_inline: u16,
        pub(crate) multicast_groups: u32,
        /// A bit for each kind of event that waits to be taken.
        pub(crate) events: u8,
        /// The same, for the connection manager.
        pub(crate) connection_events: u8,
        pub(crate) type_code: u8,
        pub(crate) state_code: u8,
        pub(crate) port: u8,
        pub(crate) alternate_port: u8,
        pub(crate) access: u32,
        pub(crate) responder_resources: u8,
        pub(crate) pkey_index: u16,
        /// These two go into the headers that software builds for QP0 and QP1.
        pub(crate) qkey: u32,
        pub(crate) send_psn: u32,
        /// The posted sends that are the firmware's traps.
        pub(crate) traps: u8,
    }

    #[derive(Clone, Copy)]
    Attachment("multicast attachment", "the profile's multicast attachments") {
        pub(crate) qp: u32,
        pub(crate) group: [u8; 16],
        pub(crate) hash: u16,
    }
}

impl CqRecord {
    pub(crate) fn handle(&self, index: u32) -> Cq {
        Cq::new(Handle::new(index, self.generation))
    }
}

impl QpRecord {
    const TYPES: [QpType; 5] = [QpType::Rc, QpType::Uc, QpType::Ud, QpType::Smi, QpType::Gsi];

    pub(crate) fn new(qp_type: QpType, queues: WorkQueues) -> Self {
        let type_code = Self::TYPES.iter().position(|&known| known == qp_type).unwrap_or(0) as u8;
        Self { type_code, queues, ..Self::default() }
    }

    pub(crate) fn handle(&self, index: u32) -> Qp {
        Qp::new(Handle::new(index, self.generation), Qpn::new(self.queues.qpn), self.qp_type())
    }

    /// The indices of its one or two CQs.
    pub(crate) fn cqs(&self) -> impl Iterator<Item = u32> + use<> {
        let count = if self.send_cq == self.receive_cq { 1 } else { 2 };
        [self.send_cq, self.receive_cq].into_iter().take(count)
    }

    /// The headers of the next packet of QP0 or QP1, given the port's P_Key table.
    pub(crate) fn next_headers(&mut self, to: &Address, pkeys: &[[u8; 2]]) -> Result<Headers> {
        let (from, pkey_index) = match self.qp_type() {
            QpType::Smi => (Interface::Smi, self.pkey_index),
            _ => (Interface::Gsi, to.pkey_index()),
        };
        let pkey = pkeys.get(usize::from(pkey_index));
        let pkey = pkey.ok_or(DriverError::Invalid("the P_Key index is past the table"))?;
        let (pkey, psn) = (PKey::new(u16::from_be_bytes(*pkey)), self.send_psn);
        self.send_psn = psn.wrapping_add(1);
        Ok(Headers::new(from, to, pkey, QKey::new(self.qkey), psn))
    }

    #[inline]
    pub(crate) fn facts(&self) -> QpFacts {
        QpFacts {
            qp_type: self.qp_type(),
            qpn: self.queues.qpn,
            wqe_key: self.queues.buffer.translation.key,
            port: self.port,
            pkey_index: self.pkey_index,
            access: Access::from_bits_retain(self.access),
            responder_resources: self.responder_resources,
        }
    }

    pub(crate) fn qp_type(&self) -> QpType {
        Self::TYPES.get(usize::from(self.type_code)).copied().unwrap_or(QpType::Rc)
    }

    pub(crate) fn is_special(&self) -> bool {
        matches!(self.qp_type(), QpType::Smi | QpType::Gsi)
    }

    pub(crate) fn state(&self) -> QpState {
        state_of(self.state_code).unwrap_or(QpState::Error)
    }

    pub(crate) fn set_state(&mut self, state: QpState) {
        self.state_code = state_code(state);
    }
}

/// A port's P_Key and GUID tables, in wire order, as the firmware last gave them.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct PortTables {
    pub(crate) pkeys: [[u8; 2]; MAX_PKEYS],
    pub(crate) guids: [[u8; 8]; MAX_GUIDS],
}
