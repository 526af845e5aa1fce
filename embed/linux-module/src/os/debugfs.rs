//! A read-only text file in debugfs.

use core::fmt::{self, Write};

use kernel::bindings;
use kernel::ffi::{c_int, c_void};
use kernel::prelude::*;
use kernel::sync::Arc;

use super::{ffi, pci};

/// What a file shows. It is formatted in the reader's process, which may sleep.
pub(crate) type Source = Arc<dyn fmt::Display + Send + Sync>;

/// A file that has a device's name. Dropping it waits for a read that is under way, and makes later
/// ones fail.
///
/// # Invariants
///
/// `entry` came from `shim_debugfs_create` with the address of `_source`'s contents. If debugfs is
/// absent it is an error value, which debugfs takes back like any other.
pub(crate) struct TextFile {
    entry: *mut bindings::dentry,
    _source: KBox<Source>,
    /// The directory is there for as long as a device is.
    _device: Arc<pci::Device>,
}

// SAFETY: Any thread may remove a file, and the other fields are `Send`.
unsafe impl Send for TextFile {}

impl TextFile {
    pub(crate) fn create(device: Arc<pci::Device>, source: Source) -> Result<Self> {
        let source = KBox::new(source, GFP_KERNEL)?;
        let address = core::ptr::from_ref::<Source>(&source).cast_mut().cast();
        // SAFETY: The device is valid, and `drop` removes the file before the box is freed.
        let entry = unsafe { ffi::shim_debugfs_create(device.as_raw(), address) };
        Ok(Self { entry, _source: source, _device: device })
    }
}

impl Drop for TextFile {
    fn drop(&mut self) {
        // SAFETY: The type's invariant has the entry, and only this removes it.
        unsafe { ffi::shim_debugfs_remove(self.entry) };
    }
}

/// # Invariants
///
/// The file is being shown, by this thread.
struct SeqFile(*mut bindings::seq_file);

impl Write for SeqFile {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: The file is valid by the type's invariant, and the text is readable.
        let status = unsafe { bindings::seq_write(self.0, text.as_ptr().cast(), text.len()) };
        (status == 0).then_some(()).ok_or(fmt::Error)
    }
}

/// # Safety
///
/// Only `shim.c` calls it, to show a [`TextFile`] that has not been removed.
#[no_mangle]
unsafe extern "C" fn mthca_echo_show(file: *mut bindings::seq_file, source: *mut c_void) -> c_int {
    // SAFETY: It is the address that `TextFile::create` gave, and the file's removal waits for us.
    let source = unsafe { &*source.cast::<Source>() };
    // An error is a full buffer, which seq_file notices itself. It calls again with a larger one.
    let _ = write!(SeqFile(file), "{}", &**source);
    0
}
