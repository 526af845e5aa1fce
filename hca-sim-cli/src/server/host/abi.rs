//! What the layouts of all the kernel's commands have in common.

use mad_core::cm::CmError;
use mad_core::driver::DriverError;
use mad_core::sa::{SaError, SaFailure};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

/// Structures in the machine's byte order, with no padding but what they name.
macro_rules! layouts {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub(in crate::server::host) struct $name {
            $(pub(in crate::server::host) $field: $type,)*
        }
    )*};
}

pub(super) use layouts;

/// A newer library may send more.
pub(super) fn read<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    T::read_from_prefix(bytes).map(|(value, _)| value).map_err(|_| Errno::INVAL)
}

/// An error of `mad-core`.
pub(super) trait HasErrno {
    fn number(&self) -> mad_core::Errno;
}

macro_rules! has_errno {
    ($($error:ty),*) => {$(
        impl HasErrno for $error {
            fn number(&self) -> mad_core::Errno {
                self.errno()
            }
        }
    )*};
}

has_errno!(DriverError, CmError, SaError, SaFailure);

#[expect(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
pub(super) fn errno(error: impl HasErrno) -> Errno {
    Errno::from_raw_os_error(error.number().get())
}
