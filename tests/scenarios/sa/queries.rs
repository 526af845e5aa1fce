//! Queries: where they go, and how they end.

use hca_sim::{Aim, Fault};
use mad_core::driver::find_pkey;
use mad_core::{Errno, Route, SendFailure};

use super::*;

on_both_drivers!(
    with_no_subnet_manager_nothing_is_sent,
    a_query_goes_to_the_sm_through_the_default_partition,
    each_retry_goes_to_where_the_sm_then_is,
    an_unanswered_query_is_sent_eleven_times_and_a_slow_answer_counts,
    a_refusal_keeps_its_status,
    a_busy_sa_is_given_longer_and_longer,
    cancels_and_send_errors_end_a_query_once,
    only_a_few_queries_are_open_at_once,
    tables_are_read_one_after_another_and_a_long_one_is_refused,
    two_answers_to_a_table_are_never_mixed,
    a_path_record_becomes_an_address,
    cancelled_queries_hold_up_no_other,
);

fn query() -> Query<PathRecord> {
    Query::path_to_lid(Lid::new(9))
}

fn with_no_subnet_manager_nothing_is_sent(driver: DriverKind) {
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1).with_driver(driver);
    let host = fabric.find("host2").unwrap();
    let refused = fabric.sa(host).get(1, &query()).unwrap_err();
    assert_eq!((refused, refused.errno()), (SaError::NoSubnetManager(1), Errno::EAGAIN));
    assert_eq!(fabric.sa(host).get(3, &query()), Err(SaError::NotAttached(3)));
    fabric.run_for(ms(5000));
    assert_eq!((fabric.statistics()["packets_sent"], fabric.sa(host).slots_in_use()), (0, 0));

    fabric.bring_up().unwrap();
    fabric.sa(host).get(1, &query()).unwrap();
    fabric.link_down(host);
    let event = fabric.next_sa_event(host, ms(10_000)).unwrap();
    assert_eq!(event.kind(), SaEventKind::Failed(SaFailure::NoSubnetManager));
}

fn a_query_goes_to_the_sm_through_the_default_partition(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let packets = crate::lab::tap(&mut mock.fabric);
    for (table, used) in
        [(&[0xffff][..], 0xffff), (&[0x7fff, 0x8001, 0xffff], 0xffff), (&[0x8001, 0x7fff], 0x7fff)]
    {
        mock.set_pkeys(table);
        mock.sa().get(1, &query()).unwrap();
        let asked = mock.grant();
        let packet = packets.borrow().last().unwrap().2.clone();
        assert_eq!(asked.mad.as_bytes()[..4], [1, 0x03, 2, 0x01]);
        assert_eq!((packet.bth().destination_qp(), packet.bth().pkey().get()), (Qpn::GSI, used));
        assert_eq!(packet.lrh().service_level(), 2);
        let own = mock.fabric.gid(mock.client, 0).unwrap();
        assert_eq!((asked.mask(), asked.mad.attribute::<PathRecord>().source_gid()), (0x1818, own));
        assert_eq!(mock.next().record::<PathRecord>().unwrap().destination_lid(), Lid::new(9));
    }
    // With neither key, it goes through the first.
    mock.set_pkeys(&[0x8001, 0x8002]);
    mock.sa().get(1, &query()).unwrap();
    mock.requests_in(1);
    // The SA's port refuses it, and its trap follows.
    let packet = packets.borrow().iter().rfind(|it| it.1 == mock.client).unwrap().2.clone();
    assert_eq!((packet.bth().destination_qp(), packet.bth().pkey().get()), (Qpn::GSI, 0x8001));
}

fn each_retry_goes_to_where_the_sm_then_is(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    mock.sa().get(1, &query()).unwrap();
    mock.only_request();
    mock.move_manager_to(1);
    let asked = mock.requests_in(300).remove(0);
    assert_eq!(asked.from.route().service_level(), 3);
    mock.answer(&asked, Status::OK);
    assert_eq!(mock.next().kind(), SaEventKind::Answered);
}

