//! Time from the time stamp counter, and sleep from the local APIC's timer.

use core::arch::asm;
use core::arch::x86_64::_rdtsc;
use core::time::Duration;

use super::{CODE_SEGMENT, write_port};

const APIC: usize = 0xfee0_0000;
const END_OF_INTERRUPT: usize = 0xb0;
const SPURIOUS: usize = 0xf0;
const TIMER: usize = 0x320;
const INITIAL_COUNT: usize = 0x380;
const CURRENT_COUNT: usize = 0x390;
const DIVIDER: usize = 0x3e0;

const ENABLED: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
/// On this board the undivided timer counts nanoseconds.
const UNDIVIDED: u32 = 0b1011;
/// For the timer and for spurious interrupts. Any other vector has no gate, and resets the machine.
const VECTOR: usize = 0x2f;
const CALIBRATION_NANOS: u32 = 20_000_000;

static mut GATES: [[u64; 2]; VECTOR + 1] = [[0; 2]; VECTOR + 1];

unsafe extern "C" {
    /// In `boot.s`.
    fn ignore_interrupt();
}

#[derive(Clone, Copy)]
pub struct Clock {
    /// With 32 bits after the point.
    nanos_per_cycle: u64,
}

impl Clock {
    /// # Safety
    ///
    /// It is called once, with interrupts masked.
    pub(super) unsafe fn start() -> Self {
        #[repr(C, packed)]
        struct Table(u16, *const [[u64; 2]; VECTOR + 1]);

        let handler = (ignore_interrupt as *const ()).addr() as u64;
        let gate =
            handler & 0xffff | u64::from(CODE_SEGMENT) << 16 | 0x8e << 40 | handler >> 16 << 48;
        let table = Table((VECTOR as u16 + 1) * 16 - 1, &raw const GATES);
        // SAFETY: nothing else uses the table, whose gate leads to a handler below 4 GiB. The two
        // ports mask the legacy interrupt controllers.
        unsafe {
            GATES[VECTOR] = [gate, 0];
            asm!("lidt [{}]", in(reg) &table, options(nostack));
            write_port(0x21, 0xff);
            write_port(0xa1, 0xff);
        }
        write_apic(SPURIOUS, ENABLED | VECTOR as u32);
        write_apic(DIVIDER, UNDIVIDED);

        write_apic(TIMER, MASKED);
        write_apic(INITIAL_COUNT, u32::MAX);
        let (first_count, first_cycle) = read_both();
        while first_count - read_apic(CURRENT_COUNT) < CALIBRATION_NANOS {}
        let (last_count, last_cycle) = read_both();
        write_apic(INITIAL_COUNT, 0);
        write_apic(TIMER, VECTOR as u32);
        let nanos = u64::from(first_count - last_count);
        Self { nanos_per_cycle: (nanos << 32) / (last_cycle - first_cycle) }
    }

    /// The nanoseconds since the machine started.
    pub fn nanos(self) -> u64 {
        ((u128::from(cycles()) * u128::from(self.nanos_per_cycle)) >> 32) as u64
    }

    /// Halts the CPU for at least this long.
    pub fn sleep(self, duration: Duration) {
        let end = self.nanos().saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX));
        while let left @ 1.. = end.saturating_sub(self.nanos()) {
            write_apic(INITIAL_COUNT, left.try_into().unwrap_or(u32::MAX));
            // SAFETY: the one interrupt that can come has a handler, which changes nothing. `sti`
            // takes effect after the next instruction, so it cannot come before the `hlt`.
            unsafe { asm!("sti", "hlt", "cli") };
            write_apic(END_OF_INTERRUPT, 0);
        }
    }
}

/// The timer and the counter at one moment. A virtual CPU can be stopped between two reads, so this
/// takes the closest of several pairs.
fn read_both() -> (u32, u64) {
    let pair = |_| {
        let (before, count) = (cycles(), read_apic(CURRENT_COUNT));
        (cycles() - before, (count, before))
    };
    (1..8).map(pair).fold(pair(0), Ord::min).1
}

fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe { _rdtsc() }
}

fn read_apic(register: usize) -> u32 {
    // SAFETY: the APIC is mapped there, and this file names only its registers.
    unsafe { ((APIC + register) as *const u32).read_volatile() }
}

fn write_apic(register: usize, value: u32) {
    // SAFETY: as in `read_apic`.
    unsafe { ((APIC + register) as *mut u32).write_volatile(value) };
}
