//! Validates what arrives, and finds who it is for.

use super::records::{Phase, Progress};
use super::state::Device;
use super::{Counter, Dispatcher};
use crate::directed::{self, Hop};
use crate::driver::{Completions, Driver, Incoming, Interface, MadOutcome, ReceiveInfo};
use crate::wire::{AttributeId, Class, Grh, Mad, Method, Status};
use crate::{Address, GlobalRoute, Route};

fn is_well_formed(mad: &Mad, interface: Interface) -> bool {
    let is_stray_cm = mad.class() == Class::CONNECTION_MANAGEMENT
        && mad.attribute_id() != AttributeId::CLASS_PORT_INFO
        && mad.method() != Method::SEND;
    mad.base_version() == Mad::BASE_VERSION
        && Interface::of(mad.class()) == interface
        && !is_stray_cm
}

/// The sender, written as the address of a reply.
#[inline]
fn source_of(info: &ReceiveInfo, buffer: &[u8], interface: Interface) -> Address {
    let mut route = Route::to(info.source_lid())
        .with_service_level(info.service_level())
        .with_path_bits(info.path_bits());
    if info.has_grh()
        && let Some(grh) = Grh::from_prefix(buffer)
    {
        route = route.with_global(GlobalRoute::back_along(&grh));
    }
    Address::new(route, info.source_qp(), interface.qkey()).with_pkey_index(info.pkey_index())
}

impl Dispatcher<'_> {
    #[inline(never)]
    pub(super) fn receive(
        &mut self,
        driver: &mut dyn Driver,
        interface: Interface,
        info: &ReceiveInfo,
        buffer: &[u8],
    ) {
        self.count(Counter::Received);
        let Some(mad) = buffer.get(Grh::LEN..).and_then(Mad::from_prefix) else { return };
        let arrival_port = match self.state.opened.switch_ports() {
            Some(_) => info.arrival_port(),
            None => self.state.config.number(),
        };
        let mut incoming = Incoming::new(mad, source_of(info, buffer, interface), arrival_port);
        if info.length() as usize != Completions::BUFFER_LEN
            || !is_well_formed(&incoming.mad, interface)
        {
            return self.count(Counter::DroppedMalformed);
        }
        if let Some(mut smp) = incoming.mad.directed_mut() {
            match directed::arrive(&mut smp, self.state.station(), arrival_port) {
                Ok(Hop::Local) => {}
                Ok(hop) => {
                    self.count(Counter::Forwarded);
                    self.send_routed(&incoming.mad, Address::DIRECTED, Some(hop));
                    return;
                }
                Err(_) => return self.count(Counter::DroppedBadRoute),
            }
        }
        self.dispatch(driver, &incoming);
    }

    /// Offers a MAD to the driver, the open requests, the software agents and the registered ones.
    #[inline(never)]
    fn dispatch(&mut self, driver: &mut dyn Driver, incoming: &Incoming) {
        let mut reply = Mad::default();
        let outcome = match self.state.device {
            Device::Open => driver.process_mad(self.state.config.number(), incoming, &mut reply),
            _ => MadOutcome::Pass,
        };
        match outcome {
            MadOutcome::Pass => {}
            MadOutcome::Failed => return self.count(Counter::DroppedByDriver),
            MadOutcome::Consumed => return self.count(Counter::HandledByDriver),
            MadOutcome::Reply => {
                self.count(Counter::HandledByDriver);
                if let Some(mut smp) = reply.directed_mut() {
                    smp.set_returning(true);
                }
                return self.send_own(&mut reply, incoming.source);
            }
        }
        let mad = &incoming.mad;
        if self.state.rmpp.is_some_and(|rmpp| mad.is_rmpp() && (rmpp.take)(self, incoming)) {
            return;
        }
        if mad.is_response()
            && let Some(request) = self.match_response(incoming)
        {
            self.deliver_response(request, incoming);
        } else if let Some(agent) = self.recipient_of(mad) {
            self.deliver_request(agent, incoming);
        } else if mad.is_response() {
            self.count(Counter::DroppedUnmatched);
        } else if matches!(mad.method(), Method::GET | Method::SET) {
            self.count(Counter::UnsupportedReplies);
            reply = mad.response(Status::UNSUPPORTED_ATTRIBUTE);
            self.send_own(&mut reply, incoming.source);
        } else {
            self.count(Counter::DroppedUnclaimed);
        }
    }

    /// The agent for a MAD that answers no open request. Of responses, the SMA takes the
    /// TrapRepress of its trap, and an agent that runs RMPP itself the later packets of a transfer.
    pub(super) fn recipient_of(&mut self, mad: &Mad) -> Option<u32> {
        self.service_for(mad).or_else(|| match mad.is_response() {
            false => self.owner_of(mad),
            true if mad.is_rmpp() => self.runner_of_own_rmpp((mad.tid() >> 32) as u32),
            true => None,
        })
    }

    /// Delivers up to `budget` SMPs that are for this node, and says how many.
    #[inline(never)]
    pub(super) fn deliver_local(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let mut done = 0;
        while done < budget
            && let Some(index) = self.state.local.first()
        {
            let slot = &self.tables.slots[index];
            debug_assert!(slot.phase == Phase::LOCAL);
            let source = Address::DIRECTED.with_pkey_index(Address(slot.address).pkey_index());
            let incoming = Incoming::new(slot.load(), source, self.state.config.number());
            // No link paces local SMPs, so a full agent gets one turn to make room for each.
            let is_full = self
                .recipient_of(&incoming.mad)
                .is_some_and(|agent| !self.has_room_for_request(agent));
            self.state.local_has_waited = is_full && !self.state.local_has_waited;
            if self.state.local_has_waited {
                break;
            }
            self.tables.slots[index].progress.insert(Progress::TRANSMITTED);
            self.detach(index);
            self.transmission_ended(index, Ok(()));
            self.count(Counter::LocalDeliveries);
            done = done.wrapping_add(1);
            match is_well_formed(&incoming.mad, Interface::Smi) {
                true => self.dispatch(driver, &incoming),
                false => self.count(Counter::DroppedMalformed),
            }
        }
        done
    }
}
