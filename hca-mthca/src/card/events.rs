//! The event queue and the interrupt.
//!
//! There is one queue, for completions and everything else. It is in host memory, so looking at it
//! is free, and every poll does. Events become bits in their objects' records, where repeats merge.

use mad_core::driver::{DeviceEvent, DriverError, Interface, PortEvent};
use mad_core::qp::Access;
use mad_core::verbs::{AsyncEvent, Cq, Qp};

use super::Card;
use super::health::VANISHED;
use super::translation::Owner;
use crate::arena::{Share, event_queue_entries};
use crate::hw::context::{EqContext, TRANSLATED};
use crate::hw::entries::{Eqe, event};
use crate::hw::{Doorbell, NUMBER_MASK, PORTS, command, log2_ceil, register};
use crate::interrupt::InterruptWatch;
use crate::queue::EntryRing;
use crate::records::SPECIAL_QPS;
use crate::{Interrupts, Result};

/// Commands of the EQ doorbell.
const ARM: u32 = 2;
const DISARM_CQ: u32 = 3;
const SET_CONSUMER: u32 = 4;

/// An event's place in its list is its bit in a record, and its turn to be reported.
type Reports<T, const N: usize> = [(u8, fn(T) -> AsyncEvent); N];

const CQ_EVENTS: Reports<Cq, 2> =
    [(event::COMPLETION, AsyncEvent::Completion), (event::CQ_FAILED, AsyncEvent::CqFailed)];

const QP_EVENTS: Reports<Qp, 7> = [
    (event::ESTABLISHED, AsyncEvent::Established),
    (event::PATH_MIGRATED, AsyncEvent::PathMigrated),
    (event::MIGRATION_FAILED, AsyncEvent::MigrationFailed),
    (event::SEND_QUEUE_DRAINED, AsyncEvent::SendQueueDrained),
    (event::INVALID_REQUEST, AsyncEvent::InvalidRequest),
    (event::ACCESS_ERROR, AsyncEvent::AccessError),
    (event::QP_FAILED, AsyncEvent::QpFailed),
];

fn bit_of<T>(reports: &[(u8, T)], kind: u8) -> Option<u8> {
    reports.iter().position(|(known, _)| *known == kind).map(|bit| 1u8.wrapping_shl(bit as u32))
}

fn take_first<T: Copy>(reports: &[(u8, T)], events: &mut u8) -> Option<T> {
    let &(_, report) = reports.get(events.trailing_zeros() as usize)?;
    *events &= events.wrapping_sub(1);
    Some(report)
}

