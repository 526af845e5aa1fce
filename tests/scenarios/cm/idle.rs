//! Connections that carry nothing while their paths fail, and those that cannot be saved.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::Armed;

use super::*;

on_both_drivers!(
    it_survives_a_pulled_cable_when_new_and_after_each_repair,
    it_says_when_it_is_armed,
    a_probe_takes_no_room_and_gives_no_completion,
    it_follows_a_new_lid_at_either_end_within_a_second,
    a_new_manager_is_subscribed_to_again,
    a_users_withdrawal_does_not_end_the_cms_subscription,
    the_two_ends_may_have_different_lmcs,
    one_that_is_not_armed_ends_when_its_lids_change,
    a_peer_that_answers_no_lap_is_left_when_its_lids_change,
    one_whose_peer_has_rebooted_ends_once_its_laps_show_that,
    one_whose_qp_has_failed_ends_and_asks_no_more,
    a_failed_qp_is_noticed_though_its_cq_is_never_polled,
    a_rej_that_withdraws_a_rep_may_be_lost,
    a_req_tries_the_alternate_path,
    a_late_rep_keeps_the_order_of_the_first_req,
    each_distinct_path_is_asked_for_once,
);

fn it_survives_a_pulled_cable_when_new_and_after_each_repair(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.protected();
    for victim in [p.host, second(a.host), a.host, second(p.host)].repeat(5) {
        rig.fabric.link_down(victim);
        for end in [a, p] {
            assert_eq!(rig.kinds_after(end.host, ms(120)), [Kind::Migrated]);
        }
        rig.fabric.link_up(victim);
        for end in [a, p] {
            assert_eq!(rig.kinds_after(end.host, ms(100)), [Kind::AlternateLoaded]);
        }
        assert_eq!(rig.migration(link), [(Armed, 3 - victim.number()); 2]);
    }
    // This time the send finds the dead path before the SA has.
    rig.fabric.stop_manager();
    rig.fabric.link_down(p.host);
    assert!(rig.carries(a, p, 1));
}

fn it_says_when_it_is_armed(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
    let wish = Parameters::new().report_armed();
    let request = Request::new(SERVICE, &primary).alternate(&spare).protected().parameters(wish);
    let id = rig.connect(a, &request).unwrap();
    let asked = rig.expect(p.host, Kind::Request).id();
    let is_armed = |rig: &mut Rig| {
        let (cm, driver) = rig.fabric.cm_and_driver(a.host);
        cm.is_armed(driver, id).unwrap()
    };
    assert!(!is_armed(&mut rig));
    rig.accept(p, asked, &wish).unwrap();
    for end in [a, p] {
        assert_eq!(rig.kinds_after(end.host, ms(5)), [Kind::Established, Kind::Armed]);
    }
    assert!(is_armed(&mut rig));
    rig.fabric.link_down(p.host);
    assert_eq!(
        (rig.kinds_after(a.host, ms(1000)), is_armed(&mut rig)),
        (vec![Kind::Migrated], false)
    );
    rig.fabric.link_up(p.host);
    assert_eq!(rig.kinds_after(a.host, ms(1000)), [Kind::AlternateLoaded, Kind::Armed]);
}

fn a_probe_takes_no_room_and_gives_no_completion(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, a_id, .. } = rig.protected();
    assert_eq!(rig.completion(a, ms(10)), None);
    rig.fabric.link_down(second(p.host));
    rig.migrate(a.host, a_id).unwrap();
    rig.fabric.run_for(ms(1));
    let sends = [SendWork::send(WorkId::new(1), &[]); 17];
    assert_eq!(rig.fabric.verbs(a.host).post_send(a.qp, &sends), Ok(16));
    assert_eq!(std::iter::from_fn(|| rig.completion(a, ms(5000))).count(), 16);
}

impl Rig {
    #[track_caller]
    fn assert_follows(&mut self, link: Link, moved: End, lid: u16) {
        let peer = if moved.host == link.a.host { link.p } else { link.a };
        self.fabric.change_lid(moved.host, Lid::new(lid)).unwrap();
        self.fabric.run_for(ms(1000));
        let status = self.status(peer);
        let routes = [Some(status.route()), status.alternate_path().map(|path| path.route())];
        assert!(routes.into_iter().flatten().any(|route| route.lid() == Lid::new(lid)));
        assert_eq!(self.migration(link).map(|(state, _)| state), [Armed; 2]);
    }

    fn single_path(&mut self, path: PathRecord) -> Link {
        let link = self.managed(&Request::new(SERVICE, &path).protected());
        assert_eq!(self.kinds_after(link.a.host, ms(15_000)), []);
        link
    }
}

