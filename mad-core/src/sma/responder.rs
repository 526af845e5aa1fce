//! The SMA's answers.

use super::m_key::{self, KeyCheck};
use super::traps::{MAX_OPEN, Traps};
use super::{blocks, port_info};
use crate::driver::{Incoming, InvalidField, MadOutcome, Management};
use crate::port::Service;
use crate::time::earliest;
use crate::wire::{
    AttributeId, Mad, Method, NodeInfo, NodeType, Notice, Status, SwitchInfo, TrapNumber,
};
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
    /// Whether to carry out a Set. One that names another end port is answered as a Get.
    pub is_set: bool,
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

    /// The port that a PortInfo or a MlnxExtPortInfo is about.
    pub(super) fn named_port(&self, smp: &Mad) -> Result<u8, Status> {
        match smp.attribute_id() {
            // The top bit only says that the SM knows of extended speeds.
            AttributeId::PORT_INFO => self.port_numbered(smp.modifier() & 0x7fff_ffff),
            AttributeId::MLNX_EXT_PORT_INFO => self.port_numbered(smp.modifier()),
            _ => Ok(self.port),
        }
    }

    pub(super) fn switch_info(&self) -> Result<SwitchInfo, Status> {
        self.device.switch_info().ok_or(Status::UNSUPPORTED_ATTRIBUTE)
    }

    fn refuse(&mut self, port: u8, field: InvalidField) -> Status {
        self.device.set_refused(port, field);
        Status::INVALID_FIELD
    }
}

impl SmaResponder {
    /// The responder of this end port: 0 on a switch.
    pub const fn new(port: u8) -> Self {
        Self { port, lease_end: None, traps: Traps::new() }
    }

    /// Handles an SMP. It passes on what is not the SMA's, and consumes a TrapRepress and an SMP
    /// with the wrong M_Key.
    ///
    /// An adapter's ports can be in different subnets. So an SMP that names another of them needs
    /// the keys of both, and a Set changes only the port at which it arrived.
    pub fn respond(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        self.handle(Some(now), device, incoming, reply)
    }

    /// [`respond`](Self::respond) for the device's own driver, which needs no M_Key and leaves
    /// the lease as it is.
    pub fn respond_without_key(
        &mut self,
        device: &mut dyn Management,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        self.handle(None, device, incoming, reply)
    }

    /// Ends the M_Key's lease if it is over. Then gives a trap that is due, and the SM's address.
    /// Each trap is repeated until the SM represses it.
    pub fn next_trap(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
    ) -> Option<(Mad, Address)> {
        self.expire_lease(now, device);
        for _ in 0..MAX_OPEN {
            let Some(notice) = &device.take_notice(self.port) else { break };
            self.report(now, device, notice);
        }
        self.traps.next(now, device, self.port)
    }

    /// When [`next_trap`](Self::next_trap) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest(self.traps.next_deadline(), self.lease_end)
    }

    /// Keys are checked only if there is a time to check them at.
    fn handle(
        &mut self,
        check_keys_at: Option<Instant>,
        device: &mut dyn Management,
        incoming: &Incoming,
        reply: &mut Mad,
    ) -> MadOutcome {
        let request = incoming.mad();
        if Service::wanted_by(request) != Some(Service::Sma) {
            return MadOutcome::Pass;
        }
        let (port, is_set) = (self.port, request.method() == Method::SET);
        let mut target = Target { node: device.node_info(port), device, port, is_set };
        let other_port =
            target.named_port(request).ok().filter(|&named| named != port && !target.is_switch());
        target.is_set &= other_port.is_none();
        let key = check_keys_at.map_or(KeyCheck::Valid, |now| {
            self.check_keys(now, target.device, incoming, other_port)
        });
        if key == KeyCheck::Violation {
            return MadOutcome::Consumed;
        }
        if request.method() == Method::TRAP_REPRESS {
            self.traps.repress(request.tid());
            return MadOutcome::Consumed;
        }
        *reply = request.response(Status::OK);
        if let Err(status) = answer(&mut target, incoming, key, reply) {
            reply.set_status(status);
        }
        MadOutcome::Reply
    }

    /// A violation of either port's key, or else the result for the port that the SMP is about.
    fn check_keys(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        incoming: &Incoming,
        other_port: Option<u8>,
    ) -> KeyCheck {
        self.expire_lease(now, device);
        let own = m_key::check(device, self.port, incoming.mad());
        let other = other_port.map(|port| (port, m_key::check(device, port, incoming.mad())));
        let notice = || Notice::bad_m_key(incoming.source().lid(), incoming.mad());
        if let Some((port, KeyCheck::Violation)) = other {
            device.queue_notice(port, &notice());
        }
        match own {
            KeyCheck::Valid => self.lease_end = None,
            KeyCheck::Violation => {
                self.report(now, device, &notice());
                return own;
            }
            _ => {}
        }
        other.map_or(own, |(_, check)| check)
    }

    /// Opens a trap. A violation of the M_Key also starts the lease.
    fn report(&mut self, now: Instant, device: &dyn Management, notice: &Notice) {
        self.traps.add(notice);
        if notice.is_generic()
            && notice.trap_number() == TrapNumber::BAD_M_KEY
            && let seconds @ 1.. = device.port_info(self.port).m_key_lease_period()
        {
            self.lease_end
                .get_or_insert(now.plus_nanos(u64::from(seconds).wrapping_mul(1_000_000_000)));
        }
    }

    fn expire_lease(&mut self, now: Instant, device: &mut dyn Management) {
        if self.lease_end.take_if(|end| *end <= now).is_some() {
            // The SM that knew the key is gone. Let another read it.
            let mut info = device.port_info(self.port);
            device.set_port_info(self.port, info.set_m_key_protection(0));
        }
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
    reply.smp_data_mut().fill(0);
    let mut result = Ok(());
    match request.attribute_id() {
        AttributeId::NODE_INFO | AttributeId::NODE_DESCRIPTION if target.is_set => {
            return Err(Status::UNSUPPORTED_ATTRIBUTE);
        }
        AttributeId::NODE_INFO => {
            reply.set_attribute(target.node.set_local_port(incoming.arrival_port()));
        }
        AttributeId::NODE_DESCRIPTION => {
            reply.set_attribute(&target.device.node_description());
        }
        AttributeId::PORT_INFO => {
            let (port, wanted) = (target.named_port(request)?, request.attribute());
            if target.is_set {
                result = port_info::set(target, port, &wanted)
                    .map_err(|field| target.refuse(port, field));
            }
            let mut info = target.device.port_info(port);
            info.set_local_port(incoming.arrival_port());
            info.set_client_reregister(target.is_set && wanted.client_reregister());
            if key == KeyCheck::HideKey {
                info.set_m_key(0);
            }
            reply.set_attribute(&info);
        }
        AttributeId::SWITCH_INFO => {
            if target.is_set {
                result = set_switch_info(target, &request.attribute());
            }
            reply.set_attribute(&target.switch_info()?);
        }
        _ => result = blocks::answer(target, request, reply),
    }
    result
}

fn set_switch_info(target: &mut Target<'_>, wanted: &SwitchInfo) -> Result<(), Status> {
    let mut info = target.switch_info()?;
    if wanted.linear_top().get() >= info.linear_capacity().max(1) {
        return Err(target.refuse(0, InvalidField::LINEAR_TOP));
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
