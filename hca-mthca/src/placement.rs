//! Places the card's context tables in its own memory.
//!
//! The driver reaches that memory only through commands, so it may be hidden from the bus.

use core::ops::Range;

use mad_core::driver::{DriverError, Interface};
use mad_core::verbs::Pd;

use crate::Result;
use crate::hw::context::{Mgm, Mpt, SEGMENT_LEN};
use crate::hw::init::InitHca;
use crate::hw::query::QueryDevLim as Card;
use crate::hw::{PORTS, bits_if, log2_ceil, power_of_two};

/// QP0 of each port and then QP1 of each come first in the card's table.
pub(crate) const SPECIAL_QPS: u32 = 2 * PORTS;

const CHECK_DATAGRAM_PORT: u32 = 1;
const BIG_ENDIAN_HOST: u32 = 1 << 1;

/// The card's record of one read or atomic that a peer has open.
const RDB_ENTRY_LEN: u32 = 32;
const LOG_EQS: u8 = 5;
const LOG_PAGES_PER_MIB: u8 = 8;
/// The size that Linux gives the multicast table: half buckets, half overflow.
const LOG_MULTICAST_ENTRIES: u8 = 13;

/// How much of each thing the card must have room for.
pub(crate) struct Counts {
    pub qps: u32,
    pub cqs: u32,
    pub srqs: u32,
    pub pds: u32,
    pub keys: u32,
    pub segments: u32,
    pub multicast_attachments: u32,
    pub responder_resources: u32,
}

/// One of the card's tables. An object's number is its entry, with any upper bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Numbering {
    /// The entries below this are the firmware's.
    first: u32,
    log_len: u8,
}

impl Numbering {
    /// The last entry stays unused, so that no QP gets the number that means multicast.
    fn new(first: u32, count: u32, log_most: u8, table: &'static str) -> Result<Self> {
        let log_len = log2_ceil(first.saturating_add(count).saturating_add(1));
        if log_len > log_most.min(24) {
            return Err(DriverError::Exhausted(table));
        }
        Ok(Self { first, log_len })
    }

    /// The upper bits come from the generation, so a late packet or event misses the next user.
    pub(crate) fn number(self, index: u32, generation: u32) -> u32 {
        generation.wrapping_shl(self.log_len.into()) | self.first.wrapping_add(index)
    }

    pub(crate) fn entry(self, number: u32) -> u32 {
        number & power_of_two(self.log_len).wrapping_sub(1)
    }

    /// The index in the driver's table. A reserved entry gives one that no table has.
    pub(crate) fn index(self, number: u32) -> u32 {
        self.entry(number).wrapping_sub(self.first)
    }
}

/// Where things are in the card, and which numbers are the driver's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resources {
    pub qps: Numbering,
    pub cqs: Numbering,
    pub srqs: Numbering,
    /// Whether the card's table has room for the profile's.
    pub has_srqs: bool,
    pub mpts: Numbering,
    /// The address of the driver's first MTT segment.
    pub mtt: u64,
    rdb: u32,
    pub log_responder_resources: u8,
    pub multicast_buckets: u16,
    pub eq: u8,
    pub uar: u8,
    /// The driver's own domain. Those of its callers follow.
    pub own_pd: u8,
}

/// Hands out the card's memory, each table aligned to its size.
struct Ddr(Range<u64>);

impl Ddr {
    fn place(&mut self, entry_len: u32, log_entries: u8) -> Result<u64> {
        let log_len = log2_ceil(entry_len).saturating_add(log_entries).clamp(12, 62);
        let mask = 1u64.wrapping_shl(log_len.into()).wrapping_sub(1);
        let base = self.0.start.saturating_add(mask) & !mask;
        if base < self.0.start || base | mask >= self.0.end {
            return Err(DriverError::Exhausted("the card's memory for this profile"));
        }
        self.0.start = (base | mask).wrapping_add(1);
        Ok(base)
    }
}

