//! A driver whose `modify_qp` is slow or fails, that is reset, or that cannot migrate.

use mad_core::cm::CmEventKind as Kind;
use mad_core::driver::DriverError;
use mad_core::qp::{MigrationState, QpState};
use mad_core::sa::{Query, SaError};
use mad_core::verbs::Verbs;
use mad_core::wire::connection::{AprStatus, Failover, Rep};

use super::host::{BROKEN, Host};
use super::*;

on_both_drivers!(
    a_slow_command_is_repeated_unchanged_and_nothing_is_told_before_it_ends,
    a_move_that_fails_ends_both_sides_with_a_rej_or_after_the_rtu_a_dreq,
    a_rearm_that_fails_refuses_the_lap_and_keeps_the_connection,
    a_migration_just_before_a_load_is_not_taken_for_one_to_the_new_path,
    a_stack_that_is_opened_again_keeps_its_listeners,
    a_reset_device_gives_no_new_qp_to_an_old_connection,
    a_command_that_never_ends_fails_its_connection,
    a_qp_that_answers_again_delays_no_other,
    a_message_waits_for_a_qp_that_answers_again,
    a_peers_dreq_does_not_take_the_place_of_one_that_waits_for_its_qp,
    an_event_that_is_never_told_gives_its_place_back,
    a_device_that_cannot_migrate_proposes_no_alternate_and_declines_a_peers,
);

fn a_slow_command_is_repeated_unchanged_and_nothing_is_told_before_it_ends(kind: DriverKind) {
    let mut host = Host::new(kind, 3);
    let (id, _) = host.connected();
    host.stack.cm().disconnect(id).unwrap();
    let (event, state) = host.next();
    assert_eq!((event.kind(), state), (Kind::Disconnected, Some(QpState::Error)));
}

fn a_move_that_fails_ends_both_sides_with_a_rej_or_after_the_rtu_a_dreq(kind: DriverKind) {
    const ACTIVE: usize = 0;
    const PASSIVE: usize = 1;
    let (failed, rejected) = (Kind::Failed(BROKEN), Kind::Rejected(RejectReason::NO_QP));
    let cases: [(_, _, &[_]); 4] = [
        (PASSIVE, QpState::Rtr, &[(PASSIVE, failed), (ACTIVE, rejected)]),
        (ACTIVE, QpState::Rtr, &[(ACTIVE, failed), (PASSIVE, rejected)]),
        (ACTIVE, QpState::Rts, &[(ACTIVE, failed), (PASSIVE, rejected)]),
        (
            PASSIVE,
            QpState::Rts,
            &[(ACTIVE, Kind::Established), (PASSIVE, failed), (ACTIVE, Kind::Disconnected)],
        ),
    ];
    for (broken, state, story) in cases {
        let mut host = Host::new(kind, 0);
        let qps = [host.qp(), host.qp()];
        host.driver.fails_to_enter = Some((qps[broken], state));
        let request = Request::new(SERVICE, &host.path);
        host.stack.cm().connect(&mut host.driver, qps[ACTIVE], &request).unwrap();
        let id = host.next().0.id();
        host.stack.cm().accept(&mut host.driver, id, qps[PASSIVE], &Parameters::new()).unwrap();
        for &(side, expected) in story {
            let (event, _) = host.next();
            assert_eq!((event.qp(), event.kind()), (Some(qps[side]), expected), "{broken} {state}");
        }
        assert_eq!(qps.map(|qp| host.driver.query_qp(qp).unwrap().state()), [QpState::Error; 2]);
    }
}

fn a_rearm_that_fails_refuses_the_lap_and_keeps_the_connection(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (id, qps) = host.connected();
    host.driver.fails_to_rearm = Some(qps[1]);
    host.path.set_service_level(1);
    host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap();
    for expected in [Kind::AlternateFailed(BROKEN), Kind::AlternateRefused(AprStatus::REJECTED)] {
        let (event, state) = host.next();
        assert_eq!((event.kind(), state), (expected, Some(QpState::Rts)));
        assert_eq!(host.stack.cm().connection(event.id()).unwrap().alternate_path(), None);
    }
    host.driver.fails_to_rearm = Some(qps[0]);
    host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap();
    assert_eq!(host.kinds(), [Kind::AlternateLoaded, Kind::AlternateFailed(BROKEN)]);
    assert_eq!(host.stack.cm().connection(id).unwrap().alternate_path(), None);
    host.driver.fails_to_rearm = None;
    host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap();
    assert_eq!([host.next().0.kind(), host.next().0.kind()], [Kind::AlternateLoaded; 2]);
    assert_eq!(
        qps.map(
            |qp| host.driver.query_qp(qp).unwrap().migration_state() != MigrationState::Migrated
        ),
        [true; 2]
    );
}

