//! The cases of RC and UC.

use mad_core::driver::{CompletionStatus as Status, DriverError};
use mad_core::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, QpState, QpType, ToReset, rc,
};
use mad_core::verbs::{AsyncEvent, Payload, RemoteAddress, SendWork, WorkCompletion, WorkKind};

use super::Rig;
use super::check::Outcome;
use super::lab::{ALL_ACCESS, Lab, id, pattern};

cases![
    a_long_message_is_gathered_and_scattered,
    inline_and_empty_messages_arrive,
    writes_and_reads_reach_the_peers_memory,
    atomics_give_the_old_value,
    a_later_completion_retires_unsignaled_sends,
    a_send_waits_for_a_receive_or_runs_out_of_retries,
    a_silent_peer_exhausts_the_retries,
    a_bad_key_fails_both_ends,
    a_short_receive_fails_both_ends,
    the_first_packet_in_rtr_is_an_event,
    traffic_arms_both_ends_and_one_follows_the_other,
    probes_arm_both_ends_unseen,
    sqd_holds_new_sends,
    uc_sends_and_writes_and_drops_what_it_cannot_take,
];

fn summary(completions: &[WorkCompletion]) -> Vec<(u64, Option<WorkKind>, u32, Option<u32>)> {
    completions
        .iter()
        .map(|done| (done.id().get(), done.kind(), done.length(), done.immediate()))
        .collect()
}

fn a_long_message_is_gathered_and_scattered(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let message = pattern(40_001);
    let (source, sink) =
        (lab.region(&message, Access::NONE)?, lab.region(&[0; 40_001], Access::LOCAL_WRITE)?);
    let (gather, scatter) = match lab.limits.max_segments() {
        ..3 => (vec![source.all()], vec![sink.all()]),
        _ => (
            vec![source.segment(0, 301), source.segment(301, 0), source.segment(301, 39_700)],
            vec![sink.segment(0, 7), sink.segment(7, 39_994)],
        ),
    };
    lab.receive(b, 1, &scatter)?;
    lab.post(a, &[SendWork::send(id(2), &gather[..]).with_immediate(0xdead_beef)])?;
    expect_eq!(summary(&lab.completions(a)?), [(2, Some(WorkKind::Send), 0, None)]);
    let received = lab.completions(b)?;
    expect_eq!(summary(&received), [(1, Some(WorkKind::Receive), 40_001, Some(0xdead_beef))]);
    expect_eq!(received[0].qpn(), b.qp.number());
    expect_eq!(lab.contents(sink)? == message, true);
    Ok(())
}

fn inline_and_empty_messages_arrive(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let (message, sink) =
        (pattern(lab.limits.max_inline().min(29)), lab.region(&[0; 32], Access::LOCAL_WRITE)?);
    lab.receive(b, 1, &[sink.all()])?;
    lab.receive(b, 2, &[])?;
    lab.post(a, &[SendWork::send(id(3), Payload::Inline(&message)), SendWork::send(id(4), &[])])?;
    let kind = Some(WorkKind::Receive);
    expect_eq!(
        summary(&lab.completions(b)?),
        [(1, kind, message.len() as u32, None), (2, kind, 0, None)]
    );
    expect_eq!(lab.contents(sink)?[..message.len()], message[..]);
    expect_match!(
        lab.verbs().post_send(a.qp, &[SendWork::send(id(5), Payload::Inline(&[0; 5000]))]),
        Err(_)
    );
    Ok(())
}

fn writes_and_reads_reach_the_peers_memory(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let message = pattern(1000);
    let source = lab.region(&message, Access::NONE)?;
    let (target, copy) =
        (lab.region(&[0; 2000], ALL_ACCESS)?, lab.region(&[0; 2000], Access::LOCAL_WRITE)?);
    lab.receive(b, 1, &[])?;
    lab.post(
        a,
        &[
            SendWork::write(id(2), &[source.all()], target.remote()),
            SendWork::write(id(3), &[source.all()], target.remote().plus(1000)).with_immediate(77),
            SendWork::read(id(4), &[copy.all()], target.remote()),
            // It reads what the read brought, which only the fence makes right.
            SendWork::write(id(5), &[copy.segment(1, 10)], target.remote()).with_fenced(true),
        ],
    )?;
    let (write, read) = (Some(WorkKind::Write), Some(WorkKind::Read));
    expect_eq!(
        summary(&lab.completions(a)?),
        [(2, write, 0, None), (3, write, 0, None), (4, read, 2000, None), (5, write, 0, None)]
    );
    expect_eq!(summary(&lab.completions(b)?), [(1, Some(WorkKind::ReceiveWrite), 1000, Some(77))]);
    expect_eq!(lab.contents(copy)? == message.repeat(2), true);
    expect_eq!(lab.contents(target)?[..10], message[1..11]);
    Ok(())
}

