//! What an image needs where there is no operating system.

#![expect(unsafe_code, reason = "names the entry, and a symbol that does not exist")]

use core::mem::MaybeUninit;

use mad_core::cm::CmSlot;
use mad_core::{Limits, Pma, Sma};

use crate::dispatcher::Port;

const SMALL_PORT_LEN: usize = Limits::SMALL.arena_len() + size_of::<(Port, Sma, Pma)>();

/// As large as a small port with its SMA and PMA, for the report to read from the symbol table.
#[unsafe(no_mangle)]
static mut SMALL_PORT: MaybeUninit<[u8; SMALL_PORT_LEN]> = MaybeUninit::uninit();

#[unsafe(no_mangle)]
static mut CM_SLOT: MaybeUninit<CmSlot> = MaybeUninit::uninit();

/// The same for a RoCE endpoint.
#[unsafe(no_mangle)]
static mut ENDPOINT: MaybeUninit<[u8; crate::roce::MEMORY_LEN]> = MaybeUninit::uninit();

#[unsafe(no_mangle)]
extern "C" fn _start() {
    if cfg!(feature = "roce") {
        core::hint::black_box(&raw const ENDPOINT);
    }
    core::hint::black_box((&raw const SMALL_PORT, &raw const CM_SLOT));
    crate::main();
}

unsafe extern "C" {
    /// Nothing defines it, so the image links only if the handler has been optimised away.
    safe fn a_panic_is_reachable() -> !;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    a_panic_is_reachable()
}
