//! What the firmware says about the card.

use mad_core::driver::DriverError;

use super::address::StaticRates;
use super::context::Mgm;
use super::wqe::{MAX_WQE_LEN, UNIT};
use super::{MAX_GUIDS, MAX_PKEYS, PORTS, bits_if, power_of_two};
use crate::Result;

layout! {
    QueryFw[0x3c] {
        0x02 => MAJOR: u16,
        0x04 => SUBMINOR: u16,
        0x06 => MINOR: u16,
        /// The firmware has the card's memory from here up.
        0x20 => FIRST_BYTE: u64,
        0x30 => ERROR_BUFFER: u64,
        0x38 => ERROR_BUFFER_WORDS: u32,
    }
}

layout! {
    QueryDdr[0x14] {
        0x00 => FIRST_BYTE: u64,
        0x08 => LAST_BYTE: u64,
        0x13 => FLAGS: u8,
    }
}

impl QueryDdr {
    pub(crate) const HIDDEN: u8 = 1 << 4;
}

layout! {
    QueryAdapter[0x14] {
        0x10 => INTA_PIN: u8,
    }
}

layout! {
    /// A field named `LOG_` is an exponent of two. One named `_HIGH` is in the upper half.
    QueryDevLim[0x90] {
        0x10 => LOG_SRQ_DEPTH: u8,
        0x11 => LOG_QUEUE_DEPTH: u8,
        0x12 => LOG_RESERVED_QPS: u8,
        0x13 => LOG_QPS: u8,
        0x14 => LOG_RESERVED_SRQS_HIGH: u8,
        0x15 => LOG_SRQS: u8,
        0x19 => LOG_CQ_ENTRIES: u8,
        0x1a => LOG_RESERVED_CQS: u8,
        0x1b => LOG_CQS: u8,
        0x1d => LOG_MPTS: u8,
        0x1e => LOG_RESERVED_EQS: u8,
        0x1f => LOG_EQS: u8,
        0x20 => LOG_RESERVED_SEGMENTS_HIGH: u8,
        0x22 => LOG_RESERVED_MPTS: u8,
        0x23 => LOG_SEGMENTS: u8,
        0x29 => LOG_INITIATOR_DEPTH: u8,
        0x2b => LOG_RESPONDER_RESOURCES: u8,
        0x35 => ACK_DELAY: u8,
        0x36 => MTU_AND_WIDTH: u8,
        0x37 => LANES_AND_PORTS: u8,
        0x3b => LOG_GUIDS: u8,
        0x3c => STATIC_RATES: u16,
        0x3f => LOG_PKEYS: u8,
        0x44 => FLAGS: u32,
        0x48 => RESERVED_UARS_HIGH: u8,
        0x49 => LOG_UAR_MIB: u8,
        0x4b => LOG_MIN_PAGE: u8,
        0x51 => GATHER_ENTRIES: u8,
        0x52 => WQE_LEN: u16,
        0x61 => LOG_GROUP_MEMBERS: u8,
        0x63 => LOG_MULTICAST_ENTRIES: u8,
        0x64 => RESERVED_PDS_HIGH: u8,
        0x65 => LOG_PDS: u8,
        0x82 => QP_CONTEXT_LEN: u16,
        0x86 => EXTENDED_QP_CONTEXT_LEN: u16,
        0x88 => EQ_CONTEXT_LEN: u16,
        0x8a => CQ_CONTEXT_LEN: u16,
        0x8c => SRQ_CONTEXT_LEN: u16,
        0x8e => UAR_SCRATCH_LEN: u16,
    }
}

const SRQS: u32 = 1 << 6;
const PATH_MIGRATION: u32 = 1 << 17;
const ATOMICS: u32 = 1 << 18;

/// The card's limits, cut to what the driver's tables and the card's own formats can hold.
#[derive(Clone, Copy, Default)]
pub(crate) struct Limits {
    pub queue_depth: u32,
    /// 0 if it has no SRQs.
    pub srq_depth: u32,
    pub cq_entries: u32,
    pub wqe_len: u32,
    pub gather_entries: u8,
    pub initiator_depth: u8,
    pub ports: u8,
    pub mtu: u8,
    pub width: u8,
    pub lanes: u8,
    pub guids: u8,
    pub pkeys: u8,
    pub ack_delay: u8,
    pub static_rates: StaticRates,
    pub group_members: u8,
    pub has_atomics: bool,
    pub has_path_migration: bool,
}

impl Limits {
    pub(crate) fn of(answer: &QueryDevLim) -> Result<Self> {
        let count = |field, mask: u8| power_of_two(answer.get::<u8>(field) & mask);
        let link = answer.get(QueryDevLim::MTU_AND_WIDTH);
        let ports = answer.get(QueryDevLim::LANES_AND_PORTS);
        let flags = answer.get(QueryDevLim::FLAGS);
        let limits = Self {
            queue_depth: count(QueryDevLim::LOG_QUEUE_DEPTH, 0xff).min(1 << 16).wrapping_sub(1),
            srq_depth: bits_if(
                flags & SRQS != 0,
                count(QueryDevLim::LOG_SRQ_DEPTH, 0xff).min(1 << 16).wrapping_sub(1),
            ),
            // A ring with every entry in use would look empty.
            cq_entries: count(QueryDevLim::LOG_CQ_ENTRIES, 0xff).min(1 << 24).wrapping_sub(1),
            wqe_len: u32::from(answer.get(QueryDevLim::WQE_LEN)).min(MAX_WQE_LEN) & !(UNIT - 1),
            gather_entries: answer.get(QueryDevLim::GATHER_ENTRIES),
            initiator_depth: count(QueryDevLim::LOG_INITIATOR_DEPTH, 0x3f).min(128) as u8,
            ports: (ports & 0xf).min(PORTS as u8),
            mtu: (link >> 4).min(4),
            width: link & 0xf,
            lanes: ports >> 4,
            guids: count(QueryDevLim::LOG_GUIDS, 0xf).min(MAX_GUIDS as u32) as u8,
            pkeys: count(QueryDevLim::LOG_PKEYS, 0xf).min(MAX_PKEYS as u32) as u8,
            ack_delay: answer.get(QueryDevLim::ACK_DELAY) & 0x1f,
            static_rates: StaticRates::new(answer.get(QueryDevLim::STATIC_RATES)),
            group_members: count(QueryDevLim::LOG_GROUP_MEMBERS, 0xff).min(Mgm::MAX_MEMBERS as u32)
                as u8,
            has_atomics: flags & ATOMICS != 0,
            has_path_migration: flags & PATH_MIGRATION != 0,
        };
        if answer.get(QueryDevLim::LOG_MIN_PAGE) > 12 {
            return Err(DriverError::Unsupported("a card whose smallest page is over 4 KiB"));
        }
        let is_usable = limits.ports != 0
            && limits.mtu != 0
            && limits.wqe_len >= 128
            && limits.gather_entries >= 3
            && limits.queue_depth >= 15
            && limits.cq_entries >= 127;
        if !is_usable {
            return Err(DriverError::Device("the firmware states limits that no InfiniHost has"));
        }
        Ok(limits)
    }
}
