//! Our SA client before Debian's OpenSM, with saquery as the witness.

use std::fs;
use std::time::{Duration, Instant};

use hca_sim::topology::{PortId, Topology};
use hca_sim::{Aim, DriverKind, Fabric, Fault, Packet};
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::QpType;
use mad_core::sa::SaEventKind::{Failed, InForce, Withdrawn};
use mad_core::sa::*;
use mad_core::verbs::{QpConfig, ReceiveWork, SendWork, WorkCompletion};
use mad_core::wire::*;
use stack_tests::rig::{Lab, Process};

const FABRIC: &str = r#"
Hca 1 "first"
[1] "switch"[1]
Hca 1 "second"
[1] "switch"[2]
Hca 2 "client"
[1] "switch"[3]
[2] "switch"[4]
Hca 2 "peer"
[1] "switch"[5]
[2] "switch"[6]
Switch 8 "switch"
"#;

const SERVICE: ServiceId = ServiceId::new(0x1000_0000_0000_0042);
const GROUP: Gid = Gid::new(0xff12_0042_ffff_0000, Guid::new(0x42));

struct Site {
    lab: Lab,
    client: PortId,
    peer: PortId,
    opensm: Process,
}

impl Site {
    fn new(driver: DriverKind) -> Self {
        let fabric = Fabric::new(FABRIC.parse::<Topology>().unwrap(), 1);
        let [client, peer] = ["client", "peer"].map(|name| fabric.find(name).unwrap());
        let lab = Lab::serve(fabric.with_driver_on(client, driver).with_driver_on(peer, driver));
        let opensm = lab.start_opensm("first");
        lab.fabric().sa(client);
        Self { lab, client, peer, opensm }
    }

    fn gid(&self, port: PortId) -> Gid {
        self.lab.fabric().gid(port, 0).unwrap()
    }

    /// Makes a call as soon as the port knows its subnet manager.
    fn ask(&self, call: impl Fn(&mut SaClient<Vec<SaSlot>>) -> Result<SaId, SaError>) -> SaId {
        self.lab.wait_for("the port", || match call(self.lab.fabric().sa(self.client)) {
            Err(SaError::NoSubnetManager(_)) => None,
            other => Some(other.unwrap()),
        })
    }

    #[track_caller]
    fn next(&self) -> SaEvent {
        self.lab.wait_for("an event", || self.lab.fabric().sa(self.client).next_event())
    }

    #[track_caller]
    fn expect(&self, request: SaId, kind: SaEventKind) -> SaEvent {
        let event = self.next();
        assert_eq!((event.id(), event.kind()), (request, kind));
        event
    }

    fn get<R: Attribute + Copy>(&self, query: Query<R>) -> Result<R, SaEventKind> {
        self.ask(|sa| sa.get(1, &query.retries(100)));
        let event = self.next();
        event.record().ok_or(event.kind())
    }

    fn table<R: Attribute + Copy>(&self, query: Query<R>) -> Vec<R> {
        let event = self.expect(self.ask(|sa| sa.get_table(1, &query)), SaEventKind::Answered);
        event.table(self.lab.fabric().port(self.client)).unwrap().collect()
    }

    fn saquery(&self, arguments: &str) -> String {
        self.lab.run("peer", &format!("saquery -t 10000 --smkey 1 {arguments}"))
    }

    fn join(&self) -> SaId {
        let group = Query::group(GROUP).keys(PKey::DEFAULT, QKey::new(0x4242)).retries(100);
        self.ask(|sa| sa.join(1, &group, JoinState::FULL_MEMBER))
    }

    fn is_member(&self) -> bool {
        self.saquery(&format!("MCMR --mgid {GROUP}")).contains(&self.gid(self.client).to_string())
    }

    fn register(&self) -> SaId {
        let mut service = ServiceRecord::new(SERVICE, "our-echo").unwrap();
        service.data_mut()[0] = 0x5a;
        self.ask(|sa| sa.register_service(1, &service))
    }

