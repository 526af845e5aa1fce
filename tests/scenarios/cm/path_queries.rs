//! What protected connections ask the SA, and which of its answers they believe.

use std::cell::RefCell;
use std::rc::Rc;

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::Armed;
use mad_core::wire::connection::Lap;
use mad_core::{Handler, Port, Received, Storage};

use super::*;

on_both_drivers!(
    an_alternate_with_too_small_an_mtu_is_not_loaded,
    a_wrong_answer_moves_nothing_and_the_sa_is_soon_asked_again,
    the_other_path_is_asked_for_again_before_a_migration,
    one_answer_with_other_lids_ends_no_connection,
    path_bits_are_kept_only_if_the_new_lid_is_the_peers,
    a_path_keeps_the_users_terms,
    a_notice_has_only_the_paths_of_its_port_asked_for,
    a_change_outdates_a_query_that_is_open,
    a_path_is_watched_until_its_last_connection_ends,
    queries_go_on_after_a_time_with_no_manager,
);

/// Is given the query and the true record, which it may change, and gives the answer's status.
type Script = Box<dyn FnMut(&PathRecord, &mut PathRecord) -> Status>;

#[derive(Clone)]
struct ScriptedSa {
    paths: [PathRecord; 2],
    script: Rc<RefCell<Script>>,
}

impl ScriptedSa {
    fn answer(&self, script: impl FnMut(&PathRecord, &mut PathRecord) -> Status + 'static) {
        *self.script.borrow_mut() = Box::new(script);
    }
}

impl<S: Storage> Handler<S> for ScriptedSa {
    fn on_receive(&mut self, port: &mut Port<S>, agent: AgentId, query: &Received) {
        let asked: PathRecord = query.mad().attribute();
        let is_asked = |path: &PathRecord| path.source_gid() == asked.source_gid();
        let mut path = self.paths.into_iter().find(is_asked).unwrap();
        let mut answer = query.mad().response(self.script.borrow_mut()(&asked, &mut path));
        port.send(agent, answer.set_attribute(&path), query.source()).unwrap();
    }
}

impl Rig {
    /// Has the stranger set the SM LID of the active host's ports.
    fn name_manager(&mut self, lid: Lid) {
        for port in [self.active, second(self.active)] {
            let mut info = self.fabric.port_info(port);
            info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
            let mut set = Mad::lid_routed_smp(Method::SET, PortInfo::ID, port.number().into());
            set.set_attribute(info.set_sm_lid(lid));
            let to = Address::smi(self.fabric.lid(port));
            crate::lab::ask(&mut self.fabric, self.stranger.0, &set, to).unwrap();
        }
    }

    /// Makes the stranger the active host's SA, which tells the truth until it is given a script.
    fn replace_sa(&mut self) -> ScriptedSa {
        let truth: Script = Box::new(|_, _| Status::OK);
        let sa = ScriptedSa { paths: [self.primary, self.spare], script: Rc::new(truth.into()) };
        let (host, class) = (self.stranger.0, Class::SUBNET_ADMINISTRATION);
        let gets = Registration::gsi().class(class, 2).methods([Method::GET]);
        let agent = self.fabric.port(host).register(gets).unwrap();
        self.fabric.attach(host, agent, sa.clone());
        self.silence_manager();
        self.name_manager(self.fabric.lid(host));
        self.fabric.run_for(ms(30_000));
        self.packets.borrow_mut().clear();
        sa
    }
}

fn an_alternate_with_too_small_an_mtu_is_not_loaded(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    rig.replace_sa().answer(|_, path| {
        path.set_mtu(Mtu::BYTES_256);
        Status::OK
    });
    rig.migrate(link.a.host, link.a_id).unwrap();
    assert_eq!(rig.kinds_after(link.a.host, ms(30_000)), [Kind::Migrated]);
    assert!(rig.queries() > 5);
}

