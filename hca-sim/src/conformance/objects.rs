//! The cases of handles, regions, completion queues and attribute values.

use mad_core::driver::{CompletionStatus, DriverError, Users};
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, Psn, QpState, QpType, RnrTimer, ToError, ToReset, rc,
};
use mad_core::verbs::{AsyncEvent, Notify, ReceiveWork, SendWork, WorkCompletion};
use mad_core::wire::Mtu;

use super::Rig;
use super::check::{Failure, Outcome};
use super::lab::{ALL_ACCESS, Lab, id, pattern};

cases![
    teardown_in_the_wrong_order_names_what_is_alive,
    a_released_handle_is_stale_even_when_its_place_is_used_again,
    a_region_is_lent_only_while_the_device_cannot_touch_it,
    an_idle_part_is_lent_while_another_is_posted,
    the_callers_memory_is_used_in_place_or_given_back,
    the_bounds_of_a_region_are_checked,
    work_that_would_reach_other_memory_is_refused,
    legal_masks_with_illegal_values_are_refused,
    a_query_gives_back_what_was_set,
    reset_removes_only_its_own_completions,
    an_armed_queue_fires_once,
    an_overrun_is_reported,
];

fn users(result: Result<(), DriverError>) -> Option<Users> {
    match result {
        Err(DriverError::InUse(_, users)) => Some(users),
        _ => None,
    }
}

fn teardown_in_the_wrong_order_names_what_is_alive(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (pd, port, route) = (lab.pd, lab.port, lab.route);
    let end = lab.datagram_end()?;
    let region = lab.region(&[0; 64], Access::LOCAL_WRITE)?;
    lab.receive(end, 1, &[region.all()])?;
    lab.receive(end, 2, &[region.all()])?;
    let verbs = lab.verbs();
    let handle = verbs.create_ah(pd, port, &route)?;

    expect_eq!(
        users(verbs.dealloc_pd(pd)),
        Some(Users::NONE.with_qps(1).with_regions(1).with_address_handles(1))
    );
    expect_eq!(users(verbs.destroy_cq(end.cq)).map(|users| users.qps()), Some(1));
    expect_eq!(users(verbs.free_region(region)), Some(Users::NONE.with_work_requests(2)));
    verbs.destroy_qp(end.qp)?;
    verbs.free_region(region)?;
    verbs.destroy_cq(end.cq)?;
    expect_eq!(users(verbs.dealloc_pd(pd)), Some(Users::NONE.with_address_handles(1)));
    verbs.destroy_ah(handle)?;
    Ok(verbs.dealloc_pd(pd)?)
}

fn a_released_handle_is_stale_even_when_its_place_is_used_again(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (old, region) = (lab.end(QpType::Ud)?, lab.region(&[1], Access::LOCAL_WRITE)?);
    lab.verbs().destroy_qp(old.qp)?;
    lab.verbs().destroy_cq(old.cq)?;
    lab.verbs().free_region(region)?;
    let new = lab.datagram_end()?;
    lab.region(&[2], Access::LOCAL_WRITE)?;

    expect_match!(lab.modify(old.qp, ToReset::new()), Err(DriverError::Stale(_)));
    let verbs = lab.verbs();
    expect_match!(verbs.destroy_qp(old.qp), Err(DriverError::Stale(_)));
    expect_match!(
        verbs.poll_cq(old.cq, &mut [WorkCompletion::default()]),
        Err(DriverError::Stale(_))
    );
    expect_match!(verbs.region_bytes(region), Err(DriverError::Stale(_)));
    expect_match!(verbs.free_region(region), Err(DriverError::Stale(_)));
    expect_match!(
        verbs.post_recv(new.qp, &[ReceiveWork::new(id(1), &[region.all()])]),
        Err(DriverError::Stale(_))
    );
    Ok(())
}

fn a_region_is_lent_only_while_the_device_cannot_touch_it(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let pd = lab.pd;
    let source = lab.verbs().alloc_region(pd, 4, Access::NONE)?;
    expect_eq!(lab.verbs().region_bytes(source)?.to_vec(), [0; 4]);
    lab.verbs().region_bytes(source)?.copy_from_slice(b"ping");
    let sink = lab.region(&[0; 4], Access::LOCAL_WRITE)?;
    lab.receive(b, 1, &[sink.all()])?;
    lab.post(a, &[SendWork::send(id(2), &[source.all()])])?;
    lab.rig.settle();
    expect_match!(lab.verbs().region_bytes(source), Err(DriverError::InUse(..)));
    expect_match!(lab.verbs().region_bytes(sink), Err(DriverError::InUse(..)));

    lab.completions(a)?;
    lab.completions(b)?;
    expect_eq!(lab.verbs().region_bytes(sink)?.to_vec(), b"ping");
    lab.verbs().free_region(source)?;
    let exposed = lab.region(&[0; 8], ALL_ACCESS)?;
    expect_match!(lab.verbs().region_bytes(exposed), Err(_));
    Ok(())
}