    /// Starts an OpenSM on the node `second`, to which the first will hand over.
    ///
    /// It gets its priority only once it stands by. OpenSM drops a handover that comes while it is
    /// discovering, and the subnet then has no master for a minute.
    fn start_preferred_opensm(&self) -> Process {
        let settings = fs::read_to_string(self.lab.path("opensm.conf")).unwrap();
        fs::create_dir(self.lab.path("second")).unwrap();
        fs::write(self.lab.path("second.conf"), &settings).unwrap();
        let line = "env OSM_CACHE_DIR=second opensm -F second.conf -f second.log";
        let mut opensm = self.lab.start("second", line);
        opensm.read_until("Entering STANDBY state");
        fs::write(self.lab.path("second.conf"), settings + "sm_priority 9\n").unwrap();
        opensm.hang_up();
        opensm
    }

    /// Checks that pulling the peer's second cable is reported.
    fn assert_subscribed(&self, subscription: SaId) {
        let port = PortId::new(self.peer.node(), 2);
        self.lab.await_state(port, PortState::ACTIVE);
        self.lab.fabric().link_down(port);
        let notice = self.expect(subscription, SaEventKind::Notice).notice().unwrap();
        assert_eq!((notice.trap_number().get(), notice.gid()), (65, Some(self.gid(port))));
    }
}

fn refused(status: Status) -> SaEventKind {
    Failed(SaFailure::Refused(status))
}

fn every_kind_of_request_is_served(driver: DriverKind) {
    let site = Site::new(driver);
    let (gid, lid) = (site.gid(site.peer), Lid::new(site.lab.lid("peer")));

    let path = site.get(Query::path_to_gid(gid)).unwrap();
    assert_eq!((path.destination_lid(), path.source_gid()), (lid, site.gid(site.client)));
    assert_eq!((path.pkey(), path.is_reversible()), (PKey::DEFAULT, true));
    assert_eq!(site.get(Query::path_to_lid(lid)), Ok(path));
    assert_eq!(site.get(Query::path_to_lid(Lid::new(999))), Err(refused(Status::SA_NO_RECORDS)));
    assert_eq!(site.get(Query::<NodeRecord>::all()), Err(refused(Status::SA_TOO_MANY_RECORDS)));
    assert_eq!(site.get(Query::node_with_port(gid.guid())).unwrap().description().text(), b"peer");

    let nodes = site.table(Query::<NodeRecord>::all());
    let mut names: Vec<_> = nodes.iter().map(|node| node.description().to_string()).collect();
    names.sort();
    assert_eq!(names, ["client", "client", "first", "peer", "peer", "second", "switch"]);
    assert_eq!(site.table(Query::<PathRecord>::all()).len(), 7 * 7);
    assert_eq!(site.table(Query::service_named("our-echo").unwrap()), []);

    let without_keys = site.ask(|sa| sa.join(1, &Query::group(GROUP), JoinState::FULL_MEMBER));
    site.expect(without_keys, refused(Status::SA_INSUFFICIENT_COMPONENTS));
    let members = [site.join(), site.join()];
    for member in members {
        let group: McMemberRecord = site.expect(member, InForce).record().unwrap();
        assert!(group.lid().is_multicast() && group.qkey() == QKey::new(0x4242));
    }
    for (member, is_held) in members.into_iter().zip([true, false]) {
        site.lab.fabric().sa(site.client).cancel(member).unwrap();
        site.expect(member, Withdrawn);
        assert_eq!(site.is_member(), is_held);
    }

    let service = site.register();
    site.expect(service, InForce);
    let listed = site.saquery("SR");
    assert!(
        listed.contains("our-echo")
            && listed.contains("0x1000000000000042")
            && listed.contains("0x5A"),
        "{listed}"
    );
    assert_eq!(site.get(Query::service_with_id(SERVICE)).unwrap().gid(), site.gid(site.client));
    assert_eq!(site.table(Query::service_named("our-echo").unwrap()).len(), 1);
    site.lab.fabric().sa(site.client).cancel(service).unwrap();
    site.expect(service, Withdrawn);
    assert!(!site.saquery("SR").contains("our-echo"));

    let subscription = site.ask(|sa| sa.subscribe(1, TrapNumber::PORT_OUT_OF_SERVICE));
    site.expect(subscription, InForce);
    assert!(site.saquery("IIR").contains(&site.gid(site.client).to_string()));
    site.assert_subscribed(subscription);
    site.lab.fabric().sa(site.client).cancel(subscription).unwrap();
    site.expect(subscription, Withdrawn);
    assert!(!site.saquery("IIR").contains(&site.gid(site.client).to_string()));
}

