//! Brings the card up and takes it down.

use core::ops::Range;

use mad_core::driver::{DriverError, Interface};
use mad_core::wire::{AttributeId, NodeInfo};

use super::Card;
use crate::arena::MAILBOX_PAGES;
use crate::dma::Memory;
use crate::hw::init::InitHca;
use crate::hw::query::{Limits, QueryAdapter, QueryDdr, QueryDevLim, QueryFw};
use crate::hw::{PORTS, command, register};
use crate::placement::Resources;
use crate::records::SPECIAL_QPS;
use crate::{PAGE_LEN, Result, pci};

/// Policy: the most of the error buffer that is looked at.
const MAX_ERROR_WORDS: u32 = 64;

impl Card<'_> {
    pub(crate) fn start(&mut self) -> Result {
        self.tables.fixed.config.read(&mut self.bus)?;
        self.restart()?;
        // Two cards then differ in their handles, so one's are stale on the other.
        let mixed = self.state.node_guid.get().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.state.generation = (mixed >> 32) as u32;
        Ok(())
    }

    pub(crate) fn restart(&mut self) -> Result {
        let result = self.reset().and_then(|()| {
            self.bring_up().inspect_err(|_| {
                // The first error is the one to report, and this frees what it safely can.
                let _ = self.reset();
            })
        });
        self.state.fault = result.err();
        result
    }

    pub(crate) fn shut_down(&mut self) -> Result {
        // After a failed restart the card has been reset already and has no memory.
        let has_memory = self.bus.pages.iter().any(Memory::is_present);
        let result = self.wind_down();
        if result.is_ok() && pci::stop_dma(&mut self.bus) {
            self.disable_interrupts();
            self.forget_everything();
        } else if has_memory {
            // Its next driver will turn bus mastering on, so it must not remember this memory.
            return result.and(self.reset());
        }
        result
    }

    fn disable_interrupts(&mut self) {
        if self.state.interrupts.take().is_some() {
            self.bus.platform.disable_interrupts();
        }
    }

    /// Resets the card, and frees all memory unless the card could still reach it.
    fn reset(&mut self) -> Result {
        let is_off_the_bus = pci::stop_dma(&mut self.bus);
        self.disable_interrupts();
        let result = self.tables.fixed.config.reset(&mut self.bus);
        self.state.is_rogue = result.is_err() && !is_off_the_bus;
        if !self.state.is_rogue {
            self.forget_everything();
        }
        result
    }

    fn forget_everything(&mut self) {
        let regions = self.tables.regions.records.iter_mut().map(|region| &mut region.memory);
        for memory in regions.chain(self.bus.pages.iter_mut()) {
            memory.free(self.bus.platform);
        }
        self.tables.clear();
        self.state.ports = Default::default();
        self.state.error_buffer = 0..0;
    }

    fn bring_up(&mut self) -> Result {
        self.state.fault = None;
        for mailbox in self.bus.pages.iter_mut().take(MAILBOX_PAGES as usize) {
            *mailbox = Memory::alloc(self.bus.platform, PAGE_LEN)?;
        }
        pci::allow_dma(&mut self.bus);
        self.wait_for_firmware()?;
        self.run(command::SYS_EN)?;
        let free_ddr = self.query_firmware()?;
        self.init_hca(free_ddr)?;
        self.create_event_queue()?;
        for (variant, interface) in [(0, Interface::Smi), (1, Interface::Gsi)] {
            let qpn = self.state.resources.qps.number(Self::special_qp(0, interface), 0);
            self.run(command::CONF_SPECIAL_QP.variant(variant).on(qpn))?;
        }
        self.identify_node()?;
        (1..=self.state.limits.ports).try_for_each(|port| self.load_port(port))
    }

    /// Gives the part of the card's memory that the firmware leaves for tables.
    #[inline(never)]
    fn query_firmware(&mut self) -> Result<Range<u64>> {
        let (mut firmware, mut ddr) = (QueryFw::ZERO, QueryDdr::ZERO);
        self.query(command::QUERY_FW, &mut firmware.0)?;
        self.query(command::QUERY_DDR, &mut ddr.0)?;
        let version = [QueryFw::MAJOR, QueryFw::MINOR, QueryFw::SUBMINOR];
        self.state.firmware_version = version.map(|field| firmware.get(field)).into();
        self.state.is_ddr_hidden = ddr.get(QueryDdr::FLAGS) & QueryDdr::HIDDEN != 0;

        // The address may be a bus address or an offset.
        let start = firmware.get(QueryFw::ERROR_BUFFER) as u32 & (register::WINDOW_LEN - 4);
        let len = firmware.get(QueryFw::ERROR_BUFFER_WORDS).min(MAX_ERROR_WORDS) << 2;
        self.state.error_buffer = start..start.wrapping_add(len).min(register::WINDOW_LEN);

        let ddr_end = ddr.get(QueryDdr::LAST_BYTE).saturating_add(1);
        Ok(ddr.get(QueryDdr::FIRST_BYTE)..firmware.get(QueryFw::FIRST_BYTE).min(ddr_end))
    }

    #[inline(never)]
    fn init_hca(&mut self, free_ddr: Range<u64>) -> Result {
        let (mut card, mut init) = (QueryDevLim::ZERO, InitHca::ZERO);
        self.query(command::QUERY_DEV_LIM, &mut card.0)?;
        self.state.limits = Limits::of(&card)?;
        self.state.resources = Resources::plan(&self.state.profile, &card, free_ddr, &mut init)?;
        self.bus.doorbells = self.state.resources.doorbells();
        self.run_with(command::INIT_HCA, &init.0)?;

        let mut adapter = QueryAdapter::ZERO;
        self.query(command::QUERY_ADAPTER, &mut adapter.0)?;
        self.state.inta_pin = adapter.get(QueryAdapter::INTA_PIN);
        if self.state.inta_pin >= 64 {
            return Err(DriverError::Device("the firmware names an interrupt pin that is not one"));
        }
        Ok(())
    }

    fn identify_node(&mut self) -> Result {
        let data = self.get_attribute(1, AttributeId::NODE_INFO, 0)?;
        self.state.node_guid = NodeInfo::from_prefix(&data).unwrap_or_default().node_guid();
        Ok(())
    }

    /// Takes everything back from the firmware, users before what they use.
    fn wind_down(&mut self) -> Result {
        self.ensure_running()?;
        self.detach_all()?;
        for index in SPECIAL_QPS..self.tables.qps.len() {
            self.remove_qp(index)?;
        }
        for index in PORTS..self.tables.cqs.len() {
            self.remove_cq(index)?;
        }
        for index in 0..self.tables.regions.len() {
            self.remove_region(index)?;
        }
        for port in 1..=self.state.limits.ports {
            if self.open_port_index(port).is_ok() {
                self.close_port(port)?;
            }
        }
        self.run(command::CONF_SPECIAL_QP.variant(0))?;
        self.run(command::CONF_SPECIAL_QP.variant(1))?;
        self.destroy_event_queue()?;
        self.run(command::CLOSE_HCA)?;
        self.run(command::SYS_DIS)
    }
}
