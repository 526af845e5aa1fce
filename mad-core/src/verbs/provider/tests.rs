//! The tables with no device behind them. The conformance suite has the rest, on both drivers.

use super::*;
use crate::driver::{DriverError, Users, WorkId};
use crate::qp::{Access, QpState, QpType};
use crate::verbs::{
    AsyncEvent, Cq, DeviceLimits, Handle, Pd, QpConfig, ReceiveWork, Region, RemoteAddress,
    SrqConfig,
};
use crate::wire::Qpn;

struct Bare;

impl Provider for Bare {
    type Region = ();
    type AddressHandle = ();
    type Cq = ();
    type Srq = ();
    type Qp = ();
}

fn with_objects(test: impl FnOnce(Objects<'_, Bare>)) {
    let limits = DeviceLimits::new(1).with_max_queue_depth(16).with_max_srq_depth(4);
    let slots = Slots {
        pds: &mut [Slot::EMPTY; 2],
        regions: &mut [Slot::EMPTY; 2],
        address_handles: &mut [],
        cqs: &mut [Slot::EMPTY; 3],
        srqs: &mut [Slot::EMPTY],
        qps: &mut [Slot::EMPTY],
        holds: &mut [HoldSlot::EMPTY; 3],
    };
    test(Objects::new(&mut State::new(limits.with_max_srq_segments(2), 7), slots));
}

fn region(objects: &mut Objects<'_, Bare>, pd: Pd, backing: Backing) -> Region {
    let make = |_| Ok((RemoteAddress::new(0, 0), ()));
    objects.create_region(pd, 64, Access::LOCAL_WRITE, backing, make).unwrap()
}

#[test]
fn a_forged_handle_never_names_a_live_object() {
    with_objects(|mut objects| {
        let live = objects.create_cq(1, |_| Ok(())).unwrap().handle();
        for (index, generation) in [(1, 0), (3, 0), (u32::MAX, 0), (0, 1), (0, u32::MAX)] {
            let forged = Cq::new(Handle::new(index, live.generation().wrapping_add(generation)));
            assert_eq!(objects.destroy_cq(forged), Err(DriverError::Stale("completion queue")));
            objects.raise(AsyncEvent::Completion(forged));
        }
        assert_eq!((objects.poll_event(), objects.destroy_cq(Cq::new(live))), (None, Ok(())));
    });
}

#[test]
fn an_object_that_the_hardware_refuses_takes_no_slot() {
    with_objects(|mut objects| {
        assert_eq!(objects.create_cq(1, |_| Err(DriverError::Again)), Err(DriverError::Again));
        let made = [(); 4].map(|()| objects.create_cq(1, |_| Ok(())).is_ok());
        assert_eq!(made, [true, true, true, false]);
    });
}

#[test]
fn events_keep_their_order_merge_and_end_with_their_object() {
    with_objects(|mut objects| {
        let [a, b, c] = [(); 3].map(|()| objects.create_cq(1, |_| Ok(())).unwrap());
        [c, b, a, c].into_iter().for_each(|cq| objects.raise(AsyncEvent::Completion(cq)));
        objects.destroy_cq(b).unwrap();
        let successor = objects.create_cq(1, |_| Ok(())).unwrap();
        let expected = [Some(c), Some(a), None].map(|cq| cq.map(AsyncEvent::Completion));
        assert_eq!([(); 3].map(|()| objects.poll_event()), expected);
        objects.raise(AsyncEvent::CqFailed(successor));
        assert_eq!(objects.poll_event(), Some(AsyncEvent::CqFailed(successor)));
    });
}

#[test]
fn a_connection_event_goes_to_one_owner() {
    with_objects(|mut objects| {
        let (pd, cq) = (objects.alloc_pd().unwrap(), objects.create_cq(1, |_| Ok(())).unwrap());
        let qp = objects.create_qp(&QpConfig::new(QpType::Rc, pd, cq), |_| Ok((Qpn::new(9), ())));
        let (qp, event) = (qp.unwrap(), qp.ok().map(AsyncEvent::PathMigrated));
        for (state, expected) in [(QpState::Rts, [None, event]), (QpState::Reset, [event, None])] {
            let object = objects.qps.get(qp).unwrap();
            object.claim_connection();
            object.set_state(state);
            objects.raise(AsyncEvent::PathMigrated(qp));
            assert_eq!([objects.poll_event(), objects.poll_connection_event()], expected);
        }
    });
}

#[test]
fn a_request_that_is_refused_halfway_holds_nothing() {
    with_objects(|mut objects| {
        let pd = objects.alloc_pd().unwrap();
        let [a, b] = [(); 2].map(|()| region(&mut objects, pd, Backing::Allocated));
        let srq = objects.create_srq(&SrqConfig::new(pd, 4).with_max_segments(2), |_| Ok(()));
        let mut hold = |segments: &[_]| {
            objects.hold_srq_receive(srq.unwrap(), &ReceiveWork::new(WorkId::new(1), segments))
        };
        assert!(matches!(hold(&[b.all(), a.segment(1, 64)]), Err(DriverError::Invalid(_))));
        let holds = hold(&[a.all(); 2]).unwrap();
        assert!(matches!(hold(&[b.all(); 2]), Err(DriverError::Exhausted(_))));
        assert_eq!(objects.destroy_region(b, Backing::Allocated), Ok(()));
        let in_use = DriverError::InUse("region", Users::NONE.with_work_requests(1));
        assert_eq!(objects.destroy_region(a, Backing::Allocated), Err(in_use));
        objects.release(holds);
        assert_eq!(objects.destroy_region(a, Backing::Allocated), Ok(()));
    });
}

#[test]
fn only_registered_memory_outlasts_a_reset() {
    with_objects(|mut objects| {
        let pd = objects.alloc_pd().unwrap();
        let [gone, kept] =
            [Backing::Allocated, Backing::Registered].map(|kind| region(&mut objects, pd, kind));
        objects.clear();
        let successor = objects.alloc_pd().unwrap();
        assert!(objects.regions.get(gone).is_err());
        assert!(!objects.regions.get(kept).unwrap().permits(successor, Access::NONE));
        assert_eq!(objects.destroy_region(kept, Backing::Registered), Ok(()));
        assert_eq!(objects.dealloc_pd(successor), Ok(()));
    });
}
