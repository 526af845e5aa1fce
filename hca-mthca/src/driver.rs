//! `Driver`: each call goes to the port that it names.

use mad_core::Storage;
use mad_core::driver::{
    Completions, DeviceEvent, Driver, DriverError, Incoming, MadOutcome, MadQp, OpenedPort,
    PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::Verbs;
use mad_core::wire::{AttributeId, Capabilities, Gid, Guid, Lid, Mad, Method, PKey};

use crate::adapter::Adapter;
use crate::port::agents;
use crate::queue::Purpose;
use crate::{Interrupts, Mthca, Platform, Result, layout};

fn process_mad(
    adapter: &mut Adapter<'_>,
    number: u8,
    incoming: &Incoming,
    reply: &mut Mad,
) -> Result<MadOutcome> {
    let (request, (port, hca, slots)) = (incoming.mad(), adapter.port(number)?);
    if request.method() == Method::TRAP && incoming.source().lid() == Lid::UNASSIGNED {
        return port.forward_trap(hca, slots, request).map(|()| MadOutcome::Consumed);
    }
    // The modifier of a PortInfo may name the other port.
    let named = request.modifier() as u8;
    let is_named = request.attribute_id() == AttributeId::PORT_INFO && adapter.port(named).is_ok();
    let (port, hca, _) = adapter.port(if is_named { named } else { number })?;
    agents::process_mad(&mut hca.firmware, (number, port.number, &mut port.cache), incoming, reply)
}

impl<P: Platform, S: Storage> Driver for Mthca<P, S> {
    fn open_port(&mut self, number: u8, wanted: QueueDepths) -> Result<OpenedPort> {
        self.with(|adapter| {
            let profile = adapter.profile;
            adapter.take_events()?;
            let (port, hca, _) = adapter.port(number)?;
            let zone = layout::port_zone(profile, number);
            port.open(hca, &zone, wanted, profile.mad_depths()).map(OpenedPort::new)
        })
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes> {
        self.with_port(port, |port, hca, _| Ok(PortAttributes::from(&port.query(hca)?)))
    }

    fn close_port(&mut self, port: u8) {
        // There is nothing to do for a port that the card does not have.
        let _ = self.with_port(port, |port, hca, _| {
            port.close(hca);
            Ok(())
        });
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result {
        self.with(|adapter| {
            let (port, hca, _) = adapter.port(qp.port())?;
            hca.bus().ensure_running()?;
            if port.modify_qp(hca, qp.interface(), attributes)? == QpState::Reset {
                // Any failure is past, and news of it would start another rebuild.
                adapter.take_events()?;
                adapter.port(qp.port())?.0.take_failure(qp.interface());
            }
            Ok(())
        })
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize> {
        self.with_port(qp.port(), |port, hca, slots| {
            port.post_send(hca, (qp.interface(), slots), sends, Purpose::Signaled)
        })
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize> {
        self.with_port(qp.port(), |port, hca, slots| {
            port.post_recv(hca, (qp.interface(), slots), ids)
        })
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result {
        self.with(|adapter| {
            adapter.take_events()?;
            let (port, hca, slots) = adapter.port(port)?;
            port.poll_cq(hca, slots, batch)
        })
    }

    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.with(|adapter| process_mad(adapter, port, incoming, reply))
            .unwrap_or(MadOutcome::Failed)
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.with(|adapter| {
            adapter.take_events().and_then(|()| Ok(adapter.port(port)?.0.poll_event()))
        })
        .ok()?
    }

    fn arm(&mut self, port: u8) -> Result {
        if self.interrupts() == Some(Interrupts::Polled) {
            return Err(DriverError::Unsupported("interrupts on this platform"));
        }
        self.with_port(port, |port, hca, _| port.arm(hca))
    }

    fn modify_capabilities(&mut self, port: u8, set: Capabilities, clear: Capabilities) -> Result {
        self.with_port(port, |port, hca, _| port.modify_capabilities(hca, set, clear))
    }

    fn node_guid(&mut self, _: u8) -> Result<Guid> {
        Ok(Self::node_guid(self))
    }

    fn gid(&mut self, port: u8, index: u8) -> Result<Option<Gid>> {
        self.with_port(port, |port, _, _| Ok(port.cache.gid(index)))
    }

    fn pkey(&mut self, port: u8, index: u16) -> Result<Option<PKey>> {
        self.with_port(port, |port, _, _| Ok(port.cache.pkey(index)))
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        self.as_verbs.map(|as_verbs| as_verbs(self))
    }
}
