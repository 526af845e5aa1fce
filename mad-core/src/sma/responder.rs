//! The SMA's answers and its M_Key check.

use core::time::Duration;

use super::traps::Traps;
use super::{blocks, port_info};
use crate::driver::{Incoming, MadOutcome, Management};
use crate::port::Service;
use crate::wire::{AttributeId, Mad, Method, NodeInfo, NodeType, Notice, Status, SwitchInfo};
use crate::{Address, Instant};

/// The logic of an [`Sma`](crate::Sma) with no agent, for firmware and for drivers that answer
/// from [`process_mad`](crate::driver::Driver::process_mad). Keep one for each end port.
#[derive(Debug)]
pub struct SmaResponder {
    port: u8,
    /// When the M_Key's protection lapses, unless the right key is seen first.
    lease_end: Option<Instant>,
    traps: Traps,
}

/// The node and the end port that an SMP has reached.
pub(super) struct Target<'a> {
    pub device: &'a mut dyn Management,
    pub node: NodeInfo,
    pub port: u8,
}

impl Target<'_> {
    pub(super) fn is_switch(&self) -> bool {
        self.node.node_type() == NodeType::SWITCH
    }

    /// The port that a modifier names. On an adapter 0 is the one that the SMP came to.
    pub(super) fn port_numbered(&self, number: u32) -> Result<u8, Status> {
        match u8::try_from(number) {
            Ok(0) => Ok(self.port),
            Ok(number) if number <= self.node.port_count() => Ok(number),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    pub(super) fn switch_info(&self) -> Result<SwitchInfo, Status> {
        self.device.switch_info().ok_or(Status::UNSUPPORTED_ATTRIBUTE)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyCheck {
    Passed,
    /// It may be answered, but must not learn the key.
    HideKey,
    Violation,
}

impl SmaResponder {
    /// The responder of this end port: 0 on a switch.
    pub const fn new(port: u8) -> Self {
        Self { port, lease_end: None, traps: Traps::new() }
    }

    /// Handles an SMP. It passes on what is not the SMA's, and consumes a TrapRepress and an SMP
    /// with the wrong M_Key.
    pub fn respond(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        let request = incoming.mad();
        if Service::wanted_by(request) != Some(Service::Sma) {
            return MadOutcome::Pass;
        }
        let key = self.check_key(now, device, request);
        if key == KeyCheck::Violation {
            self.traps.add(&Notice::bad_m_key(incoming.source().lid(), request));
            return MadOutcome::Consumed;
        }
        if request.method() == Method::TRAP_REPRESS {
            self.traps.repress(request.tid());
            return MadOutcome::Consumed;
        }
        *reply = request.response(Status::OK);
        let mut target = Target { node: device.node_info(self.port), device, port: self.port };
        if let Err(status) = answer(&mut target, incoming, key, reply) {
            reply.set_status(status);
        }
        MadOutcome::Reply
    }

    /// A trap that is due, and the SM's address. Each is repeated until the SM represses it.
    pub fn next_trap(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
    ) -> Option<(Mad, Address)> {
        self.traps.next(now, device, self.port)
    }

    /// When a trap is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.traps.next_deadline()
    }

    fn check_key(&mut self, now: Instant, device: &mut dyn Management, smp: &Mad) -> KeyCheck {
        let mut info = device.port_info(self.port);
        if self.lease_end.take_if(|end| *end <= now).is_some() {
            // The SM that knew the key is gone. Let another read it.
            device.set_port_info(self.port, info.set_m_key_protection(0));
        }
        if info.m_key() == 0 || smp.smp().is_some_and(|smp| smp.m_key() == info.m_key()) {
            self.lease_end = None;
            return KeyCheck::Passed;
        }
        match (smp.method(), info.m_key_protection()) {
            (Method::GET, 0) => return KeyCheck::Passed,
            (Method::GET, 1) => return KeyCheck::HideKey,
            _ => {}
        }
        let violations = info.m_key_violations().saturating_add(1);
        device.set_port_info(self.port, info.set_m_key_violations(violations));
        if let seconds @ 1.. = info.m_key_lease_period() {
            let lease = crate::time::nanos(Duration::from_secs(seconds.into()));
            self.lease_end.get_or_insert(now.plus_nanos(lease));
        }
        KeyCheck::Violation
    }
}

/// Carries out a Set, and for either method writes the attribute as it then is.
fn answer(
    target: &mut Target<'_>,
    incoming: &Incoming,
    key: KeyCheck,
    reply: &mut Mad,
) -> Result<(), Status> {
    let request = incoming.mad();
    if request.class_version() != Mad::SMP_CLASS_VERSION {
        return Err(Status::BAD_VERSION);
    }
    let is_set = request.method() == Method::SET;
    reply.smp_data_mut().fill(0);
    match request.attribute_id() {
        AttributeId::NODE_INFO | AttributeId::NODE_DESCRIPTION if is_set => {
            return Err(Status::UNSUPPORTED_ATTRIBUTE);
        }
        AttributeId::NODE_INFO => {
            reply.set_attribute(target.node.set_local_port(incoming.arrival_port()));
        }
        AttributeId::NODE_DESCRIPTION => {
            reply.set_attribute(&target.device.node_description());
        }
        AttributeId::PORT_INFO => {
            // The top bit only says that the SM knows of extended speeds.
            let port = target.port_numbered(request.modifier() & 0x7fff_ffff)?;
            let wanted = is_set.then(|| request.attribute());
            let result = wanted.map_or(Ok(()), |wanted| port_info::set(target, port, &wanted));
            let mut info = target.device.port_info(port);
            info.set_local_port(incoming.arrival_port());
            info.set_client_reregister(wanted.is_some_and(|wanted| wanted.client_reregister()));
            if key == KeyCheck::HideKey {
                info.set_m_key(0);
            }
            reply.set_attribute(&info);
            return result;
        }
        AttributeId::SWITCH_INFO => {
            let result =
                if is_set { set_switch_info(target, &request.attribute()) } else { Ok(()) };
            reply.set_attribute(&target.switch_info()?);
            return result;
        }
        _ => return blocks::answer(target, request, reply),
    }
    Ok(())
}

fn set_switch_info(target: &mut Target<'_>, wanted: &SwitchInfo) -> Result<(), Status> {
    let mut info = target.switch_info()?;
    if wanted.linear_top().get() >= info.linear_capacity().max(1) {
        return Err(Status::INVALID_FIELD);
    }
    let still_changed = info.port_state_change() && !wanted.port_state_change();
    info.set_linear_top(wanted.linear_top())
        .set_multicast_top(wanted.multicast_top())
        .set_default_port(wanted.default_port())
        .set_default_multicast_primary_port(wanted.default_multicast_primary_port())
        .set_default_multicast_other_port(wanted.default_multicast_other_port())
        .set_life_time(wanted.life_time())
        .set_port_state_change(still_changed);
    target.device.set_switch_info(&info);
    Ok(())
}
