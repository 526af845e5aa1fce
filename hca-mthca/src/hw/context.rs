//! The contexts of regions, event queues, completion queues, SRQs and multicast groups.

use mad_core::qp::Access;

use super::bits_if;

/// The MTT is handed out in segments of this many entries, one for each page.
pub(crate) const SEGMENT_PAGES: u32 = 8;
pub(crate) const MTT_ENTRY_LEN: u32 = 8;
pub(crate) const SEGMENT_LEN: u32 = SEGMENT_PAGES * MTT_ENTRY_LEN;
pub(crate) const PAGE_PRESENT: u64 = 1;

layout! {
    /// An entry of the memory protection table. Its page size is left at 4 KiB.
    Mpt[0x40] {
        0x00 => FLAGS: u32,
        0x08 => KEY: u32,
        0x0c => PD: u32,
        0x10 => START: u64,
        0x18 => LENGTH: u64,
        0x2c => MTT_ADDRESS: u64,
    }
}

impl Mpt {
    pub(crate) fn flags(access: Access) -> u32 {
        const SOFTWARE_OWNS: u32 = 0xf << 28;
        const MEMORY_IO: u32 = 1 << 17;
        const LOCAL_READ: u32 = 1 << 10;
        const REGION: u32 = 1 << 8;
        SOFTWARE_OWNS
            | MEMORY_IO
            | LOCAL_READ
            | REGION
            | bits_if(access.contains(Access::LOCAL_WRITE), 1 << 11)
            | bits_if(access.contains(Access::REMOTE_READ), 1 << 12)
            | bits_if(access.contains(Access::REMOTE_WRITE), 1 << 13)
            | bits_if(access.contains(Access::REMOTE_ATOMIC), 1 << 14)
    }
}

/// In the flags of an EQ or a CQ: its ring is reached through a region.
pub(crate) const TRANSLATED: u32 = 1 << 18;

layout! {
    EqContext[0x40] {
        0x00 => FLAGS: u32,
        0x0c => LOG_ENTRIES: u8,
        0x0f => UAR: u8,
        0x10 => PD: u32,
        0x17 => INTERRUPT: u8,
        0x1c => KEY: u32,
    }
}

impl EqContext {
    pub(crate) const CARD_OWNS: u32 = 1 << 24;
    pub(crate) const ARMED: u32 = 1 << 8;
    pub(crate) const FIRED: u32 = 2 << 8;
    pub(crate) const MSI_X_VECTOR_0: u8 = 0x80;
}

layout! {
    CqContext[0x40] {
        0x00 => FLAGS: u32,
        0x0c => LOG_ENTRIES: u8,
        0x0f => UAR: u8,
        0x10 => ERROR_EQ: u32,
        0x14 => COMPLETION_EQ: u32,
        0x18 => PD: u32,
        0x1c => KEY: u32,
        0x30 => NUMBER: u32,
    }
}

layout! {
    SrqContext[0x20] {
        /// In units of 16 bytes.
        0x04 => WQE_SIZE: u32,
        0x08 => PD: u32,
        0x0c => KEY: u32,
        0x10 => UAR: u32,
    }
}

layout! {
    /// A multicast group, in the chain of its hash bucket.
    Mgm[0x100] {
        /// The next entry's index from bit 6 up; 0 ends the chain.
        0x00 => NEXT: u32,
        0x10 => GROUP: [u8; 16],
    }
}

impl Mgm {
    const MEMBERS_OFFSET: usize = 0x20;
    pub(crate) const MAX_MEMBERS: usize = (Self::LEN - Self::MEMBERS_OFFSET) / 4;

    pub(crate) fn set_members(&mut self, qpns: impl Iterator<Item = u32>) {
        const VALID: u32 = 1 << 31;
        let members = self.0.get_mut(Self::MEMBERS_OFFSET..).unwrap_or_default();
        for (member, qpn) in members.as_chunks_mut().0.iter_mut().zip(qpns) {
            *member = (VALID | qpn).to_be_bytes();
        }
    }
}