fn a_wrong_answer_moves_nothing_and_the_sa_is_soon_asked_again(driver: DriverKind) {
    type Lie = fn(&mut PathRecord) -> &mut PathRecord;
    let lies: [(Status, Lie); 4] = [
        (Status::BUSY, |path| path),
        (Status::OK, |path| path.set_destination_gid(Gid::default())),
        (Status::OK, |path| path.set_source_lid(Lid::new(201))),
        (Status::OK, |path| path.set_destination_lid(Lid::new(0xc001))),
    ];
    for (number, (status, lie)) in lies.into_iter().enumerate() {
        let mut rig = Rig::new(driver);
        let link = rig.protected();
        rig.replace_sa().answer(move |_, path| {
            lie(path.set_destination_lid(Lid::new(201)));
            status
        });
        assert_eq!(rig.kinds_after(link.a.host, ms(20_000)), [], "{number}");
        assert_eq!((rig.migration(link), rig.messages()), ([(Armed, 1); 2], vec![]));
        assert!((40..110).contains(&rig.queries()), "{number}: {}", rig.queries());
    }
}

fn the_other_path_is_asked_for_again_before_a_migration(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (link, spare, mut is_stale) = (rig.protected(), rig.spare, true);
    // Both paths have gone, but the first answer for the spare is from before that.
    rig.replace_sa().answer(move |_, path| match *path == spare && std::mem::take(&mut is_stale) {
        true => Status::OK,
        false => Status::SA_NO_RECORDS,
    });
    assert_eq!(rig.kinds_after(link.a.host, ms(30_000)), []);
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
}

fn one_answer_with_other_lids_ends_no_connection(driver: DriverKind) {
    for (repeats, told) in [(1, None), (2, Some(Kind::PathLost))] {
        let mut rig = Rig::new(driver);
        let (primary, spare, mut answers) = (rig.primary, rig.spare, 0);
        let link = rig.never_armed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
        rig.replace_sa().answer(move |_, path| {
            answers += u32::from(*path == primary);
            if *path == primary && answers <= repeats {
                path.set_destination_lid(Lid::new(201));
            }
            Status::OK
        });
        assert_eq!(rig.kinds_after(link.a.host, ms(30_000)).first().copied(), told);
    }
}

/// The SA gives a port's base LID, and not how many follow it.
fn path_bits_are_kept_only_if_the_new_lid_is_the_peers(driver: DriverKind) {
    for (base, status, is_peers, proposed) in [
        (64, Status::OK, true, Some(65)),
        (64, Status::OK, false, Some(64)),
        (64, Status::SA_NO_RECORDS, false, Some(64)),
        (64, Status::BUSY, false, None),
        // No port has more LIDs than divide its base LID.
        (67, Status::BUSY, false, Some(67)),
    ] {
        let mut rig = Rig::with_lids(driver, "lid 16 lmc 0", "lid 32 lmc 2");
        let (primary, spare) = (rig.primary, rig.spare);
        let alternate = *primary.clone().set_destination_lid(Lid::new(33));
        let link = rig.managed(&Request::new(SERVICE, &spare).alternate(&alternate).protected());
        let sa = rig.replace_sa();
        assert_eq!((rig.kinds_after(link.a.host, ms(30_000)), rig.queries()), (vec![], 6));
        sa.answer(move |asked, path| {
            if *path == primary {
                path.set_destination_lid(Lid::new(base));
            }
            if asked.destination_lid() == Lid::UNASSIGNED {
                return Status::OK;
            }
            if !is_peers {
                path.set_destination_gid(Gid::default());
            }
            status
        });
        rig.fabric.run_for(ms(11_000));
        let laps = rig.sent(AttributeId::CM_LAP);
        let mut lids: Vec<_> = laps.iter().map(|it| Lap::of(&it.2).unwrap().remote_lid()).collect();
        lids.dedup();
        assert_eq!(lids, Vec::from_iter(proposed.map(Lid::new)), "{base} {status} {is_peers}");
    }
}

