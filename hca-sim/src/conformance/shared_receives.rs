//! The cases of shared receive queues.

use mad_core::driver::{CompletionStatus as Status, DriverError, Users};
use mad_core::qp::{Access, QpType, ToError, ToReset};
use mad_core::verbs::{AsyncEvent, QpConfig, ReceiveWork, Region, SendWork, Srq, SrqConfig};

use super::Rig;
use super::check::Outcome;
use super::lab::{End, Lab, id};

cases![
    qps_share_a_queue_and_are_polled_in_any_order,
    a_shared_queue_keeps_its_domain_and_its_regions,
    an_armed_shared_queue_fires_once,
    a_qp_that_fails_leaves_the_shared_receives_to_the_others,
    a_qp_that_ends_gives_its_unpolled_receives_back,
];

/// A queue of three receives, two senders, and the two QPs that take their messages from it.
struct Shared {
    srq: Srq,
    sink: Region,
    senders: [End; 2],
    receivers: [End; 2],
}

impl Shared {
    /// The queue and its region are in a domain of their own.
    fn new(lab: &mut Lab<'_>) -> Outcome<Self> {
        let (pd, verbs) = (lab.pd, lab.verbs());
        let own = verbs.alloc_pd()?;
        let srq = verbs.create_srq(&SrqConfig::new(own, 3))?;
        let sink = verbs.alloc_region(own, 64, Access::LOCAL_WRITE)?;
        let mut pair = || -> Outcome<_> {
            let (sender, cq) = (lab.end(QpType::Rc)?, lab.verbs().create_cq(8)?);
            let qp = lab.verbs().create_qp(&QpConfig::new(QpType::Rc, pd, cq).with_srq(srq))?;
            for (own, peer) in [(sender.qp, qp), (qp, sender.qp)] {
                lab.reliable_to_rtr(own, peer)?;
                lab.reliable_to_rts(own, 7)?;
            }
            Ok((sender, End { qp, cq }))
        };
        let (a, b) = (pair()?, pair()?);
        let shared = Self { srq, sink, senders: [a.0, b.0], receivers: [a.1, b.1] };
        (0..3).try_for_each(|number| shared.post(lab, number))?;
        Ok(shared)
    }

    /// Receive `n` has byte `n` of the sink.
    fn post(&self, lab: &mut Lab<'_>, number: u64) -> Result<(), DriverError> {
        let byte = [self.sink.segment(number as usize, 1)];
        lab.verbs().post_srq_recv(self.srq, &[ReceiveWork::new(id(number), &byte)]).map(drop)
    }

    fn send(&self, lab: &mut Lab<'_>, from: usize, byte: u8) -> Outcome {
        let source = lab.region(&[byte], Access::NONE)?;
        lab.post(self.senders[from], &[SendWork::send(id(99), &[source.all()])])?;
        expect_eq!(lab.statuses(self.senders[from])?, [(99, Status::SUCCESS)]);
        Ok(())
    }

    fn received(&self, lab: &mut Lab<'_>, at: usize) -> Outcome<Vec<u64>> {
        let completions = lab.completions(self.receivers[at])?;
        for done in &completions {
            expect_eq!(
                (done.status(), done.qpn()),
                (Status::SUCCESS, self.receivers[at].qp.number())
            );
        }
        Ok(completions.iter().map(|done| done.id().get()).collect())
    }
}

fn qps_share_a_queue_and_are_polled_in_any_order(rig: &mut dyn Rig) -> Outcome {
    let lab = &mut Lab::new(rig)?;
    let shared = Shared::new(lab)?;
    expect_match!(shared.post(lab, 3), Err(DriverError::Exhausted(_)));
    for first in [0, 3, 6, 9] {
        for (from, number) in [0, 1, 0].into_iter().zip(first..) {
            shared.send(lab, from, 100 + number as u8)?;
        }
        expect_eq!(shared.received(lab, 1)?, [first + 1]);
        shared.post(lab, first + 3)?;
        expect_eq!(shared.received(lab, 0)?, [first, first + 2]);
        (first + 4..first + 6).try_for_each(|number| shared.post(lab, number))?;
    }
    expect_eq!(
        lab.verbs().region_part(shared.sink, 0, 12)?.to_vec(),
        (100..112).collect::<Vec<u8>>()
    );
    Ok(())
}

