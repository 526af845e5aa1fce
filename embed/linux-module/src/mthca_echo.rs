//! An InfiniBand node on a Mellanox InfiniHost: it answers ibping, and echoes what connections send.
//!
//! | File | Job |
//! |---|---|
//! | `services.rs` | What the node does for the fabric. Put your own agents here |
//! | `node.rs` | The driver and the stack: memory, polling and recovery |
//! | `adapter.rs` | Locking, the work item and teardown |
//! | `platform.rs` | MMIO, DMA and the interrupt, as the driver wants them |
//! | `os/` | Wrappers for what the `kernel` crate lacks |

mod adapter;
mod node;
mod os;
mod platform;
mod services;
mod table;

use core::ptr::NonNull;

use kernel::bindings;
use kernel::ffi::c_void;
use kernel::prelude::*;

use crate::adapter::Binding;
use crate::os::pci;

module! {
    type: MthcaEcho,
    name: "mthca_echo",
    description: "An InfiniBand echo server on a Mellanox InfiniHost MT23108",
    license: "Dual MIT/GPL",
}

struct MthcaEcho {
    _driver: pci::Registration,
}

impl kernel::Module for MthcaEcho {
    fn init(_: &'static ThisModule) -> Result<Self> {
        // SAFETY: This runs once for each load, and its result is dropped at the unload.
        Ok(Self { _driver: unsafe { pci::Registration::new() }? })
    }
}

/// Gives a pointer for [`mthca_echo_remove`], or an error pointer.
///
/// # Safety
///
/// Only `shim.c` calls it, with the device that is being probed.
#[no_mangle]
unsafe extern "C" fn mthca_echo_probe(raw: NonNull<bindings::pci_dev>) -> *mut c_void {
    // SAFETY: The device is being probed. Only the binding holds it, and that is dropped on failure
    // or in `mthca_echo_remove`.
    match unsafe { pci::Device::enable(raw) }.and_then(Binding::new) {
        Ok(binding) => KBox::into_raw(binding).cast(),
        Err(error) => error.to_ptr(),
    }
}

/// # Safety
///
/// Only `shim.c` calls it, once for each pointer that a successful probe gave.
#[no_mangle]
unsafe extern "C" fn mthca_echo_remove(binding: *mut c_void) {
    // SAFETY: It came from `KBox::into_raw`, and is not used again.
    drop(unsafe { KBox::from_raw(binding.cast::<Binding>()) });
}
