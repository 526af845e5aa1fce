//! The Tavor driver, on a platform that may answer anything.

#![expect(unsafe_code, reason = "implements the platform")]

use core::hint::black_box;
use core::time::Duration;

use hca_mthca::{Bar, DmaBlock, Function, Interrupts, Platform};
use mad_core::driver::Driver;

use crate::dispatcher::Bytes;

pub(crate) type Mthca = hca_mthca::Mthca<Opaque, Bytes>;
pub(crate) type StartError = hca_mthca::StartError<Opaque, Bytes>;

pub(crate) fn reach() {
    reach![Mthca::start, Mthca::register_region];
    reach_running_card();
}

pub(crate) fn reach_running_card() {
    reach![
        Mthca::restart,
        Mthca::shutdown,
        Mthca::handle_interrupt,
        Mthca::check_health,
        Mthca::fault,
        Mthca::interrupt_status,
        Mthca::ecc_errors,
        Mthca::ignored_events,
        Mthca::node_guid,
        Mthca::firmware_version,
        Mthca::is_ddr_hidden,
        Mthca::platform,
        Mthca::platform_mut,
        StartError::error,
        StartError::into_parts,
        as_driver,
    ];
}

/// The table of methods holds all of `Driver` and the drop. `start` leads to that of `Verbs`.
fn as_driver(card: &mut Mthca) -> &mut dyn Driver {
    card
}

pub(crate) struct Opaque;

fn answer<T>(question: impl Sized, any: T) -> T {
    black_box(question);
    black_box(any)
}

// SAFETY: the image is never run.
unsafe impl Platform for Opaque {
    fn read32(&mut self, bar: Bar, offset: u32) -> u32 {
        answer((bar, offset), 0)
    }

    unsafe fn write32(&mut self, bar: Bar, offset: u32, value: u32) {
        black_box((bar, offset, value));
    }

    fn has_write64(&self) -> bool {
        black_box(false)
    }

    fn read_config(&mut self, function: Function, offset: u8) -> u32 {
        answer((function, offset), 0)
    }

    unsafe fn write_config(&mut self, function: Function, offset: u8, value: u32) {
        black_box((function, offset, value));
    }

    fn alloc_dma(&mut self, size: usize) -> Option<DmaBlock> {
        answer(size, None)
    }

    unsafe fn free_dma(&mut self, block: DmaBlock) {
        black_box(block);
    }

    unsafe fn map_dma(&mut self, bytes: core::ptr::NonNull<[u8]>) -> Option<u64> {
        answer(bytes, None)
    }

    fn read_barrier(&mut self) {
        black_box(());
    }

    fn write_barrier(&mut self) {
        black_box(());
    }

    fn delay(&mut self, duration: Duration) {
        black_box(duration);
    }

    fn enable_interrupts(&mut self) -> Interrupts {
        black_box(Interrupts::Polled)
    }
}
