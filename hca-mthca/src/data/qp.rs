//! An RC, UC or UD queue pair.

use mad_core::Route;
use mad_core::driver::DriverError;
use mad_core::qp::{Psn, QpState, QpType, Transition};
use mad_core::verbs::provider::Holds;
use mad_core::verbs::{AsyncEvent, Qp, QpConfig, QpStatus, SendWork, WorkCompletion, WorkKind};
use mad_core::wire::{Gid, Qpn};

use super::requests::Requests;
use crate::Result;
use crate::hca::{Hca, Zone};
use crate::hw::address::AddressVector;
use crate::hw::entries::{Arrival, Cqe, ErrorCqe, event};
use crate::hw::qp_context::{Bindings, QpContext, QpSettings};
use crate::hw::wqe::opcode;
use crate::hw::{NUMBER_MASK, command};
use crate::port::Port;
use crate::queue::{Gather, Poster, QueuePair, Shape, Side, Slot};
use crate::runs::Run;

pub(crate) struct DataQp {
    pub pair: QueuePair,
    pub(super) run: Run,
    /// The card has said that it takes no more from its SRQ.
    pub has_left_srq: bool,
    /// The probe in its send ring, which has one spare entry for that.
    pub(super) probe: Option<Probe>,
}

#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub entry: u32,
    /// The card's next PSN before it was posted.
    pub psn: Psn,
}

/// The port with a number that has been checked.
pub(crate) fn port_of(ports: &[Option<Port>], number: u8) -> Result<&Port> {
    let port = ports.iter().flatten().find(|port| port.number == number);
    port.ok_or(DriverError::NoSuchPort(number))
}

impl DataQp {
    /// Makes the QP at an index of the card's table.
    pub(super) fn new(
        hca: &mut Hca<'_>,
        requests: &mut Requests<'_>,
        (zone, index): (&Zone, u32),
        config: &QpConfig,
    ) -> Result<Self> {
        let segments = config.max_segments().max(1) as u32;
        let shape = Shape {
            qp_type: config.qp_type(),
            sends: (config.send_depth().max(1) as u32)
                .wrapping_add((config.qp_type() != QpType::Ud).into()),
            receives: if config.srq().is_some() { 0 } else { config.receive_depth().max(1) as u32 },
            send_segments: segments,
            receive_segments: segments,
            inline: config.max_inline() as u32,
        };
        let (rings, resources) = (shape.geometry(), &hca.setup.resources);
        let qpn = resources.qps.number(index, hca.memory.next_generation()) & NUMBER_MASK;
        let settings = QpSettings::new(shape.qp_type, qpn, resources.pd_number(config.pd()));
        let mut pair = QueuePair::new(rings, settings);
        let (run, ()) = requests.take_for(rings.slots(), || pair.alloc(hca, zone))?;
        Ok(Self { pair, run, has_left_srq: false, probe: None })
    }

    #[inline(never)]
    pub(super) fn modify(
        &mut self,
        hca: &mut Hca<'_>,
        ports: &[Option<Port>],
        change: &Transition<'_>,
        mut bindings: Bindings,
    ) -> Result {
        let along = |port, route: &Route| {
            port_of(ports, port)?.cache.local_route(route).map(AddressVector::along)
        };
        if let Some(route) = change.route() {
            bindings.primary = along(change.port().unwrap_or(self.pair.settings.port), &route)?;
        }
        if let Some(path) = change.alternate_path() {
            bindings.alternate = along(path.port(), &path.route())?;
        }
        let mut context = QpContext::ZERO;
        context.encode(&self.pair.settings, change, &bindings);
        self.pair.modify(hca, change, &mut context)?;
        self.has_left_srq &= change.to() != QpState::Reset;
        self.probe.take_if(|_| change.to() == QpState::Reset);
        Ok(())
    }

    /// Asks the card about a QP that is not in RESET.
    #[inline(never)]
    pub(crate) fn query(&self, hca: &mut Hca<'_>, ports: &[Option<Port>]) -> Result<QpStatus> {
        let mut context = QpContext::ZERO;
        hca.firmware.query(command::QUERY_QP.on(self.pair.settings.qpn), &mut context.0)?;
        // The card may count an index across both ports.
        let mask = hca.setup.limits.guids.wrapping_sub(1);
        let gid_at = |port, index: u8| -> Gid {
            port_of(ports, port)
                .ok()
                .and_then(|port| port.cache.gid(index & mask))
                .unwrap_or_default()
        };
        // Only the driver resets a QP. Believing otherwise would let go of its requests' memory.
        match context.decode(&gid_at) {
            Some(status) if status.state() != QpState::Reset => Ok(status),
            _ => Err(hca.bus().fail(DriverError::Device(
                "the card reported a QP state that cannot be true; restart it",
            ))),
        }
    }