fn atomics_give_the_old_value(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, _) = lab.reliable_pair(7)?;
    let (target, old) =
        (lab.region(&40u64.to_ne_bytes(), ALL_ACCESS)?, lab.region(&[0; 24], Access::LOCAL_WRITE)?);
    let places = [0, 8, 16].map(|offset| old.segment(offset, 8));
    let work = [
        SendWork::fetch_add(id(1), &places[0], target.remote(), 2),
        SendWork::compare_swap(id(2), &places[1], target.remote(), 41, 0),
        SendWork::compare_swap(id(3), &places[2], target.remote(), 42, 1 << 40),
    ];
    if !lab.limits.has_atomics() {
        expect_match!(lab.verbs().post_send(a.qp, &work), Err(_));
        return Ok(());
    }
    lab.post(a, &work)?;
    let (add, swap) = (Some(WorkKind::FetchAdd), Some(WorkKind::CompareSwap));
    expect_eq!(
        summary(&lab.completions(a)?),
        [(1, add, 8, None), (2, swap, 8, None), (3, swap, 8, None)]
    );
    expect_eq!(lab.contents(old)?, [40u64, 42, 42].map(u64::to_ne_bytes).concat());
    expect_eq!(lab.contents(target)?, (1u64 << 40).to_ne_bytes());
    Ok(())
}

fn a_later_completion_retires_unsignaled_sends(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, _) = lab.reliable_pair(7)?;
    let (source, target) = (lab.region(&[1; 8], Access::NONE)?, lab.region(&[0; 8], ALL_ACCESS)?);
    let gather = [source.all()];
    // More in all than the queue holds.
    for round in 0..10 {
        let quiet = SendWork::write(id(100), &gather, target.remote()).with_signaled(false);
        lab.post(a, &[quiet; 5])?;
        expect_eq!(lab.statuses(a)?, []);
        expect_match!(lab.verbs().free_region(source), Err(_));
        lab.post(a, &[SendWork::write(id(round), &[], target.remote())])?;
        expect_eq!(lab.statuses(a)?, [(round, Status::SUCCESS)]);
    }
    Ok(lab.verbs().free_region(source)?)
}

fn a_send_waits_for_a_receive_or_runs_out_of_retries(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (patient, late) = lab.reliable_pair(7)?;
    lab.post(patient, &[SendWork::send(id(1), &[])])?;
    expect_eq!(lab.statuses(patient)?, []);
    lab.receive(late, 2, &[])?;
    expect_eq!(lab.statuses(patient)?, [(1, Status::SUCCESS)]);

    let (impatient, _) = lab.reliable_pair(2)?;
    lab.post(impatient, &[SendWork::send(id(3), &[]), SendWork::send(id(4), &[])])?;
    expect_eq!(lab.statuses(impatient)?, [(3, Status::RNR_RETRIES_EXCEEDED), (4, Status::FLUSHED)]);
    Ok(())
}

fn a_silent_peer_exhausts_the_retries(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    lab.modify(b.qp, ToReset::new())?;
    lab.post(a, &[SendWork::send(id(1), &[]).with_signaled(false), SendWork::send(id(2), &[])])?;
    lab.post(a, &[SendWork::send(id(3), &[])])?;
    expect_eq!(
        lab.statuses(a)?,
        [(1, Status::RETRIES_EXCEEDED), (2, Status::FLUSHED), (3, Status::FLUSHED)]
    );
    expect_eq!(lab.verbs().query_qp(a.qp)?.state(), QpState::Error);
    Ok(())
}

