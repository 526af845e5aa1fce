//! What exists from INIT_HCA until CLOSE_HCA. It takes doorbells and packets to the queues, and the
//! engine's reports to the CQs and EQs.

use mad_core::driver::CompletionStatus;
use mad_core::qp::QpState;
use mad_core::wire::Qpn;

use super::backend::{Backend, Report};
use super::board::Io;
use super::breach::{Breach, Rule};
use super::command::{Answer, Command};
use super::cq::{CompletionQueues, Delivery};
use super::cqe;
use super::doorbell::{Doorbell, Doorbells};
use super::eq::{CqError, Event, EventQueues, QpEventType};
use super::multicast::Groups;
use super::posting::Poster;
use super::qp::{QueuePairs, Transition};
use super::query::SRQS;
use super::ring::Entry;
use super::srq::SharedQueues;
use super::table::unknown;
use super::work_queue::Work;
use super::wqe::{Link, Tag};
use crate::device::chip::Arrival;
use crate::device::transport::{Done, Engine, Env, QpEvent, Queue, Service};
use crate::fault::Site;

/// The room for reports that is kept after a burst (policy).
const REPORTS_KEPT: usize = 16;

#[derive(Default)]
pub(super) struct Hca {
    pub(super) eqs: EventQueues,
    pub(super) cqs: CompletionQueues,
    pub(super) qps: QueuePairs,
    pub(super) srqs: SharedQueues,
    pub(super) groups: Groups,
    pub(super) doorbells: Doorbells,
    pub(super) work: Work,
    /// Whether a datagram's address vector must name the port of its QP.
    pub(super) checks_vector_port: bool,
    /// The byte order of the numbers that atomics change.
    pub(super) is_host_big_endian: bool,
    /// What the engine has said and the host has not been told. Empty between calls.
    pub(super) reports: Vec<(Qpn, Report)>,
}

