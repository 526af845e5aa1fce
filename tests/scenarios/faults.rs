//! Each fault, aimed at one packet or call, and how the MAD layer comes through it.

use hca_sim::topology::PortId;
use hca_sim::{Aim, DriverKind, Fabric, Fault};
use mad_core::driver::{PortCounter, PortEvent};
use mad_core::wire::*;
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    with_no_fault_a_long_burst_keeps_its_order,
    a_send_error_fails_one_send_and_the_rest_are_reposted,
    every_place_in_a_full_queue_can_be_the_one_that_fails,
    qp0_recovers_too,
    a_slow_recovery_only_delays,
    a_failed_recovery_rebuilds_the_qp,
    a_receive_error_rebuilds_the_qp,
    an_overrun_reopens_the_port,
    a_refused_post_fails_only_its_send,
    a_lost_or_damaged_packet_costs_a_retry,
    a_duplicate_is_answered_twice_and_delivered_once,
    delayed_and_reordered_packets_are_overtaken,
    a_pulled_cable_is_an_event_and_traffic_resumes,
    a_fault_can_wait_for_one_packet_in_a_switch,
];

/// Some Gets wait longer for their 1x cable than the fabric looks ahead, and later ones do not.
fn with_no_fault_a_long_burst_keeps_its_order(driver: DriverKind) {
    let topology = "Hca 1 \"a\"\n[1] \"s\"[1] w=1\nHca 1 \"b\"\n[1] \"s\"[2]\nSwitch 2 \"s\"\n";
    let mut lab = Lab::on(Fabric::new(topology.parse().unwrap(), 1).with_driver(driver), "a", "b");
    lab.ping(0..30, lab.options());
    for number in 30..40 {
        lab.fabric.run_for(std::time::Duration::from_micros(5));
        lab.ping(number..number + 1, lab.options());
    }
    assert_eq!(lab.ends(), (0..40).map(|number| (number, true, 0)).collect::<Vec<_>>());
}

fn a_send_error_fails_one_send_and_the_rest_are_reposted(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let packets = tap(&mut lab.fabric);
    lab.fabric.inject(lab.client, Fault::SendError, Aim::after(1));
    lab.ping(0..4, lab.options().retries(3));
    assert_eq!(lab.ends(), [(1, false, 0), (0, true, 0), (2, true, 0), (3, true, 0)]);
    assert_eq!(
        [Counter::SqeRecoveries, Counter::FlushedReposts].map(|counter| lab.counter(counter)),
        [1, 2]
    );
    let of_client = packets.borrow().iter().filter(|(_, from, _)| *from == lab.client).count();
    assert_eq!(of_client, 3);
}

fn every_place_in_a_full_queue_can_be_the_one_that_fails(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    for victim in 0..200 {
        lab.fabric.inject(lab.client, Fault::SendError, Aim::after(victim));
        lab.ping(0..200, lab.options());
        let mut ends = lab.ends();
        ends.sort_unstable();
        assert_eq!(ends, (0..200).map(|number| (number, number != victim, 0)).collect::<Vec<_>>());
    }
    assert_eq!(
        [Counter::SqeRecoveries, Counter::QpRebuilds].map(|counter| lab.counter(counter)),
        [200, 0]
    );
}

fn qp0_recovers_too(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let get = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path(&[1, 3]));
    for failing in [lab.client, lab.server] {
        lab.fabric.inject(failing, Fault::SendError, Aim::next());
        assert_eq!(lab.ask(&get, Address::DIRECTED), None);
        assert!(lab.ask(&get, Address::DIRECTED).is_some());
    }
    assert_eq!(lab.fabric.total(Counter::SqeRecoveries), 2);
}

fn a_slow_recovery_only_delays(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::SendError, Aim::next());
    lab.fabric.inject(lab.client, Fault::SlowModify(ms(50)), Aim::next());
    lab.ping(0..3, lab.options().retries(1).retry_on_send_error());
    lab.fabric.run_for(ms(49));
    assert_eq!(lab.counter(Counter::ResponsesMatched), 0);
    assert_eq!(lab.ends(), [(1, true, 0), (2, true, 0), (0, true, 1)]);
}

fn qp_events(events: &[Event]) -> Vec<QpEvent> {
    events
        .iter()
        .filter_map(|event| if let Event::Qp(event) = event { Some(*event) } else { None })
        .collect()
}

fn a_failed_recovery_rebuilds_the_qp(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::SendError, Aim::next());
    lab.fabric.inject(lab.client, Fault::FailedModify, Aim::next());
    lab.ping(0..3, lab.options());
    let events = lab.events();
    assert_eq!(qp_events(&events), [QpEvent::Failed, QpEvent::Rebuilt]);
    let flushed = |event: &&Event| matches!(event, Event::SendDone(done) if done.result() == Err(SendFailure::Flushed));
    assert_eq!(events.iter().filter(flushed).count(), 2);
    lab.ping(3..4, lab.options());
    assert_eq!(lab.ends(), [(3, true, 0)]);
}