fn it_follows_a_new_lid_at_either_end_within_a_second(driver: DriverKind) {
    for has_alternate in [false, true] {
        let mut rig = Rig::new(driver);
        let link = if has_alternate { rig.protected() } else { rig.single_path(rig.primary) };
        for (moved, lid) in [link.a, link.p, link.p, link.a].into_iter().zip(100..) {
            rig.assert_follows(link, moved, lid);
        }
        assert!(rig.carries(link.a, link.p, 1) && rig.carries(link.p, link.a, 2));
    }
}

fn a_new_manager_is_subscribed_to_again(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.single_path(rig.primary);
    rig.fabric.stop_manager();
    rig.fabric.bring_up().unwrap();
    rig.fabric.run_for(ms(14_000));
    rig.assert_follows(link, link.p, 100);
}

fn a_users_withdrawal_does_not_end_the_cms_subscription(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.single_path(rig.primary);
    for port in [1, 2] {
        let id = rig.fabric.sa(rig.active).subscribe(port, TrapNumber::PORT_IN_SERVICE).unwrap();
        rig.fabric.run_for(ms(10));
        rig.fabric.sa(rig.active).cancel(id).unwrap();
    }
    rig.fabric.run_for(ms(10));
    rig.assert_follows(link, link.p, 100);
}

fn the_two_ends_may_have_different_lmcs(driver: DriverKind) {
    let mut rig = Rig::with_lids(driver, "lid 16 lmc 2", "lid 33 lmc 0");
    let link = rig.single_path(rig.primary);
    for lid in [64, 65, 64] {
        rig.assert_follows(link, link.p, lid);
    }
    assert!(rig.carries(link.a, link.p, 1));

    let mut rig = Rig::with_lids(driver, "lid 16 lmc 0", "lid 32 lmc 2");
    let link = rig.single_path(*rig.primary.clone().set_destination_lid(Lid::new(33)));
    assert_eq!(rig.status(link.a).route().lid(), Lid::new(33));
    rig.fabric.change_lid(link.p.host, Lid::new(64)).unwrap();
    rig.fabric.run_for(ms(1000));
    assert_eq!(rig.status(link.a).route().lid(), Lid::new(65));
    assert!(rig.carries(link.a, link.p, 1));
}

fn one_that_is_not_armed_ends_when_its_lids_change(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, .. } =
        rig.never_armed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
    rig.fabric.change_lid(p.host, Lid::new(100)).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(300)), [Kind::PathLost]);
    assert_eq!(rig.kinds_after(p.host, ms(0)), [Kind::DisconnectRequest]);
}

fn a_peer_that_answers_no_lap_is_left_when_its_lids_change(driver: DriverKind) {
    // With the REQ's alternate path the QP is armed, and only the LAP's timeouts show that it is in vain.
    for (has_alternate, limit) in [(false, 300), (true, 3000)] {
        let mut rig = Rig::new(driver);
        let (primary, spare) = (rig.primary, rig.spare);
        let request = Request::new(SERVICE, &primary).protected();
        rig.lose(rig.active, AttributeId::CM_LAP, 100);
        let Link { a, p, .. } =
            rig.managed(&if has_alternate { request.alternate(&spare) } else { request });
        rig.fabric.link_down(second(p.host));
        assert_eq!(rig.kinds_after(a.host, ms(15_000)), []);
        rig.fabric.change_lid(p.host, Lid::new(100)).unwrap();
        assert!(rig.kinds_after(a.host, ms(limit)).contains(&Kind::PathLost), "{has_alternate}");
        assert_eq!(rig.kinds_after(p.host, ms(0))[0], Kind::Disconnected);
        rig.assert_nothing_leaks();
    }
}

fn one_whose_peer_has_rebooted_ends_once_its_laps_show_that(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, .. } = rig.protected();
    rig.fabric.link_down(a.host);
    assert_eq!(rig.kinds_after(a.host, ms(1000)), [Kind::Migrated]);
    rig.fabric.reboot(p.host).unwrap();
    rig.cm(p.host).listen(SERVICE).unwrap();
    rig.fabric.link_up(a.host);

    // Until the SA has been asked again, the answers might be a stranger's.
    let mut told = rig.kinds_after(a.host, ms(19_000));
    told.dedup();
    assert_eq!(told, [Kind::AlternateRefused(connection::AprStatus::INVALID_ID)]);
    let rejected = Kind::Rejected(RejectReason::INVALID_ID);
    let told = rig.kinds_after(a.host, ms(20_000));
    assert!(told.ends_with(&[rejected, Kind::Disconnected, Kind::TimewaitEnded]), "{told:?}");
    rig.assert_nothing_leaks();
}

