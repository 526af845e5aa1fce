//! The PCI driver's registration, a bound device, and its windows.

use core::fmt;
use core::ptr::NonNull;

use kernel::bindings;
use kernel::c_str;
use kernel::error::to_result;
use kernel::ffi::{c_int, c_void};
use kernel::prelude::*;
use kernel::sync::Arc;

use super::ffi;

/// The registered driver of `shim.c`. Dropping it removes every device.
pub(crate) struct Registration(());

impl Registration {
    /// Registers the driver, and probes the devices that are there.
    ///
    /// # Safety
    ///
    /// No other `Registration` exists, and this one is dropped before the module is unloaded.
    pub(crate) unsafe fn new() -> Result<Self> {
        // SAFETY: The driver is not registered yet, and stays in memory for as long as it is.
        to_result(unsafe { ffi::shim_register() })?;
        Ok(Self(()))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: `new` registered the driver, and only this unregisters it.
        unsafe { ffi::shim_unregister() };
    }
}

/// An enabled device. What depends on it holds an [`Arc`] of it, so it is disabled last.
///
/// # Invariants
///
/// The pointer is to a device that is bound to this driver.
pub(crate) struct Device(NonNull<bindings::pci_dev>);

// SAFETY: A `struct pci_dev` belongs to no thread.
unsafe impl Send for Device {}
// SAFETY: The C functions behind the `&self` methods do their own locking.
unsafe impl Sync for Device {}

impl Device {
    /// Enables the device's memory space, and sets it up for 64-bit DMA. Bus mastering stays off.
    ///
    /// # Safety
    ///
    /// `raw` is being probed by this driver, and the result is dropped before the probe fails or
    /// the device's removal returns.
    pub(crate) unsafe fn enable(raw: NonNull<bindings::pci_dev>) -> Result<Arc<Self>> {
        // SAFETY: The device is valid during its probe.
        to_result(unsafe { ffi::pci_enable_device_mem(raw.as_ptr()) })?;
        // INVARIANT: The caller drops it before the device is unbound.
        let device = Self(raw);
        // SAFETY: The device is valid, and has no DMA memory yet.
        to_result(unsafe { bindings::dma_set_coherent_mask(device.as_raw_device(), u64::MAX) })?;
        Ok(Arc::new(device, GFP_KERNEL)?)
    }

    pub(super) fn as_raw(&self) -> *mut bindings::pci_dev {
        self.0.as_ptr()
    }

    fn as_raw_device(&self) -> *mut bindings::device {
        // SAFETY: The device is valid by the type's invariant.
        unsafe { ffi::shim_pci_device(self.as_raw()) }
    }

    pub(crate) fn config(&self) -> ConfigSpace<'_> {
        ConfigSpace { raw: self.0, _device: self }
    }

    /// The configuration space of the bridge above the device, if there is one.
    pub(crate) fn bridge_config(&self) -> Option<ConfigSpace<'_>> {
        // SAFETY: The device is valid by the type's invariant.
        let raw = NonNull::new(unsafe { ffi::shim_pci_upstream_bridge(self.as_raw()) })?;
        // INVARIANT: A bridge is removed only after the devices below it.
        Some(ConfigSpace { raw, _device: self })
    }

    /// Allocates page-aligned coherent memory, and gives both of its addresses. It may sleep.
    pub(crate) fn alloc_coherent(&self, size: usize) -> Option<(NonNull<u8>, u64)> {
        let (device, mut bus_address) = (self.as_raw_device(), 0);
        // SAFETY: The device is valid, and `bus_address` is writable.
        let pointer = unsafe {
            bindings::dma_alloc_attrs(device, size, &mut bus_address, bindings::GFP_KERNEL, 0)
        };
        Some((NonNull::new(pointer.cast())?, bus_address))
    }

    /// Frees coherent memory.
    ///
    /// # Safety
    ///
    /// The arguments are those of one [`alloc_coherent`](Self::alloc_coherent) on this device, and
    /// neither the CPU nor the device uses the memory again.
    pub(crate) unsafe fn free_coherent(&self, size: usize, pointer: NonNull<u8>, bus_address: u64) {
        let (device, pointer) = (self.as_raw_device(), pointer.as_ptr().cast());
        // SAFETY: The device is valid, and the caller vouches for the rest.
        unsafe { bindings::dma_free_attrs(device, size, pointer, bus_address, 0) };
    }

    /// Logs a line, as `dev_info` does.
    pub(crate) fn info(&self, line: fmt::Arguments<'_>) {
        let (device, format) = (self.as_raw_device(), c_str!("%pA\n").as_char_ptr());
        // SAFETY: The device is valid, and `%pA` takes a pointer to `fmt::Arguments`.
        unsafe { bindings::_dev_info(device, format, core::ptr::from_ref(&line)) };
    }

    /// Logs a line, as `dev_err` does.
    pub(crate) fn error(&self, line: fmt::Arguments<'_>) {
        let (device, format) = (self.as_raw_device(), c_str!("%pA\n").as_char_ptr());
        // SAFETY: The device is valid, and `%pA` takes a pointer to `fmt::Arguments`.
        unsafe { bindings::_dev_err(device, format, core::ptr::from_ref(&line)) };
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: The device is valid, and `enable` enabled it.
        unsafe { ffi::pci_disable_device(self.as_raw()) };
    }
}