fn a_receive_error_rebuilds_the_qp(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::ReceiveError, Aim::next());
    lab.ping(0..1, lab.options().retries(1));
    let events = lab.events();
    assert_eq!(qp_events(&events), [QpEvent::Failed, QpEvent::Rebuilt]);
    assert!(
        matches!(events.last(), Some(Event::SendDone(done)) if done.result().is_ok() && done.retries() == 1)
    );
    assert_eq!(lab.counter(Counter::SqeRecoveries), 0);
}

fn an_overrun_reopens_the_port(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::CqOverrun, Aim::after(1));
    lab.ping(0..3, lab.options().retries(50).retry_on_send_error());
    let events = lab.events();
    assert_eq!(
        (qp_events(&events), lab.counter(Counter::PortReopens)),
        (vec![QpEvent::Failed, QpEvent::Rebuilt], 1)
    );
    let answered = |event: &&Event| matches!(event, Event::SendDone(done) if done.result().is_ok());
    assert_eq!(events.iter().filter(answered).count(), 3);
}

#[test]
fn a_tavors_link_falls_when_its_port_is_reopened() {
    let mut lab = Lab::new(DriverKind::Mthca);
    lab.fabric.inject(lab.client, Fault::CqOverrun, Aim::next());
    lab.ping(0..1, lab.options());
    lab.events();
    assert_eq!(lab.counter(Counter::PortReopens), 1);
    assert_eq!(lab.fabric.counter(lab.client, PortCounter::LinkDowned), 1);
    assert_eq!(lab.fabric.port_info(lab.client).state(), PortState::ACTIVE);
}

fn a_refused_post_fails_only_its_send(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::RefusedPost, Aim::after(1));
    lab.ping(0..3, lab.options());
    assert_eq!(lab.ends(), [(1, false, 0), (0, true, 0), (2, true, 0)]);
}

fn a_lost_or_damaged_packet_costs_a_retry(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    for fault in [Fault::Drop].into_iter().chain([Fault::Corrupt; 300]) {
        lab.fabric.inject(lab.client, fault, Aim::next());
        lab.ping(0..1, lab.options().retries(1));
        assert_eq!(lab.ends(), [(0, true, 1)]);
    }
    let mut get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    let switch = Address::gsi(lab.fabric.lid(lab.fabric.find("leaf1").unwrap()));
    let counters: PortCounters = lab
        .ask(get.set_attribute(PortCounters::default().set_port_select(2)), switch)
        .unwrap()
        .attribute();
    assert_eq!(counters.receive_errors(), 300);
}

fn a_duplicate_is_answered_twice_and_delivered_once(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::Duplicate, Aim::next());
    lab.ping(0..1, lab.options());
    assert!(matches!(lab.events()[..], [Event::Received(_), Event::SendDone(_)]));
    assert_eq!(lab.counter(Counter::DroppedUnmatched), 1);
}

fn delayed_and_reordered_packets_are_overtaken(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    for (fault, count, order) in [
        (Fault::Delay(ms(3)), 3, &[1, 2, 0][..]),
        (Fault::Reorder, 3, &[1, 0, 2]),
        (Fault::Reorder, 1, &[0]),
    ] {
        lab.fabric.inject(lab.client, fault, Aim::next());
        lab.ping(0..count, lab.options());
        assert_eq!(lab.ends(), order.iter().map(|&number| (number, true, 0)).collect::<Vec<_>>());
    }
}

fn a_pulled_cable_is_an_event_and_traffic_resumes(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::LinkDown, Aim::next());
    lab.ping(0..1, lab.options().retry_until_cancelled());
    assert_eq!(lab.events(), [Event::Port(PortEvent::Down)]);
    assert_eq!(lab.fabric.port(lab.client).attributes().state(), PortState::DOWN);
    lab.fabric.link_up(lab.client);
    assert!(matches!(
        lab.events()[..],
        [Event::Port(PortEvent::Active), Event::Received(_), Event::SendDone(_)]
    ));
}

fn a_fault_can_wait_for_one_packet_in_a_switch(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let towards_client = PortId::new(lab.fabric.find("leaf1").unwrap().node(), 2);
    let is_second_answer =
        |packet: &hca_sim::Packet| packet.mad().is_some_and(|mad| mad.modifier() == 1);
    lab.fabric.inject(towards_client, Fault::Drop, Aim::matching(is_second_answer));
    lab.ping(0..3, lab.options().retries(1));
    assert_eq!(lab.ends(), [(0, true, 0), (2, true, 0), (1, true, 1)]);
}
