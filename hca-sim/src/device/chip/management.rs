//! The registers and tables that the SMA and the PMA read and write.

use mad_core::driver::{Block, InvalidField, Management, PortCounter, PortEvent};
use mad_core::wire::{
    Capabilities, Gid, Guid, GuidInfo, Lid, LinearForwardingTable, MlnxExtPortInfo,
    MulticastForwardingTable, NodeDescription, NodeInfo, Notice, PKey, PKeyTable, PhysicalState,
    PortInfo, PortState, SlToVlTable, Status, SwitchInfo,
};

use super::{Chip, GUID_TABLE_LEN, LinkChange};
use crate::topology::LinkSpeed;

/// No port has this number, so its SL to VL table is for those that have none of their own.
pub(super) const ANY_INPUT: u8 = u8::MAX;
pub(super) const FIRST_MULTICAST_LID: u16 = Lid::LAST_UNICAST.get() + 1;

/// A [`Block`] that is stored as it is written. Only an SMA can make one of those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Table {
    Guids { port: u8, index: u16 },
    PKeys { port: u8, index: u16 },
    SlToVl { input: u8, output: u8 },
    VlArbitration { port: u8, index: u16 },
    Multicast { index: u16, position: u8 },
}

impl Table {
    fn of(block: Block) -> Option<Self> {
        Some(match block {
            Block::Guids { port, index, .. } => Self::Guids { port, index },
            Block::PKeys { port, index, .. } => Self::PKeys { port, index },
            Block::SlToVl { input, output, .. } => Self::SlToVl { input, output },
            Block::VlArbitration { port, index, .. } => Self::VlArbitration { port, index },
            Block::MulticastForwarding { index, position, .. } => {
                Self::Multicast { index, position }
            }
            _ => return None,
        })
    }
}

impl Chip {
    fn written(&self, table: Table) -> Option<&[u8]> {
        let shared = || match table {
            Table::SlToVl { output, .. } => {
                self.blocks.get(&Table::SlToVl { input: ANY_INPUT, output })
            }
            _ => None,
        };
        self.blocks.get(&table).or_else(shared).map(|data| &data[..])
    }

    /// Entries that have never been written are left out, but for the default key.
    pub(super) fn pkeys(&self, port: u8) -> impl Iterator<Item = (u16, PKey)> {
        let [first, last] = [0, u16::MAX].map(|index| Table::PKeys { port, index });
        let written = self.blocks.range(first..=last).flat_map(|(table, data)| {
            let Table::PKeys { index, .. } = *table else { unreachable!("it is in the range") };
            let keys = data.as_chunks().0.iter().map(|&key| PKey::new(u16::from_be_bytes(key)));
            (index * PKeyTable::ENTRIES as u16..=u16::MAX).zip(keys)
        });
        self.written(first).is_none().then_some((0, PKey::DEFAULT)).into_iter().chain(written)
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Option<PKey> {
        let (block, entry) =
            (index / PKeyTable::ENTRIES as u16, usize::from(index) % PKeyTable::ENTRIES);
        match self.written(Table::PKeys { port, index: block }) {
            _ if index >= self.node.partition_capacity().max(1) => None,
            Some(data) => PKeyTable::from_prefix(data)?.entry(entry),
            None => Some(if index == 0 { PKey::DEFAULT } else { PKey::new(0) }),
        }
    }

    /// `None` for an entry that is empty or past the table.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let (block, entry) =
            (u16::from(index) / GuidInfo::ENTRIES as u16, usize::from(index) % GuidInfo::ENTRIES);
        let guid = match index {
            0 => self.port(port).guid,
            _ => GuidInfo::from_prefix(self.written(Table::Guids { port, index: block })?)?
                .entry(entry)?,
        };
        (guid != Guid::new(0)).then(|| Gid::new(self.port(port).info.gid_prefix(), guid))
    }

    /// The entry that holds a GID. The default prefix always works too.
    pub(crate) fn gid_index(&self, port: u8, gid: Gid) -> Option<u8> {
        (0..GUID_TABLE_LEN).find(|&index| {
            self.gid(port, index)
                .is_some_and(|own| own == gid || Gid::new(Gid::DEFAULT_PREFIX, own.guid()) == gid)
        })
    }

    /// Until the table is written, every service level takes lane 0.
    pub(super) fn lane(&self, input: u8, output: u8, service_level: u8) -> u8 {
        let table =
            self.written(Table::SlToVl { input, output }).and_then(SlToVlTable::from_prefix);
        table.and_then(|table| table.entry(service_level.into())).unwrap_or(0)
    }

    pub(super) fn forwards_multicast(&self, lid: Lid, port: u8) -> bool {
        let offset = usize::from(lid.get() - FIRST_MULTICAST_LID);
        let index = (offset / MulticastForwardingTable::ENTRIES) as u16;
        let table = self
            .written(Table::Multicast { index, position: port / 16 })
            .and_then(MulticastForwardingTable::from_prefix);
        let mask = table.and_then(|table| table.entry(offset % MulticastForwardingTable::ENTRIES));
        mask.is_some_and(|mask| mask >> (port % 16) & 1 != 0)
    }

