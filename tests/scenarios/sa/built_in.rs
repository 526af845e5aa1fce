//! What the built-in subnet manager answers.

use super::*;

on_both_drivers!(
    paths_have_the_worst_link_on_the_way,
    nodes_and_tables_are_found,
    a_lid_can_be_changed
);

const CHAIN: &str = r#"
Hca 1 "a"
[1] "near"[1] 4xEDR # lid 8 lmc 2
Hca 1 "b"
[1] "near"[2] 4xFDR
Hca 1 "c"
[1] "far"[1] 4xEDR
Switch 4 "near"
[4] "far"[4] 1xQDR
Switch 4 "far"
"#;

fn chain(driver: DriverKind) -> (Fabric, [PortId; 3]) {
    let fabric = Fabric::new(CHAIN.parse::<Topology>().unwrap(), 1);
    let hosts = ["a", "b", "c"].map(|name| fabric.find(name).unwrap());
    let mut fabric = fabric.with_driver_on(hosts[2], driver);
    fabric.bring_up().unwrap();
    (fabric, hosts)
}

fn outcome<R: Attribute>(fabric: &mut Fabric, host: PortId, query: &Query<R>) -> Result<R, Status> {
    fabric.sa(host).get(1, query).unwrap();
    let event = fabric.next_sa_event(host, ms(1000)).unwrap();
    match event.kind() {
        SaEventKind::Failed(SaFailure::Refused(status)) => Err(status),
        _ => Ok(event.record().unwrap()),
    }
}

fn table<R: Attribute>(fabric: &mut Fabric, host: PortId, query: &Query<R>) -> Vec<R> {
    fabric.sa(host).get_table(1, query).unwrap();
    fabric.next_sa_event(host, ms(1000)).unwrap().table(fabric.port(host)).unwrap().collect()
}

fn paths_have_the_worst_link_on_the_way(driver: DriverKind) {
    let (mut fabric, [a, b, c]) = chain(driver);
    let card = if driver == DriverKind::Sim { Mtu::BYTES_4096 } else { Mtu::BYTES_2048 };
    for (from, to, rate, mtu) in
        [(a, a, 16, Mtu::BYTES_4096), (a, b, 12, Mtu::BYTES_4096), (c, a, 3, card)]
    {
        let path = fabric.path(from, to).unwrap();
        assert_eq!((path.source_lid(), path.destination_lid()), (fabric.lid(from), fabric.lid(to)));
        assert_eq!((path.rate().get(), path.mtu(), path.pkey()), (rate, mtu, PKey::DEFAULT));
    }
    let by_lid = outcome(&mut fabric, c, &Query::path_to_lid(Lid::new(10))).unwrap();
    assert_eq!(
        (by_lid.destination_lid(), Some(by_lid.destination_gid())),
        (Lid::new(10), fabric.gid(a, 0))
    );
    let elsewhere = Query::path_to_lid(Lid::new(8)).pkey(PKey::new(0x8001));
    assert_eq!(outcome(&mut fabric, c, &elsewhere), Err(Status::SA_NO_RECORDS));
    assert_eq!(
        outcome(&mut fabric, c, &Query::<PathRecord>::all()),
        Err(Status::SA_TOO_MANY_RECORDS)
    );
    let by_rate = Query::new(PathRecord::default(), 0b11 << 18);
    assert_eq!(outcome(&mut fabric, c, &by_rate), Err(Status::SA_INVALID_REQUEST));

    fabric.link_down(b);
    fabric.run_for(ms(100));
    assert_eq!(fabric.path(c, b), Err(SaFailure::Refused(Status::SA_INVALID_GID)));
}

fn nodes_and_tables_are_found(driver: DriverKind) {
    let (mut fabric, [a, b, c]) = chain(driver);
    let by_guid = Query::node_with_port(fabric.gid(b, 0).unwrap().guid());
    for query in [by_guid, Query::node_with_lid(fabric.lid(b))] {
        assert_eq!(outcome(&mut fabric, c, &query).unwrap().description().text(), b"b");
    }
    assert_eq!(table(&mut fabric, c, &Query::<NodeRecord>::all()).len(), 5);
    assert_eq!(table(&mut fabric, c, &Query::node_with_lid(Lid::new(999))), []);
    let to_a = Query::path_to_gid(fabric.gid(a, 0).unwrap()).paths(3);
    let lids: Vec<_> =
        table(&mut fabric, c, &to_a).iter().map(|path| path.destination_lid().get()).collect();
    assert_eq!(lids, [8, 9, 10]);
}

fn a_lid_can_be_changed(driver: DriverKind) {
    let (mut fabric, [a, b, c]) = chain(driver);
    assert!(
        fabric.change_lid(c, Lid::new(9)).unwrap_err().to_string().starts_with("LID 9 belongs to")
    );
    assert!(fabric.change_lid(a, Lid::new(21)).is_err());
    fabric.change_lid(c, Lid::new(50)).unwrap();
    // The manager's own, too.
    fabric.change_lid(a, Lid::new(20)).unwrap();
    assert_eq!(fabric.path(b, c).unwrap().destination_lid(), Lid::new(50));
}