fn a_shared_queue_keeps_its_domain_and_its_regions(rig: &mut dyn Rig) -> Outcome {
    let lab = &mut Lab::new(rig)?;
    let Shared { srq, sink, receivers, .. } = Shared::new(lab)?;
    let (limits, verbs) = (lab.limits, lab.verbs());
    let nothing = [ReceiveWork::new(id(1), &[])];
    expect_match!(verbs.post_recv(receivers[0].qp, &nothing), Err(DriverError::Invalid(_)));
    expect_eq!(verbs.destroy_srq(srq), Err(DriverError::InUse("SRQ", Users::NONE.with_qps(2))));
    receivers.iter().try_for_each(|end| verbs.destroy_qp(end.qp))?;
    expect_match!(verbs.free_region(sink), Err(DriverError::InUse(..)));
    verbs.destroy_srq(srq)?;
    verbs.free_region(sink)?;
    expect_match!(verbs.post_srq_recv(srq, &nothing), Err(DriverError::Stale(_)));

    let pd = verbs.alloc_pd()?;
    let config = SrqConfig::new(pd, 1);
    for refused in [
        config.with_depth(0),
        config.with_depth(limits.max_srq_depth() + 1),
        config.with_max_segments(limits.max_srq_segments() + 1),
    ] {
        expect_match!(verbs.create_srq(&refused), Err(DriverError::Invalid(_)));
    }
    verbs.create_srq(&config.with_max_segments(limits.max_srq_segments()))?;
    expect_match!(verbs.dealloc_pd(pd), Err(DriverError::InUse(..)));
    Ok(())
}

fn an_armed_shared_queue_fires_once(rig: &mut dyn Rig) -> Outcome {
    let lab = &mut Lab::new(rig)?;
    let shared = Shared::new(lab)?;
    expect_match!(lab.verbs().arm_srq(shared.srq, 4), Err(DriverError::Invalid(_)));
    lab.verbs().arm_srq(shared.srq, 2)?;
    for expected in [vec![], vec![AsyncEvent::SrqLimitReached(shared.srq)], vec![]] {
        shared.send(lab, 0, 1)?;
        expect_eq!(lab.events(), expected);
    }
    Ok(())
}

fn a_qp_that_fails_leaves_the_shared_receives_to_the_others(rig: &mut dyn Rig) -> Outcome {
    let lab = &mut Lab::new(rig)?;
    let shared = Shared::new(lab)?;
    lab.modify(shared.receivers[0].qp, ToError::new())?;
    expect_eq!(lab.events(), [AsyncEvent::LastReceive(shared.receivers[0].qp)]);
    shared.send(lab, 1, 1)?;
    expect_eq!([shared.received(lab, 0)?, shared.received(lab, 1)?], [vec![], vec![0]]);
    Ok(())
}

fn a_qp_that_ends_gives_its_unpolled_receives_back(rig: &mut dyn Rig) -> Outcome {
    let lab = &mut Lab::new(rig)?;
    for is_destroyed in [false, true] {
        let shared = Shared::new(lab)?;
        shared.send(lab, 0, 1)?;
        match is_destroyed {
            true => lab.verbs().destroy_qp(shared.receivers[0].qp)?,
            false => lab.modify(shared.receivers[0].qp, ToReset::new())?,
        }
        (2..5).try_for_each(|byte| shared.send(lab, 1, byte))?;
        expect_eq!(shared.received(lab, 1)?, [1, 2, 0]);
        expect_eq!(lab.verbs().region_bytes(shared.sink)?[..3], [4, 2, 3]);
    }
    Ok(())
}
