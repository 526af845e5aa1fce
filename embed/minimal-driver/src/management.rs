//! What the software SMA reads and writes. It has checked every key, port, block and value.

use hca_soft::Phy;
use mad_core::driver::{Block, Management, PortCounter, PortEvent, PortEvents};
use mad_core::wire::{
    Gid, Guid, LinkSpeeds, LinkWidths, Mad, Mtu, NodeDescription, NodeInfo, NodeType, PKey,
    PKeyTable, PhysicalState, PortInfo, PortState, Status,
};

const ONE_LANE: u8 = 1;
const PKEYS: usize = 4;

#[derive(Debug)]
pub(crate) struct Registers<P> {
    pub(crate) phy: P,
    pub(crate) info: PortInfo,
    pub(crate) pkeys: [PKey; PKEYS],
    pub(crate) events: PortEvents,
    pub(crate) guid: Guid,
    counters: [u64; PortCounter::ALL.len()],
}

impl<P: Phy> Registers<P> {
    pub(crate) fn new(phy: P, guid: Guid) -> Self {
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
        let mut pkeys = [PKey::new(0); PKEYS];
        pkeys[0] = PKey::DEFAULT;
        let (events, counters) = (PortEvents::new(), [0; PortCounter::ALL.len()]);
        Self { phy, info, pkeys, events, guid, counters }
    }

    pub(crate) fn count(&mut self, counter: PortCounter, amount: u64) {
        self.counters[counter as usize] = self.counters[counter as usize].saturating_add(amount);
    }

    /// Down and Initialize follow the hardware. Only the SM takes a port further.
    pub(crate) fn follow_link(&mut self) {
        match (self.info.state() != PortState::DOWN, self.phy.is_up()) {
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

impl<P: Phy> Management for Registers<P> {
    fn node_info(&self, _: u8) -> NodeInfo {
        *NodeInfo::default()
            .set_base_version(Mad::BASE_VERSION)
            .set_class_version(Mad::SMP_CLASS_VERSION)
            .set_node_type(NodeType::CHANNEL_ADAPTER)
            .set_port_count(1)
            .set_system_image_guid(self.guid)
            .set_node_guid(self.guid)
            .set_port_guid(self.guid)
            .set_partition_capacity(PKEYS as u16)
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
            self.phy.restart(is_enabled);
            self.go_down(if is_enabled { PhysicalState::POLLING } else { PhysicalState::DISABLED });
        }
    }

    fn raise(&mut self, _: u8, event: PortEvent) {
        self.events.raise(event);
    }

    fn read_block(&self, block: Block, data: &mut [u8]) -> Result<(), Status> {
        match block {
            Block::Guids { .. } => data[..8].copy_from_slice(&self.guid.get().to_be_bytes()),
            Block::PKeys { .. } => {
                data.copy_from_slice(PKeyTable::from_iter(self.pkeys).as_bytes())
            }
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    fn write_block(&mut self, block: Block, data: &[u8]) -> Result<(), Status> {
        match block {
            // The one GUID is the manufacturer's.
            Block::Guids { .. } => {}
            Block::PKeys { .. } => {
                let table = PKeyTable::from_prefix(data).unwrap_or_default();
                self.pkeys.iter_mut().zip(table.entries()).for_each(|(own, new)| *own = new);
            }
            _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
        }
        Ok(())
    }

    fn counter(&self, _: u8, counter: PortCounter) -> u64 {
        self.counters[counter as usize]
    }

    fn clear_counter(&mut self, _: u8, counter: PortCounter) {
        self.counters[counter as usize] = 0;
    }
}
