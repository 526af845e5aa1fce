//! What the cases of data QPs share: an Active port, a domain, and ways to make and watch QPs.

use mad_core::Route;
use mad_core::driver::{CompletionStatus, DriverError, WorkId};
use mad_core::qp::{
    Access, AckTimeout, Psn, QpAttributes, QpType, RetryCount, RnrRetryCount, RnrTimer, rc, uc, ud,
};
use mad_core::verbs::{
    AsyncEvent, Cq, DeviceLimits, Pd, Qp, QpConfig, ReceiveWork, Region, Segment, SendWork, Verbs,
    WorkCompletion,
};
use mad_core::wire::{Gid, Mtu, QKey};

use super::Rig;
use super::check::{Failure, Outcome, patiently};
use super::mad::Bench;

pub(super) const QKEY: QKey = QKey::new(0x1234_5678);
pub(super) const ALL_ACCESS: Access = Access::LOCAL_WRITE.union(REMOTE_ACCESS);
pub(super) const REMOTE_ACCESS: Access =
    Access::REMOTE_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_ATOMIC);
/// So close to the end that every case's PSNs wrap.
const FIRST_PSN: Psn = Psn::new(0xff_fffe);

pub(super) struct Lab<'a> {
    pub(super) rig: &'a mut dyn Rig,
    pub(super) port: u8,
    pub(super) route: Route,
    pub(super) gid: Gid,
    pub(super) pd: Pd,
    pub(super) limits: DeviceLimits,
}

/// A queue pair with a completion queue of its own.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) qp: Qp,
    pub(super) cq: Cq,
}

pub(super) fn id(number: u64) -> WorkId {
    WorkId::new(number)
}

pub(super) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn verbs_of(rig: &mut dyn Rig) -> &mut dyn Verbs {
    rig.driver().verbs().expect("these cases run only for a driver that has verbs")
}

impl<'a> Lab<'a> {
    pub(super) fn new(rig: &'a mut dyn Rig) -> Outcome<Self> {
        Self::on(Bench::active(rig)?)
    }

    pub(super) fn on(Bench { rig, lid, gid, .. }: Bench<'a>) -> Outcome<Self> {
        let (pd, limits) = (verbs_of(rig).alloc_pd()?, verbs_of(rig).limits());
        Ok(Self { port: rig.port(), rig, route: Route::to(lid), gid, pd, limits })
    }

    pub(super) fn verbs(&mut self) -> &mut dyn Verbs {
        verbs_of(self.rig)
    }

    pub(super) fn modify(
        &mut self,
        qp: Qp,
        change: impl Into<QpAttributes>,
    ) -> Result<(), DriverError> {
        let attributes = change.into();
        patiently(self.rig, |rig| verbs_of(rig).modify_qp(qp, &attributes))
    }

    pub(super) fn region(&mut self, contents: &[u8], access: Access) -> Outcome<Region> {
        let pd = self.pd;
        let region = self.verbs().alloc_region(pd, contents.len(), access)?;
        self.verbs().write_region(region, 0, contents)?;
        Ok(region)
    }

