//! A port's link, and the driver's copy of what the subnet manager has set on it.

use mad_core::Route;
use mad_core::driver::{DriverError, PortAttributes, PortEvents};
use mad_core::wire::{
    AttributeId, Capabilities, Gid, Guid, GuidInfo, Lid, LinkSpeeds, LinkWidths, PKey, PKeyTable,
    PortInfo, Rate,
};

use super::Card;
use super::firmware_agents::SmpData;
use crate::Result;
use crate::hw::address::LocalRoute;
use crate::hw::command::{self, InitIb, SetIb};

#[derive(Clone, Copy, Default)]
pub(super) struct PortRecord {
    pub events: PortEvents,
    is_link_started: bool,
    /// QP0 is in RTR at the card and in INIT for the caller, because the link did not start.
    pub awaits_link: bool,
    rate: Rate,
    /// How many released CQEs the card may go without hearing of.
    pub cq_slack: u32,
    pub lid_and_lmc: (Lid, u8),
    pub sm_lid_and_level: (Lid, u8),
    pub gid_prefix: u64,
}

impl PortRecord {
    pub(super) fn update(&mut self, info: &PortInfo) {
        let is_ddr = info.speed_active() == LinkSpeeds::DDR;
        self.rate = match (info.width_active() == LinkWidths::X1, is_ddr) {
            (true, false) => Rate::GBPS_2_5,
            (true, true) => Rate::GBPS_5,
            (false, false) => Rate::GBPS_10,
            (false, true) => Rate::GBPS_20,
        };
        self.lid_and_lmc = (info.lid(), info.lmc());
        self.sm_lid_and_level = (info.sm_lid(), info.sm_service_level());
        self.gid_prefix = info.gid_prefix();
    }
}

/// Stores one block of a table, and says whether that changed it.
fn store_block(table: &mut [u8], block: u32, data: &SmpData) -> bool {
    let stored = table.as_chunks_mut().0.get_mut(block as usize);
    stored.is_some_and(|stored| core::mem::replace(stored, *data) != *data)
}