fn an_idle_part_is_lent_while_another_is_posted(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let (source, sink) =
        (lab.region(b"ping", Access::NONE)?, lab.region(&[0; 12], Access::LOCAL_WRITE)?);
    lab.receive(b, 1, &[sink.segment(0, 4)])?;
    lab.receive(b, 2, &[sink.segment(4, 4)])?;
    lab.post(a, &[SendWork::send(id(3), &[source.all()])])?;
    lab.completions(b)?;
    expect_eq!(lab.verbs().region_part(sink, 0, 4)?.to_vec(), b"ping");
    expect_eq!(lab.verbs().region_part(sink, 8, 4)?.to_vec(), [0; 4]);
    for (offset, len) in [(0, 5), (7, 2), (5, 1), (0, 12)] {
        expect_match!(lab.verbs().region_part(sink, offset, len), Err(DriverError::InUse(..)));
    }
    expect_match!(lab.verbs().region_part(sink, 8, 5), Err(DriverError::Invalid(_)));
    Ok(())
}

fn the_callers_memory_is_used_in_place_or_given_back(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    // It starts inside a page, and crosses one.
    let (pd, bytes) = (lab.pd, &mut vec![0; 5001].leak()[1..]);
    let place = bytes.as_ptr_range();
    let Err(refusal) = lab.verbs().register_memory(pd, bytes, Access::REMOTE_WRITE) else {
        return Err(Failure::new("remote writes were allowed without LOCAL_WRITE"));
    };
    let region = match lab.verbs().register_memory(pd, refusal.into_bytes(), ALL_ACCESS) {
        Ok(region) => region,
        Err(refusal) => {
            expect_match!(refusal.error(), DriverError::Unsupported(_));
            expect_eq!(refusal.into_bytes().as_ptr_range(), place);
            return Ok(());
        }
    };
    let ((a, b), source) = (lab.reliable_pair(7)?, lab.region(&pattern(5000), Access::NONE)?);
    lab.receive(b, 1, &[region.segment(0, 100)])?;
    let (head, tail) = ([source.segment(0, 100)], [source.segment(100, 4900)]);
    lab.post(
        a,
        &[SendWork::write(id(2), &tail, region.remote().plus(100)), SendWork::send(id(3), &head)],
    )?;
    expect_match!(lab.verbs().deregister_memory(region), Err(DriverError::InUse(..)));
    expect_eq!((lab.completions(a)?.len(), lab.completions(b)?.len()), (2, 1));
    expect_match!(lab.verbs().free_region(region), Err(DriverError::Invalid(_)));
    expect_match!(lab.verbs().deregister_memory(source), Err(DriverError::Invalid(_)));

    let bytes = lab.verbs().deregister_memory(region)?;
    lab.post(a, &[SendWork::write(id(4), &head, region.remote().plus(1))])?;
    expect_eq!(lab.statuses(a)?, [(4, CompletionStatus::REMOTE_ACCESS_ERROR)]);
    expect_eq!((bytes.as_ptr_range(), *bytes == pattern(5000)), (place, true));
    Ok(())
}

fn work_that_would_reach_other_memory_is_refused(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let ((a, _), read_only) = (lab.reliable_pair(7)?, [lab.region(&[0; 8], Access::NONE)?.all()]);
    let verbs = lab.verbs();
    let other_pd = verbs.alloc_pd()?;
    let foreign = verbs.alloc_region(other_pd, 8, ALL_ACCESS)?;
    for work in [
        SendWork::send(id(1), &[foreign.all()]),
        SendWork::read(id(2), &read_only, foreign.remote()),
    ] {
        expect_match!(verbs.post_send(a.qp, &[work]), Err(DriverError::Invalid(_)));
    }
    let receive = ReceiveWork::new(id(3), &read_only);
    expect_match!(verbs.post_recv(a.qp, &[receive]), Err(DriverError::Invalid(_)));
    Ok(verbs.free_region(foreign)?)
}

fn the_bounds_of_a_region_are_checked(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (end, region, pd) =
        (lab.datagram_end()?, lab.region(&[0; 100], Access::LOCAL_WRITE)?, lab.pd);
    let verbs = lab.verbs();
    expect_match!(verbs.alloc_region(pd, 0, Access::NONE), Err(_));
    expect_match!(verbs.alloc_region(pd, 8, Access::REMOTE_WRITE), Err(_));
    expect_match!(verbs.write_region(region, 99, &[1, 2]), Err(_));
    expect_match!(verbs.read_region(region, usize::MAX, &mut [0; 2]), Err(_));

    let (good, bad) = ([region.segment(50, 50)], [region.segment(50, 51)]);
    let work = [
        ReceiveWork::new(id(1), &good),
        ReceiveWork::new(id(2), &bad),
        ReceiveWork::new(id(3), &good),
    ];
    expect_eq!(verbs.post_recv(end.qp, &work), Ok(1));
    expect_match!(verbs.post_recv(end.qp, &work[1..]), Err(_));
    expect_eq!(users(verbs.free_region(region)), Some(Users::NONE.with_work_requests(1)));
    Ok(())
}

