//! Asks the firmware what the card is, and tells it where its tables go.

use core::ops::Range;

use mad_core::driver::DriverError;

use super::firmware::Firmware;
use super::memory::Memory;
use crate::Result;
use crate::hw::init::InitHca;
use crate::hw::query::{Limits, QueryAdapter, QueryDdr, QueryDevLim, QueryFw};
use crate::hw::{command, register};
use crate::placement::{Counts, Resources};

/// Policy: the most of the error buffer that is looked at.
const MAX_ERROR_WORDS: u32 = 64;

/// What holds from one start of the firmware to the next.
#[derive(Default)]
pub(crate) struct Setup {
    pub limits: Limits,
    pub resources: Resources,
    pub firmware_version: (u16, u16, u16),
    pub is_ddr_hidden: bool,
    pub inta_pin: u8,
}

impl Setup {
    #[inline(never)]
    #[expect(unsafe_code, reason = "INIT_HCA has addresses in it")]
    pub(super) fn initialise(
        &mut self,
        firmware: &mut Firmware<'_>,
        memory: &mut Memory<'_>,
        counts: &Counts,
    ) -> Result {
        let free_ddr = self.query_firmware(firmware)?;
        let (mut card, mut init) = (QueryDevLim::ZERO, InitHca::ZERO);
        firmware.query(command::QUERY_DEV_LIM, &mut card.0)?;
        self.limits = Limits::of(&card)?;
        self.resources = Resources::plan(counts, &card, free_ddr, &mut init)?;
        firmware.bus.state.uar = self.resources.uar;
        (memory.state.mpts, memory.state.mtt) = (self.resources.mpts, self.resources.mtt);
        firmware.fill_inbox(&init.0)?;
        // SAFETY: every table lies in the card's own memory.
        unsafe { firmware.run_unchecked(command::INIT_HCA, 0) }?;

        let mut adapter = QueryAdapter::ZERO;
        firmware.query(command::QUERY_ADAPTER, &mut adapter.0)?;
        self.inta_pin = adapter.get(QueryAdapter::INTA_PIN);
        if self.inta_pin >= 64 {
            return Err(DriverError::Device("the firmware names an interrupt pin that is not one"));
        }
        Ok(())
    }

    /// Gives the part of the card's memory that the firmware leaves for tables.
    #[inline(never)]
    fn query_firmware(&mut self, firmware: &mut Firmware<'_>) -> Result<Range<u64>> {
        let (mut answer, mut ddr) = (QueryFw::ZERO, QueryDdr::ZERO);
        firmware.query(command::QUERY_FW, &mut answer.0)?;
        firmware.query(command::QUERY_DDR, &mut ddr.0)?;
        let version = [QueryFw::MAJOR, QueryFw::MINOR, QueryFw::SUBMINOR];
        self.firmware_version = version.map(|field| answer.get(field)).into();
        self.is_ddr_hidden = ddr.get(QueryDdr::FLAGS) & QueryDdr::HIDDEN != 0;

        // The address may be a bus address or an offset.
        let start = answer.get(QueryFw::ERROR_BUFFER) as u32 & (register::WINDOW_LEN - 4);
        let len = answer.get(QueryFw::ERROR_BUFFER_WORDS).min(MAX_ERROR_WORDS) << 2;
        firmware.bus.state.error_buffer = start..start.wrapping_add(len).min(register::WINDOW_LEN);

        let ddr_end = ddr.get(QueryDdr::LAST_BYTE).saturating_add(1);
        Ok(ddr.get(QueryDdr::FIRST_BYTE)..answer.get(QueryFw::FIRST_BYTE).min(ddr_end))
    }
}
