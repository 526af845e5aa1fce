//! Resuming a QP from SQE after a send error.

use mad_core::driver::{Completion, CompletionStatus, DriverError, QueueDepths, WorkId};
use mad_core::qp::QpState;
use mad_core::wire::Method;
use mad_core::*;

use crate::mock::{BROKEN, Mock, SEND_ERROR, VENDOR_CODE};
use crate::rig::*;

pub(crate) const FLUSHED: Result<(), SendFailure> = Err(SendFailure::Flushed);

/// A rig with sends 0, 1 and 2 in the hardware.
pub(crate) fn three_posted(options: SendOptions) -> (Rig, AgentId) {
    let mut rig = Rig::with(
        Mock::default(),
        PortConfig::new(1, Limits::DEFAULT).with_depths(QueueDepths::new(3, 8)),
    );
    let agent = rig.client();
    (0..3).for_each(|number| _ = rig.send(agent, number, options));
    rig.poll();
    rig.mock.transitions.clear();
    (rig, agent)
}

fn is_own_error(result: Result<(), SendFailure>) -> bool {
    matches!(
        result,
        Err(SendFailure::Hardware { status: SEND_ERROR, vendor_code: VENDOR_CODE, .. })
    )
}

#[test]
fn the_offender_fails_and_those_behind_it_are_reposted_for_free() {
    let (mut rig, agent) = three_posted(to_peer().timeout(ms(10)).retries(5));
    rig.mock.send_error(Gsi);
    rig.run();
    let [Event::SendDone(failed)] = rig.events(agent)[..] else {
        panic!("only the offender hears")
    };
    assert!(is_own_error(failed.result()));
    assert_eq!((failed.context(), failed.retries(), rig.wire()), (0, 0, vec![1, 2]));

    for sent in rig.mock.wire.clone() {
        rig.answer(&sent.mad);
    }
    let dones: Vec<_> =
        rig.dones(agent).iter().map(|done| (done.result(), done.retries())).collect();
    assert_eq!(dones, [(Ok(()), 0); 2]);
    let counters = [Counter::SqeRecoveries, Counter::FlushedReposts, Counter::Retries];
    assert_eq!(counters.map(|counter| rig.port.counter(counter)), [1, 2, 0]);
}

#[test]
fn recovery_names_sqe_as_the_current_state() {
    let (mut rig, _) = three_posted(to_peer());
    rig.mock.send_error(Gsi);
    assert_eq!(rig.mock.qp(Gsi).recorded, QpState::Rts);
    rig.poll();
    assert_eq!(rig.mock.transitions, [(Gsi, 0x3, QpState::Sqe, QpState::Rts)]);
}

#[test]
fn flushes_that_come_after_the_recovery_are_reposted_too() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.fail_oldest(Gsi);
    rig.poll();
    assert_eq!(rig.mock.qp(Gsi).actual, QpState::Rts);
    rig.mock.flush_sends(Gsi);
    rig.run();
    assert_eq!(rig.ends(agent)[1..], [(1, Ok(())), (2, Ok(()))]);
}

#[test]
fn one_recovery_allows_one_repost_and_a_flush_starts_none() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.fail_oldest(Gsi);
    rig.poll();
    for _ in 0..2 {
        rig.mock.flush_sends(Gsi);
        rig.poll();
    }
    assert_eq!(rig.ends(agent)[1..], [(1, FLUSHED), (2, FLUSHED)]);
    assert_eq!(SendFailure::Flushed.status().get(), 5);
    assert_eq!(rig.mock.transitions.len(), 1);
}

#[test]
fn a_fresh_error_marks_the_queue_again() {
    let (mut rig, agent) = three_posted(to_peer());
    for _ in 0..2 {
        rig.mock.send_error(Gsi);
        rig.poll();
    }
    rig.run();
    let ends = rig.ends(agent);
    assert!(is_own_error(ends[0].1) && is_own_error(ends[1].1));
    assert_eq!((ends[2], rig.wire()), ((2, Ok(())), vec![2]));
}

#[test]
fn sends_that_the_drivers_own_error_displaced_are_posted_again() {
    let (mut rig, agent) = three_posted(to_peer());
    while let Some(sent) = rig.mock.qp(Gsi).sends.pop_front() {
        rig.mock.push(Gsi, true, Completion::displaced(sent.id));
    }
    rig.run();
    assert_eq!(rig.ends(agent), [(0, Ok(())), (1, Ok(())), (2, Ok(()))]);
    assert_eq!((rig.wire(), rig.port.counter(Counter::SqeRecoveries)), (vec![0, 1, 2], 0));
}

