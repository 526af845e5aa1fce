//! Deadlines that may be absent.

use mad_core::Instant;

/// The sooner of the two. It is asked for at every packet, where an iterator's `min` costs more.
pub(crate) fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
