//! How long the CM keeps at a LAP, a probe or a REQ that gets nowhere.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::Armed;
use mad_core::wire::connection::{AprStatus, Lap};

use super::*;

on_both_drivers!(
    a_peer_that_answers_no_lap_is_asked_five_times_to_load_the_current_path,
    refused_laps_are_repeated_ever_less_often_until_the_subnet_changes,
    a_lap_that_times_out_leaves_both_ends_with_one_alternate,
    a_migration_waits_for_an_apr_while_the_peers_alternate_is_in_doubt,
    an_open_lap_does_not_hold_up_a_migration,
    a_peer_that_rearms_late_is_armed_without_traffic,
    no_probe_is_sent_down_a_dead_path,
    a_req_keeps_its_path_after_an_mra_or_if_the_user_moves_the_qp,
    a_request_that_waits_for_its_peers_window_can_be_withdrawn,
    an_established_connection_leaves_no_timer,
);

impl Rig {
    /// When each LAP was first sent.
    fn new_laps(&self) -> Vec<Instant> {
        let mut laps = self.sent(AttributeId::CM_LAP);
        laps.dedup_by_key(|(.., mad)| mad.tid());
        laps.into_iter().map(|(time, ..)| time).collect()
    }

    /// Has the user propose a third path, which only the passive side hears to be loaded.
    fn doubt(&mut self, link: Link) {
        let third = self.fabric.path(link.a.host, second(link.p.host)).unwrap();
        self.lose(link.p.host, AttributeId::CM_APR, 16);
        self.send_lap(link.a.host, link.a_id, &third).unwrap();
        self.expect(link.p.host, Kind::AlternateLoaded);
    }
}

fn a_peer_that_answers_no_lap_is_asked_five_times_to_load_the_current_path(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let primary = rig.primary;
    rig.lose(rig.active, AttributeId::CM_LAP, 100);
    let link = rig.managed(&Request::new(SERVICE, &primary).protected());
    assert_eq!(rig.kinds_after(link.a.host, ms(200_000)), []);
    let mut timeouts: Vec<_> = (rig.sent(AttributeId::CM_LAP).iter())
        .map(|(.., mad)| Lap::of(mad).unwrap().remote_response_timeout())
        .collect();
    assert_eq!(timeouts.len(), 15);
    timeouts.dedup();
    assert_eq!(timeouts, [16, 17, 18, 19, 20]);
}

fn refused_laps_are_repeated_ever_less_often_until_the_subnet_changes(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let request = Request::new(SERVICE, &primary).alternate(&spare).protected_every(ms(1000));
    let Link { p, p_id, .. } = rig.never_armed(&request);
    rig.fabric.change_lid(second(p.host), Lid::new(100)).unwrap();
    for round in 0..10 {
        rig.expect(p.host, Kind::AlternateProposed);
        rig.cm(p.host).send_apr(p_id, AprStatus::REJECTED, &[]).unwrap();
        if round == 7 {
            rig.fabric.run_for(ms(10));
            rig.cm(rig.active).check_paths();
        }
    }
    let pauses: Vec<_> = rig.new_laps().windows(2).map(|at| millis_between(at[0], at[1])).collect();
    assert_eq!(pauses, [50, 100, 200, 400, 800, 1000, 1000, 10, 50]);
}

fn a_lap_that_times_out_leaves_both_ends_with_one_alternate(driver: DriverKind) {
    for has_sa in [true, false] {
        let mut rig = Rig::new(driver);
        let link @ Link { a, p, p_id, .. } = rig.protected();
        rig.doubt(link);
        if !has_sa {
            rig.silence_manager();
        }
        rig.expect(a.host, Kind::AlternateTimedOut);
        assert_eq!(rig.kinds_after(a.host, ms(10)), [Kind::AlternateLoaded]);
        let theirs = rig.connection(p.host, p_id).alternate_path().unwrap().destination_lid();
        assert_eq!(theirs, rig.spare.source_lid());
        let status = rig.status(a);
        assert_eq!(status.alternate_path().unwrap().timeout(), status.timeout());
    }
}