fn a_bad_key_fails_both_ends(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let source = lab.region(&[1; 16], Access::NONE)?;
    let (open, read_only) =
        (lab.region(&[0; 16], ALL_ACCESS)?, lab.region(&[0; 16], Access::REMOTE_READ)?);
    let freed = lab.region(&[0; 16], ALL_ACCESS)?;
    lab.verbs().free_region(freed)?;
    let wrong_key = RemoteAddress::new(open.remote().address(), !open.remote().key());
    for target in [wrong_key, open.remote().plus(1), read_only.remote(), freed.remote()] {
        let (a, b) = lab.reliable_pair(7)?;
        lab.post(a, &[SendWork::write(id(1), &[source.all()], target)])?;
        expect_eq!(lab.statuses(a)?, [(1, Status::REMOTE_ACCESS_ERROR)]);
        expect_eq!(lab.events(), [AsyncEvent::AccessError(b.qp)]);
        expect_eq!(lab.verbs().query_qp(b.qp)?.state(), QpState::Error);
    }
    expect_eq!([lab.contents(open)?, lab.contents(read_only)?], [[0; 16]; 2]);
    Ok(())
}

fn a_short_receive_fails_both_ends(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    let (source, sink) =
        (lab.region(&[1; 17], Access::NONE)?, lab.region(&[0; 32], Access::LOCAL_WRITE)?);
    lab.receive(b, 1, &[sink.segment(0, 16)])?;
    lab.receive(b, 2, &[sink.all()])?;
    lab.post(a, &[SendWork::send(id(3), &[source.all()])])?;
    expect_eq!(lab.statuses(a)?, [(3, Status::REMOTE_INVALID_REQUEST)]);
    expect_eq!(lab.statuses(b)?, [(1, Status::LOCAL_LENGTH_ERROR), (2, Status::FLUSHED)]);
    expect_eq!(lab.contents(sink)?[16], 0);
    Ok(())
}

fn the_first_packet_in_rtr_is_an_event(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    for is_claimed in [false, true] {
        let (a, b) = (lab.end(QpType::Rc)?, lab.end(QpType::Rc)?);
        if is_claimed {
            lab.verbs().claim_connection(b.qp.number());
        }
        lab.reliable_to_rtr(a.qp, b.qp)?;
        lab.reliable_to_rtr(b.qp, a.qp)?;
        lab.reliable_to_rts(a.qp, 7)?;
        for expected in [vec![AsyncEvent::Established(b.qp)], vec![]] {
            lab.receive(b, 1, &[])?;
            lab.post(a, &[SendWork::send(id(2), &[])])?;
            let mut owner_and_other = [lab.events(), lab.connection_events()];
            owner_and_other.rotate_left(is_claimed.into());
            expect_eq!(owner_and_other, [expected, vec![]]);
            expect_eq!(lab.statuses(b)?, [(1, Status::SUCCESS)]);
        }
    }
    Ok(())
}

fn traffic_arms_both_ends_and_one_follows_the_other(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    lab.verbs().claim_connection(b.qp.number());
    let path = AlternatePath::new(lab.port, lab.route, AckTimeout::new(9));
    let rearm = rc::RtsToRts::new().alternate_path(path).migration_state(MigrationState::Rearm);
    if !lab.limits.has_path_migration() {
        expect_match!(lab.modify(a.qp, rearm), Err(_));
        return Ok(());
    }
    let states_after_a_message = |lab: &mut Lab<'_>| -> Outcome<_> {
        lab.receive(b, 1, &[])?;
        lab.post(a, &[SendWork::send(id(2), &[])])?;
        expect_eq!(lab.statuses(a)?, [(2, Status::SUCCESS)]);
        let ends = [lab.verbs().query_qp(a.qp)?, lab.verbs().query_qp(b.qp)?];
        Ok(ends.map(|end| (end.migration_state(), end.timeout().get())))
    };
    lab.modify(a.qp, rearm)?;
    let alone = [(MigrationState::Rearm, 8), (MigrationState::Migrated, 8)];
    expect_eq!(states_after_a_message(&mut lab)?, alone);
    let naming = |state| rc::RtsToRts::new().migration_state(state);
    expect_match!(lab.modify(a.qp, naming(MigrationState::Armed)), Err(_));
    expect_match!(lab.modify(a.qp, naming(MigrationState::Migrated)), Err(_));
    lab.modify(b.qp, rearm)?;
    expect_eq!(states_after_a_message(&mut lab)?, [(MigrationState::Armed, 8); 2]);
    // An armed QP takes another alternate path, but not REARM.
    expect_match!(lab.modify(a.qp, rearm), Err(_));
    lab.modify(a.qp, rc::RtsToRts::new().alternate_path(path))?;
    expect_eq!(states_after_a_message(&mut lab)?, [(MigrationState::Armed, 8); 2]);
    lab.modify(a.qp, rc::RtsToRts::new().migration_state(MigrationState::Migrated))?;
    expect_eq!(states_after_a_message(&mut lab)?, [(MigrationState::Migrated, 9); 2]);
    expect_eq!(lab.connection_events(), [AsyncEvent::PathMigrated(b.qp)]);
    expect_eq!(lab.events().contains(&AsyncEvent::PathMigrated(b.qp)), false);
    Ok(())
}

