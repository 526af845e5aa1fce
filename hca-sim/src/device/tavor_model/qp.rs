//! The table of queue pairs, and the checks of the commands that change them.

use hca_soft::transport::check_migration_state;
use mad_core::driver::Interface;
use mad_core::qp::QpState;
use mad_core::verbs::QpStatus;
use mad_core::wire::{Mtu, Qpn};

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits};
use super::command::{Answer, Command, Failure, Status};
use super::context::{QpMailbox, QueuePair, field};
use super::port::offers_port;
use super::query::QPS;
use super::table::Table;
use super::work_queue::Work;
use crate::device::transport::Service;

/// Bits of a command's input modifier, above the QP's number.
const IS_EE_CONTEXT: u32 = 24;
const REPORT_DRAINED: u32 = 31;
/// A bit of ERR2RST's op modifier.
const FROM_ANY_STATE: u32 = 1;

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

#[derive(Default)]
pub(super) struct QueuePairs {
    table: Table<QueuePair>,
    /// The numbers that stand for port 1's QP0 and QP1; port 2 has the next ones.
    special: [Option<u32>; 2],
}

impl QueuePairs {
    pub(super) fn new(log_len: u8) -> Self {
        Self { table: Table::new(log_len, 1 << QPS.log_reserved), special: [None; 2] }
    }

    pub(super) fn get(&self, qpn: Qpn) -> Option<&QueuePair> {
        self.table.get(qpn.get())
    }

    pub(super) fn get_mut(&mut self, qpn: Qpn) -> Option<&mut QueuePair> {
        self.table.get_mut(qpn.get())
    }

    pub(super) fn users_of(&self, cqn: u32) -> Vec<Qpn> {
        let users = self.table.iter().filter(|(_, qp)| qp.send.cqn == cqn || qp.receive.cqn == cqn);
        users.map(|(number, _)| Qpn::new(number)).collect()
    }

    pub(super) fn user_of_srq(&self, srqn: u32) -> Option<Qpn> {
        self.table.iter().find(|(_, qp)| qp.srqn == Some(srqn)).map(|(qpn, _)| Qpn::new(qpn))
    }

    /// The QP that a command names, unless it is in RESET.
    pub(super) fn find(
        &self,
        command: &Command,
        work: &Work,
    ) -> Result<(Qpn, QueuePair, QpStatus), Breach> {
        let qpn = qpn_of(command)?;
        let found = self.get(qpn).zip(work.engine.status(qpn));
        found.map(|(qp, status)| (qpn, *qp, status)).ok_or_else(|| wrong_state(QpState::Reset))
    }

    pub(super) fn place_special(&mut self, command: &Command) -> Answer {
        let first = bits(command.modifier, 23, 0);
        Rule::BadParameter.unless(first.is_multiple_of(2), "the first number must be even")?;
        if first != 0 {
            self.table.check_vacant(first)?;
        }
        let place = self.special.get_mut(command.op_modifier as usize);
        *place.ok_or_else(|| Rule::UnknownCommand.broken("raw QPs are not offered"))? =
            (first != 0).then_some(first);
        Ok(0)
    }

    fn special_service(&self, qpn: Qpn) -> Option<Service> {
        let kind = self.special.iter().position(|&first| first == Some(qpn.get() & !1))?;
        Some(Service::Management(1 + (qpn.get() & 1) as u8, [Interface::Smi, Interface::Gsi][kind]))
    }