fn a_migration_waits_for_an_apr_while_the_peers_alternate_is_in_doubt(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.protected();
    rig.doubt(link);
    rig.fabric.link_down(a.host);
    let told = [Kind::AlternateTimedOut, Kind::AlternateLoaded, Kind::Migrated];
    assert_eq!(rig.kinds_after(a.host, ms(200)), told);
    assert!(rig.carries(p, a, 1));
}

fn an_open_lap_does_not_hold_up_a_migration(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, a_id, .. } = rig.protected();
    let third = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.fabric.link_down(p.host);
    rig.send_lap(a.host, a_id, &third).unwrap();
    assert!(rig.kinds_after(a.host, ms(200)).ends_with(&[Kind::Migrated]));
    assert!(rig.carries(p, a, 1));
}

fn a_peer_that_rearms_late_is_armed_without_traffic(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare, wish) = (rig.primary, rig.spare, Parameters::new().report_armed());
    let request = Request::new(SERVICE, &primary).alternate(&spare).protected().parameters(wish);
    let link @ Link { a, p, p_id, .. } = rig.never_armed(&request);
    assert_eq!(rig.kinds_after(a.host, ms(30_000)), []);
    rig.advance(p, p_id, &[Connection::rearm_attributes]);
    assert_eq!(rig.kinds_after(a.host, ms(21_000)), [Kind::Armed]);
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
}

fn no_probe_is_sent_down_a_dead_path(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, .. } =
        rig.never_armed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
    rig.fabric.link_down(p.host);
    assert_eq!(rig.kinds_after(a.host, ms(60_000)), []);
    rig.fabric.link_up(p.host);
    rig.fabric.run_for(ms(100));
    assert!(rig.carries(a, p, 1));
}

fn a_req_keeps_its_path_after_an_mra_or_if_the_user_moves_the_qp(driver: DriverKind) {
    for is_managed in [false, true] {
        let mut rig = Rig::new(driver);
        let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
        let request = Request::new(SERVICE, &primary).alternate(&spare);
        if is_managed { rig.connect(a, &request) } else { rig.send_req(a, &request) }.unwrap();
        let id = rig.expect(p.host, Kind::Request).id();
        if is_managed {
            rig.cm(p.host).send_mra(id, 21, &[]).unwrap();
        }
        rig.fabric.run_for(ms(30_000));
        let ports: Vec<_> = rig.sent(AttributeId::CM_REQ).iter().map(|it| it.1).collect();
        // Each copy waits as long as the MRA has asked.
        assert_eq!(ports, vec![a.host; if is_managed { 4 } else { 8 }]);
    }
}

fn a_request_that_waits_for_its_peers_window_can_be_withdrawn(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (nowhere, active) = (*rig.primary.clone().set_destination_lid(Lid::new(900)), rig.active);
    let (cm, driver) = rig.fabric.cm_and_driver(active);
    let request = Request::new(SERVICE, &nowhere).max_retries(0);
    let ids: Vec<_> = (0..250).map(|_| cm.send_sidr_req(driver, &request).unwrap()).collect();
    rig.fabric.run_for(ms(10));
    let window = rig.sent(AttributeId::CM_SIDR_REQ).len();
    assert!(window < 200);
    ids[200..].iter().for_each(|&id| rig.cm(active).destroy(id).unwrap());
    assert_eq!(rig.kinds_after(active, ms(100_000)), [Kind::TimedOut; 200]);
    assert_eq!(rig.sent(AttributeId::CM_SIDR_REQ).len(), 200);
    rig.assert_nothing_leaks();
}

fn an_established_connection_leaves_no_timer(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare));
    rig.fabric.run_for(ms(10));
    for end in [a, p] {
        assert_eq!(rig.cm(end.host).next_deadline(), None);
        let status = rig.status(end);
        assert_eq!(status.alternate_path().unwrap().timeout(), status.timeout());
    }
}
