//! What the software SMA reads and writes. It has checked every key, port, block and value.

use mad_core::driver::{Block, Management, PortEvent, PortEvents};
use mad_core::wire::{
    Gid, Guid, LinkSpeeds, LinkWidths, Mad, Mtu, NodeDescription, NodeInfo, NodeType, PKey,
    PhysicalState, PortInfo, PortState, Status,
};

use crate::Link;

const ONE_LANE: u8 = 1;

#[derive(Debug)]
pub(crate) struct Registers<L> {
    pub(crate) link: L,
    pub(crate) info: PortInfo,
    pub(crate) pkey: PKey,
    pub(crate) events: PortEvents,
    guid: Guid,
}

impl<L: Link> Registers<L> {
    pub(crate) fn new(link: L, guid: Guid) -> Self {
        let info = *PortInfo::default()
            .set_state(PortState::DOWN)
            .set_physical_state(PhysicalState::POLLING)
            .set_link_down_default_state(PhysicalState::POLLING)
            .set_gid_prefix(Gid::DEFAULT_PREFIX)
            .set_guid_capacity(1)
            .set_width_supported(LinkWidths::X4)
            .set_width_enabled(LinkWidths::X4)
            .set_width_active(LinkWidths::X4)
            .set_speed_supported(LinkSpeeds::SDR)
            .set_speed_enabled(LinkSpeeds::SDR)
            .set_speed_active(LinkSpeeds::SDR)
            .set_mtu_capability(Mtu::BYTES_256)
            .set_neighbor_mtu(Mtu::BYTES_256)
            .set_vl_capability(ONE_LANE)
            .set_operational_vls(ONE_LANE)
            .set_response_time(16);
        Self { link, info, pkey: PKey::DEFAULT, events: PortEvents::new(), guid }
    }

    /// Down and Initialize follow the hardware. Only the SM takes a port further.
    pub(crate) fn follow_link(&mut self) {
        match (self.info.state() != PortState::DOWN, self.link.is_up()) {
            (false, true) => {
                let info = self.info.set_state(PortState::INITIALIZE);
                info.set_physical_state(PhysicalState::LINK_UP);
            }
            (true, false) => self.go_down(PhysicalState::POLLING),
            _ => {}
        }
    }

    fn go_down(&mut self, physical_state: PhysicalState) {
        self.info.set_state(PortState::DOWN).set_physical_state(physical_state);
        self.events.raise(PortEvent::Down);
    }
}

impl<L: Link> Management for Registers<L> {
    fn node_info(&self, _: u8) -> NodeInfo {
        *NodeInfo::default()
            .set_base_version(Mad::BASE_VERSION)
            .set_class_version(Mad::SMP_CLASS_VERSION)
            .set_node_type(NodeType::CHANNEL_ADAPTER)
            .set_port_count(1)
            .set_node_guid(self.guid)
            .set_port_guid(self.guid)
            .set_partition_capacity(1)
    }

    fn node_description(&self) -> NodeDescription {
        NodeDescription::new("minimal device").unwrap_or_default()
    }

    fn port_info(&self, _: u8) -> PortInfo {
        self.info
    }

    fn set_port_info(&mut self, _: u8, info: &PortInfo) {
        let old = core::mem::replace(&mut self.info, *info);
        let is_taken_down = info.state() == PortState::DOWN && old.state() != PortState::DOWN;
        if is_taken_down || info.physical_state() != old.physical_state() {
            let is_enabled = info.physical_state() != PhysicalState::DISABLED;
            self.link.restart(is_enabled);
            self.go_down(if is_enabled { PhysicalState::POLLING } else { PhysicalState::DISABLED });
        }
    }

    fn raise(&mut self, _: u8, event: PortEvent) {
        self.events.raise(event);
    }

    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status> {
        match block {
            Block::Guids { .. } => data[..8].copy_from_slice(&self.guid.get().to_be_bytes()),
            Block::PKeys { .. } => data[..2].copy_from_slice(&self.pkey.get().to_be_bytes()),
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    fn write_block(&mut self, block: Block, data: &[u8]) -> Result<(), Status> {
        match block {
            // The one GUID is the manufacturer's.
            Block::Guids { .. } => {}
            Block::PKeys { .. } => self.pkey = PKey::new(u16::from_be_bytes([data[0], data[1]])),
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }
}
