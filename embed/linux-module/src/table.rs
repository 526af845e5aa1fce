//! A kernel vector as the stack's storage. In Linux 6.12 `KVVec` has neither `AsRef` nor `AsMut`.

use kernel::prelude::*;

/// It need not be physically contiguous, since no device sees it.
pub(crate) struct Table<T>(KVVec<T>);

impl<T> Table<T> {
    /// Makes each entry from its index. An entry can be a kilobyte, so each kind gets its own frame.
    #[inline(never)]
    pub(crate) fn from_fn(len: usize, mut entry: impl FnMut(usize) -> Result<T>) -> Result<Self> {
        let mut entries = KVVec::with_capacity(len, GFP_KERNEL)?;
        for index in 0..len {
            entries.push(entry(index)?, GFP_KERNEL)?;
        }
        Ok(Self(entries))
    }
}

impl Table<u8> {
    pub(crate) fn zeros(len: usize) -> Result<Self> {
        Ok(Self(KVVec::from_elem(0, len, GFP_KERNEL)?))
    }
}

impl<T> AsRef<[T]> for Table<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

impl<T> AsMut<[T]> for Table<T> {
    fn as_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}
