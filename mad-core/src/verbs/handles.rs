//! The names of a device's objects.

use core::fmt;

use crate::driver::DriverError;
use crate::qp::QpType;
use crate::wire::Qpn;

properties! {
    /// A place in one of a driver's tables, and the generation of what it holds. Only drivers make
    /// and read these. They check every one, and trust nothing else that comes with it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Handle {
        /// The place.
        index: u32;
        /// The generation.
        generation: u32;
    }
}

impl Handle {
    /// Names what this place holds in this generation.
    pub const fn new(index: u32, generation: u32) -> Self {
        Self { index, generation }
    }
}

macro_rules! object {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            handle: Handle,
            $($field: $type,)*
        }

        impl $name {
            /// For drivers: names one of their objects.
            pub const fn new(handle: Handle, $($field: $type),*) -> Self {
                Self { handle, $($field),* }
            }

            /// For drivers: which of their objects it is.
            pub const fn handle(self) -> Handle {
                self.handle
            }

            $(
                $(#[$field_meta])*
                pub const fn $field(self) -> $type {
                    self.$field
                }
            )*
        }
    };
}

object! {
    /// A protection domain.
    #[doc(alias = "ibv_pd")]
    Pd {}
}

object! {
    /// A completion queue.
    #[doc(alias = "ibv_cq")]
    Cq {}
}

object! {
    /// A shared receive queue.
    #[doc(alias = "ibv_srq")]
    Srq {}
}

object! {
    /// The destination port of a UD send.
    #[doc(alias("AH", "AV", "ibv_ah"))]
    AddressHandle {}
}

object! {
    /// A data queue pair.
    #[doc(alias = "ibv_qp")]
    Qp {
        /// Its number on the wire.
        number: Qpn,
        /// Its service.
        qp_type: QpType,
    }
}

object! {
    /// Memory that the device can reach.
    #[doc(alias("MR", "ibv_mr"))]
    Region {
        /// Its size in bytes.
        size: usize,
        /// What a peer needs to reach its first byte.
        remote: RemoteAddress,
    }
}

impl Region {
    /// Part of it. The driver checks the bounds when the part is posted.
    pub const fn segment(self, offset: usize, len: u32) -> Segment {
        Segment { region: self.handle, offset, size: len }
    }

    /// All of it.
    pub fn all(self) -> Segment {
        self.segment(0, u32::try_from(self.size).unwrap_or(u32::MAX))
    }
}

properties! {
    /// Bytes of a local region: one entry of a gather or scatter list.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias("SGE", "ibv_sge"))]
    pub struct Segment {
        /// The region's handle.
        region: Handle;
        /// Where it starts in the region.
        offset: usize;
        /// Its size in bytes, which may be 0.
        size: u32;
    }
}

properties! {
    /// A place in a peer's memory, and the R_Key that opens it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    #[doc(alias("rkey", "R_Key"))]
    pub struct RemoteAddress {
        /// The virtual address.
        address: u64;
        /// The R_Key.
        key: u32;
    }
}

impl RemoteAddress {
    /// The place that the peer told of.
    pub const fn new(address: u64, key: u32) -> Self {
        Self { address, key }
    }

    /// The place this many bytes further on.
    #[must_use]
    pub const fn plus(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), key: self.key }
    }
}

/// A failed [`register_memory`](super::Verbs::register_memory), with the bytes that it was given.
pub struct RegisterError {
    error: DriverError,
    bytes: &'static mut [u8],
}

impl RegisterError {
    /// For drivers: the cause, and the bytes.
    pub const fn new(error: DriverError, bytes: &'static mut [u8]) -> Self {
        Self { error, bytes }
    }

    /// The cause.
    pub const fn error(&self) -> DriverError {
        self.error
    }

    /// The bytes. There are none if the device failed and may still reach them.
    pub const fn into_bytes(self) -> &'static mut [u8] {
        self.bytes
    }
}

impl fmt::Display for RegisterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the memory was not registered: {}", self.error)
    }
}

debug_as_display!(RegisterError);

impl core::error::Error for RegisterError {}
