//! Protection, when messages are lost or late at the worst moment.

use mad_core::cm::CmEventKind as Kind;

use super::*;

on_both_drivers!(
    a_lap_that_a_migration_overtakes_does_not_move_the_passive_side_back,
    a_move_to_new_lids_whose_aprs_are_lost_is_finished_later,
    a_lap_whose_aprs_are_lost_leaves_one_alternate,
    a_protected_uc_stream_from_the_passive_side_follows_a_migration,
    a_passive_side_that_alone_has_migrated_is_followed,
    a_peer_that_knows_only_the_standard_follows_new_lids,
    no_lap_overtakes_the_probe_that_has_a_peer_follow,
    a_migration_to_a_path_that_an_open_lap_has_replaced_is_mended,
    a_peer_that_has_yet_to_follow_a_migration_loads_no_other_path,
);

impl Rig {
    fn guarded(&mut self, qp_type: QpType) -> Link {
        let (primary, spare) = (self.primary, self.spare);
        self.managed_of(qp_type, &Request::new(SERVICE, &primary).alternate(&spare).protected())
    }

    fn ports_of(&mut self, link: Link) -> [u8; 2] {
        self.migration(link).map(|(_, port)| port)
    }

    /// Protected connections, whose SA then falls silent.
    pub(super) fn crowd_without_an_sa(&mut self, count: u64) -> Vec<Link> {
        let connect = |service| {
            let distinct = *self.primary.clone().set_service(ServiceId::new(service));
            self.managed(&Request::new(SERVICE, &distinct).protected_every(ms(1000)))
        };
        let links = (1..=count).map(connect).collect();
        self.silence_manager();
        links
    }
}

fn a_lap_that_a_migration_overtakes_does_not_move_the_passive_side_back(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let link @ Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare));
    assert!(rig.carries(a, p, 1));
    let third = rig.fabric.path(second(a.host), p.host).unwrap();
    rig.fabric.inject(a.host, Fault::Delay(ms(5)), next_of(AttributeId::CM_LAP));
    rig.send_lap(a.host, link.a_id, &third).unwrap();
    rig.fabric.run_for(ms(1));
    rig.migrate(a.host, link.a_id).unwrap();
    assert!(rig.carries(a, p, 2));
    assert_eq!(rig.ports_of(link), [2, 2]);
    rig.fabric.run_for(ms(60_000));
    assert_eq!((rig.ports_of(link), rig.carries(a, p, 3)), ([2, 2], true));
}

fn a_move_to_new_lids_whose_aprs_are_lost_is_finished_later(driver: DriverKind) {
    for is_own_lid in [false, true] {
        let mut rig = Rig::new(driver);
        let primary = rig.primary;
        let link @ Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary).protected());
        rig.fabric.run_for(ms(10));
        rig.lose(p.host, AttributeId::CM_APR, 3);
        // The peer's probe then comes before any APR, by a path that our QP cannot tell from the old.
        rig.fabric.inject(p.host, Fault::Delay(ms(1)), next_of(AttributeId::CM_APR));
        rig.fabric.change_lid(if is_own_lid { a.host } else { p.host }, Lid::new(100)).unwrap();
        rig.fabric.run_for(ms(120_000));
        assert_eq!(rig.fabric.statistics()["faults_struck"], 4);
        assert_eq!(rig.migration(link), [(MigrationState::Armed, 1); 2]);
        assert!(rig.carries(a, p, 1));
    }
}

fn a_lap_whose_aprs_are_lost_leaves_one_alternate(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.guarded(QpType::Rc);
    let third = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.lose(p.host, AttributeId::CM_APR, 16);
    rig.send_lap(a.host, link.a_id, &third).unwrap();
    rig.expect(a.host, Kind::AlternateTimedOut);
    rig.fabric.run_for(ms(60_000));
    assert!(rig.carries(a, p, 1));
    rig.fabric.link_down(p.host);
    assert!(rig.carries(a, p, 2), "the failover fails");
}

fn a_protected_uc_stream_from_the_passive_side_follows_a_migration(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.guarded(QpType::Uc);
    assert!(rig.carries(a, p, 1) && rig.carries(p, a, 2));
    rig.fabric.link_down(a.host);
    rig.expect(a.host, Kind::Migrated);
    rig.fabric.run_for(ms(60_000));
    assert_eq!((rig.ports_of(link), rig.carries(p, a, 3)), ([2, 2], true));
}

#[test]
fn queries_to_a_silent_sa_leave_the_port_its_sends() {
    let mut rig = Rig::new(DriverKind::Sim);
    rig.crowd_without_an_sa(20);
    let most = (0..100).map(|_| {
        rig.cm(rig.active).check_paths();
        rig.fabric.run_for(ms(5));
        rig.fabric.port(rig.active).open_sends()
    });
    let (most, all) = (most.max().unwrap(), rig.fabric.port(rig.active).limits().sends());
    assert!(most <= all / 2, "the CM holds {most} of {all} sends");
}

