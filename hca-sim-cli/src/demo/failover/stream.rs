//! Numbered RC messages from one host to another, checked as they arrive.

use anyhow::{Result, ensure};
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::{Cq, Qp, QpConfig, ReceiveWork, Region, Segment, SendWork, WorkCompletion};

/// The messages under way at once.
const WINDOW: u64 = 8;
/// Several packets each, so that a failure can come in the middle of one.
const MESSAGE_LEN: usize = 5000;

#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) host: PortId,
    pub(super) qp: Qp,
    cq: Cq,
    buffers: Region,
}

fn offset_of(number: u64) -> usize {
    (number % WINDOW) as usize * MESSAGE_LEN
}

fn text_of(number: u64) -> Vec<u8> {
    format!("message {number:11}.").repeat(MESSAGE_LEN / 20).into()
}

impl End {
    pub(super) fn new(fabric: &mut Fabric, host: PortId) -> Result<Self> {
        let verbs = fabric.verbs(host);
        let (pd, cq) = (verbs.alloc_pd()?, verbs.create_cq(32)?);
        let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq))?;
        let buffers = verbs.alloc_region(pd, WINDOW as usize * MESSAGE_LEN, Access::LOCAL_WRITE)?;
        Ok(Self { host, qp, cq, buffers })
    }

    /// The same end with another QP, whose number is the next that its device gives.
    pub(super) fn renumbered(self, fabric: &mut Fabric) -> Result<Self> {
        let next = Self::new(fabric, self.host)?;
        fabric.verbs(self.host).destroy_qp(self.qp)?;
        Ok(next)
    }

    fn buffer(&self, number: u64) -> [Segment; 1] {
        [self.buffers.segment(offset_of(number), MESSAGE_LEN as u32)]
    }

    fn next_completion(&self, fabric: &mut Fabric) -> Result<Option<u64>> {
        let mut done = [WorkCompletion::default()];
        if fabric.verbs(self.host).poll_cq(self.cq, &mut done)? == 0 {
            return Ok(None);
        }
        let (number, status) = (done[0].id().get(), done[0].status());
        ensure!(status == CompletionStatus::SUCCESS, "message {number} failed: {status}");
        Ok(Some(number))
    }
}

#[derive(Default)]
pub(super) struct Stream {
    pub(super) sent: u64,
    pub(super) received: u64,
    acknowledged: u64,
}

impl Stream {
    pub(super) fn is_drained(&self) -> bool {
        self.acknowledged == self.sent && self.received == self.sent
    }

    /// Sends the next message, if the window has room.
    pub(super) fn send(&mut self, fabric: &mut Fabric, from: &End, to: &End) -> Result<()> {
        let (number, id) = (self.sent, WorkId::new(self.sent));
        if number - self.acknowledged.min(self.received) < WINDOW {
            fabric.verbs(to.host).post_recv(to.qp, &[ReceiveWork::new(id, &to.buffer(number))])?;
            let verbs = fabric.verbs(from.host);
            verbs.write_region(from.buffers, offset_of(number), &text_of(number))?;
            verbs.post_send(from.qp, &[SendWork::send(id, &from.buffer(number))])?;
            self.sent += 1;
        }
        Ok(())
    }

    pub(super) fn collect(&mut self, fabric: &mut Fabric, from: &End, to: &End) -> Result<()> {
        while from.next_completion(fabric)?.is_some() {
            self.acknowledged += 1;
        }
        while let Some(number) = to.next_completion(fabric)? {
            let mut text = vec![0; MESSAGE_LEN];
            fabric.verbs(to.host).read_region(to.buffers, offset_of(number), &mut text)?;
            ensure!(text == text_of(self.received), "message {} came out of turn", self.received);
            self.received += 1;
        }
        Ok(())
    }
}
