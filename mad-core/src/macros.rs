//! Declarations for the public values that must be able to grow: codes, flag sets, enums, and
//! structures with private fields.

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

/// A structure whose fields each have a getter, and a `with_` method if they name one. Those after
/// `..` have neither. If all have a value, the private `initial()` gives those.
macro_rules! properties {
    (
        $(#[$meta:meta])* pub struct $name:ident$(<$life:lifetime>)? {
            $($(#[$doc:meta])* $vis:vis $field:ident$(, $with:ident)?: $type:ty $(= $value:expr)?;)*
            $(.. $($(#[$note:meta])* $v:vis $other:ident: $other_type:ty $(= $start:expr)?;)*)?
        }
    ) => {
        $(#[$meta])*
        pub struct $name$(<$life>)? {
            $($vis $field: $type,)*
            $($($(#[$note])* $v $other: $other_type,)*)?
        }

        impl$(<$life>)? $name$(<$life>)? {
            properties!(@initial $($field $(: $value)?,)* $($($other $(: $start)?,)*)?);
            $(
                $(#[$doc])*
                pub const fn $field(&self) -> $type {
                    self.$field
                }

                properties!(@with $($with)? => $field: $type);
            )*
        }
    };
    (@initial $($field:ident: $value:expr,)*) => {
        #[inline(always)]
        const fn initial() -> Self {
            Self { $($field: $value),* }
        }
    };
    (@initial $($field:ident,)*) => {};
    (@with => $field:ident: $type:ty) => {};
    (@with $with:ident => $field:ident: $type:ty) => {
        setters! {
            #[doc = concat!("Changes [`Self::", stringify!($field), "`].")]
            $with($field: $type) => $field = $field;
        }
    };
}

/// Builder methods, each of which sets one field.
macro_rules! setters {
    ($(
        $(#[$doc:meta])*
        $name:ident($($argument:ident: $type:ty),*) => $($field:ident).+ = $value:expr;
    )*) => {$(
        $(#[$doc])*
        #[must_use = "it gives a changed copy"]
        #[inline(always)]
        pub const fn $name(mut self$(, $argument: $type)*) -> Self {
            self.$($field).+ = $value;
            self
        }
    )*};
}

/// An enum of plain values, which print by name.
macro_rules! named {
    (
        $(#[$meta:meta])*
        pub enum $name:ident { $($(#[$doc:meta])* $variant:ident = $label:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)*
        }

        impl $name {
            /// Every value. The place of each is `value as usize`.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name by which it prints.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)*
                }
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

/// An enum with a format string for each variant, which is its `Display` and ends its
/// documentation.
macro_rules! described {
    (
        $(#[$meta:meta])* pub enum $name:ident {$(
            $(#[$doc:meta])* $variant:ident $(($($value:ident: $type:ty),*))?
            $({ $($(#[$field_doc:meta])* $field:ident: $field_type:ty,)* })?
            => $text:literal $(, $argument:expr)*;
        )*}
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {$(
            $(#[$doc])*
            #[doc = concat!("\n\nIt prints as \"", $text, "\".")]
            $variant $(($($type),*))? $({ $($(#[$field_doc])* $field: $field_type,)* })?,
        )*}

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {$(
                    Self::$variant $(($($value),*))? $({ $($field),* })? =>
                        write!(f, $text $(, $argument)*),
                )*}
            }
        }
    };
}

/// A [`described!`] enum that is an error. `from` lists the variants that `?` makes.
macro_rules! errors {
    (
        $(#[$meta:meta])* pub enum $name:ident $variants:tt
        $(from $($variant:ident($cause:ty)),*)?
    ) => {
        described!($(#[$meta])* pub enum $name $variants);

        impl core::error::Error for $name {}

        $($(impl From<$cause> for $name {
            fn from(cause: $cause) -> Self {
                Self::$variant(cause)
            }
        })*)?
    };
}

/// A `Debug` that shows only these values, of a type that is too large to print or is stored in
/// another form.
macro_rules! debug_with {
    (
        $([$($generics:tt)*])? $name:ident$(<$($argument:tt),*>)?
        $(, |$it:ident| $($label:ident: $value:expr),*)?
    ) => {
        impl$(<$($generics)*>)? core::fmt::Debug for $name$(<$($argument),*>)? {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $(let $it = self;)?
                f.debug_struct(stringify!($name))
                    $($(.field(stringify!($label), &$value))*)?
                    .finish_non_exhaustive()
            }
        }
    };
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
