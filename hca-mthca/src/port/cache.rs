//! The driver's copy of what the subnet manager has set on a port, so that no send needs a command.

use core::mem::replace;
use mad_core::Route;

use mad_core::driver::{DriverError, PortEvent, PortEvents};
use mad_core::wire::{AttributeId, Gid, Guid, Lid, LinkSpeeds, LinkWidths, PKey, PortInfo, Rate};

use crate::Result;
use crate::hw::address::{LocalRoute, StaticRates};
use crate::hw::query::Limits;
use crate::hw::{MAX_GUIDS, MAX_PKEYS};

/// The attribute of an SMP.
pub(super) type SmpData = [u8; 64];

/// What the driver needs of PortInfo.
#[derive(Clone, Copy, Default)]
pub(super) struct Addresses {
    rate: Rate,
    lid_and_lmc: (Lid, u8),
    pub sm_lid_and_level: (Lid, u8),
    gid_prefix: u64,
}

impl From<&PortInfo> for Addresses {
    fn from(info: &PortInfo) -> Self {
        let is_ddr = info.speed_active() == LinkSpeeds::DDR;
        Self {
            rate: match (info.width_active() == LinkWidths::X1, is_ddr) {
                (true, false) => Rate::GBPS_2_5,
                (true, true) => Rate::GBPS_5,
                (false, false) => Rate::GBPS_10,
                (false, true) => Rate::GBPS_20,
            },
            lid_and_lmc: (info.lid(), info.lmc()),
            sm_lid_and_level: (info.sm_lid(), info.sm_service_level()),
            gid_prefix: info.gid_prefix(),
        }
    }
}

pub(crate) struct PortCache {
    pub events: PortEvents,
    pub(super) addresses: Addresses,
    /// Both tables are in wire order.
    pkeys: [[u8; 2]; MAX_PKEYS],
    guids: [[u8; 8]; MAX_GUIDS],
    pkey_count: u8,
    guid_count: u8,
    static_rates: StaticRates,
}

impl PortCache {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            events: PortEvents::new(),
            addresses: Addresses::default(),
            pkeys: [[0; 2]; MAX_PKEYS],
            guids: [[0; 8]; MAX_GUIDS],
            pkey_count: limits.pkeys,
            guid_count: limits.guids,
            static_rates: limits.static_rates,
        }
    }

    /// Keeps a block of the P_Key table or the GUID table, and says whether it is new.
    pub(super) fn store(&mut self, attribute: AttributeId, block: u32, data: &SmpData) -> bool {
        let table = match attribute {
            AttributeId::PKEY_TABLE => self.pkeys.as_flattened_mut(),
            _ => self.guids.as_flattened_mut(),
        };
        let stored = table.chunks_exact_mut(data.len()).nth(block as usize).unwrap_or_default();
        let bytes = stored.iter_mut().zip(data);
        bytes.fold(false, |has_changed, (old, new)| has_changed | (replace(old, *new) != *new))
    }

    /// Follows a Set that has succeeded, for which the card has no event. `now` is the reply's data.
    pub(super) fn snoop(&mut self, attribute: AttributeId, modifier: u32, now: &SmpData) {
        match attribute {
            AttributeId::PORT_INFO => {
                let now = Addresses::from(&PortInfo::from_prefix(now).unwrap_or_default());
                let before = replace(&mut self.addresses, now);
                for (has_changed, event) in [
                    (now.lid_and_lmc != before.lid_and_lmc, PortEvent::LidChanged),
                    (now.gid_prefix != before.gid_prefix, PortEvent::GidChanged),
                    (now.sm_lid_and_level != before.sm_lid_and_level, PortEvent::SmChanged),
                ] {
                    if has_changed {
                        self.events.raise(event);
                    }
                }
            }
            AttributeId::PKEY_TABLE => {
                self.store(attribute, modifier & 0xffff, now);
                self.events.raise(PortEvent::PKeyChanged);
            }
            AttributeId::GUID_INFO if self.store(attribute, modifier, now) => {
                self.events.raise(PortEvent::GidChanged);
            }
            _ => {}
        }
    }

    /// Zeros for an empty entry, and `None` past the end.
    pub(crate) fn gid(&self, index: u8) -> Option<Gid> {
        let guid = self.guids.get(usize::from(index)).filter(|_| index < self.guid_count)?;
        Some(match u64::from_be_bytes(*guid) {
            0 => Gid::default(),
            guid => Gid::new(self.addresses.gid_prefix, Guid::new(guid)),
        })
    }

    pub(crate) fn pkey(&self, index: u16) -> Option<PKey> {
        let pkey = self.pkeys.get(usize::from(index)).filter(|_| index < self.pkey_count.into())?;
        Some(PKey::new(u16::from_be_bytes(*pkey)))
    }

    pub(crate) fn local_route<'r>(&self, route: &'r Route) -> Result<LocalRoute<'r>> {
        let gid_index = route.global().map_or(Some(0), |global| {
            let local = Some(global.local()).filter(|&gid| gid != Gid::default())?;
            (0..self.guid_count).find(|&index| self.gid(index) == Some(local))
        });
        let gid_index = gid_index
            .ok_or(DriverError::Invalid("the route's local GID is not one of the port's"))?;
        let rate = self.static_rates.code(route.static_rate(), self.addresses.rate);
        Ok(LocalRoute { route, gid_index, rate })
    }
}
