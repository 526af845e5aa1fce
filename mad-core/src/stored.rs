//! Values that lie in a caller's bytes, which have no alignment and may hold anything at first.

use core::marker::PhantomData;

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Structures that can be laid over any bytes.
macro_rules! record {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::KnownLayout, zerocopy::Immutable, zerocopy::Unaligned)]
        #[repr(C, packed)]
        $item
    )*};
}

/// Enums that a record can hold as a [`Stored`]. Zeros read as the first variant, so make that the
/// default.
macro_rules! stored_enum {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::TryFromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(u8)]
        $item
    )*};
}

record! {
    /// An enum in a record. It is checked when it is read.
    pub(crate) struct Stored<T>([u8; 1], PhantomData<T>);
}

impl<T: TryFromBytes + Default> Stored<T> {
    #[inline]
    pub(crate) fn get(self) -> T {
        T::try_read_from_bytes(&self.0).unwrap_or_default()
    }
}

impl<T> Stored<T> {
    #[inline]
    pub(crate) fn byte(self) -> u8 {
        self.0[0]
    }
}

impl<T: IntoBytes + Immutable> From<T> for Stored<T> {
    #[inline]
    fn from(value: T) -> Self {
        const { assert!(size_of::<T>() == 1) };
        Self(value.as_bytes().first_chunk().copied().unwrap_or_default(), PhantomData)
    }
}

impl<T: IntoBytes + Immutable + Copy> PartialEq<T> for Stored<T> {
    #[inline]
    fn eq(&self, other: &T) -> bool {
        self.0[0] == Self::from(*other).0[0]
    }
}
