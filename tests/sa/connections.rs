//! The CM on the SA's paths and notices.

use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::{QpConfig, ReceiveWork, SendWork, WorkCompletion};

use super::*;

with_each_manager!(a_connection_protects_itself_with_the_sas_paths);

fn a_connection_protects_itself_with_the_sas_paths(site: &mut Site) {
    let (client, peer) = (site.client, site.peer);
    let [primary, spare] = [1, 2].map(|number| {
        let [from, to] = [client, peer].map(|host| site.gid(PortId::new(host.node(), number)));
        site.get(Query::path_to_gid(to).source(from)).unwrap()
    });
    let cqs = [client, peer].map(|host| site.fabric().verbs(host).create_cq(4).unwrap());
    let [ours, theirs] = [(client, cqs[0]), (peer, cqs[1])].map(|(host, cq)| {
        let mut fabric = site.fabric();
        let verbs = fabric.verbs(host);
        let config = QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), cq);
        verbs.create_qp(&config).unwrap()
    });
    let heard = RefCell::new(Vec::new());
    let listen = || {
        let notice = site.fabric().sa(client).next_event().and_then(|event| event.notice());
        heard.borrow_mut().extend(notice.filter(|it| it.gid() == Some(site.gid(peer))));
        heard.borrow().len()
    };
    let expect = |host, kind| {
        let event = site.wait_for("an event", || {
            listen();
            site.fabric().cm(host).next_event()
        });
        assert_eq!(event.kind(), kind);
        event.id()
    };
    site.fabric().cm(peer).listen(SERVICE).unwrap();
    let request = Request::new(SERVICE, &primary)
        .alternate(&spare)
        .protected()
        .parameters(Parameters::new().report_armed());
    let with_cm = |host, call: &dyn Fn(&mut _, &mut dyn mad_core::driver::Driver)| {
        let mut fabric = site.fabric();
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

    // An SA reports once for each subscription, so the user's takes the place of the CM's.
    site.pause(Duration::from_millis(500));
    let any = site.subscribe(TrapNumber::ANY);

    // The connection is idle, and the SA's notices come long before the next check would.
    let start = site.fabric().now();
    site.fabric().link_down(peer);
    expect_both(CmEventKind::Migrated);
    site.fabric().link_up(peer);
    expect_both(CmEventKind::AlternateLoaded);
    expect(client, CmEventKind::Armed);
    assert!(site.fabric().now().since(start) < Duration::from_secs(9));
    // The CM may find the path again by asking, before the second notice has come.
    site.wait_for("both notices", || (listen() >= 2).then_some(()));
    let heard: Vec<_> = heard.take().iter().map(|notice| notice.trap_number().get()).collect();
    assert_eq!(heard, [65, 64]);
    site.fabric().sa(client).cancel(any).unwrap();
    let paths = |site: &Site| {
        let mut fabric = site.fabric();
        let connection = fabric.cm(client).connection(connection).unwrap();
        [Some(connection.path()), connection.alternate_path()].map(|path| path.copied())
    };
    assert_eq!(paths(site), [Some(spare), Some(primary)]);

    site.subnet.renumber([client, peer, client.with_number(2), peer.with_number(2)]);
    let lids = |path: &PathRecord| [path.source_lid(), path.destination_lid()];
    let now =
        [1, 2].map(|number| [client, peer].map(|host| site.fabric().lid(host.with_number(number))));
    assert!(!now.contains(&lids(&primary)) && !now.contains(&lids(&spare)), "{now:?}");
    site.wait_for("the new LIDs", || {
        paths(site)
            .iter()
            .all(|path| path.is_some_and(|path| now.contains(&lids(&path))))
            .then_some(())
    });
    let (mut done, id) = ([WorkCompletion::default()], WorkId::new(1));
    site.fabric().verbs(peer).post_recv(theirs, &[ReceiveWork::new(id, &[])]).unwrap();
    site.fabric().verbs(client).post_send(ours, &[SendWork::send(id, &[])]).unwrap();
    site.wait_for("the send", || {
        (site.fabric().verbs(client).poll_cq(cqs[0], &mut done) == Ok(1)).then_some(())
    });
    assert_eq!(done[0].status(), CompletionStatus::SUCCESS);
}