    /// Changes what an end port advertises, and tells the SM.
    pub(crate) fn modify_capabilities(&mut self, port: u8, set: Capabilities, clear: Capabilities) {
        let info = &mut self.port_mut(port).info;
        let (old, new) = (info.capabilities(), info.capabilities().union(set).difference(clear));
        let notice = Notice::capabilities_changed(info.set_capabilities(new).lid(), new);
        if new != old {
            self.queue_notice(port, &notice);
        }
    }
}

impl Management for Chip {
    fn node_info(&self, port: u8) -> NodeInfo {
        *self.node.clone().set_port_guid(self.port(port).guid)
    }

    fn node_description(&self) -> NodeDescription {
        self.description
    }

    fn port_info(&self, port: u8) -> PortInfo {
        self.port(port).info
    }

    fn set_port_info(&mut self, number: u8, info: &PortInfo) {
        let port = self.port_mut(number);
        let old = std::mem::replace(&mut port.info, *info);
        let went_down = info.state() == PortState::DOWN && old.state() != PortState::DOWN;
        if !went_down && info.physical_state() == old.physical_state() {
            return;
        }
        if number == 0 {
            // Port 0 has no link to retrain or to disable.
            port.info.set_state(old.state()).set_physical_state(PhysicalState::LINK_UP);
        } else {
            port.info.set_state(PortState::DOWN);
            self.link_changes.push((number, LinkChange::Retrain));
        }
    }

    fn raise(&mut self, port: u8, event: PortEvent) {
        let port = self.port_mut(port);
        port.events.raise(event);
        if event == PortEvent::ClientReregister {
            port.reregistrations = port.reregistrations.wrapping_add(1);
        }
    }

    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status> {
        let mut start_with = |bytes: &[u8]| data[..bytes.len()].copy_from_slice(bytes);
        match (block, Table::of(block).and_then(|table| self.written(table))) {
            (_, Some(written)) => start_with(written),
            (Block::LinearForwarding { index, .. }, _) => {
                let written =
                    self.linear_forwarding.chunks(LinearForwardingTable::LEN).nth(index.into());
                start_with(
                    written
                        .unwrap_or(&[LinearForwardingTable::NO_ROUTE; LinearForwardingTable::LEN]),
                );
            }
            (Block::PKeys { index: 0, .. }, _) => start_with(&PKey::DEFAULT.get().to_be_bytes()),
            (Block::Guids { port, index: 0, .. }, _) => {
                start_with(&self.port(port).guid.get().to_be_bytes());
            }
            (Block::MlnxExtPortInfo { port, .. }, _) => {
                let port = self.port(port);
                let [best, active] = [port.supported, port.rate]
                    .map(|rate| u8::from(rate.speed() == LinkSpeed::Fdr10));
                let mut info = MlnxExtPortInfo::default();
                info.set_speed_supported(best | active)
                    .set_speed_enabled((best | active) & u8::from(port.enables_fdr10))
                    .set_speed_active(active);
                start_with(info.as_bytes());
            }
            _ => {}
        }
        Ok(())
    }

    fn write_block(&mut self, block: Block, data: &[u8]) -> Result<(), Status> {
        match block {
            Block::LinearForwarding { index, .. } => {
                let end = (usize::from(index) + 1) * LinearForwardingTable::LEN;
                let table = &mut self.linear_forwarding;
                table.resize(table.len().max(end), LinearForwardingTable::NO_ROUTE);
                table[end - LinearForwardingTable::LEN..end].copy_from_slice(data);
            }
            Block::MlnxExtPortInfo { port, .. } => {
                let info = MlnxExtPortInfo::from_prefix(data).unwrap_or_default();
                if info.state_change_enable() & 1 != 0 {
                    self.port_mut(port).enables_fdr10 = info.speed_enabled() & 1 != 0;
                }
            }
            _ => {
                let data = data.try_into().map_err(|_| Status::INVALID_FIELD)?;
                self.blocks.extend(Table::of(block).map(|table| (table, data)));
            }
        }
        Ok(())
    }

    fn switch_info(&self) -> Option<SwitchInfo> {
        self.switch
    }

    fn set_switch_info(&mut self, info: &SwitchInfo) {
        self.switch = Some(*info);
    }

    fn take_notice(&mut self, port: u8) -> Option<Notice> {
        let position = self.notices.iter().position(|(at, _)| *at == port)?;
        Some(self.notices.remove(position).1)
    }

    /// Only the latest of each kind is kept.
    fn queue_notice(&mut self, port: u8, notice: &Notice) {
        self.notices.retain(|(at, old)| (*at, old.trap_number()) != (port, notice.trap_number()));
        self.notices.push((port, *notice));
    }

    fn set_refused(&mut self, port: u8, field: InvalidField) {
        self.port_mut(port).refused_field = Some(field);
    }

    fn counter(&self, port: u8, counter: PortCounter) -> u64 {
        self.port(port).counters.get(counter.into())
    }

    fn clear_counter(&mut self, port: u8, counter: PortCounter) {
        self.port_mut(port).counters.set(counter.into(), 0);
    }
}
