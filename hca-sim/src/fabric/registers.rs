//! A port's registers and tables, reached from outside and with no packet sent.

use mad_core::driver::{Driver, DriverError, InvalidField, PortCounter, PortEvent};
use mad_core::wire::{Capabilities, Gid, Lid, PKey, PortInfo};

use super::Fabric;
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

    /// The rate to which the port's link last trained.
    #[track_caller]
    pub fn link_rate(&self, port: PortId) -> LinkRate {
        self.chip_with(port).port(port.number()).rate
    }

    /// An entry of an end port's P_Key table; `None` past its end.
    #[track_caller]
    pub fn pkey(&self, port: PortId, index: u16) -> Option<PKey> {
        self.chip_with(port).pkey(port.number(), index)
    }

    /// An entry of an end port's GID table; `None` if it is empty or past the end.
    #[track_caller]
    pub fn gid(&self, port: PortId, index: u8) -> Option<Gid> {
        self.chip_with(port).gid(port.number(), index)
    }

    /// Gives one of any port's performance counters a value, from which it counts on.
    #[track_caller]
    pub fn set_counter(&mut self, port: PortId, counter: PortCounter, value: u64) {
        self.chip_with(port);
        self.nodes[port.node()].chip_mut().port_mut(port.number()).counters[counter as usize] =
            value;
    }

    /// Gives an end port a base LID and an LMC, as an earlier subnet manager might have left it.
    /// No switch learns a route to it.
    ///
    /// # Panics
    ///
    /// If the LMC is above 7.
    #[track_caller]
    pub fn set_lid(&mut self, port: PortId, lid: Lid, lmc: u8) {
        assert!(lmc <= 7, "an LMC is from 0 to 7, not {lmc}");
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
