//! Runs the data QPs: hands them packets, and gives those that have work their turn on the link.

use mad_core::Instant;
use mad_core::driver::DriverError;
use mad_core::verbs::provider::Object;
use mad_core::verbs::{Handle, Qp};
use mad_core::wire::Qpn;

use super::host::QpHost;
use super::objects::Objects;
use super::storage::{Attachment, Context};
use super::work::END;
use crate::earliest;
use crate::transport::{Arrival, Discard, Host, PKeys, Progress, QueuePair, Transmit};

/// A QP's number has its index, and some of its generation so that an old peer's packets miss it.
pub(super) fn number_of(handle: Handle) -> Qpn {
    Qpn::new((handle.generation() % 0xff + 1) << 16 | handle.index())
}

pub(super) fn index_of(qpn: Qpn) -> u16 {
    qpn.get() as u16
}

/// Which QPs are to be advanced, and when.
#[derive(Debug)]
pub(super) struct Schedule {
    /// The first and the last of those that are ready, in turn.
    ready: Option<(u16, u16)>,
    /// Whether one of them may get further than when it last found the link full.
    pub(super) has_news: bool,
    /// No QP's deadline is earlier. When it comes, all are looked at.
    pub(super) deadline: Option<Instant>,
}

impl Schedule {
    pub(super) const IDLE: Self = Self { ready: None, has_news: false, deadline: None };

    pub(super) fn has_ready(&self) -> bool {
        self.ready.is_some()
    }

    fn push(&mut self, contexts: &mut [Context], index: u16) {
        let Some(Context { next_ready: next @ None, .. }) = contexts.get_mut(usize::from(index))
        else {
            return;
        };
        *next = Some(END);
        let (first, last) = self.ready.unwrap_or((index, END));
        if let Some(last) = contexts.get_mut(usize::from(last)) {
            last.next_ready = Some(index);
        }
        self.ready = Some((first, index));
    }

    fn pop(&mut self, contexts: &mut [Context]) -> Option<u16> {
        let (first, last) = self.ready?;
        let next = contexts.get_mut(usize::from(first))?.next_ready.take();
        self.ready = next.filter(|&next| next != END).map(|next| (next, last));
        Some(first)
    }
}

/// An HCA's data QPs and their objects, for one call.
pub(super) struct DataPath<'a> {
    pub(super) objects: Objects<'a>,
    pub(super) contexts: &'a mut [Context],
    pub(super) groups: &'a mut [Option<Attachment>],
    pub(super) schedule: &'a mut Schedule,
}

/// A QP that a caller names, as it was made, and its context.
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
pub(super) fn find<'a, 'b>(
    objects: &'a mut Objects<'_>,
    contexts: &'b mut [Context],
    qp: Qp,
) -> Result<(&'a mut Object<Qp, ()>, &'b mut Context), DriverError> {
    let context = contexts.get_mut(qp.handle().index() as usize);
    objects.tables.qps.get(qp).ok().zip(context).ok_or(DriverError::Stale("QP"))
}

impl DataPath<'_> {
    /// Has a QP advanced at the next poll.
    pub(super) fn wake(&mut self, index: u16) {
        self.schedule.push(self.contexts, index);
        self.schedule.has_news = true;
    }

    /// Calls the transport of the QP at an index, if there is one.
    pub(super) fn run(&mut self, index: u16, call: &mut dyn FnMut(&mut QueuePair, &mut dyn Host)) {
        let Some(object) = self.objects.tables.qps.at(index.into()) else { return };
        let (qp, config) = (object.id(), *object.config());
        let Some(Context { transport, queues, resources, .. }) =
            self.contexts.get_mut(usize::from(index))
        else {
            return;
        };
        let mut host = QpHost {
            objects: &mut self.objects,
            queues,
            resources,
            qp,
            config,
            has_overrun: false,
        };
        call(transport, &mut host);
        if host.has_overrun {
            transport.fail(&mut host);
        }
        self.schedule.deadline = earliest(self.schedule.deadline, transport.next_deadline());
    }

    pub(super) fn receive(
        &mut self,
        now: Instant,
        arrival: &Arrival<'_>,
        pkeys: &PKeys<'_>,
    ) -> Result<(), Discard> {
        let (qpn, mut outcome) = (arrival.headers.bth.destination_qp(), Err(Discard::NoQp));
        let deliver = &mut |transport: &mut QueuePair, host: &mut dyn Host| {
            if qpn == transport.number() || qpn == Qpn::MULTICAST {
                outcome = transport.receive(now, host, arrival, pkeys);
            }
        };
        if qpn != Qpn::MULTICAST {
            self.run(index_of(qpn), deliver);
            return outcome.map(|()| self.wake(index_of(qpn)));
        }
        for place in 0..self.groups.len() {
            if let Some(&Some((group, index))) = self.groups.get(place)
                && arrival.grh.is_some_and(|grh| grh.destination() == group)
            {
                self.run(index, deliver);
            }
        }
        outcome
    }

    /// Gives each QP that is ready or due one turn, and says how many were not held up by the link.
    pub(super) fn advance(&mut self, now: Instant, link: &mut dyn Transmit) -> usize {
        if self.schedule.deadline.take_if(|deadline| *deadline <= now).is_some() {
            for index in 0..self.contexts.len() {
                match self.contexts.get(index).and_then(|it| it.transport.next_deadline()) {
                    Some(deadline) if deadline <= now => self.wake(index as u16),
                    later => self.schedule.deadline = earliest(self.schedule.deadline, later),
                }
            }
        }
        self.schedule.has_news = false;
        let Some((first, last)) = self.schedule.ready else { return 0 };
        let mut finished = 0;
        while let Some(index) = self.schedule.pop(self.contexts) {
            let mut progress = Progress::Idle;
            self.run(index, &mut |transport, host| progress = transport.advance(now, host, link));
            if progress != Progress::Idle {
                self.schedule.push(self.contexts, index);
            }
            self.schedule.has_news |= progress == Progress::More;
            finished += usize::from(progress != Progress::Blocked);
            if index == last {
                break;
            }
        }
        // The first takes what room the link has, so another must be first next time.
        if self.schedule.ready.is_some_and(|(next, _)| next == first) {
            self.schedule.pop(self.contexts);
            self.schedule.push(self.contexts, first);
        }
        finished
    }
}
