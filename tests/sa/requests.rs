//! Paths, nodes, services, notices and SMInfo.

use mad_core::sa::SaEventKind::{Failed, InForce};
use mad_core::{Address, Event, Registration, SendOptions};

use super::*;

with_each_manager!(
    paths_are_found,
    paths_have_the_worst_link_on_the_way,
    a_query_chooses_its_paths_mtu_and_rate,
    nodes_are_found,
    a_service_is_found_until_it_is_withdrawn,
    a_lease_ends_unless_it_is_renewed,
    ports_that_go_and_come_are_reported,
    traps_are_passed_on,
    the_sa_key_makes_a_request_trusted,
    the_manager_says_that_it_is_master,
    the_client_follows_a_handover,
);

fn paths_are_found(site: &Site) {
    let (gid, lid) = (site.gid(site.peer), site.lid(site.peer));
    let path = site.get(Query::path_to_gid(gid)).unwrap();
    assert_eq!((path.destination_lid(), path.source_gid()), (lid, site.gid(site.client)));
    assert_eq!((path.pkey(), path.is_reversible()), (PKey::DEFAULT, true));
    assert_eq!(site.get(Query::path_to_lid(lid)), Ok(path));
    assert_eq!(site.table(site.client, Query::<PathRecord>::all()).len(), 9 * 9);

    let none = Err(refused(Status::SA_NO_RECORDS));
    assert_eq!(site.get(Query::path_to_lid(Lid::new(999))), none);
    assert_eq!(site.get(Query::path_to_lid(lid).pkey(PKey::new(0x8001))), none);
    site.fabric().link_down(site.peer);
    let gone = site.wait_for("the port to go", || site.get(Query::path_to_gid(gid)).err());
    assert_eq!(gone, refused(Status::SA_NO_RECORDS));
}

fn paths_have_the_worst_link_on_the_way(site: &Site) {
    let card = if site.driver == DriverKind::Sim { Mtu::BYTES_4096 } else { Mtu::BYTES_2048 };
    for (to, rate, mtu) in [
        ("first", Rate::GBPS_100, Mtu::BYTES_4096),
        ("second", Rate::GBPS_56, Mtu::BYTES_4096),
        ("peer", Rate::GBPS_10, card),
    ] {
        let [from, to] = ["first", to].map(|name| site.find(name));
        let path = site.get(Query::path_to_gid(site.gid(to)).source(site.gid(from))).unwrap();
        assert_eq!((path.source_lid(), path.destination_lid()), (site.lid(from), site.lid(to)));
        assert_eq!((path.rate(), path.mtu()), (rate, mtu));
    }
}

fn a_query_chooses_its_paths_mtu_and_rate(site: &Site) {
    let mut wanted = PathRecord::default();
    wanted.set_source_lid(site.lid(site.find("first"))).set_mtu(Mtu::BYTES_2048);
    wanted.set_destination_lid(site.lid(site.find("second"))).set_rate(Rate::GBPS_40);
    let mut chosen = |mtu, rate| {
        wanted.set_mtu_selector(mtu).set_rate_selector(rate);
        // The two LIDs, the MTU and the rate.
        let path = site.get(Query::new(wanted, 0b11 << 4 | 0b1111 << 16));
        path.map(|path| (path.mtu(), path.rate()))
    };
    let [more, less, exactly, best] = [0, 1, 2, 3].map(Selector::new);
    assert_eq!(chosen(more, more), Ok((Mtu::BYTES_4096, Rate::GBPS_56)));
    // Any lower rate will do, and the managers choose different ones.
    let (mtu, rate) = chosen(less, less).unwrap();
    assert!(mtu == Mtu::BYTES_1024 && rate < Rate::GBPS_40, "{mtu}, {rate}");
    assert_eq!(chosen(exactly, best), Ok((Mtu::BYTES_2048, Rate::GBPS_56)));
    assert_eq!(chosen(best, exactly), Err(refused(Status::SA_NO_RECORDS)));
}

fn nodes_are_found(site: &Site) {
    let by_guid = Query::node_with_port(site.gid(site.peer).guid());
    for query in [by_guid, Query::node_with_lid(site.lid(site.peer))] {
        assert_eq!(site.get(query).unwrap().description().text(), b"peer");
    }
    assert_eq!(site.get(Query::<NodeRecord>::all()), Err(refused(Status::SA_TOO_MANY_RECORDS)));
    assert_eq!(site.table(site.client, Query::node_with_lid(Lid::new(999))), []);
    let nodes = site.table(site.client, Query::<NodeRecord>::all());
    let mut names: Vec<_> = nodes.iter().map(|node| node.description().to_string()).collect();
    names.sort();
    assert_eq!(names.join(" "), "client client far first middle near peer peer second");
}

fn a_service_is_found_until_it_is_withdrawn(site: &Site) {
    assert_eq!(site.services(), []);
    let hosts = [site.client, site.peer];
    let services = hosts.map(|host| site.expect(host, site.register(host, u32::MAX), InForce).id());
    assert_eq!(site.services().len(), 2);
    assert_eq!(site.witness(Query::service_named("another").unwrap()), []);

    // The last of the 16 single bytes, and the first of the 8 pairs.
    let mut wanted = ServiceRecord::default();
    wanted.data_mut()[17] = 1;
    assert_eq!([22, 23].map(|bit| site.witness(Query::new(wanted, 1 << bit)).len()), [2, 0]);

    site.withdraw(site.client, services[0]);
    let found = site.get(Query::service_with_id(SERVICE)).unwrap();
    assert_eq!((found.gid(), found.data()[0]), (site.gid(site.peer), 0x5a));
    site.withdraw(site.peer, services[1]);
    assert_eq!(site.services(), []);

    let elsewhere = *ServiceRecord::new(SERVICE, "our-echo").unwrap().set_pkey(PKey::new(0x8001));
    let asked = site.ask(site.client, |sa| sa.register_service(1, &elsewhere));
    site.expect(site.client, asked, refused(Status::SA_INVALID_REQUEST));
}