fn an_unanswered_query_is_sent_eleven_times_and_a_slow_answer_counts(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let start = mock.fabric.now();
    mock.sa().get(1, &query()).unwrap();
    assert_eq!(mock.failure().errno(), Errno::ETIMEDOUT);
    assert_eq!(mock.fabric.now().since(start).as_millis(), 3300);
    assert_eq!((mock.requests_in(5000).len(), mock.events_in(1)), (11, vec![]));

    let id = mock.sa().get(1, &query()).unwrap();
    let requests = mock.requests_in(1000);
    requests.iter().take(2).for_each(|asked| mock.answer(asked, Status::OK));
    assert_eq!(mock.events_in(5000), [(id, SaEventKind::Answered)]);
}

fn a_refusal_keeps_its_status(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    for (status, errno) in [
        (0x0100, Errno::ENOMEM),
        (0x0300, Errno::ENOENT),
        (0x0400, Errno::EINVAL),
        (0x000c, Errno::EINVAL),
    ] {
        mock.sa().get(1, &query()).unwrap();
        let asked = mock.only_request();
        mock.answer(&asked, Status::new(status));
        let failure = mock.failure();
        assert_eq!((failure, failure.errno()), (SaFailure::Refused(Status::new(status)), errno));
    }
    assert!(mock.requests_in(5000).is_empty());
}

fn a_busy_sa_is_given_longer_and_longer(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    mock.sa().get(1, &query().timeout(ms(10)).retries(5)).unwrap();
    let mut asked = mock.only_request();
    for pause in [10, 20, 40, 80, 80] {
        mock.answer(&asked, Status::BUSY);
        assert!(mock.requests_in(pause - 1).is_empty(), "{pause}");
        asked = mock.requests_in(2).remove(0);
    }
    mock.answer(&asked, Status::BUSY);
    assert_eq!(mock.failure(), SaFailure::Refused(Status::BUSY));
}

fn cancels_and_send_errors_end_a_query_once(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let id = mock.sa().get(1, &query()).unwrap();
    let asked = mock.only_request();
    mock.sa().cancel(id).unwrap();
    assert_eq!(mock.sa().cancel(id), Err(SaError::Ended));
    assert_eq!(mock.failure().errno(), Errno::EINTR);
    let unsent = mock.sa().get(1, &query()).unwrap();
    mock.sa().cancel(unsent).unwrap();
    mock.answer(&asked, Status::OK);
    assert_eq!(mock.events_in(5000), [(unsent, SaEventKind::Failed(SaFailure::Cancelled))]);
    assert!(mock.requests_in(1).is_empty());

    for (query, millis) in [(query(), 100), (query().retry_on_send_error(), 1)] {
        mock.fabric.inject(mock.client, Fault::SendError, Aim::next());
        mock.sa().get(1, &query).unwrap();
        let asked = mock.requests_in(millis).remove(0);
        mock.answer(&asked, Status::OK);
        assert_eq!(mock.next().kind(), SaEventKind::Answered);
    }
    mock.fabric.inject(mock.client, Fault::SendError, Aim::rate(1.0));
    mock.sa().get(1, &query()).unwrap();
    assert_eq!(mock.failure().errno(), Errno::EIO);
}

fn only_a_few_queries_are_open_at_once(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    (0..256).for_each(|_| _ = mock.sa().get(1, &query()).unwrap());
    assert_eq!(mock.sa().get(1, &query()), Err(SaError::Full));
    let at_once = if driver == DriverKind::Sim { 512 / 32 } else { 256 / 32 };
    for _ in 0..256 / at_once {
        let requests = mock.requests_in(1);
        assert_eq!(
            (requests.len(), mock.fabric.port(mock.client).open_sends()),
            (at_once, at_once)
        );
        requests.iter().for_each(|asked| mock.answer(asked, Status::OK));
    }
    assert_eq!((mock.events_in(1).len(), mock.sa().slots_in_use()), (256, 0));
}

