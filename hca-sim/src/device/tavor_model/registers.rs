//! BAR0, one big-endian word at a time.

use super::breach::Rule;
use super::fault::Health;
use super::interrupt::{MSIX_PENDING, MSIX_TABLE};
use super::{Bus, Card};

const COMMAND: u64 = 0x8_0680;
const COMMAND_END: u64 = COMMAND + 7 * 4;
const CAUSES: u64 = 0x8_0700;
const CLEAR_CAUSES: u64 = 0x8_0708;
const CLEAR_CAUSES_END: u64 = CLEAR_CAUSES + 8;
const MSIX_PENDING_END: u64 = MSIX_PENDING + 8;
pub(super) const ERROR_BUFFER: u64 = 0x8_2a50;
pub(super) const ERROR_BUFFER_WORDS: u32 = 16;
const ERROR_BUFFER_END: u64 = ERROR_BUFFER + 4 * ERROR_BUFFER_WORDS as u64;
const RESET: u64 = 0xf_0010;
const CLEAR_LINES: u64 = 0xf_00d8;
const CLEAR_LINES_END: u64 = CLEAR_LINES + 8;

/// Type 0, an internal error. Drivers look for a word that is not zero, so it has a detail bit.
const INTERNAL_ERROR: u32 = 0x0000_0001;

/// Where the word at this offset lies in a 64-bit register.
fn shift_of(offset: u64) -> u32 {
    if offset.is_multiple_of(8) { 32 } else { 0 }
}

impl Card {
    pub(super) fn read_register(&mut self, offset: u64) -> u32 {
        let index_from = |start: u64| ((offset - start) / 4) as usize;
        match offset {
            COMMAND..COMMAND_END => self.command_register.0[index_from(COMMAND)],
            CAUSES..CLEAR_CAUSES => (self.interrupts.causes >> shift_of(offset)) as u32,
            MSIX_TABLE..MSIX_PENDING => {
                self.interrupts.table_word(index_from(MSIX_TABLE)).swap_bytes()
            }
            MSIX_PENDING => self.interrupts.pending_vectors.swap_bytes(),
            ERROR_BUFFER if self.health == Health::Catastrophe => INTERNAL_ERROR,
            _ if (MSIX_PENDING..MSIX_PENDING_END).contains(&offset) => 0,
            ERROR_BUFFER..ERROR_BUFFER_END
            | CLEAR_CAUSES..CLEAR_CAUSES_END
            | CLEAR_LINES..CLEAR_LINES_END
            | RESET => 0,
            _ => {
                self.breaches
                    .record(Rule::UnknownRegister.broken(format!("read BAR0+{offset:#x}")));
                0
            }
        }
    }

    pub(super) fn write_register(&mut self, bus: &mut dyn Bus, offset: u64, value: u32) {
        let index_from = |start: u64| ((offset - start) / 4) as usize;
        let in_place = u64::from(value) << shift_of(offset);
        match offset {
            COMMAND..COMMAND_END => self.write_command_word(bus, index_from(COMMAND), value),
            CLEAR_CAUSES..CLEAR_CAUSES_END => self.interrupts.causes &= !in_place,
            CLEAR_LINES..CLEAR_LINES_END => self.interrupts.lines &= !in_place,
            MSIX_TABLE..MSIX_PENDING => {
                self.interrupts.set_table_word(index_from(MSIX_TABLE), value.swap_bytes());
            }
            RESET if value == 1 => self.reset(),
            _ => {
                let particulars = format!("wrote {value:#x} to BAR0+{offset:#x}");
                self.breaches.record(Rule::UnknownRegister.broken(particulars));
            }
        }
    }
}
