//! Big-endian bit fields, and the macros that declare a wire structure as a list of them.
//!
//! A declaration gives each field's offset and width in bits, as the specification's tables do.
//! It compiles only if the fields and the reserved spans cover the structure exactly once, so a
//! wrong size, offset or width is a build error.

use core::convert::identity;

use zerocopy::IntoBytes;

/// A run of bits, counted from the most significant bit of byte 0.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) offset: usize,
    pub(crate) width: usize,
}

impl Span {
    #[inline(always)]
    const fn end(self) -> usize {
        self.offset.wrapping_add(self.width)
    }

    #[inline(always)]
    pub(crate) fn byte_range(self) -> core::ops::Range<usize> {
        self.offset / 8..self.end().div_ceil(8)
    }

    /// The unused low bits of the last byte.
    #[inline(always)]
    const fn shift(self) -> u32 {
        (self.end().wrapping_neg() % 8) as u32
    }

    #[inline(always)]
    const fn mask(self) -> u64 {
        u64::MAX.wrapping_shr(64u32.wrapping_sub(self.width as u32))
    }

    /// The bytes that cover it, as a number. There is no loop for the usual lengths, because a
    /// build for size would not unroll it.
    #[inline(always)]
    fn load(self, bytes: &[u8]) -> u64 {
        match *bytes.get(self.byte_range()).unwrap_or_default() {
            [a] => a.into(),
            [a, b] => u16::from_be_bytes([a, b]).into(),
            [a, b, c] => u32::from_be_bytes([0, a, b, c]).into(),
            [a, b, c, d] => u32::from_be_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
            ref other => other.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        }
    }

    #[inline(always)]
    fn store(self, bytes: &mut [u8], word: u64) {
        match bytes.get_mut(self.byte_range()).unwrap_or_default() {
            [a] => *a = word as u8,
            two @ [_, _] => _ = (word as u16).to_be().write_to(two),
            [a, b, c] => [_, *a, *b, *c] = (word as u32).to_be_bytes(),
            four @ [_, _, _, _] => _ = (word as u32).to_be().write_to(four),
            eight @ [_, _, _, _, _, _, _, _] => _ = word.to_be().write_to(eight),
            other => other.iter_mut().rev().zip(word.to_le_bytes()).for_each(|(at, new)| *at = new),
        }
    }

    #[inline(always)]
    pub(crate) fn read(self, bytes: &[u8]) -> u64 {
        self.load(bytes).wrapping_shr(self.shift()) & self.mask()
    }

    #[inline(always)]
    pub(crate) fn write(self, bytes: &mut [u8], value: u64) {
        let others = self.load(bytes) & !self.mask().wrapping_shl(self.shift());
        self.store(bytes, others | (value & self.mask()).wrapping_shl(self.shift()));
    }
}

/// A field that is chosen at run time, from a table. A loop over such a table is far less code than
/// an inlined accessor for each field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FieldRef {
    start: u8,
    len: u8,
    /// The field's bits in each of its bytes.
    mask: u8,
}

impl FieldRef {
    /// For a field of whole bytes, or within one byte.
    pub(crate) const fn new(span: Span) -> Self {
        let mask = if span.width < 8 { span.mask().wrapping_shl(span.shift()) } else { !0 };
        Self { start: (span.offset / 8) as u8, len: span.width.div_ceil(8) as u8, mask: mask as u8 }
    }

    #[inline(always)]
    fn range(&self) -> core::ops::Range<usize> {
        self.start.into()..usize::from(self.start).wrapping_add(self.len.into())
    }

    #[inline(never)]
    pub(crate) fn read(&self, bytes: &[u8]) -> u64 {
        let part = |byte: u8| (byte & self.mask).wrapping_shr(self.mask.trailing_zeros());
        let bytes = bytes.get(self.range()).unwrap_or_default();
        bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(part(byte)))
    }

    /// Keeps the low bits of a value that is too wide.
    #[inline(never)]
    pub(crate) fn write(&self, bytes: &mut [u8], mut value: u64) {
        for byte in bytes.get_mut(self.range()).unwrap_or_default().iter_mut().rev() {
            let part = (value as u8).wrapping_shl(self.mask.trailing_zeros());
            *byte = *byte & !self.mask | part & self.mask;
            value >>= 8;
        }
    }

    #[inline(never)]
    pub(crate) fn copy_all(fields: &[Self], to: &mut [u8], from: &[u8]) {
        fields.iter().for_each(|field| field.write(to, field.read(from)));
    }
}