impl Resources {
    /// Fits the profile into the free part of the card's memory, and fills in INIT_HCA to match.
    pub(crate) fn plan(
        counts: &Counts,
        card: &Card,
        free: Range<u64>,
        init: &mut InitHca,
    ) -> Result<Self> {
        let low = |field| power_of_two(card.get::<u8>(field) & 0xf);
        let high = |field| card.get::<u8>(field) >> 4;
        let bits =
            |field, width: u8| card.get::<u8>(field) & power_of_two(width).wrapping_sub(1) as u8;

        // Port 1's QP0 must have an even number.
        let first_qp = low(Card::LOG_RESERVED_QPS).max(2);
        let qps =
            Numbering::new(first_qp, counts.qps, bits(Card::LOG_QPS, 5), "the card's QP table")?;
        let first_cq = low(Card::LOG_RESERVED_CQS);
        let cqs =
            Numbering::new(first_cq, counts.cqs, bits(Card::LOG_CQS, 5), "the card's CQ table")?;
        let (first_mpt, keys) = (low(Card::LOG_RESERVED_MPTS), counts.keys);
        let mpts = Numbering::new(first_mpt, keys, bits(Card::LOG_MPTS, 6), "the card's MPT")?;
        let first_segment = power_of_two(high(Card::LOG_RESERVED_SEGMENTS_HIGH));
        let (count, most) = (counts.segments, bits(Card::LOG_SEGMENTS, 6));
        let segments = Numbering::new(first_segment, count, most, "the card's MTT")?;
        let own_pd = high(Card::RESERVED_PDS_HIGH);
        Numbering::new(own_pd.into(), counts.pds, bits(Card::LOG_PDS, 6), "the card's PDs")?;

        let log_multicast = card.get(Card::LOG_MULTICAST_ENTRIES).min(LOG_MULTICAST_ENTRIES);
        let multicast_buckets = power_of_two(log_multicast) / 2;
        if counts.multicast_attachments > multicast_buckets {
            return Err(DriverError::Exhausted("the card's multicast table"));
        }
        let eq = low(Card::LOG_RESERVED_EQS);
        let log_eqs = bits(Card::LOG_EQS, 3).min(LOG_EQS);
        if eq >= power_of_two(log_eqs) {
            return Err(DriverError::Exhausted("the card's EQ table"));
        }
        let log_responder_resources =
            log2_ceil(counts.responder_resources).min(bits(Card::LOG_RESPONDER_RESOURCES, 6));
        // A card with no room for the driver's SRQs goes without, but its own need a table.
        let (first, log_len) =
            (power_of_two(high(Card::LOG_RESERVED_SRQS_HIGH)), bits(Card::LOG_SRQS, 5));
        let fitting = Numbering::new(first, counts.srqs, log_len, "the card's SRQ table");
        let srqs = fitting.unwrap_or(Numbering { first, log_len });
        let log_uars = bits(Card::LOG_UAR_MIB, 6).wrapping_add(LOG_PAGES_PER_MIB);

        let mut ddr = Ddr(free);
        let mtt = ddr.place(SEGMENT_LEN, segments.log_len)?;
        let rdb = ddr.place(RDB_ENTRY_LEN, qps.log_len.wrapping_add(log_responder_resources))?;
        for (field, entry_len, log_len) in [
            (InitHca::QP_BASE_AND_LOG, Card::QP_CONTEXT_LEN, qps.log_len),
            (InitHca::CQ_BASE_AND_LOG, Card::CQ_CONTEXT_LEN, cqs.log_len),
            (InitHca::SRQ_BASE_AND_LOG, Card::SRQ_CONTEXT_LEN, srqs.log_len),
            (InitHca::EQ_BASE_AND_LOG, Card::EQ_CONTEXT_LEN, log_eqs),
        ] {
            init.set(
                field,
                ddr.place(card.get::<u16>(entry_len).into(), log_len)? | u64::from(log_len),
            );
        }
        for (field, entry_len, log_len) in [
            (InitHca::EXTENDED_QP_BASE, card.get(Card::EXTENDED_QP_CONTEXT_LEN), qps.log_len),
            (InitHca::UAR_SCRATCH_BASE, card.get(Card::UAR_SCRATCH_LEN), log_uars),
            (InitHca::MPT_BASE, Mpt::LEN as u16, mpts.log_len),
            (InitHca::MULTICAST_BASE, Mgm::LEN as u16, log_multicast),
        ] {
            init.set(field, ddr.place(entry_len.into(), log_len)?);
        }
        // The fields left at zero choose MTT segments of 64 bytes and UAR pages of 4 KiB.
        let byte_order = bits_if(cfg!(target_endian = "big"), BIG_ENDIAN_HOST);
        init.set(InitHca::FLAGS, CHECK_DATAGRAM_PORT | byte_order)
            .set(InitHca::RDB_BASE, rdb)
            .set(InitHca::LOG_MULTICAST_ENTRY_LEN, log2_ceil(Mgm::LEN as u32).into())
            .set(InitHca::MULTICAST_BUCKETS, multicast_buckets as u16)
            .set(InitHca::LOG_MULTICAST_ENTRIES, log_multicast)
            .set(InitHca::LOG_MPTS, mpts.log_len)
            .set(InitHca::MTT_BASE, mtt);

        Ok(Self {
            qps,
            cqs,
            srqs,
            has_srqs: fitting.is_ok(),
            mpts,
            mtt: mtt.wrapping_add(first_segment.wrapping_mul(SEGMENT_LEN).into()),
            rdb: rdb as u32,
            log_responder_resources,
            multicast_buckets: multicast_buckets as u16,
            eq: eq as u8,
            // The same page as Linux uses, one past the first that is not reserved.
            uar: high(Card::RESERVED_UARS_HIGH).wrapping_add(1),
            own_pd,
        })
    }

    /// The card's number for a port's QP0 or QP1.
    pub(crate) fn special_qpn(&self, port: u8, interface: Interface) -> u32 {
        let first = if interface == Interface::Smi { 0 } else { PORTS };
        self.qps.number(first.wrapping_add(port.wrapping_sub(1).into()), 0)
    }

    /// The low half of the address of a QP's RDB entries.
    pub(crate) fn rdb_of(&self, qpn: u32) -> u32 {
        let len = RDB_ENTRY_LEN.wrapping_shl(self.log_responder_resources.into());
        self.rdb.wrapping_add(self.qps.entry(qpn).wrapping_mul(len))
    }

    /// The card's number for a caller's domain.
    pub(crate) fn pd_number(&self, pd: Pd) -> u32 {
        u32::from(self.own_pd).wrapping_add(1).wrapping_add(pd.handle().index())
    }
}
