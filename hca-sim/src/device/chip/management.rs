//! The registers and tables that the SMA and the PMA read and write.

use mad_core::driver::{Block, InvalidField, Management, PortCounter, PortEvent};
use mad_core::wire::{
    Capabilities, Gid, Guid, GuidInfo, Lid, LinearForwardingTable, MlnxExtPortInfo,
    MulticastForwardingTable, NodeDescription, NodeInfo, Notice, PKey, PKeyTable, PhysicalState,
    PortInfo, PortState, SlToVlTable, Status, SwitchInfo,
};

use super::{Chip, GUID_TABLE_LEN, LinkChange, PKEY_TABLE_LEN};
use crate::topology::LinkSpeed;

const FIRST_MULTICAST_LID: u16 = Lid::LAST_UNICAST.get() + 1;

impl Chip {
    /// The written block that `wanted` accepts. A node has few, so a scan is quick.
    fn written(&self, wanted: impl Fn(&Block) -> bool) -> Option<&[u8]> {
        self.blocks.iter().find(|(block, _)| wanted(block)).map(|(_, data)| &data[..])
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Option<PKey> {
        let (block, entry) =
            (index / PKeyTable::ENTRIES as u16, usize::from(index) % PKeyTable::ENTRIES);
        let is_it = |b: &Block| matches!(*b, Block::PKeys { port: p, index: i, .. } if (p, i) == (port, block));
        match self.written(is_it) {
            Some(data) => PKeyTable::from_prefix(data)?.entry(entry),
            None if index == 0 => Some(PKey::DEFAULT),
            None => (index < PKEY_TABLE_LEN).then_some(PKey::new(0)),
        }
    }

    /// The first entry of the port's table that admits a packet with this key.
    pub(crate) fn pkey_index(&self, port: u8, key: PKey) -> Option<u16> {
        (0..PKEY_TABLE_LEN).find(|&index| self.pkey(port, index).is_some_and(|own| own.admits(key)))
    }

    /// `None` for an entry that is empty or past the table.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let (block, entry) =
            (u16::from(index) / GuidInfo::ENTRIES as u16, usize::from(index) % GuidInfo::ENTRIES);
        let is_it = |b: &Block| matches!(*b, Block::Guids { port: p, index: i, .. } if (p, i) == (port, block));
        let guid = match index {
            0 => self.port(port).guid,
            _ => GuidInfo::from_prefix(self.written(is_it)?)?.entry(entry)?,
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
        let is_it = |b: &Block| matches!(*b, Block::SlToVl { input: i, output: o, .. } if (i, o) == (input, output));
        let table = self.written(is_it).and_then(SlToVlTable::from_prefix);
        table.and_then(|table| table.entry(service_level.into())).unwrap_or(0)
    }

    pub(super) fn forwards_multicast(&self, lid: Lid, port: u8) -> bool {
        let offset = usize::from(lid.get() - FIRST_MULTICAST_LID);
        let wanted = ((offset / MulticastForwardingTable::ENTRIES) as u16, port / 16);
        let is_it = |b: &Block| matches!(*b, Block::MulticastForwarding { index, position, .. } if (index, position) == wanted);
        let table = self.written(is_it).and_then(MulticastForwardingTable::from_prefix);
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
        self.port_mut(port).events.raise(event);
    }

    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status> {
        let mut start_with = |bytes: &[u8]| data[..bytes.len()].copy_from_slice(bytes);
        match (block, self.blocks.get(&block)) {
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
                let [best, active] = [port.best_rate, port.rate]
                    .map(|rate| u8::from(rate.speed() == LinkSpeed::Fdr10));
                let mut info = MlnxExtPortInfo::default();
                info.set_speed_supported(best).set_speed_enabled(best).set_speed_active(active);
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
            // The cable decides whether a link is FDR10.
            Block::MlnxExtPortInfo { .. } => {}
            _ => {
                self.blocks.insert(block, data.try_into().map_err(|_| Status::INVALID_FIELD)?);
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
        self.port(port).counters[counter as usize]
    }

    fn clear_counter(&mut self, port: u8, counter: PortCounter) {
        self.port_mut(port).counters[counter as usize] = 0;
    }
}
