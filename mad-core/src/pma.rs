//! The performance management agent, for a device whose firmware has none.

use core::ops::RangeInclusive;

use crate::driver::{Incoming, MadOutcome, Management, PortCounter};
use crate::port::Service;
use crate::wire::{
    AttributeId, ClassPortInfo, Mad, Method, NodeType, PortCounters, PortCountersExtended, Status,
};
use crate::{AgentId, Error, Port, Storage};

const CLASS_VERSION: u8 = 1;
/// AllPortSelect, PortCountersExtended and PortXmitWait.
const CAPABILITIES: u16 = 1 << 8 | 1 << 9 | 1 << 12;
/// About a second.
const RESPONSE_TIME: u8 = 18;

/// The counters of each attribute, in the order of their bits in CounterSelect.
const BASIC: [PortCounter; 17] = [
    PortCounter::SymbolErrors,
    PortCounter::LinkErrorRecoveries,
    PortCounter::LinkDowned,
    PortCounter::ReceiveErrors,
    PortCounter::ReceiveRemotePhysicalErrors,
    PortCounter::ReceiveSwitchRelayErrors,
    PortCounter::TransmitDiscards,
    PortCounter::TransmitConstraintErrors,
    PortCounter::ReceiveConstraintErrors,
    PortCounter::LocalLinkIntegrityErrors,
    PortCounter::ExcessiveBufferOverruns,
    PortCounter::Vl15Dropped,
    PortCounter::TransmitData,
    PortCounter::ReceiveData,
    PortCounter::TransmitPackets,
    PortCounter::ReceivePackets,
    PortCounter::TransmitWait,
];
const EXTENDED: [PortCounter; 8] = [
    PortCounter::TransmitData,
    PortCounter::ReceiveData,
    PortCounter::TransmitPackets,
    PortCounter::ReceivePackets,
    PortCounter::UnicastTransmitPackets,
    PortCounter::UnicastReceivePackets,
    PortCounter::MulticastTransmitPackets,
    PortCounter::MulticastReceivePackets,
];

/// A software PMA on one port. A [`Stack`](crate::Stack) runs one for each port of a driver that
/// has [`Management`].
///
/// It answers ClassPortInfo, PortCounters and PortCountersExtended, for one port or for all. The
/// two attributes show the same counters, so clearing one in either clears it in both. An
/// adapter's ports can be in different subnets, so there a Set clears only the port at which it
/// arrived, and one that selects another is refused.
#[derive(Debug)]
pub struct Pma {
    agent: AgentId,
}

impl Pma {
    /// Becomes the port's PMA. It takes one agent, and up to an eighth of the receives.
    ///
    /// # Errors
    ///
    /// [`Error::Registration`]: the port has a PMA, or is full.
    pub fn attach<S: Storage>(port: &mut Port<S>) -> Result<Self, Error> {
        Ok(Self { agent: port.register_service(Service::Pma)? })
    }

    /// Its agent. Unregister that to detach it.
    pub const fn agent(&self) -> AgentId {
        self.agent
    }

    /// Answers the requests that wait, and says how many. Call it after each [`Port::poll`].
    pub fn poll<S: Storage>(&mut self, port: &mut Port<S>, device: &mut dyn Management) -> usize {
        let number = port.number();
        port.serve(self.agent, &mut |request, reply| Self::respond(device, number, request, reply))
    }

    /// Answers a MAD that came to the end port `port`, with no agent: for firmware, and for
    /// drivers that answer from [`process_mad`](crate::driver::Driver::process_mad). It passes on
    /// what is not the PMA's.
    pub fn respond(
        device: &mut dyn Management,
        port: u8,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        let request = incoming.mad();
        if Service::wanted_by(request) != Some(Service::Pma) {
            return MadOutcome::Pass;
        }
        *reply = request.response(Status::OK);
        if let Err(status) = answer(device, port, request, reply) {
            reply.set_status(status);
        }
        MadOutcome::Reply
    }
}

fn answer(
    device: &mut dyn Management,
    port: u8,
    request: &Mad,
    reply: &mut Mad,
) -> Result<(), Status> {
    if request.class_version() != CLASS_VERSION {
        return Err(Status::BAD_VERSION);
    }
    let is_set = request.method() == Method::SET;
    match request.attribute_id() {
        AttributeId::CLASS_PORT_INFO if !is_set => {
            let mut info = ClassPortInfo::default();
            info.set_base_version(Mad::BASE_VERSION)
                .set_class_version(CLASS_VERSION)
                .set_capabilities(CAPABILITIES)
                .set_response_time(RESPONSE_TIME);
            reply.set_attribute(&info);
        }
        AttributeId::PORT_COUNTERS => {
            let mut counters: PortCounters = request.attribute();
            let mut ports = Selection::new(device, port, counters.port_select())?;
            if is_set {
                let upper = u32::from(counters.counter_select2()) << 16;
                ports.clear(&BASIC, upper | u32::from(counters.counter_select()))?;
            }
            ports.read_basic(&mut counters);
            reply.set_attribute(&counters);
        }
        AttributeId::PORT_COUNTERS_EXTENDED => {
            let mut counters: PortCountersExtended = request.attribute();
            let mut ports = Selection::new(device, port, counters.port_select())?;
            if is_set {
                ports.clear(&EXTENDED, counters.counter_select().into())?;
            }
            ports.read_extended(&mut counters);
            reply.set_attribute(&counters);
        }
        _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
    }
    Ok(())
}

