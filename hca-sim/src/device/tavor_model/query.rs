//! What the firmware says of itself, and the limits that it then enforces.

use super::bytes::{put_quad, put_word};
use super::interrupt::INTA_LINE;
use super::memory::{DDR_LEN, FIRMWARE_LEN};
use super::pci::{self, Ddr};
use super::registers::{ERROR_BUFFER, ERROR_BUFFER_WORDS};
use crate::device::chip::{GUID_TABLE_LEN, PKEY_TABLE_LEN};

/// One kind of context, and its table in DDR.
pub(super) struct Resource {
    pub(super) log_max: u8,
    pub(super) log_reserved: u8,
    pub(super) entry_len: u16,
}

pub(super) const QPS: Resource = Resource { log_max: 24, log_reserved: 10, entry_len: 256 };
/// As many as there are reserved QPs, whose numbers they take.
pub(super) const SRQS: Resource =
    Resource { log_max: QPS.log_reserved, log_reserved: 6, entry_len: 32 };
pub(super) const CQS: Resource = Resource { log_max: 24, log_reserved: 7, entry_len: 64 };
pub(super) const EQS: Resource = Resource { log_max: 6, log_reserved: 0, entry_len: 64 };
pub(super) const REGIONS: Resource = Resource { log_max: 24, log_reserved: 4, entry_len: 64 };
pub(super) const EXTENDED_QP_ENTRY_LEN: u16 = 32;

pub(super) const LOG_MAX_WQES: u8 = 16;
pub(super) const LOG_MAX_CQES: u8 = 17;
pub(super) const LOG_MAX_GROUPS: u8 = 13;
pub(super) const MAX_WQE_LEN: usize = 1008;

/// RC, UC and UD; shared receive queues; both bad-key counters; alternate paths, atomics, the check
/// of an address vector's port, and multicast. A real card adds memory windows.
const FEATURES: u32 = 0b111 | 1 << 6 | 0b11 << 8 | 0b11 << 17 | 0b11 << 20;

type Outbox = [u8; 256];

pub(super) fn firmware(ddr_base: u64) -> Outbox {
    let mut out = [0; size_of::<Outbox>()];
    // Version 3.5.0, with the subminor number before the minor.
    (out[0x03], out[0x05], out[0x07]) = (3, 0, 5);
    // 64 commands at once.
    out[0x0f] = 6;
    let last = ddr_base + (DDR_LEN - 1);
    put_quad(&mut out, 0x20, last - (FIRMWARE_LEN - 1));
    put_quad(&mut out, 0x28, last);
    put_quad(&mut out, 0x30, ERROR_BUFFER);
    put_word(&mut out, 0x38, ERROR_BUFFER_WORDS);
    out
}

pub(super) fn ddr(ddr_base: u64, ddr: Ddr) -> Outbox {
    let mut out = [0; size_of::<Outbox>()];
    put_quad(&mut out, 0x00, ddr_base);
    put_quad(&mut out, 0x08, ddr_base + (DDR_LEN - 1));
    out[0x13] = u8::from(ddr == Ddr::Hidden) << 4;
    out
}

pub(super) fn adapter() -> Outbox {
    let mut out = [0; size_of::<Outbox>()];
    put_word(&mut out, 0x00, pci::VENDOR_ID);
    put_word(&mut out, 0x04, pci::DEVICE_ID);
    put_word(&mut out, 0x08, pci::REVISION);
    out[0x10] = INTA_LINE;
    out
}

pub(super) fn limits(port_count: u8) -> Outbox {
    let mut out = [0; size_of::<Outbox>()];
    for (offset, value) in [
        (0x10, LOG_MAX_WQES),
        (0x11, LOG_MAX_WQES),
        (0x12, QPS.log_reserved),
        (0x13, QPS.log_max),
        (0x14, SRQS.log_reserved << 4),
        (0x15, SRQS.log_max),
        (0x19, LOG_MAX_CQES),
        (0x1a, CQS.log_reserved),
        (0x1b, CQS.log_max),
        (0x1d, REGIONS.log_max),
        (0x1e, EQS.log_reserved),
        (0x1f, EQS.log_max),
        (0x20, 4 << 4), // log2 of the reserved MTT segments
        (0x21, 64),     // log2 of the longest region
        (0x22, REGIONS.log_reserved),
        (0x23, 24),                  // log2 of the MTT segments
        (0x27, 24),                  // log2 of the address vectors
        (0x29, 7),                   // log2 of the reads that a QP may have open
        (0x2b, 7),                   // and that its peer may
        (0x2f, 24),                  // and that all peers may
        (0x35, 15),                  // the ACK delay
        (0x36, 4 << 4 | 3),          // an MTU of 2048; 1x and 4x
        (0x37, 8 << 4 | port_count), // the virtual lanes and the ports
        (0x3b, GUID_TABLE_LEN.ilog2() as u8),
        (0x3f, PKEY_TABLE_LEN.ilog2() as u8),
        (0x48, 1 << 4), // the reserved UAR pages
        (0x49, 3),      // log2 of BAR2's MiB
        (0x4b, 12),     // log2 of the smallest page
        (0x51, 60),     // the segments of a WQE
        (0x61, 8),      // log2 of the QPs in a multicast group
        (0x63, LOG_MAX_GROUPS),
        (0x65, 24), // log2 of the protection domains
    ] {
        out[offset] = value;
    }
    put_word(&mut out, 0x44, FEATURES);
    for (offset, len) in [
        (0x52, MAX_WQE_LEN as u16),
        (0x80, 256), // an EE context
        (0x82, QPS.entry_len),
        (0x84, 32), // its extension
        (0x86, EXTENDED_QP_ENTRY_LEN),
        (0x88, EQS.entry_len),
        (0x8a, CQS.entry_len),
        (0x8c, SRQS.entry_len),
        (0x8e, 32), // a UAR page's scratch space
    ] {
        out[offset..offset + 2].copy_from_slice(&len.to_be_bytes());
    }
    out
}
