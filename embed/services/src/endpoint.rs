//! One end of a connection: an RC queue pair and its buffers.

use mad_core::driver::{Driver, DriverError, WorkId};
use mad_core::qp::{Access, QpType};
use mad_core::verbs::{Cq, Pd, Qp, QpConfig, ReceiveWork, Region, SendWork, Verbs, WorkCompletion};

use crate::MESSAGE_LEN;

/// Each has at most one work request, whose id is the buffer's number.
pub(crate) const BUFFERS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Endpoint {
    pd: Pd,
    region: Region,
    pub(crate) cq: Cq,
    pub(crate) qp: Qp,
}

pub(crate) fn verbs(driver: &mut dyn Driver) -> Result<&mut dyn Verbs, DriverError> {
    driver.verbs().ok_or(DriverError::Unsupported("data queue pairs"))
}

impl Endpoint {
    /// On an error nothing is left allocated.
    pub(crate) fn create(driver: &mut dyn Driver) -> Result<Self, DriverError> {
        let verbs = verbs(driver)?;
        let pd = verbs.alloc_pd()?;
        let region = verbs.alloc_region(pd, BUFFERS * MESSAGE_LEN, Access::LOCAL_WRITE);
        let cq = verbs.create_cq(BUFFERS);
        let endpoint = region.and_then(|region| {
            let config = QpConfig::new(QpType::Rc, pd, cq?);
            let qp =
                verbs.create_qp(&config.with_send_depth(BUFFERS).with_receive_depth(BUFFERS))?;
            Ok(Self { pd, region, cq: cq?, qp })
        });
        endpoint.inspect_err(|_| release(verbs, pd, region.ok(), cq.ok()))
    }

    pub(crate) fn destroy(self, driver: &mut dyn Driver) {
        let Ok(verbs) = verbs(driver) else { return };
        let _ = verbs.destroy_qp(self.qp);
        release(verbs, self.pd, Some(self.region), Some(self.cq));
    }

    /// The driver lends them only while no work request is posted.
    pub(crate) fn buffers<'a>(
        &self,
        verbs: &'a mut dyn Verbs,
    ) -> Result<&'a mut [[u8; MESSAGE_LEN]], DriverError> {
        Ok(verbs.region_bytes(self.region)?.as_chunks_mut().0)
    }

    pub(crate) fn receive(&self, verbs: &mut dyn Verbs, buffer: usize) -> Result<(), DriverError> {
        let into = [self.region.segment(buffer * MESSAGE_LEN, MESSAGE_LEN as u32)];
        verbs.post_recv(self.qp, &[ReceiveWork::new(WorkId::new(buffer as u64), &into)]).map(drop)
    }

    pub(crate) fn send(
        &self,
        verbs: &mut dyn Verbs,
        buffer: usize,
        len: u32,
    ) -> Result<(), DriverError> {
        let from = [self.region.segment(buffer * MESSAGE_LEN, len)];
        // An empty message has no segment.
        let from = &from[..usize::from(len != 0)];
        verbs.post_send(self.qp, &[SendWork::send(WorkId::new(buffer as u64), from)]).map(drop)
    }

    pub(crate) fn completions(
        &self,
        verbs: &mut dyn Verbs,
    ) -> Result<impl Iterator<Item = WorkCompletion> + use<>, DriverError> {
        let mut completions = [WorkCompletion::default(); BUFFERS];
        let count = verbs.poll_cq(self.cq, &mut completions)?;
        Ok(completions.into_iter().take(count))
    }
}

/// Users go before what they use. Only a failed device refuses, and its restart releases everything.
fn release(verbs: &mut dyn Verbs, pd: Pd, region: Option<Region>, cq: Option<Cq>) {
    let _ = cq.map(|cq| verbs.destroy_cq(cq));
    let _ = region.map(|region| verbs.free_region(region));
    let _ = verbs.dealloc_pd(pd);
}
