//! Waits and timers that are longer than the clock.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::{Aim, Arena, DriverKind, Fault};
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    a_wait_without_limit_leaves_the_clock_usable,
    a_wait_without_limit_sees_a_distant_timeout,
    what_is_put_off_for_ever_never_happens,
];

const YEAR: Duration = Duration::from_secs(365 * 86_400);
const NO_LIMITS: [Duration; 3] =
    [Duration::MAX, Duration::from_nanos(u64::MAX - 1), Duration::from_secs(u32::MAX as u64)];

fn assert_usable(lab: &mut Lab) {
    assert!(lab.fabric.now() < Instant::ZERO + ms(60_000), "{:?}", lab.fabric.now());
    lab.ping(7..8, lab.options());
    assert_eq!(lab.ends(), [(7, true, 0)]);
}

fn a_wait_without_limit_leaves_the_clock_usable(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    for limit in NO_LIMITS {
        assert!(lab.fabric.next_cm_event(lab.client, limit).is_none());
        assert!(lab.fabric.next_sa_event(lab.client, limit).is_none());
        assert_eq!(lab.fabric.next_event(lab.client, lab.agent, limit), None);
        assert!(!lab.fabric.run_until(limit, |_| false));
        lab.fabric.run_for(limit);
        assert_usable(&mut lab);
    }
}

fn a_wait_without_limit_sees_a_distant_timeout(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::Drop, Aim::next());
    lab.ping(0..1, lab.options().timeout(YEAR));
    let event = lab.fabric.next_event(lab.client, lab.agent, Duration::MAX);
    assert!(
        matches!(event, Some(Event::SendDone(done)) if done.result() == Err(SendFailure::TimedOut))
    );
}

fn what_is_put_off_for_ever_never_happens(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.fabric.inject(lab.client, Fault::Delay(Duration::MAX), Aim::next());
    lab.ping(0..1, lab.options().timeout(Duration::MAX));
    assert_eq!(lab.fabric.next_event(lab.client, lab.agent, Duration::MAX), None);
    assert_eq!(lab.fabric.next_deadline(), None);
    assert_usable(&mut lab);
}

#[test]
#[should_panic = "virtual time ends after 500 years"]
fn running_out_of_time_is_told() {
    let mut lab = Lab::new(DriverKind::Sim);
    (0..6).for_each(|_| lab.fabric.run_for(99 * YEAR));
}

#[test]
fn a_distant_deadline_is_scheduled_once() {
    let mut lab = Lab::new(DriverKind::Sim);
    lab.fabric.inject(lab.client, Fault::Drop, Aim::next());
    lab.ping(0..1, lab.options().timeout(YEAR));
    for number in 1..100 {
        lab.ping(number..number + 1, lab.options());
        lab.events();
    }
    let mut steps = 0;
    lab.fabric.run_until(2 * YEAR, |_| {
        steps += 1;
        false
    });
    assert!(steps < 10, "{steps}");
}

#[test]
fn a_handler_is_dropped_once_its_agent_has_closed() {
    struct Watcher(Rc<Cell<bool>>);
    impl Handler<Arena> for Watcher {
        fn on_receive(&mut self, _: &mut Port<Arena>, _: AgentId, _: &Received) {}

        fn on_closed(&mut self, _: &mut Port<Arena>, _: AgentId) {
            self.0.set(true);
        }
    }
    let (mut lab, is_closed) = (Lab::new(DriverKind::Sim), Rc::default());
    lab.fabric.attach(lab.client, lab.agent, Watcher(Rc::clone(&is_closed)));
    lab.ping(0..100, lab.options());
    lab.fabric.port(lab.client).unregister(lab.agent).unwrap();
    lab.fabric.run_for(ms(1));
    assert_eq!((is_closed.get(), Rc::strong_count(&is_closed)), (true, 1));
}
