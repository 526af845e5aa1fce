//! A data QP's queues and memory, as its transport sees them.

use mad_core::Address;
use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::verbs::{AsyncEvent, Cq, Qp, QpConfig, RemoteAddress};

use super::memory;
use super::objects::{Objects, wakes};
use super::storage::Queues;
use super::work::{Work, WorkSlot};
use crate::packet::copy;
use crate::transport::{Action, Event, Host, Received, Request, Resource};

pub(super) struct QpHost<'a, 'b> {
    pub(super) objects: &'a mut Objects<'b>,
    pub(super) queues: &'a mut Queues,
    pub(super) resources: &'a mut [Resource],
    pub(super) qp: Qp,
    pub(super) config: QpConfig,
    /// One of its completions has been lost, so the QP must enter ERR.
    pub(super) has_overrun: bool,
}

impl QpHost<'_, '_> {
    /// The slot of a send. The transport mostly asks for the oldest, or for the last or the next.
    fn find_send(&mut self, wanted: usize) -> Option<usize> {
        let first = (0, self.queues.sends.first);
        let start = self.queues.cursor.filter(|&(place, _)| place <= wanted);
        let (mut place, mut index) = start.unwrap_or(first);
        if wanted >= self.queues.sends.len.into() {
            return None;
        }
        while place < wanted {
            (place, index) = (place + 1, self.objects.work.get(usize::from(index))?.next);
            self.queues.cursor = Some((place, index));
        }
        Some(index.into())
    }

    /// Copies into the list of the work request in a slot.
    fn store(&mut self, slot: u16, offset: u32, from: &[u8]) -> Result<(), CompletionStatus> {
        let Objects { tables, work, bytes, .. } = self.objects;
        let end = offset.saturating_add(from.len() as u32);
        let slot = work.get(usize::from(slot)).filter(|slot| end <= slot.room);
        let holds = &slot.ok_or(CompletionStatus::LOCAL_LENGTH_ERROR)?.holds;
        memory::walk(tables, bytes, holds, offset..end, &mut |at, part| {
            copy(part, from.get(at..).unwrap_or_default());
        })
    }

    fn remote(&mut self, at: RemoteAddress, len: usize) -> Option<&mut [u8]> {
        let (Objects { tables, bytes, .. }, (index, offset)) =
            (&mut *self.objects, memory::place_of(at));
        tables.regions.at(index)?.device.part(bytes, offset, len)
    }

    /// Puts a work request that has ended on a completion queue.
    fn report(&mut self, cq: Cq, index: u16, status: CompletionStatus) -> Option<()> {
        let Objects { tables, work, .. } = self.objects;
        let slot = work.get_mut(usize::from(index))?;
        (slot.status, slot.qp) = (status, self.qp.handle().index() as u16);
        let queue = &mut tables.cqs.get(cq).ok()?.device;
        if queue.has_overrun || usize::from(queue.entries.len) >= queue.capacity {
            if !core::mem::replace(&mut queue.has_overrun, true) {
                tables.raise(AsyncEvent::CqFailed(cq));
            }
            tables.raise(AsyncEvent::QpFailed(self.qp));
            self.queues.lost.push(work, index);
            self.has_overrun = true;
            return None;
        }
        let is_woken = queue.armed.take_if(|notify| wakes(*notify, slot)).is_some();
        queue.entries.push(work, index);
        is_woken.then(|| tables.raise(AsyncEvent::Completion(cq)))
    }
}

impl Host for QpHost<'_, '_> {
    fn send(&mut self, index: usize) -> Option<Request> {
        let index = self.find_send(index)?;
        Some(match &self.objects.work.get(index)?.work {
            Work::Send(send) => send.request,
            _ => Request::new(Action::Write(RemoteAddress::new(0, 0)), 0),
        })
    }

    fn destination(&mut self) -> Option<Address> {
        let oldest = self.objects.work.get(usize::from(self.queues.sends.first))?;
        let Work::Send(send) = &oldest.work else { return None };
        let to = send.destination?;
        let route = self.objects.tables.address_handles.get(to.address_handle()).ok()?.device;
        Some(Address::new(route, to.qpn(), to.qkey()))
    }

