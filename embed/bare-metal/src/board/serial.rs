//! The first serial port, as the firmware left it.

use core::fmt;

use super::{read_port, write_port};

const DATA: u16 = 0x3f8;
const STATUS: u16 = DATA + 5;
const HAS_INPUT: u8 = 1 << 0;
const HAS_ROOM: u8 = 1 << 5;

pub struct Serial;

impl Serial {
    fn status(&self) -> u8 {
        // SAFETY: a UART does no DMA.
        unsafe { read_port(STATUS) }
    }

    /// The next byte that was typed, if any.
    pub fn read(&mut self) -> Option<u8> {
        // SAFETY: a UART does no DMA.
        (self.status() & HAS_INPUT != 0).then(|| unsafe { read_port(DATA) })
    }

    fn write(&mut self, byte: u8) {
        while self.status() & HAS_ROOM == 0 {
            core::hint::spin_loop();
        }
        // SAFETY: a UART does no DMA.
        unsafe { write_port(DATA, byte) };
    }
}

impl fmt::Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if byte == b'\n' {
                self.write(b'\r');
            }
            self.write(byte);
        }
        Ok(())
    }
}