fn a_migration_just_before_a_load_is_not_taken_for_one_to_the_new_path(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (id, qps) = host.connected();
    host.stack.cm().send_lap(&mut host.driver, id, host.path.set_service_level(1), &[]).unwrap();
    assert_eq!(host.kinds(), [Kind::AlternateLoaded; 2]);
    host.driver.migrates = Some(qps[0]);
    host.stack.cm().send_lap(&mut host.driver, id, host.path.set_service_level(2), &[]).unwrap();
    host.kinds();
    let level = host.driver.query_qp(qps[0]).unwrap().route().service_level();
    assert_eq!((level, host.stack.cm().connection(id).unwrap().path().service_level()), (1, 1));
}

fn a_stack_that_is_opened_again_keeps_its_listeners(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    host.stack.close(&mut host.driver, |_, _, event| panic!("{event:?} is a service's own"));
    assert_eq!(host.stack.next_deadline(), None);
    assert_eq!(
        host.stack.sa().get(1, &Query::path_to_lid(Lid::new(1))),
        Err(SaError::NotAttached(1))
    );
    host.stack.open(host.now, &mut host.driver).unwrap();
    host.driver.activate();
    host.stack.poll(host.now, &mut host.driver, 16);
    host.connected();
}

fn a_reset_device_gives_no_new_qp_to_an_old_connection(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (old, _) = host.connected();
    host.stack.close(&mut host.driver, |_, _, _| {});
    host.driver = {
        let mut other = Host::new(kind, 0);
        other.stack.close(&mut other.driver, |_, _, _| {});
        other.driver
    };
    host.stack.open(host.now, &mut host.driver).unwrap();
    host.driver.activate();
    let fresh = host.qp();
    let init =
        QpAttributes::new().state(QpState::Init).port(1).pkey_index(0).access(Access::REMOTE_WRITE);
    Verbs::modify_qp(&mut host.driver, fresh, &init).unwrap();
    assert_eq!(host.stack.cm().disconnect(old), Err(CmError::Stale));
    host.stack.poll(host.now, &mut host.driver, 16);
    assert_eq!(host.driver.query_qp(fresh).unwrap().state(), QpState::Init);
}

fn a_command_that_never_ends_fails_its_connection(kind: DriverKind) {
    let mut host = Host::new(kind, usize::MAX);
    let qps = [host.qp(), host.qp()];
    host.stack.cm().connect(&mut host.driver, qps[0], &Request::new(SERVICE, &host.path)).unwrap();
    let id = host.next().0.id();
    host.stack.cm().accept(&mut host.driver, id, qps[1], &Parameters::new()).unwrap();
    let start = host.now;
    let event = loop {
        host.stack.poll(host.now, &mut host.driver, 16);
        match host.stack.cm().next_event() {
            Some(event) => break event,
            None => host.now = host.stack.cm().next_deadline().unwrap(),
        }
    };
    assert_eq!((event.id(), event.kind()), (id, Kind::Failed(DriverError::Again)));
    assert_eq!(host.now.since(start).as_secs(), 20, "RTR, and then ERR");
}

fn a_device_that_cannot_migrate_proposes_no_alternate_and_declines_a_peers(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (path, qps) = (host.path, [host.qp(), host.qp()]);
    let (plain, unsupported) =
        (Request::new(SERVICE, &path), DriverError::Unsupported("path migration"));
    host.driver.can_migrate = false;
    for request in [plain.alternate(&path), plain.protected()] {
        let refused = host.stack.cm().connect(&mut host.driver, qps[0], &request);
        assert_eq!(refused, Err(unsupported.into()));
    }

    // The host is its own peer, so it can migrate only while it acts as the active side.
    host.driver.can_migrate = true;
    let id = host.stack.cm().connect(&mut host.driver, qps[0], &plain.alternate(&path)).unwrap();
    host.driver.can_migrate = false;
    let asked = host.next().0.id();
    host.stack.cm().accept(&mut host.driver, asked, qps[1], &Parameters::new()).unwrap();
    let [(active, _), _] = [host.next(), host.next()];
    assert_eq!(Rep::of(active.message().unwrap()).unwrap().failover(), Failover::UNSUPPORTED);

    assert_eq!(host.stack.cm().send_lap(&mut host.driver, id, &path, &[]), Err(unsupported.into()));
    host.driver.can_migrate = true;
    host.stack.cm().send_lap(&mut host.driver, id, &path, &[]).unwrap();
    host.driver.can_migrate = false;
    assert_eq!(host.next().0.kind(), Kind::AlternateRefused(AprStatus::UNSUPPORTED));
}