fn legal_masks_with_illegal_values_are_refused(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (qp, port, route, limits) = (lab.end(QpType::Rc)?.qp, lab.port, lab.route, lab.limits);
    let (no_port, no_pkey) = (limits.port_count() + 1, limits.pkey_table_len());
    for (port, pkey_index) in [(0, 0), (no_port, 0), (port, no_pkey)] {
        expect_match!(lab.modify(qp, rc::ResetToInit::new(port, pkey_index, Access::NONE)), Err(_));
    }
    lab.modify(qp, rc::ResetToInit::new(port, 0, Access::NONE))?;

    let to_rtr = |mtu, depth| {
        rc::InitToRtr::new(route, mtu, qp.number(), Psn::new(0), depth, RnrTimer::new(1))
    };
    let alternate = AlternatePath::new(port, route, AckTimeout::new(1));
    let mut illegal = vec![
        to_rtr(Mtu::new(0), 0),
        to_rtr(Mtu::new(limits.max_mtu().get() + 1), 0),
        to_rtr(Mtu::BYTES_256, 0).alternate_path(alternate.with_port(0)),
        to_rtr(Mtu::BYTES_256, 0).alternate_path(alternate.with_port(no_port)),
        to_rtr(Mtu::BYTES_256, 0).alternate_path(alternate.with_pkey_index(no_pkey)),
    ];
    illegal.extend(
        limits.max_responder_resources().checked_add(1).map(|depth| to_rtr(Mtu::BYTES_256, depth)),
    );
    for change in illegal {
        expect_match!(lab.modify(qp, change), Err(_));
        expect_eq!(lab.verbs().query_qp(qp)?.state(), QpState::Init);
    }
    Ok(lab.modify(qp, to_rtr(limits.max_mtu(), limits.max_responder_resources()))?)
}

fn a_query_gives_back_what_was_set(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(5)?;
    let alternate =
        AlternatePath::new(lab.port, lab.route.with_service_level(2), AckTimeout::new(11));
    lab.modify(
        a.qp,
        rc::RtsToRts::new().alternate_path(alternate).min_rnr_timer(RnrTimer::new(20)),
    )?;
    let status = lab.verbs().query_qp(a.qp)?;
    expect_eq!(
        (status.state(), status.port(), status.route()),
        (QpState::Rts, lab.port, lab.route)
    );
    expect_eq!((status.destination_qp(), status.path_mtu()), (b.qp.number(), Mtu::BYTES_256));
    expect_eq!((status.send_psn().get(), status.receive_psn().get()), (0xff_fffe, 0xff_fffe));
    expect_eq!(
        (status.timeout().get(), status.retry_count().get(), status.rnr_retry_count().get()),
        (8, 2, 5)
    );
    expect_eq!((status.min_rnr_timer().get(), status.alternate_path()), (20, Some(alternate)));
    Ok(())
}

fn reset_removes_only_its_own_completions(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let first = lab.datagram_end()?;
    let second = lab.end_on(QpType::Ud, first.cq)?;
    lab.ready_datagram(second.qp)?;
    let regions =
        [lab.region(&[0; 64], Access::LOCAL_WRITE)?, lab.region(&[0; 64], Access::LOCAL_WRITE)?];
    for end in [first, second] {
        lab.modify(end.qp, ToError::new())?;
    }
    for number in 0..6 {
        lab.receive([first, second][number % 2], number as u64, &[regions[number % 2].all()])?;
        lab.rig.settle();
    }
    lab.modify(first.qp, ToReset::new())?;
    lab.verbs().free_region(regions[0])?;
    expect_eq!(lab.statuses(first)?, [1, 3, 5].map(|number| (number, CompletionStatus::FLUSHED)));
    Ok(())
}

fn an_armed_queue_fires_once(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let exchange = |lab: &mut Lab<'_>, solicited| {
        lab.receive(b, 1, &[])?;
        lab.post(a, &[SendWork::send(id(2), &[]).with_solicited(solicited)])?;
        Outcome::Ok(lab.events())
    };
    let fired = [AsyncEvent::Completion(b.cq)];
    lab.verbs().arm_cq(b.cq, Notify::Any)?;
    expect_eq!(lab.events(), []);
    expect_eq!(exchange(&mut lab, false)?, fired);
    expect_eq!(exchange(&mut lab, false)?, []);
    lab.verbs().arm_cq(b.cq, Notify::Any)?;
    expect_eq!(lab.events(), fired);

    lab.completions(b)?;
    lab.verbs().arm_cq(b.cq, Notify::Solicited)?;
    expect_eq!(exchange(&mut lab, false)?, []);
    expect_eq!(exchange(&mut lab, true)?, fired);
    Ok(())
}

fn an_overrun_is_reported(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let cq = lab.verbs().create_cq(2)?;
    let end = lab.end_on(QpType::Ud, cq)?;
    lab.ready_datagram(end.qp)?;
    lab.modify(end.qp, ToError::new())?;
    for number in 0..16 {
        lab.receive(end, number, &[])?;
        lab.rig.settle();
    }
    expect_eq!(lab.events().contains(&AsyncEvent::CqFailed(cq)), true);
    expect_eq!(lab.completions(end).is_err(), true);
    lab.verbs().destroy_qp(end.qp)?;
    Ok(lab.verbs().destroy_cq(cq)?)
}
