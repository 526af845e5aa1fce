//! The C functions that `kernel::bindings` does not declare.

// Some configurations leave empty structures inside these. `kernel::bindings` allows that too.
#![allow(improper_ctypes)]

use kernel::bindings::{delayed_work, dentry, device, pci_dev, work_func_t};
use kernel::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

pub(super) const PCI_IRQ_MSIX: c_uint = 1 << 2;

// C header: `include/linux/pci.h`
extern "C" {
    pub(super) fn pci_enable_device_mem(pdev: *mut pci_dev) -> c_int;
    pub(super) fn pci_disable_device(pdev: *mut pci_dev);
    pub(super) fn pci_request_region(pdev: *mut pci_dev, bar: c_int, name: *const c_char) -> c_int;
    pub(super) fn pci_release_region(pdev: *mut pci_dev, bar: c_int);
    pub(super) fn pci_read_config_dword(pdev: *const pci_dev, at: c_int, value: *mut u32) -> c_int;
    pub(super) fn pci_write_config_dword(pdev: *const pci_dev, at: c_int, value: u32) -> c_int;
    pub(super) fn pci_alloc_irq_vectors(
        pdev: *mut pci_dev,
        least: c_uint,
        most: c_uint,
        flags: c_uint,
    ) -> c_int;
    pub(super) fn pci_free_irq_vectors(pdev: *mut pci_dev);
    pub(super) fn pci_irq_vector(pdev: *mut pci_dev, vector: c_uint) -> c_int;
}

// `shim.c`
extern "C" {
    pub(super) fn shim_register() -> c_int;
    pub(super) fn shim_unregister();
    pub(super) fn shim_pci_device(pdev: *mut pci_dev) -> *mut device;
    pub(super) fn shim_pci_upstream_bridge(pdev: *mut pci_dev) -> *mut pci_dev;
    pub(super) fn shim_pci_resource_len(pdev: *mut pci_dev, bar: c_int) -> u64;
    pub(super) fn shim_readl(address: *const c_void) -> u32;
    pub(super) fn shim_writel(value: u32, address: *mut c_void);
    pub(super) fn shim_writeq(value: u64, address: *mut c_void);
    pub(super) fn shim_rmb();
    pub(super) fn shim_wmb();
    pub(super) fn shim_fsleep(microseconds: c_ulong);
    pub(super) fn shim_init_delayed_work(work: *mut delayed_work, function: work_func_t);
    pub(super) fn shim_debugfs_create(pdev: *mut pci_dev, source: *mut c_void) -> *mut dentry;
    pub(super) fn shim_debugfs_remove(file: *mut dentry);
}