fn a_qp_that_answers_again_delays_no_other(kind: DriverKind) {
    let mut host = Host::with_slots(kind, 0, 5);
    let qps = [host.qp(), host.qp()];
    host.driver.stuck = Some(qps[1]);
    host.stack.cm().connect(&mut host.driver, qps[0], &Request::new(SERVICE, &host.path)).unwrap();
    let id = host.next().0.id();
    host.stack.cm().accept(&mut host.driver, id, qps[1], &Parameters::new()).unwrap();
    let start = host.now;
    host.connected();
    assert!(host.now.since(start) < ms(20));
    host.driver.stuck = None;
    assert_eq!([host.next().0.kind(), host.next().0.kind()], [Kind::Established; 2]);
}

fn a_message_waits_for_a_qp_that_answers_again(kind: DriverKind) {
    for (is_lap, told) in [(true, Kind::AlternateLoaded), (false, Kind::Disconnected)] {
        let mut host = Host::new(kind, 0);
        let (qps, request) = ([host.qp(), host.qp()], Request::new(SERVICE, &host.path));
        let id = host.stack.cm().connect(&mut host.driver, qps[0], &request).unwrap();
        let asked = host.next().0.id();
        host.stack.cm().accept(&mut host.driver, asked, qps[1], &Parameters::new()).unwrap();
        assert_eq!(host.next().0.id(), id);
        // The RTU is on its way, and the next message comes while the passive QP is not yet in RTS.
        host.driver.stuck = Some(qps[1]);
        host.path.set_service_level(1);
        match is_lap {
            true => host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap(),
            false => host.stack.cm().disconnect(id).unwrap(),
        }
        assert!(host.try_next().is_none());
        host.driver.stuck = None;
        let events = [(); 3].map(|()| host.next().0).map(|event| (event.id(), event.kind()));
        assert_eq!(events, [(asked, Kind::Established), (asked, told), (id, told)]);
    }
}

fn a_peers_dreq_does_not_take_the_place_of_one_that_waits_for_its_qp(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (qps, request) = ([host.qp(), host.qp()], Request::new(SERVICE, &host.path));
    let id = host.stack.cm().connect(&mut host.driver, qps[0], &request).unwrap();
    let asked = host.next().0.id();
    host.stack.cm().accept(&mut host.driver, asked, qps[1], &Parameters::new()).unwrap();
    assert_eq!(host.kinds(), [Kind::Established; 2]);
    host.driver.stuck = Some(qps[0]);
    [id, asked].into_iter().for_each(|end| host.stack.cm().disconnect(end).unwrap());
    assert_eq!(host.kinds(), []);
    host.driver.stuck = None;
    let (event, _) = host.next();
    assert_eq!((event.id(), event.kind()), (asked, Kind::Disconnected));
    assert_eq!(event.message().unwrap().attribute_id(), AttributeId::CM_DREQ);
}

fn an_event_that_is_never_told_gives_its_place_back(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    for _ in 0..4 {
        let (qps, request) = ([host.qp(), host.qp()], Request::new(SERVICE, &host.path));
        host.driver.stuck = Some(qps[0]);
        let id = host.stack.cm().connect(&mut host.driver, qps[0], &request).unwrap();
        let asked = host.next().0.id();
        host.stack.cm().accept(&mut host.driver, asked, qps[1], &Parameters::new()).unwrap();
        assert_eq!(host.kinds(), [], "the REP has come, and its event waits for the QP");
        host.stack.cm().destroy(id).unwrap();
        assert_eq!(host.kinds(), [Kind::Established, Kind::Disconnected, Kind::TimewaitEnded]);
        qps.into_iter().for_each(|qp| host.driver.destroy_qp(qp).unwrap());
    }
}
