//! Memberships, services and subscriptions.

use hca_sim::{Aim, Fault};
use mad_core::sa::SaEventKind::{Failed, InForce, Withdrawn};
use mad_core::{Errno, SendOptions};

use super::*;

on_both_drivers!(
    members_share_a_join_and_leave_only_what_nobody_needs,
    a_second_member_is_checked_against_the_groups_record,
    a_join_that_is_cancelled_under_way_is_undone,
    a_join_with_no_mgid_asks_for_a_new_one_and_leaves_it_when_cancelled,
    a_refused_join_lets_the_next_member_ask,
    changes_to_the_port_end_the_memberships_that_they_touch,
    members_stay_one_group_whenever_the_subnet_prefix_changes,
    a_service_is_renewed_and_follows_the_sm,
    notices_are_acknowledged_and_told_once_each,
    a_retried_withdrawal_does_not_undo_a_newer_registration,
    a_retried_withdrawal_does_not_undo_a_newer_subscription,
    a_join_that_crosses_a_reregistration_is_not_left_in_force,
    a_subscription_that_crosses_a_reregistration_is_made_again,
    a_join_whose_answer_is_read_after_the_link_fell_is_not_in_force,
    a_leaving_member_lends_no_membership_that_a_reregistration_has_ended,
);

const FULL: JoinState = JoinState::FULL_MEMBER;

fn group(pkey: u16) -> Query<McMemberRecord> {
    Query::group(GROUP).keys(PKey::new(pkey), QKey::new(0x77)).mtu(Mtu::BYTES_1024)
}

fn summary(asked: &SaRequest) -> (Method, u8) {
    (asked.mad.method(), asked.mad.attribute::<McMemberRecord>().join_state().bits())
}

fn members_share_a_join_and_leave_only_what_nobody_needs(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    assert_eq!(mock.sa().join(1, &group(0xffff), JoinState::NONE), Err(SaError::NoJoinState));
    let [first, second] = [FULL; 2].map(|state| mock.sa().join(1, &group(0xffff), state).unwrap());
    let asked = mock.only_request();
    let mut record = asked.mad.attribute::<McMemberRecord>();
    assert_eq!(
        (summary(&asked), Some(record.port_gid())),
        ((Method::SET, 1), mock.fabric.gid(mock.client, 0))
    );
    mock.send(
        asked.mad.response(Status::OK).set_attribute(record.set_lid(Lid::new(0xc001))),
        asked.from,
    );
    for id in [first, second] {
        let event = mock.next();
        assert_eq!((event.id(), event.kind(), event.record()), (id, InForce, Some(record)));
    }

    let third = mock.sa().join(1, &Query::group(GROUP), FULL | JoinState::NON_MEMBER).unwrap();
    assert_eq!(summary(&mock.grant()), (Method::SET, 3));
    assert_eq!(mock.events_in(1), [(third, InForce)]);

    mock.sa().cancel(first).unwrap();
    assert_eq!((mock.events_in(1), mock.requests_in(1).len()), (vec![(first, Withdrawn)], 0));
    mock.sa().cancel(third).unwrap();
    mock.sa().cancel(second).unwrap();
    for (id, state) in [(third, 2), (second, 1)] {
        let asked = mock.grant();
        assert_eq!((summary(&asked), asked.mask()), ((Method::DELETE, state), 0x1_0003));
        assert_eq!(mock.next().id(), id);
    }
    assert_eq!((mock.requests_in(5000).len(), mock.sa().slots_in_use()), (0, 0));
}

fn a_second_member_is_checked_against_the_groups_record(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    mock.sa().join(1, &group(0xffff), FULL).unwrap();
    let asked = mock.only_request();
    let mut record = *asked.mad.attribute::<McMemberRecord>().set_rate(Rate::GBPS_10);
    mock.send(asked.mad.response(Status::OK).set_attribute(&record), asked.from);
    mock.next();
    // Rate 5 is 5 Gb/s, and so slower than rate 3.
    let mut by_rate =
        |selector| Query::new(*record.set_rate(Rate::GBPS_5).set_rate_selector(selector), 0x300);
    for (query, kind) in [
        (Query::group(GROUP), InForce),
        (Query::group(GROUP).keys(PKey::DEFAULT, QKey::new(0x78)), Failed(SaFailure::Conflict)),
        (Query::group(GROUP).mtu(Mtu::BYTES_2048), Failed(SaFailure::Conflict)),
        (by_rate(Selector::GREATER_THAN), InForce),
        (by_rate(Selector::LESS_THAN), Failed(SaFailure::Conflict)),
    ] {
        let id = mock.sa().join(1, &query, FULL).unwrap();
        assert_eq!(mock.events_in(1), [(id, kind)]);
    }
    assert_eq!((mock.requests_in(1).len(), SaFailure::Conflict.errno()), (0, Errno::EINVAL));
}

