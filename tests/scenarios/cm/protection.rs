//! Connections that keep themselves protected.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::Armed;

use super::*;

on_both_drivers!(
    it_survives_one_failure_after_another,
    a_new_lid_on_the_alternate_is_loaded_at_either_end,
    a_new_lid_on_the_current_path_migrates_and_is_then_loaded,
    single_ports_survive_a_new_lid_at_either_end,
    a_local_port_that_goes_down_is_left_at_once,
    while_all_is_well_it_only_asks_at_its_interval,
    a_wait_without_limit_ends_though_it_keeps_asking,
    a_silent_sa_changes_nothing,
    paths_that_differ_only_by_the_lmc_are_kept,
    after_a_move_to_a_changed_alternate_the_old_ports_become_the_alternate,
);

impl Rig {
    pub(super) fn protected(&mut self) -> Link {
        let (primary, spare) = (self.primary, self.spare);
        let link = self.managed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
        // Its first checks are over, and the next is about 10 s away.
        self.fabric.run_for(ms(12_800));
        self.packets.borrow_mut().clear();
        link
    }

    #[track_caller]
    pub(super) fn expect_at_both(&mut self, link: Link, kind: Kind) {
        [link.a, link.p].iter().for_each(|end| _ = self.expect(end.host, kind));
    }

    pub(super) fn queries(&self) -> usize {
        let is_query =
            |mad: Mad| (mad.class(), mad.method()) == (Class::SUBNET_ADMINISTRATION, Method::GET);
        self.packets
            .borrow()
            .iter()
            .filter(|(.., packet)| packet.mad().is_some_and(is_query))
            .count()
    }
}

fn it_survives_one_failure_after_another(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.protected();
    for (round, victim) in (0..).zip([p.host, second(a.host), a.host, second(p.host)]) {
        let other = 3 - victim.number();
        rig.fabric.link_down(victim);
        assert!(rig.carries(a, p, 2 * round + 2), "round {round}");
        rig.expect_at_both(link, Kind::Migrated);
        assert_eq!(rig.kinds_after(a.host, ms(3000)), [], "there is no path to load yet");
        assert_eq!(rig.migration(link).map(|(_, port)| port), [other; 2]);
        assert_eq!(rig.connection(a.host, link.a_id).alternate_path(), None);

        let restored = rig.fabric.now();
        rig.fabric.link_up(victim);
        rig.expect_at_both(link, Kind::AlternateLoaded);
        assert!(millis_between(restored, rig.fabric.now()) < 200);
        assert!(rig.carries(a, p, 2 * round + 3));
        assert_eq!(rig.migration(link), [(Armed, other); 2]);
    }
    rig.cm(a.host).disconnect(link.a_id).unwrap();
    rig.assert_nothing_leaks();
}

fn a_new_lid_on_the_alternate_is_loaded_at_either_end(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.protected();
    for (lid, moved, peer) in [(100, a, p), (101, p, a)] {
        rig.fabric.change_lid(second(moved.host), Lid::new(lid)).unwrap();
        rig.expect_at_both(link, Kind::AlternateLoaded);
        assert_eq!(rig.status(peer).alternate_path().unwrap().route().lid(), Lid::new(lid));
    }
    assert!(rig.carries(a, p, 2));
    rig.fabric.link_down(p.host);
    assert!(rig.carries(a, p, 3));
}

fn a_new_lid_on_the_current_path_migrates_and_is_then_loaded(driver: DriverKind) {
    for is_local in [true, false] {
        let mut rig = Rig::new(driver);
        let link @ Link { a, p, .. } = rig.protected();
        let (moved, peer) = if is_local { (a, p) } else { (p, a) };
        rig.fabric.change_lid(moved.host, Lid::new(100)).unwrap();
        rig.expect_at_both(link, Kind::Migrated);
        rig.expect_at_both(link, Kind::AlternateLoaded);
        assert!(rig.carries(p, a, 2));
        assert_eq!(rig.migration(link), [(Armed, 2); 2]);
        assert_eq!(rig.status(peer).alternate_path().unwrap().route().lid(), Lid::new(100));
    }
}

