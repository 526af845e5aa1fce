//! QEMU's `microvm`: one x86-64 CPU, a serial port, a timer and PCI. To move to another board,
//! replace this folder. It knows nothing of InfiniBand.
//!
//! Memory is mapped to itself and there is no IOMMU, so a pointer is also a bus address.

mod clock;
mod dma;
pub mod pci;
mod serial;

use core::arch::{asm, global_asm};
use core::ffi::{CStr, c_char};
use core::fmt::{Display, Write};
use core::panic::PanicInfo;

pub use clock::Clock;
pub use dma::DmaPool;
pub use serial::Serial;

use crate::config::MEMORY_LEN;

const STACK_LEN: usize = 64 << 10;
const CODE_SEGMENT: u16 = 8;

/// The memory that `main` gets for its tables.
static mut MEMORY: [u8; MEMORY_LEN] = [0; MEMORY_LEN];

global_asm!(
    include_str!("boot.s"),
    start = sym start,
    stack_len = const STACK_LEN,
    code_segment = const CODE_SEGMENT,
);

/// All that `main` may use.
pub struct Board {
    pub command_line: &'static str,
    pub clock: Clock,
    pub pci: pci::Bus,
    pub dma: DmaPool,
    pub memory: &'static mut [u8],
}

unsafe extern "Rust" {
    /// The program defines it.
    safe fn board_main(board: Board);
}

/// Writes a line on the serial port.
pub fn say(line: impl Display) {
    let _ = writeln!(Serial, "{line}");
}

/// The start of PVH's `hvm_start_info`.
#[repr(C)]
struct StartInfo {
    _unused: [u64; 3],
    command_line: *const c_char,
}

/// # Safety
///
/// Only `boot.s` calls it, once, with the loader's start info.
unsafe extern "C" fn start(info: &'static StartInfo) -> ! {
    let command_line = match info.command_line.is_null() {
        true => c"",
        // SAFETY: the loader left a string there, outside the image, and nothing writes over it.
        false => unsafe { CStr::from_ptr(info.command_line) },
    };
    let memory = &raw mut MEMORY;
    // SAFETY: this runs once, so each of them gets its one owner.
    let board = unsafe {
        Board {
            command_line: command_line.to_str().unwrap_or("(not UTF-8)"),
            clock: Clock::start(),
            pci: pci::Bus::new(),
            dma: DmaPool::new(),
            memory: &mut *memory,
        }
    };
    board_main(board);
    power_off()
}

fn power_off() -> ! {
    const SLEEP_CONTROL: *mut u8 = 0xfea0_0200_usize as _;
    const ENTER_S5: u8 = 1 << 5 | 5 << 2;
    // SAFETY: it is ACPI's sleep register on this board.
    unsafe { SLEEP_CONTROL.write_volatile(ENTER_S5) };
    loop {
        // SAFETY: it only stops the CPU.
        unsafe { asm!("hlt") };
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    say(info);
    power_off()
}

/// # Safety
///
/// The write must not make a device touch memory.
unsafe fn write_port(port: u16, value: u8) {
    // SAFETY: the caller vouches for the effect.
    unsafe { asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack)) };
}

/// # Safety
///
/// The read must not make a device touch memory.
unsafe fn read_port(port: u16) -> u8 {
    let value;
    // SAFETY: the caller vouches for the effect.
    unsafe { asm!("in al, dx", in("dx") port, out("al") value, options(nomem, nostack)) };
    value
}

/// Orders all earlier accesses to memory and devices before later ones.
pub fn barrier() {
    // SAFETY: it has no other effect. With no `nomem`, it holds the compiler back too.
    unsafe { asm!("mfence", options(nostack, preserves_flags)) };
}