fn a_join_that_is_cancelled_under_way_is_undone(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let id = mock.sa().join(1, &group(0xffff), FULL).unwrap();
    let join = mock.only_request();
    mock.sa().cancel(id).unwrap();
    mock.answer(&join, Status::OK);
    assert_eq!(mock.events_in(1), []);
    assert_eq!(summary(&mock.grant()), (Method::DELETE, 1));
    assert_eq!(mock.events_in(5000), [(id, Withdrawn)]);

    let id = mock.sa().join(1, &group(0xffff), FULL).unwrap();
    mock.sa().cancel(id).unwrap();
    assert_eq!((mock.events_in(5000), mock.requests_in(1).len()), (vec![(id, Withdrawn)], 0));
}

fn a_join_with_no_mgid_asks_for_a_new_one_and_leaves_it_when_cancelled(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let id = mock.sa().join(1, &Query::group(Gid::default()), FULL).unwrap();
    let record = mock.only_request().mad.attribute::<McMemberRecord>();
    assert_eq!(
        (record.group().prefix() >> 32, record.group().guid()),
        (0xff12_0000, record.port_gid().guid())
    );
    mock.sa().cancel(id).unwrap();
    assert_eq!(mock.sa().cancel(id), Err(SaError::Ended));
    let leave = mock.grant();
    assert_eq!((summary(&leave), leave.mad.attribute()), ((Method::DELETE, 1), record));
    assert_eq!((mock.events_in(5000), mock.requests_in(1).len()), (vec![(id, Withdrawn)], 0));
}

fn a_refused_join_lets_the_next_member_ask(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let ids =
        [Query::group(GROUP), group(0xffff)].map(|query| mock.sa().join(1, &query, FULL).unwrap());
    let asked = mock.only_request();
    mock.answer(&asked, Status::SA_INSUFFICIENT_COMPONENTS);
    mock.grant();
    let refused = Failed(SaFailure::Refused(Status::SA_INSUFFICIENT_COMPONENTS));
    assert_eq!(mock.events_in(1), [(ids[0], refused), (ids[1], InForce)]);
}

fn changes_to_the_port_end_the_memberships_that_they_touch(driver: DriverKind) {
    type Change = fn(&mut MockSa);
    let changes: [(Change, bool); 7] = [
        (|mock| mock.fabric.link_down(mock.client), true),
        (|mock| mock.change_port(|info| info.set_lid(Lid::new(77))), true),
        (|mock| mock.change_port(|info| info.set_client_reregister(true)), true),
        (|mock| mock.set_pkeys(&[0xffff, 0x8006, 0x8005]), true),
        (|mock| mock.set_pkeys(&[0xffff]), true),
        (|mock| mock.set_pkeys(&[0xffff, 0x8005, 0x8006]), false),
        (|mock| mock.move_manager_to(1), false),
    ];
    for (index, (change, is_ended)) in changes.into_iter().enumerate() {
        let mut mock = MockSa::new(driver);
        mock.set_pkeys(&[0xffff, 0x8005]);
        let ids = [FULL; 2].map(|state| mock.sa().join(1, &group(0x8005), state).unwrap());
        mock.grant();
        assert_eq!(mock.events_in(1).len(), 2);
        change(&mut mock);
        let ended = ids.map(|id| (id, Failed(SaFailure::Reset)));
        assert_eq!(mock.events_in(1), if is_ended { &ended[..] } else { &[] }, "change {index}");
    }
    assert_eq!(SaFailure::Reset.errno(), Errno::ENETRESET);
}

