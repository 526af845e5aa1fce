//! Declarations for the three kinds of public value that must be able to grow: codes, flag sets
//! and builders.

/// A wire code: a newtype with named constants, so that an unknown value passes through.
macro_rules! code {
    ($(#[$meta:meta])* pub struct $($rest:tt)*) => {
        unordered_code! { $(#[$meta])* #[derive(PartialOrd, Ord)] pub struct $($rest)* }
    };
}

/// A [`code!`] whose numbers are in no useful order.
macro_rules! unordered_code {
    (
        $(#[$meta:meta])*
        pub struct $name:ident($raw:ty) {
            $($(#[$const_meta:meta])* $constant:ident = $value:literal, $label:literal;)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name($raw);

        impl $name {
            $(
                #[doc = concat!($label, " (", stringify!($value), ").")]
                $(#[$const_meta])*
                pub const $constant: Self = Self($value);
            )*

            /// Wraps any value, named or not.
            pub const fn new(value: $raw) -> Self {
                Self(value)
            }

            /// The number that stands for it.
            pub const fn get(self) -> $raw {
                self.0
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.0 {
                    $($value => f.pad($label),)*
                    other => write!(f, "{other:#04x}"),
                }
            }
        }

        debug_as_display!($name);
        scalar_field!($name, $raw, Self, |code: $name| code.0);
    };
}

/// A `bitflags` set that keeps unknown bits, prints by name and can be a wire field.
macro_rules! flags {
    ($(#[$meta:meta])* pub struct $name:ident: $raw:ty { $($flags:tt)* }) => {
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
            pub struct $name: $raw {
                $($flags)*
                const _ = !0;
            }
        }

        impl $name {
            /// No flag.
            pub const NONE: Self = Self::empty();
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                if self.is_empty() {
                    return f.write_str("NONE");
                }
                bitflags::parser::to_writer(self, f)
            }
        }

        debug_as_display!($name);
        scalar_field!($name, $raw, Self::from_bits_retain, |flags: $name| flags.bits());
    };
}

/// A getter and a `with_` method for each of these private fields.
macro_rules! properties {
    ($($(#[$meta:meta])* $field:ident, $with:ident: $type:ty;)*) => {$(
        $(#[$meta])*
        pub const fn $field(&self) -> $type {
            self.$field
        }

        #[doc = concat!("Changes [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        #[must_use]
        pub const fn $with(mut self, $field: $type) -> Self {
            self.$field = $field;
            self
        }
    )*};
}

macro_rules! debug_as_display {
    ($name:ty) => {
        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                core::fmt::Display::fmt(self, f)
            }
        }
    };
}

/// Lets a type that wraps one integer be a field of a wire structure.
macro_rules! scalar_field {
    ($type:ty, $raw:ty, $wrap:expr, $unwrap:expr) => {
        impl $crate::wire::field::Field for $type {
            const BITS: usize = <$raw>::BITS as usize;

            #[inline(always)]
            fn read(bytes: &[u8], span: $crate::wire::field::Span) -> Self {
                $wrap(span.read(bytes) as $raw)
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], span: $crate::wire::field::Span) {
                span.write(bytes, $unwrap(self) as u64);
            }
        }
    };
}
