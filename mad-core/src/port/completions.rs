//! Drains the completion queue.

use super::arena::POLL_BATCH;
use super::queue::{Health, Work};
use super::records::{Phase, Progress};
use super::{Counter, Dispatcher, SendFailure};
use crate::driver::{Completion, CompletionStatus, Completions, Driver, Interface};

impl Dispatcher<'_> {
    /// Handles up to `budget` completions, and says how many.
    #[inline(never)]
    pub(super) fn drain_completions(&mut self, driver: &mut dyn Driver, budget: usize) -> usize {
        let inbox = core::mem::take(&mut self.tables.inbox);
        let mut entries = [Completion::default(); POLL_BATCH];
        let mut done = 0;
        while done < budget {
            let wanted = budget.wrapping_sub(done).min(POLL_BATCH);
            let mut batch = Completions::new(entries.get_mut(..wanted).unwrap_or_default(), inbox);
            let result = driver.poll_cq(self.state.config.number(), &mut batch);
            done = done.wrapping_add(batch.iter().len());
            for (completion, buffer) in batch.iter() {
                self.complete(driver, completion, buffer);
            }
            match result {
                Ok(()) if batch.room() == 0 && batch.iter().len() != 0 => {}
                Ok(()) => break,
                Err(error) => {
                    self.fail_port(driver, error);
                    break;
                }
            }
        }
        self.state.unfinished |= done >= budget;
        self.tables.inbox = inbox;
        done
    }

    #[inline]
    fn complete(&mut self, driver: &mut dyn Driver, completion: &Completion, buffer: &[u8]) {
        match Work::of(completion.id()) {
            Work::Send { slot, posting } => self.complete_send(slot, posting, completion),
            Work::Receive { interface, epoch } => {
                let queue = self.state.queue_mut(interface);
                if epoch != queue.epoch || queue.receives_posted == 0 {
                    return self.count(Counter::StrayCompletions);
                }
                queue.receives_posted = queue.receives_posted.wrapping_sub(1);
                if let Some(info) = completion.receive() {
                    self.note_progress(interface);
                    self.receive(driver, interface, info, buffer);
                } else {
                    // A receive error puts the QP in ERR, from which only a reset leads out.
                    self.count(Counter::ReceiveErrors);
                    self.fail_qp(interface);
                }
            }
        }
    }

    #[inline]
    fn complete_send(&mut self, index: u32, posting: u32, completion: &Completion) {
        let slot = self
            .used_slot(index)
            .filter(|slot| slot.phase == Phase::POSTED && slot.posting == posting);
        let Some(slot) = slot else { return self.count(Counter::StrayCompletions) };
        let (interface, progress) = (slot.interface(), slot.progress);
        let result = match completion.status() {
            CompletionStatus::SUCCESS => {
                self.count(Counter::Transmitted);
                self.note_progress(interface);
                Ok(())
            }
            CompletionStatus::FLUSHED if progress.contains(Progress::SETTLED) => Ok(()),
            CompletionStatus::FLUSHED => {
                let is_marked = progress.contains(Progress::MARKED) || completion.is_displaced();
                return self.complete_flushed(index, interface, is_marked);
            }
            status => {
                self.count(Counter::SendErrors);
                self.begin_resume(interface);
                Err(SendFailure::Hardware { status, vendor_code: completion.vendor_code() })
            }
        };
        self.detach(index);
        self.transmission_ended(index, result);
    }

    /// A flush is reposted if a recovery has marked it, or is about to. It never starts one.
    fn complete_flushed(&mut self, index: u32, interface: Interface, is_marked: bool) {
        let is_reprieved = match self.state.queue(interface).health {
            Health::Ready => is_marked,
            Health::Resuming { .. } => true,
            _ => false,
        };
        if !is_reprieved {
            return self.lose_flushed(index);
        }
        self.detach(index);
        self.tables.slots[index].phase = Phase::FLUSHED;
        self.state.queue_mut(interface).reposts.push_back(self.tables.slots, index);
    }

    #[inline]
    fn note_progress(&mut self, interface: Interface) {
        self.state.queue_mut(interface).attempts.forgive();
        self.state.reopen_attempts.forgive();
    }
}
