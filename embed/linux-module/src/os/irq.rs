//! One MSI-X interrupt.

use kernel::bindings;
use kernel::error::to_result;
use kernel::ffi::{c_int, c_uint, c_void};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::types::ScopeGuard;

use super::{ffi, pci};

/// What an interrupt calls.
pub(crate) trait Handler: Send + Sync + 'static {
    /// Runs in hard interrupt context, so it must not sleep.
    fn handle(&self);
}

/// A device's vector 0, with its handler. Dropping it waits for a handler that is running.
///
/// # Invariants
///
/// The device has one MSI-X vector, whose interrupt `number` is requested with the address of
/// `handler` as its cookie.
pub(crate) struct Msix<H: Handler> {
    device: Arc<pci::Device>,
    handler: Arc<H>,
    number: c_uint,
}

impl<H: Handler> Msix<H> {
    /// # Safety
    ///
    /// The device has no other `Msix` while this one lives, and this one is not leaked.
    pub(crate) unsafe fn request(device: Arc<pci::Device>, handler: Arc<H>) -> Result<Self> {
        let raw = device.as_raw();
        // SAFETY: The device is valid, and nothing else manages its vectors.
        to_result(unsafe { ffi::pci_alloc_irq_vectors(raw, 1, 1, ffi::PCI_IRQ_MSIX) })?;
        // SAFETY: It runs only if this function fails, when the vector has no handler.
        let vectors = ScopeGuard::new(|| unsafe { ffi::pci_free_irq_vectors(raw) });

        // SAFETY: The device is valid, and has vector 0.
        let number = c_uint::try_from(unsafe { ffi::pci_irq_vector(raw, 0) })?;
        let (name, cookie) = (super::NAME.as_char_ptr(), Self::cookie(&handler));
        // SAFETY: The name is static, and `drop` frees the interrupt before it lets go of the
        // handler to which the cookie points.
        to_result(unsafe {
            bindings::request_threaded_irq(number, Some(Self::interrupt), None, 0, name, cookie)
        })?;
        vectors.dismiss();
        // INVARIANT: Both calls succeeded.
        Ok(Self { device, handler, number })
    }

    fn cookie(handler: &H) -> *mut c_void {
        core::ptr::from_ref(handler).cast_mut().cast()
    }

    /// # Safety
    ///
    /// `cookie` points to a live `H`.
    unsafe extern "C" fn interrupt(_: c_int, cookie: *mut c_void) -> bindings::irqreturn_t {
        // SAFETY: The caller says so, and `H` is `Sync`.
        unsafe { &*cookie.cast::<H>() }.handle();
        bindings::irqreturn_IRQ_HANDLED
    }
}

impl<H: Handler> Drop for Msix<H> {
    fn drop(&mut self) {
        // SAFETY: The type's invariant has both, and the vector goes after its handler.
        unsafe {
            bindings::free_irq(self.number, Self::cookie(&self.handler));
            ffi::pci_free_irq_vectors(self.device.as_raw());
        }
    }
}
