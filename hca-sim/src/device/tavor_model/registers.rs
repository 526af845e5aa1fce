//! The map of BAR0.

use super::pci::{MSIX_PENDING, MSIX_TABLE};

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

/// One big-endian word. Those of 64-bit registers have the shift that puts the word in its place.
pub(super) enum Register {
    Command { index: usize },
    Causes { shift: u32 },
    ClearCauses { shift: u32 },
    ClearLines { shift: u32 },
    MsixTable { index: usize },
    MsixPending { index: usize },
    ErrorBuffer { index: usize },
    Reset,
}

impl Register {
    pub(super) fn at(offset: u64) -> Option<Self> {
        let index_from = |start: u64| ((offset - start) / 4) as usize;
        let shift = if offset.is_multiple_of(8) { 32 } else { 0 };
        Some(match offset {
            COMMAND..COMMAND_END => Self::Command { index: index_from(COMMAND) },
            CAUSES..CLEAR_CAUSES => Self::Causes { shift },
            CLEAR_CAUSES..CLEAR_CAUSES_END => Self::ClearCauses { shift },
            CLEAR_LINES..CLEAR_LINES_END => Self::ClearLines { shift },
            MSIX_TABLE..MSIX_PENDING => Self::MsixTable { index: index_from(MSIX_TABLE) },
            MSIX_PENDING..MSIX_PENDING_END => Self::MsixPending { index: index_from(MSIX_PENDING) },
            ERROR_BUFFER..ERROR_BUFFER_END => Self::ErrorBuffer { index: index_from(ERROR_BUFFER) },
            RESET => Self::Reset,
            _ => return None,
        })
    }
}