    pub(super) fn contents(&mut self, region: Region) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; region.size()];
        self.verbs().read_region(region, 0, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn end(&mut self, qp_type: QpType) -> Outcome<End> {
        let cq = self.verbs().create_cq(64)?;
        self.end_on(qp_type, cq)
    }

    pub(super) fn end_on(&mut self, qp_type: QpType, cq: Cq) -> Outcome<End> {
        let config = QpConfig::new(qp_type, self.pd, cq)
            .with_max_segments(self.limits.max_segments().min(3))
            .with_max_inline(self.limits.max_inline().min(32));
        Ok(End { qp: self.verbs().create_qp(&config)?, cq })
    }

    pub(super) fn datagram_end(&mut self) -> Outcome<End> {
        let end = self.end(QpType::Ud)?;
        self.ready_datagram(end.qp)?;
        Ok(end)
    }

    pub(super) fn ready_datagram(&mut self, qp: Qp) -> Outcome {
        self.modify(qp, ud::ResetToInit::new(self.port, 0, QKEY))?;
        self.modify(qp, ud::InitToRtr::new())?;
        Ok(self.modify(qp, ud::RtrToRts::new(FIRST_PSN))?)
    }

    pub(super) fn reliable_to_rtr(&mut self, qp: Qp, peer: Qp) -> Outcome {
        let depth = self.limits.max_responder_resources().min(4);
        self.modify(qp, rc::ResetToInit::new(self.port, 0, REMOTE_ACCESS))?;
        let to_rtr = rc::InitToRtr::new(
            self.route,
            Mtu::BYTES_256,
            peer.number(),
            FIRST_PSN,
            depth,
            RnrTimer::new(12),
        );
        Ok(self.modify(qp, to_rtr)?)
    }

    pub(super) fn reliable_to_rts(&mut self, qp: Qp, rnr_retries: u8) -> Outcome {
        let (timeout, depth) = (AckTimeout::new(8), self.limits.max_initiator_depth().min(4));
        let to_rts = rc::RtrToRts::new(
            FIRST_PSN,
            timeout,
            RetryCount::new(2),
            RnrRetryCount::new(rnr_retries),
            depth,
        );
        Ok(self.modify(qp, to_rts)?)
    }

    /// Two RC queue pairs that are connected to each other, with an MTU of 256.
    pub(super) fn reliable_pair(&mut self, rnr_retries: u8) -> Outcome<(End, End)> {
        let (a, b) = (self.end(QpType::Rc)?, self.end(QpType::Rc)?);
        for (own, peer) in [(a, b), (b, a)] {
            self.reliable_to_rtr(own.qp, peer.qp)?;
            self.reliable_to_rts(own.qp, rnr_retries)?;
        }
        Ok((a, b))
    }

    pub(super) fn unreliable_pair(&mut self) -> Outcome<(End, End)> {
        let (a, b) = (self.end(QpType::Uc)?, self.end(QpType::Uc)?);
        for (own, peer) in [(a, b), (b, a)] {
            self.modify(own.qp, uc::ResetToInit::new(self.port, 0, Access::REMOTE_WRITE))?;
            self.modify(
                own.qp,
                uc::InitToRtr::new(self.route, Mtu::BYTES_256, peer.qp.number(), FIRST_PSN),
            )?;
            self.modify(own.qp, uc::RtrToRts::new(FIRST_PSN))?;
        }
        Ok((a, b))
    }

    pub(super) fn post(&mut self, end: End, work: &[SendWork<'_>]) -> Outcome {
        expect_eq!(self.verbs().post_send(end.qp, work), Ok(work.len()));
        Ok(())
    }

    pub(super) fn receive(&mut self, end: End, number: u64, segments: &[Segment]) -> Outcome {
        expect_eq!(
            self.verbs().post_recv(end.qp, &[ReceiveWork::new(id(number), segments)]),
            Ok(1)
        );
        Ok(())
    }

    /// All that the queue has once the device is idle.
    pub(super) fn completions(&mut self, end: End) -> Outcome<Vec<WorkCompletion>> {
        self.rig.settle();
        let mut all = Vec::new();
        for _ in 0..1000 {
            let mut batch = [WorkCompletion::default(); 2];
            match self.verbs().poll_cq(end.cq, &mut batch)? {
                0 => return Ok(all),
                count => all.extend(&batch[..count]),
            }
        }
        Err(Failure::new("the completion queue never empties"))
    }

    pub(super) fn statuses(&mut self, end: End) -> Outcome<Vec<(u64, CompletionStatus)>> {
        Ok(self.completions(end)?.iter().map(|done| (done.id().get(), done.status())).collect())
    }

    pub(super) fn events(&mut self) -> Vec<AsyncEvent> {
        self.rig.settle();
        std::iter::from_fn(|| self.verbs().poll_event()).take(1000).collect()
    }

    pub(super) fn connection_events(&mut self) -> Vec<AsyncEvent> {
        self.rig.settle();
        std::iter::from_fn(|| self.verbs().poll_connection_event()).take(1000).collect()
    }
}
