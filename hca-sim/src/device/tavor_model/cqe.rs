//! Turning the engine's reports into CQEs and events.

use mad_core::driver::{CompletionStatus, Interface};
use mad_core::wire::{Opcode, Qpn};

use super::backend::Report;
use super::bytes::put_word;
use super::eq::{CqError, Event, QpEventType};
use super::qp::QueuePair;
use super::ring::Entry;
use super::wqe::Tag;
use super::{Bus, Card};
use crate::device::transport::{Done, QpEvent, Queue, Service};
use crate::fault::Site;

/// The room for reports that is kept after a burst (policy).
const REPORTS_KEPT: usize = 16;

fn syndrome(status: CompletionStatus) -> u8 {
    match status {
        CompletionStatus::LOCAL_LENGTH_ERROR => 0x01,
        CompletionStatus::LOCAL_PROTECTION_ERROR => 0x04,
        CompletionStatus::FLUSHED => 0x05,
        CompletionStatus::BAD_RESPONSE => 0x10,
        CompletionStatus::LOCAL_ACCESS_ERROR => 0x11,
        CompletionStatus::REMOTE_INVALID_REQUEST => 0x12,
        CompletionStatus::REMOTE_ACCESS_ERROR => 0x13,
        CompletionStatus::REMOTE_OPERATION_ERROR => 0x14,
        CompletionStatus::RETRIES_EXCEEDED => 0x15,
        CompletionStatus::RNR_RETRIES_EXCEEDED => 0x16,
        // A local QP operation error.
        _ => 0x02,
    }
}

/// `doorbells` is the number of DBD links that an error CQE reaches across.
fn encode(qpn: Qpn, service: Service, done: &Done, doorbells: u16) -> Entry {
    let link = Tag::unpack(done.tag).link;
    let mut entry = Entry::default();
    put_word(&mut entry, 0, qpn.get());
    put_word(&mut entry, 24, link.name());
    if done.status != CompletionStatus::SUCCESS {
        put_word(&mut entry, 16, u32::from(syndrome(done.status)) << 24 | u32::from(doorbells));
        entry[28] = if done.queue == Queue::Send { 0xff } else { 0xfe };
        return entry;
    }
    put_word(&mut entry, 20, done.length);
    let Some((source, opcode)) = done.source else {
        (entry[28], entry[29]) = (link.opcode, 0x80);
        return entry;
    };
    put_word(&mut entry, 8, source.source_qp().get());
    put_word(&mut entry, 12, source.source_lid().get().into());
    entry[12] = source.service_level() << 4;
    entry[13] = u8::from(source.has_grh()) << 7 | source.path_bits();
    let (opcode, immediate) = match service {
        // The P_Key index has no field of its own, and passes for an immediate.
        Service::Management(_, Interface::Gsi) => {
            (Opcode::UD_SEND_ONLY_WITH_IMMEDIATE.get(), u32::from(source.pkey_index()) << 16)
        }
        _ => (opcode, done.immediate.unwrap_or(0)),
    };
    put_word(&mut entry, 16, immediate);
    entry[28] = opcode;
    entry
}

impl Card {
    /// Tells the driver all that the engine has reported. That can fail a QP and so bring more
    /// reports, but only once for each QP.
    pub(super) fn deliver_reports(&mut self, bus: &mut dyn Bus) {
        let mut next = 0;
        while let Some(&(qpn, report)) = self.hca.reports.get(next) {
            next += 1;
            match report {
                Report::Done(done) => next += self.complete(bus, qpn, &done, next),
                Report::Event(event) => self.pass_on(bus, qpn, event),
                Report::DmaFailed => self.fail_qp(bus, qpn),
            }
        }
        self.hca.reports.clear();
        self.hca.reports.shrink_to(REPORTS_KEPT);
    }

    fn pass_on(&mut self, bus: &mut dyn Bus, qpn: Qpn, event: QpEvent) {
        let reports_drained = self.hca.qps.get(qpn.get()).is_some_and(|qp| qp.reports_drained);
        let news = match event {
            QpEvent::SendQueueDrained if !reports_drained => return,
            QpEvent::SendQueueDrained => QpEventType::Drained,
            QpEvent::Established => QpEventType::Established,
            QpEvent::Migrated => QpEventType::Migrated,
            QpEvent::MigrationFailed => QpEventType::MigrationFailed,
            QpEvent::InvalidRequest => QpEventType::InvalidRequest,
            QpEvent::AccessError => QpEventType::AccessError,
            QpEvent::LastReceive => QpEventType::LastReceive,
        };
        self.raise(bus, Event::Qp(qpn, news));
    }

    /// Writes the CQE for a WQE if one is due, and says how many of the reports from `next` on it
    /// stands for too.
    fn complete(&mut self, bus: &mut dyn Bus, qpn: Qpn, done: &Done, next: usize) -> usize {
        let Some(mut qp) = self.hca.qps.get(qpn.get()).copied() else { return 0 };
        let has_failed = done.status != CompletionStatus::SUCCESS;
        let srqn = qp.srqn.filter(|_| done.queue == Queue::Receive);
        let (covered, doorbells) = match has_failed && srqn.is_none() {
            true => self.reach_of_error(bus, qpn, &qp, done, next),
            false => (0, 0),
        };
        let hca = &mut self.hca;
        let work = match srqn {
            Some(srqn) => hca.srqs.get_mut(srqn).map(|srq| &mut srq.work),
            None => hca.qps.get_mut(qpn.get()).map(|qp| qp.queue(done.queue)),
        };
        if let Some(work) = work {
            for (_, report) in &hca.reports[next - 1..next + covered] {
                if let Report::Done(done) = report {
                    work.retire(Tag::unpack(done.tag).link, &mut hca.load);
                }
            }
        }
        if has_failed || Tag::unpack(done.tag).is_signaled {
            let cqn = qp.queue(done.queue).cqn;
            if let Service::Management(port, _) = qp.service
                && self.chip.strike(port, Site::Completion, None).is_some()
            {
                self.fail_cq(bus, cqn, CqError::Overrun);
            }
            let entry = encode(qpn, qp.service, done, doorbells);
            if !self.write_cqe(bus, cqn, &entry, has_failed || done.solicited) {
                self.fail_qp(bus, qpn);
            }
        }
        if let Some(srqn) = srqn {
            self.check_srq_limit(bus, srqn);
        }
        covered
    }

    /// The WQEs after a failed one that its CQE flushes, and the DBD links among them.
    ///
    /// The driver finds them by their links. It always goes to the end of a chain, so those must
    /// get no CQE. It goes on to the next doorbell's if the count says so, which it may only where
    /// the link is there.
    fn reach_of_error(
        &self,
        bus: &mut dyn Bus,
        qpn: Qpn,
        qp: &QueuePair,
        failed: &Done,
        next: usize,
    ) -> (usize, u16) {
        let (mut covered, mut doorbells) = (0, 0);
        let mut last = Tag::unpack(failed.tag).link;
        for (other, report) in &self.hca.reports[next..] {
            let Report::Done(done) = report else { break };
            if (*other, done.queue) != (qpn, failed.queue) {
                break;
            }
            let link = Tag::unpack(done.tag).link;
            if link.has_doorbell {
                if doorbells == u16::MAX || !self.is_linked(bus, qp, last.address, link) {
                    break;
                }
                doorbells += 1;
            }
            (covered, last) = (covered + 1, link);
        }
        (covered, doorbells)
    }
}
