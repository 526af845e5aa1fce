//! Rebuilding a QP through RESET, and opening the port again.

use mad_core::driver::{DeviceEvent, DriverError, PortEvent};
use mad_core::qp::QpState;
use mad_core::*;

use crate::mock::{BROKEN, Mock};
use crate::recovery::{FLUSHED, three_posted};
use crate::rig::*;

fn qp_events(rig: &mut Rig, agent: AgentId) -> Vec<QpEvent> {
    let of_qp = |event| if let Event::Qp(event) = event { Some(event) } else { None };
    rig.events(agent).into_iter().filter_map(of_qp).collect()
}

#[test]
fn a_failed_recovery_marks_nothing_and_the_qp_is_rebuilt() {
    let (mut rig, agent) = three_posted(to_peer());
    let (bystander, on_qp0) = (rig.client(), rig.port.register(Registration::smi()).unwrap());
    rig.send(agent, 3, to_peer());
    rig.mock.modify_script.push_back(Some(BROKEN));
    rig.mock.send_error(Gsi);
    rig.run();
    assert_eq!(rig.ends(agent)[1..], [(1, FLUSHED), (2, FLUSHED), (3, Ok(()))]);
    let states: Vec<_> = rig.mock.transitions.iter().map(|transition| transition.3).collect();
    assert_eq!(states, [QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts]);
    assert_eq!(qp_events(&mut rig, bystander), [QpEvent::Failed, QpEvent::Rebuilt]);
    assert_eq!(rig.events(on_qp0), []);
}

#[test]
fn a_receive_error_is_not_parsed_and_leads_to_a_rebuild_not_to_sqe_recovery() {
    let (mut rig, agent) = three_posted(to_peer().timeout(ms(10)));
    rig.mock.transmit(Gsi);
    rig.mock.receive_error(Gsi);
    rig.poll();
    assert_eq!(rig.mock.transitions[0].3, QpState::Reset);
    assert_eq!((rig.mock.offered_to_firmware, rig.mock.qp(Gsi).receives.len()), (0, 8));
    assert_eq!(
        [Counter::SqeRecoveries, Counter::QpRebuilds].map(|counter| rig.port.counter(counter)),
        [0, 1]
    );

    // The request that had left is still open.
    rig.answer(&rig.last_sent());
    assert_eq!(rig.ends(agent), [(1, FLUSHED), (2, FLUSHED), (0, Ok(()))]);
}

#[test]
fn a_qp_that_the_device_reports_as_failed_is_rebuilt() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.events.push_back(DeviceEvent::QpFailed(Gsi));
    rig.run();
    assert_eq!(rig.ends(agent), [(0, FLUSHED), (1, FLUSHED), (2, FLUSHED)]);
    assert_eq!(rig.port.counter(Counter::QpRebuilds), 1);
}

#[test]
fn rebuilding_is_bounded_and_can_be_asked_for_again() {
    let (mut rig, agent) = three_posted(to_peer());
    let watcher = rig.client();
    rig.send(agent, 3, to_peer());
    rig.mock.modify_script.extend([Some(BROKEN); 20]);
    rig.mock.receive_error(Gsi);
    rig.run_for(ms(60_000));
    assert_eq!((rig.mock.modify_script.len(), rig.port.next_deadline()), (12, None));
    assert_eq!(qp_events(&mut rig, watcher), [QpEvent::Failed, QpEvent::Lost]);
    assert_eq!(rig.ends(agent).last(), Some(&(3, Err(SendFailure::QpLost))));
    assert_eq!(rig.port.send(agent, &get(), to_peer()), Err(Error::QpLost(Gsi)));

    rig.mock.modify_script.clear();
    rig.port.rebuild();
    rig.send(agent, 4, to_peer());
    rig.run();
    assert_eq!((qp_events(&mut rig, watcher), rig.wire()), (vec![QpEvent::Rebuilt], vec![4]));
}

#[test]
fn with_no_attempts_a_failed_qp_is_left_to_the_caller() {
    let mut rig =
        Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL).with_rebuild_attempts(0));
    let agent = rig.port.register(Registration::smi()).unwrap();
    rig.mock.transitions.clear();
    rig.mock.receive_error(Smi);
    rig.run_for(ms(1000));
    assert_eq!(rig.mock.transitions, []);
    assert_eq!(qp_events(&mut rig, agent), [QpEvent::Failed, QpEvent::Lost]);
    rig.port.rebuild();
    rig.run();
    assert_eq!(qp_events(&mut rig, agent), [QpEvent::Rebuilt]);
}

#[test]
fn failures_with_useful_work_between_them_never_add_up() {
    let (mut rig, agent) = three_posted(to_peer());
    for number in 10..50 {
        rig.mock.receive_error(Gsi);
        rig.poll();
        rig.send(agent, number, to_peer());
        rig.run();
    }
    assert_eq!(rig.wire(), (10..50).collect::<Vec<_>>());
}