impl Card<'_> {
    pub(super) fn create_event_queue(&mut self) -> Result {
        let (resources, entries) = (self.state.resources, event_queue_entries(&self.state.profile));
        let (place, pd) = ((Owner::EventQueue, Share::EVENT_QUEUE), resources.own_pd.into());
        let buffer =
            self.alloc_buffer(place, EntryRing::bytes_for(entries), pd, Access::LOCAL_WRITE)?;
        self.state.event_queue = EntryRing::new(&mut self.bus, buffer, entries);

        let interrupts = *self.state.interrupts.insert(self.bus.platform.enable_interrupts());
        self.state.interrupt_watch = InterruptWatch::default();
        let (arming, interrupt) = match interrupts {
            // A queue that has fired takes events but stays silent until it is armed.
            Interrupts::Polled => (EqContext::FIRED, self.state.inta_pin),
            Interrupts::Intx => (EqContext::ARMED, self.state.inta_pin),
            Interrupts::MsiX => (EqContext::ARMED, EqContext::MSI_X_VECTOR_0),
        };
        let mut context = EqContext::ZERO;
        context
            .set(EqContext::FLAGS, EqContext::CARD_OWNS | TRANSLATED | arming)
            .set(EqContext::LOG_ENTRIES, log2_ceil(entries))
            .set(EqContext::UAR, resources.uar)
            .set(EqContext::PD, pd)
            .set(EqContext::INTERRUPT, interrupt)
            .set(EqContext::KEY, buffer.translation.key);
        self.run_with(command::SW2HW_EQ.on(resources.eq.into()), &context.0)?;
        self.run_with_value(command::MAP_EQ.on(resources.eq.into()), event::WANTED)
    }

    pub(super) fn destroy_event_queue(&mut self) -> Result {
        let number = u32::from(self.state.resources.eq);
        self.run_with_value(command::MAP_EQ.on(command::UNMAP | number), event::WANTED)?;
        self.run(command::HW2SW_EQ.on(number))?;
        self.free_buffer(self.state.event_queue.buffer);
        if self.state.interrupts == Some(Interrupts::Intx) {
            self.lower_line();
        }
        Ok(())
    }

    fn ring_event_queue(&mut self, command: u32, parameter: u32) {
        self.bus
            .ring(Doorbell::Eq, [command << 24 | u32::from(self.state.resources.eq), parameter]);
    }

    fn lower_line(&mut self) {
        let pin = self.state.inta_pin;
        let half =
            if pin < 32 { register::INTERRUPT_CLEAR_LOW } else { register::INTERRUPT_CLEAR_HIGH };
        self.bus.write_register(half, 1u32.wrapping_shl(pin.into()));
    }

    pub(crate) fn handle_interrupt(&mut self) -> bool {
        match self.state.interrupts {
            Some(Interrupts::MsiX) => {}
            Some(Interrupts::Intx) => {
                // The line goes down first, so that an event from here on raises it again.
                self.lower_line();
                match self.bus.read_register(register::ECR_LOW) {
                    0 => return false,
                    u32::MAX => {
                        let is_news = self.state.fault.is_none();
                        self.fail(VANISHED);
                        return is_news;
                    }
                    causes => self.bus.write_register(register::ECR_CLEAR_LOW, causes),
                }
            }
            _ => return false,
        }
        let is_running = self.drain_events().is_ok();
        // A catastrophic error interrupts, but writes no event.
        let is_explained = self.state.interrupt_watch.on_interrupt();
        if is_running && (is_explained || self.check_health().is_ok()) {
            self.ring_event_queue(ARM, 0);
        }
        true
    }

    /// Notes the events that have come. It fails if the card has.
    #[inline]
    pub(super) fn drain_events(&mut self) -> Result {
        self.ensure_running()?;
        let mut taken = 0u32;
        while taken < self.state.event_queue.mask
            && let Some(entry) = self.state.event_queue.peek(&mut self.bus, 0)
        {
            self.state.event_queue.release(&mut self.bus);
            taken = taken.wrapping_add(1);
            self.note_event(&Eqe(entry)).map_err(|cause| self.fail(cause))?;
        }
        if taken != 0 {
            self.state.interrupt_watch.on_event();
            self.ring_event_queue(SET_CONSUMER, self.state.event_queue.consumer);
        }
        Ok(())
    }

    #[inline(never)]
    fn note_event(&mut self, entry: &Eqe) -> Result {
        let (kind, number) = (entry.get(Eqe::TYPE), entry.get(Eqe::OBJECT) & NUMBER_MASK);
        if let Some(bit) = bit_of(&CQ_EVENTS, kind) {
            return self.note_cq_event(number, kind, bit);
        }
        if let Some(bit) = bit_of(&QP_EVENTS, kind) {
            return self.note_qp_event(number, kind, bit);
        }
        match kind {
            event::PORT_CHANGED => {
                let is_active = entry.get(Eqe::SUBTYPE) == event::PORT_ACTIVE;
                let Ok(port) = self.port(entry.get(Eqe::PORT) >> 4 & 3) else {
                    return self.ignore_event();
                };
                port.events.raise(if is_active { PortEvent::Active } else { PortEvent::Down });
                Ok(())
            }
            event::CATASTROPHE => {
                self.check_health()?;
                Err(DriverError::Device("the card had a catastrophic error; restart it"))
            }
            event::EQ_OVERFLOW => Err(DriverError::Device(
                "the event queue overflowed; restart the card, and poll it more often",
            )),
            event::ECC_ERROR => {
                self.state.ecc_errors = self.state.ecc_errors.saturating_add(1);
                Ok(())
            }
            _ => self.ignore_event(),
        }
    }

    /// An event that the driver cannot place harms nothing. Linux too goes on.
    fn ignore_event(&mut self) -> Result {
        self.state.ignored_events = self.state.ignored_events.saturating_add(1);
        Ok(())
    }

    fn note_cq_event(&mut self, number: u32, kind: u8, bit: u8) -> Result {
        let index = self.state.resources.cqs.index(number);
        let Ok(cq) = self.tables.cqs.at(index) else { return self.ignore_event() };
        // The queue may have been destroyed since.
        if cq.generation == 0 || cq.queue.cqn != number {
            return Ok(());
        }
        if index >= PORTS {
            cq.events |= bit;
            self.state.first_with_event = self.state.first_with_event.min(index);
        }
        if kind == event::COMPLETION {
            cq.armed = 0;
            // Until this, the card would not let it be armed again.
            self.ring_event_queue(DISARM_CQ, number);
        } else {
            cq.has_failed = 1;
        }
        Ok(())
    }

    fn note_qp_event(&mut self, number: u32, kind: u8, bit: u8) -> Result {
        let index = self.state.resources.qps.index(number);
        let Ok(qp) = self.tables.qps.at(index) else { return self.ignore_event() };
        if qp.generation == 0 || qp.queues.qpn != number {
            return Ok(());
        }
        if kind == event::PATH_MIGRATED && qp.alternate_port != 0 {
            qp.port = qp.alternate_port;
        }
        if index >= SPECIAL_QPS {
            qp.events |= bit;
            if matches!(kind, event::ESTABLISHED | event::PATH_MIGRATED) {
                qp.connection_events |= bit;
                let first = &mut self.state.first_with_connection_event;
                *first = index.min(*first);
            }
            let place = index.wrapping_add(self.tables.cqs.len());
            self.state.first_with_event = self.state.first_with_event.min(place);
        } else if matches!(kind, event::QP_FAILED | event::INVALID_REQUEST | event::ACCESS_ERROR) {
            qp.events |= bit;
        }
        Ok(())
    }

    pub(crate) fn next_port_event(&mut self, port: u8) -> Result<Option<DeviceEvent>> {
        let index = self.port_index(port)?;
        self.drain_events()?;
        for interface in [Interface::Smi, Interface::Gsi] {
            if core::mem::take(&mut self.tables.qps.at(Self::special_qp(index, interface))?.events)
                != 0
            {
                return Ok(Some(DeviceEvent::QpFailed(interface)));
            }
        }
        Ok(self.port(port)?.events.take().map(DeviceEvent::Port))
    }

    pub(crate) fn next_connection_event(&mut self) -> Result<Option<AsyncEvent>> {
        self.drain_events()?;
        for index in self.state.first_with_connection_event..self.tables.qps.len() {
            let qp = self.tables.qps.at(index)?;
            if qp.generation != 0
                && let Some(report) = take_first(&QP_EVENTS, &mut qp.connection_events)
            {
                self.state.first_with_connection_event = index;
                return Ok(Some(report(qp.handle(index))));
            }
        }
        self.state.first_with_connection_event = u32::MAX;
        Ok(None)
    }

    pub(crate) fn next_async_event(&mut self) -> Result<Option<AsyncEvent>> {
        self.drain_events()?;
        let cqs = self.tables.cqs.len();
        for place in self.state.first_with_event..cqs.wrapping_add(self.tables.qps.len()) {
            let event = match place.checked_sub(cqs) {
                None => {
                    let cq = self.tables.cqs.at(place)?;
                    take_first(&CQ_EVENTS, &mut cq.events).map(|report| report(cq.handle(place)))
                }
                Some(..SPECIAL_QPS) => None,
                Some(index) => {
                    let qp = self.tables.qps.at(index)?;
                    take_first(&QP_EVENTS, &mut qp.events).map(|report| report(qp.handle(index)))
                }
            };
            if event.is_some() {
                self.state.first_with_event = place;
                return Ok(event);
            }
        }
        self.state.first_with_event = u32::MAX;
        Ok(None)
    }
}
