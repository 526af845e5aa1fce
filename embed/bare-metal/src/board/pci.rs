//! PCI bus 0, through ECAM. The firmware assigns no BARs, so this does.

use core::ops::Range;

const ECAM: usize = 0xe000_0000;
/// The addresses that the host bridge passes on.
const MEMORY_WINDOW: Range<usize> = 0xc000_0000..0xe000_0000;

const ID: u8 = 0x00;
const COMMAND: u8 = 0x04;
const FIRST_BAR: u8 = 0x10;
const MEMORY_SPACE: u32 = 1 << 1;
const IS_IO: u32 = 1 << 0;
const IS_64_BIT: u32 = 1 << 2;

pub struct Bus(());

impl Bus {
    /// # Safety
    ///
    /// It is called once.
    pub(super) unsafe fn new() -> Self {
        Self(())
    }

    /// Finds the first device with these ids, and gives it the whole memory window for its BARs.
    pub fn claim(self, vendor: u16, device: u16) -> Result<Device, &'static str> {
        let id = u32::from(device) << 16 | u32::from(vendor);
        let mut slots =
            (0..32).map(|slot| Device { config: ECAM + (slot << 15), bars: Default::default() });
        let mut device = slots.find(|slot| slot.read_config(ID) == id).ok_or("it is not there")?;
        // SAFETY: the bus is used up, so nothing else has the device or the window.
        unsafe { device.assign_bars() }?;
        Ok(device)
    }
}

/// Function 0 of a slot, with its memory BARs assigned.
pub struct Device {
    config: usize,
    bars: [Range<usize>; 6],
}

impl Device {
    /// # Safety
    ///
    /// Nothing else uses the device or the memory window.
    unsafe fn assign_bars(&mut self) -> Result<(), &'static str> {
        let write = |device: &mut Self, offset, value| {
            // SAFETY: bus mastering stays off, and each BAR ends up in the window.
            unsafe { device.write_config(offset, value) }
        };
        write(self, COMMAND, 0);
        let (mut free, mut bars) = (MEMORY_WINDOW.start, 0..6);
        while let Some(bar) = bars.next() {
            let offset = FIRST_BAR + 4 * bar;
            write(self, offset, u32::MAX);
            let probed = self.read_config(offset);
            if probed == 0 || probed & IS_IO != 0 {
                continue;
            }
            let len = 1 << (probed & !0xf).trailing_zeros();
            let start = free.next_multiple_of(len);
            free = start + len;
            if free > MEMORY_WINDOW.end {
                return Err("its BARs do not fit the host bridge's window");
            }
            write(self, offset, start as u32);
            self.bars[usize::from(bar)] = start..free;
            if probed & IS_64_BIT != 0 && bars.next().is_some() {
                write(self, offset + 4, 0);
            }
        }
        write(self, COMMAND, MEMORY_SPACE);
        Ok(())
    }

    fn config_word(&self, offset: u8) -> *mut u32 {
        (self.config + usize::from(offset & !3)) as _
    }

    pub fn read_config(&self, offset: u8) -> u32 {
        // SAFETY: ECAM is mapped, and the word is aligned.
        unsafe { self.config_word(offset).read_volatile() }
    }

    /// # Safety
    ///
    /// The write must not move a BAR, or let the device at memory that it may not use.
    pub unsafe fn write_config(&mut self, offset: u8, value: u32) {
        // SAFETY: as in `read_config`, and the caller vouches for the effect.
        unsafe { self.config_word(offset).write_volatile(value) };
    }

    /// The address of a register, which is mapped, aligned and inside its BAR, or else a panic.
    pub fn register<T>(&self, bar: usize, offset: u32) -> *mut T {
        let (bar, offset) = (&self.bars[bar], offset as usize);
        assert!(offset.is_multiple_of(size_of::<T>()) && offset < bar.len());
        (bar.start + offset) as _
    }
}