#[test]
fn a_refused_repost_ends_as_flushed() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.send_error(Gsi);
    rig.mock.post_script.push_back(Some(BROKEN));
    rig.run();
    assert_eq!(rig.ends(agent)[1..], [(1, FLUSHED), (2, Ok(()))]);
}

#[test]
fn a_waiting_send_takes_the_offenders_place_unmarked() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.send(agent, 3, to_peer());
    rig.mock.fail_oldest(Gsi);
    let behind: Vec<_> = rig.mock.qp(Gsi).sends.drain(..).collect();
    rig.poll();
    assert_eq!(rig.mock.qp(Gsi).sends.len(), 1);

    for sent in behind {
        rig.mock.push(Gsi, true, Completion::failed(sent.id, CompletionStatus::FLUSHED, 0));
    }
    rig.run();
    assert_eq!((rig.wire(), rig.mock.qp(Gsi).most_sends_held), (vec![3, 1, 2], 3));

    let (mut rig, agent) = three_posted(to_peer());
    rig.send(agent, 3, to_peer());
    rig.mock.fail_oldest(Gsi);
    rig.poll();
    rig.mock.flush_sends(Gsi);
    rig.run();
    assert!(rig.ends(agent).contains(&(3, FLUSHED)));
}

#[test]
fn a_slow_recovery_holds_the_flushes_and_receiving_goes_on() {
    let (mut rig, agent) = three_posted(to_peer());
    let server = rig.port.register(server(VENDOR, &[Method::GET])).unwrap();
    rig.mock.modify_script.extend([Some(DriverError::Again); 5]);
    rig.mock.send_error(Gsi);
    rig.send(agent, 3, to_peer());
    rig.run_for(ms(3));
    rig.arrive(&get());
    assert_eq!(
        (rig.wire(), rig.received(server).len(), rig.mock.qp(Gsi).receives.len()),
        (vec![], 1, 8)
    );
    rig.run_for(ms(2));
    assert_eq!(rig.wire(), [1, 2, 3]);
}

#[test]
fn a_send_can_spend_a_retry_on_its_own_error() {
    let (mut rig, agent) = three_posted(to_peer().retries(1).retry_on_send_error());
    rig.mock.send_error(Gsi);
    rig.run();
    let dones: Vec<_> = rig
        .dones(agent)
        .iter()
        .map(|done| (done.context(), done.result(), done.retries()))
        .collect();
    assert_eq!(dones, [(1, Ok(()), 0), (2, Ok(()), 0), (0, Ok(()), 1)]);

    rig.send(agent, 3, to_peer().retries(1).retry_on_send_error());
    for _ in 0..2 {
        rig.poll();
        rig.mock.send_error(Gsi);
    }
    rig.run();
    assert!(matches!(rig.ends(agent)[..], [(3, result)] if is_own_error(result)));
}

#[test]
fn unlimited_retries_of_a_lasting_error_are_paced() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.mock.post_script.extend([Some(BROKEN); 1000]);
    rig.send(agent, 0, to_peer().timeout(ms(10)).retry_until_cancelled().retry_on_send_error());
    rig.run_for(ms(100));
    assert_eq!(rig.port.counter(Counter::PostsRefused), 11);
}

#[test]
fn completions_that_name_nothing_are_counted_and_ignored() {
    let (mut rig, agent) = three_posted(to_peer());
    let first = rig.mock.qp(Gsi).sends[0].id;
    rig.run();
    rig.events(agent);
    (3..6).for_each(|number| _ = rig.send(agent, number, to_peer()));
    rig.poll();
    for id in
        [first, WorkId::new(u64::MAX), WorkId::new(500 << 32), WorkId::new(u64::MAX - (1 << 32))]
    {
        rig.mock.push(Gsi, false, Completion::sent(id));
    }
    rig.poll();
    assert_eq!((rig.events(agent), rig.port.counter(Counter::StrayCompletions)), (vec![], 4));
}

#[test]
fn a_cancelled_send_that_is_flushed_is_not_posted_again() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.transmit(Gsi);
    rig.poll();
    let id = rig.send(agent, 3, to_peer());
    rig.poll();
    rig.port.cancel(id).unwrap();
    rig.mock.send_error(Gsi);
    rig.run();
    assert!(rig.ends(agent).contains(&(3, Err(SendFailure::Cancelled))));
    assert_eq!(rig.wire(), [0, 2]);
}