impl Hca {
    /// Calls the engine. What it reports waits for [`Self::deliver_reports`].
    fn with_engine<T>(
        &mut self,
        io: &mut Io<'_>,
        call: impl FnOnce(&mut Engine, &mut Env<'_>) -> T,
    ) -> T {
        let mut backend = Backend {
            bus: io.bus,
            memory: io.memory,
            regions: io.regions,
            qps: &self.qps,
            srqs: &self.srqs,
            groups: &self.groups,
            breaches: io.breaches,
            reports: &mut self.reports,
            current: Qpn::default(),
            is_big_endian: self.is_host_big_endian,
        };
        call(&mut self.work.engine, &mut Env { now: io.now, chip: io.chip, host: &mut backend })
    }

    pub(super) fn receive(&mut self, io: &mut Io<'_>, arrival: &Arrival) {
        self.with_engine(io, |engine, env| engine.receive(env, arrival));
    }

    pub(super) fn run(&mut self, io: &mut Io<'_>) -> bool {
        self.with_engine(io, Engine::run)
    }

    pub(super) fn create_qp(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (qpn, status) = self.qps.create(io, command, &mut self.work, |qp| {
            self.cqs.query(qp.send.cqn)?;
            self.cqs.query(qp.receive.cqn)?;
            qp.srqn.map_or(Ok(()), |srqn| self.srqs.get(srqn).map(drop))
        })?;
        self.with_engine(io, |engine, env| engine.modify(env, qpn, &status));
        Ok(0)
    }

    pub(super) fn modify_qp(
        &mut self,
        io: &mut Io<'_>,
        command: &Command,
        to: Transition,
    ) -> Answer {
        let (qpn, status) = self.qps.modify(io, command, &self.work, to)?;
        self.with_engine(io, |engine, env| engine.modify(env, qpn, &status));
        Ok(0)
    }

    pub(super) fn flush_qp(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (qpn, ..) = self.qps.find(command, &self.work)?;
        self.with_engine(io, |engine, env| engine.fail(env, qpn));
        Ok(0)
    }

    /// Puts a QP in ERR for a reason that no CQE can carry, and tells the driver by an event.
    fn fail_qp(&mut self, io: &mut Io<'_>, qpn: Qpn) {
        if self.work.engine.status(qpn).is_some_and(|status| status.state() != QpState::Error) {
            self.with_engine(io, |engine, env| engine.fail(env, qpn));
            self.eqs.raise(io, Event::Qp(qpn, QpEventType::Fatal));
        }
    }

    pub(super) fn write_doorbell(&mut self, io: &mut Io<'_>, offset: u64, from: &[u8]) {
        let Some(doorbell) = io.breaches.check(self.doorbells.write(offset, from)).flatten() else {
            return;
        };
        let (name, result) = match doorbell.offset {
            0x10 => ("send", self.post(io, Queue::Send, doorbell)),
            0x18 if doorbell.queue_number() < 1 << SRQS.log_max => {
                ("SRQ", self.srqs.ring(io, &mut self.work, doorbell))
            }
            0x18 => ("receive", self.post(io, Queue::Receive, doorbell)),
            0x20 => ("CQ", self.cqs.ring(io, &mut self.eqs, doorbell)),
            0x28 => ("EQ", self.ring_eq(io, doorbell)),
            other => ("a", Err(Rule::UnknownDoorbell.broken(format!("none is at {other:#x}")))),
        };
        if let Err(breach) = result {
            let [first, second] = doorbell.words;
            io.breaches
                .record(breach.during(format_args!("{name} doorbell {first:08x} {second:08x}")));
        }
        self.deliver_reports(io);
    }

    fn ring_eq(&mut self, io: &mut Io<'_>, doorbell: Doorbell) -> Result<(), Breach> {
        if let Some(cqn) = self.eqs.ring(io, doorbell)? {
            self.cqs.acknowledge_event(io, &mut self.eqs, cqn);
        }
        Ok(())
    }

    fn post(&mut self, io: &mut Io<'_>, queue: Queue, doorbell: Doorbell) -> Result<(), Breach> {
        let qpn = Qpn::new(doorbell.queue_number());
        let qp = self.qps.get_mut(qpn).ok_or_else(|| unknown("QP", qpn.get()))?;
        doorbell.check_page(qp.uar_page)?;
        let has_queue = queue == Queue::Send || qp.srqn.is_none();
        Rule::UnknownObject.unless(has_queue, "the QP has an SRQ for a receive queue")?;
        let mut poster =
            Poster { qpn, qp, work: &mut self.work, checks_vector_port: self.checks_vector_port };
        let posted = match queue {
            Queue::Send => poster.post_sends(io, Link::in_send_doorbell(doorbell.words)),
            Queue::Receive => {
                let first = Link::in_receive_doorbell(doorbell.words[0]);
                poster.post_receives(io, first, doorbell.receive_count())
            }
        };
        posted.inspect_err(|_| self.fail_qp(io, qpn))
    }

    /// Tells the driver all that the engine has reported. That can fail a QP and so bring more
    /// reports, but only once for each QP.
    pub(super) fn deliver_reports(&mut self, io: &mut Io<'_>) {
        let mut next = 0;
        while let Some(&(qpn, report)) = self.reports.get(next) {
            next += 1;
            match report {
                Report::Done(done) => next += self.complete(io, qpn, &done, next),
                Report::Event(event) => self.raise_qp_event(io, qpn, event),
                Report::DmaFailed => self.fail_qp(io, qpn),
            }
        }
        self.reports.clear();
        self.reports.shrink_to(REPORTS_KEPT);
    }

    fn raise_qp_event(&mut self, io: &mut Io<'_>, qpn: Qpn, event: QpEvent) {
        let kind = match event {
            QpEvent::SendQueueDrained
                if !self.qps.get(qpn).is_some_and(|qp| qp.reports_drained) =>
            {
                return;
            }
            QpEvent::SendQueueDrained => QpEventType::Drained,
            QpEvent::Established => QpEventType::Established,
            QpEvent::PathMigrated => QpEventType::Migrated,
            QpEvent::MigrationFailed => QpEventType::MigrationFailed,
            QpEvent::InvalidRequest => QpEventType::InvalidRequest,
            QpEvent::AccessError => QpEventType::AccessError,
            QpEvent::LastReceive => QpEventType::LastReceive,
        };
        self.eqs.raise(io, Event::Qp(qpn, kind));
    }

    /// Writes the CQE for a WQE if one is due, and says how many of the reports from `next` on it
    /// stands for too.
    fn complete(&mut self, io: &mut Io<'_>, qpn: Qpn, done: &Done, next: usize) -> usize {
        let Some(qp) = self.qps.get_mut(qpn) else { return 0 };
        let has_failed = done.status != CompletionStatus::SUCCESS;
        let srqn = qp.srqn.filter(|_| done.queue == Queue::Receive);
        let (covered, doorbells) = match has_failed && srqn.is_none() {
            true => cqe::flushed_by(io, qpn, qp, done, &self.reports[next..]),
            false => (0, 0),
        };
        let (service, cqn) = (qp.service, qp.queue(done.queue).cqn);
        let mut srq = srqn.and_then(|srqn| self.srqs.get_mut(srqn).ok());
        let queue = srq.as_mut().map_or(qp.queue(done.queue), |srq| &mut srq.queue);
        for (_, report) in &self.reports[next - 1..next + covered] {
            if let Report::Done(done) = report {
                queue.retire(Tag::unpack(done.tag).link, &mut self.work.load);
            }
        }
        let at_limit = srqn.filter(|&srqn| {
            srq.is_some_and(|srq| srq.take_limit_event(self.work.engine.shared_len(srqn)))
        });
        if has_failed || Tag::unpack(done.tag).is_signaled {
            if let Service::Management(port, _) = service
                && io.chip.strike(port, Site::Completion, None).is_some()
            {
                let delivery = self.cqs.fail(io, &mut self.eqs, cqn, CqError::Overrun);
                self.fail_users_after(io, cqn, delivery);
            }
            let entry = cqe::encode(qpn, service, done, doorbells);
            if self.write_cqe(io, cqn, &entry, has_failed || done.solicited) != Delivery::Written {
                self.fail_qp(io, qpn);
            }
        }
        if let Some(srqn) = at_limit {
            self.eqs.raise(io, Event::SrqLimit { srqn });
        }
        covered
    }

    pub(super) fn write_cqe(
        &mut self,
        io: &mut Io<'_>,
        cqn: u32,
        entry: &Entry,
        is_solicited: bool,
    ) -> Delivery {
        let delivery = self.cqs.write(io, &mut self.eqs, cqn, entry, is_solicited);
        self.fail_users_after(io, cqn, delivery);
        delivery
    }

    fn fail_users_after(&mut self, io: &mut Io<'_>, cqn: u32, delivery: Delivery) {
        if delivery == Delivery::CqFailed {
            self.qps.users_of(cqn).into_iter().for_each(|qpn| self.fail_qp(io, qpn));
        }
    }
}
