//! The memory of a simulated port.

use std::fmt;

use mad_core::Limits;
use zerocopy::FromZeros;

/// The storage of a simulated port, which the fabric makes and
/// [grows](crate::Fabric::port_with). Its name is needed only to write a
/// [`Handler`](mad_core::Handler) for [`Fabric::attach`](crate::Fabric::attach).
pub struct Arena(Box<[u8]>);

/// `vec![0; len]`, whose pages cost nothing until they are used, but `None` where that would abort.
pub(crate) fn zeros(len: usize) -> Option<Vec<u8>> {
    // In one call: once a trial block is freed, glibc reuses its heap and must clear every page.
    u8::new_vec_zeroed(len).ok()
}

impl Arena {
    pub(crate) fn new(limits: Limits) -> Self {
        Self(vec![0; limits.arena_len()].into())
    }

    /// For limits that a caller chose. `None` if the process cannot have that much memory.
    pub(crate) fn try_new(limits: Limits) -> Option<Self> {
        zeros(limits.arena_len()).map(|bytes| Self(bytes.into()))
    }
}

impl AsRef<[u8]> for Arena {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Arena {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("len", &self.0.len()).finish()
    }
}
