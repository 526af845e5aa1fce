//! A port's registers and tables, reached from outside and with no packet sent.

use mad_core::driver::{Driver, DriverError, InvalidField, PortEvent};
use mad_core::wire::{Capabilities, Gid, Lid, PKey, PortInfo};

use super::Fabric;
use crate::counter::PmaCounter;
use crate::device::Device;
use crate::topology::{LinkRate, PortId};

impl Fabric {
    /// What any port's registers hold, seen from outside and with no packet sent.
    #[track_caller]
    pub fn port_info(&self, port: PortId) -> PortInfo {
        self.chip_with(port).port(port.number()).info
    }

    /// Why the SMA last refused a Set of this port's PortInfo, or at port 0 of SwitchInfo.
    #[track_caller]
    pub fn refused_field(&self, port: PortId) -> Option<InvalidField> {
        self.chip_with(port).port(port.number()).refused_field
    }

    /// A count that changes when a manager asks the port's clients to register again.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn reregistrations(&self, port: PortId) -> u8 {
        self.chip_port(port).reregistrations
    }

    /// The rate to which the port's link last trained.
    #[track_caller]
    pub fn link_rate(&self, port: PortId) -> LinkRate {
        self.chip_with(port).port(port.number()).rate
    }

    /// An entry of an end port's P_Key table; `None` past its end.
    #[track_caller]
    pub fn pkey(&self, port: PortId, index: u16) -> Option<PKey> {
        match self.copied_tables(port) {
            Some((_, pkeys)) => pkeys.get(usize::from(index)).copied(),
            None => self.chip_with(port).pkey(port.number(), index),
        }
    }

    /// An entry of an end port's GID table; `None` if it is empty or past the end.
    #[track_caller]
    pub fn gid(&self, port: PortId, index: u8) -> Option<Gid> {
        match self.copied_tables(port) {
            Some((gids, _)) => {
                gids.get(usize::from(index)).copied().filter(|gid| gid.guid().get() != 0)
            }
            None => self.chip_with(port).gid(port.number(), index),
        }
    }

    #[track_caller]
    fn copied_tables(&self, port: PortId) -> Option<&(Vec<Gid>, Vec<PKey>)> {
        self.chip_with(port).raw.as_ref()?.tables.get(&port.number())
    }

    #[track_caller]
    fn expect_own_registers(&self, port: PortId) {
        let is_own = self.chip_with(port).raw.is_none();
        assert!(is_own, "the registers of {} are its plugged device's to set", self.name(port));
    }

    /// One of any port's performance counters, at its full width. Those of a [plugged](Self::plug)
    /// device are its own, and read as 0.
    #[track_caller]
    pub fn counter(&mut self, port: PortId, counter: impl Into<PmaCounter>) -> u64 {
        let is_own = self.chip_with(port).raw.is_none();
        self.count_traffic_at(port);
        if is_own { self.chip_port(port).counters.get(counter.into()) } else { 0 }
    }

    /// Gives one of any port's performance counters a value, from which it counts on.
    ///
    /// # Panics
    ///
    /// If the node's device was [plugged](Self::plug), and so has counters of its own.
    #[track_caller]
    pub fn set_counter(&mut self, port: PortId, counter: impl Into<PmaCounter>, value: u64) {
        self.expect_own_registers(port);
        self.count_traffic_at(port);
        self.chip_port_mut(port).counters.set(counter.into(), value);
    }

    /// Gives an end port a base LID and an LMC, as an earlier subnet manager might have left it.
    /// No switch learns a route to it.
    ///
    /// # Panics
    ///
    /// If the LMC is above 7, or the node's device was [plugged](Self::plug).
    #[track_caller]
    pub fn set_lid(&mut self, port: PortId, lid: Lid, lmc: u8) {
        assert!(lmc <= 7, "an LMC is from 0 to 7, not {lmc}");
        self.expect_own_registers(port);
        let port = self.touch(port).driver.device.chip_mut().port_mut(port.number());
        port.info.set_lid(lid).set_lmc(lmc);
        port.events.raise(PortEvent::LidChanged);
    }

    /// Has the driver change what an end port advertises, such as [`Capabilities::IS_SM`]. The
    /// port tells its subnet manager with trap 144.
    ///
    /// # Errors
    ///
    /// The driver refused.
    #[track_caller]
    pub fn modify_capabilities(
        &mut self,
        port: PortId,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        self.touch(port).driver.modify_capabilities(port.number(), set, clear)
    }
}

/// Copies to the chip of a user's device what its driver says of its ports, for the calls above and
/// for the links to train by.
pub(super) fn copy_registers(device: &mut dyn Device) {
    let Some(raw) = &mut device.chip_mut().raw else { return };
    let has_fresh_tables = std::mem::replace(&mut raw.has_fresh_tables, true);
    for number in device.chip().end_ports() {
        let mut info = device.chip().port(number).info;
        let Some(driver) = device.driver() else { return };
        let Ok(port) = driver.query_port(number) else { continue };
        match driver.management() {
            Some(registers) => info = registers.port_info(number),
            None => {
                info.set_state(port.state()).set_lid(port.lid()).set_lmc(port.lmc());
                info.set_sm_lid(port.sm_lid());
            }
        }
        let tables = (!has_fresh_tables).then(|| {
            let gids = (0..=u8::MAX).map_while(|index| driver.gid(number, index).ok()?).collect();
            (gids, (0..=u16::MAX).map_while(|index| driver.pkey(number, index).ok()?).collect())
        });
        let chip = device.chip_mut();
        chip.port_mut(number).info = info;
        if let (Some(raw), Some(tables)) = (&mut chip.raw, tables) {
            raw.tables.insert(number, tables);
        }
    }
}