fn a_lease_ends_unless_it_is_renewed(site: &Site) {
    site.expect(site.peer, site.register(site.peer, 4), InForce);
    site.expect(site.client, site.register(site.client, u32::MAX), InForce);
    site.pause(Duration::from_secs(5));
    assert_eq!(site.services().len(), 2);
    for host in [site.client, site.peer] {
        site.fabric().link_down(host);
    }
    let left = site.wait_for("the lease to end", || <[_; 1]>::try_from(site.services()).ok());
    assert_eq!(left[0].gid(), site.gid(site.client));
}

/// Checks that pulling the peer's second cable is reported.
fn assert_subscribed(site: &Site, subscription: SaId) {
    let port = site.peer.with_number(2);
    site.await_active(port);
    site.fabric().link_down(port);
    let notice = site.notice(subscription);
    assert_eq!((notice.trap_number().get(), notice.gid()), (65, Some(site.gid(port))));
}

fn ports_that_go_and_come_are_reported(site: &Site) {
    let [gone, come] = [65, 64].map(|number| site.subscribe(TrapNumber::new(number)));
    assert_subscribed(site, gone);
    let port = site.peer.with_number(2);
    site.fabric().link_up(port);
    assert_eq!(site.notice(come).gid(), Some(site.gid(port)));
    site.withdraw(site.client, gone);
}

fn traps_are_passed_on(site: &Site) {
    let subscription = site.subscribe(TrapNumber::LINK_STATE_CHANGED);
    site.fabric().link_down(site.peer);
    let notice = site.notice(subscription);
    assert_eq!((notice.trap_number().get(), notice.issuer()), (128, site.lid(site.find("far"))));
}

fn the_sa_key_makes_a_request_trusted(site: &Site) {
    let client = site.client;
    site.expect(client, site.join(client, JoinState::FULL_MEMBER), InForce);
    site.expect(client, site.register(client, u32::MAX), InForce);
    let seen = || {
        let member = site.get(Query::group(GROUP)).unwrap().port_gid();
        (member, site.get(Query::service_with_id(SERVICE)).unwrap().key()[0])
    };
    let subscribe = || site.ask(client, |sa| sa.subscribe(1, TrapNumber::BAD_M_KEY));
    assert_eq!(seen(), (Gid::default(), 0));
    site.expect(client, subscribe(), refused(Status::SA_INVALID_REQUEST));

    site.fabric().sa(client).set_sa_key(SA_KEY);
    assert_eq!(seen(), (site.gid(client), 7));
    site.expect(client, subscribe(), InForce);

    site.fabric().sa(client).set_sa_key(2);
    let asked = site.ask(client, |sa| sa.get(1, &Query::group(GROUP).retries(0)));
    site.expect(client, asked, Failed(SaFailure::TimedOut));
}

fn the_manager_says_that_it_is_master(site: &Site) {
    let (host, manager) = (site.peer, site.find("first"));
    let agent = site.fabric().port(host).register(Registration::smi()).unwrap();
    let by_path = DirectedPath::from_ports(&[1, 36, 1]).unwrap();
    for (get, to) in [
        (Mad::lid_routed_smp(Method::GET, SmInfo::ID, 0), Address::smi(site.lid(manager))),
        (Mad::directed_smp(Method::GET, SmInfo::ID, 0, &by_path), Address::DIRECTED),
    ] {
        let options = SendOptions::to(to).timeout(Duration::from_secs(10));
        site.fabric().port(host).send(agent, &get, options).unwrap();
        let info: SmInfo =
            site.wait_for("SMInfo", || match site.fabric().port(host).next_event(agent)? {
                Event::Received(answer) => Some(answer.mad().attribute()),
                _ => None,
            });
        assert_eq!((info.guid(), info.state()), (site.gid(manager).guid(), SmState::MASTER));
    }
}

pub(crate) fn the_client_follows_a_handover(site: &mut Site) {
    let client = site.client;
    let service = site.expect(client, site.register(client, u32::MAX), InForce).id();
    let subscription = site.subscribe(TrapNumber::PORT_OUT_OF_SERVICE);
    let member = site.expect(client, site.join(client, JoinState::FULL_MEMBER), InForce).id();

    site.subnet.hand_over();
    // A query is under way at every moment of the handover, and none fails.
    let query = Query::path_to_gid(site.gid(site.peer)).retries(200);
    let mut told = Vec::new();
    let expected =
        [(member, Failed(SaFailure::Reset)), (service, InForce), (subscription, InForce)];
    site.wait_for("the handover", || {
        let asked = site.ask(client, |sa| sa.get(1, &query));
        loop {
            match site.next(client) {
                event if event.id() == asked => {
                    break assert_eq!(event.kind(), SaEventKind::Answered);
                }
                event => told.push((event.id(), event.kind())),
            }
        }
        expected.iter().all(|event| told.contains(event)).then_some(())
    });
    assert!(told.iter().all(|event| expected.contains(event)), "{told:?}");
    let new_lid = site.lid(site.find("second"));
    assert_eq!(site.fabric().port_info(client).sm_lid(), new_lid);

    site.subnet.end_first_manager();
    let first = site.find("first");
    site.subnet.wait("the witness", &mut || site.fabric().port_info(first).sm_lid() == new_lid);
    assert_eq!(site.services().len(), 1);
    let member = site.join(client, JoinState::FULL_MEMBER);
    while site.next(client).id() != member {}
    assert!(site.is_member(client));
    assert_subscribed(site, subscription);
}