fn a_path_keeps_the_users_terms(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let [primary, spare] = [rig.primary, rig.spare]
        .map(|mut path| *path.set_mtu(Mtu::BYTES_512).set_service(SERVICE).set_service_level(3));
    let link = rig.managed(&Request::new(SERVICE, &primary).alternate(&spare).protected());
    assert_eq!(rig.kinds_after(link.a.host, ms(30_000)), []);
    let mads: Vec<_> = rig.packets.borrow().iter().filter_map(|it| it.2.mad()).collect();
    let is_query = |mad: &&Mad| (mad.attribute_id(), mad.method()) == (PathRecord::ID, Method::GET);
    let service = |mad: &Mad| mad.attribute::<PathRecord>().service();
    assert_eq!(mads.iter().filter(is_query).map(service).min_by_key(|it| it.get()), Some(SERVICE));

    rig.fabric.change_lid(second(link.p.host), Lid::new(100)).unwrap();
    rig.expect_at_both(link, Kind::AlternateLoaded);
    let loaded = *rig.connection(link.a.host, link.a_id).alternate_path().unwrap();
    assert_eq!((loaded.mtu(), loaded.service()), (Mtu::BYTES_512, SERVICE));
}

fn a_notice_has_only_the_paths_of_its_port_asked_for(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    rig.fabric.link_down(rig.stranger.0);
    rig.fabric.run_for(ms(50));
    assert_eq!(rig.queries(), 0);
    rig.fabric.link_down(second(link.p.host));
    rig.fabric.run_for(ms(50));
    assert_eq!(rig.queries(), 2, "each local port gets the notice");
    // The SA may have been in mid-sweep, so the pauses start short.
    rig.fabric.run_for(ms(700));
    assert_eq!(rig.queries(), 5);
}

fn a_change_outdates_a_query_that_is_open(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (link, manager) = (rig.protected(), rig.fabric.find("manager").unwrap());
    let is_path = |it: &Packet| it.mad().is_some_and(|mad| mad.attribute_id() == PathRecord::ID);
    (0..2).for_each(|_| rig.fabric.inject(manager, Fault::Delay(ms(400)), Aim::matching(is_path)));
    rig.cm(link.a.host).check_paths();
    rig.fabric.run_for(ms(10));
    rig.fabric.link_down(link.p.host);
    assert_eq!(rig.kinds_after(link.a.host, ms(50)), []);
    rig.cm(link.a.host).check_paths();
    assert_eq!(rig.kinds_after(link.a.host, ms(150)), [Kind::Migrated]);
}

#[test]
fn a_path_is_forgotten_while_its_query_waits() {
    let mut rig = Rig::new(DriverKind::Sim);
    let links = rig.crowd_without_an_sa(200);
    rig.cm(rig.active).check_paths();
    rig.fabric.run_for(ms(10));
    assert!(rig.fabric.port(rig.active).open_sends() < 100);
    links[1..].iter().for_each(|link| rig.cm(link.a.host).destroy(link.a_id).unwrap());
    rig.kinds_after(rig.passive, ms(1000));
    rig.packets.borrow_mut().clear();
    rig.fabric.run_for(ms(9000));
    assert_eq!(rig.queries(), 10, "the one that is left asks every 900 ms");
    rig.cm(rig.active).destroy(links[0].a_id).unwrap();
    rig.assert_nothing_leaks();
}

fn a_path_is_watched_until_its_last_connection_ends(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let links = [(); 3].map(|()| rig.protected());
    rig.cm(rig.active).destroy(links[0].a_id).unwrap();
    rig.fabric.run_for(ms(5000));
    rig.fabric.link_down(rig.passive);
    assert_eq!(rig.kinds_after(rig.active, ms(200)), [Kind::Migrated; 2]);
}

fn queries_go_on_after_a_time_with_no_manager(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link = rig.protected();
    rig.replace_sa();
    rig.name_manager(Lid::UNASSIGNED);
    rig.packets.borrow_mut().clear();
    for _ in 0..100 {
        rig.cm(link.a.host).check_paths();
        rig.fabric.run_for(ms(1));
    }
    assert_eq!(rig.queries(), 0);
    rig.name_manager(rig.fabric.lid(rig.stranger.0));
    assert_eq!(rig.kinds_after(link.a.host, ms(10)), []);
    assert!(rig.queries() >= 2);
}
