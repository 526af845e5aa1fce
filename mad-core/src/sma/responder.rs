//! The SMA's answers.

use super::m_key::{self, KeyCheck};
use super::traps::{MAX_OPEN, Traps};
use super::{blocks, port_info};
use crate::driver::{Incoming, InvalidField, MadOutcome, Management};
use crate::service::Service;
use crate::wire::field::FieldRef;
use crate::wire::{
    AttributeId, Mad, Method, NodeInfo, NodeType, Notice, Status, SwitchInfo, TrapNumber,
    switch_info_fields as field,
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
    switch: Option<SwitchInfo>,
    pub port: u8,
    /// Whether to carry out a Set. One that names another end port is answered as a Get.
    pub is_set: bool,
}

impl Target<'_> {
    pub(super) fn is_switch(&self) -> bool {
        self.node.node_type() == NodeType::SWITCH
    }

    /// The port that an SMP is about. On an adapter, 0 is the one that it came to.
    #[inline(never)]
    fn named_port(&self, smp: &Mad) -> Result<u8, Status> {
        let modifier = smp.modifier();
        let number = match smp.attribute_id() {
            // The top bit only says that the SM knows of extended speeds.
            AttributeId::PORT_INFO => modifier & 0x7fff_ffff,
            AttributeId::MLNX_EXT_PORT_INFO => modifier,
            // An adapter's tables are those of the port that the SMP came to.
            _ if !self.is_switch() => 0,
            AttributeId::PKEY_TABLE => modifier >> 16,
            AttributeId::SL_TO_VL_TABLE => modifier & 0xff,
            AttributeId::VL_ARBITRATION_TABLE => modifier & 0xffff,
            _ => 0,
        };
        match u8::try_from(number) {
            Ok(0) => Ok(self.port),
            Ok(number) if number <= self.node.port_count() => Ok(number),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    pub(super) fn switch_info(&self) -> Result<&SwitchInfo, Status> {
        self.switch.as_ref().ok_or(Status::UNSUPPORTED_ATTRIBUTE)
    }

    fn refuse(&mut self, port: u8, field: InvalidField) -> Status {
        self.device.set_refused(port, field);
        Status::INVALID_FIELD
    }
}

impl SmaResponder {
    /// The responder of this end port: 0 on a switch.
    pub const fn new(port: u8) -> Self {
        Self { port, lease_end: None, traps: Traps::NONE }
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
        let mut trap = Mad::default();
        self.write_trap(now, device, &mut trap).map(|sm| (trap, sm))
    }

    /// [`next_trap`](Self::next_trap) with no copy, into a MAD of zeros or an earlier trap.
    pub(super) fn write_trap(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        trap: &mut Mad,
    ) -> Option<Address> {
        self.expire_lease(now, device);
        for _ in 0..MAX_OPEN {
            let Some(notice) = &device.take_notice(self.port) else { break };
            self.report(now, device, notice);
        }
        self.traps.next(now, device, self.port, trap)
    }

    /// When [`next_trap`](Self::next_trap) next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.traps.next_deadline(self.lease_end)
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
        let mut target = Target {
            node: device.node_info(port),
            switch: device.switch_info(),
            device,
            port,
            is_set,
        };
        let named = target.named_port(request);
        let other_port = named.ok().filter(|&named| named != port && !target.is_switch());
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
        reply.set_response_to(request);
        if let Err(status) = answer(&mut target, incoming, named, key, reply) {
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
            self.lease_end.get_or_insert(super::after(now, seconds.into(), 1_000_000_000));
        }
    }

    fn expire_lease(&mut self, now: Instant, device: &mut dyn Management) {
        if self.lease_end.is_some_and(|end| end <= now) {
            self.lease_end = None;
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
    port: Result<u8, Status>,
    key: KeyCheck,
    reply: &mut Mad,
) -> Result<(), Status> {
    let request = incoming.mad();
    if request.class_version() != Mad::SMP_CLASS_VERSION {
        return Err(Status::BAD_VERSION);
    }
    reply.smp_data_mut().fill(0);
    let (port, mut result) = (port?, Ok(()));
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
            let wanted = request.attribute();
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
            reply.set_attribute(target.switch_info()?);
        }
        _ => result = blocks::answer(target, port, request, reply),
    }
    result
}

const SWITCH_SETTINGS: &[FieldRef] = &[
    field::linear_top,
    field::multicast_top,
    field::default_port,
    field::default_multicast_primary_port,
    field::default_multicast_other_port,
    field::life_time,
];

fn set_switch_info(target: &mut Target<'_>, wanted: &SwitchInfo) -> Result<(), Status> {
    let info = target.switch.as_mut().ok_or(Status::UNSUPPORTED_ATTRIBUTE)?;
    if wanted.linear_top().get() > info.linear_capacity().saturating_sub(1) {
        return Err(target.refuse(0, InvalidField::LINEAR_TOP));
    }
    FieldRef::copy_all(SWITCH_SETTINGS, info.as_bytes_mut(), wanted.as_bytes());
    // Writing a one clears it.
    info.set_port_state_change(info.port_state_change() && !wanted.port_state_change());
    target.device.set_switch_info(info);
    target.switch = target.device.switch_info();
    Ok(())
}