/// Whether the spans cover `first..end` with no gap and no overlap.
pub(crate) const fn covers_exactly(spans: &[Span], first: usize, end: usize) -> bool {
    let mut position = first;
    let mut used = 0usize;
    while position < end {
        let mut rest = spans;
        loop {
            let [span, tail @ ..] = rest else { return false };
            if span.offset == position && span.width > 0 {
                position = span.end();
                break;
            }
            rest = tail;
        }
        used = used.wrapping_add(1);
    }
    position == end && used == spans.len()
}

/// Copies as much of `source` as fits. In a build for size `copy_from_slice` would keep its panic.
#[inline]
pub(crate) fn copy_prefix(target: &mut [u8], source: &[u8]) {
    let _ = source.get(..target.len()).unwrap_or(source).write_to_prefix(target);
}

/// A value that can be stored in a span of at most `BITS` bits.
pub(crate) trait Field {
    const BITS: usize;
    fn read(bytes: &[u8], span: Span) -> Self;
    fn write(self, bytes: &mut [u8], span: Span);
}

scalar_field!(u8, u8, identity, identity);
scalar_field!(u16, u16, identity, identity);
scalar_field!(u32, u32, identity, identity);
scalar_field!(u64, u64, identity, identity);
scalar_field!(bool, u8, |bit: u8| bit != 0, u8::from);