fn members_stay_one_group_whenever_the_subnet_prefix_changes(driver: DriverKind) {
    for moment in 0..6 {
        let mut mock = MockSa::new(driver);
        let (mut ids, mut events) = (Vec::new(), Vec::new());
        let mut serve = |mock: &mut MockSa| {
            let mut granted = Vec::new();
            for _ in 0..10 {
                for asked in mock.requests_in(100) {
                    mock.answer(&asked, Status::OK);
                    granted.push(summary(&asked));
                }
            }
            events.extend(mock.events_in(1));
            granted
        };
        for step in 0..6 {
            if step == moment {
                mock.change_port(|info| info.set_gid_prefix(0xfec0 << 48));
            }
            match step {
                0 | 1 | 4 => ids.push(mock.sa().join(1, &group(0xffff), FULL).unwrap()),
                2 => _ = mock.requests_in(400),
                3 => assert_eq!(serve(&mut mock), [(Method::SET, 1)], "moment {moment}"),
                _ => assert_eq!(serve(&mut mock), [], "moment {moment}"),
            }
        }
        for (left, &id) in (0..3).rev().zip(&ids) {
            mock.sa().cancel(id).unwrap();
            let leave = (left == 0).then_some((Method::DELETE, 1));
            assert_eq!(serve(&mut mock), leave.as_slice(), "moment {moment}");
        }
        let expected = [InForce, Withdrawn].map(|kind| ids.iter().map(move |&id| (id, kind)));
        assert!(events.iter().copied().eq(expected.into_iter().flatten()), "{moment}: {events:?}");
    }
}

fn a_service_is_renewed_and_follows_the_sm(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let id = mock
        .sa()
        .register_service(1, ServiceRecord::new(ServiceId::new(5), "echo").unwrap().set_lease(60))
        .unwrap();
    let record = mock.grant().mad.attribute::<ServiceRecord>();
    assert_eq!(
        (record.name(), Some(record.gid())),
        (&b"echo"[..], mock.fabric.gid(mock.client, 0))
    );
    assert_eq!(mock.events_in(29_999), [(id, InForce)]);
    assert!(mock.requests_in(0).is_empty());
    let same = ServiceRecord::new(ServiceId::new(5), "again").unwrap();
    assert_eq!(mock.sa().register_service(1, &same), Err(SaError::AlreadyHeld));
    mock.fabric.run_for(ms(1));
    mock.grant();
    assert_eq!(mock.events_in(1), [], "a renewal is no news");

    // The new SM takes far longer to start than a request's retries last.
    mock.move_manager_to(1);
    assert!(mock.requests_in(6000).len() > 11);
    let asked = mock.requests_in(300).remove(0);
    mock.answer(&asked, Status::OK);
    assert_eq!((mock.events_in(1), asked.mad.attribute()), (vec![(id, InForce)], record));

    mock.sa().cancel(id).unwrap();
    let asked = mock.grant();
    assert_eq!((asked.mad.method(), asked.mask()), (Method::DELETE, 0b111));
    assert_eq!((mock.events_in(100_000), mock.requests_in(1).len()), (vec![(id, Withdrawn)], 0));
}

fn notices_are_acknowledged_and_told_once_each(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let ids = [TrapNumber::PORT_IN_SERVICE, TrapNumber::PORT_OUT_OF_SERVICE].map(|number| {
        let id = mock.sa().subscribe(1, number).unwrap();
        for overlapping in [number, TrapNumber::ANY] {
            assert_eq!(mock.sa().subscribe(1, overlapping), Err(SaError::AlreadyHeld));
        }
        let info = mock.grant().mad.attribute::<InformInfo>();
        assert_eq!(
            (info.trap_number(), info.subscribes(), mock.next().kind()),
            (number, true, InForce)
        );
        id
    });

    let options =
        SendOptions::to(Address::gsi(mock.fabric.lid(mock.client))).timeout(ms(10)).retries(3);
    mock.fabric.inject(mock.client, hca_sim::Fault::Drop, hca_sim::Aim::after(2));
    for (number, guid) in [(64, 1), (65, 2), (64, 3)] {
        let mut notice =
            *Notice::default().set_generic(true).set_trap_number(TrapNumber::new(number));
        notice.details_mut()[6..22].copy_from_slice(&Gid::new(0, Guid::new(guid)).octets());
        let mut report =
            Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::REPORT, AttributeId::NOTICE);
        report.as_bytes_mut()[56..120].copy_from_slice(notice.as_bytes());
        mock.send(&report, options);
    }
    for (id, guid) in [(ids[0], 1), (ids[1], 2), (ids[0], 3)] {
        let event = mock.next();
        assert_eq!(
            (event.id(), event.notice().unwrap().gid()),
            (id, Some(Gid::new(0, Guid::new(guid))))
        );
    }
    assert_eq!(mock.events_in(1000), []);
    let responses = mock.requests_in(0);
    assert_eq!(
        responses.iter().map(|asked| asked.mad.method()).collect::<Vec<_>>(),
        [Method::REPORT_RESPONSE; 3]
    );

    mock.sa().cancel(ids[1]).unwrap();
    assert!(!mock.grant().mad.attribute::<InformInfo>().subscribes());
    assert_eq!(mock.events_in(1), [(ids[1], Withdrawn)]);
    mock.change_port(|info| info.set_client_reregister(true));
    mock.grant();
    assert_eq!(mock.events_in(1), [(ids[0], InForce)]);
}

