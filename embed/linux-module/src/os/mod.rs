//! Safe wrappers for what the `kernel` crate of Linux 6.12 lacks. They know nothing of InfiniBand.

pub(crate) mod debugfs;
mod ffi;
pub(crate) mod irq;
pub(crate) mod pci;
pub(crate) mod work;

use core::time::Duration;

use kernel::str::CStr;
use kernel::{bindings, c_str};

/// The owner of the interrupt and the windows, as `/proc` shows it.
const NAME: &CStr = c_str!("mthca_echo");

/// Sleeps for at least this long, or spins if it is only a few microseconds.
pub(crate) fn sleep(duration: Duration) {
    // SAFETY: The call has no preconditions.
    unsafe { ffi::shim_fsleep(microseconds(duration) as usize) };
}

/// Orders earlier reads of DMA memory and registers before later ones.
pub(crate) fn read_barrier() {
    // SAFETY: The call has no preconditions.
    unsafe { ffi::shim_rmb() };
}

/// Orders earlier writes to DMA memory and registers before later ones.
pub(crate) fn write_barrier() {
    // SAFETY: The call has no preconditions.
    unsafe { ffi::shim_wmb() };
}

pub(crate) fn random() -> u64 {
    // SAFETY: The call has no preconditions.
    unsafe { bindings::get_random_u64() }
}

/// Rounds up. `Duration::as_micros` works in 128 bits, whose division the kernel does not have.
fn microseconds(duration: Duration) -> u32 {
    let whole = u32::try_from(duration.as_secs()).unwrap_or(u32::MAX).saturating_mul(1_000_000);
    whole.saturating_add(duration.subsec_nanos().div_ceil(1000))
}