/// Getters and setters for the bits `$first..$end` of a type with `as_bytes` and `as_bytes_mut`.
macro_rules! wire_fields {
    (
        read [$($read_impl:tt)*] write [$($write_impl:tt)*] bits $first:literal..$end:expr;
        $($(#[$meta:meta])* $offset:literal + $width:literal => $get:ident, $set:ident: $type:ty;)*
        $(other $($other_offset:literal + $other_width:literal),+;)?
    ) => {
        $($read_impl)* {$(
            $(#[$meta])*
            #[inline]
            pub fn $get(&self) -> $type {
                let span = $crate::wire::field::Span { offset: $offset, width: $width };
                $crate::wire::field::Field::read(self.as_bytes(), span)
            }
        )*}

        $($write_impl)* {$(
            #[doc = concat!(
                "Sets [`", stringify!($get), "`](Self::", stringify!($get), "), a field of ",
                stringify!($width), " bits."
            )]
            #[inline]
            pub fn $set(&mut self, value: $type) -> &mut Self {
                let span = $crate::wire::field::Span { offset: $offset, width: $width };
                $crate::wire::field::Field::write(value, self.as_bytes_mut(), span);
                self
            }
        )*}

        $(static_assertions::const_assert!($width <= <$type as $crate::wire::field::Field>::BITS);)*
        static_assertions::const_assert!($crate::wire::field::covers_exactly(
            &[
                $($crate::wire::field::Span { offset: $offset, width: $width },)*
                $($($crate::wire::field::Span { offset: $other_offset, width: $other_width },)+)?
            ],
            $first,
            $end,
        ));
    };
}

/// A structure of `$len` bytes that holds exactly its wire form. `other` lists the spans that
/// have no accessor: reserved bits, and data that is not a number. With `in MODULE`, that module
/// has a [`FieldRef`] for each field, under the name of its getter.
macro_rules! wire_struct {
    (
        $(#[$struct_meta:meta])*
        pub struct $name:ident[$len:literal] in $module:ident {
            $($(#[$meta:meta])* $offset:literal + $width:literal => $get:ident, $set:ident: $type:ty;)*
            other $($other:tt)*
        }
    ) => {
        wire_struct! {
            $(#[$struct_meta])*
            pub struct $name[$len] {
                $($(#[$meta])* $offset + $width => $get, $set: $type;)*
                other $($other)*
            }
        }

        #[allow(dead_code, non_upper_case_globals)]
        pub(crate) mod $module {
            use $crate::wire::field::{FieldRef, Span};
            $(
                pub(crate) const $get: FieldRef = FieldRef::new(Span { offset: $offset, width: $width });
                static_assertions::const_assert!($offset / 8 == ($offset + $width - 1) / 8 || ($offset | $width) % 8 == 0);
            )*
        }
    };
    (
        $(#[$struct_meta:meta])*
        pub struct $name:ident[$len:literal] {
            $($(#[$meta:meta])* $offset:literal + $width:literal => $get:ident, $set:ident: $type:ty;)*
            $(other $($other_offset:literal + $other_width:literal),+;)?
        }
    ) => {
        $(#[$struct_meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub struct $name([u8; $len]);

        impl $name {
            /// Its length on the wire, in bytes.
            pub const LEN: usize = $len;

            /// Reads it from the start of `bytes`; `None` if they are too few.
            #[inline]
            pub fn from_prefix(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().map(|chunk| Self(*chunk))
            }

            /// Its wire form.
            #[inline]
            pub fn as_bytes(&self) -> &[u8] {
                &self.0
            }

            /// Its wire form, to change in place.
            #[inline]
            pub fn as_bytes_mut(&mut self) -> &mut [u8] {
                &mut self.0
            }
        }

        /// All zeros.
        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self([0; $len])
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($get), &self.$get()))*
                    .finish_non_exhaustive()
            }
        }

        static_assertions::assert_eq_size!($name, [u8; $len]);
        wire_fields! {
            read [impl $name] write [impl $name] bits 0..$len * 8;
            $($(#[$meta])* $offset + $width => $get, $set: $type;)*
            $(other $($other_offset + $other_width),+;)?
        }
    };
}

/// Lets each of these structures be a field of another.
macro_rules! nested_field {
    ($($name:ident),*) => {$(
        impl $crate::wire::field::Field for $name {
            const BITS: usize = Self::LEN * 8;

            fn read(bytes: &[u8], span: $crate::wire::field::Span) -> Self {
                bytes.get(span.byte_range()).and_then(Self::from_prefix).unwrap_or_default()
            }

            fn write(self, bytes: &mut [u8], span: $crate::wire::field::Span) {
                let place = bytes.get_mut(span.byte_range()).unwrap_or_default();
                $crate::wire::field::copy_prefix(place, self.as_bytes());
            }
        }
    )*};
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn span(offset: usize, width: usize) -> Span {
        Span { offset, width }
    }

    #[test]
    fn a_write_changes_only_its_own_bits() {
        let mut bytes = [0xff; 4];
        span(5, 11).write(&mut bytes, 0xf_8048);
        assert_eq!(bytes, [0xf8, 0x48, 0xff, 0xff]);
        assert_eq!(span(5, 11).read(&bytes), 0x48);
        span(17, 2).write(&mut bytes, 1);
        assert_eq!(bytes, [0xf8, 0x48, 0xbf, 0xff]);
    }

    #[test]
    fn a_field_from_a_table_is_the_same_as_its_span() {
        for span in [span(8, 64), span(16, 24), span(8, 8), span(12, 4), span(17, 3), span(8, 1)] {
            let (mut by_span, mut by_table) = ([0xa5; 10], [0xa5; 10]);
            span.write(&mut by_span, 0x0123_4567_89ab_cdea);
            FieldRef::new(span).write(&mut by_table, 0x0123_4567_89ab_cdea);
            assert_eq!(
                (by_table, FieldRef::new(span).read(&by_table)),
                (by_span, span.read(&by_span))
            );
        }
    }

    #[test]
    fn gaps_overlaps_and_wrong_sizes_are_refused() {
        assert!(covers_exactly(&[span(4, 12), span(0, 4)], 0, 16));
        assert!(!covers_exactly(&[span(0, 4), span(5, 11)], 0, 16));
        assert!(!covers_exactly(&[span(0, 8), span(4, 4), span(8, 8)], 0, 16));
        assert!(!covers_exactly(&[span(0, 8), span(8, 9)], 0, 16));
    }
}
