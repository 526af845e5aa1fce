//! The CM's share of its ports and of a poll.

use mad_core::cm::CmEventKind as Kind;
use mad_core::wire::connection::SidrStatus;

use super::host::Host;
use super::*;

on_both_drivers!(
    asking_nobody,
    it_takes_half_of_a_ports_sends,
    it_can_ask_more_peers_than_it_has_slots,
    it_has_room_for_a_quarter_of_a_ports_receives,
    a_retry_that_waits_for_room_is_sent_later_unless_an_mra_comes,
    timers_keep_to_the_budget_and_the_rest_are_due_at_once,
    detaching_a_port_ends_only_the_connections_that_have_a_path_through_it,
);

/// A host whose three slots each ask another LID that nobody has, once.
fn asking_nobody(kind: DriverKind) -> Host {
    let mut host = Host::new(kind, 0);
    host.stack.cm().destroy(host.listener).unwrap();
    for lid in 900..903 {
        let path = *host.path.clone().set_destination_lid(Lid::new(lid));
        let request = Request::new(SERVICE, &path).max_retries(0);
        host.stack.cm().send_sidr_req(&mut host.driver, &request).unwrap();
    }
    host
}

fn it_takes_half_of_a_ports_sends(kind: DriverKind) {
    let mut host = asking_nobody(kind);
    assert_eq!(host.stack.cm().next_deadline(), Some(host.now));
    host.stack.poll(host.now, &mut host.driver, 16);
    let port = host.stack.port(1).unwrap();
    assert_eq!((port.open_sends(), port.limits().sends()), (2, 4));
}

fn it_has_room_for_a_quarter_of_a_ports_receives(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    assert_eq!(host.stack.port(1).unwrap().limits().receives(), 8);
    // Both come in one poll, and neither is sent again.
    for _ in 0..2 {
        let request = Request::new(SERVICE, &host.path).max_retries(0);
        host.stack.cm().send_sidr_req(&mut host.driver, &request).unwrap();
    }
    let answers = [host.next().0.kind(), host.next().0.kind()];
    assert_eq!(answers, [Kind::SidrReply(Err(SidrStatus::UNSUPPORTED)); 2]);
}

fn a_retry_that_waits_for_room_is_sent_later_unless_an_mra_comes(driver: DriverKind) {
    for (has_mra, reps) in [(false, 2), (true, 1)] {
        let mut rig = Rig::new(driver);
        let primary = rig.primary;
        let Link { a, p, a_id, .. } = rig.replied(&Request::new(SERVICE, &primary));

        let port = rig.fabric.port(p.host);
        let hog = port.register(Registration::smi()).unwrap();
        let get = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_INFO, 0);
        let to_nobody = SendOptions::to(Address::smi(Lid::new(900))).timeout(ms(600_000));
        while port.send(hog, &get, to_nobody).is_ok() {}
        rig.fabric.run_for(ms(6000));
        assert_eq!(rig.sent(AttributeId::CM_REP).len(), 1);

        if has_mra {
            rig.cm(a.host).send_mra(a_id, 24, &[]).unwrap();
            rig.expect(p.host, Kind::Delayed);
        }
        let port = rig.fabric.port(p.host);
        port.unregister(hog).unwrap();
        while port.next_event(hog).is_some() {}
        rig.fabric.run_for(ms(10));
        assert_eq!(rig.sent(AttributeId::CM_REP).len(), reps);
    }
}

fn timers_keep_to_the_budget_and_the_rest_are_due_at_once(kind: DriverKind) {
    let mut host = asking_nobody(kind);
    assert_eq!(host.kinds(), []);
    host.now += ms(60_000);
    for _ in 0..2 {
        host.stack.poll(host.now, &mut host.driver, 1);
        let told: Vec<_> = std::iter::from_fn(|| host.stack.cm().next_event()).collect();
        assert_eq!(told.iter().map(CmEvent::kind).collect::<Vec<_>>(), [Kind::TimedOut]);
        assert_eq!(host.stack.cm().next_deadline(), Some(host.now));
    }
}

fn detaching_a_port_ends_only_the_connections_that_have_a_path_through_it(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let on_first = Request::new(SERVICE, &primary);
    let links = [on_first, on_first.alternate(&spare), Request::new(SERVICE, &spare)]
        .map(|request| rig.managed(&request));
    rig.cm(rig.passive).listen_sidr(SERVICE).unwrap();
    let (cm, driver) = rig.fabric.cm_and_driver(rig.active);
    cm.send_sidr_req(driver, &Request::new(SERVICE, &spare)).unwrap();
    let asked = rig.expect(rig.passive, Kind::SidrRequest).id();
    let (cm, driver) = rig.fabric.cm_and_driver(rig.passive);
    cm.detach(2, driver);
    assert_eq!(cm.connection(asked).err(), Some(CmError::Stale));
    let from_there = *spare.clone().set_source_gid(spare.destination_gid());
    let refused = cm.send_sidr_req(driver, &Request::new(SERVICE, &from_there));
    assert_eq!(refused, Err(CmError::Path(PathError::UnknownGid)));
    assert_eq!(links.map(|link| cm.connection(link.p_id).is_ok()), [true, false, false]);
    rig.managed(&on_first);
}

fn it_can_ask_more_peers_than_it_has_slots(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    for lid in 900..905 {
        let path = *host.path.clone().set_destination_lid(Lid::new(lid));
        let request = Request::new(SERVICE, &path).max_retries(0);
        host.stack.cm().send_sidr_req(&mut host.driver, &request).unwrap();
        assert_ne!(host.stack.cm().next_deadline(), None);
        assert_eq!(host.kinds(), []);
        host.now += ms(60_000);
        assert_eq!(host.kinds(), [Kind::TimedOut]);
    }
}
