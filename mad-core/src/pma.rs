//! The performance management agent, for a device whose firmware has none.

use crate::driver::{Incoming, MadOutcome, Management, PortCounter};
use crate::service::Service;
use crate::wire::field::FieldRef;
use crate::wire::{
    Attribute, AttributeId, ClassPortInfo, Mad, Method, NodeType, PortCounters, Status,
    counter_fields as basic, extended_counter_fields as extended,
};
use crate::{AgentId, Error, Port, Registration, Storage};

const CLASS_VERSION: u8 = 1;
/// AllPortSelect, PortCountersExtended and PortXmitWait.
const CAPABILITIES: u16 = 1 << 8 | 1 << 9 | 1 << 12;
/// About a second.
const RESPONSE_TIME: u8 = 18;

/// The counters of each attribute, in the order of their bits in CounterSelect.
const BASIC: &[(PortCounter, FieldRef)] = &[
    (PortCounter::SymbolErrors, basic::symbol_errors),
    (PortCounter::LinkErrorRecoveries, basic::link_error_recoveries),
    (PortCounter::LinkDowned, basic::link_downed),
    (PortCounter::ReceiveErrors, basic::receive_errors),
    (PortCounter::ReceiveRemotePhysicalErrors, basic::receive_remote_physical_errors),
    (PortCounter::ReceiveSwitchRelayErrors, basic::receive_switch_relay_errors),
    (PortCounter::TransmitDiscards, basic::transmit_discards),
    (PortCounter::TransmitConstraintErrors, basic::transmit_constraint_errors),
    (PortCounter::ReceiveConstraintErrors, basic::receive_constraint_errors),
    (PortCounter::LocalLinkIntegrityErrors, basic::local_link_integrity_errors),
    (PortCounter::ExcessiveBufferOverruns, basic::excessive_buffer_overruns),
    (PortCounter::Vl15Dropped, basic::vl15_dropped),
    (PortCounter::TransmitData, basic::transmit_data),
    (PortCounter::ReceiveData, basic::receive_data),
    (PortCounter::TransmitPackets, basic::transmit_packets),
    (PortCounter::ReceivePackets, basic::receive_packets),
    (PortCounter::TransmitWait, basic::transmit_wait),
];
const EXTENDED: &[(PortCounter, FieldRef)] = &[
    (PortCounter::TransmitData, extended::transmit_data),
    (PortCounter::ReceiveData, extended::receive_data),
    (PortCounter::TransmitPackets, extended::transmit_packets),
    (PortCounter::ReceivePackets, extended::receive_packets),
    (PortCounter::UnicastTransmitPackets, extended::unicast_transmit_packets),
    (PortCounter::UnicastReceivePackets, extended::unicast_receive_packets),
    (PortCounter::MulticastTransmitPackets, extended::multicast_transmit_packets),
    (PortCounter::MulticastReceivePackets, extended::multicast_receive_packets),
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
        Ok(Self { agent: port.add_agent(&Registration::PMA)? })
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
        reply.set_response_to(request);
        if let Err(status) = answer(device, port, request.method() == Method::SET, reply) {
            reply.set_status(status);
        }
        MadOutcome::Reply
    }
}

/// Turns a copy of the request into its answer.
fn answer(device: &mut dyn Management, own: u8, is_set: bool, mad: &mut Mad) -> Result<(), Status> {
    if mad.class_version() != CLASS_VERSION {
        return Err(Status::BAD_VERSION);
    }
    let counters = match mad.attribute_id() {
        AttributeId::CLASS_PORT_INFO if !is_set => {
            let mut info = ClassPortInfo::default();
            info.set_base_version(Mad::BASE_VERSION)
                .set_class_version(CLASS_VERSION)
                .set_capabilities(CAPABILITIES)
                .set_response_time(RESPONSE_TIME);
            mad.set_attribute(&info);
            return Ok(());
        }
        AttributeId::PORT_COUNTERS => BASIC,
        AttributeId::PORT_COUNTERS_EXTENDED => EXTENDED,
        _ => return Err(Status::UNSUPPORTED_ATTRIBUTE),
    };
    // Both attributes start alike. The extended one has too few counters to reach CounterSelect2.
    let header: PortCounters = mad.attribute();
    let select = u32::from(header.counter_select2()) << 16 | u32::from(header.counter_select());
    let node = device.node_info(own);
    let is_switch = node.node_type() == NodeType::SWITCH;
    let (first, last) = match header.port_select() {
        PortCounters::ALL_PORTS => (1, node.port_count()),
        0 if !is_switch => (own, own),
        port if port == own || port <= node.port_count() && (is_switch || !is_set) => (port, port),
        _ => return Err(Status::INVALID_FIELD),
    };

    let data = mad.as_bytes_mut().get_mut(PortCounters::OFFSET..).unwrap_or_default();
    let mut to_clear = if is_set { select } else { 0 };
    for (counter, field) in counters {
        let mut sum = 0u64;
        for port in (u32::from(first)..u32::from(last).wrapping_add(1)).map(|port| port as u8) {
            if to_clear & 1 != 0 && (is_switch || port == own) {
                device.clear_counter(port, *counter);
            }
            sum = sum.saturating_add(device.counter(port, *counter));
        }
        // A counter stops at all ones.
        field.write(data, sum);
        if field.read(data) != sum {
            field.write(data, u64::MAX);
        }
        to_clear >>= 1;
    }
    Ok(())
}
