//! Queue pairs: what the card keeps beside the engine's state, and the commands that change it.

use mad_core::driver::Interface;
use mad_core::qp::QpState;
use mad_core::verbs::QpStatus;
use mad_core::wire::{Mtu, Qpn};

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits};
use super::command::{Answer, Command, Failure, status};
use super::context::{QpMailbox, field};
use super::eq::{Event, QpEventType};
use super::port::offers_port;
use super::query::LOG_MAX_WQES;
use super::table::unknown;
use super::wqe::Link;
use super::{Bus, Card};
use crate::device::transport::{Queue, Service};

/// Bits of a command's input modifier, above the QP's number.
const IS_EE_CONTEXT: u32 = 24;
const REPORT_DRAINED: u32 = 31;
/// A bit of ERR2RST's op modifier.
const FROM_ANY_STATE: u32 = 1;
/// A real card leaves WQEs in the host's memory. The model copies them, and many QPs can share one
/// ring, so without this a small guest could take any amount of memory (policy).
const MOST_LOAD: u32 = 1 << 23;

#[derive(Clone, Copy)]
pub(super) struct WorkQueue {
    pub(super) cqn: u32,
    pub(super) signals_all: bool,
    /// The WQEs that the engine holds.
    pub(super) outstanding: u32,
    /// What they cost the simulator, in units of about 32 bytes.
    pub(super) load: u32,
    /// The address of the one that was posted last.
    pub(super) newest: u32,
}

impl WorkQueue {
    pub(super) fn new(cqn: u32, signals_all: bool) -> Self {
        Self { cqn, signals_all, outstanding: 0, load: 0, newest: 0 }
    }

    /// Counts a WQE that is posted, here and in the card's whole load.
    pub(super) fn take(&mut self, link: Link, whole: &mut u32) -> Result<(), Breach> {
        Rule::WorkQueueOverflow.unless(self.outstanding < 1 << LOG_MAX_WQES, "it is full")?;
        Rule::WorkQueueOverflow.unless(*whole < MOST_LOAD, "the model holds all that it can")?;
        *whole += load_of(link);
        self.load += load_of(link);
        (self.outstanding, self.newest) = (self.outstanding + 1, link.address);
        Ok(())
    }

    pub(super) fn retire(&mut self, link: Link, whole: &mut u32) {
        *whole -= load_of(link);
        self.load -= load_of(link);
        self.outstanding -= 1;
    }
}

fn load_of(link: Link) -> u32 {
    4 + u32::from(link.size)
}

/// A QP that is not in RESET.
#[derive(Clone, Copy)]
pub(super) struct QueuePair {
    pub(super) service: Service,
    pub(super) pd: u32,
    pub(super) uar_page: u32,
    /// The upper half of every WQE's address.
    pub(super) wqe_base: u32,
    pub(super) wqe_key: u32,
    pub(super) send: WorkQueue,
    pub(super) receive: WorkQueue,
    /// The shared queue that stands in for `receive`, but for its CQ.
    pub(super) srqn: Option<u32>,
    pub(super) reports_drained: bool,
}

impl QueuePair {
    pub(super) fn queue(&mut self, queue: Queue) -> &mut WorkQueue {
        match queue {
            Queue::Send => &mut self.send,
            Queue::Receive => &mut self.receive,
        }
    }

