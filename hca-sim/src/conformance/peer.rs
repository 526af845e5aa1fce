//! The far end of the port's cable, and what a subnet manager there would do.

use mad_core::driver::{Incoming, MadOutcome};
use mad_core::wire::{
    AttributeId, Gid, Guid, Lid, Mad, Method, NodeInfo, PKey, PKeyTable, PhysicalState, PortInfo,
    PortState, Status,
};
use mad_core::{Address, Instant, Pma, SmaResponder};

use super::Rig;
use super::check::{Failure, Outcome};
use super::frame::Frame;

/// Its bytes differ, and it suits an LMC of 2.
pub(super) const OWN_LID: Lid = Lid::new(0x1234);
pub(super) const PEER_LID: Lid = Lid::new(0x2345);
pub(super) const PEER_GID: Gid = Gid::new(Gid::DEFAULT_PREFIX, Guid::new(0x0102_0304_0506_0708));
/// A partition of which [`set_pkeys`] makes the port a full member, at index 1.
pub(super) const SECOND_PKEY: PKey = PKey::new(0x8123);

/// The far end of the cable of the port under test. What it does takes effect as the rig
/// [settles](Rig::settle).
pub trait Peer {
    /// Sends the port a packet, from its LRH through its VCRC, whether or not the CRCs are right.
    fn send(&mut self, packet: &[u8]);

    /// The oldest packet that the port has sent.
    fn receive(&mut self) -> Option<Vec<u8>>;

    /// Pulls the cable, or puts it back.
    fn set_plugged(&mut self, is_plugged: bool);

    /// Whether the link has trained.
    fn is_up(&self) -> bool;
}

pub(super) fn peer_of(rig: &mut dyn Rig) -> &mut dyn Peer {
    rig.peer().expect("these cases run only on a rig that has a peer")
}

pub(super) fn send(rig: &mut dyn Rig, frames: &[Frame]) {
    frames.iter().for_each(|frame| peer_of(rig).send(&frame.to_bytes()));
}

/// All that the port has sent once it is idle.
pub(super) fn sent(rig: &mut dyn Rig) -> Outcome<Vec<Frame>> {
    rig.settle();
    let packets = std::iter::from_fn(|| peer_of(rig).receive()).take(1000);
    packets.map(|packet| Frame::parse(&packet)).collect()
}

/// The answer of the device's SMA or PMA, or else of the software one. It must be a success.
#[track_caller]
pub(super) fn ask(rig: &mut dyn Rig, request: &Mad) -> Outcome<Mad> {
    let (port, mut reply, is_smp) = (rig.port(), Mad::default(), request.smp().is_some());
    let source = if is_smp { Address::smi(PEER_LID) } else { Address::gsi(PEER_LID) };
    let incoming = Incoming::new(*request, source, port);
    let mut outcome = rig.driver().process_mad(port, &incoming, &mut reply);
    if let Some(device) = rig.driver().management().filter(|_| outcome == MadOutcome::Pass) {
        outcome = match is_smp {
            true => SmaResponder::new(port).respond(Instant::ZERO, device, &incoming, &mut reply),
            false => Pma::respond(device, port, &incoming, &mut reply),
        };
    }
    let attribute = request.attribute_id();
    match (outcome, reply.status()) {
        (MadOutcome::Reply, Status::OK) => Ok(reply),
        (MadOutcome::Reply, status) => {
            Err(Failure::new(format_args!("{attribute} is answered with \"{status}\"")))
        }
        _ => Err(Failure::new(format_args!("no agent answers for {attribute}"))),
    }
}

#[track_caller]
pub(super) fn get(rig: &mut dyn Rig, attribute: AttributeId) -> Outcome<Mad> {
    ask(rig, &Mad::lid_routed_smp(Method::GET, attribute, 0))
}

/// Writes back the PortInfo that it has read, with a change.
#[track_caller]
pub(super) fn set_port(
    rig: &mut dyn Rig,
    change: impl FnOnce(&mut PortInfo) -> &mut PortInfo,
) -> Outcome {
    let mut info: PortInfo = get(rig, AttributeId::PORT_INFO)?.attribute();
    change(info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE));
    ask(rig, Mad::lid_routed_smp(Method::SET, AttributeId::PORT_INFO, 0).set_attribute(&info))?;
    rig.settle();
    Ok(())
}

/// Writes the P_Key table, and says whether it holds that many.
#[track_caller]
pub(super) fn set_pkeys(rig: &mut dyn Rig, pkeys: &[PKey]) -> Outcome<bool> {
    let node: NodeInfo = get(rig, AttributeId::NODE_INFO)?.attribute();
    let table: PKeyTable = pkeys.iter().copied().collect();
    let fits = pkeys.len() <= node.partition_capacity().into();
    if fits {
        ask(
            rig,
            Mad::lid_routed_smp(Method::SET, AttributeId::PKEY_TABLE, 0).set_attribute(&table),
        )?;
        rig.settle();
    }
    Ok(fits)
}
