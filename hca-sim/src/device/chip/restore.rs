//! Gives a fresh chip the registers, tables and counters that its original had.

use mad_core::wire::{
    Capabilities, LinearForwardingTable, MulticastForwardingTable, PhysicalState, PortInfo,
    PortState, SwitchInfo,
};

use super::management::{ANY_INPUT, FIRST_MULTICAST_LID, Table};
use super::{Chip, rate};
use crate::topology::state::{self, Bytes, NodeState, SwitchState};

impl Chip {
    /// The state has been checked against the node.
    pub(crate) fn restore(&mut self, state: NodeState) {
        self.node.set_partition_capacity(state.partition_capacity);
        state.switch.into_iter().for_each(|switch| self.restore_switch(switch));
        for port in &state.ports {
            self.restore_port_info(
                port.number,
                PortInfo::from_prefix(&port.port_info.0).unwrap_or_default(),
            );
            self.restore_tables(port);
            for (name, &value) in &port.counters {
                name.parse()
                    .into_iter()
                    .for_each(|it| self.port_mut(port.number).counters.set(it, value));
            }
        }
    }

    fn restore_switch(&mut self, state: SwitchState) {
        let mut info = SwitchInfo::from_prefix(&state.switch_info.0).unwrap_or_default();
        // The SMA takes one SL to VL table at a time.
        info.set_optimized_sl_to_vl(0)
            .set_enhanced_port0(self.switch.is_some_and(|it| it.enhanced_port0()));
        self.switch = Some(info);
        self.linear_forwarding = state.linear_forwarding;
        let len = self.linear_forwarding.len().next_multiple_of(LinearForwardingTable::ENTRIES);
        self.linear_forwarding.resize(len, LinearForwardingTable::NO_ROUTE);
        for (lid, ports) in state.multicast_forwarding {
            let (offset, entries) =
                (lid - FIRST_MULTICAST_LID, MulticastForwardingTable::ENTRIES as u16);
            for port in ports {
                let table = Table::Multicast { index: offset / entries, position: port / 16 };
                let byte = usize::from(offset % entries) * 2 + usize::from(port % 16 < 8);
                self.blocks.entry(table).or_insert([0; 64])[byte] |= 1 << (port % 8);
            }
        }
    }

    /// The topology has the last word on addresses, cables and rates, as it may have been edited.
    fn restore_port_info(&mut self, number: u8, mut info: PortInfo) {
        let is_end_port = self.end_ports().contains(&number);
        let port = self.port_mut(number);
        let fresh = port.info;
        if is_end_port {
            info.set_lid(fresh.lid()).set_lmc(fresh.lmc());
        }
        // No manager runs here until one is started, and nobody has its key.
        info.set_capabilities(info.capabilities().difference(Capabilities::IS_SM));
        info.set_m_key(0).set_m_key_protection(0);
        if info.neighbor_mtu().bytes().and(info.mtu_capability().bytes()).is_none() {
            info.set_neighbor_mtu(fresh.neighbor_mtu()).set_mtu_capability(fresh.mtu_capability());
        }
        let was_up = (PortState::INITIALIZE..=PortState::ACTIVE).contains(&info.state());
        let is_up = fresh.state() != PortState::DOWN;
        if is_up || info.physical_state() != PhysicalState::DISABLED {
            info.set_physical_state(fresh.physical_state());
        }
        if !(was_up && is_up) {
            info.set_state(fresh.state());
        }
        if port.has_link {
            rate::set_active(port.rate, &mut info);
        }
        port.info = info;
    }

    fn restore_tables(&mut self, state: &state::PortState) {
        let port = state.number;
        let pkeys: Vec<u8> = state.pkeys.iter().flat_map(|key| key.0).collect();
        // An empty table must not read as the default one.
        let pkeys = (0..).zip(pkeys.chunks(64).chain(pkeys.is_empty().then_some(&[][..])));
        self.blocks
            .extend(pkeys.map(|(index, data)| (Table::PKeys { port, index }, Bytes::of(data).0)));

        let own = Bytes(self.port(port).guid.get().to_be_bytes());
        let guids: Vec<u8> = [own].iter().chain(&state.guids).flat_map(|guid| guid.0).collect();
        let guids = (0..).zip(guids.chunks(64)).filter(|_| !state.guids.is_empty());
        self.blocks
            .extend(guids.map(|(index, data)| (Table::Guids { port, index }, Bytes::of(data).0)));

        for (input, lanes) in
            (0..=u8::MAX).zip(&state.sl_to_vl).filter(|(_, it)| **it != Bytes::ZERO)
        {
            let input = if state.sl_to_vl.len() == 1 { ANY_INPUT } else { input };
            self.blocks.insert(Table::SlToVl { input, output: port }, Bytes::of(&lanes.0).0);
        }
        let weights = state.vl_arbitration.iter();
        self.blocks
            .extend(weights.map(|(&index, data)| (Table::VlArbitration { port, index }, data.0)));
    }
}