    /// The card's next send PSN, and whether it waits for no ACK.
    #[inline(never)]
    pub(super) fn progress(&self, hca: &mut Hca<'_>) -> Result<(Psn, bool)> {
        let mut context = QpContext::ZERO;
        hca.firmware.query(command::QUERY_QP.on(self.pair.settings.qpn), &mut context.0)?;
        let next = Psn::new(context.get(QpContext::SEND_PSN));
        let unacknowledged = Psn::new(context.get(QpContext::LAST_ACKED_PSN).wrapping_add(1));
        Ok((next, next == unacknowledged || self.pair.settings.qp_type == QpType::Uc))
    }

    /// Whether the send ring has room for another of the caller's sends.
    pub(super) fn has_room(&self) -> bool {
        let is_kept = self.pair.settings.qp_type != QpType::Ud && self.probe.is_none();
        let ring = &self.pair.rings.send;
        ring.posted.wrapping_add(is_kept.into()) < ring.entries
    }

    /// Posts a send that has been checked. `vector` is a datagram's.
    pub(super) fn post_send(
        &mut self,
        hca: &mut Hca<'_>,
        (requests, poster): (&mut Requests<'_>, &mut Poster),
        (work, vector): (&SendWork<'_>, Option<&AddressVector>),
        data: Gather<'_>,
    ) -> Result<u32> {
        let entry = self.pair.rings.send.next();
        let address = self.pair.rings.vector_address(entry);
        let place = (self.pair.buffer.key(), address.into());
        poster.send(
            hca,
            self.pair.queue(Side::Send, self.run.of(requests.slots)),
            work,
            place,
            data,
        )?;
        // Only now is the entry known to be free, and the card waits for the doorbell.
        if let Some(vector) = vector {
            hca.memory.write(&self.pair.buffer, address as usize, &vector.0);
        }
        Ok(entry)
    }

    /// Follows an event of the card's, and gives the caller's name for it.
    pub(super) fn on_event(&mut self, kind: u8) -> fn(Qp) -> AsyncEvent {
        match kind {
            event::PATH_MIGRATED => {
                self.pair.settings.migrate();
                AsyncEvent::PathMigrated
            }
            event::LAST_WQE => {
                self.has_left_srq = true;
                AsyncEvent::LastReceive
            }
            event::ESTABLISHED => AsyncEvent::Established,
            event::SEND_QUEUE_DRAINED => AsyncEvent::SendQueueDrained,
            event::MIGRATION_FAILED => AsyncEvent::MigrationFailed,
            event::INVALID_REQUEST => AsyncEvent::InvalidRequest,
            event::ACCESS_ERROR => AsyncEvent::AccessError,
            _ => AsyncEvent::QpFailed,
        }
    }

    /// The place for what the request at an entry of one of its queues holds.
    pub(super) fn holds<'r>(
        &self,
        requests: &'r mut Requests<'_>,
        side: Side,
        entry: u32,
    ) -> Option<&'r mut Holds> {
        let part = self.pair.rings.part(side, self.run.of(requests.requests));
        part.get_mut(entry as usize).map(|request| &mut request.holds)
    }
}

/// What the caller hears of a CQE that ends the request in this slot.
pub(crate) fn work_completion(qp: &QpSettings, slot: &Slot, cqe: &Cqe) -> WorkCompletion {
    let (id, qpn) = (slot.id, Qpn::new(qp.qpn));
    if let Some(error) = cqe.error() {
        let vendor_code = error.get(ErrorCqe::VENDOR_CODE).into();
        return WorkCompletion::failed(id, qpn, error.status(), vendor_code);
    }
    let count = cqe.get(Cqe::BYTE_COUNT);
    if cqe.is_send() {
        let (kind, length) = match slot.opcode {
            opcode::READ => (WorkKind::Read, count.min(slot.len)),
            opcode::COMPARE_SWAP => (WorkKind::CompareSwap, slot.len),
            opcode::FETCH_ADD => (WorkKind::FetchAdd, slot.len),
            other if other & !opcode::WITH_IMMEDIATE == opcode::WRITE => (WorkKind::Write, 0),
            _ => (WorkKind::Send, 0),
        };
        return WorkCompletion::succeeded(id, qpn, kind).with_length(length);
    }
    let immediate = Some(cqe.get(Cqe::IMMEDIATE));
    let (kind, immediate) = match cqe.arrival() {
        Some(Arrival::WriteWithImmediate) => (WorkKind::ReceiveWrite, immediate),
        Some(Arrival::SendWithImmediate) => (WorkKind::Receive, immediate),
        _ => (WorkKind::Receive, None),
    };
    let is_connected = matches!(qp.qp_type, QpType::Rc | QpType::Uc);
    WorkCompletion::succeeded(id, qpn, kind)
        .with_length(count)
        .with_immediate(immediate)
        .with_source((!is_connected).then(|| qp.sender(cqe)))
}