    /// RST2INIT. It gives the status that the engine is to apply.
    pub(super) fn create(
        &mut self,
        io: &mut Io<'_>,
        command: &Command,
        work: &mut Work,
        check_queues: impl FnOnce(&QueuePair) -> Result<(), Breach>,
    ) -> Result<(Qpn, QpStatus), Breach> {
        const REQUIRED: u32 = field::PORT | field::PKEY_INDEX | field::QKEY | field::MIGRATION;
        const RIGHTS: u32 = field::REMOTE_READ | field::REMOTE_WRITE | field::REMOTE_ATOMIC;
        let qpn = qpn_of(command)?;
        if let Some(status) = work.engine.status(qpn) {
            return Err(wrong_state(status.state()));
        }
        let mailbox = QpMailbox(command.inbox(io)?);
        let qp = mailbox.queue_pair(self.special_service(qpn))?;
        check_queues(&qp)?;
        let mut status = QpStatus::new(QpState::Init).with_path_mtu(Mtu::BYTES_2048);
        if let Service::Management(port, _) = qp.service {
            Rule::BadParameter.unless(offers_port(io.chip, port), "the card has no such port")?;
            status = status.with_port(port);
        }
        let status = mailbox.merge(status, (REQUIRED | RIGHTS) & !qp.ignored_fields(), io.chip)?;
        self.table.insert(qpn.get(), qp)?;
        work.engine.create(qpn, qp.service);
        if let Some(srqn) = qp.srqn {
            work.engine.share_receives(qpn, srqn);
        }
        Ok((qpn, status))
    }

    /// Gives the status that the engine is to apply.
    pub(super) fn modify(
        &mut self,
        io: &mut Io<'_>,
        command: &Command,
        work: &Work,
        transition: Transition,
    ) -> Result<(Qpn, QpStatus), Failure> {
        let ((qpn, qp, before), (from, to, required)) =
            (self.find(command, work)?, transition.rule());
        match before.state() {
            state if state == from => {}
            // The card enters these by itself, so the driver may not know yet.
            QpState::Sqe | QpState::Error => return Err(Failure::Status(Status::BAD_QP_STATE)),
            state => return Err(wrong_state(state).into()),
        }
        let mut after = before.with_state(to);
        if transition != Transition::RtsToSqd {
            let mailbox = QpMailbox(command.inbox(io)?);
            let fields = (required | mailbox.optional_fields()) & !qp.ignored_fields();
            after = mailbox.merge(after, fields, io.chip)?;
            if fields & field::MIGRATION != 0 {
                // The card changes this state by itself, so the driver has broken no rule.
                check_migration_state(before.migration_state(), after.migration_state(), to)
                    .map_err(|_| Failure::Status(Status::of(Rule::BadParameter)))?;
            }
        } else if let Some(qp) = self.get_mut(qpn) {
            qp.reports_drained = bit(command.modifier, REPORT_DRAINED);
        }
        Ok((qpn, after))
    }

    fn describe(&self, io: &Io<'_>, qpn: Qpn, work: &Work) -> Result<QpMailbox, Breach> {
        match self.get(qpn).zip(work.engine.status(qpn)) {
            Some((qp, status)) => {
                let acked = work.engine.last_acknowledged(qpn);
                Ok(QpMailbox::describing(qpn, qp, (&status, acked), io.chip))
            }
            None => {
                self.table.check_vacant(qpn.get()).map(|()| QpMailbox([0; size_of::<QpMailbox>()]))
            }
        }
    }

    pub(super) fn query(&self, io: &mut Io<'_>, command: &Command, work: &Work) -> Answer {
        command.outbox(io, &self.describe(io, qpn_of(command)?, work)?.0)
    }

    /// Posted work is discarded, and CQEs that have been written stay.
    pub(super) fn reset(&mut self, io: &mut Io<'_>, command: &Command, work: &mut Work) -> Answer {
        let qpn = qpn_of(command)?;
        let mailbox = self.describe(io, qpn, work)?;
        let state = work.engine.status(qpn).map_or(QpState::Reset, |status| status.state());
        if state != QpState::Error && !bit(command.op_modifier, FROM_ANY_STATE) {
            return Err(wrong_state(state).into());
        }
        work.load -= self.get(qpn).map_or(0, |qp| qp.send.load + qp.receive.load);
        self.table.remove(qpn.get());
        work.engine.destroy(qpn);
        command.optional_outbox(io, &mailbox.0)
    }
}