fn one_whose_qp_has_failed_ends_and_asks_no_more(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, .. } = rig.protected();
    rig.post(a, p, 1);
    // As after a reboot, the peer has no such QP.
    rig.modify(p, Ok(mad_core::qp::ToReset::new().into()));
    assert_eq!(rig.completion(a, ms(5000)), Some(CompletionStatus::RETRIES_EXCEEDED));
    assert!(rig.kinds_after(a.host, ms(1)).contains(&Kind::QpError));
    let queries = rig.queries();
    rig.assert_nothing_leaks();
    assert_eq!(rig.queries(), queries);
}

fn a_failed_qp_is_noticed_though_its_cq_is_never_polled(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    // The second connection finds the first one's completions in the CQ.
    for byte in [1, 2] {
        rig.connect(a, &Request::new(SERVICE, &primary)).unwrap();
        let id = rig.expect(p.host, Kind::Request).id();
        rig.accept(p, id, &Parameters::new()).unwrap();
        rig.expect(p.host, Kind::Established);
        rig.post(a, p, byte);
        rig.modify(p, Ok(mad_core::qp::ToReset::new().into()));
        assert_eq!(
            rig.kinds_after(a.host, ms(5000)),
            [Kind::Established, Kind::QpError, Kind::Disconnected, Kind::TimewaitEnded]
        );
        assert_eq!(rig.fabric.verbs(a.host).poll_event(), None, "the user has not armed its CQ");
        rig.assert_nothing_leaks();
    }
}

fn a_rej_that_withdraws_a_rep_may_be_lost(driver: DriverKind) {
    let rejected = Kind::Rejected(RejectReason::CONSUMER);
    let ended = [Kind::Established, Kind::Disconnected, Kind::TimewaitEnded];
    for (lost, told) in [(AttributeId::CM_RTU, &ended[..]), (AttributeId::CM_REP, &[rejected])] {
        let mut rig = Rig::new(driver);
        let (primary, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
        rig.lose(p.host, AttributeId::CM_REJ, 1);
        [a, p].into_iter().for_each(|end| rig.lose(end.host, lost, 1));
        rig.connect(a, &Request::new(SERVICE, &primary)).unwrap();
        let id = rig.expect(p.host, Kind::Request).id();
        rig.accept(p, id, &Parameters::new()).unwrap();
        rig.fabric.run_for(ms(1));
        rig.cm(p.host).destroy(id).unwrap();
        assert_eq!(rig.kinds_after(a.host, ms(5000)), told);
        rig.assert_nothing_leaks();
    }
}

fn a_req_tries_the_alternate_path(driver: DriverKind) {
    for (is_local, limit) in [(true, 10), (false, 4500)] {
        let mut rig = Rig::new(driver);
        let (primary, spare) = (rig.primary, rig.spare);
        let victim = if is_local { rig.active } else { rig.passive };
        rig.fabric.link_down(victim);
        rig.fabric.run_for(ms(1));
        let start = rig.fabric.now();
        let link = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
        assert!(millis_between(start, rig.fabric.now()) < limit);
        assert!(rig.carries(link.a, link.p, 1));
        rig.fabric.link_up(victim);
        rig.fabric.run_for(ms(100));
        assert_eq!(rig.migration(link), [(Armed, 2); 2]);
        rig.fabric.link_down(second(victim));
        assert!(rig.carries(link.a, link.p, 2));
    }
}

fn a_late_rep_keeps_the_order_of_the_first_req(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
    let a_id = rig.connect(a, &Request::new(SERVICE, &primary).alternate(&spare)).unwrap();
    let p_id = rig.expect(p.host, Kind::Request).id();
    rig.fabric.run_for(ms(5000));
    assert_eq!(rig.sent(AttributeId::CM_REQ)[1].1, second(a.host));
    rig.accept(p, p_id, &Parameters::new()).unwrap();
    rig.expect(p.host, Kind::Established);
    assert!(rig.carries(a, p, 1));
    assert_eq!(rig.migration(Link { a, p, a_id, p_id }), [(Armed, 1); 2]);
}

fn each_distinct_path_is_asked_for_once(driver: DriverKind) {
    let mut rig = Rig::for_many(driver, 2001);
    let (primary, spare) = (rig.primary, rig.spare);
    for _ in 0..2000 {
        rig.managed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
    }
    rig.fabric.run_for(ms(13_000));
    rig.packets.borrow_mut().clear();
    rig.fabric.run_for(ms(10_000));
    assert_eq!(rig.queries(), 2);
    for _ in 0..10 {
        rig.fabric.link_down(second(rig.passive));
        rig.fabric.run_for(ms(50));
        rig.fabric.link_up(second(rig.passive));
        rig.fabric.run_for(ms(50));
    }
    assert!(rig.queries() <= 50, "{}", rig.queries());
    assert_eq!(rig.kinds_after(rig.active, ms(1)), []);
}