fn tables_are_read_one_after_another_and_a_long_one_is_refused(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let (host, agent) = mock.administrators[0];
    mock.fabric.port_with(host, mad_core::Limits::DEFAULT.with_long_bytes(2 << 20));
    let serve = |mock: &mut MockSa, count: u16| {
        let id = mock.sa().get_table(1, &Query::<PathRecord>::all()).unwrap();
        let asked = mock.only_request();
        let mut head = asked.mad.response(Status::OK);
        // Longer than we know the record to be, as a later SA's might be.
        head.sa_mut().unwrap().set_record_stride(9);
        let mut message = head.as_bytes()[..56].to_vec();
        for lid in 0..count {
            message.extend(PathRecord::default().set_source_lid(Lid::new(lid)).as_bytes());
            message.extend([0xff; 8]);
        }
        mock.fabric.port(host).send_long(agent, &message, asked.from).unwrap();
        mock.fabric.run_for(ms(20));
        id
    };
    let tables = [300, 0, 7].map(|count| (serve(&mut mock, count), count));
    let mut earlier: Option<SaEvent> = None;
    for (id, count) in tables {
        let event = mock.next();
        let port = mock.fabric.port(mock.client);
        let lids: Vec<_> = event
            .table::<PathRecord, _>(port)
            .unwrap()
            .map(|path| path.source_lid().get())
            .collect();
        assert_eq!((event.id(), lids), (id, Vec::from_iter(0..count)));
        assert_eq!(event.table::<NodeRecord, _>(port).err(), Some(SaError::NotThatTable));
        assert_eq!(event.record::<PathRecord>(), None);
        if let Some(earlier) = earlier.replace(event) {
            assert_eq!(earlier.table::<PathRecord, _>(port).err(), Some(SaError::TableGone));
        }
    }
    serve(&mut mock, 20_000);
    assert_eq!(mock.failure(), SaFailure::Send(SendFailure::ResponseTooLong));
}

fn two_answers_to_a_table_are_never_mixed(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let (host, agent) = mock.administrators[0];
    mock.sa().get_table(1, &Query::<PathRecord>::all().timeout(ms(100))).unwrap();
    // Of the first answer only the first segment arrives.
    for (lid, pause) in [(1, 1), (2, 10_001)] {
        let asked = mock.requests_in(pause).remove(0);
        let mut head = asked.mad.response(Status::OK);
        head.sa_mut().unwrap().set_record_stride(8);
        let records = PathRecord::default().set_source_lid(Lid::new(lid)).as_bytes().repeat(10);
        let message = [&head.as_bytes()[..56], &records].concat();
        let send = mock.fabric.port(host).send_long(agent, &message, asked.from).unwrap();
        if lid == 1 {
            mock.fabric.inject(mock.client, Fault::Drop, Aim::next());
            mock.fabric.run_for(ms(1));
            mock.fabric.port(host).cancel(send).unwrap();
        }
    }
    let event = mock.next();
    let table = event.table::<PathRecord, _>(mock.fabric.port(mock.client)).unwrap();
    assert_eq!(table.map(|path| path.source_lid().get()).collect::<Vec<_>>(), [2; 10]);
}

fn a_path_record_becomes_an_address(driver: DriverKind) {
    let mut path =
        *PathRecord::default().set_source_lid(Lid::new(0x1e)).set_destination_lid(Lid::new(5));
    path.set_service_level(4).set_rate(Rate::GBPS_40).set_flow_label(0x12345).set_traffic_class(8);
    let route = Route::along(&path, 3);
    assert_eq!(
        (route.lid(), route.service_level(), route.static_rate()),
        (Lid::new(5), 4, Rate::GBPS_40)
    );
    assert_eq!(
        (route.path_bits(), route.global(), Route::along(&path, 0).path_bits()),
        (6, None, 0)
    );
    let global = Route::along(path.set_hop_limit(1), 0).global().unwrap();
    assert_eq!((global.hop_limit(), global.flow_label(), global.traffic_class()), (1, 0x12345, 8));

    let mut mock = MockSa::new(driver);
    mock.set_pkeys(&[0xffff, 0x0005, 0x0006, 0x8005]);
    let (_, driver) = mock.fabric.cm_and_driver(mock.client);
    let found =
        [0x0005, 0x8006, 0x8007, 0x8000].map(|pkey| find_pkey(driver, 1, PKey::new(pkey)).ok());
    assert_eq!(found, [Some(3), Some(2), None, None]);
}

fn cancelled_queries_hold_up_no_other(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let slow = Query::path_to_lid(Lid::new(1)).timeout(ms(60_000));
    let ids: Vec<_> = (0..64).map(|_| mock.sa().get(1, &slow).unwrap()).collect();
    let sent = mock.requests_in(1).len();
    ids.into_iter().for_each(|id| mock.sa().cancel(id).unwrap());
    mock.events_in(1);
    mock.sa().get(1, &Query::path_to_lid(Lid::new(2))).unwrap();
    assert!(!mock.requests_in(30_000).is_empty(), "{sent} cancelled sends keep their credit");
}