impl Card<'_> {
    /// A port's place in the tables.
    pub(super) fn port_index(&self, port: u8) -> Result<u32> {
        let index = port.checked_sub(1).filter(|&index| index < self.state.limits.ports);
        index.map(u32::from).ok_or(DriverError::NoSuchPort(port))
    }

    pub(super) fn port(&mut self, port: u8) -> Result<&mut PortRecord> {
        let index = self.port_index(port)? as usize;
        self.state.ports.get_mut(index).ok_or(DriverError::NoSuchPort(port))
    }

    fn read_port_info(&mut self, port: u8) -> Result<PortInfo> {
        self.port_index(port)?;
        let data = self.get_attribute(port, AttributeId::PORT_INFO, port.into())?;
        let info = PortInfo::from_prefix(&data).unwrap_or_default();
        self.port(port)?.update(&info);
        Ok(info)
    }

    pub(crate) fn query_port(&mut self, port: u8) -> Result<PortAttributes> {
        self.read_port_info(port).map(|info| PortAttributes::from(&info))
    }

    /// Reads all that sends need, so that posting never waits for the firmware.
    pub(super) fn load_port(&mut self, port: u8) -> Result {
        self.read_port_info(port)?;
        let (pkeys, guids) = (self.state.limits.pkeys, self.state.limits.guids);
        for (attribute, blocks) in [
            (AttributeId::PKEY_TABLE, pkeys.div_ceil(PKeyTable::ENTRIES as u8)),
            (AttributeId::GUID_INFO, guids.div_ceil(GuidInfo::ENTRIES as u8)),
        ] {
            for block in 0..blocks.into() {
                let data = self.get_attribute(port, attribute, block)?;
                self.store_table_block(port, attribute, block, &data);
            }
        }
        Ok(())
    }

    /// Keeps a block of the P_Key table or the GUID table, and says whether it is new.
    pub(super) fn store_table_block(
        &mut self,
        port: u8,
        attribute: AttributeId,
        block: u32,
        data: &SmpData,
    ) -> bool {
        let tables = self.tables.fixed.ports.get_mut(usize::from(port.wrapping_sub(1)));
        tables.is_some_and(|tables| match attribute {
            AttributeId::PKEY_TABLE => store_block(tables.pkeys.as_flattened_mut(), block, data),
            _ => store_block(tables.guids.as_flattened_mut(), block, data),
        })
    }

    /// The GID at an index of a port's table; zeros if there is none.
    pub(super) fn gid(&self, port: u8, index: u8) -> Gid {
        let place = usize::from(port.wrapping_sub(1));
        // The card may count an index across both ports.
        let index = usize::from(index & self.state.limits.guids.wrapping_sub(1));
        let guid = self.tables.fixed.ports.get(place).and_then(|tables| tables.guids.get(index));
        match (self.state.ports.get(place), guid.map(|guid| u64::from_be_bytes(*guid))) {
            (Some(record), Some(guid @ 1..)) => Gid::new(record.gid_prefix, Guid::new(guid)),
            _ => Gid::default(),
        }
    }

    pub(crate) fn gid_entry(&self, port: u8, index: u8) -> Result<Option<Gid>> {
        self.port_index(port)?;
        Ok((index < self.state.limits.guids).then(|| self.gid(port, index)))
    }

    pub(crate) fn pkey_entry(&self, port: u8, index: u16) -> Result<Option<PKey>> {
        let tables = self.tables.fixed.ports.get(self.port_index(port)? as usize);
        let entry = tables.and_then(|tables| tables.pkeys.get(usize::from(index)));
        let entry = entry.filter(|_| index < self.state.limits.pkeys.into());
        Ok(entry.map(|pkey| PKey::new(u16::from_be_bytes(*pkey))))
    }

    pub(super) fn local_route<'r>(&self, port: u8, route: &'r Route) -> Result<LocalRoute<'r>> {
        let gid_index = route.global().map_or(Some(0), |global| {
            let is_local = |&index: &u8| self.gid(port, index) == global.local();
            (0..self.state.limits.guids).find(is_local).filter(|_| global.local() != Gid::default())
        });
        let gid_index = gid_index
            .ok_or(DriverError::Invalid("the route's local GID is not one of the port's"))?;
        let record = self.state.ports.get(self.port_index(port)? as usize);
        let link = record.map_or(Rate::PORT, |port| port.rate);
        let rate = self.state.limits.static_rates.code(route.static_rate(), link);
        Ok(LocalRoute { route, gid_index, rate })
    }

    pub(super) fn start_link(&mut self, port: u8) -> Result {
        if !self.port(port)?.is_link_started {
            self.init_link(port)?;
            self.port(port)?.is_link_started = true;
        }
        // The port may have started afresh, with default tables.
        self.load_port(port)
    }

    fn init_link(&mut self, port: u8) -> Result {
        let limits = self.state.limits;
        let link = u32::from(limits.mtu) << 12
            | u32::from(limits.width) << 8
            | u32::from(limits.lanes) << 4;
        let mut init = InitIb::ZERO;
        init.set(InitIb::LINK, link)
            .set(InitIb::GUIDS, limits.guids.into())
            .set(InitIb::PKEYS, limits.pkeys.into());
        self.run_with(command::INIT_IB.on(port.into()), &init.0)
    }

    /// It fails only if the card has. A link that stays up harms no memory, and the next stop tries
    /// again.
    pub(super) fn stop_link(&mut self, port: u8) -> Result {
        self.port(port)?.awaits_link = false;
        if self.port(port)?.is_link_started && self.run(command::CLOSE_IB.on(port.into())).is_ok() {
            self.port(port)?.is_link_started = false;
        }
        self.ensure_running()
    }

    pub(crate) fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result {
        let capabilities = self.read_port_info(port)?.capabilities().union(set).difference(clear);
        let mut change = SetIb::ZERO;
        change.set(SetIb::CAPABILITIES, capabilities.bits());
        self.run_with(command::SET_IB.on(port.into()), &change.0)
    }
}