fn probes_arm_both_ends_unseen(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    if !lab.limits.has_path_migration() {
        return Ok(());
    }
    let path = AlternatePath::new(lab.port, lab.route, AckTimeout::new(9));
    let rearm = rc::RtsToRts::new().alternate_path(path).migration_state(MigrationState::Rearm);
    lab.modify(a.qp, rearm)?;
    lab.modify(b.qp, rearm)?;
    // They are more than the queue holds, and nothing retires them.
    for _ in 0..40 {
        lab.verbs().probe(a.qp)?;
        expect_eq!(lab.statuses(a)?, []);
    }
    for end in [a, b] {
        expect_eq!(lab.verbs().query_qp(end.qp)?.migration_state(), MigrationState::Armed);
    }
    // Nor is one seen that fails, but the CM hears of that.
    lab.verbs().claim_connection(a.qp.number());
    lab.modify(b.qp, ToReset::new())?;
    lab.verbs().probe(a.qp)?;
    // By this the CM knows that the peer has not answered.
    expect_eq!(matches!(lab.verbs().probe(a.qp), Err(DriverError::Exhausted(_))), true);
    lab.post(a, &[SendWork::send(id(1), &[])])?;
    expect_eq!(lab.statuses(a)?, [(1, Status::FLUSHED)]);
    expect_eq!(lab.connection_events().contains(&AsyncEvent::QpFailed(a.qp)), true);
    Ok(())
}

fn sqd_holds_new_sends(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.reliable_pair(7)?;
    // With no receive for it, this one stays under way.
    lab.post(a, &[SendWork::send(id(1), &[])])?;
    lab.rig.settle();
    lab.modify(a.qp, rc::RtsToSqd::new().notify_when_drained(true))?;
    lab.post(a, &[SendWork::send(id(2), &[])])?;
    expect_eq!(lab.events(), []);
    expect_eq!(lab.verbs().query_qp(a.qp)?.is_draining(), true);

    lab.receive(b, 3, &[])?;
    lab.receive(b, 4, &[])?;
    expect_eq!(lab.events(), [AsyncEvent::SendQueueDrained(a.qp)]);
    expect_eq!(lab.statuses(a)?, [(1, Status::SUCCESS)]);
    lab.modify(a.qp, rc::SqdToRts::new())?;
    expect_eq!(lab.statuses(a)?, [(2, Status::SUCCESS)]);
    Ok(())
}

fn uc_sends_and_writes_and_drops_what_it_cannot_take(rig: &mut dyn Rig) -> Outcome {
    let mut lab = Lab::new(rig)?;
    let (a, b) = lab.unreliable_pair()?;
    let message = pattern(600);
    let source = lab.region(&message, Access::LOCAL_WRITE)?;
    let (sink, target) =
        (lab.region(&[0; 600], Access::LOCAL_WRITE)?, lab.region(&[0; 600], ALL_ACCESS)?);
    lab.post(a, &[SendWork::send(id(1), &[source.segment(1, 599)])])?;
    expect_eq!(lab.statuses(a)?, [(1, Status::SUCCESS)]);

    lab.receive(b, 2, &[sink.all()])?;
    lab.post(
        a,
        &[
            SendWork::send(id(3), &[source.all()]),
            SendWork::write(id(4), &[source.all()], target.remote()),
        ],
    )?;
    expect_eq!(summary(&lab.completions(b)?), [(2, Some(WorkKind::Receive), 600, None)]);
    expect_eq!(lab.contents(sink)? == message && lab.contents(target)? == message, true);
    expect_match!(
        lab.verbs().post_send(a.qp, &[SendWork::read(id(5), &[source.all()], target.remote())]),
        Err(_)
    );
    Ok(())
}