#[test]
fn a_command_that_never_ends_counts_as_failed() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.modify_script.extend(std::iter::repeat_n(Some(DriverError::Again), 200_000));
    rig.mock.send_error(Gsi);
    rig.run_for(ms(200_000));
    assert_eq!((rig.ends(agent).len(), rig.port.counter(Counter::QpsLost)), (3, 1));
}

#[test]
fn a_failed_completion_queue_has_the_port_opened_again() {
    let (mut rig, agent) = three_posted(to_peer());
    let on_qp0 = rig.port.register(Registration::smi()).unwrap();
    rig.send(agent, 3, to_peer());
    rig.mock.transmit(Gsi);
    rig.mock.poll_error = Some(BROKEN);
    rig.mock.open_script.extend([Some(BROKEN); 2]);
    rig.run_for(ms(100));
    assert_eq!(rig.ends(agent), [(0, Ok(())), (1, FLUSHED), (2, FLUSHED), (3, Ok(()))]);
    assert_eq!(qp_events(&mut rig, on_qp0), [QpEvent::Failed, QpEvent::Rebuilt]);
    assert_eq!(rig.mock.qp(Smi).receives.len(), 8);
}

#[test]
fn a_port_that_cannot_be_opened_again_is_given_up() {
    let (mut rig, agent) = three_posted(to_peer());
    rig.mock.poll_error = Some(BROKEN);
    rig.mock.open_script.extend([Some(BROKEN); 8]);
    rig.run_for(ms(60_000));
    assert_eq!(qp_events(&mut rig, agent), [QpEvent::Failed, QpEvent::Lost]);
    rig.port.rebuild();
    rig.run();
    assert_eq!(qp_events(&mut rig, agent), [QpEvent::Rebuilt]);
}

#[test]
fn a_qp_that_fails_while_it_is_being_resumed_is_rebuilt_after_that_command() {
    let (mut rig, _) = three_posted(to_peer());
    let watcher = rig.client();
    rig.mock.modify_script.push_back(Some(DriverError::Again));
    rig.mock.send_error(Gsi);
    rig.poll();
    rig.mock.events.push_back(DeviceEvent::QpFailed(Gsi));
    rig.run_for(ms(10));
    let states: Vec<_> = rig.mock.transitions.iter().map(|transition| transition.3).collect();
    assert_eq!(states, [QpState::Rts, QpState::Reset, QpState::Init, QpState::Rtr, QpState::Rts]);
    assert_eq!(qp_events(&mut rig, watcher), [QpEvent::Failed, QpEvent::Rebuilt]);
    assert_eq!(rig.port.last_driver_error(), None, "the command is not given twice");
}

#[test]
fn a_slow_rebuild_ends_the_sends_at_reset_and_is_told_at_rts() {
    let (mut rig, agent) = three_posted(to_peer());
    let watcher = rig.client();
    rig.mock.modify_script.extend([Some(DriverError::Again), None].repeat(4));
    rig.mock.events.push_back(DeviceEvent::QpFailed(Gsi));
    let heard = [0, 1, 1, 1, 1].map(|pause| {
        rig.now += ms(pause);
        rig.poll();
        (rig.ends(agent).len(), qp_events(&mut rig, watcher).pop())
    });
    let (failed, rebuilt) = (Some(QpEvent::Failed), Some(QpEvent::Rebuilt));
    assert_eq!(heard, [(0, failed), (3, None), (0, None), (0, None), (0, rebuilt)]);
}

#[test]
fn an_idle_ports_failures_add_up_only_within_a_minute_of_each_other() {
    type Fail = fn(&mut Mock);
    let of_qp: Fail = |mock| mock.events.push_back(DeviceEvent::QpFailed(Gsi));
    let of_port: Fail = |mock| mock.poll_error = Some(BROKEN);
    for fail in [of_qp, of_port] {
        for (pause, last) in [(59_999, QpEvent::Lost), (60_000, QpEvent::Rebuilt)] {
            let mut rig = Rig::new();
            let agent = rig.client();
            for _ in 0..10 {
                fail(&mut rig.mock);
                rig.run_for(ms(pause));
            }
            assert_eq!(qp_events(&mut rig, agent), [QpEvent::Failed, last]);
        }
    }
}

#[test]
fn a_failed_qp_and_a_change_of_the_port_are_both_told() {
    for change in [PortEvent::Down, PortEvent::Active, PortEvent::LidChanged] {
        let mut rig = Rig::new();
        let agent = rig.client();
        rig.mock.modify_script.push_back(Some(DriverError::Again));
        rig.mock.events.extend([DeviceEvent::Port(change), DeviceEvent::QpFailed(Gsi)]);
        rig.poll();
        assert_eq!(rig.events(agent), [Event::Qp(QpEvent::Failed), Event::Port(change)]);
    }
}
