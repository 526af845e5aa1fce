//! Validates what arrives, and finds who it is for.

use super::device::Status as DeviceStatus;
use super::dispatcher::Dispatcher;
use super::rmpp::control::Control;
use super::slot::{Phase, Progress};
use super::{Counter, SHORTCUTS};
use crate::directed::{self, Hop};
use crate::driver::{
    Completions, Driver, Incoming, Interface, MadOutcome, ReceiveBuffer, ReceiveInfo,
};
use crate::wire::{AttributeId, Class, Grh, Mad, Method, RmppStatus, RmppType, Status};
use crate::{Address, AgentId, GlobalRoute, LinkLayer, RmppMode, Route, SendFailure};

#[inline]
fn is_well_formed(mad: &Mad, interface: Interface) -> bool {
    let is_stray_cm = mad.class() == Class::CONNECTION_MANAGEMENT
        && mad.attribute_id() != AttributeId::CLASS_PORT_INFO
        && mad.method() != Method::SEND;
    mad.base_version() == Mad::BASE_VERSION
        && Interface::of(mad.class()) == interface
        && !is_stray_cm
}

/// Completes the way back to the sender of a packet that had a GRH.
#[inline(never)]
fn add_global_route(route: &mut Route, info: &ReceiveInfo, grh: &[u8], link: LinkLayer) {
    if link == LinkLayer::Ethernet {
        route.set_ethernet(info.vlan());
    }
    route.set_global(&GlobalRoute::back_along(&Grh::from_prefix(grh).unwrap_or_default()));
}

#[inline]
pub(super) fn receive(
    port: &mut Dispatcher<'_>,
    driver: &mut dyn Driver,
    interface: Interface,
    info: &ReceiveInfo,
    ReceiveBuffer { grh, incoming }: &mut ReceiveBuffer,
) -> Option<()> {
    port.sends.counts.bump(Counter::Received);
    if info.length() as usize != Completions::BUFFER_LEN
        || !is_well_formed(&incoming.mad, interface)
    {
        port.sends.counts.bump(Counter::DroppedMalformed);
        return None;
    }
    let opened = &port.device.opened;
    let arrival_port = opened.switch_ports().map_or(port.device.number(), |_| info.arrival_port());
    let route = Route::to(info.source_lid())
        .with_service_level(info.service_level())
        .with_path_bits(info.path_bits());
    incoming.arrival_port = arrival_port;
    incoming.source =
        Address::new(route, info.source_qp(), interface.qkey()).with_pkey_index(info.pkey_index());
    if info.has_grh() {
        add_global_route(incoming.source.route_mut(), info, grh, opened.link_layer());
    }
    if let Some(mut smp) = incoming.mad.directed_mut() {
        match directed::arrive(&mut smp, port.device.station(), arrival_port) {
            Ok(Hop::Local) => {}
            Ok(hop) => {
                port.sends.counts.bump(Counter::Forwarded);
                return port.sends.send_own(&incoming.mad, &Address::DIRECTED, Some(hop)).map(drop);
            }
            Err(_) => {
                port.sends.counts.bump(Counter::DroppedBadRoute);
                return None;
            }
        }
    }
    // The firmware sends no request through the port, so a response to one is none of its business.
    let (mad, lmc) = (&incoming.mad, port.device.attributes.lmc());
    let is_plain = SHORTCUTS && mad.method().get() & Method::RESPONSE_BIT != 0 && !mad.is_rmpp();
    if !is_plain || port.sends.complete_wait(incoming, lmc).is_none() {
        offer(port, driver, incoming);
    }
    Some(())
}

/// Offers a MAD to the driver, RMPP, its open request, the software agents and the registered ones.
#[inline(never)]
fn offer(port: &mut Dispatcher<'_>, driver: &mut dyn Driver, incoming: &Incoming) {
    let (mad, mut reply) = (&incoming.mad, Mad::ZERO);
    let outcome = match port.device.status() {
        DeviceStatus::Open => driver.process_mad(port.device.number(), incoming, &mut reply),
        _ => MadOutcome::Pass,
    };
    if outcome != MadOutcome::Pass {
        let has_failed = outcome == MadOutcome::Failed;
        port.sends.counts.bump(if has_failed {
            Counter::DroppedByDriver
        } else {
            Counter::HandledByDriver
        });
        if outcome == MadOutcome::Reply {
            if let Some(mut smp) = reply.directed_mut() {
                smp.set_returning(true);
            }
            port.send_own(&mut reply, &incoming.source);
        }
        return;
    }
    let lmc = port.device.attributes.lmc();
    let request = if mad.is_response() { port.sends.match_response(incoming, lmc) } else { None };
    if mad.is_rmpp() && take_rmpp(port, incoming, request).is_some() {
        return;
    }
    if let Some(request) = request {
        port.release(request, true);
        port.sends.deliver_response(request, incoming);
    } else if let Some(agent) = port.sends.agents.recipient_of(mad) {
        port.sends.deliver(agent, incoming, Phase::Received);
    } else if mad.is_response() {
        port.sends.counts.bump(Counter::DroppedUnmatched);
    } else if matches!(mad.method(), Method::GET | Method::SET) {
        port.sends.counts.bump(Counter::UnsupportedReplies);
        reply.set_response_to(mad).set_status(Status::UNSUPPORTED_ATTRIBUTE);
        port.send_own(&mut reply, &incoming.source);
    } else {
        port.sends.counts.bump(Counter::DroppedUnclaimed);
    }
}

