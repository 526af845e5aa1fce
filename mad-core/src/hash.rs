//! Hash functions, from which seeded ids come too.

/// The odd number nearest to 2^64 divided by the golden ratio.
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads every bit of `value` over the result.
#[inline(never)]
pub(crate) const fn scramble(value: u64) -> u64 {
    let spread = value.wrapping_mul(MULTIPLIER);
    (spread ^ spread >> 32).wrapping_mul(MULTIPLIER).rotate_left(32)
}

/// A cheaper one, of which only the high bits are good. Numbers in a row are spread most evenly.
#[inline]
pub(crate) const fn fibonacci(value: u64) -> u32 {
    (value.wrapping_mul(MULTIPLIER) >> 32) as u32
}
