//! The INTx pin, the event cause register and MSI-X.

use super::pci::{ConfigSpace, MSIX_VECTORS};

/// The one of the chip's 64 interrupt lines that is wired to INTA.
pub(super) const INTA_LINE: u8 = 63;
/// An EQ's interrupt numbers from here on are MSI-X vectors.
const FIRST_VECTOR: u8 = 128;

/// The address's halves, the data, and the mask bit.
type Vector = [u32; 4];
const MASKED: Vector = [0, 0, 0, 1];

#[derive(Default)]
pub(super) struct Interrupts {
    /// A bit for each EQ that has fired.
    pub(super) causes: u64,
    /// A bit for each line that is raised.
    pub(super) lines: u64,
    /// A bit for each vector that has a message to send, so the backlog cannot grow.
    pub(super) pending_vectors: u32,
    is_msi_pending: bool,
    /// As far as it has been written.
    table: Vec<Vector>,
}

impl Interrupts {
    /// Signals that an EQ has fired, and says whether that is a new interrupt for the host.
    pub(super) fn raise(&mut self, config: &ConfigSpace, eqn: u32, interrupt: u8) -> bool {
        self.causes |= 1 << eqn;
        match interrupt.checked_sub(FIRST_VECTOR) {
            Some(vector) if usize::from(vector) < MSIX_VECTORS && config.has_msix() => {
                let before = self.pending_vectors;
                self.pending_vectors |= 1 << vector;
                self.pending_vectors != before
            }
            Some(_) => false,
            None if interrupt == INTA_LINE && config.msi().is_some() => {
                !std::mem::replace(&mut self.is_msi_pending, true)
            }
            None => {
                let was_high = self.pin(config);
                self.lines |= 1u64.unbounded_shl(interrupt.into());
                self.pin(config) && !was_high
            }
        }
    }

    pub(super) fn pin(&self, config: &ConfigSpace) -> bool {
        self.lines >> INTA_LINE & 1 != 0 && config.allows_intx()
    }

    pub(super) fn take_message(&mut self, config: &ConfigSpace) -> Option<(u64, u32)> {
        if !config.is_bus_master() {
            return None;
        }
        if std::mem::take(&mut self.is_msi_pending) {
            return config.msi();
        }
        if !config.has_msix() || config.masks_all_vectors() {
            return None;
        }
        let is_due = |&(index, vector): &(usize, &Vector)| {
            self.pending_vectors >> index & 1 != 0 && vector[3] & 1 == 0
        };
        let (index, &[low, high, data, _]) = self.table.iter().enumerate().find(is_due)?;
        self.pending_vectors &= !(1 << index);
        Some((u64::from(high) << 32 | u64::from(low), data))
    }

    pub(super) fn table_word(&self, index: usize) -> u32 {
        self.table.get(index / 4).unwrap_or(&MASKED)[index % 4]
    }

    pub(super) fn set_table_word(&mut self, index: usize, value: u32) {
        self.table.resize(self.table.len().max(index / 4 + 1), MASKED);
        self.table[index / 4][index % 4] = value;
    }
}