/// `None` if the packet is to be delivered like any other MAD.
#[inline(never)]
fn take_rmpp(port: &mut Dispatcher<'_>, incoming: &Incoming, request: Option<u32>) -> Option<()> {
    if let Some(engine) = port.engine()
        && (engine.take)(port, incoming, request).is_some()
    {
        return Some(());
    }
    let sends = &mut port.sends;
    let agent = match request {
        Some(request) => sends.slots.get(request)?.agent,
        None => sends.agents.recipient_of(&incoming.mad)?,
    };
    sends.agents.get(agent).filter(|agent| agent.rmpp == RmppMode::None)?;

    // An agent without RMPP gets a message of one segment, and no part of a longer one.
    let header = incoming.mad.rmpp()?;
    if header.packet_type() != RmppType::DATA || !header.is_first() {
        sends.counts.bump(Counter::DroppedSegments);
        return Some(());
    }
    if header.is_last() {
        Control::ack(1, 1).answer(sends, incoming);
        return None;
    }
    sends.counts.bump(Counter::TransfersRefused);
    Control::abort(RmppStatus::UNSPECIFIED).answer(sends, incoming);
    match request {
        Some(request) => _ = sends.conclude(request, Err(SendFailure::ResponseNeedsRmpp)),
        None => _ = sends.deliver(agent, incoming, Phase::Refused),
    }
    Some(())
}

/// Delivers up to `budget` SMPs that are for this node, and says how many.
pub(super) fn deliver_local(
    port: &mut Dispatcher<'_>,
    driver: &mut dyn Driver,
    budget: usize,
) -> usize {
    let mut done = 0;
    while done < budget
        && let sends = &mut port.sends
        && let Some(index) = sends.state.local.first()
        && let Some(slot) = sends.slots.get(index)
    {
        // No link paces local SMPs, so a full agent gets one turn to make room for each.
        let recipient = sends.agents.recipient_of(slot.mad()).and_then(|at| sends.agents.get(at));
        let is_full = recipient.is_some_and(|agent| !agent.has_room_for_request());
        sends.state.local_has_waited = is_full && !sends.state.local_has_waited;
        if sends.state.local_has_waited {
            break;
        }
        let source = Address::DIRECTED.with_pkey_index(slot.peer().pkey_index());
        let mut incoming = slot.packet;
        (incoming.source, incoming.arrival_port) = (source, port.device.number());
        slot.progress.insert(Progress::TRANSMITTED);
        sends.detach(index);
        sends.counts.bump(Counter::LocalDeliveries);
        port.end_transmission(index, Ok(()));
        done = done.wrapping_add(1);
        match is_well_formed(&incoming.mad, Interface::Smi) {
            true => offer(port, driver, &incoming),
            false => port.sends.counts.bump(Counter::DroppedMalformed),
        }
    }
    done
}

pub(crate) type Respond<'a> = &'a mut dyn FnMut(&Incoming, &mut Mad) -> MadOutcome;

/// Answers a software agent's requests where they lie, while there is room for the replies.
pub(super) fn serve(port: &mut Dispatcher<'_>, id: AgentId, respond: Respond<'_>) -> usize {
    let mut served = 0usize;
    while let sends = &mut port.sends
        && sends.slots.replies < sends.state.reply_limit
        && let Some(agent) = sends.agents.get(id.index).filter(|agent| agent.is(id))
    {
        let Some(index) = agent.next_slot() else {
            if agent.next_announcement().is_none() {
                break;
            }
            continue;
        };
        agent.unqueue(sends.slots, index);
        let Some(request) = sends.slots.get(index).map(|slot| &slot.packet) else { break };
        let (mut reply, to) = (Mad::ZERO, request.source);
        if respond(request, &mut reply) == MadOutcome::Reply {
            port.send_own(&mut reply, &to);
        }
        served = served.wrapping_add(1);
    }
    served
}
