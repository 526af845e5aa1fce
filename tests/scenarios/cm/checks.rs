//! A protected connection's queries to the SA, and what else happens while one is open.

use mad_core::cm::CmEventKind as Kind;

use super::*;

on_both_drivers!(
    a_dreq_does_not_wait_for_the_sa,
    a_users_lap_does_not_wait_for_the_sa,
    a_check_leaves_an_open_lap_its_retry,
    a_late_answer_about_the_alternate_is_not_taken_for_the_current_paths,
    a_shared_path_is_watched_until_its_last_connection_ends,
    only_a_protected_connection_asks_and_it_names_its_service,
);

impl Rig {
    /// Holds back the SA's next answer that has a path, or that has none.
    fn delay_answer(&mut self, has_path: bool, delay: Duration) {
        let is_answer = move |mad: Mad| {
            mad.class() == Class::SUBNET_ADMINISTRATION && (mad.status() == Status::OK) == has_path
        };
        let aim = Aim::matching(move |packet| packet.mad().is_some_and(is_answer));
        self.fabric.inject(self.fabric.find("manager").unwrap(), Fault::Delay(delay), aim);
    }

    /// A protected connection whose first query is open, and stays so for 300 ms.
    fn asking(&mut self) -> Link {
        let link = self.protected();
        self.delay_answer(true, ms(300));
        self.cm(link.a.host).check_paths();
        self.fabric.run_for(ms(1));
        assert_eq!(self.queries(), 2);
        link
    }
}

fn a_dreq_does_not_wait_for_the_sa(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, a_id, .. } = rig.asking();
    rig.cm(a.host).disconnect(a_id).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1)), [Kind::Disconnected]);
    rig.assert_nothing_leaks();
}

fn a_users_lap_does_not_wait_for_the_sa(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (link @ Link { a, a_id, .. }, spare) = (rig.asking(), rig.spare);
    rig.send_lap(a.host, a_id, &spare).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(5)), [Kind::AlternateLoaded]);
    assert_eq!(rig.migration(link), [(MigrationState::Armed, 1); 2]);
}

fn a_check_leaves_an_open_lap_its_retry(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (Link { a, a_id, .. }, spare) = (rig.protected(), rig.spare);
    rig.lose(a.host, AttributeId::CM_LAP, 1);
    rig.send_lap(a.host, a_id, &spare).unwrap();
    rig.fabric.run_for(ms(1));
    rig.cm(a.host).check_paths();
    assert_eq!((rig.kinds_after(a.host, ms(50)), rig.queries()), (vec![], 2));
    assert_eq!(rig.kinds_after(a.host, ms(5000)), [Kind::AlternateLoaded]);
    assert_eq!(rig.sent(AttributeId::CM_LAP).len(), 2);
}

fn a_late_answer_about_the_alternate_is_not_taken_for_the_current_paths(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (Link { a, p, a_id, .. }, spare) = (rig.protected(), rig.spare);
    rig.fabric.link_down(second(p.host));
    rig.fabric.run_for(ms(100));
    rig.delay_answer(false, ms(300));
    rig.cm(a.host).check_paths();
    rig.fabric.run_for(ms(1));
    rig.fabric.link_up(second(p.host));
    rig.fabric.run_for(ms(100));

    // "No path" comes late, while a query about the current path is open.
    rig.delay_answer(true, ms(400));
    rig.cm(a.host).check_paths();
    rig.send_lap(a.host, a_id, &spare).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1000)), [Kind::AlternateLoaded]);
    assert_eq!(rig.fabric.statistics()["faults_struck"], 2);
}

fn a_shared_path_is_watched_until_its_last_connection_ends(driver: DriverKind) {
    for leaver in 0..2 {
        let mut rig = Rig::new(driver);
        let links = [(); 2].map(|()| rig.protected());
        let (Link { a, a_id, .. }, stayer) = (links[leaver], links[1 - leaver]);
        rig.cm(a.host).disconnect(a_id).unwrap();
        rig.kinds_after(a.host, ms(100));
        rig.fabric.link_down(stayer.p.host);
        rig.fabric.run_for(ms(1000));
        assert_eq!(rig.migration(stayer).map(|(_, port)| port), [2, 2]);

        rig.cm(a.host).disconnect(stayer.a_id).unwrap();
        rig.fabric.run_for(ms(1000));
        rig.packets.borrow_mut().clear();
        rig.cm(a.host).check_paths();
        rig.fabric.run_for(ms(30_000));
        assert_eq!(rig.queries(), 0);
    }
}

fn only_a_protected_connection_asks_and_it_names_its_service(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = *rig.primary.clone().set_service(SERVICE);
    rig.managed(&Request::new(SERVICE, &path));
    rig.cm(rig.active).check_paths();
    rig.fabric.run_for(ms(30_000));
    assert_eq!(rig.queries(), 0);

    rig.managed(&Request::new(SERVICE, &path).protected());
    rig.fabric.run_for(ms(1000));
    let packets = rig.packets.borrow();
    let mut mads = packets.iter().filter_map(|(.., packet)| packet.mad());
    let query = mads.find(|mad| mad.attribute_id() == AttributeId::PATH_RECORD).unwrap();
    assert_eq!(query.attribute::<PathRecord>().service(), SERVICE);
}