/// The ports that a request is about.
struct Selection<'a> {
    device: &'a mut dyn Management,
    ports: RangeInclusive<u8>,
    /// On an adapter, the port at which the request arrived.
    own: Option<u8>,
}

impl<'a> Selection<'a> {
    fn new(device: &'a mut dyn Management, own: u8, port_select: u8) -> Result<Self, Status> {
        let node = device.node_info(own);
        let is_adapter = node.node_type() != NodeType::SWITCH;
        let ports = match port_select {
            PortCounters::ALL_PORTS => 1..=node.port_count(),
            0 if is_adapter => own..=own,
            port if port <= node.port_count() => port..=port,
            _ => return Err(Status::INVALID_FIELD),
        };
        Ok(Self { device, ports, own: is_adapter.then_some(own) })
    }

    fn clear(&mut self, counters: &[PortCounter], select: u32) -> Result<(), Status> {
        let ports = match self.own {
            None => self.ports.clone(),
            Some(own) if self.ports.contains(&own) => own..=own,
            Some(_) => return Err(Status::INVALID_FIELD),
        };
        for (bit, &counter) in (0..u32::BITS).zip(counters) {
            if select.wrapping_shr(bit) & 1 != 0 {
                ports.clone().for_each(|port| self.device.clear_counter(port, counter));
            }
        }
        Ok(())
    }

    /// The sum over the ports, stopped at all ones of a field this wide.
    fn read(&self, counter: PortCounter, bits: u32) -> u64 {
        let values = self.ports.clone().map(|port| self.device.counter(port, counter));
        values.fold(0, u64::saturating_add).min(u64::MAX.wrapping_shr(u64::BITS.wrapping_sub(bits)))
    }

    fn read_basic(&self, counters: &mut PortCounters) {
        use PortCounter as C;
        counters
            .set_symbol_errors(self.read(C::SymbolErrors, 16) as u16)
            .set_link_error_recoveries(self.read(C::LinkErrorRecoveries, 8) as u8)
            .set_link_downed(self.read(C::LinkDowned, 8) as u8)
            .set_receive_errors(self.read(C::ReceiveErrors, 16) as u16)
            .set_receive_remote_physical_errors(self.read(C::ReceiveRemotePhysicalErrors, 16) as u16)
            .set_receive_switch_relay_errors(self.read(C::ReceiveSwitchRelayErrors, 16) as u16)
            .set_transmit_discards(self.read(C::TransmitDiscards, 16) as u16)
            .set_transmit_constraint_errors(self.read(C::TransmitConstraintErrors, 8) as u8)
            .set_receive_constraint_errors(self.read(C::ReceiveConstraintErrors, 8) as u8)
            .set_local_link_integrity_errors(self.read(C::LocalLinkIntegrityErrors, 4) as u8)
            .set_excessive_buffer_overruns(self.read(C::ExcessiveBufferOverruns, 4) as u8)
            .set_vl15_dropped(self.read(C::Vl15Dropped, 16) as u16)
            .set_transmit_data(self.read(C::TransmitData, 32) as u32)
            .set_receive_data(self.read(C::ReceiveData, 32) as u32)
            .set_transmit_packets(self.read(C::TransmitPackets, 32) as u32)
            .set_receive_packets(self.read(C::ReceivePackets, 32) as u32)
            .set_transmit_wait(self.read(C::TransmitWait, 32) as u32);
    }

    fn read_extended(&self, counters: &mut PortCountersExtended) {
        use PortCounter as C;
        counters
            .set_transmit_data(self.read(C::TransmitData, 64))
            .set_receive_data(self.read(C::ReceiveData, 64))
            .set_transmit_packets(self.read(C::TransmitPackets, 64))
            .set_receive_packets(self.read(C::ReceivePackets, 64))
            .set_unicast_transmit_packets(self.read(C::UnicastTransmitPackets, 64))
            .set_unicast_receive_packets(self.read(C::UnicastReceivePackets, 64))
            .set_multicast_transmit_packets(self.read(C::MulticastTransmitPackets, 64))
            .set_multicast_receive_packets(self.read(C::MulticastReceivePackets, 64));
    }
}