fn a_retried_withdrawal_does_not_undo_a_newer_registration(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let service = ServiceRecord::new(ServiceId::new(1), "disk").unwrap();
    let old = mock.sa().register_service(1, &service).unwrap();
    mock.grant();
    mock.next();
    mock.sa().cancel(old).unwrap();
    let _lost = mock.only_request();
    mock.sa().register_service(1, &service).unwrap();
    assert_eq!(mock.grant_all().unwrap().method(), Method::SET, "{:?}", mock.events_in(1));
}

fn a_retried_withdrawal_does_not_undo_a_newer_subscription(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let old = mock.subscribed(TrapNumber::ANY);
    mock.sa().cancel(old).unwrap();
    let _lost = mock.only_request();
    mock.sa().subscribe(1, TrapNumber::ANY).unwrap();
    assert!(mock.grant_all().unwrap().attribute::<InformInfo>().subscribes());
}

fn a_join_that_crosses_a_reregistration_is_not_left_in_force(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let id = mock.sa().join(1, &group(0xffff), JoinState::FULL_MEMBER).unwrap();
    let asked = mock.only_request();
    mock.change_port(|info| info.set_client_reregister(true));
    mock.answer(&asked, Status::OK);
    let is_asked_again = mock.grant_all().is_some();
    let events = mock.events_in(1);
    assert!(is_asked_again || events.contains(&(id, Failed(SaFailure::Reset))), "{events:?}");
}

fn a_join_whose_answer_is_read_after_the_link_fell_is_not_in_force(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let subscription = mock.subscribed(TrapNumber::ANY);
    mock.sa().join(1, &group(0xffff), JoinState::FULL_MEMBER).unwrap();
    let asked = mock.only_request();
    // The client reads nothing more until its user has taken this.
    mock.report(1, 66, 1);
    mock.answer(&asked, Status::OK);
    mock.fabric.run_for(ms(1));
    mock.fabric.link_down(mock.client);
    assert_eq!(mock.events_in(1), [(subscription, SaEventKind::Notice)]);
    assert_eq!(mock.events_in(1), []);
}

fn a_leaving_member_lends_no_membership_that_a_reregistration_has_ended(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let old = mock.sa().join(1, &group(0xffff), JoinState::FULL_MEMBER).unwrap();
    mock.grant();
    assert_eq!(mock.events_in(1), [(old, InForce)]);
    // These take all the port's sends, so that the next two wait.
    for number in 0..40 {
        mock.sa().get(1, &Query::path_to_lid(Lid::new(number + 1)).retries(0)).unwrap();
    }
    mock.sa().join(1, &group(0xffff), JoinState::FULL_MEMBER).unwrap();
    mock.sa().cancel(old).unwrap();
    mock.change_port(|info| info.set_client_reregister(true));
    let last = mock.grant_all().unwrap();
    assert_eq!((last.attribute_id(), last.method()), (AttributeId::MC_MEMBER_RECORD, Method::SET));
}

/// A Tavor's link is down until QP0 is back, and the card does not say so.
#[test]
fn a_membership_ends_with_a_link_that_fell_while_its_port_was_reopened() {
    let mut mock = MockSa::new(DriverKind::Mthca);
    let id = mock.sa().join(1, &group(0xffff), JoinState::FULL_MEMBER).unwrap();
    mock.grant();
    assert_eq!(mock.events_in(1), [(id, InForce)]);
    mock.fabric.inject(mock.client, Fault::CqOverrun, Aim::next());
    mock.fabric.inject(mock.client, Fault::SlowModify(ms(200)), Aim::next());
    mock.report(1, 66, 1);
    assert_eq!(mock.events_in(2000), [(id, Failed(SaFailure::Reset))]);
}

fn a_subscription_that_crosses_a_reregistration_is_made_again(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    mock.sa().subscribe(1, TrapNumber::ANY).unwrap();
    let asked = mock.only_request();
    mock.change_port(|info| info.set_client_reregister(true));
    mock.answer(&asked, Status::OK);
    assert!(mock.grant_all().is_some());
}