    fn gather(
        &mut self,
        index: usize,
        offset: u32,
        into: &mut [u8],
    ) -> Result<(), CompletionStatus> {
        let (index, Objects { tables, work, bytes, .. }) =
            (self.find_send(index), &mut *self.objects);
        let slot =
            index.and_then(|index| work.get(index)).ok_or(CompletionStatus::GENERAL_ERROR)?;
        if let Work::Send(send) = &slot.work
            && let Some(inline) = &send.inline
        {
            copy(into, inline);
            return Ok(());
        }
        let wanted = offset..offset.saturating_add(into.len() as u32);
        memory::walk(tables, bytes, &slot.holds, wanted, &mut |at, part| {
            copy(into.get_mut(at..).unwrap_or_default(), part);
        })
    }

    fn scatter(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus> {
        self.store(self.queues.sends.first, offset, from)
    }

    fn complete_send(&mut self, status: CompletionStatus) {
        let (queues, has_failed) = (&mut *self.queues, status != CompletionStatus::SUCCESS);
        let Some((index, slot)) = queues.sends.pop(self.objects.work) else { return };
        queues.cursor = queues.cursor.and_then(|(place, at)| Some((place.checked_sub(1)?, at)));
        if has_failed {
            self.objects.tables.note_failure(self.qp);
        }
        match &mut slot.work {
            Work::Send(send) if send.is_signaled || has_failed => {
                send.earlier = queues.unsignaled.take();
                self.report(self.config.send_cq(), index, status);
            }
            Work::Send(_) => queues.unsignaled.push(self.objects.work, index),
            _ => {
                queues.has_probe = false;
                self.objects.free(index);
            }
        }
    }

    fn take_receive(&mut self) -> bool {
        let Objects { tables, work, .. } = self.objects;
        if let (0, Some(srq)) = (self.queues.receives.len, self.config.srq())
            && let Ok(queue) = tables.srqs.get(srq).map(|srq| &mut srq.device)
            && let Some((index, _)) = queue.waiting.pop(work)
        {
            self.queues.receives.push(work, index);
            if usize::from(queue.waiting.len) < queue.limit {
                queue.limit = 0;
                tables.raise(AsyncEvent::SrqLimitReached(srq));
            }
        }
        self.queues.receives.len != 0
    }

    fn fill(&mut self, offset: u32, from: &[u8]) -> Result<(), CompletionStatus> {
        self.store(self.queues.receives.first, offset, from)
    }

    fn complete_receive(&mut self, outcome: Result<&Received, CompletionStatus>) -> bool {
        let Some((index, WorkSlot { work, .. })) = self.queues.receives.pop(self.objects.work)
        else {
            return false;
        };
        match outcome {
            Ok(received) => *work = Work::Received(*received),
            Err(_) => self.objects.tables.note_failure(self.qp),
        }
        self.report(self.config.receive_cq(), index, outcome.err().unwrap_or_default());
        true
    }

    fn permits(&mut self, at: RemoteAddress, len: u32, need: Access) -> bool {
        memory::permits(&mut self.objects.tables, self.config.pd(), at, len, need)
    }

    fn read(&mut self, at: RemoteAddress, into: &mut [u8]) -> bool {
        self.remote(at, into.len()).map(|bytes| copy(into, bytes)).is_some()
    }

    fn write(&mut self, at: RemoteAddress, from: &[u8]) -> bool {
        self.remote(at, from.len()).map(|bytes| copy(bytes, from)).is_some()
    }

    fn resources(&mut self, _: usize) -> &mut [Resource] {
        self.resources
    }

    fn raise(&mut self, event: Event) {
        let is_wanted = match event {
            Event::SendQueueDrained => self.queues.notify_when_drained,
            Event::LastReceive => self.config.srq().is_some(),
            _ => true,
        };
        if is_wanted {
            self.objects.tables.raise(event.of(self.qp));
        }
    }
}
