//! Declares a hardware structure by the offsets of its fields, which are checked at compile time.

use core::marker::PhantomData;

/// A field of type `T` in the structure `S`.
pub(crate) struct Field<S, T> {
    pub offset: usize,
    pub of: PhantomData<(S, T)>,
}

pub(crate) trait Value {
    fn read(bytes: &[u8]) -> Self;
    fn write(self, bytes: &mut [u8]);
}

impl<const N: usize> Value for [u8; N] {
    #[inline(always)]
    fn read(bytes: &[u8]) -> Self {
        bytes.first_chunk().copied().unwrap_or([0; N])
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8]) {
        if let Some(chunk) = bytes.first_chunk_mut() {
            *chunk = self;
        }
    }
}

macro_rules! big_endian {
    ($($type:ty),*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn read(bytes: &[u8]) -> Self {
                Self::from_be_bytes(Value::read(bytes))
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8]) {
                self.to_be_bytes().write(bytes);
            }
        }
    )*};
}

big_endian!(u8, u16, u32, u64);

/// Whether the fields, as offsets and sizes, are in order, apart, aligned and within `len`.
pub(crate) const fn is_well_formed(mut fields: &[(usize, usize)], len: usize) -> bool {
    let mut end = 0;
    while let [(offset, size), rest @ ..] = fields {
        if *offset < end || !offset.is_multiple_of(if *size < 4 { *size } else { 4 }) {
            return false;
        }
        (end, fields) = (offset.saturating_add(*size), rest);
    }
    end <= len
}

macro_rules! layout {
    (
        $(#[$meta:meta])*
        $name:ident[$len:literal] {
            $($(#[$field_meta:meta])* $offset:literal => $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        pub(crate) struct $name(pub [u8; $len]);

        #[allow(dead_code, reason = "a structure is only read or only written")]
        impl $name {
            pub(crate) const LEN: usize = $len;
            pub(crate) const ZERO: Self = Self([0; $len]);

            #[inline(always)]
            pub(crate) fn get<T: super::layout::Value>(&self, field: super::layout::Field<Self, T>) -> T {
                T::read(self.0.get(field.offset..).unwrap_or_default())
            }

            #[inline(always)]
            pub(crate) fn set<T: super::layout::Value>(
                &mut self,
                field: super::layout::Field<Self, T>,
                value: T,
            ) -> &mut Self {
                value.write(self.0.get_mut(field.offset..).unwrap_or_default());
                self
            }
        }

        impl $name {$(
            $(#[$field_meta])*
            pub(crate) const $field: super::layout::Field<Self, $type> =
                super::layout::Field { offset: $offset, of: core::marker::PhantomData };
        )*}

        static_assertions::assert_eq_size!($name, [u8; $len]);
        static_assertions::const_assert!(super::layout::is_well_formed(
            &[$(($offset, size_of::<$type>())),*],
            $len
        ));
    };
}