fn single_ports_survive_a_new_lid_at_either_end(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let primary = rig.primary;
    let link @ Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary).protected());
    for (byte, moved, peer) in [(100, a, p), (101, p, a)] {
        rig.fabric.run_for(ms(10));
        rig.fabric.change_lid(moved.host, Lid::new(byte.into())).unwrap();
        assert!(rig.carries(a, p, byte));
        rig.expect_at_both(link, Kind::AlternateLoaded);
        rig.expect_at_both(link, Kind::Migrated);
        assert_eq!(rig.status(peer).route().lid(), Lid::new(byte.into()));
    }
    assert_eq!(rig.kinds_after(a.host, ms(1000)), []);
}

fn a_local_port_that_goes_down_is_left_at_once(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    rig.fabric.link_down(link.a.host);
    assert_eq!(rig.kinds_after(link.a.host, ms(5)), [Kind::Migrated]);
    assert_eq!(rig.kinds_after(link.p.host, ms(0)), [Kind::Migrated]);
}

fn while_all_is_well_it_only_asks_at_its_interval(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    assert_eq!(rig.kinds_after(link.a.host, ms(35_000)), []);
    assert_eq!((rig.queries(), rig.sent(AttributeId::CM_LAP).len()), (6, 0));
    rig.cm(link.a.host).destroy(link.a_id).unwrap();
    rig.assert_nothing_leaks();
    assert_eq!(rig.queries(), 6);
}

fn a_wait_without_limit_ends_though_it_keeps_asking(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, .. } = rig.protected();
    assert!(rig.fabric.next_cm_event(a.host, Duration::MAX).is_none());
    assert!(rig.carries(a, p, 2));
}

fn a_silent_sa_changes_nothing(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    rig.silence_manager();
    assert_eq!(rig.kinds_after(link.a.host, ms(60_000)), []);
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
    rig.fabric.link_down(link.a.host);
    assert!(rig.carries(link.a, link.p, 2));
}

fn paths_that_differ_only_by_the_lmc_are_kept(driver: DriverKind) {
    let mut rig = Rig::with_lids(driver, "lid 16 lmc 1", "lid 32 lmc 1");
    let base = rig.primary;
    assert_eq!((base.source_lid(), base.destination_lid()), (Lid::new(16), Lid::new(32)));
    let other = *base.clone().set_source_lid(Lid::new(17)).set_destination_lid(Lid::new(33));
    let link = rig.managed(&Request::new(SERVICE, &other).alternate(&base).protected());
    assert!(rig.carries(link.a, link.p, 1));
    assert_eq!(rig.kinds_after(link.a.host, ms(25_000)), []);
    assert_eq!(rig.status(link.a).route().path_bits(), 1);

    rig.migrate(link.a.host, link.a_id).unwrap();
    rig.expect_at_both(link, Kind::Migrated);
    rig.expect_at_both(link, Kind::AlternateLoaded);
    assert_eq!(rig.connection(link.a.host, link.a_id).alternate_path(), Some(&other));
    assert!(rig.carries(link.p, link.a, 2));
    assert_eq!(rig.status(link.p).route().lid(), Lid::new(16));
}

fn after_a_move_to_a_changed_alternate_the_old_ports_become_the_alternate(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.protected();
    rig.fabric.link_down(p.host);
    rig.fabric.change_lid(second(p.host), Lid::new(100)).unwrap();
    for end in [a, p] {
        assert_eq!(rig.kinds_after(end.host, ms(1000)), [Kind::AlternateLoaded, Kind::Migrated]);
        assert_eq!(rig.status(end).port(), 2);
    }
    rig.fabric.link_up(p.host);
    rig.expect_at_both(link, Kind::AlternateLoaded);
    assert!(rig.carries(a, p, 2));
    rig.fabric.link_down(second(p.host));
    assert!(rig.carries(a, p, 3));
    assert_eq!(rig.migration(link).map(|(_, port)| port), [1; 2]);
}