/// One function's configuration space.
///
/// # Invariants
///
/// `raw` is valid for as long as `_device` is.
pub(crate) struct ConfigSpace<'a> {
    raw: NonNull<bindings::pci_dev>,
    _device: &'a Device,
}

impl ConfigSpace<'_> {
    /// Gives all ones if the read fails.
    pub(crate) fn read(&self, offset: u8) -> u32 {
        let mut value = u32::MAX;
        // SAFETY: The function is valid by the type's invariant, and `value` is writable.
        unsafe { ffi::pci_read_config_dword(self.raw.as_ptr(), offset.into(), &mut value) };
        value
    }

    /// A write that fails is lost.
    ///
    /// # Safety
    ///
    /// The write neither moves a window nor lets the device at memory that it may not use.
    pub(crate) unsafe fn write(&self, offset: u8, value: u32) {
        // SAFETY: The function is valid, and the caller vouches for the write's effect.
        unsafe { ffi::pci_write_config_dword(self.raw.as_ptr(), offset.into(), value) };
    }
}

/// The start of a BAR, reserved and mapped. Accesses are little-endian, as in `readl`. One that is
/// out of bounds or misaligned is like one that nothing answers.
///
/// # Invariants
///
/// `base` is a mapping of the first `len` bytes of `bar`, which this driver has reserved.
pub(crate) struct Window {
    device: Arc<Device>,
    bar: c_int,
    base: NonNull<c_void>,
    len: usize,
}

// SAFETY: An I/O mapping is valid on every CPU.
unsafe impl Send for Window {}

impl Window {
    pub(crate) fn map(device: Arc<Device>, bar: u8, len: usize) -> Result<Self> {
        let (raw, bar) = (device.as_raw(), c_int::from(bar));
        // SAFETY: The device is valid, and the BAR's number has just been checked.
        if bar > 5 || unsafe { ffi::shim_pci_resource_len(raw, bar) } < len as u64 {
            device.error(format_args!("BAR {bar} is missing, or shorter than {len} bytes"));
            return Err(ENODEV);
        }
        // SAFETY: The device is valid, and the name outlives the reservation.
        to_result(unsafe { ffi::pci_request_region(raw, bar, super::NAME.as_char_ptr()) })?;
        // SAFETY: The device is valid, and has this BAR.
        let Some(base) = NonNull::new(unsafe { bindings::pci_iomap(raw, bar, len) }) else {
            // SAFETY: It was reserved above.
            unsafe { ffi::pci_release_region(raw, bar) };
            return Err(ENOMEM);
        };
        // INVARIANT: The BAR is long enough, so `pci_iomap` mapped all of `len`.
        Ok(Self { device, bar, base, len })
    }

    fn address_of<T>(&self, offset: u32) -> Option<*mut c_void> {
        let (offset, size) = (offset as usize, core::mem::size_of::<T>());
        let is_valid = offset % size == 0 && offset.checked_add(size)? <= self.len;
        is_valid.then(|| self.base.as_ptr().wrapping_byte_add(offset))
    }

    pub(crate) fn read32(&self, offset: u32) -> u32 {
        let Some(address) = self.address_of::<u32>(offset) else { return u32::MAX };
        // SAFETY: The address is aligned and inside the mapping.
        unsafe { ffi::shim_readl(address) }
    }

    /// # Safety
    ///
    /// The write does not direct the device at memory that it may not use.
    pub(crate) unsafe fn write32(&self, offset: u32, value: u32) {
        let Some(address) = self.address_of::<u32>(offset) else { return };
        // SAFETY: The address is aligned and inside the mapping. The caller vouches for the effect.
        unsafe { ffi::shim_writel(value, address) };
    }

    /// # Safety
    ///
    /// As for [`write32`](Self::write32).
    pub(crate) unsafe fn write64(&self, offset: u32, value: u64) {
        let Some(address) = self.address_of::<u64>(offset) else { return };
        // SAFETY: The address is aligned and inside the mapping. The caller vouches for the effect.
        unsafe { ffi::shim_writeq(value, address) };
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: The type's invariant has both, and nothing uses them after this.
        unsafe {
            bindings::pci_iounmap(self.device.as_raw(), self.base.as_ptr());
            ffi::pci_release_region(self.device.as_raw(), self.bar);
        }
    }
}