#[test]
fn queries_to_a_silent_sa_do_not_hold_up_a_req() {
    let mut rig = Rig::new(DriverKind::Sim);
    rig.crowd_without_an_sa(250);
    rig.fabric.run_for(ms(10_050));
    let port = rig.fabric.port(rig.active);
    assert_eq!(port.open_sends(), port.limits().sends() / 8);
    let (end, primary, start) = (rig.end_of(rig.active, QpType::Rc), rig.primary, rig.fabric.now());
    rig.connect(end, &Request::new(SERVICE, &primary)).unwrap();
    rig.expect(rig.passive, Kind::Request);
    let waited = millis_between(start, rig.fabric.now());
    assert!(waited < 10, "the REQ waited {waited} ms");
}

fn a_passive_side_that_alone_has_migrated_is_followed(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.guarded(QpType::Rc);
    assert!(rig.carries(a, p, 1));
    rig.migrate(p.host, link.p_id).unwrap();
    rig.fabric.run_for(ms(200));
    rig.fabric.change_lid(second(p.host), Lid::new(100)).unwrap();
    rig.fabric.run_for(ms(30_000));
    assert_eq!((rig.ports_of(link), rig.carries(a, p, 2)), ([1, 1], true));
    rig.fabric.link_down(p.host);
    assert!(rig.carries(a, p, 3));
}

fn a_peer_that_knows_only_the_standard_follows_new_lids(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let primary = rig.primary;
    let (a, p) = rig.ends(QpType::Rc);
    rig.connect(a, &Request::new(SERVICE, &primary).protected()).unwrap();
    let id = rig.expect(p.host, Kind::Request).id();
    rig.send_rep(p, id, &Parameters::new()).unwrap();
    let setup =
        [Connection::init_attributes, Connection::rtr_attributes, Connection::rts_attributes];
    rig.advance(p, id, &setup);
    rig.expect(p.host, Kind::Established);
    let load = |rig: &mut Rig, attributes: Move| {
        let lap = rig.expect(p.host, Kind::AlternateProposed);
        assert_eq!(lap.private_data(), [0; 168], "the private data is the consumer's");
        rig.cm(p.host).send_apr(id, mad_core::wire::connection::AprStatus::LOADED, &[]).unwrap();
        rig.advance(p, id, &[attributes]);
    };
    load(&mut rig, Connection::rearm_attributes);
    rig.fabric.run_for(ms(10));
    rig.fabric.change_lid(a.host, Lid::new(100)).unwrap();
    load(&mut rig, Connection::reload_attributes);
    rig.expect(p.host, Kind::Migrated);
    assert!(rig.carries(p, a, 1));
}

fn no_lap_overtakes_the_probe_that_has_a_peer_follow(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let (a, p) = rig.ends(QpType::Rc);
    let a_id = rig.connect(a, &Request::new(SERVICE, &primary).alternate(&spare).protected());
    let id = rig.expect(p.host, Kind::Request).id();
    rig.send_rep(p, id, &Parameters::new()).unwrap();
    let setup =
        [Connection::init_attributes, Connection::rtr_attributes, Connection::rts_attributes];
    rig.advance(p, id, &setup);
    rig.expect(p.host, Kind::Established);
    rig.fabric.run_for(ms(10));
    rig.fabric.inject(second(a.host), Fault::Drop, Aim::matching(|packet| packet.mad().is_none()));
    rig.migrate(a.host, a_id.unwrap()).unwrap();
    // A new alternate would replace the one to which the probe's next copy moves the peer.
    rig.expect(p.host, Kind::Migrated);
    rig.expect(p.host, Kind::AlternateProposed);
}

fn a_migration_to_a_path_that_an_open_lap_has_replaced_is_mended(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, a_id, .. } = rig.protected();
    let third = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.lose(p.host, AttributeId::CM_APR, 1);
    rig.send_lap(a.host, a_id, &third).unwrap();
    rig.expect(p.host, Kind::AlternateLoaded);
    rig.migrate(a.host, a_id).unwrap();
    rig.fabric.run_for(ms(60_000));
    assert_eq!(rig.migration(link), [(MigrationState::Armed, 2); 2]);
    assert!(rig.carries(a, p, 2) && rig.sent(AttributeId::CM_LAP).len() < 10);
}

fn a_peer_that_has_yet_to_follow_a_migration_loads_no_other_path(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let link @ Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare));
    assert!(rig.carries(a, p, 1));
    rig.migrate_in_silence(p);
    let third = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.send_lap(a.host, link.a_id, &third).unwrap();
    rig.expect(a.host, Kind::AlternateRefused(mad_core::wire::connection::AprStatus::REJECTED));
    assert_eq!((rig.carries(p, a, 2), rig.ports_of(link)), (true, [2, 2]));
}
