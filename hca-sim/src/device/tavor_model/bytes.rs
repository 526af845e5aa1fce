//! Big-endian fields of mailboxes and queue entries. Offsets are the model's own, never a driver's.

pub(super) fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

pub(super) fn quad(bytes: &[u8], at: usize) -> u64 {
    u64::from(word(bytes, at)) << 32 | u64::from(word(bytes, at + 4))
}

pub(super) fn put_word(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
}

pub(super) fn put_quad(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_be_bytes());
}

/// Bits `high` down to `low`.
pub(super) const fn bits(value: u32, high: u32, low: u32) -> u32 {
    value >> low & u32::MAX >> (31 - high + low)
}

pub(super) const fn bit(value: u32, position: u32) -> bool {
    value >> position & 1 != 0
}