    /// The fields that mean nothing to its service.
    fn ignored_fields(&self) -> u32 {
        let connection = field::PEER | field::ROUTE | field::ALTERNATE_PATH | field::MIGRATION;
        match self.service {
            Service::Rc | Service::Uc => 0,
            Service::Ud => connection,
            Service::Management(..) => connection | field::PORT,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transition {
    InitToInit,
    InitToRtr,
    RtrToRts,
    RtsToRts,
    SqeToRts,
    RtsToSqd,
    SqdToSqd,
    SqdToRts,
}

impl Transition {
    /// The states before and after, and the fields that count whatever the mask says.
    fn rule(self) -> (QpState, QpState, u32) {
        use QpState::{Init, Rtr, Rts, Sqd, Sqe};
        const RESPONDER: u32 =
            field::PEER | field::ROUTE | field::RESPONDER_RESOURCES | field::RNR_TIMER;
        const RETRIES: u32 = field::TIMEOUT | field::RETRY_COUNT | field::RNR_RETRY_COUNT;
        match self {
            Self::InitToInit => (Init, Init, 0),
            Self::InitToRtr => (Init, Rtr, RESPONDER),
            Self::RtrToRts => (Rtr, Rts, field::SEND_PSN | field::INITIATOR_DEPTH | RETRIES),
            Self::RtsToRts => (Rts, Rts, 0),
            Self::SqeToRts => (Sqe, Rts, 0),
            Self::RtsToSqd => (Rts, Sqd, 0),
            Self::SqdToSqd => (Sqd, Sqd, 0),
            Self::SqdToRts => (Sqd, Rts, 0),
        }
    }
}

fn qpn_of(command: &Command) -> Result<Qpn, Breach> {
    Rule::BadParameter.unless(!bit(command.modifier, IS_EE_CONTEXT), "RD is not offered")?;
    Ok(Qpn::new(command.modifier))
}

fn wrong_state(state: QpState) -> Breach {
    Rule::WrongQpState.broken(format!("the QP is in {state}"))
}

impl Card {
    pub(super) fn find_qp(&self, qpn: Qpn) -> Option<(QueuePair, QpStatus)> {
        Some((*self.hca.qps.get(qpn.get())?, self.hca.engine.status(qpn)?))
    }

    pub(super) fn place_special_qps(&mut self, _: &mut dyn Bus, command: &Command) -> Answer {
        let first = bits(command.modifier, 23, 0);
        Rule::BadParameter.unless(first.is_multiple_of(2), "the first number must be even")?;
        if first != 0 {
            self.hca.qps.check_vacant(first)?;
        }
        let place = self.hca.special_qps.get_mut(command.op_modifier as usize);
        *place.ok_or_else(|| Rule::UnknownCommand.broken("raw QPs are not offered"))? =
            (first != 0).then_some(first);
        Ok(0)
    }

    fn special_service(&self, qpn: Qpn) -> Option<Service> {
        let kind = self.hca.special_qps.iter().position(|&first| first == Some(qpn.get() & !1))?;
        Some(Service::Management(1 + (qpn.get() & 1) as u8, [Interface::Smi, Interface::Gsi][kind]))
    }

    pub(super) fn create_qp(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        const REQUIRED: u32 = field::PORT | field::PKEY_INDEX | field::QKEY | field::MIGRATION;
        const RIGHTS: u32 = field::REMOTE_READ | field::REMOTE_WRITE | field::REMOTE_ATOMIC;
        let qpn = qpn_of(command)?;
        if let Some((_, status)) = self.find_qp(qpn) {
            return Err(wrong_state(status.state()).into());
        }
        let mailbox = QpMailbox(self.inbox(bus, command)?);
        let qp = mailbox.queue_pair(self.special_service(qpn))?;
        for cqn in [qp.send.cqn, qp.receive.cqn] {
            self.hca.cqs.get(cqn).ok_or_else(|| unknown("CQ", cqn))?;
        }
        if let Some(srqn) = qp.srqn {
            self.hca.srqs.get(srqn).ok_or_else(|| unknown("SRQ", srqn))?;
        }
        let mut status = QpStatus::new(QpState::Init).with_path_mtu(Mtu::BYTES_2048);
        if let Service::Management(port, _) = qp.service {
            Rule::BadParameter
                .unless(offers_port(&self.chip, port), "the card has no such port")?;
            status = status.with_port(port);
        }
        let status =
            mailbox.merge(status, (REQUIRED | RIGHTS) & !qp.ignored_fields(), &self.chip)?;
        self.hca.qps.insert(qpn.get(), qp)?;
        self.hca.engine.create(qpn, qp.service);
        if let Some(srqn) = qp.srqn {
            self.hca.engine.share_receives(qpn, srqn);
        }
        self.with_engine(bus, |engine, env| engine.modify(env, qpn, &status));
        Ok(0)
    }

    pub(super) fn modify_qp(
        &mut self,
        bus: &mut dyn Bus,
        command: &Command,
        transition: Transition,
    ) -> Answer {
        let (qpn, (from, to, required)) = (qpn_of(command)?, transition.rule());
        let (qp, before) = self.find_qp(qpn).ok_or_else(|| wrong_state(QpState::Reset))?;
        match before.state() {
            state if state == from => {}
            // The card enters these by itself, so the driver may not know yet.
            QpState::Sqe | QpState::Error => return Err(Failure::Status(status::BAD_QP_STATE)),
            state => return Err(wrong_state(state).into()),
        }
        let mut after = before.with_state(to);
        if transition != Transition::RtsToSqd {
            let mailbox = QpMailbox(self.inbox(bus, command)?);
            let fields = (required | mailbox.optional_fields()) & !qp.ignored_fields();
            after = mailbox.merge(after, fields, &self.chip)?;
        } else if let Some(qp) = self.hca.qps.get_mut(qpn.get()) {
            qp.reports_drained = bit(command.modifier, REPORT_DRAINED);
        }
        self.with_engine(bus, |engine, env| engine.modify(env, qpn, &after));
        Ok(0)
    }

    pub(super) fn flush_qp(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let qpn = qpn_of(command)?;
        self.find_qp(qpn).ok_or_else(|| wrong_state(QpState::Reset))?;
        self.with_engine(bus, |engine, env| engine.fail(env, qpn));
        Ok(0)
    }

    /// Puts a QP in ERR for a reason that no CQE can carry, and tells the driver by an event.
    pub(super) fn fail_qp(&mut self, bus: &mut dyn Bus, qpn: Qpn) {
        if self.hca.engine.status(qpn).is_some_and(|status| status.state() != QpState::Error) {
            self.with_engine(bus, |engine, env| engine.fail(env, qpn));
            self.raise(bus, Event::Qp(qpn, QpEventType::Fatal));
        }
    }

    fn describe_qp(&self, qpn: Qpn) -> Result<QpMailbox, Breach> {
        match self.find_qp(qpn) {
            Some((qp, status)) => Ok(QpMailbox::describing(qpn, &qp, &status, &self.chip)),
            None => self
                .hca
                .qps
                .check_vacant(qpn.get())
                .map(|()| QpMailbox([0; size_of::<QpMailbox>()])),
        }
    }

    pub(super) fn query_qp(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let mailbox = self.describe_qp(qpn_of(command)?)?;
        self.outbox(bus, command, &mailbox.0)
    }

    /// Posted work is discarded, and CQEs that have been written stay.
    pub(super) fn reset_qp(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let qpn = qpn_of(command)?;
        let mailbox = self.describe_qp(qpn)?;
        let state = self.find_qp(qpn).map_or(QpState::Reset, |(_, status)| status.state());
        if state != QpState::Error && !bit(command.op_modifier, FROM_ANY_STATE) {
            return Err(wrong_state(state).into());
        }
        self.hca.load -= self.hca.qps.get(qpn.get()).map_or(0, |qp| qp.send.load + qp.receive.load);
        self.hca.qps.remove(qpn.get());
        self.hca.engine.destroy(qpn);
        self.optional_outbox(bus, command, &mailbox.0)
    }
}