fn a_group_with_no_name_is_made_once_and_left(driver: DriverKind) {
    let site = Site::new(driver);
    let groups = || site.saquery("MCMR").matches("MCMember Record dump").count();
    let before = groups();
    let unnamed = Query::group(Gid::default()).keys(PKey::DEFAULT, QKey::new(0x4242));
    let is_joins = |packet: &Packet| {
        packet.mad().is_some_and(|mad| mad.attribute_id() == AttributeId::MC_MEMBER_RECORD)
    };
    let manager = site.lab.fabric().find("first").unwrap();
    (0..2).for_each(|_| site.lab.fabric().inject(manager, Fault::Drop, Aim::matching(is_joins)));
    let member = site.ask(|sa| sa.join(1, &unnamed, JoinState::FULL_MEMBER));
    site.expect(member, InForce);
    assert_eq!(groups(), before + 1);
    site.lab.fabric().sa(site.client).cancel(member).unwrap();
    site.expect(member, Withdrawn);
    assert_eq!(groups(), before);
}

fn the_sa_key_makes_a_request_trusted(driver: DriverKind) {
    let site = Site::new(driver);
    let gid = site.gid(site.client);
    site.expect(site.join(), InForce);
    let is_listed = || site.table(Query::group(GROUP)).iter().any(|it| it.port_gid() == gid);
    let subscribe = || site.ask(|sa| sa.subscribe(1, TrapNumber::BAD_M_KEY));
    assert!(!is_listed());
    site.expect(subscribe(), refused(Status::SA_INVALID_REQUEST));

    // OpenSM's default.
    site.lab.fabric().sa(site.client).set_sa_key(1);
    assert!(is_listed());
    site.expect(subscribe(), InForce);
}

fn the_client_follows_a_handover(driver: DriverKind) {
    let site = Site::new(driver);
    let service = site.register();
    site.expect(service, InForce);
    let subscription = site.ask(|sa| sa.subscribe(1, TrapNumber::PORT_OUT_OF_SERVICE));
    site.expect(subscription, InForce);
    let member = site.join();
    site.expect(member, InForce);

    let (second, new_lid) = (site.start_preferred_opensm(), site.lab.lid("second"));
    // A query is under way at every moment of the handover, and none fails.
    let query = Query::path_to_gid(site.gid(site.peer)).retries(200);
    let mut told = Vec::new();
    let expected =
        [(member, Failed(SaFailure::Reset)), (service, InForce), (subscription, InForce)];
    site.lab.wait_for("the handover", || {
        let asked = site.ask(|sa| sa.get(1, &query));
        loop {
            match site.next() {
                event if event.id() == asked => {
                    break assert_eq!(event.kind(), SaEventKind::Answered);
                }
                event => told.push((event.id(), event.kind())),
            }
        }
        expected.iter().all(|event| told.contains(event)).then_some(())
    });
    assert!(told.iter().all(|event| expected.contains(event)), "{told:?}");
    assert_eq!(site.lab.fabric().port_info(site.client).sm_lid().get(), new_lid);

    let Site { lab, client, peer, opensm } = site;
    drop(opensm);
    let site = Site { lab, client, peer, opensm: second };
    site.lab.wait_for("the peer", || {
        (site.lab.fabric().port_info(peer).sm_lid().get() == new_lid).then_some(())
    });
    assert!(site.saquery("SR").contains("our-echo"));
    let member = site.join();
    while site.next().id() != member {}
    assert!(site.is_member());
    site.assert_subscribed(subscription);
}

fn a_connection_protects_itself_with_opensms_paths(driver: DriverKind) {
    let site = Site::new(driver);
    let (client, peer) = (site.client, site.peer);
    let [primary, spare] = [1, 2].map(|number| {
        let [from, to] = [client, peer].map(|host| site.gid(PortId::new(host.node(), number)));
        site.get(Query::path_to_gid(to).source(from)).unwrap()
    });
    let Site { lab, opensm, .. } = site;
    let cqs = [client, peer].map(|host| lab.fabric().verbs(host).create_cq(4).unwrap());
    let [ours, theirs] = [(client, cqs[0]), (peer, cqs[1])].map(|(host, cq)| {
        let mut fabric = lab.fabric();
        let verbs = fabric.verbs(host);
        let config = QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), cq);
        verbs.create_qp(&config).unwrap()
    });
    let expect = |host, kind| {
        let event = lab.wait_for("an event", || lab.fabric().cm(host).next_event());
        assert_eq!(event.kind(), kind);
        event.id()
    };
    lab.fabric().cm(peer).listen(SERVICE).unwrap();
    let request = Request::new(SERVICE, &primary)
        .alternate(&spare)
        .protected()
        .parameters(Parameters::new().report_armed());
    let with_cm = |host, call: &dyn Fn(&mut _, &mut dyn mad_core::driver::Driver)| {
        let mut fabric = lab.fabric();
        let (cm, driver) = fabric.cm_and_driver(host);
        call(cm, driver);
    };
    with_cm(client, &|cm: &mut mad_core::cm::Cm<_>, driver| {
        cm.connect(driver, ours, &request).unwrap();
    });
    let asked = expect(peer, CmEventKind::Request);
    with_cm(peer, &|cm, driver| cm.accept(driver, asked, theirs, &Parameters::new()).unwrap());
    let expect_both = |kind| [client, peer].map(|host| expect(host, kind));
    let [connection, _] = expect_both(CmEventKind::Established);

    expect(client, CmEventKind::Armed);

    // The connection is idle, and OpenSM's notices come long before the next check would.
    let start = Instant::now();
    lab.fabric().link_down(peer);
    expect_both(CmEventKind::Migrated);
    println!("it migrated after {:?}", start.elapsed());
    lab.fabric().link_up(peer);
    expect_both(CmEventKind::AlternateLoaded);
    expect(client, CmEventKind::Armed);
    assert!(start.elapsed() < Duration::from_secs(9));
    let paths = || {
        let mut fabric = lab.fabric();
        let connection = fabric.cm(client).connection(connection).unwrap();
        [Some(connection.path()), connection.alternate_path()].map(|path| path.copied())
    };
    assert_eq!(paths(), [Some(spare), Some(primary)]);

    // A new OpenSM gives out all LIDs again, in another order as it runs on another node.
    drop(opensm);
    fs::remove_file(lab.path("opensm.log")).unwrap();
    let _opensm = lab.start_opensm_with("peer", "reassign_lids TRUE\n");
    let start = Instant::now();
    let lids = |path: &PathRecord| [path.source_lid(), path.destination_lid()];
    let now =
        [1, 2].map(|number| [client, peer].map(|host| lab.fabric().lid(host.with_number(number))));
    assert!(!now.contains(&lids(&primary)) && !now.contains(&lids(&spare)), "{now:?}");
    lab.wait_for("the new LIDs", || {
        paths().iter().all(|path| path.is_some_and(|path| now.contains(&lids(&path)))).then_some(())
    });
    println!("both paths had their new LIDs {:?} after the subnet was up", start.elapsed());
    let (mut done, id) = ([WorkCompletion::default()], WorkId::new(1));
    lab.fabric().verbs(peer).post_recv(theirs, &[ReceiveWork::new(id, &[])]).unwrap();
    lab.fabric().verbs(client).post_send(ours, &[SendWork::send(id, &[])]).unwrap();
    lab.wait_for("the send", || {
        (lab.fabric().verbs(client).poll_cq(cqs[0], &mut done) == Ok(1)).then_some(())
    });
    assert_eq!(done[0].status(), CompletionStatus::SUCCESS);
}

stack_tests::on_both_drivers!(
    every_kind_of_request_is_served,
    a_group_with_no_name_is_made_once_and_left,
    the_sa_key_makes_a_request_trusted,
    the_client_follows_a_handover,
    a_connection_protects_itself_with_opensms_paths
);
